"""The scheduler's cycle and the executor together."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Self

from vmplan import values
from vmplan.cluster.host import Host, HostUsage
from vmplan.cluster.vm import VM
from vmplan.plan.limits import Limits
from vmplan.planners.placement import Filter, Placement, Policy
from vmplan.planners.window import Window
from vmplan.runtime.driver import Driver
from vmplan.runtime.engine import Clock, Database, Setup, running
from vmplan.runtime.followers import EVERY_COMMIT
from vmplan.runtime.front import Front
from vmplan.state.state import Settings, State


class Controller(Front):
    """Places requested VMs on hosts, and executes the plans. Asking twice is harmless."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        database: Database,
        driver: Driver,
        *,
        limits: Limits | None = None,
        window: Window | None = None,
        policy: Policy = "spread",
        filters: Iterable[Filter] = (),
        tick: float | None = 1.0,
        standby: bool = False,
        clock: Clock | None = None,
    ) -> AsyncIterator[Self]:
        """As `Executor.open`, with the settings of the cycle.

        `policy` is "spread", "pack" or a scorer. Scorers and filters run on another thread.
        """
        setup = Setup(
            database=database,
            driver=driver,
            settings=Settings(
                values.instance(Limits() if limits is None else limits, Limits, "limits"),
                values.instance(Window() if window is None else window, Window, "window"),
            ),
            placement=Placement(policy, values.listed(filters, "filters")),
            tick=tick,
            standby=standby,
            clock=clock,
        )
        async with running(setup) as engine:
            yield cls(engine)

    async def add_hosts(self, hosts: Iterable[Host]) -> None:
        """Add hosts. A known ID takes the new description, and keeps its VMs and claims."""
        checked = values.list_of(hosts, Host, "hosts")
        await self._writer.call(lambda state, now: state.inventory.add_hosts(checked))

    async def adopt(self, vms: Iterable[VM], *, host: str) -> None:
        """Record VMs that already run on a host, even past its capacity. Nothing is sent.

        An unsent deploy of such a VM is cancelled. One that was sent is followed to its end.
        """
        checked, host = values.list_of(vms, VM, "vms"), values.name(host, "host")
        await self._writer.call(lambda state, now: state.adopt(checked, host, now))

    async def request(self, vms: Iterable[VM]) -> None:
        """Ask for VMs to be placed and started. Returns once the request is committed."""
        checked = values.list_of(vms, VM, "vms")
        await self._writer.call(lambda state, now: state.request(checked, now))

    async def release(self, vms: Iterable[str]) -> None:
        """Terminate VMs, or withdraw those that were not sent yet. Unknown IDs are passed over."""
        ids = [values.name(vm, f"vms[{i}]") for i, vm in enumerate(values.listed(vms, "vms"))]
        await self._writer.call(lambda state, now: state.release(ids, now))

    def host(self, host: str) -> HostUsage:
        """One host's capacity, and how much of it is allocated, claimed and free."""
        return self._writer.state.inventory.book(values.name(host, "host")).usage()

    async def idle(self) -> None:
        """Wait until nothing is READY or APPLYING, and a fresh cycle finds nothing to start."""
        followers, cycles = self._engine.followers, self._engine.cycles

        def force_cycle(state: State, now: float) -> int | None:
            state.cadence.urgent = True
            return None if state.in_motion else state.ledger.next_id

        def quiet(state: State) -> tuple[int, bool] | None:
            if state.in_motion or state.cadence.urgent or cycles.running:
                return None
            return state.ledger.next_id, bool(state.inventory.unseen)

        # Only a cycle that began at rest, and added no action, shows that nothing is left to start.
        # Requests that came meanwhile do not sit out their window either.
        while True:
            before = await self._writer.call(force_cycle)
            after, unseen = await followers.until(EVERY_COMMIT, quiet)
            if before == after and not unseen:
                return
