"""Draw the report as one page that needs nothing else. Every name goes through `escape`."""

import bisect
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from leased.client.cli.report import HIDDEN, Owner, Section, labels, period, sections
from leased.protocol import Report, ReportBlock, ReportCardUse
from leased.text import card_label, plural
from leased.units import format_duration, format_size

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1000, 180, 64, 8, 24
COLOURS = 8  # the classes job0 to job7 in the template; further jobs share one more
TICKS = 5
# In the picture's units: a block is drawn at least this large, so that it shows.
LEAST_WIDTH, LEAST_HEIGHT = 0.5, 1
OUTLINED_WIDTH = 4  # an outline would hide a narrower block
OVERLAP_SECONDS = 1e-3  # a lease that ends this soon after the next begins has only handed over
DATED_SECONDS = 12 * 3600  # a longer period's ticks need the date
_KEPT = {"outside": "outside leased", "resident": "kept by jobs"}


def render(report: Report) -> str:
    jobs = Counter(_owner(b) for card in report.cards for b in card.blocks if not b.merged)
    classes = {job: f"job{rank}" for rank, (job, _) in enumerate(jobs.most_common(COLOURS))}
    names = labels(jobs)
    keys = [(names[job], kind) for job, kind in classes.items()]
    if len(jobs) > COLOURS:
        keys.append(("other jobs", "other"))
    if any(block.merged for card in report.cards for block in card.blocks):
        keys.append(("many short leases", "merged"))
    for kind in ("resident", "outside"):
        if any(getattr(c, f"{kind}_bytes") for card in report.cards for c in card.columns):
            keys.append((_KEPT[kind], kind))
    template = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.substitute(
        period=escape(period(report)),
        legend="".join(f'<li><i class="{kind}"></i>{escape(job)}</li>' for job, kind in keys),
        timelines="\n".join(_timeline(report, card, classes) for card in report.cards),
        tables="\n".join(map(_table, sections(report))),
    )


def _owner(block: ReportBlock) -> Owner:
    return Owner(block.job or f"other jobs of {block.user}", block.project, block.user)


def _table(section: Section) -> str:
    heading = f"<h2>{escape(section.title)}</h2>"
    if not section.rows:
        return f"{heading}<p>None.</p>"
    titles = section.heading.split(",")
    aligned = [' class="number"' if title.startswith(">") else "" for title in titles]

    def row(tag: str, cells: list[str], link: str = "") -> str:
        texts = [*map(escape, cells[:-1]), _linked(cells[-1], link)]
        pairs = zip(aligned, texts, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{text}</{tag}>' for kind, text in pairs)}</tr>"

    words = (title.lstrip(">").capitalize() for title in titles)
    head = row("th", [word.replace("Gpus", "GPUs").replace("Gib", "GiB") for word in words])
    linked = zip(section.rows, section.links or [""] * len(section.rows), strict=True)
    return (
        f"{heading}<table>{head}{''.join(row('td', cells, link) for cells, link in linked)}</table>"
    )


def _linked(text: str, link: str) -> str:
    """Make the text a link, but only to a web address, since any job can say what its link is."""
    if re.fullmatch(r"https?://\S+", link, re.I):
        return f'<a href="{escape(link)}" rel="noreferrer">{escape(text)}</a>'
    return escape(f"{text} {link}".strip())


def _timeline(report: Report, card: ReportCardUse, classes: dict[Owner, str]) -> str:
    """Draw one card: leases stand on the floor, and memory held without one hangs from the top."""
    start, span = report.start, max(report.end - report.start, OVERLAP_SECONDS)
    unmetered = not card.capacity_bytes

    def height(block: ReportBlock) -> int:
        return 1 if unmetered else block.memory_bytes

    placed = list(_stacked(card.blocks, height))
    top = max([card.capacity_bytes, 1, *(floor + height(block) for block, floor in placed)])

    def y(size: float) -> float:
        return TOP + HEIGHT * (1 - size / top)

    shapes = []
    for share in () if unmetered else (0, 0.5, 1):
        size = card.capacity_bytes * share
        shapes.append(f'<path d="M{LEFT} {y(size):.1f}h{WIDTH}"/>')
        shapes.append(
            f'<text x="{LEFT - 6}" y="{y(size) + 4:.1f}" text-anchor="end">{format_size(size) if size else 0}</text>'
        )
    for tick in range(TICKS + 1):
        anchor = {0: "start", TICKS: "end"}.get(tick, "middle")
        label = _clock(start + span * tick / TICKS, span)
        shapes.append(
            f'<text x="{LEFT + WIDTH * tick / TICKS}" y="{TOP + HEIGHT + 17}" text-anchor="{anchor}">{label}</text>'
        )
    for column in () if unmetered else card.columns:
        ceiling = card.capacity_bytes
        for kind, words in _KEPT.items():
            if size := getattr(column, f"{kind}_bytes"):
                shapes.append(
                    f'<rect class="{kind}" x="{LEFT + WIDTH * (column.start - start) / span:.2f}" '
                    f'y="{y(ceiling):.2f}" width="{WIDTH * column.seconds / span:.2f}" '
                    f'height="{HEIGHT * size / top:.2f}" aria-label="{format_size(size)} {words}"/>'
                )
                ceiling -= size
    for block, floor in placed:
        kind = "merged" if block.merged else classes.get(_owner(block), "other")
        width = WIDTH * block.seconds / span
        if block.outcome in ("failed", "died"):
            kind += " failed"
        if width > OUTLINED_WIDTH:
            kind += " wide"
        shapes.append(
            f'<rect class="{kind}" x="{LEFT + WIDTH * (block.start - start) / span:.2f}" '
            f'y="{y(floor + height(block)):.2f}" width="{max(width, LEAST_WIDTH):.2f}" '
            f'height="{max(HEIGHT * height(block) / top, LEAST_HEIGHT):.2f}" aria-label="{escape(_tip(block))}"/>'
        )
    box = f"0 0 {LEFT + WIDTH + 2} {TOP + HEIGHT + BOTTOM}"
    title = f"Card {card_label(card.index, card.slice)}: {escape(card.name)}"
    return f'<h2>{title}</h2><svg viewBox="{box}">{"".join(shapes)}</svg>'


def _stacked(
    blocks: Sequence[ReportBlock], height: Callable[[ReportBlock], int]
) -> Iterator[tuple[ReportBlock, int]]:
    """Yield each block with the lowest floor that is free. Merged columns lie under the rest."""
    columns = [block for block in blocks if block.merged]
    column_starts = [column.start for column in columns]
    column_ends = [column.start + column.seconds for column in columns]
    yield from ((column, 0) for column in columns)
    standing: list[tuple[int, int, float]] = []  # floor, ceiling, end
    for block in sorted((b for b in blocks if not b.merged), key=lambda b: b.start):
        begin, end = block.start, block.start + block.seconds
        standing = sorted(
            (low, high, at) for low, high, at in standing if at > begin + OVERLAP_SECONDS
        )
        under = columns[
            bisect.bisect_right(column_ends, begin) : bisect.bisect_left(column_starts, end)
        ]
        floor = max(map(height, under), default=0)
        for low, high, _ in standing:
            if floor + height(block) > low:
                floor = max(floor, high)
        standing.append((floor, floor + height(block), end))
        yield block, floor


def _tip(block: ReportBlock) -> str:
    if block.merged:
        return (
            f"{plural(block.merged, 'short lease')}\n{format_size(block.memory_bytes)} on average"
        )
    facts = f"{format_size(block.memory_bytes)} for {format_duration(block.seconds)}"
    return f"{block.name or HIDDEN}\n{facts}, {block.outcome}\n{_owner(block).name}, {_clock(block.start, 0)}"


def _clock(moment: float, span: float) -> str:
    return time.strftime(
        "%b %d %H:%M" if span > DATED_SECONDS else "%H:%M:%S", time.localtime(moment)
    )
