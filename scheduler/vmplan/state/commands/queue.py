"""What an operator can ask of the owner from another process, through the command table.

A command is answered in the transaction that holds its effects, so it runs exactly once. While no
owner runs, the console tries each on its own copy of the state first, to catch mistakes.
"""

import json
from typing import Any

from vmplan import values
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Action
from vmplan.plan.submission import Plan
from vmplan.state.commands import hosts, plans, tenants, vms  # noqa: F401
from vmplan.state.commands.base import Answer as Answer
from vmplan.state.commands.base import ConsoleCommand
from vmplan.state.persistence.codec import decode
from vmplan.state.persistence.rows import dump, shown_fields
from vmplan.state.persistence.tables import Row
from vmplan.state.state import State

WITHDRAW = "withdraw"
"""The command that undoes those queued before it. As a command it cannot race with the owner."""


def plan_arguments(plan: Plan) -> dict[str, Any]:
    return {"actions": list(map(fields_of, plan.actions)), "optimizes": plan.optimizes}


def fields_of(given: Action | VM) -> dict[str, Any]:
    """As an argument. `data` is there only if it is set, so an owner that has none can obey."""
    fields = shown_fields(given)
    if given.data is not None:
        fields["data"] = given.data
    return fields


def execute(state: State, now: float, kind: str, arguments: dict[str, Any]) -> Answer:
    """Run one command. Bad input raises `InputError`."""
    if kind == WITHDRAW:
        return {"ok": True, "message": "the queued commands are withdrawn"}
    if kind not in ConsoleCommand.by_kind:
        raise InputError(f"this version has no command {values.shown(kind)}")
    if ConsoleCommand.by_kind[kind].needs_controller and not state.places:
        raise InputError(f"{kind} needs a Controller; an Executor knows no hosts or VMs")
    if kind == "apply":
        plan = {key: value for key, value in arguments.items() if key != "rebalancing"}
        arguments = {"plan": plan, "rebalancing": arguments.get("rebalancing", False)}
    command = decode(arguments, ConsoleCommand.by_kind[kind])
    command.check_names(state)
    return command.answer(state, command.run(state, now))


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


def size(pending: list[Row]) -> int:
    """About how many things some commands name."""
    return sum(len(row[2]) for row in pending) // 100


def waiting(pending: list[Row]) -> list[str]:
    """The commands that are going to run, each in a few words."""
    return [_brief(row[1], row[2]) for row in pending[_withdrawn(pending) :] if row[1] != WITHDRAW]


def _brief(kind: str, text: str) -> str:
    try:
        given = [item for item in _parse(text).items() if item[1] not in (None, False)]
    except InputError:
        given = []
    words = (f"({len(v)} {key})" if isinstance(v, list) else str(v) for key, v in given)
    return values.remark(" ".join([kind, *words]))


def _withdrawn(pending: list[Row]) -> int:
    return max((index for index, row in enumerate(pending) if row[1] == WITHDRAW), default=0)


def _parse(text: str) -> dict[str, Any]:
    try:
        return values.instance(json.loads(text), dict, "they")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"the command's arguments cannot be read: {error}") from None
