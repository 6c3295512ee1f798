"""How a submitted plan joins the running ones.

A placement plan merges into the open one; an optimisation plan never merges. Either way a VM has
one chain of actions, so each action is accepted or refused by itself and the rest go ahead.
"""

from collections.abc import Callable

from vmplan.errors import NotFound
from vmplan.plan.action import CALLS, Action, Cause, unsupported
from vmplan.plan.ledger import Ledger
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.states import DONE, LIVE, TIMEOUT, Claim
from vmplan.plan.submission import MAX_CHAIN, Plan, Reason, Receipt, Refusal, in_order

Admit = Callable[[Action, list[int]], Refusal | Claim]
"""Returns a refusal or the action's claim. It also gets the IDs that the action depends on."""
Accept = Callable[[Action, list[int], Claim], Action]
"""Adds an action that was admitted, and returns it with its ID."""


def merge(
    ledger: Ledger,
    plan: Plan,
    now: float,
    cause: Cause = Cause.SUBMIT,
    admit: Admit | None = None,
    *,
    manual: bool = False,
) -> Receipt:
    """Add a plan's actions to the ledger. With `manual`, any optimisation plan needs approval."""
    _check_ids(ledger, plan)
    target = ledger.plans.open.get(plan.optimizes)
    if target is not None and plan.optimizes is not None:
        if target.state is PlanState.APPLYING:
            why = f"cluster {plan.optimizes} is still applying optimisation plan {target.id}"
            refusals = [Refusal(action, Reason.PLAN_APPLYING, why) for action in plan.actions]
            return Receipt(accepted=[], refused=refusals, plan=None)
        ledger.cancel_plan(target, now, "a newer plan replaced its plan")
        target = None

    def append(action: Action, after: list[int], claim: Claim) -> Action:
        nonlocal target
        target = target or _begin(ledger, plan.optimizes, now, manual)
        return ledger.append(action, after, cause, claim, target, now)

    accepted, refused = judge(ledger, plan, cause, admit, append)
    return Receipt(
        accepted=accepted, refused=refused, plan=target.id if target and accepted else None
    )


def judge(
    ledger: Ledger, plan: Plan, cause: Cause, admit: Admit | None, accept: Accept
) -> tuple[list[Action], list[Refusal]]:
    """Accept or refuse each action, in dependency order. Both lists keep the plan's order."""
    first_id = ledger.next_id
    accepted: dict[int, Action] = {}
    refused: dict[int, Refusal] = {}
    for index, action, follows in in_order(plan):
        after: list[int] = []
        refusal = _busy(ledger, action, cause, first_id)
        if action.operation not in ledger.operations:
            refusal = Refusal(action, Reason.UNSUPPORTED, unsupported(action.operation))
        if action.after:
            after = [earlier for earlier in action.after if isinstance(earlier, int)]
            refusal = refusal or _failed_dependency(ledger, action, after)
        for earlier in follows:
            if earlier in accepted:
                after.append(accepted[earlier].id)
            elif refusal is None:
                why = f"it follows {plan.actions[earlier]}, which was refused"
                refusal = Refusal(action, Reason.DEPENDENCY, why)
        verdict = refusal or (admit(action, after) if admit else ())
        if isinstance(verdict, Refusal):
            refused[index] = verdict
        else:
            accepted[index] = accept(action, sorted(set(after)), verdict)
    return [accepted[i] for i in sorted(accepted)], [refused[i] for i in sorted(refused)]


def _check_ids(ledger: Ledger, plan: Plan) -> None:
    for index, action in enumerate(plan.actions):
        for earlier in action.after:
            if isinstance(earlier, int) and earlier >= ledger.next_id:
                raise NotFound(
                    f"actions[{index}] ({action}) comes after action #{earlier}, "
                    "but no action has had that ID"
                )


def _begin(ledger: Ledger, optimizes: str | None, now: float, manual: bool) -> PlanRecord:
    manual = optimizes is not None and (manual or optimizes in ledger.limits.manual)
    expires_at = now + ledger.limits.approval_timeout if manual else None
    return ledger.plans.begin(optimizes, now, expires_at)


def _busy(ledger: Ledger, action: Action, cause: Cause, first_id: int) -> Refusal | None:
    chain = ledger.chains.get(action.vm)
    if not chain or chain[0] >= first_id:
        return None
    other = ledger.records[chain[0]]
    if other.state is TIMEOUT:
        return Refusal(action, Reason.OUTCOME_UNKNOWN, f"the outcome of {other.action} is unknown")
    if cause in CALLS and len(chain) < MAX_CHAIN:
        return None  # The caller has made it depend on the VM's last action.
    why = f"the VM already has an action: {other.action} is {other.state} in plan {other.plan}"
    return Refusal(action, Reason.VM_BUSY, why)


def _failed_dependency(ledger: Ledger, action: Action, after: list[int]) -> Refusal | None:
    for action_id in after:
        other = ledger.find(action_id)
        if other is None:
            why = f"it follows action #{action_id}, which ended too long ago to know how"
        elif other.state not in LIVE and other.state is not DONE:
            why = f"it follows {other.action}, which ended in {other.state}"
        else:
            continue
        return Refusal(action, Reason.DEPENDENCY, why)
    return None
