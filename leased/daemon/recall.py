"""A project's sizes are read while its suite is being collected, a page between other calls."""

import asyncio
from collections.abc import Iterator

from leased.core.sizes import Project, Record
from leased.daemon.store import SIZES_AT_ONCE, Store

Pages = Iterator[list[tuple[str, str, Record]]]


class Recall:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.reading: dict[Project, asyncio.Task[None]] = {}

    def begin(self, project: Project) -> Project:
        """The first page is read at once. It has the size of collection, whose name sorts first."""
        if earlier := self.reading.pop(project, None):
            earlier.cancel()
        project.forget(*self._store.project_facts(project))
        pages = self._store.sizes(project.uid, project.name)
        project.recall((name, record) for _, name, record in next(pages))
        if len(project.records) == SIZES_AT_ONCE:
            self.reading[project] = asyncio.create_task(self._read_rest(project, pages))
        return project

    async def _read_rest(self, project: Project, pages: Pages) -> None:
        for page in pages:
            project.recall((name, record) for _, name, record in page)
            await asyncio.sleep(0)
        del self.reading[project]
