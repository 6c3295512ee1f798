"""A host for a ring of VMs, to start on or to reserve. They start together or not at all."""

from collections.abc import Callable

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.rules.affinity import Beside
from vmplan.cluster.rules.affinity_index import NOWHERE
from vmplan.cluster.rules.rings import unplaced_ring
from vmplan.cluster.rules.rule import Blame, Check, EasedBy
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.joint_search import JointSearch, Seat
from vmplan.planners.placement.ties import narrowed
from vmplan.values import some


def _check(vm: str, ring: list[VMRecord], allows: Mask) -> Check:
    def blame(row: int) -> Blame:
        others = [member.vm.id for member in ring if member.vm.id != vm]
        return Blame(f"it starts only with {some(others)}, and they cannot all start there")

    return Beside().check(allows, blame)


class Rings:
    def __init__(self, feasibility: Feasibility, search: JointSearch) -> None:
        self._feasibility = feasibility
        self._search = search
        self._snapshot = feasibility.snapshot
        self._rings: dict[str, list[VMRecord]] = {}
        self._stuck: dict[str, EasedBy] = {}
        """The VMs of the rings that have found no host, with what could change that."""

    def of(self, record: VMRecord) -> list[VMRecord]:
        """A VM's ring, if none of it has a host."""
        if record.vm.id in self._snapshot.busy:
            return []
        if record.vm.id not in self._rings:
            ring = unplaced_ring(self._snapshot, record)
            self._rings.update(dict.fromkeys((member.vm.id for member in ring), ring))
        return self._rings.get(record.vm.id, [])

    def check(self, record: VMRecord, among: Mask | None, hint: Callable[[], int | None]) -> Check:
        """Allows only a host on which all of a VM's ring can start now."""
        hosts, vm, rows = self._snapshot.hosts, record.vm.id, None
        ring = self.of(record)
        if not self._leaders_have_hosts(ring):
            eased_by = EasedBy.LEADER
        elif vm in self._stuck:
            eased_by = self._stuck[vm]
        else:
            # Not `usable`: what others occupy comes free like any room, with no new description.
            candidates = [*map(self._feasibility.candidates, ring)]
            masks = narrowed(hosts, ring, candidates, hosts.capacity)
            eased_by = EasedBy.ANYTHING if masks[0].any() else EasedBy.DESCRIPTION
            if masks[0].any() and self._is_due(ring):
                first = hint()
                if among is not None and not among.any():
                    among = None
                if way := self._search.find([Seat(member, first, among) for member in ring]):
                    self._search.intend(ring, way)
                    rows = way.rows
            if rows is None:
                self._stuck.update(dict.fromkeys((member.vm.id for member in ring), eased_by))
        allows = hosts.only([hosts.ids[rows[0]]] if rows else [])
        return _check(vm, ring, allows)._replace(eased_by=eased_by)

    def apart_from_room(self, record: VMRecord) -> Check | None:
        """Allows the hosts that suit all of a VM's ring. None if room would not let it start."""
        hosts, ring = self._snapshot.hosts, self.of(record)
        if not (ring and self._is_due(ring)):
            return None
        if self._search.find(list(map(Seat, ring)), hosts.in_use()) is None:
            return None
        checks = (check for member in ring for check in self._feasibility.checks(member))
        return _check(record.vm.id, ring, allowed(checks, hosts.schedulable))

    def _leaders_have_hosts(self, ring: list[VMRecord]) -> bool:
        """Whether every VM outside a ring that a member follows has a host."""
        routes, names = self._snapshot.affinity.routes, {member.vm.id for member in ring}
        leaders = {leader for member in ring for leader in member.vm.beside} - names
        return all(routes.get(leader, NOWHERE).planned for leader in leaders)

    def _is_due(self, ring: list[VMRecord]) -> bool:
        busy, now = self._snapshot.busy, self._feasibility.now
        return all(
            r.state is VMState.WAITING and r.vm.id not in busy and r.retry_at <= now for r in ring
        )
