"""The daemon's timings and bounds, each from both sides, on a fake clock."""

import asyncio
import itertools
import signal
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from fake_clock import FakeClock

from leased import ending
from leased.core import events
from leased.core.events import CardFound, Rules
from leased.core.saved import NOTHING_SAVED
from leased.daemon import checkups, handler, host, identity, intervals, inventory, tenants
from leased.daemon.database import Database
from leased.daemon.operations import Caller
from leased.daemon.owners import Owners
from leased.daemon.recorder import Recorder
from leased.daemon.sampler import Failure
from leased.daemon.store import Store
from leased.driver import ReadFailed
from leased.driver.simulated import Simulated
from leased.errors import BadInput, Denied, NoDriver
from leased.processes import Process, digest
from leased.protocol import AcquireCall, Demand, GrowCall, Held, HelloCall
from leased.settings import Settings
from leased.structs import to_json
from leased.units import GIB, MIB

CARD = CardFound("c", 0, "card", 24 * GIB)


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch, ending, handler, host, intervals, inventory, tenants)


@pytest.fixture
def loop(monkeypatch):
    loop = mock.Mock()
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    return loop


@pytest.fixture
def daemon(tmp_path, clock, loop):
    """A host whose one card has had no sample, so that every request waits."""
    with closing(Database(tmp_path / "db")) as database:
        daemon = host.Host(Rules(), Store(database), mock.Mock())
        daemon.add_card(CARD)
        yield daemon


def test_a_card_is_lost_after_five_seconds_of_errors(daemon):
    for at, is_lost in ((10, False), (14.9, False), (15.1, True)):
        daemon._sampled(Failure("c", at, "an error"))
        assert [card.state == "lost" for card in daemon.view.cards(at, 0)] == [is_lost]


def test_ids_are_reserved_a_thousand_at_a_time(daemon):
    assert [daemon.new_id() for _ in range(3)] == [1, 2, 3]
    daemon.store.database.commit()
    assert host.Host(Rules(), daemon.store, mock.Mock()).new_id() == 1002


def served(daemon, call, hello):
    """Make the call as a new tenant whose process cannot be seen, and return its replies."""
    calls, replies = handler.Handler(daemon, tenants.Tenants(daemon, Owners()), False), []
    caller = Caller(uid=0, pid=0, is_operator=False)
    calls.handle(caller, hello, lambda welcome: None)
    calls.handle(caller, call, replies.append)
    return replies


def test_a_waiter_hears_from_the_daemon_every_second(daemon, clock, loop):
    call = AcquireCall(name="t", demand=Demand(memory_bytes=GIB), timeout_seconds=600)
    replies = served(daemon, call, HelloCall())
    loop.call_later.assert_called_once_with(0.1, daemon._ticked)
    for clock.now, count in ((0.9, 0), (1.1, 1), (2.0, 1), (2.2, 2)):
        daemon._ticked()
        assert len(replies) == count


def test_a_jobs_log_says_why_it_waits_to_grow_after_5_s_and_then_every_minute(daemon, clock):
    daemon.logs = mock.Mock()
    held = Held(card="c", context=True)
    call = GrowCall(key="k", held=held, wanted_bytes=GIB, timeout_ms=10**6)
    served(daemon, call, HelloCall(key="k", protocol=1, metered=True))
    for clock.now, count in ((4, 0), (5.5, 1), (64.5, 1), (66, 2)):
        daemon._ticked()
        assert daemon.logs.start_writing.call_count == count


def test_an_adopted_tenant_that_cannot_be_seen_lasts_ten_minutes(daemon, clock):
    unseen = identity.Identity(tenants.boot_id(), 0, 0, 0, digest("k"), HelloCall())
    daemon.store.put_tenant(1, to_json(unseen), NOTHING_SAVED)
    daemon.store.database.commit()
    adopted = tenants.Tenants(daemon, Owners())
    adopted.adopt_survivors()
    for clock.now, left in ((599, [1]), (601, [])):
        adopted.tidy()
        assert list(daemon.connections) == left


@pytest.mark.parametrize(("uid", "most"), [(0, 2000), (1, 4096)], ids=["its own", "of all"])
def test_a_user_gets_no_tenant_beyond_the_limit(daemon, uid, most):
    known = tenants.Tenants(daemon, Owners())
    other = SimpleNamespace(identity=SimpleNamespace(uid=uid))
    known._watches = dict.fromkeys(range(-most + 1, 0), other)
    known.join(0, 0, HelloCall())
    with pytest.raises(Denied, match="too many tenants"):
        known.join(0, 0, HelloCall())


def test_a_tenant_has_at_most_512_other_processes(monkeypatch):
    monkeypatch.setattr(identity, "find_process", lambda pid, ticks: True)
    members = [identity.Member(pid, 1, "child") for pid in range(10, 521)]
    who = identity.Identity("boot", 0, 1, 1, "key", HelloCall(), members)
    assert [who.add(Process(pid, 1, 1, ""), "child") for pid in (2, 3)] == [True, False]


def test_a_holder_has_ten_seconds_for_each_signal(clock, monkeypatch):
    sent, stubborn = [], [Process(7, 1, 1, "stubborn")]
    monkeypatch.setattr(ending, "lives", lambda process: True)
    monkeypatch.setattr(ending, "_send", lambda to, number: sent.append((round(clock.now), number)))
    ending.end_holder(stubborn, list, 0, 0, lambda: True)
    assert sent == [(0, signal.SIGTERM), (10, signal.SIGKILL)]


def test_a_sick_card_is_tried_after_5_s_and_then_ever_more_seldom(monkeypatch):
    sleep = mock.AsyncMock(side_effect=[None] * 8 + [asyncio.CancelledError])
    to_thread = mock.AsyncMock(side_effect=[False] * 6 + [True])
    monkeypatch.setattr(checkups, "asyncio", SimpleNamespace(sleep=sleep, to_thread=to_thread))
    daemon = mock.Mock(cards={"c": CARD})
    daemon.view.out_for_contexts.side_effect = [["c"]] * 7 + [[]]
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(checkups.check_up(daemon, mock.Mock()))
    assert [call.args[0] for call in sleep.call_args_list] == [5, 10, 20, 40, 80, 160, 300, 300, 5]
    daemon.feed.assert_called_once_with(events.Recovered("c"))


@pytest.fixture
def hung(clock, monkeypatch):
    """An inventory of two cards, whose threads never get an answer."""
    monkeypatch.setattr(inventory, "threading", mock.Mock())
    cards = inventory.Inventory(Simulated("2x24GiB"), Settings(), ())
    cards._start()
    return cards


def test_the_start_waits_three_seconds_for_a_second_card(hung, clock):
    hung._found[0] = [CARD]
    del hung._unanswered[0]
    hung.wait()
    assert round(clock.now, 1) == 3


@pytest.mark.parametrize(("answers_at", "starts_at"), [(1, 1), (1000, 3)])
def test_the_start_waits_as_long_for_the_cards_distances(hung, clock, answers_at, starts_at):
    hung._found[0] = [CARD]
    inventory.threading.Thread().is_alive = lambda: clock.now < answers_at
    with mock.patch.object(clock, "sleep", side_effect=EOFError), pytest.raises(EOFError):
        hung._describe(1)  # as far as its first pause
    del hung._unanswered[0]
    hung.wait()
    assert round(clock.now, 1) == starts_at


def test_the_start_gives_up_after_25_s_without_any_card(hung, clock):
    with pytest.raises(NoDriver, match="does not answer"):
        hung.wait()
    assert round(clock.now, 1) == 25


def interval_lengths(clock, mib_by_second):
    store = mock.Mock()
    recorded = intervals.Intervals(store)
    for clock.now, mib in enumerate(mib_by_second, 1):
        recorded.note({("c", None): mib * MIB})
    return [call.args[3] for call in store.put_interval.call_args_list]


@pytest.mark.parametrize(
    ("mib_by_second", "lengths"),
    [
        ([500] * 302, [301]),
        ([500] * 10 + [628], []),
        ([500] * 10 + [629], [10]),
        ([500] * 100 + [2000] + [4000] * 20, [100, 12]),
        ([500] * 903 + [2000] + [20_000] * 70, [301, 301, 301, 60]),
    ],
    ids=["five minutes", "noise", "a change", "a tenth of its age", "a minute at most"],
)
def test_an_interval_of_resident_memory_ends_by_time_or_change(clock, mib_by_second, lengths):
    assert interval_lengths(clock, mib_by_second) == lengths


def test_the_start_goes_on_within_5_ms_of_the_last_cards_answer(hung, clock):
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        hung._found[0] = [CARD]
        hung._unanswered.clear()

    clock.sleep = sleep
    hung.wait()
    assert pauses == [0.005]


def test_a_card_is_asked_about_again_within_a_second_whether_it_failed_or_not(hung, clock):
    asked, answers = [], iter([ReadFailed("it is late"), [CARD], [CARD._replace(uuid="split")]])

    def describe(number):
        asked.append(clock.now)
        if isinstance(answer := next(answers), ReadFailed):
            raise answer
        return answer

    hung._driver.describe = describe
    with pytest.raises(StopIteration):
        hung._describe(0)
    assert list(hung.described) == ["split"]
    assert all(0.5 <= later - earlier <= 1 for earlier, later in itertools.pairwise(asked))


def test_the_usual_headroom_is_refused_on_a_card_of_under_512_mib(hung):
    hung._unanswered.clear()
    hung._found[0] = [CARD._replace(capacity_bytes=512 * MIB)]
    hung.wait()
    hung._found[0] = [CARD._replace(capacity_bytes=511 * MIB)]
    with pytest.raises(BadInput, match="over half of card"):
        hung.wait()


def test_an_interrupt_comes_each_second_and_each_signal_reaches_new_children(clock, monkeypatch):
    sent, own = [], Process(7, 1, 1, "script")
    monkeypatch.setattr(ending, "lives", lambda process: True)
    monkeypatch.setattr(
        ending, "_send", lambda to, number: sent.extend((number, p.pid) for p in to)
    )
    late = [Process(8, 7, 2, "late")]
    ending.end_holder([own], lambda known: [own, *late * (clock.now > 15)], 0, 61, lambda: True)
    assert sent == [(61, 7)] * 11 + [(signal.SIGTERM, 7), (signal.SIGKILL, 7), (signal.SIGKILL, 8)]


def test_a_holders_end_is_noticed_within_20_ms(clock, monkeypatch):
    looks, holder = [], [Process(7, 1, 1, "slow")]
    monkeypatch.setattr(ending, "lives", lambda process: looks.append(1) or clock.now < 1.01)
    monkeypatch.setattr(ending, "_send", mock.Mock())
    ending.end_holder(holder, list, 0, 0, lambda: True)
    assert clock.now == pytest.approx(1.02)
    assert len(looks) < 200


@pytest.mark.parametrize(("state_size", "kept"), [(1, 5000), (80_000, 8000)])
def test_the_state_is_copied_for_the_record_every_5000_events_unless_it_is_large(state_size, kept):
    state = [events.SizesRead(0, "p", dict.fromkeys(range(state_size - 1)))]
    copied_at = []
    view = SimpleNamespace(as_events=lambda now: copied_at.append(now) or state)
    recorded = Recorder(Rules(), view)
    for now in range(13_001):
        recorded.note(events.Tick(), now)
    assert copied_at == [5000, 5000 + kept]
