"""Reads oned's hosts, VM groups, datastores and VMs. A bad record affects no other.

VMs are paged by ID, because paging by offset skips a VM whenever an earlier one terminates.
"""

from collections.abc import Collection, Sequence

import attrs

from vmplan.drivers.opennebula.controller.outcome import Observation, read_observation
from vmplan.drivers.opennebula.controller.rpc import MISSING, CallRefused, Oned, Unreadable
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import Datastore, OneHost, read_datastore, read_host
from vmplan.drivers.opennebula.model.vm_groups import VMGroup, read_group
from vmplan.errors import InputError

PAGE = 200


@attrs.frozen
class Observations:
    observed: dict[int, Observation] = attrs.Factory(dict)
    faults: dict[int, str] = attrs.Factory(dict)
    """Why each requested VM is missing from `observed`."""


async def read_hosts(oned: Oned) -> RecordPool[OneHost]:
    return await oned.pool("HOST_POOL", "host", read_host, "hostpool.info")


async def read_groups(oned: Oned) -> RecordPool[VMGroup]:
    try:
        return await oned.pool(
            "VM_GROUP_POOL", "VM group", read_group, "vmgrouppool.info", -2, -1, -1
        )
    except Unreadable as error:  # This blocks only the VMs that are in a group.
        groups = RecordPool("VM group", read_group)
        groups.unidentified.append(str(error))
        return groups


async def read_datastores(oned: Oned) -> dict[int, Datastore]:
    """Empty if oned refuses or cannot be parsed. A migration checks its datastore anyway."""
    try:
        return await oned.pool("DATASTORE_POOL", "datastore", read_datastore, "datastorepool.info")
    except (CallRefused, Unreadable):
        return {}


async def read_vm(oned: Oned, vm: int) -> Observation | None:
    """None if oned has no such VM. Other refusals say nothing about the VM, and are raised."""
    try:
        return read_observation(await oned.document("VM", "vm.info", vm, False))
    except CallRefused as refusal:
        if refusal.code == MISSING:
            return None
        raise
    except InputError as error:
        raise Unreadable(f"oned's record cannot be read: {error}") from None


async def read_vms(oned: Oned, wanted: Collection[int]) -> Observations:
    ids, found = sorted(wanted), Observations()
    for start in range(0, len(ids), PAGE):
        await _read_page(oned, ids[start : start + PAGE], found)
    return found


async def _read_page(oned: Oned, page: Sequence[int], found: Observations) -> None:
    listed = ",".join(map(str, page))
    try:
        pool = await oned.pool("VM_POOL", "VM", read_observation, "vmpool.infoset", listed, True)
    except Unreadable as error:
        # One VM can make a whole page too large, so halve it until that VM is alone.
        if len(page) == 1:
            found.faults[page[0]] = str(error)
        else:
            await _read_page(oned, page[: len(page) // 2], found)
            await _read_page(oned, page[len(page) // 2 :], found)
        return
    absent = pool.unidentified[0] if pool.unidentified else "oned does not show it to this account"
    for vm in page:
        if vm in pool:
            found.observed[vm] = pool[vm]
        else:
            found.faults[vm] = pool.unreadable.get(vm, absent)
