"""Which waiting VMs the next cycle tries.

A VM that fits nowhere is *blocked*: the planner says what could help it, and no cycle looks at it
until that has happened. VMs with the same condition are filed together, so a large backlog costs a
fresh request almost nothing. Equivalent VMs are filed as one `Line`, so waking a thousand of them
costs no more than waking one.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import NamedTuple

import numpy as np

from vmplan.cluster.columns import Columns, Mask
from vmplan.cluster.lines import Ages, Line, Stretch, kind_of, may_follow
from vmplan.cluster.record import VMRecord
from vmplan.cluster.wakeups import Wake, Wakeup

_WAKE_ALL = frozenset({(Wake.HOSTS_OR_QUEUES, None), (Wake.REFUSED, None), (Wake.SAFETY_NET, None)})


class WakeCondition(NamedTuple):
    """What could help a blocked VM. Any one of these unblocks it."""

    hosts: int
    """Room on one of these hosts, as bits by row. Whatever changes the rows wakes every VM."""
    events: frozenset[Wakeup] = frozenset()
    until: float = math.inf
    """The first cycle from this time on."""
    may_reserve_at: float = math.inf
    """The same, for a VM that is still too new to reserve a host."""

    def is_met(self, freed: int, events: set[Wakeup], now: float) -> bool:
        due = self.until <= now or self.may_reserve_at <= now
        return due or bool(self.hosts & freed or self.events & events)


def bits(mask: Mask) -> int:
    return int.from_bytes(np.packbits(mask).tobytes())


Entry = str | Line
"""A VM that waits by itself, or a line of VMs."""


class Backlog:
    def __init__(self) -> None:
        self.active: dict[Entry, None] = {}
        """What is not blocked."""
        self._conditions: dict[Entry, WakeCondition] = {}
        self._blocked: dict[WakeCondition, dict[Entry, None]] = {}
        self._changed: set[Entry] = set()
        """What has changed since the running cycle took its snapshot."""
        self._lines: dict[Hashable, dict[Line, None]] = {}
        """By their kind. Lines are cut and joined whole, so no VM knows its line."""
        self._in_lines: dict[str, VMRecord] = {}

    @property
    def any_blocked(self) -> bool:
        return bool(self._blocked)

    def is_active(self, vm: str) -> bool:
        if (record := self._in_lines.get(vm)) is None:
            return vm in self.active
        return self._line_of(record) in self.active

    def activate(self, vm: str) -> None:
        """A VM has begun to wait, or its record has changed while it waits."""
        self.single_out(vm)
        self._activate(vm)

    def activate_application(self, vms: Set[str]) -> None:
        """As `activate`, for all of an application's waiting VMs. Its lines stay whole."""
        singles = [vm for vm in vms if vm not in self._in_lines]
        for vm in sorted(singles):
            self._activate(vm)
        if len(singles) < len(vms):
            for line in itertools.chain.from_iterable(self._lines.values()):
                if line.records[0].vm.id in vms:
                    self._activate(line)

    def remove(self, vm: str) -> None:
        self.single_out(vm)
        self._drop(vm)
        self._changed.discard(vm)

    def single_out(self, vm: str) -> None:
        """Take a VM out of its line, if it is in one. It stays blocked or active, as it was."""
        if (record := self._in_lines.pop(vm, None)) is not None:
            line = self._line_of(record)
            line.remove(record)
            self._file(vm, self._conditions.get(line))
            self._drop_if_empty(line)

    def line_up(self, line: Line) -> None:
        """Take in a line that a cycle has formed, less the VMs that have changed meanwhile."""
        line.records = [record for record in line.records if self._is_as_seen(record.vm.id)]
        for record in line.records:
            del self.active[record.vm.id]
            self._in_lines[record.vm.id] = record
        self._add_line(line, None)

    def block(
        self, vms: Iterable[str], stretches: Iterable[Stretch], condition: WakeCondition
    ) -> None:
        """Take in a cycle's verdict. It does not hold for a VM that has changed meanwhile."""
        for vm in filter(self._is_as_seen, vms):
            del self.active[vm]
            self._file(vm, condition)
        for line, first, last in stretches:
            if self._is_as_seen(line):
                self._add_line(line.cut(first, last), condition)
                self._drop_if_empty(line)

    def reserve_times(self) -> list[float]:
        """When the blocked VMs that were too new to reserve a host may do so."""
        return [each.may_reserve_at for each in self._blocked if each.may_reserve_at < math.inf]

    def begin_cycle(
        self,
        events: set[Wakeup],
        reserving: Mapping[str, VMRecord],
        columns: Callable[[], Columns],
        now: float,
    ) -> None:
        """Unblock the VMs that the events since the last cycle, or the time, could have helped."""
        self._changed.clear()
        if not self._blocked:
            return
        if not _WAKE_ALL.isdisjoint(events):
            self._unblock_all(list(self._blocked))
            return
        hosts = {subject for reason, subject in events if reason is Wake.ROOM and subject}
        while True:
            freed = bits(columns().only(map(str, hosts)))
            self._unblock_all([each for each in self._blocked if each.is_met(freed, events, now)])
            # A VM that is tried again may give up its reservation, which frees room in turn.
            tried = (record for vm, record in reserving.items() if vm in self.active)
            reserved = {record.reserved for record in tried if record.reserved}
            if reserved <= hosts:
                return
            hosts |= reserved

    def unblock_followers(
        self, reserving: Iterable[str], followers_of: Callable[[str], Iterable[str]]
    ) -> None:
        """Followers are in their leader's cycle, so that they get its host before others do."""
        if not self._blocked:
            return
        leaders = [*(vm for vm in self.active if isinstance(vm, str)), *reserving]
        for leader in leaders:
            for follower in followers_of(leader):
                if follower not in self.active:
                    self._unblock(follower)
                    self.active[follower] = None
                    leaders.append(follower)

    def single_out_all(self, vms: Set[str]) -> None:
        """As `single_out`. It costs no more than the smaller of `vms` and the lines."""
        for vm in sorted(self._in_lines.keys() & vms):
            self.single_out(vm)

    def join_lines(self, ages: Ages | None, plain: Callable[[VMRecord], bool]) -> None:
        """Join the active lines that have become equivalent, and break up those that no longer are.

        Without `ages`, the planner takes no lines, so all are broken up.
        """
        if not self._lines:
            return
        groups: dict[Hashable, list[Line]] = {}
        for line in [entry for entry in self.active if isinstance(entry, Line)]:
            first, last = line.records[0], line.records[-1]
            if ages and ages.cohort(first) == ages.cohort(last) and plain(first):
                groups.setdefault((line.kind, ages.cohort(first)), []).append(line)
            else:
                self._break_up(line)
        for lines in groups.values():
            ahead, *others = sorted(lines, key=lambda line: line.records[0].order)
            for line in others:
                if may_follow(ahead.records[-1], line.records[0]):
                    ahead.records += line.records
                    self._drop_line(line)
                else:
                    ahead = line

    def _activate(self, entry: Entry) -> None:
        self._unblock(entry)
        self.active[entry] = None
        self._changed.add(entry)

    def _is_as_seen(self, entry: Entry) -> bool:
        return entry in self.active and entry not in self._changed

    def _line_of(self, record: VMRecord) -> Line:
        return next(line for line in self._lines[kind_of(record)] if record in line)

    def _add_line(self, line: Line, condition: WakeCondition | None) -> None:
        if line.records:
            self._lines.setdefault(line.kind, {})[line] = None
            self._file(line, condition)

    def _break_up(self, line: Line) -> None:
        for record in line.records:
            del self._in_lines[record.vm.id]
            self.active[record.vm.id] = None
        self._drop_line(line)

    def _drop_if_empty(self, line: Line) -> None:
        if not line.records:
            self._drop_line(line)

    def _drop_line(self, line: Line) -> None:
        self._drop(line)
        del self._lines[line.kind][line]
        if not self._lines[line.kind]:
            del self._lines[line.kind]

    def _file(self, entry: Entry, condition: WakeCondition | None) -> None:
        if condition is None:
            self.active[entry] = None
        else:
            self._conditions[entry] = condition
            self._blocked.setdefault(condition, {})[entry] = None

    def _drop(self, entry: Entry) -> None:
        self._unblock(entry)
        self.active.pop(entry, None)

    def _unblock_all(self, conditions: list[WakeCondition]) -> None:
        for condition in conditions:
            for entry in self._blocked.pop(condition):
                del self._conditions[entry]
                self.active[entry] = None

    def _unblock(self, entry: Entry) -> None:
        if (condition := self._conditions.pop(entry, None)) is not None:
            del self._blocked[condition][entry]
            if not self._blocked[condition]:
                del self._blocked[condition]
