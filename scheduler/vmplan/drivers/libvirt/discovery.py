"""Keeps the controller's inventory in step with the hosts.

Each host is looked at by a task of its own, and each sync takes the latest look of every host, so
a hung host delays no other.
"""

import contextlib
import logging
from collections.abc import Mapping

import anyio
import attrs

from vmplan.drivers.libvirt import calls
from vmplan.drivers.libvirt.census import Books, Census, census
from vmplan.drivers.libvirt.link import HostError, Link
from vmplan.drivers.libvirt.sightings import Domain, Look, Phase
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_FIRST_LOOKS = 2.0
"""Seconds that the first sync waits for every host, so that a restart closes none to new VMs."""


class Discovery:
    def __init__(self, links: Mapping[str, Link], controller: Controller, interval: float) -> None:
        self._links = links
        self._controller = controller
        self._interval = interval
        self._news = anyio.Event()
        self._told: dict[str, Look] = {}
        self._missed: dict[tuple[str, str], float] = {}
        """When each domain was first found gone from a host, until all have been searched."""
        self._alerts: dict[str, str | None] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for link in self._links.values():
                tasks.start_soon(self._follow, link, name=f"vmplan looks at {link.id}")
            with anyio.move_on_after(_FIRST_LOOKS):
                while not all(link.last or link.trouble for link in self._links.values()):
                    await self._await_news()
            while True:
                await self._sync()
                with anyio.move_on_after(self._interval):
                    await self._await_news()

    async def _await_news(self) -> None:
        await self._news.wait()
        self._news = anyio.Event()

    async def _follow(self, link: Link) -> None:
        while True:
            before = link.trouble, link.last is None
            await link.look()
            if before != (link.trouble, link.last is None):
                self._news.set()
                if link.trouble:
                    log.warning("cannot reach %s", link.trouble)
                else:
                    log.info("connected to %s", link.id)
            await anyio.sleep(self._interval)

    async def _sync(self) -> None:
        links, now = self._links, anyio.current_time()
        looks = {id_: link.last for id_, link in links.items() if link.last and not link.trouble}
        oldest = min((look.began for look in looks.values()), default=now)
        books = self._books()
        found = census(self._with_the_missed(looks, books, oldest, now), books)
        down = {
            id_: link.trouble or "it has not answered yet"
            for id_, link in links.items()
            if id_ not in looks
        }
        await self._controller.sync(
            [links[host].settings.host(look.capacity) for host, look in looks.items()],
            running=found.running,
            off=found.off,
            unreachable=down,
            age=now - oldest,
        )
        await self._grow(found, books)
        troubles = [link.trouble for link in links.values() if link.trouble]
        await self._alert("libvirt", [f"cannot reach {trouble}" for trouble in troubles])
        twins = [await self._part(copies, books) for copies in found.twins]
        await self._alert("libvirt domains", [*filter(None, twins), *found.unusable])

    def _books(self) -> Books:
        homes, fenced = {}, set()
        for host in self._links:
            with contextlib.suppress(InputError):  # It was never reached.
                usage = self._controller.host(host)
                homes.update(dict.fromkeys(usage.vms, host))
                if usage.fenced:
                    fenced.add(host)
        return Books(self._controller.vm, homes, fenced)

    async def _grow(self, found: Census, books: Books) -> None:
        """Book the domains that were enlarged by hand. A sync leaves a known VM's size alone."""
        for host, vms in (*found.running.items(), *found.off.items()):
            for seen in vms:
                if books.homes.get(seen.id) == host and (vm := books.vm(seen.id)):
                    size = {k: max(v, seen.resources.get(k, 0)) for k, v in vm.resources.items()}
                    if size != vm.resources:
                        with contextlib.suppress(InputError):  # Not while it migrates.
                            await self._controller.update([attrs.evolve(vm, resources=size)])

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
                    warnings.append(f"{name} runs on both {home} and {host}; destroy one copy")
                    continue
                if stray.phase is Phase.RUNNING:
                    await self._links[host].ask(calls.suspend, stray.name)
            except HostError as error:
                warnings.append(f"{name} may run on both {home} and {host}: {error}")
            else:
                warnings.append(f"{name} runs on {home}; destroy its copy on {host}, now paused")
        return "; ".join(warnings)

    async def _alert(self, source: str, lines: list[str]) -> None:
        text = "; ".join(lines) or None
        if source not in self._alerts or self._alerts[source] != text:
            if text and source != "libvirt":
                log.error("%s", text)
            await self._controller.alert(source, text)
            self._alerts[source] = text
