"""Moves of VMs that may not stay: those on drained hosts, and those that break a hard rule.

A drain first moves each VM by the policy. If that leaves one behind, it searches for an assignment
of them all, and then lets bystanders make way. What cannot move stays, and runs on.
"""

from collections.abc import Callable, Iterator

from vmplan.cluster.record import Errand
from vmplan.cluster.rules import RIVALRIES, Moment
from vmplan.cluster.view import View
from vmplan.planners.choice import Choice, Move
from vmplan.planners.moves import Mover, convoy

_DEPTH = 2


def drains(view: View, mover: Mover) -> Iterator[Choice]:
    evacuees = [r for host in view.draining for r in view.residents(host) if mover.movable([r])]
    wanted = {record.vm.id for record in evacuees}
    largest = {name: max(1, column.max(initial=0)) for name, column in view.hosts.usable.items()}
    evacuees.sort(key=lambda r: (-max(n / largest.get(k, 1) for k, n in r.shape), r.order))

    def each(tight: bool, depth: int) -> list[list[Move]]:
        pending = (record for record in evacuees if record.vm.id not in view.busy)
        found = (mover.move(record, wanted, tight=tight, depth=depth) for record in pending)
        return [moves for moves in found if moves]

    def all_at_once() -> list[list[Move]]:
        convoys, seen = [], set[str]()
        for record in evacuees:
            if record.vm.id not in seen:
                members = convoy(view, record, wanted)
                seen.update(member.vm.id for member in members)
                with view.trial():
                    if mover.movable(members) and mover.relocate([members]):
                        convoys.append(members)
        spared, view.effort = view.effort // 2, view.effort - view.effort // 2
        found = mover.relocate(convoys, tight=True) or []
        view.effort += spared
        return found + each(False, _DEPTH)

    ways: list[Callable[[], list[list[Move]]]] = [
        lambda: each(False, 0),
        all_at_once,
        lambda: each(True, _DEPTH),
    ]
    best: list[list[Move]] = []
    most = 0
    for way in ways:
        with view.trial():
            found = way()
            moved = len(wanted & view.busy)
        if moved > most:
            best, most = found, moved
        if most == len(wanted) or view.effort <= 0:
            break
    for moves in best:
        for move in moves:
            view.arrive(move.record, view.hosts.rows[move.host or ""])
        yield Choice(moves[0].record, moves=tuple(moves), errand=Errand.DRAIN)


def mending(view: View, mover: Mover) -> Iterator[Choice]:
    """Note each doubted VM's breach, and move it if the rule is hard. The newest leaves first."""
    queue = sorted((view.vms[vm] for vm in view.doubted if vm in view.vms), key=lambda r: r.order)
    seen = set(view.doubted)
    while queue:
        record = queue.pop()
        if record.home is None or record.vm.id in view.busy:
            continue
        broken = sorted(view.broken(record, record.home, Moment.STAY), key=lambda b: not b[0].hard)
        breach = broken[0][1].text + " (soft)" * (not broken[0][0].hard) if broken else ""
        if breach != record.breach:
            yield Choice(record, note={"breach": breach})
        if not broken or not broken[0][0].hard:
            continue
        check, blame = broken[0]
        if moves := mover.move(record):
            yield Choice(record, moves=tuple(moves), errand=Errand.MEND)
        elif check.kind in RIVALRIES and blame.rival and blame.rival not in seen:
            seen.add(blame.rival)
            queue.append(view.vms[blame.rival])
