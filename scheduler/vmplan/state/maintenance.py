"""Taking hosts out of service and back, and how far a drain has come. Asking twice is harmless."""

from typing import Literal

import attrs

from vmplan.cluster.host_status import Hold
from vmplan.cluster.record import ARRIVALS, Errand
from vmplan.cluster.rules.ruleset import RIVALRIES
from vmplan.cluster.rules.terms import ties
from vmplan.cluster.snapshot import Snapshot
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.plans import PlanState
from vmplan.plan.states import TIMEOUT, UNSENT, UNSETTLED, ActionRecord
from vmplan.planners.diagnosis import no_move
from vmplan.state.cycle import snapshot_of
from vmplan.state.state import State
from vmplan.values import some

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


def cordon(state: State, host: str, now: float) -> None:
    if not state.inventory.book(host).status.hold:
        state.inventory.set_status(host, hold=Hold.CORDONED)
        cancel_arrivals(state, host, now)


def drain(state: State, host: str, now: float) -> None:
    book = state.inventory.book(host)
    if book.status.hold in (Hold.NONE, Hold.CORDONED):
        evacuees = len(book.residents) + len(book.status.strays)
        state.inventory.set_status(host, hold=Hold.DRAINED, evacuees=evacuees)
        _drop_proposals(state, host, now)
        cancel_arrivals(state, host, now)
        state.cadence.search_at = 0
        for record in [state.inventory.vms[vm] for vm in book.residents]:
            if record.veto:
                state.lifecycle.update(record._replace(veto=""))


def undrain(state: State, host: str, now: float) -> None:
    """End a cordon, a drain, a fence or a rest. Migrations in flight are followed to their end."""
    inventory = state.inventory
    book = inventory.book(host)
    # A migration into it may yet turn out to have ended before the host went down.
    if book.status.hold == Hold.FENCED and (book.residents or _touching(state, host)):
        raise InputError(_unsettled(state, host))
    drained = host in inventory.draining
    inventory.set_status(host, hold=Hold.NONE, evacuees=0)
    state.lifecycle.health.pardon(host)
    for action in _needless(state) if drained else ():
        state.ledger.cancel(action.id, now, f"the drain of {host} was called off")


def _needless(state: State) -> list[Action]:
    """The unsent moves of drains that take no VM off a drained host, and part no convoy.

    That includes those that only made room. Another drain plans its own again.
    """
    inventory, hosts = state.inventory, state.inventory.columns()
    moves = {
        r.action.vm: r.action
        for r in state.ledger.records.values()
        if r.state in UNSENT
        and r.action.source not in (None, *inventory.draining)
        and inventory.vms[r.action.vm].errand is Errand.DRAIN
    }

    def follows(action: Action) -> bool:
        return any(
            hosts.places(by)[hosts.rows[end]] != hosts.places(by)[hosts.rows[action.source or ""]]
            for other, by in ties(inventory.vms[action.vm].vm, inventory.affinity)
            if other not in moves
            for end in inventory.affinity.routes[other].final
        )

    while needed := [vm for vm, action in moves.items() if follows(action)]:
        for vm in needed:
            del moves[vm]
    return list(moves.values())


def fence(state: State, host: str, now: float) -> None:
    """Take note that a host is down for certain, so that its VMs may start elsewhere.

    Its migrations may have left the VM alive on the other host, so they await their results.
    """
    state.inventory.book(host)
    if why := state.settings.no_fence:
        raise InputError(f"{host} cannot be fenced: {why}")
    state.inventory.set_status(host, hold=Hold.FENCED, evacuees=0, fenced_at=now, strays=())
    _drop_proposals(state, host, now)
    why = f"{host} was fenced"
    for record in _touching(state, host):
        action = record.action
        if record.state in UNSENT:
            state.ledger.cancel(action.id, now, why)
        elif action.source is None:
            ends = action.operation is Operation.TERMINATE
            state.ledger.report(action.id, Outcome.DONE if ends else Outcome.FAILED, now, why)
    state.clear_fenced(now)


def decommission(state: State, host: str, fenced: bool, now: float) -> None:
    """Forget a host. One that has VMs must be fenced. An unknown host is passed over."""
    if (book := state.inventory.hosts.get(host)) is None:
        return
    sent = [r.action for r in _touching(state, host) if r.state in UNSETTLED]
    if not (fenced or book.status.hold == Hold.FENCED):
        strays = (stray.vm for stray in book.status.strays)
        if vms := sorted({*book.residents, *strays, *(action.vm for action in sent)}):
            otherwise = (
                "If it is powered off, confirm that it is fenced, "
                "which starts its VMs anew on other hosts"
            )
            if why := state.settings.no_fence:
                otherwise = f"It cannot be fenced: {why}"
            raise InputError(f"{host} still has {some(vms)}; drain it. {otherwise}")
    elif any(action.source for action in sent):
        raise InputError(_unsettled(state, host))
    if book.residents or book.status.strays or sent:
        fence(state, host, now)
    for record in _touching(state, host):
        state.ledger.cancel(record.action.id, now, f"{host} was decommissioned")
    state.inventory.remove_host(host, now)
    state.inventory.openings += 1  # A cycle that is under way may have chosen it.


def cancel_arrivals(state: State, host: str, now: float) -> None:
    """Cancel the unsent arrivals at a host that is closed, so that they need not await a slot."""
    book = state.inventory.hosts[host]
    for record in _touching(state, host) if book.vms > len(book.residents) else ():
        if record.action.host == host and record.action.operation in ARRIVALS:
            state.ledger.cancel(
                record.action.id, now, f"stale: {host} is {book.status.unschedulable}"
            )


def drain_status(
    state: State, host: str, now: float, snapshot: Snapshot | None = None
) -> DrainStatus:
    book, ledger = state.inventory.book(host), state.ledger
    drained = host in state.inventory.draining
    names = set(book.residents) if drained else set()
    if drained and book.vms > len(names):
        names.update(record.action.vm for record in _touching(state, host))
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


def _drop_proposals(state: State, host: str, now: float) -> None:
    """A plan that awaits approval would keep the host's VMs busy, and is out of date anyway."""
    why = f"{host} is {state.inventory.hosts[host].status.unschedulable}"
    for plan_id in sorted({record.plan for record in _touching(state, host)}):
        plan = state.ledger.plans.records[plan_id]
        if plan.state is PlanState.PROPOSED:
            state.ledger.cancel_plan(plan, now, why)


def _touching(state: State, host: str) -> list[ActionRecord]:
    records = state.ledger.records.values()
    return [record for record in records if host in (record.action.host, record.action.source)]


def _unsettled(state: State, host: str) -> str:
    moves = some(str(r.action) for r in _touching(state, host) if r.action.source)
    return f"{host} cannot be let go until there is a result for {moves}; see `vmplan resolve`"
