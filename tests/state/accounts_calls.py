"""The steps that a caller takes on one VM: its operations, its size, and facts about it."""

import attrs
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests.state import rule_checker
from tests.state.accounts_steps import Steps, host_ids, pick, picks
from tests.state.fleet_model import SIZES, VMS, milli
from vmplan import Conflict, Facts, NotFound
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.inventory import Observe
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Perform, Reboot, Start, Stop
from vmplan.state.commands.vms import RecordFacts
from vmplan.state.queries.explain import explain

ENDS = [{}, {"ttl": 45}, {"deadline": 5}, {"on_lost": "restart"}, {"on_lost": "forget"}]
AMOUNTS = [{"memory": 1}, {"memory": 5}, {"memory": 7}, {"cpu": 0.8}, {"cpu": 0.2, "memory": 6}]
CALLS = "stop", "start", "reboot", "perform", "move", "resize"
SEEN = "running", "off", "crashed", "crashed", "gone"

amounts = st.sampled_from(AMOUNTS)
# Hypothesis draws a seed, not each step: a call then comes far more often when it can be accepted.
dice = st.randoms(use_true_random=True)


class Calls(Steps):
    @rule(random=dice)
    def use(self, random):
        """Calls, results and facts in quick succession."""
        for _ in range(8):
            step = random.choice([*["call"] * 4, *["result"] * 3, "observe", "measure"])
            which = random.randrange(24)
            if step == "result" and self.fleet.flying:
                for _ in range(len(self.fleet.flying)):
                    if self.fleet.flying:
                        self.result(which, random.choice([*["done"] * 6, "failed", "hopeless"]))
            elif step == "observe" and self.fleet.homes:
                self.observe(which, random.choice(SEEN), None)
            elif step == "measure" and self.fleet.homes:
                self.measure(which, random.choice(AMOUNTS))
            elif self.wanted:
                self.call(random)
            self.the_accounts_are_the_sum_of_the_vms_and_the_actions()

    @precondition(lambda self: self.wanted)
    @rule(random=dice)
    def call(self, random):
        """Calls back to back on one VM, which more often than not has a host, and a tie."""
        fleet = self.fleet
        tied = sorted(a for a, _, _ in rule_checker.united(fleet.vms, fleet.hosts, fleet.homes))
        name = random.choice([*tied * 3, *[*fleet.homes] * 3, *self.state.inventory.vms])
        verbs = [*CALLS, "resize", *["move"] * (5 if name in tied else 1)]
        for verb in random.choices(verbs, k=random.randint(1, 3)):
            if name not in self.state.inventory.vms:
                return
            records, first = dict(self.state.ledger.records), self.state.ledger.next_id
            vms = dict(self.state.inventory.vms)
            if verb == "move":
                receipt = self.move(name, random.choice([None, None, *fleet.hosts]))
            elif verb == "resize":
                receipt = self.resize(name, random.choice(AMOUNTS))
            else:
                receipt = self.in_place(name, verb, random.randrange(24))
            if receipt.refused and not receipt.accepted:
                after, refused = self.state.inventory.vms, {r.action.vm for r in receipt.refused}
                if verb in ("stop", "start"):  # Its other VM may be as wanted, and lose a failure.
                    vms |= {vm: after[vm] for vm in self.last_named if vm not in refused}
                assert (self.state.ledger.records, after) == (records, vms)
            gone = [records[key].action for key in records.keys() - self.state.ledger.records]
            assert not [a for a in gone if a.vm == name and a.cause in CALLS], "a call was undone"
            self.check_new_arrivals(first)
            assert explain(self.state, name, self.now).summary
            self.commit()

    def is_idle(self, name):
        return name in self.fleet.homes and name in self.wanted and not self.chain(name)

    def ends_up_off(self, name, approved_only=False):
        off = name in self.fleet.homes and name in self.fleet.off
        for record in self.chain(name):
            if not approved_only or self.state.ledger.plans.records[record.plan].approved:
                off = {"poweroff": True, "resume": False}.get(record.action.operation, off)
        return off

    def in_place(self, name, verb, other):
        names = [name] if other % 2 else [name, pick(self.state.inventory.vms, other // 2)]
        self.last_named = names
        sure = [
            n for n in names if self.is_idle(n) and (verb != "reboot" or n not in self.fleet.off)
        ]
        if verb == "perform":
            command = Perform(names, "snapshot")
        else:
            command = {"stop": Stop, "start": Start, "reboot": Reboot}[verb](names)
        receipt = command.run(self.state, self.now)
        refused = {refusal.action.vm for refusal in receipt.refused}
        assert refused.isdisjoint(sure)
        assert not [r for r in receipt.refused if r.reason in ("wrong_host", "dependency")]
        for each in set(names) - refused:
            if verb != "perform":
                assert self.ends_up_off(each) == (verb == "stop")
            if verb in ("perform", "reboot"):
                assert self.chain(each)[-1].action in receipt.accepted
        return receipt

    def move(self, name, to):
        fleet = self.fleet
        sure = to and self.may_surely_move(name, to)
        together = rule_checker.united(fleet.vms, fleet.hosts, self.final())
        together &= rule_checker.united(fleet.vms, fleet.hosts, fleet.homes)
        receipt = Move(name, to).run(self.state, self.now)
        assert not (receipt.refused and (sure or receipt.accepted))
        if not receipt.refused and to:
            assert to in (self.final()[name], fleet.homes.get(name))
        if receipt.accepted:
            still = rule_checker.united(fleet.vms, fleet.hosts, self.final())
            assert not [tie for tie in together - still if name in tie], "it has parted a group"
        return receipt

    def final(self):
        return self.fleet.final(record.action for record in self.actions)

    def may_surely_move(self, name, to):
        fleet = self.fleet
        if not self.is_idle(name) or any(name in tie for tie in rule_checker.ties(fleet.vms)):
            return False
        home = fleet.hosts[fleet.homes[name]]
        in_reach = home.id not in fleet.lost and home.cluster == fleet.hosts[to].cluster
        resting = self.state.inventory.hosts[to].status.resting_until
        return fleet.vms[name].movable and in_reach and not resting and self.welcome(name, to)

    def resize(self, name, resources):
        fleet, first = self.fleet, self.state.ledger.next_id
        under_way = [r.action for r in self.chain(name) if r.action.operation == "resize"]
        size = (fleet.new_sizes[under_way[0].id] if under_way else fleet.size(name)) | resources
        growth = milli(size) - fleet.total([name])
        fits = self.is_idle(name) and self.has_room(fleet.homes[name], growth)
        was_sent = name in fleet.homes or any(a.vm == name for a in fleet.flying.values())
        receipt = Resize(name, resources).run(self.state, self.now)
        assert not (receipt.refused and (fits or receipt.accepted))
        if receipt.accepted:
            *moves, resize = receipt.accepted
            assert resize.operation == "resize"
            assert fleet.new_sizes.setdefault(resize.id, size) == size
            assert not (fits and moves)
            if resize.id >= first:
                assert not (self.taken(resize.host) - self.capacity(resize.host)) & growth
        elif not receipt.refused and milli(size) != fleet.total([name]):
            assert not was_sent
            fleet.set_size(name, size)
        return receipt

    @rule(
        name=st.sampled_from(list(VMS)),
        changes=st.sampled_from([*({"resources": size} for size in SIZES), {"ttl": 9}, *ENDS[-4:]]),
    )
    def amend(self, name, changes):
        fleet = self.fleet
        if name not in self.wanted:
            return
        vm, old = attrs.evolve(fleet.vms[name], **changes), fleet.total([name])
        new = milli(vm.resources | fleet.found.get(name, {}))
        fits = name not in fleet.homes or (
            self.has_room(fleet.homes[name], new - old)
            and (new == old or name not in fleet.resized)
        )
        try:
            Update([vm]).run(self.state, self.now)
        except Conflict:
            assert not fits or (new != old and self.chain(name))
        else:
            assert fits
            fleet.vms[name] = vm
        self.commit()

    @precondition(lambda self: self.fleet.homes)
    @rule(which=picks, resources=amounts)
    def measure(self, which, resources):
        """A back end finds a VM's real size, which may be during its resize or its migration."""
        name = pick([*(r.action.vm for r in self.actions if r.claim), *self.fleet.homes], which)
        RecordFacts({name: Facts(resources=resources)}).run(self.state, self.now)
        self.fleet.found[name] = resources
        self.commit()

    @precondition(lambda self: self.state.inventory.vms)
    @rule(which=picks, seen=st.sampled_from(SEEN), host=st.none() | host_ids)
    def observe(self, which, seen, host):
        """A fact counts only for a VM with no action in flight, and only if it is of its host."""
        fleet = self.fleet
        name = pick([*fleet.homes, *self.state.inventory.vms], which)
        in_flight = any(action.vm == name for action in fleet.flying.values())
        counts = not in_flight and name in fleet.homes and host in (None, fleet.homes[name])
        resumes = seen == "crashed" and counts and self.crash(name)
        try:
            Observe(name, seen, host, "").run(self.state, self.now)
        except Conflict:
            assert in_flight or (seen == "running" and not counts)
        except NotFound:
            assert host not in fleet.hosts
        if resumes:
            assert self.state.inventory.vms[name].restarting
        elif counts and seen == "gone":
            self.vanish(name, restarts=fleet.vms[name].on_lost == "restart")
        elif counts and seen == "running":
            fleet.off.discard(name)
        elif counts:
            fleet.off.add(name)
        self.commit()

    def crash(self, name):
        """Returns whether the VM is to be started again."""
        if name in self.fleet.off:
            return False
        on_lost, to_stop = self.fleet.vms[name].on_lost, self.ends_up_off(name, True)
        self.fleet.off.add(name)
        if on_lost == "forget":
            self.let_go([name])
        return on_lost == "restart" and name in self.wanted and not to_stop
