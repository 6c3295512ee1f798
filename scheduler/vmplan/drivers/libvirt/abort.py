"""Stops the libvirt calls that can be stopped safely: a live migration, and a domain's start.

Both are found on the host, so they can be stopped after a restart of the service too. An action
that has not made its call yet is stopped by `DriverContext.check_aborted`. A request to a guest, to
shut down, reboot or give up hardware, cannot be taken back, so an action that has made one goes on,
but forces no guest off.
"""

import contextlib
from typing import assert_never

import anyio

from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.client import HostError, Refused
from vmplan.drivers.libvirt.context import DriverContext
from vmplan.drivers.libvirt.migration import DomainMigration
from vmplan.drivers.libvirt.observation import Phase
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.plan.action import Action, Operation

_POLL = 0.1
"""Seconds between checks of a call that is open, but cannot be stopped yet."""
_PREPARING = 2.0
"""Seconds after which a migration that has copied nothing is cancelled all the same."""
_SWITCHING = 10.0
"""Seconds after which a migration is cancelled in its switchover. Most end by themselves first."""
_STUCK = 3.0
"""Seconds after a cancellation at which a job that is still open counts as stuck."""


async def stop(context: DriverContext, action: Action) -> None:
    """Return once nothing of the action is left to stop. Raises if its host cannot be asked."""
    match operation := Operation(action.operation):
        case Operation.MIGRATE:
            await _stop_migration(context, action)
        case Operation.DEPLOY | Operation.RESUME:
            await _stop_start(context, action)
        case Operation.POWEROFF | Operation.TERMINATE | Operation.REBOOT | Operation.RESIZE:
            pass
        case Operation.PREFETCH | Operation.FENCE:
            raise AssertionError(f"a {operation} does not come here")
        case _:
            assert_never(operation)


async def _stop_migration(context: DriverContext, action: Action) -> None:
    """Cancel a live migration, and wait for its job to end.

    A job may never end if it is cancelled just as its guest pauses for the switchover, which a
    small guest does as soon as its copying begins. So the job is cancelled only after some time in
    one stage. If it hangs even so, `end_cancelled_migration` frees it.
    """
    assert action.source is not None
    source, ours = context.client(action.source), bool(context.open_calls(action))
    cancelled_at, stage, since = None, None, 0.0
    while True:
        calling = context.open_calls(action)
        domain = await source.query(reading.find_with_job, action.vm)
        if domain is not None and domain.migrating:
            now, copying = anyio.current_time(), bool(domain.job and domain.job.total)
            if stage != (domain.phase, copying):
                stage, since = (domain.phase, copying), now
            stuck = cancelled_at is not None and now > cancelled_at + _STUCK
            settled = now >= since + _cancel_delay(domain.phase, copying=copying)
            if stuck and not await _may_be_arriving(context, action):
                await context.change(action, source, calls.end_cancelled_migration, action.vm)
            elif settled and (ours or await _may_be_arriving(context, action)):
                await context.change(action, source, calls.abort_migration, action.vm, domain.phase)
                cancelled_at = cancelled_at or now
        elif not calling:
            break
        await anyio.sleep(_POLL)
    adopted = cancelled_at is not None and not ours
    if adopted and domain is not None and domain.phase in (Phase.RUNNING, Phase.PAUSED):
        # No `apply` is there to see the migration fail.
        info = await source.refresh(action.vm)
        if (domain := info.domains.get(action.vm)) is not None:
            await DomainMigration(context, action).clear_target(info, domain)


def _cancel_delay(phase: Phase, *, copying: bool) -> float:
    if phase is Phase.MOVING:
        return _SWITCHING
    return _POLL if copying else _PREPARING


async def _may_be_arriving(context: DriverContext, action: Action) -> bool:
    """Whether the target may be receiving the domain. If not, the job may be someone else's."""
    try:
        arriving = await context.client(action.host).query(reading.find, action.vm)
    except HostError:
        return True
    return arriving is not None and arriving.active


async def _stop_start(context: DriverContext, action: Action) -> None:
    client, stored = context.client(action.host), StoredDomain.of(action.facts)
    while True:
        calling = context.open_calls(action)
        domain = await client.query(reading.find, action.vm)
        if domain and domain.phase is Phase.STARTING and (not stored or stored.uuid == domain.uuid):
            break
        if not calling:
            return
        await anyio.sleep(_POLL)
    was_defined = stored is not None and stored.host == action.host and not stored.undefined
    await context.change(action, client, calls.abort_start, action.vm)
    if action.operation is Operation.DEPLOY and not was_defined:
        # The failing `create` undefines it too, so either call may find the other in its way.
        with contextlib.suppress(Refused):
            await context.change(action, client, calls.undefine_leftover, action.vm, domain.uuid)
