"""The blocking calls that change a domain. Each takes a connection, and returns plain data.

No libvirt object may escape from here, because dropping the last reference to one also blocks.
"""

import contextlib
import uuid as uuids
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import libvirt
import libvirt_qemu

from vmplan.drivers.libvirt import definitions, sizing
from vmplan.drivers.libvirt.error_codes import GONE, NO_FLAG, WRONG_STATE, ignoring
from vmplan.drivers.libvirt.observation import Domain, Extra, Phase, RebootStage
from vmplan.drivers.libvirt.reading import (
    AFFECT_LIVE,
    DEFINITION,
    DUPLICATE_NOTE,
    MARKER,
    NOTE,
    capabilities,
    find,
    job_of,
    summary,
)
from vmplan.drivers.libvirt.settings import HostSettings, LibvirtSettings
from vmplan.errors import InputError
from vmplan.formats import xml as xml_format

_DISCARDS = {
    Extra.SAVE: libvirt.VIR_DOMAIN_UNDEFINE_MANAGED_SAVE,
    Extra.SNAPSHOTS: libvirt.VIR_DOMAIN_UNDEFINE_SNAPSHOTS_METADATA,
    Extra.CHECKPOINTS: libvirt.VIR_DOMAIN_UNDEFINE_CHECKPOINTS_METADATA,
}
_KEEP_TPM = 64
"""VIR_DOMAIN_UNDEFINE_KEEP_TPM, which bindings built before libvirt 8.9 lack."""
_RESUMED = libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_UNPAUSED
_GO_ON_CANCELLING = '{"execute": "migrate-continue", "arguments": {"state": "cancelling"}}'
_REBOOT_NOTE = "urn:vmplan:reboot"
_OWN_MARKER = f"{MARKER}{uuids.uuid4().hex[:8]}-"
"""The name prefix of the marker domains that this process defines."""


def shows_marker(connection: Any, find_there: Callable[[str], Domain | None]) -> bool:
    """Whether another connection finds a domain that is defined through this one, for a moment."""
    for handle in connection.listAllDomains():
        if handle.name().startswith(MARKER) and not handle.name().startswith(_OWN_MARKER):
            undefine(connection, handle.name())  # A process was killed in the middle of this.
    name = _OWN_MARKER + uuids.uuid4().hex[:8]
    try:
        marker = connection.defineXML(definitions.empty(name, capabilities(connection)))
    except (InputError, UnicodeError) as error:
        raise libvirt.libvirtError(f"its capabilities cannot be read: {error}") from None
    try:
        return find_there(name) is not None
    finally:
        marker.undefine()  # This raises if the marker vanished early, which voids the result.


def create(connection: Any, name: str, xml: str, running_xml: str) -> None:
    """Define a domain from `xml`, and start it from `running_xml`, which lasts until it stops.

    Defining comes first, because libvirt deletes the TPM of a transient domain that fails to start.
    """
    new = find(connection, name) is None
    handle = connection.defineXML(xml)
    try:
        if running_xml == xml:
            handle.create()
        else:
            connection.createXML(running_xml)
    except libvirt.libvirtError:
        if new:
            undefine_leftover(connection, name, handle.UUIDString())
        raise


def define(connection: Any, xml: str) -> None:
    connection.defineXML(xml)


def define_at_size(connection: Any, xml: str, size: Mapping[str, int]) -> None:
    """Define a domain anew. If libvirt makes another size of the XML, the old definition stays."""
    old = connection.lookupByUUIDString(definitions.parse(xml).uuid).XMLDesc(DEFINITION)
    made = definitions.parse(connection.defineXML(xml).XMLDesc(DEFINITION)).resources
    if made != size:
        connection.defineXML(old)
        raise libvirt.libvirtError(f"libvirt makes it {made['cpu']} vCPUs, {made['memory']} MiB")


def take_step(connection: Any, name: str, step: sizing.Step) -> None:
    """Change a running guest's size. What is to be unplugged may still be there afterwards."""
    handle = connection.lookupByName(name)
    with ignoring(libvirt.VIR_ERR_OPERATION_TIMEOUT):
        if isinstance(step, sizing.SetCpus):
            handle.setVcpusFlags(step.after, AFFECT_LIVE)
        elif step.grows:
            handle.attachDeviceFlags(step.xml, AFFECT_LIVE)
        else:
            handle.detachDeviceFlags(step.xml, AFFECT_LIVE)


def reboot(connection: Any, name: str, action_id: int) -> bool:
    """Note a reboot on the domain, and ask the guest for it. Returns whether it is over already."""
    note_reboot(connection, name, action_id, RebootStage.ASKED)
    connection.lookupByName(name).reboot()
    return bool(connection.getType() == "TEST")  # libvirt's mock has no guest, and sends no event.


def note_reboot(connection: Any, name: str, action_id: int, stage: RebootStage) -> None:
    """Record a reboot's stage in the running domain's metadata. The definition does not change."""
    note = f"<reboot><action>{action_id}</action><stage>{stage}</stage></reboot>"
    connection.lookupByName(name).setMetadata(NOTE, note, "vmplan", _REBOOT_NOTE, AFFECT_LIVE)


def reboot_stage(connection: Any, name: str, action_id: int) -> RebootStage | None:
    with ignoring(libvirt.VIR_ERR_NO_DOMAIN_METADATA):
        text = connection.lookupByName(name).metadata(NOTE, _REBOOT_NOTE, AFFECT_LIVE)
        note = xml_format.document(text, "reboot")
        if xml_format.text(note, "action") == str(action_id):
            return RebootStage(xml_format.text(note, "stage"))
    return None


def make_persistent(connection: Any, name: str) -> None:
    """Define a transient domain, which would otherwise vanish with its TPM when it stops."""
    connection.defineXML(connection.lookupByName(name).XMLDesc(DEFINITION))


def set_autostart(connection: Any, name: str, autostart: bool) -> None:
    connection.lookupByName(name).setAutostart(int(autostart))


def start(connection: Any, name: str) -> None:
    connection.lookupByName(name).create()


def pause_duplicate(connection: Any, name: str) -> None:
    """Pause a guest, and note that in its metadata, since libvirt does not say who paused one."""
    handle = connection.lookupByName(name)
    handle.suspend()
    with contextlib.suppress(libvirt.libvirtError):
        handle.setMetadata(NOTE, "<duplicate/>", "vmplan", DUPLICATE_NOTE, AFFECT_LIVE)


def wake(connection: Any, name: str) -> None:
    """Let a paused guest run on. One that has suspended itself needs a call of its own."""
    handle = connection.lookupByName(name)
    if handle.state()[0] == libvirt.VIR_DOMAIN_PMSUSPENDED:
        handle.pMWakeup()
    else:
        handle.resume()


def shut_down(connection: Any, name: str) -> None:
    connection.lookupByName(name).shutdown()


def destroy(connection: Any, name: str) -> None:
    with ignoring(GONE, WRONG_STATE):
        connection.lookupByName(name).destroy()


def undefine(connection: Any, name: str, discard: Collection[str] = ()) -> None:
    """Undefine a domain, keeping its disks, NVRAM and TPM.

    libvirt refuses if the domain has an `Extra` that is not named in `discard`.
    """
    flags = sum(flag for extra, flag in _DISCARDS.items() if extra in discard)
    keep_nvram = libvirt.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM
    with ignoring(GONE):
        handle = connection.lookupByName(name)
        with ignoring(NO_FLAG):
            handle.undefineFlags(flags | keep_nvram | _KEEP_TPM)
            return
        # Before libvirt 8.9, only the definition can ask for its TPM to be kept.
        text = handle.XMLDesc(DEFINITION)
        if (keeping := definitions.with_persistent_tpm(text)) != text:
            handle = connection.defineXML(keeping)
            if "persistent_state=" not in handle.XMLDesc(DEFINITION):
                raise libvirt.libvirtError("before 7.0, libvirt deletes a TPM with its domain")
        with ignoring(NO_FLAG):
            handle.undefineFlags(flags | keep_nvram)
            return
        handle.undefineFlags(flags)  # This hypervisor has no NVRAM.


def undefine_leftover(connection: Any, name: str, uuid: str, discard: Collection[str] = ()) -> None:
    """Undefine the domain only if it is stopped and has this UUID."""
    found = find(connection, name)
    if found is not None and found.uuid == uuid and not found.active:
        undefine(connection, name, discard)


def migrate(
    connection: Any,
    name: str,
    target: HostSettings,
    settings: LibvirtSettings,
    disks: Sequence[str],
    undefine_source: bool,
    rebound: Mapping[str, str],
) -> None:
    """Migrate live and peer to peer, so the source's daemon finishes even if vmplan dies."""
    names = {"live", "peer2peer", "persist_dest", *map(str, settings.migration_flags)}
    names.discard("non_shared_disk")  # Only `disks` decides whether disks are copied.
    given: dict[str, object] = {
        "migrate_uri": target.migrate_uri,
        "bandwidth": settings.migration_bandwidth,
        **rebound,
    }
    if undefine_source:
        names.add("undefine_source")
    if disks:
        names.add("non_shared_disk")
        given["migrate_disks"] = list(disks)
        if target.migrate_uri and target.migrate_uri.startswith("unix:"):
            given["disks_uri"] = f"{target.migrate_uri}-disks"  # libvirt picks no socket itself.
    flags = sum(getattr(libvirt, f"VIR_MIGRATE_{flag.upper()}") for flag in names)
    parameters = {key: value for key, value in given.items() if value is not None}
    connection.lookupByName(name).migrateToURI3(target.peer_uri or target.uri, parameters, flags)


def abort_migration(connection: Any, name: str, phase: Phase) -> None:
    """Cancel the domain's migration, if it has one and is still in that phase.

    `abortJob` would cancel a backup as well.
    """
    with ignoring(GONE, WRONG_STATE):
        handle = connection.lookupByName(name)
        job = job_of(handle)
        if job is not None and job.migration and summary(handle).phase is phase:
            handle.abortJob()


def end_cancelled_migration(connection: Any, name: str) -> None:
    """Free a migration that hangs after a cancel at its switchover, in QEMU or in libvirt.

    Either way, libvirt then ends the job and the guest runs on.
    """
    with ignoring(GONE, WRONG_STATE):
        handle = connection.lookupByName(name)
        job, (state, reason) = job_of(handle), handle.state()
        if job is None or not job.migration:
            return
        if (state, reason) == (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION):
            # QEMU 7.2 waits to be told to go on. In any other state it refuses this command.
            libvirt_qemu.qemuMonitorCommand(handle, _GO_ON_CANCELLING, 0)
        elif (state, reason) == _RESUMED and not job.total:
            handle.suspend()  # libvirt 9.0 waits for a pause of the guest that QEMU has resumed.
            if handle.state()[1] == libvirt.VIR_DOMAIN_PAUSED_USER:  # The job had just ended.
                handle.resume()


def abort_start(connection: Any, name: str) -> None:
    """Destroy the domain if its guest has yet to run, which is how libvirt cancels a start.

    A restore from a managed save goes on: if it ended just then, that memory would be lost.
    """
    with ignoring(GONE, WRONG_STATE):
        handle = connection.lookupByName(name)
        if not handle.hasManagedSaveImage() and summary(handle).phase is Phase.STARTING:
            handle.destroy()


SLOW = frozenset({create, start, migrate, take_step, destroy})
"""The calls that wait for QEMU or its guest, for seconds or minutes."""
