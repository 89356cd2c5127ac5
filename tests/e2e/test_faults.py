"""Whatever dies."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest
from harness import GIB, until

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]


def test_a_killed_holders_memory_is_granted_when_it_is_gone_and_not_before(make_host):
    host = make_host("24GiB", "--linger-ms", "1500")
    for arguments in ({"memory": "20GiB"}, {"memory": None, "exclusive": True}):
        name = str(len(arguments))
        victim = host.holding(f"victim{name}", "20GiB", holds=20)
        heir = host.queued(f"heir{name}", holds=20, **arguments)
        victim.kill_all()
        host.release(f"heir{name}")
        heir.ends()
    assert host.refused() == 0


def test_without_leased_a_killed_holders_memory_is_still_in_the_way(make_host):
    host = make_host("24GiB", "--linger-ms", "600000")
    victim = host.python("with raw(20): say('held'); hear('never')")
    host.hears("held")
    victim.kill_all()
    assert "out of memory" in host.python("use(20)").ends(1).output


def test_a_surviving_child_stays_charged_and_is_named(host):
    host.write(
        test_server="""
        @pytest.mark.gpu(memory="20GiB")
        def test_server():
            code = "from suitekit import *\\nwith raw(19): say('server', os.getpid()); hear('stop')"
            subprocess.run([sys.executable, "-c", code])
    """
    )
    job = host.pytest(env={"LEASED_JOB_NAME": "nightly"})
    [server] = host.hears("server")
    job.signal(signal.SIGKILL)
    heir = host.queued("heir", "20GiB", holds=20)
    until(lambda: [holder["state"] for holder in host.holders()] == ["survivor"])
    shown = host.ctl("status")
    assert "nightly" in shown
    assert f"pid {server}" in shown.partition("left behind: ")[2]
    host.say("stop")
    host.release("heir")
    heir.ends()
    assert host.refused() == 0


def test_a_stopped_or_flooding_client_delays_nobody(host):
    stopped = host.holding("stopped", "2GiB")
    stopped.signal(signal.SIGSTOP)
    with host.connect() as deaf, host.connect() as halting:
        halting.socket.sendall(b'{"hello": {')
        deaf.socket.setblocking(False)
        with pytest.raises(BlockingIOError):  # the daemon stops reading from one that does not read
            while True:
                deaf.socket.send(b'{"hello": {"observer": true}}\n' * 1000)
        host.holding("other", "2GiB")


def test_leases_waiters_and_drains_outlive_the_daemon(make_host):
    host = make_host("2x24GiB")
    host.ctl("drain", "1")
    holder = host.holding("unused grant", "20GiB")
    waiters = [host.queued(name, "20GiB", holds=20) for name in ("first", "second", "third")]
    before = [holder["id"] for holder in host.holders()]
    for _ in range(2):
        host.kill_daemon()
        host.start_daemon()
        until(lambda: len(host.status()["waiting"]) == 3)
    assert [waiter["name"] for waiter in host.status()["waiting"]] == ["first", "second", "third"]
    assert [holder["id"] for holder in host.holders()] == before
    for name in ("unused grant", "first", "second", "third"):
        host.release(name)
    for process in (holder, *waiters):
        process.ends()
    assert [(card["contexts"], card["refused"]) for card in host.counters()] == [(3, 0), (0, 0)]


def test_restarts_under_load_fail_no_test_and_lose_nothing(host):
    host.write(
        test_load="""
        @pytest.mark.parametrize("n", range(30))
        @pytest.mark.gpu(memory="9GiB")
        def test_it(n):
            with raw(9):
                say("ran", (os.environ["JOB"], n))
                hear("restarted" + str(min(len(said("ran")) // 15, 3)))
    """
    )
    host.say("restarted0")
    jobs = [host.pytest(workers, env={"JOB": workers}) for workers in ("-n0", "-n3")]
    for restart in (1, 2, 3):
        host.hears("ran", restart * 15)
        host.kill_daemon()
        host.say(f"restarted{restart}")
        host.start_daemon()
    for job in jobs:
        job.has(passed=30)
    assert len(set(host.said("ran"))) == len(host.said("ran")) == 60
    assert {max(size["peak_bytes"]) for size in host.sizes().values()} == {9 * GIB}
    assert host.refused() == 0
    until(lambda: not host.holders())


@pytest.mark.parametrize("change", [{"boot": "an earlier boot"}, {"start_ticks": 1}])
def test_a_reboot_or_a_reused_pid_revives_no_lease(host, change):
    host.holding("old", "20GiB")
    host.kill_daemon()
    with closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        [(identity,)] = database.execute("SELECT identity FROM tenants")
        database.execute(
            "UPDATE tenants SET identity = ?", [json.dumps({**json.loads(identity), **change})]
        )
    host.start_daemon()
    assert host.holders() == []


def test_a_lease_that_ended_while_the_driver_hung_is_not_revived(make_host):
    host = make_host(stall_seconds=0)
    holder = host.python("""
        import json, socket
        with socket.socket(socket.AF_UNIX) as door, door.makefile() as replies:
            door.connect(SOCKET)
            door.sendall(b'{"hello": {}}\\n{"acquire": {}}\\n')
            say("granted", next(line for line in replies if "grant" in line))
            hear("release")
            door.sendall(b'{"release": {}}\\n')
            say("released", next(line for line in replies if "usage" in line))
            hear("never")
    """)
    host.hears("granted")
    host.rig("stall", 1000)
    until(lambda: host.status()["cards"][0]["state"] == "silent")
    host.say("release")
    host.hears("released")
    host.kill_daemon()
    host.start_daemon()
    assert (host.holders(), holder.popen.poll()) == ([], None)


def test_a_damaged_database_does_not_stop_leasing(host):
    host.daemon.signal(signal.SIGTERM)
    host.daemon.ends()
    (host.state / "leased.db").write_bytes(b"not a database" * 1000)
    host.start_daemon()
    host.holding("goes on", "1GiB")
    assert "The database was damaged" in host.ctl("status")
    assert b"not a database" * 1000 in [
        path.read_bytes() for path in host.state.glob("*.damaged-*")
    ]


def test_a_full_disk_does_not_stop_leasing(make_host):
    host = make_host(daemon=False)
    host.state.mkdir()
    script = f'mount -t tmpfs -o size=1m tmpfs {host.state} && exec "$@"'
    mounted = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"
    host.daemon = host.start(*mounted, *host.program, "--state-dir", host.state)
    host.daemon.prints(" serves ")
    filler = f"/proc/{host.daemon.pid}/root{host.state}/filler"
    with pytest.raises(OSError, match="No space"), open(filler, "wb") as file:
        file.write(bytes(2**20))
    host.write(test_it="def test_it(): use(2)")
    host.pytest().has(passed=1)
    assert "disk is full" in host.status()["problems"][0]
    host.write(test_it="def test_it(gpu_lease): assert gpu_lease.memory_bytes >> 30 == 2; use(2)")
    host.pytest().has(passed=1)  # a later job still has the size
    assert list(host.sizes()) == ["test_it.py::test_it"]
    os.unlink(filler)
    until(lambda: not host.status()["problems"])
    assert list(host.sizes()) == ["test_it.py::test_it"]


def test_a_daemon_that_goes_away_stops_the_run_and_nothing_runs_unguarded(host):
    host.write(
        test_it="def test_one(): say('running'); hear('killed')\ndef test_two(): say('unguarded')"
    )
    job = host.pytest(env={"LEASED_RESTART_WAIT": "200ms"})
    host.hears("running")
    host.kill_daemon()
    host.say("killed")
    assert "no daemon answers" in job.ends(1).output
    assert not host.said("unguarded")


def test_a_frozen_daemon_is_not_waited_for_for_ever(host):
    host.daemon.signal(signal.SIGSTOP)
    job = host.pytest(env={"LEASED_RESTART_WAIT": "1s"})
    assert "has said nothing for 5s" in host.ctl("status", status=69)
    assert "has said nothing for 5s" in job.ends(4).output


def test_jobs_in_containers_share_a_card(host):
    host.write(
        test_it='@pytest.mark.gpu(memory="9GiB")\ndef test_it():\n with raw(9): say("in"); hear("finish")'
    )
    jobs = [host.pytest(wrapper=CONTAINER) for _ in range(3)]
    host.hears("in", 2)
    host.waits("test_it")
    assert sum(holder["used_bytes"] > 9 * GIB for holder in host.holders()) == 2
    host.say("finish")
    for job in jobs:
        job.has(passed=1)
    assert host.refused() == 0


def test_a_container_numbers_only_the_cards_that_it_sees(make_host):
    host = make_host("3x24GiB")
    host.write(
        test_it="""
        @pytest.mark.gpu(memory="9GiB")
        def test_it(gpu_lease):
            assert (gpu_lease.cards, os.environ["CUDA_VISIBLE_DEVICES"]) == ((2,), "0")
            use(9)
    """
    )
    host.pytest(wrapper=CONTAINER, env={"GPURIG_CARDS": "2"}).has(passed=1)
    assert [card["contexts"] for card in host.counters()] == [0, 0, 1]


@pytest.mark.parametrize("blindness", ["the driver", "the daemon"])
def test_jobs_share_a_card_where_no_process_can_be_named(make_host, blindness):
    host = make_host(
        "24GiB", "--pids", "hidden" if blindness == "the driver" else "exact", daemon=False
    )
    host.daemon = host.start(
        *CONTAINER * (blindness == "the daemon"), *host.program, "--state-dir", host.state
    )
    host.daemon.prints(" serves ")
    pair = [host.holding(name, "5GiB", holds=5) for name in ("one", "two")]
    assert "names no processes" in host.ctl("status")
    # Its own context and fixture must not keep a job waiting.
    host.write(
        test_it="""
        @pytest.fixture(scope="module")
        def model():
            with raw(12): yield

        @pytest.mark.gpu(memory="16GiB")
        def test_loads(model): pass

        @pytest.mark.gpu(memory="22.5GiB")
        def test_trains(model): use(10.5)
    """
    )
    job = host.pytest()
    host.waits("test_loads")
    pair[0].kill_all()
    host.release("two")
    job.has(passed=2)
    assert host.refused() == 0


def test_a_lost_card_leaves_service_and_the_others_go_on(make_host):
    host = make_host("2x24GiB")
    host.rig("lose", "0")
    assert "Card 0: the driver has lost it" in host.ctl("status")
    host.kill_daemon()
    host.start_daemon()
    host.write(
        test_it="""
        def test_one(gpu_lease):
            use(1)
            assert gpu_lease.cards == (1,)

        @pytest.mark.multi_gpu
        def test_two(): pass
    """
    )
    assert "card 0 is lost" in host.pytest().has(passed=1, error=1).output


def test_while_the_driver_hangs_nothing_is_granted_and_status_says_so(make_host):
    host = make_host(stall_seconds=0)
    host.rig("stall", "600")
    until(lambda: host.status()["problems"])
    waiter = host.queued("patient", "1GiB")
    host.kill_daemon()
    host.start_daemon()
    assert host.waits("patient")["reason"] == "waits for the driver to answer"
    assert "the driver has not answered" in host.ctl("status")
    assert not host.said("patient")
    host.rig("stall", "0")
    host.release("patient")
    waiter.ends()


@pytest.mark.parametrize(
    ("option", "why"), [("--mig", "no slice in sight"), ("--no-memory-info", "no memory figures")]
)
def test_a_card_without_memory_figures_takes_one_lease_at_a_time(make_host, option, why):
    host = make_host("24GiB", option)
    host.holding("first", "1GiB", holds=1)
    host.write(test_it='@pytest.mark.gpu(memory="20GiB")\ndef test_it(): use(20)')
    job = host.pytest()
    host.waits("test_it")
    assert f"{why}, so it takes one lease at a time" in host.ctl("status")
    host.release("first")
    job.has(passed=1)
    assert host.peaks() == {"first": 1, "test_it": 20}


@pytest.mark.thorough
def test_a_short_chaos_run(make_host):
    from chaos import run_chaos

    tally = run_chaos(make_host("2x24GiB", stall_seconds=0), seconds=20, seed=1)
    assert tally["daemon kills"] and tally["tests passed"]


def test_a_card_that_gives_only_errors_holds_up_no_other(make_host):
    host = make_host("2x24GiB", stall_seconds=0)
    victim = host.holding("both", "20GiB", count=2)
    host.rig("fail", "1")
    victim.kill_all()
    host.holding("heir", "20GiB", holds=20)
    assert [card["state"] for card in host.status()["cards"]] == ["ok", "lost"]


def test_a_command_keeps_its_lease_if_only_leasectl_is_killed(host):
    code = "from suitekit import *; say('command', os.getpid()); hear('go'); use(20)"
    wrapper = host.start("leasectl", "run", "--memory=20GiB", "python", "-c", code)
    [command] = host.hears("command")
    wrapper.signal(signal.SIGKILL)
    until(lambda: [holder["pid"] for holder in host.holders()] == [int(command)])
    heir = host.queued("heir", "20GiB", holds=20)
    host.say("go")
    host.release("heir")
    heir.ends()
    assert host.refused() == 0


@pytest.mark.variants
@pytest.mark.parametrize(
    "damage",
    [
        "tenants SET memento = 'x' WHERE memento LIKE '%first%'",
        "tenants SET identity = CAST(x'ff' AS TEXT) WHERE memento LIKE '%first%'",
        """tenants SET memento = replace(memento, '"port": ', '"port": [], "x": ') WHERE memento LIKE '%first%'""",
        "facts SET value = '[]'",
        "projects SET context_bytes = 'x'",
        "sizes SET peak_bytes = 'x' WHERE name LIKE '%one'",
        "sizes SET seconds = 'x' WHERE name LIKE '%one'",
    ],
)
def test_a_damaged_row_is_all_that_is_lost(host, damage):
    host.write(test_it="def test_one(): use(1)\ndef test_two(): use(2)")
    host.pytest().has(passed=2)
    host.holding("first", "1GiB"), host.holding("second", "1GiB")
    host.kill_daemon()
    with closing(sqlite3.connect(host.state / "leased.db")) as database, database:
        assert database.execute(f"UPDATE {damage}").rowcount
    host.start_daemon()
    assert len(host.holders()) == 2 - damage.startswith("tenants")
    assert len(host.sizes()) == 2 - damage.startswith("sizes")
    host.release("first"), host.release("second")
    host.pytest().has(passed=2)
    assert "damaged" in host.status()["problems"][0]
    assert not list(host.state.glob("*.damaged-*"))


def test_a_killed_tests_context_is_no_overrun(host):
    for name, holds in (("within", 9), ("beyond", 11)):
        holder = host.holding(name, "9GiB", holds=holds)
        until(lambda holds=holds: host.holders()[0].get("used_bytes", 0) > holds * GIB)
        holder.kill_all()
        until(lambda: not host.holders())
    overruns = [line for line in host.daemon.output.splitlines() if "overrun" in line]
    assert len(overruns) == 1 and "beyond" in overruns[0]
