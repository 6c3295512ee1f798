"""Waiting VMs that hard rules tie to each other get their hosts in one search.

If they do not all fit now, they start one by one, but only where the others could follow.
"""

import functools
from collections.abc import Hashable, Iterator

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import greatest, total
from vmplan.cluster.rules.affinity import Beside, KeepTogether
from vmplan.cluster.rules.affinity_index import GROUP
from vmplan.cluster.rules.rule import Blame, Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.rules.terms import BESIDE
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.forecast import Forecast
from vmplan.planners.placement.joint_search import JointSearch, Seat, times_fitting
from vmplan.planners.placement.rings import Rings
from vmplan.planners.placement.ties import narrowed
from vmplan.planners.scorer import HostScorer
from vmplan.values import some

_MAX_SEARCHED = 1_000
_HOSTS_TO_FORECAST = 32


def _keeps_together(record: VMRecord) -> bool:
    return any(group.keep == "together" and group.hard for group in record.vm.groups)


class TiedSets:
    def __init__(self, feasibility: Feasibility, search: JointSearch | None = None) -> None:
        self._search = search or JointSearch(HostScorer(feasibility, "spread"), effort=0)
        self._feasibility = feasibility
        self._forecast = Forecast(feasibility)
        self._snapshot = feasibility.snapshot
        self._sets: dict[str, list[VMRecord]] = {}
        self._hosts: dict[str, Mask] = {}
        """For each VM of a set, where it could be with the others once other VMs have left."""
        self._rows: dict[str, int | None] = {}
        self._found: list[str] = []
        self._ample: dict[str, Mask | None] = {}
        self.rings = Rings(feasibility, self._search)

    def members(self, record: VMRecord) -> list[VMRecord]:
        """A VM and the waiting VMs that are tied to it, as they were when first asked for."""
        if record.vm.id not in self._sets:
            found, groups = {record.vm.id: record}, set[str]()
            members = [record]
            for member in members:  # The list grows as more are found.
                for vm in self._neighbours(member, groups):
                    if vm not in found and self._waits(vm):
                        found[vm] = self._snapshot.vms[vm]
                        members.append(found[vm])
            self._sets.update(dict.fromkeys(found, members))
        return self._sets[record.vm.id]

    def checks(self, record: VMRecord) -> list[Check]:
        """What keeps a VM off the hosts to which the VMs that must be with it cannot follow."""
        vm = record.vm
        if not self._binds_others(record) or self.ample_hosts(record) is not None:
            return []
        if len(members := self.members(record)) > 1 and vm.id not in self._hosts:
            self._hosts |= self._possible(members)
        if self.rings.of(record):
            return [self.rings.check(record, self._hosts.get(vm.id), lambda: self.row_of(record))]
        # If they never fit, waiting would not help.
        if len(members) == 1 or not (hosts := self._hosts[vm.id]).any():
            return []

        def blame(row: int) -> Blame:
            others = sorted(other.vm.id for other in members if other.vm.id != vm.id)
            return Blame(f"it is tied to {some(others)}, and they do not all fit there", others[0])

        rule = KeepTogether() if _keeps_together(record) else Beside()
        return [rule.check(hosts | ~self._feasibility.candidates(record), blame)]

    def ample_hosts(self, record: VMRecord) -> Mask | None:
        """For speed: hosts from which a set is sure to be placed one by one, with no search.

        Those are known if one group is all that binds it, and there is room for as many VMs of its
        largest size. None if that is not so.
        """
        if record.vm.id not in self._ample:
            members = self.members(record)
            self._ample |= dict.fromkeys(
                (r.vm.id for r in members), self._find_ample_hosts(members)
            )
        return self._ample[record.vm.id]

    def row_of(self, record: VMRecord) -> int | None:
        """A VM's row in a way to place its whole set, which is sought when the first has room."""
        if record.vm.id not in self._rows:
            members = [r for r in self.members(record) if r.vm.id not in self._snapshot.busy]
            names = [member.vm.id for member in members]
            self._rows |= dict.fromkeys(names)
            if self._needs_search(members) and (way := self._search.find(list(map(Seat, members)))):
                self._search.intend(members, way)
                self._rows.update(zip(names, way.rows, strict=True))
                self._found = [r.vm.id for r in members if r.vm.beside or self._binds_others(r)]
        return self._rows.get(record.vm.id)

    def take_found(self) -> list[str]:
        """The VMs of the set last solved that must be with others. Each is returned only once."""
        found, self._found = self._found, []
        return found

    def _find_ample_hosts(self, members: list[VMRecord]) -> Mask | None:
        snapshot, hosts, first = self._snapshot, self._snapshot.hosts, members[0]
        if len(members) == 1 or len(first.vm.groups) != 1 or self._feasibility.filters:
            return None
        (group,), key = first.vm.groups, snapshot.rule_key(first)
        if (
            snapshot.affinity.has_pairwise_terms(first.vm.id)
            or first.vm.requirement
            or group.domain
            or any(map(hosts.binds, members))
        ):
            return None
        if any(snapshot.rule_key(member) != key for member in members[1:]):
            return None
        size = functools.reduce(greatest, {member.shape for member in members})
        mask = allowed(self._feasibility.checks(first), hosts.fits(size))
        if not mask.any():
            return None
        places = hosts.places(group.by)
        if group.keep == "apart":
            enough = np.count_nonzero(np.bincount(places[mask])) >= len(members)
            return hosts.schedulable if enough else None
        room = np.bincount(places, times_fitting(size, hosts.free) * mask)
        mask = (room >= len(members))[places]
        return mask if mask.any() else None

    def _binds_others(self, record: VMRecord) -> bool:
        """Whether a hard rule makes other VMs go where this one goes."""
        followers = self._snapshot.affinity.members((BESIDE[True], record.vm.id))
        return _keeps_together(record) or bool(followers)

    def _needs_search(self, members: list[VMRecord]) -> bool:
        """Like VMs with only one rule between them cannot get in each other's way."""
        if not 1 < len(members) <= _MAX_SEARCHED:
            return False
        alike = len(set(map(self._feasibility.kind_of, members))) == 1
        simple = len(members[0].vm.groups) == 1 and not self._snapshot.hosts.binds(members[0])
        return not (alike and simple)

    def _neighbours(self, record: VMRecord, groups: set[str]) -> Iterator[str]:
        """`groups` holds those whose members were yielded before."""
        affinity, vm = self._snapshot.affinity, record.vm
        yield from affinity.members((BESIDE[True], vm.id))
        if "beside" not in vm.soft:
            yield from vm.beside
        for group in vm.groups:
            if group.hard and group.name not in groups:
                groups.add(group.name)
                yield from affinity.members((GROUP, group.name))

    def _waits(self, vm: str) -> bool:
        record = self._snapshot.vms.get(vm)
        return (
            record is not None and record.state is VMState.WAITING and vm not in self._snapshot.busy
        )

    def _possible(self, members: list[VMRecord]) -> dict[str, Mask]:
        hosts, feasibility = self._snapshot.hosts, self._feasibility
        by_kind: dict[Hashable, Mask] = {}
        masks: dict[str, Mask] = {}
        for member in members:
            if (kind := feasibility.kind_of(member)) not in by_kind:
                by_kind[kind] = feasibility.candidates(member)
            masks[member.vm.id] = by_kind[kind]
        # One that can run nowhere has no say.
        members = [member for member in members if masks[member.vm.id].any()]
        fewer = narrowed(hosts, members, [masks[r.vm.id] for r in members], hosts.usable)
        if members and not all(mask.any() for mask in narrowed(hosts, members, fewer, hosts.free)):
            fewer = self._where_room_is_expected(members, fewer)
        return masks | {member.vm.id: mask for member, mask in zip(members, fewer, strict=True)}

    def _where_room_is_expected(self, members: list[VMRecord], masks: list[Mask]) -> list[Mask]:
        """Only the places whose VMs are expected to make room for all, if there are such."""
        hosts = self._snapshot.hosts
        rows = np.flatnonzero(functools.reduce(np.logical_or, {id(m): m for m in masks}.values()))
        shortfall = hosts.shortfall(total(member.shape for member in members))[rows]
        nearest = rows[np.argsort(shortfall, kind="stable")[:_HOSTS_TO_FORECAST]].tolist()
        coming = self._forecast.room_coming(nearest, min(r.waiting_since for r in members))
        room = {name: free + coming[name] for name, free in hosts.free.items()}
        expected = narrowed(hosts, members, masks, room)
        return expected if all(mask.any() for mask in expected) else masks
