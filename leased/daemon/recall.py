"""A project's sizes are read while its suite is being collected, a page between other calls."""

import asyncio
from collections.abc import Iterator

from leased.core.sizes import Project, Record
from leased.daemon.store import Store


class Recall:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pages: dict[Project, Iterator[list[tuple[str, str, Record]]]] = {}

    def begin(self, project: Project) -> Project:
        """The first page is read at once. It has the size of collection, whose name sorts first."""
        project.forget(*self._store.project_facts(project))
        self._pages[project] = self._store.sizes(project.uid, project.name)
        self._go_on(project)
        return project

    def finish(self, project: Project) -> None:
        while self._read_page(project):
            pass

    def _go_on(self, project: Project) -> None:
        if self._read_page(project):
            asyncio.get_running_loop().call_soon(self._go_on, project)

    def _read_page(self, project: Project) -> bool:
        page = next(self._pages.get(project, iter(())), None)
        if page is None:
            self._pages.pop(project, None)
            return False
        project.recall((name, record) for _, name, record in page)
        return True
