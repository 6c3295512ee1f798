"""Placing a gang's placeholders, and swapping real VMs in for them.

A gang that cannot have all its room at once holds what it can get, so that it does not starve. Only
one gang may do so at a time, or two could each hold half of what both need. A gang that would not
fit even on empty hosts holds nothing.
"""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.host_registry import mark
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape, shape_of, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.vm import VM
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import GangHosts, Proposal, deploy
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.application import MAX_GANG, Gang, TaskGroup
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot
from vmplan.values import MAX_NAME


def placeholder_vm(group: TaskGroup) -> VMRecord:
    """A VM that stands for a placeholder. Its odd ID keeps other VMs' rules from applying to it."""
    name = f"\N{EMPTY SET} {group.name}"[:MAX_NAME]
    vm = VM(name, group.resources, cluster=group.cluster, requires=group.requires)
    return VMRecord(vm, shape_of(vm.resources), VMState.WAITING, None, 0, 0)


def never_fits(snapshot: Snapshot, app: ApplicationRecord) -> str:
    """Why a gang's placeholders would not fit even if nothing else ran; empty if they might."""
    hosts, counts = snapshot.hosts, Counter(p.task_group for p in app.placeholders.values())
    for name, count in counts.items():
        group, record = app.task_groups[name], placeholder_vm(app.task_groups[name])
        legal = allowed(snapshot.checks(record), hosts.fits(record.shape, hosts.usable))
        room = 0
        if legal.any():
            per_resource = [hosts.usable[r][legal] // units for r, units in record.shape]
            room = int(np.min(per_resource, axis=0).clip(0, group.per_host or count).sum())
        if room < count:
            return f"even when empty, the hosts hold only {room} of its {count} {name}"
    for resource, need in total(app.size(p.task_group) for p in app.placeholders.values()):
        if need > hosts.usable[resource][hosts.schedulable].sum():
            return f"even when empty, the hosts have too little {resource}"
        for account in app.accounts:
            if need > account.maximum.get(resource, need):
                return f"it needs more {resource} than the limit of {account.key}"
    return ""


class GangPlacer:
    def __init__(self, tenants: TenantSnapshot, scorer: HostScorer) -> None:
        self._tenants = tenants
        self._snapshot = scorer.snapshot
        self._scorer = scorer
        self._partial = {name for name, a in tenants.applications.items() if a.held and not a.whole}
        """The gangs that hold only a part of their room."""
        self._hopeless: set[Gang | None] = set()
        """The gangs that found no room in this cycle. An equal gang need not be tried."""

    def place(self, app: ApplicationRecord) -> GangHosts | None:
        """Find hosts for an application's waiting placeholders."""
        snapshot, name, gang = self._snapshot, app.application.id, app.application.gang
        starting = not (app.whole or app.held)
        if starting and gang in self._hopeless:
            return None
        pending: dict[str, list[int]] = {}
        for index, placeholder in app.placeholders.items():
            if placeholder.pending:
                pending.setdefault(placeholder.task_group, []).append(index)
        limited = app.why_over_limit(total(app.size(g) * len(pending[g]) for g in pending))
        all_or_none = starting and bool(self._partial)
        if limited and (all_or_none or all(app.why_over_limit(app.size(g)) for g in pending)):
            return None
        with snapshot.trial() as keep:
            possible = app.whole or not never_fits(snapshot, app)
            hosts = self._find_room(app, pending) if possible else {}
            incomplete = len(hosts) < app.wanted and not app.whole
            if not hosts or (incomplete and all_or_none):
                if starting and not limited:
                    self._hopeless.add(gang)
                return None
            keep()
        mark(self._partial, name, incomplete)
        self._tenants.charge(app, total(app.size(app.placeholders[i].task_group) for i in hosts))
        return GangHosts(name, app.order, hosts)

    def swaps(
        self, app: ApplicationRecord, records: list[VMRecord]
    ) -> Iterator[tuple[VMRecord, Proposal | None]]:
        """Each VM that has a placeholder, with its deploy, or with None if no host allows it."""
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
            home = row if row in rows else self._placeholder_to_give_up(record, rows)
            index = rows[home].pop()
            if not rows[home]:
                del rows[home]
                masks[group][home] = False
            if home == row:
                hosts.hold(row, record.shape, -1)
            snapshot.arrive(record, row)
            yield record, deploy(record, hosts.ids[row])._replace(placeholder=index)

    def _find_room(self, app: ApplicationRecord, pending: dict[str, list[int]]) -> dict[int, str]:
        """A host for each placeholder. Task groups go by fewest hosts, then by largest size."""
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        records = {group: placeholder_vm(app.task_groups[group]) for group in pending}
        legal = {g: allowed(snapshot.checks(r), hosts.schedulable) for g, r in records.items()}
        order = sorted(pending, key=lambda g: (-legal[g].sum(), records[g].shape), reverse=True)
        found: dict[int, str] = {}
        held: Shape = ()
        for group in order:
            record, limit = records[group], app.task_groups[group].per_host or MAX_GANG
            counts = Counter(p.host for p in app.placeholders.values() if p.task_group == group)
            mask = legal[group] & ~hosts.only(h for h, n in counts.items() if h and n >= limit)
            for index in pending[group]:
                if app.why_over_limit(size := total([held, record.shape])):
                    break
                if (row := self._choose(record, mask & hosts.fits(record.shape))) is None:
                    break
                snapshot.arrive(record, row)
                found[index], held = hosts.ids[row], size
                counts[hosts.ids[row]] += 1
                mask[row] = counts[hosts.ids[row]] < limit
        return found

    def _swap_host(self, record: VMRecord, held: Mask) -> int | None:
        """The host for a member: a placeholder's, unless rules, failures or overbooking forbid."""
        hosts = self._snapshot.hosts
        in_place = held & hosts.fits(tuple((name, 0) for name, _ in record.shape))
        elsewhere = hosts.fits(record.shape)
        trusted = ~hosts.only(record.failed_on)
        if self._scorer.healthy is not None:
            trusted &= self._scorer.healthy
        for mask in in_place & trusted, elsewhere & trusted, in_place, elsewhere:
            if (row := self._choose(record, mask)) is not None:
                return row
        return None

    def _placeholder_to_give_up(self, record: VMRecord, rows: Collection[int]) -> int:
        """For a VM that starts elsewhere: the row of a placeholder, preferably where it failed."""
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
