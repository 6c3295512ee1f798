"""Under `pack`, a host in mind for each VM of a batch, found by packing them all at once.

It is a suggestion: at its turn a VM takes that host only if it still may.
"""

from collections.abc import Iterable

import numpy as np

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.placement.packing import pack_sparingly
from vmplan.planners.scorer import HostScorer


def suggestions(
    scorer: HostScorer, records: Iterable[VMRecord], cluster: str | None
) -> dict[str, int]:
    """Rows for the VMs that only size and one cluster constrain.

    Nothing if some would be left out, since who waits is then a matter of age and not of shape.
    """
    snapshot, hosts = scorer.snapshot, scorer.snapshot.hosts
    usable = hosts.schedulable if cluster is None else hosts.schedulable & hosts.in_cluster(cluster)
    for liked in scorer.healthy, scorer.unstuck:
        usable = usable if liked is None else usable & liked
    kinds: dict[Shape, list[str]] = {}
    for record in records:
        vm = record.vm
        choosy = vm.rank or vm.image or record.failed_on or record.reserved
        if snapshot.plain(record) and not choosy:
            kinds.setdefault(record.shape, []).append(vm.id)
    kinds = {shape: vms for shape, vms in kinds.items() if (hosts.fits(shape) & usable).any()}
    if sum(map(len, kinds.values())) < 2:
        return {}
    names = sorted({name for shape in kinds for name, _ in shape})
    free = np.stack([hosts.free[name] * usable for name in names], axis=1)
    shapes = np.array([[dict(shape).get(name, 0) for name in names] for shape in kinds], np.float64)
    counts = np.array([len(vms) for vms in kinds.values()])
    # A gang's placeholder shows only as room that is taken.
    in_use = np.any([hosts.vms > 0, *(hosts.free[n] < hosts.usable[n] for n in names)], axis=0)
    rows = pack_sparingly(free, in_use, shapes, counts)
    if any(len(found) < len(vms) for found, vms in zip(rows, kinds.values(), strict=True)):
        return {}
    pairs = zip(kinds.values(), rows, strict=True)
    return {vm: row for vms, found in pairs for vm, row in zip(vms, found, strict=True)}
