"""Keeps the controller's inventory, and its facts about each domain, in step with the hosts.

Each host is looked at by a task of its own, and each sync takes the latest look of every host, so
a hung host delays no other.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Mapping

import anyio
import attrs

from vmplan.cluster.facts import Facts
from vmplan.cluster.record import VMState
from vmplan.drivers.libvirt import calls, leftovers
from vmplan.drivers.libvirt.archive import autostart_mark
from vmplan.drivers.libvirt.census import Books, Census
from vmplan.drivers.libvirt.link import HostError, Link
from vmplan.drivers.libvirt.mobility import Fleet
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
from vmplan.drivers.libvirt.site import Site
from vmplan.drivers.libvirt.stored import Stored
from vmplan.drivers.threads import detached
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_FIRST_LOOKS = 2.0
"""Seconds that the first sync waits for every host, so that a restart closes none to new VMs."""
_LEAST_PAUSE = 0.5
"""Seconds between two looks at a host, and between two syncs, however much happens."""
_STRIDE = 100
"""After so many domains, the executor gets a turn."""
_END = "`virsh destroy` cuts the power of"


class Discovery:
    def __init__(self, site: Site, controller: Controller) -> None:
        self._site = site
        self._links = site.links
        self._controller = controller
        self._settings = site.settings
        self._news = asyncio.Event()
        self._synced = asyncio.Event()
        self._counted: asyncio.Queue[tuple[Census, Books]] = asyncio.Queue(1)
        """The latest census, unless its leftovers are being cleared already."""
        self._told: dict[str, Look] = {}
        self._missed: dict[tuple[str, str], float] = {}
        """When each domain was first found gone from a host, until all have been searched."""
        self._alerts: dict[str, str | None] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for link in self._links.values():
                tasks.start_soon(self._follow, link, name=f"vmplan looks at {link.id}")
            tasks.start_soon(self._keep_archiving, name="vmplan archives definitions")
            tasks.start_soon(self._keep_clearing, name="vmplan clears leftovers")
            with anyio.move_on_after(_FIRST_LOOKS):
                while not all(link.last or link.trouble for link in self._links.values()):
                    await self._news.wait()
                    self._news.clear()
            while True:
                self._news.clear()
                await self._sync()
                self._synced.set()
                await self._pause(self._news)

    async def _pause(self, cut_short: asyncio.Event) -> None:
        with anyio.move_on_after(self._settings.interval):
            await anyio.sleep(_LEAST_PAUSE)
            await cut_short.wait()

    async def _follow(self, link: Link) -> None:
        while True:
            trouble, last = link.trouble, link.last
            link.stirred.clear()
            await link.look()
            if (trouble, last is None) != (link.trouble, link.last is None):
                self._news.set()
                if link.trouble:
                    log.warning("cannot reach %s", link.trouble)
                else:
                    log.info("connected to %s", link.id)
            elif last and link.last and attrs.evolve(last, began=link.last.began) != link.last:
                self._news.set()
            await self._pause(link.stirred)

    async def _sync(self) -> None:
        links, now = self._links, anyio.current_time()
        looks = {id_: link.last for id_, link in links.items() if link.last and not link.trouble}
        oldest = min((look.began for look in looks.values()), default=now)
        books = self._books()
        census = Census(self._with_the_missed(looks, books, oldest, now), books, self._settings)
        down = {
            id_: link.trouble or "it has not answered yet"
            for id_, link in links.items()
            if id_ not in looks and id_ not in books.decommissioned
        }
        fleet = self._site.fleet({})
        self._ask_about_targets(census, fleet)
        facts = await self._facts(census, books, fleet)
        synced = await self._controller.sync(
            [links[host].settings.host(looks[host].capacity) for host in census.running],
            running=census.running,
            off=census.off,
            unmanaged=census.unmanaged,
            facts=facts,
            unreachable=down,
            readmit=False,
            age=anyio.current_time() - oldest,
        )
        if synced.forgotten or any(vm not in facts for vm in synced.changed):
            self._news.set()  # What we say of a domain depends on the books, which have changed.
        troubles = [links[host].trouble for host in down]
        await self._alert("libvirt", [f"cannot reach {each}" for each in troubles if each])
        if self._counted.full():
            self._counted.get_nowait()
        self._counted.put_nowait((census, books))
        warnings = [await self._part(copies, books) for copies in census.copies]
        await self._alert("libvirt domains", list(filter(None, warnings)))

    def _books(self) -> Books:
        controller = self._controller
        homes, fenced = {}, set()
        for host in self._links:
            with contextlib.suppress(InputError):  # It was never reached, or was decommissioned.
                usage = controller.host(host)
                homes.update(dict.fromkeys(usage.vms, host))
                if usage.fenced:
                    fenced.add(host)
        stored = {vm: Stored.of(controller.facts(vm)) for vm in controller.vms()}
        lost = [vm for vm in stored if stored[vm] and vm not in homes]
        return Books(
            stored=stored,
            homes=homes,
            parked={vm for vm in lost if controller.explain(vm).state is VMState.PARKED},
            fenced=fenced,
            decommissioned=controller.decommissioned(),
        )

    def _ask_about_targets(self, census: Census, fleet: Fleet) -> None:
        """Have each host's looks say what it has where another's disks would be copied to."""
        copied = {
            (host, disk.location)
            for host, domain in census.found.values()
            for disk in fleet.copied(host, domain)
        }
        for link in self._links.values():
            wanted = {location for host, location in copied if host != link.id}
            if not wanted.issubset(link.wanted):
                link.stirred.set()
            link.wanted = wanted

    async def _facts(self, census: Census, books: Books, fleet: Fleet) -> dict[str, Facts]:
        """Those of a known VM come only from the host that it is booked on.

        A copy that is arriving elsewhere may not have its autostart yet.
        """
        facts = {}
        for count, (vm, (host, domain)) in enumerate(census.found.items(), 1):
            if count % _STRIDE == 0:
                await anyio.sleep(0)
            if vm not in books.stored or books.homes.get(vm) == host:
                facts[vm] = fleet.facts(host, domain, books.stored.get(vm))
        for vm, stored in books.stored.items():
            if stored and vm not in census.found:
                facts[vm] = fleet.restart_facts(vm, stored)
        return facts

    async def _keep_archiving(self) -> None:
        """Each definition is archived ahead, since a VM with no host is released by no action."""
        archived: dict[str, tuple[str, bool]] = {}
        while True:
            self._synced.clear()
            stored = {vm: Stored.of(self._controller.facts(vm)) for vm in self._controller.vms()}
            current = {vm: (s.xml, s.autostart) for vm, s in stored.items() if s and s.xml}
            archived = {vm: kept for vm, kept in archived.items() if current.get(vm) == kept}
            faults = []
            try:
                for vm in sorted(current.keys() - archived.keys()):
                    xml, autostart = current[vm]
                    keep = self._site.archive.keep
                    await detached(
                        functools.partial(keep, vm, xml, marks=autostart_mark(autostart))
                    )
                    archived[vm] = current[vm]
            except InputError as error:
                faults.append(f"{vm}: {error}")
            await self._alert("libvirt archive", faults)
            await self._synced.wait()

    async def _keep_clearing(self) -> None:
        """Apart from the syncs, which a host that hangs meanwhile must not hold up."""
        while True:
            census, books = await self._counted.get()
            warnings = await leftovers.clear(self._site, census.copies, books)
            try:
                await self._note_lent_copies()
            except InputError as error:
                warnings.append(str(error))
            warnings += await detached(self._site.archive.alerts)
            await self._alert("libvirt leftovers", warnings)

    async def _note_lent_copies(self) -> None:
        """An old copy that another domain has used may be all that a released guest has."""
        old_copies = self._site.old_copies
        await old_copies.load()
        fleet = self._site.fleet({})
        lent = {
            place: attrs.evolve(copy, lent=True)
            for place, copy in old_copies.known.items()
            if not copy.lent and fleet.other_user(place, copy.uuid)
        }
        if lent:
            await old_copies.change(lent)

    def _with_the_missed(
        self, looks: Mapping[str, Look], books: Books, oldest: float, now: float
    ) -> dict[str, Look]:
        """The looks, each with the known VMs that it has only just lost.

        One that was moved by hand can be missing from both its hosts' looks, and to forget it
        would lose its rules. It is gone once every host has been looked at since.
        """
        present = {name for look in looks.values() for name in look.domains}
        missed, self._missed = self._missed, {}
        for host, look in looks.items():
            kept = {}
            for name, domain in self._told.get(host, look).domains.items():
                since = missed.get((host, name), now)
                if name not in present and since >= oldest and books.homes.get(name) == host:
                    kept[name], self._missed[host, name] = domain, since
            self._told[host] = attrs.evolve(look, domains={**look.domains, **kept})
        return {host: self._told[host] for host in looks}

    async def _part(self, copies: Mapping[str, Domain], books: Books) -> str | None:
        """Pause the copies of a domain that run beside the one on record. Returns the warning."""
        copies = {h: d for h, d in copies.items() if d.active and d.phase is not Phase.MOVING}
        if len(copies) < 2:
            return None
        homes = [host for host, domain in copies.items() if books.homes.get(domain.name) == host]
        home = homes[0] if len(homes) == 1 else next(iter(copies))
        name, uuid = copies[home].name, copies[home].uuid
        warnings = []
        for host in sorted(copies.keys() - {home}):
            # The looks were not taken together, and a domain that migrates is running in both.
            # It is there twice only if it runs at home both before and after it is seen here.
            try:
                first, stray, again = [
                    await self._links[each].ask(calls.find, name, uuid)
                    for each in (home, host, home)
                ]
                if not (first and again and first.phase is again.phase is Phase.RUNNING):
                    continue
                if stray is None or stray.phase not in (Phase.RUNNING, Phase.PAUSED):
                    continue
                if len(homes) != 1:
                    warnings.append(f"{name} runs on both {home} and {host}; {_END} one copy")
                    continue
                if stray.phase is Phase.RUNNING:
                    await self._links[host].ask(calls.suspend, stray.name)
            except HostError as error:
                warnings.append(f"{name} may run on both {home} and {host}: {error}")
            else:
                warnings.append(
                    f"{name} runs on {home}, so its copy on {host} is paused; {_END} it"
                )
        return "; ".join(warnings)

    async def _alert(self, source: str, lines: list[str]) -> None:
        text = "; ".join(lines) or None
        if source not in self._alerts or self._alerts[source] != text:
            if text and source != "libvirt":
                log.error("%s", text)
            await self._controller.alert(source, text)
            self._alerts[source] = text
