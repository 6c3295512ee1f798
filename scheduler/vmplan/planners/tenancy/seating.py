"""A gang that is yet to start, as a problem for the joint search.

Each placeholder stands for a waiting member of its task group, and has that member's rules. Until a
member is requested, it has only those of its task group.
"""

import functools
import math
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, greatest, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners.backtracking import Way
from vmplan.planners.losses.headroom import Arrival, Headroom, is_restart, stand_in
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.placement.joint_search import JointSearch, Seat, times_taken
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.tenants.record import ApplicationRecord, Placeholder, task_group_of, urgency

_OTHER_WAYS = 8
"""How many other sets of hosts a gang tries when `headroom` refuses its first."""


@attrs.frozen
class Seating:
    app: ApplicationRecord
    seats: Sequence[Seat]
    """One for each placeholder, in their order."""
    members: Sequence[VMRecord | None]
    """For each seat, the VM that it is for."""

    @functools.cached_property
    def size(self) -> Shape:
        return total(seat.record.shape for seat in self.seats)

    @property
    def requested(self) -> list[VMRecord]:
        return [member for member in self.members if member is not None]

    @property
    def priority(self) -> int:
        return max((member.vm.priority for member in self.requested), default=0)

    @property
    def since(self) -> float:
        """When the gang began to wait."""
        if self.app.regrouped and self.requested:
            return min(member.waiting_since for member in self.requested)
        return self.app.added_at

    @property
    def restarts(self) -> bool:
        """Whether the gang is restarting after the loss of a host."""
        return any(map(is_restart, self.requested))

    def arrivals(self, way: Way) -> list[Arrival]:
        seats = zip(self.app.placeholders, self.seats, self.members, *way, strict=True)
        return [
            Arrival(seat.record if member else stand_in(self.app, index, seat.record), row, parts)
            for index, seat, member, row, parts in seats
        ]

    def as_one_vm(self) -> VMRecord:
        """A VM of the whole gang's size, which stands for it where guarantees are weighed."""
        record, members = self.app.stand_in(self.seats[0].group), self.requested
        preempts = all(member.vm.preempts for member in members)
        vm = attrs.evolve(record.vm, priority=self.priority, preempts=preempts, cells=None)
        ran_at = -math.inf if any(member.was_preempted for member in members) else None
        return record._replace(vm=vm, shape=self.size, requested_at=self.since, started_at=ran_at)

    def footprints(self, way: Way) -> list[tuple[int, Shape]]:
        """Each seat's row, and all that it takes there."""
        return [
            (row, seat.record.shape + parts)
            for seat, row, parts in zip(self.seats, *way, strict=True)
        ]

    def needs(self, way: Way) -> dict[int, Shape]:
        """What the gang takes of each host, by row."""
        found: dict[int, Shape] = {}
        for row, footprint in self.footprints(way):
            found[row] = total([found.get(row, ()), footprint])
        return found

    def placeholders(
        self, hosts: Iterable[tuple[str | None, str | None, Shape]]
    ) -> dict[int, Placeholder]:
        """The placeholders that change, given each seat's host or reserved host, and its parts."""
        app, changed = self.app, {}
        for (index, old), seat, (host, reserved, parts) in zip(
            app.placeholders.items(), self.seats, hosts, strict=True
        ):
            grown = () if seat.record.shape == app.size(seat.group) else seat.record.shape
            new = Placeholder(seat.group, host, reserved=reserved, grown=grown, parts=parts)
            if new != old:
                changed[index] = new
        return changed


def seating(scorer: HostScorer, app: ApplicationRecord, waiting: Sequence[VMRecord]) -> Seating:
    """A seat for each of a gang's placeholders. `waiting` holds its waiting VMs."""
    snapshot, hosts = scorer.snapshot, scorer.snapshot.hosts
    leaders = {leader for record in waiting for leader in record.vm.beside}
    by_group: dict[str | None, deque[VMRecord]] = {}
    # Where there are more VMs than placeholders, none may be left waiting for a leader.
    # Next come those that have run, since a gang regroups with a placeholder for each of them.
    urgent_first = sorted(waiting, key=urgency)
    for record in sorted(
        urgent_first, key=lambda r: (r.vm.id not in leaders, r.started_at is None)
    ):
        by_group.setdefault(task_group_of(record.vm, app.task_groups), deque()).append(record)
    kind_of = scorer.feasibility.kind_of
    stand_ins = {name: app.stand_in(name) for name in app.task_groups}
    kinds = {name: kind_of(record) for name, record in stand_ins.items()}
    soft: dict[Hashable, bool] = {}
    masks = {name: allowed(snapshot.checks(r), hosts.schedulable) for name, r in stand_ins.items()}
    seats, members = [], []
    for placeholder in app.placeholders.values():
        group, host = placeholder.task_group, placeholder.host or placeholder.reserved
        member = by_group[group].popleft() if by_group.get(group) else None
        record, kind = stand_ins[group], kinds[group]
        hint = None if host is None else hosts.rows[host]
        if member is not None:
            size, record = record.shape, member
            if member.shape != size:
                record = member._replace(shape=greatest(size, member.shape))
            kind = kind_of(record)
            if hint is not None and placeholder.host:
                if kind not in soft:
                    soft[kind] = any(not check.hard for check in snapshot.checks(member))
                hint = (
                    None if soft[kind] or _may_prefer_another_host(scorer, member, hint) else hint
                )
        per_host = app.task_groups[group].per_host
        seats.append(Seat(record, hint, masks[group], group, per_host, kind, placeholder.parts))
        members.append(member)
    return Seating(app, seats, members)


def with_headroom(
    headroom: Headroom, search: JointSearch, gang: Seating, way: Way
) -> Way | Objection:
    """A way that `headroom` allows: this one, or else one that is spread over other hosts."""
    if gang.restarts or (first := headroom.objection_to(gang.arrivals(way))) is None:
        return way
    hosts, objection = search.scorer.snapshot.hosts, first
    left, spread = ~hosts.only(()), search.scorer.policy != "pack"
    if not spread:
        search = JointSearch(HostScorer(search.scorer.feasibility, "spread"), effort=0)
    for _ in range(_OTHER_WAYS):
        if objection.reserved:
            left &= ~hosts.in_cluster(hosts.hosts[objection.target].cluster)
        elif spread:
            rows = Counter(way.rows)
            left[objection.row if objection.row in rows else rows.most_common(1)[0][0]] = False
        spread = True
        seats = [
            s._replace(hint=None, among=left if s.among is None else left & s.among)
            for s in gang.seats
        ]
        if (other := search.find(seats)) is None:
            break
        if (found := headroom.objection_to(gang.arrivals(way := other))) is None:
            return way
        objection = found
    return first


def outgrows_soft_gang(app: ApplicationRecord, waiting: Sequence[VMRecord]) -> bool:
    """Whether some placeholders are released once the gang is whole, before any VM can take one."""
    if (gang := app.application.gang) is None or gang.hard:
        return False
    return any(task_group_of(r.vm, app.task_groups) and not app.task_group_for(r) for r in waiting)


def outgrows_the_hosts(snapshot: Snapshot, app: ApplicationRecord) -> bool:
    """Whether the empty hosts cannot hold some task group. It needs no look at the members."""
    hosts = snapshot.hosts
    for name, count in Counter(p.task_group for p in app.placeholders.values()).items():
        record = app.stand_in(name)
        mask = allowed(snapshot.checks(record), hosts.takes(record, hosts.usable))
        if not mask.any():
            return True
        each = times_taken(hosts, record, hosts.usable)[mask]
        if each.clip(0, app.task_groups[name].per_host or count).sum() < count:
            return True
    return False


def never_fits(search: JointSearch, gang: Seating) -> str:
    """Why a gang would not fit even if nothing else ran. Empty if it would, or might."""
    hosts = search.scorer.snapshot.hosts
    for resource, need in gang.size:
        for account in gang.app.accounts:
            if need > account.maximum.get(resource, math.inf):
                return f"it needs more {resource} than the limit of {account.key}"
    if search.find(gang.seats, hosts.in_use()) is not None:
        return ""
    for name in gang.app.task_groups:
        seats = [seat for seat in gang.seats if seat.group == name]
        if seats and (room := search.room_for(seats, hosts.in_use())) < len(seats):
            return f"even when empty, the hosts hold only {room} of its {len(seats)} {name}"
    if search.gave_up:
        return ""
    return "even when empty, the hosts do not hold all its members at once, within their rules"


def _may_prefer_another_host(scorer: HostScorer, member: VMRecord, row: int) -> bool:
    """Whether a member might like another host better than the one that its placeholder has."""
    distrusted = member.failed_on or (scorer.healthy is not None and not scorer.healthy[row])
    return bool(distrusted or member.vm.rank)
