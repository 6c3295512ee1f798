"""Whether oned can migrate a VM as it is now, and in which way."""

from collections.abc import Mapping
from typing import NamedTuple

from vmplan.drivers.opennebula.controller.outcome import Sighting
from vmplan.drivers.opennebula.model.records import POWEROFF, SUSPENDED, Datastore

MAY_STILL_RUN = (
    "it is UNKNOWN in oned and may still run: once its host is surely down, use `onevm resched`"
)

_SAVE, _POWER_OFF = 0, 1


class Way(NamedTuple):
    """The arguments of `vm.migrate` that say how."""

    live: bool
    cold_mode: int


def why_immovable(seen: Sighting, *, live: bool) -> str:
    """Empty if it can be migrated. `live` is the driver's setting."""
    vm = seen.vm
    if seen.fault:
        return f"its record in oned cannot be read: {seen.fault}"
    if seen.locked:
        return "it is locked in oned, until `onevm unlock`"
    if seen.failure:
        return f"it is in {seen.failure} in oned, until `onevm recover`"
    if vm.state == SUSPENDED:
        return "it is suspended in oned: resume it first"
    if not vm.movable:
        return "oned is busy with it"
    if seen.silent:
        return "" if vm.resched else MAY_STILL_RUN
    if vm.state == POWEROFF:
        return ""
    if vm.devices:
        return "oned moves no running VM that has PCI devices: power it off first"
    if live and vm.topology is not None and vm.topology.policy != "NONE":
        return "oned moves no NUMA-pinned VM live: power it off first, or set `live = false`"
    if live and seen.mounts_filesystem:
        return "oned moves no VM with a FILESYSTEM disk live: power it off first"
    return ""


def why_stranded(seen: Sighting, datastores: Mapping[int, Datastore]) -> str:
    """For a VM whose host is down. oned would move its record, and none of its files."""
    vm = seen.vm
    datastore = None if vm.datastore is None else datastores.get(vm.datastore)
    if datastore is None or datastore.shared:
        return ""
    return (
        f"its files are in local datastore {datastore.id} of host {vm.host}, which is out of "
        "touch: bring that host back"
    )


def way_to_move(seen: Sighting, *, live: bool) -> Way:
    """oned boots an UNKNOWN VM anew in any mode, but first holds it to that mode's limits."""
    if seen.silent:
        return Way(False, _POWER_OFF if seen.vm.devices else _SAVE)
    return Way(live and seen.vm.state != POWEROFF, _SAVE)
