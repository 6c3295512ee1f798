"""Repairs that make room to restart the VMs of a host whose loss is not absorbed (N+1).

Moving that host's own VMs never does so by itself, since their restarts could have taken the same
room. Other hosts' VMs must move, so that the free room comes together where it is needed. They may
go to the unprotected host too, and its own VMs move only to make way for them.

The search tries short sequences of the likeliest moves, and keeps one only if it gains the host.
"""

import itertools
from collections.abc import Iterator, Set

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.planners.losses.rehoming import RestartPlacement
from vmplan.planners.rebalance.model import Members, RebalanceModel
from vmplan.planners.rebalance.protection import Protection

_ROUNDS = ((32,), (12, 8), (4, 3, 3), (2, 1, 1, 1, 1, 1))
"""For each round, how many choices it tries for the first move, for the second, and so on."""
_SOURCES = 6
"""On how many hosts the search tries to gather room."""
_GROUPS_ASKED = 48
"""For one choice, the most groups whose targets are looked up."""
_MAX_FAILURES = 4
"""A sweep ends after failing on this many hosts."""


def regain_protection(model: RebalanceModel, protection: Protection) -> None:
    """Protect hosts one by one, those with least to restart first. Later steps keep that."""
    failed: set[int] = set()
    while model.budget > 0:
        protection.keep_gained()
        needs = {row: _sizes(model, each).sum(axis=1) for row, each in protection.unabsorbed()}
        room = np.maximum(model.unallocated, 0) * model.schedulable
        total = room.sum(axis=1)
        # A move frees as much as it takes, so it does not help where the sums are short.
        rows = [row for row, need in needs.items() if (need <= total - room[:, row]).all()]
        rows.sort(key=lambda row: needs[row] @ model.scale[:, 0])
        for row in (row for row in rows if row not in failed):
            if _regain(model, protection, row):
                break
            failed.add(row)
            if len(failed) == _MAX_FAILURES:
                return
        else:
            return


def _regain(model: RebalanceModel, protection: Protection, row: int) -> bool:
    why = f"makes room to restart the VMs of {model.hosts.ids[row]} (N+1)"

    def search(widths: tuple[int, ...], moved: Set[int]) -> bool:
        choices = _choices(model, protection, row, moved)
        for group, target in list(itertools.islice(choices, widths[0])):
            with model.snapshot.trial() as keep:
                if model.move(group, target, why) and (
                    protection.absorbs(row)
                    or (len(widths) > 1 and search(widths[1:], moved | set(group)))
                ):
                    keep()
                    return True
        return False

    in_the_way = protection.in_the_way
    if any(search(widths, set()) for widths in _ROUNDS):
        return True
    protection.in_the_way = in_the_way  # The moves that it refused here were only guesses.
    return False


def _choices(
    model: RebalanceModel, protection: Protection, row: int, moved: Set[int]
) -> Iterator[tuple[Members, int]]:
    """Moves with their targets, first those that leave the least lacking on some host."""
    lack, spare, able = _shortfall(model, protection, row)
    nearest = np.argsort(np.where(able, (lack * model.scale).sum(axis=0), np.inf), kind="stable")
    sources = [*nearest[able[nearest]][:_SOURCES].tolist(), row]
    groups = [g for source in sources for g in model.groups_on(source) if moved.isdisjoint(g)]
    homes, size = model.host_of[[group[0] for group in groups]], model.total(model.size, groups)
    left = (np.maximum(lack[:, homes] - size, 0) * model.scale).sum(axis=0)
    # Where the sums suffice, a rule, a cell or a device is in the way.
    simple = [all(model.plain[i] and not model.bound[i] for i in group) for group in groups]
    order = np.lexsort(((size * model.scale).sum(axis=0), simple, left, homes == row))
    seen: set[tuple[int, bytes]] = set()
    for column in order[:_GROUPS_ASKED].tolist():
        alike = homes.item(column), size[:, column].tobytes()
        if simple[column] and alike in seen:
            continue
        if not (targets := model.targets(groups[column])).any():
            continue
        seen.add(alike)
        # The unprotected host's room is of no use to its restarts. Elsewhere, take the best fit.
        if targets[row]:
            yield groups[column], row
            targets[row] = False
        rows = np.flatnonzero(targets)
        rest = (spare[:, rows] - size[:, [column]]) * model.scale
        for target in rows[np.lexsort((rest.sum(axis=0), -rest.clip(max=0).sum(axis=0)))[:2]]:
            yield groups[column], int(target)


def _shortfall(
    model: RebalanceModel, protection: Protection, row: int
) -> tuple[Floats, Floats, Mask]:
    """Seat a host's VMs by best fit, the largest first, up to one that has no room.

    Returns what that VM lacks on each host, the room that is left, and the hosts that suit it.
    """
    placement, spare = protection.placement(row), np.maximum(model.unallocated, 0)
    sizes = _sizes(model, placement)
    homeless = [r.vm.id in placement.homeless for r, _ in placement.hard]
    lack, able = np.zeros_like(spare), model.hosts.only(())
    for column in np.lexsort(((sizes * model.scale).sum(axis=0), homeless))[::-1].tolist():
        size, able = sizes[:, [column]], model.hosts.only(())
        able[protection.survival.rehoming.able(placement.hard[column][1])] = True
        able[row] = False
        lack = np.maximum(size - spare, 0)
        if homeless[column] or not (fits := able & ~lack.any(axis=0)).any():
            break
        spare[:, np.where(fits, (spare * model.scale).sum(axis=0), np.inf).argmin()] -= size[:, 0]
    return lack, spare, able


def _sizes(model: RebalanceModel, placement: RestartPlacement) -> Floats:
    """The sizes of the VMs that are not sure of a host, by `[resource, VM]`."""
    return np.array([kind.size for _, kind in placement.hard]).reshape(-1, len(model.scale)).T
