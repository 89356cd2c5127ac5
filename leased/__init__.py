"""GPU memory leases for parallel test jobs. docs/reference.md lists the public names."""

__version__ = "0.1.0"
