"""The scheduler: a state machine with no I/O, clock, thread or randomness.

`machine.py` takes events, writes the state and returns actions. All else here only reads it.
"""
