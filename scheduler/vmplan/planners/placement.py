"""One cycle: drains, broken rules, stuck deploys, and then a host for each waiting VM.

VMs go by priority and then by age, and every choice sees the ones before it. A VM that fits
nowhere is skipped, and holds up others only by its reservation. Equal input gives an equal plan.
"""

from collections import deque
from collections.abc import Iterator

import attrs

from vmplan import values
from vmplan.cluster.census import Layer
from vmplan.cluster.columns import Mask
from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.rules import Check
from vmplan.cluster.tagging import BESIDE, GROUP
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.view import View
from vmplan.planners import policy
from vmplan.planners.batch import suggestions
from vmplan.planners.choice import Choice
from vmplan.planners.chooser import Chooser, allowed
from vmplan.planners.evacuation import drains, mending
from vmplan.planners.moves import Mover
from vmplan.planners.policy import Filter, Policy, Veto
from vmplan.planners.relocation import relocations
from vmplan.planners.reservations import UNRESERVED, Reservations
from vmplan.planners.sharing import Sharing
from vmplan.tenants.view import TenantView

_HOSTS_TO_CLEAR = 32


@attrs.frozen
class Placement:
    policy: Policy = "spread"
    filters: tuple[Filter, ...] = ()
    tuning: Tuning = attrs.Factory(Tuning)

    def __attrs_post_init__(self) -> None:
        policy.check(self.policy, self.filters)

    def choices(self, view: View, now: float) -> Iterator[Choice]:
        """Decide, using up the view. A VM that stays as it is appears only if it has a veto.

        So the caller gets a turn after each VM that the embedder's code has spent time on.
        """
        chooser = Chooser(view, self.policy, self.filters, self.tuning, now)
        mover = Mover(chooser)
        if view.draining:
            yield from drains(view, mover)
        yield from mending(view, mover)
        yield from relocations(chooser)
        yield from _Placer(chooser, mover).choices()


class _Placer:
    def __init__(self, chooser: Chooser, mover: Mover) -> None:
        self._chooser = chooser
        self._mover = mover
        self._view = chooser.view
        self._reservations = Reservations(chooser)
        self._due = {r.vm.id: r for r in self._view.waiting if r.retry_at <= chooser.now}
        self._hopeless: dict[tuple[Shape, str | None], bool] = {}
        """The sizes that found no room, and so never will in this cycle; true if no reservation."""
        self._packs = chooser.policy == "pack" and not chooser.filters
        self._batches: dict[tuple[int, str | None], list[VMRecord]] = {}
        self._suggested: dict[str, int] = {}

    def choices(self) -> Iterator[Choice]:
        view, due, precedence = self._view, self._due, self._reservations.precedence
        sharing = None
        if isinstance(view, TenantView):
            sharing = Sharing(view, self._chooser, self._mover)
            yield from sharing.swaps(due)
        if view.reserving:
            order = sorted(due.values(), key=lambda r: (-r.vm.priority, precedence(r), r.order))
        else:
            order = sorted(due.values(), key=lambda r: (-r.vm.priority, r.order))
        for record in order if self._packs else ():
            self._batches.setdefault((record.vm.priority, record.cluster), []).append(record)
        queue, tried = deque[VMRecord](), set[str]()
        for turn in sharing.turns(order) if sharing else order:
            if isinstance(turn, Choice):
                yield turn
                continue
            queue.append(turn)
            while queue:
                if (vm := (record := queue.popleft()).vm.id) in tried:
                    continue
                tried.add(vm)
                choice = sharing.place(record, self._place) if sharing else self._place(record)
                if choice is None:
                    continue
                if choice.host is not None:
                    del due[vm]
                    if vm in view.census.tags:
                        followers, mates = self._company(record)
                        tried.difference_update(follower.vm.id for follower in followers)
                        queue.extend([*followers, *mates])
                yield choice

    def _company(self, record: VMRecord) -> tuple[list[VMRecord], list[VMRecord]]:
        """The followers and the group mates that go next, before others take their room."""
        census, vm = self._view.census, record.vm
        followers = [other for kind in BESIDE.values() for other in census.wearers((kind, vm.id))]
        mates = [
            other for name in self._founding(record) for other in census.wearers((GROUP, name))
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
            and not self._view.census.others((GROUP, group.name), Layer.FINAL, record.vm.id)
        }

    def _place(self, record: VMRecord) -> Choice | None:
        view, hosts, vm = self._view, self._view.hosts, record.vm
        kind, plain = (record.shape, record.cluster), view.plain(record)
        hopeless = kind in self._hopeless and not (vm.replaces or record.reserved or record.veto)
        if hopeless and ((plain and self._hopeless[kind]) or not self._reservations.due(record)):
            return None
        checks = [] if plain and record.cluster is None else list(view.checks(record))
        legal = allowed(checks, hosts.open) if checks else hosts.open
        mask = hosts.fits(record.shape)
        mask &= legal
        try:
            if vm.replaces and (choice := self._replacing(record, mask, checks)):
                return choice
            if mask.any():
                row = self._best(record, mask, checks)
                view.arrive(record, row)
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
        view, vm = self._view, record.vm
        if self._packs and not record.reserved:
            if batch := self._batches.pop((vm.priority, record.cluster), None):
                due = (other for other in batch if other.vm.id in self._due)
                self._suggested |= suggestions(self._chooser, due, record.cluster)
            if (row := self._suggested.pop(vm.id, None)) is not None and mask[row]:
                return row
        if record.reserved is not None and mask[view.hosts.rows[record.reserved]]:
            try:
                return self._chooser.best(record, view.hosts.only([record.reserved]), checks)
            except Veto:
                pass
        for name, by in self._founding(record).items() if record.vm.groups else ():
            members = [self._due[m] for m in view.census.wearers((GROUP, name)) if m in self._due]
            mask = policy.filtered(self._chooser.filters, record.vm, view.hosts, mask)
            mask = self._chooser.gathering(mask, members, by)
        return self._chooser.best(record, mask, checks)

    def _replacing(self, record: VMRecord, mask: Mask, checks: list[Check]) -> Choice | None:
        """Take a host off which others must move, if it is the best and they all can."""
        hosts = self._view.hosts
        rest = [check for check in checks if check.kind != "replaces"]
        if len(rest) == len(checks):
            return None
        free_of_rivals = allowed((c for c in checks if c.kind == "replaces"), hosts.open)
        contested = allowed(rest, hosts.fits(record.shape, hosts.usable)) & ~free_of_rivals
        for _ in range(_HOSTS_TO_CLEAR):
            if not contested.any() or mask[row := self._best(record, mask | contested, rest)]:
                return None
            if moves := self._mover.make_way(record, row):
                return Choice(record, hosts.ids[row], tuple(moves), Errand.REPLACE)
            contested[row] = False
        return None
