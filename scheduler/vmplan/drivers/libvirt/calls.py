"""The blocking calls to one daemon. Each takes a connection, and returns plain data.

Dropping the last reference to one of libvirt's objects is a blocking call too, so none leaves here.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import libvirt

from vmplan.drivers.libvirt.settings import HostSettings, Settings
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase

_PAUSES = {
    libvirt.VIR_DOMAIN_PAUSED_STARTING_UP: Phase.STARTING,
    libvirt.VIR_DOMAIN_PAUSED_MIGRATION: Phase.MOVING,
    libvirt.VIR_DOMAIN_PAUSED_POSTCOPY: Phase.MOVING,
    libvirt.VIR_DOMAIN_PAUSED_SHUTTING_DOWN: Phase.STOPPING,
}
_PHASES = {
    libvirt.VIR_DOMAIN_SHUTOFF: Phase.OFF,
    libvirt.VIR_DOMAIN_SHUTDOWN: Phase.STOPPING,
    libvirt.VIR_DOMAIN_CRASHED: Phase.PAUSED,
}
_GONE = libvirt.VIR_ERR_NO_DOMAIN
_WRONG_STATE = libvirt.VIR_ERR_OPERATION_INVALID
_NO_FLAG = libvirt.VIR_ERR_INVALID_ARG


def look(connection: Any, began: float) -> Look:
    _, memory, cpus, *_ = connection.getInfo()
    domains = {}
    for handle in connection.listAllDomains():
        with _unless(_GONE):
            domains[handle.name()] = _seen(handle)
    return Look(began, {"cpu": cpus, "memory": memory}, domains)


def find(connection: Any, name: str, uuid: str | None = None) -> Domain | None:
    """The domain with this UUID, or else with this name."""
    if uuid is not None:
        with _unless(_GONE):
            return _seen(connection.lookupByUUIDString(uuid))
    with _unless(_GONE):
        return _seen(connection.lookupByName(name))
    return None


def find_with_job(connection: Any, name: str) -> Domain | None:
    with _unless(_GONE):
        handle, busy = connection.lookupByName(name), False
        with _unless(_WRONG_STATE, libvirt.VIR_ERR_NO_SUPPORT):
            busy = handle.jobInfo()[0] != libvirt.VIR_DOMAIN_JOB_NONE
        return _seen(handle, busy)
    return None


def create(connection: Any, xml: str) -> None:
    """Start first and define after, so that a start that fails leaves nothing behind."""
    connection.createXML(xml)
    connection.defineXML(xml)


def keep(connection: Any, name: str) -> None:
    """Define a transient domain, which would vanish when it stops."""
    flags = libvirt.VIR_DOMAIN_XML_SECURE | libvirt.VIR_DOMAIN_XML_INACTIVE
    connection.defineXML(connection.lookupByName(name).XMLDesc(flags))


def start(connection: Any, name: str) -> None:
    connection.lookupByName(name).create()


def suspend(connection: Any, name: str) -> None:
    connection.lookupByName(name).suspend()


def shut_down(connection: Any, name: str) -> None:
    connection.lookupByName(name).shutdown()


def destroy(connection: Any, name: str) -> None:
    with _unless(_GONE, _WRONG_STATE):
        connection.lookupByName(name).destroy()


def undefine(connection: Any, name: str) -> None:
    """Disks and NVRAM stay."""
    flags = libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE
    flags |= libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA
    rarer = (
        libvirt.VIR_DOMAIN_UNDEFINE_CHECKPOINTS_METADATA | libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM
    )
    with _unless(_GONE):
        handle = connection.lookupByName(name)
        for known in (flags | rarer, flags):  # Not every hypervisor knows every flag.
            with _unless(_NO_FLAG):
                handle.undefineFlags(known)
                return
        handle.undefine()


def undefine_leftover(connection: Any, name: str, uuid: str) -> None:
    """Neither a copy that runs, nor another domain that only has the same name."""
    found = find(connection, name)
    if found is not None and found.uuid == uuid and not found.active:
        undefine(connection, name)


def migrate(connection: Any, domain: Domain, target: HostSettings, settings: Settings) -> None:
    """Peer to peer: the source's daemon sees it through, whatever becomes of this process."""
    names = ["peer2peer", "persist_dest", "undefine_source"]
    names += ["live", *settings.migration_flags] if domain.active else ["offline"]
    flags = functools.reduce(
        operator.or_, (getattr(libvirt, f"VIR_MIGRATE_{name.upper()}") for name in names)
    )
    given = {"migrate_uri": target.migrate_uri, "bandwidth": settings.migration_bandwidth}
    parameters = {key: value for key, value in given.items() if value is not None}
    handle = connection.lookupByName(domain.name)
    handle.migrateToURI3(target.peer_uri or target.uri, parameters, flags)


def _seen(handle: Any, busy: bool = False) -> Domain:
    _, kibibytes, _, cpus, _ = handle.info()
    persistent = bool(handle.isPersistent())
    state, reason = handle.state()
    paused = state == libvirt.VIR_DOMAIN_PAUSED
    return Domain(
        name=handle.name(),
        uuid=handle.UUIDString(),
        phase=_PAUSES.get(reason, Phase.PAUSED) if paused else _PHASES.get(state, Phase.RUNNING),
        resources={"cpu": cpus, "memory": -(-kibibytes // 1024)},
        persistent=persistent,
        busy=busy,
    )


@contextlib.contextmanager
def _unless(*codes: int) -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() not in codes:
            raise
