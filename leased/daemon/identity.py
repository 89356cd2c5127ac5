"""Which processes make up a tenant. This is saved, so that a new daemon knows them too."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leased import structs
from leased.daemon import wire
from leased.processes import Process, read_process
from leased.protocol import HelloCall
from leased.structs import changed

MOST_MEMBERS = 512


class Member(NamedTuple):
    """One of a tenant's processes, other than the one that speaks for it."""

    pid: int
    start_ticks: int
    part: str  # as in `HelloCall.joins_as`


@dataclass
class Identity:
    boot: str
    uid: int
    pid: int  # 0 if it is in a namespace that we cannot see
    start_ticks: int  # 0 if /proc does not show it
    key: str  # its digest
    hello: HelloCall
    members: Sequence[Member] = ()

    @classmethod
    def stored(cls, text: str) -> "Identity":
        fields = json.loads(text)
        fields["hello"] = json.loads(structs.to_json(wire.stored_hello(fields["hello"])))
        if heir := fields.get("heir"):  # up to format 3
            fields["members"] = [[*heir, "command"]]
        return structs.read(cls, fields)

    def may_live(self) -> bool:
        return not self.start_ticks or _found(self.pid, self.start_ticks) is not None

    def processes(self) -> list[Process]:
        """Those that live, its own first."""
        known = [(self.pid, self.start_ticks), *((m.pid, m.start_ticks) for m in self.members)]
        return [process for pid, ticks in known if (process := _found(pid, ticks))]

    def add(self, process: Process, part: str) -> bool:
        """Returns False if it is known already. Those that have ended are forgotten."""
        if any((m.pid, m.start_ticks) == (process.pid, process.start_ticks) for m in self.members):
            return False
        living = [m for m in self.members if _found(m.pid, m.start_ticks)]
        if process.pid == self.pid or len(living) >= MOST_MEMBERS:
            return False
        self.members = [*living, Member(process.pid, process.start_ticks, part)]
        return True

    def pass_on(self, has_lease: bool) -> bool:
        """Put a member in the place of its own process, which has gone. False if none will do.

        A lease goes only to those that do the job's work. An orphan might keep it all night.
        """
        parts: Collection[str] = ("rank", "command") if has_lease else ()
        if self.hello.leaves_children and not has_lease:
            parts = ("child",)
        for member in self.members:
            if member.part in parts and _found(member.pid, member.start_ticks):
                self.pid, self.start_ticks = member.pid, member.start_ticks
                self.hello = changed(self.hello, interrupt_signal=0)
                self.members = [other for other in self.members if other is not member]
                return True
        return False


def _found(pid: int, start_ticks: int) -> Process | None:
    process = read_process(pid)
    return process if process and process.start_ticks == start_ticks else None
