"""Each command, by both fronts: as a call on the controller, and through the commands table."""

import contextlib
import json
import uuid

import pytest

from tests.runtime.small_cloud import host, settle, vm
from vmplan import (
    Action,
    Application,
    Controller,
    Gang,
    Group,
    InputError,
    Limits,
    Operation,
    Outcome,
    Plan,
    Queue,
    Quota,
    TaskGroup,
)
from vmplan.state.commands.amendments import Amend
from vmplan.state.commands.base import ConsoleCommand
from vmplan.state.commands.hosts import (
    AddHosts,
    Cordon,
    Decommission,
    Drain,
    Fence,
    Readmit,
    Undrain,
)
from vmplan.state.commands.images import Prefetch
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Perform, Reboot, Start, Stop
from vmplan.state.commands.plans import (
    Abort,
    Approve,
    Cancel,
    CancelPlan,
    Pause,
    Rebalance,
    Resolve,
    Resume,
    Submit,
)
from vmplan.state.commands.queue import WithdrawQueued
from vmplan.state.commands.retries import Retry
from vmplan.state.commands.tenants import AddApplications, Configure, RemoveApplication
from vmplan.state.commands.vms import Adopt, Release, Request
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import COMMANDS, Changes
from vmplan.testing import FakeDriver, MemoryStore

HOST = host("h9", labels={"rack": "r1"}, overcommit={"memory": 2}, images=["debian"], max_images=2)
RULED = vm(" new ", groups=[Group.apart("g")], requires={"rack": ["1", "2"]}, data={" Key": [0]})
PLAN = Plan([Action.poweroff("c", host="h2", name="off", data={"force": False})])
FETCH = Plan([Action.prefetch("debian", host="h2")], optimizes="default")
GANG = Application("job", gang=Gang(task_groups=[TaskGroup("w", 2, {"memory": 1})]))
QUEUES, QUOTAS = [Queue("ci", maximum={"memory": 4})], [Quota(user="*", applications=3)]

# A command, the kind and the keys under which every version stores it, and the same call in Python.
CASES = [
    (AddHosts([HOST]), "add_hosts hosts", lambda c: c.add_hosts([HOST])),
    (Readmit(["gone"]), "readmit hosts", None),
    (Cordon("h1"), "cordon host", lambda c: c.cordon("h1")),
    (Cordon("h1", ["h2"]), "cordon host others", None),
    (Undrain("closed", ["h2"]), "undrain host others", None),
    (Drain("h2"), "drain host", lambda c: c.drain("h2")),
    (Drain("h2", ["h1"]), "drain host others", lambda c: c.drain(["h2", "h1"])),
    (Undrain("closed"), "undrain host", lambda c: c.undrain("closed")),
    (Fence("h1"), "fence host", lambda c: c.fence("h1")),
    (Decommission("closed", False), "decommission host fenced", lambda c: c.decommission("closed")),
    (Request([RULED]), "request vms", lambda c: c.request([RULED])),
    (
        Adopt("h2", [], [RULED]),
        "adopt host vms described",
        lambda c: c.adopt([RULED], host="h2"),
    ),
    (Adopt(None, ["c"], [], homes={"c": "h1"}), "adopt host vms described homes", None),
    (Adopt("h2", ["c"], [], power="off"), "adopt host vms described power", None),
    (Fence("h1", force=True), "fence host force", None),
    (Release(["a", "c"]), "release vms", lambda c: c.release(["a", "c"])),
    (Stop(["c"]), "stop vms", lambda c: c.stop(["c"])),
    (Start(["a"]), "start vms", lambda c: c.start(["a"])),
    (Reboot(["c"]), "reboot vms", lambda c: c.reboot(["c"])),
    (Move("c", "h1"), "move vm to", lambda c: c.move("c", "h1")),
    (Resize("c", {"memory": 2}), "resize vm resources", lambda c: c.resize("c", {"memory": 2})),
    (
        Perform(["c"], "snapshot", {"name": "x"}),
        "perform vms operation data",
        lambda c: c.perform("c", "snapshot", {"name": "x"}),
    ),
    (Amend(["c"], {"pin": "h2"}), "set vms changes", lambda c: c.update([vm("c", pin="h2")])),
    (Amend(["c"], {}, ["pin"]), "set vms changes unset", None),
    (Retry(["bad"]), "retry vms", lambda c: c.retry(["bad"])),
    (
        Configure(QUEUES, QUOTAS),
        "configure queues quotas",
        lambda c: c.configure(queues=QUEUES, quotas=QUOTAS),
    ),
    (Configure(None, QUOTAS), "configure queues quotas", lambda c: c.configure(quotas=QUOTAS)),
    (AddApplications([GANG]), "add_applications applications", lambda c: c.add_application(GANG)),
    (
        RemoveApplication("app"),
        "remove_application application",
        lambda c: c.remove_application("app"),
    ),
    (Submit(PLAN), "apply actions optimizes", lambda c: c.submit(PLAN)),
    (Submit(FETCH), "apply actions optimizes", lambda c: c.submit(FETCH)),
    (Submit(PLAN, rebalancing=True), "apply actions optimizes rebalancing", None),
    (Submit(PLAN, True, [{"gpu": [1]}]), "apply actions optimizes rebalancing allocations", None),
    (Approve(3), "approve plan", lambda c: c.approve(3)),
    (CancelPlan(3), "cancel_plan plan", lambda c: c.cancel_plan(3)),
    (Cancel(3), "cancel action", lambda c: c.cancel(3)),
    (Abort(2), "abort action", lambda c: c.abort(2)),
    (Abort(3), "abort action", lambda c: c.abort(3)),
    (Prefetch("debian"), "prefetch image", lambda c: c.prefetch("debian")),
    (Prefetch("debian", ["h2"]), "prefetch image hosts", lambda c: c.prefetch("debian", ["h2"])),
    (
        Resolve(2, "done"),
        "resolve action outcome",
        lambda c: c.report(2, Outcome.DONE, "resolved by an operator"),
    ),
    (Pause(None), "pause cluster", lambda c: c.pause()),
    (Resume("west"), "resume cluster", lambda c: c.resume("west")),
    (Rebalance("default"), "rebalance cluster", None),
    (WithdrawQueued(), "withdraw", None),
]


@contextlib.asynccontextmanager
async def busy_cloud():
    """#1 has failed, #2 is in flight, and #3 awaits approval in plan 3. The clock stands still."""
    store, able = MemoryStore(), {"operations": [*Operation, "snapshot"], "can_abort": True}
    driver = FakeDriver(None, slow={"bad": 0}, failing={"bad": "no disk"}, **able)
    hosts = dict.fromkeys(["h1", "h2", "closed", "gone"], 8)
    running = {"h1": [vm("a"), vm("b")], "h2": [vm("c"), vm("bad")]}
    limits = Limits(manual=["default"])
    async with Controller.open(store, driver, limits=limits, tick=None, clock=lambda: 100) as c:
        await c.add_hosts(host(name, size) for name, size in hosts.items())
        for name, vms in running.items():
            await c.adopt(vms, host=name)
        await c.add_application(Application("app"))
        await c.cordon("closed")
        await c.decommission("gone")
        await c.pause("west")
        await c.release(["bad"])
        await settle()
        await c.submit(Plan([Action.poweroff("a", host="h1")]))
        await c.submit(Plan([Action.migrate("b", source="h1", host="h2")], optimizes="default"))
        yield c, store


async def through_the_table(controller, store, command):
    """Queue a command as the console does, and return the controller's answer."""
    row = 1, command.kind, dump(command.to_arguments()), 0, None
    await store.commit(Changes(put={COMMANDS: [row]}), 0)
    await controller.tick()
    return json.loads(store._tables[COMMANDS][1][-1])


async def stored(controller, store):
    await controller.tick()
    await settle()
    return await store.load()


def test_every_command_of_the_console_has_a_case():
    assert {type(command) for command, _, _ in CASES} == set(ConsoleCommand.by_kind.values())


@pytest.mark.parametrize(
    ("command", "form"), [pytest.param(c, form, id=c.kind) for c, form, _ in CASES]
)
def test_a_command_is_stored_under_its_fixed_names_and_reads_back_equal(command, form):
    arguments = json.loads(dump(command.to_arguments()))
    assert [command.kind, *arguments] == form.split()
    decoded = ConsoleCommand.by_kind[command.kind].from_arguments(arguments)
    # Equality leaves out an action's data.
    assert (decoded, dump(decoded.to_arguments())) == (command, dump(arguments))


@pytest.mark.parametrize(
    ("command", "call"), [pytest.param(c, call, id=c.kind) for c, _, call in CASES if call]
)
async def test_a_command_has_the_same_effect_by_both_fronts(command, call, monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=1))  # One origin for both databases.
    async with busy_cloud() as (controller, store):
        before = await stored(controller, store)
        await call(controller)
        by_call = await stored(controller, store)
    async with busy_cloud() as (controller, store):
        await stored(controller, store)
        assert (await through_the_table(controller, store, command))["ok"]
        by_table = await stored(controller, store)
    assert by_table == by_call != before


@pytest.mark.parametrize(
    ("command", "call", "error"),
    [
        (Release(["a", "x"]), lambda c: c.release(["x"]), "unknown VM 'x'"),
        (Retry(["x"]), lambda c: c.retry(["x"]), "unknown VM 'x'"),
        (Decommission("x", False), lambda c: c.decommission("x"), "unknown host 'x'"),
        (RemoveApplication("x"), lambda c: c.remove_application("x"), "unknown application 'x'"),
        (Resume("x"), lambda c: c.resume("x"), "unknown cluster 'x'"),
    ],
)
async def test_the_console_reports_an_unknown_name_that_python_passes_over(command, call, error):
    async with busy_cloud() as (controller, store):
        before = await stored(controller, store)
        assert error in (await through_the_table(controller, store, command))["error"]
        await call(controller)
        assert await stored(controller, store) == before


async def test_only_an_operator_overrules_the_record_of_where_a_vm_is():
    async with busy_cloud() as (controller, store):
        with pytest.raises(InputError, match="VM c is running on h2, not on h1"):
            await controller.adopt([vm("c")], host="h1")
        await through_the_table(controller, store, Adopt("h1", [], [vm("c")]))
        assert controller.explain("c").host == "h1"


async def test_neither_front_adopts_a_vm_on_a_fenced_host_which_would_start_it_twice():
    async with busy_cloud() as (controller, store):
        await controller.fence("closed")
        with pytest.raises(InputError, match="closed is fenced"):
            await controller.adopt([vm("new")], host="closed")
        answer = await through_the_table(controller, store, Adopt("closed", [], [vm("new")]))
        assert "closed is fenced" in answer["error"]
        assert controller.vm("new") is None


def test_an_older_owner_is_sent_no_optional_field_that_is_not_set():
    plain, ruled = Request([vm("a"), RULED]).to_arguments()["vms"]
    assert ("data" in plain, ruled["data"]) == (False, RULED.data)
    (action,) = Submit(Plan([Action.deploy("a", host="h1")])).to_arguments()["actions"]
    assert action.keys().isdisjoint({"data", "spec", "facts", "epoch", "image", "evict"})
    plain, bounded = AddHosts([host("h1"), HOST]).to_arguments()["hosts"]
    assert ("max_images" in plain, bounded["max_images"]) == (False, 2)


@pytest.mark.parametrize(
    ("vms", "error"),
    [
        ([{"id": 7, "resources": {"cpu": 1}}], "vms[0]: a VM's id must be a string, not 7"),
        ([{"id": "a", "resources": {"cpu": 1}, "priority": 1.5}], "vms[0]: VM a: priority must be"),
        ([{"id": "a", "resources": {"cpu": 1}, "movable": "no"}], "vms[0]: VM a: movable must be"),
        ([{"id": "a"}], "vms[0].resources: it is missing"),
        ([{"id": 7, "hue": 1}], "vms[0]: this version knows no field 'hue'"),
        (["a"], "vms[0]: it must be an object, not 'a'"),
        (7, "vms must be a list, not 7"),
        ([{"id": "a", "resources": {"cpu": -1}}], "vms[0]: VM a: resources.cpu must be zero or"),
        (
            [{"id": "a", "resources": {"cpu": 1}, "groups": [{"name": "g", "hue": 1}]}],
            "vms[0].groups[0]: this version knows no field 'hue'",
        ),
    ],
)
def test_arguments_that_cannot_be_read_are_named_by_their_path(vms, error):
    with pytest.raises(InputError) as raised:
        Request.from_arguments({"vms": vms})
    assert str(raised.value).startswith(error)


def test_two_commands_cannot_share_a_kind():
    with pytest.raises(TypeError, match="Copied has the same kind as Cordon"):
        type("Copied", (Cordon,), {"kind": Cordon.kind})
