"""The service's settings file."""

from enum import StrEnum
from pathlib import Path
from typing import Any

import attrs

from vmplan import values
from vmplan.cluster.tuning import Tuning
from vmplan.errors import InputError, at
from vmplan.formats.document import read_document
from vmplan.formats.scenario import PolicyName
from vmplan.formats.structure import converter, structure
from vmplan.plan.limits import Limits
from vmplan.planners.window import Window
from vmplan.stores.location import DEFAULT_LEASE, is_postgres


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


@attrs.frozen
class DriverTable:
    name: str
    settings: dict[str, Any]
    """The other keys, which only that driver can judge."""


@attrs.frozen(kw_only=True)
class ServiceSettings:
    """Each field after `log` is the argument of `Controller.open` that has its name."""

    database: str = attrs.field(repr=False)
    driver: DriverTable = attrs.field(repr=False)
    log: LogLevel = LogLevel.INFO
    policy: PolicyName = PolicyName.SPREAD
    tick: float = 1
    standby: bool = False
    lease: float = DEFAULT_LEASE
    shard: str | None = None
    limits: Limits = attrs.Factory(Limits)
    window: Window = attrs.Factory(Window)
    tuning: Tuning = attrs.Factory(Tuning)

    def __attrs_post_init__(self) -> None:
        values.number(self.tick, "tick", positive=True)
        values.number(self.lease, "lease", positive=True)
        if self.database in ("", ":memory:"):
            raise InputError("database must be a file or a URL, which the console can reach too")

    def options(self) -> dict[str, Any]:
        own = "database", "driver", "log"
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
