"""A host for one test: emulated cards, a real daemon, and real jobs, all ended afterwards."""

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
REPOSITORY = TESTS.parent
RIG = [sys.executable, str(TESTS / "gpurig" / "gpurig")]
PATIENT_DAEMON = [sys.executable, str(TESTS / "kit" / "patient_daemon.py")]
BIN = Path(sys.executable).parent
GIB, MIB = 2**30, 2**20
PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE_SECONDS", "200"))
PREAMBLE = "import os, sys, subprocess, pytest\nfrom suitekit import *\n"
_PRINT_ENVIRONMENT = (
    "import os, json, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
)
_NOT_INHERITED = re.compile(
    r"LEASED_|PYTEST_|XDG_|GITHUB_|CI_|BUILDKITE|SLURM_|JOB_NAME|BUILD_|GIT_COMMIT|CI$|COLUMNS|PYTHONDONT|.*COLOR"
)


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.01)
    return value


def needs(*programs):
    """Skips where a program is missing. In CI, where all are installed, that is a failure."""
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=f"needs {missing}")


def needs_pytorch(*version):
    installed = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    return pytest.mark.skipif(installed < version, reason=f"needs PyTorch {version}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def add_history(host, rows):
    usual = {
        "ended": time.time() - 100, "seconds": 10, "waited": 0, "uid": 0, "project": "lib",
        "job": "pr", "name": "t", "cards": host.status()["cards"][0]["uuid"], "count": 1,
        "memory_bytes": GIB, "peak_bytes": GIB, "declared": 0, "overrun": 0, "outcome": "passed",
        "origin": 0, "job_number": 0, "tenant": 0,
    }  # fmt: skip
    sql = f"INSERT INTO history ({', '.join(usual)}) VALUES (:{', :'.join(usual)})"
    with contextlib.closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        database.executemany(sql, ({**usual, **row} for row in rows))


def real_card_bytes():
    """The size of this machine's first real card, or 0."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    from leased.driver import ReadFailed
    from leased.driver.nvidia import Nvml

    try:
        driver = Nvml()
        return driver.start() and driver.describe(0)[0].capacity_bytes
    except ReadFailed:
        return 0


class Process:
    def __init__(self, command, log, **options):
        self._log = log
        options.setdefault("stdin", subprocess.DEVNULL)
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, **options
            )
        self.pid = self.popen.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def prints(self, text):
        until(
            lambda: self.popen.poll() is not None or text in self.output, f"{text!r} in the output"
        )
        assert text in self.output, self.output

    def ends(self, status=0):
        self.status = self.popen.wait(PATIENCE_SECONDS)
        assert status is None or self.status == status, self.output
        return self

    def outcomes(self):
        last = self.ends(None).output.strip().splitlines()[-1]
        counts = {word.removesuffix("s"): int(n) for n, word in re.findall(r"(\d+) ([a-z]+)", last)}
        return {word: count for word, count in counts.items() if word != "warning"}

    def has(self, **expected):
        assert self.outcomes() == expected, self.output
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def kill_all(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        if self.popen.stdin:
            self.popen.stdin.close()


class Host:
    """`cards` is for the rig. None means this machine as it is.

    With `stall_seconds`, the daemon takes no stall of the host up to that long for a hung driver.
    """

    def __init__(
        self,
        cards="24GiB",
        *rig_options,
        daemon=True,
        config=None,
        context_ms=20,
        cache=None,
        junit=False,
        stall_seconds=0,
    ):
        self.root = Path(tempfile.mkdtemp(prefix="leased-"))  # short: a socket's path has a limit
        self.root.chmod(0o755)
        self.socket, self.state = self.root / "run" / "s", self.root / "state"
        self.suite, self.signals = self.root / "suite", self.root / "signals"
        self.suite.mkdir()
        self.signals.mkdir()
        self.signals.chmod(0o777)
        if cache:  # a copy, since a selftest replaces the verdict that is there
            shutil.copytree(cache, self.root / "cache")
        self.is_rig = bool(cards)
        self.junit = junit  # whether its pytest jobs write JUnit XML, as CI's do
        self._processes, self._rig, self.daemon = [], None, None
        self.env = {
            name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)
        }
        if cards:
            options = ["--cards", cards, "--context-ms", str(context_ms), *rig_options]
            self._rig = subprocess.Popen(
                [*RIG, "run", *options, "--", sys.executable, "-S", "-c", _PRINT_ENVIRONMENT],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=self.env,
            )  # fmt: skip
            self.env = json.loads(self._rig.stdout.readline())
        self.env.update(
            LEASED_SOCKET=str(self.socket),
            KIT_SIGNALS=str(self.signals),
            XDG_STATE_HOME=str(self.root / "xdg-state"),
            XDG_CACHE_HOME=str(self.root / "cache"),
            XDG_RUNTIME_DIR=str(self.root),
            TMPDIR=str(self.root),
            PYTHONPATH=f"{TESTS / 'kit'}:{TESTS / 'gpurig' / 'python'}",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
            PATH=f"{BIN}:{self.env['PATH']}",
        )
        self.is_patient = self.is_rig and stall_seconds > 0
        self.program = [*PATIENT_DAEMON, stall_seconds] if self.is_patient else ["leased"]
        self.daemon_options = []
        if config:
            (self.root / "config.toml").write_text(config)
            self.daemon_options = ["--config", self.root / "config.toml"]
        self.write(**{"pytest.ini": "[pytest]\n"})
        self._wants_daemon = daemon

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            if self._wants_daemon:
                self.start_daemon()
                if self.is_patient:
                    self.status()  # which waits for each card's first sample
            on_failure.pop_all()
        return self

    def __exit__(self, *error):
        for process in self._processes:
            process.kill_all()
        if self._rig:
            self._rig.communicate()
        log = self.daemon.output if self.daemon else ""
        for folder in self.root.glob("leased-meter-*/*"):  # of jobs that were killed
            for path in Path("/dev/shm").glob(f"{folder.name}*"):
                path.unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)  # ctest's supervisor may be tidying up too
        assert "Traceback" not in log, log

    def describe(self):
        """What the daemon says now, and what each process has printed: for a test that has failed."""
        parts = []
        with contextlib.suppress(OSError, KeyError), self.connect() as line:
            line.socket.settimeout(5)  # it may have been stopped
            parts.append(f"status: {line.ask(status={})['status']}")
        for process in self._processes:
            command = " ".join(process.popen.args)[-100:]
            parts.append(f"{command} ({process.popen.poll()}):\n{process.output[-1500:]}")
        signals = [path.name for path in self.signals.iterdir() if path.suffix != ".xml"]
        parts += [f"{name}: {self.said(name)[-10:]}" for name in signals]
        return "\n".join(parts)

    def start(self, *command, env=None, cwd=None, **options):
        environment = {k: str(v) for k, v in {**self.env, **(env or {})}.items() if v is not None}
        log = self.root / f"output-{len(self._processes)}"
        process = Process(
            [str(word) for word in command], log, env=environment, cwd=cwd or self.suite, **options
        )
        self._processes.append(process)
        return process

    def start_daemon(self, *options, env=None):
        self.daemon = self.start(
            *self.program, "--state-dir", self.state, *self.daemon_options, *options, env=env
        )
        self.daemon.prints(" serves ")

    def kill_daemon(self):
        self.daemon.kill_all()
        assert "Traceback" not in self.daemon.output, self.daemon.output

    def write(self, **files):
        """A name without a dot is a Python file, which gets the usual imports."""
        for name, text in files.items():
            path = self.suite / (name if "." in name else f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(("" if "." in name else PREAMBLE) + textwrap.dedent(text))

    def pytest(self, *arguments, plugin=True, wrapper=(), **options):
        plugins = ["-p", "no:cacheprovider", *(["-p", "leased.client"] if plugin else [])]
        if any(str(word).startswith("-n") for word in arguments):
            plugins += ["-p", "xdist.plugin"]
        if (
            "-W" not in arguments
        ):  # its last collection of garbage is a quarter of a short job's time
            plugins += ["-p", "no:unraisableexception"]
        if self.junit:
            plugins.append(f"--junitxml={self.signals / f'junit-{len(self._processes)}.xml'}")
        return self.start(*wrapper, sys.executable, "-m", "pytest", *plugins, *arguments, **options)

    def python(self, code, *wrapper, **options):
        imports = "import os, sys, subprocess\nfrom suitekit import *\n"
        return self.start(
            *wrapper, sys.executable, "-c", imports + textwrap.dedent(code), **options
        )

    def ctl(self, *arguments, status=0, **options):
        output = self.start("leasectl", *arguments, **options).ends(status).output
        assert "Traceback" not in output, output
        return output

    def lease(self, name, memory, holds=0, wrapper=(), env=None, **arguments):
        """A process that takes a lease, says `name`, and keeps it until `release(name)`."""
        return self.python(
            f"""
            import contextlib, leased.client
            with leased.client.lease({memory!r}, name={name!r}, **{arguments!r}) as lease:
                with raw({holds}) if {holds} else contextlib.nullcontext():
                    say({name!r}, lease.cards)
                    hear({name + ".release"!r})
            """,
            *wrapper,
            env=env,
        )

    def holding(self, name, *arguments, **options):
        process = self.lease(name, *arguments, **options)
        until(lambda: self.said(name) or process.popen.poll() is not None)
        assert self.said(name), process.output
        return process

    def queued(self, name, *arguments, **options):
        process = self.lease(name, *arguments, **options)
        self.waits(name)
        return process

    def release(self, name):
        self.say(f"{name}.release")

    def say(self, name):
        (self.signals / name).write_text("\n")

    def said(self, name):
        path = self.signals / name
        return path.read_text().splitlines() if path.exists() else []

    def hears(self, name, times=1):
        until(lambda: len(self.said(name)) >= times, f"hearing {name}")
        return self.said(name)

    def connect(self):
        return Line(self.socket)

    def status(self):
        with self.connect() as line:
            return line.ask(status={})["status"]

    def holders(self):
        return [holder for card in self.status()["cards"] for holder in card["holders"]]

    def waits(self, name):
        """Until a request with this in its name has been looked at, and must wait."""

        def found():
            waiting = self.status()["waiting"]
            return [w for w in waiting if name in w.get("name", "") and "fresh" not in w["reason"]]

        return until(found, f"{name} waiting")[0]

    def sizes(self):
        with self.connect() as line:
            pages = [line.ask(sizes={})["sizes"]]
            while pages[-1]["more"]:
                pages.append(line.read()["sizes"])
        return {size["name"]: size for page in pages for size in page["sizes"]}

    def peaks(self):
        """The last run's peak in GiB, by test."""
        sizes = self.sizes().items()
        return {name.split("::")[-1]: size["peak_bytes"][-1] / GIB for name, size in sizes}

    def rig(self, *arguments):
        is_silenced = arguments[0] in ("stall", "fail")
        assert not (is_silenced and self.is_patient), "this needs a host with stall_seconds=0"
        return self.start(*RIG, *arguments).ends().output

    def counters(self):
        return json.loads(self.rig("show"))

    def refused(self):
        """A real card keeps no count, so there the suites' own allocations tell."""
        if not self.is_rig:
            return len(self.said("refused"))
        return sum(card["refused"] for card in self.counters())


class Line:
    """The plain door, as another language would use it."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE_SECONDS)
        self.socket.connect(str(path))
        self._lines = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._lines.close()
        self.socket.close()

    def send(self, **call):
        self.socket.sendall(json.dumps(call).encode() + b"\n")

    def read(self):
        while "waiting" in (reply := json.loads(self._lines.readline() or "{}")):
            pass
        return reply

    def ask(self, **call):
        self.send(**call)
        return self.read()
