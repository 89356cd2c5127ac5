"""`leasectl selftest`: what leased assumes of a card, against what it finds there."""

import contextlib
import json
import os
import platform
import queue
import textwrap
import threading
from collections.abc import Sequence

from leased import __version__
from leased.card_names import find_cards
from leased.client import cards
from leased.client.block import mode
from leased.client.cli import output
from leased.client.cli.selftest.checks import Checks, Finding
from leased.client.tenant import Tenant
from leased.core.events import CardFound
from leased.driver import ReadFailed, bindings
from leased.driver.nvidia import Nvml
from leased.errors import BadInput, NoDriver
from leased.protocol import Card, HelloCall, Status, StatusCall
from leased.text import card_label
from leased.units import format_size

DRIVER_SECONDS = 30.0  # a card that takes longer to describe itself is reported as hung
_STYLES = {"ok": "green", "skipped": "dim", "differs": "yellow", "FAIL": "bold red"}


def examine(card_name: str, timeout_seconds: float, as_json: bool) -> int:
    """Run the checks on each chosen card, and print the findings. Returns the exit status."""
    status, allowed = _survey()
    chosen = _choose(status, allowed, card_name)
    results = []
    try:
        driver = Nvml()
        for card in chosen:
            os.environ[cards.VISIBLE] = card.uuid
            if not as_json:
                size = format_size(card.capacity_bytes) if card.capacity_bytes else card.note
                title = f"Card {card_label(card.index, card.slice)}: {card.name}, {size}"
                output.console().print(output.line(title, "bold"))
            findings = list(Checks(driver, _describe(driver, card), status, timeout_seconds).run())
            results.append((card, findings))
            if not as_json:
                _show(findings)
    except ReadFailed as error:
        raise NoDriver(f"the driver failed ({error}): see `leasectl doctor`") from None
    safe = all(finding.verdict != "FAIL" for _, findings in results for finding in findings)
    versions = {
        "leased": __version__,
        "daemon": status.version,
        "driver": bindings.load().nvmlSystemGetDriverVersion(),
        "kernel": platform.release(),
        "python": platform.python_version(),
    }
    if as_json:
        entries = [
            {
                "index": c.index,
                "name": c.name,
                "capacity_bytes": c.capacity_bytes,
                "checks": [finding._asdict() for finding in findings],
            }
            for c, findings in results
        ]
        print(json.dumps({"safe": safe, "versions": versions, "cards": entries}, indent=2))
    else:
        verdict = "Nothing was found that" if safe else "What is marked FAIL"
        print(f"{verdict} could oversubscribe a card. Driver {versions['driver']}.")
    return 0 if safe else 1


def _choose(status: Status, allowed: list[str], name: str) -> list[Card]:
    """The emptiest usable card of each model, since a context's size goes with the model."""
    usable = [c for c in status.cards if c.uuid in allowed and c.state in ("ok", "unmetered")]
    if name:
        known = [CardFound.shown_as(card) for card in status.cards]
        named = {found.uuid for found in find_cards(known, name)}
        usable = [card for card in usable if card.uuid in named]
    by_model = {card.name: card for card in sorted(usable, key=lambda card: card.free_bytes)}
    if not by_model:
        raise NoDriver("there is no card in service to test: see `leasectl status`")
    return sorted(by_model.values(), key=lambda card: card.index)


def _survey() -> tuple[Status, list[str]]:
    """Return the daemon's status, and the cards that this process may use."""
    if mode() == "off":
        raise BadInput("the selftest is safe only under leases: unset LEASED_MODE")
    with contextlib.closing(Tenant(HelloCall(), 0.0, require=mode() == "require")) as tenant:
        if tenant.link.welcome.shared:
            raise BadInput("the selftest needs leases of its own: start it outside any lease")
        if tenant.link.welcome.simulated:
            raise NoDriver("the daemon's cards are simulated, so there is nothing to measure")
        return tenant.link.ask(StatusCall(), Status), list(tenant.link.welcome.order)


def _describe(driver: Nvml, wanted: Card) -> CardFound:
    """Find a card in NVML by UUID, since a container has its own numbers. Any other card may hang."""
    found: queue.Queue[CardFound] = queue.Queue()

    def ask(number: int) -> None:
        with contextlib.suppress(ReadFailed):
            for card in driver.describe(number):
                if card.uuid == wanted.uuid:
                    found.put(card)

    for number in range(driver.start()):
        threading.Thread(target=ask, args=[number], daemon=True).start()
    try:
        return found.get(timeout=DRIVER_SECONDS)
    except queue.Empty:
        raise ReadFailed(f"card {wanted.index} does not answer") from None


def _show(findings: Sequence[Finding]) -> None:
    console = output.console()
    rows = [
        ("", "CHECK", "ASSUMED", "FOUND"),
        *((f.verdict, f.title, f.assumed, f.found) for f in findings),
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    for row, advice in zip(rows, ["", *(finding.advice for finding in findings)], strict=True):
        verdict, *cells = (cell.ljust(width) for cell, width in zip(row, [*widths, 0], strict=True))
        line = output.line(f"  {verdict}  ", _STYLES.get(row[0], ""))
        console.print(line.append_text(output.line("  ".join(cells), "default")), soft_wrap=True)
        for text in textwrap.wrap(advice, max(console.width - 14, 30), break_on_hyphens=False):
            console.print(output.line(" " * (widths[0] + 6) + text, "dim"), soft_wrap=True)
