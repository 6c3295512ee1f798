"""The best of the feasible hosts for a VM. Ties go to the lowest ID.

Each preference narrows the hosts, unless it would leave none. In order: soft rules broken
least, no failure there, the VM's preferred hosts, its own rank. Under `spread` a deploy then goes
where it starts soonest, and among such hosts to the least loaded. Otherwise a host that has the
image and no stuck slot is preferred, the policy decides, and between hosts of about equal load, the
shorter queue. Before the load, `pack` weighs the cells and devices that a VM would strand.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from vmplan.cluster.columns import Floats, Mask, preferring
from vmplan.cluster.health import suspect
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules import expressions
from vmplan.cluster.rules.penalties import penalties
from vmplan.cluster.rules.rule import Check
from vmplan.planners.feasibility import Feasibility
from vmplan.planners.fragmentation import Fragmentation
from vmplan.planners.policy import Policy, ask

_TIE_BREAK = 1e-9


class HostScorer:
    def __init__(self, feasibility: Feasibility, policy: Policy) -> None:
        self.feasibility = feasibility
        self.policy = policy
        self.snapshot = snapshot = feasibility.snapshot
        self.tuning = tuning = feasibility.tuning
        self.now = now = feasibility.now
        hosts, stuck = snapshot.hosts, snapshot.work.stuck_hosts
        failing = [
            h for h in snapshot.failing if suspect(hosts.statuses[hosts.rows[h]], tuning, now)
        ]
        self.healthy = ~hosts.only(failing) if failing else None
        """The hosts that do not keep failing. None if that is all of them."""
        self.unstuck = ~hosts.only(stuck) if stuck else None
        self._slots = slots = snapshot.starts.slots
        if policy == "pack":
            # It weighs only the queues from before this cycle, and opens no host for a free slot.
            self._pack_queue_costs = (
                np.where(hosts.vms > 0, slots.crowding - 1, 0) * tuning.tolerance
            )
        self.fragmentation: Fragmentation | None = None
        """None unless the policy is `pack`, and VMs ask for cells or devices that hosts have."""
        if policy == "pack" and hosts.parts.names and (found := Fragmentation(snapshot)).mixes:
            self.fragmentation = found

    def best(self, record: VMRecord, mask: Mask, checks: Iterable[Check] = ()) -> int:
        """The best row of `mask`, which must have one. An embedder's scorer may raise `Veto`."""
        vm, hosts = record.vm, self.snapshot.hosts
        soft = [check for check in checks if not check.hard]
        if soft and (rules := [check for check in soft if not check.rule.is_preference]):
            mask = _highest(mask, -penalties(rules, hosts))
        if record.failed_on:
            mask = preferring(mask, ~hosts.only(record.failed_on))
        if self.healthy is not None:
            mask = preferring(mask, self.healthy)
        if soft and (preferences := [check for check in soft if check.rule.is_preference]):
            mask = _highest(mask, -penalties(preferences, hosts))
        if vm.rank is not None:
            mask = self.best_ranked(vm.rank, mask)
        if record.home is None:
            if self.policy == "spread":
                return self._soonest(record, mask)
            if vm.image is not None:
                mask = preferring(mask, self.snapshot.starts.in_good_time(vm.image))
            if self.policy == "pack" and (vm.image or self.unstuck is not None):
                mask = self._without_opening(record, mask)
            if vm.image is not None:
                mask = self._worth_the_wait(vm.image, mask)
        if self.unstuck is not None:
            mask = preferring(mask, self.unstuck)
        if not isinstance(self.policy, str):
            rows = np.flatnonzero(mask)
            return int(rows[ask("scorer", self.policy, vm, hosts, mask)[rows].argmax()])
        if self.fragmentation is not None:
            mask = self.fragmentation.least(record, mask)
        load = hosts.load_for(record.shape)
        if self.policy == "pack":
            return _cheapest(self._pack_queue_costs - load, mask)
        return _cheapest(self.spread_costs(load), mask)

    def spread_costs(self, load: Floats) -> Floats:
        """What `spread` minimises: each host's load, plus up to `tolerance` for its queue.

        For speed, `Shortlists._walk` repeats this for one host. The two must agree to the last bit.
        """
        costs = self._slots.crowding * self.tuning.tolerance
        costs += load
        return costs

    def parts(self, record: VMRecord, row: int) -> Shape | None:
        """The cells and devices that strand the least on a host. None if any will do."""
        if self.fragmentation is None or not self.snapshot.hosts.binds(record):
            return None
        return self.fragmentation.parts(record, row)

    def best_ranked(self, rank: str, mask: Mask) -> Mask:
        """The hosts of `mask`, which must have one, that a VM's `rank` puts first."""
        return _highest(mask, expressions.rank(rank).score(self.snapshot.attributes, len(mask)))

    def roomiest_places(self, mask: Mask, members: Sequence[VMRecord], by: str | None) -> Mask:
        """The hosts of `mask` whose place has room for all `members`, or else for the most.

        A *place* is the hosts that share a value of the label `by`, or with None one host.
        """
        hosts, count = self.snapshot.hosts, len(members)
        need = total(member.shape for member in members)
        shares = [hosts.free.get(name, mask * 0.0) * count / units for name, units in need]
        room = np.where(mask, np.floor(np.min(shares, axis=0)), 0)
        places = hosts.places(by)
        return _highest(mask, np.minimum(np.bincount(places, room)[places], count))

    def _soonest(self, record: VMRecord, mask: Mask) -> int:
        """Under `spread`, the cheapest of the hosts where a deploy would start soonest."""
        starts, image = self.snapshot.starts, record.vm.image
        cost = self.spread_costs(self.snapshot.hosts.load_for(record.shape))
        warm = mask if image is None else mask & starts.warm(image)
        row = _cheapest(cost, warm)
        if warm[row] and starts.slots.is_soonest(row, record.cluster is None):
            return row
        if image is not None:
            mask = preferring(mask, starts.may_get(image))
        delays = starts.delays(image)
        least = delays[mask].min()
        # Estimates are rough, so among hosts that start it at about the same time, load decides.
        soon_enough = least + starts.times.boot() / 2 if least else 0
        mask = mask & (delays <= soon_enough)
        if image is not None and least:
            mask = starts.dropping_least(image, mask)
            # Among equals, not always the same host: it may be the one with the slow link.
            cost = cost + self.snapshot.hosts.images.counts * _TIE_BREAK
        return _cheapest(cost, mask)

    def _without_opening(self, record: VMRecord, mask: Mask) -> Mask:
        """Under `pack`, no host is opened to save time, unless the others' actions are overdue."""
        hosts = self.snapshot.hosts
        liked = hosts.vms > 0
        if self.fragmentation is not None and self.fragmentation.devices:
            sparing = self.fragmentation.sparing_devices(record, mask)
            if not (sparing & liked).any():
                liked |= sparing
        return preferring(mask, liked & ~hosts.only(self.snapshot.work.overdue_hosts))

    def _worth_the_wait(self, image: str, mask: Mask) -> Mask:
        """The hosts that have an image or are getting it, unless another could fetch it sooner."""
        starts = self.snapshot.starts
        mask, delays = preferring(mask, starts.may_get(image)), starts.delays(image)
        served = starts.served(image)
        in_time = served & (delays <= delays[mask & ~served].min(initial=np.inf))
        return preferring(preferring(mask, in_time), starts.warm(image) & in_time)


def _cheapest(cost: Floats, mask: Mask) -> int:
    row = int(cost.argmin())
    return row if mask[row] else int(np.where(mask, cost, np.inf).argmin())


def _highest(mask: Mask, scores: Floats) -> Mask:
    return np.asarray(mask & (scores == scores[mask].max()))
