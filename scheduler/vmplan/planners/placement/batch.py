"""Under the `pack` policy, a suggested place for each VM of a batch, from packing them together.

A batch is the waiting VMs of one priority and cluster that only their size constrains. The placer
still goes through them one by one, and follows a suggestion only if it is feasible.

If a batch almost fits, the VMs that its packing leaves out have their turn after the others. They
may then reserve room as usual, and one that is overdue is never put off, so none starves. If it
does not, there are no suggestions, and age decides which VMs wait.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from vmplan.cluster.columns import Mask
from vmplan.cluster.hardware import CELLS
from vmplan.cluster.parts import Need, allocation_of
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.planners.banks import Slots, bank_of, hosts_with, parts_in, sizes_of
from vmplan.planners.placement.forecast import Forecast
from vmplan.planners.placement.leaving_out import leave_out_fewest
from vmplan.planners.placement.packing import SMALL_BATCH, Batch, Packing, pack_sparingly
from vmplan.planners.scorer import HostScorer

T = TypeVar("T")

Suggestion = tuple[int, Mapping[str, Slots]]
"""A host's row, and the cells and devices there."""
_NO_SLOTS: Mapping[str, Slots] = {}


class Batches:
    def __init__(self, scorer: HostScorer, forecast: Forecast, due: Mapping[str, VMRecord]) -> None:
        """`due` is a live view of the VMs that are yet to be placed."""
        self._scorer, self._forecast, self._due = scorer, forecast, due
        self._unplanned: dict[tuple[int, str | None], list[VMRecord]] = {}
        self._no_room: set[tuple[Need, str | None]] = set()
        self._suggested: dict[str, Suggestion] = {}
        self._left_out: dict[str, set[str]] = {}
        """Each VM to put off, with the packed VMs of its batch whose turn is yet to come."""
        self._awaited: list[set[str]] = []
        """The sets in `_left_out` that are not empty yet."""

    def reordered(self, order: Iterable[VMRecord], items: Iterable[T]) -> Iterator[T | VMRecord]:
        """Yield `items`, but each VM that a packing leaves out only after the rest of its batch.

        `order` lists the VMs that are among the items.
        """
        for record in order:
            self._unplanned.setdefault((record.vm.priority, record.cluster), []).append(record)
        late: list[VMRecord] = []
        for item in items:
            if not isinstance(item, VMRecord):
                yield item
                continue
            if self._unplanned and self._begins_a_batch(item):
                self._plan(item)
            if not self._awaited:
                yield item
                continue
            if self._left_out.get(item.vm.id):
                late.append(item)
                continue
            yield item
            for awaited in self._awaited:
                awaited.discard(item.vm.id)
            if not all(self._awaited):
                self._awaited = list(filter(None, self._awaited))
                yield from (record for record in late if not self._left_out[record.vm.id])
                late = [record for record in late if self._left_out[record.vm.id]]
        yield from late

    def row_for(self, record: VMRecord) -> int | None:
        """The host that is suggested for a VM whose turn it is."""
        if record.reserved is None and self._unplanned:
            self._plan(record)
        return self.planned_row(record)

    def planned_row(self, record: VMRecord) -> int | None:
        """As `row_for`, but None if the VM's batch has not been packed yet."""
        return suggested[0] if (suggested := self._suggested.get(record.vm.id)) else None

    def parts_for(self, record: VMRecord, row: int) -> Shape | None:
        """The cells and devices that are suggested for a VM, if it goes to the suggested host."""
        if (suggested := self._suggested.get(record.vm.id)) is None or suggested[0] != row:
            return None
        return parts_in(self._scorer.snapshot.hosts, row, record, suggested[1])

    def _begins_a_batch(self, record: VMRecord) -> bool:
        if (record.vm.priority, record.cluster) not in self._unplanned:
            return False
        if (size := (record.need, record.cluster)) in self._no_room or not self._is_member(record):
            return False
        if (self._scorer.snapshot.hosts.takes(record) & self._usable(record.cluster)).any():
            return True
        self._no_room.add(size)
        return False

    def _is_member(self, record: VMRecord) -> bool:
        vm = record.vm
        has_preferences = vm.rank or vm.image or record.failed_on or record.reserved
        return not has_preferences and vm.id in self._due and self._scorer.snapshot.plain(record)

    def _usable(self, cluster: str | None) -> Mask:
        snapshot, hosts = self._scorer.snapshot, self._scorer.snapshot.hosts
        usable = hosts.schedulable & ~hosts.only(snapshot.work.overdue_hosts)
        if cluster is not None:
            usable &= hosts.in_cluster(cluster)
        if self._scorer.healthy is not None:
            usable &= self._scorer.healthy
        return usable

    def _plan(self, first: VMRecord) -> None:
        waiting = self._unplanned.pop((first.vm.priority, first.cluster), ())
        if len(records := [record for record in waiting if self._is_member(record)]) < 2:
            return
        hosts, usable = self._scorer.snapshot.hosts, self._usable(first.cluster)
        examples = {record.need: record for record in records}
        fitting = {need for need, each in examples.items() if (hosts.takes(each) & usable).any()}
        if len(fitting) < len(examples):
            records = [record for record in records if record.need in fitting]
        if len(records) < 2:
            return
        found = self._place_all(records, usable)
        if len(found) < len(records):
            found = self._place_most(records, usable, found)
        self._suggested |= found
        # Between tenants, their shares decide who goes first.
        if 0 < len(found) < len(records) and len({r.vm.application for r in records}) == 1:
            self._awaited.append(awaited := set(found))
            for record in records:
                if record.vm.id not in found and self._may_put_off(record):
                    self._left_out[record.vm.id] = awaited

    def _may_put_off(self, record: VMRecord) -> bool:
        """False for a VM that is overdue, holds a reservation, or has lost its host."""
        overdue = self._forecast.is_overdue(record.waiting_since)
        return not (overdue or record.reserves or record.last_cluster)

    def _place_all(self, records: list[VMRecord], usable: Mask) -> dict[str, Suggestion]:
        """Places for as many VMs as the usual methods find room for."""
        hosts, fragmentation = self._scorer.snapshot.hosts, self._scorer.fragmentation
        if fragmentation is None:
            return self._packed(records, usable)
        if len(records) <= SMALL_BATCH:
            return self._one_by_one(records, usable, {})
        if not fragmentation.devices:
            return self._packed(records, usable)
        # The packer does not know what strands a device, so it gets only the other hosts.
        others = usable & ~np.any([hosts_with(hosts, k) for k in fragmentation.devices], axis=0)
        plain = [r for r in records if dict(r.shape).keys().isdisjoint(fragmentation.devices)]
        packed = self._packed(plain, others) if plain and others.any() else {}
        return self._one_by_one(records, usable, packed)

    def _packed(self, records: list[VMRecord], usable: Mask) -> dict[str, Suggestion]:
        batch, kinds = self._batch(records, usable)
        return _suggestions(records, kinds, pack_sparingly(batch))

    def _one_by_one(
        self, records: list[VMRecord], usable: Mask, packed: dict[str, Suggestion]
    ) -> dict[str, Suggestion]:
        """`packed`, and the scorer's places for the other VMs, from the oldest on.

        Each then chooses once more, now that it can see where the younger ones have gone.
        """
        scorer, snapshot, found = self._scorer, self._scorer.snapshot, packed.copy()
        hosts, footprints = snapshot.hosts, dict[str, Shape]()

        def book(vm: str, sign: int) -> None:
            hosts.take(found[vm][0], footprints[vm], sign)
            snapshot.on_undo(hosts.take, found[vm][0], footprints[vm], -sign)

        with snapshot.trial():
            for record in records:
                if (place := packed.get(vm := record.vm.id)) is not None:
                    footprints[vm] = record.shape + parts_in(hosts, place[0], record, place[1])
                    book(vm, +1)
            unpacked = [record for record in records if record.vm.id not in packed]
            for record in itertools.chain(unpacked, unpacked):
                if (vm := record.vm.id) in found:
                    book(vm, -1)
                if (mask := hosts.takes(record) & usable).any():
                    parts = scorer.parts(record, row := scorer.best(record, mask)) or ()
                    found[vm] = row, allocation_of(parts)
                    footprints[vm] = record.shape + parts
                    book(vm, +1)
        return found

    def _place_most(
        self, records: list[VMRecord], usable: Mask, found: dict[str, Suggestion]
    ) -> dict[str, Suggestion]:
        """The places of a batch that almost fits. `found` stays, unless others are better.

        That is one that leaves out a tenth of its VMs at most, or one VM, or two of eight or more.
        """
        most = max(len(records) // 10, 2 if len(records) >= 8 else 1)
        batch, kinds = self._batch(records, usable)
        options = [found] if len(found) + most >= len(records) else []
        if (packing := leave_out_fewest(batch, kinds, most)) is not None:
            options.append(_suggestions(records, kinds, packing))

        def most_and_oldest(places: dict[str, Suggestion]) -> tuple[int, list[bool]]:
            return len(places), [record.vm.id in places for record in records]

        return max(options, key=most_and_oldest, default={})

    def _batch(self, records: list[VMRecord], usable: Mask) -> tuple[Batch, list[int]]:
        """Some VMs as the packer takes them, and the kind of each."""
        hosts, fragmentation = self._scorer.snapshot.hosts, self._scorer.fragmentation
        numbers: dict[Need, int] = {}
        kinds = [numbers.setdefault(record.need, len(numbers)) for record in records]
        needs = list(numbers)
        names = sorted({name for shape, _ in needs for name, _ in shape})
        free = np.stack([hosts.free[name] * usable for name in names], axis=1)
        # A host with a gang's placeholder is in use too. That shows only as room that is taken.
        in_use = np.any([hosts.vms > 0, *(hosts.free[n] < hosts.usable[n] for n in names)], axis=0)
        keys = [name for name in hosts.parts.devices if name in names]
        if any(cells for _, cells in needs):
            keys.append(CELLS)
        banks = [bank_of(hosts, key, needs, names) for key in keys]
        worth = None
        if fragmentation is not None and CELLS in fragmentation.mixes:
            worth = fragmentation.worth_of_cells()
        return Batch(free, in_use, sizes_of(names, needs), np.bincount(kinds), banks, worth), kinds


def _suggestions(
    records: Sequence[VMRecord], kinds: Sequence[int], packing: Packing
) -> dict[str, Suggestion]:
    """Each kind's places go to its oldest VMs."""
    keys, places = [bank.key for bank in packing.banks], list(map(iter, packing.places))
    return {
        record.vm.id: (place[0], dict(zip(keys, place[1], strict=True)) if keys else _NO_SLOTS)
        for record, kind in zip(records, kinds, strict=True)
        if (place := next(places[kind], None)) is not None
    }
