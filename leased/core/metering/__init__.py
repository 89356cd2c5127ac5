"""What a tenant holds and what a run used: by the meter's count, and by NVML's samples beyond that.

`figures.py` has the values, `samples.py` updates them, and `runs.py` sums up one lease.
"""
