"""After a restore, no VM is terminated or stopped on the backup's word alone."""

import asyncio
import contextlib

import pytest

from tests.runtime.small_cloud import cloud, host, sent, until, vm, where
from vmplan import Action, Application, Conflict, Plan
from vmplan.state.commands.vms import Adopt
from vmplan.state.persistence import staleness
from vmplan.state.persistence.tables import COMMANDS, SETTINGS
from vmplan.testing import FakeDriver, MemoryStore


async def mark(store):
    await store.acquire(0)
    await store.commit(staleness.restored(await store.load(), [], 0), 0)
    await store.release()


@contextlib.asynccontextmanager
async def restored(driver):
    """In the backup `old` is released, `timed` has 50 s left, and `doomed` has a terminate."""
    store, running = MemoryStore(), {"h1": [vm("old"), vm("timed", ttl=50), vm("doomed")]}
    async with cloud(FakeDriver(), {"h1": 8, "h2": 8}, running=running, store=store) as c:
        await c.pause()
        await c.release(["old"])
        await c.submit(Plan([Action.terminate("doomed", host="h1")]))
    await mark(store)
    async with cloud(driver, store=store):
        await until(100)  # The second start knows it too.
    async with cloud(driver, store=store) as c:
        yield c


def open_action(controller, name):
    return controller.explain(name).actions[0].action.id


async def refusal(controller):
    with pytest.raises(Conflict, match="the database was restored") as raised:
        await controller.resume()
    assert controller.status().paused
    return [line.split(";")[0].strip() for line in str(raised.value).splitlines()[1:-1]]


@pytest.mark.parametrize("adopt", ["by a program", "by name", "by its size"])
async def test_resume_refuses_until_each_vm_is_kept_or_released(adopt):
    async with restored(driver := FakeDriver()) as c:
        doomed = open_action(c, "doomed")
        assert await refusal(c) == [
            "released in the backup: old",
            "past their ttl: timed",
            f"open in the backup: #{doomed} terminate doomed",
        ]
        if adopt == "by a program":
            await c.adopt([vm("old")], host="h2")
        else:
            names, described = (["old"], []) if adopt == "by name" else ([], [vm("old")])
            await c._execute(Adopt("h2", names, described))
        await c.update([vm("timed")])
        assert len(await refusal(c)) == 1
        await c.cancel(doomed)
        await c.resume()
        await asyncio.sleep(500)
        assert (sent(driver), where(c, "old")) == ([], ("running", "h2"))
        assert sorted(c.vms()) == ["doomed", "old", "timed"]


@pytest.mark.parametrize("force", [False, True])
async def test_a_release_or_force_confirms_the_ends(force):
    async with restored(FakeDriver()) as c:
        if not force:
            await c.release(["old", "timed", "doomed"])
        await c.resume(force=force)
        await c.idle()
        assert not c.vms()


async def test_neither_a_cancel_nor_an_inventory_gets_a_release_past_the_check():
    async with restored(FakeDriver()) as c:
        await c.cancel(open_action(c, "old"))
        assert (await refusal(c))[0] == "released in the backup: old"
        await asyncio.sleep(5)
        await c.sync([host("h1"), host("h2")], running={"h1": [], "h2": [vm("old")]}, age=0)
        assert where(c, "old")[1] == "h2"
        assert (await refusal(c))[0] == "released in the backup: old"


async def test_a_deadline_waits_for_the_end_of_the_pause():
    async with restored(FakeDriver()) as c:
        await c.request([vm("late", 100, deadline=1)])
        await asyncio.sleep(10)
        assert "late" in c.vms()
        await c.resume(force=True)
        assert "late" not in c.vms()


def test_the_destructive_commands_that_are_queued_in_a_backup_are_dropped():
    kinds = "release", "request", "remove_application", "stop", "reboot", "fence", "drain"
    queued = [(number, kind, "{}", 0, None) for number, kind in enumerate(kinds)]
    answered = staleness.restored({SETTINGS: []}, queued, 0).put[COMMANDS]
    assert {*kinds} - {row[1] for row in answered} == {"request", "drain"}


@pytest.mark.parametrize(("call", "operation"), [("stop", "poweroff"), ("reboot", "reboot")])
async def test_resume_refuses_an_old_stop_or_reboot(call, operation):
    async with cloud(
        FakeDriver(), {"h1": 8}, running={"h1": [vm("a")]}, store=(store := MemoryStore())
    ) as c:
        await c.pause()
        await getattr(c, call)(["a"])
    await mark(store)
    async with cloud(driver := FakeDriver(), store=store) as c:
        assert await refusal(c) == [f"open in the backup: #1 {operation} a"]
        await c.cancel(1)
        await c.resume()
        await c.idle()
        assert sent(driver) == []


@pytest.mark.parametrize("by", ["adding it", "adopting its VM"])
async def test_an_application_that_was_being_removed_can_be_kept(by):
    application, member = Application("job"), vm("a", application="job")
    async with cloud(FakeDriver(), {"h1": 8}, store=(store := MemoryStore())) as c:
        await c.add_application(application)
        await c.adopt([member], host="h1")
        await c.pause()
        await c.remove_application("job")
    await mark(store)
    async with cloud(FakeDriver(), store=store) as c:
        await (
            c.add_application(application) if by == "adding it" else c.adopt([member], host="h1")
        )
    async with cloud(FakeDriver(), store=store) as c:
        await c.request([vm("b", application="job")])
        await c.resume(force=True)
        await c.idle()
        assert sorted(c.vms()) == (["b"] if by == "adding it" else ["a", "b"])
