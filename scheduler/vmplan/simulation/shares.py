"""What each queue's VMs held over the time of a run, by the fleet's books."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from vmplan.cluster.columns import Floats
from vmplan.formats.scenario import Scenario
from vmplan.simulation.allowances import Stay
from vmplan.simulation.run import Run
from vmplan.simulation.users import Fate


def levels(spells: Iterable[tuple[float, float]], edges: Floats, weights: ArrayLike = 1) -> Floats:
    """The weight of the spells that are open, on average, between each two edges."""
    starts, ends = np.array(list(spells), dtype=np.float64).reshape(-1, 2).T
    spent = [((np.clip(edge, starts, ends) - starts) * weights).sum() for edge in edges]
    return np.asarray(np.diff(spent) / np.diff(edges), dtype=np.float64)


def waits(fates: Iterable[Fate]) -> Iterable[tuple[float, float]]:
    """A VM that was never sent waits to the edge of any picture, wherever its own run ended."""
    return ((f.requested_at, math.inf if f.sent_at is None else f.sent_at) for f in fates)


class Shares:
    """A share is of the hosts as the run began, in whichever resource makes it largest."""

    def __init__(self, run: Run) -> None:
        scenario = run.scenario
        queue_of = {application.id: application.queue for application in scenario.applications}
        self.queue_of = {
            guest.vm.id: queue_of[guest.vm.application]
            for guest in scenario.guests
            if guest.vm.application is not None
        }
        self.queues = sorted(set(self.queue_of.values()))
        """Those in which some VM is."""
        self.fates: defaultdict[str | None, list[Fate]] = defaultdict(list)
        for fate in run.fates:
            self.fates[self.queue_of.get(fate.vm)].append(fate)
        self._stays: defaultdict[str, list[Stay]] = defaultdict(list)
        for stay in run.stays:
            self._stays[self.queue_of[stay.vm.id]].append(stay)
        self._capacity = _capacity(scenario)

    def usage(self, queue: str, edges: Floats) -> dict[str, Floats]:
        stays = self._stays[queue]
        spells = [(stay.start, math.inf if stay.end is None else stay.end) for stay in stays]
        return {
            name: levels(spells, edges, [stay.vm.resources.get(name, 0) for stay in stays])
            for name in sorted({name for stay in stays for name in stay.vm.resources})
        }

    def share(self, amounts: Mapping[str, ArrayLike]) -> Floats:
        parts = [
            np.divide(amounts[name], n) for name, n in self._capacity.items() if name in amounts
        ]
        return np.asarray(np.max(parts, axis=0) if parts else 0, dtype=np.float64)

    def over_time(self, usage: Mapping[str, Floats], edges: Floats) -> Floats:
        return self.share(usage) + np.zeros(len(edges) - 1)


def _capacity(scenario: Scenario) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for host in scenario.hosts:
        for name, amount in host.resources.items():
            total[name] += amount * host.overcommit.get(name, 1) - host.occupied.get(name, 0)
    return {name: amount for name, amount in total.items() if amount > 0}
