"""Every release opens the first format, and finds it whole."""

import asyncio
import contextlib
import sqlite3

import pytest

from tests.console.cloud import ask
from tests.stores.format_1 import APPLICATION, HOSTS, PINNED, RULED_TEXT, TEXT
from tests.stores.raw_sql import sql
from tests.stores.sample_rows import owning
from vmplan import Controller, Outcome
from vmplan.stores.sqlite import SqliteStore
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


@pytest.fixture
def old(tmp_path, request):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(getattr(request, "param", TEXT).read_text(encoding="utf-8"))
    return tmp_path / "old.db"


def columns(path):
    tables = sql(path, "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY 1")
    return {name: sql(path, f"PRAGMA table_info({name})") for (name,) in tables}


@pytest.mark.parametrize("old", [TEXT, RULED_TEXT], indirect=True, ids=["plain", "ruled"])
async def test_an_upgrade_keeps_every_cell_and_ends_in_the_schema_of_a_new_database(old, tmp_path):
    queries = [
        f"SELECT {', '.join(f'[{column[1]}]' for column in found)} FROM {table}"
        for table, found in columns(old).items()
        if table != "owner"
    ]
    before = [sql(old, query) for query in queries]
    for path in old, tmp_path / "new.db":
        async with owning(SqliteStore(path)):
            pass
    assert [sql(old, query) for query in queries] == before
    assert columns(old) == columns(tmp_path / "new.db")


async def test_a_controller_takes_up_all_that_was_left(old, location):
    ((stopped_at,),) = sql(old, "SELECT seen_at FROM owner")
    async with owning(SqliteStore(old)):
        pass
    assert (await ask("copy", old, location)).exit_code == 0

    class Driver(FakeDriver):
        async def probe(self, action):
            return Outcome.DONE

    async with Controller.open(location, driver := Driver(), clock=lambda: stopped_at) as c:
        while c.status().counts["unknown"] or c.status().counts["actions_applying"]:
            await asyncio.sleep(0.01)
        await c.resume("west")
        assert await c.approve(1)
        await c.idle()
        ended = {(r.action.id, r.action.vm, r.state) for r in await c.history()}
        assert ended == {
            (1, "db", "done"),
            (2, "slow", "done"),
            (3, "next", "cancelled"),
            (4, "bad", "error"),
            (5, "lost", "timeout"),
            (5, "lost", "done"),
        }
        assert [action.vm for action in driver.sent] == ["db"]
        counts = c.status().counts
        assert [counts[n] for n in ("hosts", "vms_running", "vms_off", "vms_waiting")] == [
            5,
            3,
            1,
            1,
        ]
        assert c.host("w2").allocated["cpu"] == 1


@pytest.mark.parametrize("old", [RULED_TEXT], indirect=True, ids=["ruled"])
async def test_rules_drains_reservations_and_tenants_come_back_as_they_were(old, location):
    async with owning(SqliteStore(old)):
        pass
    assert (await ask("copy", old, location)).exit_code == 0
    async with Controller.open(location, FakeDriver(None), clock=lambda: 1000) as c:
        assert [c.host(host.id).host for host in HOSTS] == HOSTS
        assert c.vm("pinned") == PINNED
        assert [breach.vm for breach in c.status().breaches] == ["pinned"]
        assert c.drain_status("h1").progress == "blocked"
        assert c.host("h2").reserved_for == ["big"]
        gang = c.application("ci")
        assert (gang.application, gang.state, gang.group) == (APPLICATION, "running", "dev")
        assert (gang.placeholders["held"], gang.placeholders["swapping"]) == (1, 1)
        assert (c.usage(user="u1"), c.account(group="dev").maximum) == ({"cpu": 4}, {"cpu": 5})
        assert c.account(queue="teams.a").guarantee == {"cpu": 2}
    assert (await ask("check", "--db", location)).exit_code == 0
