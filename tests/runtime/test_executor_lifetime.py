"""Entering and leaving the block, by every way out, and living in someone else's process."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import textwrap
import threading

import aiosqlite
import anyio
import pytest

from tests.runtime.executor_rig import (
    Accepting,
    Disk,
    Scripted,
    action_state,
    deploys,
    endings,
    executor_on,
    finish,
    hang,
    now,
    settle,
    vms,
)
from vmplan import Closed, Executor, Outcome
from vmplan.stores.sqlite import SqliteStore
from vmplan.testing import FakeDriver, MemoryStore


async def test_leaving_leaves_operations_running_and_no_task_behind():
    driver, store = FakeDriver(None), MemoryStore()
    async with executor_on(driver, store) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        await settle()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await finish(driver, "a")
    assert vms(driver.sent) == ["a"]
    async with executor_on(driver, store) as executor:
        assert action_state(await executor.wait_for("a")) == "done"


async def test_leaving_does_not_wait_for_a_probe_that_hangs():
    driver = Scripted(probes=hang)
    async with asyncio.timeout(3), executor_on(driver) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(2)
    assert vms(driver.probed) == ["a"]


class Stubborn(Scripted):
    """Its calls ignore cancellation until `over`, and its probes are honest."""

    def __init__(self):
        super().__init__(applies=self.persist, probes=self.look)
        self.over, self.done = asyncio.Event(), set()

    async def persist(self, action):
        while not self.over.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await self.over.wait()
        self.done.add(action.id)
        return Outcome.DONE

    async def look(self, action):
        return Outcome.DONE if action.id in self.done else Outcome.ABSENT


@pytest.mark.rule(16)
@pytest.mark.parametrize("full_for", [0, 100])
async def test_an_apply_that_ignores_cancellation_is_left_behind_and_not_sent_again(full_for):
    driver, disk = Stubborn(), Disk()
    async with executor_on(driver, disk, probe_timeout=5) as executor:
        await executor.submit(deploys(a="h1"))
        await settle()
        disk.full = True
        asyncio.get_running_loop().call_later(full_for, setattr, disk, "full", False)
    assert max(5, full_for) <= now() < max(5, full_for) + 2
    for _ in "before its deadline", "after it":
        async with executor_on(driver, disk) as executor:
            assert not await executor.report(1, Outcome.ABSENT)
            await asyncio.sleep(1000)
            assert action_state(said := executor.explain("a")) == "unknown"
            assert "ignored a cancellation" in said.actions[0].detail
    async with executor_on(driver, disk) as executor:
        driver.over.set()
        await asyncio.sleep(100)
        assert await endings(executor) == {"a": "done"}
    assert vms(driver.sent) == ["a"]


async def test_a_probe_that_ignores_cancellation_does_not_keep_the_database():
    stubborn, store = Stubborn(), MemoryStore()
    async with executor_on(Scripted(probes=stubborn.persist), store) as executor:
        await executor.submit(deploys(a="h1"))
        await asyncio.sleep(2)
    async with executor_on(driver := Scripted(probes=Outcome.ABSENT), store):
        await settle()
        assert vms(driver.sent) == ["a"]
    stubborn.over.set()


async def test_leaving_finishes_the_commit_in_hand_saves_results_and_refuses_queued_calls():
    driver, disk = FakeDriver(None), Disk(seconds=1)
    async with executor_on(driver, disk, tick=None) as executor:
        await executor.submit(deploys(a="h1", b="h1"))
        in_hand = asyncio.create_task(executor.submit(deploys(c="h2")))
        await finish(driver, "a")
        queued = asyncio.create_task(executor.submit(deploys(d="h3")))
        await settle()
    assert vms((await in_hand).accepted) == ["c"]
    with pytest.raises(Closed):
        await queued
    assert vms(driver.sent) == ["a", "c"]
    async with executor_on(Accepting(), disk) as executor:
        assert await endings(executor) == {"a": "done"}
        assert (await executor.submit(deploys(d="h3"))).accepted


@pytest.mark.parametrize(
    "error",
    [
        ValueError("mine"),
        ExceptionGroup("mine", [ValueError()]),
        StopAsyncIteration(),
        SystemExit(3),
        KeyboardInterrupt(),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_the_callers_exception_comes_out_as_itself(error):
    store = MemoryStore()
    with pytest.raises(type(error)) as caught:  # noqa: PT012
        async with executor_on(FakeDriver(None), store) as executor:
            await executor.submit(deploys(a="h1"))
            raise error
    assert caught.value is error
    async with executor_on(Accepting(), store) as executor:
        assert action_state(executor.explain("a")) == "applying"


@pytest.mark.parametrize("scope", [asyncio.timeout, anyio.fail_after])
@pytest.mark.parametrize(("seconds", "committed"), [(1, False), (3, True), (50, True)])
async def test_a_timeout_during_the_start_a_commit_or_a_wait_tears_no_commit(
    scope, seconds, committed
):
    disk = Disk(seconds=2)
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with contextlib.AsyncExitStack() as stack:
            if scope is asyncio.timeout:
                await stack.enter_async_context(scope(seconds))
            else:
                stack.enter_context(scope(seconds))
            executor = await stack.enter_async_context(executor_on(Accepting(), disk, tick=None))
            await executor.submit(deploys(a="h1", b="h2"))
            await executor.idle()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    async with executor_on(Accepting(), disk) as executor:
        assert executor.status().counts["actions_applying"] == 2 * committed


async def test_a_call_whose_caller_gives_up_still_takes_effect_whole():
    driver = FakeDriver()
    async with executor_on(driver, Disk(seconds=2)) as executor:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(executor.submit(deploys(a="h1", b="h2")), 1)
        await executor.idle()
    assert vms(driver.sent) == ["a", "b"]


async def test_a_standby_can_give_up():
    store = MemoryStore()
    async with executor_on(Accepting(), store) as executor:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5), Executor.open(store, Accepting(), standby=True):
                pass
        assert (await executor.submit(deploys(a="h1"))).accepted


def database_threads():
    """Those that outlive a grace: a connection's thread ends just after it answers `close`."""
    threads = [thread for thread in threading.enumerate() if "_connection_worker" in thread.name]
    for thread in threads:
        thread.join(10)
    return [thread for thread in threads if thread.is_alive()]


@pytest.mark.real_time
@pytest.mark.parametrize("insistent", [False, True], ids=["once", "again and again"])
async def test_a_cancellation_at_any_database_call_leaks_nothing(tmp_path, monkeypatch, insistent):
    execute, calls = aiosqlite.Connection._execute, itertools.count()

    def cancel():
        if task.cancel() and insistent:
            asyncio.get_running_loop().call_soon(cancel)

    async def counted(connection, *arguments, **keywords):
        if next(calls) == point:
            cancel()
        return await execute(connection, *arguments, **keywords)

    async def life(path):
        async with executor_on(driver, path, tick=None) as executor:
            await executor.wait(await executor.submit(deploys(a="h1", b="h2")))

    monkeypatch.setattr(aiosqlite.Connection, "_execute", counted)
    for point in itertools.count():
        driver, path, calls = FakeDriver(), tmp_path / f"{point}.db", itertools.count()
        task = asyncio.create_task(life(path))
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
            break
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert database_threads() == []
        async with executor_on(driver, path) as executor:
            await executor.idle()
            assert sorted(await endings(executor)) == sorted(vms(driver.sent)) in ([], ["a", "b"])
    assert point > 20


@pytest.mark.real_time
async def test_a_standby_takes_over_a_real_file(tmp_path):
    refused = asyncio.Event()

    class Watched(SqliteStore):
        async def acquire(self, now):
            try:
                return await super().acquire(now)
            finally:
                refused.set()

    async def stand_by():
        async with Executor.open(Watched(tmp_path / "db"), Accepting(), standby=True) as executor:
            return action_state(executor.explain("a"))

    async with Executor.open(tmp_path / "db", Accepting()) as executor:
        standby = asyncio.create_task(stand_by())
        await refused.wait()
        await executor.submit(deploys(a="h1"))
    assert await standby == "applying"


async def test_those_who_wait_are_told_of_the_close():
    async with executor_on(Accepting()) as executor:
        receipt = await executor.submit(deploys(a="h1"))
        waits = executor.idle(), executor.wait(receipt), executor.wait_for("a")
        waiters = asyncio.gather(*waits, anext(executor.events()), return_exceptions=True)
        await settle()
    assert [type(error) for error in await waiters] == [Closed] * 3 + [StopAsyncIteration]


async def test_every_call_after_the_close_is_refused_but_the_last_state_can_be_read():
    async with executor_on(Accepting()) as executor:
        receipt = await executor.submit(deploys(a="h1"))
    for call in (
        lambda: executor.submit(deploys(b="h2")),
        lambda: executor.report(1, Outcome.DONE),
        lambda: executor.approve(1),
        lambda: executor.cancel(1),
        lambda: executor.cancel_plan(1),
        lambda: executor.wait(receipt),
        lambda: executor.wait_for("a"),
        executor.tick,
        executor.idle,
        executor.pause,
        executor.resume,
        executor.history,
        executor.events,
    ):
        with pytest.raises(Closed, match="is closed"):
            await call()
    assert not executor.status().owner.alive
    assert action_state(executor.explain("a")) == "applying"


def run_python(script, folder):
    preamble = "import asyncio, logging, signal, sys, vmplan, vmplan.testing\n"
    done = subprocess.run(
        [sys.executable, "-c", preamble + textwrap.dedent(script)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_host_gets_no_console_library_no_signal_handler_and_no_logging_set_up(tmp_path):
    script = """
        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]

        async def main():
            before = handlers()
            async with vmplan.Executor.open("db", vmplan.testing.FakeDriver()) as executor:
                await executor.submit(vmplan.Plan([vmplan.Action.deploy("a", host="h1")]))
                await executor.idle()
                print(handlers() == before, {"rich", "click"} & set(sys.modules))
                for logger in logging.getLogger(), logging.getLogger("vmplan"):
                    print(logger.handlers, logging.getLevelName(logger.level))

        asyncio.run(main())
    """
    assert run_python(script, tmp_path) == "True set()\n[] WARNING\n[] NOTSET\n"


def test_the_interpreter_exits_when_the_loop_ends_under_a_busy_executor(tmp_path):
    script = """
        async def serve(started):
            async with vmplan.Executor.open("db", vmplan.testing.FakeDriver()) as executor:
                actions = [vmplan.Action.deploy(f"vm{i}", host="h1") for i in range(200)]
                await executor.submit(vmplan.Plan(actions))
                started.set()
                await asyncio.Event().wait()

        async def main():
            task = asyncio.create_task(serve(started := asyncio.Event()))
            await started.wait()

        for run in range(2):
            asyncio.run(main())
            print("ended")
    """
    assert run_python(script, tmp_path) == "ended\nended\n"


@pytest.mark.parametrize("step", ["opening", "failing to open", "closing"])
def test_a_loop_that_ends_waits_for_the_databases_thread(tmp_path, step):
    script = f"""
        import sqlite3, threading, time

        class Connection(sqlite3.Connection):
            def __init__(self, *arguments, **keywords):
                passing("opening")
                if {step!r} == "failing to open":
                    raise sqlite3.OperationalError("no")
                super().__init__(*arguments, **keywords)
                still_open.add(self)

            def close(self):
                super().close()
                still_open.remove(self)

        def passing(step):
            if step == {step!r}:
                reached.set()
                time.sleep(0.1)

        def dawdle(record):
            if not still_open and "close_and_stop" in record.getMessage():
                passing("closing")
            time.sleep(0.005)

        async def serve():
            try:
                async with vmplan.Executor.open("db", vmplan.testing.FakeDriver()):
                    pass
            except vmplan.StoreError:
                reached.set()

        async def main():
            task = asyncio.create_task(serve())
            while not reached.is_set():
                await asyncio.sleep(0)

        # The thread logs around each call, so this makes it slower than the loop.
        logging.getLogger("aiosqlite").setLevel(logging.DEBUG)
        logging.getLogger("aiosqlite").addFilter(dawdle)
        sqlite3.connect, reached, still_open = Connection, threading.Event(), set()
        asyncio.run(main())
        print("ended")
    """
    assert run_python(script, tmp_path) == "ended\n"


@pytest.mark.parametrize("lack", ["thread", "executor"])
def test_an_open_that_fails_for_want_of_threads_raises_its_own_error_and_ends(tmp_path, lack):
    script = f"""
        import threading

        def refuse(thread):
            raise OSError("no more threads")

        async def main():
            await asyncio.to_thread(int)
            if {lack!r} == "executor":
                await asyncio.get_running_loop().shutdown_default_executor()
            start, threading.Thread.start = threading.Thread.start, refuse
            try:
                async with vmplan.Executor.open("db", vmplan.testing.FakeDriver()):
                    pass
            except vmplan.StoreError as error:
                print(error)
            threading.Thread.start = start

        asyncio.run(main())
    """
    assert run_python(script, tmp_path) == "db: no more threads\n"
