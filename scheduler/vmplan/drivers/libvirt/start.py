"""Starts a domain that is defined on its host, or wakes one that is paused."""

from collections.abc import Callable

import anyio

from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.binding import Binding
from vmplan.drivers.libvirt.context import DriverContext, without_retry
from vmplan.drivers.libvirt.observation import Domain, HostInfo, Phase
from vmplan.drivers.libvirt.outcome import check_uuid, outcome
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Outcome

_WAKE_TIME = 0.25


class DomainResume:
    """The steps of one resume action."""

    def __init__(self, context: DriverContext, action: Action) -> None:
        self._context, self._action = context, action
        self._client = context.client(action.host)

    async def run(self, info: HostInfo) -> None:
        context, action, client = self._context, self._action, self._client
        domain = info.domains[action.vm]
        if domain.why_paused and not domain.crash:
            await self._wake(domain)
            return
        binding, rebound = Binding.of(action, info.cells), None
        if domain.definition is not None and binding.changes(domain.definition):
            with without_retry():
                rebound = binding.apply(domain.definition)
        async with context.exclusive_start(action, domain.uuid):
            if domain.active:  # It has crashed, and was preserved.
                context.check_aborted(action)
                if not domain.persistent:
                    await context.change(action, client, calls.make_persistent, action.vm)
                await context.change(action, client, calls.destroy, action.vm)
            if rebound is not None:
                context.check_aborted(action)
                await context.change(action, client, calls.define, rebound.xml)
            await start_domain(context, action, calls.start, action.vm)
        await context.finalize(action, None)

    async def _wake(self, domain: Domain) -> None:
        context, action, client = self._context, self._action, self._client
        if domain.phase is Phase.MOVING:
            why = "a migration has paused it; if that has failed, use `virsh resume`"
            raise ActionFailed(why, blame="vm")
        async with context.exclusive_start(action, domain.uuid):
            context.check_aborted(action)
            await context.change(action, client, calls.wake, action.vm)
        # A guest that sleeps wakes a moment later, and one whose disk is still full pauses again.
        await anyio.sleep(_WAKE_TIME)
        if (now := await client.query(reading.find, action.vm)) and now.why_paused:
            raise ActionFailed(f"it is still paused: {now.why_paused}", blame="vm")
        await context.finalize(action, None)


async def start_domain(
    context: DriverContext, action: Action, call: Callable[..., None], *arguments: object
) -> None:
    """Make the call that starts the domain of a deploy or a resume. Fails if an abort stops it."""
    client = context.client(action.host)
    context.check_aborted(action)
    await context.change(action, client, call, *arguments)
    if context.is_aborted(action):  # The abort may destroy the domain just as its start succeeds.
        await context.wait_for_abort(action)
        domain = await client.query(reading.find, action.vm)
        check_uuid(action, client.id, domain)
        if outcome(action, domain) is Outcome.ABSENT:
            context.check_aborted(action)
