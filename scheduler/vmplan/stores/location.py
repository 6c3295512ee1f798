"""Picks a store or a client for a location.

No message repeats a URL: it may hold a password.
"""

import importlib
import os
import re

from vmplan import values
from vmplan.errors import InputError
from vmplan.stores.client import DatabaseClient
from vmplan.stores.sqlite import SqliteStore
from vmplan.stores.sqlite_client import SqliteClient
from vmplan.stores.store import Store

Location = str | os.PathLike[str]

DEFAULT_LEASE = 10
_SHARD = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
_SCHEME = re.compile(r"(\w*)://")
_MANGLED = re.compile(r"(?i)\bpostgres(ql)?:|\bpassword\s*=")


def is_postgres(location: Location, shard: str | None = None) -> bool:
    """True for a PostgreSQL URL, and False for a path. Anything else raises `InputError`."""
    if shard is not None and not _SHARD.fullmatch(values.instance(shard, str, "shard")):
        raise InputError(
            "a shard's name has up to 40 lower-case letters, digits, - and _, "
            f"and starts with a letter or digit; {values.shown(shard)} does not"
        )
    text = os.fspath(location)
    if text.startswith(("postgresql://", "postgres://")):
        try:
            importlib.import_module("psycopg")
        except ImportError:
            raise InputError(
                "PostgreSQL needs psycopg; in vmplan's checkout: pip install '.[postgres]'"
            ) from None
        return True
    if scheme := _SCHEME.search(text):
        raise InputError(
            f"there is no store for {scheme[1]}:// URLs; "
            "give a SQLite path, or a URL that starts with postgresql://"
        )
    if _MANGLED.search(text):
        raise InputError(
            "a PostgreSQL database is named by a string that starts with postgresql://"
        )
    if shard is not None:
        raise InputError(f"{text}: only a PostgreSQL database has shards")
    return False


def store_at(
    location: Location, shard: str | None = None, lease: float = DEFAULT_LEASE, after: int = 0
) -> Store:
    """The store at a location. Its next owner's epoch will be above `after`."""
    if not is_postgres(location, shard):
        return SqliteStore(location, after)
    from vmplan.stores.postgres import PostgresStore

    return PostgresStore(os.fspath(location), shard, lease, after)


def client_at(location: Location, shard: str | None = None) -> DatabaseClient:
    if not is_postgres(location, shard):
        return SqliteClient(location)
    from vmplan.stores.postgres_client import PostgresClient

    return PostgresClient(os.fspath(location), shard)
