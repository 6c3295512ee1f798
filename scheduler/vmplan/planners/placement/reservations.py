"""Room held on one host for a VM that fits nowhere, so that smaller VMs do not starve it.

A cycle takes VMs by priority, and within a priority those with a reservation come first. When such
a VM's turn comes, it is booked as if it were on its host. So a reservation holds only what its VM
needs, and only against VMs of no higher priority.

A VM reserves the host where room is expected soonest. If there is none, it makes a *trial* of the
host that is nearest to having room, which ends unless some comes.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from vmplan.cluster.columns import Floats, Mask, preferring
from vmplan.cluster.record import Expiry, VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.rule import Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.forecast import Forecast, Gap, Lack, share_lacking
from vmplan.planners.placement.idle_room import IdleRoom
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Unplaced

_LEAST_OF_A_KIND = 3
"""VMs of one kind may reserve this many hosts, or `reserve_share` of all if that is more."""
_HOSTS_TO_COMPARE = 32
"""Of the hosts where room is expected, only so many of the nearest are compared."""
_AFTER_REFUSAL = 3600
"""How long a VM reserves nothing after its back end refused it for nobody's fault."""


def _expects(forecast: Forecast, lacks: Mapping[str, Lack], record: VMRecord, row: int) -> bool:
    return forecast.expects(forecast.on_host(row), lacks[record.vm.id], record.waiting_since)


class Reservations:
    def __init__(self, feasibility: Feasibility) -> None:
        self.forecast = Forecast(feasibility)
        self._feasibility = feasibility
        self._snapshot = snapshot = feasibility.snapshot
        self._hosts = hosts = snapshot.hosts
        self._now = feasibility.now
        self.held = hosts.only(())
        """The hosts on which this cycle has booked a reservation so far."""
        self.holders: dict[str, Gap] = {}
        """The VMs for which this cycle has booked one."""
        self.booked: dict[str, Floats] = {}
        """The room that this cycle has booked for them."""
        self._priorities = np.full(len(hosts.ids), -np.inf)
        """The highest priority of each host's reservations when the cycle began."""
        self._since = np.full(len(hosts.ids), np.inf)
        for room in snapshot.reserved:
            row = hosts.rows[room.host]
            self._priorities[row] = max(self._priorities[row], room.priority)
            self._since[row] = min(self._since[row], room.since)
        self._reserved = {room.host for room in snapshot.reserved}
        self._counts: Counter[Hashable] = Counter()
        self._gaps: dict[int, list[Gap]] = {}
        self._lacks: dict[str, Lack] = {}
        """What each reserving VM lacks on its host, apart from other reservations."""
        self._idle: IdleRoom | None = None
        self._has_added = False
        for record in snapshot.reserving:
            if record.reserved is not None:
                row = hosts.rows[record.reserved]
                if hosts.takes_on(row, record, hosts.usable) and not hosts.takes_on(row, record):
                    self._count_idle(record, row)
        self._dropped = self._idle.drop_weakest() if self._idle else set[str]()

    @property
    def over_bound(self) -> bool:
        """Whether a new reservation has displaced weaker ones, which the next cycle must end."""
        return self._has_added and self._idle_room().exceeded

    def precedence(self, record: VMRecord) -> int:
        """A VM's rank within its priority. A VM pinned to a reserved host goes before reservers."""
        if record.hard_pin in self._reserved:
            return 0
        return 1 if record.reserves else 2

    def sparing(self, mask: Mask) -> Mask:
        """The hosts of `mask` with no reservation that is yet to be booked, or else all of it."""
        if not self._reserved:
            return mask
        return preferring(mask, self.held | (self._priorities == -np.inf))

    def is_spared(self, row: int) -> bool:
        """Whether a host has a reservation whose turn is yet to come, so `sparing` avoids it."""
        return not self.held[row] and self._priorities.item(row) > -math.inf

    def due(self, record: VMRecord) -> bool:
        """Whether a VM has a reservation, or has waited long enough for one."""
        tuning = self._feasibility.tuning
        # Room is no use to a VM that its back end refuses, as for a quota. In time that may pass.
        if record.refused_at is not None and self._now < record.refused_at + _AFTER_REFUSAL:
            return False
        old_enough = self._now >= record.requested_at + tuning.reserve_after
        return tuning.reserve_for > 0 and (
            record.reserves or old_enough or record.hard_pin is not None
        )

    def may_try(self, record: VMRecord) -> bool:
        """Whether a VM may make a trial. After one has failed, it pauses."""
        return record.reserves or self._now >= record.reserved_until

    def hold(self, record: VMRecord, checks: list[Check]) -> Unplaced:
        """Keep, move or make the reservation of a VM that fits nowhere."""
        hosts, forecast = self._hosts, self.forecast
        mask = allowed(checks, hosts.takes(record, hosts.usable) & hosts.schedulable)
        if record.hard_pin is None:
            mask &= ~self.held
        if record.vm.id in self._dropped:
            return Unplaced(record)
        if record.reserved is not None and mask[row := hosts.rows[record.reserved]]:
            shape = self._footprint(record, row)
            lack = forecast.lack_on(row, shape)
            expiry = forecast.extended(
                record.expiry,
                share_lacking(shape, lack),
                lambda: forecast.expects(forecast.on_host(row), lack, record.waiting_since),
            )
            if expiry is not None:
                return self._keep(record, row, expiry)
            self.end(record)
            return Unplaced(record, expiry=forecast.lapsed(record.expiry))
        self.end(record)
        if self._enough_like(record) or (chosen := self._choose(record, mask)) is None:
            return Unplaced(record)
        self._count_idle(record, chosen)
        self._has_added = True
        least = share_lacking(self._footprint(record, chosen), self._lacks[record.vm.id])
        begin = forecast.carried_over if record.reserves else forecast.begun
        return self._take(record, chosen, begin(record.expiry, least))

    def hold_where_it_fits(self, record: VMRecord, row: int, expiry: Expiry) -> Unplaced:
        """Keep or make the reservation of a VM that only `headroom` keeps off a host."""
        self.end(record)
        return self._take(record, row, expiry)

    def end(self, record: VMRecord) -> None:
        """Note that a VM no longer holds the host that it had reserved."""
        if self._idle is not None:
            self._idle.remove(record.vm.id)

    def book(self, row: int, shape: Shape, gap: Gap) -> None:
        """Keep room on a host from the requests that come later in this cycle."""
        self._hosts.hold(row, shape)
        self.held[row] = True
        self._gaps.setdefault(row, []).append(gap)
        self._hosts.tally(self.booked, row, shape)

    def gaps(self, record: VMRecord) -> Mask:
        """The hosts where a VM fits into reserved room, and its `ttl` ends before that is due."""
        mask = self.held & self._hosts.takes(record, self._unreserved())
        if mask.any():
            delays = self._snapshot.starts.delays(record.vm.image)
            for row in np.flatnonzero(mask).tolist():
                ends_at = self.forecast.end_if_started(record, delays.item(row))
                mask[row] = all(ends_at <= gap() for gap in self._gaps[row])
        return mask

    def gap_parts(self, record: VMRecord, row: int) -> Shape:
        """A VM's cells and devices on one of the hosts of `gaps`."""
        return self._hosts.choose(row, record, self._unreserved(), self._hosts.free)

    def next_chance(self, record: VMRecord) -> float:
        """When time alone may next change what a VM has reserved."""
        if record.reserves:
            return record.reserved_until
        times = self._next_reservable_at, record.reserved_until, self._snapshot.work.survey_at
        return min((time for time in times if time > self._now), default=math.inf)

    def _unreserved(self) -> dict[str, Floats]:
        return {name: free + self.booked.get(name, 0) for name, free in self._hosts.free.items()}

    def _footprint(self, record: VMRecord, row: int) -> Shape:
        return record.shape + self.forecast.awaited(row, record)

    def _keep(self, record: VMRecord, row: int, expiry: Expiry) -> Unplaced:
        if record.vm.id not in self._lacks:  # It had room, until an earlier request took that.
            if self.held[row] and not self._idle_room().affordable(record, displacing=False)[row]:
                return Unplaced(record)
            self._count_idle(record, row)
            # One that still has room, and cannot use it, would not count in the next cycle either.
            self._has_added |= not self._hosts.takes_on(row, record)
        return self._take(record, row, expiry)

    def _take(self, record: VMRecord, row: int, expiry: Expiry) -> Unplaced:
        parts = self.forecast.awaited(row, record)
        gap = self.forecast.gap_on({row: self.forecast.lack_on(row, record.shape + parts)}, expiry)
        self.book(row, record.shape + parts, gap)
        self.holders[record.vm.id] = gap
        self._counts[self._kind(record)] += 1
        return Unplaced(record, host=self._hosts.ids[row], expiry=expiry, parts=parts)

    def _idle_room(self) -> IdleRoom:
        if self._idle is None:
            # No method of this object: the reference cycle would keep the snapshot for long.
            expects = functools.partial(_expects, self.forecast, self._lacks)
            self._idle = IdleRoom(self._hosts, self._feasibility.tuning.reserve_share, expects)
        return self._idle

    def _count_idle(self, record: VMRecord, row: int) -> None:
        self._lacks[record.vm.id] = self.forecast.lack_on(row, self._footprint(record, row))
        self._idle_room().add(record, row)

    def _kind(self, record: VMRecord) -> Hashable:
        """VMs of one kind can use each other's room."""
        vm = record.vm
        if not self._snapshot.plain(record):
            return vm.id
        return record.need, record.cluster, vm.priority, vm.application

    def _enough_like(self, record: VMRecord) -> bool:
        """Whether older VMs of its kind reserve so many hosts that it can wait for its turn."""
        most = max(_LEAST_OF_A_KIND, len(self.held) * self._feasibility.tuning.reserve_share)
        return self._counts[self._kind(record)] >= most

    def _choose(self, record: VMRecord, mask: Mask) -> int | None:
        mask &= self._may_take_over(record)
        if not (mask.any() and self.forecast.may_survey):
            return None
        try:
            mask = self._feasibility.feasible(record, mask, ())
        except Veto:
            return None
        affordable = self._idle_room().affordable
        spare = mask & affordable(record, displacing=False)
        if (row := self._soonest(record, spare)) is None and (rest := mask & ~spare).any():
            row = self._soonest(record, rest & affordable(record, displacing=True))
        if row is None and self.may_try(record):
            rested = spare & (self._reservable_at <= self._now)
            row = next(iter(self._nearest(record, rested)), None)
        return row

    def _may_take_over(self, record: VMRecord) -> Mask:
        """The hosts that no reservation keeps from a VM that comes before it in this cycle."""
        tenants, priority = self._snapshot.tenants, record.vm.priority
        if record.hard_pin is not None or (tenants and tenants.is_stranded(record)):
            return ~self._hosts.only(())
        if not self.forecast.is_overdue(record.requested_at):
            return self._priorities < priority
        younger = (self._priorities == priority) & (self._since > record.requested_at)
        return np.asarray(younger | (self._priorities < priority))

    def _soonest(self, record: VMRecord, mask: Mask) -> int | None:
        waits: dict[int, float] = {}
        for row in self._nearest(record, mask):
            wait = self.forecast.wait_on(row, record)
            if wait < math.inf:
                waits[row] = wait
                if len(waits) == _HOSTS_TO_COMPARE:
                    break
        return min(waits, key=lambda row: waits[row], default=None)

    def _nearest(self, record: VMRecord, mask: Mask) -> list[int]:
        """First the hosts with no reservation, then those with its image, then by what lacks."""
        keys = [self._hosts.shortfall(record.shape), self._priorities > -np.inf]
        if record.vm.image is not None:
            keys.insert(1, ~self._snapshot.starts.served(record.vm.image))
        rows = np.flatnonzero(mask)
        nearest: list[int] = rows[np.lexsort([key[rows] for key in keys])].tolist()
        return nearest

    @functools.cached_property
    def _reservable_at(self) -> Floats:
        """After a reservation lapses, its host takes no trial for a while."""
        return np.array([status.unreserved_until for status in self._hosts.statuses])

    @functools.cached_property
    def _next_reservable_at(self) -> float:
        return min(self._reservable_at[self._reservable_at > self._now].tolist(), default=math.inf)
