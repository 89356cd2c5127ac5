"""All that writes the scheduler's state. `machine.py` calls one function here for each event."""
