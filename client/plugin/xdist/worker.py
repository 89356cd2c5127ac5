"""A worker's loop when the daemon dispatches: ask for any test that fits, and run it."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

import pytest

from leased.client.compat.pytest import grouped_by_fixture
from leased.client.compat.xdist import Interactor
from leased.client.plugin.queue.plan import Planned, send_plan
from leased.client.plugin.queue.queueing import StopWaiting
from leased.client.plugin.runner import Runner
from leased.client.plugin.xdist.taken import Taken
from leased.client.unmocked import perf_counter
from leased.errors import LeasedError
from leased.protocol import AcquireCall


class Worker:
    """Takes the place of xdist's own loop over the tests."""

    def __init__(
        self, config: pytest.Config, runner: Runner, tests: Callable[[], Iterable[Planned]]
    ) -> None:
        self._config, self._runner, self._list_tests = config, runner, tests
        self._taken_path, self._number = vars(config)["workerinput"]["leased_taken"]
        self._xdist = Interactor(config)
        self.keep_order = False
        self._has_command = threading.Event()  # to start or stop, set by xdist's own thread
        self._stopping = False
        self._last: pytest.Item | None = None  # the last test that this worker has run
        self._last_index = 0
        self._tests: list[Planned] = []
        self._taken: Taken  # open while the loop runs
        # The tests inside each collector, last first. Those that are taken are popped as found.
        self._indexes_in: dict[object, list[int]] = defaultdict(list)

    def volunteer(self) -> None:
        """Tell the controller that workers take their tests from the daemon.

        Opening the shared file gives it a length, which is what the controller looks for.
        """
        Taken(self._taken_path, 0).close()

    def _on_command(self, stop: bool) -> None:
        if stop:
            self._stopping = True
        self._has_command.set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._tests = list(self._list_tests())
        for index, item, _ in reversed(self._tests):
            for collector in item.listchain()[:-1]:
                self._indexes_in[collector].append(index)
        self._xdist.listen(self._on_command)
        self._has_command.wait()
        self._xdist.await_ramp()
        with contextlib.closing(Taken(self._taken_path, len(self._tests))) as self._taken:
            try:
                while self._taken.any_free() and not (
                    self._stopping or session.shouldfail or session.shouldstop
                ):
                    self._take_one()
            except StopWaiting:
                pass
            except LeasedError as error:
                session.shouldfail = f"leased: {error}"
            self._runner.send_release()
            if self._last:
                self._leave_scopes(self._last, keep=None)
        return True

    def _take_one(self) -> None:
        """Get a test and its lease, and run it unless another worker has taken it meanwhile."""
        runner = self._runner
        if self._last:
            self._leave_scopes(self._last, keep=self._nearest_free(self._last))
        if self._run_under_last_lease():
            return None
        call = AcquireCall(from_plan=True, repeats=runner.can_repeat())
        answer = runner.queueing.wait(call, should_stop=lambda: self._stopping)
        index = answer.reply.index
        if index is None:  # the daemon has no test left, or has restarted and lost the plan
            free = [test for test in self._tests if self._taken.is_free(test[0])]
            return send_plan(runner.tenant, lambda: free, runner.fixtures, self.keep_order)
        _, item, demand = self._tests[index]
        # A lease that was sized around fixtures which have now gone no longer serves.
        has_freed = self._last and self._leave_scopes(self._last, keep=item)
        if self._stopping or not self._taken.take(index, self._number):
            return runner.give_back(answer)
        outdated = has_freed or runner.can_repeat(item) != call.repeats
        runner.prepare(item, answer, planned=None if outdated else demand)
        return self._run(index, item)

    def _run_under_last_lease(self) -> bool:
        """Run one of the next tests that the last grant listed. Returns whether any was free."""
        leasing = self._runner.leasing
        while self._last and leasing.may_reuse_lease():
            test = next(iter(leasing.next_tests.values()))
            _, item, _ = self._tests[test.index]
            self._leave_scopes(self._last, keep=item)
            if not leasing.next_tests:
                break
            if self._taken.take(test.index, self._number):
                self._run(test.index, item)
                return True
            del leasing.next_tests[test.name]
        return False

    def _run(self, index: int, item: pytest.Item) -> None:
        self._last, self._last_index = item, index
        self._xdist.begin(index)
        began_at = perf_counter()
        self._config.hook.pytest_runtest_protocol(item=item, nextitem=self._nearest_free(item))
        self._xdist.complete(index, perf_counter() - began_at)

    def _nearest_free(self, item: pytest.Item) -> pytest.Item | None:
        """The nearest test that is still free. As `nextitem`, it keeps the fixtures that both use."""
        for collector in reversed(item.listchain()[:-1]):
            inside = self._indexes_in[collector]
            while inside and not self._taken.is_free(inside[-1]):
                inside.pop()
            if inside:
                return self._tests[inside[-1]][1]
        return None

    def _leave_scopes(self, last: pytest.Item, keep: pytest.Item | None) -> bool:
        """End the scopes that `keep` is not in. Returns whether that freed GPU memory."""
        fixtures = self._runner.fixtures
        on_cards = sum(bool(live.total) for live in fixtures.live.values())
        with self._taken.reopened(self._last_index):
            fixtures.leave_scopes(last, keep)
        if on_cards == sum(bool(live.total) for live in fixtures.live.values()):
            return False
        self._runner.queueing.note_fixtures_ended()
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
