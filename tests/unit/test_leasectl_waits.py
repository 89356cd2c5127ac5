"""What `leasectl` waits for after a drain or a cancel, and the least that a card's bar shows."""

from unittest.mock import Mock

import pytest

from leased.client.cli import cancel, drain, status
from leased.errors import LeasedError
from leased.protocol import Card, Holder, Status
from leased.units import GIB, MIB


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        assert 0 < seconds <= 1
        self.now += seconds


def split_host(finishing):
    slice_2 = Card(
        uuid="MIG-b2",
        parent="GPU-bb",
        other_uuids=["MIG-b3"],
        index=1,
        slice=2,
        state="drained",
        finishing=finishing,
    )
    slice_1 = Card(uuid="MIG-b1", parent="GPU-bb", index=1, slice=1, state="drained")
    return Status(cards=[Card(uuid="GPU-aa", state="ok"), slice_1, slice_2])


@pytest.mark.parametrize("name", ["1", "1:2", "MIG-b2", "MIG-b3", "GPU-bb", "gpu-b"])
def test_a_drain_waits_for_a_split_card_under_each_of_its_names(monkeypatch, name):
    monkeypatch.setattr(drain, "time", Clock())
    fetch = Mock(side_effect=[split_host(finishing) for finishing in (2, 1, 0)])
    drain.await_empty(fetch, name)
    assert fetch.call_count == 3


def test_a_drain_does_not_wait_for_a_card_that_is_gone():
    with pytest.raises(LeasedError, match="card GPU-cc is gone"):
        drain.await_empty(lambda: split_host(1), "GPU-cc")


def test_a_cancel_waits_30_seconds_for_the_memory_and_then_names_the_slice(monkeypatch):
    def await_memory(back_at):
        monkeypatch.setattr(cancel, "time", clock := Clock())
        holder = Holder(id=7)

        def card(**fields):
            return Status(cards=[Card(uuid="MIG-b2", index=1, slice=2, **fields)])

        def fetch():
            return card(outside_bytes=GIB if clock.now < back_at else 0)

        cancel._await_memory(holder, set(), card(holders=[holder]), fetch)

    await_memory(back_at=29)
    with pytest.raises(LeasedError, match="on card 1:2 has not come back"):
        await_memory(back_at=31)


@pytest.mark.parametrize(("mib", "cells"), [(128, 0), (129, 1)])
def test_a_small_part_of_a_large_card_still_shows_in_its_bar(mib, cells):
    bar, _ = status._bar(Card(leased_bytes=mib * MIB, free_bytes=80 * GIB), 76, ascii_only=True)
    assert bar.plain.strip() == "#" * cells + "." * (76 - cells)
