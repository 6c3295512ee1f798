"""What is particular to format 1: its upgrade, and what is told from its rows."""

import asyncio
import signal
import subprocess
import sys

import attrs
import pytest

from tests.console.cloud import ask
from tests.stores.format_1 import APPLICATION, HOSTS, PINNED, RULED_TEXT, TEXT
from tests.stores.format_dumps import found_in, layout, load, upgrade
from tests.stores.raw_sql import sql
from vmplan import VM, Action, Controller, EventsLost, InputError, Outcome, StoreError, VMState
from vmplan.cluster.record import VMRecord
from vmplan.plan.states import READY, ActionRecord
from vmplan.state.persistence.format_1 import completed
from vmplan.state.persistence.tables import ACTIONS, HISTORY, SETTINGS, VMS
from vmplan.stores import schema
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


@pytest.fixture
def old(location, request):
    """A database of format 1, of each kind."""
    return load(getattr(request, "param", TEXT), location)


async def test_an_upgrade_that_fails_leaves_format_1_as_it_was(old, monkeypatch):
    before = layout(old), await found_in(old)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "SELECT broken"])
        with pytest.raises(StoreError, match="broken"):
            await upgrade(old)
    assert (layout(old), await found_in(old)) == before


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
async def test_an_upgrade_that_is_killed_leaves_format_1_as_it_was(old):
    script = """if True:
        import asyncio, os, sqlite3, sys
        from vmplan.stores.sqlite import SqliteStore

        def connect(*arguments, connect=sqlite3.connect, **keywords):
            db = connect(*arguments, **keywords)
            db.set_trace_callback(lambda sql: "user_version =" in sql and os.kill(os.getpid(), 9))
            return db

        sqlite3.connect = connect
        asyncio.run(SqliteStore(sys.argv[1]).acquire(0))
    """
    before = layout(old), await found_in(old)
    assert subprocess.run([sys.executable, "-c", script, old]).returncode == -signal.SIGKILL
    assert (layout(old), await found_in(old)) == before


async def test_the_console_reads_and_queues_without_upgrading(old):
    before = layout(old)
    for command, expected in [
        (["status"], "NOT RUNNING"),
        (["check"], "ended actions 2; format 1"),
        (["history"], "corrupt"),
        (["history", "--image", "debian"], "no ended action has image"),
        (["request", "new", "--cpu", 1], "queued for its next start"),
    ]:
        result = await ask(*command, "--db", old)
        assert (result.exit_code, expected in result.output) == (0, True), result.output
    assert layout(old) == before
    *_, (_, _, arguments, _, _) = await client_at(old).commands()
    assert "data" not in arguments, "an owner of format 1 would refuse it"


async def test_a_backup_keeps_format_1_so_that_an_upgrade_can_be_undone(old, tmp_path):
    backup = tmp_path / "backup.db"
    assert (await ask("backup", backup, "--db", old)).exit_code == 0
    assert (await ask("restore", "--db", backup)).exit_code == 0
    (found, saved), (_, rows) = await found_in(backup), await found_in(old)
    assert (found, saved | {SETTINGS: []}) == (1, rows | {SETTINGS: []})
    assert ("paused", "true") in saved[SETTINGS]


async def test_a_copy_is_whole_and_retires_its_source_for_older_versions_too(old, tmp_path):
    _, rows = await found_in(old)
    assert (await ask("copy", old, tmp_path / "copy.db")).exit_code == 0
    assert rows[HISTORY]
    assert await found_in(tmp_path / "copy.db") == (len(schema.MIGRATIONS), rows)
    assert (await found_in(old))[0] > 1
    with pytest.raises(InputError, match="it was copied to"):
        async with Controller.open(old, FakeDriver()):
            pass


async def test_a_controller_takes_up_all_that_was_left(old):
    stopped_at = (await client_at(old).snapshot()).owner.seen_at

    class Driver(FakeDriver):
        async def probe(self, action):
            return Outcome.DONE

    async with Controller.open(old, driver := Driver(), clock=lambda: stopped_at) as c:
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


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        (TEXT, {1: ("submit", True), 2: ("submit", False)}),
        (RULED_TEXT, {1: ("request", True)}),
    ],
    indirect=["old"],
    ids=["plain", "ruled"],
)
async def test_open_actions_get_their_causes_and_claims_and_keep_them(old, expected):
    async with Controller.open(old, FakeDriver(None), clock=lambda: 1000):
        pass
    _, rows = await found_in(old)
    cause, claim = map(ACTIONS.columns.index, ("cause", "claim"))
    found = {row[0]: (row[cause], bool(row[claim])) for row in rows[ACTIONS]}
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("change", "vm", "cause"),
    [("errand = 'mend'", "db", "repair"), ("released = 1", "slow", "release")],
)
async def test_an_open_actions_cause_is_told_from_its_vms_row(old, change, vm, cause):
    sql(old, f"UPDATE vms SET {change} WHERE id = '{vm}'")
    async with Controller.open(old, FakeDriver(None), clock=lambda: 1000) as c:
        assert c.explain(vm).actions[0].action.cause == cause


@pytest.mark.parametrize("old", [RULED_TEXT], indirect=True, ids=["ruled"])
async def test_rules_drains_reservations_and_tenants_come_back_as_they_were(old):
    async with Controller.open(old, FakeDriver(None), clock=lambda: 1000) as c:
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
    assert (await ask("check", "--db", old)).exit_code == 0


@pytest.mark.parametrize(("preempted", "cause"), [(True, "preempt"), (False, "replace")])
def test_a_preemption_that_migrates_its_victim_is_told_from_a_replacement(preempted, cause):
    actions = [
        attrs.evolve(Action.migrate("old", source="h1", host="h2"), id=1),
        attrs.evolve(Action.deploy("new", host="h1"), id=2, after=(1,)),
    ]
    records = [
        ActionRecord(action=action, plan=1, state=READY, submitted_at=0, changed_at=0)
        for action in actions
    ]
    new = VMRecord(VM("new", {"cpu": 1}), (), VMState.STARTING, "h1", 0, 1, preempted=preempted)
    rows = [[name, *["replace"] * len(VMS.columns)] for name in ("old", "new")]
    found = completed(records, {VMS: rows}, {"new": new})
    assert [record.action.cause for record in found] == [cause, cause]


async def test_a_replay_from_the_beginning_is_refused_since_format_1_stored_no_events(old):
    async with Controller.open(old, FakeDriver(None), lease=1000) as controller:
        with pytest.raises(EventsLost, match="upgrade"):
            controller.events(after=0)
        start = await controller.checkpoint()
        await controller.cordon(start.hosts[0].host.id)
        assert (await anext(controller.events(after=1))).seq == 2
