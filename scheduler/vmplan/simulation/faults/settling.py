"""What must come true once the faults have stopped.

The controller is left to its own timers until nothing is amiss. Only then is a cycle forced, so a
wake-up that it has missed is not made up for.
"""

import asyncio
from collections.abc import Iterator

from vmplan.cluster.standing import Hold
from vmplan.cluster.vm import VM
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import now
from vmplan.simulation.faults.disk import Cells
from vmplan.simulation.faults.safety import objections, over_limits
from vmplan.simulation.faults.workload import Workload
from vmplan.state.tables import ACTIONS, APPLICATIONS, SETTINGS, VMS

PATIENCE = 600.0


async def settle(world: Workload) -> None:
    owners, disk, deadline = world.owners, world.disk, now() + PATIENCE
    while True:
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


def _amiss(world: Workload) -> Iterator[str]:
    fleet, disk = world.fleet, world.disk
    yield from (f"{action} still runs" for action in fleet.busy.values())
    yield from (f"#{row['id']} is still {row['state']}" for row in disk.rows(ACTIONS))
    owners = [c for process, c in world.owners.serving.items() if process.link is disk.holder]
    if not owners:
        yield "no controller runs"
    rows = {row["id"]: row for row in disk.rows(VMS)}
    for vm in sorted({*fleet.homes, *rows}.difference(world.wanted)):
        yield f"{vm} is not wanted, but is still there"
    for name in world.wanted:
        home, row = fleet.homes.get(name), rows[name]
        if row["host"] != home or (row["state"] == "off") != (name in fleet.off):
            yield f"{name} is on {home or 'no host'}, but stored as {row['state']} on {row['host']}"
        if name in fleet.off and name not in world.stopped:
            yield f"{name} is left powered off"
        if (home is None or _must_leave(world, row)) and (host := _room(world, name, rows)):
            told = "".join(f"; the controller says: {owner.explain(name)}" for owner in owners)
            yield f"{name} could go to {host}{told}"
    for controller in owners:
        yield from _books(world, controller)


def _books(world: Workload, controller: Controller) -> Iterator[str]:
    for host in world.cloud.hosts:
        usage = controller.host(host)
        vms = sorted(vm for vm, home in world.fleet.homes.items() if home == host)
        used = {r: sum(world.cloud.vms[vm].resources[r] for vm in vms) for r in usage.capacity}
        if (usage.vms, usage.allocated) != (vms, used) or any(usage.claimed.values()):
            yield f"{host} has {vms}, but its books say {usage}"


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
        and not (vm.beside or any(vm.id in other.beside for other in vms))
        and row["failures"] < world.cloud.settings["tuning"].attempts
    )


def _room(world: Workload, name: str, rows: dict[str, Cells]) -> str | None:
    """A host that a VM has no reason not to go to."""
    cloud, homes = world.cloud, world.fleet.homes
    vm, present = cloud.vms[name], world.fleet.presence()
    if name not in homes and (
        _abandoned(world, vm) or _crowded_out(world, vm) or any(over_limits(cloud, vm, present))
    ):
        return None
    reserved = {row["reserved"] for other, row in rows.items() if other != name}
    for host in cloud.hosts:
        if (
            not world.disk.standing(host).get("hold")
            and host not in reserved
            and (name not in homes or cloud.hosts[homes[name]].cluster == cloud.hosts[host].cluster)
            and all(homes.get(leader) == host for leader in vm.beside)
            and not any(objections(cloud, vm, host, present))
        ):
            return host
    return None
