"""The `retry` commands. A program's clears failures; an operator's also repeats a start or move."""

import attrs

from vmplan.cluster.record import VMRecord, VMState
from vmplan.errors import InputError
from vmplan.plan.action import CALLS, Action, Cause, Operation
from vmplan.plan.states import ActionRecord
from vmplan.state.chains import chain_to_follow
from vmplan.state.commands.base import Answer, Command, done, lines, not_done
from vmplan.state.commands.dismissals import dismiss
from vmplan.state.commands.moves import Move, planning_size
from vmplan.state.commands.operations import Start
from vmplan.state.commands.vms import KnownVMsCommand, vm_ids
from vmplan.state.queries.failures import failures_of, is_pursued
from vmplan.state.state import State
from vmplan.values import some

_COMMANDS: dict[str, str] = {
    Operation.POWEROFF: "stop",
    Operation.RESUME: "start",
    Operation.REBOOT: "reboot",
    Operation.MIGRATE: "move",
    Operation.RESIZE: "resize",
    Operation.TERMINATE: "release",
}
_HINTS = {
    VMState.OFF: "`vmplan start` starts it",
    VMState.PAUSED: "`vmplan start` wakes it",
    VMState.WAITING: "`vmplan explain` says why",
}


@attrs.frozen
class ForgetFailures(Command[list[str]]):
    """End backoffs and parking, and clear the failures that nothing would try again.

    Returns the VMs that were parked or backing off.
    """

    vms: tuple[str, ...] = attrs.field(converter=vm_ids)

    def run(self, state: State, now: float) -> list[str]:
        retried = []
        for record in filter(None, map(state.inventory.vms.get, self.vms)):
            if _is_held_back(record, now):
                retried.append(record.vm.id)
            state.lifecycle.retry(record, now)
            failures = failures_of(state, record.vm.id)
            dismiss(state, [each for each in failures if not is_pursued(state, each)])
        return retried


@attrs.define
class Retried:
    changed: list[str] = attrs.Factory(list)
    """The VMs for which the command did something."""
    resumed: list[str] = attrs.Factory(list)
    """The VMs that vmplan tries again by itself."""
    answers: list[Answer] = attrs.Factory(list)
    """What became of the other VMs and their failed actions."""


@attrs.frozen
class Retry(KnownVMsCommand[Retried]):
    """Like `ForgetFailures`, but it also repeats a failed start or move.

    It needs no confirmation and never expires, so it repeats nothing that destroys or interrupts.
    """

    kind = "retry"

    def size(self, state: State) -> int:
        results = state.ledger.recent.since_failure
        moves = sum(Operation.MIGRATE in results.get(vm, ()) for vm in self.vms)
        return super().size(state) + moves * planning_size(state)

    def run(self, state: State, now: float) -> Retried:
        retried = Retried()
        for vm in filter(state.inventory.vms.__contains__, self.vms):
            record, failures = state.inventory.vms[vm], failures_of(state, vm)
            dropped = [each for each in failures if not is_pursued(state, each)]
            held_back, busy = _is_held_back(record, now), chain_to_follow(state, vm)
            state.lifecycle.retry(record, now)
            # Do not repeat a start that a later stop was meant to reverse.
            stopped = any(each.action.operation is Operation.POWEROFF for each in dropped)
            answers = [_follow_up(state, each, busy, stopped, now) for each in reversed(dropped)]
            resumed = len(dropped) < len(failures) or (
                held_back and _needs_an_action(state, record)
            )
            if resumed:
                retried.resumed.append(vm)
            elif held_back and not dropped:
                answers.append(done(f"{vm} may be moved again; its failed tries are forgotten"))
            elif not dropped:
                retried.answers.append(done(_nothing_to_retry(record, busy)))
            retried.answers += answers
            if resumed or any(answer["ok"] for answer in answers):
                retried.changed.append(vm)
        return retried

    def answer(self, state: State, retried: Retried) -> Answer:
        told = [f"trying {some(retried.resumed)} again"] if retried.resumed else []
        answers = sorted(retried.answers, key=lambda answer: answer["ok"])
        return {
            "ok": all(answer["ok"] for answer in answers),
            "message": lines([*told, *(answer["message"] for answer in answers)]),
            "changed": retried.changed,
            "accepted": [action for answer in answers for action in answer.get("accepted", ())],
        }


def _is_held_back(record: VMRecord, now: float) -> bool:
    return record.state is VMState.PARKED or bool(record.failures) or record.retry_at > now


def _needs_an_action(state: State, record: VMRecord) -> bool:
    """Whether vmplan has a reason of its own to give a VM an action."""
    if record.released or record.evicting or record.restarting or record.breach:
        return True
    return record.home is None or record.home in state.inventory.draining


def _follow_up(
    state: State, failure: ActionRecord, busy: list[ActionRecord], stopped: bool, now: float
) -> Answer:
    """Repeat a failed action that nothing else would, or else clear its failure."""
    action = failure.action
    command: Move | Start | None = None
    if action.cause is Cause.MOVE:
        command = Move(action.vm, action.host)
    elif action.cause in (Cause.START, Cause.RESTART) and not stopped:
        command = Start([action.vm])
    if command is None:
        dismiss(state, [failure])
        return done(f"{action} is not tried again, and its failure is cleared; {_advice(action)}")
    if busy:
        return done(f"{action} is not tried again while {busy[-1].action} is under way")
    try:
        return command.answer(state, command.run(state, now))
    except InputError as error:  # The backlog is full, and other VMs may have been retried.
        return not_done(f"{action} is not tried again: {error}")


def _advice(action: Action) -> str:
    if action.cause not in (*CALLS, Cause.SUBMIT, Cause.RESTART):
        return "vmplan may plan it again, if it still needs it"
    name = "resize" if action.cause is Cause.RESIZE else _COMMANDS.get(action.operation)
    return f"`vmplan {name} {action.vm}` repeats it" if name else "only its program can repeat it"


def _nothing_to_retry(record: VMRecord, busy: list[ActionRecord]) -> str:
    how = f"it is {record.state}"
    if busy:
        how = f"{busy[0].action} is under way"
    elif record.state in _HINTS:
        how += f", and {_HINTS[record.state]}"
    return f"{record.vm.id} has nothing to retry: {how}"
