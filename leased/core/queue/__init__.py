"""Who goes next. `order.py` makes one pass over the waiters, and the machine carries it out."""
