"""The N+1 check, against brute force and as it follows changes."""

import random

import attrs
import numpy as np
import pytest

from tests.planners import instant, losses
from tests.planners.instant import state_of
from tests.runtime.small_cloud import vm
from vmplan import VM
from vmplan.cluster.rules.rule import Moment
from vmplan.planners.losses.roster import Roster
from vmplan.planners.survival import Survival
from vmplan.state.commands.hosts import Fence
from vmplan.state.commands.vms import Adopt, Release, Request

SEEDS = 90


def named(snapshot, survival):
    return {snapshot.hosts.ids[row] for row, _ in survival.unprotected()}


def test_it_agrees_with_brute_force_on_small_clusters():
    verdicts = set()
    for seed in range(SEEDS):
        state = losses.random_cluster(random.Random(seed))
        snapshot = state.snapshot()
        found = named(snapshot, Survival(snapshot))
        assert found == losses.unprotected(state), seed
        verdicts.add(min(len(found), 2))
    assert verdicts == {0, 1, 2}


def test_it_follows_transfers_and_their_undoing():
    changes = 0
    for seed in range(SEEDS // 2):
        state = losses.random_cluster(rng := random.Random(seed))
        snapshot = state.snapshot()
        survival, hosts = Survival(snapshot), snapshot.hosts
        for _ in range(6):
            before = named(snapshot, survival)
            record = rng.choice(list(snapshot.vms.values()))
            row = rng.randrange(len(hosts.ids))
            if record.host is None or not hosts.takes_on(row, record):
                continue
            if snapshot.forbids(record, hosts.ids[row], Moment.PLAN):
                continue
            with snapshot.trial() as keep:
                survival.transfer(record, row)
                after = named(snapshot, survival)
                assert after == losses.unprotected(state, snapshot.vms.values()), seed
                if kept := rng.random() < 0.5:
                    keep()
            assert named(snapshot, survival) == (after if kept else before), seed
            changes += after != before
    assert changes > 5


@pytest.mark.parametrize("pinned", [False, True])
def test_a_move_that_takes_the_room_of_a_large_vm_endangers_its_host(pinned):
    running = [(vm("db", 96), "a"), *((vm(f"web{i}", 16), "b") for i in range(6))]
    if pinned:
        running.append((vm("local", 8, pin="a"), "a"))
    snapshot = state_of(dict.fromkeys("abc", 128), running).snapshot()
    survival = Survival(snapshot)
    before, verdicts = survival.baseline(snapshot.hosts.schedulable), []
    for name in "web0", "web1", "web2":
        survival.transfer(snapshot.vms[name], 2)
        verdicts.append(survival.endangered(before))
    assert verdicts == [None, None, 0]
    assert before.stranded == ({"local"} if pinned else set())


def test_a_trial_leaves_the_ways_as_they_were():
    for seed in range(SEEDS // 3):
        state = losses.random_cluster(rng := random.Random(seed))
        snapshot = state.snapshot()
        survival, hosts = Survival(snapshot), snapshot.hosts
        for record in [r for r in snapshot.vms.values() if r.host and snapshot.plain(r)]:
            before = named(snapshot, survival)
            if not hosts.takes_on(row := rng.randrange(len(hosts.ids)), record):
                continue
            with survival.trial():
                survival.transfer(record, row)
                after = named(snapshot, survival)
                assert after == losses.unprotected(state, snapshot.vms.values()), seed
            searches = survival.searches
            assert (named(snapshot, survival), survival.searches) == (before, searches), seed


def test_a_kept_roster_follows_the_state():
    state, roster = state_of({"a": 8, "b": 8}, [(vm("x", 6), "a")]), Roster()
    assert not list(Survival(state.snapshot(), roster).unprotected())
    Adopt("b", (), [vm("y", 3)], trust_books=True).run(state, 0)
    assert [row for row, _ in Survival(state.snapshot(), roster).unprotected()] == [0, 1]


@pytest.mark.parametrize("policy", ["spread", "pack"])
@pytest.mark.parametrize("headroom", [0, 1])
def test_a_protected_hosts_vms_all_restart_behind_a_backlog(policy, headroom):
    fenced = 0
    for seed in range(SEEDS // 3):
        state = losses.random_cluster(rng := random.Random(seed), policy, headroom)
        hosts, snapshot = [book.host for book in state.inventory.hosts.values()], state.snapshot()
        exposed = named(snapshot, Survival(snapshot))
        if not (safe := [h.id for h in hosts if h.id not in exposed and snapshot.residents(h.id)]):
            continue
        host = rng.choice(safe)
        lost = {r.vm.id for r in snapshot.residents(host)}
        backlog = losses.random_vms(rng, hosts, 8, "urgent")
        Request([attrs.evolve(each, priority=1) for each in backlog]).run(state, 0)
        Fence(host).run(state, 0)
        instant.run(state, policy)
        assert lost.isdisjoint(state.inventory.waiting), seed
        fenced += 1
    assert fenced > 10


@pytest.mark.parametrize("policy", ["spread", "pack"])
def test_headroom_admits_all_that_brute_force_would_and_no_more(policy):
    refused = 0
    for seed in range(SEEDS // 3):
        state = losses.random_cluster(random.Random(seed), policy, headroom=1, pins=False)
        assert losses.unprotected(state) == set(), seed
        snapshot, records = state.snapshot(), list(state.inventory.vms.values())
        for record in filter(snapshot.plain, state.inventory.waiting.values()):
            others = [other for other in records if other is not record]
            for row in np.flatnonzero(snapshot.hosts.takes(record)).tolist():
                parts = snapshot.hosts.choose(row, record)
                placed = record._replace(host=snapshot.hosts.ids[row], parts=parts)
                assert losses.unprotected(state, [*others, placed]), seed
                refused += 1
    assert refused > 20


def test_headroom_admits_beside_unabsorbed_losses_and_makes_no_other():
    admitted = 0
    for seed in range(SEEDS):
        state = losses.random_cluster(rng := random.Random(seed), pins=False)
        if not (exposed := losses.unprotected(state)):
            continue
        Release(list(state.inventory.waiting)).run(state, 0)
        state.settings = attrs.evolve(state.settings, headroom=1)
        sizes = ({"cpu": rng.randint(1, 3), "memory": rng.randint(1, 3)} for _ in range(6))
        Request([VM(f"new{i}", size) for i, size in enumerate(sizes)]).run(state, 0)
        admitted += len(instant.run(state))
        assert losses.unprotected(state) <= exposed, seed
    assert admitted > 20
