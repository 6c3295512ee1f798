"""What an operator can ask of the owner from another process, through the command table.

A command is answered in the transaction that holds its effects, so it runs exactly once. While no
owner runs, the console tries each on its own copy of the state first, to catch mistakes.
"""

import json
from collections.abc import Callable
from typing import Any

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Action, Outcome
from vmplan.plan.plans import PlanState
from vmplan.plan.states import TIMEOUT, UNSETTLED
from vmplan.plan.submission import Plan
from vmplan.state.explain import some
from vmplan.state.rows import dump
from vmplan.state.state import State
from vmplan.state.tables import Row

WITHDRAW = "withdraw"
"""The command that undoes those queued before it. As a command it cannot race with the owner."""

Answer = dict[str, Any]
"""`message` for the operator, `ok` false if not all was done, and `error` for bad input."""


def plan_arguments(plan: Plan) -> dict[str, Any]:
    return {"actions": [attrs.asdict(a) for a in plan.actions], "optimizes": plan.optimizes}


def execute(state: State, now: float, kind: str, arguments: dict[str, Any]) -> Answer:
    """Run one command. Bad input raises `InputError`."""
    if kind not in _COMMANDS:
        raise InputError(f"this version has no command {values.shown(kind)}")
    return _COMMANDS[kind](state, now, _Arguments(arguments))


def consume(state: State, now: float, pending: list[Row]) -> None:
    """Run the commands that wait in the table."""
    withdrawn = _withdrawn(pending)
    for index, (command_id, kind, arguments, queued_at, _) in enumerate(pending):
        try:
            if index < withdrawn:
                answer = {"ok": False, "message": "the command was withdrawn before it ran"}
            else:
                answer = execute(state, now, kind, _parse(arguments))
        except InputError as error:
            answer = {"ok": False, "error": str(error)}
        state.answered.append((command_id, kind, "{}", queued_at, dump(answer)))


def waiting(pending: list[Row]) -> list[str]:
    """The commands that are going to run, each in a few words."""
    return [_brief(row[1], row[2]) for row in pending[_withdrawn(pending) :] if row[1] != WITHDRAW]


def _brief(kind: str, text: str) -> str:
    try:
        given = [value for value in _parse(text).values() if value is not None]
    except InputError:
        given = []
    words = (f"({len(v)} actions)" if isinstance(v, list) else str(v) for v in given)
    return values.remark(" ".join([kind, *words]))


def _withdrawn(pending: list[Row]) -> int:
    return max((index for index, row in enumerate(pending) if row[1] == WITHDRAW), default=0)


def _parse(text: str) -> dict[str, Any]:
    try:
        return values.instance(json.loads(text), dict, "they")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the command's arguments cannot be read: {error}") from None


class _Arguments(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise InputError(f"the command lacks its argument {key!r}")

    def id(self, key: str) -> int:
        return values.integer(self[key], key)


def _apply(state: State, now: float, arguments: _Arguments) -> Answer:
    try:
        actions = [Action(**fields) for fields in arguments["actions"]]
    except TypeError as error:
        raise InputError(f"the plan cannot be read: {error}") from None
    receipt = state.submit(Plan(actions, optimizes=arguments["optimizes"]), now)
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
        "refused": [attrs.asdict(refusal) for refusal in receipt.refused],
    }


def _cluster(state: State, arguments: _Arguments) -> str | None:
    if arguments["cluster"] is None:
        return None
    cluster = values.name(arguments["cluster"], "cluster")
    if cluster not in (known := state.clusters()):
        listed = some(sorted(known), 10) or "none"
        raise InputError(f"unknown cluster {cluster!r}; known clusters: {listed}")
    return cluster


def _pause(state: State, now: float, arguments: _Arguments) -> Answer:
    state.pause(cluster := _cluster(state, arguments))
    where = f" in cluster {cluster}" if cluster else ""
    return {"ok": True, "message": f"dispatch is paused{where}; actions in flight go on"}


def _resume(state: State, now: float, arguments: _Arguments) -> Answer:
    state.resume(cluster := _cluster(state, arguments))
    if state.ledger.paused:
        return {"ok": False, "message": "all dispatch is paused; resume without naming a cluster"}
    return {"ok": True, "message": "dispatch goes on" + (f" in cluster {cluster}" * bool(cluster))}


def _cancel(state: State, now: float, arguments: _Arguments) -> Answer:
    if cancelled := state.cancel(action_id := arguments.id("action"), now):
        return _cancelled(cancelled)
    return {
        "ok": False,
        "message": f"only an unsent action can be cancelled; {_of(state, action_id)}",
    }


def _cancel_plan(state: State, now: float, arguments: _Arguments) -> Answer:
    if cancelled := state.cancel_plan(plan_id := arguments.id("plan"), now):
        return _cancelled(cancelled)
    return {"ok": False, "message": f"plan {plan_id} has no unsent actions"}


def _cancelled(ids: list[int]) -> Answer:
    return {"ok": True, "message": f"cancelled {some(f'#{i}' for i in ids)}", "cancelled": ids}


def _approve(state: State, now: float, arguments: _Arguments) -> Answer:
    if state.approve(plan_id := arguments.id("plan"), now):
        return {"ok": True, "message": f"plan {plan_id} is approved"}
    plan = state.ledger.plans.records.get(plan_id)
    found = f"its state is {plan.state}" if plan else "it ended long ago"
    return {"ok": False, "message": f"plan {plan_id} awaits no approval: {found}"}


def _resolve(state: State, now: float, arguments: _Arguments) -> Answer:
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


_COMMANDS: dict[str, Callable[[State, float, _Arguments], Answer]] = {
    "apply": _apply,
    "pause": _pause,
    "resume": _resume,
    "cancel": _cancel,
    "cancel_plan": _cancel_plan,
    "approve": _approve,
    "resolve": _resolve,
    WITHDRAW: lambda *_: {"ok": True, "message": "the queued commands are withdrawn"},
}
