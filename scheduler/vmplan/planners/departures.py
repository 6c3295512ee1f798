"""The VMs that are about to leave their hosts. Preemption and drain verdicts count on them."""

from collections.abc import Iterator

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.wakeups import Timer
from vmplan.plan.action import Action, vacates
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import LIVE

_MAX_FAILURES = 8
"""After this many failed terminates, nobody waits for a VM's room while it backs off."""


def departures(inventory: Inventory, ledger: Ledger) -> Iterator[tuple[str, str]]:
    """Each VM that will leave a host with no further decision or approval, with that host."""
    for vm in inventory.wakeups.subjects(Timer.TERMINATE):
        record = inventory.vms[vm]
        if vm not in ledger.chains and record.home and record.failures < _MAX_FAILURES:
            yield vm, record.home
    for vm, chain in ledger.chains.items():
        record = inventory.vms[vm]
        if record.released:  # Also where it has yet to arrive.
            yield from ((vm, r.action.host) for i in chain if (r := ledger.records[i]).claim)
        if record.home is None:
            continue
        vacated = map(vacates, approved_actions(ledger, vm))
        if record.released or record.evicting or record.home in vacated:
            yield vm, record.home


def approved_actions(ledger: Ledger, vm: str) -> Iterator[Action]:
    """A VM's open actions, up to the first that needs an operator."""
    for action_id in ledger.chains[vm]:
        entry = ledger.records[action_id]
        if entry.state not in LIVE or not ledger.plans.records[entry.plan].approved:
            return
        yield entry.action
