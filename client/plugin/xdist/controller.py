"""The plugin's part in xdist's controller.

Under the default distribution, workers take their tests from the daemon with their leases, and the
controller only starts them and counts. Under any other, xdist distributes as it would.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

import pytest

from leased.client.compat import xdist
from leased.client.leasing import Leasing
from leased.client.plugin import bugs
from leased.client.plugin.report.summary import Summary
from leased.client.tenant import Tenant
from leased.text import plural


@bugs.caught_in_hooks
class Controller:
    """Sets the workers up, merges their summaries, and checks that no test is left out."""

    def __init__(self, config: pytest.Config, summary: Summary, tenant: Tenant) -> None:
        self._config, self._summary, self._tenant = config, summary, tenant
        self._taken_path = ""  # the file of `Taken`, if the daemon is to dispatch the tests
        self._running: set[Any] = set()
        self._unjudged: set[str] = set()  # the selected tests that have no verdict yet
        self._has_collected = False
        self._workers_started = self._failures = 0
        # This file gets a byte when the run stops early, as under -x. xdist's own message to its
        # workers is the same then as when no test is left.
        self._stop_flag = tempfile.NamedTemporaryFile(prefix="leased-stop-")  # noqa: SIM115
        config.add_cleanup(self._stop_flag.close)

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        """Decide whether the daemon dispatches the tests."""
        config = self._config
        schedulers = config.hook.pytest_xdist_make_scheduler.get_hookimpls()
        has_own_scheduler = any(
            hook.plugin is not self and hook.plugin_name != "dsession" for hook in schedulers
        )
        is_local = all(spec.popen and not spec.via for spec in specs)
        is_default = config.getvalue("dist") == "load" and not has_own_scheduler
        if is_default and is_local and xdist.probe_controller(config):
            file = tempfile.NamedTemporaryFile(prefix="leased-taken-")  # noqa: SIM115
            config.add_cleanup(file.close)
            self._taken_path = file.name

    def pytest_configure_node(self, node: Any) -> None:
        self._running.add(node)
        self._workers_started += 1
        node.workerinput["leased_stop"] = self._stop_flag.name
        if self._taken_path:
            node.workerinput["leased_taken"] = [self._taken_path, self._workers_started]

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self._has_collected:
            self._has_collected = True
            self._unjudged = set(ids)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Fail a run that has left a test out.

        xdist gives up silently when it loses workers between tests, which is where ours wait.
        """
        if self._unjudged and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            count = plural(len(self._unjudged), "selected test")
            self._summary.note(
                f"{count} never ran, such as {min(self._unjudged)}. So the run fails."
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        page, leasing = self._tenant.page, self._tenant.leasing
        if page and isinstance(leasing, Leasing) and any(r.takes for r in page.read().values()):
            leasing.give_up_unused()  # which its servers may have grown to for this test
        if report.when != "setup" or not report.passed:
            self._unjudged.discard(report.nodeid)
        if report.failed:
            self._failures += 1
        if 0 < (self._config.getoption("maxfail") or 0) <= self._failures:
            self._stop_flag.truncate(1)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        return xdist.LeasedScheduling(config, log, self._taken_path) if self._taken_path else None

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if exported := getattr(node, "workeroutput", {}).pop("leased", None):
            self._summary.merge(exported)
        self._running.discard(node)
        # xdist would keep the worker's process, and so its context, until the whole run ends. The
        # last is left to xdist, which waits for them all as it ends that one.
        stays = getattr(node, "workeroutput", {}).pop("leased_stays", False)
        if error is None and self._running and not stays:
            xdist.end_process(node)
