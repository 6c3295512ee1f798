"""Domains as they were seen on hosts, and what that says of an action.

Nothing here remembers what was sent. So a probe is as good after a restart as before.
"""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

import attrs

from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.images import Volume
from vmplan.drivers.libvirt.storage import Part, Pool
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


class Extra(StrEnum):
    """State that a daemon keeps beside a definition, and that no migration takes along."""

    SAVE = "managed save"
    SNAPSHOTS = "snapshots"
    CHECKPOINTS = "checkpoints"


@attrs.frozen(kw_only=True)
class Domain:
    name: str
    uuid: str
    phase: Phase
    destroyed: bool = False
    """It is off, and did not shut down."""
    busy: bool = False
    """It has a job, such as a migration. Only the probe of a migration asks."""

    # The rest is known only from a `Look`.
    resources: Mapping[str, float] = attrs.Factory(dict)
    persistent: bool = True
    autostart: bool = False
    extras: tuple[str, ...] = ()
    definition: Definition | None = None
    """The one that its next start would use."""
    fault: str = ""
    """Why there is no definition."""
    live_parts: tuple[Part, ...] = ()
    """What it runs with. That includes hot-plugged disks, and backing files."""
    plugged: tuple[str, ...] = attrs.field(default=(), repr=False)
    """The XML of the devices that it runs with, and that its definition lacks."""
    backing: Mapping[str, str] = attrs.Factory(dict)
    """The next file under each of its images, where libvirt can tell; see `images.links`."""

    @property
    def active(self) -> bool:
        return self.phase is not Phase.OFF


@attrs.frozen
class Look:
    began: float
    capacity: Mapping[str, float]
    domains: Mapping[str, Domain]
    pools: tuple[Pool, ...] = ()
    volumes: Mapping[str, Volume | None] = attrs.Factory(dict)
    """By each location that was asked about. None where libvirt cannot tell."""
    connection: str = ""
    """It changes when the daemon or the service restarts."""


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
