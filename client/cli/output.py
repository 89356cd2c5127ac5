"""Plain, aligned text for terminals and pipes. Names are never read as markup, or cut short."""

import shutil
from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from leased.text import printable


def console() -> Console:
    return Console(
        markup=False, emoji=False, highlight=False, width=shutil.get_terminal_size().columns
    )


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def table(
    heading: str, rows: Sequence[Sequence[str]], width: int, notes: Sequence[str] = ()
) -> Iterator[Text]:
    """Lay out rows. `heading` names the columns, with `>` before those to align right.

    The last column holds names. Where they do not fit, each gets a line of its own. `notes` go
    under their rows.
    """
    titles = heading.split(",")
    cells = [
        [title.lstrip(">") for title in titles],
        *([printable(c) for c in row] for row in rows),
    ]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(titles))]
    room = width - sum(widths[:-1]) - 2 * len(widths)
    below = room < widths[-1]
    for number, row in enumerate(cells):
        text = ""
        for title, size, cell in zip(titles[:-1], widths, row, strict=False):
            padding = " " * (size - cell_len(cell))
            text += f"  {padding}{cell}" if title.startswith(">") else f"  {cell}{padding}"
        if number == 0:
            yield Text(text.rstrip() if below else f"{text}  {row[-1]}", style="dim")
        elif below:
            yield Text(text.rstrip())
            yield Text(f"      {row[-1]}")
        else:
            yield Text(f"{text}  {row[-1]}".rstrip())
        if number and notes and notes[number - 1]:
            yield line(f"      {notes[number - 1]}", "dim")
