"""Follows the database, and tells the app what has changed. It runs in a process of its own."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

from rich.text import Text

from vmplan.cluster.record import VMState
from vmplan.console.host_view import commonest_resources
from vmplan.console.sections import Subject
from vmplan.console.status_view import StatusParts
from vmplan.console.top import lists, pages
from vmplan.console.top.attention import ATTENTION, attention
from vmplan.console.top.overview import overview
from vmplan.console.top.tables import CELLS, Delta, DeltaEncoder
from vmplan.console.top.trends import Trends
from vmplan.errors import NotFound
from vmplan.plan.states import UNSENT
from vmplan.state.persistence.command_rows import summaries
from vmplan.state.persistence.rows import history_records
from vmplan.state.persistence.tables import ACTIONS, HISTORY, HOSTS, VMS, Changes, HistoryQuery, Row
from vmplan.state.queries import tenancy
from vmplan.state.queries.events import Event
from vmplan.state.queries.protection import HeldBack
from vmplan.state.queries.status import SHOWN, Status, status_of
from vmplan.state.queries.waits import why_unplaced, why_unsent
from vmplan.stores.location import client_at
from vmplan.stores.tail import Tail

_HISTORY = 50
_EVENTS = 20_000


class Viewport(NamedTuple):
    """What is on the screen, so that the feed can keep those rows up to date."""

    width: int
    height: int
    seconds: int | None
    """The length of the charts, if the operator has chosen one."""
    vms: Collection[str] = ()
    actions: Collection[int] = ()


class FeedUpdate(NamedTuple):
    now: float
    headline: Text
    alive: bool
    paused: bool
    overview: list[Text]
    seconds: int
    troubles: dict[str, int]
    """The total of each kind of trouble. The list `overview` has only the first few of each."""
    lists: dict[str, Delta]


class Feed:
    def __init__(self, location: str, shard: str | None) -> None:
        self._client = client_at(location, shard)
        self._tail = Tail(self._client, _EVENTS)
        self._trends = Trends()
        self._encoders = defaultdict[str, DeltaEncoder](DeltaEncoder)
        self._resources: list[str] = []
        self._now = 0.0
        self._vms_with_notes: set[str] = set()
        """The VMs whose rows have a note, which can go out of date with no change of the VM."""
        self._explained: set[int] = set()

    async def look(self, viewport: Viewport) -> FeedUpdate:
        """Catch up with the database, and return what has changed since the last call."""
        stored, events, changes, unbroken = await self._tail.look(viewport.vms)
        if not unbroken:
            self._trends, self._encoders["events"] = Trends(), DeltaEncoder()
        state, now = self._tail.state, stored.now
        status = status_of(state, stored.owner, now, summaries(stored.commands, now))
        parts = StatusParts(status, viewport.width)
        resources = commonest_resources(book.capacity for book in state.inventory.hosts.values())
        if resources != self._resources:
            self._resources, changes = resources, None
        self._now = now
        self._trends.add(events, places=state.places)
        live = sum(plan.live for plan in state.ledger.plans.open.values())
        end = now if stored.owner.alive else stored.owner.seen_at
        seconds = viewport.seconds or self._trends.fitting_span(end)
        charts = functools.partial(self._trends.charts, live, end, seconds)
        trouble_rows, troubles = attention(state, parts, now)
        queues = tenancy.queues(state) if state.places else []
        hosts = {h: lists.host_entry(state, b, resources) for h, b in state.inventory.hosts.items()}
        deltas = {
            "overview": self._encoders["overview"].replace(ATTENTION, trouble_rows),
            "hosts": self._encoders["hosts"].replace(lists.host_columns(resources), hosts),
            "vms": self._vms(changes, events, status, viewport.vms),
            "actions": self._actions(changes, viewport.actions),
            "queues": self._encoders["queues"].replace(
                lists.QUEUES, {queue.name: lists.queue_entry(queue) for queue in queues}
            ),
            "events": self._events(events),
        }
        return FeedUpdate(
            now=now,
            headline=parts.headline(),
            alive=stored.owner.alive,
            paused=status.paused or bool(state.paused_clusters),
            overview=overview(
                state, parts, charts, seconds, now, (viewport.width, viewport.height)
            ),
            seconds=seconds,
            troubles=troubles,
            lists=deltas,
        )

    async def page(self, about: Subject, width: int) -> pages.Page:
        """The page for a subject, from the state as of the last `look`."""
        state, now = self._tail.state, self._now
        try:
            if about.vm is not None:
                ended = await self._client.history(HistoryQuery(vm=about.vm, limit=_HISTORY))
                return pages.vm_page(state, about.vm, history_records(ended), now, width)
            if about.host is not None:
                return pages.host_page(state, about.host, now, width)
            if about.plan is not None:
                return pages.plan_page(state, about.plan, now, width)
            return pages.queue_page(state, about.queue or "", now, width)
        except NotFound as error:
            return pages.Page(width).write(str(error))

    def _vms(
        self, changes: Changes | None, events: list[Event], status: Status, visible: Collection[str]
    ) -> Delta:
        state, encoder = self._tail.state, self._encoders["vms"]
        vms, hosts = state.inventory.vms, state.inventory.hosts
        stale: set[Hashable] = {*self._vms_with_notes, *visible, *(event.vm for event in events)}
        if changes is None:
            stale.update(vms, encoder.entries)
        else:
            stale.update(_keys(changes.put.get(VMS, ())), changes.delete.get(VMS, ()))
            for host in _keys(changes.put.get(HOSTS, ())):
                stale.update(hosts[host].residents)
        reasons = {
            w.vm: w.reason for w in reversed(status.waits) if w.vm and self._is_waiting(w.vm)
        }
        reasons |= self._wait_reasons(
            vm for vm in visible if vm not in reasons and self._is_waiting(vm)
        )
        stale.update(reasons)
        fresh = {
            vm: lists.vm_entry(state, vms[vm], self._resources, reasons.get(vm, ""))
            for vm in vms.keys() & stale
        }
        idle = (vm for vm, row in fresh.items() if row[CELLS][-1] and vm not in state.ledger.chains)
        self._vms_with_notes = {*reasons, *(vm for vm in idle if vms[vm].host)}
        return encoder.update(lists.vm_columns(self._resources), fresh, stale - fresh.keys())

    def _is_waiting(self, vm: str) -> bool:
        state = self._tail.state
        if vm not in state.inventory.vms:
            return False
        if chain := state.chain(vm):
            return chain[0].state in UNSENT and state.inventory.vms[vm].home is None
        return state.inventory.vms[vm].state is VMState.WAITING

    def _wait_reasons(self, waiting: Iterable[str]) -> dict[str, str]:
        """Why some VMs wait. That is costly, so it is asked only for those on the screen."""
        state, now, found = self._tail.state, self._now, {}
        snapshot = functools.cache(state.snapshot)
        held_back = functools.cache(lambda: HeldBack(state, snapshot(), now))
        for vm in waiting:
            if chain := state.chain(vm):
                causes = why_unsent(state, chain[0], now)
            else:
                record = state.inventory.vms[vm]
                causes = why_unplaced(state, record, now, snapshot(), 1, held_back())
            found[vm] = causes[0].message
        return found

    def _actions(self, changes: Changes | None, visible: Collection[int]) -> Delta:
        state, encoder = self._tail.state, self._encoders["actions"]
        records, recent = state.ledger.records, state.ledger.recent.records
        explained = {
            *visible,
            *itertools.islice(records, SHOWN),
            *itertools.islice(state.ledger.unsettled, SHOWN),
        }
        stale, self._explained = explained | self._explained, explained
        if changes is None:
            stale.update(records, recent)
        else:
            stale.update(_keys(changes.put.get(ACTIONS, ())))
            stale.update(row[1] for row in changes.put.get(HISTORY, ()))
        fresh = {
            i: lists.action_entry(state, record, self._now if i in explained else None)
            for i in stale
            if (record := state.ledger.find(i))
        }
        return encoder.update(
            lists.ACTIONS, fresh, encoder.entries.keys() - records - recent.keys()
        )

    def _events(self, events: list[Event]) -> Delta:
        encoder = self._encoders["events"]
        fresh = {event.seq: lists.event_entry(event) for event in events[-_EVENTS:]}
        excess = len(encoder.entries) + len(fresh) - _EVENTS
        oldest = sorted(encoder.entries)[:excess] if excess > 0 else []
        return encoder.update(lists.EVENTS, fresh, oldest)


def _keys(rows: Iterable[Row]) -> list[Any]:
    return [row[0] for row in rows]
