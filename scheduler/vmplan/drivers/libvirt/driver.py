"""The libvirt driver's entry points. Each operation's steps are in a module of their own.

Each action first checks the domain's state and does only what remains, so sending it twice is
harmless, except for a reboot. A domain is never started until `split_brain` has found that no other
host runs it. It is never brought to a host until `mobility` has found, on fresh data, that all its
state will be there.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Self, assert_never

import anyio

from vmplan.drivers.fencing import Fencing
from vmplan.drivers.libvirt import abort, reading
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.client import HostClient, HostError, Invalid, PermanentRefusal, Refused
from vmplan.drivers.libvirt.context import DriverContext, before_any_change
from vmplan.drivers.libvirt.deploy import DomainDeploy
from vmplan.drivers.libvirt.discovery import Discovery
from vmplan.drivers.libvirt.migration import DomainMigration
from vmplan.drivers.libvirt.observation import Domain, HostInfo, RebootStage
from vmplan.drivers.libvirt.outcome import check_uuid, migration_outcome, outcome
from vmplan.drivers.libvirt.reboot import DomainReboot
from vmplan.drivers.libvirt.reload import HostChanges
from vmplan.drivers.libvirt.resize import DomainResize
from vmplan.drivers.libvirt.settings import LibvirtSettings
from vmplan.drivers.libvirt.shutdown import DomainShutdown
from vmplan.drivers.libvirt.start import DomainResume
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.drivers.reloading import DriverChange, Polling
from vmplan.errors import ActionFailed, Culprit
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome
from vmplan.runtime.controller import Controller

_BUSY_POLL = 0.05
_CLOSE_TIMEOUT = 1.0
"""Seconds that shutdown waits for calls in flight, so that they reach their daemons."""


class LibvirtDriver:
    no_early_resize = "a domain is deployed at the size that its XML gives"

    def __init__(
        self, settings: LibvirtSettings, domains: Path, archive: Archive, fencing: Fencing
    ) -> None:
        self.operations = (*BASIC_OPERATIONS, "reboot", "resize", *fencing.operations)
        self._fencing, self.fenceable = fencing, fencing.hosts
        clients = {host.id: HostClient(host, settings.timeout) for host in settings.hosts}
        self._context = DriverContext(settings, clients, archive)
        self._domains = domains
        self._polling = Polling()

    @property
    def fixed_settings(self) -> Mapping[str, object]:
        return {"archive": self._context.archive.folder}

    @contextlib.asynccontextmanager
    async def reloading(self, fresh: Self) -> AsyncIterator[DriverChange]:
        hosts = HostChanges(self._context, fresh._context)
        await hosts.prepare()

        def apply() -> None:
            hosts.apply()
            self._fencing.take_agents(fresh._fencing)
            self.operations, self.fenceable = fresh.operations, fresh.fenceable
            self._domains = fresh._domains

        async with self._polling.stopped():
            yield DriverChange(apply, hosts.check, hosts.removed)

    async def watch(self, controller: Controller) -> None:
        self._context.controller = controller
        await self._polling.run(Discovery(self._context, controller).run)

    async def aclose(self) -> None:
        if self._context.changes:
            await asyncio.wait(self._context.changes, timeout=_CLOSE_TIMEOUT)
        for client in self._context.clients.values():
            client.close()

    async def apply(self, action: Action) -> Outcome:
        if action.is_fence:
            return await self._fencing.apply(action, self._why_leave_on)
        with self._context.working(action):
            return await self._apply(action)

    async def probe(self, action: Action) -> Outcome:
        """While this process still works on the action, leave its remaining steps to that work."""
        if action.is_fence:
            return await self._fencing.probe(action)
        context = self._context
        if context.busy(action):
            with contextlib.suppress(ActionFailed):
                if await self._find_outcome(action) is Outcome.DONE:
                    # Its call may hang although it took effect. Then the probe completes it.
                    with anyio.move_on_after(context.settings.timeout):
                        while context.busy(action):
                            await anyio.sleep(_BUSY_POLL)
                    return await self._settle(action)
            return Outcome.RUNNING
        found = await self._settle(action)
        return Outcome.RUNNING if found is Outcome.ABSENT and context.busy(action) else found

    async def abort(self, action: Action) -> None:
        if action.is_fence:
            self._fencing.abort(action)
            return
        with self._context.working(action, aborting=True):
            await abort.stop(self._context, action)

    async def progress(self, action: Action) -> str:
        settings = self._context.settings
        if action.operation in (Operation.POWEROFF, Operation.TERMINATE):
            then = "is left running" if self._context.is_aborted(action) else "is forced off"
            return f"asked to shut down; after {settings.shutdown_timeout:g}s it {then}"
        if action.operation is Operation.REBOOT:
            return f"asked to reboot; it has {settings.guest_timeout:g}s to do so"
        if action.source is None:
            return ""
        domain = await self._context.client(action.source).query(reading.find_with_job, action.vm)
        return domain.job.progress if domain and domain.job and domain.migrating else ""

    async def _why_leave_on(self, host: str) -> str:
        client = self._context.client(host)
        if not await client.answers():
            return ""
        client.changed.set()  # It is polled at once, which tells the controller.
        return "its libvirt answers"

    async def _apply(self, action: Action) -> Outcome:
        if self._context.settings.excludes(action.vm):
            raise ActionFailed(f"the settings exclude {action.vm}", blame="vm", retry=False)
        if action.vm in self._context.clearing:
            raise ActionFailed("a leftover of it is being removed", blame="nobody")
        with before_any_change():
            client = self._context.client(action.source or action.host)
            info = await client.refresh(action.vm)
        domain = info.domains.get(action.vm)
        check_uuid(action, client.id, domain)
        try:
            return await self._carry_out(action, info)
        except Refused as refusal:
            # An error does not prove that nothing happened, especially in a migration.
            await self._context.wait_for_abort(action)
            found = await self._outcome_so_far(action)
            if found is Outcome.ABSENT:
                self._context.check_aborted(action)
                blocked = (
                    isinstance(refusal, PermanentRefusal) and action.operation is Operation.MIGRATE
                )
                blame: Culprit = "vm" if blocked or isinstance(refusal, Invalid) else "host"
                why = str(refusal)
                if domain is not None and domain.definition is not None:
                    why = domain.definition.blanked(why)
                permanent = isinstance(refusal, Invalid) and action.operation is Operation.DEPLOY
                raise ActionFailed(why, blame=blame, retry=not permanent) from None
            if found is Outcome.UNKNOWN:
                raise
            return found

    async def _carry_out(self, action: Action, info: HostInfo) -> Outcome:
        if action.operation is Operation.MIGRATE:
            return await self._migrate(action, info)
        if action.operation is Operation.REBOOT:
            return await DomainReboot(self._context, action).run(info.domains.get(action.vm))
        if outcome(action, info.domains.get(action.vm)) is not Outcome.ABSENT:
            return await self._settle(action)
        match operation := Operation(action.operation):
            case Operation.DEPLOY:
                await DomainDeploy(self._context, action, self._domains).run(info)
            case Operation.RESUME:
                await DomainResume(self._context, action).run(info)
            case Operation.POWEROFF:
                await DomainShutdown(self._context, action).power_off(info)
            case Operation.TERMINATE:
                await DomainShutdown(self._context, action).terminate(info)
            case Operation.RESIZE:
                await DomainResize(self._context, action).run(info)
            case Operation.MIGRATE | Operation.REBOOT | Operation.PREFETCH | Operation.FENCE:
                raise AssertionError(f"a {operation} does not come here")
            case _:
                assert_never(operation)
        return Outcome.DONE

    async def _outcome_so_far(self, action: Action) -> Outcome:
        # A call that is still open may take effect right after the check, so it is not absent.
        open_call = bool(self._context.open_calls(action))
        found = await self._settle(action)
        return Outcome.RUNNING if open_call and found is Outcome.ABSENT else found

    async def _find_outcome(self, action: Action) -> Outcome:
        """Find an action's outcome, and change nothing."""
        client = self._context.client(action.host)
        if action.source is None:
            if action.operation is Operation.RESIZE:
                domain = (await client.refresh(action.vm)).domains.get(action.vm)
            else:
                domain = await client.query(reading.find, action.vm)
            check_uuid(action, client.id, domain)
            if action.operation is Operation.REBOOT:
                return await DomainReboot(self._context, action).find_outcome(domain)
            return outcome(action, domain)
        source_client = self._context.client(action.source)
        source = await _try_find(source_client, reading.find_with_job, action.vm)
        target = await _try_find(client, reading.find, action.vm)
        check_uuid(action, client.id, target, source)
        return migration_outcome(action, source, target)

    async def _settle(self, action: Action) -> Outcome:
        """Find an action's outcome. If it took effect, also complete any unfinished steps."""
        if (found := await self._find_outcome(action)) is not Outcome.DONE:
            return found
        stored = StoredDomain.of(action.facts)
        match operation := Operation(action.operation):
            case Operation.MIGRATE:
                await DomainMigration(self._context, action).finish(stored)
            case Operation.DEPLOY | Operation.RESUME | Operation.RESIZE:
                await self._context.finalize(action, stored)
            case Operation.REBOOT:
                await DomainReboot(self._context, action).note(RebootStage.DONE)
            case Operation.POWEROFF:
                await DomainShutdown(self._context, action).finish_power_off(stored)
            case Operation.TERMINATE:
                await DomainShutdown(self._context, action).finish_terminate(stored)
            case Operation.PREFETCH | Operation.FENCE:
                raise AssertionError(f"a {operation} does not come here")
            case _:
                assert_never(operation)
        return found

    async def _migrate(self, action: Action, info: HostInfo) -> Outcome:
        with before_any_change():
            await self._context.client(action.host).query(reading.find, action.vm)
        found, domain = await self._outcome_so_far(action), info.domains.get(action.vm)
        if found is Outcome.UNKNOWN:
            raise ActionFailed(f"{action.vm} runs on {action.host} as well")
        if found is not Outcome.ABSENT or domain is None:
            return found
        assert action.source is not None
        with before_any_change():
            now = await self._context.client(action.source).query(reading.find_with_job, action.vm)
        if now is not None and now.job is not None:
            raise ActionFailed("it is busy with another job, such as a backup", blame="nobody")
        await DomainMigration(self._context, action).run(info, domain)
        return Outcome.DONE


async def _try_find(
    client: HostClient, find: Callable[..., Domain | None], name: str
) -> Domain | Exception | None:
    """The domain, None if the host does not have it, or the error if the host cannot be asked."""
    try:
        return await client.query(find, name)
    except HostError as error:
        return error
