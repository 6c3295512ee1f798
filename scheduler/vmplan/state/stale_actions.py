"""The open actions that a change of a host's status makes pointless, and their cancellation."""

from vmplan.cluster.record import ARRIVALS
from vmplan.cluster.rules.terms import ties
from vmplan.plan.action import CALLS, Action, Cause
from vmplan.plan.plans import PlanState
from vmplan.plan.states import UNSENT
from vmplan.state.state import State


def cancel_arrivals(state: State, host: str, now: float) -> None:
    """Cancel the unsent arrivals at an unschedulable host, so that they need not await a slot."""
    book = state.inventory.hosts[host]
    why = f"stale: {host} is {book.status.unschedulable}"
    for record in state.ledger.on_host(host):
        if record.action.host == host and record.action.operation in ARRIVALS:
            state.ledger.cancel(record.action.id, now, why)


def follow_reachability(state: State, host: str, unreachable: bool, now: float) -> None:
    """Hold or release a host's actions, as it becomes unreachable or reachable.

    If it is unreachable, cancel the unsent moves off it and the prefetches that vmplan planned by
    itself. They could not be sent, and the moves would only keep their claims.
    """
    state.ledger.set_unreachable(host, unreachable)
    if unreachable:
        why = f"stale: {host} is {state.inventory.hosts[host].status.out_of_reach}"
        for record in state.ledger.on_host(host):
            action = record.action
            ours = action.cause not in (Cause.SUBMIT, Cause.ANNOUNCE, *CALLS)
            if ours and (action.source == host or action.is_prefetch):
                state.ledger.cancel(action.id, now, why)


def needless_drain_moves(state: State) -> list[Action]:
    """The unsent drain moves that no drain needs any more, such as those that only made room.

    A move is needed if it leaves a draining host, or follows a VM that its own VM must stay with.
    Another drain that relied on one of these moves plans it again.
    """
    inventory, hosts = state.inventory, state.inventory.columns()
    moves = {
        r.action.vm: r.action
        for r in state.ledger.records.values()
        if r.state in UNSENT
        and r.action.source is not None
        and r.action.source not in inventory.draining
        and r.action.cause is Cause.DRAIN
    }

    def follows(action: Action) -> bool:
        return any(
            hosts.places(by)[hosts.rows[end]] != hosts.places(by)[hosts.rows[action.source or ""]]
            for other, by in ties(inventory.vms[action.vm].vm, inventory.affinity)
            if other not in moves
            for end in inventory.affinity.routes[other].final
        )

    while needed := [vm for vm, action in moves.items() if follows(action)]:
        for vm in needed:
            del moves[vm]
    return list(moves.values())


def cancel_unapproved(state: State, host: str, now: float) -> None:
    """Cancel the unapproved plans that touch a host. They are stale, and keep its VMs busy."""
    why = f"{host} is {state.inventory.hosts[host].status.unschedulable}"
    for plan_id in sorted({record.plan for record in state.ledger.on_host(host)}):
        plan = state.ledger.plans.records[plan_id]
        if plan.state is PlanState.PROPOSED:
            state.ledger.cancel_plan(plan, now, why)
