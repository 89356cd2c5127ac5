"""Tell the daemon what the job has yet to run, so that it admits only what can finish."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import pytest

from leased.client.connection import Connection
from leased.client.plugin.declare.declarations import UNDECLARED, name_of
from leased.client.plugin.run.fixtures import WideFixtures
from leased.client.tenant import Tenant
from leased.protocol import Demand, Done, PlanCall, PlanCallBatch

# Short enough that the daemon reads one between two grants, and that any name fits the limit.
CHARACTERS_AT_ONCE = 200_000
TESTS_AT_ONCE = 2000


Planned = tuple[int, pytest.Item, Demand]  # a test's index, the test, and its demand


def send_plan(
    tenant: Tenant,
    tests: Callable[[], Iterable[Planned]],
    fixtures: WideFixtures | None = None,
    keep_order: bool = False,
) -> None:
    """With `fixtures`, the plan is one for the daemon to dispatch."""

    def send(connection: Connection) -> None:
        """Each part is made while the daemon reads the one before."""
        for number, (batches, last) in enumerate(_chunks(tests(), fixtures)):
            if number and not connection.await_answer(Done).count:
                return
            connection.send(
                PlanCall(
                    batches=batches,
                    first=not number,
                    last=last,
                    dispatch=bool(fixtures),
                    keep_order=keep_order,
                )
            )
        connection.await_answer(Done)

    tenant.link.converse(send)


def send_ahead(tenant: Tenant, items: Sequence[pytest.Item]) -> None:
    """Has the daemon read these tests' sizes while collection goes on.

    It is a part of a plan that was never begun, so the daemon does no more with it. The answer is
    passed over on the way to the next one that matters.
    """
    for batches, _ in _chunks(((0, item, UNDECLARED) for item in items), None):
        tenant.link.converse(operator.methodcaller("send", PlanCall(batches=batches)))


def _chunks(
    tests: Iterable[Planned], fixtures: WideFixtures | None
) -> Iterator[tuple[list[PlanCallBatch], bool]]:
    batches: list[PlanCallBatch] = []
    names: list[str] = []
    indexes: list[int] = []
    kind: object = None
    count = characters = 0
    for index, item, demand in tests:
        if count >= TESTS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield batches, False
            batches, kind, count, characters = [], None, 0, 0
        used = fixtures.used_by(item) if fixtures else ()
        if kind != (demand, used):
            kind, names, indexes = (demand, used), [], []
            batches.append(
                PlanCallBatch(demand=demand, fixtures=list(used), names=names, indexes=indexes)
            )
            characters += sum(map(len, used))
        names.append(name_of(item))
        indexes.append(index)
        count, characters = count + 1, characters + len(names[-1])
    yield batches, True
