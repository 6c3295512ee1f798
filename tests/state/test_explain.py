import asyncio

import pytest

from vmplan import VM, Action, Controller, Executor, Host, InputError, Limits, Plan, Window
from vmplan.testing import FakeDriver


def move(vm, source, host, **options):
    return Action.migrate(vm, source=source, host=host, **options)


@pytest.mark.parametrize(
    ("limits", "action", "reasons"),
    [
        (Limits(), Action.deploy("b", host="h1"), ["h1 is busy with a (#1 migrate, 30s)"]),
        (Limits(per_cluster=1), move("b", "h3", "h4"), ["cluster default is at its cap of 1"]),
        (
            Limits(per_host=2, migrations_in=1),
            move("b", "h3", "h2"),
            ["migrations into h2 are at their cap: a (#1 migrate, 30s)"],
        ),
        (
            Limits(per_host=2, migrations_out=1),
            move("b", "h1", "h3"),
            ["migrations out of h1 are at their cap: a (#1 migrate, 30s)"],
        ),
        (Limits(), move("b", "h3", "h4", after=["a"]), ["follows #1 migrate a h1 -> h2"]),
        (
            Limits(per_cluster=1),
            move("b", "h3", "h1"),
            ["h1 is busy with a (#1 migrate, 30s)", "cluster default is at its cap of 1"],
        ),
    ],
)
async def test_an_unsent_action_names_all_that_holds_it_back(limits, action, reasons):
    async with Executor.open(":memory:", FakeDriver(None), limits=limits) as executor:
        receipt = await executor.submit(Plan([move("a", "h1", "h2"), action]))
        await asyncio.sleep(30)
        text = str(executor.explain("b"))
    assert text == f"b: {receipt.accepted[1]} has waited 30s: " + "\n  ".join(reasons)


async def test_a_kept_slot_names_the_migration_that_it_is_kept_for():
    driver = FakeDriver(None, slow={"a": 61})
    async with Executor.open(":memory:", driver) as executor:
        busy = [Action.deploy("a", host="h1"), Action.deploy("b", host="h2")]
        await executor.submit(Plan([*busy, move("m", "h1", "h2"), Action.deploy("c", host="h1")]))
        await executor.wait_for("a")
        assert executor.explain("c").summary.endswith("h1 keeps its slot for #3 migrate m h1 -> h2")
        assert executor.status().saturated[0].kept_for.vm == "m"


async def test_a_driver_that_raised_leaves_an_outcome_shown_as_unknown():
    class Broken:
        async def apply(self, action):
            raise ConnectionResetError("by peer")

    async with Executor.open(":memory:", Broken()) as executor:
        await executor.submit(Plan([Action.deploy("a", host="h1"), move("a", "h1", "h2")]))
        await asyncio.sleep(10)
        found = executor.explain("a")
        assert [record.action.vm for record in executor.status().unknown] == ["a"]
    assert (found.outcome_unknown, found.state) == (True, None)
    assert found.causes == [
        "apply raised ConnectionResetError: by peer",
        "it times out in 4m50s",
        "then #2 migrate a h1 -> h2",
    ]


async def test_a_vm_without_room_is_told_the_nearest_miss_and_each_shortfall():
    async with Controller.open(":memory:", FakeDriver()) as controller:
        await controller.add_hosts(
            [
                Host("small", {"cpu": 2, "memory": 64}),
                Host("near", {"cpu": 8, "memory": 30}),
                Host("other", {"cpu": 8, "memory": 64}, cluster="west"),
            ]
        )
        await controller.request([VM("a", {"cpu": 4, "memory": 32}, cluster="default")])
        await controller.idle()
        assert str(controller.explain("a")).splitlines() == [
            "a: no host has room; the nearest, near, lacks 2 MiB memory",
            "  needs 4 cpu: too little is free on 1 of 3 hosts",
            "  needs 32 MiB memory: too little is free on 1 of 3 hosts",
            "  1 of 3 hosts: it belongs in cluster default",
        ]


async def test_a_vm_that_ended_long_ago_is_left_to_the_history(monkeypatch):
    for module in "plan.recent", "state.queries.explain":
        monkeypatch.setattr(f"vmplan.{module}.RECENT", 2)
    async with Controller.open(":memory:", FakeDriver()) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 1})])
        for name in "ab":
            await controller.request([VM(name, {"cpu": 1}, ttl=1)])
            await asyncio.sleep(10)
        assert controller.explain("b").state == "gone"
        with pytest.raises(InputError, match=r"the last 2 actions .* `history\(vm='a'\)`"):
            controller.explain("a")
        assert len(await controller.history(vm="a")) == 2


async def test_a_vm_is_explained_at_each_step_of_its_life():
    driver = FakeDriver(5, failing={"a": "no such image"})
    async with Controller.open(":memory:", driver, window=Window(age=10)) as controller:

        async def after(seconds):
            await asyncio.sleep(seconds)
            found = controller.explain("a")
            return found.state, found.summary

        with pytest.raises(InputError, match="unknown VM 'a'"):
            controller.explain("a")
        await controller.request([VM("a", {"cpu": 1})])
        assert await after(0) == ("waiting", "there are no hosts")
        await controller.add_hosts([Host("h1", {"cpu": 1})])
        assert await after(1) == ("waiting", "waits for the next cycle")
        assert await after(11) == ("starting", "#1 deploy a on h1 has been applying for 2s")
        assert await after(3.2) == (
            "waiting",
            "is tried again in 1s: #1 deploy a on h1 ended in error: no such image",
        )
        driver.failing.clear()
        assert await after(10) == ("running", "running on h1")
        await controller.release(["a"])
        assert await after(6) == (
            "gone",
            "gone; its last action, #3 terminate a on h1, ended in done",
        )


@pytest.mark.parametrize(
    ("rule", "ending"),
    [
        ({"cluster": "Prod"}, "cluster Prod (no host has that, but there is prod)"),
        ({"cluster": "prd"}, "cluster prd (no host has that, but there is prod)"),
        ({"cluster": "lab"}, "cluster lab"),
        ({"requires": {"Rack": "r1"}}, "Rack=r1 (no host has a label Rack, but there is rack)"),
        ({"requires": {"rack": "R1"}}, "rack=R1 (no host has that, but there is r1)"),
        ({"requires": {"rack": "r2"}}, "rack=r2"),
        ({"requires": {"disk": "ssd"}}, "disk=ssd"),
    ],
)
async def test_a_cluster_or_a_label_that_is_probably_misspelt_is_pointed_out(rule, ending):
    async with Controller.open(":memory:", FakeDriver()) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 8}, cluster="prod", labels={"rack": "r1"})])
        await controller.request([VM("a", {"cpu": 1}, **rule)])
        assert controller.explain("a").summary.endswith(ending)
