"""Send the daemon the job's plan, and the sizes in its repository's file.

The plan lists the tests that have yet to run, so that the daemon admits only what can finish.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import pytest

from leased.client.connection import Connection
from leased.client.plugin.declare.declarations import UNDECLARED, name_of
from leased.client.plugin.run.fixtures import SharedFixtures
from leased.client.tenant import Tenant
from leased.protocol import Demand, Done, LearnedSize, PlanCall, PlanCallBatch, SeedCall

# The most in one message. The daemon reads that much between two grants, and it stays under
# `MAX_MESSAGE_BYTES` whatever the names are.
CHARACTERS_AT_ONCE = 200_000
TESTS_AT_ONCE = 2000
SIZES_AT_ONCE = 500

Planned = tuple[int, pytest.Item, Demand]  # a test's index, the test, and its demand


def send_file_sizes(tenant: Tenant, sizes: Sequence[LearnedSize]) -> None:
    def send(connection: Connection) -> None:
        for start in range(0, len(sizes), SIZES_AT_ONCE):
            connection.ask(SeedCall(sizes=sizes[start : start + SIZES_AT_ONCE]), Done)

    if sizes and tenant.leasing.leads:
        tenant.link.converse(send)


def send_plan(
    tenant: Tenant,
    tests: Callable[[], Iterable[Planned]],
    fixtures: SharedFixtures | None = None,
    keep_order: bool = False,
) -> None:
    """Send the plan. With `fixtures`, the daemon is also to choose each worker's next test."""

    def send(connection: Connection) -> None:
        # Each part is made while the daemon reads the one before.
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
    """Have the daemon read these tests' sizes from its database while collection goes on.

    They are sent as a part of a plan that was never begun, so the daemon does no more with them.
    Nothing waits for its answer, which the next call skips.
    """
    for batches, _ in _chunks(((0, item, UNDECLARED) for item in items), None):
        tenant.link.converse(operator.methodcaller("send", PlanCall(batches=batches)))


def _chunks(
    tests: Iterable[Planned], fixtures: SharedFixtures | None
) -> Iterator[tuple[list[PlanCallBatch], bool]]:
    """Yield each message's batches, and whether it is the last.

    A batch is a row of tests with the same demand and the same shared fixtures.
    """
    batches: list[PlanCallBatch] = []
    names: list[str] = []
    indexes: list[int] = []
    kind: object = None
    count = characters = 0
    for index, item, demand in tests:
        if count >= TESTS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield batches, False
            batches, kind = [], None
            count = characters = 0
        used = fixtures.used_by(item) if fixtures else ()
        if kind != (demand, used):
            kind = demand, used
            names, indexes = [], []
            batches.append(
                PlanCallBatch(demand=demand, fixtures=list(used), names=names, indexes=indexes)
            )
            characters += sum(map(len, used))
        names.append(name_of(item))
        indexes.append(index)
        count += 1
        characters += len(names[-1])
    yield batches, True
