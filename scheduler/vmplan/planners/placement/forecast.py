"""When room can be expected, on a host or under a limit, and how long it is worth waiting for.

A VM that is leaving, or has a `ttl`, ends at a known time. Of the others only the age is known, and
a VM that has run for long is likely to run on. So only a *young* one is expected to end: one that
is younger than `reserve_for`, or than half the time for which the request has waited. Whatever the
lifetime of a stream of VMs, a request in the end outwaits it. A VM that never ends stops counting.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from vmplan.backoff import backoff
from vmplan.cluster.record import Expiry, VMRecord, VMState
from vmplan.cluster.resources import Shape, excess
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.placement.ties import Room

Lack = Mapping[str, float]
"""By resource, what is missing. Amounts that are not positive are ignored."""
Shortage = tuple[Iterable[VMRecord], Lack]
"""The VMs on a host or under a limit, and what their ends must free."""
Gap = Callable[[], float]
"""Says until when some reserved room would stay idle anyway, as far as anyone knows."""

_DAY = 86_400.0
"""A `ttl` that ends within this time is waited for."""
_ASSUMED_LIFETIME = 7_200.0
"""How long a young VM is taken to run on, where that is weighed against a known end."""
_COSTLY_SURVEY = 2_000
"""A cycle that has looked at more VMs than this in vain makes the next ones pause."""


def share_lacking(shape: Shape, lack: Lack) -> float:
    """What is missing of each resource, as a share of what is asked, summed."""
    return sum(max(lack.get(name, 0), 0) / units for name, units in shape)


class Forecast:
    def __init__(self, feasibility: Feasibility) -> None:
        self._snapshot = feasibility.snapshot
        self._now = feasibility.now
        # With reservations off, a gang still gathers room.
        self.period = feasibility.tuning.reserve_for or _DAY
        self.may_survey = self._now >= self._snapshot.work.survey_at
        """Whether a request may look for room to reserve in this cycle."""
        self._looked_at_in_vain = 0

    @property
    def gave_up(self) -> bool:
        return self._looked_at_in_vain > _COSTLY_SURVEY

    def on_host(self, row: int) -> list[VMRecord]:
        host = self._snapshot.hosts.ids[row]
        return [*self._snapshot.on_host(row), *self._starting.get(host, ())]

    def lack_on(self, row: int, shape: Shape) -> Lack:
        free = self._snapshot.hosts.free
        return {name: units - free[name].item(row) for name, units in shape}

    def awaited(self, row: int, record: VMRecord) -> Shape:
        """The cells and devices that a VM should wait for on a host: those free soonest.

        It keeps those that it has reserved, for as long as they are expected or no others are.
        """
        hosts = self._snapshot.hosts
        if not hosts.binds(record):
            return ()
        coming = self.room_coming([row], record.waiting_since)
        soon = {name: hosts.free[name] + coming[name] for name in hosts.names_for(record)}
        own = record.parts if record.reserved == hosts.ids[row] else ()
        if not (ways := list(hosts.ways(row, record, soon, hosts.free, like=own))):
            return hosts.choose(row, record, hosts.usable, soon, hosts.free, like=own)
        return own if own in ways else min(ways, key=functools.partial(self._wait_for, row, record))

    def wait_on(self, row: int, record: VMRecord) -> float:
        """Seconds until a host has room for a VM. Infinite if that cannot be expected."""
        wait = self._wait_for(row, record, self.awaited(row, record))
        if wait == math.inf:
            self.looked_in_vain(len(self.on_host(row)))
        return wait

    def expects(self, vms: Iterable[VMRecord], lack: Lack, since: float) -> bool:
        """Whether some VMs are expected to make up for `lack`. It stops as soon as they are."""
        left = {name: int(units) for name, units in lack.items() if units > 0}
        for record in vms:
            if not left:
                break
            if self.time_left(record, since) < math.inf:
                left = dict(excess(tuple(left.items()), record.footprint))
        return not left

    def looked_in_vain(self, count: int) -> None:
        self._looked_at_in_vain += count

    def time_left(self, record: VMRecord, since: float, horizon: float = _DAY) -> float:
        """Seconds until a VM should end. Infinite if a request cannot expect that."""
        patience, known = max(self.period, (self._now - since) / 2), self._known_left(record)
        age = 0 if record.started_at is None else self._now - record.started_at
        if age < patience:
            return max(age, _ASSUMED_LIFETIME) if known == math.inf else known
        return known if known <= max(patience, horizon) else math.inf

    def gap(self, needs: Callable[[], Iterable[Shortage]], expiry: Expiry) -> Gap:
        """The gap of a request that waits for several shortages to end. It is found on demand."""

        def until(vms: Iterable[VMRecord], lack: Lack) -> float:
            wait = _time_to_free(((self._known_left(vm), vm) for vm in vms), lack)
            return expiry.until if wait == math.inf else self._now + wait

        return functools.cache(lambda: max(itertools.starmap(until, needs()), default=self._now))

    def gap_on(self, lacks: Mapping[int, Lack], expiry: Expiry) -> Gap:
        return self.gap(lambda: ((self.on_host(row), lacks[row]) for row in lacks), expiry)

    def room_coming(self, rows: Iterable[int], since: float, horizon: float = _DAY) -> Room:
        """What the VMs that a request can expect to end will free on some hosts."""
        room = {name: np.zeros(len(free)) for name, free in self._snapshot.hosts.free.items()}
        for row in rows:
            for record in self.on_host(row):
                if self.time_left(record, since, horizon) < math.inf:
                    for name, units in record.footprint:
                        if name in room:
                            room[name][row] += units
        return room

    def end_if_started(self, record: VMRecord, delay: float = 0) -> float:
        """When a waiting VM would end at the latest, if it were sent after `delay`."""
        boot = self._snapshot.starts.times.boot(record.vm.image)
        return self._now + delay + boot + (record.vm.ttl or math.inf)

    def is_overdue(self, since: float) -> bool:
        """Whether a request that began to wait at some time has waited for a whole period."""
        return self._now >= since + self.period

    def may_begin_trial(self, last: Expiry, since: float) -> bool:
        """Whether a request is overdue, and does not pause after a trial that failed."""
        return self.is_overdue(since) and self._now >= last.until

    def ends_a_day(self, expiry: Expiry) -> bool:
        """Whether this period makes up another day for which a request has held reservations."""
        return not (expiry.lapses + 1) % math.ceil(_DAY / self.period)

    def begun(self, last: Expiry, lack: float) -> Expiry:
        """The expiry of a new reservation."""
        return Expiry(self._now + self.period, lack, last.lapses)

    def carried_over(self, last: Expiry, lack: float) -> Expiry:
        """For a reservation that takes the place of another, so that the time held adds up."""
        if self._now < last.until:
            return last._replace(lack=lack)
        return Expiry(self._now + self.period, lack, last.lapses + 1)

    def extended(self, expiry: Expiry, lack: float, expected: Callable[[], bool]) -> Expiry | None:
        """A reservation's expiry, renewed each period if room has come or is expected, or None."""
        if self._now < expiry.until:
            return expiry
        if lack < expiry.lack or expected():
            return Expiry(self._now + self.period, min(lack, expiry.lack), expiry.lapses + 1)
        return None

    def lapsed(self, expiry: Expiry) -> Expiry:
        """After each failure, a request waits twice as long before it makes another trial."""
        pause = backoff(expiry.lapses, first=self.period, longest=max(self.period, _DAY))
        return Expiry(self._now + pause, 0, expiry.lapses + 1)

    def _wait_for(self, row: int, record: VMRecord, parts: Shape) -> float:
        ends = ((self.time_left(r, record.waiting_since), r) for r in self.on_host(row))
        return _time_to_free(ends, self.lack_on(row, record.shape + parts))

    def _known_left(self, record: VMRecord) -> float:
        vm = record.vm
        if record.released or record.evicting:
            return math.inf if record.failures > 1 else 0
        if (vm.id, record.host) in self._snapshot.leaving:
            return 0
        if vm.ttl is None:
            return math.inf
        if record.started_at is None:
            return self.end_if_started(record) - self._now
        return max(record.started_at + vm.ttl - self._now, 0)

    @functools.cached_property
    def _starting(self) -> dict[str, list[VMRecord]]:
        vms, found = self._snapshot.vms, dict[str, list[VMRecord]]()
        for record in (vms[vm] for vm in self._snapshot.busy if vm in vms):
            if record.state is VMState.STARTING:
                found.setdefault(record.host or "", []).append(record)
        return found


def _time_to_free(ends: Iterable[tuple[float, VMRecord]], lack: Lack) -> float:
    if not (left := {name: units for name, units in lack.items() if units > 0}):
        return 0
    for seconds, shape in sorted((s, record.footprint) for s, record in ends if s < math.inf):
        for name, units in shape:
            if name in left:
                left[name] -= units
        if max(left.values()) <= 0:
            return seconds
    return math.inf
