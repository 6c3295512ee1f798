"""A client that keeps a copy of the state from events alone, and resumes by sequence number."""

import contextlib
from collections.abc import Iterator

from tests.faults.cloud import Cloud
from tests.faults.injector import FaultInjector
from tests.faults.store import Database
from tests.faults.supervisor import Supervisor, Unanswered
from vmplan import Controller, Event, EventsLost
from vmplan.cluster.host_status import Hold
from vmplan.state.persistence.tables import ACTIONS, EVENTS, HOSTS, VMS

_FINAL = "done", "error", "cancelled"


class Follower:
    def __init__(
        self, cloud: Cloud, db: Database, supervisor: Supervisor, injector: FaultInjector
    ) -> None:
        self._cloud = cloud
        self._db = db
        self._supervisor = supervisor
        self._injector = injector
        self._seq = 0
        self._seen: dict[int, dict[str, object]] = {}
        self._vms: dict[str, tuple[object, ...]] = {}
        self._hosts: dict[str, str] = {}
        self._actions: dict[int, str] = {}
        self._drains: dict[str, str] = {}
        self._has_all = True
        """A checkpoint has no actions and no drains, so after one the copy lacks some."""

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(Unanswered):
                await self._supervisor.call(self._read)
            await self._injector.sleep(0.1, self._injector.rng.choice((1, 1, 10)))

    async def _read(self, controller: Controller) -> None:
        """Read on, now and then from an earlier event, until the stream ends or the client goes."""
        injector = self._injector
        after = injector.rng.choice((self._seq, self._seq, max(0, self._seq - 20)))
        injector.counts["resumed stream"] += 1
        injector.log(f"the client reads the events after {after}")
        try:
            async for event in controller.events(after=after):
                if event.seq != (after := after + 1):
                    injector.fail(f"event {event.seq} comes in place of {after}")
                self._take(event)
                if injector.chances and injector.maybe(0.01):
                    return
        except EventsLost as error:
            if self._latest() - after <= self._cloud.limits.events:
                injector.fail(f"the events after {after} are not retained: {error}")
            if error.oldest > self._seq + 1:
                await self._start_again(controller)

    async def _start_again(self, controller: Controller) -> None:
        checkpoint = await controller.checkpoint()
        self._injector.counts["checkpoint"] += 1
        self._injector.log(f"the client starts again from the checkpoint at {checkpoint.seq}")
        self._seq, self._actions, self._drains, self._has_all = checkpoint.seq, {}, {}, False
        self._vms = {s.vm.id: (s.state, s.host, s.resources) for s in checkpoint.vms}
        self._hosts = {usage.host.id: usage.state for usage in checkpoint.hosts}

    def _take(self, event: Event) -> None:
        fail = self._injector.fail
        if event.seq > self._latest():
            fail(f"event {event.seq} is given out, although it is not stored")
        if self._seen.setdefault(event.seq, shown := event.as_dict()) != shown:
            fail(f"event {event.seq} was {self._seen[event.seq]}, and is now {shown}")
        if not event.reason:
            fail(f"event {event.seq} gives no reason: {shown}")
        if event.seq <= self._seq:
            return
        self._seq = event.seq
        if event.kind == "vm" and event.vm:
            if self._vms.get(event.vm) == (copy := (event.state, event.host, event.resources)):
                fail(f"event {event.seq} says nothing new: {shown}")
            self._vms[event.vm] = copy
        elif event.kind == "host" and event.host:
            self._hosts[event.host] = event.state
        elif event.kind == "drain" and event.host:
            self._drains[event.host] = event.state
        elif event.kind == "action" and event.action:
            before = self._actions.get(event.action.id)
            if before == event.state or before in _FINAL:
                fail(f"event {event.seq} says {event.state} of #{event.action.id}, after {before}")
            self._actions[event.action.id] = event.state

    def _latest(self) -> int:
        return int(max(self._db.keys(EVENTS), default=0))

    def differences(self, controller: Controller) -> Iterator[str]:
        """Where the copy is unlike the database, or the controller's answers."""
        db = self._db
        if self._seq != self._latest():
            yield f"the client has read up to event {self._seq}, of {self._latest()}"
        vms = {vm: copy for vm, copy in self._vms.items() if copy[0] != "gone"}
        hosts = {host: s for host, s in self._hosts.items() if s != "decommissioned"}
        actions = {key: state for key, state in self._actions.items() if state not in _FINAL}
        stored = {row["id"]: row["state"] for row in db.rows(ACTIONS)}
        pairs: list[tuple[object, object]] = [
            (vms, {r["id"]: (r["state"], r["host"], db.size(r["id"])) for r in db.rows(VMS)}),
            (vms, {s.vm.id: (s.state, s.host, s.resources) for s in controller.find()}),
            (hosts, {host: controller.host(host).state for host in db.keys(HOSTS)}),
            (actions, stored),
        ]
        for copy, books in pairs:
            if copy != books:
                yield f"the client's copy is {copy}, but the books are {books}"
        for host in hosts:
            if db.host_status(host).get("hold") == Hold.DRAINED:
                progress = controller.drain_status(host).progress
                if self._drains.get(host, None if self._has_all else progress) != progress:
                    yield f"the client has the drain of {host} as {self._drains.get(host)}"
            elif self._drains.get(host) in ("moving", "blocked"):
                yield f"the client has not heard that the drain of {host} is over"
        if self._has_all:
            for key in range(1, max(self._actions, default=0) + 1):
                if self._actions.get(key) != db.action(key).get("state"):
                    yield f"the client has #{key} as {self._actions.get(key)}"
