"""Events in real databases: across restarts, copies, restores, shards and a failover."""

import asyncio
import time

import pytest

from tests.console.cloud import ask
from tests.runtime.test_events import numbers, read, work
from tests.stores.owner_process import LIMITS, Infrastructure
from tests.stores.raw_sql import sql
from tests.stores.test_failover import started
from vmplan import Action, EventsLost, Executor, InputError, Limits, Plan
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time


def opened(database, **options):
    return Executor.open(database, FakeDriver(), lease=1000, **options)


async def test_events_outlast_a_restart_with_a_stepped_clock_and_a_copy(
    location, tmp_path, monkeypatch
):
    async with opened(location) as executor:
        stream = executor.events()
        await work(executor, 400, "it's \\ 雲 %s")
        live = await read(stream)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 86400)
    async with opened(location) as executor:
        assert await read(executor.events(after=0)) == live
    copy = tmp_path / "copy.db"
    assert (await ask("copy", location, copy)).exit_code == 0
    async with opened(copy) as executor:
        resumed = executor.events(after=1200, origin=stream.origin)
        await work(executor, 1)
        events = await read(resumed)
    assert (events[:2], numbers(events)) == (live[1200:], list(range(1201, 1208)))


async def test_no_stream_resumes_across_a_restore_and_no_number_comes_again(location, tmp_path):
    async with opened(location) as executor:
        await work(executor, 1)
        backup = tmp_path / "old.db"
        assert (await ask("backup", backup, "--db", location)).exit_code == 0
        await work(executor, 1)
    for _ in "the first start", "the next":
        async with opened(backup) as executor:
            stream = executor.events()
            await executor.resume()
            await work(executor, 3)
            for after in 0, 5, 10:
                with pytest.raises(EventsLost, match="restore") as lost:
                    executor.events(after=after)
            assert min(numbers(await read(stream))) >= lost.value.oldest > 10**6


@pytest.mark.parametrize(
    "damage", ["UPDATE events SET cells = '[]'", "DELETE FROM events WHERE first_seq = 4"]
)
async def test_check_and_a_replay_find_damaged_events(tmp_path, damage):
    async with opened(path := tmp_path / "state.db") as executor:
        await work(executor, 1)
        await work(executor, 1)
    assert (await ask("check", "--db", path)).exit_code == 0
    sql(path, damage)
    assert "it is damaged" in (await ask("check", "--db", path)).output
    async with opened(path) as executor:
        with pytest.raises(InputError):
            await read(executor.events(after=0))


async def test_the_database_stays_flat(tmp_path):
    path, pages = tmp_path / "state.db", []
    async with opened(path, limits=Limits(history=300, events=900)) as executor:
        for _ in range(10):
            await work(executor, 300)
            pages += sql(path, "PRAGMA page_count")[0]
    assert pages[-1] <= 1.1 * pages[2]


@pytest.mark.postgres
async def test_each_shard_has_its_own_events(postgres):
    async with opened(postgres.url, shard="a") as a, opened(postgres.url, shard="b") as b:
        for name, shard in ("a", a), ("b", b):
            await shard.wait(
                await shard.submit(Plan([Action.deploy(name, host="h", cluster=name)]))
            )
        for name, shard in ("a", a), ("b", b):
            events = await read(shard.events(after=0))
            assert (numbers(events), events[0].vm) == ([1, 2, 3, 4, 5], name)
        with pytest.raises(EventsLost):
            b.events(after=3, origin=a.events().origin)


async def test_the_standby_of_a_killed_owner_replays_each_action_from_start_to_end(
    location, tmp_path
):
    async with started(location, tmp_path, lease=1, stop_at="waiting-in-apply") as owner:
        await owner.stops()
    driver = Infrastructure(tmp_path)
    async with Executor.open(
        location, driver, limits=LIMITS, tick=0.05, standby=True, lease=100
    ) as executor:
        live = executor.events()
        reading = asyncio.create_task(read_all(resumed := executor.events(after=0)))
        await executor.idle()
        resumed.close()
        events, own = await reading, await read(live)
    assert numbers(events) == list(range(1, len(events) + 1))
    assert 0 < len(own) < len(events)
    assert events[-len(own) :] == own
    done = [event.action.id for event in events if event.action and event.state == "done"]
    assert sorted(done) == sorted(driver.ids())


async def read_all(stream):
    return [event async for event in stream]
