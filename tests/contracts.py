"""A contract for import-linter, which pyproject.toml names."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

CHANGING_METHODS = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popleft", "remove",
    "setdefault", "sort", "update", "remember", "take", "rotate",
}  # fmt: skip


class OnlyWriter(Contract):
    """Checks that of the modules which import `state`, even indirectly, only `writer`'s change it.

    tests/unit/test_plan.py checks that a plan's own readers leave it as it is, by running them.
    """

    state = fields.StringField()
    parts = fields.ListField(subfield=fields.StringField())  # classes that the state holds
    writer = fields.StringField()

    def check(self, graph, verbose):
        trees = [_parse(module) for module in (self.state, *self.parts)]
        names = {n.target.id for n in ast.walk(trees[0]) if isinstance(n, ast.AnnAssign)}
        names |= {node.attr for tree in trees[1:] for node in written(tree)}
        writers = {self.writer, *graph.find_descendants(self.writer)}
        # What lies beyond the writer gets nothing of the state, as other contracts make sure.
        beyond = graph.find_downstream_modules(self.writer, as_package=True)
        readers = graph.find_downstream_modules(self.state) - beyond - writers
        writes = [
            f"{module}:{node.lineno} writes {ast.unparse(node)}"
            for module in sorted({self.state, *readers})
            for node in written(_parse(module))
            # A reader may write its own objects. In `state`, `self` is the state.
            if node.attr in names and (module == self.state or ast.unparse(node.value) != "self")
        ]
        return ContractCheck(kept=not writes, metadata={"writes": writes})

    def render_broken_contract(self, check):
        for write in check.metadata["writes"]:
            output.print_error(write)


def _parse(module):
    path = Path(module.replace(".", "/"))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def written(tree):
    """Yield each attribute that is assigned or deleted, or whose contents are changed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in CHANGING_METHODS:
            node = node.func.value
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Attribute):
            yield node
