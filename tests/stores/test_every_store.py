"""What the writer relies on, shown for each store."""

import math

import pytest

from tests.stores.postgres_rig import Database
from tests.stores.sample_rows import keys, owning, row
from vmplan import DatabaseInUse, StoreError
from vmplan.plan.recent import RECENT
from vmplan.state.persistence.tables import (
    ACTIONS,
    COMMANDS,
    EVENTS,
    HISTORY,
    LIVE_TABLES,
    SETTINGS,
    Changes,
    HistoryQuery,
)
from vmplan.stores.location import store_at
from vmplan.stores.memory import MemoryStore
from vmplan.stores.sqlite import SqliteStore
from vmplan.stores.store import Store

pytestmark = pytest.mark.real_time


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path):
    if request.param == "postgres":
        return store_at(Database.empty().url)
    return MemoryStore() if request.param == "memory" else SqliteStore(tmp_path / "db")


async def test_a_new_store_is_empty(store):
    assert isinstance(store, Store)
    async with owning(store):
        assert await store.load() == {table: [] for table in (*LIVE_TABLES, HISTORY, EVENTS)}
        assert await store.commands() == await store.history(HistoryQuery()) == []


async def test_the_next_owner_loads_what_was_committed_in_the_order_of_its_keys(store):
    rows = [row(ACTIONS, key) for key in (10, 2, 7)]
    async with owning(store):
        await store.commit(Changes(put={ACTIONS: rows, SETTINGS: [("b", "1"), ("a", "2")]}), 1)
    async with owning(store):
        loaded = await store.load()
    assert (loaded[ACTIONS], loaded[SETTINGS]) == (sorted(rows), [("a", "2"), ("b", "1")])


async def test_every_table_gives_back_what_it_was_given(store):
    rows = {table: [row(table)] for table in (*LIVE_TABLES, HISTORY, EVENTS)}
    async with owning(store):
        await store.commit(Changes(put=rows), 1)
        assert await store.load() == rows
        await store.commit(Changes(delete={t: keys(rows[t]) for t in rows}), 2)
        assert not any((await store.load()).values())


async def test_extreme_numbers_and_odd_keys_come_back_equal_and_in_order(store):
    numbers = [math.inf, -math.inf, 5e-324, 1.7976931348623157e308, 1798210852.1234567, 7]
    actions = [row(ACTIONS, i, deadline=number, sends=True) for i, number in enumerate(numbers)]
    settings = [(name, name) for name in ("a", "B", "_", "é", "a b", "😀", "null", "$$", '"')]
    async with owning(store):
        await store.commit(Changes(put={ACTIONS: actions, SETTINGS: settings * 2}), 1)
        loaded = await store.load()
    assert (loaded[ACTIONS], loaded[SETTINGS]) == (actions, sorted(settings))


async def test_a_commit_deletes_first_and_then_inserts_or_replaces(store):
    async with owning(store):
        await store.commit(Changes(put={SETTINGS: [("a", "1"), ("b", "1"), ("c", "1")]}), 1)
        put = [("b", "2"), ("c", "2"), ("d", "2")]
        await store.commit(Changes(delete={SETTINGS: ["a", "b", "none"]}, put={SETTINGS: put}), 2)
        assert (await store.load())[SETTINGS] == put


async def test_a_trim_reaches_the_rows_of_its_own_commit(store):
    async with owning(store):
        rows = [row(HISTORY, key) for key in (1, 2, 3)]
        await store.commit(Changes(put={HISTORY: rows}, trim={HISTORY: 2}), 1)
        assert keys(await store.history(HistoryQuery())) == [3]


async def test_a_load_takes_only_the_end_of_the_history(store):
    async with owning(store):
        await store.commit(Changes(put={HISTORY: [row(HISTORY, i) for i in range(RECENT + 5)]}), 1)
        assert keys((await store.load())[HISTORY]) == list(range(5, RECENT + 5))


async def test_the_history_is_filtered_and_comes_newest_first(store):
    rows = [
        row(HISTORY, 1, vm="a", plan=1, state="done"),
        row(HISTORY, 2, vm="b", plan=1, state="error", host="h2", source="h1"),
        row(HISTORY, 3, vm="a", plan=2, state="error", host="h2"),
    ]
    async with owning(store):
        await store.commit(Changes(put={HISTORY: rows}), 1)
        for query, expected in [
            ({"limit": 2}, [3, 2]),
            ({"vm": "a"}, [3, 1]),
            ({"vm": "%"}, []),
            ({"vm": "a' OR '1"}, []),
            ({"host": "h1"}, [2, 1]),
            ({"plan": 1, "state": "error"}, [2]),
            ({"state": "done", "limit": 1}, [1]),
        ]:
            assert keys(await store.history(HistoryQuery(**query))) == expected, query


async def test_events_are_read_by_a_range_of_keys_and_a_load_takes_the_last(store):
    rows = [row(EVENTS, key) for key in (3, 4, 9, 12)]
    async with owning(store):
        await store.commit(Changes(put={EVENTS: rows}, trim={EVENTS: 3}), 1)
        assert await store.events(0, 11) == await store.events(3, 9) == rows[1:3]
        assert await store.events(12, 20) == []
        assert (await store.load())[EVENTS] == rows[3:]


async def test_commands_come_oldest_first_until_they_are_answered(store):
    queued = [(key, "pause", "{}", 0.5, None) for key in (1, 2, 3)]
    async with owning(store):
        await store.commit(Changes(put={COMMANDS: queued}), 1)
        await store.commit(Changes(put={COMMANDS: [(1, "pause", "{}", 0.5, "{}")]}), 2)
        assert await store.commands() == queued[1:]


@pytest.mark.rule(17)
async def test_there_is_one_owner_at_a_time_and_each_has_a_new_epoch(store):
    async with owning(store) as first:
        with pytest.raises(DatabaseInUse, match="in use"):
            await store.acquire(1)
        await store.commit(Changes(put={SETTINGS: [("a", "1")]}), 1)
    async with owning(store) as second:
        assert (first.epoch, second.epoch) == (1, 2)


@pytest.mark.rule(17)
async def test_only_the_owner_commits(store):
    for _ in "before", "after":
        await store.release()
        with pytest.raises(StoreError, match="is not open"):
            await store.commit(Changes(put={SETTINGS: [("a", "1")]}), 1)
        async with owning(store):
            assert (await store.load())[SETTINGS] == []


async def test_a_commit_of_thousands_of_rows_is_read_back_whole_and_in_order(store):
    rows = [row(ACTIONS, key, deadline=math.inf if key == 4000 else 1.5) for key in range(1, 4502)]
    async with owning(store):
        await store.commit(Changes(put={ACTIONS: rows}), 1)
        assert list((await store.load())[ACTIONS]) == rows
        await store.commit(Changes(delete={ACTIONS: keys(rows)}), 2)
        assert list((await store.load())[ACTIONS]) == []
