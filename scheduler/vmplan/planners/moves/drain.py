"""Moves of VMs that may not stay: those on drained hosts, and those that break a hard rule.

A drain first moves each VM by the policy. If that leaves one behind, it searches for an assignment
of them all, then lets bystanders make way for each, and last for all at once. It takes the way that
moves the most. What cannot move stays, and runs on.
"""

import heapq
from collections.abc import Callable, Iterator

from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.rules.ruleset import RIVALRIES
from vmplan.cluster.snapshot import Snapshot
from vmplan.planners.moves.reshuffle import reshuffle
from vmplan.planners.moves.search import MigrationSearch, MoveGroup, move_group
from vmplan.planners.proposal import Choice, Move
from vmplan.values import some

_DEPTH = 2


def drains(snapshot: Snapshot, search: MigrationSearch) -> Iterator[Choice]:
    evacuees = [
        r for host in snapshot.draining for r in snapshot.residents(host) if search.movable([r])
    ]
    wanted = {record.vm.id for record in evacuees}
    largest = {
        name: max(1, column.max(initial=0)) for name, column in snapshot.hosts.usable.items()
    }
    evacuees.sort(key=lambda r: (-max(n / largest.get(k, 1) for k, n in r.shape), r.order))

    def each(tight: bool, depth: int) -> list[list[Move]]:
        pending = (record for record in evacuees if record.vm.id not in snapshot.busy)
        found = (search.move(record, wanted, tight=tight, depth=depth) for record in pending)
        return [moves for moves in found if moves]

    def groups(hopeful: Callable[[MoveGroup], object]) -> list[MoveGroup]:
        found: list[MoveGroup] = []
        seen = set[str]()
        for record in evacuees:
            if record.vm.id not in seen:
                members = move_group(snapshot, record, wanted)
                with snapshot.trial():
                    snapshot.lift(members)
                    apart = seen.isdisjoint(member.vm.id for member in members)
                    if apart and search.movable(members) and hopeful(members):
                        found.append(members)
                        seen.update(member.vm.id for member in members)
        return found

    def all_at_once() -> list[list[Move]]:
        able = groups(lambda members: search.relocate([members]))
        spared, snapshot.effort = snapshot.effort // 2, snapshot.effort - snapshot.effort // 2
        found = search.relocate(able, tight=True) or []
        snapshot.effort += spared
        return found + each(False, _DEPTH)

    def after_others() -> list[list[Move]]:
        able = groups(lambda members: all(search.prospects(m).any() for m in members))
        better = sum(m.vm.id in wanted for members in able for m in members) > most
        return [moves] if better and (moves := reshuffle(snapshot, search, able)) else []

    ways: list[Callable[[], list[list[Move]]]] = [
        lambda: each(False, 0),
        all_at_once,
        lambda: each(True, _DEPTH),
        after_others,
    ]
    best: list[list[Move]] = []
    most = 0
    for way in ways:
        with snapshot.trial():
            found = way()
            moved = len(wanted & snapshot.busy)
        if moved > most:
            best, most = found, moved
        if most == len(wanted) or snapshot.effort <= 0:
            break
    for moves in best:
        for move in moves:
            snapshot.arrive(move.record, snapshot.hosts.rows[move.host or ""])
        yield Choice(moves[0].record, moves=tuple(moves), errand=Errand.DRAIN)
    for record in (record for record in evacuees if record.vm.id not in snapshot.busy):
        if (veto := _veto(search, move_group(snapshot, record, wanted))) != record.veto:
            yield Choice(record, note={"veto": veto})


def _veto(search: MigrationSearch, members: MoveGroup) -> str:
    """Why a VM stays, for when no one rule says so. It also shows that a cycle has tried."""
    names = [member.vm.id for member in members]
    company = f" and for {some(names[1:])}, which must move with it" * (len(names) > 1)
    vetoes = (search.vetoes[name] for name in names if name in search.vetoes)
    return next(vetoes, f"no way was found for it{company}")


def repairs(snapshot: Snapshot, search: MigrationSearch) -> Iterator[Choice]:
    """Note each doubted VM's breach, and move it if the rule is hard. The newest leaves first."""
    seen = {vm for vm in snapshot.to_recheck if vm in snapshot.vms}
    queue = sorted((-snapshot.vms[vm].order, vm) for vm in seen)
    while queue:
        record = snapshot.vms[(entry := heapq.heappop(queue))[1]]
        if record.home is None or record.vm.id in snapshot.busy:
            continue
        broken = sorted(
            snapshot.broken(record, record.home, Moment.STAY), key=lambda b: not b[0].hard
        )
        # Its rivals break the rule too, and each has its turn by age, whichever was doubted.
        if rivals := {b.rival for c, b in broken if c.rule.kind in RIVALRIES and b.rival} - seen:
            seen |= rivals
            for other in entry, *((-snapshot.vms[vm].order, vm) for vm in rivals):
                heapq.heappush(queue, other)
            continue
        breach = broken[0][1].text + " (soft)" * (not broken[0][0].hard) if broken else ""
        if breach != record.breach:
            yield Choice(record, note={"breach": breach})
        if not broken or not broken[0][0].hard:
            continue
        if moves := _repair(snapshot, search, record, broken[0][0].rule.kind):
            yield Choice(record, moves=tuple(moves), errand=Errand.MEND)


def _repair(
    snapshot: Snapshot, search: MigrationSearch, record: VMRecord, kind: str
) -> list[Move] | None:
    if kind != "together":
        return search.move(record)
    # Alone, a member could only move about within the place that it shares with other strays.
    members = move_group(snapshot, record, wide=True)
    found = search.relocate([members]) if search.movable(members) else None
    return found[0] if found else None
