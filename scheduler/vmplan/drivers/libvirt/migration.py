"""Migrates a domain, live or offline, and records the disk copies that the move leaves behind."""

import contextlib
from collections.abc import Collection

import attrs

from vmplan import values
from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.binding import Binding
from vmplan.drivers.libvirt.client import (
    HostClient,
    HostError,
    Invalid,
    PermanentRefusal,
    Refused,
    Unsafe,
)
from vmplan.drivers.libvirt.context import DriverContext, before_any_change, without_retry
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.mobility import Mobility, obstacle
from vmplan.drivers.libvirt.observation import Domain, HostInfo
from vmplan.drivers.libvirt.old_copies import OldCopy, Place
from vmplan.drivers.libvirt.storage import PartKind
from vmplan.drivers.libvirt.stored import ANY_HOST, MigrationRefusal, StoredDomain
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action


class DomainMigration:
    """The steps of one migrate action."""

    def __init__(self, context: DriverContext, action: Action) -> None:
        assert action.source is not None
        self._context, self._action = context, action
        self._source, self._target = context.client(action.source), context.client(action.host)

    async def run(self, info: HostInfo, domain: Domain) -> None:
        """Migrate the domain. `info` is a fresh poll of the source, which still has `domain`."""
        context, action, source, target = self._context, self._action, self._source, self._target
        disks = context.mobility({source.id: info}).copied(source.id, domain)
        copied = [disk.location for disk in disks]
        with before_any_change():
            target_info = await target.refresh(action.vm, copied, all_domains=bool(copied))
            if copied:
                await context.old_copies.load()
        mobility = context.mobility({source.id: info, target.id: target_info})
        stored = mobility.stored(source.id, domain, StoredDomain.of(action.facts))
        facts = mobility.facts(source.id, domain, stored)
        if why := obstacle(mobility.move_constraints(domain, stored), target.id):
            await context.record(action, facts)
            raise ActionFailed(why, blame="nobody")
        assert domain.definition is not None
        binding = Binding.of(action, target_info.cells)
        with without_retry():
            bound = binding.apply(domain.definition)
        # If the move is interrupted, this record marks the target's copy as a leftover.
        stored = attrs.evolve(stored, left={**stored.left, target.id: digest(stored.xml)})
        await context.record(action, attrs.evolve(facts, data=stored.data()))
        async with context.exclusive_start(action, domain.uuid):
            if copied:  # Until the move is done, the target's copies are incomplete.
                partial = {(target.id, at): OldCopy(domain.uuid) for at in copied}
                with before_any_change():
                    await context.old_copies.change(partial)
            try:
                if domain.active:
                    await self._move_live(domain, bound, binding, mobility)
                else:
                    await self._move_offline(domain, bound)
            except (Refused, ActionFailed) as error:
                if isinstance(error, PermanentRefusal | Invalid):
                    await self._record_refusal(mobility, domain, stored, error)
                await self.clear_target(info, domain)
                raise
        await self.finish(stored)

    async def clear_target(self, info: HostInfo, domain: Domain) -> None:
        """After a failed move, undefine the target's copy, and record the disks left there."""
        context, source, target = self._context, self._source, self._target
        disks = context.mobility({source.id: info}).copied(source.id, domain)
        with contextlib.suppress(HostError, InputError):
            # The target's copy may be removed only if the source still has the domain.
            if await source.query(reading.find, domain.name):
                await target.query(calls.undefine_leftover, domain.name, domain.uuid)
                left = await _old_copies(target, domain, [disk.location for disk in disks])
                await context.old_copies.change(left)

    async def finish(self, before: StoredDomain | None) -> None:
        """Finish once the domain has arrived. A probe calls this too, so a crash cannot skip it."""
        context, action, source = self._context, self._action, self._source
        if (domain := await context.finalize(action, before)) is None:
            return
        mobility = context.mobility({})
        parts = domain.live_parts or (domain.definition.parts if domain.definition else ())
        disks = [part for part in parts if part.kind is PartKind.DISK]
        stores = before.stores if before else ()
        copied = [
            disk.location
            for disk in disks
            if not (mobility.shares(source.id, disk) or any(store.holds(disk) for store in stores))
        ]
        if not copied:
            return
        old = await _old_copies(source, domain, copied)
        await context.old_copies.change({**old, **{(action.host, at): None for at in copied}})
        note = f"an old copy of its disks stays on {source.id}: {', '.join(copied)}"
        await context.done(action, [note])

    async def _record_refusal(
        self, mobility: Mobility, domain: Domain, stored: StoredDomain, error: Refused
    ) -> None:
        """Record a permanent refusal in the VM's facts, so that the move is not planned again."""
        assert domain.definition is not None
        target = ANY_HOST if isinstance(error, Unsafe) else self._target.id
        message = domain.definition.blanked(str(error)).removeprefix(f"{stored.host}: ")
        why = f"libvirt refuses to move it{f' to {target}' if target else ''}: {message}"
        why += " (fix that; a restart of the service tries again)"
        refusal = MigrationRefusal(values.remark(why), mobility.basis(stored.host, domain, target))
        stored = attrs.evolve(stored, refusals={**stored.refusals, target: refusal})
        await self._context.record(self._action, mobility.facts(stored.host, domain, stored))

    async def _move_live(
        self, domain: Domain, bound: Definition, binding: Binding, mobility: Mobility
    ) -> None:
        """Migrate a running guest. `bound` is the domain's definition for the target."""
        context, action, source, target = self._context, self._action, self._source, self._target
        assert domain.definition is not None
        with before_any_change():
            rebound = await source.query(reading.migration_xml, action.vm, binding)
        # libvirt deletes the TPM along with a domain: on the source after a success, and on the
        # target after a failure. Both may be one folder even if `shared` does not list it, so
        # the domain stays defined on both, until vmplan undefines it and keeps the TPM.
        has_tpm = any(part.kind is PartKind.TPM for part in domain.live_parts)
        if has_tpm:
            await context.change(action, source, calls.define, domain.definition.xml)
            await context.change(action, target, calls.define, bound.xml)
        disks = [part.device for part in mobility.copied(source.id, domain)]
        arguments = action.vm, target.settings, context.settings, disks, not has_tpm, rebound
        context.check_aborted(action)
        try:
            await context.change(action, source, calls.migrate, *arguments)
        except Refused as refusal:  # The source passes on the target's errors as its own.
            raise type(refusal)(str(refusal).removeprefix(f"{source.id}: ")) from None

    async def _move_offline(self, domain: Domain, definition: Definition) -> None:
        """Move a stopped domain. libvirt's offline migration checks no disk and deletes the TPM."""
        context, action, source, target = self._context, self._action, self._source, self._target
        await context.change(action, target, calls.define, definition.xml)
        disks = [part.device for part in definition.parts if part.device]
        source_sizes = await source.query(reading.disk_sizes, action.vm, disks)
        target_sizes = await target.query(reading.disk_sizes, action.vm, disks)
        for disk in disks:
            if source_sizes[disk] != target_sizes[disk]:
                why = f"its disk {disk} has another size on {target.id}, so is not shared"
                raise ActionFailed(why)
        context.check_aborted(action)
        await context.change(action, source, calls.undefine_leftover, action.vm, domain.uuid)
        if await source.query(reading.find, action.vm):
            raise ActionFailed(f"it was started on {source.id} meanwhile", blame="nobody")


async def _old_copies(
    client: HostClient, domain: Domain, locations: Collection[str]
) -> dict[Place, OldCopy | None]:
    """The `OldCopy` records for the disks that a move has left on a host."""
    found: dict[Place, OldCopy | None] = {(client.id, at): OldCopy(domain.uuid) for at in locations}
    if locations:
        with contextlib.suppress(HostError):
            info = await client.refresh(domain.name, locations)
            for location in locations:
                if volume := info.volumes[location]:
                    copy = OldCopy(domain.uuid, volume.written)
                    found[client.id, location] = copy if volume.exists else None
    return found
