"""Taking hosts out of service and back. Asking twice is harmless."""

from vmplan.cluster.host_status import Hold
from vmplan.cluster.record import ARRIVALS, Errand
from vmplan.cluster.rules.terms import ties
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.plans import PlanState
from vmplan.plan.states import UNSENT, UNSETTLED, ActionRecord
from vmplan.state.state import State
from vmplan.values import some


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
