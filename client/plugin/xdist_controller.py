"""Under xdist's default distribution, workers take their tests from the daemon with their leases.

The controller then only starts them and counts. Under any other, xdist distributes as it would.
"""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import pytest
from xdist.scheduler import LoadScheduling

from leased.client.plugin.claims import Claims
from leased.client.plugin.summary import Summary


class Controller:
    def __init__(self, config: pytest.Config, summary: Summary) -> None:
        self._config, self._summary = config, summary
        self._claims_path = ""
        self._running: set[Any] = set()
        self._workers_started = 0

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        config = self._config
        schedulers = config.hook.pytest_xdist_make_scheduler.get_hookimpls()
        custom = any(
            hook.plugin is not self and hook.plugin_name != "dsession" for hook in schedulers
        )
        local = all(spec.popen and not spec.via for spec in specs)
        if config.getvalue("dist") == "load" and local and not custom:
            file = tempfile.NamedTemporaryFile(prefix="leased-claims-")  # noqa: SIM115
            config.add_cleanup(file.close)
            self._claims_path = file.name

    def pytest_configure_node(self, node: Any) -> None:
        self._running.add(node)
        self._workers_started += 1
        if self._claims_path:
            node.workerinput["leased_claims"] = [self._claims_path, self._workers_started]

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        return LeasedScheduling(config, log, self._claims_path) if self._claims_path else None

    @pytest.hookimpl(trylast=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if exported := getattr(node, "workeroutput", {}).pop("leased", None):
            self._summary.merge(exported)
        self._running.discard(node)
        # xdist would keep the process, and so its context, until the whole run ends. It waits
        # for them all when it ends the last one.
        if error is None and self._running:
            node.gateway.exit()


class LeasedScheduling(LoadScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, log: Any, claims_path: str) -> None:
        super().__init__(config, log)
        self._claims_path = claims_path
        self._claims: Claims | None = None
        self._started: set[Any] = set()
        self._completed: set[int] = set()
        self.collection: list[str] | None = None

    @property
    def tests_finished(self) -> bool:
        return bool(self.collection_is_completed) and not self.has_pending

    @property
    def has_pending(self) -> bool:
        return self._claims is not None and self._claims.any_free()

    def schedule(self) -> None:
        if not os.path.getsize(self._claims_path):
            return self._hand_over()
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = list(next(iter(self.node2collection.values())))
            self._claims = Claims(self._claims_path, len(self.collection))
            self.config.add_cleanup(self._claims.close)
        for node in self.nodes:
            if node in self.node2collection and node not in self._started:
                self._started.add(node)
                node.send_runtest_some([])

    def _hand_over(self) -> None:
        """The workers take no leases (a conftest hid the cards, say), so xdist must send tests."""
        plain = LoadScheduling(self.config, self.log)
        plain.node2pending, plain.node2collection = self.node2pending, self.node2collection
        self.config.pluginmanager.getplugin("dsession").sched = plain
        plain.schedule()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        self._completed.add(item_index)

    def mark_test_pending(self, item: str) -> None:
        if self._claims and self.collection:
            self._completed.discard(self.collection.index(item))
            self._claims.put_back(self.collection.index(item))

    def remove_node(self, node: Any) -> str | None:
        """Returns the test that it was running, if it crashed."""
        del self.node2pending[node]
        if not (self._claims and self.collection):
            return None
        index = self._claims.in_progress(node.workerinput["leased_claims"][1], self._completed)
        return None if index is None else self.collection[index]
