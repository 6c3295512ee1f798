"""A replica that follows the stored events equals one that is loaded, on either store."""

import time

import attrs
import pytest

from tests.faults.replica import differences
from vmplan import VM, Application, Controller, Facts, Gang, Host, Limits, Operation, Queue, Tuning
from vmplan.stores import tail as tail_module
from vmplan.stores.location import client_at
from vmplan.stores.tail import Tail
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time

HOSTS = [Host(f"h{i}", {"cpu": 8}) for i in range(4)]


async def followed(tail, location, looks=1):
    """Look, and hold the result against a new replica. Returns whether it had to be loaded."""
    for _ in range(100):
        before = (await client_at(location).snapshot()).owner.seen_at
        news = [await tail.look() for _ in range(looks)]
        loaded = await client_at(location).replica()
        if not (found := list(differences(tail.state, loaded.state, time.time()))):
            return any(each.changes is None for each in news)
        assert (await client_at(location).snapshot()).owner.seen_at != before, found
    raise AssertionError("the controller never came to rest")


async def test_a_days_work_is_followed_without_loading_again(location):
    driver = FakeDriver(slow={"slow": None}, failing={"bad": "no"}, operations=list(Operation))
    options = {"queues": [Queue("ci")], "tuning": Tuning(attempts=1)}
    async with Controller.open(location, driver, **options) as c:
        await c.add_hosts(HOSTS[:3])
        tail = Tail(client_at(location))
        assert await followed(tail, location)
        gang = Application("job", queue="ci", gang=Gang(count=2, resources={"cpu": 2}))
        steps = [
            lambda: c.request([VM("web", {"cpu": 2}, image="debian"), VM("bad", {"cpu": 1})]),
            lambda: c.wait_for("web"),
            lambda: c.wait_for("bad"),
            lambda: c.add_hosts(HOSTS),
            lambda: c.add_application(gang),
            lambda: c.request([VM(f"job{i}", {"cpu": 2}, application="job") for i in (0, 1)]),
            lambda: c.wait_for("job1"),
            lambda: c.drain(c.explain("web").host),
            lambda: c.idle(),
            lambda: c.stop(["web"]),
            lambda: c.wait_for("web"),
            lambda: c.pause(),
            lambda: c.remove_application("job"),
            lambda: c.resume(),
            lambda: c.idle(),
            lambda: c.alert("cloud", "it does not answer"),
            lambda: c.request([VM("slow", {"cpu": 1})]),
            lambda: c.release(["web", "bad"]),
        ]
        for step in steps:
            await step()
            assert not await followed(tail, location)


async def test_a_move_that_is_sent_before_a_resize_of_its_vm_is_followed(location):
    async with Controller.open(location, FakeDriver(None)) as c:
        await c.add_hosts(HOSTS)
        await c.adopt([VM("web", {"cpu": 1}, conflicts=["db"])], host="h0")
        await c.pause()
        await c.move("web", to="h1")
        await c.resize("web", {"cpu": 2})
        await (tail := Tail(client_at(location))).look()
        await c.resume()
        assert not await followed(tail, location)
        assert tail.state.inventory.affinity.routes["web"].present == ("h0", "h1")


async def test_changes_without_an_event_are_found_a_slice_at_a_time(location, monkeypatch):
    monkeypatch.setattr(tail_module, "SLICE", 3)
    vms = [VM(f"vm{i}", {"cpu": 0.5}) for i in range(8)]
    async with Controller.open(location, FakeDriver()) as c:
        await c.add_hosts(HOSTS)
        await c.adopt(vms, host="h0")
        await c.record_facts({vm.id: Facts() for vm in vms})
        await (tail := Tail(client_at(location))).look()
        await c.update([attrs.evolve(vm, priority=7) for vm in vms[6:]])
        await c.record_facts({"vm5": Facts(immovable="its disk is local")})
        assert not (await tail.look(["vm7"])).events
        assert [tail.state.inventory.vms[vm].vm.priority for vm in ("vm6", "vm7")] == [0, 7]
        assert not await followed(tail, location, looks=2)


@pytest.mark.parametrize("change", ["trimmed", "many", "settings", "host removed"])
async def test_what_cannot_be_followed_is_loaded_anew(location, monkeypatch, change):
    limits = Limits(events=5) if change == "trimmed" else Limits()
    async with Controller.open(location, FakeDriver(), limits=limits) as c:
        await c.add_hosts(HOSTS)
        told = (await (tail := Tail(client_at(location))).look()).events
        if change == "many":
            monkeypatch.setattr(tail_module, "MOST_EVENTS", 5)
        if change == "settings":
            await c.configure(limits=Limits(per_host=3))
        elif change == "host removed":
            await c.decommission("h3")
        await c.adopt([VM(f"vm{i}", {"cpu": 0.25}) for i in range(20)], host="h0")
        news = await tail.look()
        assert news.changes is None
        assert len(tail.state.inventory.vms) == 20
        assert news.unbroken == (news.events[0].seq == told[-1].seq + 1)
        assert not await followed(tail, location)


async def test_a_user_who_may_not_write_the_folder_reads_a_closed_database(tmp_path, monkeypatch):
    async with Controller.open(tmp_path / "state.db", FakeDriver()) as c:
        await c.add_hosts(HOSTS)
    files = set(tmp_path.iterdir())
    monkeypatch.setattr("os.access", lambda *_: False)
    await (tail := Tail(client_at(tmp_path / "state.db"))).look()
    assert (len(tail.state.inventory.hosts), set(tmp_path.iterdir())) == (4, files)
