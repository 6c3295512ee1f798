"""Actions on libvirt hosts.

Each looks first, and does only what is still to do, so sending one twice is harmless. Nothing makes
a domain active on a host before `rivals` has found that no other host runs it, and nothing brings
one to a host before `mobility` has found, on a fresh look, that all its state will be there.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path

import anyio
import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import calls, definitions, rivals, sightings
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.definitions import Definition, Definitions
from vmplan.drivers.libvirt.discovery import Discovery
from vmplan.drivers.libvirt.link import (
    HostError,
    Invalid,
    Link,
    Refused,
    last_looks,
    prepare_library,
)
from vmplan.drivers.libvirt.mobility import Fleet, Stored, obstacle
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Extra, Look, Phase
from vmplan.drivers.libvirt.storage import Kind
from vmplan.drivers.threads import detached
from vmplan.errors import ActionFailed, Culprit, InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_POLL = 0.5
_CLOSING = 1.0
"""Seconds that a stop gives the changes under way, so that they have reached their daemons."""


class LibvirtDriver:
    def __init__(self, settings: Settings, definitions: Definitions, archive: Archive) -> None:
        prepare_library()
        self._settings = settings
        self._definitions = definitions
        self._archive = archive
        self._links = {host.id: Link(host, settings.timeout) for host in settings.hosts}
        self._controller: Controller | None = None
        self._changes: dict[asyncio.Future[None], int] = {}
        """The calls that may still change something, each with its action's ID."""
        self._starting: dict[str, Action] = {}
        """By UUID. Two files may give the same one, and their deploys may run side by side."""

    async def watch(self, controller: Controller) -> None:
        self._controller = controller
        await Discovery(self._links, controller, self._settings, self._archive).run()

    async def aclose(self) -> None:
        if self._changes:
            await asyncio.wait(self._changes, timeout=_CLOSING)
        for link in self._links.values():
            link.close()

    async def apply(self, action: Action) -> Outcome:
        if self._settings.excludes(action.vm):
            raise ActionFailed(f"the settings exclude {action.vm}", blame="vm")
        with _nothing_sent():
            link = self._link(action.source or action.host)
            look = await link.look_again(action.vm)
        domain = look.domains.get(action.vm)
        _refuse_namesake(action, link.id, domain)
        try:
            if action.operation is Operation.MIGRATE:
                return await self._migrate(action, link, look)
            if sightings.outcome(action, domain) is not Outcome.ABSENT:
                return await self._observe(action)
            if domain is None or action.operation is Operation.DEPLOY:
                await self._deploy(action, link, look)
            elif action.operation is Operation.RESUME:
                async with self._alone(action, domain.uuid):
                    await self._change(action, link, calls.start, action.vm)
                await self._settle_in(action, None)
            else:
                await self._stop(action, link, look, domain)
        except Refused as refusal:
            # An error does not show that nothing happened, least of all in a migration.
            found = await self.probe(action)
            if found is Outcome.ABSENT:
                blame: Culprit = "vm" if isinstance(refusal, Invalid) else "host"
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
        open_call = action.id in self._changes.values()
        found = await self._observe(action)
        return Outcome.RUNNING if open_call and found is Outcome.ABSENT else found

    async def _observe(self, action: Action) -> Outcome:
        """What became of an action. If it was cut off just short of its end, this ends it."""
        link, stored = self._link(action.host), Stored.of(action.facts)
        domain: Domain | Exception | None
        if action.source is not None:
            source = await _sight(self._link(action.source), calls.find_with_job, action.vm)
            domain = await _sight(link, calls.find, action.vm)
            _refuse_namesake(action, link.id, domain, source)
            found = sightings.migration_outcome(action, source, domain)
        else:
            domain = await link.ask(calls.find, action.vm)
            _refuse_namesake(action, link.id, domain)
            found = sightings.outcome(action, domain)
        if found is not Outcome.DONE:
            return found
        if isinstance(domain, Domain):
            await self._settle_in(action, stored)
            if domain.destroyed and action.operation is Operation.POWEROFF:
                await self._done(action, ["forced off"])
        elif stored is not None and stored.xml:
            folder = await self._keep(action, stored.xml)
            await self._note_undefined(action, stored)
            await self._done(action, [f"its definition is kept in {folder}"])
        return found

    async def _deploy(self, action: Action, link: Link, look: Look) -> None:
        stored, there = Stored.of(action.facts), look.domains.get(action.vm)
        with _nothing_sent():
            if stored is None:
                definition = await self._first_definition(action, there)
            else:
                definition = await self._last_definition(action, stored, look)
            await self._book_size(action, definition)
            await self._keep_replaced(action, there, definition)
        async with self._alone(action, definition.uuid):
            try:
                await self._change(action, link, calls.create, action.vm, definition.xml)
            except Refused as refusal:
                raise type(refusal)(definition.blanked(str(refusal))) from None
        await self._settle_in(action, stored)

    async def _first_definition(self, action: Action, there: Domain | None) -> Definition:
        definition, place = await detached(lambda: self._definitions.read(action))
        for name, asked in action.spec.resources.items() if action.spec else ():
            if (needed := definition.resources.get(name, 0)) > asked:
                raise InputError(f"{place} has {name} {needed:.15g}, but the request {asked:.15g}")
        if there is not None and there.extras:
            raise ActionFailed(f"{action.host} has an old copy of it, with its {there.extras[0]}")
        return definition

    async def _last_definition(self, action: Action, stored: Stored, look: Look) -> Definition:
        """The one that a VM had when it lost its host, if all its state is on the new one."""
        fleet = self._fleet({action.host: look})
        if why := obstacle(fleet.restart_ties(action.vm, stored), action.host):
            await self._record(action, fleet.restart_facts(action.vm, stored))
            raise ActionFailed(why, blame="nobody")
        there = look.domains.get(action.vm)
        if there is None or stored.host != action.host:
            return definitions.parse(stored.xml)
        if there.definition is None:
            raise InputError(f"its definition on {action.host} cannot be read: {there.fault}")
        return there.definition

    async def _book_size(self, action: Action, definition: Definition) -> None:
        """The host was chosen for the size in the books, which may be less than the real one."""
        if self._controller is None or action.spec is None:
            return
        facts, size = action.facts or Facts(), definition.resources
        booked = {**action.spec.resources, **facts.resources}
        if grown := [name for name in size if size[name] > booked.get(name, 0)]:
            await self._record(action, attrs.evolve(facts, resources=size))
            free = self._controller.host(action.host).free
            if short := next((name for name in grown if free.get(name, 0) < 0), None):
                why = f"it has {short} {size[short]:.15g}, more than {action.host} has free"
                raise ActionFailed(why, blame="nobody")

    async def _migrate(self, action: Action, source: Link, look: Look) -> Outcome:
        domain = look.domains.get(action.vm)
        with _nothing_sent():
            target = self._link(action.host)
            ahead = await target.look_again(
                action.vm, at_all=self._settings.copies_disks(action.vm)
            )
        found = await self.probe(action)
        if found is Outcome.UNKNOWN:
            raise ActionFailed(f"{action.vm} runs on {action.host} as well")
        if found is not Outcome.ABSENT or domain is None:
            return found
        fleet = self._fleet({source.id: look, target.id: ahead})
        stored = fleet.stored(source.id, domain, Stored.of(action.facts))
        await self._record(action, fleet.facts(source.id, domain, stored))
        if why := obstacle(fleet.move_ties(domain, stored), target.id):
            raise ActionFailed(why, blame="nobody")
        assert domain.definition is not None
        leftover = ahead.domains.get(action.vm)
        with _nothing_sent():
            await self._keep_replaced(action, leftover, domain.definition)
        async with self._alone(action, domain.uuid):
            try:
                if domain.active:
                    await self._move_live(action, domain, domain.definition, fleet)
                else:
                    await self._move_off(action, domain, domain.definition)
            except (Refused, ActionFailed):
                with contextlib.suppress(HostError):
                    # Only while the source has the domain is the target's definition a spare.
                    still_there = await source.ask(calls.find, action.vm)
                    if leftover is None and still_there:
                        await target.ask(calls.undefine_leftover, action.vm, domain.uuid)
                raise
        await self._settle_in(action, stored)
        return Outcome.DONE

    async def _move_live(
        self, action: Action, domain: Domain, definition: Definition, fleet: Fleet
    ) -> None:
        source, target = self._link(action.source or ""), self._link(action.host)
        # libvirt deletes the TPM with the domain: on the source if the migration succeeds, and on
        # the target if it fails. Where that is one and the same TPM, both must stay defined.
        tpms = [part for part in domain.live_parts if part.kind is Kind.TPM]
        shared_tpm = any(fleet.shares(source.id, part) for part in tpms)
        if shared_tpm:
            await self._change(action, source, calls.define, definition.xml)
            await self._change(action, target, calls.define, definition.xml)
        disks = [part.device for part in fleet.copied(source.id, domain)]
        arguments = action.vm, target.settings, self._settings, disks, not shared_tpm
        await self._change(action, source, calls.migrate, *arguments)

    async def _move_off(self, action: Action, domain: Domain, definition: Definition) -> None:
        """Not by libvirt's offline migration, which checks no disk and deletes the TPM."""
        source, target = self._link(action.source or ""), self._link(action.host)
        await self._change(action, target, calls.define, definition.xml)
        disks = [part.device for part in definition.parts if part.device]
        sizes = [await link.ask(calls.disk_sizes, action.vm, disks) for link in (source, target)]
        if other := next((disk for disk in disks if sizes[0][disk] != sizes[1][disk]), None):
            raise ActionFailed(
                f"its disk {other} has another size on {target.id}, so is not shared"
            )
        await self._change(action, source, calls.undefine_leftover, action.vm, domain.uuid)
        if await source.ask(calls.find, action.vm):
            raise ActionFailed(f"it was started on {source.id} meanwhile", blame="nobody")

    async def _settle_in(self, action: Action, before: Stored | None) -> None:
        """Finish an action that leaves a domain on its host, and store how it is there.

        That comes before the action is done, so that no restart can use what held before it.
        """
        link = self._link(action.host)
        look = await link.look_again(action.vm)
        if (domain := look.domains.get(action.vm)) is None:
            return
        with contextlib.suppress(Refused):
            if not domain.persistent:
                await self._change(action, link, calls.keep, action.vm)
            arrived = before is not None and (before.host != link.id or before.undefined)
            if before and arrived and before.autostart != domain.autostart:
                await self._change(action, link, calls.set_autostart, action.vm, before.autostart)
                domain = attrs.evolve(domain, autostart=before.autostart)
        if action.source is not None:
            with contextlib.suppress(HostError):
                await self._link(action.source).ask(calls.undefine_leftover, action.vm, domain.uuid)
        await self._record(action, self._fleet({link.id: look}).facts(link.id, domain, before))

    async def _stop(self, action: Action, link: Link, look: Look, domain: Domain) -> None:
        if not domain.persistent:
            await self._change(action, link, calls.keep, action.vm)
        if action.operation is Operation.POWEROFF:
            notes = await self._power_off(action, link, domain)
            await self._settle_in(action, Stored.of(action.facts))
            await self._done(action, notes)
            return
        folder = await self._keep(action, *await link.ask(calls.export, domain))
        notes = await self._power_off(action, link, domain)
        # A definition left elsewhere, as on a host that was fenced, would bring the VM back.
        for other in self._links.values():
            copy = other.last.domains.get(action.vm) if other.last and not other.trouble else None
            if other is not link and copy and copy.uuid == domain.uuid and not copy.active:
                with contextlib.suppress(HostError):
                    await self._keep(action, *await other.ask(calls.export, copy))
                    await other.ask(calls.undefine_leftover, action.vm, copy.uuid, copy.extras)
        await self._change(action, link, calls.undefine, action.vm, domain.extras)
        stored = self._fleet({link.id: look}).stored(link.id, domain, Stored.of(action.facts))
        await self._note_undefined(action, stored)
        if Extra.SAVE in domain.extras:
            notes.append("forced off: its managed save was discarded")
        await self._done(action, [*notes, f"its definition is kept in {folder}"])

    async def _note_undefined(self, action: Action, stored: Stored) -> None:
        """A VM that was preempted is deployed again from this."""
        stored = attrs.evolve(stored, extras=(), undefined=True)
        await self._record(action, self._fleet({}).restart_facts(action.vm, stored))

    async def _power_off(self, action: Action, link: Link, domain: Domain) -> list[str]:
        """Returns a note if the guest did not shut itself down."""
        patience, why = self._settings.shutdown_timeout, "it was not asked to shut down"
        if domain.phase is Phase.RUNNING and patience:
            why = "it could not be asked to shut down"
            with anyio.move_on_after(patience), contextlib.suppress(Refused):
                await self._change(action, link, calls.shut_down, action.vm)
                why = f"it did not shut down in {patience:g}s"
                while (now := await link.ask(calls.find, action.vm)) and now.active:
                    await anyio.sleep(_POLL)
        if (now := await link.ask(calls.find, action.vm)) and now.active:
            await self._change(action, link, calls.destroy, action.vm)
            return [f"forced off: {why}"]
        return []

    async def _keep(
        self, action: Action, xml: str, others: Mapping[str, str] | None = None
    ) -> Path:
        with _nothing_sent():
            return await detached(lambda: self._archive.keep(action.vm, xml, others))

    async def _keep_replaced(self, action: Action, old: Domain | None, new: Definition) -> None:
        """Archive a leftover definition on the action's host, before a newer one replaces it."""
        if old is not None and old.definition is not None and old.definition.xml != new.xml:
            await self._keep(action, old.definition.xml)

    async def _done(self, action: Action, notes: Sequence[str]) -> None:
        """`apply` can return only an outcome, so one with a detail is reported."""
        if notes and self._controller is not None:
            await self._controller.report(action.id, Outcome.DONE, "; ".join(notes))
        elif notes:
            log.info("%s: %s", action, "; ".join(notes))

    async def _record(self, action: Action, facts: Facts) -> None:
        if self._controller is not None:
            await self._controller.record_facts({action.vm: facts})

    def _fleet(self, fresh: Mapping[str, Look]) -> Fleet:
        return Fleet(self._settings, {**last_looks(self._links), **fresh})

    @contextlib.asynccontextmanager
    async def _alone(self, action: Action, uuid: str) -> AsyncIterator[None]:
        """Guards the call that brings a domain to the action's host."""
        if (rival := self._starting.setdefault(uuid, action)) is not action:
            raise ActionFailed(f"{rival.vm} has the same UUID, {uuid}")
        try:
            others = [v for k, v in self._links.items() if k not in (action.host, action.source)]
            await rivals.refuse_rivals(action.vm, uuid, others, self._fenced)
            self._links[action.host].started[action.vm] = uuid, math.inf
            try:
                yield
            finally:
                self._note_return(action, uuid)
        finally:
            del self._starting[uuid]

    def _note_return(self, action: Action, uuid: str) -> None:
        """A start counts as open until its call has returned, which a cancellation precedes."""
        for change, action_id in self._changes.items():
            if action_id == action.id and not change.done():
                change.add_done_callback(lambda _: self._note_return(action, uuid))
                return
        self._links[action.host].started[action.vm] = uuid, asyncio.get_running_loop().time()

    async def _change(
        self, action: Action, link: Link, call: Callable[..., None], *arguments: object
    ) -> None:
        change = link.send(call, *arguments)
        self._changes[change] = action.id
        change.add_done_callback(self._changes.pop)
        await asyncio.wait([change])  # A cancellation leaves it on the books.
        change.result()

    def _fenced(self, host: str) -> bool:
        try:
            return self._controller is not None and self._controller.host(host).fenced
        except InputError:  # It was decommissioned, which takes a fence or an empty host.
            return True

    def _link(self, host: str) -> Link:
        if host not in self._links:
            raise InputError(f"{host} is not among the driver's hosts")
        return self._links[host]


@contextlib.contextmanager
def _nothing_sent() -> Iterator[None]:
    try:
        yield
    except HostError as error:
        raise ActionFailed(str(error)) from None
    except InputError as error:
        raise ActionFailed(str(error), blame="vm") from None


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
