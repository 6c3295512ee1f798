"""Asks a guest to reboot, and never forces it.

A domain's state is the same after a reboot as before, and libvirt reports one only by an event. So
the action is noted on the running domain before the guest is asked. With no note, it was not asked.
With a note and no event, the outcome is unknown if the event may have been missed.
"""

import contextlib
from typing import assert_never

import anyio

from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.client import HostError, Refused
from vmplan.drivers.libvirt.context import DriverContext, before_any_change
from vmplan.drivers.libvirt.observation import Domain, Phase, RebootStage
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Outcome

_POLL = 0.25


class DomainReboot:
    """The steps of one reboot action."""

    def __init__(self, context: DriverContext, action: Action) -> None:
        self._context, self._action = context, action
        self._client = context.client(action.host)

    async def run(self, domain: Domain | None) -> Outcome:
        context, action, client = self._context, self._action, self._client
        with before_any_change():
            live = await client.query(reading.live_definition, action.vm) if domain else None
        if live is None or domain is None or domain.phase is not Phase.RUNNING:
            raise _failure(f"it does not run on {action.host}")
        if not live.survives_reboot:
            raise _failure("its <on_reboot> would leave it off; stop and start it")
        context.check_aborted(action)
        client.rebooted.discard(action.vm)
        connection = client.connection_id
        try:
            finished = await context.change(action, client, calls.reboot, action.vm, action.id)
        except Refused as refusal:
            await self.note(RebootStage.FAILED)
            raise ActionFailed(live.blanked(str(refusal)), blame="vm") from None
        if finished or await self._announced():
            await self.note(RebootStage.DONE)
            return Outcome.DONE
        if client.connection_id != connection:
            raise HostError(f"the connection to {client.id} broke, so the reboot may be unseen")
        await self.note(RebootStage.FAILED)
        raise _failure(
            f"the guest did not reboot in {context.settings.guest_timeout:g}s, and was not forced "
            "to; to force it, stop and start it"
        )

    async def find_outcome(self, domain: Domain | None) -> Outcome:
        """Find the outcome, and change nothing."""
        action, client = self._action, self._client
        if domain is None or not domain.active:
            raise _failure(f"it does not run on {action.host}")
        match stage := await client.query(calls.reboot_stage, action.vm, action.id):
            case None:
                return Outcome.ABSENT
            case RebootStage.ASKED:
                return Outcome.DONE if action.vm in client.rebooted else Outcome.UNKNOWN
            case RebootStage.DONE:
                return Outcome.DONE
            case RebootStage.FAILED:
                raise _failure("the guest did not reboot")
            case _:
                assert_never(stage)

    async def note(self, stage: RebootStage) -> None:
        """Keep the outcome for a probe after a crash. Without the note it would be unknown."""
        action = self._action
        with contextlib.suppress(HostError):
            await self._client.query(calls.note_reboot, action.vm, action.id, stage)

    async def _announced(self) -> bool:
        """Wait for the reboot's event. The queries also show a connection that has broken."""
        vm, client = self._action.vm, self._client
        with anyio.move_on_after(self._context.settings.guest_timeout):
            while vm not in client.rebooted:
                if (now := await client.query(reading.find, vm)) is None or not now.active:
                    raise _failure("it went off instead")
                await anyio.sleep(_POLL)
        return vm in client.rebooted


def _failure(why: str) -> ActionFailed:
    return ActionFailed(why, blame="vm", retry=False)
