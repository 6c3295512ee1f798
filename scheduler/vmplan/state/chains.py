"""How a call such as `stop` queues its action behind the VM's open actions, its *chain*."""

from collections.abc import Iterable

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.terms import ties
from vmplan.plan.action import Action, Cause
from vmplan.plan.states import TIMEOUT, UNSENT, ActionRecord
from vmplan.plan.submission import Reason, Receipt, Refusal
from vmplan.state.state import State


def chain_to_follow(state: State, vm: str) -> list[ActionRecord]:
    """The open actions that a call waits for."""
    chain = state.chain(vm)
    return [] if chain and _gives_way(state, chain) else chain


def last_to_follow(state: State, vm: str) -> tuple[int, ...]:
    """The dependencies of a call's first action: the last action that it waits for, if any."""
    return tuple(entry.action.id for entry in chain_to_follow(state, vm)[-1:])


def giving_way(state: State, vms: Iterable[str]) -> list[ActionRecord]:
    """The open actions that a call on these VMs cancels, instead of waiting for them."""
    chains = filter(None, map(state.chain, dict.fromkeys(vms)))
    return [entry for chain in chains if _gives_way(state, chain) for entry in chain]


def _gives_way(state: State, chain: list[ActionRecord]) -> bool:
    """Whether a call cancels this chain. An unapproved plan or a drain could delay it for long."""
    first = chain[0]
    if not state.ledger.plans.records[first.plan].approved:
        return True
    ours = all(entry.action.cause in (Cause.DRAIN, Cause.REBALANCE) for entry in chain)
    if not (ours and first.state in UNSENT and not first.sends):
        return False
    awaited_by = (other for entry in chain for other in state.ledger.dependants(entry.action.id))
    if any(other.vm != first.action.vm for other in awaited_by):
        return False  # They would be cancelled too, with any calls that follow them.
    # Other members of its move group may have left already.
    return not any(ties(state.inventory.vms[first.action.vm].vm, state.inventory.affinity))


def obstacle(state: State, record: VMRecord, action: Action) -> Refusal | None:
    """The refusal of any call on a VM at present, or None if it takes calls."""
    chain = state.chain(record.vm.id)
    if record.released or record.evicting:
        why = "the VM is being released" if record.released else "the VM is being preempted"
        return Refusal(action, Reason.WRONG_STATE, why)
    if chain and chain[0].state is TIMEOUT:
        why = f"the outcome of {chain[0].action} is unknown"
        return Refusal(action, Reason.OUTCOME_UNKNOWN, why)
    return None


def receipt_of(under_way: Iterable[ActionRecord] = (), refused: Iterable[Refusal] = ()) -> Receipt:
    """The receipt of a call that has added no action."""
    records = list(under_way)
    plan = records[0].plan if records else None
    return Receipt(accepted=[r.action for r in records], refused=list(refused), plan=plan)
