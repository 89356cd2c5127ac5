"""The process that stays beside one run of ctest. It tells examples/leased.cmake what to set."""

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
from leased.client.ctest.door import Caller, open_door
from leased.client.ctest.keeper import LOOK_SECONDS, Keeper, Terms
from leased.client.ctest.running import RunningTest
from leased.client.leasing import Waiter
from leased.client.meter import install
from leased.client.tenant import NoGpu, Tenant
from leased.client.visible import NO_PREALLOCATION
from leased.errors import LeasedError, Refused
from leased.processes import Process, all_pids, environment_of, lineage, lives, read_process
from leased.protocol import AcquireCall, Demand
from leased.structs import changed
from leased.text import printable

USHER = "LEASED_CTEST"  # the path of its door
_FRONT = ".door"
_RUNS_NO_TEST = ("-N", "--show-only", "--print-labels")


def start(project: str, timeout_seconds: float) -> None:
    """Returns once the settings are printed, as CMake code. The usher goes on in a child."""
    ctest = read_process(os.getppid())
    assert ctest
    done, doing = os.pipe()
    _fork(lambda: _Usher(ctest, doing).attend(project, timeout_seconds))
    os.close(doing)
    os.read(done, 1)


def _fork(work: Callable[[], None]) -> None:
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


class _Usher(Waiter):
    def __init__(self, ctest: Process, doing: int) -> None:
        self._ctest, self._doing = ctest, doing
        self._arguments = os.fsdecode(Path(f"/proc/{ctest.pid}/cmdline").read_bytes()).split("\0")
        # By pid:
        self._processes: dict[int, RunningTest | None] = {}  # None for one that is no test's
        self._kept: dict[int, str] = {}  # the names of the tests that have started CUDA

    def attend(self, project: str, timeout_seconds: float) -> None:
        os.setsid()  # so that it can tidy up after a Ctrl-C
        self._borrow_log()
        is_nested = USHER in environment_of(self._ctest.pid)
        os.environ.pop(USHER, None)  # ctest reads the recipe again for each step of a dashboard
        try:
            if (
                is_nested
                or mode() == "off"
                or any(w.startswith(_RUNS_NO_TEST) for w in self._arguments)
            ):
                return self._settle("aside")
            hello = hello_for(project)
            own = Tenant(changed(hello, supervisor=True), timeout_seconds, mode() == "require")
            with contextlib.closing(own) as tenant:
                if tenant.link.welcome.shared:
                    return self._settle("aside")
                if not tenant.page:
                    tenant.link.say_hello(changed(tenant.link.hello, supervisor=False))
                    return self._lock(tenant, timeout_seconds)
                # It stays a tenant only so that the daemon knows of the run between its tests.
                tenant.page.close()
                tenant.visible.close()
                os.environ["LEASED_TENANT"] = str(tenant.link.welcome.tenant)
                local = tenant.local._replace(is_checked=True)
                self._usher(Terms(hello, local, timeout_seconds, self._ctest))
        except NoGpu:
            self._settle("aside")
        except LeasedError as error:
            self._settle("error", LEASED_ERROR=printable(str(error)))

    def still_waiting(self) -> None:
        if not lives(self._ctest):
            raise Refused("ctest has ended")

    def _borrow_log(self) -> None:
        """Notices go to ctest's standard error. ctest waits for ours to close, and hides a test's."""
        log = Path(f"/proc/{self._ctest.pid}/fd/2")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(log.stat().st_mode):  # there, ctest would write over them
                os.dup2(os.open(log, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), 2)

    def _settle(self, way: str, variables: Mapping[str, str] = {}, **settings: str) -> None:
        """Answer the recipe: `variables` are for the tests' environment, and `settings` for it."""
        named = {f"ENV{{{name}}}": value for name, value in variables.items()}
        for name, value in {**named, **settings, "LEASED_WAY": way}.items():
            escaped = re.sub(r'([\\"$])', r"\\\1", value)
            os.write(1, os.fsencode(f'set({name} "{escaped}")\n'))
        os.dup2(os.open(os.devnull, os.O_RDWR), 1)
        os.dup2(1, 0)
        os.close(self._doing)

    def _lock(self, tenant: Tenant, timeout_seconds: float) -> None:
        """Without a meter, the whole run has the cards to itself, and its tests take turns."""
        self.tell(f"there is no meter: {printable(tenant.fallback)}. ctest gets whole cards.")
        call = AcquireCall(name="(ctest)", demand=Demand(exclusive=True, all_cards=True))
        with leased(tenant, call, timeout_seconds, self, only_leased=False) as block:
            self._settle("locked", {"LEASED_TENANT": str(tenant.link.welcome.tenant)})
            block.outcome = "unused"
            while lives(self._ctest):
                time.sleep(LOOK_SECONDS)

    def _usher(self, terms: Terms) -> None:
        files = install.write(terms.local.driver, terms.local.nvml, door=_FRONT)
        try:
            with open(files.page, "xb") as claim, open_door(Path(files.page + _FRONT)) as door:
                fcntl.flock(claim, fcntl.LOCK_SH)  # or the files would be taken for abandoned
                defaults = {k: v for k, v in NO_PREALLOCATION.items() if k not in os.environ}
                self._settle(
                    "metered",
                    {**defaults, USHER: files.page + _FRONT},
                    LEASED_FOLDER=files.folder,
                    LEASED_USUAL_TIMEOUT=self._usual_timeout(),
                )
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)
                while lives(self._ctest):
                    if select.select([door], [], [], LOOK_SECONDS)[0]:
                        self._show_in(door, files, terms)
                    self._keep_time(files.page + _FRONT)
        finally:
            install.remove(files)

    def _usual_timeout(self) -> str:
        """For a test without the property. Empty where a preset or a script may have set another."""
        words = " ".join(self._arguments)
        found = re.search(r" --timeout[ =]([\d.]+)", words)
        if not (found or re.search(r" (--preset|-S|--script)", words)):
            with contextlib.suppress(OSError):
                text = Path("DartConfiguration.tcl").read_text(errors="replace")
                found = re.search(r"^TimeOut: *([\d.]+)", text, re.M)
        return found[1] if found else ""

    def _show_in(self, front: socket.socket, files: install.Files, terms: Terms) -> None:
        """Send the caller on to its test's keeper, which is started if need be."""
        caller = Caller(front)
        line = list(lineage(caller.pid))
        own = next((p for p in line if p.parent == self._ctest.pid or p.pid in self._kept), None)
        name = environment_of(caller.pid).get(running.NAME)  # for one that has left its parent
        own = own or next(filter(None, (read_process(pid) for pid in self._first_of(name))), None)
        if not (process := own or next(iter(line), None)):
            return caller.answer("")
        path = Path(f"{files.page}.{process.pid}")
        if process.pid not in self._kept:
            found = environment_of(process.pid)  # a program that lists its tests has no name
            test = RunningTest(process, found, is_detached=not (own and running.NAME in found))

            def keep() -> None:
                caller.line.close()
                front.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    Keeper(test, door, terms).keep()
                finally:
                    path.unlink(missing_ok=True)

            self._kept[process.pid] = "" if test.is_detached else test.name
            with open_door(path) as door:
                _fork(keep)
        return caller.answer(path)

    def _first_of(self, name: str | None) -> list[int]:
        """The pid of the test of this name, as its variable has it, if that is running."""
        children = (p for p in map(read_process, all_pids()) if p and p.parent == self._ctest.pid)
        return [p.pid for p in children if name and environment_of(p.pid).get(running.NAME) == name]

    def _keep_time(self, door: str) -> None:
        """For the tests that have no keeper to do that."""
        pids = set(all_pids())
        self._kept = {pid: name for pid, name in self._kept.items() if pid in pids}
        self._processes = {pid: test for pid, test in self._processes.items() if pid in pids}
        for pid in pids - self._processes.keys():
            process, found = read_process(pid), environment_of(pid)
            if process and running.NAME in found and found.get(USHER) == door:
                self._processes[pid] = RunningTest(process, found)
            elif not (
                process and process.parent == self._ctest.pid
            ):  # which may not have begun yet
                self._processes[pid] = None
        tests = sorted(filter(None, self._processes.values()), key=lambda t: t.process.start_ticks)
        timed = set(self._kept.values())
        for test in tests:
            if test.name not in timed and self._is_awaited(test):
                timed.add(test.name)
                test.keep_time()

    def _is_awaited(self, test: RunningTest) -> bool:
        """ctest waits for a test's own process, and then for any that keeps its output open."""
        if test.process.parent == self._ctest.pid:
            return True
        with contextlib.suppress(OSError):
            read = map(running.pipe_at, Path(f"/proc/{self._ctest.pid}/fd").iterdir())
            return not set(test.pipes()).isdisjoint(read)
        return False
