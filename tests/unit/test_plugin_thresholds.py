"""Each of the plugin's timings and thresholds, from both sides, with no daemon and a fake clock."""

import contextlib
import fcntl
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from leased.client.compat.torch import Allocator, Counters
from leased.client.footprint import Footprint
from leased.client.plugin import bugs, options
from leased.client.plugin.declare.declarations import UNDECLARED, name_of
from leased.client.plugin.judge import shortage
from leased.client.plugin.judge.attempts import Attempts
from leased.client.plugin.judge.verdict import Cause, Shortage, another_run
from leased.client.plugin.queue import locks, plan, timers
from leased.client.plugin.queue.queueing import Queueing
from leased.client.plugin.report.summary import Summary
from leased.client.plugin.run import fixtures
from leased.client.plugin.runner import Runner
from leased.errors import BadInput
from leased.protocol import AcquireCall, Activity, Card, Demand, Grant, LearnedSize, Refusal, Usage
from leased.units import GIB, MIB


@pytest.mark.parametrize("cause", [Cause.REFUSED, Cause.PORT])
def test_a_test_runs_three_times_at_most(cause):
    def runs_again(number):
        return another_run(Shortage(cause), Demand(), Grant(), Usage(other_jobs=1), number)

    assert runs_again(1) and runs_again(2) and not runs_again(3)


@pytest.mark.parametrize(("seconds", "cause"), [(0.9, None), (1.1, Cause.WAITED)])
def test_a_failure_is_put_down_to_a_wait_to_grow_of_a_second(seconds, cause):
    run = Mock(is_capped=False, grant=Grant(order=["c"]), refusers=dict, activity=Activity)
    run.footprint = Mock(had_children=bool, check_for_fault=bool, meter_may_have_missed=False)
    run.tenant = Mock(pinned_order=list, card=lambda uuid: Card(capacity_bytes=GIB))
    run.tenant.page.waited_seconds = seconds
    found = shortage.find(run, AssertionError(), [])
    assert (found and found.cause) == cause


@pytest.mark.parametrize(("later", "is_found"), [(99_000, True), (101_000, False)])
def test_only_the_end_of_a_childs_output_is_searched(later, is_found):
    text = shortage.text_of(ValueError(), ["CUDA out of memory" + "." * later])
    assert shortage.ran_out(text) == is_found


def test_a_growth_gives_up_after_half_of_faulthandlers_timeout():
    ini = {"faulthandler_timeout": 60, "faulthandler_exit_on_timeout": True}
    runner = Mock(_config=Mock(getini=ini.get))
    Runner.pytest_sessionstart(runner)
    assert runner.queueing.growth_seconds == 30


def test_after_three_timeouts_in_a_row_a_test_waits_for_a_second():
    tenant = Mock()
    tenant.leasing.acquire.return_value = Refusal(cause="timeout")
    queueing = Queueing(
        Mock(), tenant, Mock(), Mock(), Mock(stopped=contextlib.nullcontext), 3600, Mock()
    )
    for _ in range(4):
        queueing.wait(AcquireCall())
    queueing.count_timeouts(None)
    queueing.wait(AcquireCall())
    calls = [call.args[0] for call in tenant.leasing.acquire.call_args_list]
    assert [call.impatient_seconds for call in calls] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(("waited", "extension"), [(0.01, 0), (0.03, 0.25), (3, 3)])
def test_a_wait_extends_a_timer_unless_it_was_only_an_answers_time(waited, extension):
    clocks = timers.Timers()
    owed_seconds = clocks._new_account()
    clocks.give_back(waited)
    assert [owed_seconds(), owed_seconds()] == [extension, 0]


@pytest.mark.parametrize(("seconds", "gives_way"), [(0.4, False), (0.6, True)])
def test_a_process_that_polls_a_lock_gives_way_after_half_a_second(
    monkeypatch, tmp_path, seconds, gives_way
):
    without_lease = Mock(side_effect=contextlib.nullcontext)
    flock = locks._LockFunction(fcntl.flock, fcntl, without_lease)
    with open(tmp_path / "lock", "w") as holder, open(tmp_path / "lock") as waiter:
        fcntl.flock(holder, fcntl.LOCK_EX)
        for now in (100, 100 + seconds):
            monkeypatch.setattr(locks, "monotonic", Mock(return_value=now))
            with pytest.raises(BlockingIOError):
                flock(waiter, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert without_lease.called == gives_way


@pytest.mark.parametrize(
    ("length", "tests", "parts"), [(10, 2001, [2000, 1]), (1000, 201, [200, 1])]
)
def test_a_plan_is_sent_in_parts(length, tests, parts):
    item = SimpleNamespace(nodeid="t" * length)
    chunks = plan._chunks([(0, item, UNDECLARED)] * tests, None)
    assert [len(batch.names) for [batch], _ in chunks] == parts


def test_the_files_sizes_are_sent_in_parts():
    connection, tenant = Mock(), Mock()
    tenant.link.converse = lambda exchange: exchange(connection)
    plan.send_file_sizes(tenant, [LearnedSize()] * 501)
    assert [len(call.args[0].sizes) for call in connection.ask.call_args_list] == [500, 1]


def test_an_address_is_left_out_of_a_name_unless_it_is_too_short_to_be_one():
    assert name_of(SimpleNamespace(nodeid="t[0x123456789]")) == "t[0x]#"
    assert name_of(SimpleNamespace(nodeid="t[at 0x10]")) == "t[at 0x10]"


@pytest.mark.parametrize(
    ("seconds", "mib", "is_costly"), [(0.01, 32, False), (0.03, 0, True), (0.01, 33, True)]
)
def test_a_fixture_is_costly_if_it_is_slow_or_large(monkeypatch, seconds, mib, is_costly):
    monkeypatch.setattr(fixtures, "perf_counter", Mock(side_effect=[0, seconds]))
    footprint = Mock(child_contexts=lambda: 0)
    footprint.measure_in_use.side_effect = [(Counter(), Counter(c=n * MIB)) for n in (0, mib)]
    shared = fixtures.SharedFixtures(footprint, Counter)
    request = Mock(_pyfuncitem=Mock(callspec=None))
    list(shared.pytest_fixture_setup(Mock(scope="module"), request))
    assert [fixture.costly for fixture in shared.as_messages()] == [is_costly]


def test_a_long_parameter_is_cut_in_a_fixtures_name():
    item = Mock(callspec=Mock(params={"model": "x" * 500}))
    assert fixtures._name(Mock(scope="session", argname="model"), item) == f"model['{'x' * 79}]@"


def footprint_with(counters):
    """A process that has a context on one card, where PyTorch shows these counters."""
    tenant = Mock(cuda=Mock(devices=lambda: ["c"], fault=str))
    tenant.page.read.return_value = {}
    tenant.visible.cards.visible.return_value = ["c"]
    footprint = Footprint(tenant)
    footprint.allocator = Mock(counters=Mock(return_value=counters))
    return footprint


@pytest.mark.parametrize(("mib", "is_freed"), [(32, False), (33, True)])
def test_only_a_large_cache_or_leftover_is_freed(monkeypatch, mib, is_freed):
    monkeypatch.setattr("gc.collect", Mock())
    assert footprint_with(Counters(cache=mib * MIB)).hand_back() == is_freed
    assert footprint_with(Counters(allocated=mib * MIB)).hand_back() == is_freed


@pytest.mark.parametrize(("left", "peak"), [(64, 0), (67, 3), (68, 68), (128, 128)])
def test_cublas_workspaces_are_no_part_of_a_tests_peak(left, peak):
    footprint = footprint_with(Counters())
    footprint.begin(Grant(cards=["c"], workspace_bytes=96 * MIB))
    size = left * MIB
    footprint.allocator.counters.return_value = Counters(allocated=size, peak_allocated=size)
    assert footprint.pytorch_peaks({})[1] == peak * MIB


@pytest.mark.parametrize(("lease", "cache"), [(8 * GIB, 2 * GIB), (512 * MIB, 256 * MIB)])
def test_the_cache_is_trimmed_above_a_quarter_of_the_lease_unless_it_is_small(lease, cache):
    footprint = footprint_with(Counters())
    allocator = Allocator(Mock())
    footprint.allocator.trim_cache = allocator.trim_cache
    footprint.begin(Grant(cards=["c"], memory_bytes=lease))
    assert allocator._cache_bytes == cache


@pytest.mark.parametrize(("change", "wanted"), [(1e-10, 0.9), (0.1, 0.4)])
def test_a_cap_that_reads_back_rounded_is_not_taken_for_the_suites(change, wanted):
    allocator, native = Allocator(Mock()), Mock()
    native._cuda_getMemoryFraction.side_effect = [1.0, 0.5 - change]
    allocator._set_fraction(native, 0, 0.5)
    allocator._set_fraction(native, 0, 0.9)
    assert allocator._fractions[0][1] == wanted


@pytest.mark.parametrize(("seconds", "is_named"), [(0.9, False), (1.1, True)])
def test_the_summary_names_the_longest_wait_from_a_second(seconds, is_named):
    summary, terminal = Summary(None, []), Mock()
    summary.note_wait("test_slow", seconds)
    summary.pytest_terminal_summary(terminal)
    assert ("test_slow" in terminal.write_line.call_args.args[0]) == is_named


def test_a_long_error_is_cut_in_a_message():
    assert bugs.quote(ValueError("x")) == "ValueError('x')"
    assert len(bugs.quote(ValueError("x" * 500))) == 200


def test_an_absurd_number_of_reruns_is_bad_input():
    assert options._reruns("999999999") == 999_999_999
    with pytest.raises(BadInput):
        options._reruns("9" * 5000)


@pytest.mark.parametrize(("seconds", "failed", "is_met"), [(29, 1, 1), (31, 1, 0), (9999, 0, 1)])
def test_a_rank_waits_only_30_s_for_the_others_once_its_test_has_failed(seconds, failed, is_met):
    tenant, met = Mock(), []
    tenant.leasing.meet = lambda patience: met.append(patience is None or seconds < patience)
    tenant.leasing.agree.return_value = None
    attempts = Mock(_tenant=tenant, _has_voted=False)
    Attempts._decide(attempts, Mock(rerun=None), AssertionError() if failed else None)
    assert met == [is_met]


def test_pytorch_gets_a_cap_to_trim_under_that_refuses_not_even_1_mib_of_a_large_card(monkeypatch):
    native = Mock(_cuda_getAllocatorBackend=lambda: "native", _cuda_getMemoryFraction=lambda _: 1)
    native._accelerator_getAllocatorSettings.return_value = ""
    monkeypatch.setitem(sys.modules, "torch._C", native)
    monkeypatch.setattr(Allocator, "is_started", True)
    Allocator(Mock(total_bytes=lambda ordinal: 288 * GIB)).trim_cache([0], GIB)
    [((fraction, _), _)] = native._cuda_setMemoryFraction.call_args_list
    assert 0 < 288 * GIB * (1 - fraction) < MIB
