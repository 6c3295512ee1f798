"""Request, adopt and release at every stage of a VM's life, and across a restart."""

import asyncio
import itertools

import pytest

from tests.runtime.small_cloud import books, cloud, now, sent, settle, until, vm, where
from vmplan import Action, Executor, Host, InputError, Limits, Plan, Window
from vmplan.testing import FakeDriver, MemoryStore

A = vm("a", 4)
HOSTS = {"h1": 8, "h2": 8}
LIMITS = Limits(manual=["default"], timeout=50, max_duration=50)
SETTINGS = {"tick": None, "limits": LIMITS, "window": Window(age=0.0001)}
STAGES = {
    "waiting": ("waiting", None),
    "backing off": ("waiting", None),
    "queued": ("starting", "h1"),
    "proposed": ("starting", "h1"),
    "in flight": ("starting", "h1"),
    "timed out": ("unknown", "h1"),
    "running": ("running", "h1"),
    "off": ("off", "h1"),
    "migrating": ("running", "h1"),
    "proposed to move": ("running", "h1"),
    "proposed to end": ("running", "h1"),
}
UNSENT = ["waiting", "backing off", "queued", "proposed"]
SENT = [stage for stage in STAGES if stage not in UNSENT]


async def reach(stage, c, driver):
    """Bring A to a stage, where it stays until `go_on`."""
    move = Action.migrate("a", source="h1", host="h2")
    await c.request([A])
    if stage == "proposed":
        await c.submit(Plan([Action.deploy("a", host="h1")], optimizes="default"))
    elif stage == "queued":
        await c.pause()
    if stage != "waiting":
        await settle()
        await c.tick()
    await settle()
    if stage == "backing off":
        driver.finish("a", error="no image")
    elif stage == "timed out":
        await asyncio.sleep(60)
        await c.tick()
    elif stage in SENT[2:]:
        driver.finish("a")
        await settle()
    if stage == "off":
        await c.submit(Plan([Action.poweroff("a", host="h1")]))
        await settle()
        driver.finish("a")
    elif stage == "migrating":
        await c.submit(Plan([move]))
    elif stage == "proposed to move":
        await c.submit(Plan([move], optimizes="default"))
    elif stage == "proposed to end":
        await c.submit(Plan([Action.terminate("a", host="h1")], optimizes="default"))
    await settle()
    assert where(c, "a") == STAGES[stage]


async def go_on(c, driver, error=None):
    """Let everything finish. Returns what is sent from now on."""
    before, driver.seconds = len(driver.sent), 0
    if "a" in driver.running:
        driver.finish("a", error=error)
    await c.resume()
    await asyncio.sleep(1)
    await c.tick()
    await settle()
    await c.idle()
    return sent(driver)[before:]


def snapshot(c):
    return c.explain("a"), books(c, "h1"), books(c, "h2")


@pytest.mark.parametrize("stage", STAGES)
async def test_asking_again_changes_nothing_and_asking_differently_is_an_error(stage):
    async with cloud(driver := FakeDriver(None), HOSTS, **SETTINGS) as c:
        await reach(stage, c, driver)
        before = snapshot(c)
        await c.request([A, A])
        with pytest.raises(InputError, match="VM a is known already"):
            await c.request([vm("a", 5)])
        with pytest.raises(InputError, match="VM a is known already"):
            await c.adopt([vm("a", 5)], host="h1")
        assert snapshot(c) == before


@pytest.mark.parametrize("target", HOSTS)
@pytest.mark.parametrize("stage", UNSENT)
async def test_adopting_a_vm_that_was_not_sent_calls_off_its_deploy(stage, target):
    async with cloud(driver := FakeDriver(None), HOSTS, **SETTINGS) as c:
        await reach(stage, c, driver)
        await c.adopt([A], host=target)
        await c.adopt([A], host=target)
        assert await go_on(c, driver) == []
        assert where(c, "a") == ("running", target)
        assert [books(c, name) for name in HOSTS] == [(4 * (name == target), 0) for name in HOSTS]


@pytest.mark.parametrize("stage", SENT)
async def test_a_vm_that_was_sent_is_adopted_only_where_it_may_be(stage):
    async with cloud(driver := FakeDriver(None), {**HOSTS, "h3": 8}, **SETTINGS) as c:
        await reach(stage, c, driver)
        before = snapshot(c)
        await c.adopt([A], host="h1")
        with pytest.raises(InputError, match=r"VM a is \w+ on h1, not on h3"):
            await c.adopt([vm("other"), A], host="h3")
        assert (snapshot(c), books(c, "h3")) == (before, (0, 0))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("stage", STAGES)
async def test_a_released_vm_ends_up_gone_and_is_terminated_only_if_it_ran(stage, restart):
    driver, store = FakeDriver(None), MemoryStore()

    async def check(c):
        await go_on(c, driver)
        host = "h2" if stage == "migrating" else "h1"
        assert sent(driver)[before:] == [f"terminate a {host}"] * (stage in SENT)
        assert (await c.wait_for("a")).state == "gone"
        assert books(c, "h1") == books(c, "h2") == (0, 0)

    async with cloud(driver, HOSTS, store=store, **SETTINGS) as c:
        await reach(stage, c, driver)
        before = len(driver.sent)
        await c.release(["a", "a"])
        await c.release(["a", "never known"])
        await settle()
        if not restart:
            await check(c)
    if restart:
        async with cloud(driver, store=store, **SETTINGS) as c:
            await check(c)


@pytest.mark.parametrize("stage", ["in flight", "timed out"])
async def test_a_released_vm_whose_deploy_then_fails_is_neither_retried_nor_terminated(stage):
    async with cloud(driver := FakeDriver(None), HOSTS, **SETTINGS) as c:
        await reach(stage, c, driver)
        await c.release(["a"])
        assert books(c, "h1") == (0, 4)
        assert await go_on(c, driver, error="no image") == []
        assert (where(c, "a"), books(c, "h1")) == (("gone", None), (0, 0))


@pytest.mark.parametrize("stage", STAGES)
async def test_a_restart_keeps_the_accounts_and_sends_nothing_twice(stage):
    driver, store = FakeDriver(None), MemoryStore()
    async with cloud(driver, HOSTS, store=store, **SETTINGS) as c:
        await reach(stage, c, driver)
        before = snapshot(c)
    async with cloud(driver, store=store, **SETTINGS) as c:
        if stage != "waiting":
            assert snapshot(c) == before
        await go_on(c, driver)
        assert len({action.id for action in driver.sent}) == len(driver.sent)
        assert where(c, "a") == {
            "proposed": ("starting", "h1"),
            "off": ("off", "h1"),
            "migrating": ("running", "h2"),
            "backing off": ("running", "h2"),
        }.get(stage, ("running", "h1"))


async def test_an_id_can_be_used_again_only_once_its_vm_is_gone():
    async with cloud(FakeDriver(5), HOSTS, running={"h1": [A]}) as c:
        await c.release(["a"])
        for again in c.request([A]), c.adopt([A], host="h1"):
            with pytest.raises(InputError, match="VM a is being released"):
                await again
        await c.wait_for("a")
        await c.request([vm("a", 7)])
        await c.idle()
        assert books(c, "h1") == (7, 0)


@pytest.mark.parametrize("operation", ["deploy", "terminate"])
async def test_failures_back_off_up_to_the_retry_time(operation):
    driver = FakeDriver(failing={"a": "no image"})
    async with cloud(driver, HOSTS, window=Window(retry=10)) as c:
        if operation == "deploy":
            await c.request([A])
        else:
            await c.adopt([A], host="h1")
            await c.release(["a"])
        await until(40)
        times = [record.sent_at for record in reversed(await c.history())]
        assert [b - a for a, b in itertools.pairwise(times)] == [1, 2, 4, 8, 10, 10]
        assert "no image" in str(c.explain("a"))
        assert books(c, "h1") == (4 * (operation == "terminate"), 0)
        driver.failing.clear()
        assert (await c.wait_for("a")).state == ("running" if operation == "deploy" else "gone")
        assert now() == 45


async def test_a_vm_that_backs_off_holds_neither_room_nor_a_slot():
    async with cloud(FakeDriver(failing={"bad": "no image"}), {"h1": 8}) as c:
        await c.request([vm("bad", 8), vm("good", 8)])
        await settle()
        assert where(c, "good") == ("running", "h1")


async def test_a_cancelled_deploy_waits_the_retry_time_even_across_a_restart():
    driver, settings = FakeDriver(), {"store": MemoryStore(), "window": Window(retry=30)}
    async with cloud(driver, HOSTS, **settings) as c:
        await c.pause()
        await c.request([A])
        await settle()
        await c.cancel(c.explain("a").actions[0].action.id)
    async with cloud(driver, **settings) as c:
        await c.resume()
        assert (await c.wait_for("a")).state == "running"
        assert now() == pytest.approx(30, abs=1)


async def test_wait_for_answers_when_the_vm_rests_or_its_outcome_is_unknown():
    driver = FakeDriver(5, slow={"hangs": None})
    async with cloud(driver, HOSTS, limits=Limits(max_duration=300)) as c:
        await c.request([vm("a", 8), vm("hangs", 8), vm("late", 8)])
        late = asyncio.create_task(c.wait_for("late"))
        assert ((await c.wait_for("a")).state, now()) == ("running", 5)
        assert ((await c.wait_for("hangs")).outcome_unknown, now()) == (True, 300)
        assert not late.done()
        await c.release(["late"])
        assert (await late).state == "gone"


async def test_events_tell_each_step_of_a_vms_life():
    async with cloud(driver := FakeDriver(failing={"a": "no image"}), HOSTS) as c:
        events = c.events()
        await c.request([A])
        await settle()
        driver.failing.clear()
        await c.wait_for("a")
        await c.wait(await c.submit(Plan([Action.migrate("a", source="h2", host="h1")])))
        await c.release(["a"])
        await c.idle()
    life = [event async for event in events if event.kind == "vm"]
    assert [(event.state, event.host) for event in life] == [
        ("waiting", None),
        ("starting", "h1"),
        ("waiting", None),
        ("starting", "h2"),
        ("running", "h2"),
        ("running", "h1"),
        ("gone", "h1"),
    ]
    assert "no image" in life[2].detail


@pytest.mark.real_time
async def test_hosts_and_waiting_vms_keep_their_details_in_sqlite(tmp_path):
    h1 = Host("h1", {"cpu": 0.5}, labels={"rack": "r1"}, cluster="lab", overcommit={"cpu": 3})
    waiting = [vm("z"), vm("y"), vm("x", priority=1), vm("w", cluster="lab")]
    async with cloud(driver := FakeDriver(), store=tmp_path / "db") as c:
        await c.add_hosts([h1])
        await c.request(waiting)
    async with cloud(driver, {"h2": 8}, store=tmp_path / "db") as c:
        await c.request(waiting)
        await c.idle()
        assert c.host("h1").host == h1
        assert sent(driver) == ["deploy x h2", "deploy z h2", "deploy y h2"]


async def test_an_executor_refuses_a_controllers_database():
    async with cloud(driver := FakeDriver(), HOSTS, store=(store := MemoryStore())):
        pass
    with pytest.raises(InputError, match=r"the memory store: .* open it with Controller"):
        async with Executor.open(store, driver):
            pass
    async with cloud(driver, store=store) as c:
        assert books(c, "h1") == (0, 0)


async def test_a_controller_takes_an_executors_database_only_once_its_actions_are_settled():
    driver, store = FakeDriver(5), MemoryStore()
    async with Executor.open(store, driver, clock=now) as executor:
        await executor.submit(Plan([Action.deploy("old", host="h1")]))
        await settle()
    with pytest.raises(InputError, match="let an Executor settle them first"):
        async with cloud(driver, store=store):
            pass
    async with Executor.open(store, driver, clock=now) as executor:
        await executor.idle()
    async with cloud(driver, HOSTS, store=store) as c:
        await c.request([A])
        await c.idle()
    assert [action.id for action in driver.sent] == [1, 2]


async def test_a_released_vm_whose_deploy_turns_out_absent_is_gone_without_waiting_for_a_slot():
    store = MemoryStore()
    async with cloud(driver := FakeDriver(None), HOSTS, store=store, **SETTINGS) as c:
        await reach("in flight", c, driver)
        await c.release(["a"])
        await c.pause()
    async with cloud(FakeDriver(), store=store, **SETTINGS) as c:
        await settle()
        assert (where(c, "a"), books(c, "h1")) == (("gone", None), (0, 0))


@pytest.mark.parametrize("stage", STAGES)
async def test_only_a_vm_that_was_not_sent_is_withdrawn(stage):
    async with cloud(driver := FakeDriver(None), HOSTS, **SETTINGS) as c:
        await reach(stage, c, driver)
        before = snapshot(c)
        await c.withdraw(["a", "unknown"])
        if stage in UNSENT:
            assert (await go_on(c, driver), list(c.vms())) == ([], [])
        else:
            assert snapshot(c) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [(vm("a", 5), "its size during"), (vm("a", 4, application="other"), "its application")],
)
async def test_an_update_that_is_refused_changes_none_of_its_vms(change, message):
    async with cloud(driver := FakeDriver(None), HOSTS, **SETTINGS) as c:
        await reach("in flight", c, driver)
        await c.adopt([vm("b", 1)], host="h2")
        with pytest.raises(InputError, match=f"VM a cannot change {message}"):
            await c.update([vm("b", 2), change])
        assert (books(c, "h1"), books(c, "h2")) == ((0, 4), (1, 0))
