"""Prometheus metrics. Labels come from fixed lists and card numbers, never from clients."""

import asyncio
import time
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from leased.core import events
from leased.daemon.host import Host
from leased.daemon.sampler import IDLE_SECONDS
from leased.daemon.status import status_of
from leased.daemon.wire import OUTCOMES
from leased.errors import CannotStart
from leased.protocol import Refusal
from leased.text import card_label

# From a round trip up to the usual time limit. The library's own end at 10 s.
WAIT_BUCKETS = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 1800, 3600)
CARD_STATES = ("ok", "drained", "lost", "silent", "sick", "prohibited", "unmetered")
REFUSALS = ("too_big", "timeout", "deadlock", "card_lost", "cancelled")
# A shorter usual length counts as this, so that a quick test that runs slowly does not seem hung.
SHORTEST_USUAL_SECONDS = 30
SILENT_SECONDS = 2 * IDLE_SECONDS  # even an idle card has had a sample in this time
SCRAPE_SECONDS = 10  # a scrape fails, rather than hangs, if the loop is stuck


def serve_metrics(host: Host, address: str, port: int) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(_Gauges(host))
    text = "Time from request to grant."
    waits = Histogram(
        "leased_wait_seconds", text, ["gpus"], buckets=WAIT_BUCKETS, registry=registry
    )
    ended = Counter("leased_leases", "Leases that have ended.", ["outcome"], registry=registry)
    refusals = Counter("leased_refusals", "Requests refused.", ["cause"], registry=registry)
    overruns = Counter(
        "leased_overruns", "Leases that used more than their size.", registry=registry
    )
    for metric, values in (
        (waits, ("single", "multi")),
        (ended, (*OUTCOMES, "died")),
        (refusals, REFUSALS),
    ):
        for value in values:
            metric.labels(value)

    def observe(action: events.Action) -> None:
        match action:
            case events.Granted(lease) if lease.cards and lease.kind.is_work:
                gpus = "multi" if len(lease.cards) > 1 else "single"
                waits.labels(gpus).observe(lease.waited_seconds)
            case events.Ended(outcome=cause) if cause in REFUSALS:
                refusals.labels(cause).inc()
            case events.Tell(reply=Refusal(cause=cause)) if action.growth:
                refusals.labels(cause).inc()
            case events.Ended():
                ended.labels(action.outcome).inc(1 if action.cards else 0)
                if action.overrun:
                    overruns.inc()

    host.observers.append(observe)
    try:
        start_http_server(port, address, registry)
    except OSError as error:
        raise CannotStart(
            f"cannot serve metrics at {address}:{port}: {error}. Change --metrics."
        ) from None


class _Gauges(Collector):
    def __init__(self, host: Host) -> None:
        self._host, self._loop = host, asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        """Read the gauges for the HTTP server's thread. Only the loop may read the state."""

        async def read() -> list[Metric]:
            return list(self._read())

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(timeout=SCRAPE_SECONDS)

    def _read(self) -> Iterator[Metric]:
        host, now = self._host, time.monotonic()
        status = status_of(host, fresh_after=now - SILENT_SECONDS)

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"leased_{name}", text, labels=labels)

        capacity = gauge("card_capacity_bytes", "Usable memory.", "card")
        used = gauge("card_used_bytes", "Memory in use, as the driver sees it.", "card")
        memory = gauge("card_memory_bytes", "Memory as leased accounts for it.", "card", "kind")
        states = gauge("card_state", "1 for the state that the card is in.", "card", "state")
        running = gauge("card_leases", "Running leases.", "card")
        overdue = gauge(
            "card_overdue_ratio", "The largest age of a lease over its usual length.", "card"
        )
        age = gauge("card_sample_age_seconds", "Time since the driver last answered.", "card")
        for card in status.cards:
            index = card_label(card.index, card.slice)
            leases = [holder for holder in card.holders if holder.state == "running"]
            ratios = [
                lease.held_seconds / max(lease.usual_seconds, SHORTEST_USUAL_SECONDS)
                for lease in leases
                if lease.usual_seconds is not None
            ]
            if card.capacity_bytes:
                capacity.add_metric([index], card.capacity_bytes)
                used.add_metric([index], card.used_bytes)
                for kind in ("leased", "resident", "outside", "free"):
                    memory.add_metric([index, kind], getattr(card, f"{kind}_bytes"))
            for state in CARD_STATES:
                states.add_metric([index, state], card.state == state)
            running.add_metric([index], len(leases))
            overdue.add_metric([index], max(ratios, default=0))
            if card.uuid in host.answered_at:
                age.add_metric([index], now - host.answered_at[card.uuid])
        yield from (capacity, used, memory, states, running, overdue, age)
        waits = [waiter.waited_seconds for waiter in status.waiting]
        yield GaugeMetricFamily("leased_waiting", "Requests that wait.", len(waits))
        yield GaugeMetricFamily(
            "leased_longest_wait_seconds", "The oldest of them.", max(waits, default=0)
        )
        failing = bool(host.store.database.failure)
        yield GaugeMetricFamily(
            "leased_database_failing", "1 while state cannot be saved.", failing
        )
