"""Liveness: what must come true once the faults have stopped.

The controller is left to its own timers until no problem is left. Only then is a cycle forced, so
that a missed wake-up shows.
"""

import asyncio
from collections.abc import Iterator

from tests.faults.cloud import tied
from tests.faults.room import Room, facts_of, is_abandoned, is_stray, size_of
from tests.faults.store import RowDict
from tests.faults.world import World
from vmplan.cluster.host_status import Hold
from vmplan.plan.action import Operation
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import now
from vmplan.state.persistence.tables import ACTIONS, SETTINGS, VMS

SETTLE_TIMEOUT = 600.0
_LONGEST_PAUSE = 3600.0


async def settle(world: World) -> None:
    supervisor, db, deadline = world.supervisor, world.db, now() + SETTLE_TIMEOUT
    while True:
        if world.drift.changed:
            await _repair_drift(world)
        # A parked VM is not tried again until an operator says so.
        parked = [row["id"] for row in db.rows(VMS) if row["state"] == "parked"]
        if parked := [vm for vm in parked if not is_abandoned(world, vm)]:
            await world.ask("retry", parked, vms=parked)
        await _abort_stuck_jobs(world)
        if (problem := next(_problems(world), None)) is None:
            before = db.row(SETTINGS, "next_action")
            await supervisor.call_until_answered(lambda controller: controller.idle())
            if db.row(SETTINGS, "next_action") == before:
                # Nor may any pause after a failure start something when it ends.
                world.injector.skew += _LONGEST_PAUSE
                # Or each such leap would begin the attempts to fetch a broken image anew.
                world.fleet.broken_images.clear()
                await supervisor.call_until_answered(lambda controller: controller.idle())
            if db.row(SETTINGS, "next_action") == before:
                return
            problem = "every further cycle plans something"
        if now() > deadline:
            world.injector.fail(f"it does not settle: {problem}")
            return
        await asyncio.sleep(3)


async def _abort_stuck_jobs(world: World) -> None:
    """Abort, once, each stuck job that has timed out. A released VM's deploy needs no operator."""
    for key, action in list(world.fleet.busy.items()):
        timed_out = world.db.row(ACTIONS, key).get("state") == "timeout"
        unwanted = action.operation is Operation.DEPLOY and action.vm in world.cloud.unwanted
        stuck = world.fleet.jobs[key].stuck and key not in world.aborts.asked
        if stuck and timed_out and not unwanted:
            await world.abort(key)
        elif stuck and action.is_fence and not world.db.row(ACTIONS, key):
            world.fleet.abort(action)  # An operator has overruled it, and its agent times out.


async def _repair_drift(world: World) -> None:
    """Deliver a true inventory, and do what only an operator can do."""
    fleet, history = world.fleet, world.history
    await world.poller.take()
    for vm, host in world.drift.idle():
        twice = history.booked.get(vm, host) != host and (vm, history.booked[vm]) in fleet.guests
        left_over = vm not in history.booked and fleet.guests[vm, host] == "off"
        if twice or left_over:
            # A second copy is removed only once the status names it.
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


def _lease_holders(world: World) -> list[Controller]:
    return [
        c for process, c in world.supervisor.serving.items() if process.store is world.db.holder
    ]


def _problems(world: World) -> Iterator[str]:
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
        if not wanted and not unasked and not is_stray(world, vm):
            yield f"{vm} is not wanted, but is still there"
    for place in {**fleet.guests, **world.history.guests}:
        if (power := fleet.guests.get(place)) != (belief := world.history.guests.get(place)):
            yield f"{place[0]} is {power} on {place[1]}, but stored as {belief}"
    room = Room(world)
    for name, row in rows.items():
        if (home := homes.get(name)) != row["host"] or len(fleet.hosts_of(name)) > 1:
            yield f"{name} is on {list(fleet.hosts_of(name))}, but stored as on {row['host']}"
        may_be_off = world.cloud.stopped | world.drift.switched | world.drift.crashes
        if row["state"] == "off" and name not in may_be_off:
            yield f"{name} is left powered off"
        paused = home is not None and world.drift.is_paused(name, home)
        if paused != (row["state"] == "paused") or paused != bool(row["why_paused"]):
            yield f"{name} is {'paused' if paused else 'not paused'}, but stored as {row['state']}"
        if row["errand"] == "restart":
            yield f"{name} is still to be started after its crash"
        newest = len(world.cloud.facts[name]) - 1
        if world.drift.changed and home and world.dispatch.revision(name) != newest:
            yield f"the facts of {name} are out of date"
        if (home is None or _must_leave(world, row)) and (host := room.host_for(name)):
            explanation = "".join(
                f"; the controller says: {owner.explain(name)}" for owner in controllers
            )
            yield f"{name} could go to {host}{explanation}"
        elif home is not None and _must_leave(world, row):
            others = [vm for vm, other in rows.items() if _moves_alone(world, other)]
            if way := room.way_for(name, others):
                yield f"{name} could go to {way}"
    for controller in controllers:
        yield from _usage_mismatches(world, controller)
        yield from world.follower.differences(controller)
        yield from world.headroom.misjudged([each.host for each in controller.status().unprotected])


def _usage_mismatches(world: World, controller: Controller) -> Iterator[str]:
    for host in world.cloud.hosts:
        usage = controller.host(host)
        guests = sorted(vm for vm, at in world.fleet.guests if at == host)
        strays = [vm for vm in guests if is_stray(world, vm)]
        vms = [vm for vm in guests if vm not in strays]
        used = {r: sum(size_of(world, vm).get(r, 0) for vm in vms) for r in usage.capacity}
        load = world.cloud.occupied.get(host, {})
        taken = {r: load.get(r, 0) for r in used}
        for r in world.cloud.hosts[host].resources:
            taken[r] += sum(size_of(world, vm).get(r, 0) for vm in strays)
        found = usage.vms, usage.allocated, sorted(usage.unmanaged), usage.occupied
        if found != (vms, used, strays, taken) or any(usage.claimed.values()):
            yield f"{host} has {guests}, but its books say {usage}"


def _must_leave(world: World, row: RowDict) -> bool:
    """Whether a VM is on a drained host, and is free to move alone."""
    drained = world.db.host_status(row["host"]).get("hold") == Hold.DRAINED
    return drained and _moves_alone(world, row)


def _moves_alone(world: World, row: RowDict) -> bool:
    vm, vms = world.cloud.vms[row["id"]], world.cloud.vms.values()
    return (
        not row["released"]
        and Operation.MIGRATE in world.cloud.operations
        and vm.movable
        and not facts_of(world, vm.id).immovable
        and not any(tied(vm, other) for other in vms if other is not vm)
        and row["failures"] < world.cloud.settings["tuning"].attempts
    )
