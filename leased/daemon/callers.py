"""Who is calling, as the kernel tells it on the plain socket."""

import os
from dataclasses import dataclass, field

from leased.core.sizes import Record


@dataclass(eq=False)
class Caller:
    """One connection to the plain socket, and the gRPC calls that carry its token."""

    uid: int
    pid: int
    token: str = ""
    tenant: int = 0
    importing: list[tuple[str, str, Record]] = field(default_factory=list)

    @property
    def is_operator(self) -> bool:
        return self.uid in (0, os.getuid())
