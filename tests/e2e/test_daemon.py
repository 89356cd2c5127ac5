"""Finding and starting the daemon, its two sockets, and its limits."""

import json
import os
import signal
import socket
import struct

import grpc
import pytest
from harness import GIB, REPOSITORY, Line, real_card_bytes, until

from leased.daemon import handler
from leased.processes import read_process
from leased.rpc import leased_pb2 as pb
from leased.rpc.paths import HOST_SOCKET
from leased.terms import MAX_MESSAGE_BYTES

needs_no_gpu = pytest.mark.skipif(bool(real_card_bytes()), reason="this machine has a GPU")
needs_no_host_daemon = pytest.mark.skipif(
    HOST_SOCKET.parent.exists(), reason="a daemon is set up here"
)
UNSPEAKABLE = (rb'{"\ud800": {}}', rb'{"acquire": {"\ud800": 1}}', rb'{"hello": {"key": "\ud800"}}',
               b'{"cancel": {"id": %s}}' % (b"9" * 5000))  # fmt: skip
UNSET = {"LEASED_SOCKET": None}


def daemon_pid(path):
    with Line(path) as line:
        return struct.unpack(
            "iII", line.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]


@pytest.fixture
def bare(request, make_host):
    """Cards, and nothing set up."""
    host = make_host(getattr(request, "param", "24GiB"), daemon=False)
    host.env.pop("LEASED_SOCKET")
    host.socket = host.root / "leased" / "leased.sock"
    yield host
    for path in host.root.glob("**/*.sock"):
        os.kill(pid := daemon_pid(path), signal.SIGKILL)
        until(lambda pid=pid: not read_process(pid))


@needs_no_host_daemon
def test_with_nothing_set_up_jobs_start_one_daemon_between_them(bare):
    bare.write(
        test_it='@pytest.mark.gpu(memory="9GiB")\ndef test_it():\n with raw(9): say("in"); hear("finish")'
    )
    (bare.root / "elsewhere").mkdir()
    jobs = [bare.pytest() for _ in range(2)]
    bare.hears("in", 2)
    jobs.append(bare.pytest(env={"XDG_RUNTIME_DIR": bare.root / "elsewhere"}))
    bare.waits("test_it")
    first = daemon_pid(bare.socket)
    os.kill(first, signal.SIGKILL)  # the waiter starts another
    until(lambda: next(bare.root.rglob("daemon.log")).read_text().count("serves 1 card") == 2)
    until(lambda: "waiting: 1 request" in bare.ctl("status"))
    bare.say("finish")
    for job in jobs:
        assert "containers are not coordinated" in job.has(passed=1).output
    assert bare.refused() == 0


@needs_no_host_daemon
@pytest.mark.parametrize("bare", ["2x24GiB"], indirect=True)
def test_one_users_allocations_with_different_cards_both_work(bare):
    bare.write(test_it="def test_it():\n with raw(14): say('in'); hear('finish')")
    jobs = [bare.pytest(env={"GPURIG_CARDS": card}) for card in "01"]
    bare.hears("in", 2)
    shown = [json.loads(bare.ctl("status", "--json", env={"GPURIG_CARDS": c})) for c in "01"]
    assert [[card["uuid"][-1] for card in status["cards"]] for status in shown] == [["0"], ["1"]]
    bare.say("finish")
    for job in jobs:
        job.has(passed=1)


def test_a_daemon_started_on_demand_leaves_when_idle(make_host):
    host = make_host(daemon=False)
    starter = host.start("leased", "--on-demand", "2s", "--state-dir", host.state).ends()
    assert " serves " in starter.output
    until(lambda: not host.socket.exists())


@needs_no_host_daemon
def test_require_wants_the_hosts_daemon(bare):
    assert "systemctl start leased" in bare.pytest("--leased-mode=require").ends(4).output
    assert "no daemon answers" in bare.ctl("status", status=69)


def test_a_daemon_that_is_set_up_but_absent_is_an_error(make_host):
    host = make_host(daemon=False)
    brief = {"LEASED_RESTART_WAIT": "200ms"}
    output = host.pytest(env=brief).ends(4).output
    assert f"no daemon answers at {host.socket}" in output
    assert "Traceback" not in output
    assert "systemctl start leased" in host.ctl("run", "--", "true", env=brief, status=69)
    assert "systemctl start leased" in host.ctl("status", status=69)


@needs_no_gpu
@needs_no_host_daemon
def test_without_a_gpu_the_plugin_does_nothing_and_the_daemon_says_why(make_host):
    host = make_host(None, daemon=False)
    host.write(test_it='@pytest.mark.gpu(memory="900GiB")\ndef test_it(): pass')
    assert "doing nothing: no NVIDIA GPU" in host.pytest(env=UNSET).has(passed=1).output
    assert (
        "doing nothing: CUDA_VISIBLE"
        in host.pytest(env={"CUDA_VISIBLE_DEVICES": ""}).has(passed=1).output
    )
    complaint = host.start("leased", "--state-dir", host.state).ends(72).output
    assert "leased --simulate 2x24GiB" in complaint
    assert "Traceback" not in complaint


@needs_no_gpu
@needs_no_host_daemon
def test_simulated_cards_need_no_gpu_and_no_settings(make_host):
    host = make_host(None, daemon=False)
    host.env.pop("LEASED_SOCKET")
    host.socket = host.root / "leased" / "leased.sock"
    host.start("leased", "--simulate", "2x24GiB").prints("serves 2 simulated cards")
    host.holding("both", "20GiB", count=2)
    host.write(test_it='@pytest.mark.gpu(memory="20GiB")\ndef test_it(): pass')
    job = host.pytest()
    host.waits("test_it")
    assert "These cards are simulated" in host.ctl("status")
    host.release("both")
    assert "2 simulated cards" in job.has(passed=1).output
    report = json.loads(host.ctl("report", "--json"))
    assert [card["used_share"] for card in report["cards"]] == [None, None]
    assert report["oversized"] == []


def test_a_daemon_that_cannot_start_says_why_and_disturbs_nothing(host):
    host.holding("lease", "1GiB")
    (host.root / "notes").write_text("mine")
    (host.root / "bad.toml").write_text("cards = [7]")
    elsewhere = ["--socket", host.root / "other", "--state-dir", host.root / "other-state"]
    for arguments, status, complaint in (
        (elsewhere[2:], 73, "another leased already serves"),
        ([*elsewhere[:2], "--state-dir", host.state], 73, "another leased already uses"),
        (["--socket", host.root / "notes"], 73, "is not a socket"),
        (["--socket", "/tmp/" + "x" * 120], 2, "choose a shorter one"),
        ([*elsewhere, "--config", host.root / "bad.toml"], 2, "'7' does not name one card"),
        ([*elsewhere, "--metrics", "9835"], 2, "write it like 127.0.0.1:9835"),
    ):
        output = host.start("leased", *arguments).ends(status).output
        assert complaint in output
        assert len(output.splitlines()) == 1
    assert (host.root / "notes").read_text() == "mine"
    assert "lease" in host.ctl("status")


def grpc_method(channel, name, streams=False):
    kind = channel.unary_stream if streams else channel.unary_unary
    return kind(f"/leased.v1.Leased/{name}", response_deserializer=pb.Reply.FromString)


def test_a_lease_through_grpc(host):
    host.holding("hog", "20GiB")
    request = pb.AcquireCall(name="remote", demand={"memory_bytes": 20 * GIB}).SerializeToString()
    with host.connect() as line, grpc.insecure_channel(f"unix:{host.socket}.grpc") as channel:
        token = [("leased-token", line.ask(hello={})["welcome"]["token"])]
        acquire = grpc_method(channel, "Acquire", streams=True)
        abandoned = acquire(request, metadata=token)
        assert "hog" in next(abandoned).waiting.message
        abandoned.cancel()
        until(lambda: not host.status()["waiting"])
        replies = acquire(request, metadata=token)
        host.release("hog")
        grant = list(replies)[-1].grant
        assert [holder["name"] for holder in host.holders()] == ["remote"]
        release = pb.ReleaseCall(lease=grant.lease).SerializeToString()
        assert grpc_method(channel, "Release")(release, metadata=token).HasField("usage")
        assert host.holders() == []


def test_garbage_on_either_socket_gets_an_error_and_disturbs_nobody(host):
    holder = host.holding("steady", "1GiB")
    [lease] = host.holders()
    with host.connect() as line:
        assert line.ask(acquire={})["error"]["kind"] == "Denied"
        token = [("leased-token", line.ask(hello={})["welcome"]["token"])]
        for garbage in (
            b"\xff\x00",
            b"[]",
            b"{}",
            b"[" * 10**5,
            b'{"acquire": 7}',
            b'{"new": {}}',
            *UNSPEAKABLE,
        ):
            line.socket.sendall(garbage + b"\n")
            assert line.read()["error"]["kind"] == "BadInput"
        assert "over 1024 characters" in line.ask(acquire={"name": "x" * 1025})["error"]["message"]
        assert "timeout_seconds" in line.ask(acquire={"timeout_seconds": -1})["error"]["message"]
        assert line.ask(release={"lease": lease["id"]})["error"]["kind"] == "Denied"
        with grpc.insecure_channel(f"unix:{host.socket}.grpc") as channel:
            for request, metadata, code in (
                (b"\xff\xff", token, "INVALID_ARGUMENT"),
                (b"", [("leased-token", "guess")], "UNAUTHENTICATED"),
                (bytes(MAX_MESSAGE_BYTES + 1), token, "RESOURCE_EXHAUSTED"),
            ):
                with pytest.raises(grpc.RpcError) as refused:
                    grpc_method(channel, "Status")(request, metadata=metadata)
                assert refused.value.code().name == code
        line.socket.sendall(b"x" * (MAX_MESSAGE_BYTES + 1))
        assert "a message is over" in line.read()["error"]["message"]
    with Line(f"{host.socket}.grpc") as line:
        line.socket.sendall(b"hello\n" * 100)
    assert [holder["id"] for holder in host.holders()] == [lease["id"]]
    host.release("steady")
    holder.ends()


@pytest.mark.thorough
def test_connections_and_waiters_are_limited_for_each_user(host):
    host.holding("hog", None, exclusive=True)
    crowd = host.python(f"""
        import json, resource, socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        lines = []
        def connect(*calls):
            lines.append(socket.socket(socket.AF_UNIX))
            lines[-1].connect(SOCKET)
            with lines[-1].makefile("rw") as line:
                for call in calls:
                    print(json.dumps(call), file=line, flush=True)
                return json.loads(line.readline())
        for _ in range({handler.MAX_WAITING_PER_USER}):
            connect({{"hello": {{}}}})
        for line in lines:
            line.sendall(b'{{"acquire": {{}}}}\\n')
        until(lambda: len(status()["waiting"]) == {handler.MAX_WAITING_PER_USER})
        say("waiting")
        hear("go on")
        while len(lines) < {handler.MAX_CONNECTIONS_PER_USER} - 1:
            assert "welcome" in connect({{"hello": {{"observer": True}}}})
        print(connect())
    """)
    host.hears("waiting")
    assert "too many waiting requests: the limit is 1000" in host.ctl(
        "run", "--", "true", status=77
    )
    host.say("go on")
    assert "too many connections: the limit is 2048" in crowd.ends().output
    until(lambda: not host.status()["waiting"])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_users_share_a_card_but_cannot_touch_each_others_leases_or_sizes(host):
    def connect_as(uid):
        os.seteuid(uid)
        try:
            line = host.connect()
        finally:
            os.seteuid(0)
        line.ask(hello={"project": "shared"})
        return line

    size = {"project": "shared", "name": "t", "peak_bytes": [9 * GIB], "counts": [1], "seconds": 1}
    with connect_as(60001) as one, connect_as(60002) as other:
        assert one.ask(import_sizes={"sizes": [size]}) == {"done": {"count": 1}}
        assert other.ask(import_sizes={"sizes": [{**size, "peak_bytes": [GIB]}]})["done"]
        assert other.ask(forget={"pattern": "*"}) == {"done": {"count": 1}}
        lease = one.ask(acquire={"name": "t"})["grant"]
        assert lease["memory_bytes"] == int(9 * GIB * 1.01)
        assert other.ask(acquire={"demand": {"memory_bytes": 9 * GIB}})["grant"]
        assert [holder["user"] for holder in host.holders()] == ["uid 60001", "uid 60002"]
        for call in (
            {"release": {"lease": lease["lease"]}},
            {"cancel": {"id": lease["lease"]}},
            {"drain": {"card": "0"}},
            {"forget": {"user": "60001", "pattern": "*"}},
        ):
            assert other.ask(**call)["error"]["kind"] == "Denied"
        assert len(host.holders()) == 2


def test_control_characters_never_reach_a_terminal_or_the_log(host):
    evil = "\x1b[2J\x07[red]x\nforged\N{RIGHT-TO-LEFT OVERRIDE}"
    with host.connect() as holder, host.connect() as waiter:
        for line in (holder, waiter):
            line.ask(hello={"project": evil, "job_name": evil})
        lease = holder.ask(acquire={"name": evil})["grant"]["lease"]
        refusal = waiter.ask(acquire={"name": evil, "timeout_seconds": 0.3})["refusal"]["message"]
        shown = host.ctl("status")
        holder.ask(release={"lease": lease, "activity": {"idle": True}})
    for text in (shown, refusal, host.daemon.output, host.ctl("report"), host.ctl("sizes")):
        assert r"\x1b[2J\x07[red]x\nforged\u202e" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_the_example_in_another_language_takes_a_lease(host):
    output = (
        host.start(
            "perl", REPOSITORY / "examples" / "lease.pl", "3", "leasectl", "status", "--json"
        )
        .ends()
        .output
    )
    assert json.loads(output)["cards"][0]["holders"][0]["memory_bytes"] == 3 * GIB


def test_a_starting_daemon_never_turns_another_user_away(make_host):
    host = make_host(daemon=False)
    host.socket.parent.mkdir()
    daemon = host.start("leased", "--state-dir", host.state, umask=0o077)  # as in the unit
    first_modes = {}
    while len(first_modes) < 2:  # without a pause: a waiter may come back at any moment
        assert daemon.popen.poll() is None, daemon.output
        for door in (str(host.socket), f"{host.socket}.grpc"):
            if os.path.exists(door):
                first_modes.setdefault(door, os.stat(door).st_mode & 0o777)
    assert set(first_modes.values()) == {0o666}
    daemon.prints(" serves ")
    assert (host.state / "leased.db").stat().st_mode & 0o077 == 0
