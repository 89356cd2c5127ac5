"""`--leased-sizes`: the daemon is given the file's sizes, and the file is given the job's."""

import json
from pathlib import Path
from typing import Any

import pytest

from leased import structs
from leased.client.connection import Connection
from leased.client.naming import CONTROLLER
from leased.client.plugin import shield
from leased.client.plugin.declare import sizes_file
from leased.client.tenant import Tenant
from leased.errors import LeasedError
from leased.protocol import Done, LearnedSize, SeedCall, Sizes
from leased.text import plural, printable
from leased.units import advertised_bytes

SENT_AT_ONCE = 500


def send_seeds(tenant: Tenant, sizes: list[LearnedSize]) -> None:
    def send(connection: Connection) -> None:
        for start in range(0, len(sizes), SENT_AT_ONCE):
            connection.ask(SeedCall(sizes=sizes[start : start + SENT_AT_ONCE]), Done)

    tenant.link.converse(send)


@shield.shielded
class Updater:
    """Writes what this job has measured. xdist's workers send theirs to the controller."""

    def __init__(self, tenant: Tenant, path: Path) -> None:
        self._tenant, self._path = tenant, path
        self._sizes = tenant.measured_sizes
        self._outcome = ""

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        sent = getattr(node, "workeroutput", {}).pop("leased_sizes", "{}")
        self._sizes += structs.read(Sizes, json.loads(sent)).sizes

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["leased_sizes"] = structs.to_json(Sizes(sizes=self._sizes))
            return
        # A collection has no name, and a controller matters only if it has servers on a card.
        tests = [s for s in self._sizes if s.name and (s.name != CONTROLLER or any(s.counts))]
        cards = [self._tenant.card(uuid) for uuid in self._tenant.link.welcome.order]
        runner = sizes_file.Runner(
            cards=max(sum(card.slice is None for card in cards), 1),
            card_bytes=advertised_bytes(max(card.capacity_bytes for card in cards)),
        )
        try:
            count = sizes_file.update(self._path, tests, runner)
            self._outcome = f"{plural(count, 'size')} changed in {self._path}"
        except LeasedError as error:
            self._outcome = f"the sizes were not written: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"leased: {printable(self._outcome)}")
