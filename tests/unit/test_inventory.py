"""The daemon starts, and goes on, when cards or slices are not what its config expects."""

from types import SimpleNamespace

import pytest

from leased.core.events import CardFound
from leased.daemon import inventory
from leased.driver.simulated import Simulated
from leased.errors import BadInput, NoDriver
from leased.settings import Settings
from leased.units import GIB

SECOND = CardFound("SIMULATED-1", 1, "simulated card", 24 * GIB)


class InPlace:
    """Stands for a thread, and does its work at once."""

    def __init__(self, target, args=(), **options):
        self.start = lambda: target(*args)


@pytest.fixture
def found(monkeypatch):
    def describe_once(self, number):
        self._found[number] = self._driver.describe(number)
        del self._unanswered[number]

    monkeypatch.setattr(inventory, "threading", SimpleNamespace(Thread=InPlace))
    monkeypatch.setattr(inventory.Inventory, "_describe", describe_once)
    return lambda sizes, **config: inventory.Inventory(Simulated(sizes), Settings(**config), ())


def test_a_named_card_that_has_gone_does_not_stop_the_others(found):
    cards = found("24GiB", cards=("0", "1"))
    with pytest.raises(BadInput, match="'1' does not name one card"):
        cards.wait()
    cards.wait(ever_had=[SECOND])
    assert [card.label for card in cards.managed()] == ["0"]


def test_without_any_named_card_the_daemon_exits_so_that_it_is_started_again(found):
    with pytest.raises(NoDriver, match="no card that the config allows"):
        found("24GiB", cards=("1",)).wait(ever_had=[SECOND])


def test_a_slice_too_small_for_the_headroom_is_left_out_and_a_whole_card_is_an_error(found):
    with pytest.raises(BadInput, match="over half of card 1"):
        found("48GiB,5GiB", headroom_bytes=3 * GIB).wait()
    cards = found("48GiB,24GiB", headroom_bytes=3 * GIB)
    cards._found[1] = [
        SECOND._replace(uuid=f"MIG-{gib}", capacity_bytes=gib * GIB, slice=gib, parent=SECOND.uuid)
        for gib in (5, 6)
    ]
    cards.wait()
    assert [card.label for card in cards.managed()] == ["0", "1:6"]
