"""What users and operators do, and the faults that come from outside the controller.

They are reasonable: they repeat a call until it is answered, fence only a host that is down, and
resolve an action only as it really ended. Each acknowledged call must stay in the database.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import attrs

from tests.faults.aborts import AbortChecker
from tests.faults.amendments import Amendments
from tests.faults.calls import VMCalls
from tests.faults.cloud import OUTSIDE, TIMEOUT, Cloud, data_of
from tests.faults.dispatch import DispatchChecker
from tests.faults.drains import DrainWaits
from tests.faults.drift import Drift
from tests.faults.endings import EndingChecker
from tests.faults.failover import FailoverChecker
from tests.faults.fleet import Fleet
from tests.faults.follower import Follower
from tests.faults.gangs import GangChecker
from tests.faults.hardware import HardwareChecker
from tests.faults.headroom import HeadroomChecker
from tests.faults.history import HistoryChecker
from tests.faults.images import ImageChecker
from tests.faults.injector import Fault, FaultInjector
from tests.faults.observer import Observer
from tests.faults.poller import InventoryPoller
from tests.faults.preferences import PreferenceChecker
from tests.faults.rebalancing import RebalancingChecker
from tests.faults.replica import ReplicaChecker
from tests.faults.safety import SafetyChecker
from tests.faults.sizes import SizeChecker
from tests.faults.store import LEASE, Database
from tests.faults.supervisor import Supervisor, Unanswered
from vmplan.cluster.host_status import Hold
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.submission import Plan, Receipt
from vmplan.runtime.controller import Controller
from vmplan.state.commands.plans import Submit
from vmplan.state.persistence.tables import ACTIONS, HOSTS, PLANS, VMS

_STEP_COUNTS = 3, 3, 5, 5, 8, 18
"""How many things users do. Most faults need few, and a short trace is easier to read."""
_HOLDS = {
    "cordon": (Hold.CORDONED, Hold.DRAINED, Hold.FENCED),
    "drain": (Hold.DRAINED, Hold.FENCED),
    "fence": (Hold.FENCED,),
}
_LOADS: tuple[dict[str, float], ...] = {}, {"cpu": 1}, {"cpu": 3}

Activity = Callable[[], Coroutine[Any, Any, None]]


class Workload:
    def __init__(self, injector: FaultInjector) -> None:
        self.injector = injector
        self.cloud = cloud = Cloud(injector.rng)
        self.db = db = Database(injector)
        self.fleet = fleet = Fleet(cloud, injector)
        self.supervisor = Supervisor(cloud, db, fleet, injector)
        self.drift = drift = Drift(cloud, db, fleet, injector)
        self.history = history = HistoryChecker(cloud, db, fleet, injector)
        self.endings = EndingChecker(cloud, db, drift, history, injector)
        # This comes first, since it tells the other checks which VMs are no longer wanted.
        db.after_commit.append(self.endings.committed)
        self.amendments = Amendments(cloud, db, fleet, injector)
        db.after_commit.append(self.amendments.committed)
        self.safety = SafetyChecker(cloud, db, fleet, injector)
        HardwareChecker(cloud, fleet, injector)
        self.calls = calls = VMCalls(cloud, db, fleet, self.supervisor, injector)
        self.dispatch = dispatch = DispatchChecker(cloud, db, fleet, history, injector)
        self.aborts = aborts = AbortChecker(cloud, db, fleet, injector)
        images = ImageChecker(cloud, db, fleet, injector)
        db.after_commit += [history.committed, aborts.committed, dispatch.committed]
        fleet.on_call += [dispatch.called, aborts.called, images.called]
        db.after_commit += [SizeChecker(cloud, db, fleet, injector).committed, calls.committed]
        db.after_commit.append(GangChecker(cloud, db, injector).committed)
        db.after_commit.append(ReplicaChecker(db, injector).committed)
        self.headroom = HeadroomChecker(cloud, db, fleet.drifted, injector)
        db.after_commit.append(self.headroom.committed)
        db.after_commit.append(PreferenceChecker(cloud, db, fleet.drifted, injector).committed)
        fleet.on_start.append(calls.started)
        self.observer = Observer(fleet, drift, self.supervisor, history, injector)
        self.drains = DrainWaits(db, self.supervisor, history, injector)
        db.after_commit.append(self.drains.committed)
        self.follower = Follower(cloud, db, self.supervisor, injector)
        self.failover = FailoverChecker(cloud, db, fleet, injector)
        db.after_commit.append(self.failover.committed)
        self.rebalancing = RebalancingChecker(cloud, db, fleet, self.supervisor, injector)
        drift.on_change, fleet.on_switch_off = self._notice, self._notice_power_cut
        self.poller = InventoryPoller(
            cloud, db, fleet, self.drift, self.supervisor, history, self.safety, injector
        )
        self.wanted: list[str] = []
        self.activities: list[Activity] = [self._request] * 4
        self.activities += [self._call] * injector.rng.choice((2, 6, 30))
        self.activities += [
            self._release,
            self._plan,
            self._maintain,
            self._cancel_or_resolve,
            self._sync,
            self._abort,
            self._configure,
        ] * 2
        self.activities += [
            self._rebalance,
            self._pause,
            self._retire,
            self._occupy,
            self._record_facts,
            self._announce,
            self._change_mind,
            self._observe,
            self._amend,
        ]
        if cloud.settings["fence_after"]:
            self.activities += [self._partition] * 8
        if cloud.crowded:
            self.activities += [self._request] * 20 + [self._request_brief] * 10
        self.poll_every = injector.rng.choice((0, 2, 5))
        """Seconds between inventories; with 0 they come only now and then."""
        self.warms_up = cloud.crowded or injector.maybe(0.4)
        """Whether users begin only once some VMs run."""
        self._rng = injector.rng
        self._host_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Return once the faults have stopped and every call has its answer."""
        injector, cloud = self.injector, self.cloud
        injector.log(
            f"hosts: {[(h.id, h.cluster, *h.resources.values()) for h in cloud.hosts.values()]}"
        )
        injector.log(f"{cloud.settings['policy']}; {cloud.limits}; {cloud.quotas}")
        injector.log(f"images: {[(h.id, h.max_images, *h.images) for h in cloud.hosts.values()]}")
        injector.log(f"driver: {', '.join(sorted(cloud.operations))}; abort: {cloud.can_abort}")
        await self.supervisor.call_until_answered(lambda c: c.add_hosts(cloud.hosts.values()))
        await self.supervisor.call_until_answered(
            lambda c: c.configure(queues=cloud.queues, quotas=cloud.quotas)
        )
        injector.spawn(self.follower.follow())
        tasks = self._tasks
        tasks += [injector.spawn(self._request()) for _ in range(2)]
        if self.poll_every:
            tasks.append(injector.spawn(self._poll()))
        if self.warms_up:
            await self._until(lambda: len(self.history.booked) > 1)
        for _ in range(self._rng.choice(_STEP_COUNTS) + 4 * cloud.crowded):
            await asyncio.sleep(self._rng.choice((0.1, 2, 8)) * self._rng.random())
            tasks.append(injector.spawn(self._rng.choice(self.activities)()))
            self._inject_process_faults()
            self.drift.step()
            up = [h for h in cloud.hosts if h not in self.fleet.down and h not in cloud.retired]
            if len(up) > 1 and injector.inject(Fault.HOST_LOST, host := self._rng.choice(up)):
                self.fleet.lose(host)
                tasks.append(injector.spawn(self._recover(host)))
            elif up and injector.inject(Fault.HOST_CUT_OFF, host := self._rng.choice(up)):
                tasks.append(injector.spawn(self._cut_off(host)))
            elif len(up) > 1 and injector.inject(Fault.OUTAGE):
                hosts = self._rng.sample(up, self._rng.randint(2, len(up)))
                tasks += [injector.spawn(self._cut_off(host)) for host in hosts]
        await injector.sleep(0, 10)
        injector.stop_faults()
        while True:
            await asyncio.wait(tasks)
            if all(task.done() for task in tasks):
                self.safety.promises.pop("reach", None)
                # Without the VMs, since listing them would repair the errors that are to be found.
                await self.supervisor.call_until_answered(
                    lambda controller: controller.sync(map(self.poller.describe, cloud.hosts))
                )
                if not self._may_lose_a_host():
                    return
                await asyncio.sleep(3)

    def _may_lose_a_host(self) -> bool:
        """Whether a fence has cut a host's power, or may yet do so."""
        fleet = self.fleet
        fences = [row["id"] for row in self.db.rows(ACTIONS) if row["operation"] == "fence"]
        fences += [key for key, action in fleet.busy.items() if action.is_fence]
        return bool(fleet.down) or any(
            key not in fleet.jobs or not fleet.jobs[key].stuck for key in fences
        )

    async def _until(self, condition: Callable[[], object]) -> None:
        """Wait for something, but only for a while."""
        for _ in range(10):
            if not condition():
                await self.injector.sleep(0, 2)

    def _inject_process_faults(self) -> None:
        injector, rng = self.injector, self._rng
        if self.supervisor.serving:
            process = list(self.supervisor.serving)[-1]
            if injector.inject(Fault.CRASH):
                process.store.crash()
            elif injector.inject(Fault.RESTART):
                process.task.cancel()
            elif injector.inject(Fault.CUT_OFF):
                process.store.partition(rng.uniform(0.5, 3) * LEASE)
        # An inventory's age means nothing if the clock jumps while it is on its way.
        if not self.poller.in_flight:
            if injector.inject(Fault.CLOCK_FORWARD, leap := rng.choice((5, 30, 3600))):
                injector.skew += leap
            elif injector.inject(Fault.CLOCK_BACK, leap := rng.choice((5, 30))):
                injector.skew -= leap

    async def ask(self, kind: str, argument: Any, **arguments: Any) -> bool:
        """Run a command, by a call or through the console's queue. False if it is refused."""
        self._log_call(kind, argument)
        if self.injector.maybe(0.25):
            return await self._command(kind, **arguments)
        try:
            await self.supervisor.call_until_answered(
                lambda controller: getattr(controller, kind)(argument)
            )
        except InputError as error:
            self.injector.log(f"{kind} is refused: {error}")
            return False
        return True

    async def _command(self, kind: str, **arguments: Any) -> bool:
        self.injector.counts["console command"] += 1
        answer = await self.db.command(kind, arguments)
        self.injector.log(f"console {kind}: {answer.get('message') or answer.get('error')}")
        return bool(answer["ok"])

    def _log_call(self, kind: str, what: object) -> None:
        self.injector.counts["end of a pause" if kind == "resume" else kind] += 1
        self.injector.log(f"user: {kind} {what}")

    async def _request(self) -> None:
        await self._request_some()

    async def _request_some(self) -> list[str]:
        if self.cloud.queues and self.injector.maybe(0.8):
            application, vms = self.cloud.application()
            self._log_call("application", application)
            try:
                await self.supervisor.call_until_answered(
                    lambda controller: controller.add_application(application)
                )
            except InputError:  # The application's gang is over a limit.
                return []
        else:
            vms = [self.cloud.vm() for _ in range(self._rng.randint(1, 3))]
        return await self._request_these(vms)

    async def _request_brief(self) -> None:
        """Request a small VM with a short `ttl`, once there is reserved room that it might use."""

        def reserving() -> list[str]:
            return [row["id"] for row in self.db.rows(VMS) if row["reserved"]]

        await self._until(reserving)
        if (names := reserving()) and Operation.TERMINATE in self.cloud.operations:
            owner = self.cloud.vms[self._rng.choice(names)].application
            size = {"cpu": 1, "memory": 1024}
            await self._request_these([self.cloud.vm(resources=size, application=owner, ttl=2)])

    async def _request_these(self, vms: list[VM]) -> list[str]:
        granted = await self.ask("request", vms, vms=vms)
        for vm in vms:
            # A second try is refused if the time of one of the VMs is up by then.
            if granted or (self.db.row(VMS, vm.id) and self.cloud.ended & {v.id for v in vms}):
                self.wanted.append(vm.id)
                self._promise_vm(vm.id, released=False)
        return [vm.id for vm in vms]

    async def _call(self) -> None:
        """Make some calls on a VM: mostly one that has a host, for which the user waits a while."""
        if self.injector.maybe(0.75):
            await self._until(lambda: self.history.booked)
        if vms := [vm for vm in self.wanted if self.db.row(VMS, vm)]:
            placed = [vm for vm in vms if vm in self.history.booked]
            await self.calls.some(self._rng.choice(vms + placed * 5))

    async def _amend(self) -> None:
        await self._until(lambda: self.history.booked)
        if self.wanted:
            await self.amendments.amend(self._rng.choice(self.wanted))

    async def _observe(self) -> None:
        await self.observer.observe()

    def _notice(self, vm: str, host: str) -> None:
        if self.injector.maybe(0.4):
            self._tasks.append(self.injector.spawn(self.observer.look_at(vm, host)))

    async def _change_mind(self) -> None:
        """Request VMs, and release one at about the time when it starts."""
        vms = await self._request_some()
        await self.injector.sleep(0, 3)
        await self._release_one_of([vm for vm in vms if vm in self.wanted])

    async def _release(self) -> None:
        await self._release_one_of(self.wanted)

    async def _release_one_of(self, vms: list[str]) -> None:
        if vms:
            self.wanted.remove(vm := self._rng.choice(vms))
            del self.safety.promises[vm]
            self.cloud.released.add(vm)
            released = await self.ask("release", [vm], vms=[vm])
            if not released and Operation.TERMINATE not in self.cloud.operations:
                self.cloud.released.remove(vm)
                self.wanted.append(vm)
            self._promise_vm(vm, released=vm in self.cloud.released)

    def _promise_vm(self, vm: str, *, released: bool) -> None:
        self.safety.promise(
            vm,
            f"the {'release' if released else 'request'} of {vm}",
            lambda: (
                self.db.row(VMS, vm).get("released", True) == released
                or vm in self.fleet.drifted
                or vm in self.cloud.ended
            ),
        )

    async def _hold(self, kind: str, *hosts: str) -> bool:
        for host in hosts:
            self.safety.promises.pop(host, None)

        def kept(host: str) -> bool:
            hold = self.db.host_status(host).get("hold")
            failed_over = hold == Hold.FENCED and host in self.fleet.switched_off
            return failed_over or hold in _HOLDS.get(kind, (None,))

        first, *others = hosts
        more = {"others": others} if others else {}
        if done := await self.ask(kind, hosts if others else first, host=first, **more):
            for host in hosts:
                self.safety.promise(host, f"{kind} {host}", functools.partial(kept, host))
        return done

    async def _maintain(self) -> None:
        if self.injector.maybe(0.2):
            await self._maintain_two()
            return
        host = self._rng.choice(list(self.cloud.hosts))
        async with self._host_locks[host]:
            await self._hold(self._rng.choice(("drain", "drain", "cordon")), host)
        self.injector.spawn(self.drains.wait(host))
        if self.injector.maybe(0.7):
            await self.injector.sleep(0, 15)
            async with self._host_locks[host]:
                await self._hold("undrain", host)

    async def _maintain_two(self) -> None:
        hosts = sorted(self._rng.sample(list(self.cloud.hosts), 2))
        async with self._host_locks[hosts[0]], self._host_locks[hosts[1]]:
            self.injector.counts["drain of two hosts"] += await self._hold("drain", *hosts)
        await self.injector.sleep(0, 15)
        async with self._host_locks[host := self._rng.choice(hosts)]:
            await self._hold("undrain", host)

    def _notice_power_cut(self, host: str) -> None:
        guests = [vm for vm, at in self.fleet.guests if at == host]
        self._tasks.append(self.injector.spawn(self._recover(host, guests)))

    async def _switch_on(self, host: str, guests: list[str]) -> None:
        """Start a host whose fence has timed out, and leave it to an inventory to say so."""
        self.injector.log(f"{host} is switched on again, empty")
        self.injector.counts["host switched on before its fence is confirmed"] += 1
        self.fleet.drifted.update(guests)
        self.drift.changed = True
        self.failover.unannounced.add(host)
        self.fleet.down.remove(host)
        await self._sync()

    async def _recover(self, host: str, guests: list[str] | None = None) -> None:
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
            self.failover.by_hand.add(host)
            await self._hold("fence", host)
            self.failover.by_hand.remove(host)
            await self.injector.sleep(3, 10)
            # A fence says that nothing can start there, and a hung driver still might.
            for row in self.db.rows(ACTIONS):
                if host in (row["host"], row["source"]) and row["id"] not in self.fleet.jobs:
                    await self._command("resolve", action=row["id"], outcome=Outcome.FAILED)
            self.injector.log(f"{host} is back, empty")
            self.fleet.down.remove(host)
            # If it is lost again meanwhile, its next recovery takes over.
            while not await self._hold("undrain", host) and host not in self.fleet.down:
                await self.injector.sleep(3, 10)

    async def _cut_off(self, host: str) -> None:
        """Lose touch with a host, whose work goes on, and have an inventory say so."""
        self.fleet.cut_off.add(host)
        await self._sync()
        await self.injector.sleep(0, 2 * TIMEOUT)
        self.injector.log(f"{host} is in reach again")
        self.fleet.cut_off.discard(host)
        await self._sync()

    async def _partition(self) -> None:
        """Cut off a host that has VMs, so that there is something to fail over."""
        await self._until(lambda: self.history.booked)
        hosts = sorted({*self.history.booked.values()} - self.fleet.down)
        if hosts and not self.fleet.cut_off:
            await self._cut_off(self._rng.choice(hosts))

    async def _retire(self) -> None:
        """Drain a host and decommission it, unless it proves not to be empty."""
        host = self._rng.choice(list(self.cloud.hosts))
        async with self._host_locks[host]:
            await self._hold("drain", host)
            self.injector.spawn(self.drains.wait(host))
            await self.injector.sleep(0, 10)
            if host not in self.fleet.down and await self._decommission(host, fenced=False):
                # Whatever no inventory has shown goes down with it.
                self.fleet.lose(host)
                await self._add_again(host)
            else:
                await self._hold("undrain", host)

    async def _decommission(self, host: str, *, fenced: bool) -> bool:
        self._log_call("decommission", host)
        self.cloud.retired.add(host)
        self.cloud.ever_retired.add(host)
        for subject in host, f"load on {host}":
            self.safety.promises.pop(subject, None)
        try:
            await self.supervisor.call_until_answered(lambda c: c.decommission(host, fenced=fenced))
        except InputError as error:
            self.injector.log(f"decommission is refused: {error}")
            self.cloud.retired.remove(host)
            return False
        self.cloud.occupied.pop(host, None)
        self.safety.promise(host, f"decommission {host}", lambda: not self.db.row(HOSTS, host))
        return True

    async def _add_again(self, host: str) -> None:
        await self.injector.sleep(3, 15)
        self.injector.log(f"{host} is added again, empty")
        del self.safety.promises[host]
        self.fleet.down.remove(host)
        self.fleet.images[host].clear()
        await self.supervisor.call_until_answered(
            lambda c: c.add_hosts([self.poller.describe(host)])
        )
        self.cloud.retired.remove(host)

    async def _occupy(self) -> None:
        host = self._rng.choice(list(self.cloud.hosts))
        load = self._rng.choice(_LOADS)
        async with self._host_locks[host]:
            self._log_call("occupy", f"{host} {load}")
            self.safety.promises.pop(subject := f"load on {host}", None)
            self.cloud.occupied[host] = load
            await self.supervisor.call_until_answered(
                lambda controller: controller.occupy(host, load)
            )
            self.safety.promise(subject, f"occupy {host}", lambda: self.db.occupied(host) == load)

    async def _record_facts(self) -> None:
        if known := self.db.keys(VMS):
            facts = self.cloud.redefine(vm := self._rng.choice(known))
            self._log_call("facts", f"{vm} {facts}")
            # One try only: by a second try, the facts may no longer be the newest.
            try:
                await self.supervisor.call(lambda controller: controller.record_facts({vm: facts}))
            except Unanswered:
                return
            stored = self.dispatch.revision(vm)
            # A VM that was forgotten meanwhile has no facts, even if it is found again.
            kept = stored is None or stored >= facts.data["revision"]
            if not kept and vm not in self.fleet.drifted:
                self.injector.fail(f"acknowledged but lost: the facts of {vm}")

    async def _sync(self) -> None:
        await self.poller.take()

    async def _poll(self) -> None:
        while self.injector.chances:
            self._tasks.append(self.injector.spawn(self._sync()))
            await self.injector.sleep(0.5 * self.poll_every, 1.5 * self.poll_every)

    async def _rebalance(self) -> None:
        cluster = self._rng.choice(self.cloud.clusters)
        await self.rebalancing.preview(cluster)
        await self.ask("rebalance", cluster, cluster=cluster)
        for plan in self.db.rows(PLANS):
            if plan["expires_at"] and not plan["ended_at"] and self.injector.maybe(0.7):
                await self.ask("approve", plan["id"], plan=plan["id"])

    async def _plan(self) -> None:
        """Submit a random plan, made with no regard for room or rules."""
        # Early on few VMs run, and a plan could hardly do anything but deploy.
        await self.injector.sleep(0, 10)
        rng, homes = self._rng, self.fleet.homes
        actions: list[Action] = []
        for vm in rng.sample(list(self.cloud.vms), min(3, len(self.cloud.vms))):
            home = homes.get(vm)
            target = rng.choice([host for host in self.cloud.hosts if host != home])
            after = [action.vm for action in actions[-1:] if self.injector.maybe(0.5)]
            if home is None:
                actions.append(Action.deploy(vm, host=target, after=after))
            elif self.fleet.guests[vm, home] == "off":
                actions.append(Action.resume(vm, host=home, after=after))
            elif self.injector.maybe(0.5):
                actions.append(Action.migrate(vm, source=home, host=target, after=after))
            else:
                self.cloud.stopped.add(vm)
                actions += [Action.poweroff(vm, host=home), Action.resume(vm, host=home)]
        if self.injector.maybe(0.2):
            target = rng.choice(list(self.cloud.hosts))
            actions.append(Action.prefetch(self.cloud.image(), host=target))
        names = (f"{OUTSIDE}{index}-{len(self.injector.trace)}" for index in range(len(actions)))
        plan = Plan(
            [
                attrs.evolve(action, name=name, data=data_of(name))
                for action, name in zip(actions, names, strict=True)
            ]
        )
        self._log_call("plan", "; ".join(map(str, actions)))
        if self.injector.maybe(0.25):
            await self._command("apply", **Submit(plan).to_arguments())
            return
        await self._hand_in(lambda controller: controller.submit(plan))

    async def _announce(self) -> None:
        image = self.cloud.image()
        hosts = self._rng.choice([None, self._rng.sample(list(self.cloud.hosts), 2)])
        self._log_call("announcement", f"{image} on {hosts}")
        if self.injector.maybe(0.25):
            await self._command("prefetch", image=image, hosts=hosts)
            return
        try:
            await self._hand_in(lambda controller: controller.prefetch(image, hosts))
        except InputError as error:
            if Operation.PREFETCH in self.cloud.operations and "is fenced" not in str(error):
                raise

    async def _hand_in(self, call: Callable[[Controller], Awaitable[Receipt]]) -> None:
        """Try once to have actions accepted. Those that are must be in the database."""
        try:
            receipt = await self.supervisor.call(call)
        except Unanswered:
            return
        except InputError as error:
            if not any(f"unknown host {host!r}" in str(error) for host in self.cloud.ever_retired):
                raise
            return
        for action in receipt.accepted:
            if not self.db.action(action.id):
                self.injector.fail(f"acknowledged but lost: {action}")

    async def _cancel_or_resolve(self) -> None:
        if rows := self.db.rows(ACTIONS):
            row = self._rng.choice(rows)
            job = self.fleet.jobs.get(row["id"])
            if job is None:
                self.cloud.stopped.add(row["vm"])
                await self.ask("cancel", row["id"], action=row["id"])
            elif job.outcome is not Outcome.RUNNING:
                self._log_call("resolve", row["id"])
                await self._command("resolve", action=row["id"], outcome=job.outcome)

    async def _abort(self) -> None:
        """Abort an open action: mostly one in flight, for which the operator waits a while."""
        await self._until(lambda: self.fleet.busy)
        if keys := self.db.keys(ACTIONS):
            await self.abort(self._rng.choice([*keys, *list(self.fleet.busy) * 3]))

    async def abort(self, key: int) -> None:
        self.aborts.asked.add(key)
        if row := self.db.row(ACTIONS, key):
            self.cloud.stopped.add(row["vm"])
        if await self.ask("abort", key, action=key):
            self.safety.promise(
                f"#{key}",
                f"the abort of #{key}",
                lambda: self.db.row(ACTIONS, key).get("aborting", True),
            )
        elif self.cloud.can_abort and self.db.row(ACTIONS, key):
            self.injector.fail(f"the abort of #{key} is refused, although it is open")

    async def _configure(self) -> None:
        """Change the caps and the policy, mostly while actions are in flight."""
        await self._until(lambda: self.fleet.busy)
        caps, policy = self.cloud.caps(), self._rng.choice(("spread", "pack"))
        self._log_call("configure", f"{caps} {policy}")
        await self.supervisor.configure(attrs.evolve(self.cloud.limits, **caps), policy=policy)

    async def _pause(self) -> None:
        cluster = self._rng.choice([None, *self.cloud.clusters])
        await self.ask("pause", cluster, cluster=cluster)
        await self.injector.sleep(0, 8)
        await self.ask("resume", None, cluster=None)
