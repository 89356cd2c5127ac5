"""What a tenant's variables tell it and its children: the cards, the meter, and a lease's port."""

import contextlib
import os
from collections.abc import Sequence

from leased.client import children
from leased.client.cards import VISIBLE, Cards
from leased.client.environment import Environment
from leased.client.meter.page import Page
from leased.client.ports import free_port
from leased.protocol import Grant

LIBRARY_PATH = "LD_LIBRARY_PATH"
OWN_NUMBERS = "LEASED_OWN_NUMBERS"  # a tenant that starts inside this one must have them too
# JAX and TensorFlow take most of a card at once unless they are told not to.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


class Visible:
    """The environment variables that leased sets in a tenant, for its life or for one lease."""

    def __init__(self) -> None:
        self.environment = Environment()
        self._for_lease = Environment()
        self.cards: Cards | None = None
        self.page: Page | None = None
        self._shown: object = None  # what `show` last wrote the variables for
        self._undo = contextlib.ExitStack()
        self.has_launcher = "RANK" in os.environ and "MASTER_PORT" in os.environ

    def show(self, tenant: int, order: Sequence[str]) -> None:
        """Set the variables that last for life. Each lease does, since a test may have cleared them."""
        is_intact = self.environment.is_as_written() and all(map(os.getenv, NO_PREALLOCATION))
        if is_intact and self._shown == (tenant, order, self.page):
            return
        self._shown = tenant, order, self.page
        if self.cards:
            self.cards.show(order)
        self.environment.set("LEASED_TENANT", str(tenant))
        for name, value in NO_PREALLOCATION.items():
            self.environment.set_default(name, value)
        if self.page:
            names = self.cards.for_cuda(order) if self.cards else order
            self.page.note_visible(os.environ.get(VISIBLE, ""), names)
            self.show_meter(self.page.files.folder)

    def show_meter(self, folder: str) -> None:
        """Put the meter's folder first on children's library path."""
        path = os.environ.get(LIBRARY_PATH, "")
        if not path.startswith(folder):  # an empty entry would stand for the current folder
            self.environment.set(LIBRARY_PATH, ":".join(filter(None, [folder, path])))

    def take_own_numbers(self, order: Sequence[str]) -> None:
        """Number the cards in this order for life: to CUDA, to NVML and in CUDA_VISIBLE_DEVICES."""
        if self.page and self.cards and self.cards.renumber(order):
            self.page.number(self.cards.local)
            self.environment.set(OWN_NUMBERS, "1")
            self._undo.callback(children.watch(self.page.files.folder, self.cards.local))

    def enter(self, tenant: int, grant: Grant, only_leased: bool) -> int:
        """Set the variables for a lease, and return its port. `only_leased` hides the other cards."""
        self.show(tenant, grant.cards if only_leased else grant.order)
        if len(grant.cards) <= 1:
            return grant.port
        port = free_port(grant.port)
        defaults = {"MASTER_ADDR": "127.0.0.1", **grant.environment}
        if self.cards:
            self.cards.has_used_several = True
        if self.has_launcher:
            del defaults["MASTER_ADDR"]
        else:
            self._for_lease.set("MASTER_PORT", str(port))
        for name, value in defaults.items():
            self._for_lease.set_default(name, value)
        return port

    def leave(self) -> None:
        self._for_lease.restore()

    def close(self) -> None:
        self.leave()
        self._undo.close()
        self.environment.restore()
