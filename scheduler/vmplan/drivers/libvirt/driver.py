"""Actions on libvirt hosts.

Each looks first, and does only what is still to do, so sending one twice is harmless. Nothing makes
a domain active on a host before `rivals` has found that no other host runs it, and nothing brings
one to a host before `mobility` has found, on a fresh look, that all its state will be there.
"""

import asyncio
import contextlib
from collections.abc import Callable

import anyio
import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import calls, definitions, migration, sightings
from vmplan.drivers.libvirt.archive import CURRENT_SNAPSHOT, Archive, autostart_mark
from vmplan.drivers.libvirt.definitions import Definition, Definitions
from vmplan.drivers.libvirt.discovery import Discovery
from vmplan.drivers.libvirt.link import (
    HostError,
    Invalid,
    Lasting,
    Link,
    Refused,
    prepare_library,
)
from vmplan.drivers.libvirt.mobility import obstacle
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Extra, Look, Phase
from vmplan.drivers.libvirt.site import Site, nothing_sent
from vmplan.drivers.libvirt.stored import Stored
from vmplan.drivers.threads import detached
from vmplan.errors import ActionFailed, Culprit, InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.controller import Controller

_POLL = 0.5
_CLOSING = 1.0
"""Seconds that a stop gives the changes under way, so that they have reached their daemons."""


class LibvirtDriver:
    def __init__(self, settings: Settings, definitions: Definitions, archive: Archive) -> None:
        prepare_library()
        links = {host.id: Link(host, settings.timeout) for host in settings.hosts}
        self._site = Site(settings, links, archive)
        self._definitions = definitions

    async def watch(self, controller: Controller) -> None:
        self._site.controller = controller
        await Discovery(self._site, controller).run()

    async def aclose(self) -> None:
        if self._site.changes:
            await asyncio.wait(self._site.changes, timeout=_CLOSING)
        for link in self._site.links.values():
            link.close()

    async def apply(self, action: Action) -> Outcome:
        if self._site.settings.excludes(action.vm):
            raise ActionFailed(f"the settings exclude {action.vm}", blame="vm")
        if action.vm in self._site.clearing:
            raise ActionFailed("a leftover of it is being removed", blame="nobody")
        with nothing_sent():
            link = self._site.link(action.source or action.host)
            look = await link.look_again(action.vm)
        domain = look.domains.get(action.vm)
        _refuse_namesake(action, link.id, domain)
        try:
            if action.operation is Operation.MIGRATE:
                return await self._migrate(action, look)
            if sightings.outcome(action, domain) is not Outcome.ABSENT:
                return await self._observe(action)
            if domain is None or action.operation is Operation.DEPLOY:
                await self._deploy(action, link, look)
            elif action.operation is Operation.RESUME:
                async with self._site.alone(action, domain.uuid):
                    await self._site.change(action, link, calls.start, action.vm)
                await self._site.settle_in(action, None)
            else:
                await self._stop(action, link, look, domain)
        except Refused as refusal:
            # An error does not show that nothing happened, least of all in a migration.
            found = await self.probe(action)
            if found is Outcome.ABSENT:
                barred = isinstance(refusal, Lasting) and action.operation is Operation.MIGRATE
                blame: Culprit = "vm" if barred or isinstance(refusal, Invalid) else "host"
                why = str(refusal)
                if domain is not None and domain.definition is not None:
                    why = domain.definition.blanked(why)
                raise ActionFailed(why, blame=blame) from None
            if found is Outcome.UNKNOWN:
                raise
            return found
        return Outcome.DONE

    async def probe(self, action: Action) -> Outcome:
        # A call of ours that is still open may take effect just after we have looked.
        open_call = action.id in self._site.changes.values()
        found = await self._observe(action)
        return Outcome.RUNNING if open_call and found is Outcome.ABSENT else found

    async def _observe(self, action: Action) -> Outcome:
        """What became of an action. If it was cut off just short of its end, this ends it."""
        link, stored = self._site.link(action.host), Stored.of(action.facts)
        domain: Domain | Exception | None
        if action.source is not None:
            source = await _sight(self._site.link(action.source), calls.find_with_job, action.vm)
            domain = await _sight(link, calls.find, action.vm)
            _refuse_namesake(action, link.id, domain, source)
            found = sightings.migration_outcome(action, source, domain)
        else:
            domain = await link.ask(calls.find, action.vm)
            _refuse_namesake(action, link.id, domain)
            found = sightings.outcome(action, domain)
        if found is not Outcome.DONE:
            return found
        if action.source is not None:
            await migration.finish(self._site, action, stored)
        elif isinstance(domain, Domain):
            await self._site.settle_in(action, stored)
            if domain.destroyed and action.operation is Operation.POWEROFF:
                await self._site.done(action, ["forced off"])
        elif stored is not None and stored.xml:
            folder = await self._site.keep(action, stored.xml)
            await self._note_undefined(action, stored)
            await self._site.done(action, [f"its definition is kept in {folder}"])
        return found

    async def _deploy(self, action: Action, link: Link, look: Look) -> None:
        stored, there = Stored.of(action.facts), look.domains.get(action.vm)
        with nothing_sent():
            if stored is None:
                definition = await self._first_definition(action, there)
            else:
                definition = await self._last_definition(action, stored, look)
            running = definition.with_devices(stored.plugged if stored else ())
            await self._book_size(action, definition)
            await self._site.keep_replaced(action, there, definition)
        async with self._site.alone(action, definition.uuid):
            try:
                await self._site.change(
                    action, link, calls.create, action.vm, definition.xml, running.xml
                )
            except Refused as refusal:
                raise type(refusal)(running.blanked(str(refusal))) from None
        await self._site.settle_in(action, stored)

    async def _first_definition(self, action: Action, there: Domain | None) -> Definition:
        definition, place = await detached(lambda: self._definitions.read(action))
        for name, asked in action.spec.resources.items() if action.spec else ():
            if (needed := definition.resources.get(name, 0)) > asked:
                raise InputError(f"{place} has {name} {needed:.15g}, but the request {asked:.15g}")
        if there is not None and there.extras:
            raise ActionFailed(f"{action.host} has an old copy of it, with its {there.extras[0]}")
        if controller := self._site.controller:
            for vm in controller.vms():
                if vm != action.vm and Stored.uuid_in(controller.facts(vm)) == definition.uuid:
                    raise InputError(f"{place} has the UUID of the VM {vm}; leave <uuid> out")
        await self._refuse_old_copies(action, definition)
        return definition

    async def _refuse_old_copies(self, action: Action, definition: Definition) -> None:
        await self._site.old_copies.load()
        known = self._site.old_copies.known
        for part in definition.parts:
            if old := known.get((action.host, part.location)):
                look = await self._site.link(action.host).look_again(action.vm, [part.location])
                if not old.replaced(look.volumes[part.location]):
                    raise InputError(
                        f"its {part} on {action.host} is an old copy that a move left there;"
                        " pin it to the host that has the disk, or start this copy by hand"
                    )

    async def _last_definition(self, action: Action, stored: Stored, look: Look) -> Definition:
        """The one that a VM had when it lost its host, if all its state is on the new one."""
        fleet = self._site.fleet({action.host: look})
        if why := obstacle(fleet.restart_ties(action.vm, stored), action.host):
            await self._site.record(action, fleet.restart_facts(action.vm, stored))
            raise ActionFailed(why, blame="nobody")
        there = look.domains.get(action.vm)
        if there is None or stored.host != action.host:
            return definitions.parse(stored.xml)
        if there.definition is None:
            raise InputError(f"its definition on {action.host} cannot be read: {there.fault}")
        return there.definition

    async def _book_size(self, action: Action, definition: Definition) -> None:
        """The host was chosen for the size in the books, which may be less than the real one."""
        if self._site.controller is None or action.spec is None:
            return
        facts, size = action.facts or Facts(), definition.resources
        booked = {**action.spec.resources, **facts.resources}
        if grown := [name for name in size if size[name] > booked.get(name, 0)]:
            await self._site.record(action, attrs.evolve(facts, resources=size))
            free = self._site.controller.host(action.host).free
            if short := next((name for name in grown if free.get(name, 0) < 0), None):
                why = f"it has {short} {size[short]:.15g}, more than {action.host} has free"
                raise ActionFailed(why, blame="nobody")

    async def _migrate(self, action: Action, look: Look) -> Outcome:
        with nothing_sent():
            await self._site.link(action.host).ask(calls.find, action.vm)
        found, domain = await self.probe(action), look.domains.get(action.vm)
        if found is Outcome.UNKNOWN:
            raise ActionFailed(f"{action.vm} runs on {action.host} as well")
        if found is not Outcome.ABSENT or domain is None:
            return found
        await migration.migrate(self._site, action, look, domain)
        return Outcome.DONE

    async def _stop(self, action: Action, link: Link, look: Look, domain: Domain) -> None:
        if not domain.persistent:
            await self._site.change(action, link, calls.keep, action.vm)
        if action.operation is Operation.POWEROFF:
            notes = await self._power_off(action, link, domain)
            await self._site.settle_in(action, Stored.of(action.facts))
            await self._site.done(action, notes)
            return
        if Extra.SAVE in domain.extras:
            raise ActionFailed(
                "its managed save would be lost: start it, or discard that memory with"
                " `virsh managedsave-remove`; then `vmplan retry` it",
                blame="vm",
            )
        marks = autostart_mark(domain.autostart)
        marks[CURRENT_SNAPSHOT] = await link.ask(calls.current_snapshot, domain)
        xml, others = await link.ask(calls.export, domain)
        folder = await self._site.keep(action, xml, others, marks)
        notes = await self._power_off(action, link, domain)
        # A definition left elsewhere, as on a host that was fenced, would bring the VM back.
        for other in self._site.links.values():
            copy = other.last.domains.get(action.vm) if other.last and not other.trouble else None
            if other is not link and copy and copy.uuid == domain.uuid and not copy.active:
                with contextlib.suppress(HostError):
                    await self._site.keep(action, *await other.ask(calls.export, copy))
                    await other.ask(calls.undefine_leftover, action.vm, copy.uuid, copy.extras)
                    if Extra.SAVE in copy.extras:
                        notes.append(f"an old managed save on {other.id} was discarded")
        await self._site.change(action, link, calls.undefine, action.vm, domain.extras)
        stored = self._site.fleet({link.id: look}).stored(link.id, domain, Stored.of(action.facts))
        await self._note_undefined(action, stored)
        await self._site.done(action, [*notes, f"its definition is kept in {folder}"])

    async def _note_undefined(self, action: Action, stored: Stored) -> None:
        """A VM that was preempted is deployed again from this."""
        stored = attrs.evolve(stored, extras=(), undefined=True)
        await self._site.record(action, self._site.fleet({}).restart_facts(action.vm, stored))

    async def _power_off(self, action: Action, link: Link, domain: Domain) -> list[str]:
        """Returns a note if the guest did not shut itself down."""
        patience, why = self._site.settings.shutdown_timeout, "it was not asked to shut down"
        if domain.phase is Phase.RUNNING and patience:
            why = "it could not be asked to shut down"
            with anyio.move_on_after(patience), contextlib.suppress(Refused):
                await self._site.change(action, link, calls.shut_down, action.vm)
                why = f"it did not shut down in {patience:g}s"
                while (now := await link.ask(calls.find, action.vm)) and now.active:
                    await anyio.sleep(_POLL)
        if (now := await link.ask(calls.find, action.vm)) and now.active:
            await self._site.change(action, link, calls.destroy, action.vm)
            return [f"forced off: {why}"]
        return []


def _refuse_namesake(action: Action, host: str, found: object, own: object = None) -> None:
    """A domain that only has the VM's name is neither acted on, nor taken for the VM."""
    known = own if isinstance(own, Domain) else Stored.of(action.facts)
    if isinstance(found, Domain) and known is not None and found.uuid != known.uuid:
        raise ActionFailed(f"{host} has another domain called {action.vm}", blame="vm")


async def _sight(
    link: Link, find: Callable[..., Domain | None], name: str
) -> Domain | Exception | None:
    try:
        return await link.ask(find, name)
    except HostError as error:
        return error
