"""A receipt in words, as the console's answer to a command that adds actions."""

from collections.abc import Sequence

from vmplan.plan.plans import PlanState
from vmplan.plan.submission import Receipt
from vmplan.state.commands.base import Answer, lines
from vmplan.state.persistence.rows import shown_fields
from vmplan.state.state import State
from vmplan.values import some


def receipt_answer(state: State, receipt: Receipt) -> Answer:
    ids = [action.id for action in receipt.accepted]
    message = f"{len(ids)} accepted, {len(receipt.refused)} refused"
    if receipt.plan is not None:
        message += f"; {numbered(ids)} joined plan {receipt.plan}"
        if state.ledger.plans.records[receipt.plan].state is PlanState.PROPOSED:
            message += f", which waits for `vmplan approve {receipt.plan}`"
    refusals = [f"refused {refusal.action}: {refusal.message}" for refusal in receipt.refused]
    return _with_receipt(receipt, message, lines(refusals, "  "))


def call_answer(state: State, receipt: Receipt, outcome: Sequence[str], verb: str) -> Answer:
    """The answer to a call on VMs: its `outcome`, and for each refusal "web is not `verb`"."""
    refusals = [f"{each.action.vm} is not {verb}: {each.message}" for each in receipt.refused]
    return _with_receipt(receipt, *outcome, held_up(state, receipt), lines(refusals))


def held_up(state: State, receipt: Receipt) -> str:
    """Why accepted actions will not be sent until someone acts. Empty if they will."""
    ledger = state.ledger
    unsent = [
        a for a in receipt.accepted if a.id in ledger.records and not ledger.records[a.id].sends
    ]
    if any(ledger.paused or action.cluster in state.paused_clusters for action in unsent):
        return "dispatch is paused, so that waits for `vmplan resume`"
    hosts = {host for action in unsent for host in (action.host, action.source) if host}
    lost = sorted(host for host in hosts if state.inventory.hosts[host].status.out_of_reach)
    return f"that waits while {some(lost)} cannot be reached" if lost else ""


def _with_receipt(receipt: Receipt, *message: str) -> Answer:
    return {
        "ok": not receipt.refused,
        "message": "\n".join(filter(None, message)),
        "plan": receipt.plan,
        "accepted": [action.id for action in receipt.accepted],
        "refused": [shown_fields(refusal) for refusal in receipt.refused],
    }


def numbered(action_ids: list[int]) -> str:
    return some(f"#{action_id}" for action_id in action_ids)
