"""Whether oned can migrate a VM in its current state, and in which mode."""

from collections.abc import Mapping

from vmplan.drivers.opennebula.controller.outcome import Observation, unreadable_record
from vmplan.drivers.opennebula.model.records import POWEROFF, SUSPENDED, Datastore

_MAY_STILL_RUN = (
    "it is UNKNOWN in oned and may still run: once its host is surely down, use `onevm resched`"
)

_SAVE, _POWER_OFF = 0, 1


def why_immovable(observed: Observation, *, live: bool) -> str:
    """Why the VM cannot be migrated, or empty if it can. `live` is the driver's setting."""
    vm = observed.vm
    if observed.fault:
        return unreadable_record(observed.fault)
    if observed.locked:
        return "it is locked in oned, until `onevm unlock`"
    if observed.failure:
        return f"it is in {observed.failure} in oned, until `onevm recover`"
    if vm.state == SUSPENDED:
        return "it is suspended in oned: resume it first"
    if not vm.movable:
        return "oned is busy with it"
    if observed.unreachable:
        return "" if vm.resched else _MAY_STILL_RUN
    if vm.state == POWEROFF:
        return ""
    if vm.devices:
        return "oned moves no running VM that has PCI devices: power it off first"
    if live and vm.pinned:
        return "oned moves no NUMA-pinned VM live: power it off first, or set `live = false`"
    if live and observed.mounts_filesystem:
        return "oned moves no VM with a FILESYSTEM disk live: power it off first"
    return ""


def why_stranded(observed: Observation, datastores: Mapping[int, Datastore]) -> str:
    """Why a VM cannot leave a host that is down: oned would move its record, not its files."""
    vm = observed.vm
    datastore = None if vm.datastore is None else datastores.get(vm.datastore)
    if datastore is None or datastore.shared:
        return ""
    return (
        f"its files are in local datastore {datastore.id} of host {vm.host}, which is out of "
        "touch: bring that host back"
    )


def migration_mode(observed: Observation, *, live: bool) -> tuple[bool, int]:
    """The arguments of `vm.migrate` that say whether it is live, and otherwise which cold kind."""
    # oned reboots an UNKNOWN VM in any mode, but still enforces that mode's restrictions.
    if observed.unreachable:
        return False, _POWER_OFF if observed.vm.devices else _SAVE
    return live and observed.vm.state != POWEROFF, _SAVE
