"""A cycle skips the VMs of a backlog that are equivalent to one which it has left waiting."""

import asyncio
import random

import pytest

from vmplan import VM, Application, Controller, Host, Outcome, Queue, Quota, Tuning
from vmplan.planners.tenancy.equivalence import EquivalenceClasses
from vmplan.planners.tenancy.scheduler import TenantScheduler
from vmplan.testing import run_virtual

TEAMS = "a", "b", "c"


class Log:
    def __init__(self):
        self.actions = []

    async def apply(self, action):
        now = asyncio.get_running_loop().time()
        self.actions.append((now, action.operation, action.vm, action.host))
        return Outcome.DONE


def random_vm(dice, name):
    rules = dice.choice([{}] * 12 + [{"priority": 1}, {"ttl": 9}, {"pin": "h0"}, {"pin": "h1"}])
    owner = dice.choice([*TEAMS] * 6 + [None])
    return VM(name, {"cpu": dice.choice([1, 2, 2, 2, 6])}, application=owner, **rules)


async def actions_of(seed):
    dice, driver = random.Random(seed), Log()
    queues = [
        Queue(
            team,
            guarantee={"cpu": 6},
            maximum=dice.choice([{}, {"cpu": 10}]),
            preempt=dice.choice([None, True]),
            preempt_after=5,
        )
        for team in TEAMS
    ]
    settings = {"queues": queues, "quotas": [Quota(user="a", resources={"cpu": 8})]}
    settings |= {"tuning": Tuning(reserve_for=12), "clock": asyncio.get_running_loop().time}
    async with Controller.open(":memory:", driver, **settings) as c:
        await c.add_hosts(Host(f"h{i}", {"cpu": 8}) for i in range(3))
        for team in TEAMS:
            await c.add_application(Application(team, user=team, queue=team))
        for step in range(12):
            await c.request(random_vm(dice, f"{step}.{i}") for i in range(8 if step else 40))
            await asyncio.sleep(dice.choice([0.5, 3, 8]))
            running = sorted(found.vm.id for found in c.find(state="running"))
            await c.release(vm for vm in running if dice.random() < 0.4)
            await c.idle()
    return driver.actions


@pytest.mark.parametrize("seed", [0, 2])
def test_skipping_equivalent_vms_changes_no_action(monkeypatch, seed):
    with_skipping = run_virtual(actions_of(seed))
    monkeypatch.setattr(EquivalenceClasses, "skips", lambda *_: False)
    assert with_skipping == run_virtual(actions_of(seed))


@pytest.mark.parametrize("quotas", [[], [Quota(user="a", resources={"cpu": 2})]])
async def test_a_cycle_tries_few_vms_of_a_backlog_and_blocks_them_all(monkeypatch, quotas):
    tried, place = [], TenantScheduler.place
    monkeypatch.setattr(TenantScheduler, "place", lambda *a: tried.append(a[1].vm.id) or place(*a))
    async with Controller.open(":memory:", Log(), quotas=quotas) as c:
        await c.add_hosts([Host("h0", {"cpu": 4})])
        await c.add_application(Application("a", user="a"))
        await c.request(VM(f"vm{i}", {"cpu": 2}, application="a") for i in range(100))
        await c.idle()
        assert len(tried) < 10
        assert not c._writer.state.inventory.backlog.active
        await c.release(["vm0", "vm1"])
        assert (await c.wait_for("vm2")).state == "running"
