"""The interface to a database. A store knows tables and rows, and nothing of VMs."""

import os
import socket
from typing import Protocol, runtime_checkable

from vmplan.errors import InputError, StoreError
from vmplan.state.persistence.tables import Changes, HistoryQuery, Owner, Row, Rows
from vmplan.stores import schema


class Outdated(StoreError):
    """A commit was rolled back because the state in memory is out of date. Reload and retry."""


@runtime_checkable
class Store(Protocol):
    """Every method raises `StoreError` when the database fails."""

    name: str
    """The name that messages use. It contains no secret."""

    async def acquire(self, now: float) -> Owner:
        """Become the only owner under a new epoch, or raise `DatabaseInUse`."""

    async def release(self) -> None:
        """Stop being the owner. Harmless if this is not the owner."""

    async def load(self) -> Rows:
        """The live tables, the end of the history and the last row of events, as of one moment."""

    async def commit(self, changes: Changes, now: float) -> None:
        """Write the changes atomically and durably, unless another process has taken over."""

    async def commands(self) -> list[Row]:
        """The operators' commands that have no answer yet, oldest first."""

    async def history(self, query: HistoryQuery) -> list[Row]:
        """Entries of the history, newest first."""

    async def events(self, after: int, until: int) -> list[Row]:
        """The rows of events with keys above `after` and up to `until`, oldest first."""


def this_process() -> str:
    return f"pid {os.getpid()} on {socket.gethostname()}"


def check_not_newer(database: str, found: int) -> int:
    """Return the format `found`, or refuse it if it is newer than this version can read."""
    if found > len(schema.MIGRATIONS):
        raise InputError(
            f"{database}: a newer vmplan wrote it (format {found}; "
            f"this one reads up to {len(schema.MIGRATIONS)}); upgrade vmplan"
        )
    return found
