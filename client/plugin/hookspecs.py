"""The hook that a suite may implement."""

from collections.abc import Mapping

import pytest


@pytest.hookspec(firstresult=True)
def pytest_leased_request(item: pytest.Item) -> Mapping[str, object] | None:
    """Return the arguments of a `gpu` marker for this test, or None. `count=0` needs no GPU."""
