"""How a call on a VM joins that VM's chain: at its end, so that calls can follow one another."""

from collections.abc import Iterable

from vmplan.cluster.record import VMRecord
from vmplan.cluster.rules.terms import ties
from vmplan.plan.action import Action, Cause
from vmplan.plan.states import TIMEOUT, UNSENT, ActionRecord
from vmplan.plan.submission import Reason, Receipt, Refusal
from vmplan.state.state import State


def chain_to_follow(state: State, vm: str) -> list[ActionRecord]:
    """The open actions that a call waits for. `make_way` cancels any others."""
    chain = state.chain(vm)
    return [] if chain and _gives_way(state, chain) else chain


def make_way(state: State, vm: str, now: float) -> tuple[int, ...]:
    """Cancel what a call does not wait for. Returns the `after` of the call's first action."""
    chain = state.chain(vm)
    if chain and _gives_way(state, chain):
        state.ledger.cancel(chain[0].action.id, now, "a call on its VM goes first")
        return ()
    return (chain[-1].action.id,) if chain else ()


def _gives_way(state: State, chain: list[ActionRecord]) -> bool:
    """A plan that awaits approval, or a long drain, could hold a call up for an hour."""
    first = chain[0]
    if not state.ledger.plans.records[first.plan].approved:
        return True
    ours = all(entry.action.cause in (Cause.DRAIN, Cause.REBALANCE) for entry in chain)
    if not (ours and first.state in UNSENT and not first.sends):
        return False
    # The others of its group may have left already.
    return not any(ties(state.inventory.vms[first.action.vm].vm, state.inventory.affinity))


def obstacle(state: State, record: VMRecord, action: Action) -> Refusal | None:
    """Why a VM takes no call at present, if so."""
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
