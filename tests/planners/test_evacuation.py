"""Drains, held against a search of every order of moves."""

import random

import pytest

from tests.planners.instant import homes, run, state_of
from tests.runtime.small_cloud import vm
from vmplan.state.commands.hosts import Drain
from vmplan.state.queries.drain import drain_status


def crowded(seed):
    """Four or five nearly full hosts. Some VMs conflict, and some cannot move."""
    dice = random.Random(seed)
    hosts = {f"h{i}": dice.choice([8, 10, 12]) for i in range(dice.choice([4, 5]))}
    running = []
    for name, size in hosts.items():
        room, earlier = size - dice.randint(1, 3), [other.id for other, _ in running]
        while (need := dice.randint(1, 6)) <= room or room >= 4:
            rivals = [dice.choice(earlier)] if earlier and dice.random() < 0.25 else []
            options = {"conflicts": rivals, "movable": name == "h0" or dice.random() > 0.1}
            running.append((vm(f"v{len(running)}", min(need, room), **options), name))
            room -= need
    return hosts, running


def legal(hosts, vms, homes, search, target):
    there = [other for other in vms if homes[other.id] == target]
    return (
        search.movable
        and target not in ("h0", homes[search.id])
        and sum(other.resources["memory"] for other in [*there, search]) <= hosts[target]
        and not any(o.id in search.conflicts or search.id in o.conflicts for o in there)
    )


def fewest_moves(hosts, running, most):
    """How many migrations empty h0, if no more than `most` beyond those of its own VMs do."""
    vms, start = [vm for vm, _ in running], {vm.id: home for vm, home in running}
    limit = list(start.values()).count("h0") + most
    seen, queue = set(), [(start, 0)]
    for now, moves in queue:
        if not (left := list(now.values()).count("h0")):
            return moves
        movers = [vm for vm in vms if moves + left + (now[vm.id] != "h0") <= limit]
        for search in movers:
            for target in [host for host in hosts if legal(hosts, vms, now, search, host)]:
                if (key := tuple((after := now | {search.id: target}).values())) not in seen:
                    seen.add(key)
                    queue.append((after, moves + 1))
    return None


def drains(hosts, running, policy):
    """Whether h0 is emptied. Every move must be legal when it is made."""
    state = state_of(hosts, running)
    vms, now = {vm.id: vm for vm, _ in running}, homes(state)
    Drain("h0").run(state, 0)
    for action in run(state, policy):
        assert legal(hosts, vms.values(), now, vms[action.vm], action.host)
        now[action.vm] = action.host
    progress = drain_status(state, "h0", 0).progress
    assert progress == ("blocked" if "h0" in now.values() else "done")
    return progress == "done"


@pytest.mark.parametrize(("policy", "seeds"), [("spread", range(25)), ("pack", range(25, 50))])
def test_a_drain_completes_if_some_order_of_moves_would(policy, seeds):
    possible = [case for case in map(crowded, seeds) if fewest_moves(*case, most=2) is not None]
    assert len(possible) > 10
    assert [case for case in possible if not drains(*case, policy)] == []


@pytest.mark.parametrize("seed", [87, 192, 215])
def test_bystanders_make_way_for_all_at_once_where_making_way_for_each_fails(seed):
    assert drains(*crowded(seed), "spread")
