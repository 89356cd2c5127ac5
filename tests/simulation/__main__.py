"""Runs many seeds, or traces one seed or the events that a failed daemon wrote out."""

import argparse
import itertools
import multiprocessing
import sys
import time
from collections import Counter

from leased.core import events
from simulation.replay import replay
from simulation.scenario import simulate


def brief(thing):
    match thing:
        case events.Granted(lease):
            size = "all" if lease.exclusive else f"{lease.memory_bytes >> 20} MiB"
            return f"grant {lease.tenant} {lease.name} {size} of {lease.cards}"
        case events.Log(text):
            return text
        case events.Requested(tenant, _, call):
            return f"request {tenant} {call.name or ('collection' if call.startup else 'any')}"
        case events.GrowthAsked(tenant, _, call):
            return f"grow {tenant} to {call.wanted_bytes >> 20} MiB on {call.held.card}"
        case events.Tell(tenant, reply):
            return f"tell {tenant} {type(reply).__name__.lower()}"
        case events.Sample(card, began_at, used):
            return f"sample {card} of {began_at:.3f}: {used >> 20} MiB"
    return f"{type(thing).__name__.lower()} {getattr(thing, 'tenant', '')}"


def trace(now, event, actions):
    print(
        f"{now:9.3f} {brief(event)}",
        *(brief(a) for a in actions if not isinstance(a, events.Save)),
        sep=" -> ",
    )


def attempt(seed):
    excused = Counter()
    try:
        return seed, simulate(seed, excused=excused), excused, ""
    except Exception as error:
        return seed, 0, excused, repr(error)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--leases", type=int, default=1_000_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this one, with a trace")
    parser.add_argument("--replay", metavar="FILE", help="a daemon's last-events.jsonl")
    options = parser.parse_args()
    if options.replay:
        replay(options.replay, trace)
        return 0
    if options.seed is not None:
        print(simulate(options.seed, trace), "leases")
        return 0
    began_at, total, failures, excuses = time.monotonic(), 0, 0, Counter()
    with multiprocessing.Pool() as pool:
        for first in itertools.count(options.first, 20):
            for seed, leases, excused, error in pool.map(
                attempt, range(first, first + 20), chunksize=1
            ):
                total, failures = total + leases, failures + bool(error)
                excuses += excused
                if error:
                    print(f"seed {seed}: {error[:600]}", flush=True)
            if total >= options.leases or failures >= 10:
                break
    seeds, seconds = first + 20 - options.first, time.monotonic() - began_at
    print(f"{total} leases over {seeds} seeds in {seconds:.0f}s; {failures} seeds failed")
    print(
        "Tests that failed, by excuse:",
        *(f"{why}: {n}" for why, n in excuses.most_common()),
        sep="\n  ",
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
