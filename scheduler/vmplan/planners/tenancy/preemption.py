"""Room for a request that may evict others, on a host and under its queues' maxima. All or nothing.

A victim is migrated if that is enough and there is room. Otherwise it is stopped, and waits again.
Nobody is evicted for room that is on its way, nor for room that an earlier request is waiting for.
"""

from collections.abc import Iterable

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.ruleset import allowed
from vmplan.plan.action import Cause
from vmplan.planners import policy
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Migration, Proposal, deploy_after
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.victims import GRADES, Need, Place, Pool, Victims
from vmplan.tenants.queues import ancestry
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_HOSTS = 64
"""How many of the most promising hosts a search tries."""
_PLANS = 8
"""How many of those that can be cleared it compares."""


class Preemption:
    def __init__(
        self, tenants: TenantSnapshot, scorer: HostScorer, search: MigrationSearch
    ) -> None:
        self.found_no_victims = False
        """Whether a search in this cycle was in vain."""
        self.next_due: float | None = None
        """When the next request that has yet to wait for long enough may preempt."""
        self._tenants = tenants
        self._snapshot = snapshot = scorer.snapshot
        self._scorer = scorer
        self._migrations = search
        self._victims = Victims(snapshot, tenants, scorer.now)
        self._hopeless: set[object] = set()
        self._debt = {name: np.minimum(free, 0) for name, free in snapshot.hosts.free.items()}
        """What each host has promised beyond its capacity. Reservations are no promise."""
        self._leaving: dict[str, Floats] = {}

    def is_allowed(self, app: ApplicationRecord, record: VMRecord) -> bool:
        """Whether the settings let others be evicted for a VM. That happens once for each wait."""
        setting = self._tenants.tree.preemption(app.application.queue)
        return bool(setting and setting.preempt and record.vm.preempts and not record.preempted)

    def is_due(self, app: ApplicationRecord, record: VMRecord) -> bool:
        return self._due_at(app, record) <= self._scorer.now

    def is_entitled(self, app: ApplicationRecord, record: VMRecord) -> bool:
        """Whether a VM is pinned, or its queues are short of their guarantee."""
        path = ancestry(app.application.queue)
        return record.hard_pin is not None or self._victims.below_guarantee(path, record.shape)

    def attempt(self, app: ApplicationRecord, record: VMRecord) -> Proposal | None:
        """Evict for a VM that `is_allowed`, if it lacks room on the hosts or under a maximum."""
        snapshot, vm, leaf = self._snapshot, record.vm, app.application.queue
        if (due := self._due_at(app, record)) > self._scorer.now:
            self.next_due = due if self.next_due is None else min(self.next_due, due)
            return None
        kind = (
            (leaf, record.shape, vm.priority, record.cluster) if snapshot.plain(record) else vm.id
        )
        if kind in self._hopeless or self._tenants.objection(app, ()):
            return None
        full = [a.key for a in app.accounts if a.objection(record.shape, False)]
        if any(key.kind != "queue" for key in full):
            return None
        legal = allowed(
            snapshot.checks(record), snapshot.hosts.fits(record.shape, snapshot.hosts.usable)
        )
        if not legal.any() or (not full and (legal & snapshot.hosts.fits(record.shape)).any()):
            return None
        need = Need(record, ancestry(leaf), tuple(key.name for key in full))
        if (pool := self._victims.pool(need)) is None:
            self._hopeless.add(kind)
            return None
        try:
            legal = self._scorer.feasibility.feasible(record, legal, ())
            if self._awaits_room(need, legal):
                return None
            proposal = self._search(need, pool, legal)
        except policy.Veto:
            return None
        if proposal is None:
            self._hopeless.add(kind)
        return proposal

    def _awaits_room(self, need: Need, legal: Mask) -> bool:
        """Whether a request fits once what is leaving has gone. If so, that is spoken for."""
        hosts, shape, leaving = self._snapshot.hosts, need.record.shape, self._departures()
        soon = legal & hosts.fits(
            shape, {name: self._room(name) + leaving[name] for name, _ in shape}
        )
        accounts = self._tenants.queue_accounts(need.path)
        if not soon.any() or any(a.objection(shape, False, a.leaving) for a in accounts):
            return False
        for name, amount in shape:
            leaving[name][soon.argmax()] -= amount
        self._victims.expect(need)
        return True

    def _search(self, need: Need, pool: Pool, legal: Mask) -> Proposal | None:
        snapshot, record, victims = self._snapshot, need.record, self._victims
        over = self._over_maxima(need)
        if over and (chosen := victims.choose(need, over, pool.anywhere)) is None:
            self.found_no_victims = True
            return None
        if over and chosen and (roomy := legal & snapshot.hosts.fits(record.shape)).any():
            row = self._scorer.best(record, roomy, snapshot.checks(record))
            return self._evict(need, row, chosen)
        # A host that owes room to an arrival is looked at again once its departures are over.
        owing = [(self._debt[name] < 0) & (self._leaving[name] > 0) for name, _ in record.shape]
        settling = legal & np.any(owing, axis=0)
        plans: list[tuple[tuple[int, int], int, list[VMRecord]]] = []
        for row, bound in self._promising(need, pool, legal & ~settling):
            if plans and (len(plans) == _PLANS or min(plans, key=_cost)[0] <= bound):
                break
            host, local = snapshot.hosts.ids[row], pool.local[row]
            lack = over | {Place(r, host): n - self._room(r).item(row) for r, n in record.shape}
            # In the usual order a small victim can use up what the guarantee had to spare.
            for order in local, sorted(local, key=lambda victim: victim.shape, reverse=True):
                if chosen := victims.choose(need, lack, order, pool.anywhere if over else ()):
                    plans.append(((max(map(victims.grade, chosen)), len(chosen)), row, chosen))
                    break
        if not plans:
            self.found_no_victims |= not settling.any()
            return None
        return self._evict(need, *min(plans, key=_cost)[1:])

    def _promising(self, need: Need, pool: Pool, mask: Mask) -> list[tuple[int, tuple[int, int]]]:
        """The hosts that victims could clear, by the least grade and number that it would take."""
        lacks = {name: amount - self._room(name) for name, amount in need.record.shape}
        enough = [np.all([frees[r] >= lacks[r] for r in lacks], axis=0) for frees in pool.frees]
        grade = len(GRADES) - np.sum(enough, axis=0)
        count = np.max([np.ceil(lacks[name] / pool.largest[name]) for name in lacks], axis=0)
        rows = np.flatnonzero(mask & enough[-1] & (count > 0))
        rows = rows[np.lexsort((pool.first[rows], count[rows], grade[rows]))[:_HOSTS]]
        return [(row, (grade.item(row), int(count.item(row)))) for row in rows.tolist()]

    def _room(self, resource: str) -> Floats:
        """A reservation keeps what is free, but nobody is evicted to fill it."""
        return np.maximum(self._snapshot.hosts.free[resource], self._debt[resource])

    def _over_maxima(self, need: Need) -> dict[Place, float]:
        """What its own victims must free under each maximum: enough whichever others go first."""
        over: dict[Place, float] = {}
        for account in self._tenants.queue_accounts(need.full):
            for name, amount in need.record.shape:
                if name in account.maximum:
                    excess = account.assumed[name] + amount - account.maximum[name]
                    lack = max(min(amount, excess), excess - account.leaving[name])
                    over[Place(name, queue=account.key.name)] = lack
        return over

    def _evict(self, need: Need, row: int, victims: list[VMRecord]) -> Proposal:
        snapshot, over = self._snapshot, self._over_maxima(need)
        for name, amount in need.record.shape:
            self._debt[name][row] = min(0, self._room(name).item(row) - amount)
        snapshot.arrive(need.record, row)
        # A migration frees nothing under a maximum.
        stopped = list(self._victims.choose(need, over, victims) or ()) if over else []
        snapshot.busy.update(victim.vm.id for victim in stopped)
        moves: list[Migration] = []
        for victim in victims:
            if victim.vm.id in snapshot.busy:  # It is stopped, or moves with an earlier victim.
                continue
            if found := self._migrations.move(victim):
                moves += found
            else:
                stopped.append(victim)
                snapshot.busy.add(victim.vm.id)
        for victim in stopped:
            self._tenants.count_as_leaving(victim)
        self._count_departures([*(move.record for move in moves), *stopped])
        return deploy_after(Cause.PREEMPT, need.record, snapshot.hosts.ids[row], moves, stopped)

    def _due_at(self, app: ApplicationRecord, record: VMRecord) -> float:
        setting = self._tenants.tree.preemption(app.application.queue)
        assert setting is not None
        return max(record.requested_at + setting.preempt_after, self._snapshot.work.preempt_at)

    def _departures(self) -> dict[str, Floats]:
        """The room on each host that actions under way will free, and that is not spoken for."""
        if not self._leaving:
            snapshot = self._snapshot
            self._leaving = {
                name: np.zeros(len(free)) for name, free in snapshot.hosts.free.items()
            }
            self._count_departures(snapshot.vms[vm] for vm in snapshot.leaving)
        return self._leaving

    def _count_departures(self, records: Iterable[VMRecord]) -> None:
        for record in records:
            for name, amount in record.shape:
                if name in self._leaving:
                    self._leaving[name][self._snapshot.hosts.rows[record.host or ""]] += amount


def _cost(plan: tuple[tuple[int, int], int, list[VMRecord]]) -> tuple[int, int]:
    return plan[0]
