"""Leases for ctest's tests, with no wrapper around them, so that each keeps its verdict.

examples/leased.cmake starts one usher for a run of ctest, which puts a meter in every test's way. When
a test starts CUDA, that meter knocks at the usher's door. The usher forks a keeper, which is the
test's tenant. A test that never starts CUDA meets none of this.
"""
