"""Hosts for a gang's placeholders, and the swap of a real VM for one.

A gang that cannot have all its room now holds what it can, so that it is not starved. But only one
gang does so at a time, or two would each hold half of what both need; and none does that would not
fit the empty hosts.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import Shape, shape_of, total
from vmplan.cluster.view import View
from vmplan.planners.choice import Choice, Holding
from vmplan.planners.chooser import Chooser, allowed
from vmplan.planners.policy import Veto
from vmplan.tenants.application import TaskGroup, member_of
from vmplan.tenants.tenant import Tenant, exceeds, task_group_of
from vmplan.tenants.view import TenantView


def stand_in(group: TaskGroup) -> VMRecord:
    """A placeholder as the rules see it. No rule about other VMs can name it."""
    vm = member_of(group)
    object.__setattr__(vm, "id", f"\N{EMPTY SET} {group.name}")
    return VMRecord(vm, shape_of(vm.resources), VMState.WAITING, None, 0, 0)


def never_fits(view: View, tenant: Tenant) -> str:
    """Why a gang's placeholders would not fit even if nothing else ran; empty if they might."""
    hosts, counts = view.hosts, Counter(p.task_group for p in tenant.placeholders.values())
    for name, count in counts.items():
        group, record = tenant.task_groups[name], stand_in(tenant.task_groups[name])
        legal = allowed(view.checks(record), hosts.fits(record.shape, hosts.usable))
        each = [hosts.usable[r][legal] // units for r, units in record.shape if legal.any()]
        room = int(np.min(each, axis=0).clip(0, group.per_host or count).sum()) if each else 0
        if room < count:
            return f"even when empty, the hosts hold only {room} of its {count} {name}"
    for resource, need in total(tenant.size(p.task_group) for p in tenant.placeholders.values()):
        if need > hosts.usable[resource][hosts.open].sum():
            return f"even when empty, the hosts have too little {resource}"
        for account in tenant.accounts:
            if need > account.maximum.get(resource, need):
                return f"it needs more {resource} than the limit of {account.key}"
    return ""


class Gangs:
    def __init__(self, view: TenantView, chooser: Chooser) -> None:
        self._view = view
        self._chooser = chooser
        self._partial = {n for n, t in view.tenants.items() if not t.whole and _held(t)}

    def hold(self, tenant: Tenant) -> Choice | None:
        """Place the placeholders that wait, largest first."""
        view, name = self._view, tenant.application.id
        pending = [i for i, placeholder in tenant.placeholders.items() if placeholder.pending]
        pending.sort(
            key=lambda i: sorted(tenant.size(tenant.placeholders[i].task_group)), reverse=True
        )
        if not tenant.whole and never_fits(view, tenant):
            return None
        records = {group: stand_in(found) for group, found in tenant.task_groups.items()}
        taken = Counter((p.task_group, p.host) for p in tenant.placeholders.values() if p.host)
        rows: dict[int, int] = {}
        held: Shape = ()
        full = set()
        with view.trial() as keep:
            for index in pending:
                if (group := tenant.placeholders[index].task_group) in full:
                    continue
                record, most = records[group], tenant.task_groups[group].per_host
                crowded = [
                    h or "" for (g, h), n in taken.items() if most and g == group and n >= most
                ]
                size = total([held, record.shape])
                row = (
                    None
                    if view.objection(tenant, size)
                    else self._best(record, ~view.hosts.only(crowded))
                )
                if row is None:
                    full.add(group)
                    continue
                view.arrive(record, row)
                taken[group, view.hosts.ids[row]] += 1
                rows[index], held = row, size
            incomplete = bool(full) and not tenant.whole
            if not rows or (incomplete and self._partial and name not in self._partial):
                return None
            keep()
        (self._partial.add if incomplete else self._partial.discard)(name)
        view.charge(tenant, held)
        hosts = {index: view.hosts.ids[row] for index, row in rows.items()}
        return Choice(record, holding=Holding(name, tenant.order, hosts))

    def swaps(self, tenant: Tenant, records: list[VMRecord]) -> Iterator[Choice]:
        """Give each VM that has one a placeholder, on that one's host if its rules allow."""
        view, hosts = self._view, self._view.hosts
        for record in records:
            if not (idle := self.idle(tenant, record)):
                continue
            checks = list(view.checks(record))
            legal = allowed(checks, hosts.open)
            row = self._choose(record, legal & hosts.only(idle))
            if (
                row is None
                and (row := self._choose(record, legal & hosts.fits(record.shape))) is None
            ):
                continue
            index = idle.get(hosts.ids[row], next(iter(idle.values())))
            if hosts.ids[row] in idle:
                hosts.hold(row, record.shape, -1)
            view.arrive(record, row)
            tenant.placeholders[index] = tenant.placeholders[index]._replace(taker=record.vm.id)
            yield Choice(record, hosts.ids[row], placeholder=index)

    def idle(self, tenant: Tenant, record: VMRecord) -> dict[str, int]:
        """The placeholders that a VM could take, one for each host."""
        group = task_group_of(record.vm, tenant.task_groups)
        if group is None or not tenant.placeholders or exceeds(record.shape, tenant.size(group)):
            return {}
        found = tenant.placeholders.items()
        return {p.host or "": index for index, p in found if p.idle and p.task_group == group}

    def _best(self, record: VMRecord, mask: Mask) -> int | None:
        view = self._view
        return self._choose(
            record, allowed(view.checks(record), mask & view.hosts.fits(record.shape))
        )

    def _choose(self, record: VMRecord, mask: Mask) -> int | None:
        try:
            return (
                self._chooser.best(record, mask, self._view.checks(record)) if mask.any() else None
            )
        except Veto:
            return None


def _held(tenant: Tenant) -> bool:
    return any(placeholder.host for placeholder in tenant.placeholders.values())
