"""What users and operators do, and the faults that strike from outside.

They are reasonable: they repeat a call until it is answered, fence only a host that is down, and
resolve an action only as it really ended. What is acknowledged to them becomes a promise.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

from vmplan.cluster.standing import Hold
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Action, Outcome
from vmplan.plan.submission import Plan
from vmplan.runtime.controller import Controller
from vmplan.simulation.clock import now
from vmplan.simulation.faults.cloud import Cloud
from vmplan.simulation.faults.disk import LEASE, Disk
from vmplan.simulation.faults.fleet import Fleet
from vmplan.simulation.faults.owners import Owners, Unanswered
from vmplan.simulation.faults.safety import Safety
from vmplan.simulation.faults.weather import Fault, Weather
from vmplan.state.commands import plan_arguments
from vmplan.state.tables import ACTIONS, HISTORY, PLANS, VMS

_LENGTHS = 3, 3, 5, 5, 8, 18
"""How many things users do. Most faults need few, and a short trace is easier to read."""
_HOLDS = {
    "cordon": (Hold.CORDONED, Hold.DRAINED),
    "drain": (Hold.DRAINED,),
    "fence": (Hold.FENCED,),
}

Errand = Callable[[], Coroutine[Any, Any, None]]


class Workload:
    def __init__(self, weather: Weather) -> None:
        self.weather = weather
        self.cloud = cloud = Cloud(weather.random)
        self.disk = disk = Disk(weather)
        self.fleet = fleet = Fleet(weather)
        self.owners = Owners(cloud, disk, fleet, weather)
        self.safety = Safety(cloud, disk, fleet, weather)
        self.wanted: list[str] = []
        self.stopped: set[str] = set()
        """The VMs that an operator may have left powered off."""
        self._dice = weather.random
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._looks = 0

    async def run(self) -> None:
        """Return once the faults have stopped and every call has its answer."""
        weather, cloud = self.weather, self.cloud
        weather.note(
            f"hosts: {[(h.id, h.cluster, *h.resources.values()) for h in cloud.hosts.values()]}"
        )
        weather.note(f"{cloud.settings['policy']}; {cloud.limits}; {cloud.quotas}")
        await self.owners.insist(lambda c: c.add_hosts(cloud.hosts.values()))
        await self.owners.insist(lambda c: c.configure(queues=cloud.queues, quotas=cloud.quotas))
        menu: list[Errand] = [self._request] * 4 + [self._release, self._plan, self._maintain] * 2
        menu += [self._sync, self._sync, self._rebalance, self._meddle, self._meddle, self._pause]
        errands = [weather.spawn(self._request()) for _ in range(2)]
        for _ in range(self._dice.choice(_LENGTHS)):
            await asyncio.sleep(self._dice.choice((0.1, 2, 8)) * self._dice.random())
            errands.append(weather.spawn(self._dice.choice(menu)()))
            self._upset()
            up = [host for host in cloud.hosts if host not in self.fleet.down]
            if len(up) > 1 and weather.strikes(Fault.HOST_LOST, host := self._dice.choice(up)):
                self.fleet.lose(host)
                errands.append(weather.spawn(self._recover(host)))
        await weather.pause(0, 10)
        weather.clear()
        await asyncio.wait(errands)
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
        if not self._looks:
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
            self.safety.released.add(vm)
            await self.ask("release", [vm], vms=[vm])
            self._promise_vm(vm, released=True)

    def _promise_vm(self, vm: str, *, released: bool) -> None:
        self.safety.promise(
            vm,
            f"the {'release' if released else 'request'} of {vm}",
            lambda: self.disk.row(VMS, vm).get("released", True) == released,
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

    async def _sync(self) -> None:
        fleet, began = self.fleet, now()
        running: dict[str, list[VM]] = {h: [] for h in self.cloud.hosts if h not in fleet.down}
        off: dict[str, list[VM]] = {host: [] for host in running}
        for vm, host in fleet.homes.items():
            (off if vm in fleet.off else running)[host].append(self.cloud.vms[vm])
        unreachable = dict.fromkeys(sorted(fleet.down), "no answer")
        self._say("sync", fleet.homes)

        async def tell(controller: Controller) -> None:
            self.weather.note(f"the sync of {began:.3f} arrives")
            hosts, age = self.cloud.hosts.values(), now() - began + 0.01
            await controller.sync(hosts, running=running, off=off, unreachable=unreachable, age=age)

        self._looks += 1
        await self.weather.pause(0, 5)
        # An application that has finished refuses the VMs that the look still shows.
        with contextlib.suppress(Unanswered, InputError):
            await self.owners.call(tell)
        self._looks -= 1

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
            elif vm in self.fleet.off:
                actions.append(Action.resume(vm, host=home, after=after))
            elif self.weather.maybe(0.7):
                actions.append(Action.migrate(vm, source=home, host=target, after=after))
            else:
                self.stopped.add(vm)
                actions += [Action.poweroff(vm, host=home), Action.resume(vm, host=home)]
        plan = Plan(actions)
        self._say("plan", "; ".join(map(str, actions)))
        if self.weather.maybe(0.25):
            await self._command("apply", **plan_arguments(plan))
            return
        with contextlib.suppress(Unanswered):
            receipt = await self.owners.call(lambda controller: controller.submit(plan))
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
