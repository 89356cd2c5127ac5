"""The measurements. Each takes a lease that covers all that it may use, even if it fails.

Others may be at work on the card, so what rests on its total is tried several times.
"""

import contextlib
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from leased.client import cards
from leased.client.block import Block, hello_for, holding
from leased.client.cli.selftest.child import Child
from leased.client.cli.selftest.subject import PROJECT
from leased.client.discovery import Daemon
from leased.client.meter import check, install
from leased.core.events import CardFound
from leased.core.metering.samples import LINGER_SECONDS
from leased.driver import USUAL_LISTING_SECONDS, Driver
from leased.protocol import Card, Demand, Status, StatusCall
from leased.terms import TOLERANCE_BYTES
from leased.units import GIB, MIB, format_size

TRIES = 5  # others' work on the card seldom spoils this many measurements
HELD_BYTES = 512 * MIB  # well above the tolerance, and small enough for a busy card
SMALL_BYTES = HELD_BYTES // 4  # a lease or a cap that `HELD_BYTES` exceeds
LEASE_BYTES = 2 * GIB + HELD_BYTES  # the child's context is part of it
SPIKE_SECONDS = 0.05  # five of the daemon's polls, so it should be seen
SLOWEST_LISTING_SECONDS = 1.5  # for each card's turn to come; a test gives up soon after
POLL_SECONDS = 0.002  # the precision with which a killed process's memory is timed
# A listing holds up others' allocations, so a pause of so many times its length follows each.
PAUSE_FACTOR, LONGEST_PAUSE_SECONDS = 10, 1.0
CONTEXT_STEP_MIB = 50  # the advice for the config is rounded up to this
# Two of the competing jobs fit at once, so the third must wait, and a second round hands over again.
JOBS, ROUNDS, JOB_SHARE, JOB_SECONDS = 3, 2, 0.4, 0.5
_SET = "Set `{}` in /etc/leased/config.toml, and restart the daemon."

Verdict = Literal["ok", "skipped", "differs", "FAIL"]


class Finding(NamedTuple):
    check: str
    title: str
    verdict: Verdict
    assumed: str
    found: str
    advice: str = ""


_Result = tuple[Verdict, str, str]  # what was found, and the advice


class Checks:
    """The checks of one card. Each returns a verdict, what it found, and advice for a bad verdict."""

    def __init__(self, driver: Driver, card: CardFound, status: Status, timeout: float) -> None:
        self._driver, self._card, self._status, self._timeout = driver, card, status, timeout
        self._assumed_bytes = max(status.context_bytes, card.least_context_bytes)
        self._context_bytes = 0
        self._is_named = False  # the driver says which process holds what
        self._cap: _Result = "skipped", "this Python has no PyTorch with CUDA", ""

    def run(self) -> Iterator[Finding]:
        context, listing = format_size(self._assumed_bytes), _time(USUAL_LISTING_SECONDS)
        checks: list[tuple[str, str, str, Callable[[], _Result]]] = [
            ("meter", "The meter", "counts, refuses and grows", self._meter),
            ("total", "Memory in use", "shows in the total", self._total),
            ("processes", "Processes", "named, with sizes", self._processes),
            ("listing", "Listing them", listing, self._listing),
            ("context", "A context", f"at most {context}", self._context),
            ("linger", "After a kill", f"free within {LINGER_SECONDS:g} s", self._linger),
            ("spike", f"A spike of {_time(SPIKE_SECONDS)}", "seen", self._spike),
            ("cap", "PyTorch's cap", "holds", lambda: self._cap),
            ("jobs", "Competing jobs", "none is refused", self._jobs),
        ]
        for name, title, assumed, measure in checks:
            try:
                if self._card.unmetered and name != "jobs":
                    result: _Result = "skipped", "the card takes one lease at a time", ""
                else:
                    result = measure()
            except MemoryError as error:
                advice = "See what `leasectl status` lists as outside, or raise `headroom`."
                result = "FAIL", f"refused ({error})", advice
            verdict, found, advice = result
            yield Finding(name, title, verdict, assumed, found, "" if verdict == "ok" else advice)

    @contextlib.contextmanager
    def _lease(
        self, name: str, exclusive: bool = False, size: int = LEASE_BYTES
    ) -> Iterator[Block]:
        size = min(size, self._card.capacity_bytes or size)
        with holding(
            f"selftest: {name}",
            Demand(memory_bytes=size, exclusive=exclusive),
            self._timeout,
            hello_for(PROJECT),
            for_child=True,
        ) as block:
            block.outcome = "unused"  # so that it counts as no request, and updates no size
            yield block

    def _used(self) -> int:
        return self._driver.used_bytes(self._card)

    def _as_daemon_sees(self) -> Card:
        with contextlib.closing(Daemon().connect(time.monotonic())) as connection:
            return next(
                c for c in connection.ask(StatusCall(), Status).cards if c.uuid == self._card.uuid
            )

    def _named_bytes(self, block: Block) -> int:
        """The lease's use, by the daemon. On a busy host, only a second answer is up to date."""
        self._as_daemon_sees()
        return sum(
            h.used_bytes or 0 for h in self._as_daemon_sees().holders if h.id == block.grant.lease
        )

    def _meter(self) -> _Result:
        """Check the meter afresh, and only then have a child outgrow its lease."""
        advice = "Jobs then share less, and one that outgrows its lease can hurt another."
        try:
            check.require_wanted()
            with self._lease("meter"):
                card = contextlib.nullcontext(self._card.uuid)
                check.require_working(cards.probe().driver, card, afresh=True)
        except install.Unmetered as reason:
            return "differs", f"not used: {reason}", advice
        with self._lease("growth", size=SMALL_BYTES) as block:
            if not (block.tenant and block.tenant.page):
                return "differs", f"not used: {block.tenant and block.tenant.fallback}", advice
            with Child() as child:
                child.ask("open_context")
                child.ask("hold", HELD_BYTES, 0)
                holders = self._as_daemon_sees().holders
        size = sum(holder.memory_bytes for holder in holders if holder.id == block.grant.lease)
        found = f"a lease of {format_size(SMALL_BYTES)} grew to {format_size(size)}"
        advice = "Set LEASED_METER=off, and report this with --json."
        has_grown = size > SMALL_BYTES and (block.peak_bytes or 0) >= HELD_BYTES
        return "ok" if has_grown else "FAIL", found, advice

    def _total(self) -> _Result:
        """Check that an allocation shows in the card's total."""
        rises = []
        with self._lease("total"), Child() as child:
            child.ask("open_context")
            for _ in range(2 * TRIES):
                before = self._used()
                child.ask("allocate", HELD_BYTES)
                rises.append(self._used() - before)
                child.ask("free")
        rise = min(rises, key=lambda rise: abs(rise - HELD_BYTES))
        found = f"{format_size(HELD_BYTES)} showed as {format_size(max(rise, 0))}"
        advice = "leased cannot tell what is free here. Declare every test exclusive."
        return "ok" if rise >= HELD_BYTES - TOLERANCE_BYTES else "FAIL", found, advice

    def _processes(self) -> _Result:
        """Check that the driver names a process, with its size."""
        with self._lease("processes") as block, Child() as child:
            child.ask("open_context")
            child.ask("allocate", HELD_BYTES)
            listed = self._driver.processes(self._card, self._used())
            self._is_named = self._named_bytes(block) > HELD_BYTES
        if self._is_named:
            return "ok", f"by {'pid' if child.pid in listed else 'another id'}, with sizes", ""
        found = "without sizes" if child.pid in listed and not listed[child.pid] else "not named"
        advice = (
            "That is safe, but running tests count twice, and sizes are learned only from the meter. "
            "Run the daemon in the host's pid namespace, without MPS, or declare sizes."
        )
        return "differs", found, advice

    def _listing(self) -> _Result:
        """Time a listing of processes, which the daemon can afford only so often."""
        times = []
        with self._lease("listing"), Child() as child:
            child.ask("open_context")
            for _ in range(TRIES):
                used, began_at = self._used(), time.monotonic()
                self._driver.processes(self._card, used)
                times.append(time.monotonic() - began_at)
                time.sleep(min(PAUSE_FACTOR * times[-1], LONGEST_PAUSE_SECONDS))
        cost = statistics.median(times)
        round_seconds = cost * len(self._status.cards)
        interval = round_seconds / self._status.listing_share
        percent = min(math.ceil(round_seconds * 100), 100)  # which gives a round each second
        advice = (
            f"With every card busy, tests that start children wait {_time(interval)} to be "
            "measured. To shorten that, at the cost of slower allocations: "
        ) + _SET.format(f'listing_share = "{percent}%"')
        is_slow = interval > SLOWEST_LISTING_SECONDS
        return "differs" if is_slow else "ok", _time(cost), advice

    def _context(self) -> _Result:
        """Measure a context. If the driver names no process, only the total tells, so take the card."""
        sizes = []
        with self._lease("context", exclusive=not self._is_named) as block:
            for _ in range(1 if self._is_named else TRIES):
                with Child() as child:
                    child.ask("start_cuda")
                    before = self._used()
                    child.ask("open_context")
                    sizes.append(
                        self._named_bytes(block) if self._is_named else self._used() - before
                    )
        self._context_bytes = max(int(statistics.median(sizes)), 0)
        found = format_size(self._context_bytes)
        if with_pytorch := self._try_pytorch():
            self._context_bytes = max(self._context_bytes, with_pytorch)
            found += f", or {format_size(with_pytorch)} with PyTorch"
        fits = self._context_bytes <= self._assumed_bytes + TOLERANCE_BYTES
        setting = f'context = "{math.ceil(self._context_bytes / MIB / CONTEXT_STEP_MIB) * CONTEXT_STEP_MIB}MiB"'
        advice = "New projects that start together would take more than their leases. "
        return "ok" if fits else "FAIL", found, advice + _SET.format(setting)

    def _try_pytorch(self) -> int:
        """Test PyTorch's cap. Returns the size of its context, or 0 without PyTorch."""
        if not importlib.util.find_spec("torch"):
            return 0
        with self._lease("PyTorch", exclusive=not self._is_named) as block, Child() as child:
            if not (version := child.ask("load_pytorch")):
                return 0
            before = self._used()
            reserved = child.ask("use_pytorch")
            held = self._named_bytes(block) if self._is_named else self._used() - before
            context = max(held - reserved, 0)
            allows = child.ask("fits_under_cap", SMALL_BYTES, SMALL_BYTES)
            stops = not child.ask("fits_under_cap", SMALL_BYTES, HELD_BYTES)
        found = "holds" if allows and stops else "refuses what fits" if stops else "does not hold"
        advice = (
            "Without the meter, a test that overruns can hurt its neighbours. Unset PYTORCH_NO_CUDA_MEMORY_CACHING "
            "and PYTORCH_CUDA_ALLOC_CONF. If it still fails, report this with --json."
        )
        self._cap = "ok" if allows and stops else "FAIL", f"{found} (PyTorch {version})", advice
        return int(context)

    def _linger(self) -> _Result:
        """Time how long a killed process's memory stays in use."""
        with self._lease("kill"), Child() as child:
            child.ask("open_context")
            child.ask("allocate", HELD_BYTES)
            used, fallen = self._used(), 0
            killed_at = time.monotonic()
            child.kill()
            while fallen < HELD_BYTES and time.monotonic() < killed_at + 2 * LINGER_SECONDS:
                time.sleep(POLL_SECONDS)
                before, used = used, self._used()
                fallen += max(before - used, 0)
            seconds = time.monotonic() - killed_at
        found = f"{'free' if fallen >= HELD_BYTES else 'still held'} after {_time(seconds)}"
        advice = (
            "That is safe, since it stays charged. But a new test that follows a kill may start "
            "with less than a whole card, and run twice."
        )
        return "ok" if seconds <= LINGER_SECONDS else "differs", found, advice

    def _spike(self) -> _Result:
        """Check that the daemon's samples see a brief allocation."""
        if not self._is_named:
            return "skipped", "the daemon learns no size from samples here", ""
        for _ in range(TRIES):
            with self._lease("spike") as block, Child() as child:
                child.ask("open_context")
                context = self._named_bytes(block)
                child.ask("hold", HELD_BYTES, SPIKE_SECONDS)
            if (block.peak_bytes or 0) >= context + HELD_BYTES - TOLERANCE_BYTES:
                return "ok", "seen", ""
        advice = (
            "Without the meter, a size that is learned on a card as busy as this one can be too low. "
            "Declare such tests, or raise `listing_share` in the config."
        )
        return "differs", f"missed {TRIES} times", advice

    def _jobs(self) -> _Result:
        """Have three jobs compete for what is free now, of which only two fit at once."""
        size = max(int(self._as_daemon_sees().free_bytes * JOB_SHARE), HELD_BYTES)
        lease = size + max(self._context_bytes - self._assumed_bytes, 0)

        def job(child: Child) -> list[float]:
            call = "compete", size, lease, JOB_SECONDS, self._timeout
            return [child.ask(*call, extra_seconds=self._timeout) for _ in range(ROUNDS)]

        with ThreadPoolExecutor(JOBS) as pool, contextlib.ExitStack() as stack:
            children = [stack.enter_context(Child()) for _ in range(JOBS)]
            longest = max(map(max, pool.map(job, children)))
        return "ok", f"none of {JOBS} x {format_size(size)}; longest wait {_time(longest)}", ""


def _time(seconds: float) -> str:
    """Format in seconds, or in milliseconds where three digits of those would not round to 1000."""
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
