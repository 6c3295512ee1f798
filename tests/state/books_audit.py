"""What must hold after every step, recomputed from the fleet's model and the live actions."""

from collections import Counter

import numpy as np
from hypothesis.stateful import RuleBasedStateMachine, invariant

from tests.state.fleet_model import ARRIVALS, RESOURCES, capacity, total
from vmplan import Operation, Window
from vmplan.state.mirror import Mirror

HOSTS = ["h0", "h1", "h2"]
WINDOW = Window(count=2, age=3, retry=8)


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

    def claims(self, host, states=("waiting", "ready", "applying", "timeout")):
        live = [record.action for record in self.actions if record.state in states]
        return [a.vm for a in live if a.operation in ARRIVALS and a.host == host]

    def residents(self, host):
        return [name for name, home in self.fleet.homes.items() if home == host]

    def promised(self, host):
        return self.residents(host) + self.claims(host)

    def check_books(self, state):
        columns = state.inventory.columns()
        for row, host in enumerate(HOSTS):
            book, used, size = state.inventory.hosts[host], self.promised(host), self.capacity(host)
            assert nonzero(book.allocated) == total(self.residents(host))
            assert nonzero(book.claimed) == total(self.claims(host))
            assert nonzero(book.arriving) == total(self.claims(host, ("applying", "timeout")))
            assert book.vms == columns.vms[row] == len(used)
            taken = total(used)
            for name in RESOURCES:
                assert columns.capacity[name][row] == size[name]
                assert columns.free[name][row] == size[name] - taken[name]
            assert abs(columns.load[row] - np.mean([taken[r] / size[r] for r in RESOURCES])) < 1e-9

    @invariant()
    def the_books_are_the_sum_of_the_vms_and_the_actions(self):
        self.check_books(self.state)
        unsettled = {r.action.id for r in self.actions if r.state in ("applying", "timeout")}
        assert unsettled == set(self.fleet.flying)

    @invariant()
    def no_vm_is_lost_or_stuck(self):
        inventory, cadence = self.state.inventory, self.state.cadence
        assert set(inventory.vms) == self.wanted | self.released
        assert nonzero(inventory.counts) == Counter(vm.state for vm in inventory.vms.values())
        for name, record in inventory.vms.items():
            chain = [other.action for other in self.actions if other.action.vm == name]
            assert record.released == (name in self.released)
            assert (name in inventory.waiting) == (record.state == "waiting")
            if name in self.fleet.homes:
                assert record.state in ("running", "off")
                assert record.host == self.fleet.homes[name]
                assert not chain or chain[0].operation is not Operation.DEPLOY
                assert chain or not record.released or record.retry_at > self.now
            elif chain:
                assert (record.state, record.host) == ("starting", chain[0].host)
            else:
                assert (record.state, record.host) == ("waiting", None)
                due = 0 if cadence.urgent or self.choices is not None else cadence.due_at
                assert due <= self.now + WINDOW.retry or record.retry_at > self.now
                assert record.retry_at <= self.now + WINDOW.retry
                self.check_a_vm_that_fits_has_a_cycle_coming(record)

    def check_a_vm_that_fits_has_a_cycle_coming(self, record):
        cadence, size = self.state.cadence, total([record.vm.id])
        if self.choices is None and not cadence.urgent and record.retry_at <= self.now:
            for host in self.fleet.hosts.values():
                fits = not (total(self.promised(host.id)) + size - capacity(host)) & size
                if fits and record.vm.cluster in (None, host.cluster):
                    assert cadence.due_at <= record.requested_at + WINDOW.age

    @invariant()
    def the_rows_give_back_what_is_in_memory(self):
        twin = self.rebuilt().state
        self.check_books(twin)
        assert twin.inventory.vms == self.state.inventory.vms
        assert twin.ledger.records == self.state.ledger.records
        assert twin.ledger.next_id == self.state.ledger.next_id
        for host, book in twin.inventory.hosts.items():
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
            for step in map(live.get, sorted(done)):
                homes[step.vm] = None if step.operation is Operation.TERMINATE else step.host
            there = [name for name, home in homes.items() if home == action.host]
            excess = total(there) - self.capacity(action.host)
            assert not excess & total([action.vm]), f"{action} may find no room"

    def ancestry(self, action_id, live):
        earlier = (self.ancestry(i, live) for i in live[action_id].after if i in live)
        return {action_id}.union(*earlier)
