"""A worker's loop when the daemon dispatches: ask for any test that fits, and run it."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

import pytest

from leased.client.compat.pytest import grouped_by_fixture
from leased.client.compat.xdist import Interactor
from leased.client.plugin.queue.plan import Planned, send_plan
from leased.client.plugin.queue.queueing import Retire
from leased.client.plugin.runner import Runner
from leased.client.plugin.xdist.taken import Taken
from leased.client.unmocked import perf_counter
from leased.errors import LeasedError
from leased.protocol import AcquireCall


class Worker:
    def __init__(
        self, config: pytest.Config, runner: Runner, tests: Callable[[], Iterable[Planned]]
    ) -> None:
        self._config, self._runner, self._list_tests = config, runner, tests
        self._taken_path, self._number = vars(config)["workerinput"]["leased_taken"]
        self._xdist = Interactor(config)
        self.keep_order = False
        self._told = threading.Event()  # by xdist's own thread: to start, or to stop
        self._stopping = False
        self._last: pytest.Item | None = None
        self._inside: dict[object, list[int]] = defaultdict(list)  # tests by collector, last first
        self._last_index = 0

    def volunteer(self) -> None:
        """Tell the controller that the workers take their tests from the daemon."""
        Taken(self._taken_path, 0).close()

    def _command(self, stop: bool) -> None:
        self._stopping |= stop
        self._told.set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._tests = list(self._list_tests())
        for index, item, _ in reversed(self._tests):
            for collector in item.listchain()[:-1]:
                self._inside[collector].append(index)
        self._xdist.listen(self._command)
        self._told.wait()
        self._xdist.await_ramp()
        with contextlib.closing(Taken(self._taken_path, len(self._tests))) as self._taken:
            try:
                while self._taken.any_free() and not (
                    self._stopping or session.shouldfail or session.shouldstop
                ):
                    self._take_one()
            except Retire:
                pass
            except LeasedError as error:
                session.shouldfail = f"leased: {error}"
            self._runner.send_release()
            if self._last:
                self._leave_scopes(self._last, keep=None)
        return True

    def _take_one(self) -> None:
        runner = self._runner
        if self._last:
            self._leave_scopes(self._last, keep=self._kin(self._last))
        if self._go_on():
            return None
        call = AcquireCall(from_plan=True, repeats=runner.can_repeat())
        answer = runner.queueing.wait(call, should_stop=lambda: self._stopping)
        index = answer.reply.index
        if index is None:  # the daemon has no test left, or is new
            free = [test for test in self._tests if self._taken.is_free(test[0])]
            return send_plan(runner.tenant, lambda: free, runner.fixtures, self.keep_order)
        _, item, demand = self._tests[index]
        # A lease that was sized around fixtures which have now gone no longer serves.
        outdated = self._last and self._leave_scopes(self._last, keep=item)
        if self._stopping or not self._taken.take(index, self._number):
            return runner.give_back(answer)
        outdated = outdated or runner.can_repeat(item) != call.repeats
        runner.prepared = answer, None if outdated else demand
        runner.last_fixtures = runner.fixtures.used_by(item)
        return self._run(index, item)

    def _go_on(self) -> bool:
        """Run a test that the last grant has allowed, if one is still free."""
        leasing = self._runner.leasing
        while self._last and leasing.may_go_on():
            test = next(iter(leasing.following.values()))
            _, item, _ = self._tests[test.index]
            self._leave_scopes(self._last, keep=item)
            if not leasing.following:
                break
            if self._taken.take(test.index, self._number):
                self._run(test.index, item)
                return True
            del leasing.following[test.name]
        return False

    def _run(self, index: int, item: pytest.Item) -> None:
        self._last, self._last_index = item, index
        self._xdist.begin(index)
        began_at = perf_counter()
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._kin(item))
        self._xdist.complete(index, perf_counter() - began_at)

    def _kin(self, item: pytest.Item) -> pytest.Item | None:
        """The closest test that is still free. pytest keeps the fixtures that the two share."""
        for collector in reversed(item.listchain()[:-1]):
            inside = self._inside[collector]
            while inside and not self._taken.is_free(inside[-1]):
                inside.pop()
            if inside:
                return self._tests[inside[-1]][1]
        return None

    def _leave_scopes(self, last: pytest.Item, keep: pytest.Item | None) -> bool:
        """Returns whether that freed GPU memory."""
        fixtures = self._runner.fixtures
        holders = sum(bool(live.total) for live in fixtures.live.values())
        with self._taken.reopened(self._last_index):
            fixtures.leave_scopes(last, keep)
        if holders == sum(bool(live.total) for live in fixtures.live.values()):
            return False
        self._runner.queueing.fixtures_have_ended()
        return True


def was_reordered(collected: list[pytest.Item], final: list[pytest.Item]) -> bool:
    """Whether anything but pytest's own grouping by fixture has changed the order."""
    kept = set(final)
    selected = [item for item in collected if item in kept]
    if selected == final:
        return False
    return final not in (
        [item for item in grouped_by_fixture(collected) if item in kept],
        grouped_by_fixture(selected),
    )
