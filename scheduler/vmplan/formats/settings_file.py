"""The service's settings file."""

import ipaddress
from enum import StrEnum
from pathlib import Path
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.tuning import Tuning, Window
from vmplan.errors import InputError, at
from vmplan.formats.document import read_document
from vmplan.formats.scenario import PolicyName
from vmplan.formats.structure import converter, structure
from vmplan.plan.limits import Limits
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.stores.location import DEFAULT_LEASE, is_postgres
from vmplan.tenants.queues import Queue, Quota, Tree


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


@attrs.frozen
class DriverTable:
    name: str
    settings: dict[str, Any]
    """The table's other keys, which the driver checks itself."""


@attrs.frozen(kw_only=True)
class MetricsTable:
    port: int
    """Zero picks a free port."""
    address: str = "127.0.0.1"

    def __attrs_post_init__(self) -> None:
        if values.integer(self.port, "port", least=0) > 65535:
            raise InputError(f"port must be at most 65535, not {self.port}")
        try:
            ipaddress.ip_address(self.address)
        except ValueError:
            shown = values.shown(self.address)
            raise InputError(f"address must be an IP address, not {shown}") from None


@attrs.frozen(kw_only=True)
class TenancySettings:
    """Queues and quotas. None keeps those that are stored in the database."""

    queues: list[Queue] | None = None
    quotas: list[Quota] | None = None

    def __attrs_post_init__(self) -> None:
        if self.queues is not None:
            Tree(self.queues, self.quotas or ())


@attrs.frozen(kw_only=True)
class ServiceSettings(TenancySettings):
    """The fields from `policy` on, and the inherited ones, are arguments of `Controller.open`."""

    database: str = attrs.field(repr=False)
    driver: DriverTable = attrs.field(repr=False)
    log: LogLevel = LogLevel.INFO
    metrics: MetricsTable | None = None
    policy: PolicyName = PolicyName.SPREAD
    tick: float = 1
    standby: bool = False
    lease: float = DEFAULT_LEASE
    shard: str | None = None
    limits: Limits = attrs.Factory(Limits)
    window: Window = attrs.Factory(Window)
    tuning: Tuning = attrs.Factory(Tuning)
    rebalancing: Rebalancing = attrs.Factory(Rebalancing)
    headroom: int = 0
    fence_after: float | None = None

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        values.number(self.tick, "tick", positive=True)
        values.number(self.lease, "lease", positive=True)
        if self.database in ("", ":memory:"):
            raise InputError("database must be a file or a URL, which the console can reach too")

    def options(self) -> dict[str, Any]:
        """The keyword arguments for `Controller.open`."""
        own = "database", "driver", "log", "metrics"
        return {k: v for k, v in attrs.asdict(self, recurse=False).items() if k not in own}


def read_settings(path: Path) -> ServiceSettings:
    data = read_document(path)
    with at(path):
        settings = structure(data, ServiceSettings)
        with at("database"):
            if is_postgres(settings.database, settings.shard):
                return settings
    return attrs.evolve(settings, database=str(path.absolute().parent / settings.database))


def _driver_table(value: Any, _: object) -> DriverTable:
    table = converter.structure(value, dict[str, Any])
    keys = [key for key in table if key.lower() == "name"]
    if len(keys) != 1:
        raise InputError(f"the key 'name' is {'given twice' if keys else 'missing'}")
    return DriverTable(values.name(table.pop(keys[0]), "name").strip().lower(), table)


converter.register_structure_hook(DriverTable, _driver_table)
