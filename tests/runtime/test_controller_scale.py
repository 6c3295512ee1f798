"""Input at the edge of what a controller takes, and a host that takes nothing."""

import asyncio

import pytest

from tests.runtime.small_cloud import cloud, host, vm, where
from vmplan import VM, Action, ActionFailed, Host, InputError, Outcome, Plan, Window
from vmplan.state.commands.plans import Submit
from vmplan.state.commands.vms import Adopt
from vmplan.state.state import Settings, State
from vmplan.testing import FakeDriver, MemoryStore


class BrokenHosts:
    def __init__(self, *broken):
        self.broken, self.hosts = broken, []

    async def apply(self, action):
        self.hosts.append(action.host)
        if action.host in self.broken:
            raise ActionFailed("no bridge")
        return Outcome.DONE


async def test_a_failed_deploy_goes_to_another_host_even_after_a_restart():
    driver, store = BrokenHosts("h1", "h2"), MemoryStore()
    hosts = {"h1": 8, "h2": 8, "h3": 8}
    async with cloud(driver, hosts, running={"h3": [vm("old", 4)]}, store=store) as c:
        await c.request([vm("a")])
        await c.idle()
    async with cloud(driver, store=store) as c:
        await c.wait_for("a")
    assert driver.hosts == ["h1", "h2", "h3"]


async def test_a_vm_returns_to_a_host_that_failed_it_if_no_other_has_room():
    driver = BrokenHosts("h1")
    async with cloud(driver, {"h1": 8}) as c:
        await c.request([vm("a")])
        await asyncio.sleep(10)
        driver.broken = ()
        await c.wait_for("a")
        assert where(c, "a") == ("running", "h1")


def into_the_room_of_the_last(n):
    running = {f"h{i + 1}": [vm(f"v{i}")] for i in range(n)}
    moves = [
        Action.migrate(f"v{i}", source=f"h{i + 1}", host=f"h{i}", after=[f"v{i - 1}"] * bool(i))
        for i in range(n)
    ]
    return {f"h{i}": 1 for i in range(n + 1)}, running, moves


def one_for_one_on_a_full_host(n):
    running = {"h": [vm(f"old{i}") for i in range(n)], "from": [vm(f"v{i}") for i in range(n)]}
    actions = [Action.terminate(f"old{i}", host="h") for i in range(n)]
    actions += [
        Action.migrate(f"v{i}", source="from", host="h", after=[f"old{i}"]) for i in range(n)
    ]
    return {"h": n, "from": n}, running, actions


@pytest.mark.parametrize("shape", [into_the_room_of_the_last, one_for_one_on_a_full_host])
def test_admitting_a_dependent_action_looks_at_a_few_others(shape):
    hosts, running, actions = shape(200)
    state, looks = State(Settings(window=Window())), []
    state.inventory.add_hosts(host(name, size) for name, size in hosts.items())
    for name, vms in running.items():
        Adopt(name, (), vms, trust_books=True).run(state, 0)

    class Counted(dict):
        def get(self, key):
            looks.append(key)
            return super().get(key)

    state.ledger.records = Counted()
    assert Submit(Plan(actions)).run(state, 0).refused == []
    assert 200 <= len(looks) <= 4 * 200


async def test_too_many_kinds_of_resource_are_refused_whole():
    async with cloud(FakeDriver()) as c:
        with pytest.raises(InputError, match="257 different resources; the limit is 256"):
            await c.add_hosts(Host(f"h{i}", {f"r{i}": 1}) for i in range(257))
        assert c.status().counts["hosts"] == 0


async def test_a_misspelt_resource_is_named():
    async with cloud(FakeDriver(), {"h1": 8}) as c:
        await c.request([VM("a", {"mem": 1})])
        assert str(c.explain("a")).splitlines() == [
            "a: no host has the resource 'mem'",
            "  the hosts' resources are: memory",
        ]
