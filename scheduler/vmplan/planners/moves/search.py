"""Legal destinations for running VMs: the one search behind drains, Replaces and mending.

VMs that rules tie together move as a *convoy*, all or none. A call that finds no way leaves the
view as it was.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.host_status import Hold
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.arrival_rules import InLastCluster
from vmplan.cluster.rules.rule import Check, Moment
from vmplan.cluster.rules.ruleset import RIVALRIES, allowed
from vmplan.cluster.rules.terms import BESIDE, GROUP, MATCHED
from vmplan.cluster.snapshot import Snapshot
from vmplan.cluster.tuning import Tuning
from vmplan.planners.policy import Veto, filtered
from vmplan.planners.proposal import Move
from vmplan.planners.scorer import HostScorer
from vmplan.values import remark, span

MoveGroup = Sequence[VMRecord]

_LEAST_BACKTRACKS = 50
_HOSTS_TO_CLEAR = 8
_MOST_BYSTANDERS = 16
_TIES_A_STEP = 200


def immobile(snapshot: Snapshot, record: VMRecord, tuning: Tuning, now: float) -> str:
    """Why a planner may not migrate a VM now, wherever to; empty if it may."""
    if record.home is None or record.vm.id in snapshot.busy:
        return "it has an open action"
    status = snapshot.hosts.statuses[snapshot.hosts.rows[record.home]]
    if record.released:
        return "it is being released"
    if not record.vm.movable:
        return "it is marked as not movable"
    if record.facts is not None and record.facts.immovable:
        return record.facts.immovable
    if record.twin:
        return record.twin
    if status.lost or status.hold == Hold.FENCED:
        return f"{record.home} is {status.unschedulable}"
    if record.failures >= tuning.attempts:
        return f"it failed to move {record.failures} times, and awaits `retry`: {record.detail}"
    if record.retry_at > now:
        return f"it is tried again in {span(max(1, record.retry_at - now))}: {record.detail}"
    return ""


def checks_of(snapshot: Snapshot, record: VMRecord) -> list[Check]:
    """The rules for a VM's next host. No planner takes a running VM out of its cluster."""
    checks = list(snapshot.checks(record))
    if record.home is not None and record.vm.cluster is None:
        cluster = snapshot.hosts.hosts[snapshot.hosts.rows[record.home]].cluster
        allows = snapshot.hosts.in_cluster(cluster)
        checks.insert(0, InLastCluster().check(allows, f"it stays in cluster {cluster}"))
    return checks


def move_group(
    snapshot: Snapshot,
    record: VMRecord,
    wanted: Collection[str] = (),
    *,
    wide: bool = False,
    soft: bool = False,
) -> list[VMRecord]:
    """A VM and all that must move with it.

    That is its followers, and the members of its groups that share its host. A leader, or a member
    elsewhere in its rack, comes only if it is `wanted` too; with `wide`, every such member does.
    With `soft`, soft rules tie as hard ones do.
    """
    hosts, found = snapshot.hosts, {record.vm.id: record}
    for member in (queue := [record]):
        vm, row = member.vm, hosts.rows[member.host or ""]
        ties: list[tuple[str, str | None]] = []
        for kind in BESIDE.values() if soft else [BESIDE[True]]:
            ties += [(other, None) for other in snapshot.affinity.members((kind, vm.id))]
        ties += [(other, None) for other in vm.beside if other in wanted]
        for group in vm.groups:
            if group.keep == "together" and (group.hard or soft):
                mates = snapshot.affinity.members((GROUP, group.name))
                ties += [(m, group.by) for m in mates if wide or group.by is None or m in wanted]
        for name, by in ties:
            other, places = snapshot.vms[name], hosts.places(by)
            if name not in found and other.host and places[hosts.rows[other.host]] == places[row]:
                queue.append(found.setdefault(name, other))
    return queue


class MigrationSearch:
    def __init__(self, scorer: HostScorer) -> None:
        self._scorer = scorer
        self._snapshot = scorer.snapshot
        self.filtered = bool(scorer.filters)
        """Whether the embedder's code may tell apart what the rules do not."""
        self.vetoes: dict[str, str] = {}
        """Why the embedder's code left some VMs no host."""

    def movable(self, members: MoveGroup) -> bool:
        scorer = self._scorer
        return not any(immobile(self._snapshot, m, scorer.tuning, scorer.now) for m in members)

    def targets(self, record: VMRecord) -> tuple[Mask, list[Check]]:
        """The hosts that a VM may move to now, and its rules."""
        self._charge(record)
        checks = checks_of(self._snapshot, record)
        return self._admitted(
            record, allowed(checks, self._snapshot.hosts.fits(record.shape))
        ), checks

    def prospects(self, record: VMRecord) -> Mask:
        """The hosts that it may move to once other VMs have left them."""
        hosts = self._snapshot.hosts
        firm = [
            check for check in checks_of(self._snapshot, record) if check.rule.kind not in RIVALRIES
        ]
        return self._admitted(record, allowed(firm, hosts.fits(record.shape, hosts.usable)))

    def move(
        self, record: VMRecord, wanted: Collection[str] = (), *, tight: bool = False, depth: int = 0
    ) -> list[Move] | None:
        """Move a VM with its convoy. With `depth`, that many ranks of bystanders may make way."""
        snapshot = self._snapshot
        if not self.movable([record]):  # Such as one that this cycle has only just placed.
            return None
        alone = move_group(snapshot, record)
        tried: list[MoveGroup] = []
        for members in (
            move_group(snapshot, record, wanted),
            move_group(snapshot, record, wanted, wide=True),
            alone,
        ):
            if members not in tried and self.movable(members):
                tried.append(members)
                if found := self.relocate([members], tight=tight):
                    return found[0]
        return self._displace(record, depth) if depth and len(alone) == 1 else None

    def relocate(
        self, groups: Sequence[MoveGroup], *, tight: bool = False
    ) -> list[list[Move]] | None:
        """A host for every VM of some convoys, by a search that backtracks while effort lasts.

        `tight` takes the host with the least room to spare, in place of the policy's choice.
        """
        snapshot = self._snapshot
        queue = [(member, members) for members in groups for member in members]
        alike = not self.filtered and all(snapshot.plain(member) for member, _ in queue)
        floor = min(0, snapshot.effort - _LEAST_BACKTRACKS)
        rows: list[int] = []
        stack: list[tuple[int, Iterator[int]]] = []
        with snapshot.trial() as keep:
            snapshot.lift(member for member, _ in queue)
            while len(rows) < len(queue):
                member, members = queue[len(rows)]
                if len(stack) == len(rows):
                    stack.append((snapshot.mark(), self._options(member, members, tight, alike)))
                snapshot.rewind(stack[-1][0])
                if (row := next(stack[-1][1], None)) is not None:
                    snapshot.arrive(member, row)
                    rows.append(row)
                    continue
                snapshot.effort -= bool(rows)
                if not rows or snapshot.effort < floor:
                    return None
                del stack[-1], rows[-1]
            keep()
        targets = (snapshot.hosts.ids[row] for row in rows)
        # The rest follow the first, so that its failure leaves the convoy whole.
        return [
            [Move(m, next(targets), (members[0].vm.id,) * (m is not members[0])) for m in members]
            for members in groups
        ]

    def make_way(self, record: VMRecord, row: int, depth: int = 0) -> list[Move] | None:
        """Claim a host for a VM, and move off it what the VM replaces.

        With `depth`, also its other rivals, and bystanders until there is room.
        """
        snapshot = self._snapshot
        moves: list[Move] = []
        with snapshot.trial() as keep:
            snapshot.arrive(record, row)
            while True:
                check, rival, lack = self._obstacle(record, row, moves)
                if check is None and not lack:
                    keep()
                    return moves
                replaced = check is not None and check.rule.kind == "replaces"
                if not replaced and (not depth or len(moves) >= _MOST_BYSTANDERS):
                    return None
                for other in [snapshot.vms[rival]] if rival else self._bystanders(row, lack):
                    snapshot.effort -= bool(depth)
                    if more := self._move_aside(other, record, row, depth):
                        moves += more
                        break
                else:
                    return None

    def _charge(self, record: VMRecord) -> None:
        """Asking the rules of a VM that is tied to thousands of others counts as many steps."""
        affinity, vm = self._snapshot.affinity, record.vm
        named = [(MATCHED, pattern) for pattern in (*vm.conflicts, *vm.replaces)]
        terms = [term for term in affinity.terms.get(vm.id, ()) if term[0] != MATCHED] + named
        self._snapshot.effort -= sum(len(affinity.members(term)) for term in terms) // _TIES_A_STEP

    def _move_aside(
        self, other: VMRecord, record: VMRecord, row: int, depth: int
    ) -> list[Move] | None:
        """Move one VM for another, unless that takes away the company which that one goes to."""
        snapshot = self._snapshot
        with snapshot.trial() as keep:
            moves = self.move(other, tight=bool(depth), depth=max(0, depth - 1))
            broken = snapshot.broken(record, snapshot.hosts.ids[row], Moment.PLAN) if moves else ()
            if any(check.hard and check.rule.kind in ("beside", "together") for check, _ in broken):
                return None
            keep()
        return moves

    def _obstacle(
        self, record: VMRecord, row: int, moves: list[Move]
    ) -> tuple[Check | None, str | None, dict[str, float]]:
        """What keeps a VM from the host that it has claimed, once some moves are done."""
        snapshot = self._snapshot
        self._charge(record)
        with snapshot.trial():
            for move in moves:
                snapshot.depart(move.record)
            for check, blame in snapshot.broken(record, snapshot.hosts.ids[row], Moment.PLAN):
                if check.hard and check.rule.kind in RIVALRIES:
                    return check, blame.rival, {}
            free = {name: snapshot.hosts.free[name].item(row) for name, _ in record.shape}
        return None, None, {name: -units for name, units in free.items() if units < 0}

    def _bystanders(self, row: int, lack: dict[str, float]) -> Iterator[VMRecord]:
        """First the smallest VM that frees enough, then those that free the most."""

        def order(record: VMRecord) -> tuple[float, float]:
            shares = [dict(record.shape).get(name, 0) / units for name, units in lack.items()]
            return -sum(min(1, share) for share in shares), sum(shares)

        snapshot = self._snapshot
        for record in (
            sorted(snapshot.residents(snapshot.hosts.ids[row]), key=order) if lack else ()
        ):
            if snapshot.effort > 0 and order(record)[1]:
                yield record

    def _displace(self, record: VMRecord, depth: int) -> list[Move] | None:
        snapshot, hosts = self._snapshot, self._snapshot.hosts
        mask = self.prospects(record)
        if not mask.any() or any(
            np.maximum(hosts.free[name], 0)[hosts.schedulable].sum() < units
            for name, units in record.shape
        ):
            return None
        rows = np.flatnonzero(mask)
        nearest = rows[np.argsort(hosts.shortfall(record.shape)[rows], kind="stable")]
        for row in nearest[:_HOSTS_TO_CLEAR].tolist():
            if snapshot.effort > 0 and (moves := self.make_way(record, row, depth)) is not None:
                return [*moves, Move(record, hosts.ids[row], tuple(m.record.vm.id for m in moves))]
        return None

    def _admitted(self, record: VMRecord, mask: Mask) -> Mask:
        """The hosts of a mask, but for the VM's own, that the embedder's filters pass."""
        hosts = self._snapshot.hosts
        mask = mask & ~hosts.only([record.host or ""])
        try:
            return filtered(self._scorer.filters, record.vm, hosts, mask) if mask.any() else mask
        except Veto as veto:
            self.vetoes[record.vm.id] = remark(veto)
            return hosts.only(())

    def _options(
        self, record: VMRecord, members: MoveGroup, tight: bool, alike: bool
    ) -> Iterator[int]:
        """The hosts to try, best first. If `alike`, hosts with the same room are tried once."""
        scorer, hosts = self._scorer, self._snapshot.hosts
        mask, checks = self.targets(record)
        while mask.any():
            liked = mask
            if len(members) > 1 and record is members[0]:
                by = next((g.by for g in record.vm.groups if g.keep == "together" and g.hard), None)
                liked = scorer.gathering(mask, members, by)
            if tight:
                spare = sum(hosts.free[name] / units for name, units in record.shape)
                liked = liked & (spare == np.min(spare, where=liked, initial=np.inf))
            try:
                yield (row := scorer.best(record, liked, checks))
            except Veto as veto:
                self.vetoes[record.vm.id] = remark(veto)
                return
            mask[row] = False
            if alike:
                mask &= np.any([column != column[row] for column in hosts.free.values()], axis=0)
