"""What follows for some waiting VMs from the hard rules that keep them together."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total

Room = Mapping[str, Floats]
"""By resource, an amount for each host."""


def shared_hosts(records: Sequence[VMRecord]) -> list[list[int]]:
    """The VMs' positions, in bundles. Those of one bundle must be on one host."""
    bundles = {index: [index] for index in range(len(records))}
    for members, by in _ties(records):
        if by is None:
            for index in members[1:]:
                if (small := bundles[index]) is not (large := bundles[members[0]]):
                    small, large = sorted((small, large), key=len)
                    large += small
                    bundles.update(dict.fromkeys(small, large))
    return [sorted(bundle) for index, bundle in bundles.items() if index == bundle[0]]


def narrowed(
    hosts: Columns, records: Sequence[VMRecord], masks: Sequence[Mask], room: Room
) -> list[Mask]:
    """Each VM's hosts, less those where the VMs that must be with it have no room or no right."""
    masks = list(masks)
    bundles = [(bundle, None) for bundle in shared_hosts(records) if len(bundle) > 1]
    labelled = [(members, by) for members, by in _ties(records) if by is not None]
    for members, by in [*bundles, *labelled]:
        places, size = hosts.places(by), len(hosts.ids)
        distinct = {id(masks[index]): masks[index] for index in members}
        good = np.all([np.bincount(places, mask, size) > 0 for mask in distinct.values()], axis=0)
        used = np.any(list(distinct.values()), axis=0)
        for name, units in total(records[index].shape for index in members):
            good &= np.bincount(places, np.maximum(room.get(name, 0), 0) * used, size) >= units
        fewer = {key: mask & good[places] & hosts.labelled(by) for key, mask in distinct.items()}
        for index in members:
            masks[index] = fewer[id(masks[index])]
    return masks


def leaders_first(records: Sequence[VMRecord], order: Sequence[int]) -> list[int]:
    """The positions of `order`, with each VM after those that it is beside."""
    positions = {record.vm.id: index for index, record in enumerate(records)}
    found: dict[int, None] = {}
    seen: set[int] = set()
    stack = list(reversed(order))
    while stack:
        if (index := stack[-1]) in seen:
            found[stack.pop()] = None
        else:
            seen.add(index)
            leaders = (positions[vm] for vm in records[index].vm.beside if vm in positions)
            stack += [leader for leader in leaders if leader not in seen]
    return list(found)


def _ties(records: Sequence[VMRecord]) -> Iterator[tuple[list[int], str | None]]:
    """Each set of positions that must share a host, or else the value of a label."""
    positions = {record.vm.id: index for index, record in enumerate(records)}
    groups: dict[tuple[str, str | None], list[int]] = {}
    for index, vm in enumerate(record.vm for record in records):
        if "beside" not in vm.soft:
            yield from (([positions[each], index], None) for each in vm.beside if each in positions)
        for group in vm.groups:
            if group.keep == "together" and group.hard:
                groups.setdefault((group.name, group.by), []).append(index)
    yield from ((members, by) for (_, by), members in groups.items() if len(members) > 1)
