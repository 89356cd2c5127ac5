"""Describe the cards, the queue and the daemon's problems, for `leasectl status` and the metrics."""

import time

from leased import __version__
from leased.daemon.host import Host
from leased.protocol import Card, Status
from leased.structs import changed
from leased.text import card_label
from leased.units import format_duration


def status_of(host: Host, fresh_after: float) -> Status:
    """Return the host's status. A card with no sample since `fresh_after` is called silent."""
    now, database = time.monotonic(), host.store.database
    cards = [_explain_silence(host, card, now) for card in host.view.cards(now, fresh_after)]
    cards += [_missing_card(number, error) for number, error in host.missing.items()]
    cards.sort(key=lambda card: (card.index, card.slice or 0))
    problems = [
        f"Card {card_label(c.index, c.slice)}: {c.note}."
        for c in cards
        if c.state in ("lost", "silent", "sick")
    ]
    return Status(
        version=__version__,
        simulated=host.rules.simulated,
        cards=cards,
        waiting=host.view.queue(now),
        headroom_bytes=host.rules.headroom_bytes,
        context_bytes=host.rules.context_bytes,
        listing_share=host.samplers.budget.share,
        problems=[*problems, *filter(None, (database.failure, database.damage)), *host.warnings],
    )


def _explain_silence(host: Host, card: Card, now: float) -> Card:
    if card.state != "silent":
        return card
    age = format_duration(now - host.answered_at[card.uuid])
    failure = host.failures.get(card.uuid)
    cause = f" ({failure.cause})" if failure else ""
    note = f"the driver has not answered for {age}{cause}, so it is granted to nobody"
    return changed(card, note=note)


def _missing_card(number: int, error: str) -> Card:
    note = f"it has not answered yet ({error or 'it hangs'}), and joins when it does"
    uuid = f"unknown-{number}"
    return Card(
        uuid=uuid, index=number, name="unknown", state="lost", note=note, names_processes=True
    )
