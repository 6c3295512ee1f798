"""How far a drain has come, and which VMs block it."""

from typing import Literal

import attrs

from vmplan.cluster.rules.ruleset import RIVALRIES
from vmplan.cluster.snapshot import Snapshot
from vmplan.plan.action import Action
from vmplan.plan.plans import PlanState
from vmplan.plan.states import TIMEOUT
from vmplan.planners.diagnosis import no_move
from vmplan.state.cycle import snapshot_of
from vmplan.state.state import State

_MOST_BLOCKERS = 100
_CURABLE = RIVALRIES | {"room", "resource"}


@attrs.frozen(kw_only=True)
class Blocker:
    vm: str
    reason: str


@attrs.frozen(kw_only=True)
class DrainStatus:
    """Where a host stands that takes no new VMs."""

    host: str
    reason: str
    progress: Literal["none", "moving", "blocked", "done"]
    """"none" unless its VMs are to move away; "blocked" once only blockers are left."""
    total: int
    """How many VMs it had when the drain began."""
    left: int
    moves: list[Action]
    blockers: list[Blocker]


def drain_status(
    state: State, host: str, now: float, snapshot: Snapshot | None = None
) -> DrainStatus:
    book, ledger = state.inventory.book(host), state.ledger
    drained = host in state.inventory.draining
    names = set(book.residents) if drained else set()
    if drained and book.vms > len(names):
        actions = (record.action for record in ledger.records.values())
        names.update(a.vm for a in actions if host in (a.host, a.source))
    idle = [vm for vm in sorted(names) if vm not in ledger.chains or _halted(state, vm)]
    blockers = []
    for vm in idle[:_MOST_BLOCKERS]:
        if vm in ledger.chains:
            blockers.append(Blocker(vm=vm, reason=_halted(state, vm)))
            continue
        snapshot = snapshot or snapshot_of(state, now)
        causes = no_move(snapshot, record := state.inventory.vms[vm], state.settings.tuning, now)
        # Others may yet make way for it, until a cycle has found that they cannot.
        if causes and (record.veto or _CURABLE.isdisjoint(cause.kind for cause in causes)):
            blockers.append(Blocker(vm=vm, reason=causes[0].message))
    moves = [r.action for vm in book.residents for r in state.chain(vm) if r.action.source == host]
    strays = book.status.strays
    left = book.vms + len(strays)
    progress: Literal["none", "moving", "blocked", "done"] = "none"
    if drained:
        stuck = len(names) == len(idle) and len(blockers) == len(idle[:_MOST_BLOCKERS])
        progress = "done" if not left else "blocked" if stuck else "moving"
        blockers += [Blocker(vm=s.vm, reason=s.reason) for s in strays[:_MOST_BLOCKERS]]
    return DrainStatus(
        host=host,
        reason=book.status.unschedulable,
        progress=progress,
        total=max(book.status.evacuees, left),
        left=left,
        moves=sorted(moves, key=lambda action: action.id),
        blockers=blockers,
    )


def _halted(state: State, vm: str) -> str:
    """Why a VM's open action goes no further by itself; empty if it does."""
    first = state.chain(vm)[0]
    if first.state is TIMEOUT:
        return f"the outcome of {first.action} is unknown; see `vmplan resolve`"
    if state.ledger.plans.records[first.plan].state is PlanState.PROPOSED:
        return f"{first.action} is in plan {first.plan}, which awaits approval"
    return ""
