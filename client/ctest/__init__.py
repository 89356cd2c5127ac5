"""Leases for ctest's tests, with no wrapper around them, so that each keeps its verdict.

examples/leased.cmake starts one supervisor for a run of ctest, which puts a meter in every test's
way. When a test starts CUDA, that meter asks at the supervisor's socket. The supervisor forks a
process to be the test's tenant. A test that never starts CUDA meets none of this.
"""
