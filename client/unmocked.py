"""Functions of `os` and `time`, bound before any test runs, because suites patch them there."""

from os import getpid
from time import monotonic, perf_counter, sleep

__all__ = ["getpid", "monotonic", "perf_counter", "sleep"]
