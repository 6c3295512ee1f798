"""Under the `pack` policy, a suggested host for each VM of a batch, from packing them together.

The placer still goes through the VMs one by one, and follows a suggestion only if it is feasible.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.placement.packing import pack_sparingly
from vmplan.planners.scorer import HostScorer


def suggestions(
    scorer: HostScorer, records: Iterable[VMRecord], cluster: str | None
) -> dict[str, int]:
    """The row of a host for each VM that is constrained only by its size and its cluster.

    Returns nothing if some VM would be left out, since age and not size must then decide which
    waits.
    """
    snapshot, hosts = scorer.snapshot, scorer.snapshot.hosts
    usable = hosts.schedulable if cluster is None else hosts.schedulable & hosts.in_cluster(cluster)
    usable = usable & ~hosts.only(snapshot.work.overdue_hosts)
    if scorer.healthy is not None:
        usable &= scorer.healthy
    by_shape: dict[Shape, list[str]] = {}
    for record in records:
        vm = record.vm
        has_preferences = vm.rank or vm.image or record.failed_on or record.reserved
        if snapshot.plain(record) and not has_preferences:
            by_shape.setdefault(record.shape, []).append(vm.id)
    by_shape = {s: vms for s, vms in by_shape.items() if (hosts.fits(s) & usable).any()}
    if sum(map(len, by_shape.values())) < 2:
        return {}
    names = sorted({name for shape in by_shape for name, _ in shape})
    free = np.stack([hosts.free[name] * usable for name in names], axis=1)
    shapes = np.array([[dict(s).get(name, 0) for name in names] for s in by_shape], np.float64)
    counts = np.array([len(vms) for vms in by_shape.values()])
    # A host with a gang's placeholder is in use too. That shows only as room that is taken.
    in_use = np.any([hosts.vms > 0, *(hosts.free[n] < hosts.usable[n] for n in names)], axis=0)
    rows = pack_sparingly(free, in_use, shapes, counts)
    if sum(map(len, rows)) < counts.sum():
        return {}
    return dict(zip(chain(*by_shape.values()), chain(*rows), strict=True))
