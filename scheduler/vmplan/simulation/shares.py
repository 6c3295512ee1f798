"""The resources that each queue's VMs held over the course of a run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from vmplan.cluster.columns import Floats
from vmplan.formats.scenario import Scenario
from vmplan.simulation.fleet import UsagePeriod
from vmplan.simulation.run import Run
from vmplan.simulation.users import RequestResult


def mean_levels(
    periods: Iterable[tuple[float, float]], edges: Floats, weights: ArrayLike = 1
) -> Floats:
    """The mean total weight of the periods that are open, in each bin between two `edges`."""
    starts, ends = np.array(list(periods), dtype=np.float64).reshape(-1, 2).T
    spent = [((np.clip(edge, starts, ends) - starts) * weights).sum() for edge in edges]
    return np.asarray(np.diff(spent) / np.diff(edges), dtype=np.float64)


def wait_periods(results: Iterable[RequestResult]) -> Iterable[tuple[float, float]]:
    """The period that each VM waited. That of a VM that was never sent has no end."""
    return ((r.requested_at, math.inf if r.sent_at is None else r.sent_at) for r in results)


def lost_periods(results: Iterable[RequestResult]) -> Iterable[tuple[float, float]]:
    """The period from each VM's request until its boot began, with any download before that."""
    return (
        (r.requested_at, math.inf if r.lost is None else r.requested_at + r.lost) for r in results
    )


class QueueShares:
    """Each queue's dominant share: its largest fraction of any resource of the initial hosts."""

    def __init__(self, run: Run) -> None:
        scenario = run.scenario
        queue_of = {application.id: application.queue for application in scenario.applications}
        self.queue_of = {
            guest.vm.id: queue_of[guest.vm.application]
            for guest in scenario.guests
            if guest.vm.application is not None
        }
        self.queues = sorted(set(self.queue_of.values()))
        """The queues that have a VM."""
        self.results: defaultdict[str | None, list[RequestResult]] = defaultdict(list)
        for result in run.results:
            self.results[self.queue_of.get(result.vm)].append(result)
        self._periods: defaultdict[str, list[UsagePeriod]] = defaultdict(list)
        for period in run.usage:
            self._periods[self.queue_of[period.vm.id]].append(period)
        self._capacity = _capacity(scenario)

    def usage(self, queue: str, edges: Floats) -> dict[str, Floats]:
        """A queue's mean use of each resource, in each bin between two `edges`."""
        held = self._periods[queue]
        periods = [(each.start, math.inf if each.end is None else each.end) for each in held]
        return {
            name: mean_levels(periods, edges, [each.vm.resources.get(name, 0) for each in held])
            for name in sorted({name for each in held for name in each.vm.resources})
        }

    def share(self, amounts: Mapping[str, ArrayLike]) -> Floats:
        parts = [
            np.divide(amounts[name], n) for name, n in self._capacity.items() if name in amounts
        ]
        return np.asarray(np.max(parts, axis=0) if parts else 0, dtype=np.float64)

    def over_time(self, usage: Mapping[str, Floats], edges: Floats) -> Floats:
        """The share in each bin, which is zero throughout for a queue that used nothing."""
        return self.share(usage) + np.zeros(len(edges) - 1)


def _capacity(scenario: Scenario) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for host in scenario.hosts:
        for name, amount in host.resources.items():
            total[name] += amount * host.overcommit.get(name, 1) - host.occupied.get(name, 0)
    return {name: amount for name, amount in total.items() if amount > 0}
