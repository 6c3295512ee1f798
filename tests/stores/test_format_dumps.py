"""The dumps never change, hold all that can be stored, and open whole in every later release."""

import contextlib
import hashlib
import inspect
import json
import re
import sqlite3
from collections import defaultdict
from typing import get_args

import attrs
import pytest

from tests.console.cloud import ask
from tests.stores.format_dumps import DUMPS, format_of, found_in, layout, load, upgrade
from tests.stores.postgres_rig import Database
from vmplan import Facts, Host, Limits, Rebalancing, Tuning, Window
from vmplan.cluster.host_status import HostStatus
from vmplan.state.commands.queue import ConsoleCommand
from vmplan.state.persistence import loading, rows, staleness
from vmplan.state.persistence.event_rows import Page
from vmplan.state.persistence.tables import ALL_TABLES, EVENTS, SETTINGS
from vmplan.state.queries.events import EventKind
from vmplan.state.state import Abilities, Settings
from vmplan.stores import clock, postgres_schema, schema
from vmplan.stores.location import client_at, is_postgres
from vmplan.tenants.record import ApplicationRecord

pytestmark = pytest.mark.real_time

each_dump = pytest.mark.parametrize("dump", DUMPS.values(), ids=DUMPS)

CHECKSUMS = {
    "format_1": "3c38894124410564",
    "format_1_ruled": "0b8451f0782477a6",
    "format_2_busy": "9e1149f6e1b9c818",
    "format_2_lost": "6cee391ff69652dd",
    "format_2_queued": "a36eafa516d67ea6",
    "format_2_restored": "830a5613efdc25d7",
    "format_2_retired": "4b919a4b430d8b11",
    "format_2_tenants": "61d45660622bc51c",
    "format_2_unconfirmed": "ed0036f73271ed6a",
    "migration 1": "f8478d3c5e299367",
    "migration 1 for PostgreSQL": "eeeaff2ba27d202f",
    "migration 2": "67a9cfb2fe0cb604",
    "migration 2 for PostgreSQL": "1f6077392b1e2b0d",
}
"""Users have databases like these. Add a new dump or migration here, and never change a line."""


def test_no_dump_and_no_released_migration_has_changed():
    texts = {name: path.read_text(encoding="utf-8") for name, path in DUMPS.items()}
    for number, migration in enumerate(schema.MIGRATIONS, 1):
        texts[f"migration {number}"] = migration
        texts[f"migration {number} for PostgreSQL"] = postgres_schema.translated(migration)
    found = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
    assert found == CHECKSUMS


@each_dump
async def test_an_upgrade_keeps_every_cell_and_ends_in_the_schema_of_a_new_database(
    dump, location, tmp_path
):
    first, before = await found_in(load(dump, location))
    await upgrade(location)
    last, after = await found_in(location)
    assert (first, last, after) == (format_of(dump), len(schema.MIGRATIONS), before)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(dump.read_text(encoding="utf-8"))
        for table in ALL_TABLES:
            width = len(schema.columns(first, table.name))
            dumped = db.execute(f"SELECT * FROM {table.name} ORDER BY 1") if width else []
            assert [row[:width] for row in after[table]] == list(dumped)
    upgraded = layout(location)
    await upgrade(new := Database.empty().url if is_postgres(location) else tmp_path / "new.db")
    assert upgraded == layout(new)


@each_dump
async def test_the_consoles_check_finds_no_damage(dump, location):
    result = await ask("check", "--db", load(dump, location))
    assert (result.exit_code, ": sound; " in result.output) == (0, True), result.output


def defaults(kind):
    if not attrs.has(kind):
        return kind._field_defaults
    return {
        field.name: default.factory() if isinstance(default, attrs.Factory) else default
        for field in attrs.fields(kind)
        if not getattr(default := field.default, "takes_self", False)
    }


async def test_the_dumps_together_hold_all_that_can_be_stored(tmp_path):
    """When this fails for something new, add a dump that has it."""
    held, records = defaultdict(set), []
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        usual = {
            table: [db.execute(f"SELECT {default}").fetchone()[0] for default in columns.values()]
            for table in ALL_TABLES
            if (columns := schema.columns(len(schema.MIGRATIONS), table.name))
        }
    for name, dump in DUMPS.items():
        replica = await client_at(load(dump, tmp_path / name)).replica(whole=True)
        for table, stored in replica.rows.items():
            for row in stored:
                cells = zip(table.columns, row, usual[table], strict=True)
                held[table.name] |= {column for column, cell, default in cells if cell != default}
        held["setting"] |= {name for name, text in replica.rows[SETTINGS] if json.loads(text)}
        held["event"] |= {event.kind for row in replica.rows[EVENTS] for event in Page(row).events}
        held["command"] |= {kind for _, kind, *_ in replica.commands}
        state, settings = replica.state, replica.state.settings
        records += [settings, *attrs.astuple(settings, recurse=False)]
        records += [r for book in state.inventory.hosts.values() for r in (book.host, book.status)]
        records += [record.facts for record in state.inventory.vms.values()]
        records += state.tenants.applications.values()

    wanted = {table.name: set(table.columns) for table in ALL_TABLES}
    wanted["history"].remove("deadline")  # An action that has ended has none.
    wanted["setting"] = {"settings", "events", staleness.MARK, clock.STAMP}
    wanted["setting"] |= set(re.findall(r'written\.get\("(\w+)"', inspect.getsource(loading)))
    wanted["event"], wanted["command"] = set(get_args(EventKind)), set(ConsoleCommand.by_kind)
    kinds = Settings, Limits, Window, Tuning, Rebalancing, Abilities
    for kind in *kinds, Host, HostStatus, Facts, ApplicationRecord:
        usual = defaults(kind)
        wanted[kind.__name__] = set(rows._PROGRESS if kind is ApplicationRecord else usual)
        held[kind.__name__] = {
            name
            for name in wanted[kind.__name__]
            if any(getattr(r, name) != usual[name] for r in records if type(r) is kind)
        }
    assert {key: held[key] ^ names for key, names in wanted.items() if held[key] != names} == {}
