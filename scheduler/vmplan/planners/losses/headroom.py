"""`headroom=1`: a request gets only room that no host's loss would need.

It may leave no host's loss unabsorbed, and strand no VM, except itself if its own rules tie it to
one host. Where a loss is not absorbed as it is, the VMs that could restart must still be able to.
Restarts, drains and repairs do not ask here: the room is for them.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import ARRIVALS, Expiry, VMRecord
from vmplan.cluster.resources import Shape, excess, total
from vmplan.plan.action import Operation
from vmplan.planners.losses.refusals import Objection, Refusals, RefusedHosts
from vmplan.planners.losses.roster import Roster
from vmplan.planners.losses.shortfalls import Shortfalls
from vmplan.planners.losses.starvation import Request, Starvation, share_in_use
from vmplan.planners.placement.forecast import Forecast
from vmplan.planners.proposal import Proposal
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Baseline, Survival
from vmplan.tenants.record import ApplicationRecord

_BY_POLICY = 8
"""This many hosts are tried in the policy's order, then the emptiest and fullest by turns."""
_HOSTS_TO_TRY = 64
"""The most hosts that one request tries in each cluster."""
_EFFORT_PER_CYCLE = 300
"""After this many searches have ended in a refusal, a request tries only `_LEAST_HOSTS`."""
_LEAST_HOSTS = 2
PLACEHOLDER = "\N{EMPTY SET} "
"""How the ID of a placeholder's stand-in begins."""


class Arrival(NamedTuple):
    record: VMRecord
    row: int
    parts: Shape | None = None


class Before(NamedTuple):
    """The state of N+1 before some VMs arrive."""

    baseline: Baseline
    needed: Mapping[int, Objection]
    """The objection to each asked row whose room is headroom for an earlier reservation."""
    among: Mask


def is_restart(record: VMRecord) -> bool:
    return record.last_cluster is not None


def stand_in(app: ApplicationRecord, index: int, record: VMRecord) -> VMRecord:
    """The record of a gang's seat, under an ID of that one placeholder."""
    return record._replace(vm=attrs.evolve(record.vm, id=_placeholder_id(app, index)))


def _placeholder_id(app: ApplicationRecord, index: int) -> str:
    return f"{PLACEHOLDER}{app.order} {index}"


class Headroom:
    """The N+1 check of requests in one snapshot. `note` must be told of each proposal."""

    def __init__(
        self, snapshot: Snapshot, roster: Roster | None, effort: int = _EFFORT_PER_CYCLE
    ) -> None:
        self.reserved: Mapping[str, Floats] = {}
        """The room that this cycle has reserved. Restarts may use it, so it counts as free."""
        self.put_off: set[str] = set()
        """The requests on which the effort ran out. A later cycle should go on with them."""
        self._snapshot = snapshot
        self._hosts = hosts = snapshot.hosts
        self._survival = Survival(snapshot, roster)
        self._effort = effort
        self._shortfalls = Shortfalls(snapshot, self._survival)
        self._starvation = Starvation(snapshot, self._survival, self._shortfalls, self.put_off)
        self._kept: list[tuple[str, int, Shape]] = []
        self._for_later_cycles: Refusals | None = None
        """The refusals that later cycles inherit. None once this cycle has changed something."""
        self._placeholders: dict[tuple[int, int], int] = {}
        for app, index, each in snapshot.placeholders:
            record = app.stand_in(each.task_group)._replace(shape=app.size_of(each))
            self.add_placeholder(app, index, record, hosts.rows[each.host or ""])
        self._for_later_cycles = kept = snapshot.work.refusals
        self._refusals = kept.as_of(self._survival.seen()) if kept else Refusals()

    @property
    def spent(self) -> bool:
        return self._effort <= 0

    def note(self, proposal: Proposal) -> None:
        """Follow a proposal that the snapshot has booked.

        A VM that moves counts on both hosts. So does an unsent deploy, which may yet be sent first.
        """
        self._for_later_cycles = None
        records, rows = {record.vm.id: record for record in proposal.basis}, self._hosts.rows
        for action in proposal.bare_actions:
            if action.operation is Operation.TERMINATE:
                self._survival.remove(action.vm, rows[records[action.vm].host or ""])
            if action.operation in ARRIVALS:
                self._survival.add(records[action.vm], rows[action.host])
                if records[action.vm].host not in (None, action.host):
                    self._shortfalls.leaving.add(action.vm)
        if (tenants := self._snapshot.tenants) and proposal.placeholders:
            app = tenants.applications[proposal.basis[0].vm.application or ""]
            self.remove_placeholders(app, proposal.placeholders)

    def add_placeholder(
        self, app: ApplicationRecord, index: int, record: VMRecord, row: int
    ) -> None:
        self._placeholders[app.order, index] = row
        self._for_later_cycles = None
        self._survival.add(stand_in(app, index, record), row)

    def remove_placeholders(self, app: ApplicationRecord, indexes: Iterable[int]) -> None:
        for index in indexes:
            if (row := self._placeholders.pop((app.order, index), None)) is not None:
                self._survival.remove(_placeholder_id(app, index), row)
                self._for_later_cycles = None

    def keep_for(self, arrivals: Sequence[Arrival]) -> None:
        """Count VMs as being on the hosts that they reserve, so that later requests wait."""
        self.before(each.row for each in arrivals)  # Nothing is written off on their account.
        self._for_later_cycles = None
        for record, row, parts in arrivals:
            self._kept.append((record.vm.id, row, record.shape + (parts or ())))
            self._survival.add(record, row)

    def host_for(
        self, records: Sequence[VMRecord], mask: Mask, row: int, best: Callable[[Mask], int]
    ) -> int | Objection:
        """A row of `mask` for VMs that share a host: `row` if allowed, or else one by `best`."""
        record, left, objections = records[0], mask.copy(), list[Objection]()
        if len(records) == 1 and not record.reserves:
            movable = not record.vm.beside and not self._is_confined(record, row)
            for known in self._refusals.against(record, movable=movable):
                if (left & known.hosts).any():
                    left &= ~known.hosts
                    objections.append(known.objection)
                    if not left.any():
                        return (
                            known.objection if len(objections) == 1 else _main_objection(objections)
                        )
        untried = self._hosts.only(())
        found = self._search(records, left, row if left[row] else best(left), best, untried)
        if not isinstance(found, Objection):
            return found
        if untried.any():
            self.put_off.add(record.vm.id)
        refusal = RefusedHosts(record, mask & ~untried, _main_objection([found, *objections]))
        if len(records) == 1:
            for refusals in filter(None, (self._refusals, self._for_later_cycles)):
                refusals.add(refusal, plain=self._snapshot.plain(record))
        return refusal.objection

    def allows(self, records: Sequence[VMRecord], mask: Mask) -> bool:
        """Whether some row of `mask` would do for VMs that share a host."""
        load = self._hosts.load_for(records[0].shape)

        def emptiest(among: Mask) -> int:
            return int(np.where(among, load, np.inf).argmin())

        if not mask.any():
            return False
        untried = self._hosts.only(())
        found = self._search(records, mask.copy(), emptiest(mask), emptiest, untried, _BY_POLICY)
        return not isinstance(found, Objection)

    def _search(
        self,
        records: Sequence[VMRecord],
        mask: Mask,
        row: int,
        best: Callable[[Mask], int],
        untried: Mask,
        least: int = _LEAST_HOSTS,
    ) -> int | Objection:
        """Try hosts from `row` on. Clears them in `mask`, and marks skipped ones in `untried`."""
        hosts, clusters = self._hosts, self._hosts.clusters()[1]
        tries, objections = np.zeros(len(mask), dtype=np.int64), []
        while True:
            before, needed = self._before([row])
            if (objection := before.needed.get(row)) is not None:
                mask &= ~needed
            elif (objection := self._try(before, [Arrival(r, row) for r in records], ())) is None:
                return row
            objections.append(objection)
            mask[row] = False
            tries[clusters[row]] += 1
            count = tries[clusters[row]]
            if count >= (least if self.spent else _HOSTS_TO_TRY):
                if count < _HOSTS_TO_TRY:
                    untried |= mask & (clusters == clusters[row])
                mask &= clusters != clusters[row]
            if not mask.any():
                return _main_objection(objections)
            if count < _BY_POLICY and not self.spent:
                row = best(mask)
            else:
                load = hosts.load_for(records[0].shape)
                row = int(np.where(mask, load if count % 2 else -load, np.inf).argmin())

    def objection_to(
        self, arrivals: Sequence[Arrival], departures: Sequence[VMRecord] = ()
    ) -> Objection | None:
        """Why some VMs that are not booked yet may not arrive, once `departures` have left."""
        rows, sizes = [each.row for each in arrivals], (each.record.shape for each in arrivals)
        if not self._kept or excess(total(sizes), total(r.shape for r in departures)):
            return self._try(self.before(rows), arrivals, departures)
        # They free as much as they take, so they need not wait behind a reservation.
        kept, self._kept = self._kept, []
        try:
            with self._survival.trial():
                for vm, row, _ in kept:
                    self._survival.remove(vm, row)
                return self._try(self.before(rows), arrivals, departures)
        finally:
            self._kept = kept

    def before(self, rows: Iterable[int]) -> Before:
        """The baseline for `objection`, in the clusters of the hosts that VMs are to go to."""
        return self._before(list(rows))[0]

    def objection(
        self, before: Before, arrivals: Sequence[Arrival], departures: Sequence[VMRecord] = ()
    ) -> Objection | None:
        """Why the VMs that were booked since `before` may not stay, once `departures` have left."""
        if before.needed:
            return next(iter(before.needed.values()))
        with self._afterwards(arrivals, departures):
            allowed = before.baseline.stranded
            if bound := self._bound_to_their_hosts(arrivals, before):
                allowed = {*allowed, *bound}
            row = self._survival.endangered(before.baseline._replace(stranded=allowed))
            if row is not None:
                placement = self._survival.placement(row)
                scarce = self._survival.rehoming.scarce(placement, row)
            elif later := self._shortfalls.worse_later(before.among):
                (row, placement), scarce = later, ""
            else:
                return None
        stranded = [vm for vm in placement.stranded if vm not in allowed]
        short = row in self._shortfalls
        return Objection(arrivals[0].row, row, placement, False, stranded, short, scarce)

    def absorbs_all(self, arrivals: Sequence[Arrival], departures: Sequence[VMRecord]) -> bool:
        """Whether each host of the arrivals' clusters is protected, once `departures` have left."""
        with self._afterwards(arrivals, departures):
            among = self._clusters_of(each.row for each in arrivals)
            return all(placement.found for _, placement in self._survival.unprotected(among))

    def reservation(
        self,
        objection: Objection,
        forecast: Forecast,
        request: Request,
        could_start: Callable[[], bool],
    ) -> tuple[bool, Expiry | None]:
        """As `Starvation.reservation`, for a request that has just met an objection."""
        if not objection.lacks_room or objection.target < 0:
            return False, None
        among = self._clusters_of([objection.target])
        with self._without_reservations():
            lack = share_in_use(self._hosts, among)
        return self._starvation.reservation(request, among, lack, forecast, could_start)

    def _try(
        self, before: Before, arrivals: Sequence[Arrival], departures: Sequence[VMRecord]
    ) -> Objection | None:
        searches = self._survival.searches
        with self._survival.trial() as keep_placements:
            for arrival in arrivals:
                self._snapshot.arrive(*arrival)
            if (objection := self.objection(before, arrivals, departures)) is None:
                keep_placements()
            else:
                self._effort -= max(self._survival.searches - searches, 1)
        return objection

    def _before(self, rows: list[int]) -> tuple[Before, Mask]:
        """As `before`, and all the hosts whose room is headroom for an earlier reservation."""
        survival, among, needed = self._survival, self._clusters_of(rows), self._hosts.only(())
        objections: dict[int, Objection] = {}
        with self._without_reservations():
            baseline, seen = survival.baseline(among), set[Hashable]()
            if (short := among & ~baseline.absorbed).any():
                short &= ~self._clusters_of(row for _, row, _ in self._kept)
                for lost in np.flatnonzero(short).tolist():
                    self._shortfalls.write_off(lost)
                baseline = survival.baseline(among)
            for lost in np.flatnonzero(among & ~baseline.absorbed & ~short).tolist():
                placement = survival.known_placement(lost)
                needed[lost] = True
                for kind in {kind for _, kind in placement.hard} - seen:
                    seen.add(kind)
                    needed[survival.rehoming.able(kind)] = True
                for row in rows:
                    if needed[row] and row not in objections:
                        objections[row] = Objection(row, lost, placement, reserved=True)
        return Before(baseline, objections, among), needed

    def _is_confined(self, record: VMRecord, row: int) -> bool:
        """Whether its own rules allow a VM no other host, or it would not restart anyway."""
        kind = self._survival.kind_of(record, row)
        return kind is None or (kind.confined and len(kind.rows) == 1)

    def _clusters_of(self, rows: Iterable[int]) -> Mask:
        names = {self._hosts.hosts[row].cluster for row in rows}
        return self._hosts.having(None, tuple(sorted(names)))

    def _bound_to_their_hosts(self, arrivals: Sequence[Arrival], before: Before) -> set[str]:
        """The arrivals that their rules allow on no other host, and those `beside` such a VM."""
        found = {r.vm.id for r, row, _ in arrivals if self._is_confined(r, row)}
        for _ in range(sum(bool(each.record.vm.beside) for each in arrivals)):
            for record, row, _ in arrivals:
                guests = self._survival.guests(row)
                for leader in record.vm.beside:
                    stays_down = leader in guests and guests[leader].kind is None
                    if stays_down or leader in found or leader in before.baseline.stranded:
                        found.add(record.vm.id)
        return found

    @contextlib.contextmanager
    def _afterwards(
        self, arrivals: Sequence[Arrival], departures: Sequence[VMRecord]
    ) -> Iterator[None]:
        with self._without_reservations(), self._snapshot.trial():
            for record in departures:
                self._snapshot.depart(record)
                self._survival.remove(record.vm.id, self._hosts.rows[record.host or ""])
            for record, row, _ in arrivals:
                self._survival.add(record, row)
            yield

    @contextlib.contextmanager
    def _without_reservations(self) -> Iterator[None]:
        """Count this cycle's reservations as free room, except those made by `keep_for`."""
        if not self.reserved:
            yield
            return
        hosts, load = self._hosts, self._hosts.load.copy()
        for name, booked in self.reserved.items():
            hosts.free[name] += booked
        for _, row, shape in self._kept:
            hosts.hold(row, shape)
        try:
            yield
        finally:
            for _, row, shape in self._kept:
                hosts.hold(row, shape, -1)
            for name, booked in self.reserved.items():
                hosts.free[name] -= booked
            hosts.load[:] = load


def _main_objection(objections: Sequence[Objection]) -> Objection:
    return next((each for each in objections if each.lacks_room), objections[0])
