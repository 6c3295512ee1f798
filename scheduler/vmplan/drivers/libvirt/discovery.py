"""Keeps the controller's inventory, and its facts about each domain, in sync with the hosts.

Each host is polled by its own task, and each sync uses every host's latest result, so a hung host
delays no other.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

import anyio
import attrs

from vmplan.cluster.facts import Facts
from vmplan.cluster.host import Host
from vmplan.cluster.record import VMState
from vmplan.cluster.vm import VM
from vmplan.drivers.alerts import AlertCache
from vmplan.drivers.libvirt import split_brain
from vmplan.drivers.libvirt.aliases import Alias
from vmplan.drivers.libvirt.archive import autostart_mark
from vmplan.drivers.libvirt.client import HostClient
from vmplan.drivers.libvirt.context import DriverContext
from vmplan.drivers.libvirt.inventory import DomainInventory, KnownState
from vmplan.drivers.libvirt.leftovers import Leftovers
from vmplan.drivers.libvirt.missing import MissingDomains
from vmplan.drivers.libvirt.mobility import Mobility
from vmplan.drivers.libvirt.observation import HostInfo
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_STARTUP_WAIT = 2.0
"""Seconds that the first sync waits for all hosts, so that a restart marks none unreachable."""
_MIN_PAUSE = 0.5
"""The fewest seconds between two polls of a host, and between two syncs."""
_YIELD_EVERY = 100
"""Yield to the event loop after this many domains."""


class Discovery:
    def __init__(self, context: DriverContext, controller: Controller) -> None:
        self._context = context
        self._clients = context.clients
        self._controller = controller
        self._settings = context.settings
        self._changed = asyncio.Event()
        self._synced = asyncio.Event()
        self._to_clear: asyncio.Queue[tuple[DomainInventory, KnownState]] = asyncio.Queue(1)
        """The latest inventory whose leftovers have not been cleared yet."""
        self._missing = MissingDomains()
        self._alerts = AlertCache(controller)

    async def run(self) -> None:
        """Poll and sync until cancelled. A reload cancels this, and calls it again."""
        self._clients, self._settings = self._context.clients, self._context.settings
        self._to_clear = asyncio.Queue(1)
        async with anyio.create_task_group() as tasks:
            for client in self._clients.values():
                tasks.start_soon(self._keep_polling, client, name=f"vmplan polls {client.id}")
            tasks.start_soon(self._keep_archiving, name="vmplan archives definitions")
            tasks.start_soon(self._keep_clearing, name="vmplan clears leftovers")
            with anyio.move_on_after(_STARTUP_WAIT):
                while not all(each.last or each.poll_error for each in self._clients.values()):
                    await self._changed.wait()
                    self._changed.clear()
            while True:
                self._changed.clear()
                await self._sync()
                self._synced.set()
                await self._pause(self._changed)

    async def _pause(self, wake: asyncio.Event) -> None:
        with anyio.move_on_after(self._settings.interval):
            await anyio.sleep(_MIN_PAUSE)
            await wake.wait()

    async def _keep_polling(self, client: HostClient) -> None:
        while True:
            poll_error, last = client.poll_error, client.last
            client.changed.clear()
            await client.poll()
            if (poll_error, last is None) != (client.poll_error, client.last is None):
                self._changed.set()
                if client.poll_error:
                    log.warning("cannot reach %s", client.poll_error)
                else:
                    log.info("connected to %s", client.id)
            elif last and (new := client.last) and attrs.evolve(last, began=new.began) != new:
                self._changed.set()
            await self._pause(client.changed)

    async def _sync(self) -> None:
        clients, now = self._clients, anyio.current_time()
        infos = {host: c.last for host, c in clients.items() if c.last and not c.poll_error}
        oldest = min((info.began for info in infos.values()), default=now)
        aside = dict(self._context.aliases.aside)
        emptied = self._aliases_to_empty(aside, infos)
        known = self._known_state({host: aside[host].of for host in emptied})
        padded = self._missing.added_back(infos, known, oldest, now)
        inventory = DomainInventory(padded, known, self._settings)
        down = {
            host: client.poll_error or "it has not answered yet"
            for host, client in clients.items()
            if not (host in infos or host in emptied or host in known.decommissioned)
        }
        self._missing.mark_unconfirmed(inventory, down)
        mobility = self._context.mobility({})
        self._watch_copy_targets(inventory, mobility)
        facts = await self._facts(inventory, known, mobility)
        hosts = [
            clients[h].settings.host(infos[h].capacity, infos[h].cells) for h in inventory.running
        ]
        nothing: dict[str, list[VM]] = {host: [] for host in emptied}
        synced = await self._controller.sync(
            [*hosts, *emptied.values()],
            running=inventory.running | nothing,
            off=inventory.off | nothing,
            crashed=inventory.crashed,
            paused=inventory.paused,
            unmanaged=inventory.unmanaged,
            facts=facts,
            unreachable=down,
            disabled={host: f"set aside: {aside[host].why}" for host in emptied},
            readmit=False,
            age=anyio.current_time() - oldest,
        )
        if synced.forgotten or any(vm not in facts for vm in synced.changed):
            self._changed.set()  # Facts depend on what the controller knows, so sync again.
        errors = [clients[host].poll_error for host in down if host not in aside]
        await self._alert("libvirt", [f"cannot reach {each}" for each in errors if each])
        await self._alert("libvirt hosts", [_alias_alert(*each) for each in sorted(aside.items())])
        await self._alert("libvirt cells", _empty_cell_alerts(infos))
        await self._alert("libvirt autostart", split_brain.autostart_alerts(known, down))
        if self._to_clear.full():
            self._to_clear.get_nowait()
        self._to_clear.put_nowait((inventory, known))
        warnings = [
            await split_brain.pause_duplicates(copies, known.vm_hosts, clients)
            for copies in inventory.copies
        ]
        await self._alert("libvirt domains", list(filter(None, warnings)))

    def _stored_domains(self) -> dict[str, StoredDomain | None]:
        return {vm: StoredDomain.of(self._controller.facts(vm)) for vm in self._controller.vms()}

    def _aliases_to_empty(
        self, aside: Mapping[str, Alias], infos: Mapping[str, HostInfo]
    ) -> dict[str, Host]:
        """The aliases under which the controller still has guests of the entry that is kept.

        They are reported as empty, so that the guests count on the kept entry alone.
        """
        found = {}
        for host, alias in aside.items():
            with contextlib.suppress(InputError):  # The controller never had this host.
                usage = self._controller.host(host)
                if alias.owns_nothing and alias.of in infos and (usage.vms or usage.unmanaged):
                    found[host] = usage.host
        return found

    def _known_state(self, kept_for: Mapping[str, str]) -> KnownState:
        controller = self._controller
        vm_hosts, fenced = {}, set()
        for host in self._clients:
            with contextlib.suppress(InputError):  # Never reached, or decommissioned.
                usage = controller.host(host)
                vm_hosts.update(dict.fromkeys(usage.vms, kept_for.get(host, host)))
                if usage.fenced:
                    fenced.add(host)
        stored = self._stored_domains()
        lost = [vm for vm in stored if stored[vm] and vm not in vm_hosts]
        return KnownState(
            stored=stored,
            vm_hosts=vm_hosts,
            parked={vm for vm in lost if controller.explain(vm).state is VMState.PARKED},
            fenced=fenced,
            decommissioned=controller.decommissioned(),
        )

    def _watch_copy_targets(self, inventory: DomainInventory, mobility: Mobility) -> None:
        """Have each host's polls check the paths to which other hosts' disks would be copied."""
        copied = {
            (host, disk.location)
            for host, domain in inventory.found.values()
            for disk in mobility.copied(host, domain)
        }
        for client in self._clients.values():
            wanted = {location for host, location in copied if host != client.id}
            if not wanted.issubset(client.wanted):
                client.changed.set()
            client.wanted = wanted

    async def _facts(
        self, inventory: DomainInventory, known: KnownState, mobility: Mobility
    ) -> dict[str, Facts]:
        """Each VM's facts. For a known VM, only the copy on its known host is used.

        A copy that is still arriving on another host may not have its autostart set yet.
        """
        facts = {}
        for count, (vm, (host, domain)) in enumerate(inventory.found.items(), 1):
            if count % _YIELD_EVERY == 0:
                await anyio.sleep(0)
            if vm not in known.stored or known.vm_hosts.get(vm) == host:
                facts[vm] = mobility.facts(host, domain, known.stored.get(vm))
        for vm, stored in known.stored.items():
            if stored and vm not in inventory.found:
                facts[vm] = mobility.restart_facts(vm, stored)
        return facts

    async def _keep_archiving(self) -> None:
        """Archive definitions in advance, since releasing a VM with no host sends no action."""
        archived: dict[str, tuple[str, bool]] = {}
        while True:
            self._synced.clear()
            stored = self._stored_domains()
            current = {vm: (s.xml, s.autostart) for vm, s in stored.items() if s and s.xml}
            archived = {vm: kept for vm, kept in archived.items() if current.get(vm) == kept}
            faults = []
            try:
                for vm in sorted(current.keys() - archived.keys()):
                    xml, autostart = current[vm]
                    save, marks = self._context.archive.save, autostart_mark(autostart)
                    await run_in_thread(save, vm, xml, marks=marks)
                    archived[vm] = current[vm]
            except InputError as error:
                faults.append(f"{vm}: {error}")
            await self._alert("libvirt archive", faults)
            await self._synced.wait()

    async def _keep_clearing(self) -> None:
        """Clear leftovers in a separate task, so that a hung host cannot block the syncs."""
        while True:
            inventory, known = await self._to_clear.get()
            leftovers = Leftovers(self._context, self._controller, known)
            groups = await asyncio.gather(*map(leftovers.clear, inventory.copies))
            warnings = [warning for group in groups for warning in group]
            try:
                await self._mark_reused_copies()
            except InputError as error:
                warnings.append(str(error))
            warnings += await run_in_thread(self._context.archive.alerts)
            await self._alert("libvirt leftovers", warnings)

    async def _mark_reused_copies(self) -> None:
        """Mark old copies that another domain uses. They may be a released guest's only disk."""
        old_copies = self._context.old_copies
        await old_copies.load()
        mobility = self._context.mobility({})
        lent = {
            place: attrs.evolve(copy, lent=True)
            for place, copy in old_copies.known.items()
            if not copy.lent and mobility.other_user(place, copy.uuid)
        }
        if lent:
            await old_copies.change(lent)

    async def _alert(self, source: str, lines: list[str]) -> None:
        text = "; ".join(lines)
        # `_keep_polling` has logged an unreachable host already.
        if text and source != "libvirt" and text != self._alerts.last(source):
            log.error("%s", text)
        await self._alerts.show(source, text)


def _alias_alert(host: str, alias: Alias) -> str:
    advice = "correct its uri" + (", or remove it from the settings" if alias.owns_nothing else "")
    if not alias.proven:
        advice = f"if it is another host and {alias.of} is off, `vmplan fence {alias.of}`"
    return f"{host} is set aside, since {alias.why}; {advice}"


def _empty_cell_alerts(infos: Mapping[str, HostInfo]) -> list[str]:
    return [
        f"cells[{index}] of {host} holds nothing: node {cell.node} has no memory, or no such CPUs"
        for host, info in infos.items()
        for index, cell in enumerate(info.cells)
        if not cell.cpus
    ]
