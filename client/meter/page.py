"""A tenant's page: what the meter has counted on each card, and what it allows there."""

import os
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_bool, c_uint32, c_uint64
from enum import IntEnum
from typing import NamedTuple

from leased.client.meter import install
from leased.client.meter.install import Files, Unmetered
from leased.client.unmocked import getpid
from leased.protocol import Allowance, Held
from leased.structs import changed
from leased.terms import DEFAULT_CONTEXT_BYTES
from leased.units import MAX_BYTES

_pages: list["Page"] = []  # the meter uses the last. A test may take a lease() of its own


class Refuser(IntEnum):
    """Who has refused an allocation, with nothing as large granted since."""

    NOBODY = 0
    CAP = 1
    DAEMON = 2
    DRIVER = 3
    CARD = 4  # it is larger than the card, so it would be refused alone too


class Reading(NamedTuple):
    """One card's figures. native/meter.h says what they are."""

    data_bytes: int = 0
    child_data_bytes: int = 0
    contexts: int = 0
    child_contexts: int = 0
    context_bytes: int = 0
    climb_bytes: int = 0
    most_child_contexts: int = 0
    takes: int = 0
    refused_by: int = 0
    forgiven_by: int = 0
    refused_climb_bytes: int = 0
    context_error: int = 0

    def as_held(self, held: Held) -> Held:
        """Return `held` with the figures that the meter knows better."""
        contexts_bytes = self.child_contexts * self.context_bytes
        return changed(
            held,
            context=self.contexts > self.child_contexts,
            counted_bytes=self.data_bytes + contexts_bytes,
            child_bytes=self.child_data_bytes + contexts_bytes,
            context_error=self.context_error,
        )


class Page:
    """Reads and sets a page through the meter's own functions. Only its maker sets limits on it."""

    def __init__(
        self,
        files: Files,
        capacities: Mapping[str, int],
        is_new: bool = True,
        names: Mapping[str, str] = {},
    ) -> None:
        """Make or open the page. `capacities` is by UUID, and `names` is as in `Cards`."""
        self.files = files
        self._is_own = is_new
        self._pid = getpid()
        self._places = {uuid: place for place, uuid in enumerate(capacities)}
        self._timeout_seconds = self._impatient_seconds = 0.0
        self._capped: set[str] = set()
        self._earlier_waits_seconds = 0.0
        self._native = native = install.load(files)
        native.leased_meter_use_page.restype = c_bool
        native.leased_meter_asks.restype = c_uint64
        native.leased_meter_read.restype = c_uint32
        if not native.leased_meter_use_page(os.fsencode(files.page), is_new):
            raise Unmetered(f"its page {files.page} cannot be used")
        for uuid, size in capacities.items() if is_new else ():
            sizes = c_uint64(size), c_uint64(DEFAULT_CONTEXT_BYTES)
            native.leased_meter_add_card(uuid.encode(), names.get(uuid, uuid).encode(), *sizes)
        install.show_view(files)
        _pages.append(self)

    def guard(self, socket: str, key: str, absence_seconds: float, silence_seconds: float) -> None:
        """Make each allocation beyond the limit ask the daemon at `socket`, from now on."""
        self._native.leased_meter_guard(
            os.fsencode(socket), key.encode(), _ms(absence_seconds), _ms(silence_seconds)
        )

    def number(self, cards: Iterable[str]) -> None:
        """Give the tenant numbers of its own for the cards, in this order, for life."""
        for uuid in cards:
            self._native.leased_meter_number_next(uuid.encode())

    def note_job(self, pid: int) -> None:
        """Have the view also list the descendants of this process."""
        self._native.leased_meter_note_job(pid)

    def note_visible(self, text: str, order: Sequence[str]) -> None:
        """Record CUDA_VISIBLE_DEVICES as `text`. A child that has lost that variable gets `order`."""
        if self._is_own:
            self._native.leased_meter_note_visible(text.encode(), ",".join(order).encode())

    def note_test(self, pid: int) -> None:
        """Record the process of the ctest test that this tenant stands for. A refusal ends it."""
        self._native.leased_meter_note_test(pid)

    @property
    def has_passed(self) -> bool:
        """Whether the ctest test's CUDA programs have exited, and all with 0."""
        return bool(self._native.leased_meter_has_passed())

    @property
    def goes_by_numbers(self) -> bool:
        """Whether a program has chosen a card by its number, for CUDA or NVML."""
        return bool(self._native.leased_meter_goes_by_numbers())

    def set_terms(self, timeout_seconds: float, impatient_seconds: float, repeats: bool) -> None:
        """Set how a growth waits. The arguments are as in AcquireCall."""
        if self._is_own:
            self._timeout_seconds, self._impatient_seconds = timeout_seconds, impatient_seconds
            self._native.leased_meter_set_terms(
                _ms(timeout_seconds), _ms(impatient_seconds), repeats
            )

    def make_final(self) -> None:
        """Lift the caps, and have growths refused last, since what follows cannot be run again."""
        if self._is_own:
            self.set_terms(self._timeout_seconds, self._impatient_seconds, repeats=False)
            for card in self._capped:
                self.cap(card, MAX_BYTES)
            self._capped.clear()

    def begin_test(self) -> None:
        """Reset the peaks, the refusals and the waits."""
        self._native.leased_meter_begin()
        self._earlier_waits_seconds = install.waited_seconds()

    def allow(self, allowances: Iterable[Allowance]) -> None:
        for allowed in allowances:
            sizes = allowed.limit_bytes, allowed.context_bytes, allowed.outside_bytes
            place = self._places[allowed.card]
            self._native.leased_meter_allow(place, allowed.epoch, *map(c_uint64, sizes))

    def cap(self, card: str, data_bytes: int) -> None:
        """Refuse data above this size without asking the daemon, until the test ends."""
        if self._is_own:
            self._capped.add(card)
            self._native.leased_meter_cap(self._places[card], c_uint64(data_bytes))

    def read(self) -> dict[str, Reading]:
        readings, _ = self._read(lowers=False)
        return readings

    def settle(self, reported: Sequence[Held]) -> tuple[list[Held], int]:
        """Lower each limit to what is held. Returns `reported` as of then, and the new epoch."""
        readings, epoch = self._read(lowers=True)
        held = {entry.card: entry for entry in reported}
        return [
            reading.as_held(held.get(uuid) or Held(card=uuid))
            for uuid, reading in readings.items()
            if reading.contexts or reading.data_bytes or reading.context_error or uuid in held
        ], epoch

    def _read(self, lowers: bool) -> tuple[dict[str, Reading], int]:
        # Not a Structure of ours: ctypes would keep its type, and so the suite's modules, alive
        # past the point of Python's exit at which the suite's own objects expect to be finalized.
        rows = (c_uint64 * len(Reading._fields) * len(self._places))()
        epoch = self._native.leased_meter_read(rows, lowers)
        return {uuid: Reading(*rows[place][:]) for uuid, place in self._places.items()}, epoch

    @property
    def has_asked(self) -> bool:
        """Whether the test has met a limit."""
        return bool(self._native.leased_meter_asks())

    @property
    def waited_seconds(self) -> float:
        """How long the test has waited to grow, so far."""
        return install.waited_seconds() - self._earlier_waits_seconds

    def close(self) -> None:
        """Stop guarding, so that what lives on is refused nothing, and return to any earlier page."""
        if getpid() != self._pid or self not in _pages:
            return
        if self._is_own:
            self._native.leased_meter_unguard()
            install.remove(self.files)
        _pages.remove(self)
        if _pages and _pages[-1]._pid == self._pid:  # noqa: SLF001
            self._native.leased_meter_use_page(os.fsencode(_pages[-1].files.page), False)
            install.show_view(_pages[-1].files)


def _ms(seconds: float) -> c_uint64:
    return c_uint64(round(seconds * 1000))
