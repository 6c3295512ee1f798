"""Whether an application's limits admit a deploy, whoever planned it."""

from collections import Counter

from vmplan.cluster.inventory import Inventory
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.submission import Reason, Refusal
from vmplan.tenants.application import FINISHED
from vmplan.tenants.books import Tenants


def over_limit(
    tenants: Tenants, inventory: Inventory, ledger: Ledger, action: Action, after: list[int]
) -> Refusal | None:
    record = inventory.vms.get(action.vm)
    if action.operation is not Operation.DEPLOY or record is None or record.host is not None:
        return None
    if (tenant := tenants.of(record.vm)) is None:
        return None
    name = tenant.application.id
    if tenant.state in FINISHED:
        return Refusal(action, Reason.WRONG_STATE, f"application {name} is {tenant.state}")
    if not tenant.whole:
        return Refusal(action, Reason.QUOTA, f"the gang of application {name} has no room yet")
    if any(placeholder.taker == action.vm for placeholder in tenant.placeholders.values()):
        return None
    # What the deploy waits to see terminated does not count against it.
    earlier = (ledger.records[i].action for i in after if i in ledger.records)
    ending = [inventory.vms[a.vm] for a in earlier if a.operation is Operation.TERMINATE]
    for account in tenant.accounts:
        freed: Counter[str] = Counter()
        for other in ending:
            if (owner := tenants.of(other.vm)) is not None and account in owner.accounts:
                freed.update(dict(other.shape))
        if why := account.objection(record.shape, not tenant.tracked, freed):
            return Refusal(action, Reason.QUOTA, why)
    return None
