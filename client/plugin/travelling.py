"""`--leased-sizes`: the daemon is given the file's sizes, and the file is given the job's."""

from pathlib import Path
from typing import Any

import pytest

from leased.client.connection import Connection
from leased.client.naming import CONTROLLER
from leased.client.plugin import shield, sizes_file
from leased.client.tenant import Tenant
from leased.errors import LeasedError
from leased.protocol import Done, LearnedSize, SeedCall, Sizes, SizesCall
from leased.text import plural, printable

SENT_AT_ONCE = 500


def send_seeds(tenant: Tenant, sizes: list[LearnedSize]) -> None:
    def send(connection: Connection) -> None:
        for start in range(0, len(sizes), SENT_AT_ONCE):
            connection.ask(SeedCall(sizes=sizes[start : start + SENT_AT_ONCE]), Done)

    tenant.link.converse(send)


@shield.shielded
class Updater:
    """In the process that hears of every test: the controller, under xdist."""

    def __init__(self, tenant: Tenant, project: str, path: Path) -> None:
        self._tenant, self._project, self._path = tenant, project, path
        self._passed = {CONTROLLER}
        self._outcome = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed.add(getattr(report, "leased_name", report.nodeid))

    def _learned(self, connection: Connection) -> list[LearnedSize]:
        pages = [connection.ask(SizesCall(project=self._project), Sizes)]
        while pages[-1].more:
            pages.append(connection.await_answer(Sizes))
        sizes = (s for page in pages for s in page.sizes if s.name != CONTROLLER or any(s.counts))
        return [size for size in sizes if size.name in self._passed and size.seconds is not None]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            count = sizes_file.update(self._path, self._tenant.link.converse(self._learned))
            self._outcome = f"{plural(count, 'size')} changed in {self._path}"
        except LeasedError as error:
            self._outcome = f"the sizes were not written: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(f"leased: {printable(self._outcome)}")
