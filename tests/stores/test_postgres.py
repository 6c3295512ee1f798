import asyncio
import os

import pytest

from tests.stores.postgres_rig import Database, control, relayed, until
from tests.stores.sample_rows import keys, owning, row
from vmplan import Action, DatabaseInUse, Executor, InputError, Plan, StoreError
from vmplan.state.persistence.tables import (
    ACTIONS,
    HISTORY,
    LIVE_TABLES,
    SETTINGS,
    Changes,
    HistoryQuery,
)
from vmplan.stores import schema
from vmplan.stores.location import client_at, store_at
from vmplan.stores.postgres_schema import CLOCK
from vmplan.testing import FakeDriver

pytestmark = [pytest.mark.postgres, pytest.mark.real_time]

LONG = 1000
"""A lease that neither runs out nor is renewed during a test."""


def setting(name):
    return Changes(put={SETTINGS: [(name, "1")]})


def deploy(vm):
    return Plan([Action.deploy(vm, host=vm)])


def briefly_leased(url, seconds):
    """A store with a short lease, but with a long one's patience for a slow start."""
    store = store_at(url, lease=LONG)
    store.lease.seconds = seconds
    return store


async def create(url):
    async with Executor.open(url, FakeDriver(None), lease=LONG) as executor:
        await executor.submit(deploy("a"))


@pytest.mark.rule(17)
async def test_a_second_owner_is_told_who_the_first_is_and_need_not_wait_once_it_leaves(postgres):
    async with owning(store_at(postgres.url, lease=LONG)):
        with pytest.raises(DatabaseInUse, match=f"in use by pid {os.getpid()} on .*whose lease"):
            await store_at(postgres.url).acquire(0)
        assert await client_at(postgres.url).owned()
    assert not await client_at(postgres.url).owned()
    async with owning(store_at(postgres.url)) as second:
        assert second.epoch == 2


@pytest.mark.rule(17)
async def test_of_several_that_start_together_one_becomes_the_owner(postgres):
    for _ in "on a new database", "on a used one":
        stores = [store_at(postgres.url, lease=LONG) for _ in range(6)]
        results = await asyncio.gather(*(s.acquire(0) for s in stores), return_exceptions=True)
        for store in stores:
            await store.release()
        assert sorted(type(r).__name__ for r in results) == ["DatabaseInUse"] * 5 + ["Owner"]


@pytest.mark.rule(17)
async def test_a_deposed_owner_writes_nothing_and_does_not_end_its_successors_lease(postgres):
    old, new = store_at(postgres.url, lease=LONG), store_at(postgres.url, lease=LONG)
    async with owning(old):
        postgres.end_leases()
        async with owning(new):
            with pytest.raises(DatabaseInUse, match="another process has taken it over"):
                await old.commit(setting("old"), 1)
            await old.release()
            assert await client_at(postgres.url).owned()
            assert (await new.load())[SETTINGS] == []


async def test_the_lease_is_on_the_databases_clock_and_is_renewed_without_ticks(postgres):
    store, ends = briefly_leased(postgres.url, 0.5), "SELECT leased_until FROM vmplan.shards"
    async with Executor.open(store, FakeDriver(), tick=None, clock=lambda: 0):
        ((first,),) = postgres.sql(ends)
        await until(lambda: postgres.sql(ends)[0][0] > first + 0.5)
    assert first > 1e9


@pytest.mark.rule(17)
async def test_an_owner_whose_connection_hangs_stops_sending_and_then_fails_clearly(postgres):
    withdrawn = []

    class Hesitant(FakeDriver):
        async def apply(self, action):
            relay.flowing.clear()
            try:
                await asyncio.Event().wait()
            finally:
                withdrawn.append(action.vm)

    async with relayed(postgres) as relay:
        store, heir = briefly_leased(relay.url, 1), FakeDriver()
        async with Executor.open(store, Hesitant(), tick=None) as old:
            waiting = asyncio.create_task(old.wait(await old.submit(deploy("a"))))
            await until(lambda: not relay.flowing.is_set())
            async with Executor.open(postgres.url, heir, standby=True, lease=LONG) as new:
                assert not store.lease.held
                assert withdrawn == ["a"]
                await new.idle()
                relay.flowing.set()
                with pytest.raises(DatabaseInUse, match="another process has taken it over"):
                    await waiting
                with pytest.raises(DatabaseInUse, match="another process has taken it over"):
                    await old.tick()
    assert [(action.vm, action.epoch) for action in heir.sent] == [("a", 2)]


async def test_a_server_that_hangs_holds_up_neither_a_commit_a_reader_nor_the_close(
    postgres, monkeypatch
):
    async with relayed(postgres) as relay, owning(store := store_at(relay.url, lease=LONG)):
        await store.history(HistoryQuery())
        relay.flowing.clear()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await store.history(HistoryQuery())
        monkeypatch.setattr("vmplan.stores.postgres.TIMEOUT", 0.05)
        monkeypatch.setattr("vmplan.stores.postgres._RELEASE_TIMEOUT", 0.05)
        for _ in "on the old connection", "on a new one":
            with pytest.raises(StoreError, match=r"no answer in 0\.05s"):
                await store.commit(setting("a"), 1)


@pytest.mark.rule(18)
async def test_a_commit_that_was_given_up_cannot_land_after_the_state_is_read_again(postgres):
    async with relayed(postgres) as relay, owning(store := store_at(relay.url, lease=LONG)):
        ((pid,),) = await store._writing.select("SELECT pg_backend_pid()")
        relay.flowing.clear()
        commit = asyncio.create_task(store.commit(setting("late"), 1))
        await until(lambda: b"late" in relay.requests[-1])
        relay.hang_up_on_clients()
        with pytest.raises(StoreError):
            await commit
        held, relay.flowing = relay.flowing, asyncio.Event()
        relay.flowing.set()
        assert (await store.load())[SETTINGS] == []
        held.set()
        await until(lambda: not postgres.sql(f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}"))
        assert postgres.sql("SELECT * FROM settings") == []
        await store.commit(setting("next"), 2)


async def test_a_commit_is_one_round_trip(postgres):
    everything = Changes(
        put={table: [row(table)] for table in (*LIVE_TABLES, HISTORY)},
        delete={ACTIONS: [1, 2]},
        trim={HISTORY: 3},
    )
    async with relayed(postgres) as relay, owning(store := store_at(relay.url, lease=LONG)):
        relay.requests.clear()
        await store.commit(everything, 1)
        sent = b"".join(relay.requests)
        assert sent[:5] == b"Q" + (len(sent) - 1).to_bytes(4), "one message, a simple query"


async def test_a_restart_between_two_commits_fails_neither(postgres):
    async with owning(store := store_at(postgres.url, lease=LONG)):
        await store.commit(setting("a"), 1)
        await asyncio.to_thread(control, "restart", "--mode", "fast")
        await store.commit(setting("b"), 2)
        assert keys((await store.load())[SETTINGS]) == ["a", "b"]


async def test_a_database_that_has_gone_back_in_time_is_not_written_until_it_is_read(postgres):
    async with owning(store := store_at(postgres.url, lease=LONG)):
        await store.commit(setting("a"), 1)
        postgres.sql("DELETE FROM settings; UPDATE owner SET serial = serial - 1")
        with pytest.raises(StoreError, match="not as this process left it"):
            await store.commit(setting("b"), 2)
        assert (await store.load())[SETTINGS] == []
        await store.commit(setting("b"), 3)


@pytest.mark.rule(16)
@pytest.mark.parametrize(("given", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_commits_are_synchronous_whatever_the_servers_default(postgres, given, used):
    store = store_at(f"{postgres.url}&options=-csynchronous_commit%3D{given}")
    async with owning(store):
        assert await store._writing.select("SHOW synchronous_commit") == [(used,)]


@pytest.mark.rule(4)
@pytest.mark.rule(18)
async def test_a_commit_with_a_second_action_in_flight_for_a_vm_is_undone_whole(postgres):
    first, second = (row(ACTIONS, key, vm="a", state="applying") for key in (1, 2))
    async with owning(store := store_at(postgres.url, lease=LONG)):
        await store.commit(Changes(put={ACTIONS: [first]}), 1)
        with pytest.raises(StoreError, match="one_action_in_flight_per_vm"):
            await store.commit(Changes(put={SETTINGS: [("half", "1")], ACTIONS: [second]}), 2)
        await store.commit(Changes(delete={ACTIONS: [1]}, put={ACTIONS: [second]}), 3)
        loaded = await store.load()
    assert (loaded[SETTINGS], loaded[ACTIONS]) == ([], [second])


async def test_an_older_format_is_upgraded_whole_or_not_at_all(postgres, monkeypatch):
    known, upgrade = schema.MIGRATIONS, "CREATE TABLE notes (user TEXT PRIMARY KEY) WITHOUT ROWID;"
    await create(postgres.url)
    monkeypatch.setattr(schema, "MIGRATIONS", [*known, upgrade + "SELECT broken;"])
    with pytest.raises(StoreError, match="broken"):
        await create(postgres.url)
    monkeypatch.setattr(schema, "MIGRATIONS", [*known, upgrade])
    assert (await client_at(postgres.url).snapshot()).format == len(known)
    await create(postgres.url)
    assert postgres.sql("SELECT format FROM vmplan.shards") == [(len(known) + 1,)]
    assert postgres.sql("SELECT actions.id, vm, epoch FROM actions, owner") == [(1, "a", 2)]

    monkeypatch.setattr(schema, "MIGRATIONS", known)
    with pytest.raises(InputError, match="a newer vmplan wrote it"):
        await create(postgres.url)


async def test_someone_elses_schema_is_left_as_it_was(postgres):
    postgres.sql("CREATE SCHEMA vmplan_default; CREATE TABLE notes AS SELECT 1")
    with pytest.raises(StoreError, match='schema "vmplan_default" already exists'):
        await create(postgres.url)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'vmplan_default'"
    assert postgres.sql(tables) == [("notes",)]


async def test_no_other_role_may_use_the_tables(postgres):
    await create(postgres.url)
    assert postgres.sql(
        "SELECT nspname, has_schema_privilege('public', oid, 'USAGE') FROM pg_namespace"
        " WHERE nspname ~ '^vmplan' ORDER BY 1"
    ) == [("vmplan", False), ("vmplan_default", False)]


async def test_an_encoding_that_cannot_hold_every_name_is_refused():
    with pytest.raises(InputError, match="its encoding is LATIN1"):
        await create(Database.create("ENCODING LATIN1 TEMPLATE template0").url)
    async with owning(
        store := store_at(Database.create("ENCODING SQL_ASCII TEMPLATE template0").url)
    ):
        await store.commit(setting("雲"), 1)
        assert keys((await store.load())[SETTINGS]) == ["雲"]


@pytest.mark.parametrize("standby", [False, True])
async def test_a_wrong_password_is_refused_at_once_and_shown_nowhere(postgres, caplog, standby):
    caplog.set_level("DEBUG")
    url = postgres.url.replace(postgres.password, "hunter2")
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        async with Executor.open(url, FakeDriver(), standby=standby):
            pass
    assert "hunter2" not in f"{caught.value} {caught.value.__context__} {caplog.text}"


async def test_requests_that_were_given_up_leave_no_session_waiting_in_the_server(postgres):
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    async with owning(store := store_at(postgres.url, lease=LONG)):
        with postgres.connect() as blocker:
            blocker.execute("BEGIN; UPDATE owner SET seen_at = 1")
            for _ in range(3):
                with pytest.raises(StoreError):
                    await store._writing.select("UPDATE owner SET seen_at = 2", timeout=0.2)
            await until(lambda: not postgres.sql(waiting))
        assert postgres.sql("SELECT seen_at FROM owner") == [(1,)]


async def test_a_server_clock_stepped_back_does_not_lengthen_a_dead_owners_lease(postgres):
    await create(postgres.url)
    postgres.sql(
        f"UPDATE owner SET lease = 0.2; UPDATE vmplan.shards SET leased_until = {CLOCK} + 3600"
    )
    with pytest.raises(DatabaseInUse, match=r"has 0\.2s to run"):
        await create(postgres.url)
    await until(lambda: postgres.sql(f"SELECT 1 FROM vmplan.shards WHERE leased_until < {CLOCK}"))
    await create(postgres.url)


@pytest.mark.rule(17)
async def test_a_server_clock_stepped_forward_does_not_end_a_lease_that_a_standby_saw(postgres):
    standby = store_at(postgres.url)
    async with owning(store_at(postgres.url, lease=LONG)):
        for _ in "before the step", "after it":
            with pytest.raises(DatabaseInUse, match="whose lease has"):
                await standby.acquire(0)
            postgres.sql("UPDATE vmplan.shards SET leased_until = leased_until - 3600")
    async with owning(standby) as owner:
        assert owner.epoch == 2
