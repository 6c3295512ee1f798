"""Commands that may need another host for a VM: move and resize. Each is done whole or not at all.

They plan inside the writer's batch, so the room that they find cannot be taken meanwhile.
"""

import math
import sys
from collections.abc import Mapping

import attrs

from vmplan import fields
from vmplan.cluster.admission import Wishes, projected, unsuitable, why_no_resize
from vmplan.cluster.record import ARRIVALS, VMEvent, VMRecord, VMState
from vmplan.cluster.resources import Resources, describe, shape_of
from vmplan.errors import InputError, at
from vmplan.plan.action import Action, Cause, Operation, trusted, unsupported
from vmplan.plan.states import LIVE, ActionRecord
from vmplan.plan.submission import Plan, Reason, Receipt, Refusal
from vmplan.planners.diagnosis import no_host
from vmplan.planners.moves.groups import tied_vms, with_leaders
from vmplan.planners.moves.requested import requested_move
from vmplan.planners.proposal import Migration, Proposal
from vmplan.state.apply import apply
from vmplan.state.chains import chain_to_follow, giving_way, last_to_follow, obstacle, receipt_of
from vmplan.state.commands.base import Answer, ConsoleCommand, clause, sentence
from vmplan.state.commands.descriptions import describe_anew, may_replan
from vmplan.state.commands.dismissals import supersede
from vmplan.state.commands.receipts import call_answer, numbered
from vmplan.state.queries.protection import HeldBack, why_no_headroom
from vmplan.state.state import State
from vmplan.tenants.admission import why_no_growth

_CHANGE_ROOM = frozenset({*ARRIVALS, Operation.RESIZE, Operation.TERMINATE})
"""No move is planned after one of these operations, since the VM's host or size is uncertain."""
_FIRST_MOVE = "first move"
_STEEPEST_CUT = 16
"""An operator's resize leaves a VM on a host at least one part in this many of its memory."""


def planning_size(state: State) -> int:
    """The `size` of a command that searches the hosts."""
    # The embedder's scorer and filters never run on the event loop.
    if state.settings.filtered or state.settings.policy == "custom":
        return sys.maxsize
    return 1 + (len(state.inventory.hosts) + len(state.inventory.vms)) // 100


@attrs.frozen(field_transformer=fields.checked())
class _PlanningCommand(ConsoleCommand[Receipt]):
    vm: str

    def size(self, state: State) -> int:
        return planning_size(state)

    def _route(self, receipt: Receipt) -> str:
        """Describe the VM's move and the VMs that move with it, after "web is".

        Empty if it stays.
        """
        moves = [action for action in receipt.accepted if action.source]
        if (own := next((m for m in reversed(moves) if m.vm == self.vm), None)) is None:
            return ""
        others = (move.vm for move in moves if move.vm != self.vm)
        route = f"to move from {own.source} to {own.host} ({numbered([m.id for m in moves])})"
        return sentence(route, clause(others, "goes along", "go along"))


@attrs.frozen(field_transformer=fields.checked())
class Move(_PlanningCommand):
    """Migrate a VM, with those that must stay with it."""

    kind = "move"
    to: str | None = None
    """With None, the policy chooses."""

    def run(self, state: State, now: float) -> Receipt:
        record = state.inventory.record(self.vm)
        if self.to is not None:
            state.inventory.book(self.to)
        chain = chain_to_follow(state, self.vm)
        final_state, host = projected(record, chain)
        action = trusted(Operation.MIGRATE, self.vm, host or "")
        if refusal := obstacle(state, record, action) or unsuitable(action, final_state, host):
            return receipt_of(refused=[refusal])
        under_way = [entry for entry in chain if entry.action.source]
        if self.to == host or (self.to is None and under_way):
            if not under_way and host not in state.inventory.draining:
                supersede(state, self.vm, lambda failed: failed.cause is Cause.MOVE)
            return _receipt_of_repeat(state, record, under_way)
        moves, parts = _find_moves(state, record, self.to, now)
        if isinstance(moves, tuple):
            return receipt_of(refused=[Refusal(action, *moves)])
        state.check_backlog(len(moves), "actions")
        return _submit(state, Cause.MOVE, _migrations(moves), parts, now)

    def answer(self, state: State, receipt: Receipt) -> Answer:
        route = self._route(receipt) or f"already on {state.inventory.vms[self.vm].host}"
        outcome = [] if receipt.refused else [f"{self.vm} is {route}"]
        return call_answer(state, receipt, outcome, "moved")


@attrs.frozen(field_transformer=fields.checked())
class Resize(_PlanningCommand):
    """Change some of a VM's resources, on another host if its own lacks the room."""

    kind = "resize"
    resources: Resources

    def run(self, state: State, now: float) -> Receipt:
        record = state.inventory.record(self.vm)
        size, chain = self._whole_size(record), chain_to_follow(state, self.vm)
        final_state, host = projected(record, chain)
        action = trusted(Operation.RESIZE, self.vm, host or "")
        if refusal := obstacle(state, record, action):
            return receipt_of(refused=[refusal])
        if under_way := [r for r in chain if r.action.cause is Cause.RESIZE and record.resizing]:
            if shape_of(size) == shape_of(record.resizing or {}):
                return _receipt_of_repeat(state, record, under_way)
            why = f"{under_way[-1].action} is to give it another size first"
            return receipt_of(refused=[Refusal(action, Reason.VM_BUSY, why)])
        if shape_of(size) == record.shape:
            supersede(state, self.vm, lambda failed: failed.cause is Cause.RESIZE)
            return receipt_of()
        if may_replan(state, self.vm):
            if refusal := _early_resize_refusal(state, record._replace(resizing=size), action, now):
                return receipt_of(refused=[refusal])
            describe_anew(state, [record.with_size(size, now)], "resize", now)
            return receipt_of()
        record = record._replace(resizing=size)
        if refusal := unsuitable(action, final_state, host) or _resize_refusal(
            state, record, action
        ):
            return receipt_of(refused=[refusal])
        return self._resize(state, record, action, now)

    def check_names(self, state: State) -> None:
        """Refuse a size that was probably meant in GiB. So little memory would crash the guest."""
        super().check_names(state)
        record, memory = state.inventory.record(self.vm), self.resources.get("memory", math.inf)
        had = record.vm.resources.get("memory", 0)
        if record.home and memory * _STEEPEST_CUT < had:
            old, new = (describe(shape_of({"memory": amount})) for amount in (had, memory))
            raise InputError(
                f"{self.vm} would go from {old} to {new}; a number without a unit is in MiB. "
                f"If you mean it, shrink the VM by at most {_STEEPEST_CUT} times in each step"
            )

    def answer(self, state: State, receipt: Receipt) -> Answer:
        record = state.inventory.vms[self.vm]
        size = describe(shape_of(record.resizing) if record.resizing else record.shape)
        if receipt.accepted:
            ids = numbered([action.id for action in receipt.accepted if not action.source])
            route = self._route(receipt)
            outcome = sentence(
                f"{self.vm} is to go from {describe(record.shape)} to {size} ({ids})",
                route and f"{record.host} lacks the room, so first it is {route}",
            )
        elif record.home:
            outcome = f"{self.vm} already has {size}"
        else:
            limit = state.settings.driver.no_early_resize
            outcome = sentence(
                f"{self.vm} {'is recorded with' if limit else 'is to start with'} {size}",
                limit,
                "it is parked until `vmplan retry`" if record.state is VMState.PARKED else "",
            )
        return call_answer(state, receipt, [] if receipt.refused else [outcome], "resized")

    def _whole_size(self, record: VMRecord) -> Mapping[str, float]:
        if not self.resources:
            raise InputError(f"VM {self.vm}: resources names nothing to change")
        real = record.facts.resources if record.facts else {}
        size = {**(record.resizing or {**record.vm.resources, **real}), **self.resources}
        with at("resize"):
            return attrs.evolve(record.vm, resources=size).resources

    def _resize(self, state: State, record: VMRecord, action: Action, now: float) -> Receipt:
        inventory, actions = state.inventory, [action]
        parts: Wishes = {}
        if lack := why_no_resize(inventory, record, action.host):
            larger = record.with_size(record.resizing or {}, now)._replace(shape=record.peak)
            moves, parts = _find_moves(state, larger, None, now)
            if isinstance(moves, tuple):
                reason, why = moves
                why = f"{lack}, and it cannot move: {why}"
                reason = reason if reason is Reason.VM_BUSY else Reason.NO_ROOM
                return receipt_of(refused=[Refusal(action, reason, why)])
            actions = [*_migrations(moves), attrs.evolve(action, host=moves[0].host)]
        if why := why_no_headroom(state, record, actions, parts):
            return receipt_of(refused=[Refusal(action, Reason.NO_ROOM, why)])
        state.check_backlog(len(actions), "actions")
        inventory.put(inventory.vms[self.vm]._replace(resizing=record.resizing))
        receipt = _submit(state, Cause.RESIZE, actions, parts, now)
        if not receipt.accepted:
            inventory.put(inventory.vms[self.vm]._replace(resizing=None))
        return receipt


def _resize_refusal(state: State, record: VMRecord, resize: Action) -> Refusal | None:
    if resize.operation not in state.ledger.operations:
        return Refusal(resize, Reason.UNSUPPORTED, unsupported(resize.operation))
    if why := why_no_growth(state.tenants, record, record.growth):
        return Refusal(resize, Reason.QUOTA, why)
    return None


def _is_only_requested(state: State, record: VMRecord) -> bool:
    """Whether a VM's size comes only from its request, and not from its back end."""
    if state.settings.driver.no_set:  # Such a back end describes every VM, its size included.
        return False
    return record.started_at is None and (record.facts is None or record.facts.data is None)


def _early_resize_refusal(
    state: State, record: VMRecord, resize: Action, now: float
) -> Refusal | None:
    """Why a VM that is not sent yet cannot be resized. One with a deploy must still fit."""
    if (why := state.settings.driver.no_early_resize) and not _is_only_requested(state, record):
        why = f"{resize.vm} cannot be resized until it has a host: {why}"
        return Refusal(resize, Reason.UNSUPPORTED, why)
    if record.host is None or not record.growth:
        return None
    if why := why_no_growth(state.tenants, record, record.growth):
        return Refusal(resize, Reason.QUOTA, why)
    snapshot = state.snapshot()
    snapshot.leave_out(state.chain(resize.vm))
    snapshot.set_free(record.after(VMEvent.UNPLACED, now, "resize", host=None))
    size = record.resizing or {}
    larger = record.with_size(size, now)._replace(shape=shape_of(size))
    reasons = no_host(snapshot, larger, state.settings.tuning, now)
    for found in reasons or HeldBack(state, snapshot, now).reasons(larger):
        return Refusal(resize, Reason.NO_ROOM, found.message)
    return None


def _receipt_of_repeat(state: State, record: VMRecord, own: list[ActionRecord]) -> Receipt:
    """The receipt of a repeated call: a VM's open actions, and the moves of the VMs tied to it."""
    _, *others = tied_vms(state.inventory.rules(), record)
    entries = list(own)
    for other in others:
        entries += [r for r in chain_to_follow(state, other.vm.id) if r.action.source]
    return receipt_of(sorted(entries, key=lambda entry: entry.action.id))


def _find_moves(
    state: State, record: VMRecord, to: str | None, now: float
) -> tuple[list[Migration] | tuple[Reason, str], Wishes]:
    """The moves or why there are none, and the cells and devices that were chosen for them."""
    snapshot = state.snapshot()
    members = with_leaders(snapshot, record, wide=True) if record.home else []
    snapshot.leave_out(giving_way(state, (member.vm.id for member in members)))
    for member in members:
        chain = chain_to_follow(state, member.vm.id)
        stays = all(r.state in LIVE and r.action.operation not in _CHANGE_ROOM for r in chain)
        if stays and not member.evicting:
            # An explicit call also overrides the backoff after a failed migration.
            snapshot.set_free(member._replace(failures=0, retry_at=0))
    if record.home is None or record.vm.id in snapshot.busy:
        last = state.chain(record.vm.id)[-1].action
        return (Reason.VM_BUSY, f"it can be moved once {last} has ended"), {}
    scorer = state.planner.scorer(snapshot, now)
    return requested_move(scorer, snapshot.vms[record.vm.id], to), snapshot.allocations


def _migrations(moves: list[Migration]) -> list[Action]:
    """The actions for some moves.

    All depend on the first move, not on its resize, which may fail.
    """
    return [
        Action.migrate(
            record.vm.id,
            source=record.host or "",
            host=host,
            name=_FIRST_MOVE if len(moves) > 1 and not after else None,
            after=[_FIRST_MOVE] if after else [],
        )
        for record, host, after, _ in moves
    ]


def _submit(
    state: State, cause: Cause, actions: list[Action], parts: Wishes, now: float
) -> Receipt:
    priority = state.tenants.priority(state.inventory.vms[actions[0].vm].vm)
    follows = {action.vm: last_to_follow(state, action.vm) for action in actions}
    plan = Plan(
        attrs.evolve(action, priority=priority, after=(*action.after, *follows.pop(action.vm, ())))
        for action in actions
    )
    return apply(state, Proposal(cause, plan, atomic=True, parts=parts), now)
