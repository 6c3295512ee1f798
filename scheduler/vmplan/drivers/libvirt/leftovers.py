"""Stopped copies of a VM on other hosts than its own, as on a host that comes back after a fence.

One could start beside the VM, or later pass for it. So it is archived and undefined, once it is
certain which copy is the VM. Its disks, NVRAM and TPM stay. Any other is shown in an alert.
"""

import asyncio
import logging
from collections.abc import Mapping

from vmplan.drivers.libvirt import calls
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.census import Books
from vmplan.drivers.libvirt.link import HostError, Link
from vmplan.drivers.libvirt.sightings import Domain, Phase
from vmplan.drivers.libvirt.site import Site
from vmplan.drivers.libvirt.stored import Stored
from vmplan.drivers.threads import detached
from vmplan.errors import InputError

log = logging.getLogger("vmplan")


async def clear(site: Site, groups: list[dict[str, Domain]], books: Books) -> list[str]:
    """Takes the copies of each UUID, by host. Returns a warning for each leftover that stays."""
    warnings = await asyncio.gather(*(_clear_group(site, copies, books) for copies in groups))
    return [warning for group in warnings for warning in group]


async def _clear_group(site: Site, copies: Mapping[str, Domain], books: Books) -> list[str]:
    home = next((h for h, copy in copies.items() if books.homes.get(copy.name) == h), None)
    if home is None:
        return []
    name, warnings = copies[home].name, []
    for host, copy in copies.items():
        if host == home or copy.active or site.acts_on(name):
            continue
        try:
            why = await _clear(site, name, site.links[home], site.links[host], copy, books)
        except (HostError, InputError) as error:
            why = str(error)
        if why:
            warnings.append(f"{name} is on {home}, and {host} has a stopped copy: {why}")
    return warnings


async def _clear(site: Site, name: str, home: Link, link: Link, copy: Domain, books: Books) -> str:
    """Returns why the copy stays, unless that is no cause for an alert."""
    own, stored = await home.ask(calls.find, name, copy.uuid), books.stored.get(name)
    if own is None or stored is None or (stored.host, stored.uuid) != (home.id, copy.uuid):
        return ""
    if await link.ask(calls.find, copy.name, copy.uuid) is None:
        return ""  # The look that showed it is older than its removal.
    if own.phase is not Phase.RUNNING and link.id not in stored.left:
        return "start the right one, or `virsh undefine --keep-nvram --keep-tpm` the other"
    if copy.autostart:
        await link.ask(calls.set_autostart, copy.name, False)
        log.warning("%s is on %s; its autostart on %s is off now", name, home.id, link.id)
    if link.id in books.decommissioned or copy.name != name:
        return ""  # The first is not ours to clear, and the census shows the second.
    if copy.extras:
        return f"it stays for its {copy.extras[0]}, which undefining it there would discard"
    xml, _ = await link.ask(calls.export, copy)
    folder = await detached(lambda: site.archive.keep(name, xml))
    if _is_news(xml, link.id, stored):
        text = (
            f"{link.id} had changes to the definition of {name} that it lacks on {home.id}:"
            f" compare {folder / 'domain.xml'}"
        )
        await detached(lambda: site.archive.add_alert(folder, text))
    await detached(lambda: site.archive.keep(name, stored.xml))  # The VM's stays the newest.
    # No action on the VM may come between this check and the end of the call.
    if site.acts_on(name) or site.home_of(name) != home.id:
        return ""
    site.clearing.add(name)
    try:
        await link.ask(calls.undefine_leftover, name, copy.uuid)
    finally:
        site.clearing.discard(name)
    log.warning("the leftover of %s on %s is undefined, and kept in %s", name, link.id, folder)
    return ""


def _is_news(xml: str, host: str, stored: Stored) -> bool:
    return xml != stored.xml and digest(xml) != stored.left.get(host)
