"""A planner's private copy of the cluster, in which every choice sees the ones before it.

What is done inside a trial can be taken back, so a planner can try a move and think better of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity_index import AffinityIndex, Route
from vmplan.cluster.rules.ruleset import RuleSet
from vmplan.plan.action import Action

EFFORT = 5_000


class Snapshot(RuleSet):
    def __init__(
        self, hosts: Columns, affinity: AffinityIndex, vms: Mapping[str, VMRecord]
    ) -> None:
        super().__init__(lambda: hosts, affinity, vms)
        self.waiting: list[VMRecord] = []
        self.reserving: list[VMRecord] = []
        self.draining: list[str] = []
        self.failing: list[str] = []
        self.to_recheck: list[str] = []
        """The VMs to hold against their rules."""
        self.busy: set[str] = set()
        """The VMs that have an action, or have been given one here."""
        self.queue = np.zeros(len(hosts.ids))
        """The actions that hold or await each host's slots, divided by its cap."""
        self.delay = np.zeros(len(hosts.ids))
        """`queue` on a scale from 0 to 1."""
        self.share = np.zeros(len(hosts.ids))
        """What one more action adds to `queue`."""
        self.stuck: dict[str, list[Action]] = {}
        """The hosts whose slots are all held by slow actions, with those actions."""
        self.stuck_deploys: list[Action] = []
        """Our unsent deploys on hosts that are stuck or failing."""
        self.spare: dict[str, float] = {}
        """The free slots of their clusters."""
        self.effort = EFFORT
        """How many more steps the search for difficult moves may take."""
        self._undo: list[Callable[[], object]] = []
        self._trials = 0
        self._residents: dict[str, list[VMRecord]] | None = None
        self._warm: dict[str, Mask] = {}

    def residents(self, host: str) -> list[VMRecord]:
        """The VMs that were confirmed on a host when the view was taken."""
        if self._residents is None:
            self._residents = {}
            for record in self.vms.values():
                if (home := record.home) is not None:
                    self._residents.setdefault(home, []).append(record)
        return self._residents.get(host, [])

    def warm(self, image: str) -> Mask:
        """The hosts that have an image."""
        if image not in self._warm:
            pairs = zip(self.hosts.hosts, self.hosts.statuses, strict=True)
            cells = [image in host.images or image in known.fetched for host, known in pairs]
            self._warm[image] = np.array(cells, dtype=np.bool_)
        return self._warm[image]

    def arrive(self, record: VMRecord, row: int) -> None:
        """Claim a host for a VM. It stays on its present host too."""
        vm = record.vm.id
        self._take(row, record, +1, +1)
        if vm in self.affinity.terms:
            self.reroute(vm, self.affinity.routes[vm].to(self.hosts.ids[row]))
        if self._trials and vm not in self.busy:
            self._undo.append(functools.partial(self.busy.discard, vm))
        self.busy.add(vm)

    def depart(self, record: VMRecord) -> None:
        """Take a VM off its host, as only an action that follows its departure may assume."""
        assert record.host is not None
        self._take(self.hosts.rows[record.host], record, -1, +1)
        if (vm := record.vm.id) in self.affinity.terms:
            self.reroute(vm, self.affinity.routes[vm].past(record.host))

    def lift(self, records: Iterable[VMRecord]) -> None:
        """Let VMs that are to move together hold each other back no more."""
        for record in records:
            if (vm := record.vm.id) in self.affinity.terms:
                self.reroute(vm, self.affinity.routes[vm]._replace(final=()))

    def reroute(self, vm: str, route: Route) -> None:
        if self._trials:
            self._undo.append(functools.partial(self.affinity.move, vm, self.affinity.routes[vm]))
        self.affinity.move(vm, route)

    @contextlib.contextmanager
    def reservations_held(self, priority: float = -np.inf, but: str = "") -> Iterator[None]:
        """Count as used the room that is reserved for VMs of at least a priority."""
        held = [
            (self.hosts.rows[record.reserved], record.shape)
            for record in self.reserving
            if record.reserved and record.vm.priority >= priority and record.vm.id != but
        ]
        for row, shape in held:
            self.hosts.hold(row, shape)
        try:
            yield
        finally:
            for row, shape in held:
                self.hosts.hold(row, shape, -1)

    @contextlib.contextmanager
    def trial(self) -> Iterator[Callable[[], None]]:
        """All that is done inside is taken back, unless the function that it gives is called."""
        mark, kept = self.mark(), []
        self._trials += 1
        try:
            yield lambda: kept.append(True)
        finally:
            self._trials -= 1
            if not kept:
                self.rewind(mark)
            elif not self._trials:
                self._undo.clear()

    def mark(self) -> int:
        """A point within a trial to `rewind` to."""
        return len(self._undo)

    def rewind(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def _take(self, row: int, record: VMRecord, sign: int, actions: int) -> None:
        """A departure awaits a slot as an arrival does. Only an undoing has fewer `actions`."""
        self.hosts.take(row, record.shape, sign)
        if share := self.share.item(row):
            self.queue[row] = queue = self.queue.item(row) + actions * share
            self.delay[row] = queue / (1 + queue)
        if self._trials and actions > 0:
            self._undo.append(functools.partial(self._take, row, record, -sign, -1))
