"""What the page draws of one card."""

from collections import defaultdict
from sqlite3 import Connection

from leased.daemon.users import user_name
from leased.protocol import ReportBlock, ReportColumn
from leased.units import MIB

BLOCKS_IN_ALL = 8000
COLUMNS = 600


def blocks(
    database: Connection, uuid: str, start: float, end: float, cards: int
) -> list[ReportBlock]:
    """The largest leases one by one, and the rest merged into columns of their mean size."""
    where = "FROM leases WHERE instr(cards || ',', :card)"
    width, most = (end - start) / COLUMNS, BLOCKS_IN_ALL // cards
    values = {"start": start, "card": f"{uuid},", "most": most, "width": width}
    largest = database.execute(
        f"""SELECT began, inside, memory_bytes, name,
                job, outcome, seconds * memory_bytes AS area, id, uid, project
            {where} ORDER BY area DESC, id DESC LIMIT :most""",
        values,
    ).fetchall()
    fields = ("start", "seconds", "memory_bytes", "name", "job", "outcome")
    found = [
        ReportBlock(
            **dict(zip(fields, row[:6], strict=True)), user=user_name(row[8]), project=row[9]
        )
        for row in largest
    ]
    if len(largest) == most:
        merged = database.execute(
            f"""SELECT CAST((ended - seconds / 2 - :start) / :width AS INTEGER) AS place,
                    total(seconds * memory_bytes), count(*)
                {where} AND (seconds * memory_bytes, id) < (:area, :id) GROUP BY place""",
            {**values, "area": largest[-1][6], "id": largest[-1][7]},
        )
        found += [
            ReportBlock(
                start=start + place * width,
                seconds=width,
                memory_bytes=int(area / width),
                merged=count,
            )
            for place, area, count in merged
        ]
    return found


def columns(database: Connection, uuid: str, start: float, end: float) -> list[ReportColumn]:
    """Neighbours that are alike become one."""
    width = (end - start) / COLUMNS or 1
    means: dict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    sql = "SELECT began - ?, inside, memory_bytes, uid IS NULL FROM kept WHERE cards = ?"
    for began, seconds, size, is_outside in database.execute(sql, [start, uuid]):
        left, right = began / width, (began + seconds) / width
        for place in range(int(left), min(int(right) + 1, COLUMNS)):
            means[place][is_outside] += size * (min(right, place + 1) - max(left, place))
    runs: list[list[int]] = []  # the first place, how many, and their sizes in MiB
    for place, sizes in sorted(means.items()):
        mib = [round(size / MIB) for size in sizes]
        if runs and runs[-1][0] + runs[-1][1] == place and runs[-1][2:] == mib:
            runs[-1][1] += 1
        else:
            runs.append([place, 1, *mib])
    return [
        ReportColumn(
            start=start + place * width, seconds=count * width,
            resident_bytes=resident * MIB, outside_bytes=outside * MIB,
        )
        for place, count, resident, outside in runs
    ]  # fmt: skip
