"""Equivalent VMs wait in lines, and a cycle skips those that it would leave waiting."""

import asyncio
import math

import pytest

from tests.faults.supervisor import _overslept
from tests.tenants.busy_farm import Instant, trace_of
from vmplan import VM, Application, Controller, Host, Quota
from vmplan.cluster.backlog import Backlog
from vmplan.cluster.lines import kind_of
from vmplan.planners.placement import turns
from vmplan.planners.placement.turns import Lines
from vmplan.planners.planner import Planner
from vmplan.planners.tenancy import fairness


def decisions_and_first_tries(seed, shortest_line):
    """A farm's trace, and each VM left waiting that is its kind's first since the last decision."""
    firsts, seen, left_waiting, decided = [], set(), Lines.left_waiting, Lines.decided

    def noting(lines, record):
        if (lines, kind_of(record)) not in seen:
            seen.add((lines, kind_of(record)))
            firsts.append(record.vm.id)
        left_waiting(lines, record)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns, "_SHORTEST_LINE", shortest_line)
        patch.setattr(Lines, "left_waiting", noting)
        patch.setattr(Lines, "decided", lambda lines: seen.clear() or decided(lines))
        return trace_of(seed), firsts


@pytest.mark.parametrize("seed", [1010, 2108])
def test_lines_change_no_decision(seed):
    assert decisions_and_first_tries(seed, 2) == decisions_and_first_tries(seed, math.inf)


def test_the_comparison_catches_a_line_that_is_skipped_past_another_applications_turn(monkeypatch):
    monkeypatch.setattr(fairness._QueueNode, "_ranks_within", lambda *_: True)
    assert decisions_and_first_tries(1000, 2) != decisions_and_first_tries(1000, math.inf)


@pytest.fixture
def touched(monkeypatch):
    """The VMs that cycles are given by themselves, or draw from a line."""
    names, decide, draw = [], Planner.decide, Lines.draw

    def noting(planner, snapshot, now):
        names.extend(record.vm.id for record in snapshot.work.waiting)
        return decide(planner, snapshot, now)

    monkeypatch.setattr(Planner, "decide", noting)
    monkeypatch.setattr(Lines, "draw", lambda *a: names.append(a[1].vm.id) or draw(*a))
    return names


@pytest.mark.parametrize(
    ("owners", "quotas"),
    [([None], []), (["a", "b", None], []), (["a"], [Quota(user="a", resources={"cpu": 2})])],
    ids=["no tenants", "mixed", "a quota"],
)
async def test_a_vms_end_has_few_vms_of_a_deep_backlog_tried(touched, owners, quotas):
    clock = asyncio.get_running_loop().time
    async with Controller.open(":memory:", Instant(), quotas=quotas, clock=clock) as c:
        await c.add_hosts([Host("h0", {"cpu": 4})])
        for name in filter(None, owners):
            await c.add_application(Application(name, user=name))
        for i in range(0, 300, 30):
            names = range(i, i + 30)
            await c.request(
                VM(f"vm{n}", {"cpu": 2}, application=owners[n % len(owners)]) for n in names
            )
            await asyncio.sleep(1)
        await asyncio.sleep(400)
        touched.clear()
        before = {found.vm.id for found in c.find(state="running")}
        await c.release(before)
        await c.idle()
        assert len(c.find(state="running")) == len(before)
        assert len(set(touched)) < 30
        assert not c._writer.state.inventory.backlog.active


async def lined_up(c):
    """Fill the only host, and have ten VMs wait in a line."""
    await c.add_hosts([Host("h0", {"cpu": 4})])
    await c.adopt([VM("old", {"cpu": 4})], host="h0")
    await c.request(VM(f"vm{i}", {"cpu": 2}) for i in range(10))
    await c.idle()
    assert c._writer.state.inventory.backlog._in_lines


async def test_a_vm_that_a_later_rule_names_leaves_its_line():
    async with Controller.open(":memory:", Instant()) as c:
        await lined_up(c)
        rival = VM("rival", {"cpu": 2}, conflicts=["vm[0-4]"], priority=1)
        await c.request([rival])
        await c.release(["old"])
        await c.idle()
        assert {found.vm.id for found in c.find(state="running")} == {"rival", "vm5"}


async def test_pack_gets_every_vm_of_the_lines_that_spread_has_formed():
    async with Controller.open(":memory:", Instant()) as c:
        await lined_up(c)
        await c.configure(policy="pack")
        await c.release(["old"])
        await c.idle()
        assert {found.vm.id for found in c.find(state="running")} == {"vm0", "vm1"}
        assert not c._writer.state.inventory.backlog._in_lines


async def test_the_fault_simulation_sees_the_vms_of_a_line_that_oversleeps(monkeypatch):
    async with Controller.open(":memory:", Instant()) as c:
        await lined_up(c)
        monkeypatch.setattr(Backlog, "_unblock_all", lambda *_: None)
        await c.release(["old"])
        await c.idle()
        assert ("vm9", "h0") in _overslept(c._writer.state)
