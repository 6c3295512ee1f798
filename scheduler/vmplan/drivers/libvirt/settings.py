"""The libvirt driver's settings, which are validated on construction."""

import posixpath
from collections.abc import Mapping, Sequence
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.resources import checked
from vmplan.cluster.rules.globs import glob
from vmplan.drivers.fence_agent import AgentSettings
from vmplan.drivers.libvirt.cells import Cell, CellSettings, cells_of, check_cells
from vmplan.errors import InputError, at
from vmplan.formats.entries import check_known
from vmplan.plan.action import DEFAULT_CLUSTER


class MigrationFlag(StrEnum):
    """Each stands for libvirt's `VIR_MIGRATE_` flag of the same name."""

    AUTO_CONVERGE = "auto_converge"
    COMPRESSED = "compressed"
    NON_SHARED_DISK = "non_shared_disk"
    """Accepted but ignored: `copy_disks` selects the domains whose disks are copied."""
    TLS = "tls"
    TUNNELLED = "tunnelled"


@attrs.frozen(kw_only=True)
class HostSettings:
    """One entry of the libvirt driver's `hosts`."""

    id: str
    """The host's name in vmplan."""
    uri: str = attrs.field(repr=False)
    """The libvirt URI by which vmplan reaches the host."""
    peer_uri: str | None = attrs.field(default=None, repr=False)
    """How the other hosts' daemons reach this one, if not by `uri`."""
    migrate_uri: str | None = None
    """Where the host receives a guest's memory, such as `tcp://10.0.1.2`. By default, its name."""
    shared: list[str] = attrs.Factory(list)
    """Paths that this host shares with the other hosts that list them."""
    cluster: str = DEFAULT_CLUSTER
    """The host's cluster."""
    labels: dict[str, str] = attrs.Factory(dict)
    """The host's labels, as on `Host`."""
    resources: dict[str, float] = attrs.Factory(dict)
    """These add to, or override, the capacity that the host reports."""
    overcommit: dict[str, float] = attrs.Factory(dict)
    """The factor by which each resource may be overcommitted, as on `Host`."""
    occupied: dict[str, float] = attrs.Factory(dict)
    """The resources that the host keeps for itself, as on `Host`."""
    cells: list[CellSettings] | None = None
    """The host's NUMA cells. By default, one for each node that has both CPUs and memory."""
    devices: list[str] | None = None
    """The resources that come in whole units, as on `Host`."""

    def __attrs_post_init__(self) -> None:
        for key in ("uri", "peer_uri", "migrate_uri"):
            uri = getattr(self, key)
            if uri is not None and not (":" in uri and uri.isprintable()):
                raise InputError(f"{key} must be a URI, with its scheme")
        _check_paths(self.shared)
        least = {"cpu": 1, "memory": 1}
        self.host(least)  # `Host` validates the remaining fields.
        self.host(least, cells_of((), self.cells))
        check_cells(self.cells or ())
        for index, cell in enumerate(self.cells or ()):
            checked(cell.resources, f"cells[{index}].resources")

    def host(self, capacity: Mapping[str, float], cells: Sequence[Cell] = ()) -> Host:
        """The `Host` for these settings, given the capacity and cells that a poll found."""
        resources = {**capacity, **self.resources}
        # What the host keeps for itself is kept in every cell, or a bound VM could fill one.
        left = {
            name: max(amount - self.occupied.get(name, 0) / (self.overcommit.get(name) or 1), 0)
            for name, amount in resources.items()
        }
        amounts = [cell.amounts(left) for cell in cells]
        for found, cell, given in zip(amounts, cells, self.cells or (), strict=False):
            found |= {name: amount if cell.cpus else 0 for name, amount in given.resources.items()}
        return Host(
            self.id,
            resources,
            cells=amounts,
            devices=self.devices,
            cluster=self.cluster,
            labels=self.labels,
            overcommit=self.overcommit,
            occupied=self.occupied,
        )


@attrs.frozen(kw_only=True)
class LibvirtSettings:
    """The `[driver]` table for `name = "libvirt"`.

    `domains` and `archive` are relative to the folder of the settings file.
    """

    hosts: list[HostSettings]
    """The hosts. There must be at least one, and no two may have the same `id` or `uri`."""
    domains: str = "domains"
    """The folder that has each new VM's definition, as `ID.xml`."""
    archive: str | None = None
    """The folder where definitions are kept: by default `archive`, in systemd's
    `StateDirectory` if there is one. Changing it needs a restart."""
    shared: list[str] = attrs.Factory(list)
    """The absolute paths of folders, files and devices that all hosts share."""
    copy_disks: list[str] = attrs.Factory(list)
    """Patterns, such as `web-*`, of the domains whose local disks a live migration copies."""
    exclude: list[str] = attrs.Factory(list)
    """Patterns of the domains that vmplan never starts, stops or moves."""
    interval: float = 5
    """The most seconds from the end of one poll of a host to the start of the next."""
    timeout: float = 10
    """Seconds without an answer to a query after which a host counts as unreachable."""
    shutdown_timeout: float = 60
    """Seconds that a guest has to shut down before it is forced off. Zero forces it at once."""
    guest_timeout: float = 120
    """Seconds that a guest has to reboot, or to give up vCPUs or memory, before that fails."""
    migration_bandwidth: int | None = None
    """The most MiB/s for one migration. By default, vmplan sets no limit."""
    migration_flags: list[MigrationFlag] = attrs.Factory(list)
    """The flags that are added to every live migration."""
    fence: dict[str, AgentSettings] = attrs.Factory(dict)
    """The fence agent of each host, by the host's `id`."""

    def __attrs_post_init__(self) -> None:
        values.number(self.interval, "interval", positive=True)
        values.number(self.timeout, "timeout", positive=True)
        values.number(self.shutdown_timeout, "shutdown_timeout")
        values.number(self.guest_timeout, "guest_timeout", positive=True)
        if self.migration_bandwidth is not None:
            values.integer(self.migration_bandwidth, "migration_bandwidth", least=1)
        _check_paths(self.shared)
        for key in ("copy_disks", "exclude"):
            for index, pattern in enumerate(getattr(self, key)):
                with at(f"{key}[{index}]"):
                    glob(pattern)
        if self.copy_disks and MigrationFlag.TUNNELLED in self.migration_flags:
            raise InputError("copy_disks: libvirt cannot copy disks in a tunnelled migration")
        if not self.hosts:
            raise InputError("hosts: there must be at least one")
        for key in ("id", "uri"):
            first: dict[str, int] = {}
            for index, host in enumerate(self.hosts):
                if (other := first.setdefault(getattr(host, key), index)) != index:
                    raise InputError(f"hosts[{index}] has the same {key} as hosts[{other}]")
        with at("fence"):
            for name in self.fence:
                check_known("host", name, [host.id for host in self.hosts])

    def copies_disks(self, domain: str) -> bool:
        """Whether a domain's name matches `copy_disks`."""
        return any(glob(pattern).matches(domain) for pattern in self.copy_disks)

    def excludes(self, domain: str) -> bool:
        """Whether a domain's name matches `exclude`."""
        return any(glob(pattern).matches(domain) for pattern in self.exclude)


def _check_paths(shared: list[str]) -> None:
    for index, path in enumerate(shared):
        if not posixpath.isabs(path):
            raise InputError(f"shared[{index}] must be an absolute path, not {values.shown(path)}")
