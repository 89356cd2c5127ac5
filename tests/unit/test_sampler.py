import queue
import random
from unittest import mock

import pytest
from fake_clock import FakeClock

from leased.daemon import sampler
from leased.daemon.budget import SAVED_SECONDS, ListingBudget
from leased.daemon.owners import Owners
from leased.daemon.sampler import Samplers
from leased.driver.simulated import Simulated
from leased.settings import Settings


class FailsOnce(Simulated):
    def __init__(self):
        super().__init__("24GiB")
        self.faults = [IndexError("a surprise")]

    def used_bytes(self, card):
        if self.faults:
            raise self.faults.pop()
        return 7


def test_sampling_goes_on_after_an_error_that_nobody_foresaw():
    driver, samples = FailsOnce(), queue.Queue()
    samplers, card = Samplers(driver, Owners(), 0.03), driver.describe(0)[0]
    samplers.watch(card, samples.put)
    assert samples.get(timeout=60).cause == "IndexError('a surprise')"
    samplers.request([card.uuid])
    assert samples.get(timeout=60).used_bytes == 7


def test_listings_keep_to_their_share_of_any_stretch_of_time():
    chance, budget, cost = random.Random(1), ListingBudget(0.03), 0.0045
    now, turns = 0.0, []
    for _ in range(1500):
        now += chance.choices([0.001, 0.05, 10], [50, 50, 1])[0]
        if (turn := budget.book(now, cost, urgent=chance.random() < 0.3)) is not None:
            assert turn >= now
            turns.append(turn)
    assert turns == sorted(turns)
    for first, start in enumerate(turns):
        for between, end in enumerate(turns[first:]):
            assert between * cost <= (end - start) * 0.03 + SAVED_SECONDS + 1e-9


def test_listings_that_nobody_waits_for_leave_room_for_one_that_somebody_does():
    budget = ListingBudget(0.03)
    assert None in [budget.book(100, 0.0045, urgent=False) for _ in range(100)]
    assert budget.book(100, 0.0045, urgent=True) == 100


def test_an_idle_budget_lets_a_burst_of_14_listings_begin_at_once():
    budget = ListingBudget(0.03)
    assert [budget.book(100, 0.0045, urgent=True) for _ in range(20)].count(100) == 14


class Polled:
    """One card's sampler, run without its thread. It notes when it sends and books what."""

    def __init__(self, monkeypatch):
        self.clock = FakeClock(monkeypatch, sampler)
        self.driver, self.samples = Simulated("24GiB"), []
        self.shared = Samplers(self.driver, Owners(), 0.03)
        self.shared.budget = mock.Mock(**{"book.side_effect": lambda now, cost, urgent: now})
        self.card = sampler._Sampler(self.shared, self.driver.describe(0)[0], self.samples.append)
        self.card.wake = mock.Mock(wait=self._wait)
        self.clock.now = 1

    def _wait(self, seconds):
        self.pauses.append(seconds)
        self.card.is_wanted = False

    def poll_at(self, *times):
        self.pauses = []
        for self.clock.now in times:
            self.card.is_wanted = True
            self.card.run()


@pytest.fixture
def polled(monkeypatch):
    return Polled(monkeypatch)


def test_a_card_is_polled_fast_until_two_seconds_after_the_last_lease(polled):
    polled.shared.stay_busy(1)
    polled.poll_at(2.9, 3.1)
    assert polled.pauses == [0.01, 2]


def test_an_unchanged_total_is_sent_four_times_a_second_and_listed_every_four_seconds(polled):
    polled.poll_at(1, 1.24, 1.26, 4.9, 5.1)
    sent = [(sample.began_at, sample.processes is not None) for sample in polled.samples]
    assert sent == [(1, True), (1.26, False), (4.9, False), (5.1, True)]


def test_a_list_that_may_be_wrong_becomes_urgent_after_a_second(polled):
    polled.poll_at(1)
    polled.shared.budget.book.side_effect = lambda now, cost, urgent: now if urgent else None
    polled.driver.used_bytes = lambda card: 7
    polled.poll_at(2, 2.9, 3.1)
    assert [s.began_at for s in polled.samples if s.processes is not None] == [1, 3.1]


def test_a_listings_cost_ignores_a_few_slow_ones_and_follows_a_lasting_change(polled):
    polled.driver.processes = lambda card, used: polled.clock.sleep(0.1) or {}
    polled.poll_at(*range(5, 45, 5))
    assert polled.shared.budget.book.call_args_list[2].args[1] == 0.0045
    polled.driver.processes = lambda card, used: polled.clock.sleep(0.5) or {}
    polled.poll_at(*range(45, 85, 5))
    assert polled.shared.budget.book.call_args.args[1] == pytest.approx(0.5)


def test_by_default_a_busy_host_has_a_usual_listing_every_130_ms():
    budget = ListingBudget(Settings().listing_share)
    *_, before, last = (budget.book(100, 0.0045, urgent=True) for _ in range(20))
    assert last - before == pytest.approx(0.13, abs=0.002)
