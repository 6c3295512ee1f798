"""Whether an application's limits admit a deploy, whoever planned it."""

from collections import Counter
from collections.abc import Mapping

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape, total
from vmplan.plan.action import Action, Cause, Operation
from vmplan.plan.states import ActionRecord
from vmplan.plan.submission import Reason, Refusal
from vmplan.tenants.accounts import Account
from vmplan.tenants.application import FINISHED
from vmplan.tenants.registry import Tenants

Granted = dict[Account, Counter[str]]


def over_limit(
    tenants: Tenants,
    inventory: Inventory,
    actions: Mapping[int, ActionRecord],
    action: Action,
    after: list[int],
) -> Refusal | None:
    """Refuse a deploy that its application's state or limits forbid."""
    record = inventory.vms.get(action.vm)
    if action.operation is not Operation.DEPLOY or record is None or record.host is not None:
        return None
    if (app := tenants.of(record.vm)) is None:
        return None
    name = app.application.id
    if app.state in FINISHED:
        return Refusal(action, Reason.WRONG_STATE, f"application {name} is {app.state}")
    if not app.whole:
        return Refusal(action, Reason.QUOTA, f"the gang of application {name} has no room yet")
    # A placeholder that has a host is charged already.
    index = app.placeholder_for(record, action.host)
    if index is not None and app.placeholders[index].host is not None:
        return None
    # The VMs that are terminated before the deploy runs do not count against the limits.
    earlier = (actions[i].action for i in after if i in actions)
    ending = [action for action in earlier if action.operation is Operation.TERMINATE]
    preempting = all(action.cause is Cause.PREEMPT for action in ending)
    others = [inventory.vms[action.vm] for action in ending]
    for account in app.accounts:
        gone = [r for r in others if (owner := tenants.of(r.vm)) and account in owner.accounts]
        freed = dict(total(other.shape for other in gone))
        if preempting:
            _add_other_victims(freed, account, record, gone)
        if why := account.why_over_limit(record.shape, not app.tracked, freed):
            return Refusal(action, Reason.QUOTA, why)
    return None


def why_no_growth(
    tenants: Tenants, record: VMRecord, growth: Shape, granted: Granted | None = None
) -> str:
    """Which limit a VM that has a host would pass by growing. Empty if none.

    `granted` sums the growth of several VMs that is not in the accounts yet.
    """
    if (app := tenants.of(record.vm)) is None:
        return ""
    granted = {} if granted is None else granted
    for account in app.accounts:
        freed = granted.setdefault(account, Counter())
        if why := account.why_over_limit(growth, False, freed):
            return why
        freed.subtract(dict(growth))
    return ""


def may_deploy_anew(tenants: Tenants, record: VMRecord) -> bool:
    """Whether the limits would admit a starting VM again, if its deploy were cancelled."""
    if (app := tenants.of(record.vm)) is None:
        return True
    if app.state in FINISHED or not app.whole:
        return False
    own = dict(record.shape)
    return not any(account.why_over_limit(record.shape, False, own) for account in app.accounts)


def _add_other_victims(
    freed: dict[str, int], account: Account, record: VMRecord, victims: list[VMRecord]
) -> None:
    """Count all that leaves an account as `freed`, for a VM that is no larger than its victims.

    Such a VM adds no usage. Without this, each preemption in progress would make the next one evict
    for both.
    """
    # During a proposal's dry run, the account does not count its victims as leaving yet.
    uncounted = dict(total(v.shape for v in victims if not (v.evicting or v.released)))
    for name, need in record.shape:
        if freed.get(name, 0) >= need:
            freed[name] = account.leaving[name] + uncounted.get(name, 0)
