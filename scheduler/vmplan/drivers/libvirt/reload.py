"""The hosts that a reload adds, removes and changes.

A host that keeps its `uri` keeps its connection, and all that was seen on it. A wrong new `uri`
would make a host's VMs seem gone, or get a healthy host fenced. So it must show those VMs first.
A new `uri` must not reach the daemon of another host.
"""

import asyncio

from vmplan import values
from vmplan.drivers.libvirt.aliases import find_alias
from vmplan.drivers.libvirt.client import HostClient
from vmplan.drivers.libvirt.context import DriverContext
from vmplan.drivers.reloading import InUse, refuse_during
from vmplan.errors import Conflict


class HostChanges:
    def __init__(self, running: DriverContext, fresh: DriverContext) -> None:
        self._running, self._fresh = running, fresh
        old, new = running.clients, fresh.clients
        self.removed = [host for host in old if host not in new]
        self._kept = {h for h in new if h in old and old[h].settings.uri == new[h].settings.uri}
        self._new_uri = [new[host] for host in new if host in old and host not in self._kept]
        self._new_cells = [
            new[h] for h in self._kept if old[h].settings.cells != new[h].settings.cells
        ]
        """The kept hosts whose `cells` changed. Their last poll has the old cells."""
        self._clients = {host: (old if host in self._kept else new)[host] for host in new}
        self._aliases: list[str] = []

    async def prepare(self) -> None:
        """Ask the new and changed hosts for all that `check` and `apply` need."""
        for client in self._fresh.clients.values():
            client.check_alias = None  # Nothing is set aside for a reload that may be refused.
        new = [client for host, client in self._clients.items() if host not in self._kept]
        polls = [client.poll() for client in [*self._new_uri, *self._new_cells]]
        if self._running.controller is not None:  # A standby changes nothing on a host.
            polls += map(self._note_alias, new)
        await asyncio.gather(*polls)

    async def _note_alias(self, client: HostClient) -> None:
        """An alias that cannot be proven now is set aside later, by `Aliases`."""
        if other := await find_alias(client, self._clients.values()):
            self._aliases.append(f"{client.id} reaches the same libvirt daemon as {other.id}")

    def check(self, in_use: InUse) -> None:
        if self._aliases:
            raise Conflict(f"the uri of {self._aliases[0]}; correct it, or keep only one of them")
        for client in self._new_uri:
            refused = f"the uri of {client.id} cannot change"
            refuse_during(in_use.sent(client.id), refused)
            if why := _why_wrong_uri(client, in_use.vms(client.id)):
                raise Conflict(f"{refused}, since {why}")

    def apply(self) -> None:
        running, fresh = self._running, self._fresh
        old, new = running.clients, fresh.clients
        for host in self._kept:
            old[host].settings, old[host].timeout = new[host].settings, new[host].timeout
        for client in self._new_cells:
            old[client.id].last = client.last or old[client.id].last
        # The fresh driver gets the clients that are of no more use, and closes them.
        fresh.clients = {host: old[host] for host in old if host not in self._kept}
        running.clients = self._clients
        running.aliases.guard(running.clients)
        running.settings = fresh.settings
        if running.controller is None:  # A standby's polls would be stale when it takes over.
            for client in running.clients.values():
                client.last = client.poll_error = None


def _why_wrong_uri(client: HostClient, vms: list[str]) -> str:
    """Why a client that has just polled may not reach the host that has these VMs."""
    if client.last is None:
        return f"it has VMs, and the new one fails: {client.poll_error}" if vms else ""
    absent = [vm for vm in vms if vm not in client.last.domains]
    return f"the new one does not show {values.some(absent)}" if absent else ""
