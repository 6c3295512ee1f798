"""The life of one process: stand by, take the database, and work until it is killed."""

import asyncio
import logging
import multiprocessing
import os
from pathlib import Path
from random import Random

from tests.kills.fleet import HOSTS, Fleet, FleetDriver
from tests.kills.journal import Entry, Journal
from tests.kills.users import Users
from vmplan import Controller, DatabaseInUse, EventStream, Limits, StoreError
from vmplan.state.persistence.tables import Changes, Owner
from vmplan.stores.location import store_at

LEASE = 0.5
ACQUIRED, COMMIT_BEGINS, COMMIT_ENDS = b"A", b"(", b")"
"""The signs of progress that an owner sends to its parent, which times the kill by them."""
_TICK = 0.05
_TENANTS = 3


class OwnerProcess:
    def __init__(self, database: str, journal: Path, signs: int, seed: float) -> None:
        self._fleet = Fleet()
        self._journal = Journal(journal, self._fleet.apply)
        self._store = store_at(database, lease=LEASE)
        self._signs = signs
        self._rng = Random(seed)
        self._epoch = 0
        self._watch_store()

    async def live(self, *, last: bool) -> None:
        """The `last` owner makes no calls. It lets the work end, and records the outcome."""
        parent = multiprocessing.parent_process()
        assert parent is not None
        asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)
        logging.getLogger("vmplan").addFilter(self._record_log)
        driver = FleetDriver(self._fleet, self._journal, self._rng)
        # On a busy machine, so short a lease can end while its owner lives. That owner then exits.
        while last or not self._epoch:
            try:
                async with Controller.open(
                    self._store, driver, limits=Limits(per_host=2), tick=_TICK, standby=True
                ) as controller:
                    await self._serve(controller, last)
                    return
            except* StoreError as errors:
                self._journal.record("store fails", error=repr(errors.exceptions[0]))

    async def _serve(self, controller: Controller, last: bool) -> None:
        await controller.add_hosts(HOSTS.values())
        await self._record_books(controller)
        users = Users(controller, self._journal, self._epoch, self._rng)
        if last:
            await users.undrain()
            await self._finish(controller)
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow(controller.events(after=self._fleet.last_event)))
            tasks.create_task(users.operator())
            for _ in range(_TENANTS):
                tasks.create_task(users.tenant())

    async def _finish(self, controller: Controller) -> None:
        await controller.idle()
        await self._record_books(controller)
        stream = controller.events(after=0)
        stream.close()  # So that it ends after the stored events.
        await self._follow(stream)
        history = [
            {"id": r.action.id, "vm": r.action.vm, "state": r.state, "detail": r.detail}
            | {"operation": r.action.operation}
            for r in await controller.history(limit=10**6)
        ]
        self._journal.record("history", actions=history)

    async def _follow(self, stream: EventStream) -> None:
        after = stream.seq
        async for event in stream:
            self._journal.record("event", after=after, event=event.as_dict())
            after = event.seq

    async def _record_books(self, controller: Controller) -> None:
        books = await controller.checkpoint()
        vms: dict[str, Entry] = {
            each.vm.id: {
                "shown": [each.state, each.host, each.resources["cpu"]],
                "released": each.released,
                "data": each.vm.data,
            }
            for each in books.vms
        }
        hosts = {each.host.id: each.state for each in books.hosts}
        with self._journal.locked():
            if self._epoch < self._fleet.epoch:
                raise DatabaseInUse("the journal has a newer owner")
            self._journal.append("books", seq=books.seq, vms=vms, hosts=hosts)

    def _record_log(self, record: logging.LogRecord) -> bool:
        trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
        if not hasattr(record, "seq"):  # Events are in the journal already.
            self._journal.record("log", text=record.getMessage(), exception=trace)
        return False

    def _watch_store(self) -> None:
        store, acquire, commit = self._store, self._store.acquire, self._store.commit

        async def watched_acquire(now: float) -> Owner:
            owner = await acquire(now)
            self._epoch = owner.epoch
            self._journal.record("owner", epoch=owner.epoch)
            os.write(self._signs, ACQUIRED)
            return owner

        async def watched_commit(changes: Changes, now: float) -> None:
            os.write(self._signs, COMMIT_BEGINS)
            try:
                await commit(changes, now)
            finally:
                os.write(self._signs, COMMIT_ENDS)

        store.acquire, store.commit = watched_acquire, watched_commit  # type: ignore[method-assign]
