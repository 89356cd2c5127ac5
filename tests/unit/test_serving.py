"""The timings and bounds of the daemon's loop, its sockets and its metrics, on a fake clock."""

import asyncio
import concurrent.futures
import contextlib
import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from fake_clock import FakeClock, taking

from leased.core.events import Granted
from leased.daemon import grpc_socket, job_logs, json_socket, metrics, operations, serve
from leased.daemon.handler import Handler
from leased.errors import BadInput, Denied
from leased.protocol import Card, Holder, ImportCall, Status, StatusCall
from leased.settings import Settings


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch, metrics, operations, serve)


def test_all_users_together_have_8192_connections_and_each_has_2048():
    calls = Handler(mock.Mock(), mock.Mock(), container_operators=True)
    for uid in range(4):
        callers = [calls.connected(uid, pid=0) for _ in range(2048)]
        with pytest.raises(Denied, match="too many connections"):
            calls.connected(uid, pid=0)
    with pytest.raises(Denied, match="too many connections"):
        calls.connected(4, pid=0)
    calls.disconnected(callers[0])
    calls.connected(4, pid=0)


@pytest.mark.parametrize(
    ("sampled_at", "listed_at", "asks_for_list_at", "answers_at"),
    [(0.012, 0, 0.012, 0.012), (0.4, 0.7, 0.4, 0.7), (9, 0, 0.5, 0.5), (0, 9, 0, 0.8)],
    ids=["quick", "slow", "no sample", "no list"],
)
def test_a_status_waits_half_a_second_for_a_sample_and_until_800_ms_for_a_list(
    clock, monkeypatch, sampled_at, listed_at, asks_for_list_at, answers_at
):
    host, asked, looks = mock.Mock(failures={}), [], []
    host.answered_at.items = lambda: [("c", clock.now if clock.now >= sampled_at else -1)]
    host.view.outdated_lists = lambda since: looks.append(since) or clock.now < listed_at
    host.samplers.request = lambda cards, listed=False: listed and asked.append(clock.now)
    monkeypatch.setattr(operations, "status_of", mock.Mock())

    async def status():
        return [reply async for reply in calls.status(None, StatusCall())]

    calls = operations.Operations(host, mock.Mock())
    clock.run(status())
    assert [*asked, clock.now] == pytest.approx([asks_for_list_at, answers_at], abs=0.006)
    assert len(looks) < 200


@pytest.mark.parametrize(("call", "pause"), [("go_on", 0.005), ("release", 0)])
def test_a_tenant_that_goes_from_test_to_test_is_read_every_5_ms(clock, monkeypatch, call, pause):
    monkeypatch.setattr(json_socket, "peer_of", mock.Mock())
    connection = json_socket.JsonConnection(mock.Mock(**{"handle.return_value": None}))
    resumed = []
    connection.connection_made(
        mock.Mock(is_closing=bool, resume_reading=lambda: resumed.append(clock.now))
    )

    async def receive():
        connection.data_received(b'{"%s": {}}\n' % call.encode())
        await asyncio.sleep(0.004)
        await asyncio.sleep(1)

    clock.run(receive())
    assert resumed == pytest.approx([pause], abs=0.0005)


@pytest.mark.parametrize(("takes", "waited"), [(1.9, 1.9), (60, 2)])
def test_a_log_that_nobody_reads_holds_up_its_writer_for_two_seconds(takes, waited):
    logs, waits = job_logs.JobLogs(), []
    writer = SimpleNamespace(join=lambda timeout=takes: waits.append(min(takes, timeout)))
    logs.start_writing = lambda tenant, text: writer
    asyncio.run(logs.write(1, "cancelled"))
    assert waits == [waited]


@pytest.fixture
def served(clock, monkeypatch, tmp_path):
    """Run `serve` with stand-ins for all its parts, until it has been idle for 3.5 s."""
    parts = mock.MagicMock()
    for name in ("Claims", "Database", "Handler", "Host", "Inventory", "Store", "Tenants"):
        monkeypatch.setattr(serve, name, getattr(parts, name))
    monkeypatch.setattr(serve, "resource", parts.resource)
    monkeypatch.setattr(serve, "check_up", mock.AsyncMock())
    monkeypatch.setattr(grpc_socket.grpc.aio, "server", parts.grpc)
    monkeypatch.setattr(asyncio.SelectorEventLoop, "add_signal_handler", mock.Mock())
    monkeypatch.setattr(asyncio.SelectorEventLoop, "create_unix_server", parts.listen)
    monkeypatch.setattr(gc, "freeze", mock.Mock())
    parts.resource.getrlimit.return_value = 1024, 2**20
    parts.grpc.return_value = mock.Mock(start=mock.AsyncMock(), stop=mock.AsyncMock())
    parts.listen.side_effect = mock.AsyncMock(return_value=mock.Mock())
    parts.Store().fact.return_value = None
    parts.Handler().last_call_at = 0
    (tmp_path / "s").touch()
    options = serve.Options(tmp_path / "s", tmp_path, Settings(), mock.Mock(), None, 3.5, bool)
    parts.run = lambda: clock.run(serve.serve(options))
    thresholds = gc.get_threshold()
    umask = os.umask(0o022)
    yield parts
    os.umask(umask)
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(("tenants", "noted"), [({}, [1, 2, 3]), ({1: None}, [0.25, 0.5, 0.75])])
def test_chores_are_done_each_second_and_resident_memory_is_noted_oftener_for_tenants(
    served, clock, tenants, noted
):
    tidied, notes = [], []
    served.Tenants().tidy = lambda: tidied.append(clock.now)
    served.Host().note_intervals = lambda: notes.append(clock.now)
    served.Host().connections = tenants
    served.run()
    assert tidied == pytest.approx([1, 2, 3, 4], abs=0.01)
    assert notes[:3] == pytest.approx(noted, abs=0.01)


@pytest.mark.parametrize("allowed", [4096, 2**20])
def test_the_daemon_has_room_for_all_its_clients_but_bounds_their_calls(served, allowed):
    served.resource.getrlimit.return_value = 1024, allowed
    served.run()
    _, (files, most_files) = served.resource.setrlimit.call_args.args
    assert min(8192 + 2 * 4096, allowed) <= files <= most_files == allowed
    assert 1000 <= served.listen.call_args.kwargs["backlog"] <= 8192
    assert served.grpc.call_args.kwargs["maximum_concurrent_rpcs"] == 4096


@pytest.mark.parametrize(("objects", "is_collected"), [(20_000, False), (60_000, True)])
def test_the_daemon_looks_for_garbage_only_after_many_new_objects(served, objects, is_collected):
    served.run()
    gc.collect(0)
    before = gc.get_stats()
    kept = [[] for _ in range(objects)]
    assert (gc.get_stats() != before, len(kept)) == (is_collected, objects)


@pytest.fixture
def scraped(clock, monkeypatch):
    """Metrics with no server. The one card was last sampled at 0, and the loop is never late."""
    host = mock.Mock(observers=[], answered_at={}, holders=[])

    def status_of(host, fresh_after):
        return Status(
            cards=[Card(state="silent" if fresh_after > 0 else "ok", holders=host.holders)]
        )

    def on_the_loop(coroutine, loop):
        late = concurrent.futures.TimeoutError()
        return SimpleNamespace(result=taking(host.late_seconds, clock.run(coroutine), late))

    async def start():
        metrics.serve_metrics(host, "", 0)

    host.late_seconds = 0
    monkeypatch.setattr(metrics, "status_of", status_of)
    monkeypatch.setattr(metrics, "start_http_server", server := mock.Mock())
    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", on_the_loop)
    clock.run(start())
    registry = server.call_args.args[2]
    host.value = lambda name, **labels: registry.get_sample_value(f"leased_{name}", labels)
    return host


@pytest.mark.parametrize(("usual", "ratio"), [(1, 20), (30, 20), (60, 10)])
def test_a_quick_test_that_runs_slowly_is_measured_against_30_s(scraped, usual, ratio):
    scraped.holders = [Holder(state="running", held_seconds=600, usual_seconds=usual)]
    assert scraped.value("card_overdue_ratio", card="0") == ratio


def test_the_metrics_call_a_card_silent_after_four_seconds(scraped, clock):
    for clock.now, is_silent in ((3.9, False), (4.1, True)):
        assert scraped.value("card_state", card="0", state="silent") == is_silent


@pytest.mark.parametrize(("seconds", "fails"), [(9, False), (11, True)])
def test_a_scrape_fails_if_the_loop_is_stuck_for_ten_seconds(scraped, seconds, fails):
    scraped.late_seconds = seconds
    with pytest.raises(concurrent.futures.TimeoutError) if fails else contextlib.nullcontext():
        scraped.value("waiting")


def test_waits_are_told_apart_from_a_round_trip_up_to_the_usual_time_limit(scraped):
    [observe] = scraped.observers
    for seconds in (0.005, 0.05, 600, 3000, 4000):
        observe(Granted(mock.Mock(cards=["c"], waited_seconds=seconds)))
    bounds = "0.01", "0.1", "900.0", "3600.0"
    counts = [scraped.value("wait_seconds_bucket", gpus="single", le=le) for le in bounds]
    assert counts == [1, 2, 3, 4]


@pytest.mark.parametrize(("size", "is_refused"), [(4 * 2**20, False), (4 * 2**20 + 1, True)])
def test_a_line_of_over_4_mib_ends_its_connection(monkeypatch, size, is_refused):
    monkeypatch.setattr(json_socket, "peer_of", mock.Mock())
    connection, transport = json_socket.JsonConnection(mock.Mock()), mock.Mock(is_closing=bool)
    connection.connection_made(transport)
    connection.data_received(bytes(size))
    assert transport.close.called == is_refused


@pytest.mark.parametrize(("count", "is_refused"), [(2_000_000, False), (2_000_001, True)])
def test_an_import_has_two_million_sizes_at_most(clock, count, is_refused):
    calls, caller = (
        operations.Operations(mock.Mock(), mock.Mock()),
        mock.Mock(importing=range(count)),
    )

    async def send():
        return [reply async for reply in calls.import_sizes(caller, ImportCall(more=True))]

    with (
        pytest.raises(BadInput, match="number of sizes") if is_refused else contextlib.nullcontext()
    ):
        clock.run(send())
