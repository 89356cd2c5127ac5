"""Works out what a tenant holds and what a run used, from the meter's count and NVML's samples.

`samples.py` updates the values of `../figures.py`, and `runs.py` sums up one lease.
"""
