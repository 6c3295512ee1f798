"""Move groups: VMs that rules tie together, and that migrate all or none."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import GROUP
from vmplan.cluster.rules.rule import Context
from vmplan.cluster.rules.terms import BESIDE, ties
from vmplan.plan.action import Cause
from vmplan.planners.snapshot import Snapshot

MoveGroup = Sequence[VMRecord]


def moved_by_a_drain(record: VMRecord) -> bool:
    """Whether a drain last moved a VM. It then makes way last, so that it seldom moves twice."""
    return record.reason == Cause.DRAIN


def tied_vms(context: Context, record: VMRecord, *, same_host: bool = False) -> Iterator[VMRecord]:
    """A VM, and all that hard rules tie to it directly or through others, wherever they are now.

    With `same_host`, a tie that asks only for a shared label, such as the rack, does not count.
    """
    found, members = {record.vm.id}, deque([record])
    while members:
        yield (member := members.popleft())
        pairs = ties(member.vm, context.affinity)
        new = sorted({vm for vm, by in pairs if by is None or not same_host} - found)
        found.update(new)
        members.extend(context.vms[vm] for vm in new)


def with_leaders(snapshot: Snapshot, record: VMRecord, *, wide: bool = False) -> list[VMRecord]:
    """A VM's move group, and also the VMs that its members must stay beside."""
    wanted: set[str] = set()
    while True:
        members = move_group(snapshot, record, wanted, wide=wide)
        leaders = {vm for m in members if "beside" not in m.vm.soft for vm in m.vm.beside}
        if (leaders := leaders & snapshot.vms.keys()) <= wanted:
            return members
        wanted |= leaders


def move_group(
    snapshot: Snapshot,
    record: VMRecord,
    wanted: Collection[str] = (),
    *,
    wide: bool = False,
    soft: bool = False,
) -> list[VMRecord]:
    """A VM and all the VMs that must move with it.

    Those are the VMs that are `beside` it, and the members of its "together" groups on its host. A
    VM that it is beside, or a member elsewhere in its rack, is included only if it is in `wanted`.
    With `wide`, all such members are. With `soft`, soft rules count as hard ones do.
    """
    hosts, found = snapshot.hosts, {record.vm.id}
    kinds = BESIDE.values() if soft else [BESIDE[True]]
    members = [record]
    for member in members:  # It grows as the search finds more.
        vm, row = member.vm, hosts.rows[member.host or ""]
        links: list[tuple[str, str | None]] = [
            (other, None) for kind in kinds for other in snapshot.affinity.members((kind, vm.id))
        ]
        links += [(other, None) for other in vm.beside if other in wanted]
        for group in vm.groups:
            if group.keep == "together" and (group.hard or soft):
                mates = snapshot.affinity.members((GROUP, group.name))
                links += [(m, group.by) for m in mates if wide or group.by is None or m in wanted]
        for name, by in links:
            other, places = snapshot.vms[name], hosts.places(by)
            if name not in found and other.host and places[hosts.rows[other.host]] == places[row]:
                found.add(name)
                members.append(other)
    return members
