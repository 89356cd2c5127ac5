"""Bound before any test runs, because suites patch these in `os` and `time`."""

from os import getpid
from time import monotonic, perf_counter, sleep

__all__ = ["getpid", "monotonic", "perf_counter", "sleep"]
