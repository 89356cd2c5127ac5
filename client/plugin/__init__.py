"""The pytest plugin, loaded by `-p leased.client`. These hooks only set the parts up.

`runner.py` takes each test through the folders: `declare`, `queue`, `run`, `judge` and `report`.
"""

from collections.abc import Generator

import pytest

from leased.client.block import Lease
from leased.client.plugin import hookspecs, options
from leased.client.plugin.declare.declarations import MARKERS
from leased.client.plugin.session import Session

_SESSION = pytest.StashKey[Session]()


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Join the daemon before any conftest can start CUDA, and before output is captured."""
    early_config.stash[_SESSION] = Session(early_config, early_config.known_args_namespace)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    for line in MARKERS:
        config.addinivalue_line("markers", line)
    if _SESSION not in config.stash:  # loaded by a conftest's `pytest_plugins`
        config.stash[_SESSION] = Session(config, config.option)


@pytest.fixture
def gpu_lease(request: pytest.FixtureRequest) -> Lease:
    """This test's cards, size and wait, and a TCP port of its own."""
    return request.config.stash[_SESSION].current_lease()
