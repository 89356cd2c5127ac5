"""xdist's private parts. Imported only in a run that uses it."""

import os
from collections.abc import Callable
from typing import Any

import pytest
import xdist
from xdist.scheduler import LoadScheduling

from leased.client.compat import Feature, probe
from leased.client.plugin.xdist.taken import Taken


def probe_controller(config: pytest.Config) -> bool:
    names = "_check_nodes_have_same_collection", "node2pending", "node2collection"
    probe(Feature.DISPATCH, "xdist", LoadScheduling(config), *names)
    probe(Feature.DISPATCH, "xdist", config.pluginmanager.getplugin("dsession"), "sched")
    return probe(
        Feature.DISPATCH, "xdist", xdist, "workermanage.WorkerController.send_runtest_some"
    )


def end_process(node: Any) -> None:
    if probe(Feature.DISPATCH, "xdist", node, "gateway.exit"):
        node.gateway.exit()


class Interactor:
    """A worker's connection to its controller."""

    def __init__(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager.get_plugins()
        self._own: Any = next((p for p in plugins if type(p).__name__ == "WorkerInteractor"), None)
        probe(Feature.DISPATCH, "xdist", self._own, "channel.setcallback", "sendevent")

    def listen(self, on_command: Callable[[bool], None]) -> None:
        """Have each command call `on_command`, on another thread, with whether to stop."""
        self._own.channel.setcallback(
            lambda command: on_command(command is None or command[0] == "shutdown"), endmarker=None
        )

    def await_ramp(self) -> None:
        """Wait for this worker's turn to start under --ramp, in the versions that have that."""
        getattr(self._own, "_sleep_before_first_test", lambda: None)()

    def begin(self, index: int) -> None:
        self._own.item_index = index

    def complete(self, index: int, seconds: float) -> None:
        self._own.sendevent("runtest_protocol_complete", item_index=index, duration=seconds)


class LeasedScheduling(LoadScheduling):  # type: ignore[misc]
    """A scheduler that only starts the workers. It follows their progress in the file of `Taken`."""

    def __init__(self, config: pytest.Config, log: Any, taken_path: str) -> None:
        super().__init__(config, log)
        self._taken_path = taken_path
        self._taken: Taken | None = None
        self._started: set[Any] = set()
        self._completed: set[int] = set()
        self.collection: list[str] | None = None

    @property
    def tests_finished(self) -> bool:
        return bool(self.collection_is_completed) and not self.has_pending

    @property
    def has_pending(self) -> bool:
        return self._taken is not None and self._taken.any_free()

    def schedule(self) -> None:
        if not os.path.getsize(self._taken_path):
            return self._hand_over()
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection = list(next(iter(self.node2collection.values())))
            self._taken = Taken(self._taken_path, len(self.collection))
            self.config.add_cleanup(self._taken.close)
        for node in self.nodes:
            if node in self.node2collection and node not in self._started:
                self._started.add(node)
                node.send_runtest_some([])

    def _hand_over(self) -> None:
        """Let xdist send the tests, since the workers take no leases: a conftest hid the cards, say."""
        plain = LoadScheduling(self.config, self.log)
        plain.node2pending, plain.node2collection = self.node2pending, self.node2collection
        self.config.pluginmanager.getplugin("dsession").sched = plain
        plain.schedule()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        self._completed.add(item_index)

    def mark_test_pending(self, item: str) -> None:
        if self._taken and self.collection:
            self._completed.discard(self.collection.index(item))
            self._taken.put_back(self.collection.index(item))

    def remove_node(self, node: Any) -> str | None:
        """Forget a worker. Returns the test that it was running, if it crashed."""
        del self.node2pending[node]
        if not (self._taken and self.collection):
            return None
        index = self._taken.in_progress(node.workerinput["leased_taken"][1], self._completed)
        return None if index is None else self.collection[index]
