"""Tells an operator how to add a finished application again, under the same quotas."""

import shlex
from collections.abc import Iterable

from vmplan.cluster.vm import VM
from vmplan.errors import Conflict
from vmplan.state.state import State
from vmplan.tenants.application import FINISHED, Application
from vmplan.tenants.queues import DEFAULT_QUEUE


def check_unfinished(state: State, vms: Iterable[VM]) -> None:
    """Refuse a new VM of a finished application, with the command that adds that again."""
    for vm in vms:
        app = state.tenants.applications.get(vm.application or "")
        if app and app.state in FINISHED and not app.removed and vm.id not in state.inventory.vms:
            gang = " and the options of its gang" if app.application.gang else ""
            raise Conflict(
                f"VM {vm.id}: application {vm.application} is {app.state}; "
                f"add it again with `{_command_for(app.application)}`{gang}"
            )


def _command_for(application: Application) -> str:
    words = ["vmplan", "add-application", application.id]
    if application.user is not None:
        words += "--user", application.user
    for group in application.groups:
        words += "--group", group
    if application.queue != DEFAULT_QUEUE:
        words += "--queue", application.queue
    return shlex.join(words)
