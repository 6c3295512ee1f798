"""The console's commands on plans and actions."""

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Action, Outcome
from vmplan.plan.plans import PlanState
from vmplan.plan.states import TIMEOUT, UNSETTLED
from vmplan.plan.submission import Plan
from vmplan.state.commands.arguments import Answer, Arguments, Command
from vmplan.state.persistence.rows import shown_fields
from vmplan.state.state import State
from vmplan.values import some


def _apply(state: State, now: float, arguments: Arguments) -> Answer:
    actions = arguments.each("actions", lambda fields: Action(**fields))
    plan = Plan(actions, optimizes=arguments["optimizes"])
    receipt = state.hand_in(plan, now, rebalancing=bool(arguments.get("rebalancing")))
    ids = [action.id for action in receipt.accepted]
    message = f"{len(ids)} accepted, {len(receipt.refused)} refused"
    if receipt.plan is not None:
        message += f"; {some(f'#{i}' for i in ids)} joined plan {receipt.plan}"
        if state.ledger.plans.records[receipt.plan].state is PlanState.PROPOSED:
            message += f", which waits for `vmplan approve {receipt.plan}`"
    return {
        "ok": not receipt.refused,
        "message": message,
        "plan": receipt.plan,
        "accepted": ids,
        "refused": [shown_fields(refusal) for refusal in receipt.refused],
    }


def _cluster(state: State, arguments: Arguments) -> str | None:
    if arguments["cluster"] is None:
        return None
    cluster = values.name(arguments["cluster"], "cluster")
    if cluster not in (known := state.clusters()):
        listed = some(sorted(known), 10) or "none"
        raise InputError(f"unknown cluster {cluster!r}; known clusters: {listed}")
    return cluster


def _pause(state: State, now: float, arguments: Arguments) -> Answer:
    state.pause(cluster := _cluster(state, arguments))
    where = f" in cluster {cluster}" if cluster else ""
    return {"ok": True, "message": f"dispatch is paused{where}; actions in flight go on"}


def _resume(state: State, now: float, arguments: Arguments) -> Answer:
    state.resume(cluster := _cluster(state, arguments))
    if state.ledger.paused:
        return {"ok": False, "message": "all dispatch is paused; resume without naming a cluster"}
    return {"ok": True, "message": "dispatch goes on" + (f" in cluster {cluster}" * bool(cluster))}


def _cancel(state: State, now: float, arguments: Arguments) -> Answer:
    if cancelled := state.cancel(action_id := arguments.id("action"), now):
        return _cancelled(cancelled)
    return {
        "ok": False,
        "message": f"only an unsent action can be cancelled; {_of(state, action_id)}",
    }


def _cancel_plan(state: State, now: float, arguments: Arguments) -> Answer:
    if cancelled := state.cancel_plan(plan_id := arguments.id("plan"), now):
        return _cancelled(cancelled)
    return {"ok": False, "message": f"plan {plan_id} has no unsent actions"}


def _cancelled(ids: list[int]) -> Answer:
    return {"ok": True, "message": f"cancelled {some(f'#{i}' for i in ids)}", "cancelled": ids}


def _approve(state: State, now: float, arguments: Arguments) -> Answer:
    if state.approve(plan_id := arguments.id("plan"), now):
        return {"ok": True, "message": f"plan {plan_id} is approved"}
    plan = state.ledger.plans.records.get(plan_id)
    found = f"its state is {plan.state}" if plan else "it ended long ago"
    return {"ok": False, "message": f"plan {plan_id} awaits no approval: {found}"}


def _resolve(state: State, now: float, arguments: Arguments) -> Answer:
    state.check_action(action_id := arguments.id("action"))
    outcome = values.member(Outcome, arguments["outcome"], "outcome")
    if outcome not in (Outcome.DONE, Outcome.FAILED):
        raise InputError(f"outcome must be done or failed, not {outcome}")
    record = state.ledger.records.get(action_id)
    if record is None or record.state not in UNSETTLED:
        why = f"only an action that was sent and has no result can be; {_of(state, action_id)}"
        return {"ok": False, "message": f"not resolved: {why}"}
    state.ledger.report(action_id, outcome, now, "resolved by an operator")
    return {"ok": True, "message": f"{record.action} is resolved as {outcome}"}


def _of(state: State, action_id: int) -> str:
    record = state.ledger.records.get(action_id) or state.ledger.recent.get(action_id)
    if record is None:
        return f"#{action_id} ended long ago"
    hint = "; use resolve" if record.state is TIMEOUT else ""
    return f"the state of {record.action} is {record.state}{hint}"


COMMANDS: dict[str, Command] = {
    "apply": _apply,
    "pause": _pause,
    "resume": _resume,
    "cancel": _cancel,
    "cancel_plan": _cancel_plan,
    "approve": _approve,
    "resolve": _resolve,
}
