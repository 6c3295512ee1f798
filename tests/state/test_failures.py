"""A failure shows for as long as it matters, in the status and in `explain` alike."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, host, now, settle, vm
from vmplan import Action, Executor, Limits, Operation, Plan, Tuning
from vmplan.testing import FakeDriver, MemoryStore

HOSTS = {"h1": 8, "h2": 8}
CALLS = {
    "stop": lambda c: c.stop(["a"]),
    "start": lambda c: c.start(["a"]),
    "reboot": lambda c: c.reboot(["a"]),
    "move": lambda c: c.move("a", to="h2"),
    "resize": lambda c: c.resize("a", {"memory": 2}),
    "snapshot": lambda c: c.perform("a", "snapshot"),
}


def able(seconds=1, **options):
    return FakeDriver(seconds, operations=[*Operation, "snapshot"], can_abort=True, **options)


def listed(controller):
    return [str(record.action.operation) for record in controller.status().recent_failures]


async def do(controller, driver, call, *, fails=False):
    driver.failing = {"a": "the disk is local"} if fails else {}
    await controller.wait(await CALLS[call](controller))


@pytest.mark.parametrize("call", CALLS)
async def test_a_failed_call_shows_also_after_a_restart_until_it_succeeds(call):
    driver, store = able(), MemoryStore()
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}, store=store) as c:
        if call == "start":
            await do(c, driver, "stop")
        await do(c, driver, call, fails=True)
    async with cloud(driver, store=store) as c:
        explained = c.explain("a")
        assert c.status().recent_failures == [explained.failure]
        assert str(explained).count("the disk is local") == 1
        await do(c, driver, call)
        assert (listed(c), c.explain("a").failure, c.explain("a").causes) == ([], None, [])


@pytest.mark.parametrize(
    ("failed", "then", "stays"),
    [
        ("resize", "reboot", True),
        ("snapshot", "move", True),
        ("stop", "reboot", True),
        ("stop", "move", True),
        ("move", "resize", True),
        ("reboot", "stop", False),
    ],
)
async def test_another_success_clears_only_what_it_makes_good(failed, then, stays):
    driver = able(0)
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        await do(c, driver, failed, fails=True)
        await do(c, driver, then)
        assert (bool(listed(c)), "the disk is local" in str(c.explain("a"))) == (stays, stays)


async def test_a_call_that_is_cancelled_with_a_failure_does_not_hide_it():
    async with cloud(able(failing={"a": "no"}), HOSTS, running={"h1": [vm("a")]}) as c:
        await c.stop(["a"])
        await c.wait(await c.start(["a"]))
        assert c.explain("a").causes == ["#1 poweroff a on h1 failed 0s ago: no"]


async def test_a_failed_start_clears_when_the_vm_is_seen_to_run_and_not_when_it_is_seen_off():
    driver = able()
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        await do(c, driver, "stop")
        await do(c, driver, "start", fails=True)
        for seen, failures in ("off", ["resume"]), ("running", []), ("off", []):
            await asyncio.sleep(1)
            await c.observe("a", seen)
            assert listed(c) == failures


@pytest.mark.parametrize("end", ["release", "adopt", "retry", "request anew"])
async def test_a_parked_vms_failure_stays_until_the_vm_runs_or_is_gone(end):
    driver = able(failing={"a": "no image"})
    async with cloud(driver, HOSTS, tuning=Tuning(attempts=1)) as c:
        await c.request([vm("a")])
        await asyncio.sleep(1000)
        assert (listed(c), str(c.explain("a")).count("no image")) == (["deploy"], 1)
        driver.failing = {}
        if end == "adopt":
            await c.adopt([vm("a")], host="h1")
        else:
            await (c.retry if end == "retry" else c.release)(["a"])
        if end == "request anew":
            await c.request([vm("a", 99)])
        await c.idle()
        assert listed(c) == []


async def test_a_released_vm_keeps_only_a_failed_terminate():
    driver = able()
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        await do(c, driver, "resize", fails=True)
        await c.release(["a"])
        assert listed(c) == []
        await asyncio.sleep(100)
        assert listed(c) == ["terminate"]
        await c.fence("h1")
        assert listed(c) == []


@pytest.mark.parametrize("end", ["prefetch", "inventory", "decommission"])
async def test_a_failed_download_clears_when_the_image_arrives_or_the_host_is_gone(end):
    driver = able(failing={("new", "h1"): "disk full"})
    async with cloud(driver, HOSTS) as c:
        await c.wait(await c.prefetch("new"))
        assert listed(c) == ["prefetch"]
        driver.failing = {}
        await asyncio.sleep(1)
        if end == "prefetch":
            await c.wait(await c.prefetch("new"))
        elif end == "inventory":
            await c.sync([host("h1", images=["new"]), host("h2")], age=0)
        else:
            await c.decommission("h1")
        assert listed(c) == []


async def test_a_failed_fence_clears_when_its_host_answers_again():
    driver, hosts = able(failing={"h1": "no BMC"}), [host(f"h{i}") for i in range(1, 5)]
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}, fence_after=10) as c:
        for _ in range(4):
            await c.sync(hosts, unreachable={"h1": "silent"}, age=0)
            await asyncio.sleep(4)
        assert listed(c) == ["fence"]
        await c.sync(hosts, age=0)
        assert listed(c) == []


async def test_a_drain_has_its_failures_with_their_next_tries_until_it_is_called_off():
    driver, running = able(failing={"a": "no"}), {"h1": [vm("a")]}
    async with cloud(driver, HOSTS, running=running, tuning=Tuning(attempts=2)) as c:
        await c.drain("h1")
        await asyncio.sleep(1.5)
        [failure] = c.drain_status("h1").failures
        assert (failure.record.detail, failure.retry_at > now()) == ("no", True)
        assert c.status().draining == [c.drain_status("h1")]
        await asyncio.sleep(100)
        assert [each.retry_at for each in c.drain_status("h1").failures] == [None]
        await c.undrain("h1")
        assert (listed(c), c.drain_status("h1").failures) == ([], [])


async def test_a_drain_has_the_failure_of_a_vm_that_was_to_make_way():
    running = {"h1": [vm("a", 8)], "h2": [vm("b", 4)]}
    async with cloud(able(failing={"b": "no"}), HOSTS | {"h3": 4}, running=running) as c:
        await c.drain("h1")
        await asyncio.sleep(1.5)
        [failure] = c.drain_status("h1").failures
        assert c.status().recent_failures == [failure.record] == [c.explain("b").failure]
        await c.undrain("h1")
        assert listed(c) == []


async def test_an_executors_failure_clears_with_a_success_and_is_forgotten_with_its_history():
    driver = able(failing={"a": "no", "b": "no", "x": "no"})
    async with Executor.open(":memory:", driver, limits=Limits(history=5)) as executor:
        repeated = [Action.deploy("a", host="h1"), Action.prefetch("x", host="h1")]
        await executor.wait(await executor.submit(Plan([*repeated, Action.resume("b", host="h1")])))
        assert len(listed(executor)) == 3
        driver.failing = {}
        await executor.wait(await executor.submit(Plan(repeated)))
        assert listed(executor) == ["resume"]
        await executor.submit(Plan([Action.deploy(f"v{i}", host="h1") for i in range(5)]))
        await executor.idle()
        assert (listed(executor), executor._writer.state.ledger.recent.since_failure) == ([], {})


@pytest.mark.parametrize("movable", [True, False])
@pytest.mark.parametrize("action", [None, "held", "in flight"])
async def test_explain_names_a_dead_host_once_for_every_vm_on_it(movable, action):
    async with cloud(able(None), HOSTS, running={"h1": [vm("a", movable=movable)]}) as c:
        if action == "in flight":
            await c.reboot(["a"])
        await c.sync([host("h1"), host("h2")], unreachable={"h1": "ssh timed out"})
        if action == "held":
            await c.reboot(["a"])
        await settle()
        explained = c.explain("a")
        assert str(explained).count("h1 is unreachable: ssh timed out") == 1
        assert ("unreachable", "h1") in [(each.kind, each.host) for each in explained.reasons]


async def test_explain_names_the_dead_target_of_a_move():
    async with cloud(able(None), HOSTS, running={"h1": [vm("a")]}) as c:
        await c.move("a")
        await c.sync([host("h1")])
        assert "h2 is missing from the inventory" in c.explain("a").causes


async def test_an_error_after_an_abort_is_no_failure_but_is_explained_in_the_drivers_words():
    async def too_late(action):
        pass

    driver = able(None)
    driver.abort = too_late
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        await c.reboot(["a"])
        await c.abort(1)
        await settle()
        driver.finish("a", error="the guest did not reboot")
        await c.idle()
        assert (listed(c), c.explain("a").failure) == ([], None)
        assert c.explain("a").causes == [
            "#1 reboot a on h1 was stopped or failed 0s ago: aborted: the guest did not reboot"
        ]


async def test_a_failed_start_is_called_a_start_and_names_its_host_once():
    driver = able()
    async with cloud(driver, HOSTS, running={"h1": [vm("a")]}) as c:
        await do(c, driver, "stop")
        driver.failing = {"a": "h1: no disk"}
        await c.wait(await c.start(["a"]))
        assert c.explain("a").causes == ["#2 start a on h1 failed 0s ago: no disk"]
        (failure,) = c.status().recent_failures
        assert (failure.action.operation, failure.detail) == ("resume", "h1: no disk")


async def test_a_vm_that_was_being_stopped_at_a_fence_says_why_it_is_not_restarted():
    async with cloud(able(None), HOSTS, running={"h1": [vm("a")]}) as c:
        await c.stop(["a"])
        await c.fence("h1")
        assert c.explain("a").summary == (
            "parked: it was running on h1, which was fenced; "
            "it was being stopped, so it is not restarted"
        )
