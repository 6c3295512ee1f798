"""Moving a domain, running or off, and the record of the disks that a move leaves behind."""

import contextlib
from collections.abc import Collection

import attrs

from vmplan import values
from vmplan.drivers.libvirt import calls
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.link import HostError, Invalid, Lasting, Link, Refused, Unsafe
from vmplan.drivers.libvirt.mobility import Fleet, obstacle
from vmplan.drivers.libvirt.old_copies import OldCopy, Place
from vmplan.drivers.libvirt.sightings import Domain, Look
from vmplan.drivers.libvirt.site import Site, nothing_sent
from vmplan.drivers.libvirt.storage import Kind
from vmplan.drivers.libvirt.stored import ANY_HOST, Refusal, Stored
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action


async def migrate(site: Site, action: Action, look: Look, domain: Domain) -> None:
    """`look` is a fresh one of the source, where `domain` still is."""
    source, target = site.link(action.source or ""), site.link(action.host)
    copied = [part.location for part in site.fleet({source.id: look}).copied(source.id, domain)]
    with nothing_sent():
        ahead = await target.look_again(action.vm, copied, at_all=bool(copied))
        if copied:
            await site.old_copies.load()
    fleet = site.fleet({source.id: look, target.id: ahead})
    stored = fleet.stored(source.id, domain, Stored.of(action.facts))
    facts = fleet.facts(source.id, domain, stored)
    if why := obstacle(fleet.move_ties(domain, stored), target.id):
        await site.record(action, facts)
        raise ActionFailed(why, blame="nobody")
    assert domain.definition is not None
    # If this move is cut off, what it has defined on the target is known to be a leftover.
    stored = attrs.evolve(stored, left={**stored.left, target.id: digest(stored.xml)})
    await site.record(action, attrs.evolve(facts, data=stored.data()))
    async with site.alone(action, domain.uuid):
        with nothing_sent():
            if copied:  # Until the move is done, the copy is a part of a disk at most.
                await site.old_copies.change(
                    {(target.id, at): OldCopy(domain.uuid) for at in copied}
                )
        try:
            if domain.active:
                await _move_live(site, action, domain, domain.definition, fleet)
            else:
                await _move_off(site, action, domain, domain.definition)
        except (Refused, ActionFailed) as error:
            if isinstance(error, Lasting | Invalid):
                await _record_refusal(site, action, fleet, domain, stored, error)
            with contextlib.suppress(HostError, InputError):
                # Only while the source has the domain is what the target has a spare.
                if await source.ask(calls.find, action.vm):
                    await target.ask(calls.undefine_leftover, action.vm, domain.uuid)
                    await site.old_copies.change(await _old_copies(target, domain, copied))
            raise
    await finish(site, action, stored)


async def finish(site: Site, action: Action, before: Stored | None) -> None:
    """After the domain has arrived. A probe calls it too, so a crash cannot skip it."""
    if (domain := await site.settle_in(action, before)) is None:
        return
    fleet, source = site.fleet({}), site.link(action.source or "")
    parts = domain.live_parts or (domain.definition.parts if domain.definition else ())
    disks = [part for part in parts if part.kind is Kind.DISK]
    stores = before.stores if before else ()
    copied = [
        disk.location
        for disk in disks
        if not (fleet.shares(source.id, disk) or any(store.holds(disk) for store in stores))
    ]
    if not copied:
        return
    old = await _old_copies(source, domain, copied)
    await site.old_copies.change({**old, **{(action.host, at): None for at in copied}})
    note = f"an old copy of its disks stays on {source.id}: {', '.join(copied)}"
    await site.done(action, [note])


async def _old_copies(
    link: Link, domain: Domain, locations: Collection[str]
) -> dict[Place, OldCopy | None]:
    """The records for what a move has left on a host."""
    found: dict[Place, OldCopy | None] = {(link.id, at): OldCopy(domain.uuid) for at in locations}
    if locations:
        with contextlib.suppress(HostError):
            look = await link.look_again(domain.name, locations)
            for location in locations:
                if volume := look.volumes[location]:
                    copy = OldCopy(domain.uuid, volume.written)
                    found[link.id, location] = copy if volume.exists else None
    return found


async def _record_refusal(
    site: Site, action: Action, fleet: Fleet, domain: Domain, stored: Stored, error: Refused
) -> None:
    """Make a blocker of it, so that no plan counts on the same move again."""
    assert domain.definition is not None
    target = ANY_HOST if isinstance(error, Unsafe) else action.host
    said = domain.definition.blanked(str(error)).removeprefix(f"{stored.host}: ")
    why = f"libvirt refuses to move it{f' to {target}' if target else ''}: {said}"
    why += " (mend that; a restart of the service tries again)"
    refusal = Refusal(values.remark(why), fleet.basis(stored.host, domain, target))
    stored = attrs.evolve(stored, refusals={**stored.refusals, target: refusal})
    await site.record(action, fleet.facts(stored.host, domain, stored))


async def _move_live(
    site: Site, action: Action, domain: Domain, definition: Definition, fleet: Fleet
) -> None:
    source, target = site.link(action.source or ""), site.link(action.host)
    # libvirt deletes the TPM with the domain: on the source if the migration succeeds, and on
    # the target if it fails. Where that is one and the same TPM, both must stay defined.
    tpms = [part for part in domain.live_parts if part.kind is Kind.TPM]
    shared_tpm = any(fleet.shares(source.id, part) for part in tpms)
    if shared_tpm:
        await site.change(action, source, calls.define, definition.xml)
        await site.change(action, target, calls.define, definition.xml)
    disks = [part.device for part in fleet.copied(source.id, domain)]
    arguments = action.vm, target.settings, site.settings, disks, not shared_tpm
    await site.change(action, source, calls.migrate, *arguments)


async def _move_off(site: Site, action: Action, domain: Domain, definition: Definition) -> None:
    """Not by libvirt's offline migration, which checks no disk and deletes the TPM."""
    source, target = site.link(action.source or ""), site.link(action.host)
    await site.change(action, target, calls.define, definition.xml)
    disks = [part.device for part in definition.parts if part.device]
    sizes = [await link.ask(calls.disk_sizes, action.vm, disks) for link in (source, target)]
    if other := next((disk for disk in disks if sizes[0][disk] != sizes[1][disk]), None):
        raise ActionFailed(f"its disk {other} has another size on {target.id}, so is not shared")
    await site.change(action, source, calls.undefine_leftover, action.vm, domain.uuid)
    if await source.ask(calls.find, action.vm):
        raise ActionFailed(f"it was started on {source.id} meanwhile", blame="nobody")
