"""Keeps a domain from running on two hosts, since two copies would ruin a shared disk.

libvirt makes no such check. A host that answers is trusted, unless a call to start the domain is
still open there. A host that does not answer is assumed, until it is fenced, to run whatever it ran
when last seen, and whatever it was told to start since. It blocks no other domain.

A second copy that was started by hand, or by autostart, is paused once a poll shows it.
"""

import math
from collections.abc import Callable, Collection, Mapping

import anyio

from vmplan import values
from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.client import HostClient, HostError
from vmplan.drivers.libvirt.inventory import KnownState
from vmplan.drivers.libvirt.observation import Domain, Phase

_MAX_WAIT = 2.0
"""Seconds without an answer after which a host's last poll is used instead."""
_HINT = "`virsh destroy` cuts the power of"


async def conflict(
    client: HostClient, name: str, uuid: str, fenced: Callable[[str], bool]
) -> str | None:
    """Why this host runs, or may run, a domain with this name or UUID. None if it does not."""

    def same(other_name: str, other_uuid: str) -> bool:
        return name == other_name or uuid == other_uuid

    starts = [start for other, start in client.started.items() if same(other, start.uuid)]
    if any(start.returned_at == math.inf for start in starts) and not fenced(client.id):
        return f"{client.id} is still starting it"
    domains = client.last.domains.values() if client.last else ()
    ran = any(domain.active and same(domain.name, domain.uuid) for domain in domains)
    suspect = (ran or bool(starts)) and not fenced(client.id)
    # Wait the full timeout if the host may have the domain, or has never been polled.
    untried = client.last is None and client.poll_error is None
    wait = None if suspect or untried else _MAX_WAIT - client.oldest_wait()
    if wait is not None and (wait <= 0 or (client.poll_error and client.oldest_wait())):
        return None
    try:
        with anyio.move_on_after(wait):
            domain = await client.query(reading.find, name, uuid)
            if domain is not None and domain.active:
                alias = "" if domain.name == name else f", under the name {domain.name}"
                return f"it already runs on {client.id}{alias}"
    except HostError as error:
        if suspect:
            return f"it may still run on {client.id}; fence that host if it is off ({error})"
    return None


def autostart_alerts(known: KnownState, down: Collection[str]) -> list[str]:
    """A warning for each fenced host that will start, as it boots, a VM that is elsewhere now.

    libvirt starts such a guest before vmplan can connect, so only the operator can prevent it.
    """
    alerts = []
    for host in sorted(set(known.fenced).intersection(down)):
        left = [vm for vm, s in known.stored.items() if s and s.autostart and host in s.left]
        if left:
            names = values.some(sorted(left))
            alerts.append(
                f"when {host} boots, its autostart runs a second copy of {names}; "
                f"keep {host} off the shared storage until vmplan has reached it"
            )
    return alerts


async def pause_duplicates(
    copies: Mapping[str, Domain], vm_hosts: Mapping[str, str], clients: Mapping[str, HostClient]
) -> str:
    """Pause any copy of a domain that runs besides the known copy. Returns a warning.

    `copies` has one UUID's domains by host, and `vm_hosts` has each known VM's host.
    """
    copies = {h: d for h, d in copies.items() if d.active and d.phase is not Phase.MOVING}
    if len(copies) < 2:
        return ""
    homes = [host for host, domain in copies.items() if vm_hosts.get(domain.name) == host]
    home = homes[0] if len(homes) == 1 else next(iter(copies))
    name, uuid = copies[home].name, copies[home].uuid
    warnings = []
    for host in sorted(copies.keys() - {home}):
        # Polls are not simultaneous, so a migrating domain can show as running on both hosts.
        # It really runs twice only if it runs at home both before and after it is seen here.
        try:
            first, stray, again = [
                await clients[each].query(reading.find, name, uuid) for each in (home, host, home)
            ]
            if not (first and again and first.phase is again.phase is Phase.RUNNING):
                continue
            if stray is None or stray.phase not in (Phase.RUNNING, Phase.PAUSED):
                continue
            if len(homes) != 1:
                warnings.append(f"{name} runs on both {home} and {host}; {_HINT} one copy")
                continue
            if stray.phase is Phase.RUNNING:
                await clients[host].query(calls.pause_duplicate, stray.name)
        except HostError as error:
            warnings.append(f"{name} may run on both {home} and {host}: {error}")
        else:
            warnings.append(f"{name} runs on {home}, so its copy on {host} is paused; {_HINT} it")
    return "; ".join(warnings)
