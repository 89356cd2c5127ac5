"""Time, and cards that really run out. Nothing here asks the scheduler what is true."""

import heapq
import itertools
from collections import Counter, deque

from leased.units import MIB

# An outside process this much older than a grant was there for the scheduler to see.
NOTICE_SECONDS = 1.5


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

    @property
    def has_news(self):
        return bool(self._unread)

    def resume(self):
        self.is_stopped = False
        self._deliver()

    def receive(self, reader):
        self._reader = reader
        self._deliver()

    def put(self, message):
        self._unread.append(message)
        self._deliver()

    def restart(self):
        """Only a call that is under way notices."""
        self._unread.clear()
        if self._reader:
            self.put("restarted")

    def _deliver(self):
        if self._reader and self._unread and not self.is_stopped:
            reader, self._reader = self._reader, None
            reader(self._unread.popleft())


class Card:
    def __init__(self, uuid, capacity):
        self.uuid, self.capacity = uuid, capacity
        self.held, self.children = Counter(), Counter()  # by tenant id
        self.entitled = {}  # by tenant id: the most that its lease lets it hold
        self.lingering = 0
        self.outside = {}  # size by the time that it came
        self.lost = False

    @property
    def used(self):
        return (
            self.held.total() + self.children.total() + self.lingering + sum(self.outside.values())
        )

    def committed(self, outside_before):
        tenants = self.held.keys() | self.entitled.keys()
        claimed = sum(
            max(self.held[t] + self.children[t], self.entitled.get(t, 0)) for t in tenants
        )
        outside = sum(size for came, size in self.outside.items() if came < outside_before)
        return claimed + self.lingering + outside

    def entitle(self, tenant, size, granted_at):
        """Safety: if everyone now took all that they may, it would fit."""
        self.entitled[tenant] = size
        over = self.committed(granted_at - NOTICE_SECONDS) - self.capacity
        assert self.lost or over <= 0, f"{self.uuid} is oversubscribed by {over // MIB} MiB"

    def set_held(self, tenant, size, in_children):
        assert size + in_children <= max(self.held[tenant], self.entitled.get(tenant, 0)), (
            "the model overran"
        )
        self.held[tenant], self.children[tenant] = size, in_children
