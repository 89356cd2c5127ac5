"""One pytest process from start to finish: joining the daemon, collection, and leaving."""

import argparse
import atexit
import contextlib
import functools
import json
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from leased.client import cards, compat, naming
from leased.client.block import Lease, describe
from leased.client.compat import pluggy
from leased.client.compat import pytest as private_pytest
from leased.client.demand import beyond
from leased.client.footprint import may_serve
from leased.client.leasing import refusal_error
from leased.client.plugin import options, shield
from leased.client.plugin.declare.declarations import (
    NO_GPU,
    Declaration,
    Declarations,
    note_unittest_reasons,
)
from leased.client.plugin.queue.plan import TESTS_AT_ONCE, Planned, send_ahead, send_plan
from leased.client.plugin.report.summary import warn
from leased.client.plugin.run import interrupt
from leased.client.plugin.runner import Runner
from leased.client.ports import free_port
from leased.client.ranks import launch
from leased.client.tenant import NoGpu, Tenant
from leased.errors import LeasedError
from leased.protocol import AcquireCall, Demand, HelloCall, LearnedSize, Refusal
from leased.structs import changed
from leased.terms import PRIORITIES
from leased.text import plural, printable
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


@shield.shielded
class Session:
    def __init__(self, config: pytest.Config, given: argparse.Namespace) -> None:
        self._config, self._given = config, given
        self._header: list[str] = []
        self._shared: Lease | None = None
        self._beyond_shared: Callable[[Demand], str] = lambda demand: ""
        self._stays = False  # a worker that has finished, and may be serving the others
        self._collected: list[pytest.Item] = []
        self._declared: dict[int, Declaration] = {}  # by a test's id, which is far faster to hash
        self._dispatched = False
        self._unsent: list[pytest.Item] = []
        self.runner: Runner | None = None
        config.pluginmanager.register(self, "leased-session")
        try:
            self._options = options.read(config, given)
            self._declarations = Declarations(config, self._options.default)
            config.add_cleanup(note_unittest_reasons())
            if self._options.mode != "off" and not any(
                getattr(given, name, None) for name in _RUNS_NO_TEST
            ):
                self._join()
        except NoGpu as reason:
            self._header = [f"leased: doing nothing: {reason}"]
        except Exception as error:  # it never runs unguarded
            self._leave()
            cause = error if isinstance(error, LeasedError) else shield.note(error)
            raise pytest.UsageError(f"leased: {cause}") from None

    def _join(self) -> None:
        config, chosen = self._config, self._options
        inherited = json.loads(os.environ.pop(_FROM_CONTROLLER, "{}"))
        self._job_id = inherited.get("job_id") or os.urandom(8).hex()
        project = chosen.project or naming.project_name(config.rootpath)
        each = getattr(self._given, "dist", "") == "each"  # every worker runs it all
        seeds = [] if inherited else self._seeds()  # so that an error is told without a GPU too
        self._supervises = not inherited and bool(getattr(self._given, "numprocesses", 0))
        worker = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
        hello = HelloCall(
            project=project,
            job_id=self._job_id + (str(os.getpid()) if each else ""),
            job_name=naming.job_name(),
            priority=PRIORITIES[chosen.priority],
            default=chosen.default,
            supervisor=self._supervises,
            writes_sizes=chosen.sizes_update,
            worker=int(worker) if inherited and worker.isdecimal() else None,
        )
        require = chosen.mode == "require"
        ranks = None if inherited or self._supervises else launch.find()
        local = cards.Local(*inherited["local"]) if inherited else None
        tenant = Tenant(hello, chosen.timeout, require, local, ranks)
        if inherited and tenant.page:
            tenant.page.note_job(inherited["pid"])
        if shared := tenant.link.welcome.shared:
            self._shared = describe(tenant, shared, 0.0, 0)
            capacity = tenant.card(shared.cards[0]).capacity_bytes
            self._beyond_shared = lambda demand: beyond(demand, shared, capacity)
            self._header = [f"leased: sharing lease {shared.lease}, inside which this run started"]
            config.add_cleanup(tenant.close)
            return tenant.link.close()
        sizes = (tenant.card(uuid).capacity_bytes for uuid in tenant.link.welcome.order)
        self._declarations.capacities = sorted(sizes, reverse=True)
        self._header = _header(tenant, project)
        if ranks and not tenant.leasing.has_ranks:
            self._header.append(
                f"leased: none of the other {ranks.size - 1} local ranks came, so this one leases by itself"
            )
        runner = self.runner = Runner(
            config,
            chosen,
            self._declarations,
            tenant,
            lambda: self._send_seeds(tenant, self._seeds()),
        )
        config.add_cleanup(self._leave)
        if not (tenant.leasing.has_ranks or self._supervises):
            number = interrupt.listen(runner.interrupt)
            tenant.link.say_hello(changed(tenant.link.hello, interrupt_signal=number))
        runner.footprint.allocator.install()
        self._send_seeds(tenant, seeds)
        if tenant.leasing.leads:
            self._add_parts(tenant, seeds, is_worker=bool(inherited))
        call = AcquireCall(name=naming.CONTROLLER if self._supervises else "", startup=True)
        answer = runner.queueing.wait(call)
        if isinstance(answer.reply, Refusal):
            raise refusal_error(answer.reply)
        runner.summary.note_wait("(collection)", answer.waited_seconds)
        tenant.enter(answer.reply)
        runner.footprint.begin(answer.reply)
        runner.startup = call, answer.reply
        for part in (runner, runner.fixtures, runner.summary, runner.timers):
            config.pluginmanager.register(part)

    def _seeds(self) -> list[LearnedSize]:
        if not self._options.sizes:
            return []
        from leased.client.plugin.declare import sizes_file

        return list(sizes_file.read(self._options.sizes, self._options.sizes_update).sizes.values())

    def _send_seeds(self, tenant: Tenant, seeds: list[LearnedSize]) -> None:
        """A worker's have been sent by its controller, but a new daemon needs them again."""
        if seeds and tenant.leasing.leads:
            from leased.client.plugin.report.sizes_update import send_seeds

            send_seeds(tenant, seeds)

    def _add_parts(self, tenant: Tenant, seeds: list[LearnedSize], is_worker: bool) -> None:
        """Register the parts that only some runs need. Importing each would slow every start."""
        if self._options.sizes and self._options.sizes_update:
            from leased.client.plugin.report.sizes_update import Updater

            self._config.pluginmanager.register(Updater(tenant, self._options.sizes))
        if self._supervises and self._given.numprocesses in ("auto", "logical"):
            from leased.client.plugin.xdist.worker_count import WorkerCount

            self._config.pluginmanager.register(WorkerCount(tenant, seeds, self._header.append))
        if self._options.grown and not is_worker:
            from leased.client.plugin.report.grown import Growth

            self._config.pluginmanager.register(Growth(tenant))

    def _end_startup(self, outcome: str) -> None:
        if self.runner and self.runner.startup:
            (_, grant), self.runner.startup = self.runner.startup, None
            footprint = self.runner.footprint
            footprint.hand_back()
            self.runner.leasing.meet()
            self.runner.summary.note_fault("collection", footprint.fault)
            self.runner.tenant.release(grant, outcome, footprint.activity({}), footprint.is_blind)

    def _leave(self) -> None:
        if self.runner:
            with shield.contained():
                self.runner.footprint.allocator.uninstall()
            if self._stays:  # its server stays metered
                atexit.register(self.runner.tenant.close)
            else:
                self.runner.tenant.close()

    def current_lease(self) -> Lease:
        if self.runner and self.runner.run:
            return self.runner.run.lease()
        lease = self._shared or Lease((), (), 0, 0.0, 0)
        return Lease(lease.cards, lease.uuids, lease.memory_bytes, 0.0, free_port(0))

    def pytest_report_header(self) -> list[str]:
        return self._header

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._options.sizes_update and not self.runner:
            why = "this run had no leases of its own, so it learned none"
            terminalreporter.write_line(f"leased: the sizes were not written: {why}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config, runner = self._config, self.runner
        if runner is None:
            return
        supervises = config.pluginmanager.has_plugin("dsession")
        if supervises != self._supervises:
            runner.tenant.link.say_hello(changed(runner.tenant.link.hello, supervisor=supervises))
        if supervises:
            from leased.client.plugin.xdist.controller import Controller

            local = runner.tenant.local._replace(is_checked=True, fallback=runner.tenant.fallback)
            inherited = {"job_id": self._job_id, "local": local, "pid": os.getpid()}
            runner.tenant.visible.environment.set(_FROM_CONTROLLER, json.dumps(inherited))
            config.pluginmanager.register(Controller(config, runner.summary, runner.tenant))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self) -> None:
        """The controller's conftests have started their servers, if they have any."""
        if self.runner and self.runner.startup:
            teaches = (
                self.runner.startup[1].source == "learned" or not self.runner.footprint.is_idle
            )
            with _stopping_on_errors():
                self._end_startup("passed" if teaches and self._supervises else "unused")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        is_first = getattr(self._config, "workerinput", {}).get("workerid", "gw0") == "gw0"
        if self.runner and self.runner.startup and is_first and self.runner.tenant.leasing.leads:
            self._unsent += [node for node in report.result if isinstance(node, pytest.Item)]
            if len(self._unsent) >= TESTS_AT_ONCE:
                items, self._unsent = self._unsent, []
                with _stopping_on_errors():
                    send_ahead(self.runner.tenant, items)

    # Not tryfirst: after the conftests have added their marks, and before -m reads them.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._collected += items  # so that their ids stay theirs
        for item, declaration in zip(items, self._declarations.of_each(items), strict=True):
            self._declared[id(item)] = declaration
            if (declaration.demand.count or 1) > 1 and not item.get_closest_marker("multi_gpu"):
                item.add_marker("multi_gpu")
            if declaration.warning:
                warn(item, declaration.warning)
            if self._shared and (complaint := self._beyond_shared(declaration.demand)):
                warn(item, f"the test {complaint}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection_modifyitems")
    def pytest_probe_libraries(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        config, collected = self._config, list(items)
        yield
        if self.runner:
            pluggy.probe_all(config.pluginmanager)
            private_pytest.probe_all(session, collected)
        if self.runner and "leased_taken" in getattr(config, "workerinput", {}):
            from leased.client.plugin.xdist.worker import Worker, was_reordered

            worker = Worker(config, self.runner, lambda: self._tests(session.items))
            if compat.works(compat.Feature.DISPATCH):
                worker.keep_order = was_reordered(collected, items)
                worker.volunteer()
                self._dispatched = bool(config.pluginmanager.register(worker))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if runner := self.runner:
            # Under another scheduler, a worker may have to wait for its next test.
            is_free = self._dispatched or not hasattr(self._config, "workerinput")
            runner.is_dispatched = self._dispatched
            runner.queueing.keeps = is_free and not (
                self._options.report or self._options.sizes_update
            )
            with _stopping_on_errors():
                self._end_startup("failed" if session.testsfailed else "passed")
                if not self._dispatched:
                    left = functools.partial(self._tests, session.items)
                    runner.queueing.announce(lambda: send_plan(runner.tenant, left))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    @shield.exempt
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Where the loop is ours, it cannot go on after a bug. The run then stops as under -x."""
        try:
            return (yield)
        except Exception as error:
            if not shield.is_ours(error):
                raise
            session.shouldfail = f"leased: {shield.note(error)}"
            raise session.Failed(session.shouldfail) from None

    def _tests(self, items: list[pytest.Item]) -> Iterator[Planned]:
        started = self.runner.started if self.runner else ()
        for index, item in enumerate(items):
            if not (started and item in started):
                declared = self._declared.get(id(item)) or self._declarations.of(item)
                yield index, item, self._declarations.demand_for(item, declared) or NO_GPU

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        output: Any = getattr(self._config, "workeroutput", None)
        if self.runner:
            self.runner.tenant.link.hurry()
            self.runner.send_release()
            if exitstatus != pytest.ExitCode.INTERRUPTED and not session.shouldfail:
                with contextlib.suppress(LeasedError):
                    self.runner.leasing.finish()
            if output is not None:
                output["leased"] = self.runner.summary.export()
                self._stay_if_serving(output)
            self.runner.footprint.lift_cap()

    def _stay_if_serving(self, output: dict[str, object]) -> None:
        """Like the controller, it then keeps its memory until the other workers have finished."""
        if self.runner and may_serve():
            self._stays = output["leased_stays"] = True
            link = self.runner.tenant.link
            with contextlib.suppress(LeasedError):
                link.say_hello(changed(link.hello, supervisor=True))


@contextlib.contextmanager
def _stopping_on_errors() -> Iterator[None]:
    try:
        yield
    except LeasedError as error:
        raise pytest.UsageError(f"leased: {error}") from None


def _header(tenant: Tenant, project: str) -> list[str]:
    own = [tenant.card(uuid) for uuid in tenant.link.welcome.order]
    sizes = {format_size(card.capacity_bytes) for card in own if card.capacity_bytes}
    kind = "simulated card" if tenant.link.welcome.simulated else "card"
    found = f"{plural(len(own), kind)} ({', '.join(sorted(sizes)) or 'size unknown'})"
    lines = [f"leased: {found} through {tenant.link.daemon.socket}, project {project}"]
    if tenant.fallback and not tenant.link.welcome.simulated:
        result = "New tests get whole cards, and only PyTorch is capped"
        lines.append(f"leased: there is no meter: {printable(tenant.fallback)}. {result}")
    if tenant.link.daemon.is_personal:
        lines.append(
            "leased: this daemon is your own, so containers are not coordinated, and users take no turns"
        )
    return lines
