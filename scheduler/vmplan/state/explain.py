"""Why a VM or an action waits, worked out from the state at the moment of asking."""

from collections.abc import Iterable

import attrs

from vmplan.cluster.vm import VMRecord, VMState
from vmplan.errors import InputError
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING, TIMEOUT, WAITING, ActionRecord
from vmplan.planners.diagnosis import no_room
from vmplan.state.state import State


@attrs.frozen(kw_only=True)
class Explanation:
    """Where one VM stands, and why. `str()` gives it as text."""

    vm: str
    state: VMState | None
    """None from an executor alone, which knows only actions."""
    host: str | None
    summary: str
    causes: list[str] = attrs.Factory(list)
    outcome_unknown: bool = False
    actions: list[ActionRecord] = attrs.Factory(list)
    """Its open actions, in their order."""
    last: ActionRecord | None = None
    """Its last settled action, if that was recent."""

    def __str__(self) -> str:
        return "\n  ".join([f"{self.vm}: {self.summary}", *self.causes])


def explain(state: State, vm_id: str, now: float) -> Explanation:
    found = _look_up(state, vm_id, now)
    if not (found.actions or found.last or vm_id in state.inventory.vms):
        raise InputError(f"unknown VM {vm_id!r}: it has no request and no recent action")
    return found


def at_rest(state: State, vm_id: str, now: float) -> Explanation | None:
    """A VM's explanation, once nothing more will happen to it unless someone acts."""
    vm = state.inventory.vms.get(vm_id)
    if chain := state.ledger.chains.get(vm_id):
        if state.ledger.records[chain[0]].state is not TIMEOUT:
            return None
    elif vm is not None and (vm.released or vm.state is VMState.WAITING):
        return None
    return _look_up(state, vm_id, now)


def _look_up(state: State, vm_id: str, now: float) -> Explanation:
    ledger = state.ledger
    vm, last = state.inventory.vms.get(vm_id), ledger.last.get(vm_id)
    chain = [ledger.records[action_id] for action_id in ledger.chains.get(vm_id, ())]
    if chain:
        lines = _progress(state, chain[0], now) + [f"then {r.action}" for r in chain[1:]]
        lines += ["it is released"] * bool(vm and vm.released)
    elif vm is not None:
        lines = why_unplaced(state, vm, now) if vm.host is None else _resident(vm, now)
    elif last is not None:
        lines = ["gone; " * state.places + f"its last action, {last.action}, ended in {last.state}"]
        lines += [last.detail] * bool(last.detail)
    else:
        lines = ["gone, or never known" if state.places else "it has no open or recent action"]
    return Explanation(
        vm=vm_id,
        state=vm.state if vm else VMState.GONE if state.places else None,
        host=vm.host if vm else None,
        summary=lines[0],
        causes=lines[1:],
        outcome_unknown=any(map(in_doubt, chain)),
        actions=chain,
        last=last,
    )


def in_doubt(record: ActionRecord) -> bool:
    return record.state is TIMEOUT or (record.state is APPLYING and bool(record.detail))


def why_unsent(state: State, record: ActionRecord, now: float) -> list[str]:
    """All that holds back a WAITING or READY action."""
    ledger, action = state.ledger, record.action
    if record.state is WAITING:
        causes = []
        if ledger.plans.records[record.plan].expires_at is not None:
            causes.append(f"plan {record.plan} awaits approval")
        if unmet := ledger.unmet[action.id]:
            causes.append(f"follows {some(str(ledger.records[i].action) for i in sorted(unmet))}")
        return causes
    cluster, *hosts = ledger.caps.of(action)
    causes = ["dispatch is paused"] * ledger.paused
    causes += [f"cluster {cluster.name} is paused"] * cluster.paused
    causes += [_held(state, cap, now) for cap in hosts if not cap.admits(action.id)]
    if len(cluster.holders) >= cluster.limit:
        causes.append(f"cluster {cluster.name} is at its cap of {cluster.limit}")
    return causes or ["it goes in the next dispatch pass"]


def why_unplaced(state: State, record: VMRecord, now: float) -> list[str]:
    """A summary of why a VM has no host, and then the causes."""
    lines = no_room(state.inventory.columns(), record) or [record.veto] * bool(record.veto)
    if record.retry_at > now:
        return [f"is tried again in {span(max(1, record.retry_at - now))}: {record.detail}", *lines]
    if not lines:
        return [
            f"is tried again now: {record.detail}" if record.detail else "waits for the next cycle"
        ]
    return lines + [record.detail] * bool(record.detail)


def holding(record: ActionRecord, now: float) -> str:
    """An action as the holder of a slot."""
    action = record.action
    return f"{action.vm} (#{action.id} {action.operation}, {span(now - record.changed_at)})"


def span(seconds: float) -> str:
    """A duration, short and to about two figures."""
    whole = max(0, round(seconds))
    if whole < 120:
        return f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 2 * 86400:
        return f"{whole // 3600}h{whole // 60 % 60:02}m"
    return f"{whole // 86400}d{whole // 3600 % 24:02}h"


def _progress(state: State, record: ActionRecord, now: float) -> list[str]:
    action, age = record.action, span(now - record.changed_at)
    if record.state is TIMEOUT:
        return [
            f"outcome unknown: {action} timed out {age} ago",
            record.detail,
            f"a late result, a probe or `vmplan resolve {action.id} done|failed` settles it",
        ]
    if record.deadline is not None:
        deadline = f"it times out in {span(record.deadline - now)}"
        if record.detail:
            return [f"outcome unknown: {action} was sent {age} ago", record.detail, deadline]
        return [f"{action} has been applying for {age}", deadline]
    first, *rest = why_unsent(state, record, now)
    return [f"{action} has waited {span(now - record.submitted_at)}: {first}", *rest]


def _resident(record: VMRecord, now: float) -> list[str]:
    lines = [f"{record.state} on {record.host}"]
    if record.released:
        lines.append(f"it is released, and is terminated in {span(record.retry_at - now)}")
        lines += [record.detail] * bool(record.detail)
    return lines


def _held(state: State, cap: Cap, now: float) -> str:
    if len(cap.holders) < cap.limit:
        return f"{cap.name} keeps its slot for {cap.keeper}"
    records = state.ledger.records
    holders = some(holding(records[action_id], now) for action_id in sorted(cap.holders))
    if cap.scope is Scope.HOST:
        return f"{cap.name} is busy with {holders}"
    direction = "into" if cap.scope is Scope.MIGRATIONS_IN else "out of"
    return f"migrations {direction} {cap.name} are at their cap: {holders}"


def some(texts: Iterable[str], most: int = 3) -> str:
    """The first few of a list, and how many more there are."""
    items = list(texts)
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)
