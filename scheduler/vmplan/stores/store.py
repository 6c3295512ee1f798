"""What the writer needs of a database. A store knows tables and rows, and nothing of VMs."""

import os
import socket
from typing import Protocol, runtime_checkable

from vmplan.errors import InputError, StoreError
from vmplan.state.persistence.tables import Changes, HistoryQuery, Owner, Row, Rows
from vmplan.stores import schema


class Outdated(StoreError):
    """A commit was undone, for a reason that the state would have seen if it were loaded anew."""


@runtime_checkable
class Store(Protocol):
    """Every method raises `StoreError` when the database fails."""

    name: str
    """For messages: it holds no secret."""

    async def acquire(self, now: float) -> Owner:
        """Become the only owner under a new epoch, or raise `DatabaseInUse`."""

    async def release(self) -> None:
        """Stop being the owner. Harmless if this is not the owner."""

    async def load(self) -> Rows:
        """The live tables and the end of the history, as of one moment."""

    async def commit(self, changes: Changes, now: float) -> None:
        """Write all of it durably or none of it, and only while the epoch is still ours."""

    async def commands(self) -> list[Row]:
        """The operators' commands that have no answer yet, oldest first."""

    async def history(self, query: HistoryQuery) -> list[Row]:
        """Entries of the history, newest first."""


def this_process() -> str:
    return f"pid {os.getpid()} on {socket.gethostname()}"


def check_not_newer(database: str, found: int) -> int:
    """A format that this version can read and upgrade."""
    if found > len(schema.MIGRATIONS):
        raise InputError(
            f"{database}: a newer vmplan wrote it (format {found}; "
            f"this one reads up to {len(schema.MIGRATIONS)}); upgrade vmplan"
        )
    return found
