"""The waiting VMs in the order of their turns, with each line's members drawn one at a time.

Only the first member of a line (see `cluster/lines.py`) is in the order. The next takes its own
place there once that one has had its turn. After a member is left waiting with nothing decided, the
others are skipped, up to the next VM whose turn could decide something. A skipped VM waits for the
same events as the one that was tried before it.

A line's last member is never skipped. So the order changes only in a VM's turn, as it would if
every VM had one.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter

import attrs

from vmplan.cluster.lines import Line, Stretch, kind_of, may_follow, may_join_a_line
from vmplan.cluster.record import VMRecord
from vmplan.planners.proposal import Blocked, LinedUp
from vmplan.planners.snapshot import Snapshot

SortKey = Callable[[VMRecord], tuple[float, ...]]
Predicate = Callable[[VMRecord], bool]

_SHORTEST_LINE = 4
"""Fewer equivalent VMs are cheaper to try one by one."""


@attrs.define(eq=False)
class _Cursor:
    line: Line
    records: Sequence[VMRecord]
    index: int = 0
    """The member that is in the order."""
    tried: list[int] = attrs.Factory(lambda: [0])
    """The members that were not skipped."""

    def find(self, wanted: Predicate) -> int:
        """The first member from `index` on that is wanted, as all later ones are; else the last."""
        return bisect.bisect_left(self.records, True, self.index, len(self.records) - 1, key=wanted)

    def stretches(self) -> Iterator[tuple[VMRecord, VMRecord]]:
        """Each member that was tried, with the last that was skipped for it, or else itself."""
        for start, stop in itertools.pairwise([*self.tried, len(self.records)]):
            yield self.records[start], self.records[stop - 1]


class Lines:
    """How far one cycle has got in each line."""

    def __init__(self, snapshot: Snapshot, due: dict[str, VMRecord]) -> None:
        """`due` holds the VMs that are yet to be placed. Members are added as they are drawn."""
        self._snapshot = snapshot
        self._due = due
        self._cursors = {vm: _Cursor(*copy) for vm, copy in snapshot.work.lines.items()}
        """By each member that has been in the order."""
        self._skippable: set[_Cursor] = set()
        """The lines of which a member was left waiting since the last decision."""
        self._singles: list[VMRecord] = []
        """The VMs that were left waiting, and are in no line."""

    def __bool__(self) -> bool:
        return bool(self._cursors)

    def left_waiting(self, record: VMRecord) -> None:
        """Note that a VM was tried, and that this changed nothing."""
        if cursor := self._cursors.get(record.vm.id):
            self._skippable.add(cursor)
        else:
            self._singles.append(record)

    def exclude(self, record: VMRecord) -> None:
        """Leave a VM waiting without a turn, and the rest of its line too."""
        del self._due[record.vm.id]
        if record.vm.id not in self._cursors:
            self._singles.append(record)

    def decided(self) -> None:
        """Note that the cycle has decided something, so each line must be tried again."""
        self._skippable.clear()

    def may_skip(self, record: VMRecord) -> bool:
        return self._cursors.get(record.vm.id) in self._skippable

    def find(self, record: VMRecord, wanted: Predicate) -> VMRecord:
        """The first VM from `record` on in its line that is wanted, or else the last."""
        cursor = self._cursors[record.vm.id]
        return cursor.records[cursor.find(wanted)]

    def split(self, first: VMRecord, wanted: Predicate) -> list[VMRecord]:
        """Divide a line before its first member that is wanted. Returns each part's first VM."""
        cursor = self._cursors.get(first.vm.id)
        if cursor is None or wanted(first) or not wanted(cursor.records[-1]):
            return [first]
        index, records = cursor.find(wanted), cursor.records
        cursor.records = records[:index]
        return [first, self._move(_Cursor(cursor.line, records[index:]), 0)]

    def draw(self, record: VMRecord) -> VMRecord | None:
        """Note that a VM has its turn. Returns the next of its line, if there is one."""
        if (cursor := self._cursors.get(record.vm.id)) is None:
            return None
        if cursor.index:
            cursor.tried.append(cursor.index)
        last = cursor.index + 1 == len(cursor.records)
        return None if last else self._move(cursor, cursor.index + 1)

    def skip(self, record: VMRecord, passed: Predicate) -> tuple[VMRecord, VMRecord]:
        """Skip the members that are passed. Returns the last of them, and the one after it."""
        cursor = self._cursors[record.vm.id]
        index = cursor.find(lambda member: not passed(member))
        return cursor.records[index - 1], self._move(cursor, index)

    def notes(self, blocked: Iterable[Blocked]) -> Iterator[LinedUp | Blocked]:
        """Form new lines. Then restate `blocked` with stretches of lines in place of members."""
        cursors = list(dict.fromkeys(self._cursors.values()))
        for records in self._new_lines():
            yield LinedUp(line := Line(kind_of(records[0]), records.copy()))
            cursors.append(_Cursor(line, records, tried=list(range(len(records)))))
        if not cursors:
            yield from blocked
            return
        notes = list(blocked)
        note_of = {vm: number for number, note in enumerate(notes) for vm in note.vms}
        stretches: list[list[Stretch]] = [[] for _ in notes]
        for cursor in cursors:
            runs = itertools.groupby(cursor.stretches(), lambda each: note_of.get(each[0].vm.id))
            for number, run in ((number, list(run)) for number, run in runs):
                if number is not None:
                    stretches[number].append(
                        Stretch(cursor.line, run[0][0].order, run[-1][1].order)
                    )
        for note, found in zip(notes, stretches, strict=True):
            yield note._replace(stretches=found)

    def _move(self, cursor: _Cursor, index: int) -> VMRecord:
        cursor.index, record = index, cursor.records[index]
        self._cursors[record.vm.id], self._due[record.vm.id] = cursor, record
        return record

    def _new_lines(self) -> Iterator[list[VMRecord]]:
        snapshot, groups = self._snapshot, dict[Hashable, list[VMRecord]]()
        if (ages := snapshot.work.ages) is None or len(self._singles) < _SHORTEST_LINE:
            return
        for record in sorted(self._singles, key=attrgetter("order")):
            app = snapshot.tenants and snapshot.tenants.of(record)
            in_a_gang = app and app.application.gang
            if may_join_a_line(record) and snapshot.plain(record) and not in_a_gang:
                group = groups.setdefault((kind_of(record), ages.cohort(record)), [])
                if not group or may_follow(group[-1], record):
                    group.append(record)
        yield from (group for group in groups.values() if len(group) >= _SHORTEST_LINE)


class Turns:
    """Some waiting VMs in order, such as those of one application."""

    def __init__(self, records: Iterable[VMRecord], key: SortKey, lines: Lines) -> None:
        """`records` are sorted by `key`."""
        self._records = deque(records)
        self._key = key
        self._lines = lines

    def __iter__(self) -> Iterator[VMRecord]:
        """Give each VM its turn, unless it can be skipped."""
        while self._records:
            self.skip(lambda _: True)
            yield self.pop()

    @property
    def first(self) -> VMRecord | None:
        return self._records[0] if self._records else None

    def pop(self) -> VMRecord:
        record = self._records.popleft()
        if (following := self._lines.draw(record)) is not None:
            bisect.insort(self._records, following, key=self._key)
        return record

    def next_to_try(self, preceded: Predicate = lambda _: False) -> VMRecord:
        """The first VM that cannot be skipped, or that is preceded by one from elsewhere."""
        stop, key, lines = None, self._key, self._lines
        for record in self._records:
            if stop is not None and key(stop) < key(record):
                break
            if not lines.may_skip(record):
                return record
            found = lines.find(record, preceded)
            stop = found if stop is None else min(stop, found, key=key)
        assert stop is not None
        return stop

    def skip(self, in_time: Predicate, stop: VMRecord | None = None) -> list[VMRecord]:
        """Skip VMs while they are `in_time`, up to `stop` or else up to `next_to_try`.

        Returns the last that was skipped of each line.
        """
        records, key = self._records, self._key
        if not (records and self._lines.may_skip(records[0])):
            return []
        limit, skipped = key(stop or self.next_to_try()), []

        def passed(record: VMRecord) -> bool:
            return key(record) < limit and in_time(record)

        while passed(records[0]):
            last, following = self._lines.skip(records.popleft(), passed)
            skipped.append(last)
            bisect.insort(records, following, key=key)
        return skipped
