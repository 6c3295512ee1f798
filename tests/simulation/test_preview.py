import asyncio

import pytest

from vmplan import VM, Action, Controller, Host, InputError, Limits, Plan, Tuning
from vmplan.console.drain_view import preview_verdict
from vmplan.simulation import clock
from vmplan.simulation.preview import forecast, preview_drain
from vmplan.stores.memory import MemoryStore
from vmplan.testing import FakeDriver

A, B, C = (VM(name, {"cpu": 2}) for name in "abc")


def foreseen(prepare, driver=None, seconds=None, host="h1", **settings):
    """The forecast for what `prepare` leaves of three hosts, with a, b and c on h1."""

    async def run():
        store = MemoryStore()
        async with Controller.open(
            store, driver or FakeDriver(None), clock=lambda: 1e9 + clock.now(), **settings
        ) as controller:
            await controller.add_hosts([Host(f"h{i}", {"cpu": 8}) for i in (1, 2, 3)])
            await controller.adopt([A, B, C], host="h1")
            await prepare(controller)
            return await store.load(), 1e9 + clock.now()

    rows, now = clock.run_virtual(run())
    return forecast(rows, [], host, now, seconds)


async def nothing(controller):
    pass


def times(preview):
    return [(move.vm, round(move.start), round(move.end)) for move in preview.moves]


@pytest.mark.parametrize("per_host", [1, 2, 3])
@pytest.mark.parametrize("policy", ["spread", "pack"])
def test_the_forecast_is_what_the_drain_then_does(per_host, policy):
    settings = {"limits": Limits(per_host=per_host), "policy": policy}
    driver, took = FakeDriver(30), []

    async def drain(controller):
        await controller.drain("h1")
        await controller.idle()
        took.append(clock.now())

    preview = foreseen(nothing, seconds=30, **settings)
    foreseen(drain, driver, **settings)
    assert [(m.vm, m.host) for m in preview.moves] == [(a.vm, a.host) for a in driver.sent]
    assert (preview.ok, [preview.seconds]) == (True, took)


def test_the_vms_whose_ttl_runs_out_before_their_move_are_counted():
    async def jobs(controller):
        await controller.adopt([VM(name, {"cpu": 1}, ttl=30) for name in "xy"], host="h1")
        await controller.adopt([VM("elsewhere", {"cpu": 1}, ttl=30)], host="h2")

    slow, quick = foreseen(jobs), foreseen(jobs, seconds=1)
    assert (sorted(move.vm for move in slow.moves), slow.ended) == (["a", "b", "c"], ["x", "y"])
    assert preview_verdict(slow).plain.endswith("; 2 VMs would end without moving")
    assert "a guess" in slow.notes[0]
    assert "with quicker migrations" in slow.notes[1]
    assert (len(quick.moves), quick.ended, len(quick.notes)) == (5, [], 1)


def test_a_migration_takes_the_median_of_the_history():
    async def history(controller):
        await controller.submit(Plan([Action.migrate(v, source="h1", host="h2") for v in "abc"]))
        await controller.idle()

    preview = foreseen(history, FakeDriver(20, slow={"a": 200, "b": 7}), host="h2")
    assert preview.seconds == 60
    assert preview.notes == ["a migration takes 20s: the median of the last 3"]


@pytest.mark.parametrize(("age", "end"), [(20, 40), (100, 60)])
def test_a_move_in_flight_holds_its_slot_for_the_rest_of_its_time(age, end):
    async def moving(controller):
        await controller.submit(Plan([Action.migrate("c", source="h1", host="h2")]))
        await asyncio.sleep(age)

    preview = foreseen(moving)
    assert times(preview) == [("c", -age, end), ("a", end, end + 60), ("b", end + 60, end + 120)]


def test_a_move_that_outlasts_its_deadline_is_awaited():
    preview = foreseen(nothing, seconds=400, limits=Limits(per_host=3))
    assert (preview.ok, preview.seconds) == (True, 400)


def test_every_vm_that_stays_is_named_with_its_reason():
    async def trouble(controller):
        await controller.adopt([VM("fixed", {"cpu": 1}, pin="h1")], host="h1")
        await controller.submit(Plan([Action.poweroff("a", host="h1")]))
        await asyncio.sleep(400)

    preview = foreseen(trouble, limits=Limits(max_duration=300))
    assert (preview.ok, preview.seconds) == (False, 120)
    lost, fixed = preview.blockers
    assert (lost.vm, fixed.vm) == ("a", "fixed")
    assert "is unknown; see `vmplan resolve`" in lost.reason
    assert "pinned" in fixed.reason


def test_a_blocked_drain_ends_although_a_reservation_is_renewed_for_ever():
    async def crowd(controller):
        for host in "h1", "h2", "h3":
            await controller.adopt([VM(f"on-{host}", {"cpu": 1}, pin=host)], host=host)
        await controller.request([VM("big", {"cpu": 8})])
        await asyncio.sleep(5)

    preview = foreseen(crowd, tuning=Tuning(reserve_after=0))
    assert [blocker.vm for blocker in preview.blockers] == ["on-h1"]


def test_a_vm_that_only_makes_way_is_among_the_moves():
    async def tight(controller):
        await controller.release(["a", "b", "c"])
        await controller.idle()
        for vm, cpu, host in ("big", 6, "h1"), ("x", 4, "h2"), ("y", 4, "h3"):
            await controller.adopt([VM(vm, {"cpu": cpu})], host=host)

    preview = foreseen(tight, FakeDriver())
    assert [move.source == "h1" for move in preview.moves] == [False, True]
    assert (preview.ok, preview.seconds) == (True, 120)


def test_a_backoff_is_sat_out():
    driver = FakeDriver(1, failing={"c": "no route"})

    async def failed(controller):
        await controller.drain("h1")
        await asyncio.sleep(30)

    preview = foreseen(failed, driver)
    assert preview.ok
    assert [(move.vm, move.start > 0) for move in preview.moves] == [("c", True)]


def test_it_says_what_it_cannot_reproduce():
    preview = foreseen(
        lambda controller: controller.pause(), policy=lambda vm, hosts: 1, filters=[lambda *_: True]
    )
    assert preview.ok
    for note, word in zip(preview.notes, ["a guess", "scorer", "filters", "paused"], strict=True):
        assert word in note


@pytest.mark.real_time
@pytest.mark.parametrize("database", [":memory:", "state.db"])
async def test_a_live_preview_uses_the_controllers_filters_and_changes_nothing(
    database, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    driver = FakeDriver()
    filters = [lambda vm, hosts: [vm.id != "c" and host == "h3" for host in hosts.ids]]
    async with Controller.open(database, driver, filters=filters) as controller:
        await controller.add_hosts([Host(f"h{i}", {"cpu": 8}) for i in (1, 2, 3)])
        await controller.adopt([A, B, C], host="h1")
        preview = await preview_drain(controller, "h1", migration_time=5)
        with pytest.raises(InputError, match="unknown host 'h9'"):
            await preview_drain(controller, "h9")
        await controller.idle()
        assert (controller.host("h1").state, driver.sent) == ("active", [])
    assert [(move.vm, move.host) for move in preview.moves] == [("a", "h3"), ("b", "h3")]
    assert [(b.vm, "filter" in b.reason) for b in preview.blockers] == [("c", True)]
    assert preview.notes == ["a migration takes 5s: as given"]


@pytest.mark.real_time
async def test_a_deep_backlog_is_left_out_of_a_preview_which_says_so():
    async with Controller.open(":memory:", FakeDriver()) as controller:
        await controller.add_hosts([Host(name, {"cpu": 8}) for name in ("h1", "h2")])
        await controller.adopt([VM("web", {"cpu": 1})], host="h1")
        await controller.request([VM(f"large{i}", {"cpu": 9}) for i in range(53)])
        preview = await preview_drain(controller, "h1")
    assert preview.ok
    assert "3 VMs that wait are left out, and may take some of the room" in preview.notes
