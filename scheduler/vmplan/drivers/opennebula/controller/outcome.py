"""What became of an action, judged from the VM's state and history alone.

oned only says that it accepted a call. A failed live migration ends in RUNNING with no error, and
shows only as history that leads back to the source.
"""

from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

import attrs

from vmplan.drivers.opennebula.model.records import ACTIVE, POWEROFF, SUSPENDED, OneVM, read_vm
from vmplan.errors import InputError
from vmplan.formats import xml
from vmplan.plan.action import Action, Operation, Outcome

_DONE = 6
# The rest are LCM states, by their numbers in oned's API.
_UNKNOWN = 16
_STARTING = frozenset({0, 1, 2, 9, 22, 31, 32})
_MIGRATING = frozenset({4, 7, 8, 35, 43, 45, 60})
_UNDER_WAY = {
    Operation.TERMINATE: frozenset({11, 12, 23}),
    Operation.POWEROFF: frozenset({18}),
    Operation.RESUME: frozenset({20, 21}),
}
_WHILE_OFF = frozenset({27, 28, 33, 34, 43, 45, 51, 52, 53, 54, 56, 63, 64, 65, 67, 68, 70, 71})
"""The VM is ACTIVE because its disks or NICs are worked on, but it does not run."""
_FAILURES = {
    36: "BOOT_FAILURE",
    37: "BOOT_MIGRATE_FAILURE",
    38: "PROLOG_MIGRATE_FAILURE",
    39: "PROLOG_FAILURE",
    40: "EPILOG_FAILURE",
    41: "EPILOG_STOP_FAILURE",
    42: "EPILOG_UNDEPLOY_FAILURE",
    44: "PROLOG_MIGRATE_POWEROFF_FAILURE",
    46: "PROLOG_MIGRATE_SUSPEND_FAILURE",
    47: "BOOT_UNDEPLOY_FAILURE",
    48: "BOOT_STOPPED_FAILURE",
    49: "PROLOG_RESUME_FAILURE",
    50: "PROLOG_UNDEPLOY_FAILURE",
    61: "PROLOG_MIGRATE_UNKNOWN_FAILURE",
}


class Verdict(NamedTuple):
    outcome: Outcome
    why: str = ""
    blame: Literal["host", "vm", "nobody"] = "vm"
    """For a failure. The host is blamed only if the VM was seen to fail on it."""


@attrs.frozen(kw_only=True)
class Sighting:
    """A VM as oned has it at one moment."""

    vm: OneVM
    moves: int
    """How many history records it has had. oned adds one before it answers a deploy or migrate."""
    leaving: bool
    """The record before the last is open. It shows only where the whole history was read."""
    locked: bool
    mounts_filesystem: bool
    error: str
    message: str
    """What oned's scheduler last said of it."""
    fault: str = ""
    """Why its templates cannot be read. Then only its state and its history hold."""

    @property
    def failure(self) -> str:
        """The name of its state, if that is one from which only `onevm recover` leads on."""
        return _FAILURES.get(self.vm.lcm_state, "")

    @property
    def silent(self) -> bool:
        """Its host is out of touch. To migrate it is to boot it anew, while it may still run."""
        return self.vm.lcm_state == _UNKNOWN

    @property
    def migrating(self) -> bool:
        return self.vm.lcm_state in _MIGRATING or (self.leaving and not self.failure)

    @property
    def off(self) -> bool:
        dormant = self.vm.state in (SUSPENDED, POWEROFF) or self.vm.lcm_state in _WHILE_OFF
        return dormant or bool(self.failure)


def read_sighting(element: Element) -> Sighting:
    """A fault in the VM's templates does not hide where it is, or what became of an action."""
    try:
        vm, fault = read_vm(element), ""
    except InputError as error:
        bare = Element(element.tag)
        bare.extend(child for child in element if child.tag not in ("TEMPLATE", "USER_TEMPLATE"))
        vm, fault = read_vm(bare), str(error)
    history = {xml.integer(h, "SEQ", 0): h for h in element.iterfind("HISTORY_RECORDS/HISTORY")}
    moves = max(history, default=-1) + 1
    return Sighting(
        vm=vm,
        moves=moves,
        leaving=moves - 2 in history and not xml.integer(history[moves - 2], "ETIME", 0),
        locked=xml.integer(element, "LOCK/LOCKED", 0) > 0,
        mounts_filesystem=any(
            xml.text(disk, "TYPE") == "FILESYSTEM" for disk in element.iterfind("TEMPLATE/DISK")
        ),
        error=xml.text(element, "USER_TEMPLATE/ERROR"),
        message=xml.text(element, "USER_TEMPLATE/SCHED_MESSAGE"),
        fault=fault,
    )


def judge(action: Action, now: Sighting | None, before: Sighting | None = None) -> Verdict:
    """`now` is None if oned has no such VM. `before` is the VM as we sent the action, if known.

    ABSENT says that no trace of the action shows yet.
    """
    if now is None or now.vm.state == _DONE:
        if action.operation is Operation.TERMINATE:
            return Verdict(Outcome.DONE)
        gone = "was terminated" if now else "is not in oned"
        return Verdict(Outcome.FAILED, f"VM {action.vm} {gone}")
    if action.operation in (Operation.DEPLOY, Operation.MIGRATE):
        return _arrival(action, now, before)
    if now.vm.lcm_state in _UNDER_WAY[action.operation]:
        return Verdict(Outcome.RUNNING)
    if action.operation is Operation.TERMINATE:
        # A VM that is stuck can be terminated, so only a new failure is this action's.
        stuck = now.failure and before is not None and now.failure != before.failure
        return _stuck(action, now) if stuck else Verdict(Outcome.ABSENT)
    if now.failure:
        return _stuck(action, now)
    if not now.vm.resident or str(now.vm.host) != action.host:
        return _elsewhere(now)
    if action.operation is Operation.POWEROFF:
        return Verdict(Outcome.DONE if now.off else Outcome.ABSENT)
    return Verdict(Outcome.ABSENT if now.off else Outcome.DONE)


def _arrival(action: Action, now: Sighting, before: Sighting | None) -> Verdict:
    where = str(now.vm.host) if now.vm.resident else None
    if now.failure:
        return _stuck(action, now)
    if where == action.host:
        starting = now.vm.state == ACTIVE and now.vm.lcm_state in _STARTING
        return Verdict(Outcome.RUNNING if starting or now.migrating else Outcome.DONE)
    if where != action.source:
        return _elsewhere(now)
    if before is None or now.moves == before.moves:
        return Verdict(Outcome.ABSENT)
    if where is None:
        return Verdict(Outcome.FAILED, f"oned took it off host {action.host} again", "host")
    # An old ERROR stays on a VM until someone clears it.
    cause = now.error if now.error != before.error else "oned gives no error; see the VM's log"
    return Verdict(Outcome.FAILED, f"it is back on host {where}: {cause}", "host")


def _stuck(action: Action, now: Sighting) -> Verdict:
    cause = f": {now.error}" if now.error else ""
    why = f"{now.failure} on host {now.vm.host}, for `onevm recover`{cause}"
    return Verdict(Outcome.FAILED, why, "host" if str(now.vm.host) == action.host else "vm")


def _elsewhere(now: Sighting) -> Verdict:
    where = f"host {now.vm.host}" if now.vm.resident else "no host"
    return Verdict(Outcome.FAILED, f"oned has it on {where}")
