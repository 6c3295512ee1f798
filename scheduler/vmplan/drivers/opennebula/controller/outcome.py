"""Decides an action's outcome from the VM's state and history alone.

oned's answer to a call says only that the call was accepted. A failed live migration ends in
RUNNING with no error, and shows only as a history record that leads back to the source.
"""

from typing import NamedTuple, assert_never
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.model.records import ACTIVE, POWEROFF, SUSPENDED, OneVM
from vmplan.drivers.opennebula.model.translate import resources_of
from vmplan.errors import Culprit, InputError
from vmplan.formats import xml
from vmplan.plan.action import Action, Operation, Outcome

_DONE = 6
# The remaining constants are LCM states, by their numbers in oned's API.
_STARTING = frozenset({0, 1, 2, 9, 22, 31, 32})
_MIGRATING = frozenset({4, 7, 8, 35, 43, 45, 60})
_SENDING_MEMORY = frozenset({4, 7})
_TERMINATING = frozenset({11, 12, 23})
_POWERING_OFF = frozenset({18})
_RESUMING = frozenset({20, 21})
_RESIZING = 66
_WHILE_OFF = frozenset({27, 28, 33, 34, 43, 45, 51, 52, 53, 54, 56, 63, 64, 65, 67, 68, 70, 71})
"""The VM is ACTIVE because oned is working on its disks or NICs, but it is not running."""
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
    blame: Culprit = "vm"
    """Used only for a failure. The host is blamed only if the VM was seen to fail on it."""


class Observation:
    """A VM as oned reported it at one moment."""

    def __init__(self, element: Element) -> None:
        self.fault = ""
        """Why the VM's templates cannot be read. If set, only its state and history are valid."""
        try:
            self.vm = OneVM(element)
        except InputError as error:
            bare = Element(element.tag)
            bare.extend(part for part in element if part.tag not in ("TEMPLATE", "USER_TEMPLATE"))
            self.vm, self.fault = OneVM(bare), str(error)
        history = {xml.integer(h, "SEQ", 0): h for h in element.iterfind("HISTORY_RECORDS/HISTORY")}
        self.history_size = max(history, default=-1) + 1
        """The number of history records. oned adds one as it accepts a deploy, move or resize."""
        previous = history.get(self.history_size - 2)
        self.leaving = previous is not None and not xml.integer(previous, "ETIME", 0)
        """The previous history record is still open. Known only if the whole history was read."""
        self.locked = xml.integer(element, "LOCK/LOCKED", 0) > 0
        disks = element.iterfind("TEMPLATE/DISK")
        self.mounts_filesystem = any(xml.text(disk, "TYPE") == "FILESYSTEM" for disk in disks)
        self.error = xml.text(element, "USER_TEMPLATE/ERROR")
        self.message = xml.text(element, "USER_TEMPLATE/SCHED_MESSAGE")

    @property
    def failure(self) -> str:
        """The name of the VM's failure state, which only `onevm recover` ends. Or empty."""
        return _FAILURES.get(self.vm.lcm_state, "")

    @property
    def unreachable(self) -> bool:
        """The VM's host is unreachable. A migration would boot the VM while it may still run."""
        return self.vm.unknown

    @property
    def migrating(self) -> bool:
        return self.vm.lcm_state in _MIGRATING or (self.leaving and not self.failure)

    @property
    def sending_memory(self) -> bool:
        """The VM is in a step of a migration that runs on its source host."""
        return self.vm.lcm_state in _SENDING_MEMORY

    @property
    def off(self) -> bool:
        dormant = self.vm.state in (SUSPENDED, POWEROFF) or self.vm.lcm_state in _WHILE_OFF
        return dormant or bool(self.failure)

    @property
    def why_paused(self) -> str:
        """Why the VM is neither known to run nor powered off. Empty if it is one of those."""
        if self.unreachable:
            return "it is UNKNOWN in oned, which cannot tell whether it runs"
        return "it is suspended in oned" if self.vm.state == SUSPENDED else ""


def unreadable_record(fault: str) -> str:
    """The reason for leaving a VM alone whose record has this fault."""
    return f"its record in oned cannot be read: {fault}"


def judge(action: Action, now: Observation | None, before: Observation | None = None) -> Verdict:
    """An action's outcome, which is ABSENT if the VM shows no trace of the action yet.

    `now` is None if oned has no such VM. `before` is the VM when the action was sent.
    """
    if now is None or now.vm.state == _DONE:
        if action.operation is Operation.TERMINATE:
            return Verdict(Outcome.DONE)
        gone = "was terminated" if now else "is not in oned"
        return Verdict(Outcome.FAILED, f"VM {action.vm} {gone}")
    match operation := Operation(action.operation):
        case Operation.DEPLOY | Operation.MIGRATE:
            return _arrival(action, now, before)
        case Operation.TERMINATE:
            return _termination(action, now, before)
        case Operation.POWEROFF:
            return _power_change(action, now, _POWERING_OFF, done=now.off)
        case Operation.RESUME:
            return _power_change(action, now, _RESUMING, done=not now.off)
        case Operation.RESIZE:
            return _resize(action, now, before)
        case Operation.PREFETCH | Operation.REBOOT | Operation.FENCE:
            raise AssertionError(f"the driver does not declare {operation}")
        case _:
            assert_never(operation)


def _termination(action: Action, now: Observation, before: Observation | None) -> Verdict:
    if now.vm.lcm_state in _TERMINATING:
        return Verdict(Outcome.RUNNING)
    # A VM in a failure state can be terminated, so only a new failure belongs to this action.
    if now.failure and before is not None and now.failure != before.failure:
        return _stuck(action, now)
    return Verdict(Outcome.ABSENT)


def _power_change(
    action: Action, now: Observation, in_progress: frozenset[int], *, done: bool
) -> Verdict:
    if now.vm.lcm_state in in_progress:
        return Verdict(Outcome.RUNNING)
    if now.failure:
        return _stuck(action, now)
    if not now.vm.resident or str(now.vm.host) != action.host:
        return _elsewhere(now)
    if done and now.why_paused:
        # A suspended VM only seems to be off, and an UNKNOWN one only seems to run.
        advice = "see to its host" if now.unreachable else "start it first"
        return Verdict(Outcome.FAILED, f"{now.why_paused}: {advice}")
    return Verdict(Outcome.DONE if done else Outcome.ABSENT)


def _resize(action: Action, now: Observation, before: Observation | None) -> Verdict:
    """oned shows the new size at once, and puts the old one back if the hypervisor fails."""
    if now.vm.lcm_state == _RESIZING:
        return Verdict(Outcome.RUNNING)
    if now.fault:
        return Verdict(Outcome.UNKNOWN)
    if not now.vm.resident or str(now.vm.host) != action.host:
        return _elsewhere(now)
    if action.spec is not None and resources_of(now.vm) == action.spec.resources:
        return Verdict(Outcome.DONE)
    if before is None or now.history_size == before.history_size:
        return Verdict(Outcome.ABSENT)
    return Verdict(Outcome.FAILED, f"oned took the new size back: {_new_error(now, before)}")


def _arrival(action: Action, now: Observation, before: Observation | None) -> Verdict:
    where = str(now.vm.host) if now.vm.resident else None
    if now.failure:
        return _stuck(action, now)
    if where == action.host:
        starting = now.vm.state == ACTIVE and now.vm.lcm_state in _STARTING
        return Verdict(Outcome.RUNNING if starting or now.migrating else Outcome.DONE)
    if where != action.source:
        return _elsewhere(now)
    if before is None or now.history_size == before.history_size:
        return Verdict(Outcome.ABSENT)
    if where is None:
        return Verdict(Outcome.FAILED, f"oned took it off host {action.host} again", "host")
    return Verdict(Outcome.FAILED, f"it is back on host {where}: {_new_error(now, before)}", "host")


def _new_error(now: Observation, before: Observation) -> str:
    """The VM's ERROR, if it is new. An old one stays on a VM until someone clears it."""
    return now.error if now.error != before.error else "oned gives no error; see the VM's log"


def _stuck(action: Action, now: Observation) -> Verdict:
    cause = f": {now.error}" if now.error else ""
    why = f"{now.failure} on host {now.vm.host}, for `onevm recover`{cause}"
    return Verdict(Outcome.FAILED, why, "host" if str(now.vm.host) == action.host else "vm")


def _elsewhere(now: Observation) -> Verdict:
    where = f"host {now.vm.host}" if now.vm.resident else "no host"
    return Verdict(Outcome.FAILED, f"oned has it on {where}")
