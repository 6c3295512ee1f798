"""N+1 in words: the hosts whose loss could not be absorbed, and what `headroom` holds back."""

import functools
import heapq
import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from vmplan.cluster.admission import Wishes
from vmplan.cluster.claims import claim_for
from vmplan.cluster.host import gang_name
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rings import as_one_vm, unplaced_ring
from vmplan.plan.action import Action, Operation
from vmplan.planners.diagnosis import WaitReason
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.losses.headroom import PLACEHOLDER, Arrival, Headroom, is_restart
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.losses.rehoming import Rehoming, RestartPlacement
from vmplan.planners.losses.roster import HostedVM, Kinds
from vmplan.planners.losses.survey import Verdicts
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.policy import built_in
from vmplan.planners.scorer import HostScorer
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.seating import seating, with_headroom
from vmplan.state.prospects import while_unschedulable
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord
from vmplan.values import some, span

_QUICK_EFFORT = 8_000
"""What a quick status may spend on N+1 searches: some 15 ms among 5,000 hosts."""
_SMALL_CLOUD = 250
_EFFORT = 200
"""An explanation is worked out on the event loop, so its searches are short."""
_SEARCHES = 20
"""After this many searches have ended in a refusal, the status details no further VMs."""
_NOT_SEARCHED = Objection(-1, -1, RestartPlacement(found=False))
"""Stands for the objection to a VM that has room, but for which no search was made."""


@attrs.frozen(kw_only=True)
class Unprotected:
    """A host whose VMs could not all restart elsewhere if it were lost (N+1)."""

    host: str
    """The host's ID."""
    reason: str
    """Which VMs would stay down and why, in words."""
    alone: bool
    """Whether it is the only host of its cluster."""


def is_small(state: State) -> bool:
    """Whether there are so few VMs that even a quick status makes all its searches."""
    return len(state.inventory.vms) <= _SMALL_CLOUD


def protection(state: State, snapshot: Snapshot, *, quick: bool) -> Verdicts:
    """Each host's N+1 verdict. With `quick`, a large cloud may have hosts left unchecked."""
    effort = _QUICK_EFFORT if quick and not is_small(state) else math.inf
    return state.watch.check(snapshot, state.inventory.placed, effort)


def unprotected(snapshot: Snapshot, verdicts: Verdicts, most: int) -> list[Unprotected]:
    """Up to `most` unprotected hosts: first those that only lack room."""
    hosts, placements, clusters = snapshot.hosts, verdicts.unprotected, snapshot.hosts.clusters()[1]
    alone: list[bool] = (np.bincount(clusters)[clusters] == 1).tolist()

    def describe(host: str) -> Unprotected:
        if alone[row := hosts.rows[host]]:
            reason = f"it is the only host of cluster {hosts.hosts[row].cluster}"
        else:
            reason = _why_unprotected(snapshot, row, placements[host])
        if host in verdicts.unchecked:
            reason = f"when last checked, {reason}"
        return Unprotected(host=host, reason=reason, alone=alone[row])

    first = heapq.nsmallest(
        most, placements, key=lambda h: (alone[hosts.rows[h]], placements[h].found, h)
    )
    return list(map(describe, first))


def restart_placement(state: State, host: str, vms: Iterable[str]) -> RestartPlacement:
    """Whether the other hosts could take some VMs that have lost a host."""
    snapshot, kinds, cluster = state.snapshot(), Kinds(), state.inventory.hosts[host].host.cluster
    records = (snapshot.vms[vm] for vm in vms)
    guests = [HostedVM(record, kinds.of(snapshot, record, cluster)) for record in records]
    return Rehoming(snapshot).find(guests, snapshot.hosts.rows[host])


def _why_unprotected(snapshot: Snapshot, row: int, placement: RestartPlacement) -> str:
    said = [] if placement.found else [_no_room(placement)]
    if placement.stranded:
        said.append(_no_host(snapshot, row, placement.stranded))
    return "; ".join(said)


def _no_host(snapshot: Snapshot, row: int, stranded: Sequence[str]) -> str:
    if clause := while_unschedulable(snapshot, stranded, row):
        return f"no other host could take {_named(stranded)}{clause}"
    return f"no other host could ever take {_named(stranded)}"


def _no_room(placement: RestartPlacement) -> str:
    if placement.homeless:
        return f"no other host has room for {_named(placement.homeless)}"
    largest_first = sorted(placement.hard, key=lambda each: each[1].size, reverse=True)
    return f"the other hosts lack room for all of {_named(r.vm.id for r, _ in largest_first)}"


def _named(vms: Iterable[str]) -> str:
    return some(dict.fromkeys("a gang's member" if v.startswith(PLACEHOLDER) else v for v in vms))


def describe_objection(snapshot: Snapshot, objection: Objection) -> str:
    lost = snapshot.hosts.ids[objection.row]
    if objection.stranded:
        return f"if {lost} were lost, {_no_host(snapshot, objection.row, objection.stranded)}"
    text = _no_room(objection.placement)
    if objection.scarce:
        text += f" (too little {objection.scarce})"
    if objection.short:
        return f"{lost} is unprotected already, and if it were lost, more would stay down: {text}"
    return f"if {lost} were lost, {text}"


def why_no_headroom(
    state: State, record: VMRecord, actions: Sequence[Action], parts: Wishes
) -> str:
    """Why `headroom` is against a resize, which is the last of some actions. The rest are moves."""
    if not (state.settings.headroom and record.growth):
        return ""
    snapshot, inventory, host = state.snapshot(), state.inventory, actions[-1].host
    hosts, headroom = snapshot.hosts, Headroom(snapshot, state.watch.roster)
    if moves := actions[:-1]:
        departures = [snapshot.vms[move.vm] for move in moves]
        moving = [record._replace(shape=record.peak, resizing=None), *departures[1:]]
        arrivals = [
            Arrival(each, hosts.rows[move.host], parts.get((move.vm, move.host)))
            for each, move in zip(moving, moves, strict=True)
        ]
        objection = headroom.objection_to(arrivals, departures)
    else:
        row = hosts.rows[host]
        before, held = headroom.before([row]), inventory.parts_before(record.vm.id)
        hosts.hold(row, claim_for(record, Operation.RESIZE, inventory.hosts[host], held))
        objection = headroom.objection(before, [Arrival(record, row)])
    return f"headroom forbids it: {describe_objection(snapshot, objection)}" if objection else ""


class HeldBack:
    """Explains why `headroom` holds VMs back, by a cycle's own check. Share one among many VMs."""

    def __init__(
        self, state: State, snapshot: Snapshot, now: float, *, search: bool = True
    ) -> None:
        """Without `search`, it says only that a VM is held back, and not for which host's sake."""
        self._search = search
        self._state = state
        self._snapshot = snapshot
        self._now = now

    def reasons(self, record: VMRecord) -> list[WaitReason]:
        """Why `headroom` keeps a VM, or its gang, out of the room that there is."""
        if not self._state.settings.headroom or is_restart(record):
            return []
        app, snapshot = self._state.tenants.of(record.vm), self._snapshot
        whom = "its gang" if app and not app.whole else "it"
        found = self._for_gang(app) if app and not app.whole else self._for_vm(record)
        if found is None:
            return self._behind_a_reservation(record)
        if found is _NOT_SEARCHED:
            if record.veto or self._state.inventory.backlog.is_active(record.vm.id):
                return []
            text = f"headroom holds {whom} back; `vmplan explain` says why"
            return self._behind_a_reservation(record) or [WaitReason("headroom", text)]
        text = f"headroom holds {whom} back: {describe_objection(snapshot, found)}"
        reasons = [WaitReason("headroom", text, host=snapshot.hosts.ids[found.row])]
        if record.vm.id in found.stranded:
            advice = 'a VM needs no second host if it is pinned, or has on_lost="forget"'
            reasons.append(WaitReason("headroom", advice))
        return reasons

    @functools.cached_property
    def _headroom(self) -> Headroom:
        return Headroom(self._snapshot, self._state.watch.roster, _SEARCHES)

    @functools.cached_property
    def _scorer(self) -> HostScorer:
        feasibility = Feasibility(self._snapshot, self._state.settings.tuning, self._now)
        return HostScorer(feasibility, built_in(self._state.settings.policy))

    def _for_vm(self, record: VMRecord) -> Objection | None:
        scorer, ring = self._scorer, unplaced_ring(self._snapshot, record)
        checks = scorer.feasibility.checks(record)
        mask = scorer.feasibility.feasible(record, self._snapshot.hosts.takes(record), checks)
        if ring:
            mask &= self._snapshot.hosts.takes(as_one_vm(ring))
        if not mask.any():
            return None
        if not self._search or self._headroom.spent:
            return _NOT_SEARCHED
        best = functools.partial(scorer.best, record, checks=checks)
        found = self._headroom.host_for(ring or [record], mask, best(mask), best)
        return found if isinstance(found, Objection) else None

    def _for_gang(self, app: ApplicationRecord) -> Objection | None:
        if not self._search:
            return None
        waiting = self._state.tenants.waiting_vms(app)
        gang, search = seating(self._scorer, app, waiting), JointSearch(self._scorer, _EFFORT)
        if not gang.seats or (way := search.find(gang.seats)) is None:
            return None
        if self._headroom.spent:
            return _NOT_SEARCHED
        found = with_headroom(self._headroom, search, gang, way)
        return found if isinstance(found, Objection) else None

    def _behind_a_reservation(self, record: VMRecord) -> list[WaitReason]:
        """Name an earlier request that has room but still reserves it, so awaits headroom."""
        hosts, own = self._snapshot.hosts, (record.vm.id, gang_name(record.vm.application or ""))
        for room in self._snapshot.reserved:
            row = hosts.rows[room.host]
            ahead = room.holder not in own and room.priority >= record.vm.priority
            if (
                ahead
                and record.cluster in (None, hosts.hosts[row].cluster)
                and hosts.fits_on(row, room.shape)
            ):
                text = (
                    f"the room that headroom leaves is reserved for {room.holder}, "
                    f"for {span(max(room.until - self._now, 0))} more, and longer if room is coming"
                )
                return [WaitReason("reservation", text, host=room.host, vm=room.holder)]
        return []
