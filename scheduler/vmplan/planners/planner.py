"""One cycle: drains, broken rules, stuck deploys, and then a host for each waiting VM.

VMs go by priority and then by age, and every choice sees the ones before it. A VM that fits
nowhere is skipped, and holds up others only by its reservation. Equal input gives an equal plan.
"""

from collections import deque
from collections.abc import Iterator

import attrs

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules.affinity_index import Layer
from vmplan.cluster.rules.rule import Check
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.rules.terms import BESIDE, GROUP
from vmplan.cluster.snapshot import Snapshot
from vmplan.cluster.tuning import Tuning
from vmplan.planners import policy
from vmplan.planners.moves.drain import drains, repairs
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.placement.batch import suggestions
from vmplan.planners.placement.relocation import relocations
from vmplan.planners.placement.reservations import UNRESERVED, Reservations
from vmplan.planners.policy import Filter, Policy, Veto
from vmplan.planners.proposal import Choice
from vmplan.planners.scorer import HostScorer
from vmplan.planners.tenancy.scheduler import TenantScheduler
from vmplan.tenants.snapshot import TenantSnapshot

_HOSTS_TO_CLEAR = 32


@attrs.frozen
class Planner:
    policy: Policy = "spread"
    filters: tuple[Filter, ...] = ()
    tuning: Tuning = attrs.Factory(Tuning)

    def __attrs_post_init__(self) -> None:
        policy.check(self.policy, self.filters)

    def choices(self, snapshot: Snapshot, now: float) -> Iterator[Choice]:
        """Decide, using up the view. A VM that stays as it is appears only if it has a veto.

        So the caller gets a turn after each VM that the embedder's code has spent time on.
        """
        scorer = HostScorer(snapshot, self.policy, self.filters, self.tuning, now)
        search = MigrationSearch(scorer)
        if snapshot.draining:
            yield from drains(snapshot, search)
        yield from repairs(snapshot, search)
        yield from relocations(scorer)
        yield from _Placer(scorer, search).choices()


class _Placer:
    def __init__(self, scorer: HostScorer, search: MigrationSearch) -> None:
        self._scorer = scorer
        self._migrations = search
        self._snapshot = scorer.snapshot
        self._reservations = Reservations(scorer)
        self._due = {r.vm.id: r for r in self._snapshot.waiting if r.retry_at <= scorer.now}
        self._hopeless: dict[tuple[Shape, str | None], bool] = {}
        """The sizes that found no room, and so never will in this cycle; true if no reservation."""
        self._packs = scorer.policy == "pack" and not scorer.filters
        self._batches: dict[tuple[int, str | None], list[VMRecord]] = {}
        self._suggested: dict[str, int] = {}

    def choices(self) -> Iterator[Choice]:
        snapshot, due, precedence = self._snapshot, self._due, self._reservations.precedence
        tenancy = None
        if isinstance(snapshot, TenantSnapshot):
            tenancy = TenantScheduler(snapshot, self._scorer, self._migrations)
            yield from tenancy.swaps(due)
        if snapshot.reserving:
            order = sorted(due.values(), key=lambda r: (-r.vm.priority, precedence(r), r.order))
        else:
            order = sorted(due.values(), key=lambda r: (-r.vm.priority, r.order))
        for record in order if self._packs else ():
            self._batches.setdefault((record.vm.priority, record.cluster), []).append(record)
        queue, tried = deque[VMRecord](), set[str]()
        for turn in tenancy.asks(order) if tenancy else order:
            if isinstance(turn, Choice):
                yield turn
                continue
            queue.append(turn)
            while queue:
                if (vm := (record := queue.popleft()).vm.id) in tried:
                    continue
                tried.add(vm)
                choice = tenancy.place(record, self._place) if tenancy else self._place(record)
                if choice is None:
                    continue
                if choice.host is not None:
                    del due[vm]
                    if vm in snapshot.affinity.terms:
                        followers, mates = self._company(record)
                        tried.difference_update(follower.vm.id for follower in followers)
                        queue.extend([*followers, *mates])
                yield choice

    def _company(self, record: VMRecord) -> tuple[list[VMRecord], list[VMRecord]]:
        """The followers and the group mates that go next, before others take their room."""
        affinity, vm = self._snapshot.affinity, record.vm
        followers = [other for kind in BESIDE.values() for other in affinity.members((kind, vm.id))]
        mates = [
            other for name in self._founding(record) for other in affinity.members((GROUP, name))
        ]

        def equals(names: list[str]) -> list[VMRecord]:
            found = (self._due[name] for name in names if name in self._due)
            return [r for r in found if r.vm.priority >= vm.priority and r.reserved is None]

        return equals(followers), equals(mates)

    def _founding(self, record: VMRecord) -> dict[str, str | None]:
        """The groups that keep together in which no other member has a host, with their labels."""
        return {
            group.name: group.by
            for group in record.vm.groups
            if group.keep == "together"
            and not self._snapshot.affinity.has_others(
                (GROUP, group.name), Layer.FINAL, record.vm.id
            )
        }

    def _place(self, record: VMRecord) -> Choice | None:
        snapshot, hosts, vm = self._snapshot, self._snapshot.hosts, record.vm
        kind, plain = (record.shape, record.cluster), snapshot.plain(record)
        hopeless = kind in self._hopeless and not (vm.replaces or record.reserved or record.veto)
        if hopeless and ((plain and self._hopeless[kind]) or not self._reservations.due(record)):
            return None
        checks = [] if plain and record.cluster is None else list(snapshot.checks(record))
        legal = allowed(checks, hosts.schedulable) if checks else hosts.schedulable
        mask = hosts.fits(record.shape)
        mask &= legal
        try:
            if vm.replaces and (choice := self._replacing(record, mask, checks)):
                return choice
            if mask.any():
                row = self._best(record, mask, checks)
                snapshot.arrive(record, row)
                return Choice(record, hosts.ids[row])
        except Veto as veto:
            return Choice(record, note={"veto": values.remark(veto), **UNRESERVED})
        due = self._reservations.due(record)
        note = self._reservations.hold(record, legal) if due else {}
        if plain and record.reserved is None:
            self._hopeless[kind] = due and not note
        if record.veto:
            note = {**note, "veto": ""}
        return Choice(record, note=note) if note else None

    def _best(self, record: VMRecord, mask: Mask, checks: list[Check]) -> int:
        snapshot, vm = self._snapshot, record.vm
        if self._packs and not record.reserved:
            if batch := self._batches.pop((vm.priority, record.cluster), None):
                due = (other for other in batch if other.vm.id in self._due)
                self._suggested |= suggestions(self._scorer, due, record.cluster)
            if (row := self._suggested.pop(vm.id, None)) is not None and mask[row]:
                return row
        if record.reserved is not None and mask[snapshot.hosts.rows[record.reserved]]:
            try:
                return self._scorer.best(record, snapshot.hosts.only([record.reserved]), checks)
            except Veto:
                pass
        for name, by in self._founding(record).items() if record.vm.groups else ():
            members = [
                self._due[m] for m in snapshot.affinity.members((GROUP, name)) if m in self._due
            ]
            mask = policy.filtered(self._scorer.filters, record.vm, snapshot.hosts, mask)
            mask = self._scorer.gathering(mask, members, by)
        return self._scorer.best(record, mask, checks)

    def _replacing(self, record: VMRecord, mask: Mask, checks: list[Check]) -> Choice | None:
        """Take a host off which others must move, if it is the best and they all can."""
        hosts = self._snapshot.hosts
        rest = [check for check in checks if check.rule.kind != "replaces"]
        if len(rest) == len(checks):
            return None
        free_of_rivals = allowed(
            (c for c in checks if c.rule.kind == "replaces"), hosts.schedulable
        )
        contested = allowed(rest, hosts.fits(record.shape, hosts.usable)) & ~free_of_rivals
        for _ in range(_HOSTS_TO_CLEAR):
            if not contested.any() or mask[row := self._best(record, mask | contested, rest)]:
                return None
            if moves := self._migrations.make_way(record, row):
                return Choice(record, hosts.ids[row], tuple(moves), Errand.REPLACE)
            contested[row] = False
        return None
