"""Placing a gang that is yet to start: all of it at once, or else gathering the room for it.

A gang that gathers has chosen a host for each placeholder. The placeholder is placed there as soon
as it fits, and until then has the host reserved. Only one gang gathers at a time, or two could each
hold half of what both need. It does so on the terms of any reservation: while room comes or is
expected, and otherwise for a trial.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

import attrs

from vmplan.cluster.record import Expiry, VMRecord
from vmplan.cluster.resources import Shape, excess, total
from vmplan.planners.placement.forecast import share_lacking
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.placement.ties import Room, leaders_first
from vmplan.planners.proposal import Decision, GangHosts, deploy_gang
from vmplan.planners.tenancy.gang_preemption import GangPreemption
from vmplan.planners.tenancy.limits import Claimant, LimitReservations
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.planners.tenancy.seating import Seating, outgrows_soft_gang, outgrows_the_hosts, seating
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot


class GangPlacer:
    def __init__(
        self,
        tenants: TenantSnapshot,
        search: JointSearch,
        reservations: Reservations,
        limits: LimitReservations,
        preemption: Preemption | None,
    ) -> None:
        self.next_expiry = math.inf
        """When time alone may next change what a gang has reserved."""
        self._tenants = tenants
        self._search = search
        self._snapshot = search.scorer.snapshot
        self._hosts = search.scorer.snapshot.hosts
        self._now = search.scorer.now
        self._reservations = reservations
        self._forecast = reservations.forecast
        self._limits = limits
        self._preemption = preemption and GangPreemption(preemption, search)
        self._gathering = {app for app in tenants.applications.values() if app.reserving}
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
        if not limited and (rows := self._find(gang, bool(held))) is not None:
            self._gathering.discard(app)
            if outgrows_soft_gang(app, waiting):
                gang = attrs.evolve(gang, members=[None] * len(rows))
            yield from self._start(gang, rows)
            app.whole = True
            return
        app.whole = False
        if self._preemption and (found := self._preemption.find(gang)):
            expiry = app.expiry
            if found.victims or not (app.reserving and self._now < expiry.until):
                expiry = self._forecast.begun(expiry, 0)
            yield from self._news(app, self._gather(gang, found.rows, expiry))
            if found.victims:
                yield self._preemption.evict(found)
        else:
            note = self._reserve_hosts(gang, limited) or self._reserve_under_limit(gang, limited)
            yield from self._news(app, note)

    def _give_back(self, app: ApplicationRecord) -> Shape:
        sizes = [(p.host, app.size_of(p)) for p in app.placeholders.values() if p.host]
        for host, size in sizes:
            self._hosts.hold(self._hosts.rows[host], size, -1)
        self._tenants.refund(app, held := total(size for _, size in sizes))
        return held

    def _find(self, gang: Seating, holds_room: bool) -> list[int] | None:
        kind = gang.app.application.gang, tuple(seat.kind for seat in gang.seats)
        if kind in self._hopeless and not holds_room:
            return None
        if (rows := self._search.find(gang.seats)) is None:
            self._hopeless.add(kind)
        return rows

    def _start(self, gang: Seating, rows: list[int]) -> Iterator[Decision]:
        """Give every placeholder its host, and start the members that have been requested."""
        app, hosts, indexes = gang.app, self._hosts, list(gang.app.placeholders)
        for seat, member, row in zip(gang.seats, gang.members, rows, strict=True):
            hosts.hold(row, excess(seat.record.shape, member.shape if member else ()))
            if member is not None:
                self._snapshot.arrive(member, row)
        self._tenants.charge(app, gang.size)
        changed = gang.placeholders((hosts.ids[row], None) for row in rows)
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
            left.append((hosts.rows[old.host], seat.record.shape))
        if not {row for row, _ in left}.isdisjoint(rows):
            return False
        for row, size in left:
            hosts.hold(row, size)
        return True

    def _reserve_hosts(self, gang: Seating, limited: bool) -> GangHosts | None:
        app, forecast = gang.app, self._forecast
        if app.reserving and (rows := self._same_hosts(gang)):
            if self._now < app.expiry.until:
                return self._gather(gang, rows, app.expiry)
            lacks = {row: forecast.lack_on(row, size) for row, size in gang.needs(rows).items()}

            def expected() -> bool:
                waits = (forecast.wait(forecast.on_host(r), lacks[r], gang.since) for r in lacks)
                return not limited and all(wait < math.inf for wait in waits)

            if expiry := forecast.extended(app.expiry, self._lack(gang, rows), expected):
                return self._gather(gang, rows, expiry)
            return self._release(gang, expiry=forecast.lapsed(app.expiry))
        if not limited and self._gathering <= {app} and (rows := self._choose_hosts(gang)):
            return self._gather(gang, rows, forecast.begun(app.expiry, self._lack(gang, rows)))
        return None

    def _same_hosts(self, gang: Seating) -> list[int] | None:
        """The hosts that a gang has chosen, if they still suit it."""
        placeholders = gang.app.placeholders.values()
        if not all(hosts := [p.host or p.reserved or "" for p in placeholders]):
            return None
        chosen, rows = self._hosts.only(hosts), self._hosts.rows
        seats = [
            seat._replace(hint=rows[host]) if seat.hint is None else seat
            for seat, host in zip(gang.seats, hosts, strict=True)
        ]
        room = {name: used * chosen for name, used in self._hosts.in_use().items()}
        return self._search.find(seats, room)

    def _choose_hosts(self, gang: Seating) -> list[int] | None:
        """Hosts where room is expected, or else for a trial those nearest to having it."""
        if not self._forecast.may_survey:
            return None
        if (rows := self._search.find(gang.seats, self._hosts.in_use())) is None:
            return None
        expected = self._search.find(gang.seats, self._expected_room(gang.since))
        if expected is None:
            self._forecast.looked_in_vain(len(self._snapshot.vms))
        may_try = gang.app.reserves or self._now >= gang.app.reserved_until
        return expected or (rows if may_try else None)

    def _expected_room(self, since: float) -> Room:
        """Room that VMs have reserved counts too, since a gang that gathers goes before them."""
        room, forecast = self._reservations.booked_room(), self._forecast
        for row in range(len(self._hosts.ids)):
            for record in forecast.on_host(row):
                if forecast.time_left(record, since) < math.inf:
                    for name, units in record.shape:
                        if name in room:
                            room[name][row] += units
        return room

    def _lack(self, gang: Seating, rows: list[int]) -> float:
        needs = gang.needs(rows).items()
        return sum(share_lacking(size, self._forecast.lack_on(row, size)) for row, size in needs)

    def _gather(self, gang: Seating, rows: list[int], expiry: Expiry) -> GangHosts:
        """Place the placeholders that fit on their hosts, and reserve for the others."""
        app, hosts = gang.app, self._hosts
        found: list[tuple[str | None, str | None]] = []
        reserved: dict[int, Shape] = {}
        limited = self._limits.refusing(app, gang.size)
        for seat, row in zip(gang.seats, rows, strict=True):
            size = seat.record.shape
            if hosts.fits_on(row, size) and not (limited and self._limits.refusing(app, size)):
                hosts.hold(row, size)
                self._tenants.charge(app, size)
                found.append((hosts.ids[row], None))
            else:
                reserved[row] = total([reserved.get(row, ()), size])
                found.append((None, hosts.ids[row]))
        for row, size in reserved.items():
            self._reservations.book(row, size, expiry)
        self._limits.book(app, total(reserved.values()), expiry)
        self._gathering.add(app)
        return GangHosts(app.application.id, app.order, gang.placeholders(found), "", expiry)

    def _reserve_under_limit(self, gang: Seating, limited: bool) -> GangHosts:
        app = gang.app
        may_try = self._now >= app.reserved_until
        held = app.reserved_limit, app.expiry
        claimant = Claimant(app, gang.size, gang.priority, gang.since, *held, may_try)
        needs = limited and not self._limits.is_taken(app, gang.size, gang.priority)
        if (app.reserved_limit or needs) and self._search.find(
            gang.seats, self._hosts.in_use()
        ) is not None:
            return self._release(gang, *(self._limits.reserve(claimant) or ()))
        return self._release(gang)

    def _release(self, gang: Seating, limit: str = "", expiry: Expiry | None = None) -> GangHosts:
        """Hold no room on any host."""
        app = gang.app
        self._gathering.discard(app)
        if expiry is None:
            expiry = Expiry(lapses=app.lapses) if app.reserves else app.expiry
        changed = gang.placeholders([(None, None)] * len(gang.seats))
        return GangHosts(app.application.id, app.order, changed, limit, expiry)

    def _news(self, app: ApplicationRecord, note: GangHosts) -> Iterator[GangHosts]:
        if note.expiry.until > self._now:
            self.next_expiry = min(self.next_expiry, note.expiry.until)
        if note.placeholders or (note.limit, note.expiry) != (app.reserved_limit, app.expiry):
            yield note
