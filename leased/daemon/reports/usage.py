"""Who had the cards' memory, and for how long."""

import math
from collections import defaultdict
from sqlite3 import Connection

from leased.daemon.reports import Question, timeline
from leased.daemon.users import user_name
from leased.protocol import ReportAccount, ReportCardUse
from leased.units import GIB

ACCOUNTS_LISTED = 100
GIB_HOUR = GIB * 3600

_Key = tuple[str, str, str]  # an account's name, user and project


def cards(
    database: Connection, question: Question, start: float, end: float
) -> list[ReportCardUse]:
    sql = "SELECT cards, total(memory_bytes * inside), sum(peak_bytes * inside) FROM leases GROUP BY 1"
    areas = database.execute(sql).fetchall()
    sql = "SELECT cards, uid IS NULL, total(memory_bytes * inside) FROM kept GROUP BY 1, 2"
    kept = {(uuid, is_outside): area for uuid, is_outside, area in database.execute(sql)}
    in_use = {place for names, _, _ in areas for place in names.split(",")}
    found = [*question.cards, *(card for card in question.gone if card.place in in_use)]
    rows, draw = [], question.call.timeline
    for card in sorted(found, key=lambda card: (card.number, card.slice or 0)):
        uuid, capacity = card.place, card.capacity_bytes
        whole = capacity * (end - start) or math.inf
        own = [(leased, used) for names, leased, used in areas if uuid in names.split(",")]
        measured = [used for _, used in own if used is not None]
        rows.append(ReportCardUse(
            index=card.number, slice=card.slice, name=card.name, capacity_bytes=capacity,
            leased_share=sum(leased for leased, _ in own) / whole,
            used_share=sum(measured) / whole if capacity and (measured or not own) else None,
            resident_share=kept.get((uuid, 0), 0) / whole,
            outside_share=kept.get((uuid, 1), 0) / whole,
            blocks=timeline.blocks(database, uuid, start, end, len(found)) if draw and own else [],
            columns=timeline.columns(database, uuid, start, end) if draw else [],
        ))  # fmt: skip
    return rows


def accounts(database: Connection) -> list[list[ReportAccount]]:
    """By user, by project and by job."""
    sql = """
        SELECT uid, project, job, is_shown, total(memory_bytes * count * inside), 0 FROM leases
        WHERE is_asked GROUP BY 1, 2, 3, 4
        UNION ALL SELECT uid, project, job, is_shown, 0, total(memory_bytes * inside) FROM kept
        WHERE is_asked AND uid IS NOT NULL GROUP BY 1, 2, 3, 4"""
    totals: list[dict[_Key, list[float]]] = [defaultdict(lambda: [0.0, 0.0]) for _ in range(3)]
    for uid, project, job, is_shown, leased, resident in database.execute(sql):
        user = user_name(uid)
        keys = [(user, user, "")]
        if is_shown:
            keys += [(project, user, project), (job, user, project)]
        for by_key, key in zip(totals, keys, strict=False):
            by_key[key][0] += leased / GIB_HOUR
            by_key[key][1] += resident / GIB_HOUR
    return [_largest(by_key) for by_key in totals]


def _largest(hours: dict[_Key, list[float]]) -> list[ReportAccount]:
    found = (
        ReportAccount(
            name=name,
            user=user,
            project=project,
            gib_hours=a + b,
            leased_gib_hours=a,
            resident_gib_hours=b,
        )
        for (name, user, project), (a, b) in hours.items()
    )
    return sorted(found, key=lambda account: -account.gib_hours)[:ACCOUNTS_LISTED]
