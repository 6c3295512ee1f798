"""Evicting VMs to make room for a request, on a host and under its queues' maxima.

A victim is migrated if that is enough and some host has room. Otherwise it is stopped, and waits
for a host again. No VM is evicted for room that is about to come free anyway, or for room that an
earlier request is waiting for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Floats, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.plan.action import Cause, Operation
from vmplan.planners.losses.headroom import Arrival, Headroom, is_restart
from vmplan.planners.losses.refusals import Objection
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.ties import Room
from vmplan.planners.policy import Veto
from vmplan.planners.proposal import Migration, Proposal, deploy_after
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.ending import EndingVMs
from vmplan.planners.tenancy.victims import TIERS, Resource, RoomNeed, VictimPool, VictimSelector
from vmplan.tenants.queues import ancestry
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_MAX_HOSTS = 64
"""How many of the most promising hosts a search tries."""
_MAX_OPTIONS = 8
"""The search stops once it has found victims on this many hosts."""
_MAX_WAYS = 16
"""About how many allocations it tries on one host."""
_Cost = tuple[int, int]
"""The highest tier among some victims, and their number."""


class _Option(NamedTuple):
    cost: _Cost
    parts: Shape
    victims: list[VMRecord]


class Preemption:
    def __init__(
        self,
        tenants: TenantSnapshot,
        scorer: HostScorer,
        search: MigrationSearch,
        headroom: Headroom | None = None,
    ) -> None:
        self.found_no_victims = False
        """Whether a search in this cycle found nothing."""
        self.searches = 0
        """How often `attempt` has looked for victims. That can earmark room, and evict nobody."""
        self.next_due: float | None = None
        """The earliest time at which a request that has not waited long enough may preempt."""
        self._tenants = tenants
        self._scorer = scorer
        self._snapshot = snapshot = scorer.snapshot
        self._migrations = search
        self._headroom = headroom
        self._spares_free_room = False
        self.victims = VictimSelector(snapshot, tenants, scorer.now)
        self._ending = EndingVMs(snapshot, tenants)
        self._hopeless: set[object] = set()
        self._debt = {name: np.minimum(free, 0) for name, free in snapshot.hosts.free.items()}
        """How far each host is overbooked, as a negative amount. Reservations do not count."""

    def is_allowed(self, app: ApplicationRecord, record: VMRecord) -> bool:
        """Whether the settings let a VM preempt. It may do so only once each time it waits."""
        setting = self._tenants.tree.preemption(app.application.queue)
        return bool(setting and setting.preempt and record.vm.preempts and not record.preempted)

    def is_due(self, app: ApplicationRecord, record: VMRecord) -> bool:
        return self._due_at(app, record) <= self._scorer.now

    def is_entitled(self, app: ApplicationRecord, record: VMRecord) -> bool:
        """Whether a VM is pinned, or its queues are short of their guarantee."""
        path = ancestry(app.application.queue)
        return record.hard_pin is not None or self.victims.below_guarantee(path, record.shape)

    def attempt(self, app: ApplicationRecord, record: VMRecord) -> Proposal | None:
        """Evict for a VM that `is_allowed`, if it lacks room on the hosts or under a maximum."""
        snapshot, hosts, leaf = self._snapshot, self._snapshot.hosts, app.application.queue
        kind: object = record.vm.id
        if snapshot.plain(record):
            kind = leaf, record.need, record.vm.priority, record.cluster, record.was_preempted
        if kind in self._hopeless or (need := self.need_of(app, record)) is None:
            return None
        legal = allowed(snapshot.checks(record), hosts.takes(record, hosts.usable))
        if not legal.any():
            return None
        fits = not need.full and (roomy := legal & hosts.takes(record)).any()
        if fits and not self._is_held_back(record, roomy):
            return None
        self.searches += 1
        proposal, awaits, gave_up = None, False, self.found_no_victims
        if self.victims.has_victim_queues(need):
            # Building the pool takes a pass over all VMs, which a VM that only awaits room skips.
            pool = functools.cache(lambda: self.victims.candidates(need))
            try:
                legal = self._scorer.feasibility.feasible(record, legal, ())
                if not fits:
                    awaits, proposal = self._await_or_search(app, need, pool, legal)
                if not (awaits or proposal or self._headroom is None or is_restart(record)):
                    self.found_no_victims = gave_up
                    with self.sparing_free_room():
                        awaits, proposal = self._await_or_search(app, need, pool, legal)
            except Veto:
                return None
        if proposal is None and not awaits:
            self._hopeless.add(kind)
        return proposal

    def _await_or_search(
        self,
        app: ApplicationRecord,
        need: RoomNeed,
        victim_pool: Callable[[], VictimPool | None],
        legal: Mask,
    ) -> tuple[bool, Proposal | None]:
        """Whether a VM's room is coming free anyway and, if not, the eviction that makes it."""
        if self._awaits_room(need, self._once_rivals_have_left(need.record, legal)):
            return True, None
        pool = victim_pool()
        first_fit = functools.partial(self._first_fit, need, legal)
        if self.count_on_ends(app, need, first_fit) and self._awaits_room(need, legal):
            return True, None
        return False, self._search(need, pool, legal) if pool else None

    def _is_held_back(self, record: VMRecord, roomy: Mask) -> bool:
        """Whether `headroom` keeps a VM off all the hosts that have room for it."""
        if self._headroom is None or is_restart(record):
            return False
        best = functools.partial(self._scorer.best, record)
        try:
            roomy = self._scorer.feasibility.feasible(record, roomy, ())
            found = self._headroom.host_for([record], roomy, best(roomy), best)
            return isinstance(found, Objection)
        except Veto:
            return False

    @contextlib.contextmanager
    def sparing_free_room(self) -> Iterator[None]:
        """Count no room as free, so victims must free it all. For a VM that `headroom` refuses."""
        self._spares_free_room = True
        try:
            yield
        finally:
            self._spares_free_room = False

    def keeps_headroom(self, arrivals: Sequence[Arrival], victims: list[VMRecord]) -> bool:
        if self._headroom is None or is_restart(arrivals[0].record):
            return True
        gone = {r.vm.id: r for victim in victims for r in self.victims.unit(victim)}
        return self._headroom.objection_to(arrivals, [*gone.values()]) is None

    def need_of(self, app: ApplicationRecord, record: VMRecord) -> RoomNeed | None:
        """What a VM needs. None if it is too early, or if more than room or a maximum stops it."""
        if (due := self._due_at(app, record)) > self._scorer.now:
            self.next_due = due if self.next_due is None else min(self.next_due, due)
            return None
        full = [a.key for a in app.accounts if a.why_over_limit(record.shape, False)]
        if app.why_over_limit(()) or any(key.kind != "queue" for key in full):
            return None
        path, names = ancestry(app.application.queue), self._snapshot.hosts.names_for(record)
        return RoomNeed(record, path, tuple(key.name for key in full), tuple(names))

    def count_on_ends(
        self, app: ApplicationRecord, need: RoomNeed, rows_with: Callable[[Room], list[int] | None]
    ) -> bool:
        """Count as leaving the VMs whose `ttl` frees a request's room in time. False if none."""
        setting = self._tenants.tree.preemption(app.application.queue)
        assert setting is not None
        by = need.record.requested_at + 2 * setting.preempt_after
        if by <= self._scorer.now or not (ending := self._ending.take(need, by, rows_with)):
            return False
        for record in ending:
            self._snapshot.busy.add(record.vm.id)
            self._tenants.count_as_leaving(record)
            self._add_room(self.leaving, record, record.host or "")
        self.next_due = min(by, self.next_due or by)
        return True

    def _first_fit(self, need: RoomNeed, legal: Mask, more: Room) -> list[int]:
        room = {name: self.room(name) + self.leaving[name] + more[name] for name in more}
        fitting = legal & self._snapshot.hosts.takes(need.record, room)
        return [int(fitting.argmax())] if fitting.any() else []

    def _once_rivals_have_left(self, record: VMRecord, legal: Mask) -> Mask:
        """The hosts that are `legal` for a VM now, or will be once the leaving VMs have gone."""
        snapshot, affinity = self._snapshot, self._snapshot.affinity
        if record.vm.id not in affinity.terms:
            return legal
        with snapshot.trial():
            for vm, host in snapshot.leaving:
                if vm in affinity.terms:
                    snapshot.reroute(vm, affinity.routes[vm].past(host))
            large_enough = snapshot.hosts.takes(record, snapshot.hosts.usable)
            return legal | self._scorer.feasibility.feasible(record, large_enough)

    def _awaits_room(self, need: RoomNeed, legal: Mask) -> bool:
        """Whether a VM fits once the leaving VMs have gone. If so, earmark that room for it."""
        hosts, shape, leaving = self._snapshot.hosts, need.record.shape, self.leaving
        room = {name: self.room(name) + leaving[name] for name in need.names}
        soon = legal & hosts.takes(need.record, room)
        accounts = self._tenants.queue_accounts(need.path)
        if not soon.any() or any(a.why_over_limit(shape, False, a.leaving) for a in accounts):
            return False
        row = int(soon.argmax())
        for name, amount in shape + hosts.choose(row, need.record, room):
            leaving[name][row] -= amount
        self.victims.expect(need)
        return True

    def _search(self, need: RoomNeed, pool: VictimPool, legal: Mask) -> Proposal | None:
        snapshot, record, victims = self._snapshot, need.record, self.victims
        over = self._over_maxima(need)
        if over:
            if (chosen := victims.choose(need, over, pool.ordered)) is None:
                self.found_no_victims = True
                return None
            if chosen and (roomy := legal & snapshot.hosts.takes(record)).any():
                row = self._scorer.best(record, roomy, snapshot.checks(record))
                if self.keeps_headroom([Arrival(record, row)], chosen):
                    return self._evict(need, row, snapshot.hosts.choose(row, record), chosen)
        # Skip an overbooked host until the VMs that are leaving it have gone.
        owing = [(self._debt[name] < 0) & (self.leaving[name] > 0) for name in need.names]
        settling = legal & np.any(owing, axis=0)
        options: dict[int, _Option] = {}
        for row, bound in self._promising(need, pool, legal & ~settling):
            best = min((option.cost for option in options.values()), default=None)
            if best is not None and (len(options) == _MAX_OPTIONS or best <= bound):
                break
            ways = self._ways(need, row, pool.by_host[row])
            found = (self._clear(need, pool, over, row, parts) for parts in ways)
            option = min(filter(None, found), key=lambda each: each.cost, default=None)
            if option and self.keeps_headroom([Arrival(record, row, option.parts)], option.victims):
                options[row] = option
        if options:
            row = min(options, key=lambda row: options[row].cost)
            return self._evict(need, row, options[row].parts, options[row].victims)
        if not settling.any():
            self.found_no_victims = True
        return None

    def _ways(self, need: RoomNeed, row: int, victims: list[VMRecord]) -> Iterable[Shape]:
        """The cells and devices to try for a VM: first those that the best victims would free."""
        hosts = self._snapshot.hosts
        if not hosts.binds(need.record):
            return [()]
        now = {name: self.room(name).item(row) for name in need.names}
        layout, found = hosts.parts.layouts[row], dict[Shape, None]()

        def ways(leaving: Iterable[VMRecord]) -> Iterator[Shape]:
            freed = dict(total(victim.parts for victim in leaving))
            return layout.ways(
                need.record.need, lambda n: now[n] + freed.get(n, 0), now.__getitem__
            )

        for count in range(len(victims) + 1):
            for some in victims[:count], victims[count : count + 1]:
                found |= dict.fromkeys(ways(some))
            if len(found) >= _MAX_WAYS:
                break
        return found

    def _clear(
        self, need: RoomNeed, pool: VictimPool, over: dict[Resource, float], row: int, parts: Shape
    ) -> _Option | None:
        """The victims that make room for a VM on some cells and devices of a host."""
        victims, host, local = self.victims, self._snapshot.hosts.ids[row], pool.by_host[row]
        footprint = need.record.shape + parts
        lack = over | {Resource(r, host): n - self.room(r).item(row) for r, n in footprint}
        if parts:  # Those on its own parts must go anyway, and may free enough of the rest.
            short = {name for name, _ in parts if lack[Resource(name, host)] > 0}
            local = sorted(local, key=lambda victim: short.isdisjoint(dict(victim.parts)))
        # A small victim can use up the surplus over a guarantee, so also try largest first.
        for order in local, sorted(local, key=lambda victim: victim.shape, reverse=True):
            if chosen := victims.choose(need, lack, order, pool.ordered if over else ()):
                count = sum(len(victims.unit(victim)) for victim in chosen)
                return _Option((max(map(victims.tier, chosen)), count), parts, chosen)
        return None

    def _promising(self, need: RoomNeed, pool: VictimPool, mask: Mask) -> list[tuple[int, _Cost]]:
        """The hosts where victims could make room, each with its least possible cost."""
        hosts, room = self._snapshot.hosts, {name: self.room(name) for name in need.names}
        lacks = {name: amount - room[name] for name, amount in need.record.shape}
        enough = [
            hosts.takes(need.record, {r: room[r] + frees[r] for r in room}) for frees in pool.frees
        ]
        tier = len(TIERS) - np.sum(enough, axis=0)
        count = np.max([np.ceil(lacks[name] / pool.largest[name]) for name in lacks], axis=0)
        count = np.maximum(count, ~hosts.takes(need.record, room))
        rows = np.flatnonzero(mask & enough[-1] & (count > 0))
        rows = rows[np.lexsort((pool.first[rows], count[rows], tier[rows]))[:_MAX_HOSTS]]
        return [(row, (tier.item(row), int(count.item(row)))) for row in rows.tolist()]

    def room(self, resource: str) -> Floats:
        """What is free on each host. No VM is evicted to cover a reservation that is not filled."""
        room = np.maximum(self._snapshot.hosts.free[resource], self._debt[resource])
        return np.minimum(room, 0) if self._spares_free_room else room

    def _over_maxima(self, need: RoomNeed) -> dict[Resource, float]:
        """What a VM's victims must free under each queue maximum, whichever deploy runs first."""
        over: dict[Resource, float] = {}
        for account in self._tenants.queue_accounts(need.full):
            for name, amount in need.record.shape:
                if name in account.maximum:
                    excess = account.assumed[name] + amount - account.maximum[name]
                    lack = max(min(amount, excess), excess - account.leaving[name])
                    over[Resource(name, queue=account.key.name)] = lack
        return over

    def _evict(self, need: RoomNeed, row: int, parts: Shape, victims: list[VMRecord]) -> Proposal:
        snapshot, over = self._snapshot, self._over_maxima(need)
        for name, amount in need.record.shape + parts:
            self._debt[name][row] = min(0, self.room(name).item(row) - amount)
        snapshot.arrive(need.record, row, parts)
        moves, stopped = self.remove(need, over, {row}, victims, [Arrival(need.record, row)])
        host, power_off = snapshot.hosts.ids[row], Operation.POWEROFF in snapshot.operations
        return deploy_after(Cause.PREEMPT, need.record, host, moves, stopped, power_off=power_off)

    def remove(
        self,
        need: RoomNeed,
        over: Mapping[Resource, float],
        rows: Set[int],
        victims: list[VMRecord],
        arriving: Sequence[Arrival] = (),
    ) -> tuple[list[Migration], list[VMRecord]]:
        """Move the victims off some hosts, and stop those that cannot move, each with its gang.

        `arriving` is what they make way for, unless `headroom` counts that already.
        """
        snapshot, unit = self._snapshot, self.victims.unit
        # A migration frees nothing under a maximum.
        stopped: list[VMRecord] = []
        if over and (needed := self.victims.choose(need, over, victims)):
            stopped = [record for victim in needed for record in unit(victim)]
        snapshot.busy.update(record.vm.id for record in stopped)
        moves: list[Migration] = []

        def may_move(more: list[Migration]) -> bool:
            if self._headroom is None or not more:
                return True
            moved = [Arrival(m.record, snapshot.hosts.rows[m.host]) for m in (*moves, *more)]
            gone = {r.vm.id: r for r in (*victims, *stopped, *(each.record for each in moved))}
            return self._headroom.absorbs_all([*arriving, *moved], [*gone.values()])

        for victim in victims:
            # A busy one is stopped already, or moves with an earlier victim.
            staying = [record for record in unit(victim) if record.vm.id not in snapshot.busy]
            in_the_way = [r for r in staying if snapshot.hosts.rows[r.host or ""] in rows]
            if (found := self._move_all(in_the_way, may_move)) is not None:
                moves += found
            else:
                stopped += staying
                snapshot.busy.update(record.vm.id for record in staying)
        for record in stopped:
            self._tenants.count_as_preempted(record)
        for record in *(move.record for move in moves), *stopped:
            self._add_room(self.leaving, record, record.host or "")
        return moves, stopped

    def _move_all(
        self, records: list[VMRecord], may_move: Callable[[list[Migration]], bool]
    ) -> list[Migration] | None:
        moves: list[Migration] = []
        with self._snapshot.trial() as keep:
            for record in records:
                if record.vm.id not in self._snapshot.busy:
                    if not (found := self._migrations.move(record)):
                        return None
                    moves += found
            if not may_move(moves):
                return None
            keep()
        return moves

    def _due_at(self, app: ApplicationRecord, record: VMRecord) -> float:
        setting = self._tenants.tree.preemption(app.application.queue)
        assert setting is not None
        return max(record.requested_at + setting.preempt_after, self._snapshot.work.preempt_at)

    @functools.cached_property
    def leaving(self) -> dict[str, Floats]:
        """The room on each host that open actions will free, less what requests already await."""
        snapshot = self._snapshot
        leaving = {name: np.zeros(len(free)) for name, free in snapshot.hosts.free.items()}
        for vm, host in snapshot.leaving:
            self._add_room(leaving, snapshot.vms[vm], host)
        return leaving

    def _add_room(self, room: dict[str, Floats], record: VMRecord, host: str) -> None:
        for name, amount in record.footprint if host == record.host else record.shape:
            if name in room:
                room[name][self._snapshot.hosts.rows[host]] += amount
