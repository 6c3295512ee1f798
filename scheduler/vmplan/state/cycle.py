"""The start of a cycle: what it is to look at, and the snapshot that it plans on."""

import math

from vmplan.cluster.demand import Wanted
from vmplan.cluster.lines import Ages, Line, LineCopy
from vmplan.cluster.rules.rule import Moment
from vmplan.collector import untrack
from vmplan.plan.action import Operation
from vmplan.planners.snapshot import Snapshot, Work
from vmplan.state import unsent_deploys
from vmplan.state.batch import follow_up
from vmplan.state.outlook import outlook
from vmplan.state.stalls import stalls
from vmplan.state.state import State

_RECHECKED_INLINE = 16
"""Up to this many VMs are rechecked inline, to avoid building a snapshot."""


def begin_cycle(state: State, now: float) -> Snapshot | None:
    """A snapshot for the planner. None if there is nothing to decide."""
    inventory, wakeups, backlog = state.inventory, state.wakeups, state.inventory.backlog
    follow_up(state, now)
    state.progress.settle(now)
    events = wakeups.begin_cycle(now)
    reserving = {vm: inventory.vms[vm] for vm in sorted(inventory.reserving)}
    backlog.begin_cycle(events, reserving, inventory.columns, now)
    backlog.single_out_all(inventory.affinity.terms.keys())  # Others' rules have come to name them.
    backlog.unblock_followers(reserving, inventory.waiting_followers)
    backlog.join_lines(ages := _ages(state, now), inventory.rules().plain)
    inventory.unseen.clear()
    if not backlog.any_blocked and (events or not inventory.in_breach):
        wakeups.retry_at = math.inf  # This cycle leaves nothing out, so the time starts anew.
    to_recheck = _to_recheck(state, with_breaches=bool(events))
    stalled = stalls(state, now)
    deploys = unsent_deploys.take(state, stalled, events, now)
    wanted = _wanted_images(state, now)
    blocked = [vm for vm in reserving if vm not in backlog.active]
    waiting = [*backlog.active, *blocked] if Operation.DEPLOY in state.ledger.operations else []
    to_place = waiting or state.tenants.unplaced_gangs
    if not (to_place or to_recheck or deploys or wanted or state.evacuating):
        return None
    lines = (entry for entry in waiting if isinstance(entry, Line))
    work = Work(
        waiting=untrack(
            [inventory.vms[e] if isinstance(e, str) else e.records[0] for e in waiting]
        ),
        lines={line.records[0].vm.id: LineCopy(line, line.records.copy()) for line in lines},
        ages=ages,
        blocked_reservers=set(blocked),
        to_recheck=to_recheck,
        stuck_hosts=stalled.stuck,
        overdue_hosts=stalled.overdue,
        unsent=deploys,
        outlook=outlook(state, now),
        wanted=wanted,
        may_search=now >= wakeups.search_at,
        preempt_at=wakeups.preempt_at,
        survey_at=wakeups.survey_at,
        roster=state.roster if state.settings.headroom else None,
        refusals=state.refusals,
    )
    state.spare_room.begin_cycle()
    return Snapshot(inventory, state.ledger, state.tenants, work)


def _ages(state: State, now: float) -> Ages | None:
    if not state.planner.takes_lines:
        return None
    reserve_after = state.planner.tuning.reserve_after
    return Ages(now, max(reserve_after, state.tenants.tree.longest_preempt_after))


def _wanted_images(state: State, now: float) -> list[Wanted]:
    demand = state.images.demand
    changed, demand.changed = demand.changed, False
    fetches = changed and Operation.PREFETCH in state.ledger.operations
    return demand.worth_fetching(now) if fetches else []


def _to_recheck(state: State, *, with_breaches: bool) -> list[str]:
    """Take the VMs that may break a rule. Known breaches count only if something has happened."""
    inventory = state.inventory
    vms, inventory.to_recheck = inventory.to_recheck, set()
    if with_breaches:
        vms |= inventory.in_breach
    if len(vms) <= _RECHECKED_INLINE:
        vms = {vm for vm in vms if _in_breach(state, vm)}
    return sorted(vms)


def _in_breach(state: State, vm: str) -> bool:
    """Whether a VM breaks a rule where it is, or is on record as breaking one."""
    record = state.inventory.vms.get(vm)
    if record is None or record.home is None:
        return False
    broken = state.inventory.rules().broken(record, record.home, Moment.STAY)
    return bool(record.breach or next(broken, None))
