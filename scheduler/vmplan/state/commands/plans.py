"""Commands on plans, actions and dispatch. Both `Executor` and `Controller` accept them."""

import sys
from collections.abc import Collection
from typing import Annotated, Any, Self

import attrs

from vmplan import fields, values
from vmplan.cluster.hardware import Allocations
from vmplan.errors import Conflict, InputError, NotFound
from vmplan.fields import Label
from vmplan.plan.action import Action, Cause, Operation, Outcome
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.states import LIVE, TIMEOUT, UNSENT, UNSETTLED
from vmplan.plan.submission import Plan, Receipt, check_receipted
from vmplan.planners.proposal import Proposal
from vmplan.planners.rebalance.planner import check_cluster
from vmplan.planners.rebalance.preview import Preview
from vmplan.state import restores
from vmplan.state.apply import apply
from vmplan.state.commands.base import (
    Answer,
    Command,
    ConsoleCommand,
    R,
    done,
    not_done,
    sentence,
)
from vmplan.state.commands.harms import HARMS, harm_to
from vmplan.state.commands.receipts import numbered, receipt_answer
from vmplan.state.persistence.codec import decode
from vmplan.state.rebalancing import exposed_by
from vmplan.state.state import State
from vmplan.values import some

_ON_REQUEST = "cancelled on request"


class _ExecutorCommand(ConsoleCommand[R]):
    needs_controller = False


@attrs.frozen(field_transformer=fields.checked())
class Submit(_ExecutorCommand[Receipt]):
    """Merge a caller's plan into the running plans."""

    kind = "apply"
    plan: Plan
    rebalancing: bool = False
    """Whether the plan comes from `vmplan rebalance`."""
    allocations: Allocations = ()
    """For each action, the cells and devices that the rebalancer chose. Empty if it chose none."""
    exposes: Collection[str] | None = None
    """For a console's rebalancing, the hosts that it left unprotected when it was planned."""

    @classmethod
    def of_replica(cls, preview: Preview, state: State) -> Self:
        """The command for a plan made on a replica, and so perhaps outdated when it runs."""
        command = cls.of(preview)
        exposes = exposed_by(state, command.plan, command.proposal(state).parts)
        return attrs.evolve(command, exposes=exposes)

    @classmethod
    def of(cls, preview: Preview) -> Self:
        allocations = [move.allocation for move in preview.moves]
        return cls(preview.plan, True, allocations if any(allocations) else ())

    def proposal(self, state: State) -> Proposal:
        vms, hosts, parts = state.inventory.vms, state.inventory.hosts, {}
        for action, allocation in zip(self.plan.actions, self.allocations, strict=False):
            if allocation and action.vm in vms and action.host in hosts:
                layout = hosts[action.host].layout
                parts[action.vm, action.host] = layout.given(vms[action.vm].need, allocation)
        cause = Cause.REBALANCE if self.rebalancing else Cause.SUBMIT
        return Proposal(cause, self.plan, parts=parts)

    def run(self, state: State, now: float) -> Receipt:
        state.check_backlog(len(self.plan.actions), "actions")
        proposal = self.proposal(state)
        if self.exposes is not None and (
            more := set(exposed_by(state, self.plan, proposal.parts)).difference(self.exposes)
        ):
            raise Conflict(
                f"the cluster has changed, and this plan would now leave {some(sorted(more))} "
                "unprotected (N+1); rebalance again"
            )
        return apply(state, proposal, now)

    def size(self, state: State) -> int:
        if self.exposes is not None:
            return sys.maxsize  # It searches every host.
        # An optimisation plan replaces its cluster's proposed plan.
        replaced = state.ledger.plans.open.get(self.plan.optimizes) if self.plan.optimizes else None
        return len(self.plan.actions) + (_plan_size(state, replaced.id) if replaced else 0)

    def to_arguments(self) -> dict[str, Any]:
        # The plan's fields are stored beside `rebalancing`, not under a key of their own.
        arguments = super().to_arguments()
        return {**arguments.pop("plan"), "optimizes": self.plan.optimizes, **arguments}

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        keys = "rebalancing", "allocations", "exposes"
        own = {key: arguments[key] for key in keys if key in arguments}
        plan = {key: value for key, value in arguments.items() if key not in own}
        return cls(decode(plan, Plan), **own)

    def highest_ids(self) -> tuple[int, int]:
        followed = (each for action in self.plan.actions for each in action.after)
        return max((each for each in followed if isinstance(each, int)), default=0), 0

    def harm(self, state: State) -> str:
        def subjects(operation: str) -> list[str]:
            return [a.vm or a.host for a in self.plan.actions if a.operation == operation]

        return sentence(*(harm_to(state, operation, subjects(operation)) for operation in HARMS))

    def answer(self, state: State, receipt: Receipt) -> Answer:
        return receipt_answer(state, receipt)


@attrs.frozen(field_transformer=fields.checked())
class _PlanCommand(_ExecutorCommand[R]):
    plan: Annotated[int, Label("plan_id")]

    def size(self, state: State) -> int:
        return _plan_size(state, self.plan)

    def highest_ids(self) -> tuple[int, int]:
        return 0, self.plan

    def _record(self, state: State) -> PlanRecord | None:
        """None for a plan that ended too long ago to be remembered."""
        if not 0 < self.plan < state.ledger.plans.next_id:
            raise NotFound(f"there is no plan {self.plan}")
        return state.ledger.plans.records.get(self.plan)


@attrs.frozen
class Approve(_PlanCommand[bool]):
    """Start a proposed plan. Returns False if the plan has started or ended already."""

    kind = "approve"

    def run(self, state: State, now: float) -> bool:
        plan = self._record(state)
        state.ledger.expire_plans(now)
        if plan is None or plan.state is not PlanState.PROPOSED:
            return False
        state.ledger.approve(plan, now)
        return True

    def answer(self, state: State, approved: bool) -> Answer:
        if approved:
            return done(f"plan {self.plan} is approved")
        plan = self._record(state)
        found = f"its state is {plan.state}" if plan else "it ended long ago"
        return not_done(f"plan {self.plan} awaits no approval: {found}")


@attrs.frozen
class CancelPlan(_PlanCommand[list[int]]):
    """Cancel a plan's unsent actions. Returns the IDs of the cancelled actions."""

    kind = "cancel_plan"

    def run(self, state: State, now: float) -> list[int]:
        plan = self._record(state)
        if plan is None:
            return []
        return state.ledger.cancel_plan(plan, now, "its plan was cancelled", "operator")

    def answer(self, state: State, cancelled: list[int]) -> Answer:
        if cancelled:
            return _cancelled(cancelled)
        return not_done(f"plan {self.plan} has no unsent actions")


@attrs.frozen(field_transformer=fields.checked())
class _ActionCommand(_ExecutorCommand[R]):
    action: Annotated[int, Label("action_id")]

    def size(self, state: State) -> int:
        return _size_with_dependants(state, [self.action])

    def highest_ids(self) -> tuple[int, int]:
        return self.action, 0

    def _describe(self, state: State) -> str:
        record = state.ledger.find(self.action)
        if record is None:
            return f"#{self.action} ended long ago"
        hint = "; use resolve" if record.state is TIMEOUT else ""
        return f"the state of {record.action} is {record.state}{hint}"


@attrs.frozen
class Cancel(_ActionCommand[list[int]]):
    """Cancel an unsent action and its dependants. Returns the IDs of the cancelled actions."""

    kind = "cancel"

    def run(self, state: State, now: float) -> list[int]:
        _check_exists(state, self.action)
        return state.ledger.cancel(self.action, now, _ON_REQUEST, "operator")

    def answer(self, state: State, cancelled: list[int]) -> Answer:
        if cancelled:
            return _cancelled(cancelled)
        return not_done(f"only an unsent action can be cancelled; {self._describe(state)}")


@attrs.frozen
class CancelReceipt(Command[list[int]]):
    """Cancel a receipt's unsent actions and their dependants. Returns the IDs cancelled."""

    actions: tuple[Action, ...]

    def run(self, state: State, now: float) -> list[int]:
        ledger = state.ledger
        for action in self.actions:
            _check_exists(state, action.id)
            if record := ledger.records.get(action.id):
                check_receipted(action, record.action)
        ids = (action.id for action in self.actions)
        return ledger.cancel_all(ids, now, _ON_REQUEST, "operator")

    def size(self, state: State) -> int:
        return _size_with_dependants(state, [action.id for action in self.actions])


@attrs.frozen
class Abort(_ActionCommand[bool]):
    """Have the driver stop an action, or cancel it if it is unsent. False if it has ended."""

    kind = "abort"

    def run(self, state: State, now: float) -> bool:
        _check_exists(state, self.action)
        if (record := state.ledger.records.get(self.action)) is None:
            return False
        if record.state in UNSENT:
            state.ledger.cancel(self.action, now, "aborted before it was sent", "operator")
        elif state.settings.driver.can_abort(record.action.operation):
            state.ledger.abort(self.action)
        else:
            raise InputError(f"{record.action} cannot be aborted: the driver has no abort for it")
        return True

    def harm(self, state: State) -> str:
        record = state.ledger.records.get(self.action)
        if record is None or record.state in UNSENT or record.aborting:
            return ""
        return (
            f"{record.action} is asked to stop. If it does, what it has done so far is lost; "
            "if it is too late for that, it goes on to its end"
        )

    def answer(self, state: State, taken: bool) -> Answer:
        if not taken:
            return not_done(f"there is nothing to abort; {self._describe(state)}")
        if record := state.ledger.records.get(self.action):
            return done(f"the driver is asked to stop {record.action}; its result is yet to come")
        return done(f"#{self.action} was not sent yet, and is cancelled")


def _final_outcome(given: Outcome | str) -> Outcome:
    outcome = values.member(Outcome, given, "outcome")
    if outcome not in (Outcome.DONE, Outcome.FAILED):
        raise InputError(f"outcome must be done or failed, not {outcome}")
    return outcome


@attrs.frozen
class Resolve(_ActionCommand[Action | None]):
    """Record the outcome that an operator gives. Returns the action, or None if it had a result."""

    kind = "resolve"
    outcome: Outcome = attrs.field(converter=_final_outcome)

    def run(self, state: State, now: float) -> Action | None:
        _check_exists(state, self.action)
        record = state.ledger.records.get(self.action)
        if record is None or record.state not in UNSETTLED:
            return None
        state.ledger.report(self.action, self.outcome, now, "resolved by an operator")
        return record.action

    def harm(self, state: State) -> str:
        record = state.ledger.records.get(self.action)
        if record is None or record.state not in UNSETTLED:
            return ""
        action, risk = record.action, "vmplan's records are wrong if it ended otherwise"
        match action.operation, self.outcome:
            case Operation.DEPLOY, Outcome.FAILED:
                risk = f"{action.vm} is started again, and runs twice if this one did start"
            case Operation.TERMINATE, Outcome.DONE:
                risk = f"{action.vm} is forgotten, even if it still runs"
            case Operation.FENCE, Outcome.DONE:
                risk = f"the VMs of {action.host} start elsewhere, and run twice if it is still up"
        return f"{action} is recorded as {self.outcome}: {risk}"

    def answer(self, state: State, resolved: Action | None) -> Answer:
        if resolved:
            return done(f"{resolved} is resolved as {self.outcome}")
        return not_done(
            "not resolved: only an action that was sent and has no result can be; "
            + self._describe(state)
        )


@attrs.frozen(field_transformer=fields.checked())
class _DispatchCommand(_ExecutorCommand[bool]):
    """Returns whether anything changed."""

    cluster: str | None
    """None stands for all clusters."""

    def check_names(self, state: State) -> None:
        if self.cluster is not None and self.cluster not in (known := state.clusters()):
            listed = some(sorted(known), 10) or "none"
            raise NotFound(f"unknown cluster {self.cluster!r}; known clusters: {listed}")

    @property
    def _where(self) -> str:
        return f" in cluster {self.cluster}" if self.cluster else ""


@attrs.frozen
class Pause(_DispatchCommand):
    """Send no more actions, in one cluster or in all."""

    kind = "pause"

    def run(self, state: State, now: float) -> bool:
        before = _pauses(state)
        if self.cluster is None:
            state.ledger.paused = True
        else:
            state.paused_clusters.add(self.cluster)
            state.ledger.dispatcher.pause(self.cluster, True)
        return _pauses(state) != before

    def answer(self, state: State, changed: bool) -> Answer:
        return done(f"dispatch is paused{self._where}; actions in flight go on")


@attrs.frozen(field_transformer=fields.checked())
class Resume(_DispatchCommand):
    """End one cluster's pause, or every pause."""

    kind = "resume"
    force: bool = False
    """Whether to skip the check that follows a restore."""

    def size(self, state: State) -> int:
        return len(state.inventory.vms) + 1 if state.why_paused else 1

    def run(self, state: State, now: float) -> bool:
        before = _pauses(state)
        if self.cluster is None:
            if state.why_paused:
                restores.end_pause(state, now, force=self.force)
            state.ledger.paused = False
        clusters = sorted(state.paused_clusters) if self.cluster is None else [self.cluster]
        for cluster in clusters:
            state.paused_clusters.discard(cluster)
            state.ledger.dispatcher.pause(cluster, False)
        return _pauses(state) != before

    def answer(self, state: State, changed: bool) -> Answer:
        if state.ledger.paused:
            return not_done("all dispatch is paused; resume without naming a cluster")
        return done(f"dispatch goes on{self._where}")


@attrs.frozen(field_transformer=fields.checked())
class Rebalance(ConsoleCommand[None]):
    """Ask the owner to rebalance a cluster, for a console that lacks its filters or usage data."""

    kind = "rebalance"
    cluster: str

    def run(self, state: State, now: float) -> None:
        check_cluster(state.inventory.columns(), self.cluster)
        state.to_rebalance.add(self.cluster)

    def answer(self, state: State, result: None) -> Answer:
        return done(f"the controller rebalances {self.cluster}; see `vmplan status`")


def _check_exists(state: State, action_id: int) -> None:
    if not 0 < action_id < state.ledger.next_id:
        raise NotFound(f"there is no action #{action_id}")


def _pauses(state: State) -> int:
    return state.ledger.paused + len(state.paused_clusters)


def _plan_size(state: State, plan_id: int) -> int:
    """How many open actions a plan has."""
    plan = state.ledger.plans.records.get(plan_id)
    return 1 if plan is None else sum(plan.tally[action_state] for action_state in LIVE)


def _size_with_dependants(state: State, action_ids: list[int]) -> int:
    """The size of a cancellation. If it has dependants, it may reach every WAITING action."""
    ledger = state.ledger
    return len(action_ids) + (len(ledger.unmet) if any(map(ledger.dependants, action_ids)) else 0)


def _cancelled(action_ids: list[int]) -> Answer:
    return done(f"cancelled {numbered(action_ids)}", cancelled=action_ids)
