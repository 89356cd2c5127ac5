"""`leasectl run`. It uses the plain socket, since gRPC's threads and child processes do not mix."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from leased import commands
from leased.client.block import hello_for, holding
from leased.client.demand import demand_of
from leased.client.link import Link
from leased.client.ranks import launch
from leased.errors import Refused
from leased.processes import environment_of
from leased.structs import changed
from leased.text import printable
from leased.units import parse_duration

CANNOT_EXECUTE, NOT_FOUND = 126, 127  # as in a shell
LOOK_SECONDS = 2.0  # between checks that the user's own daemon lives. A growth waits longer for it
_SENT_BY_KERNEL = 0x80  # SI_KERNEL
_FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
    signal.SIGALRM,
}  # fmt: skip


def run_under_lease(
    command: list[str],
    memory: str | None,
    count: str | None,
    exclusive: bool,
    name: str,
    project: str,
    timeout: str,
    priority: str,
    announce: bool,
) -> NoReturn:
    """Run the command under a lease, and exit as it did."""
    demand = demand_of(memory, count, exclusive)
    timeout_seconds = parse_duration(timeout)
    if not shutil.which(command[0]):  # before waiting an hour to find out
        exists = os.sep in command[0] and os.path.exists(command[0])
        _complain(f"{command[0]}: {'cannot be executed' if exists else 'command not found'}")
        sys.exit(CANNOT_EXECUTE if exists else NOT_FOUND)
    name = name.strip() or commands.name_of(command)
    hello = changed(hello_for(project.strip(), priority), is_command=True)
    ranks = launch.find()
    if ranks:  # a shell or a pod may export a rank's variables for a launcher that is yet to run
        ranks = ranks._replace(is_patient=False)
    with holding(name, demand, timeout_seconds, hello, for_child=True, ranks=ranks) as block:
        if announce:
            _complain("the lease is granted")
        status = _run(command, block.tenant.link if block.tenant else None)
        block.outcome = "failed" if status else "passed"
    if block.overrun:
        _complain(f"the command {block.overrun}")
    if block.harm and not status:
        raise Refused(f"the command's status of 0 does not count: {block.harm}")
    if status < 0:  # die of the command's signal
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _run(command: list[str], link: Link | None) -> int:
    """Run the command, and pass signals on to it. Returns its status, or minus its fatal signal."""
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        if link:
            link.join_as_command()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        child = _start(command, in_child)
    except OSError as error:
        _complain(f"{command[0]}: {error.strerror}")
        return CANNOT_EXECUTE
    # Not sigtimedwait: if its time runs out while this process is stopped, Python returns garbage.
    signal.setitimer(signal.ITIMER_REAL, LOOK_SECONDS, LOOK_SECONDS)
    while True:
        received = signal.sigwaitinfo(awaited)
        if (received.si_signo, received.si_code) == (signal.SIGALRM, _SENT_BY_KERNEL):
            if link:
                link.revive_daemon()
        elif received.si_signo == signal.SIGCHLD:
            if child.poll() is not None:
                signal.setitimer(signal.ITIMER_REAL, 0)
                return child.returncode
        elif received.si_code != _SENT_BY_KERNEL or received.si_signo == signal.SIGHUP:
            os.kill(child.pid, received.si_signo)  # the child gets a terminal's Ctrl-C by itself


def _start(command: list[str], in_child: Callable[[], None]) -> subprocess.Popen[bytes]:
    """Start the command as `env` or `timeout` would."""
    # Where no locale is set, Python has set this variable for itself.
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    if (locale := environment_of(os.getpid()).get("LC_CTYPE")) is not None:
        environment["LC_CTYPE"] = locale

    def start(words: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(words, env=environment, close_fds=False, preexec_fn=in_child)

    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])  # it has no #!


def _complain(text: str) -> None:
    print(f"leasectl: {printable(text)}", file=sys.stderr, flush=True)
