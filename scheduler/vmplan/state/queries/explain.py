"""Why a VM or an action waits, worked out from the state at the moment of asking."""

from collections.abc import Iterator

import attrs

from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.rules.rule import Moment
from vmplan.errors import InputError
from vmplan.plan.action import Operation
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING, TIMEOUT, UNSENT, WAITING, ActionRecord
from vmplan.planners.diagnosis import WaitReason, no_host, no_move
from vmplan.planners.snapshot import Snapshot
from vmplan.planners.tenancy.gangs import never_fits, stand_in
from vmplan.state.state import State
from vmplan.tenants.application import FINISHED
from vmplan.tenants.record import task_group_of
from vmplan.values import some, span


@attrs.frozen(kw_only=True)
class Explanation:
    """Where one VM stands, and why. `str()` gives it as text."""

    vm: str
    state: VMState | None
    """None from an executor alone, which knows only actions."""
    host: str | None
    summary: str
    causes: list[str] = attrs.Factory(list)
    reasons: list[WaitReason] = attrs.Factory(list)
    """What holds it back, as data. `summary` and `causes` say the same in words."""
    outcome_unknown: bool = False
    actions: list[ActionRecord] = attrs.Factory(list)
    """Its open actions, in their order."""
    last: ActionRecord | None = None
    """Its last settled action, if that was recent."""

    def __str__(self) -> str:
        return "\n  ".join([f"{self.vm}: {self.summary}", *self.causes])


def explain(state: State, vm_id: str, now: float) -> Explanation:
    found = _look_up(state, vm_id, now)
    if vm_id in state.inventory.strays and vm_id not in state.inventory.vms:
        raise InputError(state.inventory.unknown_vm(vm_id))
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
    reasons: list[WaitReason] = []
    if chain:
        reasons = why_unsent(state, chain[0], now) if chain[0].state in UNSENT else []
        lines = _progress(chain[0], reasons, now) + [f"then {r.action}" for r in chain[1:]]
        lines += ["it is released"] * bool(vm and vm.released)
    elif vm is not None:
        placed = vm.host is not None
        reasons = list(_troubles(state, vm, now)) if placed else why_unplaced(state, vm, now)
        lines = [f"{vm.state} on {vm.host}"] * placed + [reason.message for reason in reasons]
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
        reasons=reasons,
        outcome_unknown=any(map(in_doubt, chain)),
        actions=chain,
        last=last,
    )


def in_doubt(record: ActionRecord) -> bool:
    return record.state is TIMEOUT or (record.state is APPLYING and bool(record.detail))


def why_unsent(state: State, record: ActionRecord, now: float) -> list[WaitReason]:
    """All that holds back a WAITING or READY action."""
    ledger, action = state.ledger, record.action
    causes = []
    if record.state is WAITING:
        if ledger.plans.records[record.plan].expires_at is not None:
            causes.append(WaitReason("approval", f"plan {record.plan} awaits approval"))
        if unmet := [ledger.records[i].action for i in sorted(ledger.unmet[action.id])]:
            causes.append(
                WaitReason("dependency", f"follows {some(map(str, unmet))}", vm=unmet[0].vm)
            )
        return causes
    cluster, *hosts = ledger.caps.of(action)
    if ledger.paused:
        why = f": {state.why_paused}" if state.why_paused else ""
        causes.append(WaitReason("paused", f"dispatch is paused{why}"))
    causes += [WaitReason("paused", f"cluster {cluster.name} is paused")] * cluster.paused
    causes += [_held(state, cap, now) for cap in hosts if not cap.admits(action.id)]
    if len(cluster.holders) >= cluster.limit:
        causes.append(
            WaitReason("slot", f"cluster {cluster.name} is at its cap of {cluster.limit}")
        )
    return causes or [WaitReason("turn", "it goes in the next dispatch pass")]


def why_unplaced(
    state: State, record: VMRecord, now: float, snapshot: Snapshot | None = None
) -> list[WaitReason]:
    """Why a VM has no host, the main cause first."""
    if record.state is VMState.PARKED:
        after = f" after {record.failures} failures" * bool(record.failures)
        advice = "`vmplan retry` queues it again; `vmplan release` forgets it and its data for good"
        if record.missing_at is not None:
            advice += ". If it runs unseen, `retry` starts it a second time"
        if (app := state.tenants.of(record.vm)) and app.state in FINISHED:
            advice = "add the application anew, and request its VMs again"
        return [
            WaitReason("parked", f"parked{after}: {record.detail}"),
            WaitReason("parked", advice),
        ]
    snapshot = snapshot or state.snapshot()
    causes = _limited(state, record, snapshot, now)
    causes = causes or no_host(snapshot, record, state.settings.tuning, now)
    causes = causes or [WaitReason("filter", record.veto)] * bool(record.veto)
    if causes and record.reserved is not None:
        text = f"it has reserved {record.reserved} for {span(record.reserved_until - now)} more"
        causes.append(WaitReason("reserved", text, host=record.reserved))
    if record.retry_at > now:
        wait = span(max(1, record.retry_at - now))
        return [WaitReason("backoff", f"is tried again in {wait}: {record.detail}"), *causes]
    if not causes:
        retried = f"is tried again now: {record.detail}"
        return [WaitReason("turn", retried if record.detail else "waits for the next cycle")]
    return causes + [WaitReason("history", record.detail)] * bool(record.detail)


def holding(record: ActionRecord, now: float) -> str:
    """An action as the holder of a slot."""
    action = record.action
    return f"{action.vm} (#{action.id} {action.operation}, {span(now - record.changed_at)})"


def _progress(record: ActionRecord, reasons: list[WaitReason], now: float) -> list[str]:
    action, age = record.action, span(now - record.changed_at)
    if record.state is TIMEOUT:
        lines = [
            f"outcome unknown: {action} timed out {age} ago",
            record.detail,
            f"a late result, a probe or `vmplan resolve {action.id} done|failed` settles it",
        ]
        if action.operation is Operation.DEPLOY:
            lines.append("`failed` starts the VM again, so it runs twice if this one did start")
        return lines
    if record.deadline is not None:
        deadline = f"it times out in {span(record.deadline - now)}"
        if record.detail:
            return [f"outcome unknown: {action} was sent {age} ago", record.detail, deadline]
        return [f"{action} has been applying for {age}", deadline]
    first, *rest = (reason.message for reason in reasons)
    return [f"{action} has waited {span(now - record.submitted_at)}: {first}", *rest]


def _limited(state: State, record: VMRecord, snapshot: Snapshot, now: float) -> list[WaitReason]:
    """What its application's gang or limits have against a VM."""
    if (app := state.tenants.of(record.vm)) is None:
        return []
    tuning, placeholders = state.settings.tuning, app.placeholders.values()
    if pending := [p for p in placeholders if p.pending and not app.whole]:
        text = (
            f"its gang has room for {len(placeholders) - len(pending)} of {len(placeholders)}, "
            f"and times out in {span((app.gang_until or now) - now)}"
        )
        member = stand_in(app.task_groups[pending[0].task_group])
        why = never_fits(snapshot, app) or state.tenants.objection(app, member.shape)
        rest = [WaitReason("gang", why)] if why else no_host(snapshot, member, tuning, now)
        return [
            WaitReason("gang", text),
            *(rest or [WaitReason("gang", "another gang is gathering room")]),
        ]
    group = task_group_of(record.vm, app.task_groups)
    if held := [p for p in placeholders if p.idle and p.task_group == group]:
        refusals = [snapshot.forbids(record, p.host or "", Moment.PLAN) for p in held]
        if not all(refusals):
            return [WaitReason("turn", "it takes its placeholder in the next cycle")]
        return no_host(snapshot, record, tuning, now)
    whys = (account.objection(record.shape, not app.tracked) for account in app.accounts)
    return [WaitReason("quota", f"over a limit: {why}") for why in whys if why]


def _troubles(state: State, record: VMRecord, now: float) -> Iterator[WaitReason]:
    """What is amiss with a VM that has a host and no action."""
    inventory, host = state.inventory, record.host or ""
    if record.released:
        wait = span(record.retry_at - now)
        yield WaitReason("released", f"it is released, and is terminated in {wait}")
        yield from [WaitReason("history", record.detail)] * bool(record.detail)
        return
    must_move = host in inventory.draining
    if record.twin and not must_move:
        yield WaitReason("twin", record.twin)
    for check, blame in inventory.rules().broken(record, host, Moment.STAY):
        text = f"it breaks a {'hard' if check.hard else 'soft'} rule: {blame.text}"
        yield WaitReason("breach", text, host=host, vm=blame.rival)
        must_move |= check.hard
    if must_move or inventory.hosts[host].status.lost:
        causes = no_move(state.snapshot(), record, state.settings.tuning, now)
        for cause in causes[:1]:
            yield attrs.evolve(cause, message=f"it cannot leave {host}: {cause.message}")
        yield from causes[1:]


def _held(state: State, cap: Cap, now: float) -> WaitReason:
    if cap.keeper is not None and len(cap.holders) < cap.limit:
        text = f"{cap.name} keeps its slot for {cap.keeper}"
        return WaitReason("slot", text, host=cap.name, vm=cap.keeper.vm)
    records = state.ledger.records
    holders = some(holding(records[action_id], now) for action_id in sorted(cap.holders))
    text = f"{cap.name} is busy with {holders}"
    if cap.scope is not Scope.HOST:
        direction = "into" if cap.scope is Scope.MIGRATIONS_IN else "out of"
        text = f"migrations {direction} {cap.name} are at their cap: {holders}"
    return WaitReason("slot", text, host=cap.name, vm=cap.holders[min(cap.holders)].vm)
