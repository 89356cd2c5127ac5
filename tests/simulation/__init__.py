"""A seeded simulation: the real core against a separate model of the cards and their users.

Run `make simulate` for a million leases, or `make simulate SEED=n` to replay one seed.
"""
