"""What an operator does with plans and actions. An action is resolved only as it really ended."""

from collections.abc import Awaitable, Callable

import attrs

from tests.faults.cloud import OUTSIDE, data_of
from tests.faults.supervisor import Unanswered
from tests.faults.world import Actor
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.submission import Plan, Receipt
from vmplan.runtime.controller import Controller
from vmplan.state.commands.plans import Submit
from vmplan.state.persistence.tables import ACTIONS, PLANS


class PlanOperator(Actor):
    async def rebalance(self) -> None:
        cluster = self.rng.choice(self.cloud.clusters)
        await self.world.rebalancing.preview(cluster)
        await self.world.ask("rebalance", cluster, cluster=cluster)
        for plan in self.db.rows(PLANS):
            if plan["expires_at"] and not plan["ended_at"] and self.injector.maybe(0.7):
                await self.world.ask("approve", plan["id"], plan=plan["id"])

    async def plan(self) -> None:
        """Submit a random plan, made with no regard for room or rules."""
        # Early on few VMs run, and a plan could hardly do anything but deploy.
        await self.injector.sleep(0, 10)
        rng, homes = self.rng, self.fleet.homes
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
        self.world.log_call("plan", "; ".join(map(str, actions)))
        if self.injector.maybe(0.25):
            await self.world.command("apply", **Submit(plan).to_arguments())
            return
        await self._hand_in(lambda controller: controller.submit(plan))

    async def announce(self) -> None:
        image = self.cloud.image()
        hosts = self.rng.choice([None, self.rng.sample(list(self.cloud.hosts), 2)])
        self.world.log_call("announcement", f"{image} on {hosts}")
        if self.injector.maybe(0.25):
            await self.world.command("prefetch", image=image, hosts=hosts)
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

    async def cancel_or_resolve(self) -> None:
        if rows := self.db.rows(ACTIONS):
            row = self.rng.choice(rows)
            job = self.fleet.jobs.get(row["id"])
            if job is None:
                self.cloud.stopped.add(row["vm"])
                await self.world.ask("cancel", row["id"], action=row["id"])
            elif job.outcome is not Outcome.RUNNING:
                self.world.log_call("resolve", row["id"])
                await self.world.command("resolve", action=row["id"], outcome=job.outcome)

    async def abort(self) -> None:
        """Abort an open action: mostly one in flight, for which the operator waits a while."""
        await self.world.until(lambda: self.fleet.busy)
        if keys := self.db.keys(ACTIONS):
            await self.world.abort(self.rng.choice([*keys, *list(self.fleet.busy) * 3]))

    async def configure(self) -> None:
        """Change the caps and the policy, mostly while actions are in flight."""
        await self.world.until(lambda: self.fleet.busy)
        caps, policy = self.cloud.caps(), self.rng.choice(("spread", "pack"))
        self.world.log_call("configure", f"{caps} {policy}")
        await self.supervisor.configure(attrs.evolve(self.cloud.limits, **caps), policy=policy)

    async def pause(self) -> None:
        cluster = self.rng.choice([None, *self.cloud.clusters])
        await self.world.ask("pause", cluster, cluster=cluster)
        await self.injector.sleep(0, 8)
        await self.world.ask("resume", None, cluster=None)
