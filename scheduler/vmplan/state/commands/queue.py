"""The owner's end of the commands table, through which the console sends it commands.

A command is answered in the transaction that holds its effects, so it runs exactly once.
"""

import contextlib
from typing import Any, NamedTuple

import attrs

from vmplan import values
from vmplan.errors import InputError, at
from vmplan.state.commands import (  # noqa: F401 (for `by_kind`)
    amendments,
    hosts,
    images,
    moves,
    operations,
    plans,
    retries,
    tenants,
    vms,
)
from vmplan.state.commands.base import Answer, ConsoleCommand, done, not_done
from vmplan.state.persistence.command_rows import (
    LIFETIME,
    WITHDRAW,
    count_withdrawn,
    expires_at,
    parse_arguments,
    summary,
)
from vmplan.state.persistence.rows import dump
from vmplan.state.persistence.tables import Row
from vmplan.state.state import State

_CHARACTERS_PER_ITEM = 100


class _Gap(NamedTuple):
    """An expired command. Until it expired, consoles predicted IDs as if it were going to run."""

    expired_at: float
    next_action: int
    next_plan: int


@attrs.frozen
class WithdrawQueued(ConsoleCommand[None]):
    """Makes `run_pending` skip the commands before it. Deleting them would race with the owner."""

    kind = WITHDRAW
    needs_controller = False

    def run(self, state: State, now: float) -> None:
        pass

    def answer(self, state: State, result: None) -> Answer:
        return done("the queued commands are withdrawn")


def run_for_console(command: ConsoleCommand[Any], state: State, now: float) -> Answer:
    """Run a command as an operator's, and return its answer. Bad input raises `InputError`."""
    if command.needs_controller and not state.places:
        raise InputError(f"{command.kind} needs a Controller; an Executor knows no hosts or VMs")
    command.check_names(state)
    return command.answer(state, command.run(state, now))


def run_pending(state: State, now: float, pending: list[Row]) -> list[str]:
    """Run the commands that wait in the table, and leave their answers for the next commit.

    Returns a line for each command that is dropped because it, or one before it, has expired.
    """
    withdrawn, gaps, dropped = count_withdrawn(pending), list[_Gap](), []
    for index, row in enumerate(pending):
        command_id, kind, arguments, queued_at, _ = row
        try:
            if index < withdrawn:
                answer = not_done("the command was withdrawn before it ran")
            elif why := _why_dropped(state, row, now, gaps):
                dropped.append(f"the queued command `{summary(row)}` is dropped: {why}")
                answer = {**not_done(dropped[-1]), "expired": True}
            else:
                answer = run_for_console(_decode(kind, arguments), state, now)
        except InputError as error:
            answer = {"ok": False, "error": str(error)}
        state.answered.append((command_id, kind, "{}", queued_at, dump(answer)))
    return dropped


def _why_dropped(state: State, row: Row, now: float, gaps: list[_Gap]) -> str:
    """Why a command is dropped; empty if it is to run. An expired one is added to `gaps`."""
    _, kind, arguments, queued_at, _ = row
    if (end := expires_at(row)) is not None and now > end:
        gaps.append(_Gap(end, state.ledger.next_id, state.ledger.plans.next_id))
        waited, limit = values.span(now - queued_at), values.span(LIFETIME)
        return f"it has expired, having waited {waited}; the limit is {limit}"
    if gap := next((gap for gap in gaps if queued_at <= gap.expired_at), None):
        action, plan = _decode(kind, arguments).highest_ids()
        if action >= gap.next_action or plan >= gap.next_plan:
            return "a command before it has expired, so the ID that it names may now mean another"
    return ""


def pending_size(state: State, pending: list[Row], enough: int) -> int:
    """The commands' total `size`, or an estimate above `enough` if decoding them is much work."""
    estimate = sum(len(arguments) for _, _, arguments, *_ in pending) // _CHARACTERS_PER_ITEM
    if estimate > enough:
        return estimate
    size = 0
    for _, kind, arguments, *_ in pending:
        with contextlib.suppress(InputError):  # `run_pending` answers with the error.
            size += _decode(kind, arguments).size(state)
    return size


def _decode(kind: str, text: str) -> ConsoleCommand[Any]:
    arguments = parse_arguments(text)
    if kind not in ConsoleCommand.by_kind:
        raise InputError(f"this version has no command {values.shown(kind)}")
    with at(f"the command {kind} cannot be read"):
        return ConsoleCommand.by_kind[kind].from_arguments(arguments)
