"""The ctest supervisor, which stays beside one run. It tells examples/leased.cmake what to set."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import stat
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from leased.client.block import hello_for, leased, mode
from leased.client.ctest import running
from leased.client.ctest.running import RunningTest
from leased.client.ctest.sockets import Caller, listen_at
from leased.client.ctest.tenant import LOOK_SECONDS, CtestRun, CtestTenant, await_caller
from leased.client.leasing import WhileWaiting
from leased.client.meter import install
from leased.client.tenant import NoGpu, Tenant
from leased.client.visible import NO_PREALLOCATION
from leased.errors import LeasedError, Refused
from leased.processes import Process, all_pids, environment_of, lineage, lives, read_process
from leased.protocol import AcquireCall, Demand
from leased.structs import changed
from leased.text import printable

SOCKET = "LEASED_CTEST"  # the variable with the path of the supervisor's socket
_SOCKET_SUFFIX = ".socket"
_RUNS_NO_TEST = ("-N", "--show-only", "--print-labels")


def start(project: str, timeout_seconds: float) -> None:
    """Fork the supervisor, and return once it has printed the recipe's settings, as CMake code."""
    ctest = read_process(os.getppid())
    assert ctest
    awaited, ready = os.pipe()
    _fork(lambda: _Supervisor(ctest, ready).serve(project, timeout_seconds))
    os.close(ready)
    os.read(awaited, 1)


def _fork(work: Callable[[], None]) -> None:
    """Run `work` in a child, which tidies up on SIGTERM and never returns."""

    def end(number: int, frame: object) -> NoReturn:
        sys.exit()

    if os.fork():
        return
    try:
        signal.signal(signal.SIGTERM, end)
        work()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


class _Supervisor(WhileWaiting):
    def __init__(self, ctest: Process, ready: int) -> None:
        self._ctest = ctest
        self._ready = ready  # a pipe that is closed once the recipe has its settings
        self._arguments = os.fsdecode(Path(f"/proc/{ctest.pid}/cmdline").read_bytes()).split("\0")
        # By pid:
        self._processes: dict[int, RunningTest | None] = {}  # None for one that is no test's
        self._with_tenant: dict[int, str] = {}  # the names of the tests that have started CUDA

    def serve(self, project: str, timeout_seconds: float) -> None:
        """Choose how the run is guarded (metered, locked or not at all), and guard it to its end."""
        os.setsid()  # so that it can tidy up after a Ctrl-C
        signal.signal(signal.SIGTERM, self._end)
        self._use_ctests_stderr()
        is_nested = SOCKET in environment_of(self._ctest.pid)
        os.environ.pop(SOCKET, None)  # ctest reads the recipe again for each step of a dashboard
        runs_no_test = any(argument.startswith(_RUNS_NO_TEST) for argument in self._arguments)
        try:
            if is_nested or mode() == "off" or runs_no_test:
                return self._tell_recipe("aside")
            hello = changed(hello_for(project), interrupt_signal=signal.SIGTERM.value)
            own = Tenant(changed(hello, supervisor=True), timeout_seconds, mode() == "require")
            with contextlib.closing(own) as tenant:
                if tenant.link.welcome.shared:
                    return self._tell_recipe("aside")
                if not tenant.page:
                    tenant.link.say_hello(changed(tenant.link.hello, supervisor=False))
                    return self._lease_whole_cards(tenant, timeout_seconds)
                # This process stays a tenant only so that the daemon knows of the run between its tests.
                tenant.page.close()
                tenant.visible.close()
                os.environ["LEASED_TENANT"] = str(tenant.link.welcome.tenant)
                local = tenant.local._replace(is_checked=True)
                self._supervise(CtestRun(hello, local, timeout_seconds, self._ctest))
        except NoGpu:
            self._tell_recipe("aside")
        except LeasedError as error:
            self._tell_recipe("error", LEASED_ERROR=printable(str(error)))

    def _end(self, number: int, frame: object) -> NoReturn:
        """Kill ctest before leaving, since its further tests would have no leases."""
        self.tell("this run has been ended, so ctest is killed.")
        running.kill_all(self._ctest)
        sys.exit()

    def still_waiting(self) -> None:
        if not lives(self._ctest):
            raise Refused("ctest has ended")

    def _use_ctests_stderr(self) -> None:
        """Send notices to ctest's standard error. ctest waits for ours to close, and hides a test's."""
        log = Path(f"/proc/{self._ctest.pid}/fd/2")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(log.stat().st_mode):  # there, ctest would write over them
                os.dup2(os.open(log, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), 2)

    def _tell_recipe(self, way: str, variables: Mapping[str, str] = {}, **settings: str) -> None:
        """Answer the recipe: `variables` are for the tests' environment, and `settings` for itself."""
        named = {f"ENV{{{name}}}": value for name, value in variables.items()}
        for name, value in {**named, **settings, "LEASED_WAY": way}.items():
            escaped = re.sub(r'([\\"$])', r"\\\1", value)
            os.write(1, os.fsencode(f'set({name} "{escaped}")\n'))
        os.dup2(os.open(os.devnull, os.O_RDWR), 1)
        os.dup2(1, 0)
        os.close(self._ready)

    def _lease_whole_cards(self, tenant: Tenant, timeout_seconds: float) -> None:
        """Hold all the cards for the whole run, since there is no meter. Its tests take turns."""
        self.tell(f"there is no meter: {printable(tenant.fallback)}. ctest gets whole cards.")
        call = AcquireCall(name="(ctest)", demand=Demand(exclusive=True, all_cards=True))
        with leased(tenant, call, timeout_seconds, self, only_leased=False) as block:
            self._tell_recipe("locked", {"LEASED_TENANT": str(tenant.link.welcome.tenant)})
            block.outcome = "unused"
            while lives(self._ctest):
                time.sleep(LOOK_SECONDS)

    def _supervise(self, run: CtestRun) -> None:
        """Put a meter in the tests' way, and answer its calls until ctest ends."""
        files = install.write(run.local.driver, run.local.nvml, socket_suffix=_SOCKET_SUFFIX)
        path = files.page + _SOCKET_SUFFIX
        try:
            with open(files.page, "xb") as claim, listen_at(Path(path)) as listener:
                fcntl.flock(claim, fcntl.LOCK_SH)  # or the files would be taken for abandoned
                defaults = {k: v for k, v in NO_PREALLOCATION.items() if k not in os.environ}
                self._tell_recipe(
                    "metered",
                    {**defaults, SOCKET: path},
                    LEASED_FOLDER=files.folder,
                    LEASED_USUAL_TIMEOUT=self._usual_timeout(),
                )
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                while lives(self._ctest):
                    if select.select([listener], [], [], LOOK_SECONDS)[0]:
                        self._redirect_caller(listener, files, run)
                    self._enforce_timeouts(path)
        finally:
            install.remove(files)

    def _usual_timeout(self) -> str:
        """The limit of a test without TIMEOUT. Empty where only ctest can know that."""
        words = " ".join(self._arguments)
        found = re.match(r".* --timeout[ =]([\d.]+)", words, re.S)  # the last counts
        if not (found or re.search(r" (--preset|-S|--script|--overwrite)", words)):
            with contextlib.suppress(OSError):
                text = Path("DartConfiguration.tcl").read_text(errors="replace")
                found = re.search(r"^TimeOut: *([\d.]+)", text, re.M)
        return found[1] if found else ""

    def _redirect_caller(
        self, own_listener: socket.socket, files: install.Files, run: CtestRun
    ) -> None:
        """Send the next caller on to its test's tenant, which is forked if need be."""
        caller = Caller(own_listener)
        ancestry = list(lineage(caller.pid))
        own = self._test_among(ancestry) or self._test_named_by(caller.pid)
        if not (process := own or next(iter(ancestry), None)):
            return caller.answer("")
        path = Path(f"{files.page}.{process.pid}")
        if process.pid not in self._with_tenant:
            found = environment_of(process.pid)  # a program that lists its tests has no name
            test = RunningTest(process, found, is_detached=not (own and running.NAME in found))

            def be_tenant() -> None:
                caller.connection.close()
                own_listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    if await_caller(test, listener, run):
                        CtestTenant(test, listener, run).serve()
                finally:
                    path.unlink(missing_ok=True)

            self._with_tenant[process.pid] = "" if test.is_detached else test.name
            with listen_at(path) as listener:
                _fork(be_tenant)
        return caller.answer(path)

    def _test_among(self, ancestry: list[Process]) -> Process | None:
        """The nearest of these processes that ctest has started, or that has a tenant."""
        found = (p for p in ancestry if p.parent == self._ctest.pid or p.pid in self._with_tenant)
        return next(found, None)

    def _test_named_by(self, pid: int) -> Process | None:
        """The running test that this process's variables name, for one that has left its parent."""
        if not (name := environment_of(pid).get(running.NAME)):
            return None
        children = (p for p in map(read_process, all_pids()) if p and p.parent == self._ctest.pid)
        return next((p for p in children if environment_of(p.pid).get(running.NAME) == name), None)

    def _enforce_timeouts(self, own_socket: str) -> None:
        """Enforce the TIMEOUT of each test that has no tenant to do so."""
        pids = set(all_pids())
        self._with_tenant = {pid: name for pid, name in self._with_tenant.items() if pid in pids}
        self._processes = {pid: test for pid, test in self._processes.items() if pid in pids}
        for pid in pids - self._processes.keys():
            process, found = read_process(pid), environment_of(pid)
            if process and running.NAME in found and found.get(SOCKET) == own_socket:
                self._processes[pid] = RunningTest(process, found)
            elif not process or process.parent != self._ctest.pid:  # a child may yet become a test
                self._processes[pid] = None
        tests = sorted(filter(None, self._processes.values()), key=lambda t: t.process.start_ticks)
        timed = set(self._with_tenant.values())
        for test in tests:
            if test.name not in timed and self._is_awaited(test):
                timed.add(test.name)
                test.enforce_timeout(is_ctests_child=test.process.parent == self._ctest.pid)

    def _is_awaited(self, test: RunningTest) -> bool:
        """Whether ctest waits for this process: a test's own, or one that keeps its output open."""
        if test.process.parent == self._ctest.pid:
            return True
        with contextlib.suppress(OSError):
            read = map(running.pipe_at, Path(f"/proc/{self._ctest.pid}/fd").iterdir())
            return not set(test.pipes()).isdisjoint(read)
        return False
