"""`make bench`. docs/benchmarks.md has the figures and the method."""
