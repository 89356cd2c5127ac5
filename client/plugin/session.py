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
from leased.client.demand import excess_notice
from leased.client.footprint import may_serve
from leased.client.leasing import refusal_error
from leased.client.plugin import bugs, options
from leased.client.plugin.declare.declarations import NO_GPU, Declaration, Declarations
from leased.client.plugin.declare.foreign import note_unittest_reasons
from leased.client.plugin.queue.plan import (
    TESTS_AT_ONCE,
    Planned,
    send_ahead,
    send_file_sizes,
    send_plan,
)
from leased.client.plugin.queue.timers import Timers
from leased.client.plugin.report.per_test import warn
from leased.client.plugin.run import interrupt
from leased.client.plugin.runner import HeldLease, Runner
from leased.client.ports import free_port
from leased.client.ranks import launch
from leased.client.tenant import NoGpu, Tenant
from leased.errors import LeasedError, Refused
from leased.protocol import AcquireCall, Demand, Grant, HelloCall, LearnedSize, Refusal
from leased.structs import changed
from leased.terms import PRIORITIES
from leased.text import plural, printable
from leased.units import format_size

# The variable by which a controller passes its job to its workers. They need that before xdist
# gives them any input.
_FROM_CONTROLLER = "LEASED_CONTROLLER"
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


@bugs.caught_in_hooks
class Session:
    """The hooks that run once in a process. Those for each test are the `Runner`'s."""

    def __init__(self, config: pytest.Config, given: argparse.Namespace) -> None:
        self._config, self._given = config, given
        self.runner: Runner | None = None  # None where this process takes no leases
        self._header: list[str] = []
        self._enclosing: Lease | None = None  # the lease inside which this process was started
        self._beyond_enclosing: Callable[[Demand], str] = lambda demand: ""
        self._stays = False  # a worker that has finished, and may be serving the others
        self._collected: list[pytest.Item] = []  # held, so that no other object gets their ids
        self._declared: dict[int, Declaration] = {}  # by `id(item)`, which is far faster to hash
        self._unsent: list[pytest.Item] = []  # collected since the last `send_ahead`
        config.pluginmanager.register(self, "leased-session")
        try:
            self._options = options.read(config, given)
            self._declarations = Declarations(config, self._options.default)
            config.add_cleanup(note_unittest_reasons())
            runs_tests = not any(getattr(given, name, None) for name in _RUNS_NO_TEST)
            if runs_tests and self._options.mode != "off":
                self._join()
        except NoGpu as reason:
            self._header = [f"leased: doing nothing: {reason}"]
        except Exception as error:  # stop, so that no test runs unguarded
            self._leave()
            cause = error if isinstance(error, LeasedError) else bugs.note(error)
            raise pytest.UsageError(f"leased: {cause}") from None

    def _join(self) -> None:
        """Become the daemon's tenant, and start leasing unless a lease encloses this process."""
        inherited = json.loads(os.environ.pop(_FROM_CONTROLLER, "{}"))
        self._job_id = inherited.get("job_id") or os.urandom(8).hex()
        self._is_controller = not inherited and bool(getattr(self._given, "numprocesses", 0))
        project = self._options.project or naming.project_name(self._config.rootpath)
        # The file is read first, so that an error in it is reported without a GPU too. A worker's
        # sizes have been sent by its controller.
        file_sizes = [] if inherited else self._read_file_sizes()
        hello = self._hello(project, is_worker=bool(inherited))
        ranks = None if inherited or self._is_controller else launch.find()
        local = cards.Local(**inherited["local"]) if inherited else None
        tenant = Tenant(hello, self._options.timeout, self._options.mode == "require", local, ranks)
        if inherited and tenant.page:
            tenant.page.note_job(inherited["pid"])
        if enclosing := tenant.link.welcome.shared:
            return self._run_inside(tenant, enclosing)
        sizes = (tenant.card(uuid).capacity_bytes for uuid in tenant.link.welcome.order)
        self._declarations.capacities = sorted(sizes, reverse=True)
        self._header = _header(tenant, project)
        if ranks and not tenant.leasing.has_ranks:
            self._header.append(
                f"leased: none of the other {ranks.size - 1} local ranks came, so this one leases by itself"
            )
        self._start_runner(tenant, file_sizes, is_worker=bool(inherited))

    def _hello(self, project: str, is_worker: bool) -> HelloCall:
        job_id = self._job_id
        if getattr(self._given, "dist", "") == "each":  # every worker runs it all, as its own job
            job_id += str(os.getpid())
        worker = os.environ.get("PYTEST_XDIST_WORKER", "").removeprefix("gw")
        return HelloCall(
            project=project,
            job_id=job_id,
            job_name=naming.job_name(),
            priority=PRIORITIES[self._options.priority],
            default=self._options.default,
            supervisor=self._is_controller,
            writes_sizes=self._options.sizes_update,
            worker=int(worker) if is_worker and worker.isdecimal() else None,
        )

    def _run_inside(self, tenant: Tenant, enclosing: Grant) -> None:
        """Let all tests run under the enclosing lease."""
        self._enclosing = describe(tenant, enclosing, 0.0, 0)
        capacity = tenant.card(enclosing.cards[0]).capacity_bytes
        self._beyond_enclosing = lambda demand: excess_notice(demand, enclosing, capacity)
        self._header = [f"leased: sharing lease {enclosing.lease}, inside which this run started"]
        self._config.pluginmanager.register(Timers())
        self._config.add_cleanup(tenant.close)
        tenant.link.close()

    def _start_runner(self, tenant: Tenant, file_sizes: list[LearnedSize], is_worker: bool) -> None:
        """Set up the hooks for each test, and wait for the lease that covers collection."""
        runner = self.runner = Runner(
            self._config,
            self._options,
            self._declarations,
            tenant,
            send_file_sizes=lambda: send_file_sizes(tenant, self._read_file_sizes()),
        )
        self._config.add_cleanup(self._leave)
        if not (tenant.leasing.has_ranks or self._is_controller):
            number = interrupt.listen(runner.interrupt)
            tenant.link.say_hello(changed(tenant.link.hello, interrupt_signal=number))
        runner.footprint.allocator.install()
        send_file_sizes(tenant, file_sizes)
        if tenant.leasing.leads:
            self._add_parts(tenant, file_sizes, is_worker)
        call = AcquireCall(name=naming.CONTROLLER if self._is_controller else "", startup=True)
        answer = runner.queueing.wait(call)
        if isinstance(answer.reply, Refusal):
            raise refusal_error(answer.reply)
        runner.summary.note_wait("(collection)", answer.waited_seconds)
        tenant.enter(answer.reply)
        runner.footprint.begin(answer.reply)
        runner.collection_lease = HeldLease(call, answer.reply)
        for part in (runner, runner.fixtures, runner.summary, runner.timers):
            self._config.pluginmanager.register(part)

    def _read_file_sizes(self) -> list[LearnedSize]:
        if not self._options.sizes:
            return []
        from leased.client.plugin.declare import sizes_file

        found = sizes_file.read(self._options.sizes, may_be_missing=self._options.sizes_update)
        return list(found.sizes.values())

    def _add_parts(self, tenant: Tenant, file_sizes: list[LearnedSize], is_worker: bool) -> None:
        """Register the parts that only some runs need. Importing each would slow every start."""
        if self._options.sizes and self._options.sizes_update:
            from leased.client.plugin.report.sizes_update import Updater

            self._config.pluginmanager.register(Updater(tenant, self._options.sizes))
        if self._is_controller and self._given.numprocesses in ("auto", "logical"):
            from leased.client.plugin.xdist.worker_count import WorkerCount

            self._config.pluginmanager.register(
                WorkerCount(tenant, file_sizes, self._header.append)
            )
        if self._options.grown and not is_worker:
            from leased.client.plugin.report.grown import GrownTests

            self._config.pluginmanager.register(GrownTests(tenant))

    def _end_collection_lease(self, outcome: str) -> None:
        if (runner := self.runner) and runner.collection_lease:
            grant = runner.collection_lease.grant
            runner.collection_lease = None
            footprint = runner.footprint
            footprint.hand_back()
            runner.leasing.meet()
            runner.summary.note_fault("collection", footprint.fault)
            was_denied = footprint.was_denied()
            usage = runner.tenant.release(
                grant, outcome, footprint.activity({}), footprint.is_blind
            )
            denial = usage.denial or Refusal(message="See the daemon's log for the cause.")
            if was_denied and denial.cause != "too_big":  # a probe may have caught it, and skipped
                raise Refused(f"the suite was refused memory as it was collected. {denial.message}")

    def _leave(self) -> None:
        if self.runner:
            with bugs.caught():
                self.runner.footprint.allocator.uninstall()
            if self._stays:  # its server stays metered
                atexit.register(self.runner.tenant.close)
            else:
                self.runner.tenant.close()

    def current_lease(self) -> Lease:
        if self.runner and self.runner.run:
            return self.runner.run.lease()
        lease = self._enclosing or Lease((), (), 0, 0.0, 0)
        return Lease(lease.cards, lease.uuids, lease.memory_bytes, 0.0, free_port(0))

    def pytest_report_header(self) -> list[str]:
        return self._header

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._options.sizes_update and not self.runner:
            why = "this run had no leases of its own, so it learned none"
            terminalreporter.write_line(f"leased: the sizes were not written: {why}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Set up an xdist controller. Only now is it certain whether this process is one."""
        config, runner = self._config, self.runner
        if runner is None:
            return
        is_controller = config.pluginmanager.has_plugin("dsession")
        if is_controller != self._is_controller:
            runner.tenant.link.say_hello(
                changed(runner.tenant.link.hello, supervisor=is_controller)
            )
        if is_controller:
            from leased.client.plugin.xdist.controller import Controller

            local = runner.tenant.local._replace(is_checked=True, fallback=runner.tenant.fallback)
            inherited = {"job_id": self._job_id, "local": local._asdict(), "pid": os.getpid()}
            runner.tenant.visible.environment.set(_FROM_CONTROLLER, json.dumps(inherited))
            config.pluginmanager.register(Controller(config, runner.summary, runner.tenant))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self) -> None:
        """End the controller's lease. Its conftests have started their servers, if they have any."""
        if (runner := self.runner) and runner.collection_lease:
            is_learned = runner.collection_lease.grant.source == "learned"
            updates_size = (is_learned or not runner.footprint.is_idle) and self._is_controller
            with _stopping_on_errors():
                self._end_collection_lease("passed" if updates_size else "unused")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Have the daemon read sizes during collection. One process of the job does so for all."""
        is_first = getattr(self._config, "workerinput", {}).get("workerid", "gw0") == "gw0"
        if self.runner and self.runner.collection_lease and is_first and self.runner.leasing.leads:
            self._unsent += [node for node in report.result if isinstance(node, pytest.Item)]
            if len(self._unsent) >= TESTS_AT_ONCE:
                items, self._unsent = self._unsent, []
                with _stopping_on_errors():
                    send_ahead(self.runner.tenant, items)

    # Not tryfirst: after the conftests have added their marks, and before -m reads them.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._collected += items
        # An inferred count adds the marker only for -m. The suite's hooks, or -k, might drop the test.
        marks_inferred = "multi_gpu" in self._config.getoption("markexpr", "")
        for item, declaration in zip(items, self._declarations.of_each(items), strict=True):
            self._declared[id(item)] = declaration
            count = (declaration.demand if marks_inferred else declaration.explicit).count
            if (count or 1) > 1 and not item.get_closest_marker("multi_gpu"):
                item.add_marker("multi_gpu")
            if declaration.warning:
                warn(item, declaration.warning)
            if self._enclosing and (complaint := self._beyond_enclosing(declaration.demand)):
                warn(item, f"the test {complaint}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_collection_modifyitems")
    def pytest_probe_libraries(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        """Check the libraries' private names, and then offer this worker for dispatch."""
        config, collected = self._config, list(items)
        yield
        if self.runner:
            pluggy.probe_all(config.pluginmanager)
            private_pytest.probe_all(session, collected)
        if self.runner and "leased_taken" in getattr(config, "workerinput", {}):
            from leased.client.plugin.xdist.worker import Worker, was_reordered

            worker = Worker(config, self.runner, lambda: self._tests_left(session.items))
            if compat.works(compat.Feature.DISPATCH):
                worker.keep_order = was_reordered(collected, items)
                worker.volunteer()
                self.runner.is_dispatched = bool(config.pluginmanager.register(worker))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if runner := self.runner:
            # Under another scheduler, a worker may have to wait for its next test. And these two
            # options need the daemon's answer to each release.
            has_next_test = runner.is_dispatched or not hasattr(self._config, "workerinput")
            needs_answers = self._options.report or self._options.sizes_update
            runner.queueing.reuses_leases = has_next_test and not needs_answers
            with _stopping_on_errors():
                self._end_collection_lease("failed" if session.testsfailed else "passed")
                if not runner.is_dispatched:
                    left = functools.partial(self._tests_left, session.items)
                    runner.queueing.announce(lambda: send_plan(runner.tenant, left))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    @bugs.catches_its_own
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Stop the run as under -x after a bug in a worker's loop, which cannot go on without it."""
        try:
            return (yield)
        except Exception as error:
            if not bugs.is_ours(error):
                raise
            session.shouldfail = f"leased: {bugs.note(error)}"
            raise session.Failed(session.shouldfail) from None

    def _tests_left(self, items: list[pytest.Item]) -> Iterator[Planned]:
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
        """Keep a worker, and its memory, until the others have finished, if it may be serving them.

        The daemon then treats it like a controller.
        """
        if self.runner and may_serve():
            self._stays = output["leased_stays"] = True
            link = self.runner.tenant.link
            with contextlib.suppress(LeasedError):
                link.say_hello(changed(link.hello, supervisor=True))


@contextlib.contextmanager
def _stopping_on_errors() -> Iterator[None]:
    """Turn leased's errors into the kind with which pytest stops, without a traceback."""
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
