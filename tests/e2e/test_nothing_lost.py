"""A full disk or a daemon that stands still costs nothing that was stored, and no job."""

import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from harness import GIB, TESTS, until

NEWER = """
from leased.daemon import main, schema
schema.MIGRATIONS.append("CREATE TABLE added (x)")
main.main()
"""
SMALL_DISK = "mount -t tmpfs -o size=2m tmpfs {0} && echo mounted && exec sleep 600"


@pytest.fixture
def on_small_disk(make_host):
    """A host whose state is on a real filesystem of 2 MiB, at `host.disk` as seen from here."""
    host = make_host(daemon=False)
    host.state.mkdir()
    keeper = host.start(
        "unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_DISK.format(host.state)
    )
    keeper.prints("mounted")
    host.disk = Path(f"/proc/{keeper.pid}/root{host.state}")

    def start_daemon():
        enter = "nsenter", "--target", keeper.pid, "--user", "--mount", "--preserve-credentials"
        host.daemon = host.start(*enter, *host.program, "--state-dir", host.state)
        host.daemon.prints(" serves ")

    host.start_daemon = start_daemon
    return host


def fill(folder):
    with (
        pytest.raises(OSError, match="No space"),
        open(folder / "filler", "wb", buffering=0) as file,
    ):
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("before", ["killed", "stopped", "an upgrade"])
def test_a_daemon_that_starts_on_a_full_disk_knows_what_is_stored(on_small_disk, before):
    host = on_small_disk
    host.start_daemon()
    host.python("use(9)", "leasectl", "run", "--name=learned", "--").ends()
    host.holding("running", "16GiB")
    host.ctl("drain", "0")
    host.daemon.signal(signal.SIGKILL if before == "killed" else signal.SIGTERM)
    host.daemon.ends(None)
    (host.disk / "leased.db-shm").unlink(missing_ok=True)
    fill(host.disk)
    if before == "an upgrade":
        host.program = "python", "-c", NEWER
    host.start_daemon()
    status = host.status()
    assert status["cards"][0]["state"] == "drained" and "Cannot write" in status["problems"][0]
    host.ctl("resume", "0")
    host.queued("second", "16GiB")
    assert host.peaks()["learned"] > 9
    (host.disk / "filler").unlink()
    until(lambda: not host.status()["problems"])
    host.kill_daemon()
    host.start_daemon()
    assert host.peaks()["learned"] > 9 and host.status()["cards"][0]["state"] == "ok"
    assert [holder["name"] for holder in host.holders()] == ["running"]


def test_an_export_that_fails_leaves_the_old_one(host):
    host.ctl("run", "true")
    host.write(**{"sizes.json": "old"})
    limited = "sh", "-c", 'trap "" XFSZ; ulimit -f 0; exec leasectl sizes export sizes.json'
    assert host.start(*limited).ends(None).status
    assert (host.suite / "sizes.json").read_text() == "old"
    assert not list(host.suite.glob(".leased-*"))
    host.ctl("sizes", "export", "sizes.json")
    assert '"true"' in (host.suite / "sizes.json").read_text()


def test_what_is_saved_does_not_swell_with_each_restart(host):
    host.write(test_it='@pytest.mark.gpu(memory="1GiB")\n@pytest.mark.parametrize("n", range(4))\n'
               "def test_it(n): use(1); say('in'); hear('go')")  # fmt: skip
    job, lengths = host.pytest("-n2"), []
    host.hears("in", 2)
    for _ in range(3):
        host.kill_daemon()
        with closing(sqlite3.connect(host.state / "leased.db")) as database:
            lengths += database.execute("SELECT sum(length(memento)) FROM tenants").fetchone()
        host.start_daemon()
    assert lengths[2] <= lengths[1] + 10 < lengths[0] * 1.1
    host.say("go")
    job.has(passed=4)


def test_jobs_wait_for_a_daemon_that_is_alive_but_silent(host):
    """The usual 30 s are made short, since a LEASED_RESTART_WAIT that is set would win."""
    brief = "from leased.client import connection, discovery as d\n"
    brief += (
        "d.RESTART_WAIT, d.LEAST_SILENCE_SECONDS, connection.NOTICE_SECONDS = '100ms', 1, 1.5\n"
    )
    holder = host.holding("holder", "20GiB")
    waiter = host.python(
        brief + "from leased.client import lease\nwith lease('9GiB', name='w'): use(9)"
    )
    host.waits("w")
    host.daemon.signal(signal.SIGSTOP)
    waiter.prints("the daemon is silent")
    host.daemon.signal(signal.SIGCONT)
    host.release("holder")
    holder.ends(), waiter.ends()


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_run_that_has_finished_ends_with_its_pipe_while_the_daemon_is_stopped(host, workers):
    host.write(test_it="def test_it(): use(1); say('in'); hear('stopped')")
    run = f"{sys.executable} -m pytest -p leased.client -p xdist.plugin {workers} --junitxml=x.xml"
    job = host.start("bash", "-o", "pipefail", "-c", f"{run} 2>&1 | cat")
    host.hears("in")
    host.daemon.signal(signal.SIGSTOP)
    host.say("stopped")
    job.has(passed=1).ends(0)


def test_the_daemon_still_reaches_a_log_that_is_a_pipe(host):
    code = "from suitekit import *; say('in'); hear('never')"
    job = host.start("sh", "-c", f'leasectl run --memory={GIB}B python -c "{code}" 2>&1 | cat')
    host.hears("in")
    host.ctl("cancel", host.holders()[0]["id"], "--reason=enough")
    assert "as it ran: enough" in job.ends().output


def test_arguments_that_an_upgrade_had_no_room_to_wipe_go_at_the_next_start(on_small_disk):
    host, old = on_small_disk, on_small_disk.root / "old.db"
    with closing(sqlite3.connect(old)) as database, database:
        database.executescript((TESTS / "formats" / "learned-3.sql").read_text())
        columns = ", ".join(row[1] for row in database.execute("PRAGMA table_info(history)"))
        others = columns.removeprefix("id, ")
        for _ in range(3000):
            database.execute(f"INSERT INTO history ({others}) SELECT {others} FROM history LIMIT 1")
        database.execute("UPDATE history SET name = 'deploy --token=hunter2' WHERE id % 10 = 0")
    shutil.copy(old, host.disk / "leased.db")
    spare = shutil.disk_usage(host.disk).free - int(2.6 * old.stat().st_size)
    (host.disk / "filler").write_bytes(bytes(spare))
    host.start_daemon()
    assert "arguments may still be in" in host.daemon.output
    (host.disk / "filler").unlink()
    host.kill_daemon()
    host.start_daemon()
    assert [path for path in host.disk.iterdir() if b"hunter2" in path.read_bytes()] == []
