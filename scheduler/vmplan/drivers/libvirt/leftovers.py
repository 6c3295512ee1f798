"""Removes stopped copies of a VM from other hosts, such as a host that returns after a fence.

Such a leftover could be started beside the VM, or be mistaken for it later. So it is archived and
undefined, once it is certain which copy is the VM. Its disks, NVRAM and TPM stay. A leftover that
cannot be removed safely is named in an alert.
"""

import logging
from collections.abc import Mapping

from vmplan.drivers.backend import has_action_in_flight
from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.archive import digest
from vmplan.drivers.libvirt.binding import same_but_for_binding
from vmplan.drivers.libvirt.client import HostError
from vmplan.drivers.libvirt.context import DriverContext
from vmplan.drivers.libvirt.inventory import KnownState
from vmplan.drivers.libvirt.observation import Domain, Phase
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")


class Leftovers:
    def __init__(self, context: DriverContext, controller: Controller, known: KnownState) -> None:
        self._context, self._controller, self._known = context, controller, known

    async def clear(self, copies: Mapping[str, Domain]) -> list[str]:
        """Remove the leftovers among one UUID's copies. Returns a warning for each that stays."""
        vm_hosts = self._known.vm_hosts
        home = next((h for h, copy in copies.items() if vm_hosts.get(copy.name) == h), None)
        if home is None:
            return []
        name, warnings = copies[home].name, []
        for host, copy in copies.items():
            if host == home or copy.active or has_action_in_flight(self._controller, name):
                continue
            try:
                why = await self._remove(name, home, host, copy)
            except (HostError, InputError) as error:
                why = str(error)
            if why:
                warnings.append(f"{name} is on {home}, and {host} has a stopped copy: {why}")
        return warnings

    async def _remove(self, name: str, home: str, host: str, copy: Domain) -> str:
        """Remove one leftover if that is safe. Returns why it stays, if that deserves an alert."""
        context, controller, known = self._context, self._controller, self._known
        client, stored = context.clients[host], known.stored.get(name)
        own = await context.clients[home].query(reading.find, name, copy.uuid)
        if own is None or stored is None or (stored.host, stored.uuid) != (home, copy.uuid):
            return ""
        if await client.query(reading.find, copy.name, copy.uuid) is None:
            return ""  # It was removed after the poll that showed it.
        if own.phase is not Phase.RUNNING and host not in stored.left:
            return "start the right one, or `virsh undefine --keep-nvram --keep-tpm` the other"
        if copy.autostart:
            await client.query(calls.set_autostart, copy.name, False)
            log.warning("%s is on %s; its autostart on %s is off now", name, home, host)
        if host in known.decommissioned or copy.name != name:
            return ""  # A decommissioned host is left alone. The inventory reports a renamed copy.
        if copy.extras:
            return f"it stays for its {copy.extras[0]}, which undefining it there would discard"
        xml, _ = await client.query(reading.export, copy)
        folder = await run_in_thread(context.archive.save, name, xml)
        if digest(xml) != stored.left.get(host) and not same_but_for_binding(xml, stored.xml):
            text = (
                f"{host} had changes to the definition of {name} that it lacks on {home}:"
                f" compare {folder / 'domain.xml'}"
            )
            await run_in_thread(context.archive.add_alert, folder, text)
        # Save the VM's own definition again, so that its folder remains the newest.
        await run_in_thread(context.archive.save, name, stored.xml)
        # No action on the VM may come between this check and the end of the call.
        at_home = controller.vm(name) is not None and controller.explain(name).host == home
        if has_action_in_flight(controller, name) or not at_home:
            return ""
        context.clearing.add(name)
        try:
            await client.query(calls.undefine_leftover, name, copy.uuid)
        finally:
            context.clearing.discard(name)
        log.warning("the leftover of %s on %s is undefined, and kept in %s", name, host, folder)
        return ""
