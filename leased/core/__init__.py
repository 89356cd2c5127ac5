"""The scheduler: a state machine with no I/O, clock, thread or randomness.

`machine.py` takes events and returns actions. Only `transitions/` writes the state.
"""
