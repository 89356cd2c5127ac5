"""One pytest process from start to finish: joining the daemon, collection, and leaving."""

import argparse
import functools
import json
import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from leased.client import naming
from leased.client.api import PRIORITIES, Lease, describe
from leased.client.connection import Message
from leased.client.plugin import options
from leased.client.plugin.declarations import NO_GPU, Declaration, Declarations, will_not_run
from leased.client.plugin.plan import Planned, demand_for, send_plan
from leased.client.plugin.runner import Runner
from leased.client.plugin.summary import warn
from leased.client.ports import free_port
from leased.client.tenant import NoGpu, Tenant, refusal_error
from leased.errors import LeasedError
from leased.text import plural
from leased.units import format_size

_FROM_CONTROLLER = "LEASED_CONTROLLER"  # a worker needs it before xdist gives it any input
_RUNS_NO_TEST = (
    "help",
    "version",
    "markers",
    "collectonly",
    "showfixtures",
    "setupplan",
    "show_fixtures_per_test",
    "cacheshow",
)


class Session:
    def __init__(self, config: pytest.Config, given: argparse.Namespace) -> None:
        self._config, self._given = config, given
        self._header: list[str] = []
        self._shared: Lease | None = None
        self._startup: Message | None = None
        self._collected: list[pytest.Item] = []
        self._declared: dict[int, Declaration] = {}  # by a test's id, which is far faster to hash
        self._keep_order = False
        self.runner: Runner | None = None
        config.pluginmanager.register(self, "leased-session")
        try:
            self._options = options.read(config, given)
            self._declarations = Declarations(config)
            if self._options.mode != "off" and not any(
                getattr(given, name, None) for name in _RUNS_NO_TEST
            ):
                self._join()
        except NoGpu as reason:
            self._header = [f"leased: doing nothing: {reason}"]
        except LeasedError as error:
            self._leave()
            raise pytest.UsageError(f"leased: {error}") from None

    def _join(self) -> None:
        config, chosen = self._config, self._options
        inherited = json.loads(os.environ.pop(_FROM_CONTROLLER, "{}"))
        self._job_id = inherited.get("job_id") or os.urandom(8).hex()
        project = chosen.project or naming.project_name(config.rootpath)
        each = getattr(self._given, "dist", "") == "each"  # every worker runs it all
        self._supervises = not inherited and bool(getattr(self._given, "numprocesses", 0))
        hello = {
            "project": project,
            "job_id": self._job_id + (str(os.getpid()) if each else ""),
            "job_name": naming.job_name(),
            "priority": PRIORITIES[chosen.priority],
            "default": chosen.default,
            "supervisor": self._supervises,
        }
        tenant = Tenant(hello, inherited.get("cards"), require=chosen.mode == "require")
        if shared := tenant.welcome.get("shared"):
            self._shared = describe(tenant, shared, 0.0, 0)
            self._header = [
                f"leased: sharing lease {shared['lease']}, inside which this run started"
            ]
            return tenant.close()
        self._declarations.cards = len(tenant.welcome["order"])
        self._header = _header(tenant, project)
        runner = self.runner = Runner(config, chosen, self._declarations, tenant)
        config.add_cleanup(self._leave)
        runner.meter.allocator.install()
        answer = runner.queueing.wait({"startup": True})
        if answer.kind == "refusal":
            raise refusal_error(answer.reply)
        runner.summary.note_wait("(collection)", answer.waited_seconds)
        tenant.enter(answer.reply)
        runner.meter.begin()
        self._startup = answer.reply
        for part in (runner, runner.fixtures, runner.summary):
            config.pluginmanager.register(part)

    def _end_startup(self, outcome: str) -> None:
        if self.runner and self._startup:
            grant, self._startup = self._startup, None
            self.runner.meter.hand_back()
            self.runner.tenant.release(grant, outcome, activity=self.runner.meter.activity({}))

    def _leave(self) -> None:
        if self.runner:
            self.runner.meter.allocator.uninstall()
            self.runner.tenant.close()

    def current_lease(self) -> Lease:
        if self.runner and self.runner.run:
            return self.runner.run.lease()
        lease = self._shared or Lease((), (), 0, 0.0, 0)
        return Lease(lease.cards, lease.uuids, lease.memory_bytes, 0.0, free_port(0))

    def pytest_report_header(self) -> list[str]:
        return self._header

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config, runner = self._config, self.runner
        if runner is None:
            return
        if claims := getattr(config, "workerinput", {}).get("leased_claims"):
            from leased.client.plugin.claims import Claims

            Claims(claims[0], 0).close()  # tells the controller that the workers take leases
        supervises = config.pluginmanager.has_plugin("dsession")
        if supervises != self._supervises:
            runner.tenant.say_hello({"supervisor": supervises})
        if supervises:
            from leased.client.plugin.xdist_controller import Controller

            self._end_startup("unused")  # it collects nothing, so it has nothing to teach
            inherited = {"job_id": self._job_id, "cards": runner.tenant.local}
            runner.tenant.environment.set(_FROM_CONTROLLER, json.dumps(inherited))
            config.pluginmanager.register(Controller(config, runner.summary))

    # Not tryfirst: after the conftests have added their marks, and before -m reads them.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._collected += items  # so that their ids stay theirs
        for item, declaration in zip(items, self._declarations.of_each(items), strict=True):
            self._declared[id(item)] = declaration
            if declaration.demand.get("count", 1) > 1 and not item.get_closest_marker("multi_gpu"):
                item.add_marker("multi_gpu")
            if declaration.warning:
                warn(item, declaration.warning)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection_modifyitems")
    def pytest_note_reordering(self, items: list[pytest.Item]) -> Generator[None]:
        if "leased_claims" not in getattr(self._config, "workerinput", {}):
            return (yield)
        from leased.client.plugin.xdist_worker import was_reordered

        collected = list(items)
        yield
        self._keep_order = was_reordered(collected, items)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        runner = self.runner
        if runner is None:
            return
        try:
            self._end_startup("failed" if session.testsfailed else "passed")
            if "leased_claims" in getattr(self._config, "workerinput", {}):
                from leased.client.plugin.xdist_worker import Worker

                tests = list(self._tests(session.items))
                self._config.pluginmanager.register(
                    Worker(self._config, runner, tests, self._keep_order)
                )
            else:
                left = functools.partial(self._tests, session.items)
                runner.queueing.announce(lambda: send_plan(runner.tenant, left))
        except LeasedError as error:
            raise pytest.UsageError(f"leased: {error}") from None

    def _tests(self, items: list[pytest.Item]) -> Iterator[Planned]:
        started = self.runner.started if self.runner else ()
        for index, item in enumerate(items):
            if not (started and item in started):
                declared = self._declared.get(id(item)) or self._declarations.of(item)
                skipped = will_not_run(item, declared)
                yield index, item, NO_GPU if skipped else demand_for(item, declared)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        output: Any = getattr(self._config, "workeroutput", None)
        if self.runner:
            self.runner.send_release()
            self.runner.meter.allocator.limit(None)
            if output is not None:
                output["leased"] = self.runner.summary.export()


def _header(tenant: Tenant, project: str) -> list[str]:
    cards = [tenant.card(uuid) for uuid in tenant.welcome["order"]]
    sizes = {format_size(card["capacity_bytes"]) for card in cards if card["capacity_bytes"]}
    kind = "simulated card" if tenant.welcome["simulated"] else "card"
    found = f"{plural(len(cards), kind)} ({', '.join(sorted(sizes)) or 'size unknown'})"
    lines = [f"leased: {found} through {tenant.daemon.socket}, project {project}"]
    if tenant.daemon.is_personal:
        lines.append(
            "leased: this daemon is your own, so other users and containers are not coordinated"
        )
    return lines
