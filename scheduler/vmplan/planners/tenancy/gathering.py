"""The room that a gang holds while it does not all fit.

A gang that gathers has chosen a host for each placeholder, and reserves those hosts on the terms of
any reservation. While nobody else waits, a placeholder that fits is simply placed. From then on all
are only reserved, so that a higher priority, a guarantee or a short `ttl` can still use the room.

Gangs that compete for hosts gather one after the other, or each could hold half of what both need.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.host import gang_name
from vmplan.cluster.record import Expiry
from vmplan.cluster.resources import Shape, total
from vmplan.planners.backtracking import Way
from vmplan.planners.losses.headroom import Headroom
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.losses.starvation import Request
from vmplan.planners.placement.forecast import Lack, share_lacking
from vmplan.planners.placement.joint_search import JointSearch, Seat
from vmplan.planners.placement.reservations import Reservations
from vmplan.planners.placement.ties import Room
from vmplan.planners.proposal import GangHosts
from vmplan.planners.tenancy.limits import Claimant, LimitReservations
from vmplan.planners.tenancy.seating import Seating, with_headroom
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_HORIZON = 3_600.0
"""A gang can hold many hosts idle, so it waits only for a `ttl` that ends within this time."""


class Gathering:
    def __init__(
        self,
        tenants: TenantSnapshot,
        search: JointSearch,
        reservations: Reservations,
        limits: LimitReservations,
        headroom: Headroom | None,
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
        self._headroom = headroom
        self._earlier: list[tuple[Seating, list[int]]] = []
        """The gangs that have gathered in this cycle so far, with their rows."""

    def reserve(self, gang: Seating, *, limited: bool) -> Iterator[GangHosts]:
        """Keep, make or end the reservation of a gang: on hosts, or if `limited` under a limit."""
        note = self._reserve_hosts(gang, limited) or self._reserve_under_limit(gang, limited)
        return self._if_changed(gang.app, note)

    def on_hosts(self, gang: Seating, way: Way, *, anew: bool) -> Iterator[GangHosts]:
        """Reserve the hosts that victims are leaving."""
        app, expiry = gang.app, gang.app.expiry
        if anew or not (app.reserving and self._now < expiry.until):
            expiry = self._forecast.begun(expiry, 0)
        return self._keep(gang, way, expiry)

    def hold_back(self, gang: Seating, way: Way, objection: Objection) -> Iterator[GangHosts]:
        """Keep, make or end the reservation of a gang that only `headroom` keeps off its hosts."""
        app, headroom = gang.app, self._headroom
        assert headroom is not None

        def could_start() -> bool:
            other = self._search.find([seat._replace(hint=None) for seat in gang.seats]) or way
            return isinstance(with_headroom(headroom, self._search, gang, other), Way)

        name = gang_name(app.application.id)
        request = Request(name, app.expiry, bool(app.reserving), gang.since)
        holds, expiry = headroom.reservation(objection, self._forecast, request, could_start)
        if holds and expiry is not None:
            return self._keep(gang, way, expiry)
        return self._if_changed(app, self._release(gang, expiry=expiry))

    def _keep(self, gang: Seating, way: Way, expiry: Expiry) -> Iterator[GangHosts]:
        """Reserve a gang's hosts, and also the headroom that it will need there."""
        note = self._gather(gang, way, expiry)
        if self._headroom is not None:
            self._headroom.keep_for(gang.arrivals(way))
        return self._if_changed(gang.app, note)

    def _reserve_hosts(self, gang: Seating, limited: bool) -> GangHosts | None:
        app, forecast = gang.app, self._forecast
        if limited and any(a.why_over_limit(gang.size, False, a.leaving) for a in app.accounts):
            return None
        seats = self._seats_clear_of_earlier_gangs(gang)
        if app.reserving and (way := self._same_hosts(app, seats)):
            if self._now < app.expiry.until:
                return self._gather(gang, way, app.expiry)
            expected = functools.partial(self._expects, gang, way)
            if expiry := forecast.extended(app.expiry, self._share_lacking(gang, way), expected):
                return self._gather(gang, way, expiry)
            return self._release(gang, expiry=forecast.lapsed(app.expiry))
        if not limited and (way := self._choose_hosts(gang, seats)):
            expiry = forecast.begun(app.expiry, self._share_lacking(gang, way))
            return self._gather(gang, way, expiry)
        return None

    def _seats_clear_of_earlier_gangs(self, gang: Seating) -> list[Seat]:
        """A gang's seats, without the hosts of any earlier gang that competes with it."""
        if not self._earlier:
            return list(gang.seats)
        ours = left = self._possible_hosts(gang)
        for other, rows in self._earlier:
            if ours[rows].any():
                left = left & ~self._possible_hosts(other)
        among = {s.group: left if s.among is None else left & s.among for s in gang.seats}
        return [seat._replace(among=among[seat.group]) for seat in gang.seats]

    def _possible_hosts(self, gang: Seating) -> Mask:
        candidates = self._search.scorer.feasibility.candidates
        seats = {(seat.kind, seat.group): seat for seat in gang.seats}.values()
        masks = (candidates(s.record) & (True if s.among is None else s.among) for s in seats)
        return np.asarray(functools.reduce(np.logical_or, masks))

    def _same_hosts(self, app: ApplicationRecord, seats: list[Seat]) -> Way | None:
        """The hosts that a gang has chosen, if they still suit it."""
        if not all(hosts := [p.host or p.reserved or "" for p in app.placeholders.values()]):
            return None
        chosen, rows = self._hosts.only(hosts), self._hosts.rows
        seats = [
            seat._replace(hint=rows[host]) if seat.hint is None else seat
            for seat, host in zip(seats, hosts, strict=True)
        ]
        room = {name: used * chosen for name, used in self._hosts.in_use().items()}
        return self._search.find(seats, room)

    def _choose_hosts(self, gang: Seating, seats: list[Seat]) -> Way | None:
        """The hosts where room is expected or, for a trial, those that are nearest to having it."""
        if not self._forecast.may_survey:
            return None
        if (way := self._search.find(seats, self._hosts.in_use())) is None:
            return None
        # Room that VMs have reserved counts too, since a gang that gathers goes before them.
        coming, booked = self._coming(gang, range(len(self._hosts.ids))), self._reservations.booked
        expected = self._search.find(seats, {r: coming[r] + booked.get(r, 0) for r in coming})
        if expected is None:
            self._forecast.looked_in_vain(len(self._snapshot.vms))
        may_try = gang.app.reserves or self._now >= gang.app.reserved_until
        return expected or (way if may_try else None)

    def _expects(self, gang: Seating, way: Way) -> bool:
        room, lacks = self._coming(gang, set(way.rows)), self._lacks(gang, way)
        return all(n <= room[name][row] for row in lacks for name, n in lacks[row].items())

    def _coming(self, gang: Seating, rows: Iterable[int]) -> Room:
        return self._forecast.room_coming(rows, gang.since, _HORIZON)

    def _lacks(self, gang: Seating, way: Way) -> dict[int, Lack]:
        return {row: self._forecast.lack_on(row, size) for row, size in gang.needs(way).items()}

    def _share_lacking(self, gang: Seating, way: Way) -> float:
        needs = gang.needs(way).items()
        return sum(share_lacking(size, self._forecast.lack_on(row, size)) for row, size in needs)

    def _gather(self, gang: Seating, way: Way, expiry: Expiry) -> GangHosts:
        app, hosts = gang.app, self._hosts
        gap = self._forecast.gap_on(self._lacks(gang, way), expiry)
        # Under `headroom` only a whole gang claims room, since restarts can use what is reserved.
        alone = self._headroom is None and self._is_alone(app)
        placing = alone and not self._limits.refusing(app, gang.size)
        found: list[tuple[str | None, str | None, Shape]] = []
        reserved: dict[int, Shape] = {}
        for seat, row, parts in zip(gang.seats, *way, strict=True):
            size = seat.record.shape
            if placing and hosts.fits_on(row, size + parts):
                hosts.hold(row, size + parts)
                self._tenants.charge(app, size)
                found.append((hosts.ids[row], None, parts))
            else:
                reserved[row] = total([reserved.get(row, ()), size, parts])
                found.append((None, hosts.ids[row], parts))
        for row, size in reserved.items():
            self._reservations.book(row, size, gap)
        self._limits.book(app, total(reserved.values()), gap)
        self._earlier.append((gang, way.rows))
        return GangHosts(app.application.id, app.order, gang.placeholders(found), "", expiry)

    def _is_alone(self, app: ApplicationRecord) -> bool:
        """Whether nobody else has waited for room since a gang began to gather."""
        name, waiting = app.application.id, self._snapshot.work.waiting
        if (app.reserving and not app.held) or len(self._tenants.applications) > 1:
            return False
        return all(record.vm.application == name for record in waiting)

    def _reserve_under_limit(self, gang: Seating, limited: bool) -> GangHosts:
        app = gang.app
        needs = limited and not self._limits.is_taken(app, gang.size, gang.priority, gang.since)
        if not (app.reserved_limit or needs):
            return self._release(gang)
        if self._search.find(gang.seats, self._hosts.in_use()) is None:
            return self._release(gang)
        may_try = self._now >= app.reserved_until
        claimant = Claimant(
            app, gang.size, gang.priority, gang.since, app.reserved_limit, app.expiry, may_try
        )
        limit, expiry = self._limits.reserve(claimant) or ("", None)
        return self._release(gang, limit, expiry)

    def _release(self, gang: Seating, limit: str = "", expiry: Expiry | None = None) -> GangHosts:
        """A note that gives up all of a gang's hosts, and reserves only under `limit`, if any."""
        app = gang.app
        if expiry is None:
            expiry = Expiry(lapses=app.lapses) if app.reserves else app.expiry
        changed = gang.placeholders([(None, None, ())] * len(gang.seats))
        return GangHosts(app.application.id, app.order, changed, limit, expiry)

    def _if_changed(self, app: ApplicationRecord, note: GangHosts) -> Iterator[GangHosts]:
        if note.expiry.until > self._now:
            self.next_expiry = min(self.next_expiry, note.expiry.until)
        changed = note.placeholders or (note.limit, note.expiry) != (app.reserved_limit, app.expiry)
        return iter([note] if changed else [])
