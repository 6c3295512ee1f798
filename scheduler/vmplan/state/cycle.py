"""A cycle as the state sees it: the view that it starts from, and the admission of its choices.

The world moves on while a planner works, so each choice is checked again like any outside plan.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from vmplan.cluster.record import ARRIVALS, Errand, VMRecord, VMState
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.snapshot import Snapshot
from vmplan.plan.action import Action
from vmplan.plan.slots import Scope
from vmplan.plan.states import LIVE, READY
from vmplan.plan.submission import Plan
from vmplan.planners.placement.reservations import duration
from vmplan.planners.proposal import Choice, Holding, Move
from vmplan.planners.tenancy.preemption import PAUSE
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.snapshot import TenantSnapshot

_minded = operator.attrgetter("vm", "state", "host", "facts", "twin")
_FEW_DOUBTS = 16
"""So many VMs are held against their rules on the spot, which mostly spares the cycle a view."""


def snapshot_of(
    state: State, now: float, kind: type[Snapshot] = Snapshot, *, recycled: bool = False
) -> Snapshot:
    """The inventory's view, with what the ledger knows of open actions and slots."""
    snapshot, ledger = state.inventory.snapshot(kind, recycled=recycled), state.ledger
    snapshot.busy = set(ledger.chains)
    limits, rows = state.settings.limits, snapshot.hosts.rows
    snapshot.share[:] = 1 / (limits.per_host or float("inf"))
    for host in limits.hosts.keys() & rows.keys():
        snapshot.share[rows[host]] = 1 / (limits.hosts[host] or float("inf"))
    busy = ledger.dispatcher.busy_hosts()
    snapshot.queue[[rows[c.name] for c in busy]] = [
        (len(c.holders) + c.wanted) / c.limit for c in busy
    ]
    snapshot.delay = snapshot.queue / (1 + snapshot.queue)
    snapshot.stuck = state.triggers.stalls(now).hosts
    return snapshot


def begin(state: State, now: float) -> Snapshot | None:
    """A view for a planner to use up on any thread. None if there is nothing to decide."""
    inventory, cadence = state.inventory, state.cadence
    state.progress.settle(now)
    state.triggers.take_note(now)
    to_recheck = (
        inventory.to_recheck | inventory.in_breach if cadence.stirred else inventory.to_recheck
    )
    cadence.begin(now)
    inventory.unseen.clear()
    inventory.to_recheck = set()
    if len(to_recheck) <= _FEW_DOUBTS:
        to_recheck = {vm for vm in to_recheck if _at_fault(state, vm)}
    stuck_deploys = state.triggers.stuck_deploys(now)
    tenants = state.tenants
    barred = {name for name in tenants.hungry if _barred(state, tenants.applications[name])}
    hopeful = len(inventory.waiting) - sum(len(tenants.applications[n].waiting) for n in barred)
    if not (
        hopeful
        or to_recheck
        or stuck_deploys
        or state.triggers.evacuating
        or tenants.hungry - barred
    ):
        return None
    # Cycles never overlap, so each can have what the last one used.
    snapshot = snapshot_of(
        state, now, TenantSnapshot if tenants.hungry else Snapshot, recycled=True
    )
    if isinstance(snapshot, TenantSnapshot):
        snapshot.fill(tenants, barred)
        snapshot.preempt_at = cadence.preempt_at
    snapshot.to_recheck, snapshot.stuck_deploys = sorted(to_recheck), stuck_deploys
    for cluster in {action.cluster for action in stuck_deploys}:
        cap = state.ledger.caps.get(Scope.CLUSTER, cluster)
        snapshot.spare[cluster] = 0 if cap.paused else cap.limit - len(cap.holders)
    if now < cadence.search_at:
        snapshot.effort = 0
    return snapshot


def _barred(state: State, app: ApplicationRecord) -> bool:
    """Whether limits refuse all that an application waits for, and no cycle can change that."""
    if state.tenants.tree.preempts or app.placeholders:
        return False
    records = [state.inventory.vms[vm] for vm in app.waiting]
    shapes = {record.shape for record in records}
    reserving = any(record.reserved for record in records)
    return not reserving and all(state.tenants.objection(app, shape) for shape in shapes)


def _at_fault(state: State, vm: str) -> bool:
    """Whether a VM breaks a rule where it is, or is on record as breaking one."""
    record = state.inventory.vms.get(vm)
    if record is None or record.home is None:
        return False
    broken = state.inventory.rules().broken(record, record.home, Moment.STAY)
    return bool(record.breach or next(broken, None))


def end(state: State, snapshot: Snapshot | None, now: float) -> None:
    cadence, inventory = state.cadence, state.inventory
    if (
        inventory.waiting
        or state.triggers.evacuating
        or inventory.in_breach
        or state.tenants.hungry
    ):
        cadence.left_waiting(now)
    if inventory.waiting:
        newest = max(record.requested_at for record in inventory.waiting.values())
        cadence.see(newest + state.settings.tuning.reserve_after)
    if snapshot is not None and snapshot.effort <= 0 and cadence.search_at <= cadence.began_at:
        cadence.searched(now)
    if isinstance(snapshot, TenantSnapshot):
        if snapshot.preempted_in_vain:
            cadence.preempt_at = snapshot.wake_at = now + PAUSE
        cadence.by(snapshot.wake_at)


def admit(state: State, choices: Iterable[Choice], now: float) -> None:
    deploys: dict[str, Action] = {}
    for choice in choices:
        if choice.holding is not None:
            _submit(state, list(deploys.values()), Errand.NONE, now)
            deploys.clear()
            _hold(state, choice.holding)
            continue
        record = _current(state, choice.record)
        if record is None or any(_current(state, move.record) is None for move in choice.moves):
            state.cadence.urgent = True
        elif choice.note is not None:
            _note(state, record, choice.note, now)
        elif choice.host is not None and not (choice.moves or choice.instead_of):
            if choice.host in state.inventory.hosts and _swaps(state, choice):
                deploys[record.vm.id] = _deploy(state, choice, deploys)
        else:
            _submit(state, list(deploys.values()), Errand.NONE, now)
            deploys.clear()
            _admit_whole(state, choice, now)
    _submit(state, list(deploys.values()), Errand.NONE, now)


def _current(state: State, seen: VMRecord) -> VMRecord | None:
    """A VM's record, unless it has changed in a way that the planner would have minded."""
    record = state.inventory.vms.get(seen.vm.id)
    if record is None or record is seen:
        return record
    same = _minded(record) == _minded(seen)
    return record if same and record.retry_at <= seen.retry_at else None


def _note(state: State, record: VMRecord, note: Mapping[str, Any], now: float) -> None:
    inventory, noted = state.inventory, record._replace(**note)
    book = inventory.hosts.get(noted.reserved or "")
    if noted == record or (noted.reserved and (book is None or book.status.unschedulable)):
        return
    if noted.lapses > record.lapses and record.reserved is not None:
        until = now + duration(state.settings.tuning, record)
        inventory.set_status(record.reserved, unreserved_until=until)
    state.lifecycle.update(noted)


def _hold(state: State, holding: Holding) -> None:
    tenants = state.tenants
    app = tenants.applications.get(holding.application)
    if app is None or app.order != holding.order:
        return
    for index, host in holding.hosts.items():
        placeholder, book = app.placeholders.get(index), state.inventory.hosts.get(host)
        if placeholder is not None and placeholder.pending:
            size = app.size(placeholder.task_group)
            closed = book is None or book.status.unschedulable or book.short_to_claim(size)
            if closed or tenants.objection(app, size):
                state.cadence.refused()
            else:
                tenants.set_placeholder(app, index, placeholder._replace(host=host))


def _swaps(state: State, choice: Choice) -> bool:
    """Hand a VM its placeholder's room, if it has one. False if that is no longer there."""
    vm = choice.record.vm
    if choice.placeholder is None or (app := state.tenants.of(vm)) is None:
        return True
    placeholder = app.placeholders.get(choice.placeholder)
    if placeholder is None or not placeholder.idle:
        state.cadence.refused()
        return False
    in_place = placeholder.host == choice.host
    taken = placeholder._replace(taker=vm.id, taken=choice.record.shape, in_place=in_place)
    state.tenants.set_placeholder(app, choice.placeholder, taken)
    return True


def _deploy(state: State, choice: Choice, planned: Mapping[str, Action]) -> Action:
    vm, ledger, host = choice.record.vm, state.ledger, choice.host or ""
    after: list[str | int] = [move.record.vm.id for move in choice.moves]
    # A follower starts after its leader has arrived, so that it never runs there alone.
    for leader in vm.beside:
        if leader in planned:
            after.append(leader)
        elif leader in ledger.chains:
            last = ledger.records[ledger.chains[leader][-1]]
            after += [last.action.id] * (last.state in LIVE and last.action.operation in ARRIVALS)
    cluster = state.inventory.hosts[host].host.cluster
    return Action.deploy(
        vm.id, host=host, cluster=cluster, priority=state.tenants.priority(vm), after=after
    )


def _admit_whole(state: State, choice: Choice, now: float) -> None:
    inventory, ledger = state.inventory, state.ledger
    hosts = {choice.host, *(move.host for move in choice.moves)} - {None}
    drained = any(move.record.host in inventory.draining for move in choice.moves)
    if not hosts <= inventory.hosts.keys() or (choice.errand is Errand.DRAIN and not drained):
        state.cadence.urgent = True
        return
    if choice.instead_of:
        old = ledger.records.get(choice.instead_of)
        if old is None or old.state is not READY or old.sends:
            return
        ledger.cancel(choice.instead_of, now, f"its VM starts sooner on {choice.host}")
    priority = state.tenants.priority(choice.record.vm)
    actions = [action for move in choice.moves for action in _steps(move, priority)]
    if choice.host is not None:
        actions.append(_deploy(state, choice, {}))
    _submit(state, actions, choice.errand, now)
    record = inventory.vms[choice.record.vm.id]
    if choice.errand is Errand.PREEMPT and record.state is VMState.STARTING:
        inventory.put(record._replace(preempted=True))


def _steps(move: Move, priority: int) -> list[Action]:
    vm, home = move.record.vm.id, move.record.host or ""
    if move.host is not None:
        return [
            Action.migrate(vm, source=home, host=move.host, priority=priority, after=move.after)
        ]
    # A VM that is merely off keeps its capacity.
    running = move.record.state is VMState.RUNNING
    stop = [Action.poweroff(vm, host=home, priority=priority)] * running
    return [*stop, Action.terminate(vm, host=home, priority=priority)]


def _submit(state: State, actions: list[Action], errand: Errand, now: float) -> None:
    """Merge a planner's actions. With an errand they stand or fall together."""
    if not actions:
        return
    state.lifecycle.errand = errand or Errand.PLACE
    receipt = state.submit(Plan(actions), now)
    state.lifecycle.errand = Errand.NONE
    if receipt.refused:
        state.cadence.refused()
        for refusal in receipt.refused:
            record = state.inventory.vms.get(refusal.action.vm)
            if record and record.host is None and (app := state.tenants.of(record.vm)):
                state.tenants.end_swap(app, record.vm.id, confirmed=False)
        for action in receipt.accepted if errand else ():
            state.ledger.cancel(action.id, now, f"it went with {receipt.refused[0]}")
