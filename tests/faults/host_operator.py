"""What an operator does with hosts, for maintenance and after a host has failed.

The operator fences only a host that is down. Each acknowledged call must stay in the database.
"""

import asyncio
import functools
from collections import defaultdict

from tests.faults.cloud import TIMEOUT
from tests.faults.world import Actor, World
from vmplan.cluster.host_status import Hold
from vmplan.errors import InputError
from vmplan.plan.action import Outcome
from vmplan.state.persistence.tables import ACTIONS, HOSTS

_HOLDS = {
    "cordon": (Hold.CORDONED, Hold.DRAINED, Hold.FENCED),
    "drain": (Hold.DRAINED, Hold.FENCED),
    "fence": (Hold.FENCED,),
}
_LOADS: tuple[dict[str, float], ...] = {}, {"cpu": 1}, {"cpu": 3}


class HostOperator(Actor):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._host_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def hold(self, kind: str, *hosts: str) -> bool:
        for host in hosts:
            self.world.safety.promises.pop(host, None)

        def kept(host: str) -> bool:
            hold = self.db.host_status(host).get("hold")
            failed_over = hold == Hold.FENCED and host in self.fleet.switched_off
            return failed_over or hold in _HOLDS.get(kind, (None,))

        first, *others = hosts
        more = {"others": others} if others else {}
        if done := await self.world.ask(kind, hosts if others else first, host=first, **more):
            for host in hosts:
                self.world.safety.promise(host, f"{kind} {host}", functools.partial(kept, host))
        return done

    async def maintain(self) -> None:
        if self.injector.maybe(0.2):
            await self._maintain_two()
            return
        host = self.rng.choice(list(self.cloud.hosts))
        async with self._host_locks[host]:
            await self.hold(self.rng.choice(("drain", "drain", "cordon")), host)
        self.injector.spawn(self.world.drains.wait(host))
        if self.injector.maybe(0.7):
            await self.injector.sleep(0, 15)
            async with self._host_locks[host]:
                await self.hold("undrain", host)

    async def _maintain_two(self) -> None:
        hosts = sorted(self.rng.sample(list(self.cloud.hosts), 2))
        async with self._host_locks[hosts[0]], self._host_locks[hosts[1]]:
            self.injector.counts["drain of two hosts"] += await self.hold("drain", *hosts)
        await self.injector.sleep(0, 15)
        async with self._host_locks[host := self.rng.choice(hosts)]:
            await self.hold("undrain", host)

    def notice_power_cut(self, host: str) -> None:
        guests = [vm for vm, at in self.fleet.guests if at == host]
        self.world.tasks.append(self.injector.spawn(self.recover(host, guests)))

    async def _switch_on(self, host: str, guests: list[str]) -> None:
        """Start a host whose fence has timed out, and leave it to an inventory to say so."""
        self.injector.log(f"{host} is switched on again, empty")
        self.injector.counts["host switched on before its fence is confirmed"] += 1
        self.fleet.drifted.update(guests)
        self.world.drift.changed = True
        self.world.failover.unannounced.add(host)
        self.fleet.down.remove(host)
        await self.world.sync()

    async def recover(self, host: str, guests: list[str] | None = None) -> None:
        """Bring back a host that is down. `guests` are those that a fence has stopped."""
        await self.injector.sleep(3, 30 if self.cloud.settings["fence_after"] else 10)
        async with self._host_locks[host]:
            if host not in self.fleet.down:
                return
            rows = [row for row in self.db.rows(ACTIONS) if host in (row["host"], row["source"])]
            if guests and {(r["operation"], r["state"]) for r in rows} == {("fence", "timeout")}:
                await self._switch_on(host, guests)
                return
            if self.injector.maybe(0.3) and await self._decommission(host, fenced=True):
                await self._add_again(host)
                return
            self.world.failover.by_hand.add(host)
            await self.hold("fence", host)
            self.world.failover.by_hand.remove(host)
            await self.injector.sleep(3, 10)
            # A fence says that nothing can start there, and a hung driver still might.
            for row in self.db.rows(ACTIONS):
                if host in (row["host"], row["source"]) and row["id"] not in self.fleet.jobs:
                    await self.world.command("resolve", action=row["id"], outcome=Outcome.FAILED)
            self.injector.log(f"{host} is back, empty")
            self.fleet.down.remove(host)
            # If it is lost again meanwhile, its next recovery takes over.
            while not await self.hold("undrain", host) and host not in self.fleet.down:
                await self.injector.sleep(3, 10)

    async def cut_off(self, host: str) -> None:
        """Lose touch with a host, whose work goes on, and have an inventory say so."""
        self.fleet.cut_off.add(host)
        await self.world.sync()
        await self.injector.sleep(0, 2 * TIMEOUT)
        self.injector.log(f"{host} is in reach again")
        self.fleet.cut_off.discard(host)
        await self.world.sync()

    async def partition(self) -> None:
        """Cut off a host that has VMs, so that there is something to fail over."""
        await self.world.until(lambda: self.world.history.booked)
        hosts = sorted({*self.world.history.booked.values()} - self.fleet.down)
        if hosts and not self.fleet.cut_off:
            await self.cut_off(self.rng.choice(hosts))

    async def retire(self) -> None:
        """Drain a host and decommission it, unless it proves not to be empty."""
        host = self.rng.choice(list(self.cloud.hosts))
        async with self._host_locks[host]:
            await self.hold("drain", host)
            self.injector.spawn(self.world.drains.wait(host))
            await self.injector.sleep(0, 10)
            if host not in self.fleet.down and await self._decommission(host, fenced=False):
                # Whatever no inventory has shown goes down with it.
                self.fleet.lose(host)
                await self._add_again(host)
            else:
                await self.hold("undrain", host)

    async def _decommission(self, host: str, *, fenced: bool) -> bool:
        self.world.log_call("decommission", host)
        self.cloud.retired.add(host)
        self.cloud.ever_retired.add(host)
        for subject in host, f"load on {host}":
            self.world.safety.promises.pop(subject, None)
        try:
            await self.supervisor.call_until_answered(lambda c: c.decommission(host, fenced=fenced))
        except InputError as error:
            self.injector.log(f"decommission is refused: {error}")
            self.cloud.retired.remove(host)
            return False
        self.cloud.occupied.pop(host, None)
        self.world.safety.promise(
            host, f"decommission {host}", lambda: not self.db.row(HOSTS, host)
        )
        return True

    async def _add_again(self, host: str) -> None:
        await self.injector.sleep(3, 15)
        self.injector.log(f"{host} is added again, empty")
        del self.world.safety.promises[host]
        self.fleet.down.remove(host)
        self.fleet.images[host].clear()
        await self.supervisor.call_until_answered(
            lambda c: c.add_hosts([self.world.poller.describe(host)])
        )
        self.cloud.retired.remove(host)

    async def occupy(self) -> None:
        host = self.rng.choice(list(self.cloud.hosts))
        load = self.rng.choice(_LOADS)
        async with self._host_locks[host]:
            self.world.log_call("occupy", f"{host} {load}")
            self.world.safety.promises.pop(subject := f"load on {host}", None)
            self.cloud.occupied[host] = load
            await self.supervisor.call_until_answered(
                lambda controller: controller.occupy(host, load)
            )
            self.world.safety.promise(
                subject, f"occupy {host}", lambda: self.db.occupied(host) == load
            )
