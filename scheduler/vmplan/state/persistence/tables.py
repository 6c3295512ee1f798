"""The tables that hold the state. A store needs to know nothing else about the state.

A row is a tuple in the order of `columns`, and its first cell is its key.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import attrs

from vmplan import fields, values
from vmplan.fields import PositiveInt
from vmplan.plan.states import ActionState

Row = tuple[Any, ...]

HEARTBEAT = 5.0
"""A tick commits at least this often, so that consoles can tell a live owner from a hung one."""


@attrs.frozen(eq=False)
class Table:
    name: str
    columns: tuple[str, ...]


def _table(name: str, columns: str) -> Table:
    return Table(name, tuple(columns.split()))


_ACTION = (
    "id plan operation vm host source cluster priority name follows "
    "state submitted_at changed_at sent_at sends deadline detail"
)

SETTINGS = _table("settings", "name value")
PLANS = _table("plans", "id optimizes created_at expires_at ended_at tally approved_at")
ACTIONS = _table("actions", f"{_ACTION} keeps data cause claim image aborting progress")
HISTORY = _table("history", f"entry {_ACTION} cause image aborting")
# `standing` holds a `HostStatus`. `errand` is "preempt" while a VM is being evicted, and "restart"
# while one that has crashed is to be started.
HOSTS = _table(
    "hosts",
    "id cluster resources overcommit labels occupied images standing max_images cells devices",
)
VMS = _table(
    "vms",
    "id resources priority cluster state host requested_at position released "
    "failures failed_on retry_at detail veto options errand reserved reserved_until lapses "
    "moved_at breach preempted last_cluster seen_at missing_at refused_at "
    "changed_at reason started_at release_reason resizing resized reserved_limit "
    "reserved_lack parts guessed retried_at why_paused dismissed",
)
VM_DATA = _table("vm_data", "id data facts facts_at")
RETIRED_HOSTS = _table("retired_hosts", "id retired_at")
APPLICATIONS = _table(
    "applications", "id description position added_at state progress placeholders"
)
# A row holds the events from `first_seq` to `last_seq`; see `event_rows.py`.
EVENTS = _table("events", "last_seq first_seq time cells")
COMMANDS = _table("commands", "id kind arguments queued_at answer")

LIVE_TABLES = (SETTINGS, PLANS, ACTIONS, HOSTS, RETIRED_HOSTS, VMS, VM_DATA, APPLICATIONS)
"""The tables that are loaded whole at a start."""
ALL_TABLES = (*LIVE_TABLES, HISTORY, EVENTS, COMMANDS)

Rows = Mapping[Table, Sequence[Row]]
"""The live tables and the ends of the history and the events, each in the order of its keys."""


def setting(stored: Rows, name: str) -> Any:
    """The value of a row of the settings. None if there is no such row."""
    return next((json.loads(text) for key, text in stored[SETTINGS] if key == name), None)


@attrs.define
class Changes:
    """One transaction: first the deletions, then the rows to put, in their order."""

    delete: dict[Table, list[Any]] = attrs.Factory(dict)
    put: dict[Table, list[Row]] = attrs.field(factory=dict, repr=False)
    """Not in the repr, which aiosqlite logs: rows hold users' data."""
    trim: dict[Table, int] = attrs.Factory(dict)
    """Delete the rows with keys up to this one."""

    def __bool__(self) -> bool:
        return bool(self.delete or self.put or self.trim)


@attrs.frozen(kw_only=True)
class Owner:
    """The process that runs the database's controller or executor, or ran it last."""

    epoch: int
    """A number that grows each time a process takes over the database."""
    process: str
    """Its process ID and machine, such as "pid 412 on ctl1"."""
    alive: bool
    """Whether it still holds the database."""
    seen_at: float
    """When it last committed, in seconds since the epoch."""


def _state(value: object, what: str) -> str:
    return str(values.member(ActionState, value, what))


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class HistoryQuery:
    vm: str | None = None
    host: str | None = None
    plan: int | None = None
    state: Annotated[str, _state] | None = None
    limit: PositiveInt = 100
    image: str | None = None
    ids: Annotated[range, lambda ids, _: ids] | None = None
    """Only the actions whose IDs are in this range."""

    def filters(self) -> list[tuple[tuple[str, ...], str | int]]:
        """Each filter: some columns of the history, and the value that one of them must hold."""
        wanted = {
            ("vm",): self.vm,
            ("image",): self.image,
            ("host", "source"): self.host,
            ("plan",): self.plan,
            ("state",): self.state,
        }
        return [(columns, value) for columns, value in wanted.items() if value is not None]
