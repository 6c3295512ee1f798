"""The blocking calls that describe a host and its domains, under the same terms as `calls`."""

import contextlib
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import attrs
import libvirt

from vmplan import values
from vmplan.drivers.libvirt import cells, definitions, gpus, hotplug
from vmplan.drivers.libvirt.binding import Binding
from vmplan.drivers.libvirt.error_codes import GONE, NO_FLAG, WRONG_STATE, ignoring
from vmplan.drivers.libvirt.observation import Domain, DomainJob, Extra, HostInfo, Identity, Phase
from vmplan.drivers.libvirt.pool_reader import PoolReader
from vmplan.drivers.libvirt.settings import HostSettings
from vmplan.errors import InputError
from vmplan.formats import xml as xml_format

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
    libvirt.VIR_DOMAIN_PMSUSPENDED: Phase.PAUSED,
}
_WHY_PAUSED = {
    libvirt.VIR_DOMAIN_PAUSED_USER: "somebody has suspended it, as `virsh suspend` does",
    libvirt.VIR_DOMAIN_PAUSED_IOERROR: "a disk has an I/O error; its storage may be full",
    libvirt.VIR_DOMAIN_PAUSED_WATCHDOG: "its watchdog has fired",
    libvirt.VIR_DOMAIN_PAUSED_CRASHED: "its guest has crashed",
    libvirt.VIR_DOMAIN_PAUSED_SAVE: "it is being saved",
    libvirt.VIR_DOMAIN_PAUSED_DUMP: "its memory is being dumped",
    libvirt.VIR_DOMAIN_PAUSED_SNAPSHOT: "a snapshot of it is being taken",
    libvirt.VIR_DOMAIN_PAUSED_FROM_SNAPSHOT: "it was reverted to a snapshot",
    libvirt.VIR_DOMAIN_PAUSED_MIGRATION: "a migration has stopped it",
    libvirt.VIR_DOMAIN_PAUSED_POSTCOPY: "a migration has stopped it",
    libvirt.VIR_DOMAIN_PAUSED_POSTCOPY_FAILED: "its post-copy migration has failed",
}
_CRASHES = {
    (libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_CRASHED): (
        "its guest panicked, or its QEMU died"
    ),
    (libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_DAEMON): (
        "libvirt killed it, having failed to reconnect to it"
    ),
}
_PRESERVED = "its guest panicked, and libvirt has preserved it"
_EXTRAS = {
    Extra.SAVE: libvirt.VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE,
    Extra.SNAPSHOTS: libvirt.VIR_CONNECT_LIST_DOMAINS_HAS_SNAPSHOT,
    Extra.CHECKPOINTS: libvirt.VIR_CONNECT_LIST_DOMAINS_HAS_CHECKPOINT,
}
_AUTOSTART = libvirt.VIR_CONNECT_LIST_DOMAINS_AUTOSTART
_PERSISTENT = libvirt.VIR_CONNECT_LIST_DOMAINS_PERSISTENT
LIVE = libvirt.VIR_DOMAIN_XML_SECURE
DEFINITION = LIVE | libvirt.VIR_DOMAIN_XML_INACTIVE
AFFECT_LIVE = libvirt.VIR_DOMAIN_AFFECT_LIVE
NOTE = libvirt.VIR_DOMAIN_METADATA_ELEMENT
DUPLICATE_NOTE = "urn:vmplan:duplicate"
MARKER = "vmplan-marker-"
"""The name prefix of the short-lived domains that `calls.shows_marker` defines."""

_known_nodes = weakref.WeakKeyDictionary[Any, tuple[object, tuple[cells.HostNode, ...]]]()
"""By connection: the host's capacity when its NUMA nodes were read, and those nodes."""
_host_uuids = weakref.WeakKeyDictionary[Any, str]()


def host_info(
    connection: Any,
    settings: HostSettings,
    began: float,
    only: str | None,
    wanted: Collection[str],
    recent: Collection[str],
) -> HostInfo:
    """Describe the host with all its domains, or `only` one, and the volumes at `wanted`.

    `recent` is passed on to `PoolReader`.
    """
    pools = PoolReader(connection, recent)
    _, memory, cpus, *_ = connection.getInfo()
    capacity = {"cpu": cpus, "memory": memory}
    host_cells = cells.cells_of(_nodes(connection, capacity), settings.cells)
    handles = [h for h in _domains(connection) if only in (None, h.name())]
    # One call per flag, instead of one per domain.
    flagged: dict[int, set[str]] = {}
    for flag in (_PERSISTENT, _AUTOSTART, *_EXTRAS.values()):
        flagged[flag] = set()
        with ignoring(NO_FLAG):
            flagged[flag] = {handle.name() for handle in connection.listAllDomains(flag)}
    domains = {}
    for handle in handles:
        with ignoring(GONE):
            domains[handle.name()] = _details(handle, flagged, pools, host_cells)
    for location in wanted:
        pools.volume(location)
    connection.getLibVersion()  # Raises if ignored pool errors were due to a lost connection.
    return HostInfo(began, capacity, domains, tuple(pools.handles), pools.volumes, cells=host_cells)


def host_uuid(connection: Any) -> str:
    """The host's UUID, or empty if the daemon does not report one."""
    if connection not in _host_uuids:
        found = ""
        with ignoring(libvirt.VIR_ERR_NO_SUPPORT), contextlib.suppress(InputError, UnicodeError):
            found = xml_format.text(capabilities(connection), "host/uuid")
        _host_uuids[connection] = found
    return _host_uuids[connection]


def identity(connection: Any) -> Identity:
    domains = {h.name(): (h.UUIDString(), h.ID()) for h in _domains(connection)}
    return Identity(host_uuid(connection), domains)


def capabilities(connection: Any) -> Element:
    return xml_format.document(
        connection.getCapabilities(), "capabilities", limit=cells.MAX_CAPABILITIES
    )


def _domains(connection: Any) -> list[Any]:
    return [each for each in connection.listAllDomains() if not each.name().startswith(MARKER)]


def _nodes(connection: Any, capacity: object) -> tuple[cells.HostNode, ...]:
    """The host's NUMA nodes. They are slow to read, so are cached until its capacity changes."""
    read_at, nodes = _known_nodes.get(connection, (None, ()))
    if read_at != capacity:
        nodes = ()
        with ignoring(libvirt.VIR_ERR_NO_SUPPORT), contextlib.suppress(InputError, UnicodeError):
            nodes = cells.read_nodes(connection.getCapabilities())
        _known_nodes[connection] = capacity, nodes
    return nodes


def find(connection: Any, name: str, uuid: str | None = None) -> Domain | None:
    """The domain with this UUID, or else with this name, without its definition."""
    if uuid is not None:
        with ignoring(GONE):
            return summary(connection.lookupByUUIDString(uuid))
    with ignoring(GONE):
        return summary(connection.lookupByName(name))
    return None


def find_with_job(connection: Any, name: str) -> Domain | None:
    with ignoring(GONE):
        handle = connection.lookupByName(name)
        job = job_of(handle)  # First: a migration that has no job any more has set the state.
        return attrs.evolve(summary(handle), job=job)
    return None


def export(connection: Any, domain: Domain) -> tuple[str, dict[str, str]]:
    """The XML of the domain, and of its snapshots and checkpoints with parents sorted first."""
    handle = connection.lookupByName(domain.name)
    others = {}
    if Extra.SNAPSHOTS in domain.extras:
        found = handle.listAllSnapshots(libvirt.VIR_DOMAIN_SNAPSHOT_LIST_TOPOLOGICAL)
        for n, each in enumerate(found, 1):
            others[f"snapshot-{n:04}"] = each.getXMLDesc(libvirt.VIR_DOMAIN_SNAPSHOT_XML_SECURE)
    if Extra.CHECKPOINTS in domain.extras:
        found = handle.listAllCheckpoints(libvirt.VIR_DOMAIN_CHECKPOINT_LIST_TOPOLOGICAL)
        for n, each in enumerate(found, 1):
            others[f"checkpoint-{n:04}"] = each.getXMLDesc(libvirt.VIR_DOMAIN_CHECKPOINT_XML_SECURE)
    return handle.XMLDesc(DEFINITION), others


def current_snapshot(connection: Any, domain: Domain) -> str | None:
    if Extra.SNAPSHOTS in domain.extras:
        with ignoring(libvirt.VIR_ERR_NO_DOMAIN_SNAPSHOT):
            return str(connection.lookupByName(domain.name).snapshotCurrent().getName())
    return None


def disk_sizes(connection: Any, name: str, devices: Sequence[str]) -> dict[str, int]:
    """Each disk's capacity. Raises for a disk that the host cannot open."""
    handle = connection.lookupByName(name)
    return {device: handle.blockInfo(device)[0] for device in devices}


def is_no_gpu(connection: Any, name: str) -> bool:
    """Whether the host knows this PCI device as something else. Not every daemon lists devices."""
    with contextlib.suppress(libvirt.libvirtError, InputError, ValueError):
        device = xml_format.document(connection.nodeDeviceLookupByName(name).XMLDesc(), "device")
        return int(xml_format.text(device, "capability/class"), 16) >> 16 not in gpus.PCI_CLASSES
    return False


def live_definition(connection: Any, name: str) -> definitions.Definition | None:
    """The domain as it runs, or None if it is off."""
    handle = connection.lookupByName(name)
    return definitions.parse(handle.XMLDesc(LIVE)) if handle.isActive() else None


def migration_xml(connection: Any, name: str, binding: Binding) -> dict[str, str]:
    """The parameters of a live migration that rebind the domain. Empty if none is needed."""
    handle, parameters = connection.lookupByName(name), {}
    running = definitions.parse(handle.XMLDesc(LIVE | libvirt.VIR_DOMAIN_XML_MIGRATABLE))
    definition = definitions.parse(handle.XMLDesc(DEFINITION))
    if binding.changes(running):
        parameters["destination_xml"] = binding.apply_live(running).xml
    if binding.changes(definition):
        parameters["persistent_xml"] = binding.apply(definition).xml
    return parameters


def _paused_as_duplicate(handle: Any) -> bool:
    with contextlib.suppress(libvirt.libvirtError):
        return bool(handle.metadata(NOTE, DUPLICATE_NOTE, AFFECT_LIVE))
    return False


def _drop_duplicate_note(handle: Any) -> None:
    """Remove the note of `calls.pause_duplicate` from a guest that runs again."""
    with contextlib.suppress(libvirt.libvirtError):
        if handle.state()[0] == libvirt.VIR_DOMAIN_RUNNING:
            handle.setMetadata(NOTE, None, None, DUPLICATE_NOTE, AFFECT_LIVE)


def summary(handle: Any) -> Domain:
    state, reason = handle.state()
    paused = state == libvirt.VIR_DOMAIN_PAUSED
    preserved = state == libvirt.VIR_DOMAIN_CRASHED
    off = state == libvirt.VIR_DOMAIN_SHUTOFF
    phase = _PAUSES.get(reason, Phase.PAUSED) if paused else _PHASES.get(state, Phase.RUNNING)
    stopped = phase in (Phase.PAUSED, Phase.MOVING)
    return Domain(
        name=handle.name(),
        uuid=handle.UUIDString(),
        phase=phase,
        why_paused=_why_paused(handle, state, reason) if stopped else "",
        destroyed=off and reason == libvirt.VIR_DOMAIN_SHUTOFF_DESTROYED,
        crash=_PRESERVED if preserved else _CRASHES.get((state, reason), ""),
    )


def _why_paused(handle: Any, state: int, reason: int) -> str:
    if state == libvirt.VIR_DOMAIN_PMSUSPENDED:
        return "its guest has suspended itself to memory"
    if state == libvirt.VIR_DOMAIN_CRASHED:
        return _PRESERVED
    if reason == libvirt.VIR_DOMAIN_PAUSED_USER and _paused_as_duplicate(handle):
        return "vmplan paused it, because another host ran a copy of it"
    return _WHY_PAUSED.get(reason, "libvirt gives no cause")


def job_of(handle: Any) -> DomainJob | None:
    with ignoring(WRONG_STATE, libvirt.VIR_ERR_NO_SUPPORT):
        stats = handle.jobStats()
        if stats["type"] != libvirt.VIR_DOMAIN_JOB_NONE:
            outgoing = libvirt.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT
            return DomainJob(
                migration=stats.get("operation", outgoing) == outgoing,  # Only QEMU's driver tells.
                total=stats.get("data_total", 0),
                remaining=stats.get("data_remaining", 0),
                passes=stats.get("memory_iteration", 0),
            )
    return None


def _details(
    handle: Any,
    flagged: Mapping[int, Collection[str]],
    pools: PoolReader,
    host_cells: Sequence[cells.Cell],
) -> Domain:
    name = handle.name()
    domain = attrs.evolve(
        summary(handle),
        persistent=name in flagged[_PERSISTENT],
        autostart=name in flagged[_AUTOSTART],
        extras=tuple(extra.value for extra, flag in _EXTRAS.items() if name in flagged[flag]),
    )
    try:
        definition = definitions.parse(handle.XMLDesc(DEFINITION))
        live = definitions.parse(handle.XMLDesc(LIVE)) if domain.active else None
        plugged = hotplug.extract(live.xml, live.devices - definition.devices) if live else ()
        definition.with_devices(plugged)  # Raises if the combined XML is too large.
    except (InputError, UnicodeError, libvirt.libvirtError) as error:
        # One bad domain must not hide the others. If it or the host is gone, `info` raises too.
        _, kibibytes, _, cpus, _ = handle.info()
        resources = {"cpu": cpus, "memory": -(-kibibytes // 1024)}
        return attrs.evolve(domain, resources=resources, fault=values.remark(error))
    if live and DUPLICATE_NOTE in live.xml:
        _drop_duplicate_note(handle)
    # Count the larger size, since a power cycle may apply the definition at any moment.
    size = {k: max(v, live.resources[k]) if live else v for k, v in definition.resources.items()}
    in_use = live.backing if live else {}
    backing = pools.backing(image for image in definition.open_ends if image not in in_use)
    pins = (live or definition).pins
    return attrs.evolve(
        domain,
        resources=size,
        cells=cells.cells_used(pins, host_cells),
        may_rebind=all(cells.may_rebind(each, host_cells) for each in (pins, definition.pins)),
        live_size=live.resources if live else None,
        definition=definition,
        live_parts=live.parts if live else (),
        plugged=plugged,
        backing={**backing, **in_use},
    )
