"""Keeps a replica up to date by reading the stored events, and then only the rows that they name.

Some changes have no event: a new rule, a breach that a cycle has found, a download's progress. So
each `look` also reads the actions in flight, the VMs that are watched or on drained hosts, and the
next slice of each large table. Rows are compared by their hashes, so no copy of them is kept.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from vmplan.errors import at
from vmplan.state.persistence.follower import Follower
from vmplan.state.persistence.tables import (
    ACTIONS,
    APPLICATIONS,
    EVENTS,
    HISTORY,
    HOSTS,
    PLANS,
    SETTINGS,
    VM_DATA,
    VMS,
    Changes,
    Row,
    Rows,
    Table,
)
from vmplan.state.queries.events import Event
from vmplan.state.state import State
from vmplan.stores import schema
from vmplan.stores.client import DatabaseClient, StoredState, note_retirement
from vmplan.stores.event_reader import events_of, log_of, read_head
from vmplan.stores.queries import Reader

SLICE = 2_000
"""How many rows of each large table one look compares."""
MOST_EVENTS = 50_000
"""With more new events than this, a full reload is quicker."""

_FACTS_AT = Table(VM_DATA.name, ("id", "facts_at"))
"""Enough to tell that a VM's facts have changed. Its data may be large."""
_LARGE = HOSTS, VMS, ACTIONS, APPLICATIONS


class TailUpdate(NamedTuple):
    stored: StoredState
    events: list[Event]
    changes: Changes | None
    """None after a load, when anything may have changed."""
    unbroken: bool = True
    """Whether the events continue those of the last `look`, with no gap."""


class Tail:
    def __init__(self, client: DatabaseClient, past: int = 0) -> None:
        """`past` is how many earlier events come with a load."""
        self._client, self._past = client, past
        self._follower: Follower | None = None
        self._hashes: dict[Table, dict[Any, int]] = {}
        self._sliced_to: dict[Table, Any] = {}
        self._origin, self._seq, self._entry = "", 0, 0
        self._seen_at = 0.0

    @property
    def state(self) -> State:
        """As of the last look."""
        assert self._follower is not None
        return self._follower.state

    async def look(self, watched: Collection[str] = ()) -> TailUpdate:
        """Catch up. Whatever has happened to the `watched` VMs is seen at once."""
        if self._follower is not None and (update := await self._follow(self._follower, watched)):
            return update
        return await self._load()

    async def _load(self) -> TailUpdate:
        self._follower = None
        stored = await self._client.snapshot(events=self._past)
        with at(self._client.name):
            follower, log = Follower(stored.rows, stored.now), log_of(stored.rows)
            events = events_of(stored.rows[EVENTS], 0)
            first = events[0].seq if events else log.last + 1
            if unbroken := log.origin == self._origin and first - 1 <= self._seq <= log.last:
                events = events[self._seq + 1 - first :]
            note_retirement(follower.state, stored.rows)
        self._hashes = {
            table: {row[0]: hash(row) for row in stored.rows[table]} for table in (*_LARGE, PLANS)
        }
        self._origin, self._seq = log.origin, log.last
        self._entry = max((row[0] for row in stored.rows[HISTORY]), default=0)
        self._follower, self._seen_at = follower, stored.owner.seen_at
        return TailUpdate(stored, events, None, unbroken)

    async def _follow(self, follower: Follower, watched: Collection[str]) -> TailUpdate | None:
        """Apply the changes since the last `look`. Returns None if the state must be reloaded."""
        changes, events, whole = Changes(), list[Event](), True

        async def tables(reader: Reader) -> Rows:
            nonlocal whole
            found = await read_head(reader)
            with at(self._client.name):
                log = log_of(found)
            whole = log.origin == self._origin and log.trimmed <= self._seq
            if whole := whole and 0 <= log.last - self._seq <= MOST_EVENTS:
                pages = await reader.events(self._seq, log.last)
                with at(self._client.name):
                    events.extend(events_of(pages, self._seq))
                await self._read(reader, events, watched, changes)
            return found

        stored = await self._client.read(tables)
        eventless = stored.format < len(schema.MIGRATIONS)
        if not whole or (eventless and stored.owner.seen_at != self._seen_at):
            return None
        self._follower = None  # It is unusable if the update fails half way.
        with at(self._client.name):
            settings = {**changes.put, SETTINGS: list(stored.rows[SETTINGS])}
            if not follower.follow(Changes(changes.delete, settings), stored.now):
                return None
            note_retirement(follower.state, stored.rows)
        self._follower = follower
        self._remember(changes, events)
        return TailUpdate(stored, events, changes)

    async def _read(
        self, reader: Reader, events: list[Event], watched: Collection[str], changes: Changes
    ) -> None:
        """Put the rows that differ from the last look's into `changes`."""
        named = _named_by(events)
        inventory = self.state.inventory
        leaving = (vm for host in inventory.draining for vm in inventory.hosts[host].residents)
        named[VMS].update(watched, itertools.islice(leaving, SLICE))
        named[ACTIONS].update(self.state.ledger.unsettled)
        vms = inventory.vms
        facts = await self._slice(reader, _FACTS_AT)
        new_facts = {vm for vm, time in facts if vm in vms and vms[vm].facts_at != time}
        named[VMS] |= new_facts
        # A change of a VM moves its application's placeholders with no event.
        named[APPLICATIONS].update(self.state.tenants.gangs)
        found = {PLANS: await reader.table(PLANS)}
        named[PLANS].update(self._hashes[PLANS])
        for table in _LARGE:
            found[table] = await reader.with_keys(table, named[table])
            found[table] += await self._slice(reader, table)
        for table, rows in found.items():
            hashes, present = self._hashes[table], {row[0]: row for row in rows}
            stale = new_facts if table is VMS else ()
            if put := [r for k, r in present.items() if hashes.get(k) != hash(r) or k in stale]:
                changes.put[table] = put
            if deleted := [key for key in named[table] if key in hashes and key not in present]:
                changes.delete[table] = deleted
        if data := await reader.with_keys(VM_DATA, [row[0] for row in changes.put.get(VMS, ())]):
            changes.put[VM_DATA] = data
        if ended := await reader.after(HISTORY, self._entry, MOST_EVENTS):
            changes.put[HISTORY] = ended

    async def _slice(self, reader: Reader, table: Table) -> list[Row]:
        rows = await reader.after(table, self._sliced_to.get(table), SLICE)
        self._sliced_to[table] = rows[-1][0] if len(rows) == SLICE else None
        return rows

    def _remember(self, changes: Changes, events: list[Event]) -> None:
        for table, hashes in self._hashes.items():
            hashes.update((row[0], hash(row)) for row in changes.put.get(table, ()))
            for key in changes.delete.get(table, ()):
                del hashes[key]
        self._seq += len(events)
        if ended := changes.put.get(HISTORY):
            self._entry = ended[-1][0]


def _named_by(events: Iterable[Event]) -> defaultdict[Table, set[Any]]:
    named = defaultdict[Table, set[Any]](set)
    for event in events:
        named[VMS].add(event.vm)
        named[APPLICATIONS].add(event.application)
        named[HOSTS].add(event.host)
        if event.action is not None:
            named[ACTIONS].add(event.action.id)
            named[HOSTS].add(event.action.source)
    for keys in named.values():
        keys.discard(None)
    return named
