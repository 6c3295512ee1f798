"""The PostgreSQL store: one shard of a database, owned under a lease.

The lease says who may send actions, and the epoch is the fencing token that says who may commit.
Each commit must also match a serial number, which every commit and every load increments. So a
commit that timed out cannot land after the state was reloaded, and a database that has gone back in
time is noticed.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import AsyncIterator

import anyio

from vmplan.errors import DatabaseInUse, InputError, StoreError
from vmplan.state.persistence.shards import ELSEWHERE
from vmplan.state.persistence.tables import ACTIONS, HOSTS, Changes, HistoryQuery, Owner, Row, Rows
from vmplan.stores import postgres_schema as sql
from vmplan.stores import queries, schema
from vmplan.stores.lease import Lease
from vmplan.stores.postgres_connection import TIMEOUT, Address, PostgresConnection, ServerError
from vmplan.stores.store import Outdated, check_not_newer, this_process

log = logging.getLogger("vmplan")

_RENEWALS = 5
"""How many times a lease is renewed within its length."""
_RETRY = 0.2
_RELEASE_TIMEOUT = 5.0
_MIN_IDLE = 2.0
_MIGRATION_TIMEOUT = 3600.0
_CHARACTERS_A_SECOND = 500_000
"""A slow server's throughput, by which a large commit's timeout is extended."""
_LOCK_NOT_AVAILABLE = "55P03"
_FORMAT_WITH_LEASE = 2
"""From this format on, the owner's row holds the length of its lease."""
_CLUSTER_TABLES = HOSTS, ACTIONS


class PostgresStore:
    def __init__(self, url: str, shard: str | None, lease: float, after: int = 0) -> None:
        address = Address(url, shard)
        self.name = address.name
        self.lease = Lease(lease)
        self._shard = shard or sql.DEFAULT_SHARD
        self._after = after
        idle = max(lease, _MIN_IDLE)
        # Three connections, so that neither a long commit nor a reader holds up a renewal.
        self._writing, self._renewing, self._reading = (
            PostgresConnection(address, sql.schema_of(self._shard), idle) for _ in range(3)
        )
        self._readers = anyio.Lock()
        self._renewer: asyncio.Task[None] | None = None
        self._epoch = self._serial = 0
        self._seen_lease = 0, -math.inf
        """Another owner's epoch, and the latest end of its lease that we saw, by our clock."""
        self._clusters: set[str] = set()
        self._elsewhere: set[str] = set()

    async def acquire(self, now: float) -> Owner:
        if self._renewer is not None:
            raise DatabaseInUse(f"{self.name}: in use by this process")
        db, process = self._writing, this_process()
        try:
            if not await db.select(sql.HAS_REGISTRY):
                await db.select(sql.REGISTRY)
            await self._check_lease_ended()
            async with db.transaction():
                await self._migrate(await self._lock_ended_lease())
                asked_at = await self._take_over(process, now)
        except BaseException as error:
            db.close()
            if isinstance(error, ServerError) and error.code == _LOCK_NOT_AVAILABLE:
                raise DatabaseInUse(f"{self.name}: in use; another process holds a lock") from None
            raise
        self.lease.lost = False
        self.lease.extend(asked_at)
        self._renewer = asyncio.create_task(self._keep_renewing(), name="vmplan lease")
        return Owner(epoch=self._epoch, process=process, alive=True, seen_at=now)

    async def release(self) -> None:
        renewer, self._renewer = self._renewer, None
        if renewer is None:
            return
        try:
            renewer.cancel()
            await asyncio.wait([renewer])
            self.lease.end()
            with contextlib.suppress(StoreError):  # Then the lease runs out by itself.
                # Clear the epoch too, or a renewal still in flight would undo the release.
                await self._writing.select(
                    "UPDATE vmplan.shards SET leased_until = 0, epoch = 0"
                    " WHERE name = ? AND epoch = ?",
                    *(self._shard, self._epoch),
                    timeout=_RELEASE_TIMEOUT,
                )
        finally:
            self._writing.close()
            self._renewing.close()
            if not self._readers.locked():
                self._reading.close()

    async def load(self) -> Rows:
        self._check_owned()
        db = self._writing
        increment = "UPDATE owner SET serial = serial + 1 WHERE epoch = ? RETURNING serial"
        if not (moved := await db.select(increment, self._epoch)):
            raise self._deposed()
        async with db.snapshot():
            rows = await queries.Reader(db.select).rows()
            clusters = await db.select("SELECT cluster, shard FROM vmplan.clusters ORDER BY 1")
        self._serial = moved[0][0]
        self._clusters = {cluster for cluster, shard in clusters if shard == self._shard}
        elsewhere = [row for row in clusters if row[1] != self._shard]
        self._elsewhere = {cluster for cluster, _ in elsewhere}
        return {**rows, ELSEWHERE: elsewhere} if elsewhere else rows

    async def commit(self, changes: Changes, now: float) -> None:
        self._check_owned()
        claim: set[str] = set()
        for table in _CLUSTER_TABLES:
            cell = table.columns.index("cluster")
            claim.update(row[cell] for row in changes.put.get(table, ()))
        claim -= self._clusters
        # Sorted, so that two shards that want the same clusters cannot deadlock.
        encode = functools.partial(sql.payload, changes, sorted(claim))
        large = sum(map(len, changes.put.values())) > sql.ROWS_AT_ONCE
        payload = await asyncio.to_thread(encode) if large else encode()
        try:
            await self._writing.select(
                "SELECT commit_changes(?, ?, ?, ?, ?)",
                *(self._shard, self._epoch, self._serial, now, payload),
                timeout=TIMEOUT + len(payload) // _CHARACTERS_A_SECOND,
                large=large,
            )
        except ServerError as error:
            if error.code == sql.DEPOSED:
                raise self._deposed() from None
            if error.code == sql.CLUSTER_TAKEN and claim.isdisjoint(self._elsewhere):
                raise Outdated(str(error)) from None
            raise StoreError(str(error)) from None
        self._serial += 1
        self._clusters |= claim

    async def commands(self) -> list[Row]:
        self._check_owned()
        return await queries.Reader(self._writing.select).commands()

    async def history(self, query: HistoryQuery) -> list[Row]:
        async with self._reader() as reader:
            return await reader.history(query)

    async def events(self, after: int, until: int) -> list[Row]:
        async with self._reader() as reader:
            return await reader.events(after, until)

    @contextlib.asynccontextmanager
    async def _reader(self) -> AsyncIterator[queries.Reader]:
        async with self._readers:
            try:
                yield queries.Reader(self._reading.select)
            finally:
                if self._renewer is None:
                    self._reading.close()

    def _check_owned(self) -> None:
        if self._renewer is None:
            raise StoreError(f"{self.name} is not open")
        if self.lease.lost:
            raise self._deposed()

    def _deposed(self) -> DatabaseInUse:
        self.lease.lose()
        return DatabaseInUse(f"{self.name}: another process has taken it over")

    async def _check_lease_ended(self) -> None:
        """Raise `DatabaseInUse` while a lease runs, even if the server's clock has been stepped."""
        db, asked_at = self._writing, self.lease.clock()
        found = await db.select(
            f"SELECT format, epoch, process, leased_until - {sql.CLOCK} FROM vmplan.shards"
            " WHERE name = ? AND leased_until > 0",
            self._shard,
        )
        if not found:
            return
        ((found_format, epoch, process, left),) = found
        if check_not_newer(self.name, found_format) >= _FORMAT_WITH_LEASE:
            ((length,),) = await db.select("SELECT coalesce(max(lease), 0) FROM owner")
            if 0 < length < left:
                # The clock was stepped back. No owner relies on more than one length from now.
                left = length
                await db.select(
                    f"UPDATE vmplan.shards SET leased_until = least(leased_until, {sql.CLOCK} + ?)"
                    " WHERE name = ? AND epoch = ?",
                    *(length, self._shard, epoch),
                )
        # A clock stepped forward would end the lease early, so also wait for the end seen before.
        seen_epoch, seen_until = self._seen_lease
        until = max(asked_at + left, seen_until if epoch == seen_epoch else -math.inf)
        self._seen_lease = epoch, until
        if until > asked_at:
            raise DatabaseInUse(
                f"{self.name}: in use by {process}, whose lease has {until - asked_at:.1f}s to run"
            )

    async def _lock_ended_lease(self) -> int:
        """Lock the shard and return its format. Locking a live lease would block its renewals."""
        ended = await self._writing.select(
            "SET LOCAL lock_timeout = '5s';"
            " INSERT INTO vmplan.shards (name) VALUES (?) ON CONFLICT DO NOTHING;"
            f" SELECT format FROM vmplan.shards WHERE name = ? AND leased_until <= {sql.CLOCK}"
            " FOR UPDATE",
            *(self._shard, self._shard),
        )
        if not ended:
            raise DatabaseInUse(f"{self.name}: in use; another process has just leased it")
        return check_not_newer(self.name, ended[0][0])

    async def _migrate(self, found: int) -> None:
        db = self._writing
        steps = [sql.translated(migration) for migration in schema.MIGRATIONS[found:]]
        if not found:
            steps.insert(0, f'CREATE SCHEMA "{sql.schema_of(self._shard)}"')
            steps.append("ALTER TABLE owner ADD serial bigint NOT NULL DEFAULT 0")
        if found < _FORMAT_WITH_LEASE:
            steps.append("ALTER TABLE owner ADD lease float8 NOT NULL DEFAULT 0")
        if steps:
            await db.select(";".join(steps), timeout=_MIGRATION_TIMEOUT)
        try:
            await db.select(sql.commit_function(await db.select(sql.COLUMN_TYPES)))
        except KeyError as lost:
            column = ".".join(lost.args[0])
            raise InputError(f"{self.name}: it is damaged: {column} is lost") from None

    async def _take_over(self, process: str, now: float) -> float:
        """Begin a new epoch and its lease. Returns the time at which the lease was requested."""
        db = self._writing
        await queries.read_owner(db.select, self.name)
        step = 1 + await queries.epochs_to_skip(db.select, self.name)
        # This waits for a commit that the last owner has under way, and fences any later one.
        ((self._epoch, self._serial, server_time),) = await db.select(
            "UPDATE owner SET epoch = greatest(epoch, ?) + ?, process = ?, seen_at = ?, lease = ?"
            f" RETURNING epoch, serial, {sql.CLOCK}",
            *(self._after, step, process, now, self.lease.seconds),
        )
        self.lease.note_server_time(server_time)
        self._clusters = set()
        used = " UNION ".join(f"SELECT cluster FROM {table.name}" for table in _CLUSTER_TABLES)
        asked_at = self.lease.clock()
        await db.select(
            f"DELETE FROM vmplan.clusters WHERE shard = ? AND cluster NOT IN ({used});"
            " UPDATE vmplan.shards SET format = ?, epoch = ?, process = ?,"
            f" leased_until = {sql.CLOCK} + ? WHERE name = ?",
            *(self._shard, len(schema.MIGRATIONS), self._epoch, process),
            *(self.lease.seconds, self._shard),
        )
        return asked_at

    async def _keep_renewing(self) -> None:
        """Renew the lease until another process takes the shard, even after the lease expires."""
        lease = self.lease
        pause = period = lease.seconds / _RENEWALS
        while not lease.lost:
            await asyncio.sleep(pause)
            asked_at = lease.clock()
            try:
                renewed = await self._renewing.select(
                    f"UPDATE vmplan.shards SET leased_until = {sql.CLOCK} + ?"
                    f" WHERE name = ? AND epoch = ? RETURNING {sql.CLOCK}",
                    *(lease.seconds, self._shard, self._epoch),
                    # While the lease lasts, replace a hung connection quickly. After it expires,
                    # allow time to try every host in the URL.
                    timeout=2 * period if lease.held else TIMEOUT / 2,
                )
            except (StoreError, InputError) as error:
                log.debug("the lease was not renewed: %s", error)
                pause = min(period, _RETRY)
                continue
            pause = asked_at + period - lease.clock()
            if not renewed:
                lease.lose()
            elif not lease.lost:
                lease.note_server_time(renewed[0][0])
                lapsed = not lease.held
                lease.extend(asked_at)
                if lapsed and lease.held:
                    log.warning("%s: the lease is renewed, and sending goes on", self.name)
