"""Victims for a request whose queue is short of its guarantee. All or nothing.

A victim is migrated if that is enough and there is room. Otherwise it is stopped, and waits again.
No victim takes its queue below a guarantee, so no two queues can preempt each other in turn.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.tagging import BESIDE
from vmplan.planners import policy
from vmplan.planners.choice import Choice, Move
from vmplan.planners.chooser import Chooser, allowed
from vmplan.planners.moves import Mover
from vmplan.tenants.accounts import Account, Key
from vmplan.tenants.queues import ROOT, lineage, units
from vmplan.tenants.tenant import Tenant
from vmplan.tenants.view import TenantView

PAUSE = 15.0
"""Between two cycles that search in vain."""
_HOSTS = 64
_FAILURES = 20


@attrs.frozen
class _Need:
    record: VMRecord
    path: tuple[str, ...]
    full: list[Account]
    """The queues whose maximum it would exceed."""


class Preemption:
    def __init__(self, view: TenantView, chooser: Chooser, mover: Mover) -> None:
        self._view = view
        self._chooser = chooser
        self._mover = mover
        self._hopeless: set[object] = set()
        self._residents: list[VMRecord] | None = None
        self._leaving: dict[str, Counter[str]] = {queue: Counter() for queue in view.tree.queues}

    def attempt(self, tenant: Tenant, record: VMRecord) -> Choice | None:
        """Nothing unless the VM lacks room on the hosts, or under its queues' maxima."""
        view, vm, now = self._view, record.vm, self._chooser.now
        setting = view.tree.preemption(leaf := tenant.application.queue)
        if setting is None or not setting.preempt or not vm.preempts or record.preempted:
            return None
        full = [a for a in tenant.accounts if a.objection(record.shape, False)]
        if any(a.key.kind != "queue" for a in full) or view.objection(tenant, ()):
            return None
        if not full and allowed(view.checks(record), view.hosts.fits(record.shape)).any():
            return None
        if (due := max(record.requested_at + setting.preempt_after, view.preempt_at)) > now:
            view.wake_at = min(view.wake_at, due)
            return None
        kind = (leaf, record.shape, vm.priority, vm.cluster) if view.plain(record) else vm.id
        if kind in self._hopeless or len(self._hopeless) >= _FAILURES:
            return None
        if (choice := self._search(_Need(record, lineage(leaf), full))) is None:
            self._hopeless.add(kind)
            view.preempted_in_vain = True
        return choice

    def _search(self, need: _Need) -> Choice | None:
        view, hosts, record = self._view, self._view.hosts, need.record
        if not (candidates := list(self._candidates(need))):
            return None
        by_host: dict[str, list[VMRecord]] = {}
        for victim in candidates:
            by_host.setdefault(victim.host or "", []).append(victim)
        mask = hosts.fits(record.shape, hosts.usable) & (
            hosts.only(by_host) | hosts.fits(record.shape)
        )
        mask = allowed(view.checks(record), mask)
        try:
            mask = policy.filtered(self._chooser.filters, record.vm, hosts, mask)
        except policy.Veto:
            return None
        rows = np.flatnonzero(mask)
        plans = []
        for row in rows[np.argsort(hosts.shortfall(record.shape)[rows], kind="stable")][
            :_HOSTS
        ].tolist():
            local = by_host.get(hosts.ids[row], [])
            # In the usual order a small victim can use up what the guarantee had to spare.
            for order in local, sorted(local, key=lambda victim: victim.shape, reverse=True):
                if victims := self._victims(need, row, order, candidates):
                    unwilling = sum(not victim.vm.preemptible for victim in victims)
                    plans.append((unwilling, len(victims), row, victims))
                    break
        return self._evict(need, *min(plans, key=lambda plan: plan[:3])[2:]) if plans else None

    def _candidates(self, need: _Need) -> Iterator[VMRecord]:
        """The VMs that the laws allow as victims, in the order in which they go."""
        view, tree, vm = self._view, self._view.tree, need.record.vm
        fences = {a.key.name for a in need.full}
        fence = next((q for q in need.path if q in fences or tree.queues[q].preemption_fence), ROOT)
        priority, asked = tree.priority(need.path[0], vm.priority), dict(need.record.shape)
        lawful = {
            leaf: self._may_take_from(need, leaf, fence)
            for leaf in set(view.leaves.values()) & tree.queues.keys()
        }
        for other in self._ordered():
            leaf = view.leaves[other.vm.application or ""]
            if (
                lawful.get(leaf)
                and other.vm.id not in view.busy
                and any(name in asked for name, _ in other.shape)
                and tree.priority(leaf, other.vm.priority) <= priority
            ):
                yield other

    def _may_take_from(self, need: _Need, leaf: str, fence: str) -> bool:
        tree, theirs = self._view.tree, lineage(leaf)
        setting = tree.preemption(leaf)
        if leaf == need.path[0] or fence not in theirs or (setting and not setting.preempt):
            return False
        # Below the queue that both share, the request must stay within a guarantee, and within all.
        short = [
            self._used(queue, name) + amount <= guarantee[name]
            for queue in need.path
            if queue not in theirs and (guarantee := units(tree.queues[queue].guarantee))
            for name, amount in need.record.shape
            if name in guarantee
        ]
        return _pinned(need.record) or (bool(short) and all(short))

    def _victims(
        self, need: _Need, row: int, local: Sequence[VMRecord], anywhere: Sequence[VMRecord]
    ) -> list[VMRecord] | None:
        chosen: list[VMRecord] = []
        lack = self._lack(need, row, chosen)
        for victim in (*local, *(anywhere if need.full else ())):
            if not any(lack):
                break
            more = [*chosen, victim]
            lawful = victim not in chosen and self._keeps_guarantees(need, more)
            if lawful and (less := self._lack(need, row, more)) != lack:
                chosen, lack = more, less
        if any(lack):
            return None
        for victim in reversed(chosen[:-1]):
            if not any(self._lack(need, row, rest := [v for v in chosen if v is not victim])):
                chosen = rest
        return chosen

    def _lack(self, need: _Need, row: int | None, victims: Sequence[VMRecord]) -> list[float]:
        """What is still missing on a host, and under each maximum, once some VMs are gone."""
        hosts, lack = self._view.hosts, []
        for name, amount in need.record.shape:
            if row is not None:
                freed = _sum(name, (v for v in victims if v.host == hosts.ids[row]))
                lack.append(max(0, amount - hosts.free[name].item(row) - freed))
            for account in (a for a in need.full if name in a.maximum):
                freed = _sum(name, (v for v in victims if account.key.name in self._path(v)))
                lack.append(max(0, account.assumed[name] + amount - account.maximum[name] - freed))
        return lack

    def _keeps_guarantees(self, need: _Need, victims: Sequence[VMRecord]) -> bool:
        """Whether the last victim's queues keep their guarantees, with all the victims gone."""
        last = victims[-1]
        return (_pinned(need.record) and last.host == need.record.vm.pin) or all(
            self._used(queue, name) - _sum(name, (v for v in victims if queue in self._path(v)))
            >= least
            for queue in self._path(last)
            if queue not in need.path
            for name, least in units(self._view.tree.queues[queue].guarantee).items()
            if name in dict(last.shape)
        )

    def _evict(self, need: _Need, row: int, victims: list[VMRecord]) -> Choice:
        view = self._view
        view.arrive(need.record, row)
        moves: list[Move] = []
        stopped = list(victims)
        for victim in victims:
            rest = [other for other in stopped if other is not victim]
            if victim.vm.id in view.busy:  # It went in an earlier victim's convoy.
                stopped = rest
            elif not any(self._lack(need, None, rest)) and (found := self._mover.move(victim)):
                moves, stopped = moves + found, rest
        stopped = [victim for victim in stopped if victim.vm.id not in view.busy]
        for victim in stopped:
            view.busy.add(victim.vm.id)
            self._mark(victim)
        moves += [Move(victim, None) for victim in stopped]
        return Choice(need.record, view.hosts.ids[row], tuple(moves), Errand.PREEMPT)

    def _ordered(self) -> list[VMRecord]:
        """Willing before unwilling, an application's first VM last, and otherwise newest first."""
        if self._residents is None:
            view, leaders = self._view, dict[str | None, str]()
            owned = [r for r in view.vms.values() if r.vm.application and r.host is not None]
            for record in sorted(owned, key=lambda record: record.order):
                leaders.setdefault(record.vm.application, record.vm.id)
                if record.released or record.errand is Errand.PREEMPT:
                    self._mark(record)
            self._residents = sorted(
                (r for r in owned if r.home and not self._spared(r)),
                key=lambda r: (
                    not r.vm.preemptible,
                    leaders[r.vm.application] == r.vm.id,
                    -r.order,
                ),
            )
        return self._residents

    def _spared(self, record: VMRecord) -> bool:
        """Pinned, leaving already, failing its actions, or with followers that it would strand."""
        view = self._view
        return bool(
            _pinned(record)
            or record.released
            or record.errand is Errand.PREEMPT
            or record.retry_at > self._chooser.now
            or view.hosts.standings[view.hosts.rows[record.host or ""]].lost
            or view.census.wearers((BESIDE[True], record.vm.id))
        )

    def _mark(self, victim: VMRecord) -> None:
        for queue in self._path(victim):
            self._leaving.setdefault(queue, Counter()).update(dict(victim.shape))

    def _used(self, queue: str, resource: str) -> int:
        self._ordered()
        return (
            self._view.accounts[Key("queue", queue)].assumed[resource]
            - self._leaving[queue][resource]
        )

    def _path(self, record: VMRecord) -> tuple[str, ...]:
        return lineage(self._view.leaves[record.vm.application or ""])


def _pinned(record: VMRecord) -> bool:
    return record.vm.pin is not None and "pin" not in record.vm.soft


def _sum(resource: str, records: Iterable[VMRecord]) -> int:
    return sum(amount for record in records for name, amount in record.shape if name == resource)
