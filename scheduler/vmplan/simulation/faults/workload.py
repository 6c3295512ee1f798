"""What users and operators do, and the faults that strike from outside.

They are reasonable: they repeat a call until it is answered, fence only a host that is down, and
resolve an action only as it really ended. What is acknowledged to them becomes a promise.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

import attrs

from vmplan.cluster.host_status import Hold
from vmplan.errors import InputError
from vmplan.plan.action import Action, Outcome
from vmplan.plan.submission import Plan
from vmplan.simulation.faults.beliefs import Beliefs
from vmplan.simulation.faults.cloud import OUTSIDE, Cloud, data_of
from vmplan.simulation.faults.disk import LEASE, Disk
from vmplan.simulation.faults.fleet import Fleet
from vmplan.simulation.faults.guests import Guests
from vmplan.simulation.faults.inventories import Inventories
from vmplan.simulation.faults.owners import Owners, Unanswered
from vmplan.simulation.faults.safety import Safety
from vmplan.simulation.faults.sending import Sending
from vmplan.simulation.faults.weather import Fault, Weather
from vmplan.state.commands.queue import plan_arguments
from vmplan.state.persistence.tables import ACTIONS, HISTORY, HOSTS, PLANS, VMS

_LENGTHS = 3, 3, 5, 5, 8, 18
"""How many things users do. Most faults need few, and a short trace is easier to read."""
_HOLDS = {
    "cordon": (Hold.CORDONED, Hold.DRAINED),
    "drain": (Hold.DRAINED,),
    "fence": (Hold.FENCED,),
}
_LOADS: tuple[dict[str, float], ...] = {}, {"cpu": 1}, {"cpu": 3}

Errand = Callable[[], Coroutine[Any, Any, None]]


class Workload:
    def __init__(self, weather: Weather) -> None:
        self.weather = weather
        self.cloud = cloud = Cloud(weather.random)
        self.disk = disk = Disk(weather)
        self.fleet = fleet = Fleet(weather)
        self.owners = Owners(cloud, disk, fleet, weather)
        self.safety = Safety(cloud, disk, fleet, weather)
        self.beliefs = beliefs = Beliefs(cloud, disk, fleet, weather)
        self.sending = sending = Sending(cloud, disk, fleet, beliefs, weather)
        disk.after_commit += [beliefs.committed, sending.committed]
        fleet.on_hand_over = sending.handed_over
        self.guests = Guests(cloud, disk, fleet, weather)
        self.inventories = Inventories(
            cloud, disk, fleet, self.guests, self.owners, beliefs, self.safety, weather
        )
        self.wanted: list[str] = []
        self.stopped: set[str] = set()
        """The VMs that an operator may have left powered off."""
        self.menu: list[Errand] = [self._request] * 4
        self.menu += [self._release, self._plan, self._maintain, self._meddle, self._sync] * 2
        self.menu += [self._rebalance, self._pause, self._retire, self._occupy, self._record_facts]
        self.poll_every = weather.random.choice((0, 2, 5))
        """Seconds between inventories; with 0 they come only now and then."""
        self._dice = weather.random
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._errands: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Return once the faults have stopped and every call has its answer."""
        weather, cloud = self.weather, self.cloud
        weather.note(
            f"hosts: {[(h.id, h.cluster, *h.resources.values()) for h in cloud.hosts.values()]}"
        )
        weather.note(f"{cloud.settings['policy']}; {cloud.limits}; {cloud.quotas}")
        await self.owners.insist(lambda c: c.add_hosts(cloud.hosts.values()))
        await self.owners.insist(lambda c: c.configure(queues=cloud.queues, quotas=cloud.quotas))
        errands = self._errands
        errands += [weather.spawn(self._request()) for _ in range(2)]
        if self.poll_every:
            errands.append(weather.spawn(self._poll()))
        for _ in range(self._dice.choice(_LENGTHS)):
            await asyncio.sleep(self._dice.choice((0.1, 2, 8)) * self._dice.random())
            errands.append(weather.spawn(self._dice.choice(self.menu)()))
            self._upset()
            self.guests.stir()
            up = [h for h in cloud.hosts if h not in self.fleet.down and h not in cloud.retired]
            if len(up) > 1 and weather.strikes(Fault.HOST_LOST, host := self._dice.choice(up)):
                self.fleet.lose(host)
                errands.append(weather.spawn(self._recover(host)))
        await weather.pause(0, 10)
        weather.clear()
        await asyncio.wait(errands)
        self.safety.promises.pop("reach", None)
        # Without the VMs, which would mend whatever is wrong with the books.
        await self.owners.insist(lambda c: c.sync(cloud.hosts.values()))

    def _upset(self) -> None:
        weather, dice = self.weather, self._dice
        for process in list(self.owners.serving)[-1:]:
            if weather.strikes(Fault.CRASH):
                process.link.crash()
            elif weather.strikes(Fault.RESTART):
                process.task.cancel()
            elif weather.strikes(Fault.CUT_OFF):
                process.link.cut(dice.uniform(0.5, 3) * LEASE)
        # A look's age means nothing on a clock that jumps meanwhile.
        if not self.inventories.under_way:
            if weather.strikes(Fault.CLOCK_FORWARD, leap := dice.choice((5, 30, 3600))):
                weather.skew += leap
            elif weather.strikes(Fault.CLOCK_BACK, leap := dice.choice((5, 30))):
                weather.skew -= leap

    async def ask(self, kind: str, argument: Any, **arguments: Any) -> bool:
        """Have something done, by a call or from the console. False if it is refused."""
        self._say(kind, argument)
        if self.weather.maybe(0.25):
            return await self._command(kind, **arguments)
        try:
            await self.owners.insist(lambda controller: getattr(controller, kind)(argument))
        except InputError as error:
            self.weather.note(f"{kind} is refused: {error}")
            return False
        return True

    async def _command(self, kind: str, **arguments: Any) -> bool:
        self.weather.tally["console command"] += 1
        answer = await self.disk.command(kind, arguments)
        self.weather.note(f"console {kind}: {answer.get('message') or answer.get('error')}")
        return bool(answer["ok"])

    def _say(self, kind: str, what: object) -> None:
        self.weather.tally["end of a pause" if kind == "resume" else kind] += 1
        self.weather.note(f"user: {kind} {what}")

    async def _request(self) -> None:
        if self.cloud.queues and self.weather.maybe(0.8):
            application, vms = self.cloud.application()
            self._say("application", application)
            try:
                await self.owners.insist(lambda controller: controller.add_application(application))
            except InputError:  # Its gang is over a limit.
                return
        else:
            vms = [self.cloud.vm() for _ in range(self._dice.randint(1, 3))]
        if await self.ask("request", vms, vms=vms):
            for vm in vms:
                self.wanted.append(vm.id)
                self._promise_vm(vm.id, released=False)

    async def _release(self) -> None:
        if self.wanted:
            vm = self.wanted.pop(self._dice.randrange(len(self.wanted)))
            del self.safety.promises[vm]
            self.cloud.released.add(vm)
            await self.ask("release", [vm], vms=[vm])
            self._promise_vm(vm, released=True)

    def _promise_vm(self, vm: str, *, released: bool) -> None:
        self.safety.promise(
            vm,
            f"the {'release' if released else 'request'} of {vm}",
            lambda: (
                self.disk.row(VMS, vm).get("released", True) == released or vm in self.fleet.strayed
            ),
        )

    async def _hold(self, kind: str, host: str) -> bool:
        self.safety.promises.pop(host, None)
        if done := await self.ask(kind, host, host=host):
            holds = _HOLDS.get(kind, (None,))
            self.safety.promise(
                host, f"{kind} {host}", lambda: self.disk.standing(host).get("hold") in holds
            )
        return done

    async def _maintain(self) -> None:
        host = self._dice.choice(list(self.cloud.hosts))
        async with self._turns[host]:
            await self._hold(self._dice.choice(("drain", "drain", "cordon")), host)
        if self.weather.maybe(0.7):
            await self.weather.pause(0, 15)
            async with self._turns[host]:
                await self._hold("undrain", host)

    async def _recover(self, host: str) -> None:
        await self.weather.pause(3, 10)
        async with self._turns[host]:
            if self.weather.maybe(0.3) and await self._decommission(host, fenced=True):
                await self._add_again(host)
                return
            await self._hold("fence", host)
            await self.weather.pause(3, 10)
            # A fence says that nothing can start there, and a hung driver still might.
            for row in self.disk.rows(ACTIONS):
                if host in (row["host"], row["source"]) and row["id"] not in self.fleet.jobs:
                    await self._command("resolve", action=row["id"], outcome=Outcome.FAILED)
            self.weather.note(f"{host} is back, empty")
            self.fleet.down.remove(host)
            while not await self._hold("undrain", host):
                await self.weather.pause(3, 10)

    async def _retire(self) -> None:
        """Drain a host and decommission it, unless it proves not to be empty."""
        host = self._dice.choice(list(self.cloud.hosts))
        async with self._turns[host]:
            await self._hold("drain", host)
            await self.weather.pause(0, 10)
            if host not in self.fleet.down and await self._decommission(host, fenced=False):
                # Whatever no inventory has shown goes down with it.
                self.fleet.lose(host)
                await self._add_again(host)
            else:
                await self._hold("undrain", host)

    async def _decommission(self, host: str, *, fenced: bool) -> bool:
        self._say("decommission", host)
        self.cloud.retired.add(host)
        self.cloud.ever_retired.add(host)
        for subject in host, f"load on {host}":
            self.safety.promises.pop(subject, None)
        try:
            await self.owners.insist(lambda c: c.decommission(host, fenced=fenced))
        except InputError as error:
            self.weather.note(f"decommission is refused: {error}")
            self.cloud.retired.remove(host)
            return False
        self.cloud.occupied.pop(host, None)
        self.safety.promise(host, f"decommission {host}", lambda: not self.disk.row(HOSTS, host))
        return True

    async def _add_again(self, host: str) -> None:
        await self.weather.pause(3, 15)
        self.weather.note(f"{host} is added again, empty")
        del self.safety.promises[host]
        self.fleet.down.remove(host)
        await self.owners.insist(lambda c: c.add_hosts([self.cloud.hosts[host]]))
        self.cloud.retired.remove(host)

    async def _occupy(self) -> None:
        host = self._dice.choice(list(self.cloud.hosts))
        load = self._dice.choice(_LOADS)
        async with self._turns[host]:
            self._say("occupy", f"{host} {load}")
            self.safety.promises.pop(subject := f"load on {host}", None)
            self.cloud.occupied[host] = load
            await self.owners.insist(lambda controller: controller.occupy(host, load))
            self.safety.promise(subject, f"occupy {host}", lambda: self.disk.occupied(host) == load)

    async def _record_facts(self) -> None:
        if known := self.disk.keys(VMS):
            facts = self.cloud.redefine(vm := self._dice.choice(known))
            self._say("facts", f"{vm} {facts}")
            # One try only: by a second, they may no longer be the newest.
            try:
                await self.owners.call(lambda controller: controller.record_facts({vm: facts}))
            except Unanswered:
                return
            stored = self.sending.revision(vm)
            # One that was forgotten meanwhile has none, even if it is found again.
            kept = stored is None or stored >= facts.data["revision"]
            if not kept and vm not in self.fleet.strayed:
                self.weather.fail(f"acknowledged but lost: the facts of {vm}")

    async def _sync(self) -> None:
        await self.inventories.take()

    async def _poll(self) -> None:
        while self.weather.chances:
            self._errands.append(self.weather.spawn(self._sync()))
            await self.weather.pause(0.5 * self.poll_every, 1.5 * self.poll_every)

    async def _rebalance(self) -> None:
        cluster = self._dice.choice(self.cloud.clusters)
        await self.ask("rebalance", cluster, cluster=cluster)
        for plan in self.disk.rows(PLANS):
            if plan["expires_at"] and not plan["ended_at"] and self.weather.maybe(0.7):
                await self.ask("approve", plan["id"], plan=plan["id"])

    async def _plan(self) -> None:
        """An outside plan, made without a thought for room or rules."""
        dice, homes = self._dice, self.fleet.homes
        actions: list[Action] = []
        for vm in dice.sample(list(self.cloud.vms), min(3, len(self.cloud.vms))):
            home = homes.get(vm)
            target = dice.choice([host for host in self.cloud.hosts if host != home])
            after = [action.vm for action in actions[-1:] if self.weather.maybe(0.5)]
            if home is None:
                actions.append(Action.deploy(vm, host=target, after=after))
            elif self.fleet.guests[vm, home] == "off":
                actions.append(Action.resume(vm, host=home, after=after))
            elif self.weather.maybe(0.7):
                actions.append(Action.migrate(vm, source=home, host=target, after=after))
            else:
                self.stopped.add(vm)
                actions += [Action.poweroff(vm, host=home), Action.resume(vm, host=home)]
        names = (f"{OUTSIDE}{index}-{len(self.weather.trace)}" for index in range(len(actions)))
        plan = Plan(
            [
                attrs.evolve(action, name=name, data=data_of(name))
                for action, name in zip(actions, names, strict=True)
            ]
        )
        self._say("plan", "; ".join(map(str, actions)))
        if self.weather.maybe(0.25):
            await self._command("apply", **plan_arguments(plan))
            return
        try:
            receipt = await self.owners.call(lambda controller: controller.submit(plan))
        except Unanswered:
            return
        except InputError as error:
            if not any(f"unknown host {host!r}" in str(error) for host in self.cloud.ever_retired):
                raise
            return
        known = {*self.disk.keys(ACTIONS), *(row["id"] for row in self.disk.rows(HISTORY))}
        for action in receipt.accepted:
            if action.id not in known:
                self.weather.fail(f"acknowledged but lost: {action}")

    async def _meddle(self) -> None:
        if rows := self.disk.rows(ACTIONS):
            row = self._dice.choice(rows)
            job = self.fleet.jobs.get(row["id"])
            if job is None:
                self.stopped.add(row["vm"])
                await self.ask("cancel", row["id"], action=row["id"])
            elif job.outcome is not Outcome.RUNNING:
                self._say("resolve", row["id"])
                await self._command("resolve", action=row["id"], outcome=job.outcome)

    async def _pause(self) -> None:
        cluster = self._dice.choice([None, *self.cloud.clusters])
        await self.ask("pause", cluster, cluster=cluster)
        await self.weather.pause(0, 8)
        await self.ask("resume", None, cluster=None)
