"""One connection to PostgreSQL, with a timeout on every request. It reconnects after any failure.

Each request is one message of the simple protocol. The server starts only once it has the whole
message, so a client that stops half way holds no lock. The server gets a statement timeout and TCP
keepalives too. Without them it would not notice that we have hung up, and sessions would pile up.
"""

import asyncio
import contextlib
import itertools
import os
import re
import selectors
import socket
from collections.abc import AsyncIterator

import anyio
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from vmplan import values
from vmplan.errors import InputError, StoreError
from vmplan.state.persistence.tables import Row
from vmplan.stores.postgres_schema import ROWS_AT_ONCE

TIMEOUT = 30.0
_SERVERS_SHARE = 0.9
"""The server's fraction of a request's timeout, so that it has given up before we retry."""

_DEFAULTS = {"connect_timeout": "5", "application_name": "vmplan"}
_SESSION = """
SELECT current_setting('server_encoding'),
    set_config('search_path', ?, false),
    set_config('idle_in_transaction_session_timeout', ?, false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('tcp_keepalives_idle', '30', false),
    set_config('tcp_keepalives_interval', '10', false),
    set_config('tcp_keepalives_count', '3', false),
    set_config('tcp_user_timeout', '60000', false),
    set_config('extra_float_digits', '3', false),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""

_Connection = psycopg.AsyncConnection[Row]


class ServerError(StoreError):
    """The server answered with an error, and so rolled the transaction back."""

    code = ""
    """The SQLSTATE."""


class Address:
    """A parsed URL. Messages may show only `name`, which has no password."""

    def __init__(self, url: str, shard: str | None = None) -> None:
        try:
            given = {key: str(value) for key, value in conninfo_to_dict(url).items()}
            for name in given.get("host", "").split(","):
                if not name.startswith(("/", "@")):
                    name.encode("idna")  # Fail here: psycopg does not catch this error.
        except (psycopg.Error, ValueError):
            given = None  # The error quotes the URL, so it must not be chained.
        user, host, port, database = (
            (given or {}).get(key, "") for key in ("user", "host", "port", "dbname")
        )
        # A password with a bare @, / or ? in it spills into the other parts.
        spilt = "@" in host[1:] + database or "?" in user or not re.fullmatch(r"[\d,]*", port)
        if given is None or spilt or not url.isprintable():
            raise InputError(
                "the PostgreSQL URL cannot be read: it is postgresql://USER:PASSWORD@HOST:PORT/NAME,"
                " with only libpq's parameters, and with @ / ? % and spaces percent-encoded"
            )
        self.parameters = _DEFAULTS | given | {"client_encoding": "UTF8"}
        servers = itertools.zip_longest(host.split(","), port.split(","), fillvalue="")
        place, query = ",".join(f"{h}:{p}" if p else h for h, p in servers), ""
        if host.startswith("/"):
            place, query = "", f"?host={host}"
            if port:
                query += f"&port={port}"
        login = f"{user}@" if user else ""
        part = f", shard {shard}" if shard else ""
        self.name = f"postgresql://{login}{place}/{database}{query}{part}"


class PostgresConnection:
    def __init__(self, address: Address, schema: str, idle: float = TIMEOUT) -> None:
        """The server ends a transaction that we leave open for `idle` seconds."""
        self._address = address
        self._name = address.name
        self._session = f'"{schema}"', str(_milliseconds(idle))
        self._connection: _Connection | None = None
        self._in_transaction = False

    async def select(
        self, sql: str, /, *parameters: object, timeout: float = TIMEOUT, large: bool = False
    ) -> list[Row]:
        """Run statements, atomically if outside `transaction`. Returns the last one's rows.

        `large` is for a single statement with parameters of many megabytes. It takes one more round
        trip, but the server binds them: quoting them here would hold up the event loop.
        """
        try:
            if not self._in_transaction and not self._usable():
                await self._connect(timeout)
            return await self._query(sql, parameters, timeout, large)
        except BaseException as error:
            self.close()
            if isinstance(error, psycopg.Error):
                raise self._translated(error) from None
            raise

    @contextlib.asynccontextmanager
    async def transaction(self, mode: str = "") -> AsyncIterator[None]:
        await self.select(f"BEGIN {mode}")
        self._in_transaction = True
        try:
            yield
            await self.select("COMMIT")
        except BaseException:
            self.close()
            raise
        finally:
            self._in_transaction = False

    def snapshot(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self.transaction("ISOLATION LEVEL REPEATABLE READ READ ONLY")

    async def use(self, schema: str) -> None:
        self._session = f'"{schema}"', self._session[1]
        await self.select(_SESSION, *self._session)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.pgconn.finish()
            self._connection = None

    def _usable(self) -> bool:
        if self._connection is None:
            return False
        # A readable idle socket means that the server is closing it. Reconnect before a commit.
        with selectors.PollSelector() as selector:
            selector.register(self._connection.fileno(), selectors.EVENT_READ)
            return not selector.select(0)

    async def _connect(self, timeout: float) -> None:
        self.close()
        with anyio.move_on_after(timeout):
            self._connection = await psycopg.AsyncConnection.connect(
                make_conninfo("", **self._address.parameters),
                autocommit=True,
                cursor_factory=psycopg.AsyncClientCursor,
            )
        ((encoding, *_),) = await self._query(_SESSION, self._session, timeout)
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise InputError(f"{self._name}: its encoding is {encoding}, and vmplan needs UTF8")

    async def _query(
        self, sql: str, parameters: tuple[object, ...], timeout: float, large: bool = False
    ) -> list[Row]:
        if (connection := self._connection) is not None:
            limit = f"SET statement_timeout = {_milliseconds(timeout * _SERVERS_SHARE)}"
            work = (
                _fetch_bound(connection, limit, sql, parameters)
                if large
                else _fetch(connection, f"{limit}; {sql}", parameters)
            )
            # On cancellation psycopg would wait for the hung server. So the query runs in its own
            # task, which is ended by shutting down the socket.
            query = asyncio.create_task(work, name="vmplan query")
            try:
                await asyncio.wait([query], timeout=timeout)
                if query.done():
                    return query.result()
            finally:
                if not query.done():
                    self._connection = None
                    await _abort(connection, query)
        raise StoreError(f"{self._name}: no answer in {timeout:.3g}s")

    def _translated(self, error: psycopg.Error) -> StoreError:
        cause = values.remark(error.diag.message_primary or error)
        if error.diag.severity_nonlocalized != "ERROR":
            return StoreError(f"{self._name}: {cause}")
        failure = ServerError(f"{self._name}: {cause}")
        failure.code = error.sqlstate or ""
        return failure


def _milliseconds(seconds: float) -> int:
    """A value for one of the server's timeouts. Never zero, which would turn the timeout off."""
    return min(int(seconds * 1000) + 1, 2**31 - 1)


async def _fetch(connection: _Connection, sql: str, parameters: tuple[object, ...]) -> list[Row]:
    cursor = await (
        connection.execute(sql.replace("?", "%s"), parameters)
        if parameters
        else connection.execute(sql)
    )
    while cursor.nextset():
        pass
    rows = await cursor.fetchmany(ROWS_AT_ONCE) if cursor.description else []
    while cursor.description and len(rows) < cursor.rowcount:
        await asyncio.sleep(0)
        rows += await cursor.fetchmany(ROWS_AT_ONCE)
    return rows


async def _fetch_bound(
    connection: _Connection, first: str, sql: str, parameters: tuple[object, ...]
) -> list[Row]:
    await connection.execute(first)
    cursor = psycopg.AsyncCursor(connection)
    await cursor.execute(sql.replace("?", "%s"), parameters, prepare=False)
    return await cursor.fetchall()


async def _abort(connection: _Connection, query: asyncio.Task[list[Row]]) -> None:
    def finish(_: object) -> None:
        if not query.cancelled():
            query.exception()
        connection.pgconn.finish()

    query.add_done_callback(finish)
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
    with anyio.CancelScope(shield=True):
        await asyncio.wait([query])
