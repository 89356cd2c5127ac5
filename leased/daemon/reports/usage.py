"""Say who had the cards' memory, and for how long. An area is bytes times seconds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from sqlite3 import Connection
from typing import Literal, NamedTuple

from leased.core.events import CardFound
from leased.daemon.reports import GROUPS_LISTED, Question, timeline
from leased.daemon.reports.totals import Group
from leased.daemon.users import user_name
from leased.protocol import ReportAccount, ReportCardUse
from leased.units import GIB

GIB_HOUR = GIB * 3600


def cards_had(database: Connection, question: Question) -> list[CardFound]:
    """List the host's cards, and those that it no longer has but leased in the period."""
    cards = list(question.cards)
    if question.gone:
        lists = database.execute("SELECT DISTINCT cards FROM leases")
        in_use = {place for (places,) in lists for place in places.split(",")}
        cards += [card for card in question.gone if card.place in in_use]
    return sorted(cards, key=lambda card: (card.number, card.slice or 0))


def card_use(
    database: Connection,
    card: CardFound,
    groups: Sequence[Group],
    start: float,
    end: float,
    drawn: timeline.Timeline | None,
) -> ReportCardUse:
    """Give the card's shares of memory and time, and its timeline if one was `drawn`."""
    sql = """SELECT total(CASE WHEN uid IS NOT NULL THEN memory_bytes * inside END),
        total(CASE WHEN uid IS NULL THEN memory_bytes * inside END) FROM kept WHERE cards = ?"""
    place = card.place
    resident_area, outside_area = database.execute(sql, [place]).fetchone()
    whole = card.capacity_bytes * (end - start) or math.inf
    own = [group for group in groups if place in group.cards]
    is_use_known = card.capacity_bytes and (not own or any(group.is_measured for group in own))
    return ReportCardUse(
        index=card.number,
        slice=card.slice,
        name=card.name,
        capacity_bytes=card.capacity_bytes,
        leased_share=sum(group.leased_area for group in own) / whole,
        used_share=sum(group.used_area for group in own) / whole if is_use_known else None,
        resident_share=resident_area / whole,
        outside_share=outside_area / whole,
        blocks=drawn.blocks() if drawn else [],
        columns=timeline.columns(database, place, start, end) if drawn else [],
    )


class _Owner(NamedTuple):
    uid: int
    project: str
    job: str
    is_shown: bool


class Accounts:
    """The GiB-hours of each user, project and CI job that the caller asked for."""

    def __init__(self, database: Connection, groups: Sequence[Group]) -> None:
        sql = """SELECT uid, project, job, is_shown, total(memory_bytes * inside) FROM kept
            WHERE is_asked AND uid IS NOT NULL GROUP BY 1, 2, 3, 4"""
        self._resident = {_Owner(*owner): area for *owner, area in database.execute(sql)}
        self._leased: dict[_Owner, float] = defaultdict(float)
        for group in groups:
            if group.is_asked:
                owner = _Owner(group.uid, group.project, group.job, group.is_shown)
                self._leased[owner] += group.leased_area * group.card_count

    def by(self, level: Literal["user", "project", "job"]) -> list[ReportAccount]:
        """List the largest accounts. Owners whose names are not shown count only by user."""
        owners: dict[tuple[str, str, str], list[_Owner]] = defaultdict(list)
        for owner in sorted({*self._leased, *self._resident}):
            user = user_name(owner.uid)
            if level == "user":
                owners[user, user, ""].append(owner)
            elif owner.is_shown:
                owners[getattr(owner, level), user, owner.project].append(owner)
        accounts = []
        for (name, user, project), own in owners.items():
            leased = sum(self._leased.get(owner, 0) for owner in own) / GIB_HOUR
            resident = sum(self._resident.get(owner, 0) for owner in own) / GIB_HOUR
            account = ReportAccount(
                name=name,
                user=user,
                project=project,
                gib_hours=leased + resident,
                leased_gib_hours=leased,
                resident_gib_hours=resident,
            )
            accounts.append(account)
        return sorted(accounts, key=lambda account: -account.gib_hours)[:GROUPS_LISTED]
