"""Why a VM has no host to go to, according to the same rules that the planners use.

Each host is counted once, under the first rule that it fails. So the last rule that rules out any
host is the nearest miss.
"""

from collections.abc import Iterator, Mapping
from typing import Literal

import attrs
import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.parts import amounts_lacking, parts_of, resource_of
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, describe, in_units, total
from vmplan.cluster.rules.rings import as_one_vm, unplaced_ring
from vmplan.cluster.rules.rule import RuleKind
from vmplan.cluster.rules.terms import MATCHED
from vmplan.cluster.tuning import Tuning
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.moves.groups import move_group
from vmplan.planners.placement.tied_sets import TiedSets
from vmplan.planners.snapshot import Snapshot
from vmplan.values import some, span

WaitKind = Literal[
    RuleKind, "approval", "backoff", "breach", "convoy", "dependency", "filter", "gang", "hardware",
    "headroom", "history", "image", "no_hosts", "parked", "paused", "preemption", "quota",
    "released", "reservation", "reserved", "resource", "room", "slot", "turn", "unreachable",
    "unreserved", "unsupported", "veto",
]  # fmt: skip
"""The values of `WaitReason.kind`: the name of a placement rule, or of another obstacle."""
_HOSTS_COMPARED = 64


@attrs.frozen
class WaitReason:
    """One reason why a VM has no host, cannot move, or has an action that is not sent yet."""

    kind: WaitKind
    """What is in the way, as one word that a program can test for, such as "room" or "quota"."""
    message: str
    """The reason in words, for people."""
    hosts: int = attrs.field(default=0, kw_only=True)
    """How many hosts this reason rules out. Zero if it does not count hosts."""
    host: str | None = attrs.field(default=None, kw_only=True)
    """The host that it is about, if any. Of several, the one that is closest to having room."""
    vm: str | None = attrs.field(default=None, kw_only=True)
    """The VM that is in the way, if any."""
    lacks: Mapping[str, float] = attrs.field(factory=dict, kw_only=True, hash=False)
    """By resource, how much more the VM needs than there is. Empty unless room is the reason."""


def no_host(
    snapshot: Snapshot, record: VMRecord, tuning: Tuning, now: float, holder: str = ""
) -> list[WaitReason]:
    """Why no host takes a VM, the main reason first. Empty if some host would.

    What is reserved for `holder`, such as its gang, is not in its way.
    """
    ring, feasibility = unplaced_ring(snapshot, record), Feasibility(snapshot, tuning, now)
    whole = as_one_vm(ring or [record])
    reasons = _why_no_host(
        feasibility, record, whole.shape if ring else None, holder=holder or whole.vm.id
    )
    if ring and reasons:
        others = some(member.vm.id for member in ring if member.vm.id != record.vm.id)
        text = f"it starts only with {others}, and together they need {describe(whole.shape)}"
        reasons.insert(1, WaitReason("beside", text))
    return reasons


def no_move(snapshot: Snapshot, record: VMRecord, tuning: Tuning, now: float) -> list[WaitReason]:
    """Why a VM and its move group cannot leave their host, the main reason first."""
    return _why_no_move(Feasibility(snapshot, tuning, now), record)


def _why_no_move(
    feasibility: Feasibility, record: VMRecord, explain_replaced: bool = True
) -> list[WaitReason]:
    snapshot = feasibility.snapshot
    drained = record.host in snapshot.draining
    evacuees = {r.vm.id for r in snapshot.residents(record.host or "")} if drained else ()
    members = move_group(snapshot, record, evacuees)
    with snapshot.trial():
        snapshot.lift(members)
        for member in members:
            if why := feasibility.immobile(member):
                reasons = [WaitReason("immobile", why)]
            else:
                reasons = _why_no_host(feasibility, member, None, explain_replaced)
            if reasons and member is not record:
                text = f"{member.vm.id} must move with it, and cannot: {reasons[0].message}"
                reasons[0] = WaitReason("convoy", text, vm=member.vm.id)
            if reasons:
                return reasons
        by_label = any(g.keep == "together" and g.by for m in members for g in m.vm.groups)
        if len(members) > 1 and not by_label:  # They all need room on one host.
            size = total(member.shape for member in members)
            if size and (reasons := _why_no_host(feasibility, record, size, explain_replaced)):
                others = some(sorted(member.vm.id for member in members[1:]))
                reasons[0] = WaitReason("convoy", f"it moves with {others}; {reasons[0].message}")
                return reasons
    return [WaitReason("veto", record.veto)] if drained and record.veto else []


def _why_no_host(
    feasibility: Feasibility,
    record: VMRecord,
    together: Shape | None,
    explain_replaced: bool = True,
    holder: str = "",
) -> list[WaitReason]:
    """Why no host takes a VM. With `explain_replaced`, also why a VM that it replaces stays.

    `together` is the size of the VM and all that must share its host, if there are any.
    """
    snapshot, hosts = feasibility.snapshot, feasibility.snapshot.hosts
    shape = together or record.shape
    left = ~hosts.only([record.home or ""])
    if not (count := int(left.sum())):
        return [WaitReason("no_hosts", f"there are no {'other hosts' if record.home else 'hosts'}")]
    rules, stuck = [], []
    shortfall = hosts.shortfall(shape)
    checks = feasibility.checks(record)
    if record.host is None:
        tied = TiedSets(feasibility)
        checks += [ring] if (ring := tied.rings.apart_from_room(record)) else tied.checks(record)
    for check in checks:
        if check.hard and (out := left & ~check.allows).any():
            left = left & check.allows
            row = int(np.where(out, shortfall, np.inf).argmin())
            kind, host = check.rule.kind, hosts.ids[row]
            text, rival = check.blame(row)
            if kind == "replaces" and rival and explain_replaced:
                text += ", which has to move first"
                stuck = _why_replaced_stays(feasibility, record, host)
            rules.append(WaitReason(kind, text, hosts=int(out.sum()), host=host, vm=rival))
    details = [
        attrs.evolve(r, message=f"{r.hosts:,} of {count:,} hosts: {r.message}") for r in rules
    ]
    details += stuck
    if not left.any():
        # Besides the nearest miss, quote the back end, whose limits the user cannot see as rules.
        quoted = [rule for rule in rules if rule.kind == "facts" or rule is rules[-1]]
        text = f"no host can take it: {'; '.join(rule.message for rule in quoted)}"
        return [attrs.evolve(rules[-1], hosts=0, message=text), *details]
    large_enough = left & hosts.fits(shape, hosts.usable)
    if large_enough.any() and not (large_enough & hosts.takes(record, hosts.usable)).any():
        return [_no_hardware(hosts, record, large_enough), *details]
    if not (roomy := left & hosts.fits(shape) & hosts.takes(record)).any():
        return [*_no_room(hosts, record, shape, left, count), *details]
    with snapshot.reservations_held(record.vm.priority, holder := holder or record.vm.id):
        if record.home is not None or (roomy & hosts.fits(shape) & hosts.takes(record)).any():
            return []
    return [_all_reserved(snapshot, roomy, holder, record, feasibility.now), *details]


def _why_replaced_stays(feasibility: Feasibility, record: VMRecord, host: str) -> list[WaitReason]:
    snapshot = feasibility.snapshot
    replaced = [snapshot.affinity.members((MATCHED, pattern)) for pattern in record.vm.replaces]
    for rival in snapshot.residents(host):
        vm = rival.vm.id
        is_replaced = any(vm in members for members in replaced)
        if is_replaced and (reasons := _why_no_move(feasibility, rival, explain_replaced=False)):
            return [WaitReason("replaces", f"{vm} cannot move: {reasons[0].message}", vm=vm)]
    return []


def _all_reserved(
    snapshot: Snapshot, roomy: Mask, but: str, record: VMRecord, now: float
) -> WaitReason:
    rows = snapshot.hosts.rows
    room = next(each for each in snapshot.reserved if roomy[rows[each.host]] and each.holder != but)
    text = (
        f"the room on {room.host} is reserved for {room.holder}, "
        f"for {span(max(room.until - now, 0))} more, and longer if room is coming"
    )
    if (count := int(roomy.sum())) > 1:
        text += f"; the other hosts with room, {count - 1}, are reserved too"
    if record.vm.ttl is not None:
        text += "; its ttl would not end in time to use the gap"
    return WaitReason("reservation", text, hosts=count, host=room.host, vm=room.holder)


def _no_room(
    hosts: Columns, record: VMRecord, shape: Shape, legal: Mask, count: int
) -> Iterator[WaitReason]:
    for name, _ in shape:
        if name not in hosts.capacity:
            known = ", ".join(hosts.resources) or "none"
            yield WaitReason("resource", f"no host has the resource {name!r}", hosts=count)
            yield WaitReason("resource", f"the hosts' resources are: {known}")
            return
    row, lacks = _nearest(hosts, record, shape, legal)
    host = hosts.ids[row]
    text = f"no host has room; the nearest, {host}, lacks {describe(lacks)}"
    yield WaitReason("room", text, hosts=int(legal.sum()), host=host, lacks=amounts_lacking(lacks))
    if summed := int((legal & hosts.fits(shape)).sum()):
        text = f"on {summed:,} of {count:,} hosts enough is free, but in other cells or devices"
        yield WaitReason("resource", text)
    for name, units in shape:
        if short := int((legal & (hosts.free[name] < units)).sum()):
            need = describe([(name, units)])
            text = f"needs {need}: too little is free on {short} of {count} hosts"
            if (largest := hosts.usable[name][legal].max().item()) < units:
                text += f", and the largest has {in_units(name, largest)}"
            yield WaitReason("resource", text)


def _nearest(hosts: Columns, record: VMRecord, shape: Shape, legal: Mask) -> tuple[int, Shape]:
    """The row that is nearest to having room for a VM, and what it lacks."""

    def lack_on(row: int) -> Shape:
        asked = shape + hosts.choose(row, record, hosts.usable, hosts.free)
        lacks = [(n, int(lack)) for n, units in asked if (lack := units - hosts.free[n][row]) > 0]
        # Where a resource's cells or devices lack as much, its sum says nothing new.
        of_parts = dict(total(((resource_of(n), lack),) for n, lack in parts_of(tuple(lacks))))
        return tuple((name, lack) for name, lack in lacks if lack > of_parts.get(name, 0))

    shortfall = np.where(legal, hosts.shortfall(shape), np.inf)
    row = int(shortfall.argmin())
    if (
        hosts.binds(record)
        and (rows := np.flatnonzero(legal & hosts.takes(record, hosts.usable))).size
    ):
        size = dict(shape)
        row = min(
            rows[np.argsort(shortfall[rows], kind="stable")][:_HOSTS_COMPARED].tolist(),
            key=lambda row: sum(lack / size[resource_of(name)] for name, lack in lack_on(row)),
        )
    return row, lack_on(row)


def _no_hardware(hosts: Columns, record: VMRecord, large_enough: Mask) -> WaitReason:
    """For a VM that the sums of some hosts would hold, but never their cells or devices."""
    rows = np.flatnonzero(large_enough)
    row = int(rows[hosts.parts.cells[rows].argmax()])
    host, why = hosts.ids[row], hosts.parts.layouts[row].why_unsuited(record.need)
    if not why:
        parts = hosts.choose(row, record, hosts.usable)
        small = [(n, most) for n, units in parts if (most := hosts.usable[n].item(row)) < units]
        why = f"only {describe(small)}"
    text = f"no host has the cells or devices, even when empty: {host} has {why}"
    return WaitReason("hardware", text, hosts=len(rows), host=host)
