"""Real processes and a real server come to grief. Nothing acknowledged is lost or runs twice."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

import pytest

from tests.stores.owner_process import LIMITS, Infrastructure
from tests.stores.postgres_rig import control, until
from vmplan import DatabaseInUse, Executor
from vmplan.stores.postgres import PostgresStore
from vmplan.stores.postgres_schema import CLOCK

pytestmark = pytest.mark.real_time


class Owner:
    def __init__(self, process):
        self.process = process
        self.lines = []

    async def listen(self):
        async for line in self.process.stdout:
            self.lines.append(line.decode().strip())

    def said(self, word):
        return [line for line in self.lines if line.startswith(word)]

    async def says(self, word, times=1):
        """Wait until it has said a word that many times more."""
        count = len(self.said(word)) + times
        await until(lambda: len(self.said(word)) >= count or self.process.returncode is not None)
        assert len(self.said(word)) >= count, self.lines[-5:]

    async def stops(self):
        peek = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
        await until(lambda: os.waitid(os.P_PID, self.process.pid, peek))

    async def end(self):
        self.process.stdin.close()
        assert await self.process.wait() == 0


@contextlib.asynccontextmanager
async def started(database, folder, **options):
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        Path(__file__).with_name("owner_process.py"),
        json.dumps({"database": database, "folder": str(folder), **options}),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    owner = Owner(process)
    listening = asyncio.create_task(owner.listen())
    try:
        yield owner
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        await process.wait()
        await listening


async def take_over(database, driver):
    """Finish the work as a standby. Returns the history."""
    async with Executor.open(
        database, driver, limits=LIMITS, tick=0.05, standby=True, lease=100
    ) as executor:
        await executor.idle()
        return await executor.history(limit=10**6)


def assert_each_ran_once(history, driver, *owners):
    lines = [line for owner in owners for line in owner.said("acknowledged")]
    acknowledged = {int(word) for line in lines for word in line.split()[1:]}
    ran = sorted(driver.ids())
    assert acknowledged
    assert acknowledged <= set(ran)
    assert ran == list(range(1, len(ran) + 1))
    assert len({vm for _, vm, _ in driver.lines()}) == len(ran)
    assert sorted((r.action.id, r.state) for r in history) == [(i, "done") for i in ran]


@pytest.mark.postgres
async def test_after_a_kill_the_standby_takes_over_at_its_first_try_past_the_lease(
    postgres, tmp_path
):
    """With `test_lease.py`'s bound on the time between tries, this bounds the failover."""
    driver, refused_at = Infrastructure(tmp_path), []

    class Watched(PostgresStore):
        async def acquire(self, now):
            ((began,),) = postgres.sql(f"SELECT {CLOCK}")
            try:
                return await super().acquire(now)
            except DatabaseInUse as error:
                if "whose lease" in str(error):
                    refused_at.append(began)
                raise

    async with started(postgres.url, tmp_path, lease=2, stop_at="waiting-in-apply") as owner:
        await owner.stops()
    assert owner.process.returncode == -signal.SIGKILL
    others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'vmplan'"
    await until(lambda: not postgres.sql(others))
    ((ends, now),) = postgres.sql(f"SELECT leased_until, {CLOCK} FROM vmplan.shards")
    history = await take_over(Watched(postgres.url, None, 100), driver)

    assert ends <= now + 2
    assert all(began < ends for began in refused_at)
    assert postgres.sql(f"SELECT {CLOCK}")[0][0] >= ends
    assert any(record.sends > 1 for record in history), "the kill fell between commit and effect"
    assert_each_ran_once(history, driver, owner)


@pytest.mark.postgres
@pytest.mark.rule(17)
@pytest.mark.parametrize(
    "place", ["before-commit", "after-commit", "waiting-in-apply", "holding-locks", "before-effect"]
)
async def test_an_owner_that_is_stopped_past_its_lease_does_nothing_when_resumed(
    postgres, tmp_path, place
):
    """Stopped within the driver's last step, it is too late for vmplan: the epoch fences it."""
    options = {
        "fenced": place == "before-effect",
        "tick": None if place == "after-commit" else 0.05,
    }
    driver = Infrastructure(tmp_path, options["fenced"])
    async with started(postgres.url, tmp_path, lease=1, stop_at=place, **options) as owner:
        await owner.stops()
        history = await take_over(postgres.url, driver)
        effects, rows = driver.lines(), postgres.sql("SELECT * FROM owner")
        os.kill(owner.process.pid, signal.SIGCONT)
        await owner.says("deposed")
        await owner.end()
    assert owner.said("deposed")[0].endswith("another process has taken it over")
    assert (driver.lines(), postgres.sql("SELECT * FROM owner")) == (effects, rows)
    assert bool(owner.said("fenced")) == options["fenced"]
    assert_each_ran_once(history, driver, owner)


@pytest.mark.postgres
async def test_the_owner_goes_on_when_postgresql_has_crashed_and_is_back(postgres, tmp_path):
    driver = Infrastructure(tmp_path)
    async with started(postgres.url, tmp_path, lease=1) as owner:
        for mode in "immediate", "fast":
            await owner.says("acknowledged", 3)
            await asyncio.to_thread(control, "stop", "--mode", mode)
            try:
                await owner.says("failed", 2)
                await asyncio.sleep(1 if mode == "immediate" else 0)  # Past the lease, or not.
            finally:
                await asyncio.to_thread(control, "start")
        await owner.says("acknowledged", 3)
        await owner.end()
    assert not owner.said("deposed")
    assert postgres.password not in "".join(owner.lines)
    postgres.end_leases()
    assert_each_ran_once(await take_over(postgres.url, driver), driver, owner)


@pytest.mark.postgres
async def test_a_standby_sits_out_a_restart_of_postgresql(postgres, tmp_path, caplog):
    caplog.set_level("INFO", "vmplan")
    driver = Infrastructure(tmp_path)
    async with started(postgres.url, tmp_path, lease=1000) as owner:
        await owner.says("acknowledged")
        standby = asyncio.create_task(take_over(postgres.url, driver))
        await until(lambda: "standing by" in caplog.text)
        await asyncio.to_thread(control, "stop", "--mode", "fast")
        try:
            await until(lambda: "the standby goes on trying" in caplog.text)
        finally:
            await asyncio.to_thread(control, "start")
        await owner.says("acknowledged")
        assert not standby.done()
        await owner.end()
    postgres.sql("UPDATE vmplan.shards SET leased_until = 0 WHERE epoch = 1")
    assert_each_ran_once(await standby, driver, owner)


@pytest.mark.rule(18)
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it limits another process's files")
async def test_a_sqlite_database_that_fills_up_loses_nothing_and_goes_on_when_there_is_room(
    tmp_path,
):
    driver, path = Infrastructure(tmp_path), str(tmp_path / "state.db")
    room = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with started(path, tmp_path) as owner:
        for last in False, True:
            await owner.says("acknowledged", 2)
            resource.prlimit(owner.process.pid, resource.RLIMIT_FSIZE, (300_000, room[1]))
            await owner.says("failed", 3)
            if not last:
                resource.prlimit(owner.process.pid, resource.RLIMIT_FSIZE, room)
    assert_each_ran_once(await take_over(path, driver), driver, owner)
