"""A store that lasts as long as its object does, for tests and simulations."""

import itertools
from collections import OrderedDict
from typing import Any

from vmplan.errors import DatabaseInUse, StoreError
from vmplan.plan.recent import RECENT
from vmplan.state.persistence.tables import (
    ALL_TABLES,
    COMMANDS,
    EVENTS,
    HISTORY,
    LIVE_TABLES,
    Changes,
    HistoryQuery,
    Owner,
    Row,
    Rows,
)


class MemoryStore:
    """A database in memory, for tests. Pass it to `open` in place of a path.

    It keeps its contents when it is closed, so opening it again simulates a restart.
    """

    name = "the memory store"

    def __init__(self) -> None:
        self._tables = {table: OrderedDict[Any, Row]() for table in ALL_TABLES}
        self._epoch = 0
        self._owned = False

    async def acquire(self, now: float) -> Owner:
        if self._owned:
            raise DatabaseInUse(f"{self.name} is in use")
        self._owned = True
        self._epoch += 1
        return Owner(epoch=self._epoch, process="this process", alive=True, seen_at=now)

    async def release(self) -> None:
        self._owned = False

    async def load(self) -> Rows:
        rows = {table: sorted(self._tables[table].values()) for table in LIVE_TABLES}
        rows[EVENTS] = list(itertools.islice(reversed(self._tables[EVENTS].values()), 1))
        return {**rows, HISTORY: (await self.history(HistoryQuery(limit=RECENT)))[::-1]}

    async def commit(self, changes: Changes, now: float) -> None:
        if not self._owned:
            raise StoreError(f"{self.name} is not open")
        for table, keys in changes.delete.items():
            for key in keys:
                self._tables[table].pop(key, None)
        for table, rows in changes.put.items():
            self._tables[table].update((row[0], row) for row in rows)
        for table, last in changes.trim.items():
            stored = self._tables[table]
            while stored and next(iter(stored)) <= last:
                stored.popitem(last=False)

    async def events(self, after: int, until: int) -> list[Row]:
        stored = self._tables[EVENTS]
        return [stored[key] for key in range(after + 1, until + 1) if key in stored]

    async def commands(self) -> list[Row]:
        return [row for row in self._tables[COMMANDS].values() if row[-1] is None]

    async def history(self, query: HistoryQuery) -> list[Row]:
        filters = [
            ([HISTORY.columns.index(column) for column in columns], wanted)
            for columns, wanted in query.filters()
        ]
        action_id = HISTORY.columns.index("id")
        matches = (
            row
            for row in reversed(self._tables[HISTORY].values())
            if (query.ids is None or row[action_id] in query.ids)
            and all(any(row[cell] == wanted for cell in cells) for cells, wanted in filters)
        )
        return list(itertools.islice(matches, query.limit))
