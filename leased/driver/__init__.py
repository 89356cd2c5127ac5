"""What leased asks of a vendor's driver. `nvidia.py` answers through NVML.

Any call may hang, so the daemon's loop makes none. An error never becomes a zero.
"""

from typing import Protocol

from leased.core.events import CardFound
from leased.core.figures import Health
from leased.errors import NoDriver

USUAL_LISTING_SECONDS = 0.0045  # assumed until a card's listings have been timed

Listing = dict[int, int | None]  # by pid, or by thread id on some drivers. None: no size is given


class ReadFailed(Exception):
    """The driver has given an error. It may answer later."""


class CardIsLost(ReadFailed):
    """The driver says that the card is lost."""


class Driver(Protocol):
    """All that leased asks about cards. A call that fails raises `ReadFailed`."""

    simulated: bool

    def start(self) -> int:
        """Return the number of cards. Raise `NoDriver`, or `ReadFailed` if the driver may yet load."""

    def describe(self, number: int) -> list[CardFound]:
        """Return the card, or its slices if it is split."""

    def distance(self, one: CardFound, other: CardFound) -> int:
        """Return how far apart two whole cards are. The least is the closest."""

    def health(self, card: CardFound) -> Health: ...

    def try_context(self, card: CardFound) -> bool:
        """Try to create a context on the card, in a child process. Return whether that worked."""

    def used_bytes(self, card: CardFound) -> int: ...

    def processes(self, card: CardFound, used_bytes: int) -> Listing: ...


def no_driver(cause: str) -> NoDriver:
    return NoDriver(
        f"the NVIDIA driver is not usable ({cause}). Check that `nvidia-smi` works, "
        "or try leased without a GPU: leased --simulate 2x24GiB"
    )
