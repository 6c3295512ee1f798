"""The status of the whole system, as plain data: what the console draws and `--json` prints.

Each list holds its `SHOWN` most pressing entries, and `counts` says how many there are in all.
"""

import heapq
import itertools
import math
from collections.abc import Iterable

import attrs

from vmplan.cluster.host_status import Stray
from vmplan.cluster.record import VMState
from vmplan.plan.action import Action, subject
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.slots import Cap, Scope
from vmplan.plan.states import ERROR, UNSENT, ActionRecord, ActionState
from vmplan.planners.snapshot import Snapshot
from vmplan.state.persistence.tables import Owner
from vmplan.state.queries.drain import DrainStatus, drain_status
from vmplan.state.queries.explain import in_doubt, why_unplaced, why_unsent
from vmplan.state.state import State
from vmplan.values import some

SHOWN = 50


@attrs.frozen(kw_only=True)
class PlanStatus:
    id: int
    optimizes: str | None
    state: PlanState
    created_at: float
    expires_at: float | None
    ended_at: float | None
    actions: dict[str, int]
    """How many of its actions are in each `ActionState`, the pruned ones included."""


@attrs.frozen(kw_only=True)
class ClusterStatus:
    cluster: str
    applying: int
    cap: int | None
    ready: int
    paused: bool


@attrs.frozen(kw_only=True)
class SaturatedHost:
    host: str
    cap: int | None
    ready: int
    holders: list[ActionRecord]
    kept_for: Action | None


@attrs.frozen(kw_only=True)
class Wait:
    vm: str
    action: Action | None
    """None while the VM has no host."""
    since: float
    reason: str


@attrs.frozen(kw_only=True)
class Trouble:
    vm: str
    host: str | None
    reason: str


@attrs.frozen(kw_only=True)
class Reservation:
    vm: str
    host: str
    until: float


@attrs.frozen(kw_only=True)
class Status:
    time: float
    owner: Owner
    paused: bool
    counts: dict[str, int]
    plans: list[PlanStatus]
    """The open plans, then the latest that ended."""
    clusters: list[ClusterStatus]
    saturated: list[SaturatedHost]
    waits: list[Wait]
    overdue: list[ActionRecord]
    """The actions that are still running after their timeout, the oldest first."""
    unknown: list[ActionRecord]
    recent_failures: list[ActionRecord]
    draining: list[DrainStatus]
    """The hosts that take no new VMs, those with VMs still to move first."""
    reservations: list[Reservation]
    parked: list[Trouble]
    breaches: list[Trouble]
    alerts: dict[str, str]
    """The back ends' alerts by name, and the stray VMs that inventories show on each host."""
    queued: list[str]
    """The console's commands that the owner has yet to run. Always empty in the owner itself."""


def status_of(state: State, owner: Owner, now: float, queued: Iterable[str] = ()) -> Status:
    ledger, inventory = state.ledger, state.inventory
    clusters = [ledger.caps.get(Scope.CLUSTER, name) for name in state.clusters()]
    clusters.sort(key=lambda cap: (not cap.paused, -cap.wanted, -len(cap.holders), cap.name))
    saturated = [cap for cap in ledger.caps.in_use(Scope.HOST) if not cap.admits(0)]
    saturated.sort(key=lambda cap: (-cap.wanted, min(cap.holders, default=0)))
    unknown = [record for i in ledger.unsettled if in_doubt(record := ledger.records[i])]
    sent = (ledger.records[i] for i in ledger.unsettled)
    overdue = [record for record in sent if ledger.watchdog.overdue(record, now)]
    failures: dict[str, ActionRecord] = {}  # Only each VM's latest, or one VM could fill it.
    for record in reversed(ledger.recent.values()):
        if record.state is ERROR and not record.aborting:
            failures.setdefault(subject(record.action), record)
    plans = list(ledger.plans.records.values())
    plans.sort(key=lambda plan: (-(plan.ended_at or math.inf), plan.id))
    open_plans = ledger.plans.open.values()
    unschedulable = [host for host, book in inventory.hosts.items() if book.status.unschedulable]
    unschedulable.sort(key=lambda h: (not (h in inventory.draining and inventory.hosts[h].vms), h))
    snapshot = state.snapshot() if inventory.waiting or state.evacuating else None
    vms = inventory.vms
    parked = (vm for vm in vms.values() if vm.state is VMState.PARKED)
    return Status(
        time=now,
        owner=owner,
        paused=ledger.paused,
        counts={
            "hosts": len(inventory.hosts),
            "hosts_draining": len(unschedulable),
            "hosts_decommissioned": inventory.decommissioned,
            "vms_waiting": inventory.counts[VMState.WAITING],
            "vms_starting": inventory.counts[VMState.STARTING],
            "vms_running": inventory.counts[VMState.RUNNING],
            "vms_off": inventory.counts[VMState.OFF],
            "vms_parked": inventory.counts[VMState.PARKED],
            "reservations": len(inventory.reserving),
            "breaches": len(inventory.in_breach),
            "open_plans": len(open_plans),
            "actions_waiting": sum(plan.tally[ActionState.WAITING] for plan in open_plans),
            "actions_ready": sum(plan.tally[ActionState.READY] for plan in open_plans),
            "actions_applying": sum(plan.tally[ActionState.APPLYING] for plan in open_plans),
            "clusters": len(clusters),
            "saturated": len(saturated),
            "overdue": len(overdue),
            "unknown": len(unknown),
            "recent_failures": len(failures),
        },
        plans=[_plan(plan) for plan in plans[:SHOWN]],
        clusters=[
            ClusterStatus(
                cluster=cap.name,
                applying=len(cap.holders),
                cap=_limit(cap),
                ready=cap.wanted,
                paused=cap.paused,
            )
            for cap in clusters[:SHOWN]
        ],
        saturated=[
            SaturatedHost(
                host=cap.name,
                cap=_limit(cap),
                ready=cap.wanted,
                holders=[ledger.records[i] for i in sorted(cap.holders)],
                kept_for=cap.keeper,
            )
            for cap in saturated[:SHOWN]
        ],
        waits=_waits(state, now, snapshot),
        overdue=overdue[:SHOWN],
        unknown=unknown[:SHOWN],
        recent_failures=list(failures.values())[:SHOWN],
        draining=[drain_status(state, host, now, snapshot) for host in unschedulable[:SHOWN]],
        reservations=[
            Reservation(vm=vm, host=vms[vm].reserved or "", until=vms[vm].reserved_until)
            for vm in heapq.nsmallest(SHOWN, inventory.reserving)
        ],
        parked=[
            Trouble(vm=vm.vm.id, host=None, reason=vm.detail)
            for vm in itertools.islice(parked, min(SHOWN, inventory.counts[VMState.PARKED]))
        ],
        breaches=[
            Trouble(vm=vm, host=vms[vm].host, reason=vms[vm].breach)
            for vm in heapq.nsmallest(SHOWN, inventory.in_breach)
        ],
        alerts=alerts_of(state),
        queued=list(queued),
    )


def alerts_of(state: State) -> dict[str, str]:
    alerts, hosts, vms = dict(state.alerts), state.inventory.hosts, state.inventory.vms

    def describe(stray: Stray) -> str:
        home = vms[stray.vm].home if stray.vm in vms else None
        return f"{stray.vm} ({stray.reason}" + (f"; it is booked on {home})" if home else ")")

    if state.why_paused:
        alerts["paused"] = state.why_paused
    for host in sorted(state.inventory.with_strays):
        # Only a few are named, and a copy of a known VM is the most urgent.
        strays = sorted(hosts[host].status.strays, key=lambda stray: stray.vm not in vms)
        if alerting := [describe(stray) for stray in strays if stray.alerts]:
            alerts[f"VMs on {host}"] = some(alerting)
    return alerts


def _limit(cap: Cap) -> int | None:
    return None if cap.limit == math.inf else int(cap.limit)


def _plan(plan: PlanRecord) -> PlanStatus:
    return PlanStatus(
        id=plan.id,
        optimizes=plan.optimizes,
        state=plan.state,
        created_at=plan.created_at,
        expires_at=plan.expires_at,
        ended_at=plan.ended_at,
        actions={str(state): plan.tally[state] for state in ActionState},
    )


def _waits(state: State, now: float, snapshot: Snapshot | None) -> list[Wait]:
    unsent = (record for record in state.ledger.records.values() if record.state in UNSENT)
    waits = [
        Wait(
            vm=record.action.vm,
            action=record.action,
            since=record.submitted_at,
            reason=why_unsent(state, record, now)[0].message,
        )
        for record in itertools.islice(unsent, SHOWN)
    ]
    waits += [
        Wait(
            vm=vm.vm.id,
            action=None,
            since=vm.waiting_since,
            reason=why_unplaced(state, vm, now, snapshot)[0].message,
        )
        for vm in heapq.nsmallest(SHOWN, state.inventory.waiting.values(), key=lambda vm: vm.order)
    ]
    return sorted(waits, key=lambda wait: wait.since)[:SHOWN]
