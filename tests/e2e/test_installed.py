"""Installed outside the checkout, from a wheel and from a git URL, and run by a real systemd."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from harness import (
    BIN,
    GIB,
    PATIENCE_SECONDS,
    REPOSITORY,
    RIG,
    TESTS,
    Line,
    free_port,
    needs,
    until,
)

# The first test also compiles the meter for two processors, which takes minutes on a loaded host.
pytestmark = [pytest.mark.xdist_group("installed"), pytest.mark.timeout(1200)]
SYSTEM_PYTHON = "/usr/bin/python3"  # an unprivileged user cannot run one from a home folder
# The oldest that pyproject.toml allows, so that the ranges are known to hold.
OLDEST = ["click==8.0.0", "grpcio==1.60.0", "nvidia-ml-py==11.525.150", "prometheus-client==0.18.0",
          "protobuf==3.20.0", "rich==12.0.0", "pytest==8.0.0", "pytest-xdist==3.5.0"]  # fmt: skip
THREE_JOBS = (
    '@pytest.mark.gpu(memory="9GiB")\ndef test_it():\n with raw(9): say("in"); hear("finish")'
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def place():
    """A folder that every user can read, with a git repository of the working tree in it."""
    with tempfile.TemporaryDirectory(prefix="leased-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        skipped = shutil.ignore_patterns(
            ".*", "__pycache__", "*.egg-info", "build", "dist", "*.bin"
        )
        shutil.copytree(REPOSITORY, folder / "source", symlinks=True, ignore=skipped)
        script = "git init -q && git add -A && git -c user.name=t -c user.email=t@example.org commit -qm t"
        run("sh", "-c", script, cwd=folder / "source")
        yield folder


def install(folder, *requirements):
    run(
        SYSTEM_PYTHON if os.path.exists(SYSTEM_PYTHON) else sys.executable,
        "-m",
        "venv",
        "--without-pip",
        folder,
        umask=0o022,
    )
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "-q",
        "--no-compile",
        *requirements,
        umask=0o022,
    )
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(place):
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "-w",
        place / "dist",
        place / "source",
        env={**os.environ, "PATH": str(BIN)},  # with no compiler
    )
    return install(place / "wheel", *(place / "dist").glob("*.whl"), "pytest", "pytest-xdist")


@pytest.fixture(scope="module")
def from_git(place):
    wheels_exist = (
        run(SYSTEM_PYTHON, "-c", "import sys; print(sys.version_info < (3, 13))") == "True\n"
    )
    others = OLDEST if wheels_exist else ["pytest", "pytest-xdist"]
    return install(place / "git", f"git+{(place / 'source').as_uri()}", *others)


@pytest.mark.usefixtures("from_wheel")
def test_one_wheel_has_a_meter_for_each_processor(place):
    [path] = (place / "dist").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        for machine, number in (("x86_64", 62), ("aarch64", 183)):  # as an ELF header names them
            assert wheel.read(f"leased/client/meter/meter-{machine}.bin")[18] == number


@pytest.mark.variants
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_it_does_the_main_job(request, make_host, source):
    host = make_host(daemon=False, stall_seconds=0)  # so that it runs the installed daemon
    host.env["PATH"] = f"{request.getfixturevalue(source)}:/usr/bin:/bin"
    host.start_daemon("--metrics", f"127.0.0.1:{free_port()}")
    host.write(test_it=THREE_JOBS)
    jobs = [
        host.start("pytest", "-p", "leased.client", "-p", "xdist.plugin", n)
        for n in ("-n0", "-n0", "-n1")
    ]
    host.hears("in", 2)
    host.waits("test_it")
    assert "waiting: 1 request" in host.ctl("status")
    host.say("finish")
    for job in jobs:
        assert "no meter" not in job.has(passed=1).output
    assert host.refused() == 0
    host.ctl("report", "--html", "page.html")
    assert "test_it" in (host.suite / "page.html").read_text()
    assert list(host.sizes()) == ["test_it.py::test_it"]


def test_install_notices_what_the_services_user_could_not_read(from_wheel, make_host):
    host = make_host(None, daemon=False)
    host.env["PATH"] = str(from_wheel)
    assert "is in a temporary folder" in host.ctl("install", "--root", host.root, status=2)
    assert not (host.root / "etc").exists()


@needs("setpriv")
@pytest.mark.skipif(bool(os.getuid()), reason="needs root")
@pytest.mark.parametrize(
    ("config", "granted"), [('max_hold = "1s"', True), ('max_hold = "1s"', False), ("", True)]
)
def test_the_service_needs_cap_kill_for_max_hold_and_drops_it_otherwise(
    from_wheel, make_host, config, granted
):
    host = make_host(None, daemon=False, config=config or "\n")
    host.root.chmod(0o777)
    unit = (REPOSITORY / "systemd/leased.service").read_text()
    assert re.findall(r"Capabilit\w+=(.*)", unit) == ["CAP_KILL"] * 2
    as_service = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]
    as_service += ["--inh-caps=+kill", "--ambient-caps=+kill"] * granted
    options = "--simulate=24GiB", "--state-dir", host.state, *host.daemon_options
    host.daemon = host.start(*as_service, from_wheel / "leased", *options)
    host.daemon.prints(" serves ")
    for status in Path(f"/proc/{host.daemon.pid}/task").glob("*/status"):
        assert int(re.search(r"CapPrm:\s+(\w+)", status.read_text())[1], 16) == 32 * bool(
            config and granted
        )
    assert ("lacks CAP_KILL" in host.ctl("status")) == (not granted)
    if config and granted:
        holder = host.holding("holder", "20GiB")
        host.holding("waiter", "20GiB")
        assert "max_hold" in holder.ends(-signal.SIGTERM).output


@needs("setpriv")
@pytest.mark.skipif(bool(os.getuid()), reason="needs root")
def test_two_users_own_daemons_do_not_grant_the_same_memory(from_wheel, make_host):
    host, lines = make_host(None, daemon=False), []
    host.root.chmod(0o777)

    def start(uid):
        folder = host.root / str(uid)
        command = [
            "setpriv",
            f"--reuid={uid}",
            f"--regid={uid}",
            "--clear-groups",
            from_wheel / "leased",
        ]
        host.start(
            *command,
            "--simulate=24GiB",
            "--on-demand=5s",
            "--state-dir",
            folder,
            "--socket",
            folder / "s",
        ).ends()
        lines.append(line := Line(folder / "s"))
        line.ask(hello={})
        return line

    def wish(gib, seconds=2):
        return {"demand": {"memory_bytes": gib * GIB}, "timeout_seconds": seconds}

    try:
        one, other = start(60011), start(60012)
        for line in lines:
            line.send(acquire=wish(14))
        answers = [line.read() for line in lines]
        assert sorted(kind for answer in answers for kind in answer) == ["grant", "refusal"]
        winner, loser = (one, other) if "grant" in answers[0] else (other, one)
        assert "granted by other users" in loser.ask(acquire=wish(14))["refusal"]["message"]
        assert loser.ask(acquire=wish(6, PATIENCE_SECONDS))["grant"] and loser.ask(release={})
        loser.send(acquire=wish(14, seconds=PATIENCE_SECONDS))
        winner.ask(release={})
        assert loser.read()["grant"] and loser.ask(release={})
    finally:
        for line in lines:
            line.__exit__()
        until(lambda: not list(host.root.glob("*/s")), "the daemons leaving")


SESSION = """
set -eux
mount -t tmpfs tmpfs /opt
mkdir -m 700 /opt/leased
cp -r {venv}/* /opt/leased
export PATH=/opt/leased/bin:$PATH PYTHONDONTWRITEBYTECODE=1
leasectl() {{ python -c 'from leased.client.cli.main import main; main()' "$@"; }}
leasectl install --root /run/root 2>&1 | grep 'other users cannot enter /opt/leased'
chmod 755 /opt/leased
leasectl install --root /run/root | grep 'systemctl enable --now leased'
leasectl install --root /run/root | grep 'needs no daemon-reload'
cp /run/root/etc/systemd/system/leased.service /run/units/
# This systemd has one user, and no cgroups or journal. The sandbox is checked by itself.
sed -i -E '/^(User|Protect|Private|Restrict|SystemCall|Ambient|Capability|Lock|RemoveIPC|Limit|State)/d' \\
  /run/units/leased.service
sed -i 's|/var/lib/leased|/run/state|' /run/units/leased.service
env | grep -E '^(GPURIG|LD_)' > /run/rig.env
systemctl daemon-reload
# The driver comes only after the first daemon has ended.
python {rig} unload
systemctl start --no-block leased
until [ "$(systemctl show --value -p MainPID leased)" != 0 ]; do sleep 0.05; done
kill -KILL "$(systemctl show --value -p MainPID leased)"
until [ "$(systemctl show --value -p NRestarts leased)" != 0 ]; do sleep 0.05; done
python {rig} heal
until systemctl is-active --quiet leased; do sleep 0.05; done
cd {suite}
python -m pytest -p no:cacheprovider -p leased.client --leased-mode require
systemctl stop leased
test -d /run/leased
"""
DROP_IN = """
[Unit]
DefaultDependencies=no
[Service]
EnvironmentFile=/run/rig.env
StandardOutput=file:/run/console
StandardError=inherit
"""
UNDER_SYSTEMD = """
import os, signal, subprocess, sys, pytest, rawcuda

def status():
    command = [sys.executable, "-c", "from leased.client.cli.main import main; main()", "status"]
    return subprocess.run(command, capture_output=True, text=True).stdout

@pytest.mark.gpu(memory="9GiB")
def test_under_systemd():
    with rawcuda.hold(9):
        assert "test_under_systemd" in status()
        pid = int(subprocess.check_output("systemctl show --value -p MainPID leased".split()))
        os.kill(pid, signal.SIGKILL)
        while "test_under_systemd" not in status():  # systemd starts it again
            pass
"""


@needs("systemctl", "unshare")
def test_systemd_starts_the_installed_unit_and_restarts_it(place, from_wheel):
    units, suite = place / "units", place / "suite"
    (units / "leased.service.d").mkdir(parents=True)
    (units / "leased.service").touch()
    (units / "leased.service.d" / "test.conf").write_text(DROP_IN)
    suite.mkdir()
    (suite / "test_it.py").write_text(UNDER_SYSTEMD)
    run(*RIG, "run", "true")  # builds the library before the change of user
    rig = [
        from_wheel / "python",
        place / "source/tests/gpurig/gpurig",
        "run",
        "--cards",
        "24GiB",
        "--",
    ]
    script = SESSION.format(venv=from_wheel.parent, suite=suite, rig=rig[1])
    output = run(TESTS / "with-systemd", units, *rig, "bash", "-c", script, cwd="/", timeout=200)
    assert "through /run/leased/leased.sock" in output
    assert "1 passed" in output


@needs("systemd-analyze")
def test_the_unit_is_valid_and_hardened(tmp_path):
    unit = tmp_path / "leased.service"
    unit.write_text(
        (REPOSITORY / "systemd/leased.service")
        .read_text()
        .replace("/usr/local/bin/leased", "/bin/true")
    )
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, "leased.service" in verified.stderr) == (0, False), verified.stderr
    assert (
        "OK"
        in run(
            "systemd-analyze", "security", "--offline=true", "--threshold=30", unit
        ).splitlines()[-1]
    )
