"""Placing a gang that is yet to start: all of it at once, or else by preemption or by gathering."""

from collections.abc import Hashable, Iterator, Sequence

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, excess, total
from vmplan.planners.backtracking import Way
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.placement.ties import leaders_first
from vmplan.planners.proposal import Decision, GangHosts, deploy_gang
from vmplan.planners.tenancy.gang_preemption import GangPreemption
from vmplan.planners.tenancy.gathering import Gathering
from vmplan.planners.tenancy.limits import LimitReservations
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.planners.tenancy.seating import (
    Seating,
    outgrows_soft_gang,
    outgrows_the_hosts,
    seating,
    with_headroom,
)
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot


class GangPlacer:
    def __init__(
        self,
        tenants: TenantSnapshot,
        search: JointSearch,
        gathering: Gathering,
        limits: LimitReservations,
        preemption: Preemption | None,
        headroom: Headroom | None,
    ) -> None:
        self._headroom = headroom
        self._tenants = tenants
        self._search = search
        self._snapshot = search.scorer.snapshot
        self._hosts = search.scorer.snapshot.hosts
        self._gathering = gathering
        self._limits = limits
        self._preemption = GangPreemption(preemption, search) if preemption else None
        self._hopeless: set[Hashable] = set()
        """The gangs that found no room in this cycle. An equal gang need not be tried."""

    def place(self, app: ApplicationRecord, waiting: Sequence[VMRecord]) -> Iterator[Decision]:
        """Plan a gang anew, as if it held nothing. Afterwards `app.whole` says if it has room."""
        if not (app.whole or app.held or app.reserves) and outgrows_the_hosts(self._snapshot, app):
            return
        gang = seating(self._search.scorer, app, waiting)
        if app.whole and not gang.requested:
            return
        held = self._give_back(app)
        limited = bool(excess(gang.size, held) and self._limits.refusing(app, gang.size))
        way = None if limited else self._find(gang, bool(held))
        outcome = way and self._with_headroom(gang, way)
        if isinstance(outcome, Way):
            if outgrows_soft_gang(app, waiting):
                gang = attrs.evolve(gang, members=[None] * len(outcome.rows))
            yield from self._start(gang, outcome)
            app.whole = True
            return
        app.whole = False
        if self._preemption and (found := self._preemption.find(gang)):
            yield from self._gathering.on_hosts(gang, found.way, anew=bool(found.victims))
            if found.victims:
                yield self._preemption.evict(found)
        elif way is not None and outcome is not None:
            yield from self._gathering.hold_back(gang, way, outcome)
        else:
            yield from self._gathering.reserve(gang, limited=limited)

    def _with_headroom(self, gang: Seating, way: Way) -> Way | Objection:
        """Check a gang's hosts against `headroom`, unless its placeholders hold them already."""
        had = (placeholder.host for placeholder in gang.app.placeholders.values())
        if self._headroom is None or [*had] == [self._hosts.ids[row] for row in way.rows]:
            return way
        return with_headroom(self._headroom, self._search, gang, way)

    def _give_back(self, app: ApplicationRecord) -> Shape:
        placed = [(p.host, p) for p in app.placeholders.values() if p.host]
        for host, placeholder in placed:
            self._hosts.hold(self._hosts.rows[host], app.room_of(placeholder), -1)
        if self._headroom is not None:
            self._headroom.remove_placeholders(app, app.placeholders)
        self._tenants.refund(app, held := total(app.size_of(each) for _, each in placed))
        return held

    def _find(self, gang: Seating, holds_room: bool) -> Way | None:
        kind = gang.app.application.gang, tuple(seat.kind for seat in gang.seats)
        if kind in self._hopeless and not holds_room:
            return None
        if (way := self._search.find(gang.seats)) is None:
            self._hopeless.add(kind)
        return way

    def _start(self, gang: Seating, way: Way) -> Iterator[Decision]:
        """Give every placeholder its host, and start the members that have been requested."""
        app, hosts, indexes, rows = gang.app, self._hosts, list(gang.app.placeholders), way.rows
        for seat, member, row, parts in zip(gang.seats, gang.members, *way, strict=True):
            taken: Shape = ()
            if member is not None:
                own = hosts.choose(row, member, hosts.usable, like=parts)
                taken = member.shape + self._snapshot.arrive(member, row, own)
            hosts.hold(row, excess(seat.record.shape + parts, taken))
        if self._headroom is not None:
            for index, seat, member, row in zip(
                indexes, gang.seats, gang.members, rows, strict=True
            ):
                if member is None:
                    self._headroom.add_placeholder(app, index, seat.record, row)
        self._tenants.charge(app, gang.size)
        changed = gang.placeholders((hosts.ids[row], None, p) for row, p in zip(*way, strict=True))
        if changed and not self._start_elsewhere(gang, rows, list(changed)):
            yield GangHosts(app.application.id, app.order, changed)
        order = leaders_first([seat.record for seat in gang.seats], range(len(rows)))
        starts = [(m, hosts.ids[rows[i]], indexes[i]) for i in order if (m := gang.members[i])]
        if starts:
            yield deploy_gang(starts)

    def _start_elsewhere(self, gang: Seating, rows: list[int], changed: list[int]) -> bool:
        """Leave the placeholders where they are, if their members have room without them.

        A member whose start fails then still has its placeholder, on another host.
        """
        app, hosts = gang.app, self._hosts
        seats = dict(zip(app.placeholders, zip(gang.seats, gang.members, strict=True), strict=True))
        left = []
        for index in changed:
            (seat, member), old = seats[index], app.placeholders[index]
            if member is None or old.host is None or seat.record.shape != app.size_of(old):
                return False
            left.append((hosts.rows[old.host], app.room_of(old)))
        if not {row for row, _ in left}.isdisjoint(rows):
            return False
        for row, size in left:
            hosts.hold(row, size)
        return True
