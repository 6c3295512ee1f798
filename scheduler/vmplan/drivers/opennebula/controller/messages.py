"""Maintains each VM's SCHED_MESSAGE, which tells its owner why the VM has no host.

oned clears the message only when it gets a plan that includes the VM. The relay's plans are empty,
so vmplan has to clear the message itself.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from vmplan import values
from vmplan.drivers.files import replace_file
from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.controller.rpc import CallRefused, Oned
from vmplan.drivers.opennebula.controller.spool import RequestSpool
from vmplan.state.queries.explain import Explanation

MAX_MESSAGES = 200
"""The most VMs that get a message, since oned writes each one to its database."""

_MAX_CLEARED = 50
"""The most cleared in one poll, so that a backlog of old messages does not delay new VMs."""
_PREFIX = "Cannot dispatch VM: "
"""oned's own placement messages have the same prefix."""
_MERGE = 1
_FAILURE = re.compile(r" on ([0-9]+) ended in error: (?:\[one\.[\w.]+\] )?(.*)")
"""Extracts the host and the cause from the controller's note on a VM's last deploy."""
_ABOUT_THE_PAST = ("backoff", "history", "parked", "turn")


def why_it_waits(found: Explanation, problem: str) -> str:
    """Tell a VM's owner why its last deploy failed, and what blocks it now. May be empty."""
    past = [cause for cause in found.reasons if cause.kind in _ABOUT_THE_PAST]
    now = problem or next((c.message for c in found.reasons if c not in past), "")
    failure = _FAILURE.search(past[0].message) if past else None
    if failure is None:
        return now or (found.summary if found.state == "parked" else "")
    host, cause = failure[1], failure[2].rstrip(".")
    if now and now.startswith(cause.partition(" (host")[0]):  # Avoid giving the cause twice.
        return now
    if found.state == "parked":
        then = "It is not tried again until an administrator runs `vmplan retry`"
    else:
        then = f"Also, {now}" if now else "It will be tried again"
    return f"the last try, on host {host}, failed: {cause}. {then}"


class Messages:
    def __init__(self, oned: Oned, spool: RequestSpool) -> None:
        self._oned, self._path = oned, spool.folder / "messages"
        self._tries: Counter[int] = Counter()

    def publish(self, reasons: Mapping[int, str]) -> None:
        """Queue messages for oned's next call of the relay, replacing any not yet delivered."""
        first = sorted(reasons.items())[:MAX_MESSAGES]
        text = "".join(f"ERROR: {vm} {values.remark(_PREFIX + why)}\n" for vm, why in first)
        # Placement does not depend on messages, and reading a broken spool raises an alert anyway.
        with contextlib.suppress(OSError):
            if text:
                replace_file(self._path, text.encode("ascii", "replace"))
            else:
                self._path.unlink(missing_ok=True)

    async def clear_outdated(self, observed: Iterable[Observation]) -> None:
        """Clear the message of VMs that no longer need a host."""
        with_message = (each for each in observed if _PREFIX in each.message)
        outdated = [each.vm.id for each in with_message if not (each.vm.wants_host or each.locked)]
        self._tries = Counter({vm: self._tries[vm] for vm in outdated})
        # VMs whose update oned refused earlier go last, so that they cannot starve the others.
        for vm in sorted(outdated, key=lambda vm: self._tries[vm])[:_MAX_CLEARED]:
            self._tries[vm] += 1
            # Removing the attribute would mean replacing the template, which could undo an edit.
            with contextlib.suppress(CallRefused):
                await self._oned.call("vm.update", vm, 'SCHED_MESSAGE=""', _MERGE)
