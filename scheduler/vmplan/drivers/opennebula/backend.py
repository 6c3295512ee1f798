"""The entry point of the driver `opennebula`: `vmplan run` as oned's scheduler and plan manager."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from vmplan import fields
from vmplan.drivers.opennebula.controller.rpc import Oned
from vmplan.drivers.opennebula.controller.sender import Sender
from vmplan.drivers.opennebula.controller.spool import Spool
from vmplan.drivers.opennebula.controller.watch import OnedWatcher
from vmplan.drivers.opennebula.model.rank_conf import find_conf
from vmplan.errors import at
from vmplan.formats.structure import structure
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.controller import Controller


def _environment(name: str, default: str) -> Any:
    return attrs.Factory(lambda: os.environ.get(name) or default)


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class OpenNebulaSettings:
    spool: str
    # `Oned` checks the URL. The usual check could quote it, with a password, in its message.
    endpoint: str = attrs.field(
        default=_environment("ONE_XMLRPC", "http://localhost:2633/RPC2"), converter=str
    )
    auth: str = _environment("ONE_AUTH", "~/.one/one_auth")
    timeout: fields.PositiveFloat = 30
    interval: fields.PositiveFloat = 10
    live: bool = True


class OpenNebulaDriver:
    no_fence = (
        "oned keeps a dead host's VMs, and vmplan restarts those that are flagged there. "
        "Once the host is surely powered off, run `onevm resched` on each, or let oned's "
        "host_error hook do that"
    )

    def __init__(self, sender: Sender, interval: float) -> None:
        self._sender, self._interval = sender, interval

    async def apply(self, action: Action, /) -> Outcome:
        return await self._sender.apply(action)

    async def probe(self, action: Action, /) -> Outcome:
        return await self._sender.probe(action)

    async def watch(self, controller: Controller, /) -> None:
        await OnedWatcher(self._sender, controller, self._interval).run()


@contextlib.asynccontextmanager
async def open_driver(
    settings: Mapping[str, Any], folder: Path, /
) -> AsyncIterator[OpenNebulaDriver]:
    given = structure(settings, OpenNebulaSettings)
    with at("endpoint"):
        oned = Oned(given.endpoint, folder / os.path.expanduser(given.auth), given.timeout)
    sender = Sender(oned, Spool(folder / given.spool), find_conf(), live=given.live)
    try:
        yield OpenNebulaDriver(sender, given.interval)
    finally:
        await sender.aclose()
