"""What commands tell the operator: what is at stake before they run, and what they have done."""

import pytest

from tests.runtime.small_cloud import cloud, vm
from tests.state.console_table import tell
from tests.state.test_commands import CASES, busy_cloud, stored
from vmplan import Action, Application, Facts, Limits, Operation, Plan
from vmplan.state.commands.hosts import Decommission, Fence
from vmplan.state.commands.images import Prefetch
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Reboot, Start, Stop
from vmplan.state.commands.plans import Abort, Resolve, Submit
from vmplan.state.commands.tenants import RemoveApplication
from vmplan.state.commands.vms import Release
from vmplan.state.persistence.command_rows import expires_at
from vmplan.state.persistence.rows import dump
from vmplan.testing import FakeDriver


@pytest.fixture
async def controller():
    """#1 has stopped `off`, and #2 deploys `slow`. `side` is beside `web`, and `huge` waits."""
    driver = FakeDriver(slow={"slow": 200}, operations=list(Operation), can_abort=True)
    running = {"h1": [vm("web"), vm("side", beside=["web"]), vm("off")]}
    async with cloud(driver, {"h1": 4, "h2": 8, "spare": 0.5}, running=running) as c:
        await c.add_application(Application("app"))
        await c.adopt([vm("job", application="app", on_lost="forget")], host="h2")
        await c.wait(await c.stop(["off"]))
        await c.request([vm("huge", 99), vm("slow", pin="h2")])
        await c.tick()
        yield c


async def test_harm_names_what_is_lost_and_is_empty_when_nothing_is(controller):
    plan = Plan([Action.terminate("web", host="h1"), Action.poweroff("job", host="h2")])
    ended = "terminated for good, and {} disks stay only if the driver keeps them"
    for command, harm in [
        (Release(["web", "huge", "slow"]), f"web and slow are {ended.format('their')}"),
        (Release(["huge", "unknown"]), ""),
        (RemoveApplication("app"), f"job is {ended.format('its')}"),
        (Stop(["web", "off", "huge"]), "web is powered off"),
        (Stop(["off"]), ""),
        (Reboot(["web", "side", "job"]), "web, side and job are rebooted"),
        (Start(["web", "off"]), ""),
        (Fence("h1"), "Nothing has reported h1 as unreachable"),
        (Fence("h1"), "side and web start on other hosts, and run twice if h1 is still up; off st"),
        (Fence("h2"), "slow stays down, since no other host could take it; job is forgotten"),
        (Fence("spare"), ""),
        (Decommission("spare", False), "spare is forgotten"),
        (Decommission("h1", True), "side and web start on other hosts"),
        (Resolve(2, "failed"), "slow is started again, and runs twice if this one did start"),
        (Resolve(1, "failed"), ""),
        (Abort(2), "#2 deploy slow on h2 is asked to stop. If it does, what it has done"),
        (Abort(2), "if it is too late for that, it goes on to its end"),
        (Abort(1), ""),
        (Submit(plan), f"web is {ended.format('its')}; job is powered off"),
        (Submit(Plan([Action.resume("off", host="h1")])), ""),
    ]:
        found = command.harm(controller._writer.state)
        assert (harm in found, bool(found)) == (True, bool(harm)), (command, found)


async def test_a_paused_guest_is_at_stake_too_and_may_be_forced_off(controller):
    await controller.observe("web", "paused")
    forced = "web is paused, so it may be forced off, and lose what is in its memory"
    off = "is powered off, perhaps by force if it does not shut down"
    for command, harm in [
        (Stop(["web", "side"]), f"side {off}; {forced}"),
        (Submit(Plan([Action.poweroff("web", host="h1")])), forced),
        (Release(["web"]), "web is terminated"),
        (Fence("h1"), "web start on other hosts"),
        (Reboot(["web"]), ""),
    ]:
        found = command.harm(controller._writer.state)
        assert (harm in found, bool(found)) == (True, bool(harm)), (command, found)
    await controller.pause()
    await controller.start(["web"])
    assert Stop(["web"]).harm(controller._writer.state) == f"web {off}"


@pytest.mark.parametrize("command", [Fence("h1"), Decommission("h1", True)])
@pytest.mark.parametrize(
    ("vms", "harm", "restarted"),
    [
        ([vm("a", pin="h1"), vm("b")], "a stays down, since no other host could take it; b st", 1),
        ([vm("local"), vm("b", 5)], "b and local stay down, since no other host could take", 0),
        ([vm("a", 4)], "a stays down until another host has room", 0),
        ([vm("a", 2), vm("b", 2)], "a and b may stay down", 1),
        ([vm("a", 2), vm("b")], "a and b start on other hosts", 2),
    ],
)
async def test_a_fence_promises_only_the_restarts_that_follow(command, vms, harm, restarted):
    async with cloud(FakeDriver(), {"h1": 8, "h2": 4}, running={"h1": vms, "h2": [vm("x")]}) as c:
        await c.record_facts({"local": Facts(hosts=["h1"])})
        assert harm in command.harm(controller_state := c._writer.state)
        await tell(c, command)
        await c.idle()
        assert len(controller_state.inventory.hosts["h2"].residents) == 1 + restarted


async def test_a_fence_does_not_promise_to_restart_a_vm_that_has_an_action_in_flight():
    running = {"h1": [vm("a"), vm("b")]}
    limits = Limits(per_host=2)
    async with cloud(FakeDriver(None), {"h1": 8, "h2": 8}, running=running, limits=limits) as c:
        await c.move("a")
        await c.submit(Plan([Action.terminate("b", host="h1")]))
        harm = Fence("h1").harm(c._writer.state)
        assert ("a is being migrated" in harm, "b is forgotten" in harm) == (True, True)


async def test_starting_a_parked_vm_points_to_retry(controller):
    await controller.fence("h1")
    assert "`vmplan retry` queues it again" in await tell(controller, Start(["off"]))


async def test_releasing_a_vm_that_has_lost_its_host_is_a_loss(controller):
    await controller.fence("h1")
    assert "off has run before" in Release(["off"]).harm(controller._writer.state)


async def test_harm_changes_nothing_and_every_harmful_command_but_abort_expires():
    async with busy_cloud() as (controller, store):
        before = await stored(controller, store)
        harmful = [command for command, _, _ in CASES if command.harm(controller._writer.state)]
        assert await stored(controller, store) == before
    rows = [(1, command.kind, dump(command.to_arguments()), 0, None) for command in harmful]
    assert {row[1] for row in rows if expires_at(row) is None} == {"abort"}


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        (Stop(["web", "off"]), "web is to be powered off (#3)\noff is already off"),
        (Stop(["huge"]), "huge is not powered off: cannot poweroff a VM that is waiting"),
        (Start(["web", "side"]), "web and side are already running"),
        (Start(["huge"]), "huge is already waiting for a host, to start there"),
        (Move("web"), "web is to move from h1 to h2 (#3, #4); side goes along"),
        (Move("web", "h1"), "web is already on h1"),
        (Resize("web", {"memory": 1}), "web already has 1 MiB memory"),
        (Resize("huge", {"memory": 98}), "huge is to start with 98 MiB memory"),
        (
            Resize("off", {"memory": 3}),
            "off is to go from 1 MiB memory to 3 MiB memory (#4); "
            "h1 lacks the room, so first it is to move from h1 to h2 (#3)",
        ),
    ],
)
async def test_a_call_on_vms_is_answered_in_plain_words(controller, command, answer):
    assert await tell(controller, command) == answer


async def test_an_answer_says_when_its_action_will_not_be_sent(controller):
    await controller.pause()
    for command in Reboot(["web"]), Prefetch("debian"):
        assert "dispatch is paused" in await tell(controller, command)
