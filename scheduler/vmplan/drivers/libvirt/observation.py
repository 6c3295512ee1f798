"""What a poll observes: a host's capacity, storage and domains, as plain data."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

import attrs

from vmplan.drivers.libvirt.cells import Cell
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.images import Volume
from vmplan.drivers.libvirt.storage import Part, StoragePool


class Phase(Enum):
    OFF = auto()
    STARTING = auto()
    RUNNING = auto()
    PAUSED = auto()
    MOVING = auto()
    """Paused for a migration: either the incoming copy, or the source after the switchover."""
    STOPPING = auto()


class Extra(StrEnum):
    """State that a daemon keeps beside a definition, and that no migration carries along."""

    SAVE = "managed save"
    SNAPSHOTS = "snapshots"
    CHECKPOINTS = "checkpoints"


class RebootStage(StrEnum):
    """How far a reboot has come, as noted on the running domain."""

    ASKED = "asked"
    DONE = "done"
    FAILED = "failed"


@attrs.frozen(kw_only=True)
class DomainJob:
    """A long operation on a running domain, such as a migration or a backup."""

    migration: bool
    """It is a migration off this host."""
    total: int = 0
    """The bytes of memory and disks to copy. Zero until the copying begins."""
    remaining: int = 0
    passes: int = 0
    """The passes over the memory so far. Each copies what the guest changed during the last."""

    @property
    def progress(self) -> str:
        if not self.total:
            return "preparing"
        percent = max(0, self.total - self.remaining) * 100 // self.total
        mebibytes = self.total / 2**20
        size = f"{mebibytes:.0f} MiB" if mebibytes < 1024 else f"{round(mebibytes / 1024, 1):g} GiB"
        return f"{percent}% of {size} copied" + (f", pass {self.passes}" if self.passes > 1 else "")


@attrs.frozen(kw_only=True)
class Domain:
    name: str
    uuid: str
    phase: Phase
    destroyed: bool = False
    """The domain was forced off, rather than shut down."""
    crash: str = ""
    """How it crashed, if it did. A guest that is preserved after a crash is PAUSED."""
    why_paused: str = ""
    """Empty unless it is PAUSED or MOVING."""
    job: DomainJob | None = None
    """Only `reading.find_with_job` sets this."""

    # Only `reading.host_info` sets the remaining fields.
    resources: Mapping[str, float] = attrs.Factory(dict)
    live_size: Mapping[str, float] | None = None
    """The size of the running guest alone."""
    cells: tuple[int, ...] = ()
    """The host's cells that it is bound to: as it runs, or else as it would start."""
    may_rebind: bool = False
    """Its pins say no more than `VM(cells=)` does."""
    persistent: bool = True
    autostart: bool = False
    extras: tuple[str, ...] = ()
    definition: Definition | None = None
    """The persistent definition, which the next start would use."""
    fault: str = ""
    """Why `definition` is missing."""
    live_parts: tuple[Part, ...] = ()
    """What the running domain uses, including hot-plugged disks and backing files."""
    plugged: tuple[str, ...] = attrs.field(default=(), repr=False)
    """The XML of hot-plugged devices, which the definition lacks."""
    backing: Mapping[str, str] = attrs.Factory(dict)
    """Each image's backing file, where libvirt can tell. See `images.backing_links`."""

    @property
    def active(self) -> bool:
        return self.phase is not Phase.OFF

    @property
    def migrating(self) -> bool:
        return self.job is not None and self.job.migration


@attrs.frozen
class Identity:
    """What tells daemons apart. Two that differ in none of it may still be clones."""

    host_uuid: str
    domains: Mapping[str, tuple[str, int]]
    """By name, each domain's UUID and ID. The ID of one that is off is negative."""

    def runs(self, name: str) -> bool:
        return name in self.domains and self.domains[name][1] >= 0


@attrs.frozen
class HostInfo:
    """The result of one poll of a host."""

    began: float
    capacity: Mapping[str, float]
    domains: Mapping[str, Domain]
    pools: tuple[StoragePool, ...] = ()
    volumes: Mapping[str, Volume | None] = attrs.Factory(dict)
    """For each location that was looked up. None where libvirt cannot tell."""
    connection: str = ""
    """An ID that changes when the daemon or the service restarts."""
    cells: tuple[Cell, ...] = ()
