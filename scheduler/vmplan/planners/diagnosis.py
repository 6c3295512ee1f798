"""Why a VM has no host to go to, worked out by the rules that the planners ask.

Each host is counted once, under the first rule that it fails, so the last is the nearest miss.
"""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, amounts_of, describe, plain, total
from vmplan.cluster.rules.terms import MATCHED
from vmplan.cluster.tuning import Tuning
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.moves.groups import move_group
from vmplan.planners.snapshot import Snapshot
from vmplan.values import some, span


@attrs.frozen
class WaitReason:
    """One reason why a VM waits."""

    kind: str
    message: str
    hosts: int = attrs.field(default=0, kw_only=True)
    """How many hosts it rules out."""
    host: str | None = attrs.field(default=None, kw_only=True)
    """The one of them that comes nearest."""
    vm: str | None = attrs.field(default=None, kw_only=True)
    """The VM that is in the way."""
    lacks: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)


def no_host(snapshot: Snapshot, record: VMRecord, tuning: Tuning, now: float) -> list[WaitReason]:
    """The main cause and then the others; nothing if some host would take the VM."""
    return _Diagnosis(Feasibility(snapshot, tuning, now)).causes(record, record.shape)


def no_move(snapshot: Snapshot, record: VMRecord, tuning: Tuning, now: float) -> list[WaitReason]:
    """The same for a VM that is to leave its host, with all that must go with it."""
    return _Diagnosis(Feasibility(snapshot, tuning, now)).blockers(record)


class _Diagnosis:
    def __init__(self, feasibility: Feasibility) -> None:
        self.feasibility = feasibility
        self.snapshot = feasibility.snapshot

    def blockers(self, record: VMRecord, deep: bool = True) -> list[WaitReason]:
        snapshot = self.snapshot
        drained = record.host in snapshot.draining
        wanted = {r.vm.id for r in snapshot.residents(record.host or "")} if drained else ()
        members = move_group(snapshot, record, wanted)
        together = total(m.shape for m in members) if _one_host(members) else None
        with snapshot.trial():
            snapshot.lift(members)
            for member in members:
                why = self.feasibility.immobile(member)
                causes = (
                    [WaitReason("immobile", why)]
                    if why
                    else self.causes(member, member.shape, deep)
                )
                if causes and member is not record:
                    text = f"{member.vm.id} must move with it, and cannot: {causes[0].message}"
                    return [WaitReason("convoy", text, vm=member.vm.id), *causes[1:]]
                if causes:
                    return causes
            if together and (causes := self.causes(record, together, deep)):
                others = some(member.vm.id for member in members[1:])
                return [
                    WaitReason("convoy", f"it moves with {others}; {causes[0].message}"),
                    *causes[1:],
                ]
        return [WaitReason("veto", record.veto)] * bool(drained and record.veto)

    def causes(self, record: VMRecord, shape: Shape, deep: bool = True) -> list[WaitReason]:
        snapshot, hosts = self.snapshot, self.snapshot.hosts
        left = ~hosts.only([record.home or ""])
        if not (count := int(left.sum())):
            return [WaitReason("no_hosts", f"there are no {'other ' * bool(record.home)}hosts")]
        causes, extra = [], []
        short = hosts.shortfall(shape)
        for check in self.feasibility.checks(record):
            if check.hard and (out := left & ~check.allows).any():
                left = left & check.allows
                row = int(np.where(out, short, np.inf).argmin())
                text, rival = check.blame(row)
                if check.rule.kind == "replaces" and rival and deep:
                    text += ", which has to move first"
                    extra = self._stuck(record, hosts.ids[row])
                found = WaitReason(
                    check.rule.kind, text, hosts=int(out.sum()), host=hosts.ids[row], vm=rival
                )
                causes.append(found)
        counted = [_counted(cause, count) for cause in causes] + extra
        if not left.any():
            return [attrs.evolve(causes[-1], hosts=0, message=_refusal(causes)), *counted]
        if not (roomy := left & hosts.fits(shape)).any():
            return [*_no_room(hosts, shape, left, count), *counted]
        with snapshot.reservations_held(record.vm.priority, record.vm.id):
            if record.home is not None or (roomy & hosts.fits(shape)).any():
                return []
        return [self._reserved(roomy), *counted]

    def _stuck(self, replacer: VMRecord, host: str) -> list[WaitReason]:
        """Why one of the VMs that it replaces stays on a host."""
        targets = [self.snapshot.affinity.members((MATCHED, p)) for p in replacer.vm.replaces]
        for rival in self.snapshot.residents(host):
            vm = rival.vm.id
            if any(vm in each for each in targets) and (causes := self.blockers(rival, deep=False)):
                return [WaitReason("replaces", f"{vm} cannot move: {causes[0].message}", vm=vm)]
        return []

    def _reserved(self, roomy: Mask) -> WaitReason:
        rows = self.snapshot.hosts.rows
        holder = next(r for r in self.snapshot.reserving if roomy[rows[r.reserved or ""]])
        text = (
            f"the room on {holder.reserved} is reserved for {holder.vm.id}, "
            f"for another {span(holder.reserved_until - self.feasibility.now)} at most"
        )
        count = int(roomy.sum())
        text += f"; the other hosts with room, {count - 1}, are reserved too" * (count > 1)
        return WaitReason("reservation", text, hosts=count, host=holder.reserved, vm=holder.vm.id)


def _one_host(members: list[VMRecord]) -> bool:
    groups = (group for member in members for group in member.vm.groups)
    return len(members) > 1 and not any(g.keep == "together" and g.by for g in groups)


def _refusal(causes: list[WaitReason]) -> str:
    """The nearest miss. What its back end says comes too, since no rule of the user's shows it."""
    told = [cause for cause in causes[:-1] if cause.kind == "facts"]
    return f"no host can take it: {'; '.join(c.message for c in [*told, causes[-1]])}"


def _counted(cause: WaitReason, count: int) -> WaitReason:
    return attrs.evolve(cause, message=f"{cause.hosts:,} of {count:,} hosts: {cause.message}")


def _no_room(hosts: Columns, shape: Shape, legal: Mask, count: int) -> Iterator[WaitReason]:
    for name, _ in shape:
        if name not in hosts.capacity:
            known = ", ".join(sorted(hosts.capacity)) or "none"
            yield WaitReason("resource", f"no host has the resource {name!r}", hosts=count)
            yield WaitReason("resource", f"the hosts' resources are: {known}")
            return
    row = int(np.where(legal, hosts.shortfall(shape), np.inf).argmin())
    lacks = [(n, int(lack)) for n, units in shape if (lack := units - hosts.free[n].item(row)) > 0]
    yield WaitReason(
        "room",
        f"no host has room; the nearest, {hosts.ids[row]}, lacks {describe(lacks)}",
        hosts=int(legal.sum()),
        host=hosts.ids[row],
        lacks=amounts_of(lacks),
    )
    for name, units in shape:
        if short := int((legal & (hosts.free[name] < units)).sum()):
            line = f"needs {plain(units)} {name}: too little is free on {short} of {count} hosts"
            largest = hosts.usable[name][legal].max().item()
            yield WaitReason(
                "resource", line + f", and the largest has {plain(largest)}" * (largest < units)
            )
