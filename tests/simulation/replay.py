"""Runs the events that a daemon wrote out as it failed."""

import json

from leased import structs
from leased.core import events
from leased.core.machine import Machine
from simulation import invariants


def replay(path, trace=None):
    """Replay a file. Raise what the daemon's machine raised, or at the first broken invariant."""
    with open(path) as file:
        lines = [json.loads(line) for line in file]
    (_, rules), *rest = [
        (now, structs.read(getattr(events, kind), body)) for now, kind, body in lines
    ]
    machine = Machine(rules)
    for now, event in rest:
        actions = machine.handle(event, now)
        if trace:
            trace(now, event, actions)
        invariants.check(machine._state)
    return machine
