"""What must come true once the faults have stopped.

The controller is left to its own timers until nothing is amiss. Only then is a cycle forced, so a
wake-up that it has missed is not made up for.
"""

import asyncio
from collections.abc import Iterator, Mapping

from vmplan.cluster.facts import Facts
from vmplan.cluster.host_status import Hold
from vmplan.cluster.vm import VM
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import now
from vmplan.simulation.faults.disk import Cells
from vmplan.simulation.faults.safety import crowding, objections, over_limits
from vmplan.simulation.faults.workload import Workload
from vmplan.state.persistence.tables import ACTIONS, APPLICATIONS, SETTINGS, VMS

PATIENCE = 600.0


async def settle(world: Workload) -> None:
    owners, disk, deadline = world.owners, world.disk, now() + PATIENCE
    while True:
        if world.guests.changed:
            await _tidy_up(world)
        # A parked VM is not tried again until an operator says so.
        parked = [row["id"] for row in disk.rows(VMS) if row["state"] == "parked"]
        if parked := [vm for vm in parked if not _abandoned(world, world.cloud.vms[vm])]:
            await world.ask("retry", parked, vms=parked)
        if (amiss := next(_amiss(world), None)) is None:
            before = disk.row(SETTINGS, "next_action")
            await owners.insist(lambda controller: controller.idle())
            if disk.row(SETTINGS, "next_action") == before:
                return
            amiss = "every further cycle plans something"
        if now() > deadline:
            world.weather.fail(f"it does not settle: {amiss}")
            return
        await asyncio.sleep(3)


async def _tidy_up(world: Workload) -> None:
    """Hand in a true inventory, and do what is left to an operator."""
    fleet, beliefs = world.fleet, world.beliefs
    await world.inventories.take()
    for vm, host in world.guests.idle():
        if beliefs.booked.get(vm, host) != host and (vm, beliefs.booked[vm]) in fleet.guests:
            # A second copy is removed only once the status has told of it.
            alerts = [text for c in _owners(world) for text in c.status().alerts.values()]
            if any(f"{vm} (a second copy" in text for text in alerts):
                world.weather.note(f"the operator removes the copy of {vm} on {host}")
                world.guests.remove(vm, host)
    # One that was forgotten, or had a second copy, may have outlived its release.
    if revenants := sorted(world.cloud.released & fleet.strayed & {*world.disk.keys(VMS)}):
        await world.ask("release", revenants, vms=revenants)


def _owners(world: Workload) -> list[Controller]:
    return [c for process, c in world.owners.serving.items() if process.link is world.disk.holder]


def _is_stray(world: Workload, name: str) -> bool:
    """Whether a guest is one that the controller cannot take into its books."""
    if world.disk.row(VMS, name):
        return False
    if (application := world.cloud.vms[name].application) is None:
        return name in world.cloud.unmanaged
    state = world.disk.row(APPLICATIONS, application).get("state")
    return state in (None, "completed", "failed")


def _facts(world: Workload, vm: str) -> Facts:
    """The newest that the controller can have heard of. An inventory shows only guests."""
    facts = world.cloud.facts[vm][world.sending.revision(vm) or 0]
    return facts or Facts()


def _size(world: Workload, vm: str) -> Mapping[str, float]:
    if _is_stray(world, vm) and vm not in world.cloud.unmanaged:
        return world.cloud.size(vm, world.cloud.facts[vm][-1])
    return world.cloud.size(vm, _facts(world, vm))


def _amiss(world: Workload) -> Iterator[str]:
    fleet, disk = world.fleet, world.disk
    yield from (f"{action} still runs" for action in fleet.busy.values())
    yield from (f"#{row['id']} is still {row['state']}" for row in disk.rows(ACTIONS))
    if not (owners := _owners(world)):
        yield "no controller runs"
    rows, homes = {row["id"]: row for row in disk.rows(VMS)}, fleet.homes
    for vm in sorted({*homes, *rows}):
        unasked = vm in fleet.strayed and vm not in world.cloud.released
        if vm not in world.wanted and not unasked and not _is_stray(world, vm):
            yield f"{vm} is not wanted, but is still there"
    for place in {**fleet.guests, **world.beliefs.guests}:
        if (power := fleet.guests.get(place)) != (belief := world.beliefs.guests.get(place)):
            yield f"{place[0]} is {power} on {place[1]}, but stored as {belief}"
    for name, row in rows.items():
        if (home := homes.get(name)) != row["host"] or len(fleet.hosts_of(name)) > 1:
            yield f"{name} is on {list(fleet.hosts_of(name))}, but stored as on {row['host']}"
        if row["state"] == "off" and name not in world.stopped | world.guests.switched:
            yield f"{name} is left powered off"
        newest = len(world.cloud.facts[name]) - 1
        if world.guests.changed and home and world.sending.revision(name) != newest:
            yield f"the facts of {name} are out of date"
        if (home is None or _must_leave(world, row)) and (host := _room(world, name, rows)):
            told = "".join(f"; the controller says: {owner.explain(name)}" for owner in owners)
            yield f"{name} could go to {host}{told}"
    for controller in owners:
        yield from _books(world, controller)


def _books(world: Workload, controller: Controller) -> Iterator[str]:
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
    """Whether it belongs to a hard gang that has timed out."""
    if vm.application is None:
        return False
    gang = world.cloud.applications[vm.application].gang
    state = world.disk.row(APPLICATIONS, vm.application)["state"]
    return gang is not None and gang.hard and state == "failed"


def _crowded_out(world: Workload, vm: VM) -> bool:
    """Whether its user runs all the applications allowed. One that has run counts as it waits."""
    if vm.application is None:
        return False
    applications = world.cloud.applications
    user = applications[vm.application].user
    begun = [
        row["id"]
        for row in world.disk.rows(APPLICATIONS)
        if row["id"] != vm.application
        and (other := applications[row["id"]]).user == user
        and (row["state"] == "running" or (row["state"] == "accepted" and other.gang))
    ]
    return any(q.user == user and 0 < q.applications <= len(begun) for q in world.cloud.quotas)


def _must_leave(world: Workload, row: Cells) -> bool:
    """Whether it is on a drained host, and free to move by itself."""
    vm, vms = world.cloud.vms[row["id"]], world.cloud.vms.values()
    return (
        world.disk.standing(row["host"]).get("hold") == Hold.DRAINED
        and vm.movable
        and not _facts(world, vm.id).immovable
        and not (vm.beside or any(vm.id in other.beside for other in vms))
        and row["failures"] < world.cloud.settings["tuning"].attempts
    )


def _room(world: Workload, name: str, rows: dict[str, Cells]) -> str | None:
    """A host that a VM has no reason not to go to."""
    cloud, vm, guests = world.cloud, world.cloud.vms[name], world.fleet.presence()
    present = [place for place in guests if not _is_stray(world, place[0])]
    homes, allowed = dict(present), _facts(world, name).hosts
    cluster = cloud.hosts[homes[name]].cluster if name in homes else rows[name]["last_cluster"]
    if name not in homes and (
        _abandoned(world, vm) or _crowded_out(world, vm) or any(over_limits(cloud, vm, present))
    ):
        return None
    reserved = {row["reserved"] for other, row in rows.items() if other != name}
    for host in cloud.hosts if allowed is None else allowed:
        sizes = [_size(world, other) for other, at in guests if at == host]
        sizes += [_size(world, name), cloud.occupied.get(host, {})]
        if (
            not world.disk.standing(host).get("hold")
            and host not in reserved
            and cluster in (None, cloud.hosts[host].cluster)
            and not any(crowding(cloud.hosts[host], sizes))
            and all(homes.get(leader) == host for leader in vm.beside)
            and not any(objections(cloud, vm, host, present))
        ):
            return host
    return None
