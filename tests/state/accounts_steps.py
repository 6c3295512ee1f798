"""What users, operators and drivers do to VMs, as steps of a stateful test.

The machine drives the pure state as the writer would. It judges by a model of the real fleet that
is built from the actions sent and the results given, and by sums of its own.
"""

import contextlib
import sys

import attrs
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests.state.accounts_audit import HOSTS, TUNING, WINDOW, Audit
from tests.state.fleet_model import ARRIVALS, IMAGES, VMS, Fleet
from vmplan import Action, Host, InputError, Limits, Operation, Outcome, Plan
from vmplan.cluster.wakeups import Wake
from vmplan.planners.planner import Planner
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply_all
from vmplan.state.batch import advance, tick
from vmplan.state.commands.base import ConsoleCommand
from vmplan.state.commands.images import Prefetch
from vmplan.state.commands.plans import Pause, Resume, Submit
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.commands.vms import Adopt, Release, Request
from vmplan.state.cycle import begin_cycle
from vmplan.state.persistence.tables import HISTORY, LIVE_TABLES
from vmplan.state.state import Abilities, Settings
from vmplan.state.triggers import after_cycle

picks = st.integers(0, 23)
host_ids = st.sampled_from(HOSTS)
vm_ids = st.lists(st.sampled_from(list(VMS)), min_size=1, max_size=3)


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


def arrivals(decision):
    actions = decision.actions if isinstance(decision, Proposal) else []
    return [(action.vm, action.host) for action in actions if action.operation in ARRIVALS]


class Steps(Audit):
    def open(self, per_host, policy, prompt, fetches, ends):
        self.prompt = prompt
        limits = Limits(per_host=per_host, timeout=10, manual=["default"], approval_timeout=30)
        operations = [o for o in (*Operation, "snapshot") if fetches or o != "prefetch"]
        driver = Abilities(operations, aborts=True)
        self.settings = Settings(limits, WINDOW, TUNING, policy, driver=driver)
        self.planner = Planner(policy, tuning=TUNING)
        self.tables = {table: {} for table in (*LIVE_TABLES, HISTORY)}
        self.now, self.fleet = 0, Fleet()
        for vm, end in zip(VMS.values(), ends, strict=True):
            self.fleet.vms[vm.id] = attrs.evolve(vm, **end)
        self.wanted, self.released, self.may_be_parked = set(), set(), set()
        self.stopping = set()
        self.requested_at, self.started_at = {}, {}
        self.nested = 0
        self.restart()

    def commit(self):
        self.lose_fenced()
        self.keep_time()
        for action in advance(self.state, self.now):
            assert action.vm not in self.released or action.operation is Operation.TERMINATE
            # What the same pass went on to cancel was still open when this action was sent.
            journal = self.state.ledger.journal
            later = journal[journal.index(self.state.ledger.records[action.id]) :]
            self.fleet.send(action, {record.action for record in (*self.actions, *later)})
        changes = self.mirror.flush()
        for table, keys in changes.delete.items():
            for key in keys:
                self.tables[table].pop(key, None)
        for table, rows in changes.put.items():
            self.tables[table].update((row[0], row) for row in rows)
        self.released &= {*self.fleet.homes, *(a.vm for a in self.fleet.flying.values())}
        for name in VMS.keys() - self.wanted - self.released:
            self.may_be_parked.discard(name)
            self.fleet.resized.discard(name)
            for notes in self.requested_at, self.started_at, self.fleet.found:
                notes.pop(name, None)
        self.stopping = {r.action.vm for r in self.actions if r.action.operation == "poweroff"}
        if self.decisions is None and self.state.wakeups.urgent:
            self.nested += 1
            assert self.nested < 12, "cycles follow each other with no time between"
            self.begin_cycle()
            self.nested -= 1

    def lose_fenced(self):
        """What is on a fenced host has stopped, unless a migration may yet save it."""
        fleet = self.fleet
        for name, home in list(fleet.homes.items()):
            moving = any(action.vm == name for action in fleet.flying.values())
            if fleet.holds.get(home) == "fenced" and not moving:
                self.vanish(name, restarts=fleet.vms[name].on_lost != "forget")

    def vanish(self, name, restarts):
        del self.fleet.homes[name]
        if not restarts:
            self.wanted.discard(name)
        elif name in self.fleet.off | self.stopping:
            self.may_be_parked.add(name)

    def keep_time(self):
        for name in sorted(self.wanted):
            self.requested_at.setdefault(name, self.now)
            if name in self.fleet.homes:
                self.started_at.setdefault(name, self.now)
            if (end := self.end_of(name)) and end <= self.now:
                self.let_go([name])

    def let_go(self, names):
        self.wanted.difference_update(names)
        self.released.update(names)

    @rule()
    def restart(self):
        self.mirror, self.decisions = self.rebuilt(), None
        self.commit()

    @rule(
        host=host_ids,
        memory=st.sampled_from([4, 8, 10]),
        ratio=st.sampled_from([1, 1.5]),
        cluster=st.sampled_from(["default", "default", "lab"]),
        rack=st.sampled_from(["r0", "r1", None]),
    )
    def describe_host(self, host, memory, ratio, cluster, rack="r0"):
        options = {"overcommit": {"cpu": ratio}, "labels": {"rack": rack} if rack else {}}
        made = Host(host, {"cpu": 1, "memory": memory}, cluster=cluster, max_images=2, **options)
        self.fleet.hosts[host] = made
        self.state.inventory.add_hosts([made])
        self.commit()

    @rule(names=vm_ids)
    def request(self, names):
        try:
            Request([self.fleet.vms[name] for name in names]).run(self.state, self.now)
            self.wanted.update(names)
        except InputError:
            assert self.released.intersection(names)
        self.commit()

    @rule(names=vm_ids, host=host_ids)
    def adopt(self, names, host):
        if host not in self.fleet.hosts:
            return
        elsewhere = {name for other in self.fleet.hosts for name in self.fleet.on(other)}
        elsewhere -= set(self.fleet.on(host))
        try:
            Adopt(host, (), [self.fleet.vms[name] for name in names], trust_books=True).run(
                self.state, self.now
            )
        except InputError:
            fenced = self.fleet.holds.get(host) == "fenced"
            assert fenced or (elsewhere | self.released).intersection(names)
        else:
            assert not elsewhere.intersection(names)
            for name in set(names) - set(self.fleet.on(host)):
                self.fleet.boot(name, host)
            self.wanted.update(names)
        self.commit()

    @precondition(lambda self: self.unsent_arrivals())
    @rule(which=picks, how=st.sampled_from(["shrink", "recluster", "adopt"]), go=st.booleans())
    def undercut(self, which, how, go):
        """Aim a change at an arrival that is planned or queued, which chance seldom does."""
        name, host = pick(self.unsent_arrivals(), which)
        if how == "adopt":
            self.adopt([name], host)
        else:
            self.describe_host(host, *((4, 1, "default") if how == "shrink" else (8, 1, "lab")))
        if go:
            self.pause(False)

    def unsent_arrivals(self):
        unsent = [r.action for r in self.actions if r.state in ("waiting", "ready")]
        planned = [pair for decision in self.decisions or () for pair in arrivals(decision)]
        planned = [(name, host) for name, host in planned if host in self.fleet.hosts]
        return planned + [(a.vm, a.host) for a in unsent if a.operation in ARRIVALS]

    @precondition(lambda self: Operation.PREFETCH in self.settings.driver.operations)
    @rule(image=st.sampled_from(IMAGES))
    def announce(self, image):
        Prefetch(image).run(self.state, self.now)
        self.commit()

    @rule(per_host=st.sampled_from([1, 2, None]), timeout=st.sampled_from([3, 10, 60]))
    def configure(self, per_host, timeout):
        limits = attrs.evolve(self.settings.limits, per_host=per_host, timeout=timeout)
        Reconfigure(limits=limits).run(self.state, self.now)
        self.settings = attrs.evolve(self.settings, limits=limits)
        self.commit()

    @rule(paused=st.booleans())
    def pause(self, paused):
        command = Pause(None) if paused else Resume(None)
        command.run(self.state, self.now)
        self.commit()

    @rule(names=vm_ids)
    def release(self, names):
        Release(names).run(self.state, self.now)
        self.let_go(names)
        self.commit()

    def begin_cycle(self):
        snapshot = begin_cycle(self.state, self.now)
        self.decisions = list(self.planner.decide(snapshot, self.now)) if snapshot else []
        if self.prompt or not self.decisions:
            self.admit(len(self.decisions), fresh=True)

    @precondition(lambda self: self.decisions is not None)
    @rule(count=st.sampled_from([1, len(VMS)]))
    def admit(self, count, fresh=False):
        first = self.state.ledger.next_id
        apply_all(self.state, self.decisions[:count], self.now)
        stale = (Wake.REFUSED, None) in self.state.wakeups.events
        assert not (fresh and stale), "the planner and the applier disagree"
        self.check_new_arrivals(first)
        self.decisions = self.decisions[count:] or None
        if self.decisions is None:
            after_cycle(self.state, self.now)
        self.commit()

    @precondition(lambda self: self.state.inventory.vms)
    @rule(
        steps=st.lists(st.tuples(picks, picks, host_ids, picks), min_size=1, max_size=5),
        optimizes=st.sampled_from([None, None, "default"]),
    )
    def submit(self, steps, optimizes):
        """Actions that mostly suit their VMs, each perhaps after an earlier or a live one."""
        homes, plan = dict(self.fleet.homes), []
        for which, verb, host, follows in steps:
            name = pick(self.state.inventory.vms, which)
            earlier = [action.name for action in plan] * 2 + list(self.state.ledger.records)
            options = {"name": str(len(plan)), "after": earlier[follows % 6 :][:1]}
            if name not in homes:
                plan.append(Action.deploy(name, host=host, **options))
            elif homes[name] != host:
                plan.append(Action.migrate(name, source=homes[name], host=host, **options))
            else:
                others = ["poweroff", "resume", "deploy", "reboot", "resize"]
                operation = pick(["terminate"] * 3 + others, verb)
                plan.append(Action(operation, name, host, **options))
            homes[name] = host
        self.hand_in(plan, optimizes)

    @precondition(lambda self: self.fleet.homes)
    @rule(which=picks, leaders=st.lists(st.integers(0, 1), min_size=2, max_size=4))
    def replace(self, which, leaders):
        """Terminate up to two VMs of one host, and send others there, each after one of them."""
        homes, busy = self.fleet.homes, self.state.ledger.chains
        host = pick(homes.values(), which)
        leaving = self.residents(host)[:2]
        plan = [Action.terminate(name, host=host) for name in leaving]
        others = [n for n in self.state.inventory.vms if homes.get(n) != host and n not in busy]
        for name, leader in zip(others, leaders, strict=False):
            operation, after = "migrate" if name in homes else "deploy", [pick(leaving, leader)]
            plan.append(Action(operation, name, host, source=homes.get(name), after=after))
        self.hand_in(plan, None)

    def hand_in(self, plan, optimizes):
        first = self.state.ledger.next_id
        with contextlib.suppress(InputError):  # A host has left the cluster that it optimises.
            Submit(Plan(plan, optimizes=optimizes)).run(self.state, self.now)
        self.check_new_arrivals(first)
        self.commit()

    def check_new_arrivals(self, first):
        for record in self.actions:
            if record.action.id >= first and record.action.operation in ARRIVALS:
                self.check_room_in_every_order(record.action)

    @precondition(lambda self: self.fleet.flying)
    @rule(which=picks, outcome=st.sampled_from([*["done"] * 3, "failed", "absent", "hopeless"]))
    def result(self, which, outcome):
        action, ledger = pick(self.fleet.flying.values(), which), self.state.ledger
        self.fleet.end(action, outcome == "done")
        if outcome == "done" and action.operation is Operation.TERMINATE:
            self.wanted.discard(action.vm)
        record = ledger.records[action.id]
        if outcome != "hopeless":
            ledger.probed(record, Outcome(outcome), self.now)
        else:
            ledger.report(action.id, Outcome.FAILED, self.now, blame="hopeless")
            if action.operation == "deploy" and action.vm in self.wanted and not record.aborting:
                assert self.state.inventory.vms[action.vm].state == "parked"
                self.may_be_parked.add(action.vm)
        self.commit()

    @precondition(lambda self: self.fleet.flying)
    @rule(outcome=st.sampled_from(["done", "failed"]))
    def results(self, outcome):
        for _ in range(len(self.fleet.flying)):
            self.result(0, outcome)

    @precondition(lambda self: self.actions)
    @rule(which=picks, verb=st.sampled_from([*["approve"] * 2, "cancel", "cancel_plan", "abort"]))
    def operate(self, which, verb):
        record = pick(self.actions, which)
        target = record.action.id if verb in ("cancel", "abort") else record.plan
        ConsoleCommand.by_kind[verb](target).run(self.state, self.now)
        self.commit()

    @rule(seconds=st.sampled_from([1, 4, 40]))
    def wait(self, seconds):
        self.now += seconds
        tick(self.state, self.now)
        self.commit()

    def settle(self, rounds=5):
        """Let every action succeed, and time pass. There is an end to them."""
        first = self.state.ledger.next_id
        self.prompt = True
        if self.decisions is not None:
            self.admit(len(self.decisions))
        for _ in range(rounds):
            while self.fleet.flying:
                self.result(0, "done")
                assert self.state.ledger.next_id < first + 6 * len(VMS), "it never settles"
            self.wait(40)

    def check_the_end(self):
        pass

    def teardown(self):
        """Once all is released, nothing is left."""
        if sys.exc_info()[0] is not None or not hasattr(self, "mirror"):
            return
        self.check_the_end()
        self.release(list(VMS))
        self.pause(False)
        self.results("failed")
        self.settle()
        assert (self.fleet.homes, self.state.inventory.vms, self.actions) == ({}, {}, [])
        self.check_books(self.state)
