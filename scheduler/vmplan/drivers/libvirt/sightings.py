"""Domains as they were seen on hosts, and what that says of an action.

Nothing here remembers what was sent. So a probe is as good after a restart as before.
"""

from collections.abc import Mapping
from enum import Enum, auto

import attrs

from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation, Outcome


class Phase(Enum):
    OFF = auto()
    STARTING = auto()
    RUNNING = auto()
    PAUSED = auto()
    MOVING = auto()
    """Paused for a migration: the copy that is arriving, or the one that has handed over."""
    STOPPING = auto()


@attrs.frozen(kw_only=True)
class Domain:
    name: str
    uuid: str
    phase: Phase
    resources: Mapping[str, float]
    persistent: bool = True
    busy: bool = False
    """It has a job, such as a migration. A look at a whole host does not ask."""

    @property
    def active(self) -> bool:
        return self.phase is not Phase.OFF


@attrs.frozen
class Look:
    began: float
    capacity: Mapping[str, float]
    domains: Mapping[str, Domain]


def outcome(action: Action, domain: Domain | None) -> Outcome:
    """What became of an action on one host."""
    operation = action.operation
    if domain is None:
        if operation in (Operation.POWEROFF, Operation.RESUME):
            raise ActionFailed(f"{action.host} has no domain called {action.vm}")
        return Outcome.DONE if operation is Operation.TERMINATE else Outcome.ABSENT
    if operation in (Operation.DEPLOY, Operation.RESUME):
        if domain.phase is Phase.STARTING:
            return Outcome.RUNNING
        return Outcome.DONE if domain.active else Outcome.ABSENT
    if domain.phase is Phase.STOPPING:
        return Outcome.RUNNING
    off = operation is Operation.POWEROFF and not domain.active
    return Outcome.DONE if off else Outcome.ABSENT


def migration_outcome(
    action: Action, source: Domain | Exception | None, target: Domain | Exception | None
) -> Outcome:
    """What became of a migration. An exception stands for a host that could not be asked.

    The source must have been asked first. Then a domain that left it is found on the target.
    """
    left = source if isinstance(source, Domain) else None
    arrived = target if isinstance(target, Domain) else None
    if (left and left.busy) or (arrived and arrived.phase in (Phase.MOVING, Phase.STARTING)):
        return Outcome.RUNNING
    if arrived and arrived.active:
        # The target runs a guest only once the source has stopped it for good.
        return Outcome.UNKNOWN if left and left.phase is Phase.RUNNING else Outcome.DONE
    if left and left.phase is Phase.RUNNING:
        return Outcome.ABSENT
    for host in (source, target):
        if isinstance(host, Exception):
            raise host
    if left and left.phase is Phase.MOVING:
        raise ActionFailed(f"{action.vm} was left paused on {action.source}")
    if left:
        return Outcome.ABSENT
    if arrived:
        return Outcome.DONE
    raise ActionFailed(f"neither {action.source} nor {action.host} has {action.vm}")
