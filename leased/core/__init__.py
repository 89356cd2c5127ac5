"""The scheduler: a state machine with no I/O, clock, thread or randomness.

`machine.py` takes events and returns actions. It and `transitions/` write the state, and all else
here only reads it.
"""
