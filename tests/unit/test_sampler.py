import queue
import random

from leased.daemon.budget import SAVED_SECONDS, ListingBudget
from leased.daemon.owners import Owners
from leased.daemon.sampler import Samplers
from leased.driver import Simulated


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
