"""What follows for some waiting VMs from the hard rules that keep them together or apart."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Ints, Mask
from vmplan.cluster.group import Group
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import total

Room = Mapping[str, Floats]
"""By resource, an amount for each host."""
_Tie = tuple[list[int], str | None]
"""Positions of VMs that must share a host, or else the value of a label."""


def shared_hosts(records: Sequence[VMRecord]) -> list[list[int]]:
    """The VMs' positions, in bundles. Those of one bundle must be on one host."""
    return _bundles(len(records), _ties(records))


def _bundles(count: int, ties: Iterable[_Tie]) -> list[list[int]]:
    bundles = {index: [index] for index in range(count)}
    for members, by in ties:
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
    """Each VM's hosts, less those that cannot also take the VMs that must be with it."""
    masks = list(masks)
    if not (ties := list(_ties(records))):
        return masks
    bundles = [(bundle, None) for bundle in _bundles(len(records), ties) if len(bundle) > 1]
    for members, by in [*bundles, *(tie for tie in ties if tie[1] is not None)]:
        distinct = {id(masks[index]): masks[index] for index in members}
        tied = [records[index] for index in members]
        good = hosts.labelled(by) & _may_hold(hosts, tied, distinct.values(), room, by)
        fewer = {key: mask & good for key, mask in distinct.items()}
        for index in members:
            masks[index] = fewer[id(masks[index])]
    return masks


def _may_hold(
    hosts: Columns,
    records: Sequence[VMRecord],
    masks: Collection[Mask],
    room: Room,
    by: str | None,
) -> Mask:
    """The hosts whose place could hold all of some VMs, as far as counting shows."""
    places = hosts.places(by)

    def in_place(column: Floats | Mask) -> Floats | Mask:
        return column if by is None else np.asarray(np.bincount(places, column)[places], float)

    used, good = functools.reduce(np.logical_or, masks), ~hosts.only(())
    for mask in masks:
        good &= in_place(mask) > 0
    for name, units in total(record.shape for record in records):
        good &= in_place(np.maximum(room.get(name, 0), 0) * used) >= units
    for label, needed in places_needed(records).items():
        if by in (None, label):
            return hosts.only(())
        inner = used if label is None else _one_of_each(hosts.places(label), places, used)
        good &= in_place(inner) >= needed
    return good


def places_needed(records: Iterable[VMRecord]) -> dict[str | None, int]:
    """By label, over how many places the groups that keep apart spread some VMs, if several."""
    members: dict[str, list[Group]] = {}
    for record in records:
        for group in record.vm.groups:
            if group.keep == "apart" and group.hard:
                members.setdefault(group.name, []).append(group)
    needed: dict[str | None, int] = {}
    for groups in members.values():
        first, domains = groups[0], {group.domain for group in groups}
        count = math.ceil(len(groups) / first.limit) if first.domain is None else len(domains)
        if count > needed.get(first.by, 1):
            needed[first.by] = count
    return needed


def _one_of_each(values: Ints, places: Ints, used: Mask) -> Mask:
    """Of the `used` hosts of each place, one for each value that they have."""
    rows, found = np.flatnonzero(used), np.zeros_like(used)
    found[rows[np.unique((places * len(used) + values)[rows], return_index=True)[1]]] = True
    return found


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


def _ties(records: Sequence[VMRecord]) -> Iterator[_Tie]:
    positions = {record.vm.id: index for index, record in enumerate(records)}
    groups: dict[tuple[str, str | None], list[int]] = {}
    for index, vm in enumerate(record.vm for record in records):
        if vm.beside and "beside" not in vm.soft:
            yield from (([positions[each], index], None) for each in vm.beside if each in positions)
        for group in vm.groups:
            if group.keep == "together" and group.hard:
                groups.setdefault((group.name, group.by), []).append(index)
    yield from ((members, by) for (_, by), members in groups.items() if len(members) > 1)
