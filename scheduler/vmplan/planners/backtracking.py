"""A depth-first search for a host for each of several VMs, on a snapshot's undo log."""

from collections.abc import Callable, Iterator, Sequence

from vmplan.cluster.record import VMRecord
from vmplan.planners.snapshot import Snapshot


def backtrack(
    snapshot: Snapshot,
    records: Sequence[VMRecord],
    options: Callable[[Sequence[int]], Iterator[int]],
    may_retreat: Callable[[], bool],
) -> list[int] | None:
    """A row for each VM, booked in the snapshot. Call it inside a trial.

    `options` takes the rows chosen so far, and yields those to try for the next VM.
    `may_retreat` is asked each time that a choice has to be taken back.
    """
    rows: list[int] = []
    stack: list[tuple[int, Iterator[int]]] = []
    while len(rows) < len(records):
        if len(stack) == len(rows):
            stack.append((snapshot.mark(), options(rows)))
        snapshot.rewind(stack[-1][0])
        if (row := next(stack[-1][1], None)) is not None:
            snapshot.arrive(records[len(rows)], row)
            rows.append(row)
        elif rows and may_retreat():
            del stack[-1], rows[-1]
        else:
            return None
    return rows
