"""The hosts, the archive and the controller, and the steps on them that all actions share."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import calls, rivals
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.link import HostError, Link, Refused, last_looks
from vmplan.drivers.libvirt.mobility import Fleet
from vmplan.drivers.libvirt.old_copies import OldCopies
from vmplan.drivers.libvirt.settings import Settings
from vmplan.drivers.libvirt.sightings import Domain, Look
from vmplan.drivers.libvirt.stored import Stored
from vmplan.drivers.threads import detached
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")


class Site:
    def __init__(self, settings: Settings, links: Mapping[str, Link], archive: Archive) -> None:
        self.settings = settings
        self.links = links
        self.archive = archive
        self.old_copies = OldCopies(archive)
        self.controller: Controller | None = None
        self.changes: dict[asyncio.Future[None], int] = {}
        """The calls that may still change something, each with its action's ID."""
        self.clearing: set[str] = set()
        """The VMs that have a leftover which is being undefined just now."""
        self._starting: dict[str, Action] = {}
        """By UUID. Two files may give the same one, and their deploys may run side by side."""

    def acts_on(self, vm: str) -> bool:
        """Whether an action on a VM has been sent, and has not ended."""
        if self.controller is None or self.controller.vm(vm) is None:
            return False
        return any(record.sends for record in self.controller.explain(vm).actions)

    def home_of(self, vm: str) -> str | None:
        if self.controller is None or self.controller.vm(vm) is None:
            return None
        return self.controller.explain(vm).host

    async def settle_in(self, action: Action, before: Stored | None) -> Domain | None:
        """Finish an action that leaves a domain on its host, and store how it is there.

        That comes before the action is done, so that no restart can use what held before it.
        """
        link = self.link(action.host)
        look = await link.look_again(action.vm)
        if (domain := look.domains.get(action.vm)) is None:
            return None
        with contextlib.suppress(Refused):
            if not domain.persistent:
                await self.change(action, link, calls.keep, action.vm)
            arrived = before is not None and (before.host != link.id or before.undefined)
            if before and arrived and before.autostart != domain.autostart:
                await self.change(action, link, calls.set_autostart, action.vm, before.autostart)
                domain = attrs.evolve(domain, autostart=before.autostart)
        looks = {link.id: look}
        if action.source is not None:
            with contextlib.suppress(HostError):
                source = self.link(action.source)
                await source.ask(calls.undefine_leftover, action.vm, domain.uuid)
                looks[source.id] = await source.look_again(action.vm)
        await self.record(action, self.fleet(looks).facts(link.id, domain, before))
        return domain

    async def keep(
        self,
        action: Action,
        xml: str,
        others: Mapping[str, str] | None = None,
        marks: Mapping[str, str | None] | None = None,
    ) -> Path:
        with nothing_sent():
            return await detached(lambda: self.archive.keep(action.vm, xml, others, marks))

    async def keep_replaced(self, action: Action, old: Domain | None, new: Definition) -> None:
        """Archive a leftover definition on the action's host, before a newer one replaces it."""
        if old is not None and old.definition is not None and old.definition.xml != new.xml:
            await self.keep(action, old.definition.xml)

    async def done(self, action: Action, notes: Sequence[str]) -> None:
        """`apply` can return only an outcome, so one with a detail is reported."""
        if notes and self.controller is not None:
            await self.controller.report(action.id, Outcome.DONE, "; ".join(notes))
        elif notes:
            log.info("%s: %s", action, "; ".join(notes))

    async def record(self, action: Action, facts: Facts) -> None:
        if self.controller is not None:
            await self.controller.record_facts({action.vm: facts})

    def fleet(self, fresh: Mapping[str, Look]) -> Fleet:
        return Fleet(self.settings, {**last_looks(self.links), **fresh}, self.old_copies.known)

    @contextlib.asynccontextmanager
    async def alone(self, action: Action, uuid: str) -> AsyncIterator[None]:
        """Guards the call that brings a domain to the action's host."""
        if (rival := self._starting.setdefault(uuid, action)) is not action:
            raise ActionFailed(f"{rival.vm} has the same UUID, {uuid}")
        try:
            others = [v for k, v in self.links.items() if k not in (action.host, action.source)]
            await rivals.refuse_rivals(action.vm, uuid, others, self._fenced)
            self.links[action.host].started[action.vm] = uuid, math.inf
            try:
                yield
            finally:
                self._note_return(action, uuid)
        finally:
            del self._starting[uuid]

    def _note_return(self, action: Action, uuid: str) -> None:
        """A start counts as open until its call has returned, which a cancellation precedes."""
        for change, action_id in self.changes.items():
            if action_id == action.id and not change.done():
                change.add_done_callback(lambda _: self._note_return(action, uuid))
                return
        self.links[action.host].started[action.vm] = uuid, asyncio.get_running_loop().time()

    async def change(
        self, action: Action, link: Link, call: Callable[..., None], *arguments: object
    ) -> None:
        change = link.send(call, *arguments)
        self.changes[change] = action.id
        change.add_done_callback(self.changes.pop)
        await asyncio.wait([change])  # A cancellation leaves it on the books.
        change.result()

    def _fenced(self, host: str) -> bool:
        try:
            return self.controller is not None and self.controller.host(host).fenced
        except InputError:  # It was decommissioned, which takes a fence or an empty host.
            return True

    def link(self, host: str) -> Link:
        if host not in self.links:
            raise InputError(f"{host} is not among the driver's hosts")
        return self.links[host]


@contextlib.contextmanager
def nothing_sent() -> Iterator[None]:
    try:
        yield
    except HostError as error:
        raise ActionFailed(str(error)) from None
    except InputError as error:
        raise ActionFailed(str(error), blame="vm") from None
