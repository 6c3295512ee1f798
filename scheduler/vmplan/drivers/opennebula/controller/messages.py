"""Each VM's SCHED_MESSAGE, where its owner looks for why it has no host.

oned clears the message only when it takes a plan with that VM in it, and the relay's are empty.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from vmplan.drivers.opennebula.controller.outcome import Sighting
from vmplan.drivers.opennebula.controller.rpc import Oned, Refused
from vmplan.drivers.opennebula.controller.spool import Spool
from vmplan.state.queries.explain import Explanation

MOST_TOLD = 200
"""How many VMs are told why they wait. oned writes each to its database."""

_MOST_CLEARED = 50
"""In one look, so that a backlog of old messages does not delay new VMs."""
_PREFIX = "Cannot dispatch VM: "
"""oned's own messages about placement have it too."""
_MERGE = 1
_FAILURE = re.compile(r" on ([0-9]+) ended in error: (?:\[one\.[\w.]+\] )?(.*)")
"""The host and the cause in the controller's note of a VM's last deploy."""
_ABOUT_THE_PAST = ("backoff", "history", "parked", "turn")


def why_it_waits(found: Explanation, trouble: str) -> str:
    """For the VM's owner: why its last deploy failed, and what stops it now. Empty if nothing."""
    past = [cause for cause in found.reasons if cause.kind in _ABOUT_THE_PAST]
    now = trouble or next((c.message for c in found.reasons if c not in past), "")
    failure = _FAILURE.search(past[0].message) if past else None
    if failure is None:
        return now or (found.summary if found.state == "parked" else "")
    host, cause = failure[1], failure[2].rstrip(".")
    if now and now.startswith(cause.partition(" (host")[0]):  # It would be said twice.
        return now
    if found.state == "parked":
        then = "It is not tried again until an administrator runs `vmplan retry`"
    else:
        then = f"Also, {now}" if now else "It will be tried again"
    return f"the last try, on host {host}, failed: {cause}. {then}"


class Messages:
    def __init__(self, oned: Oned, spool: Spool) -> None:
        self._oned, self._spool = oned, spool
        self._tries: Counter[int] = Counter()

    def tell(self, reasons: Mapping[int, str]) -> None:
        """Leave these for oned's next call of the relay, in place of any that it has not had."""
        told = sorted(reasons.items())[:MOST_TOLD]
        # Placement does not depend on it, and a spool that is unfit shows when it is read.
        with contextlib.suppress(OSError):
            self._spool.tell({str(vm): _PREFIX + why for vm, why in told})

    async def clear_outdated(self, seen: Iterable[Sighting]) -> None:
        """Empty the message of VMs that want no host any more."""
        outdated = [s.vm.id for s in seen if _PREFIX in s.message and not _must_stay(s)]
        self._tries = Counter({vm: self._tries[vm] for vm in outdated})
        # Those that oned has refused before go last, so that they keep no other from its turn.
        for vm in sorted(outdated, key=lambda vm: self._tries[vm])[:_MOST_CLEARED]:
            self._tries[vm] += 1
            # Only replacing the whole template removes an attribute, which could undo an edit.
            with contextlib.suppress(Refused):
                await self._oned.call("vm.update", vm, 'SCHED_MESSAGE=""', _MERGE)


def _must_stay(seen: Sighting) -> bool:
    return seen.vm.wants_host or seen.locked
