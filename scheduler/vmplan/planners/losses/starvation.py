"""When a request that `headroom` keeps refusing may reserve room, so that it does not starve.

Such a reservation stops a whole cluster's requests. So a request makes one only once it is overdue
and younger ones still overtake it, and keeps it only while the cluster empties.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.record import Expiry, VMRecord
from vmplan.planners.losses.shortfalls import Shortfalls
from vmplan.planners.placement.forecast import Forecast
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.survival import Survival

_FORECASTS_PER_CYCLE = 2
"""For how many requests a cycle works out whether a reservation could help."""
_NEWEST = 1_000
"""How many of the latest requests are looked at for one that has overtaken another."""


class Request(NamedTuple):
    """What `Starvation.reservation` needs to know of a VM or a gang."""

    name: str
    expiry: Expiry
    holds: bool
    since: float


def share_in_use(hosts: Columns, among: Mask) -> float:
    """The share of each resource that is in use on some hosts, summed over the resources."""
    usable, free = hosts.usable_table[:, among].sum(1), hosts.free_table[:, among].sum(1)
    return float(((usable - free) / np.maximum(usable, 1)).sum())


class Starvation:
    def __init__(
        self, snapshot: Snapshot, survival: Survival, shortfalls: Shortfalls, put_off: set[str]
    ) -> None:
        """The requests that this cycle has no effort left for are added to `put_off`."""
        self._snapshot = snapshot
        self._survival = survival
        self._shortfalls = shortfalls
        self._put_off = put_off
        self._forecasts_left = _FORECASTS_PER_CYCLE

    def reservation(
        self,
        request: Request,
        among: Mask,
        lack: float,
        forecast: Forecast,
        could_start: Callable[[], bool],
    ) -> tuple[bool, Expiry | None]:
        """Whether a request that was refused now reserves room, and its new expiry if it has one.

        `among` is its cluster, and `lack` is the `share_in_use` there, without reservations.
        `could_start` is asked as if the VMs that are expected to end had ended, and must agree.
        """
        name, last, held, since = request
        if held:
            if (expiry := forecast.extended(last, lack, lambda: False)) == last:
                return True, last
            if expiry is not None and self._once_ended(among, forecast, since, could_start):
                return True, expiry
            return False, forecast.lapsed(last)
        if not (forecast.may_begin_trial(last, since) and self._is_overtaken(forecast, since)):
            return False, None
        if self._forecasts_left <= 0:
            self._put_off.add(name)
            return False, None
        # If it is in vain, the expiry is the pause until the question is asked again.
        return self._once_ended(among, forecast, since, could_start), forecast.begun(last, lack)

    def _once_ended(
        self, among: Mask, forecast: Forecast, since: float, ask: Callable[[], bool]
    ) -> bool:
        """Call `ask` as if the VMs that a request can expect to end had ended.

        A VM that is older than the request counts only if it has a known end.
        """
        self._forecasts_left -= 1
        with self._survival.trial():
            self._shortfalls.write_back()
            for row in np.flatnonzero(among).tolist():
                for record in forecast.on_host(row):
                    may_end = record.requested_at > since or record.vm.ttl or record.released
                    if may_end and forecast.time_left(record, since) < math.inf:
                        self._snapshot.depart(record)
                        self._survival.remove(record.vm.id, row)
            return ask()

    def _is_overtaken(self, forecast: Forecast, since: float) -> bool:
        """Whether a later request has got a host within the last period."""
        latest = (r for r in self._newest_placed if r.requested_at > since)
        return any(not forecast.is_overdue(r.started_at or r.since) for r in latest)

    @functools.cached_property
    def _newest_placed(self) -> list[VMRecord]:
        return list(itertools.islice(self._snapshot.newest_placed(), _NEWEST))
