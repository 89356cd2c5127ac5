"""Time, and cards that really run out. Nothing here asks the scheduler what is true."""

import heapq
import itertools
import math
from collections import Counter, deque

from leased.units import MIB

# An outside process this much older than a grant was there for the scheduler to see.
NOTICE_SECONDS = 1.5
CONTEXT, ROUNDING = 640 * MIB, 2 * MIB


class Clock:
    """Runs generators. One yields seconds to sleep, or a `Mailbox` to wait on."""

    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def later(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def spawn(self, steps, value=None):
        try:
            wanted = steps.send(value)
        except StopIteration:
            return
        if isinstance(wanted, Mailbox):
            wanted.receive(lambda message: self.spawn(steps, message))
        else:
            self.later(wanted, lambda: self.spawn(steps))

    def step(self):
        self.now, _, action = heapq.heappop(self._due)
        action()


class Mailbox:
    """A socket: what nobody has read yet stays there."""

    def __init__(self):
        self._reader, self._unread = None, deque()
        self.is_stopped = False  # as by Ctrl-Z
        self.sent_at = 0.0  # when the message that was read last was sent

    @property
    def has_news(self):
        return bool(self._unread)

    def resume(self):
        self.is_stopped = False
        self._deliver()

    def receive(self, reader):
        self._reader = reader
        self._deliver()

    def put(self, message, sent_at=0.0):
        self._unread.append((message, sent_at))
        self._deliver()

    def restart(self):
        """Drop what is unread, as the daemon restarts. Only a call that is under way notices."""
        self._unread.clear()
        if self._reader:
            self.put("restarted")

    def _deliver(self):
        if self._reader and self._unread and not self.is_stopped:
            reader, self._reader = self._reader, None
            message, self.sent_at = self._unread.popleft()
            reader(message)


class Card:
    """A card's true memory, and what each tenant has been allowed on it."""

    def __init__(self, uuid, capacity):
        self.uuid, self.capacity = uuid, capacity
        self.held, self.children = Counter(), Counter()  # by tenant id
        self.entitled = {}  # by tenant id: the most that it may hold. Infinite: all that is left
        self._exclusive_at = 0.0  # when the latest exclusive lease was granted
        self.lingering = 0
        self.outside = {}  # size by the time that it came
        self.lost = False

    @property
    def used(self):
        return (
            self.held.total() + self.children.total() + self.lingering + sum(self.outside.values())
        )

    def holds(self, tenant):
        return self.held[tenant] + self.children[tenant]

    def committed(self, outside_before):
        tenants = self.held.keys() | self.entitled.keys()
        claimed = sum(max(self.holds(t), self.entitled.get(t, 0)) for t in tenants)
        outside = sum(size for came, size in self.outside.items() if came < outside_before)
        return claimed + self.lingering + outside

    def entitle(self, tenant, size, granted_at):
        """Allow a tenant this much. Check that if everyone now took all that they may, it would fit."""
        had = max(self.entitled.get(tenant, 0), self.holds(tenant))
        self.entitled[tenant] = math.inf if size >= self.capacity else size
        if self.lost or size <= had + ROUNDING:
            return
        # Beside one that may take all, others may only have what they hold, or open a context.
        others = [t for t, most in self.entitled.items() if t != tenant]
        if self.entitled[tenant] == math.inf:
            is_shared = any(
                self.entitled[t] > max(self.holds(t), CONTEXT) + ROUNDING for t in others
            )
            assert not is_shared, "an exclusive lease is shared"
            self._exclusive_at = granted_at
        elif any(self.entitled[t] == math.inf for t in others):
            is_older_context = size <= CONTEXT + ROUNDING and granted_at < self._exclusive_at
            assert is_older_context, "an exclusive lease is shared"
        else:
            over = self.committed(granted_at - NOTICE_SECONDS) - self.capacity
            assert over <= 0, f"{self.uuid} is oversubscribed by {over // MIB} MiB"
