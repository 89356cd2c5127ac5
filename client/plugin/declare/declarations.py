"""What a test says that it needs. Each field comes from the first source that gives it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import pytest

from leased.client.compat.pytest import is_skipped
from leased.client.demand import demand_of, has_size, says_anything
from leased.client.plugin.declare import foreign, rules
from leased.errors import BadInput
from leased.protocol import Demand
from leased.structs import changed
from leased.terms import MAX_CARDS
from leased.text import wire_name

MARKERS = (
    "gpu(memory=None, count=None, exclusive=False, alone=False): lease this much on each of so many cards",
    "no_gpu: the test needs no GPU, and never waits for one",
    "multi_gpu(count): the test needs several GPUs: two, unless this or something else gives the count",
)
UNDECLARED, NO_GPU = Demand(), Demand(count=0)
_SOME_GPU = Demand(if_used=False)  # gives no figure, but outranks a farther no_gpu
_ARGUMENTS = ("memory", "count", "exclusive", "alone")
_BESIDE_A_SIZE = "count", "all_cards", "exclusive", "alone"  # a closer size does not replace these
_COUNT_KEYWORDS = ("gpu_num", "num_gpus", "gpus", "count", "n")
_SHORT_PARAMETERS = 9  # characters. Most tests have no more, which is too few to hold an address
# An object's address: in hexadecimal, or as `id()` gives one of Linux's heap or mappings.
_ADDRESS = re.compile(
    r"0x[0-9a-f]{9,16}|(?<=at )0x[0-9a-f]+|(?<!\d)(?:9\d{13}|1[0-4]\d{13}|28\d{13})(?!\d)"
)


def name_of(item: pytest.Item) -> str:
    """The test's name at the daemon: its node id, less any address, which differs in each run."""
    function, bracket, parameters = item.nodeid.partition("[")
    if len(parameters) > _SHORT_PARAMETERS and _ADDRESS.search(parameters):
        place = ",".join(map(str, getattr(getattr(item, "callspec", None), "indices", {}).values()))
        parameters = f"{_ADDRESS.sub('0x', parameters)}#{place}"
    return wire_name(function + bracket + parameters)


class Declaration(NamedTuple):
    """What all sources together say of one test."""

    demand: Demand
    error: str = ""
    warning: str = ""
    may_skip: bool = False  # it has a mark that could keep it from running
    explicit: Demand = UNDECLARED  # the part that was said to leased, and not inferred


class _Marks(NamedTuple):
    """What a test's markers say. The hook and the rules rank between `own` and `inferred`."""

    own: Demand
    inferred: Demand  # from other projects' markers
    declaration: Declaration  # if neither the hook nor a rule adds anything


class Declarations:
    """Reads a test's declaration from its markers, the suite's hook and `leased_rules`."""

    def __init__(self, config: pytest.Config, default: Demand | None) -> None:
        self._default = default
        self._hook = config.hook.pytest_leased_request
        self._rules = rules.read(config)
        self.capacities: list[int] = []  # of the job's cards, largest first, once they are known
        # A function's parameters nearly always share its marks, and a suite may have 100,000. The
        # key is made of ids, so each entry also holds those objects, lest others get their ids.
        self._by_marks: dict[tuple[int, ...], tuple[_Marks, object]] = {}

    def of(self, item: pytest.Item) -> Declaration:
        return next(self.of_each([item]))

    def of_each(self, items: Iterable[pytest.Item]) -> Iterator[Declaration]:
        hooked = bool(self._hook.get_hookimpls())
        for item in items:
            key = (id(item.parent), id(foreign.unittest_reason(item)), *map(id, item.own_markers))
            if not (known := self._by_marks.get(key)):
                marks = _read_marks(item, len(self.capacities) or MAX_CARDS)
                known = self._by_marks[key] = marks, (item.parent, *item.own_markers)
            marks, _ = known
            if hooked or self._rules:
                yield self._with_hook_and_rules(item, marks, hooked)
            else:
                yield marks.declaration

    def demand_for(self, item: pytest.Item, declaration: Declaration) -> Demand | None:
        """What to ask the daemon for. None if the test will not run."""
        demand = declaration.demand
        if _will_not_run(item, declaration):
            return None
        if demand.count or demand.memory_bytes:
            demand = self._within_host(demand, declaration.explicit)
        # A test that says it uses a GPU, or takes `gpu_lease`, gets a card whatever the default.
        is_sure = says_anything(demand) and not demand.if_used
        uses_gpu = self._default and self._default.count == 0 and is_sure
        if demand.count is None and (uses_gpu or "gpu_lease" in getattr(item, "fixturenames", ())):
            demand = changed(demand, count=1)
        return demand

    def _within_host(self, demand: Demand, explicit: Demand) -> Demand:
        """Lower an inferred count or size to what the host has. Only an explicit one skips a test."""
        sizes = self.capacities[: demand.count or 1]
        if demand.count and sizes and not explicit.count:
            demand = changed(demand, count=len(sizes))
        if demand.memory_bytes and sizes and sizes[-1] and explicit.memory_bytes is None:
            demand = changed(demand, memory_bytes=min(demand.memory_bytes, sizes[-1]))
        return demand

    def _with_hook_and_rules(self, item: pytest.Item, marks: _Marks, hooked: bool) -> Declaration:
        try:
            answer = _from_hook(item.ihook.pytest_leased_request(item=item)) if hooked else None
        except Exception as error:
            cause = error if isinstance(error, BadInput) else f"it raised {error!r}"
            return Declaration(NO_GPU, f"pytest_leased_request: {cause}")
        rule = next((demand for pattern, demand in self._rules if pattern.match(item.nodeid)), None)
        if not (answer or rule) or marks.declaration.error:
            return marks.declaration
        said = _merge([marks.own, answer or UNDECLARED])
        if rule and rule.exclusive and has_size(said):  # there, `card` and `host` stand for a size
            rule = Demand(**{k: v for k, v in vars(rule).items() if k != "exclusive"})
        said = _merge([said, rule or UNDECLARED])
        return marks.declaration._replace(demand=_merge([said, marks.inferred]), explicit=said)


def _from_hook(answer: object) -> Demand | None:
    if answer is None:
        return None
    if not isinstance(answer, Mapping) or not answer.keys() <= set(_ARGUMENTS):
        raise BadInput(
            f'it returned {answer!r}: return None, or a dict like {{"memory": "8GiB", "count": 2}}'
        )
    return _of_arguments(answer)


def _of_arguments(arguments: Mapping[str, object]) -> Demand:
    demand = demand_of(**arguments)
    return demand if says_anything(demand) else _SOME_GPU


def _merge(sources: Iterable[Demand]) -> Demand:
    """Take the size, the count and a card to itself each from the first source that gives it."""
    merged = UNDECLARED
    for source in sources:
        if source.count != 0:
            sized = has_size(merged)
            given = {k: v for k, v in vars(source).items() if k in _BESIDE_A_SIZE or not sized}
            if says_anything(merged):  # a closer source has said that it uses a GPU
                given.pop("if_used", None)
            merged = changed(merged, **{**given, **vars(merged)})
        elif not says_anything(merged):
            return NO_GPU
    return merged


def _closest_first(item: pytest.Item) -> list[pytest.Mark]:
    """List the test's marks, with a parameter's before its function's, and a class's before its bases'.

    `iter_markers` has both the other way round.
    """
    parents = [mark for node in item.listchain()[:-1] for mark in node.own_markers]
    return [
        *getattr(getattr(item, "callspec", None), "marks", ()),
        *item.own_markers,
        *reversed(parents),
    ]


def _read_marks(item: pytest.Item, cards: int) -> _Marks:
    own: list[Demand] = []
    inferred: list[Demand] = []
    last_resort = UNDECLARED
    warning, may_skip = "", False
    for mark in _closest_first(item):
        try:
            if mark.name == "gpu":
                unknown = [*map(repr, mark.args), *(k for k in mark.kwargs if k not in _ARGUMENTS)]
                if unknown:
                    takes = "it takes memory=, count=, exclusive= and alone="
                    warning = f"the gpu marker ignores {', '.join(unknown)}: {takes}"
                known = {name: mark.kwargs[name] for name in _ARGUMENTS if name in mark.kwargs}
                own.append(_of_arguments(known))
            elif mark.name == "no_gpu":
                own.append(NO_GPU)
            elif mark.name == "multi_gpu":
                given = [*mark.args[:1], *(mark.kwargs.get(name) for name in _COUNT_KEYWORDS)]
                count = next((value for value in given if type(value) is int and value > 0), None)
                is_ours = count is not None and count in (*mark.args[:1], mark.kwargs.get("count"))
                own.append(demand_of(count=count) if is_ours else _SOME_GPU)
                inferred.append(demand_of(count=count))
                last_resort = Demand(count=2)
            else:
                inferred.append(foreign.of_mark(mark, cards))
                may_skip = may_skip or mark.name in ("skip", "skipif", "xfail")
        except BadInput as error:
            faulty = Declaration(NO_GPU, error=f"@pytest.mark.{mark.name}: {error}")
            return _Marks(UNDECLARED, UNDECLARED, faulty)
    inferred += [foreign.of_reason(foreign.unittest_reason(item), cards), last_resort]
    explicit, borrowed = _merge(own), _merge(inferred)
    declaration = Declaration(
        _merge([explicit, borrowed]), warning=warning, may_skip=may_skip, explicit=explicit
    )
    return _Marks(explicit, borrowed, declaration)


def _will_not_run(item: pytest.Item, declaration: Declaration) -> bool:
    """Whether the test will be skipped, or refused for its marks, before its fixtures and body."""
    if type(item).__name__ == "TestCaseFunction":
        case = getattr(item, "cls", None)
        owners = case, getattr(case, item.name, None)
        if any(getattr(owner, "__unittest_skip__", False) for owner in owners):
            return True
    return bool(declaration.error) or (declaration.may_skip and is_skipped(item))
