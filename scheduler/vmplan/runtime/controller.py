"""The scheduler's cycle and the executor together."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from vmplan import values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host, HostUsage
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wake
from vmplan.plan.limits import Limits
from vmplan.plan.submission import Receipt
from vmplan.planners.planner import Planner
from vmplan.planners.policy import Filter, Policy
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.runtime.client import BaseClient
from vmplan.runtime.driver import Driver, abilities_of
from vmplan.runtime.engine import Clock, Database, Setup, running
from vmplan.runtime.rebalancer import Rebalanced
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.state.commands.alerts import Alert
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.hosts import AddHosts, Cordon, Decommission, Drain, Fence, Undrain
from vmplan.state.commands.images import Prefetch
from vmplan.state.commands.inventory import Observe, Occupy, Sync
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Perform, Reboot, Start, Stop
from vmplan.state.commands.tenants import AddApplications, Configure, RemoveApplication
from vmplan.state.commands.vms import Adopt, RecordFacts, Release, Request, Retry, Withdraw
from vmplan.state.observations import Seen
from vmplan.state.queries import tenancy
from vmplan.state.queries.drain import DrainStatus, drain_status
from vmplan.state.queries.tenancy import ApplicationStatus, Usage
from vmplan.state.state import Settings, State
from vmplan.state.sync.report import InventoryReport, Synced
from vmplan.stores.location import DEFAULT_LEASE
from vmplan.tenants.accounts import key_of
from vmplan.tenants.application import Application
from vmplan.tenants.queues import Queue, Quota, Tree

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Controller(BaseClient):
    """Places requested VMs on hosts, and executes the plans. Repeating a call is harmless."""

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
        tuning: Tuning | None = None,
        rebalancing: Rebalancing | None = None,
        queues: Iterable[Queue] | None = None,
        quotas: Iterable[Quota] | None = None,
        tick: float | None = 1.0,
        standby: bool = False,
        lease: float = DEFAULT_LEASE,
        shard: str | None = None,
        clock: Clock | None = None,
        metrics: "CollectorRegistry | None" = None,
    ) -> AsyncIterator[Self]:
        """As `Executor.open`, with the settings of the cycle.

        `policy` is "spread", "pack" or a scorer. Scorers and filters run on another thread.
        `queues` and `quotas` replace the stored ones, which stay if they are not given. They are
        replaced before anything is sent, and before any queued command runs.
        """
        tuning = values.instance(Tuning() if tuning is None else tuning, Tuning, "tuning")
        rebalancing = Rebalancing() if rebalancing is None else rebalancing
        filters = values.listed(filters, "filters")
        queues = None if queues is None else Tree(queues).given
        configure = Configure(queues, quotas)
        setup = Setup(
            database=database,
            driver=driver,
            settings=Settings(
                values.instance(Limits() if limits is None else limits, Limits, "limits"),
                values.instance(Window() if window is None else window, Window, "window"),
                tuning,
                policy if isinstance(policy, str) else "custom",
                filtered=bool(filters),
                rebalancing=values.instance(rebalancing, Rebalancing, "rebalancing"),
                driver=abilities_of(driver),
            ),
            planner=Planner(policy, filters, tuning),
            first_step=None if queues is None and quotas is None else configure.run,
            tick=tick,
            standby=standby,
            lease=lease,
            shard=shard,
            clock=clock,
            metrics=metrics,
        )
        async with running(setup) as engine:
            yield cls(engine)

    async def add_hosts(self, hosts: Iterable[Host]) -> None:
        """Add hosts. A known ID takes the new description, and keeps its VMs and claims."""
        await self._execute(AddHosts(hosts))

    async def adopt(self, vms: Iterable[VM], *, host: str) -> None:
        """Record VMs that already run on a host, even past its capacity. Nothing is sent.

        An unsent deploy of such a VM is cancelled. A sent deploy is followed to its end.
        """
        await self._execute(Adopt(host, (), vms, trust_books=True))

    async def request(self, vms: Iterable[VM]) -> None:
        """Ask for VMs to be placed and started. Returns once the request is committed."""
        await self._execute(Request(vms))

    async def release(self, vms: Iterable[str]) -> None:
        """Terminate VMs, or withdraw those that were not sent yet. Unknown IDs are passed over."""
        await self._execute(Release(vms))

    async def withdraw(self, vms: Iterable[str]) -> None:
        """Release only those of some VMs that have no host and were not sent to one."""
        await self._execute(Withdraw(vms))

    async def retry(self, vms: Iterable[str]) -> None:
        """Forget the failures of VMs that are parked or backing off, and try them at once."""
        await self._execute(Retry(vms))

    async def update(self, vms: Iterable[VM]) -> None:
        """Describe known VMs anew. A VM that then breaks a hard rule is migrated."""
        await self._execute(Update(vms))

    async def stop(self, vms: Iterable[str]) -> Receipt:
        """Power VMs off, after their open actions. They keep their hosts and their room."""
        return await self._execute(Stop(vms))

    async def start(self, vms: Iterable[str]) -> Receipt:
        """Start VMs that are off, after their open actions."""
        return await self._execute(Start(vms))

    async def reboot(self, vms: Iterable[str]) -> Receipt:
        """Reboot running VMs, after their open actions."""
        return await self._execute(Reboot(vms))

    async def move(self, vm: str, to: str | None = None) -> Receipt:
        """Migrate a VM, with those that must stay with it. Without `to`, the policy chooses."""
        return await self._execute(Move(vm, to))

    async def resize(self, vm: str, resources: Mapping[str, float]) -> Receipt:
        """Change the named resources of a VM, within its quotas. It moves first if it must."""
        return await self._execute(Resize(vm, resources))

    async def perform(self, vm: str, operation: str, data: Any = None) -> Receipt:
        """Have the driver do an operation of your own on a VM, after the VM's open actions."""
        return await self._execute(Perform([values.name(vm, "vm")], operation, data))

    async def observe(
        self, vm: str, state: Seen, *, host: str | None = None, detail: str = ""
    ) -> bool:
        """Record one fact about a VM, seen on `host` if given. Returns whether that is news."""
        return await self._execute(Observe(vm, state, host, detail))

    async def prefetch(self, image: str, hosts: Iterable[str] | None = None) -> Receipt:
        """Announce an image, so that some hosts, or all that take VMs, fetch it ahead of its use.

        The receipt has an action for each host that lacks the image and is not fetching it yet.
        """
        named = None if hosts is None else values.listed(hosts, "hosts")
        return await self._execute(Prefetch(image, named))

    async def record_facts(self, facts: Mapping[str, Facts]) -> None:
        """Store what the back end knows of VMs, by their IDs. Unknown IDs are passed over."""
        await self._execute(RecordFacts(facts))

    async def sync(
        self,
        hosts: Iterable[Host],
        *,
        running: Mapping[str, Iterable[VM]] | None = None,
        off: Mapping[str, Iterable[VM]] | None = None,
        unreachable: Mapping[str, str] | None = None,
        disabled: Mapping[str, str] | None = None,
        unmanaged: Mapping[str, Iterable[Unmanaged]] | None = None,
        facts: Mapping[str, Facts] | None = None,
        crashed: Mapping[str, str] | None = None,
        readmit: bool = True,
        age: float | None = None,
    ) -> Synced:
        """Take in an inventory, gathered within the last `age` seconds. It undoes nothing newer.

        A host that is missing, unreachable or disabled takes no VMs until a later inventory says
        otherwise. `running`, `off` and `unmanaged` cover only the hosts that are their keys. An
        invalid host or VM is set aside. Without `readmit`, a decommissioned host stays out. Without
        `age`, the inventory counts as up to a minute old, but as newer than the ones before it.
        `crashed` names those of the VMs that are off which did not shut down, each with the cause.
        """
        report = InventoryReport.of(
            hosts,
            self._writer.clock(),
            age=age,
            running=running,
            off=off,
            unreachable=unreachable or {},
            disabled=disabled or {},
            unmanaged=unmanaged,
            facts=facts,
            crashed=crashed,
            readmit=readmit,
        )
        return await self._execute(Sync(report))

    async def occupy(self, host: str, resources: Mapping[str, float]) -> None:
        """Say how much of a host is in use, in all, by load that someone else manages."""
        await self._execute(Occupy(host, resources))

    async def cordon(self, host: str) -> None:
        """Place no new VMs on a host."""
        await self._execute(Cordon(host))

    async def drain(self, host: str) -> None:
        """Cordon a host and move its VMs away. Returns at once; `drain_status` follows it."""
        await self._execute(Drain(host))

    async def undrain(self, host: str) -> None:
        """Put a host back in service, and call off the unsent moves of its drain."""
        await self._execute(Undrain(host))

    async def fence(self, host: str) -> None:
        """Confirm that a host runs nothing and cannot start to. Its VMs are placed again."""
        await self._execute(Fence(host))

    async def decommission(self, host: str, *, fenced: bool = False) -> None:
        """Forget a host. A host that still has VMs is refused, unless it is fenced."""
        await self._execute(Decommission(host, fenced))

    async def rebalance(self, cluster: str = "default", *, dry_run: bool = False) -> Rebalanced:
        """Plan moves that repair broken rules and even out or pack a cluster, and submit them."""
        values.name(cluster, "cluster")
        values.instance(dry_run, bool, "dry_run")
        return await self._engine.rebalancer.rebalance(cluster, dry_run=dry_run)

    async def report_usage(self, usage: Mapping[str, Mapping[str, float]]) -> None:
        """Say what VMs really use, by their IDs. Only rebalancing uses it, and it is not stored."""
        await self._engine.rebalancer.report_usage(usage)

    async def configure(
        self, *, queues: Iterable[Queue] | None = None, quotas: Iterable[Quota] | None = None
    ) -> None:
        """Replace the queues, the quotas or both. What runs stays, even past a lower limit."""
        await self._execute(Configure(queues, quotas))

    async def add_application(self, application: Application) -> None:
        """Admit an application, so that VMs can name it. A finished application starts anew."""
        await self._execute(AddApplications([application]))

    async def remove_application(self, application: str) -> None:
        """Release an application's VMs and placeholders, and forget it once they are gone."""
        await self._execute(RemoveApplication(application))

    def application(self, application: str) -> ApplicationStatus:
        state = self._writer.state
        record = state.tenants.get(values.name(application, "application"))
        return tenancy.application_status(state, record)

    def account(
        self,
        *,
        user: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        application: str | None = None,
    ) -> Usage:
        """The books and the limits of a queue, an application, or a user or group in a queue."""
        return tenancy.usage_of(self._writer.state, key_of(user, group, queue, application))

    def usage(
        self,
        *,
        user: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        application: str | None = None,
    ) -> Mapping[str, float]:
        """The assumed resources of that `account`."""
        return self.account(user=user, group=group, queue=queue, application=application).assumed

    async def alert(self, source: str, text: str | None) -> None:
        """Show a back end's trouble in the status, until it is called again with None."""
        await self._execute(Alert(source, text))

    def drain_status(self, host: str) -> DrainStatus:
        """How far a host's drain has come, and what blocks it."""
        writer = self._writer
        return drain_status(writer.state, values.name(host, "host"), writer.clock())

    def vms(self) -> list[str]:
        """The IDs of all known VMs, with a host or without."""
        return sorted(self._writer.state.inventory.vms)

    def vm(self, vm: str) -> VM | None:
        """A known VM as it was described."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and record.vm

    def facts(self, vm: str) -> Facts | None:
        """What the back end has recorded of a VM, if anything."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and record.facts

    def host(self, host: str) -> HostUsage:
        """One host's capacity, and how much of it is allocated, claimed and free."""
        return self._writer.state.inventory.book(values.name(host, "host")).usage()

    def decommissioned(self) -> set[str]:
        """The hosts that a `sync` without `readmit` leaves out."""
        return set(self._writer.state.inventory.retired)

    def hosts(self) -> list[HostUsage]:
        """What `host` returns, for every host in the order of their IDs."""
        return [book.usage() for _, book in sorted(self._writer.state.inventory.hosts.items())]

    async def idle(self) -> None:
        """Wait until nothing is READY or APPLYING, and a fresh cycle finds nothing to start."""
        subscribers, cycles = self._engine.subscribers, self._engine.cycles

        def force_cycle(state: State, now: float) -> int | None:
            state.wakeups.wake(Wake.NOW)
            return None if state.in_motion else state.ledger.next_id

        def quiet(state: State) -> tuple[int, bool] | None:
            if state.in_motion or state.wakeups.urgent or cycles.running:
                return None
            return state.ledger.next_id, bool(state.inventory.unseen)

        # Only a cycle that began at rest, and added no action, shows that nothing is left to start.
        # Requests that came meanwhile do not wait for their window either.
        while True:
            before = await self._writer.call(force_cycle)
            after, unseen = await subscribers.until(EVERY_COMMIT, quiet)
            if before == after and not unseen:
                return
