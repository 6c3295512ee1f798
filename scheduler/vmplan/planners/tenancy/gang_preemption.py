"""Preemption for a whole gang: nobody is evicted unless all of it then fits.

The gang reserves the hosts and the victims leave them. It then starts like any gang that has
gathered its room, so no member starts before the last victim has gone.
"""

import functools
from collections import ChainMap
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.plan.action import Operation
from vmplan.planners.backtracking import Way
from vmplan.planners.placement.joint_search import JointSearch
from vmplan.planners.placement.ties import Room
from vmplan.planners.proposal import Proposal, evict
from vmplan.planners.tenancy.limits import lack_under
from vmplan.planners.tenancy.preemption import Preemption
from vmplan.planners.tenancy.seating import Seating
from vmplan.planners.tenancy.victims import Resource, RoomNeed, VictimPool

_TRIES = 8
"""How many sets of hosts are tried for each tier of victims."""
_MOST_SPARED = 32
"""For how many victims it is checked whether they can be spared. Each costs a search."""
_Lack = dict[Resource, float]


class Clearance(NamedTuple):
    way: Way
    victims: list[VMRecord]
    """Empty if the room is coming free anyway."""
    need: RoomNeed
    over: _Lack
    """What the victims must free under the queues' maxima."""


class GangPreemption:
    def __init__(self, preemption: Preemption, search: JointSearch) -> None:
        self._preemption = preemption
        self._search = search
        self._snapshot = search.scorer.snapshot
        self._hosts = search.scorer.snapshot.hosts

    def find(self, gang: Seating) -> Clearance | None:
        preemption, app, whole = self._preemption, gang.app, gang.as_one_vm()
        if not preemption.is_allowed(app, whole) or not (need := preemption.need_of(app, whole)):
            return None
        if (pool := preemption.victims.candidates(need)) is None:
            return None
        found = self._clear_with_headroom(gang, need, pool)
        rows_with = functools.partial(self._rows_with, gang)
        if found and found.victims and preemption.count_on_ends(app, need, rows_with):
            found = self._clear_with_headroom(gang, need, pool)
        if found is None:
            preemption.found_no_victims = True
        else:
            self._earmark_room(gang, found)
        return found

    def evict(self, found: Clearance) -> Proposal:
        """The proposal that removes the victims. Book the gang's room first, to keep them out."""
        way, victims, need, over = found
        moves, stopped = self._preemption.remove(need, over, set(way.rows), victims)
        return evict(moves, stopped, power_off=Operation.POWEROFF in self._snapshot.operations)

    def _clear_with_headroom(
        self, gang: Seating, need: RoomNeed, pool: VictimPool
    ) -> Clearance | None:
        preemption, found = self._preemption, self._clear(gang, need, pool)
        if (
            gang.restarts
            or not found
            or preemption.keeps_headroom(gang.arrivals(found.way), found.victims)
        ):
            return found
        with preemption.sparing_free_room():
            found = self._clear(gang, need, pool)
        if not (found and found.victims):  # It may await those of an earlier cycle.
            return found
        return found if preemption.keeps_headroom(gang.arrivals(found.way), found.victims) else None

    def _clear(self, gang: Seating, need: RoomNeed, pool: VictimPool) -> Clearance | None:
        """Make room with no victims if possible, and otherwise with those of the lowest tiers."""
        over = {
            Resource(name, queue=account.key.name): lack - account.leaving[name]
            for account in gang.app.accounts
            if account.key.kind == "queue"
            for name, lack in lack_under(account, gang.size).items()
            if lack > account.leaving[name]
        }
        tiers = [{name: np.zeros(len(self._hosts.ids)) for name in need.names}]
        for frees in pool.frees:
            if any((frees[name] != tiers[-1][name]).any() for name in frees):
                tiers.append(frees)
        found = (self._with_victims(gang, need, pool, frees, over) for frees in tiers)
        return next(filter(None, found), None)

    def _with_victims(
        self, gang: Seating, need: RoomNeed, pool: VictimPool, frees: Room, over: _Lack
    ) -> Clearance | None:
        spared = self._hosts.only(())
        for _ in range(_TRIES):
            more = {name: room * ~spared for name, room in frees.items()}
            if (way := self._way_with(gang, more)) is None:
                return None
            lacks = self._lacks(gang, way)
            if (victims := self._choose(need, pool, lacks, over)) is not None:
                found = Clearance(way, victims, need, over)
                return self._with_fewer(gang, found) if any(way.parts) else found
            if not lacks:
                return None
            # The guarantees forbid these victims. Leave out the hosts that fail even by
            # themselves, or else the last one.
            alone = [
                row for row in lacks if self._choose(need, pool, {row: lacks[row]}, {}) is None
            ]
            spared[alone or list(lacks)[-1:]] = True
        return None

    def _with_fewer(self, gang: Seating, found: Clearance) -> Clearance:
        """Spare each victim without whose room the gang fits too, on other cells or devices."""
        selector, (_, victims, need, over) = self._preemption.victims, found
        for spared in reversed(victims[-_MOST_SPARED:]):
            rest = [victim for victim in found.victims if victim is not spared]
            if len(rest) == len(found.victims):  # An earlier round has spared it.
                continue
            more = {name: np.zeros(len(self._hosts.ids)) for name in need.names}
            for key, units in (each for victim in rest for each in selector.frees(victim).items()):
                if key.host is not None and key.name in more:
                    more[key.name][self._hosts.rows[key.host]] += units
            if way := self._way_with(gang, more):
                lack = ChainMap(over, *self._lacks(gang, way).values())
                if (fewer := selector.choose(need, lack, rest)) is not None:
                    found = Clearance(way, fewer, need, over)
        return found

    def _lacks(self, gang: Seating, way: Way) -> dict[int, _Lack]:
        lacks = {row: self._lack(row, size) for row, size in gang.needs(way).items()}
        return {row: lack for row, lack in lacks.items() if lack}

    def _rows_with(self, gang: Seating, more: Room) -> list[int] | None:
        return way.rows if (way := self._way_with(gang, more)) else None

    def _way_with(self, gang: Seating, more: Room) -> Way | None:
        """The gang's hosts, once the leaving VMs have gone and `more` room has come free."""
        free = self._hosts.free
        room = {name: self._soon(name) - free[name] + more[name] for name in more if name in free}
        return self._search.find(gang.seats, room)

    def _soon(self, resource: str) -> Floats:
        return self._preemption.room(resource) + self._preemption.leaving[resource]

    def _lack(self, row: int, size: Shape) -> _Lack:
        host = self._hosts.ids[row]
        lack = {Resource(name, host): units - self._soon(name).item(row) for name, units in size}
        return {resource: units for resource, units in lack.items() if units > 0}

    def _choose(
        self, need: RoomNeed, pool: VictimPool, lacks: dict[int, _Lack], over: _Lack
    ) -> list[VMRecord] | None:
        lack = over | {resource: n for each in lacks.values() for resource, n in each.items()}
        local = [victim for row in lacks for victim in pool.by_host.get(row, ())]
        return self._preemption.victims.choose(need, lack, local, pool.ordered if over else ())

    def _earmark_room(self, gang: Seating, found: Clearance) -> None:
        """Keep the room that the gang awaits from the later preemptors of this cycle."""
        preemption = self._preemption
        for row, size in gang.needs(found.way).items():
            for name, units in size:
                preemption.leaving[name][row] -= max(units - preemption.room(name).item(row), 0)
        preemption.victims.expect(found.need)
