"""The pause after a restore, in which no VM is ended or stopped on the backup's word alone.

Since the backup, a `ttl` may have been changed, and a newer VM may have taken a released one's ID.
"""

from collections.abc import Iterable

from vmplan.errors import Conflict
from vmplan.plan.action import Operation
from vmplan.state.releases import expire
from vmplan.state.state import State
from vmplan.tenants.application import FINISHED, Application
from vmplan.values import some

_NAMED = 20
_DISRUPTIVE = Operation.TERMINATE, Operation.POWEROFF, Operation.REBOOT


def unconfirmed_releases(state: State, vms: Iterable[str]) -> set[str]:
    """Those of some VMs that the backup has as released, and that nobody has released since."""
    known = state.inventory.vms
    found = state.restored_releases.intersection(vms)
    return {vm for vm in found if vm in known and known[vm].released}


def undo_releases(state: State, vms: set[str]) -> None:
    """Keep VMs that were released in the backup. The caller cancels their actions."""
    state.restored_releases -= vms
    for record in map(state.inventory.record, sorted(vms)):
        state.inventory.put(record._replace(released=False, release_reason="release"))
        if app := state.tenants.of(record.vm):
            undo_removal(state, app.application)


def undo_removal(state: State, application: Application) -> None:
    """During the pause, keep an application that was being removed. Its VMs stay released."""
    app = state.tenants.applications.get(application.id)
    if state.why_paused and app and app.application == application and app.state not in FINISHED:
        app.removed = False
        state.tenants.touch(app, stored=True)


def end_pause(state: State, now: float, *, force: bool) -> None:
    """End the VMs whose time has run out. Without `force`, refuse if a VM would be harmed."""
    records = state.inventory.vms.values()
    expired = [r for r in records if r.expires_at is not None and r.expires_at <= now]
    if not force:
        _refuse_ends(state, [record.vm.id for record in expired if record.home])
    state.why_paused, state.restored_releases = "", set()
    for record in expired:
        expire(state, record.vm.id, now)


def _refuse_ends(state: State, expired: list[str]) -> None:
    vms, actions = state.inventory.vms, (record.action for record in state.ledger.records.values())
    disruptive = [
        f"#{action.id} {action.operation} {action.vm}"
        for action in actions
        if action.id < state.restored_below
        and action.operation in _DISRUPTIVE
        and not (action.vm in vms and vms[action.vm].released)
    ]
    found = {
        "released in the backup: {}; to keep one, `adopt` it": sorted(
            unconfirmed_releases(state, state.restored_releases)
        ),
        "past their ttl: {}; to keep one, change its ttl": expired,
        "open in the backup: {}; to spare the VM, `cancel` the action": disruptive,
    }
    if lines := [text.format(some(names, _NAMED)) for text, names in found.items() if names]:
        raise Conflict(
            "the database was restored, and resuming would end or stop VMs that may be wanted now"
            + "".join(f"\n  {line}" for line in lines)
            + "\n  `release` those that are to end, or go ahead with all by `resume --force`"
        )
