"""`leasectl status`: a bar for each card, its holders, and the queue."""

import json
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.live import Live
from rich.text import Text

from leased.client.cli import output
from leased.client.cli.output import line, table
from leased.errors import Unreachable
from leased.protocol import Card, Holder, Process, Status, Waiter
from leased.structs import changed, to_json
from leased.text import card_label, plural
from leased.units import MIB, format_duration, format_size

Row = TypeVar("Row", Holder, Waiter)
WATCH_SECONDS = 1.0  # between redraws, as --watch promises
BAR_WIDTH = 76  # with its margins, it fits 80 columns
JOB_WIDTH = 28  # this leaves room for a test's name
VISIBLE_BYTES = 128 * MIB  # a larger part of a bar gets a cell, even if it would round to none
_PRIORITY = {-1: " (low priority)", 1: " (high priority)"}


class _Part(NamedTuple):
    """One part of a card's bar. Each has its own character, so that the bar reads without colour."""

    name: str
    character: str
    ascii: str
    style: str


PARTS = (
    _Part("leased", "█", "#", "green"),
    _Part("resident", "▓", "+", "cyan"),
    _Part("outside", "▒", "x", "yellow"),
    _Part("free", "·", ".", "dim"),
)


def show(fetch: Callable[[], Status], as_json: bool, watch: bool) -> None:
    console = output.console()

    def frame() -> Text:
        try:
            status = fetch()
        except Unreachable as error:
            if not watch:
                raise
            return line(json.dumps({"problems": [str(error)]}) if as_json else str(error), "red")
        if as_json:
            return Text(to_json(status, indent=None if watch else 2))
        return Text("\n").join(render(status, console))

    if watch and console.is_terminal and not as_json:
        with Live(frame(), console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                time.sleep(WATCH_SECONDS)
                live.update(frame())
    console.print(frame(), soft_wrap=True)
    while watch:
        time.sleep(WATCH_SECONDS)
        console.print(frame() if as_json else Text("\n") + frame(), soft_wrap=True)


def render(status: Status, console: Console) -> Iterator[Text]:
    for problem in status.problems:
        for part in textwrap.wrap(
            f"! {problem}", console.width, subsequent_indent="  ", break_long_words=False
        ):
            yield line(part, "bold red")
    if status.simulated:
        yield line("These cards are simulated: nothing is measured or learned.", "yellow")
    status = _with_jobs_told_apart(status)
    for card in status.cards:
        yield from _card(card, console)
        yield Text()
    yield from _queue(status.waiting, console.width)


def _with_jobs_told_apart(status: Status) -> Status:
    """Add the project to a job's name where several projects have a job of that name."""
    rows: list[Holder | Waiter] = [
        *(holder for card in status.cards for holder in card.holders),
        *status.waiting,
    ]
    jobs = Counter(job for job, _ in {(row.job, row.project) for row in rows})

    def named(row: Row) -> Row:
        return changed(row, job=f"{row.job} ({row.project})") if jobs[row.job] > 1 else row

    cards = [changed(card, holders=list(map(named, card.holders))) for card in status.cards]
    return changed(status, cards=cards, waiting=list(map(named, status.waiting)))


def _card(card: Card, console: Console) -> Iterator[Text]:
    size = f", {format_size(card.capacity_bytes)}" if card.capacity_bytes else ""
    yield line(f"card {card_label(card.index, card.slice)}", "bold") + line(f"  {card.name}{size}")
    if card.note:
        yield line(
            f"  {card.note}" if card.state == "ok" else f"  {card.state.upper()}: {card.note}",
            "yellow",
        )
    if card.capacity_bytes and card.state != "lost":
        yield from _bar(card, min(BAR_WIDTH, console.width - 4), console.options.ascii_only)
    if not card.names_processes:
        yield line(
            "  The driver names no processes, so leases in use also count as outside.", "dim"
        )
    rows = [_holder(holder) for holder in card.holders]
    rows += [
        ["", "", _size(process.used_bytes), "", "", "outside", _process(process)]
        for process in card.outside
        if card.names_processes
    ]
    if rows:
        yield from table(">ID,>SIZE,>USING,>FOR,USER,JOB,TEST", rows, console.width)
    for job, why in dict.fromkeys((h.job, h.fallback) for h in card.holders if h.fallback):
        text = f"{_job(job)} has no meter, so it can outgrow its lease unchecked: {why}."
        for part in textwrap.wrap(text, console.width, initial_indent="  ", subsequent_indent="  "):
            yield line(part, "yellow")


def _bar(card: Card, width: int, ascii_only: bool) -> Iterator[Text]:
    sizes = [getattr(card, f"{part.name}_bytes") for part in PARTS]
    bar, legend = Text("  "), Text()
    drawn = so_far = 0
    for size, part in zip(sizes, PARTS, strict=True):
        so_far += size
        due = round(so_far / (sum(sizes) or 1) * width) - drawn
        cells = min(max(due, 1 if size > VISIBLE_BYTES else 0), width - drawn)
        drawn += cells
        character = part.ascii if ascii_only else part.character
        bar.append(character * cells, part.style)
        legend.append(f"  {character}", part.style).append(f" {part.name} {format_size(size)}")
    yield from (bar, legend)


def _holder(holder: Holder) -> list[str]:
    processes = ", ".join(map(_process, holder.processes)) or f"pid {holder.pid}"
    what = {
        "resident": f"between tests: pid {holder.pid}",
        "survivor": f"left behind: {processes}",
        "ending": f"{holder.name} (ending)",
    }.get(holder.state, holder.name + (" (OVER ITS LEASE)" if holder.overrun else ""))
    size = "card" if holder.exclusive else format_size(holder.memory_bytes)
    return [
        str(holder.id or ""),
        size if holder.state in ("running", "ending") else "",
        _size(holder.used_bytes),
        format_duration(holder.held_seconds),
        holder.user,
        _job(holder.job),
        what,
    ]


def _waiter(waiter: Waiter) -> list[str]:
    size = "card" if waiter.exclusive else format_size(waiter.memory_bytes)
    expected = waiter.expected_seconds
    return [
        str(waiter.id),
        f"{waiter.count} x {size}" if waiter.count > 1 else size,
        format_duration(waiter.waited_seconds),
        "unknown" if expected is None else f"in {format_duration(expected)}",
        waiter.user,
        _job(waiter.job),
        waiter.name + (" (growing)" if waiter.grows else ""),
    ]


def _queue(waiting: Sequence[Waiter], width: int) -> Iterator[Text]:
    yield line(
        f"waiting: {plural(len(waiting), 'request')}" if waiting else "Nobody is waiting.", "bold"
    )
    if rows := [_waiter(waiter) for waiter in waiting]:
        notes = [waiter.reason + _PRIORITY.get(waiter.priority, "") for waiter in waiting]
        yield from table(">ID,>SIZE,>WAITED,>STARTS,USER,JOB,TEST", rows, width, notes)


def _job(name: str) -> str:
    """Shorten a job's name in the middle: the workflow is at one end, and the job at the other."""
    kept = (JOB_WIDTH - 3) // 2
    return name if len(name) <= JOB_WIDTH else f"{name[:kept]}...{name[-kept:]}"


def _process(process: Process) -> str:
    return f"{process.command} pid {process.pid}".strip()


def _size(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else format_size(size_bytes)
