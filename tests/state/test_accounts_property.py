"""Whatever happens, in whatever order, the accounts stay true and no host is overfilled.

Nor do we break a hard rule at any instant, and once left alone the cluster comes to rest.
"""

import attrs
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from tests.state import rule_checker
from tests.state.accounts_audit import HOSTS
from tests.state.accounts_calls import ENDS, Calls, dice
from tests.state.accounts_steps import host_ids, pick, picks
from tests.state.fleet_model import VMS
from vmplan import Group, InputError
from vmplan.cluster.wakeups import Wake
from vmplan.planners.proposal import Proposal
from vmplan.state.commands.base import ConsoleCommand
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.hosts import Decommission, Fence, Undrain
from vmplan.state.cycle import begin_cycle
from vmplan.state.queries.drain import drain_status
from vmplan.state.queries.explain import explain
from vmplan.state.sync import hosts as sync
from vmplan.state.sync.report import InventoryReport
from vmplan.state.triggers import after_cycle

RULES = [
    {},
    {"beside": ["v0"]},
    {"beside": ["v1"]},
    {"beside": ["v3"], "soft": ["beside"]},
    {"conflicts": ["v[23]"]},
    {"conflicts": ["v[4-7]"], "soft": ["conflicts"]},
    {"replaces": ["v0"]},
    {"replaces": ["v[01]"]},
    {"pin": "h1"},
    {"pin": "h0", "replaces": ["v[01]"]},
    {"hosts": ["h0", "h2"], "soft": ["hosts"]},
    {"requires": {"rack": "r0"}},
    *({"requirement": text} for text in rule_checker.REQUIREMENTS),
    {"movable": False},
    {"groups": [Group.together("host")]},
    {"groups": [Group.together("rack", by="rack")]},
    {"groups": [Group.together("rack", by="rack"), Group.apart("hosts")]},
    {"groups": [Group.together("liked", hard=False)]},
    {"groups": [Group.apart("hosts")]},
    {"groups": [Group.apart("pairs", by="rack", limit=2)]},
    *({"groups": [Group.apart("domains", by="rack", domain=domain)]} for domain in "ab"),
]
TIES = [{"beside": ["v1"]}, {"groups": [Group.together("host")]}]
starts = {
    "per_host": st.sampled_from([1, None]),
    "policy": st.sampled_from(["spread", "pack"]),
    "prompt": st.sampled_from([True, True, False]),
    "fetches": st.booleans(),
    "paused": st.booleans(),
    "random": dice,
}


def ruled(vm, rules):
    """A VM with other rules. None of them is about itself or a later VM, so none is a cycle."""
    if vm.id in rules.get("beside", ()) or (vm.id in ("v0", "v1") and "replaces" in rules):
        rules = {}
    kept = {field: getattr(vm, field) for field in ("resources", "deadline", "ttl", "on_lost")}
    return attrs.evolve(VMS[vm.id], **kept, **rules)


class Accounts(Calls):
    @initialize(**starts)
    def start(self, per_host, policy, prompt, fetches, paused, random):
        self.open(per_host, policy, prompt, fetches, random.choices(ENDS, k=len(VMS)))
        for host in HOSTS[:3]:
            self.describe_host(host, memory=8, ratio=1, cluster="default")
        self.adopt(["v0", "v4"], "h0")
        self.adopt(["v2"], "h1")
        self.pause(paused)
        self.request(list(VMS)[:-1])
        if random.random() < 0.3:
            self.use(random)


class Rules(Calls):
    @initialize(
        **starts,
        # Few kinds of rule at a time, so that groups have several members.
        palette=st.lists(st.sampled_from(RULES), min_size=2, max_size=4),
        paints=st.lists(st.tuples(picks, picks), min_size=len(VMS), max_size=len(VMS)),
        memory=st.sampled_from([8, 12]),
    )
    def start(self, per_host, policy, prompt, fetches, paused, random, palette, paints, memory):
        self.open(per_host, policy, prompt, fetches, random.choices(ENDS, k=len(VMS)))
        self.palette = palette
        for number, host in enumerate(HOSTS):
            self.describe_host(host, memory, 1.5, "default", f"r{number % 2}")
        self.pause(paused)
        for name, (paint, _) in zip(VMS, paints, strict=True):
            self.fleet.vms[name] = ruled(self.fleet.vms[name], pick(palette, paint))
        if in_use := random.random() < 0.3:
            self.adopt_a_group(random)
        for name, (_, home) in zip(VMS, paints, strict=True):
            if home % 8 < len(HOSTS):
                self.adopt([name], HOSTS[home % 8])
        self.request(list(VMS))
        if in_use:
            self.rest()
            self.use(random)

    def adopt_a_group(self, random):
        """Small VMs that must move together. Chance seldom puts such on one host."""
        names, tie = ["v1", "v3", "v5"], random.choice(TIES)
        for name in names:
            self.fleet.vms[name] = ruled(self.fleet.vms[name], tie)
        self.adopt(names, random.choice(HOSTS))

    @rule(name=st.sampled_from(list(VMS)), paint=picks)
    def update(self, name, paint):
        if name not in self.released:
            self.fleet.vms[name] = ruled(self.fleet.vms[name], pick(self.palette, paint))
            Update([self.fleet.vms[name]]).run(self.state, self.now)
            self.commit()

    @precondition(lambda self: self.fleet.hosts)
    @rule(which=picks, verb=st.sampled_from(["drain", "drain", "cordon"]))
    def close(self, which, verb):
        host = pick(self.fleet.hosts, which)
        ConsoleCommand.by_kind[verb](host).run(self.state, self.now)
        if self.fleet.holds.get(host) in (None, "cordon"):
            self.fleet.holds[host] = verb
        self.commit()

    @precondition(lambda self: self.fleet.holds)
    @rule(which=picks)
    def undrain(self, which):
        host, fleet = pick(self.fleet.holds, which), self.fleet
        before = self.united() & rule_checker.united(fleet.vms, fleet.hosts, fleet.homes)
        try:
            Undrain(host).run(self.state, self.now)
            del fleet.holds[host]
        except InputError:
            assert fleet.holds[host] == "fenced"
            assert self.residents(host) or any(a.host == host for a in fleet.flying.values())
        assert before <= self.united(), "it has parted a move group"
        self.commit()

    def united(self):
        final = self.fleet.final(record.action for record in self.actions)
        return rule_checker.united(self.fleet.vms, self.fleet.hosts, final)

    @precondition(lambda self: len(self.fleet.hosts) > 2)
    @rule(which=picks, verb=st.sampled_from(["fence", "fence", "remove", "remove if empty"]))
    def lose(self, which, verb):
        host, fleet = pick(self.fleet.hosts, which), self.fleet
        touching = [a for a in fleet.flying.values() if host in (a.host, a.source)]
        try:
            if verb == "fence":
                Fence(host).run(self.state, self.now)
            else:
                Decommission(host, verb == "remove").run(self.state, self.now)
        except InputError:
            assert any(a.source for a in touching) or (verb != "remove" and fleet.on(host))
        else:
            assert verb != "remove if empty" or not fleet.on(host) or fleet.holds[host] == "fenced"
            fleet.holds[host] = "fenced"
            for action in (action for action in touching if action.source is None):
                fleet.end(action, action.operation == "terminate")
                self.wanted -= {action.vm} if action.operation == "terminate" else set()
            self.lose_fenced()
            if verb != "fence":
                del fleet.hosts[host], fleet.holds[host]
                fleet.lost.discard(host)
        self.commit()

    @rule(
        away=st.sampled_from([None, None, *HOSTS]),
        which=picks,
        to=st.sampled_from(["gone", "crashed"]) | host_ids,
    )
    def sync(self, away, which, to):
        """A look that misses a host, after an idle VM has moved, ended or crashed."""
        fleet, crashed = self.fleet, {}
        self.wait(1)
        self.now += 0.5
        usable = [h for h in fleet.hosts if h != away and fleet.holds.get(h) != "fenced"]
        busy = {record.action.vm for record in self.actions}
        idle = [n for n, home in fleet.homes.items() if home in usable and n not in busy]
        name = pick(idle or [None], which)
        if name and to in usable:
            fleet.homes[name] = to
        elif name and to == "crashed":
            crashed[name] = "a panic"
            self.crash(name)
        elif name and to == "gone":
            restarts = fleet.vms[name].on_lost == "restart"
            if restarts or name in fleet.found:  # Such a VM is not given up on a guess.
                away = None
            self.vanish(name, restarts)
        landed = [a for a in fleet.flying.values() if fleet.holds.get(a.host) != "fenced"]
        seen = fleet.final(landed) if which % 2 else fleet.homes
        hosts = [host for host in fleet.hosts.values() if host.id != away]
        running, off = {host.id: [] for host in hosts}, {host.id: [] for host in hosts}
        for name, host in seen.items():
            if host != away:
                (off if name in fleet.off else running)[host].append(fleet.vms[name])
        look = InventoryReport.of(hosts, self.now, running=running, off=off, crashed=crashed)
        sync.sync(self.state, look, self.now)
        fleet.lost = {away} & fleet.hosts.keys()
        self.commit()

    @rule()
    def rest(self):
        self.pause(False)
        self.settle(rounds=1)

    def check_the_end(self):
        """A settled cluster yields an empty plan, and says truly why the rest cannot be helped."""
        for name in sorted(self.wanted):
            if self.fleet.vms[name].ttl:
                self.amend(name, {"ttl": None})
        self.pause(False)
        self.settle(rounds=6)
        if self.actions:
            held = [record.action for record in self.actions if record.state == "ready"]
            assert held
            assert all(self.fleet.lost & {each.host, each.source} for each in held)
            self.regain_touch()
            self.settle(rounds=6)
        assert not self.actions
        self.state.wakeups.wake(Wake.HOSTS_OR_QUEUES)
        snapshot = begin_cycle(self.state, self.now)
        for decision in self.planner.decide(snapshot, self.now) if snapshot else ():
            assert not isinstance(decision, Proposal)
        after_cycle(self.state, self.now)
        fleet, inventory = self.fleet, self.state.inventory
        for name, record in inventory.vms.items():
            kinds = [reason.kind for reason in explain(self.state, name, self.now).reasons]
            assert "turn" not in kinds
            if (home := fleet.homes.get(name)) is None:
                continue
            vm, host = fleet.vms[name], fleet.hosts[home]
            broken = rule_checker.unsuited(vm, host)
            broken += rule_checker.lonely(vm, fleet.vms, fleet.hosts, fleet.homes)
            assert not broken or (record.breach and "breach" in kinds)
            if (broken or fleet.holds.get(home) == "drain") and self.free_to_go(record):
                for other in fleet.hosts.values():
                    resting = inventory.hosts[other.id].status.resting_until
                    if other is not host and other.cluster == host.cluster and not resting:
                        assert not self.welcome(name, other.id), f"{name} could go to {other.id}"
        for host in inventory.draining:
            assert drain_status(self.state, host, self.now).progress != "moving"
        self.regain_touch()

    def regain_touch(self):
        self.now += 1
        look = InventoryReport.of(self.fleet.hosts.values(), self.now)
        sync.sync(self.state, look, self.now)
        self.fleet.lost = set()
        self.commit()

    def free_to_go(self, record):
        tired = record.failures >= self.settings.tuning.attempts
        return record.vm.movable and not tired and record.host not in self.fleet.lost


def case_of(machine):
    share = settings.default.max_examples // 4
    machine.TestCase.settings = settings(
        max_examples=share,
        stateful_step_count=25,
        phases=[Phase.generate],  # Shrinking so long a run takes minutes.
        suppress_health_check=list(HealthCheck),
    )
    return machine.TestCase


TestAccounts = case_of(Accounts)
TestRules = case_of(Rules)
