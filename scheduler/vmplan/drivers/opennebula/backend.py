"""The entry point of the driver `opennebula`: `vmplan run` as oned's scheduler and plan manager."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from pathlib import Path
from typing import Any, Self

import attrs

from vmplan import fields
from vmplan.drivers.opennebula.controller.rpc import Oned
from vmplan.drivers.opennebula.controller.sender import Sender
from vmplan.drivers.opennebula.controller.spool import RequestSpool
from vmplan.drivers.opennebula.controller.watch import OnedWatcher
from vmplan.drivers.opennebula.model.rank_conf import find_conf
from vmplan.drivers.reloading import DriverChange, InUse, Polling, refuse_during
from vmplan.errors import at
from vmplan.formats.structure import structure
from vmplan.runtime.controller import Controller


def _environment(name: str, default: str) -> Any:
    return attrs.Factory(lambda: os.environ.get(name) or default)


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class OpenNebulaSettings:
    """The `[driver]` table for `name = "opennebula"`.

    `spool` and `auth` are relative to the folder of the settings file.
    """

    spool: str
    """The folder that was given to `vmplan opennebula relay`. Changing it needs a restart."""
    # `Oned` checks the URL. The usual check could quote it, with a password, in its message.
    endpoint: str = attrs.field(
        default=_environment("ONE_XMLRPC", "http://localhost:2633/RPC2"), converter=str
    )
    """oned's XML-RPC URL. By default `$ONE_XMLRPC`, or else `http://localhost:2633/RPC2`."""
    auth: str = _environment("ONE_AUTH", "~/.one/one_auth")
    """The file with `USER:PASSWORD`. By default `$ONE_AUTH`, or else `~/.one/one_auth`."""
    timeout: fields.PositiveFloat = 30
    """Seconds that one call to oned may take."""
    interval: fields.PositiveFloat = 10
    """Seconds between two polls of all hosts and VMs."""
    live: bool = True
    """Whether running VMs are migrated live. Otherwise they are saved and restored."""


class OpenNebulaDriver(Sender):
    no_fence = (
        "oned keeps a dead host's VMs, and vmplan restarts those that are flagged there. "
        "Once the host is surely powered off, run `onevm resched` on each, or let oned's "
        "host_error hook do that"
    )
    no_early_resize = "a pending VM has the size that oned gives it; use `onevm resize`"
    no_set = "each poll takes them from oned; use `onevm update`, or a VM group"

    def __init__(self, settings: OpenNebulaSettings, folder: Path) -> None:
        auth = folder / os.path.expanduser(settings.auth)
        with at("endpoint"):
            oned = Oned(settings.endpoint, auth, settings.timeout)
        super().__init__(
            oned, RequestSpool(folder / settings.spool), find_conf(), live=settings.live
        )
        self._interval = settings.interval
        self._polling = Polling()

    @property
    def fixed_settings(self) -> Mapping[str, object]:
        return {"spool": self.spool.folder}

    @asynccontextmanager
    async def reloading(self, fresh: Self) -> AsyncIterator[DriverChange]:
        def check(in_use: InUse) -> None:
            if fresh.oned.endpoint != self.oned.endpoint:
                # In another cloud, the same numbers are other VMs.
                refuse_during(in_use.actions(), "endpoint cannot change")

        def apply() -> None:
            self.oned.take_settings(fresh.oned)
            self.live, self._interval = fresh.live, fresh._interval
            self.offers.conf = fresh.offers.conf

        async with self._polling.stopped():
            yield DriverChange(apply, check)

    async def watch(self, controller: Controller, /) -> None:
        await self._polling.run(lambda: OnedWatcher(self, controller, self._interval).run())


def open_driver(settings: Mapping[str, Any], folder: Path) -> AbstractAsyncContextManager[Sender]:
    return aclosing(OpenNebulaDriver(structure(settings, OpenNebulaSettings), folder))
