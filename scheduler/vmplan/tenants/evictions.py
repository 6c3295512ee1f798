"""A preemption is all or nothing: what can still be called off falls with the deploy it was for."""

from vmplan.cluster.inventory import Inventory
from vmplan.plan.action import Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import CANCELLED


def spare_victims(inventory: Inventory, ledger: Ledger, now: float) -> None:
    """Cancel the unsent poweroffs that only made room for a deploy which this batch cancelled."""
    ended = [r.action for r in ledger.journal if r.state is CANCELLED and r.action.after]
    for deploy in (action for action in ended if action.operation is Operation.DEPLOY):
        for earlier in filter(None, (ledger.records.get(int(i)) for i in deploy.after)):
            victim = inventory.vms[earlier.action.vm]
            first = ledger.records[ledger.chains[victim.vm.id][0]].action
            if victim.evicting and first.operation is Operation.POWEROFF:
                ledger.cancel(first.id, now, f"{deploy} was cancelled")
