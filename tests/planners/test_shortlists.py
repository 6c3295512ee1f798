"""Shortlists are for speed alone: every choice is the one that a pass over all hosts makes."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.planners.instant import state_of
from vmplan import VM, Group, Host, Limits, Outcome, Tuning, Window
from vmplan.cluster.resources import shape_of
from vmplan.planners.placement import shortlists
from vmplan.planners.placement.placer import Placer
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Blocked, LinedUp
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.state.apply import apply_all
from vmplan.state.batch import advance
from vmplan.state.commands.hosts import AddHosts
from vmplan.state.commands.vms import Release, Request
from vmplan.state.cycle import begin_cycle
from vmplan.state.state import Settings, State


def shrink(patch, rng):
    """Have a few hosts and VMs reach every limit that takes thousands by default."""
    patch.setattr(shortlists, "_BREAK_EVEN", rng.choice([0, 0, 1]))
    patch.setattr(shortlists, "_MIN_LENGTH", rng.choice([1, 3, 8, 64]))
    patch.setattr(shortlists, "_MIN_SKIPS", rng.choice([0, 1, 4]))
    patch.setattr(shortlists, "_MAX_SHORTLISTS", rng.choice([2, 256]))


def some_hosts(rng):
    return [
        Host(
            f"h{i}",
            {"cpu": rng.choice([2, 8, 8, 16]), "memory": rng.choice([8, 32]), "disk": 8}
            | rng.choice([{}, {}, {"gpu": 2}]),
            cluster=rng.choice(["a", "a", "b"]),
            labels={"zone": rng.choice("xy")},
            images=rng.choice([[], ["debian"]]),
        )
        for i in range(rng.randint(1, 24))
    ]


def some_size(rng):
    if rng.random() < 0.1:
        return rng.choice([{"disk": 1}, {"cpu": 1, "gpu": 0.6}, {"cpu": 1, "tape": 1}])
    return {"cpu": rng.choice([0.5, 1, 1, 4]), "memory": rng.choice([1, 1, 2, 12])}


OPTIONS = [
    {"cluster": "a"},
    {"image": "debian"},
    {"image": "nowhere"},
    {"requires": {"zone": "x"}},
    {"requires": {"zone": "y"}, "soft": ["requires"]},
    {"requirement": "FREE_CPU > 300"},
    {"requirement": "ZONE = y"},
    {"rank": "RUNNING_VMS"},
    {"pin": "h1"},
    {"hosts": ["h1", "h2", "h3"]},
    {"prefers": ["h2"]},
    {"priority": 1},
    {"ttl": 20},
    {"cells": 1},
    {"conflicts": ["vm?7"]},
    {"groups": [Group("apart", "apart")]},
    {"groups": [Group("together", "together", by="zone")]},
]


def decisions_of(seed):
    """All that is decided in a few cycles, between which actions end or fail and VMs leave."""
    rng = random.Random(seed)
    limits = Limits(per_host=rng.choice([1, 3, 50]), per_cluster=rng.choice([2, 30]))
    tuning = Tuning(tolerance=rng.choice([0, 0.1, 2]), strikes=1)
    state = State(Settings(limits, Window(), tuning=tuning))
    planner = Planner(rng.choice(["spread", "spread", "pack"]), tuning=tuning)
    AddHosts(some_hosts(rng)).run(state, 0)
    options, decided = [{}] * 3 + rng.sample(OPTIONS, 3), []
    for now in range(0, 20, 5):
        names = [f"vm{now + 10}{i}" for i in range(rng.randint(0, 25))]
        Request([VM(name, some_size(rng), **rng.choice(options)) for name in names]).run(state, now)
        if snapshot := begin_cycle(state, now):
            decisions = list(planner.decide(snapshot, now))
            apply_all(state, decisions, now)
            # A line is equal only to itself, so the notes are compared without theirs.
            kept = (each for each in decisions if not isinstance(each, LinedUp))
            decided += [each[:2] if isinstance(each, Blocked) else each for each in kept]
        advance(state, now)
        for action_id in list(state.ledger.unsettled):
            if outcome := rng.choice([Outcome.DONE, Outcome.DONE, Outcome.FAILED, None]):
                state.ledger.report(action_id, outcome, now + 1)
        advance(state, now + 1)
        running = [vm for vm, record in state.inventory.vms.items() if record.home]
        Release(rng.sample(running, len(running) // 4)).run(state, now + 1)
    return decided


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 2**32))
def test_cycles_decide_the_same_as_with_a_pass_for_every_vm(seed):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, random.Random(seed))
        with_shortlists = decisions_of(seed)
        patch.setattr(Placer, "_row_without_a_pass", lambda *_: None)
        assert with_shortlists == decisions_of(seed)


@settings(max_examples=100, deadline=None)
@given(st.integers(0, 2**32))
def test_an_answer_is_the_cheapest_host_with_room_whatever_is_taken_or_given_back(seed):
    rng, state = random.Random(seed), State(Settings(Limits(per_host=3), Window()))
    AddHosts(some_hosts(rng)).run(state, 0)
    snapshot = Snapshot(state.inventory, state.ledger)
    hosts, slots, scorer = snapshot.hosts, snapshot.starts.slots, Planner().scorer(snapshot, 0)
    taken, queued = [], []
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, rng)
        lists = shortlists.Shortlists(scorer)
        for _ in range(80):
            shape, masks = shape_of(some_size(rng)), rng.choice([[], [hosts.in_cluster("a")]])
            mask = np.all([hosts.fits(shape), *masks], axis=0)
            if (row := lists.cheapest(shape, masks)) is not None:
                costs = scorer.spread_costs(hosts.load_for(shape))
                assert mask[row]
                assert row == np.where(mask, costs, np.inf).argmin()
            if mask.any():
                row = rng.choice(np.flatnonzero(mask)) if row is None else row
                hosts.take(row, shape)
                slots.add(row, +1)
                taken.append((row, shape))
                queued.append(row)
            if taken and rng.random() < 0.05:
                hosts.take(*taken.pop(rng.randrange(len(taken))), -1)
            if queued and rng.random() < 0.05:
                slots.add(queued.pop(rng.randrange(len(queued))), -1)


@pytest.mark.parametrize(
    ("policy", "tiny_hosts", "options"),
    [
        ("spread", 0, {}),
        ("spread", 100, {}),
        ("spread", 0, {"cluster": "default", "requires": {"zone": "x"}, "image": "debian"}),
        ("pack", 0, {}),
    ],
)
def test_few_vms_of_a_large_request_need_a_pass(monkeypatch, policy, tiny_hosts, options):
    sizes = [{"cpu": 1}] * tiny_hosts + [{"cpu": 64}] * 300
    hosts = [Host(f"h{i}", s, labels={"zone": "x"}, images=["debian"]) for i, s in enumerate(sizes)]
    state, calls, by_a_pass = State(Settings(window=Window())), Counter(), Placer._place_by_a_pass

    def counted(*arguments):
        calls["passes"] += 1
        return by_a_pass(*arguments)

    monkeypatch.setattr(Placer, "_place_by_a_pass", counted)
    AddHosts(hosts).run(state, 0)
    Request([VM(f"vm{i}", {"cpu": 2}, **options) for i in range(1500)]).run(state, 0)
    assert len(list(Planner(policy).placements(begin_cycle(state, 0), 0))) == 1500
    assert calls["passes"] < 150


def test_a_host_that_comes_to_tie_with_the_first_unlisted_one_keeps_its_place(monkeypatch):
    monkeypatch.setattr(shortlists, "_BREAK_EVEN", 0)
    monkeypatch.setattr(shortlists, "_MIN_LENGTH", 2)
    state = state_of({"h1": 4, "h2": 4, "h3": 4}, [(VM(h, {"memory": 1}), h) for h in ("h2", "h3")])
    snapshot, shape = Snapshot(state.inventory), shape_of({"memory": 1})
    lists = shortlists.Shortlists(Planner().scorer(snapshot, 0))
    for expected in 0, 0, 1:
        assert lists.cheapest(shape, ()) == expected
        snapshot.hosts.take(expected, shape)


def test_a_walk_gives_each_host_exactly_the_cost_that_a_pass_gives_it():
    rng, state = random.Random(0), State(Settings(Limits(per_host=7), Window()))
    AddHosts([Host(f"h{i}", {"cpu": 97, "memory": 101 + i}) for i in range(40)]).run(state, 0)
    snapshot = Snapshot(state.inventory, state.ledger)
    hosts, scorer = snapshot.hosts, Planner(tuning=Tuning(tolerance=0.3)).scorer(snapshot, 0)
    lists, shortlist = shortlists.Shortlists(scorer), shortlists._Shortlist(())
    shortlist.fill(scorer.spread_costs(hosts.load), hosts.schedulable, 40)
    for row in range(40):
        hosts.take(row, shape_of({"cpu": rng.randint(1, 90), "memory": rng.randint(1, 90)}))
        snapshot.starts.slots.add(row, rng.randint(0, 20))
    for cost, row in sorted(zip(scorer.spread_costs(hosts.load), range(40), strict=True)):
        assert lists._walk(shortlist, (), one_size=False) == row
        assert shortlist.entries.pop(0) == (cost, row)


def test_an_urgent_vm_spares_a_reserved_host_at_the_front_of_its_shortlist(monkeypatch):
    monkeypatch.setattr(shortlists, "_BREAK_EVEN", 0)
    state = state_of({"h1": 8, "h2": 4}, [(VM(h, {"memory": 1}), h) for h in ("h1", "h2")])
    Request([VM("large", {"memory": 8})]).run(state, 0)
    apply_all(state, list(Planner().decide(begin_cycle(state, 5), 5)), 5)
    assert state.inventory.vms["large"].reserved == "h1"
    Request([VM("urgent", {"memory": 1}, priority=1)]).run(state, 6)
    assert [host for _, host in Planner().placements(begin_cycle(state, 6), 6)] == ["h2"]


def test_a_second_scorer_on_a_snapshot_leaves_the_first_ones_tolerance_alone():
    state = State(Settings(window=Window()))
    AddHosts([Host("h1", {"cpu": 4})]).run(state, 0)
    snapshot = Snapshot(state.inventory, state.ledger)
    scorer = Planner(tuning=Tuning(tolerance=0)).scorer(snapshot, 0)
    HostScorer(Planner().scorer(snapshot, 0).feasibility, "spread")
    snapshot.starts.slots.add(0, +1)
    assert scorer.spread_costs(snapshot.hosts.load).tolist() == [0]
