"""Samples and a tenant's own figures go in. Bytes come out, with how they are known.

`figures.py` has the values, `samples.py` updates them, and `runs.py` sums up one lease.
"""
