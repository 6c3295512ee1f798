"""Powers a domain off, and for a terminate also undefines it. No disk, NVRAM or TPM is deleted.

A terminate archives the domain's definition before it stops the guest.
"""

import contextlib

import anyio
import attrs

from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.archive import CURRENT_SNAPSHOT, autostart_mark
from vmplan.drivers.libvirt.client import HostClient, HostError, Refused
from vmplan.drivers.libvirt.context import DriverContext
from vmplan.drivers.libvirt.observation import Domain, Extra, HostInfo, Phase
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action

_POLL = 0.5


class DomainShutdown:
    """The steps of one poweroff or terminate action."""

    def __init__(self, context: DriverContext, action: Action) -> None:
        self._context, self._action = context, action
        self._client = context.client(action.host)

    async def power_off(self, info: HostInfo) -> None:
        context, action, client = self._context, self._action, self._client
        domain = info.domains[action.vm]
        if not domain.persistent:
            await context.change(action, client, calls.make_persistent, action.vm)
        notes = await self._shut_down(domain)
        await context.finalize(action, StoredDomain.of(action.facts))
        await context.done(action, notes)

    async def finish_power_off(self, stored: StoredDomain | None) -> None:
        """Complete a poweroff whose domain was found to be off, as after a restart."""
        domain = await self._context.finalize(self._action, stored)
        if domain is not None and domain.destroyed:
            await self._context.done(self._action, ["forced off"])

    async def terminate(self, info: HostInfo) -> None:
        context, action, client = self._context, self._action, self._client
        domain = info.domains[action.vm]
        if not domain.persistent:
            await context.change(action, client, calls.make_persistent, action.vm)
        if Extra.SAVE in domain.extras:
            raise ActionFailed(
                "its managed save would be lost: start it, or discard that memory with"
                " `virsh managedsave-remove`; then `vmplan retry` it",
                blame="vm",
            )
        marks = autostart_mark(domain.autostart)
        marks[CURRENT_SNAPSHOT] = await client.query(reading.current_snapshot, domain)
        xml, others = await client.query(reading.export, domain)
        folder = await context.archive_definition(action, xml, others, marks)
        notes = await self._shut_down(domain)
        for other in context.clients.values():
            if other is not client and other.last and not other.poll_error:
                notes += await self._undefine_copy(other, other.last, domain.uuid)
        await context.change(action, client, calls.undefine, action.vm, domain.extras)
        mobility = context.mobility({client.id: info})
        stored = mobility.stored(client.id, domain, StoredDomain.of(action.facts))
        await self._record_undefined(stored)
        await context.done(action, [*notes, f"its definition is kept in {folder}"])

    async def finish_terminate(self, stored: StoredDomain | None) -> None:
        """Complete a terminate whose domain was found to be gone, as after a restart."""
        if stored is not None and stored.xml:
            folder = await self._context.archive_definition(self._action, stored.xml)
            await self._record_undefined(stored)
            await self._context.done(self._action, [f"its definition is kept in {folder}"])

    async def _undefine_copy(self, client: HostClient, info: HostInfo, uuid: str) -> list[str]:
        """Remove a stopped copy on another host, which would bring the VM back. Returns notes."""
        action = self._action
        copy = info.domains.get(action.vm)
        if copy and copy.uuid == uuid and not copy.active:
            with contextlib.suppress(HostError):
                xml, others = await client.query(reading.export, copy)
                await self._context.archive_definition(action, xml, others)
                await client.query(calls.undefine_leftover, action.vm, uuid, copy.extras)
                if Extra.SAVE in copy.extras:
                    return [f"an old managed save on {client.id} was discarded"]
        return []

    async def _record_undefined(self, stored: StoredDomain) -> None:
        """Record the removed domain, so that a preempted VM can be deployed again from it."""
        stored = attrs.evolve(stored, extras=(), undefined=True)
        facts = self._context.mobility({}).restart_facts(self._action.vm, stored)
        await self._context.record(self._action, facts)

    async def _shut_down(self, domain: Domain) -> list[str]:
        """Ask the guest to shut down, and force it off if need be. Returns a note if forced."""
        context, action, client = self._context, self._action, self._client
        context.check_aborted(action)
        timeout, why = context.settings.shutdown_timeout, "it was not asked to shut down"
        if domain.why_paused:
            why = f"it was paused: {domain.why_paused}"
        elif domain.phase is Phase.RUNNING and timeout:
            why = "it could not be asked to shut down"
            with anyio.move_on_after(timeout), contextlib.suppress(Refused):
                await context.change(action, client, calls.shut_down, action.vm)
                why = f"it did not shut down in {timeout:g}s"
                while (now := await client.query(reading.find, action.vm)) and now.active:
                    if now.crash:
                        why = now.crash
                        break
                    await anyio.sleep(_POLL)
        if (now := await client.query(reading.find, action.vm)) and now.active:
            if context.is_aborted(action):
                raise ActionFailed(f"{why}, and was not forced off", blame="nobody")
            await context.change(action, client, calls.destroy, action.vm)
            return [f"forced off: {why}"]
        return []
