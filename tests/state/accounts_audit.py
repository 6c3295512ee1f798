"""What must hold after every step, recomputed from the fleet's model and the live actions."""

import itertools
from collections import Counter, defaultdict
from fnmatch import fnmatchcase

import numpy as np
from hypothesis.stateful import RuleBasedStateMachine, invariant

from tests.state import rule_checker
from tests.state.fleet_model import ARRIVALS, RESOURCES, capacity
from vmplan import Operation, Tuning, Window
from vmplan.cluster.rules.affinity_index import GROUP, Layer
from vmplan.cluster.rules.terms import BESIDE, CONFLICTS, MATCHED, REPLACES
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.queries.recount import mismatches

HOSTS = ["h0", "h1", "h2", "h3"]
WINDOW = Window(count=2, age=3, retry=8)
TUNING = Tuning(attempts=3, strikes=1, rest=20, reserve_for=30)


def nonzero(counter):
    return {key: count for key, count in counter.items() if count}


class Audit(RuleBasedStateMachine):
    """The invariants. A subclass takes the steps, and keeps the model and the rows."""

    @property
    def state(self):
        return self.mirror.state

    @property
    def actions(self):
        return list(self.state.ledger.records.values())

    def rebuilt(self):
        rows = {table: sorted(rows.values()) for table, rows in self.tables.items()}
        return Mirror(rows, self.now, self.settings)

    def capacity(self, host):
        return capacity(self.fleet.hosts[host])

    def chain(self, name):
        return [record for record in self.actions if record.action.vm == name]

    def claims(self, host):
        live = [record.action for record in self.actions]
        return [a.vm for a in live if a.operation in ARRIVALS and a.host == host]

    def claimed(self, host, actions):
        arriving = [a.vm for a in actions if a.operation in ARRIVALS and a.host == host]
        return self.fleet.total(arriving) + self.fleet.growth(actions, host)

    def taken(self, host):
        live = [record.action for record in self.actions]
        return self.fleet.total(self.residents(host)) + self.claimed(host, live)

    def has_room(self, host, more):
        return not (self.taken(host) + more - self.capacity(host)) & more

    def residents(self, host):
        return [name for name, home in self.fleet.homes.items() if home == host]

    def promised(self, host):
        return self.residents(host) + self.claims(host)

    def check_books(self, state):
        columns, live = state.inventory.columns(), [record.action for record in self.actions]
        for row, host in enumerate(sorted(self.fleet.hosts)):
            book, used, size = state.inventory.hosts[host], self.promised(host), self.capacity(host)
            assert nonzero(book.allocated) == self.fleet.total(self.residents(host))
            assert nonzero(book.claimed) == self.claimed(host, live)
            assert nonzero(book.arriving) == self.claimed(host, self.fleet.flying.values())
            assert book.vms == columns.vms[row] == len(used)
            taken = self.taken(host)
            for name in RESOURCES:
                assert columns.capacity[name][row] == size[name]
                assert columns.free[name][row] == size[name] - taken[name]
            assert abs(columns.load[row] - np.mean([taken[r] / size[r] for r in RESOURCES])) < 1e-9

    @invariant()
    def the_accounts_are_the_sum_of_the_vms_and_the_actions(self):
        self.check_books(self.state)
        unsettled = {r.action.id for r in self.actions if r.state in ("applying", "timeout")}
        assert unsettled == set(self.fleet.flying)
        assert mismatches(self.state) == []

    @invariant()
    def a_timer_is_set_for_each_end(self):
        wakeups = self.state.wakeups
        for end in filter(None, map(self.end_of, self.wanted)):
            assert wakeups.urgent or self.decisions is not None or wakeups.due_at <= end

    def end_of(self, name):
        """When a VM's time is up. A deploy in flight has met the deadline."""
        vm = self.fleet.vms[name]
        if name in self.started_at:
            return vm.ttl and self.started_at[name] + vm.ttl
        sent = any(action.vm == name for action in self.fleet.flying.values())
        return None if sent else vm.deadline and self.requested_at[name] + vm.deadline

    @invariant()
    def no_vm_is_lost_or_stuck(self):
        inventory, wakeups = self.state.inventory, self.state.wakeups
        assert set(inventory.vms) == self.wanted | self.released
        assert nonzero(inventory.counts) == Counter(vm.state for vm in inventory.vms.values())
        for name, record in inventory.vms.items():
            chain = [other.action for other in self.chain(name)]
            assert all(first.id in then.after for first, then in itertools.pairwise(chain))
            assert record.vm == self.fleet.vms[name]
            assert record.released == (name in self.released)
            assert (name in inventory.waiting) == (record.state == "waiting")
            if name in self.fleet.homes:
                assert record.state == ("off" if name in self.fleet.off else "running")
                assert record.host == self.fleet.homes[name]
                assert not chain or chain[0].operation is not Operation.DEPLOY
                assert chain or not record.released or record.retry_at > self.now
            elif chain:
                assert (record.state, record.host) == ("starting", chain[0].host)
            elif record.state == "parked":
                assert record.host is None
                assert record.failures >= TUNING.attempts or name in self.may_be_parked
            else:
                assert (record.state, record.host) == ("waiting", None)
                due = 0 if wakeups.urgent or self.decisions is not None else wakeups.due_at
                assert due <= self.now + WINDOW.retry or record.retry_at > self.now
                assert record.retry_at <= self.now + WINDOW.retry
                self.check_a_vm_that_fits_has_a_cycle_coming(record)

    def check_a_vm_that_fits_has_a_cycle_coming(self, record):
        wakeups, name = self.state.wakeups, record.vm.id
        if any(map(self.chain, record.vm.beside)):
            return  # It could not start before its leader's action has ended, which wakes it.
        if self.decisions is None and not wakeups.urgent and record.retry_at <= self.now:
            for host, book in self.state.inventory.hosts.items():
                held = book.status.resting_until or set(book.reservations) - {name}
                at_home = record.last_cluster in (None, book.host.cluster)
                if at_home and not held and self.welcome(name, host):
                    soon = max(record.requested_at + WINDOW.age, self.now + 1)
                    assert wakeups.due_at <= soon, f"{name} could go to {host}"

    def welcome(self, name, host):
        """Whether a host has room for a VM, and no rule objects whichever actions succeed."""
        fleet, vm = self.fleet, self.fleet.vms[name]
        if not self.has_room(host, fleet.total([name])):
            return False
        planned = {n: [h for h in fleet.hosts if n in self.promised(h)] for n in fleet.vms}
        final = fleet.final(record.action for record in self.actions)
        together = rule_checker.united(fleet.vms, fleet.hosts, final | {name: host})
        return not (
            fleet.objections(name, host, final)
            or rule_checker.rivals(vm, fleet.hosts[host], fleet.vms, fleet.hosts, planned)
            or any(
                a == name and b in final and (a, b, group) not in together
                for a, b, group in rule_checker.ties(fleet.vms)
            )
        )

    @invariant()
    def the_affinity_index_equals_a_recount(self):
        affinity, fleet = self.state.inventory.affinity, self.fleet
        known = [fleet.vms[name] for name in self.state.inventory.vms]
        members, columns = defaultdict(set), self.state.inventory.columns()
        for vm in known:
            for pattern in (*vm.conflicts, *vm.replaces, *vm.beside):
                for other in (o for o in known if fnmatchcase(o.id, pattern)):
                    members[MATCHED, pattern].add(other.id)
            for term in (
                *((CONFLICTS["conflicts" not in vm.soft], pattern) for pattern in vm.conflicts),
                *((BESIDE["beside" not in vm.soft], leader) for leader in vm.beside),
                *((REPLACES, pattern) for pattern in vm.replaces),
                *((GROUP, group.name) for group in vm.groups),
                *((GROUP, group.name, group.domain) for group in vm.groups if group.domain),
            ):
                members[term].add(vm.id)
        assert {(t, n) for n in affinity.terms for t in affinity.terms[n]} == {
            (term, name) for term in members for name in members[term]
        }
        final = fleet.final(record.action for record in self.actions)
        layers = {
            Layer.PLANNED: [(n, host) for host in fleet.hosts for n in self.promised(host)],
            Layer.PRESENT: [(n, host) for host in fleet.hosts for n in fleet.on(host)],
            Layer.FINAL: final.items(),
            Layer.STAYING: [(n, host) for n, host in final.items() if n in fleet.on(host)],
        }
        for term, names in members.items():
            assert set(affinity.members(term)) == names
            for layer, pairs in layers.items():
                counts = Counter(h for n, h in pairs if n in names)
                found = affinity.count_others(term, layer, "", columns)
                assert found.tolist() == [counts[host] for host in columns.ids]

    @invariant()
    def the_rows_give_back_what_is_in_memory(self):
        twin = self.rebuilt().state
        self.check_books(twin)
        assert twin.inventory.vms == self.state.inventory.vms
        assert twin.ledger.records == self.state.ledger.records
        assert twin.ledger.held == self.state.ledger.held
        assert twin.images.prefetches == self.state.images.prefetches
        assert twin.unsent.deploys == self.state.unsent.deploys
        assert twin.ledger.next_id == self.state.ledger.next_id
        assert twin.inventory.affinity.routes == self.state.inventory.affinity.routes
        assert twin.inventory.hosts.keys() == self.fleet.hosts.keys()
        for host, book in twin.inventory.hosts.items():
            assert book.status == self.state.inventory.hosts[host].status
            assert book.reservations == self.state.inventory.hosts[host].reservations
            assert book.images_in_use == self.state.inventory.hosts[host].images_in_use
            assert book.host == self.fleet.hosts[host]
            assert book.dependent == self.state.inventory.hosts[host].dependent

    def check_room_in_every_order(self, action):
        """Brute force: the arrival, with any of the earlier ones, and only what those follow."""
        live = {r.action.id: r.action for r in self.actions if r.action.id <= action.id}
        orders = {frozenset(self.ancestry(action.id, live))}
        for other in live.values():
            if other.operation in ARRIVALS and other.host == action.host:
                orders |= {done | self.ancestry(other.id, live) for done in orders}
        for done in orders:
            homes = dict(self.fleet.homes)
            for step in (live[key] for key in sorted(done) if live[key].vm):
                homes[step.vm] = None if step.operation is Operation.TERMINATE else step.host
            there = [name for name, home in homes.items() if home == action.host]
            grown = self.fleet.growth([a for a in live.values() if a.vm in there], action.host)
            excess = self.fleet.total(there) + grown - self.capacity(action.host)
            assert not excess & self.fleet.total([action.vm]), f"{action} may find no room"

    def ancestry(self, action_id, live):
        earlier = (self.ancestry(i, live) for i in live[action_id].after if i in live)
        return {action_id}.union(*earlier)
