"""The scheduler: a state machine with no I/O, clock, thread or randomness.

`scheduler.py` takes events and returns actions. A request is sized in `sizes.py`, ordered in
`policy.py`, given cards in `placement.py`, charged in `accounting.py` and measured in `usage.py`.
"""
