"""Liveness: what must come true once the faults have stopped.

The controller is left to its own timers until no problem is left. Only then is a cycle forced, so
that a missed wake-up shows.
"""

import asyncio
from collections.abc import Iterator, Mapping

from tests.faults.cloud import tied, together
from tests.faults.store import RowDict
from tests.faults.workload import Workload
from vmplan.cluster.facts import Facts
from vmplan.cluster.host_status import Hold
from vmplan.cluster.vm import VM
from vmplan.plan.action import Operation
from vmplan.runtime.controller import Controller
from vmplan.simulation.checker import capacity_violation
from vmplan.simulation.clock import now
from vmplan.state.persistence.tables import ACTIONS, APPLICATIONS, SETTINGS, VMS

SETTLE_TIMEOUT = 600.0
_LONGEST_PAUSE = 3600.0


async def settle(world: Workload) -> None:
    supervisor, db, deadline = world.supervisor, world.db, now() + SETTLE_TIMEOUT
    while True:
        if world.drift.changed:
            await _repair_drift(world)
        # A parked VM is not tried again until an operator says so.
        parked = [row["id"] for row in db.rows(VMS) if row["state"] == "parked"]
        if parked := [vm for vm in parked if not _abandoned(world, world.cloud.vms[vm])]:
            await world.ask("retry", parked, vms=parked)
        await _abort_stuck_jobs(world)
        if (problem := next(_problems(world), None)) is None:
            before = db.row(SETTINGS, "next_action")
            await supervisor.call_until_answered(lambda controller: controller.idle())
            if db.row(SETTINGS, "next_action") == before:
                # Nor may any pause after a failure start something when it ends.
                world.injector.skew += _LONGEST_PAUSE
                await supervisor.call_until_answered(lambda controller: controller.idle())
            if db.row(SETTINGS, "next_action") == before:
                return
            problem = "every further cycle plans something"
        if now() > deadline:
            world.injector.fail(f"it does not settle: {problem}")
            return
        await asyncio.sleep(3)


async def _abort_stuck_jobs(world: Workload) -> None:
    """Abort, once, each stuck job that has timed out. A released VM's deploy needs no operator."""
    for key, action in list(world.fleet.busy.items()):
        timed_out = world.db.row(ACTIONS, key).get("state") == "timeout"
        unwanted = action.operation is Operation.DEPLOY and action.vm in world.cloud.unwanted
        stuck = world.fleet.jobs[key].stuck and key not in world.aborts.asked
        if stuck and timed_out and not unwanted:
            await world.abort(key)


async def _repair_drift(world: Workload) -> None:
    """Deliver a true inventory, and do what only an operator can do."""
    fleet, history = world.fleet, world.history
    await world.poller.take()
    for vm, host in world.drift.idle():
        if history.booked.get(vm, host) != host and (vm, history.booked[vm]) in fleet.guests:
            # A second copy is removed only once the status has explanation of it.
            alerts = [text for c in _lease_holders(world) for text in c.status().alerts.values()]
            if any(f"{vm} (a second copy" in text for text in alerts):
                world.injector.log(f"the operator removes the copy of {vm} on {host}")
                world.drift.remove(vm, host)
    # A VM that was forgotten, or had a second copy, may have outlived its release.
    changed = fleet.drifted | world.drift.crashes
    if survivors := sorted(world.cloud.unwanted & changed & {*world.db.keys(VMS)}):
        await world.ask("release", survivors, vms=survivors)
        if Operation.TERMINATE not in world.cloud.operations:
            for vm, host in [place for place in world.drift.idle() if place[0] in survivors]:
                world.injector.log(f"the operator deletes {vm} on {host}")
                world.drift.remove(vm, host)


def _lease_holders(world: Workload) -> list[Controller]:
    return [
        c for process, c in world.supervisor.serving.items() if process.store is world.db.holder
    ]


def _is_stray(world: Workload, name: str) -> bool:
    """Whether a guest is one that the controller cannot adopt."""
    if world.db.row(VMS, name):
        return False
    if (application := world.cloud.vms[name].application) is None:
        return name in world.cloud.unmanaged
    state = world.db.row(APPLICATIONS, application).get("state")
    return state in (None, "completed", "failed")


def _facts(world: Workload, vm: str) -> Facts:
    """The VM's facts as the controller has stored them, which may not be the newest."""
    facts = world.cloud.facts[vm][world.dispatch.revision(vm) or 0]
    return facts or Facts()


def _size(world: Workload, vm: str) -> Mapping[str, float]:
    cloud, db = world.cloud, world.db
    if not db.row(VMS, vm):
        return cloud.size(vm, None if vm in cloud.unmanaged else cloud.facts[vm][-1])
    # Only its facts could tell the controller the size of a guest that it has found.
    if vm in world.fleet.drifted and vm in cloud.resizes:
        return db.size(vm)
    stored = _facts(world, vm)
    replaced = vm in cloud.resizes and not db.facts(vm).get("resources")
    return cloud.size(vm, None if replaced else stored)


def _problems(world: Workload) -> Iterator[str]:
    fleet, db = world.fleet, world.db
    yield from (f"{action} still runs" for action in fleet.busy.values())
    yield from (f"#{row['id']} is still {row['state']}" for row in db.rows(ACTIONS))
    yield from (f"the wait for #{key} does not end" for key in world.calls.awaited)
    yield from world.drains.overdue()
    yield from (f"the time of {vm} is not up yet" for vm in world.endings.pending())
    if not (controllers := _lease_holders(world)):
        yield "no controller runs"
    rows, homes = {row["id"]: row for row in db.rows(VMS)}, fleet.homes
    for vm in sorted({*homes, *rows}):
        unasked = vm in fleet.drifted and vm not in world.cloud.unwanted
        wanted = vm in world.wanted and vm not in world.cloud.ended
        if not wanted and not unasked and not _is_stray(world, vm):
            yield f"{vm} is not wanted, but is still there"
    for place in {**fleet.guests, **world.history.guests}:
        if (power := fleet.guests.get(place)) != (belief := world.history.guests.get(place)):
            yield f"{place[0]} is {power} on {place[1]}, but stored as {belief}"
    for name, row in rows.items():
        if (home := homes.get(name)) != row["host"] or len(fleet.hosts_of(name)) > 1:
            yield f"{name} is on {list(fleet.hosts_of(name))}, but stored as on {row['host']}"
        may_be_off = world.cloud.stopped | world.drift.switched | world.drift.crashes
        if row["state"] == "off" and name not in may_be_off:
            yield f"{name} is left powered off"
        if row["errand"] == "restart":
            yield f"{name} is still to be started after its crash"
        newest = len(world.cloud.facts[name]) - 1
        if world.drift.changed and home and world.dispatch.revision(name) != newest:
            yield f"the facts of {name} are out of date"
        if (home is None or _must_leave(world, row)) and (
            host := _feasible_host(world, name, rows)
        ):
            explanation = "".join(
                f"; the controller says: {owner.explain(name)}" for owner in controllers
            )
            yield f"{name} could go to {host}{explanation}"
    for controller in controllers:
        yield from _usage_mismatches(world, controller)
        yield from world.follower.differences(controller)


def _usage_mismatches(world: Workload, controller: Controller) -> Iterator[str]:
    for host in world.cloud.hosts:
        usage = controller.host(host)
        guests = sorted(vm for vm, at in world.fleet.guests if at == host)
        strays = [vm for vm in guests if _is_stray(world, vm)]
        vms = [vm for vm in guests if vm not in strays]
        used = {r: sum(_size(world, vm)[r] for vm in vms) for r in usage.capacity}
        load = world.cloud.occupied.get(host, {})
        taken = {r: load.get(r, 0) + sum(_size(world, vm)[r] for vm in strays) for r in used}
        found = usage.vms, usage.allocated, sorted(usage.unmanaged), usage.occupied
        if found != (vms, used, strays, taken) or any(usage.claimed.values()):
            yield f"{host} has {guests}, but its books say {usage}"


def _abandoned(world: Workload, vm: VM) -> bool:
    """Whether a VM belongs to a hard gang that has timed out."""
    if vm.application is None:
        return False
    gang = world.cloud.applications[vm.application].gang
    state = world.db.row(APPLICATIONS, vm.application)["state"]
    return gang is not None and gang.hard and state == "failed"


def _at_application_quota(world: Workload, vm: VM) -> bool:
    """Whether a VM's user already has as many running applications as its quota allows."""
    if vm.application is None:
        return False
    applications = world.cloud.applications
    user = applications[vm.application].user
    begun = [
        row["id"]
        for row in world.db.rows(APPLICATIONS)
        if row["id"] != vm.application
        and (other := applications[row["id"]]).user == user
        and (row["state"] == "running" or (row["state"] == "accepted" and other.gang))
    ]
    return any(q.user == user and 0 < q.applications <= len(begun) for q in world.cloud.quotas)


def _must_leave(world: Workload, row: RowDict) -> bool:
    """Whether a VM is on a drained host, and is free to move alone."""
    vm, vms = world.cloud.vms[row["id"]], world.cloud.vms.values()
    return (
        world.db.host_status(row["host"]).get("hold") == Hold.DRAINED
        and Operation.MIGRATE in world.cloud.operations
        and vm.movable
        and not _facts(world, vm.id).immovable
        and not any(tied(vm, other) for other in vms if other is not vm)
        and row["failures"] < world.cloud.settings["tuning"].attempts
    )


def _feasible_host(world: Workload, name: str, rows: dict[str, RowDict]) -> str | None:
    """A host that the controller should have given the VM, if there is one."""
    cloud, guests = world.cloud, world.fleet.presence()
    present = [place for place in guests if not _is_stray(world, place[0])]
    homes, allowed = dict(present), _facts(world, name).hosts
    checker = cloud.checker(present, lambda other: _size(world, other))
    vm = cloud.sized(name, _size(world, name))
    mates = [other for other in homes if other != name and together(vm, cloud.vms[other])]
    cluster = cloud.hosts[homes[name]].cluster if name in homes else rows[name]["last_cluster"]
    if name not in homes and "deploy" not in cloud.operations:
        return None
    if name not in homes and (
        _abandoned(world, vm) or _at_application_quota(world, vm) or checker.quota_violation(vm)
    ):
        return None
    reserved = {row["reserved"] for other, row in rows.items() if other != name}
    for host in cloud.hosts if allowed is None else allowed:
        sizes = [_size(world, other) for other, at in guests if at == host]
        sizes.append(cloud.occupied.get(host, {}))
        if (
            not world.db.host_status(host).get("hold")
            and host not in reserved
            and cluster in (None, cloud.hosts[host].cluster)
            and not capacity_violation(cloud.hosts[host], _size(world, name), sizes)
            and all(homes.get(leader) == host for leader in (*vm.beside, *mates))
            and not checker.rule_violation(vm, host)
        ):
            return host
    return None
