"""The state that actions and discovery share, and the steps that are common to all actions."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import calls, split_brain
from vmplan.drivers.libvirt.aliases import Aliases
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.client import HostClient, HostError, Refused, StartCall
from vmplan.drivers.libvirt.mobility import Mobility
from vmplan.drivers.libvirt.observation import Domain, HostInfo
from vmplan.drivers.libvirt.old_copies import OldCopies
from vmplan.drivers.libvirt.settings import LibvirtSettings
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

T = TypeVar("T")


class DriverContext:
    def __init__(
        self, settings: LibvirtSettings, clients: Mapping[str, HostClient], archive: Archive
    ) -> None:
        self.settings = settings
        self.clients = clients
        self.archive = archive
        self.old_copies = OldCopies(archive)
        self.controller: Controller | None = None
        self.aliases = Aliases(lambda: self.controller)
        self.aliases.guard(clients)
        self.changes: dict[asyncio.Future[Any], int] = {}
        """The modifying calls that are still open, each with its action's ID."""
        self.clearing: set[str] = set()
        """The VMs that have a leftover being undefined right now."""
        self._starting: dict[str, Action] = {}
        """The actions that are starting a domain, by its UUID: two VMs' files may give the same."""
        self._working: Counter[int] = Counter()
        """The open calls of `apply` and `abort`, by action ID."""
        self._aborted: set[int] = set()

    @contextlib.contextmanager
    def working(self, action: Action, *, aborting: bool = False) -> Iterator[None]:
        """Mark an `apply` or an `abort` as open. An abort is remembered until both have ended."""
        self._working[action.id] += 1
        if aborting:
            self._aborted.add(action.id)
        try:
            yield
        finally:
            self._working[action.id] -= 1
            if not self._working[action.id]:
                del self._working[action.id]
                self._aborted.discard(action.id)

    def open_calls(self, action: Action) -> list[asyncio.Future[Any]]:
        return [call for call, owner in self.changes.items() if owner == action.id]

    def busy(self, action: Action) -> bool:
        """Whether this process may still change something for the action."""
        return action.id in self._working or bool(self.open_calls(action))

    def is_aborted(self, action: Action) -> bool:
        return action.id in self._aborted

    def check_aborted(self, action: Action) -> None:
        """Fail an aborted action. Call it before an irreversible change, with no await between."""
        if self.is_aborted(action):
            raise ActionFailed("it was stopped, and the domain is as it was", blame="nobody")

    async def wait_for_abort(self, action: Action) -> None:
        """Wait for the calls that an abort has made, since they may still change the domain."""
        while self.is_aborted(action) and (open_calls := self.open_calls(action)):
            await asyncio.wait(open_calls)

    async def finalize(self, action: Action, before: StoredDomain | None) -> Domain | None:
        """Finish an action that leaves a domain on its host, and record the domain's facts.

        This must happen before the action is reported as done, or a restart could use stale facts.
        """
        client = self.client(action.host)
        info = await client.refresh(action.vm)
        if (domain := info.domains.get(action.vm)) is None:
            return None
        with contextlib.suppress(Refused):
            if not domain.persistent:
                await self.change(action, client, calls.make_persistent, action.vm)
            arrived = before is not None and (before.host != client.id or before.undefined)
            if before and arrived and before.autostart != domain.autostart:
                await self.change(action, client, calls.set_autostart, action.vm, before.autostart)
                domain = attrs.evolve(domain, autostart=before.autostart)
        infos = {client.id: info}
        if action.source is not None:
            with contextlib.suppress(HostError):
                source = self.client(action.source)
                await source.query(calls.undefine_leftover, action.vm, domain.uuid)
                infos[source.id] = await source.refresh(action.vm)
        facts = self.mobility(infos).facts(client.id, domain, before)
        if action.source is not None:  # Until the move is reported, its cells are the source's.
            facts = attrs.evolve(facts, allocation={})
        await self.record(action, facts)
        return domain

    async def archive_definition(
        self,
        action: Action,
        xml: str,
        others: Mapping[str, str] | None = None,
        marks: Mapping[str, str | None] | None = None,
    ) -> Path:
        with before_any_change():
            return await run_in_thread(self.archive.save, action.vm, xml, others, marks)

    async def done(self, action: Action, notes: Sequence[str]) -> None:
        """Report the action as done with these notes, which `apply`'s result cannot carry."""
        if notes and self.controller is not None:
            await self.controller.report(action.id, Outcome.DONE, "; ".join(notes))
        elif notes:
            log.info("%s: %s", action, "; ".join(notes))

    async def record(self, action: Action, facts: Facts) -> None:
        if self.controller is not None:
            await self.controller.record_facts({action.vm: facts})

    def mobility(self, fresh: Mapping[str, HostInfo]) -> Mobility:
        """Where domains can move, by each host's last poll or by the `fresh` one where given."""
        last = {host: client.last for host, client in self.clients.items() if client.last}
        return Mobility(self.settings, {**last, **fresh}, self.old_copies.known)

    @contextlib.asynccontextmanager
    async def exclusive_start(self, action: Action, uuid: str) -> AsyncIterator[None]:
        """Guard a call that brings a domain to the action's host against running it twice."""
        if (other := self._starting.setdefault(uuid, action)) is not action:
            raise ActionFailed(f"{other.vm} has the same UUID, {uuid}")
        try:
            others = [v for k, v in self.clients.items() if k not in (action.host, action.source)]
            checks = (split_brain.conflict(each, action.vm, uuid, self._fenced) for each in others)
            if why := next(filter(None, await asyncio.gather(*checks)), None):
                raise ActionFailed(why)
            self.clients[action.host].started[action.vm] = StartCall(uuid)
            try:
                yield
            finally:
                self._note_return(action, uuid)
        finally:
            del self._starting[uuid]

    def _note_return(self, action: Action, uuid: str) -> None:
        """Record when the start call returns, which can be after the action is cancelled."""
        for change in self.open_calls(action):
            if not change.done():
                change.add_done_callback(lambda _: self._note_return(action, uuid))
                return
        now = asyncio.get_running_loop().time()
        self.clients[action.host].started[action.vm] = StartCall(uuid, now)

    async def change(
        self, action: Action, client: HostClient, call: Callable[..., T], *arguments: object
    ) -> T:
        """Make a modifying call, and list it in `changes` until it returns."""
        change = client.send(call, *arguments)
        self.changes[change] = action.id
        change.add_done_callback(self.changes.pop)
        await asyncio.wait([change])  # Cancelling this wait does not cancel the call.
        return change.result()

    def _fenced(self, host: str) -> bool:
        try:
            return self.controller is not None and self.controller.host(host).fenced
        except InputError:  # Decommissioned, so it was either fenced or empty.
            return True

    def client(self, host: str) -> HostClient:
        if host not in self.clients:
            raise InputError(f"{host} is not among the driver's hosts")
        return self.clients[host]


@contextlib.contextmanager
def before_any_change() -> Iterator[None]:
    """Turn errors into `ActionFailed`, for steps that cannot have changed the domain yet."""
    try:
        yield
    except HostError as error:
        raise ActionFailed(str(error)) from None
    except InputError as error:
        raise ActionFailed(str(error), blame="vm") from None


@contextlib.contextmanager
def without_retry() -> Iterator[None]:
    """Turn an `InputError` into an `ActionFailed` that blames the VM, and is not retried."""
    try:
        yield
    except InputError as error:
        raise ActionFailed(str(error), blame="vm", retry=False) from None
