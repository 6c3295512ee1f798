"""What users do with their VMs. Each acknowledged call must stay in the database."""

from tests.faults.supervisor import Unanswered
from tests.faults.world import Actor
from vmplan.cluster.vm import VM
from vmplan.errors import InputError
from vmplan.plan.action import Operation
from vmplan.state.persistence.tables import VMS
from vmplan.tenants.application import Application


class VMUsers(Actor):
    async def request(self) -> None:
        await self._request_some()

    async def _request_some(self) -> list[str]:
        if self.cloud.queues and self.injector.maybe(0.8):
            return await self._request_with(*self.cloud.application())
        return await self.request_these([self.cloud.vm() for _ in range(self.rng.randint(1, 3))])

    async def request_burst(self) -> None:
        await self._request_with(*self.cloud.burst())

    async def _request_with(self, application: Application | None, vms: list[VM]) -> list[str]:
        if application is not None:
            self.world.log_call("application", application)
            try:
                await self.supervisor.call_until_answered(
                    lambda controller: controller.add_application(application)
                )
            except InputError:  # The application's gang is over a limit.
                return []
        return await self.request_these(vms)

    async def request_brief(self) -> None:
        """Request a small VM with a short `ttl`, once there is reserved room that it might use."""

        def reserving() -> list[str]:
            return [row["id"] for row in self.db.rows(VMS) if row["reserved"]]

        await self.world.until(reserving)
        if (names := reserving()) and Operation.TERMINATE in self.cloud.operations:
            owner = self.cloud.vms[self.rng.choice(names)].application
            size = {"cpu": 1, "memory": 1024}
            await self.request_these([self.cloud.vm(resources=size, application=owner, ttl=2)])

    async def request_these(self, vms: list[VM]) -> list[str]:
        granted = await self.world.ask("request", vms, vms=vms)
        for vm in vms:
            # A second try is refused if the time of one of the VMs is up by then.
            if granted or (self.db.row(VMS, vm.id) and self.cloud.ended & {v.id for v in vms}):
                self.world.wanted.append(vm.id)
                self._promise_vm(vm.id, released=False)
        return [vm.id for vm in vms]

    async def call(self) -> None:
        """Make some calls on a VM: mostly one that has a host, for which the user waits a while."""
        if self.injector.maybe(0.75):
            await self.world.until(lambda: self.world.history.booked)
        if vms := [vm for vm in self.world.wanted if self.db.row(VMS, vm)]:
            placed = [vm for vm in vms if vm in self.world.history.booked]
            await self.world.calls.some(self.rng.choice(vms + placed * 5))

    async def amend(self) -> None:
        await self.world.until(lambda: self.world.history.booked)
        if self.world.wanted:
            await self.world.amendments.amend(self.rng.choice(self.world.wanted))

    async def change_mind(self) -> None:
        """Request VMs, and release one at about the time when it starts."""
        vms = await self._request_some()
        await self.injector.sleep(0, 3)
        await self._release_one_of([vm for vm in vms if vm in self.world.wanted])

    async def release(self) -> None:
        await self._release_one_of(self.world.wanted)

    async def _release_one_of(self, vms: list[str]) -> None:
        if vms:
            self.world.wanted.remove(vm := self.rng.choice(vms))
            del self.world.safety.promises[vm]
            self.cloud.released.add(vm)
            released = await self.world.ask("release", [vm], vms=[vm])
            if not released and Operation.TERMINATE not in self.cloud.operations:
                self.cloud.released.remove(vm)
                self.world.wanted.append(vm)
            self._promise_vm(vm, released=vm in self.cloud.released)

    def _promise_vm(self, vm: str, *, released: bool) -> None:
        self.world.safety.promise(
            vm,
            f"the {'release' if released else 'request'} of {vm}",
            lambda: (
                self.db.row(VMS, vm).get("released", True) == released
                or vm in self.fleet.drifted
                or vm in self.cloud.ended
            ),
        )

    async def record_facts(self) -> None:
        if known := self.db.keys(VMS):
            facts = self.cloud.redefine(vm := self.rng.choice(known))
            self.world.log_call("facts", f"{vm} {facts}")
            # One try only: by a second try, the facts may no longer be the newest.
            try:
                await self.supervisor.call(lambda controller: controller.record_facts({vm: facts}))
            except Unanswered:
                return
            stored = self.world.dispatch.revision(vm)
            # A VM that was forgotten meanwhile has no facts, even if it is found again.
            kept = stored is None or stored >= facts.data["revision"]
            if not kept and vm not in self.fleet.drifted:
                self.injector.fail(f"acknowledged but lost: the facts of {vm}")
