"""GPU memory leases for parallel test jobs. docs/reference.md lists the public names."""

__version__ = "0.1.0"


def pytest_addoption() -> None:
    """Refuse `pytest -p leased`, which would load no plugin and run the suite unguarded."""
    import pytest

    raise pytest.UsageError("the plugin is not `leased`: write -p leased.client")
