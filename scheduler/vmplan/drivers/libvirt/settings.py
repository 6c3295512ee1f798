"""The libvirt driver's settings. A `Settings` that exists is valid."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.errors import InputError
from vmplan.plan.action import DEFAULT_CLUSTER


class MigrationFlag(StrEnum):
    """Each is libvirt's `VIR_MIGRATE_` flag of that name."""

    AUTO_CONVERGE = "auto_converge"
    COMPRESSED = "compressed"
    NON_SHARED_DISK = "non_shared_disk"
    TLS = "tls"
    TUNNELLED = "tunnelled"


@attrs.frozen(kw_only=True)
class HostSettings:
    id: str
    uri: str = attrs.field(repr=False)
    peer_uri: str | None = attrs.field(default=None, repr=False)
    """How the other hosts' daemons reach this one, if not by `uri`."""
    migrate_uri: str | None = None
    cluster: str = DEFAULT_CLUSTER
    labels: dict[str, str] = attrs.Factory(dict)
    resources: dict[str, float] = attrs.Factory(dict)
    """These add to, or take the place of, what the host says of itself."""
    overcommit: dict[str, float] = attrs.Factory(dict)
    occupied: dict[str, float] = attrs.Factory(dict)

    def __attrs_post_init__(self) -> None:
        for key in ("uri", "peer_uri", "migrate_uri"):
            uri = getattr(self, key)
            if uri is not None and not (":" in uri and uri.isprintable()):
                raise InputError(f"{key} must be a URI, with its scheme")
        self.host({"cpu": 1, "memory": 1})

    def host(self, capacity: Mapping[str, float]) -> Host:
        return Host(
            self.id,
            {**capacity, **self.resources},
            cluster=self.cluster,
            labels=self.labels,
            overcommit=self.overcommit,
            occupied=self.occupied,
        )


@attrs.frozen(kw_only=True)
class Settings:
    hosts: list[HostSettings]
    domains: str = "domains"
    interval: float = 5
    timeout: float = 10
    shutdown_timeout: float = 60
    migration_bandwidth: int | None = None
    migration_flags: list[MigrationFlag] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        values.number(self.interval, "interval", positive=True)
        values.number(self.timeout, "timeout", positive=True)
        values.number(self.shutdown_timeout, "shutdown_timeout")
        if self.migration_bandwidth is not None:
            values.integer(self.migration_bandwidth, "migration_bandwidth", least=1)
        if not self.hosts:
            raise InputError("hosts: there must be at least one")
        for key in ("id", "uri"):
            first: dict[str, int] = {}
            for index, host in enumerate(self.hosts):
                if (other := first.setdefault(getattr(host, key), index)) != index:
                    raise InputError(f"hosts[{index}] has the same {key} as hosts[{other}]")
