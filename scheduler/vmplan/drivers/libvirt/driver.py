"""Actions on libvirt hosts.

Each looks first, and does only what is still to do, so sending one twice is harmless. Nothing makes
a domain active on a host before `rivals` has found that no other host runs it.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator

import anyio

from vmplan.drivers.libvirt import calls, rivals, sightings
from vmplan.drivers.libvirt.definitions import Definition, Definitions
from vmplan.drivers.libvirt.discovery import Discovery
from vmplan.drivers.libvirt.link import HostError, Link, Refused, prepare_library
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Phase
from vmplan.drivers.threads import detached
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.controller import Controller

_POLL = 0.5
_CLOSING = 1.0
"""Seconds that a stop gives the changes under way, so that they have reached their daemons."""


class LibvirtDriver:
    def __init__(self, settings: Settings, definitions: Definitions) -> None:
        prepare_library()
        self._settings = settings
        self._definitions = definitions
        self._links = {host.id: Link(host, settings.timeout) for host in settings.hosts}
        self._controller: Controller | None = None
        self._changes: dict[asyncio.Future[None], int] = {}
        """The calls that may still change something, each with its action's ID."""
        self._starting: dict[str, Action] = {}
        """By UUID. Two files may give the same one, and their deploys may run side by side."""

    async def watch(self, controller: Controller) -> None:
        self._controller = controller
        await Discovery(self._links, controller, self._settings.interval).run()

    async def aclose(self) -> None:
        if self._changes:
            await asyncio.wait(self._changes, timeout=_CLOSING)
        for link in self._links.values():
            link.close()

    async def apply(self, action: Action) -> Outcome:
        with _nothing_sent():
            link = self._link(action.source or action.host)
            domain = await link.ask(calls.find, action.vm)
        try:
            if action.operation is Operation.MIGRATE:
                return await self._migrate(action, link, domain)
            if (found := sightings.outcome(action, domain)) is not Outcome.ABSENT:
                return found
            if domain is None or action.operation is Operation.DEPLOY:
                await self._deploy(action, link)
            elif action.operation is Operation.RESUME:
                async with self._alone(action, domain.uuid):
                    await self._change(action, link, calls.start, action.vm)
            else:
                await self._stop(action, link, domain)
        except Refused as refusal:
            # An error does not show that nothing happened, least of all in a migration.
            found = await self.probe(action)
            if found is Outcome.ABSENT:
                raise ActionFailed(str(refusal)) from None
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
        link = self._link(action.host)
        if action.source is not None:
            source = await _sight(self._link(action.source), calls.find_with_job, action.vm)
            target = await _sight(link, calls.find, action.vm)
            return sightings.migration_outcome(action, source, target)
        domain = await link.ask(calls.find, action.vm)
        found = sightings.outcome(action, domain)
        if found is Outcome.DONE and domain is not None and not domain.persistent:
            with contextlib.suppress(Refused):  # A deploy was cut off between its two calls.
                await self._change(action, link, calls.keep, action.vm)
        return found

    async def _deploy(self, action: Action, link: Link) -> None:
        with _nothing_sent():
            definition = await detached(lambda: self._definitions.read(action.vm))
            self._check_size(action, definition)
        async with self._alone(action, definition.uuid):
            await self._change(action, link, calls.create, definition.xml)

    def _check_size(self, action: Action, definition: Definition) -> None:
        """The host was chosen for the size in the request."""
        vm = self._controller.vm(action.vm) if self._controller else None
        for name, asked in vm.resources.items() if vm else ():
            if (needed := definition.resources.get(name, 0)) > asked:
                raise InputError(
                    f"{definition.path} has {name} {needed:.15g}, but the request {asked:.15g}"
                )

    async def _migrate(self, action: Action, source: Link, domain: Domain | None) -> Outcome:
        with _nothing_sent():
            target = self._link(action.host)
            await target.ask(calls.find, action.vm)
            found = await self.probe(action)
        if found is Outcome.UNKNOWN:
            raise ActionFailed(f"{action.vm} runs on {action.host} as well")
        if found is Outcome.ABSENT and domain is not None:
            async with self._alone(action, domain.uuid):
                arguments = domain, target.settings, self._settings
                await self._change(action, source, calls.migrate, *arguments)
            return Outcome.DONE
        return found

    async def _stop(self, action: Action, link: Link, domain: Domain) -> None:
        if action.operation is Operation.POWEROFF and not domain.persistent:
            await self._change(action, link, calls.keep, action.vm)
        if domain.phase is Phase.RUNNING and self._settings.shutdown_timeout:
            with anyio.move_on_after(self._settings.shutdown_timeout), contextlib.suppress(Refused):
                await self._change(action, link, calls.shut_down, action.vm)
                while (now := await link.ask(calls.find, action.vm)) and now.active:
                    await anyio.sleep(_POLL)
        if (now := await link.ask(calls.find, action.vm)) and now.active:
            await self._change(action, link, calls.destroy, action.vm)
        if action.operation is Operation.TERMINATE:
            await self._undefine(action, link, domain.uuid)

    async def _undefine(self, action: Action, link: Link, uuid: str) -> None:
        # A definition left elsewhere, as on a host that was fenced, would bring the VM back.
        for other in self._links.values():
            seen = other.last and not other.trouble and action.vm in other.last.domains
            if other is not link and seen:
                with contextlib.suppress(HostError):
                    await other.ask(calls.undefine_leftover, action.vm, uuid)
        await self._change(action, link, calls.undefine, action.vm)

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
    except (HostError, InputError) as error:
        raise ActionFailed(str(error)) from None


async def _sight(
    link: Link, find: Callable[..., Domain | None], name: str
) -> Domain | Exception | None:
    try:
        return await link.ask(find, name)
    except HostError as error:
        return error
