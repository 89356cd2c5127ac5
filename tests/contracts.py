"""A contract for import-linter, which pyproject.toml names."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

CHANGING_METHODS = {
    "add", "append", "clear", "discard", "extend", "insert", "pop", "popleft", "remove",
    "setdefault", "sort", "update", "keep", "take",
}  # fmt: skip


class OnlyWriter(Contract):
    """Of the modules that import `state`, however indirectly, only `writer` changes its fields."""

    state = fields.StringField()
    writer = fields.StringField()

    def check(self, graph, verbose):
        names = {n.target.id for n in ast.walk(_parse(self.state)) if isinstance(n, ast.AnnAssign)}
        # What lies beyond the writer gets nothing of the state, as other contracts make sure.
        readers = graph.find_downstream_modules(self.state) - graph.find_downstream_modules(
            self.writer
        )
        writes = [
            f"{module}:{node.lineno} writes {ast.unparse(node)}"
            for module in sorted({self.state, *readers} - {self.writer})
            for node in written(_parse(module))
            if node.attr in names and ast.unparse(node.value) != "self" * (module != self.state)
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
    """Each attribute that is assigned or deleted, or whose contents are changed."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in CHANGING_METHODS:
            node = node.func.value
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Attribute):
            yield node
