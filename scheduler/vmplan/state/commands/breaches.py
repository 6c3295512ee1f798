"""Warns of the VMs that a command leaves on hosts which their hard rules forbid."""

from collections.abc import Iterable

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.rule import Blame, Check, EasedBy, Moment
from vmplan.cluster.rules.ruleset import RuleSet, allowed
from vmplan.plan.action import Operation
from vmplan.state.state import State
from vmplan.values import counted

_EXPLAINED = 10


def breaches(state: State, vms: Iterable[str]) -> str:
    """Say which of these VMs break a hard rule, and what will happen. Empty if none does."""
    rules = state.inventory.rules()
    found = [
        (record, *broken)
        for record in map(state.inventory.vms.get, vms)
        if record and record.home and not record.released and rules.may_breach(record)
        if (broken := rules.forbids(record, record.home, Moment.STAY))
    ]
    if not found:
        return ""
    report = [f"{counted(len(found), 'VM')} in breach of a hard rule:"]
    report += (_consequence(state, rules, *each) for each in found[:_EXPLAINED])
    if len(found) > _EXPLAINED:
        report.append(f"and {len(found) - _EXPLAINED:,} more")
    return "\n  ".join(report)


def _consequence(state: State, rules: RuleSet, record: VMRecord, check: Check, blame: Blame) -> str:
    vm, host = record.vm.id, record.home
    if blame.rival is not None or check.eased_by is not EasedBy.DESCRIPTION:
        effect = f"{vm} or another VM will be moved, if there is a way"
    elif not record.vm.movable or Operation.MIGRATE not in state.ledger.operations:
        effect = f"{vm} stays on {host}, since it cannot be migrated"
    else:
        firm = (each for each in rules.checks(record) if each.eased_by is EasedBy.DESCRIPTION)
        if allowed(firm, rules.hosts.schedulable).any():
            effect = f"{vm} will be moved off {host} as soon as there is room"
        else:
            effect = f"{vm} will be moved off {host} once there is a host that it may go to"
    return f"{effect}: {blame.text}"
