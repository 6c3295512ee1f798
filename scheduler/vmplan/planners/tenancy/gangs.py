"""Hosts for a gang's placeholders, and the swap of a real VM for one.

A gang that cannot have all its room now holds what it can, so that it is not starved. But only one
gang does so at a time, or two would each hold half of what both need; and none does that would not
fit the empty hosts.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape, shape_of, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import GangHosts, Proposal, deploy
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.application import MAX_GANG, Gang, TaskGroup, member_of
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot


def stand_in(group: TaskGroup) -> VMRecord:
    """A placeholder as the rules see it. No rule about other VMs can name it."""
    vm = member_of(group)
    object.__setattr__(vm, "id", f"\N{EMPTY SET} {group.name}")
    return VMRecord(vm, shape_of(vm.resources), VMState.WAITING, None, 0, 0)


def never_fits(snapshot: Snapshot, app: ApplicationRecord) -> str:
    """Why a gang's placeholders would not fit even if nothing else ran; empty if they might."""
    hosts, counts = snapshot.hosts, Counter(p.task_group for p in app.placeholders.values())
    for name, count in counts.items():
        group, record = app.task_groups[name], stand_in(app.task_groups[name])
        legal = allowed(snapshot.checks(record), hosts.fits(record.shape, hosts.usable))
        each = [hosts.usable[r][legal] // units for r, units in record.shape if legal.any()]
        room = int(np.min(each, axis=0).clip(0, group.per_host or count).sum()) if each else 0
        if room < count:
            return f"even when empty, the hosts hold only {room} of its {count} {name}"
    for resource, need in total(app.size(p.task_group) for p in app.placeholders.values()):
        if need > hosts.usable[resource][hosts.schedulable].sum():
            return f"even when empty, the hosts have too little {resource}"
        for account in app.accounts:
            if need > account.maximum.get(resource, need):
                return f"it needs more {resource} than the limit of {account.key}"
    return ""


class Gangs:
    def __init__(self, tenants: TenantSnapshot, scorer: HostScorer) -> None:
        self._tenants = tenants
        self._snapshot = scorer.snapshot
        self._scorer = scorer
        self._gathering = {
            name for name, t in tenants.applications.items() if t.held and not t.whole
        }
        """The gangs that hold only a part of their room."""
        self._hopeless: set[Gang | None] = set()
        """The gangs that found no room on the hosts, and so never will in this cycle."""

    def hold(self, app: ApplicationRecord) -> GangHosts | None:
        """Place the placeholders that wait."""
        snapshot, name, gang = self._snapshot, app.application.id, app.application.gang
        fresh = not (app.whole or app.held)
        if fresh and gang in self._hopeless:
            return None
        pending: dict[str, list[int]] = {}
        for index, placeholder in app.placeholders.items():
            if placeholder.pending:
                pending.setdefault(placeholder.task_group, []).append(index)
        limited = self._tenants.objection(
            app, total(app.size(g) * len(pending[g]) for g in pending)
        )
        all_or_none = fresh and bool(self._gathering)
        if limited and (
            all_or_none or all(self._tenants.objection(app, app.size(g)) for g in pending)
        ):
            return None
        with snapshot.trial() as keep:
            possible = app.whole or not never_fits(snapshot, app)
            hosts = self._find_room(app, pending) if possible else {}
            incomplete = len(hosts) < app.wanted and not app.whole
            if not hosts or (incomplete and all_or_none):
                if fresh and not limited:
                    self._hopeless.add(gang)
                return None
            keep()
        if incomplete:
            self._gathering.add(name)
        else:
            self._gathering.discard(name)
        self._tenants.charge(app, total(app.size(app.placeholders[i].task_group) for i in hosts))
        return GangHosts(name, app.order, hosts)

    def swaps(
        self, app: ApplicationRecord, records: list[VMRecord]
    ) -> Iterator[tuple[VMRecord, Proposal | None]]:
        """Each VM that has a placeholder, with its deploy, or with None if it may go nowhere."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        idle: dict[str | None, dict[int, list[int]]] = {}
        for index, placeholder in app.placeholders.items():
            if placeholder.idle:
                rows = idle.setdefault(placeholder.task_group, {})
                rows.setdefault(hosts.rows[placeholder.host or ""], []).append(index)
        masks = {group: hosts.only(hosts.ids[row] for row in rows) for group, rows in idle.items()}
        for record in records:
            if not (rows := idle.get(group := app.task_group_for(record), {})):
                continue
            if (row := self._swap_host(record, masks[group])) is None:
                yield record, None
                continue
            home = row if row in rows else self._least_useful(record, rows)
            index = rows[home].pop()
            if not rows[home]:
                del rows[home]
                masks[group][home] = False
            if home == row:
                hosts.hold(row, record.shape, -1)
            snapshot.arrive(record, row)
            yield record, deploy(record, hosts.ids[row])._replace(placeholder=index)

    def _find_room(self, app: ApplicationRecord, pending: dict[str, list[int]]) -> dict[int, str]:
        """The task group with the fewest hosts to choose from goes first, and then the largest."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        records = {group: stand_in(app.task_groups[group]) for group in pending}
        legal = {
            group: allowed(snapshot.checks(r), hosts.schedulable).copy()
            for group, r in records.items()
        }
        found: dict[int, str] = {}
        held: Shape = ()
        for group in sorted(
            pending, key=lambda g: (-legal[g].sum(), records[g].shape), reverse=True
        ):
            record, mask = records[group], legal[group]
            most = app.task_groups[group].per_host or MAX_GANG
            crowd = Counter(p.host for p in app.placeholders.values() if p.task_group == group)
            mask &= ~hosts.only(host for host, count in crowd.items() if host and count >= most)
            for index in pending[group]:
                if self._tenants.objection(app, size := total([held, record.shape])):
                    break
                if (row := self._choose(record, mask & hosts.fits(record.shape))) is None:
                    break
                snapshot.arrive(record, row)
                found[index], held = hosts.ids[row], size
                crowd[hosts.ids[row]] += 1
                mask[row] = crowd[hosts.ids[row]] < most
        return found

    def _swap_host(self, record: VMRecord, held: Mask) -> int | None:
        """A placeholder's own host, unless rules, failures or lost capacity speak against it."""
        hosts, sound = self._snapshot.hosts, self._scorer.healthy
        in_place = held & hosts.fits(tuple((name, 0) for name, _ in record.shape))
        elsewhere = hosts.fits(record.shape)
        trusted = ~hosts.only(record.failed_on) & (True if sound is None else sound)
        for mask in in_place & trusted, elsewhere & trusted, in_place, elsewhere:
            if (row := self._choose(record, mask)) is not None:
                return row
        return None

    def _least_useful(self, record: VMRecord, rows: Collection[int]) -> int:
        """A VM that goes elsewhere gives up the placeholder where it failed, if there is one."""
        failed = (self._snapshot.hosts.rows.get(host, -1) for host in record.failed_on)
        return next((row for row in failed if row in rows), next(iter(rows)))

    def _choose(self, record: VMRecord, mask: Mask) -> int | None:
        if not mask.any():
            return None
        feasibility = self._scorer.feasibility
        checks = feasibility.checks(record)
        try:
            mask = feasibility.feasible(record, mask, checks)
            return self._scorer.best(record, mask, checks) if mask.any() else None
        except Veto:
            return None
