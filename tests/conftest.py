import contextlib

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import Host  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def make_host():
    with contextlib.ExitStack() as hosts:
        yield lambda *arguments, **options: hosts.enter_context(Host(*arguments, **options))


@pytest.fixture
def host(make_host):
    """One emulated 24 GiB card, and a daemon."""
    return make_host()
