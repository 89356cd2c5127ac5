"""Decides who goes next. `decisions.py` makes one pass over the waiters, and uses all the rest."""
