"""Text that no database can hold as it is."""

import contextlib
import json
import sqlite3

import pytest

from tests.stores.format_1 import RULED_TEXT
from vmplan import VM, Action, Controller, Facts, Host, Plan
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time

ODD = "\udcff\0"
REQUIREMENT = f'TIER = "{ODD}"'


async def test_it_is_stored_and_comes_back_whole(location):
    vm = VM("a", {"cpu": 1}, requirement=REQUIREMENT, soft=["requirement"], data={ODD: ODD})
    driver = FakeDriver()
    async with Controller.open(location, driver) as c:
        await c.add_hosts([Host("h1", {"cpu": 8})])
        await c.request([vm])
        await c.idle()
        await c.record_facts({"a": Facts(data=ODD, immovable=ODD)})
        await c.idle()
        await c.pause()
        await c.submit(Plan([Action.poweroff("a", host="h1", data=ODD)]))
    async with Controller.open(location, driver) as c:
        assert c.status().breaches[0].reason == 'it requires TIER = "??" (soft)'
        await c.resume()
        await c.idle()
    action = driver.sent[-1]
    assert (action.spec, action.data, action.facts.data) == (vm, ODD, ODD)


async def test_a_format_1_database_that_took_in_such_a_requirement_goes_on(tmp_path):
    options = json.dumps({"requirement": REQUIREMENT, "soft": ["requirement"], "movable": False})
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript(RULED_TEXT.read_text(encoding="utf-8"))
        db.execute("UPDATE vms SET options = ?, breach = '' WHERE id = 'pinned'", [options])
    for _ in range(2):
        async with Controller.open(tmp_path / "old.db", FakeDriver(), clock=lambda: 1000) as c:
            await c.idle()
            assert c.vm("pinned").requirement == REQUIREMENT
            assert c.status().breaches[0].reason == 'it requires TIER = "??" (soft)'
