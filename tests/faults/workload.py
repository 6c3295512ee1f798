"""One seed's schedule: random activities, and the faults that come from outside the controller."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from tests.faults.host_operator import HostOperator
from tests.faults.injector import Fault
from tests.faults.plan_operator import PlanOperator
from tests.faults.store import LEASE
from tests.faults.vm_users import VMUsers
from tests.faults.world import Actor, World
from vmplan.state.persistence.tables import ACTIONS

_STEP_COUNTS = 3, 3, 5, 5, 8, 18
"""How many things users do. Most faults need few, and a short trace is easier to read."""
_BURSTS = 0.08
"""The share of the seeds that begin with a backlog of like VMs."""

Activity = Callable[[], Coroutine[Any, Any, None]]


class Workload(Actor):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        cloud, injector = world.cloud, world.injector
        self.users = VMUsers(world)
        self.hosts = HostOperator(world)
        self.plans = PlanOperator(world)
        world.drift.on_change, world.fleet.on_switch_off = self._notice, self.hosts.notice_power_cut
        self.activities: list[Activity] = [self.users.request] * 4
        self.activities += [self.users.call] * injector.rng.choice((2, 6, 30))
        self.activities += [
            self.users.release,
            self.plans.plan,
            self.hosts.maintain,
            self.plans.cancel_or_resolve,
            world.sync,
            self.plans.abort,
            self.plans.configure,
        ] * 2
        self.activities += [
            self.plans.rebalance,
            self.plans.pause,
            self.hosts.retire,
            self.hosts.occupy,
            self.users.record_facts,
            self.plans.announce,
            self.users.change_mind,
            world.observer.observe,
            self.users.amend,
        ]
        if cloud.settings["fence_after"]:
            self.activities += [self.hosts.partition] * 8
        if cloud.crowded:
            self.activities += [self.users.request] * 20 + [self.users.request_brief] * 10
        self.poll_every = injector.rng.choice((0, 2, 5))
        """Seconds between inventories; with 0 they come only now and then."""
        self.warms_up = cloud.crowded or injector.maybe(0.4)
        """Whether users begin only once some VMs run."""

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
        injector.spawn(self.world.follower.follow())
        tasks = self.world.tasks
        tasks += [injector.spawn(self.users.request()) for _ in range(2)]
        if injector.maybe(_BURSTS):
            tasks.append(injector.spawn(self.users.request_burst()))
        if self.poll_every:
            tasks.append(injector.spawn(self._poll()))
        if self.warms_up:
            await self.world.until(lambda: len(self.world.history.booked) > 1)
        for _ in range(self.rng.choice(_STEP_COUNTS) + 4 * cloud.crowded):
            await asyncio.sleep(self.rng.choice((0.1, 2, 8)) * self.rng.random())
            tasks.append(injector.spawn(self.rng.choice(self.activities)()))
            self._inject_process_faults()
            self.world.drift.step()
            up = [h for h in cloud.hosts if h not in self.fleet.down and h not in cloud.retired]
            if len(up) > 1 and injector.inject(Fault.HOST_LOST, host := self.rng.choice(up)):
                self.fleet.lose(host)
                tasks.append(injector.spawn(self.hosts.recover(host)))
            elif up and injector.inject(Fault.HOST_CUT_OFF, host := self.rng.choice(up)):
                tasks.append(injector.spawn(self.hosts.cut_off(host)))
            elif len(up) > 1 and injector.inject(Fault.OUTAGE):
                hosts = self.rng.sample(up, self.rng.randint(2, len(up)))
                tasks += [injector.spawn(self.hosts.cut_off(host)) for host in hosts]
        await injector.sleep(0, 10)
        injector.stop_faults()
        while True:
            await asyncio.wait(tasks)
            if all(task.done() for task in tasks):
                self.world.safety.promises.pop("reach", None)
                # Without the VMs, since listing them would repair the errors that are to be found.
                await self.supervisor.call_until_answered(
                    lambda controller: controller.sync(map(self.world.poller.describe, cloud.hosts))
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

    def _inject_process_faults(self) -> None:
        injector, rng = self.injector, self.rng
        if self.supervisor.serving:
            process = list(self.supervisor.serving)[-1]
            if injector.inject(Fault.CRASH):
                process.store.crash()
            elif injector.inject(Fault.RESTART):
                process.task.cancel()
            elif injector.inject(Fault.CUT_OFF):
                process.store.partition(rng.uniform(0.5, 3) * LEASE)
        # An inventory's age means nothing if the clock jumps while it is on its way.
        if not self.world.poller.in_flight:
            if injector.inject(Fault.CLOCK_FORWARD, leap := rng.choice((5, 30, 3600))):
                injector.skew += leap
            elif injector.inject(Fault.CLOCK_BACK, leap := rng.choice((5, 30))):
                injector.skew -= leap

    def _notice(self, vm: str, host: str) -> None:
        if self.injector.maybe(0.4):
            self.world.tasks.append(self.injector.spawn(self.world.observer.look_at(vm, host)))

    async def _poll(self) -> None:
        while self.injector.chances:
            self.world.tasks.append(self.injector.spawn(self.world.sync()))
            await self.injector.sleep(0.5 * self.poll_every, 1.5 * self.poll_every)
