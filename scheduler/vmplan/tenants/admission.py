"""Whether an application's limits admit a deploy, whoever planned it."""

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import Errand, VMRecord
from vmplan.cluster.resources import total
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.submission import Reason, Refusal
from vmplan.tenants.accounts import Account
from vmplan.tenants.application import FINISHED
from vmplan.tenants.books import Tenants


def over_limit(
    tenants: Tenants, inventory: Inventory, ledger: Ledger, action: Action, after: list[int]
) -> Refusal | None:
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
    # What the deploy waits to see terminated does not count against it.
    earlier = (ledger.records[i].action for i in after if i in ledger.records)
    ending = [inventory.vms[a.vm] for a in earlier if a.operation is Operation.TERMINATE]
    for account in app.accounts:
        gone = [r for r in ending if (owner := tenants.of(r.vm)) and account in owner.accounts]
        if why := account.objection(record.shape, not app.tracked, _freed(account, record, gone)):
            return Refusal(action, Reason.QUOTA, why)
    return None


def _freed(account: Account, record: VMRecord, gone: list[VMRecord]) -> dict[str, int]:
    """A VM that is no larger than its victims adds nothing, so all that leaves counts for it.

    Otherwise each preemption in progress would make the next one evict for both.
    """
    freed = dict(total(other.shape for other in gone))
    if gone and all(other.errand is Errand.PREEMPT for other in gone):
        freed |= {r: account.leaving[r] for r, need in record.shape if freed.get(r, 0) >= need}
    return freed
