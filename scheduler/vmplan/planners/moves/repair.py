"""Moves for VMs that break a hard rule where they are, and notes of every breach."""

import heapq
from collections.abc import Iterator

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.affinity import Beside, KeepTogether
from vmplan.cluster.rules.rule import Check, EasedBy, Moment
from vmplan.plan.action import Cause
from vmplan.planners.moves.groups import move_group
from vmplan.planners.moves.search import MigrationSearch
from vmplan.planners.proposal import Breach, Migration, Proposal, migrate
from vmplan.planners.snapshot import Snapshot


def repairs(snapshot: Snapshot, search: MigrationSearch) -> Iterator[Proposal | Breach]:
    """Check the VMs that the cycle is to recheck. Of two rivals, the newer one leaves."""
    seen = {vm for vm in snapshot.work.to_recheck if vm in snapshot.vms}
    queue = sorted((-snapshot.vms[vm].order, vm) for vm in seen)
    while queue:
        entry = heapq.heappop(queue)
        record = snapshot.vms[entry[1]]
        if record.home is None or record.vm.id in snapshot.busy:
            continue
        broken = list(snapshot.broken(record, record.home, Moment.STAY))
        # A rival breaks the rule too, so both are taken in order of age.
        rivals = {b.rival for c, b in broken if c.eased_by is EasedBy.DEPARTURE and b.rival} - seen
        if rivals:
            seen |= rivals
            for other in entry, *((-snapshot.vms[vm].order, vm) for vm in rivals):
                heapq.heappush(queue, other)
            continue
        if not broken:
            if record.breach:
                yield Breach(record, "")
            continue
        check, blame = max(broken, key=lambda found: found[0].hard)
        text = blame.text if check.hard else f"{blame.text} (soft)"
        if text != record.breach:
            yield Breach(record, text)
        if check.hard and (moves := _moves_for(snapshot, search, record, check)):
            yield migrate(Cause.REPAIR, moves)


def _moves_for(
    snapshot: Snapshot, search: MigrationSearch, record: VMRecord, broken: Check
) -> list[Migration] | None:
    if isinstance(broken.rule, Beside):
        return search.move(record) or search.unite(record)
    if not isinstance(broken.rule, KeepTogether):
        return search.move(record)
    # A member never leaves others behind, so all that are in the wrong place move at once.
    members = move_group(snapshot, record, wide=True)
    found = search.relocate([members]) if search.movable(members) else None
    return found[0] if found else search.unite(record)
