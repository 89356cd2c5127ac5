"""Which processes make up a tenant. This is saved, so that a new daemon knows them too."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leased import structs
from leased.daemon import wire
from leased.processes import Process, find_process, lineage
from leased.protocol import HelloCall
from leased.structs import changed

MAX_MEMBERS = 512  # each is stored with every grant, and looked up in /proc


class Member(NamedTuple):
    """One of a tenant's processes, other than the one that speaks for it."""

    pid: int
    start_ticks: int
    part: str  # as in `HelloCall.joins_as`


@dataclass
class Identity:
    """A tenant's own process, its hello and its other processes. The fields' names are stored."""

    boot: str
    uid: int
    pid: int  # 0 if it is in a namespace that we cannot see
    start_ticks: int  # 0 if /proc does not show it, and -1 once only members are left
    key: str  # the digest of the hello's key
    hello: HelloCall
    members: Sequence[Member] = ()

    @classmethod
    def stored(cls, text: str) -> "Identity":
        """Read an identity as any release has stored it."""
        fields = json.loads(text)
        fields["hello"] = json.loads(structs.to_json(wire.stored_hello(fields["hello"])))
        if successor := fields.get("heir"):  # up to format 3
            fields["members"] = [[*successor, "command"]]
        return structs.read(cls, fields)

    def may_live(self) -> bool:
        """Whether the tenant's own process lives, or cannot be seen."""
        return not self.start_ticks or find_process(self.pid, self.start_ticks) is not None

    def processes(self) -> list[Process]:
        """Return the living processes, the tenant's own first."""
        known = [(self.pid, self.start_ticks), *((m.pid, m.start_ticks) for m in self.members)]
        return [process for pid, ticks in known if (process := find_process(pid, ticks))]

    def detached_parents(self, processes: Iterable[Process]) -> list[Process]:
        """Return the ancestors that the tenant has started and lost, such as a server's master.

        One of those would restart a worker that was ended. Each is younger than the tenant.
        """
        speakers = {self.pid, *(m.pid for m in self.members if m.part != "child")}
        older = {process.pid for process in lineage(self.pid)}
        chains = (list(lineage(process.pid)) for process in processes)
        return [
            parent
            for chain in chains
            if speakers.isdisjoint(process.pid for process in chain)
            for parent in chain[1:]
            if parent.start_ticks >= self.start_ticks and parent.pid not in older
        ]

    def add(self, process: Process, part: str) -> bool:
        """Add a member, and forget those that have ended. Return whether it was added."""
        if any((m.pid, m.start_ticks) == (process.pid, process.start_ticks) for m in self.members):
            return False
        living = [m for m in self.members if find_process(m.pid, m.start_ticks)]
        if process.pid == self.pid or len(living) >= MAX_MEMBERS:
            return False
        self.members = [*living, Member(process.pid, process.start_ticks, part)]
        return True

    def pass_on(self, has_lease: bool) -> bool:
        """Make a member the successor of the tenant's dead process. Return False if none will do.

        A lease goes only to a member that does the job's work. An orphan might keep it all night.
        """
        parts: Collection[str] = ("rank", "command") if has_lease else ()
        if self.hello.leaves_children and not has_lease:
            parts = ("child",)
        for member in self.members:
            if member.part in parts and find_process(member.pid, member.start_ticks):
                self.pid, self.start_ticks = member.pid, member.start_ticks
                self.hello = changed(self.hello, interrupt_signal=0)
                self.members = [other for other in self.members if other is not member]
                return True
        return False
