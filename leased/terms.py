"""Figures on which the daemon and its clients agree."""

from enum import IntEnum

PROTOCOL = 1  # changes only when an older peer could no longer be served correctly
# These four bound the memory and time that one client can cost the daemon.
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_NAME_LENGTH = 1024
MAX_CARDS = 64
MAX_TESTS = 2_000_000  # in a job, a file of sizes or an import
PRIORITIES = {"low": -1, "normal": 0, "high": 1}
NEEDS = ("", "card", "alone", "port")  # what a test may need beside its size. Stored by index
# A job's log says what it waits for: soon, so that it does not seem to hang, and then seldom.
FIRST_NOTICE_SECONDS = 5.0
NOTICE_SECONDS = 60.0
PORTS_PER_LEASE = 4
MPS_COMMAND = "nvidia-cuda-mps"  # as /proc shortens its server's and its controller's names
DEFAULT_HEADROOM_BYTES = 256 * 2**20  # never granted: it absorbs small errors in the figures
SMALLEST_CONTEXT_BYTES = 250 * 2**20  # the least that a context is taken to need
DEFAULT_CONTEXT_BYTES = 600 * 2**20  # charged until a project has shown its own
# A test never seen starts with this much of a card. It is small, since growing costs little.
STARTING_SHARE = 1 / 16
# PyTorch reserves in blocks, so the limit lies this far above a lease, and so does an overrun.
TOLERANCE_BYTES = 32 * 2**20
# After a test this short, the next reuses its lease to save a round trip. A longer test is measured
# in full.
QUICK_SECONDS = 0.25


class Shed(IntEnum):
    """What a waiter is asked to give up. Each level includes those before it."""

    NOTHING = 0
    CACHES = 1
    FIXTURES = 2
    PROCESS = 3


class PortTurn(IntEnum):
    """Whom a test that binds a fixed port waits for, in other jobs. Each includes those before it."""

    NONE = 0
    AFTER_ALIKE = 1  # the same test, and those that are known to bind one too
    AFTER_TESTS = 2  # the tests that were running when it asked
    AFTER_JOBS = 3
