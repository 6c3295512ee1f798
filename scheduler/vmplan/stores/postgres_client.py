"""The `DatabaseClient` of a shard of a PostgreSQL database."""

import contextlib
from collections.abc import AsyncIterator

from vmplan.errors import InputError
from vmplan.state.persistence.shards import ELSEWHERE
from vmplan.state.persistence.tables import Rows
from vmplan.stores import postgres_schema as sql
from vmplan.stores.client import DatabaseClient
from vmplan.stores.postgres_connection import Address, PostgresConnection
from vmplan.stores.queries import Reader, Select
from vmplan.stores.store import check_not_newer


class PostgresClient(DatabaseClient):
    def __init__(self, url: str, shard: str | None) -> None:
        """With no `shard`, the client uses the database's only shard."""
        self._address = Address(url, shard)
        self.location, self.shard, self.name = url, shard, self._address.name

    async def shards(self) -> list[DatabaseClient]:
        with contextlib.closing(PostgresConnection(self._address, "vmplan")) as db:
            return [PostgresClient(self.location, shard) for shard in await self._formats(db)]

    @contextlib.asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Reader]:
        async with self._session() as (db, shard), db.snapshot():
            # Read the format inside the snapshot: an owner may be upgrading the shard.
            yield Reader(db.select, (await self._formats(db))[shard])

    async def _server_time(self, select: Select) -> float:
        return float((await select(f"SELECT {sql.CLOCK}"))[0][0])

    async def _other_shards(self, select: Select) -> Rows:
        others = "SELECT cluster, shard FROM vmplan.clusters WHERE ? || shard <> current_schema()"
        rows = await select(others, sql.schema_of(""))
        return {ELSEWHERE: rows} if rows else {}

    async def enqueue(self, kind: str, arguments: str, now: float) -> int:
        async with self._session() as (db, shard):
            # The lock makes commands appear in the order of their IDs. The newest command is never
            # trimmed, so no ID is used twice.
            ((command_id,),) = await db.select(
                "SELECT pg_advisory_xact_lock(hashtext(?));"
                " INSERT INTO commands (id, kind, arguments, queued_at)"
                " SELECT coalesce(max(id), 0) + 1, ?, ?, ? FROM commands RETURNING id",
                *(sql.schema_of(shard), kind, arguments, now),
            )
            return int(command_id)

    async def owned(self) -> bool:
        async with self._session() as (db, shard):
            leased = f"SELECT 1 FROM vmplan.shards WHERE name = ? AND leased_until > {sql.CLOCK}"
            return bool(await db.select(leased, shard))

    async def _formats(self, db: PostgresConnection) -> dict[str, int]:
        """The format of the chosen shard, or of every shard if none was chosen."""
        formats: dict[str, int] = {}
        if await db.select(sql.HAS_REGISTRY):
            formats = dict(await db.select("SELECT name, format FROM vmplan.shards ORDER BY 1"))
        if not formats:
            raise InputError(f"{self.name}: not a vmplan database; no controller has used it")
        if self.shard is None:
            return formats
        if self.shard not in formats:
            raise InputError(f"{self.name}: no such shard; there are: {', '.join(formats)}")
        return {self.shard: formats[self.shard]}

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[tuple[PostgresConnection, str]]:
        with contextlib.closing(PostgresConnection(self._address, "vmplan")) as db:
            formats = await self._formats(db)
            if len(formats) > 1:
                raise InputError(f"{self.name}: choose a shard with --shard: {', '.join(formats)}")
            ((shard, found),) = formats.items()
            check_not_newer(self.name, found)
            await db.use(sql.schema_of(shard))
            yield db, shard
