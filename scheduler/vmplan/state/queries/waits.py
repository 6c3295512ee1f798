"""Why an action is not sent or a VM has no host, and since when."""

import itertools

from vmplan.cluster.record import VMRecord, VMState
from vmplan.cluster.rules.rings import unplaced_ring
from vmplan.plan.action import Cause, Operation, subject, unsupported, verb
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import APPLYING, WAITING, ActionRecord
from vmplan.planners.diagnosis import WaitReason, no_host
from vmplan.planners.snapshot import Snapshot
from vmplan.state.queries.protection import HeldBack
from vmplan.state.queries.tenant_waits import tenant_notes, tenant_reasons
from vmplan.state.state import State
from vmplan.tenants.application import FINISHED
from vmplan.values import some, span

_BESIDE_HEADROOM = "gang", "reserved", "unreserved"
"""The kinds of reason that a request may have although there is room for it."""


def waits_since(state: State, record: ActionRecord) -> float:
    """When the wait of an unsent action began. A deploy carries on the wait of its VM."""
    plan, vm = state.ledger.plans.records[record.plan], state.inventory.vms.get(record.action.vm)
    if vm is not None and record.action.operation is Operation.DEPLOY and vm.home is None:
        return vm.waiting_since
    return max(record.submitted_at, plan.approved_at)


def why_unsent(state: State, record: ActionRecord, now: float) -> list[WaitReason]:
    """Everything that holds back a WAITING or READY action."""
    ledger, action = state.ledger, record.action
    reasons = []
    if record.state is WAITING:
        if not ledger.plans.records[record.plan].approved:
            reasons.append(WaitReason("approval", f"plan {record.plan} awaits approval"))
        if unmet := [ledger.records[i].action for i in sorted(ledger.unmet[action.id])]:
            if others := [earlier for earlier in unmet if not earlier.is_prefetch]:
                text = f"follows {some(map(str, others))}"
                reasons.append(WaitReason("dependency", text, vm=others[0].vm or None))
            downloads = (ledger.records[earlier.id] for earlier in unmet if earlier.is_prefetch)
            reasons += [_image_reason(state, download, now) for download in downloads]
        return reasons
    if action.id in ledger.held:
        lost = ledger.lost_host(action)
        text = f"{lost} is {state.inventory.hosts[lost].status.out_of_reach}"
        advice = (
            f"it is sent once {lost} is back. If {lost} is powered off, "
            "`vmplan fence` ends the wait, and restarts its VMs on other hosts"
        )
        return [WaitReason("unreachable", line, host=lost) for line in (text, advice)]
    cluster, *hosts = ledger.caps.of(action)
    if ledger.paused:
        why = f": {state.why_paused}" if state.why_paused else ""
        reasons.append(WaitReason("paused", f"dispatch is paused{why}"))
    if cluster.paused:
        reasons.append(WaitReason("paused", f"cluster {cluster.name} is paused"))
    reasons += [_slot_reason(state, cap, now) for cap in hosts if not cap.admits(action.id)]
    if len(cluster.holders) >= cluster.limit:
        text = f"cluster {cluster.name} is at its cap of {cluster.limit}"
        if cluster.pool:
            text += f" for {cluster.pool}"
        reasons.append(WaitReason("slot", text))
    elif action.cause is Cause.ANNOUNCE and len(cluster.holders) + cluster.spare >= cluster.limit:
        text = f"cluster {cluster.name} keeps its last download slots for images that VMs need"
        reasons.append(WaitReason("slot", text))
    return reasons or [WaitReason("turn", "it goes in the next dispatch pass")]


def why_unplaced(
    state: State,
    record: VMRecord,
    now: float,
    snapshot: Snapshot | None = None,
    most: int = 100,
    held: HeldBack | None = None,
) -> list[WaitReason]:
    """Why a VM has no host, the main reason first. The costly ones after `most` are left out."""
    if record.state is VMState.PARKED:
        parked = f"parked after {record.failures} failures" if record.failures > 1 else "parked"
        advice = "`vmplan retry` queues it again; `vmplan release` forgets it for good"
        if record.missing_at is not None:
            advice += ". If it runs unseen, `retry` starts it a second time"
        if (app := state.tenants.of(record.vm)) and app.state in FINISHED:
            advice = "add the application again, and request its VMs again"
        return [WaitReason("parked", f"{parked}: {record.detail}"), WaitReason("parked", advice)]
    if Operation.DEPLOY not in state.ledger.operations:
        return [WaitReason("unsupported", unsupported(Operation.DEPLOY))]
    snapshot = snapshot or state.snapshot()
    reasons = list(itertools.islice(tenant_reasons(state, record, snapshot, now), most))
    reasons = reasons or no_host(snapshot, record, state.settings.tuning, now)
    if all(reason.kind in _BESIDE_HEADROOM for reason in reasons):
        reasons[:0] = (held or HeldBack(state, snapshot, now)).reasons(record)
    if record.veto and not reasons:
        reasons = [WaitReason("filter", record.veto)]
    if reasons and (note := _reservation_note(state, record, snapshot, reasons[0], now)):
        reasons.append(note)
    if reasons and most > 1:
        reasons += tenant_notes(state, record, reasons[0], now)
    if record.retry_at > now:
        wait = span(max(1, record.retry_at - now))
        return [WaitReason("backoff", f"is tried again in {wait}: {record.detail}"), *reasons]
    if not record.detail:
        return reasons or [WaitReason("turn", "waits for the next cycle")]
    if not reasons:
        return [WaitReason("turn", f"is tried again now: {record.detail}")]
    return [*reasons, WaitReason("history", record.detail)]


def _reservation_note(
    state: State, record: VMRecord, snapshot: Snapshot, main: WaitReason, now: float
) -> WaitReason | None:
    """The host that a VM has reserved, or why it has reserved nothing."""
    whose = "its ring" if (ring := unplaced_ring(snapshot, record)) else "it"
    record = ring[0] if ring else record
    left = span(max(record.reserved_until - now, 0))
    if record.reserved is not None:
        text = (
            f"{whose} has reserved {record.reserved} for {left} more, and longer if room is coming"
        )
        return WaitReason("reserved", text, host=record.reserved)
    if record.reserves or main.kind not in ("room", "quota"):
        return None
    if record.reserved_until > now:
        why = f"no VM in its way is expected to end soon; it may reserve again in {left}"
    elif main.kind == "room" and _passed_over(state, record, snapshot):
        why = "others have reserved its hosts, or as much room as may be held idle"
    else:
        return None
    return WaitReason("unreserved", f"it has no reservation: {why}")


def _passed_over(state: State, record: VMRecord, snapshot: Snapshot) -> bool:
    hosts, tuning = snapshot.hosts, state.settings.tuning
    old_enough = state.wakeups.began_at >= record.requested_at + tuning.reserve_after
    return bool(old_enough and snapshot.reserved and hosts.takes(record, hosts.usable).any())


def holding(record: ActionRecord, now: float) -> str:
    """Describe an action that holds a slot."""
    action = record.action
    return f"{subject(action)} (#{action.id} {verb(action)}, {span(now - record.changed_at)})"


def _image_reason(state: State, download: ActionRecord, now: float) -> WaitReason:
    action = download.action
    if download.state is APPLYING:
        notes = [span(now - download.changed_at), download.progress]
        if download.aborting:
            notes.append("its driver is asked to abort it")
        how = ", ".join(filter(None, notes))
        text = f"{action.host} is downloading {action.image} (#{action.id}, {how})"
    else:
        why = why_unsent(state, download, now)[0].message
        text = f"{action.host} is yet to download {action.image} (#{action.id}): {why}"
    return WaitReason("image", text, host=action.host)


def _slot_reason(state: State, cap: Cap, now: float) -> WaitReason:
    if cap.keeper is not None and len(cap.holders) < cap.limit:
        text = f"{cap.name} keeps its slot for {cap.keeper}"
        return WaitReason("slot", text, host=cap.name, vm=cap.keeper.vm)
    holders = some(holding(state.ledger.records[i], now) for i in sorted(cap.holders))
    text = f"{cap.name} is busy with {holders}"
    if cap.scope is not Scope.HOST:
        direction = "into" if cap.scope is Scope.MIGRATIONS_IN else "out of"
        text = f"migrations {direction} {cap.name} are at their cap: {holders}"
    return WaitReason("slot", text, host=cap.name, vm=cap.holders[min(cap.holders)].vm or None)
