"""Downloads ahead of need, so that the VMs to come find their image on a host that has room.

The hosts that have an image should have room for the VMs that will ask for it during one download,
plus a margin for chance and for bursts. The share of that room which they have is the image's
*cover*. The image with the least cover is fetched first, on the host that adds the most.
"""

import heapq
import math
from collections.abc import Iterator

import attrs
import numpy as np

from vmplan.cluster.columns import Floats, Mask, preferring
from vmplan.cluster.demand import Wanted
from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.resources import shape_of
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Proposal, prefetch
from vmplan.planners.scorer import HostScorer

_MARGIN = 7
"""In standard deviations of random arrivals. It is wide, since CI jobs come in bursts."""
_VMS_PER_HOST = 16
"""The most VMs that one host counts for, since they would have to queue for its slots."""
_SHARE_OF_SLOTS = 2 / 3
"""The rest of a cluster's download slots stay free for the images that VMs are waiting for."""


def prefetches(scorer: HostScorer) -> Iterator[Proposal]:
    snapshot = scorer.snapshot
    hosts, starts, wanted = snapshot.hosts, snapshot.starts, snapshot.work.wanted
    rooms = [_room(scorer, each) for each in wanted]
    short = [(_cover(scorer, each, rooms[index]), index) for index, each in enumerate(wanted)]
    heapq.heapify(short)
    while short and short[0][0] < 1:
        _, index = heapq.heappop(short)
        room, image = rooms[index], wanted[index].vm.image or ""
        mask = (
            (room > 0) & ~starts.served(image) & (starts.fetch_waits == 0) & _within_share(scorer)
        )
        if not (starts.prefetches(image) and mask.any()):
            continue
        if not (mask := mask & starts.may_get_cheaply(image)).any():
            continue
        if scorer.policy == "pack":
            mask = preferring(mask, hosts.vms > 0)
        row = int(np.where(starts.dropping_least(image, mask), room, -1).argmax())
        starts.prefetch(image, row)
        yield prefetch(image, hosts.ids[row])
        heapq.heappush(short, (_cover(scorer, wanted[index], room), index))


def _cover(scorer: HostScorer, wanted: Wanted, room: Floats) -> float:
    """The room on the hosts that have or are getting an image, as a share of what is needed."""
    starts, image = scorer.snapshot.starts, wanted.vm.image or ""
    expected = wanted.rate * starts.times.download(image)
    needed = expected + _MARGIN * math.sqrt(expected)
    return float(np.minimum(room[starts.served(image)], _VMS_PER_HOST).sum()) / needed


def _room(scorer: HostScorer, wanted: Wanted) -> Floats:
    """How many of the VMs that ask for an image each host could take."""
    hosts, feasibility = scorer.snapshot.hosts, scorer.feasibility
    vm = wanted.vm
    if vm.conflicts or vm.replaces or vm.groups:  # The next VM will have other rivals and mates.
        vm = attrs.evolve(vm, conflicts=(), replaces=(), groups=())
    record = VMRecord(vm, shape_of(vm.resources), VMState.WAITING, None, scorer.now, 0)
    mask = hosts.takes(record) & hosts.schedulable
    if scorer.healthy is not None:
        mask &= scorer.healthy
    if not mask.any():
        return np.zeros(len(mask))
    try:
        mask = feasibility.feasible(record, mask)
    except Veto:
        return np.zeros(len(mask))
    counts = [hosts.free[name] // units for name, units in record.shape if units]
    return np.where(mask, np.min(counts, axis=0), 0)


def _within_share(scorer: HostScorer) -> Mask:
    """The hosts of the clusters that may start another download ahead of need."""
    hosts, starts = scorer.snapshot.hosts, scorer.snapshot.starts
    names, positions = hosts.clusters()
    sizes = np.bincount(positions[hosts.schedulable], minlength=len(names))
    slots = np.minimum(sizes, [starts.fetch_cap(name) for name in names])
    busy = np.array([starts.fetches[name] for name in names])
    return np.asarray((busy < slots * _SHARE_OF_SLOTS)[positions])
