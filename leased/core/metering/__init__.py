"""What a tenant holds and what a run used: by the meter's count, and by NVML's samples beyond that.

`samples.py` updates the values of `../figures.py`, and `runs.py` sums up one lease.
"""
