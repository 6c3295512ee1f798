"""Reads oned's hosts, VM groups, datastores and VMs. A bad record affects no other.

VMs are paged by ID, because paging by offset skips a VM whenever an earlier one terminates.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.controller.rpc import CallRefused, Oned, Unreadable
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import Datastore, OneHost
from vmplan.drivers.opennebula.model.vm_groups import VMGroup
from vmplan.errors import InputError
from vmplan.formats import xml

PAGE = 200

R = TypeVar("R")


async def read_hosts(oned: Oned) -> RecordPool[OneHost]:
    return await oned.read(_pool("HOST_POOL", "host", OneHost), "hostpool.info")


async def read_host(oned: Oned, host: int) -> OneHost:
    return OneHost(await oned.read(lambda text: _record(text, "HOST"), "host.info", host, False))


async def read_groups(oned: Oned) -> RecordPool[VMGroup]:
    parse = _pool("VM_GROUP_POOL", "VM group", VMGroup)
    try:
        return await oned.read(parse, "vmgrouppool.info", -2, -1, -1)
    except Unreadable as error:  # This blocks only the VMs that are in a group.
        groups = RecordPool("VM group", VMGroup)
        groups.unidentified.append(str(error))
        return groups


async def read_datastores(oned: Oned) -> dict[int, Datastore]:
    """Empty if oned refuses or cannot be parsed. A migration checks its datastore anyway."""
    parse = _pool("DATASTORE_POOL", "datastore", Datastore)
    try:
        return await oned.read(parse, "datastorepool.info")
    except (CallRefused, Unreadable):
        return {}


async def read_vm(oned: Oned, vm: int) -> Observation | None:
    """None if oned has no such VM. Other refusals say nothing about the VM, and are raised."""
    try:
        return Observation(await oned.read(lambda text: _record(text, "VM"), "vm.info", vm, False))
    except CallRefused as refusal:
        if refusal.missing:
            return None
        raise
    except InputError as error:
        raise Unreadable(f"oned's record cannot be read: {error}") from None


async def read_vms(oned: Oned, wanted: Collection[int]) -> RecordPool[Observation]:
    """Each wanted VM is either in the pool or among its `unreadable`."""
    ids, found = sorted(wanted), RecordPool("VM", Observation)
    for start in range(0, len(ids), PAGE):
        await _read_page(oned, ids[start : start + PAGE], found)
    return found


async def _read_page(oned: Oned, page: Sequence[int], found: RecordPool[Observation]) -> None:
    listed = ",".join(map(str, page))
    try:
        pool = await oned.read(_pool("VM_POOL", "VM", Observation), "vmpool.infoset", listed, True)
    except Unreadable as error:
        # One VM can make a whole page too large, so halve it until that VM is alone.
        if len(page) == 1:
            found.unreadable[page[0]] = str(error)
        else:
            await _read_page(oned, page[: len(page) // 2], found)
            await _read_page(oned, page[len(page) // 2 :], found)
        return
    absent = pool.unidentified[0] if pool.unidentified else "oned does not show it to this account"
    for vm in page:
        if vm in pool:
            found[vm] = pool[vm]
        else:
            found.unreadable[vm] = pool.unreadable.get(vm, absent)


def _pool(root: str, kind: str, read: Callable[[Element], R]) -> Callable[[str], RecordPool[R]]:
    """A parser for a pool. It raises `InputError` only for errors outside the records."""
    return lambda text: RecordPool(kind, read, xml.records(text, root))


def _record(text: str, root: str) -> Element:
    (record,) = xml.records(text, root, depth=0)
    if record.fault:
        raise InputError(record.fault)
    return record.element
