"""Lease GPU memory from Python, or from pytest with `-p leased.client`.

with leased.client.lease(memory="8GiB") as lease:
    ...
"""

from leased.client.api import lease
from leased.client.block import Lease
from leased.errors import LeasedError

__all__ = ["Lease", "LeasedError", "lease"]

pytest_plugins = ["leased.client.plugin"]
