"""The status's N+1 verdicts: whatever was kept or put off, a checked host has a fresh verdict."""

import contextlib
import math
import random

import attrs
import pytest

from tests.planners import instant
from tests.planners.instant import state_of
from tests.runtime.small_cloud import host, vm
from vmplan import VM, Facts, Group, Host, InputError, Limits, Outcome, Window
from vmplan.planners.losses.rehoming import Rehoming
from vmplan.planners.planner import Planner
from vmplan.planners.survival import Survival
from vmplan.state.apply import apply_all
from vmplan.state.batch import advance
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.hosts import AddHosts, Cordon, Fence, Undrain
from vmplan.state.commands.inventory import Occupy
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Start, Stop
from vmplan.state.commands.vms import Adopt, RecordFacts, Release, Request
from vmplan.state.cycle import begin_cycle
from vmplan.state.state import Abilities, Settings, State

SEEDS = 12
STEPS = 60


class Cloud:
    """A random cloud of up to two clusters, in which actions stay in flight for a while."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        driver = Abilities(("deploy", "terminate", "migrate", "poweroff", "resume", "resize"))
        self.state = State(Settings(Limits(), Window(), driver=driver))
        self._hosts = [f"h{i}" for i in range(rng.randint(4, 16))]
        self._names = [f"v{i}" for i in range(len(self._hosts) * rng.randint(2, 4))]
        self._hardware, self._racks = rng.random() < 0.3, rng.randint(2, 4)
        self._rules = rng.sample(range(12), rng.randint(1, 4))
        self._sent = []
        AddHosts(map(self._host, self._hosts)).run(self.state, 0)
        for name in self._names:
            with contextlib.suppress(InputError):
                Request([self._vm(name)]).run(self.state, 0)
        instant.run(self.state)

    def _host(self, name):
        number, size = int(name[1:]), {"cpu": self.rng.choice([8, 12])}
        return Host(
            name,
            size | {"gpu": 1} if self._hardware else size,
            cluster="other" if number > 11 else "default",
            labels={"rack": f"r{number % self._racks}"},
            cells=[{"cpu": size["cpu"] / 2}] * 2 * self._hardware,
        )

    def _vm(self, name):
        rng, number = self.rng, self.rng.randrange(3)
        other = rng.choice([each for each in self._names if each != name])
        rules = [
            {"pin": rng.choice(self._hosts)},
            {"hosts": rng.sample(self._hosts, 3)},
            {"requires": {"rack": "r1"}},
            {"requirement": "FREE_CPU > 3"},
            {"cluster": "default"},
            {"groups": [Group.apart(f"apart{number}")]},
            {"groups": [Group.apart(f"racks{number}", by="rack")]},
            {"groups": [Group.together(f"host{number}")]},
            {"groups": [Group.together(f"rack{number}", by="rack")]},
            {"conflicts": [rng.choice([other, "v1*"])]},
            {"beside": [other]},
            {"on_lost": "forget"},
        ]
        options = rules[rng.choice(self._rules)] if rng.random() < 0.4 else {}
        size = {"cpu": rng.choice([1, 1, 2, 3, 5])}
        if self._hardware:
            size["gpu"], options["cells"] = rng.choice([0, 0, 0, 0.5]), rng.choice([None, 1])
        return VM(name, size, **options)

    def _command(self):
        rng = self.rng
        name, place = rng.choice(self._names), rng.choice(self._hosts)
        if rng.random() < 0.08:
            return rng.choice(
                [Cordon(place), Undrain(place), Fence(place), AddHosts([self._host(place)])]
            )
        if (known := self.state.inventory.vms.get(name)) is None:
            return rng.choice([Request([self._vm(name)]), Adopt(place, (), [self._vm(name)])])
        return rng.choice(
            [
                *[Release([name])] * 2,
                *[Start([name]) if known.state == "off" else Stop([name])] * 2,
                Move(name),
                Resize(name, {"cpu": rng.randint(1, 5)}),
                Update([attrs.evolve(self._vm(name), resources=known.vm.resources)]),
                RecordFacts({name: Facts(hosts=rng.sample(self._hosts, 3))}),
                Occupy(place, {"cpu": rng.choice([0, 4, 8])}),
            ]
        )

    def change(self):
        state = self.state
        if self._sent and self.rng.random() < 0.4:
            action = self._sent.pop(self.rng.randrange(len(self._sent)))
            state.ledger.report(action.id, Outcome.DONE, 0)
        else:
            with contextlib.suppress(InputError):
                self._command().run(state, 0)
        if self.rng.random() < 0.2 and (snapshot := begin_cycle(state, 0)):
            apply_all(state, list(Planner().decide(snapshot, 0)), 0)
        self._sent += advance(state, 0)


def check(state, effort=math.inf):
    return state.watch.check(state.snapshot(), state.inventory.placed, effort)


def told(placement):
    """All that the status says of a host."""
    hard = [record.vm.id for record, _ in placement.hard]
    without_room = () if placement.found else placement.homeless or hard
    return placement.found, list(placement.stranded), list(without_room)


def fresh(state):
    snapshot = state.snapshot()
    return {snapshot.hosts.ids[row]: told(each) for row, each in Survival(snapshot).unprotected()}


def test_every_checked_host_has_the_verdict_of_a_fresh_search():
    changes = unchecked = kept = 0
    for seed in range(SEEDS):
        cloud, survey, before = Cloud(seed), None, {}
        state, rng = cloud.state, cloud.rng
        for step in range(STEPS):
            cloud.change()
            if rng.random() < 0.1:  # A thread's survey ends, long after its snapshot was taken.
                if survey is not None:
                    survey.advance()
                    state.watch.keep(survey.verdicts())
                survey = state.watch.prepare(state.snapshot(), state.inventory.placed)()
            effort = rng.choice([0, 500, math.inf, math.inf])
            verdicts, truth = check(state, effort), fresh(state)
            found = {name: told(placement) for name, placement in verdicts.unprotected.items()}
            for name in state.inventory.hosts.keys() - verdicts.unchecked:
                assert found.get(name) == truth.get(name), (seed, step, name)
            assert effort < math.inf or not verdicts.unchecked
            changes, before = changes + (truth != before), truth
            unchecked += len(verdicts.unchecked)
            kept += len(verdicts.validity) if effort == 0 else 0
    assert min(changes, unchecked, kept) > 5 * SEEDS


@pytest.fixture
def searched(monkeypatch):
    """Checks a state, and returns the hosts that needed a search."""
    rows, find = [], Rehoming.find

    def counted(self, guests, row):
        rows.append(row)
        return find(self, guests, row)

    def run(state):
        rows.clear()
        check(state)
        return {state.inventory.columns().ids[row] for row in rows}

    monkeypatch.setattr(Rehoming, "find", counted)
    return run


def racks_with(rule):
    """Three racks of six hosts. The first two hosts of each have a VM with a rule on that rack."""
    state = state_of({}, [])
    hosts = (host(f"{rack}{i}", labels={"rack": rack}) for rack in "abc" for i in range(6))
    AddHosts(hosts).run(state, 0)
    for name in (f"{rack}{i}" for rack in "abc" for i in range(2)):
        Adopt(name, (), [vm(f"on-{name}", 4, **rule(name[0]))]).run(state, 0)
    return state


@pytest.mark.parametrize(
    "rule",
    [
        lambda rack: {"requires": {"rack": rack}},
        lambda rack: {"groups": [Group.together(rack, by="rack")]},
    ],
    ids=["label", "together"],
)
def test_a_host_is_searched_again_only_once_its_vms_hosts_may_have_filled_up(searched, rule):
    state, found = racks_with(rule), []
    assert len(searched(state)) == 6
    for i in range(1, 6):
        Occupy(f"a{i}", {"memory": 5}).run(state, 0)
        found.append(searched(state))
    assert found[:4] == [set()] * 4
    assert {"a0"} <= found[4] <= {"a0", "a1"}
    assert list(check(state).unprotected) == ["a0"]


def test_a_change_in_one_group_leaves_the_other_groups_hosts_alone(searched):
    searched(state := racks_with(lambda rack: {"groups": [Group.apart(rack)]}))
    Adopt("c5", (), [vm("new", groups=[Group.apart("a")])]).run(state, 0)
    assert searched(state) == {"a0", "a1", "c5"}
    Move("new", "c4").run(state, 0)
    assert searched(state) == {"a0", "a1", "c4", "c5"}


@pytest.mark.parametrize("command", [Stop, Release])
def test_after_too_many_changes_to_trace_every_host_is_searched(searched, monkeypatch, command):
    monkeypatch.setattr("vmplan.planners.losses.changes._MOST_CHANGES", 2)
    searched(state := racks_with(lambda rack: {"requires": {"rack": rack}}))
    command(["on-a0", "on-a1", "on-b0"]).run(state, 0)
    instant.run(state)
    assert searched(state) >= {"b1", "c0", "c1"}


def test_an_unchecked_host_keeps_its_last_verdict():
    state = state_of({"a": 8, "b": 8}, [(vm("x", 6), "a"), (vm("y", 3), "b")])
    assert (check(state, 0).unprotected, check(state, 0).unchecked) == ({}, {"a", "b"})
    assert check(state).unprotected.keys() == {"a", "b"}
    Update([vm("x", 6, on_lost="forget")]).run(state, 0)
    verdicts = check(state, 0)
    assert ("a" in verdicts.unchecked, "a" in verdicts.unprotected) == (True, True)
    assert list(check(state).unprotected) == ["b"]
