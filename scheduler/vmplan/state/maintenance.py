"""Taking hosts out of service and back, and how far a drain has come. Asking twice is harmless."""

from collections.abc import Mapping
from typing import Literal

import attrs

from vmplan.cluster.record import ARRIVALS, Errand
from vmplan.cluster.standing import Hold
from vmplan.cluster.view import View
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.states import UNSENT, UNSETTLED, ActionRecord
from vmplan.planners.diagnosis import no_move
from vmplan.state.cycle import view_of
from vmplan.state.state import State
from vmplan.values import some

_MOST_BLOCKERS = 100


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
    if not state.inventory.book(host).standing.hold:
        state.inventory.restand(host, hold=Hold.CORDONED)
        turn_away(state, host, now)


def drain(state: State, host: str, now: float) -> None:
    book = state.inventory.book(host)
    if book.standing.hold in (Hold.NONE, Hold.CORDONED):
        state.inventory.restand(host, hold=Hold.DRAINED, evacuees=len(book.residents))
        turn_away(state, host, now)
        state.cadence.search_at = 0


def undrain(state: State, host: str, now: float) -> None:
    """End a cordon, a drain, a fence or a rest. Migrations in flight are followed to their end."""
    inventory = state.inventory
    book = inventory.book(host)
    if book.standing.hold == Hold.FENCED and book.residents:
        raise InputError(_unsettled(state, host))
    drained = host in inventory.draining
    inventory.restand(host, hold=Hold.NONE, evacuees=0)
    state.lifecycle.health.pardon(host)
    # Also the moves that only made room for this drain. Another drain plans its own again.
    for record in list(state.ledger.records.values()) if drained else ():
        action = record.action
        if action.source not in (None, *inventory.draining) and (
            inventory.vms[action.vm].errand is Errand.DRAIN
        ):
            state.ledger.cancel(action.id, now, f"the drain of {host} was called off")


def fence(state: State, host: str, now: float) -> None:
    """Take note that a host is down for certain, so that its VMs may start elsewhere.

    Its migrations may have left the VM alive on the other host, so they await their results.
    """
    state.inventory.book(host)
    state.inventory.restand(host, hold=Hold.FENCED, evacuees=0)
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
    if not (fenced or book.standing.hold == Hold.FENCED):
        if vms := sorted({*book.residents, *(action.vm for action in sent)}):
            raise InputError(
                f"{host} still has {some(vms)}; drain it, or confirm that it is fenced"
            )
    elif any(action.source for action in sent):
        raise InputError(_unsettled(state, host))
    if book.residents or sent:
        fence(state, host, now)
    for record in _touching(state, host):
        state.ledger.cancel(record.action.id, now, f"{host} was decommissioned")
    state.inventory.remove_host(host)


def occupy(state: State, host: str, resources: Mapping[str, float]) -> None:
    state.add_hosts([attrs.evolve(state.inventory.book(host).host, occupied=resources)])


def turn_away(state: State, host: str, now: float) -> None:
    """Cancel the unsent arrivals at a host that is closed, so that they need not await a slot."""
    book = state.inventory.hosts[host]
    for record in _touching(state, host) if book.vms > len(book.residents) else ():
        if record.action.host == host and record.action.operation in ARRIVALS:
            state.ledger.cancel(record.action.id, now, f"stale: {host} is {book.standing.closed}")


def drain_status(state: State, host: str, now: float, view: View | None = None) -> DrainStatus:
    book, ledger = state.inventory.book(host), state.ledger
    drained = host in state.inventory.draining
    idle = [vm for vm in sorted(book.residents) if vm not in ledger.chains] if drained else []
    blockers = []
    for vm in idle[:_MOST_BLOCKERS]:
        view = view or view_of(state, now)
        causes = no_move(view, state.inventory.vms[vm], state.settings.tuning, now)
        blockers += [Blocker(vm=vm, reason=cause.message) for cause in causes[:1]]
    moves = [r.action for vm in book.residents for r in state.chain(vm) if r.action.source == host]
    progress: Literal["none", "moving", "blocked", "done"] = "none"
    if drained:
        stuck = book.vms == len(idle) and len(blockers) == len(idle[:_MOST_BLOCKERS])
        progress = "done" if not book.vms else "blocked" if stuck else "moving"
    return DrainStatus(
        host=host,
        reason=book.standing.closed,
        progress=progress,
        total=max(book.standing.evacuees, book.vms),
        left=book.vms,
        moves=sorted(moves, key=lambda action: action.id),
        blockers=blockers,
    )


def _touching(state: State, host: str) -> list[ActionRecord]:
    records = state.ledger.records.values()
    return [record for record in records if host in (record.action.host, record.action.source)]


def _unsettled(state: State, host: str) -> str:
    moves = some(str(r.action) for r in _touching(state, host) if r.action.source)
    return f"{host} cannot be let go until there is a result for {moves}; see `vmplan resolve`"
