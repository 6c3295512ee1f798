"""Why a VM fits no host, worked out on the columns that placement uses."""

import numpy as np

from vmplan.cluster.columns import Columns
from vmplan.cluster.resources import describe, plain
from vmplan.cluster.vm import VMRecord


def no_room(hosts: Columns, record: VMRecord) -> list[str]:
    """A summary and then its causes; nothing if some host has room."""
    cluster, shape = record.vm.cluster, record.shape
    allowed = hosts.in_cluster(cluster)
    if not allowed.any():
        return ["there are no hosts" if cluster is None else f"cluster {cluster} has no hosts"]
    if (allowed & hosts.fits(shape)).any():
        return []

    for name, _ in shape:
        if name not in hosts.capacity:
            known = ", ".join(sorted(hosts.capacity)) or "none"
            return [f"no host has the resource {name!r}", f"the hosts' resources are: {known}"]

    lacks = {name: np.maximum(units - hosts.free[name], 0) for name, units in shape}
    distance = np.sum([lacks[name] / units for name, units in shape], axis=0)
    row = int(np.where(allowed, distance, np.inf).argmin())
    miss = describe((name, lack.item(row)) for name, lack in lacks.items() if lack[row])
    lines = [f"no host has room; the nearest, {hosts.ids[row]}, lacks {miss}"]

    total = int(allowed.sum())
    for name, units in shape:
        if short := int((allowed & (lacks[name] > 0)).sum()):
            line = f"needs {plain(units)} {name}: too little is free on {short} of {total} hosts"
            largest = hosts.capacity[name][allowed].max().item()
            lines.append(line + f", and the largest has {plain(largest)}" * (largest < units))
    if elsewhere := len(hosts.ids) - total:
        lines.append(f"hosts outside its cluster {cluster}: {elsewhere}")
    return lines
