"""Room for a request that may evict others, on a host and under its queues' maxima. All or nothing.

A victim is migrated if that is enough and there is room. Otherwise it is stopped, and waits again.
Nobody is evicted for room that is on its way, nor for room that an earlier request is waiting for.
"""

from collections.abc import Iterable

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners import policy
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Choice, Move
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.victims import GRADES, Need, Place, Pool, Victims
from vmplan.tenants.accounts import Account, Charge, Key, post
from vmplan.tenants.queues import ancestry
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

PAUSE = 15.0
"""Between two cycles that search in vain."""
_HOSTS = 64
"""How many of the most promising hosts a search tries."""
_PLANS = 8
"""How many of those that can be cleared it compares."""


class Preemption:
    def __init__(
        self, snapshot: TenantSnapshot, scorer: HostScorer, search: MigrationSearch
    ) -> None:
        self._snapshot = snapshot
        self._scorer = scorer
        self._migrations = search
        self._victims = Victims(snapshot, scorer.now)
        self._hopeless: set[object] = set()
        self._debt = {name: np.minimum(free, 0) for name, free in snapshot.hosts.free.items()}
        """What each host has promised beyond its capacity. Reservations are no promise."""
        self._leaving: dict[str, Floats] = {}

    def attempt(self, app: ApplicationRecord, record: VMRecord) -> Choice | None:
        """Nothing unless the VM lacks room on the hosts, or under its queues' maxima."""
        snapshot, vm, leaf = self._snapshot, record.vm, app.application.queue
        setting = snapshot.tree.preemption(leaf)
        if setting is None or not setting.preempt or not vm.preempts or record.preempted:
            return None
        due = max(record.requested_at + setting.preempt_after, snapshot.preempt_at)
        if due > self._scorer.now:
            snapshot.wake_at = min(snapshot.wake_at, due)
            return None
        kind = (
            (leaf, record.shape, vm.priority, record.cluster) if snapshot.plain(record) else vm.id
        )
        if kind in self._hopeless or snapshot.objection(app, ()):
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
            legal = policy.filtered(self._scorer.filters, vm, snapshot.hosts, legal)
            if self._awaits_room(need, legal):
                return None
            choice = self._search(need, pool, legal)
        except policy.Veto:
            return None
        if choice is None:
            self._hopeless.add(kind)
        return choice

    def _awaits_room(self, need: Need, legal: Mask) -> bool:
        """Whether a request fits once what is leaving has gone. If so, that is spoken for."""
        hosts, shape, leaving = self._snapshot.hosts, need.record.shape, self._departures()
        soon = legal & hosts.fits(
            shape, {name: self._room(name) + leaving[name] for name, _ in shape}
        )
        accounts = self._accounts(need.path)
        if not soon.any() or any(a.objection(shape, False, a.leaving) for a in accounts):
            return False
        for name, amount in shape:
            leaving[name][soon.argmax()] -= amount
        self._victims.expect(need)
        return True

    def _search(self, need: Need, pool: Pool, legal: Mask) -> Choice | None:
        snapshot, record, victims = self._snapshot, need.record, self._victims
        over = self._over_maxima(need)
        if over and (chosen := victims.choose(need, over, pool.anywhere)) is None:
            snapshot.preempted_in_vain = True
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
            snapshot.preempted_in_vain |= not settling.any()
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
        for account in self._accounts(need.full):
            for name, amount in need.record.shape:
                if name in account.maximum:
                    excess = account.assumed[name] + amount - account.maximum[name]
                    lack = max(min(amount, excess), excess - account.leaving[name])
                    over[Place(name, queue=account.key.name)] = lack
        return over

    def _evict(self, need: Need, row: int, victims: list[VMRecord]) -> Choice:
        snapshot, over = self._snapshot, self._over_maxima(need)
        for name, amount in need.record.shape:
            self._debt[name][row] = min(0, self._room(name).item(row) - amount)
        snapshot.arrive(need.record, row)
        # A migration frees nothing under a maximum.
        stopped = list(self._victims.choose(need, over, victims) or ()) if over else []
        snapshot.busy.update(victim.vm.id for victim in stopped)
        moves: list[Move] = []
        for victim in victims:
            # One that is busy is stopped, or has gone in an earlier victim's convoy.
            if victim.vm.id not in snapshot.busy and (found := self._migrations.move(victim)):
                moves += found
            elif victim.vm.id not in snapshot.busy:
                stopped.append(victim)
                snapshot.busy.add(victim.vm.id)
        for victim in stopped:
            path = ancestry(snapshot.leaves[victim.vm.application or ""])
            post(self._accounts(path), Charge(leaving=victim.shape), +1)
            moves.append(Move(victim, None))
        self._count_departures(move.record for move in moves)
        return Choice(need.record, snapshot.hosts.ids[row], tuple(moves), Errand.PREEMPT)

    def _departures(self) -> dict[str, Floats]:
        """The room on each host that actions under way will free, and that is not spoken for."""
        if not self._leaving:
            snapshot = self._snapshot
            self._leaving = {
                name: np.zeros(len(snapshot.hosts.ids)) for name in snapshot.hosts.free
            }
            busy = (snapshot.vms[vm] for vm in snapshot.busy if vm in snapshot.vms)
            self._count_departures(r for r in busy if r.home and (r.released or r.errand))
        return self._leaving

    def _count_departures(self, records: Iterable[VMRecord]) -> None:
        for record in records:
            for name, amount in record.shape:
                if name in self._leaving:
                    self._leaving[name][self._snapshot.hosts.rows[record.host or ""]] += amount

    def _accounts(self, queues: Iterable[str]) -> list[Account]:
        return [self._snapshot.accounts[Key("queue", queue)] for queue in queues]


def _cost(plan: tuple[tuple[int, int], int, list[VMRecord]]) -> tuple[int, int]:
    return plan[0]
