"""The server that scripts/test-postgres has started, and a line to it that can be made to hang."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

import attrs
import psycopg


def home():
    assert "VMPLAN_TEST_POSTGRES" in os.environ, "run these tests with scripts/test-postgres"
    return Path(os.environ["VMPLAN_TEST_POSTGRES"])


def control(*arguments):
    subprocess.run(["bash", home() / "ctl", *arguments], check=True)


@attrs.frozen
class Database:
    name: str

    @classmethod
    def create(cls, options=""):
        database = cls(f"test_{uuid.uuid4().hex}")
        cls("postgres").sql(f"CREATE DATABASE {database.name} {options}")
        return database

    @classmethod
    def empty(cls):
        """An unused database. To empty the last one is far quicker than to make one."""
        database = cls("postgres")
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        database.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        for (schema,) in database.sql("SELECT nspname FROM pg_namespace WHERE nspname ~ '^vmplan'"):
            database.sql(f'DROP SCHEMA "{schema}" CASCADE')
        return database

    @property
    def password(self):
        return (home() / "password").read_text().strip()

    @property
    def url(self):
        return self.url_at(home())

    def url_at(self, folder):
        return f"postgresql://vmplan:{self.password}@/{self.name}?host={folder}&connect_timeout=100"

    def connect(self):
        options = "-c search_path=vmplan_default"
        return psycopg.connect(self.url, autocommit=True, options=options)

    def sql(self, statement):
        with self.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def end_leases(self):
        """As if their owners had been silent for that long."""
        self.sql("UPDATE vmplan.shards SET leased_until = 0")


class Relay:
    """Passes bytes to the server and back. While `flowing` is clear it holds them back."""

    def __init__(self, url):
        self.url = url
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.requests = []
        self.tasks = []
        self.clients = []

    def hang_up_on_clients(self):
        """What is being held still reaches the server later."""
        for client in self.clients:
            client.close()

    async def serve(self, client_reader, client):
        self.tasks.append(asyncio.current_task())
        self.clients.append(client)
        with contextlib.closing(client), contextlib.suppress(asyncio.CancelledError):
            server_reader, server = await asyncio.open_unix_connection(home() / ".s.PGSQL.5432")
            with contextlib.closing(server):
                await asyncio.gather(
                    self.pump(client_reader, server, self.requests),
                    self.pump(server_reader, client, []),
                )

    async def pump(self, reader, writer, seen):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                seen.append(data)
                await self.flowing.wait()
                writer.write(data)
                await writer.drain()


@contextlib.asynccontextmanager
async def relayed(database):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        relay = Relay(database.url_at(folder))
        async with await asyncio.start_unix_server(
            relay.serve, f"{folder}/.s.PGSQL.5432"
        ) as server:
            try:
                yield relay
            finally:
                server.close()
                for _ in range(5):  # Let a connection that was just accepted reach `serve`.
                    await asyncio.sleep(0)
                for task in relay.tasks:
                    task.cancel()
                await asyncio.gather(*relay.tasks, return_exceptions=True)


async def until(condition):
    """Wait for something that is sure to come. The test's own time limit is the only one."""
    while not (found := condition()):
        await asyncio.sleep(0.02)
    return found
