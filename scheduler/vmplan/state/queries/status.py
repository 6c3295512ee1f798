"""The status of the whole system, as plain data: what the console draws and `--json` prints.

Each list holds its `SHOWN` most pressing entries, and `counts` says how many there are in all.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import attrs

from vmplan.cluster.host import condition, gang_name
from vmplan.cluster.host_status import Stray
from vmplan.cluster.record import VMRecord, VMState
from vmplan.plan.action import HOST_OPERATIONS, Action
from vmplan.plan.ledger import Ledger
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.slots import SHARED, Cap, Scope
from vmplan.plan.states import ActionRecord, ActionState
from vmplan.planners.losses.survey import Verdicts
from vmplan.state.persistence.tables import Owner
from vmplan.state.queries.drain import DrainStatus, drain_statuses
from vmplan.state.queries.explain import in_doubt
from vmplan.state.queries.failures import open_failures
from vmplan.state.queries.images import ImageStatus, image_statuses
from vmplan.state.queries.longest_waits import Wait, longest_waits
from vmplan.state.queries.protection import Unprotected, is_small, protection, unprotected
from vmplan.state.queries.tenancy import why_in_part
from vmplan.state.state import State
from vmplan.tenants.record import ApplicationRecord
from vmplan.values import some

SHOWN = 50

Count = Literal[
    "hosts", "hosts_draining", "hosts_holding", "hosts_decommissioned", "hosts_unprotected",
    "hosts_unchecked",
    "vms_waiting", "vms_starting", "vms_running", "vms_paused", "vms_off", "vms_parked",
    "open_plans", "actions_waiting", "actions_ready", "actions_applying",
    "reservations", "breaches", "clusters", "saturated", "held", "images", "overdue", "unknown",
    "recent_failures",
]  # fmt: skip
"""The keys of `Status.counts`."""


@attrs.frozen(kw_only=True)
class PlanStatus:
    """One plan's state, and the counts of its actions. Times are seconds since the epoch."""

    id: int
    optimizes: str | None
    """The cluster of an optimisation plan. None for the placement plan."""
    state: PlanState
    created_at: float
    expires_at: float | None
    """When it is dropped unless it is approved. None if it awaits no approval."""
    ended_at: float | None
    """None while it is open."""
    actions: dict[str, int]
    """How many of its actions are in each `ActionState`, the pruned ones included."""


@attrs.frozen(kw_only=True)
class PoolStatus:
    """A cluster's slots for one operation that has its own. There are as many as its `cap`."""

    operation: str
    applying: int
    ready: int


@attrs.frozen(kw_only=True)
class ClusterStatus:
    """One cluster's slots.

    `applying` and `ready` count the actions that hold, or queue for, the shared slots.
    """

    cluster: str
    applying: int
    cap: int | None
    """The most actions in flight. None is no cap."""
    ready: int
    paused: bool
    pools: list[PoolStatus]
    """The operations with slots of their own that are in use."""


@attrs.frozen(kw_only=True)
class SaturatedHost:
    """A host with no free slot."""

    host: str
    operation: str | None
    """The operation whose own slots are full. None for the shared ones."""
    cap: int | None
    """The most actions in flight on it."""
    ready: int
    """How many actions wait for one of those slots."""
    holders: list[ActionRecord]
    """The actions that hold them."""
    kept_for: Action | None
    """A migration for which a slot is kept while it waits for its other host."""


@attrs.frozen(kw_only=True)
class Held:
    """The ready actions that are not sent, because a host of theirs is unreachable."""

    operations: dict[str, int]
    """How many there are of each operation."""
    hosts: list[str]
    """The hosts that they wait for, those with the most actions first."""


@attrs.frozen(kw_only=True)
class Trouble:
    """A VM that is parked, is paused or breaks a rule, with the reason."""

    vm: str
    host: str | None
    reason: str


@attrs.frozen(kw_only=True)
class Reservation:
    """Room that is kept for a waiting VM or gang, so that smaller VMs cannot starve it."""

    vm: str
    """A waiting VM, or "gang" and the name of an application."""
    host: str | None
    """The first of `hosts`. Only a gang has more than one."""
    hosts: list[str]
    """The hosts on which it holds room."""
    limit: str | None
    """If it has no host: the queue, user or group under whose limit it holds room."""
    until: float
    """When it ends, unless room comes or is expected by then."""


@attrs.frozen(kw_only=True)
class Status:
    """A summary of the whole state at one moment. Each list is cut off at 50 entries."""

    time: float
    """When it was taken, in seconds since the epoch."""
    owner: Owner
    """The process that runs, or last ran, on the database."""
    paused: bool
    """Whether all dispatch is paused."""
    counts: dict[Count, int]
    """The totals, such as `vms_running`. They include what the lists leave out."""
    conditions: dict[str, int]
    """The hosts that `counts` has as draining, by the main reason, such as "unreachable"."""
    plans: list[PlanStatus]
    """The open plans, then the latest that ended."""
    clusters: list[ClusterStatus]
    """Each cluster's slots: the paused clusters first, and then the busiest."""
    saturated: list[SaturatedHost]
    """The hosts with no slot left for actions on VMs. Prefetches take none of those."""
    held: Held
    """The ready actions that wait for unreachable hosts."""
    images: list[ImageStatus]
    """The images that hosts are prefetching."""
    waits: list[Wait]
    """VMs and their unsent actions, the oldest first. Then held actions, and then prefetches."""
    overdue: list[ActionRecord]
    """The actions that are still running after their timeout: the oldest first, prefetches last."""
    unknown: list[ActionRecord]
    """The sent actions of which nobody knows whether they took effect."""
    recent_failures: list[ActionRecord]
    """Those that still matter, newest first: at most one for each VM and each image."""
    draining: list[DrainStatus]
    """The hosts that take no new VMs, those with VMs still to move first."""
    reservations: list[Reservation]
    """The room that is kept for waiting VMs and gangs."""
    parked: list[Trouble]
    """The VMs that are not tried again until an operator retries them."""
    paused_vms: list[Trouble]
    """The VMs that their back end reports as paused."""
    breaches: list[Trouble]
    """The VMs that break a rule on the host where they are."""
    unprotected: list[Unprotected]
    """The hosts whose VMs could not all restart elsewhere, if that one host were lost.

    On a large cloud, a controller's status leaves long searches to a thread. Meanwhile
    `counts["hosts_unchecked"]` hosts keep their last verdict, or are not listed if they have none.
    """
    alerts: dict[str, str]
    """The back ends' alerts by name, and the stray VMs that inventories show on each host."""
    queued: list[str]
    """The console's commands that the owner has yet to run. Always empty in the owner itself."""


def status_of(
    state: State, owner: Owner, now: float, queued: Iterable[str] = (), *, quick: bool = False
) -> Status:
    """`quick` is for an event loop. Unless the cloud is small, it limits the N+1 searches, and
    makes none to explain a wait or to judge a drain.
    """
    ledger, inventory = state.ledger, state.inventory
    clusters = sorted((_cluster(ledger, name) for name in state.clusters()), key=_busiest_first)
    for_vms = (cap for cap in ledger.caps.in_use(Scope.HOST) if cap.pool not in HOST_OPERATIONS)
    saturated = [cap for cap in for_vms if cap.full]
    saturated.sort(key=lambda cap: (-cap.wanted, min(cap.holders, default=0)))
    unknown = [record for i in ledger.unsettled if in_doubt(record := ledger.records[i])]
    overdue, current = overdue_actions(ledger, now), ledger.watchdog.current
    overdue.sort(key=lambda record: not record.action.vm)
    held = [ledger.records[i].action for i in sorted(ledger.held)]
    holding = Counter(map(ledger.lost_host, held))
    images = image_statuses(state, only_fetched=True)
    failures = open_failures(state)
    plans = list(ledger.plans.records.values())
    plans.sort(key=lambda plan: (-(plan.ended_at or math.inf), plan.id))
    open_plans = ledger.plans.open.values()
    unschedulable = [host for host, book in inventory.hosts.items() if book.status.unschedulable]
    unschedulable.sort(key=lambda h: (not (h in inventory.draining and inventory.hosts[h].vms), h))
    conditions = Counter(condition(inventory.hosts[host]) for host in unschedulable)
    snapshot = state.snapshot() if state.places else None
    verdicts = protection(state, snapshot, quick=quick) if snapshot else Verdicts()
    search = not quick or is_small(state)
    vms, reservations = inventory.vms, _reservations(state)
    return Status(
        time=now,
        owner=owner,
        paused=ledger.paused,
        counts={
            "hosts": len(inventory.hosts),
            "hosts_draining": len(unschedulable),
            "hosts_holding": len(holding),
            "hosts_decommissioned": inventory.decommissioned,
            "hosts_unprotected": len(verdicts.unprotected),
            "hosts_unchecked": len(verdicts.unchecked),
            "vms_waiting": inventory.counts[VMState.WAITING],
            "vms_starting": inventory.counts[VMState.STARTING],
            "vms_running": inventory.counts[VMState.RUNNING],
            "vms_paused": inventory.counts[VMState.PAUSED],
            "vms_off": inventory.counts[VMState.OFF],
            "vms_parked": inventory.counts[VMState.PARKED],
            "reservations": len(reservations),
            "breaches": len(inventory.in_breach),
            "open_plans": len(open_plans),
            "actions_waiting": sum(plan.tally[ActionState.WAITING] for plan in open_plans),
            "actions_ready": sum(plan.tally[ActionState.READY] for plan in open_plans),
            "actions_applying": sum(plan.tally[ActionState.APPLYING] for plan in open_plans),
            "clusters": len(clusters),
            "saturated": len(saturated),
            "held": len(held),
            "images": len(images),
            "overdue": len(overdue),
            "unknown": len(unknown),
            "recent_failures": len(failures),
        },
        conditions=dict(sorted(conditions.items())),
        plans=[_plan(plan) for plan in plans[:SHOWN]],
        clusters=clusters[:SHOWN],
        saturated=[
            SaturatedHost(
                host=cap.name,
                operation=cap.pool or None,
                cap=_limit(cap),
                ready=cap.wanted,
                holders=[current(ledger.records[i]) for i in sorted(cap.holders)],
                kept_for=cap.keeper,
            )
            for cap in saturated[:SHOWN]
        ],
        held=Held(
            operations=dict(Counter(str(action.operation) for action in held).most_common()),
            hosts=heapq.nsmallest(SHOWN, holding, key=lambda host: (-holding[host], host)),
        ),
        images=images[:SHOWN],
        waits=longest_waits(state, now, snapshot, SHOWN, search=search),
        overdue=[current(record) for record in overdue[:SHOWN]],
        unknown=[current(record) for record in unknown[:SHOWN]],
        recent_failures=failures[:SHOWN],
        draining=list(drain_statuses(state, unschedulable[:SHOWN], now, snapshot, search=search)),
        reservations=reservations[:SHOWN],
        parked=_in_state(state, VMState.PARKED),
        paused_vms=_in_state(state, VMState.PAUSED),
        breaches=[
            Trouble(vm=vm, host=vms[vm].host, reason=vms[vm].breach)
            for vm in heapq.nsmallest(SHOWN, inventory.in_breach)
        ],
        unprotected=unprotected(snapshot, verdicts, SHOWN) if snapshot else [],
        alerts=alerts_of(state),
        queued=list(queued),
    )


def alerts_of(state: State) -> dict[str, str]:
    alerts, hosts, vms = dict(state.alerts), state.inventory.hosts, state.inventory.vms

    def describe(stray: Stray) -> str:
        home = vms[stray.vm].home if stray.vm in vms else None
        return f"{stray.vm} ({stray.reason}" + (f"; vmplan has it on {home})" if home else ")")

    if state.why_paused:
        alerts["paused"] = state.why_paused
    for host in sorted(state.inventory.with_strays):
        # Only a few are named, and a copy of a known VM is the most urgent.
        strays = sorted(hosts[host].status.strays, key=lambda stray: stray.vm not in vms)
        if alerting := [describe(stray) for stray in strays if stray.alerts]:
            alerts[f"VMs on {host}"] = some(alerting)
    for name, app in state.tenants.applications.items():
        if app.application.gang and app.application.gang.hard and (why := why_in_part(state, app)):
            alerts[gang_name(name)] = why
    return alerts


def _in_state(state: State, wanted: VMState) -> list[Trouble]:
    found = (vm for vm in state.inventory.vms.values() if vm.state is wanted)
    every = itertools.islice(found, state.inventory.counts[wanted])
    return [
        Trouble(vm=vm.vm.id, host=vm.host, reason=vm.why_paused or vm.detail)
        for vm in heapq.nsmallest(SHOWN, every, key=lambda vm: vm.order)
    ]


def _reservations(state: State) -> list[Reservation]:
    vms, applications = state.inventory.vms, state.tenants.applications
    holders: list[tuple[str, VMRecord | ApplicationRecord, set[str | None]]] = [
        (gang_name(name), app, {each.reserved for each in app.placeholders.values()})
        for name in sorted(state.tenants.gangs)
        if (app := applications[name]).reserves
    ]
    holders += [(vm, vms[vm], {vms[vm].reserved}) for vm in sorted(state.inventory.reserving)]
    return [
        Reservation(
            vm=name,
            host=min(filter(None, hosts), default=None),
            hosts=sorted(filter(None, hosts)),
            limit=holder.reserved_limit or None,
            until=holder.reserved_until,
        )
        for name, holder, hosts in holders
    ]


def overdue_actions(ledger: Ledger, now: float) -> list[ActionRecord]:
    sent = (ledger.records[i] for i in ledger.unsettled)
    return [record for record in sent if ledger.watchdog.overdue(record, now)]


def _cluster(ledger: Ledger, name: str) -> ClusterStatus:
    shared = ledger.caps.get(Scope.CLUSTER, name, SHARED)
    pools = (ledger.caps.get(Scope.CLUSTER, name, pool) for pool in ledger.limits.operations)
    return ClusterStatus(
        cluster=name,
        applying=len(shared.holders),
        cap=_limit(shared),
        ready=shared.wanted,
        paused=shared.paused,
        pools=[
            PoolStatus(operation=str(cap.pool), applying=len(cap.holders), ready=cap.wanted)
            for cap in pools
            if cap.holders or cap.wanted
        ],
    )


def _busiest_first(cluster: ClusterStatus) -> tuple[bool, int, int, str]:
    ready = cluster.ready + sum(pool.ready for pool in cluster.pools)
    applying = cluster.applying + sum(pool.applying for pool in cluster.pools)
    return not cluster.paused, -ready, -applying, cluster.cluster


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
