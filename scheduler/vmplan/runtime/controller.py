"""The scheduler's cycle and the executor together."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from vmplan import values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.hardware import Allocation
from vmplan.cluster.host import Host, HostUsage
from vmplan.cluster.record import VMState, VMStateName
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wake
from vmplan.plan.limits import Limits
from vmplan.plan.submission import Receipt
from vmplan.planners.planner import Planner
from vmplan.planners.policy import Filter, Policy
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.runtime.client import BaseClient
from vmplan.runtime.driver import AnyDriver, abilities_of
from vmplan.runtime.engine import Clock, Database, Setup
from vmplan.runtime.opening import Opening
from vmplan.runtime.rebalancer import Rebalanced
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.state.commands.alerts import Alert
from vmplan.state.commands.descriptions import Update
from vmplan.state.commands.hosts import AddHosts, Cordon, Decommission, Drain, Fence, Undrain
from vmplan.state.commands.images import Prefetch
from vmplan.state.commands.inventory import Observe, Occupy, Sync
from vmplan.state.commands.moves import Move, Resize
from vmplan.state.commands.operations import Perform, Reboot, Start, Stop
from vmplan.state.commands.retries import ForgetFailures
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.commands.tenants import AddApplications, Configure, RemoveApplication
from vmplan.state.commands.vms import Adopt, RecordFacts, Release, Request, Withdraw
from vmplan.state.observations import Seen
from vmplan.state.queries import tenancy
from vmplan.state.queries.drain import DrainStatus, drain_end, drain_status
from vmplan.state.queries.events import Checkpoint
from vmplan.state.queries.tenancy import ApplicationStatus, Usage
from vmplan.state.queries.vms import VMQuery, VMStatus, find, vm_status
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
    def open(
        cls,
        database: Database,
        driver: AnyDriver,
        *,
        limits: Limits | None = None,
        window: Window | None = None,
        policy: Policy = "spread",
        filters: Iterable[Filter] = (),
        tuning: Tuning | None = None,
        rebalancing: Rebalancing | None = None,
        queues: Iterable[Queue] | None = None,
        quotas: Iterable[Quota] | None = None,
        headroom: int = 0,
        fence_after: float | None = None,
        tick: float | None = 1.0,
        standby: bool = False,
        lease: float = DEFAULT_LEASE,
        shard: str | None = None,
        clock: Clock | None = None,
        metrics: "CollectorRegistry | None" = None,
    ) -> Opening[Self, AnyDriver]:
        """As `Executor.open`, with the settings of the cycle.

        `policy` is "spread", "pack" or a scorer. Scorers and filters run on another thread.
        `queues` and `quotas` replace the stored ones, which stay if they are not given. They are
        replaced before anything is sent, and before any queued command runs.
        """
        tenancy = _tenancy(None if queues is None else Tree(queues).given, quotas)
        settings, planner = Reconfigure(
            limits=limits,
            window=window,
            tuning=tuning,
            policy=policy,
            filters=filters,
            rebalancing=rebalancing,
            headroom=headroom,
            fence_after=fence_after,
        ).applied_to(Settings(window=Window(), driver=abilities_of(driver)), Planner())
        setup = Setup(
            database=database,
            driver=driver,
            settings=settings,
            planner=planner,
            first_step=None if tenancy is None else tenancy.run,
            tick=tick,
            standby=standby,
            lease=lease,
            shard=shard,
            clock=clock,
            metrics=metrics,
        )
        return Opening(cls, setup)

    async def add_hosts(self, hosts: Iterable[Host]) -> list[str]:
        """Add hosts. Returns those that are new or have changed.

        A known ID takes the new description, and keeps its VMs and claims.
        """
        return (await self._execute(AddHosts(hosts))).changed

    async def adopt(
        self, vms: Iterable[VM], *, host: str, allocations: Mapping[str, Allocation] | None = None
    ) -> list[str]:
        """Record VMs that already run on a host, even past its capacity. Returns the newly booked.

        An unsent deploy of such a VM is cancelled. A sent deploy is followed to its end.
        `allocations` gives, by their IDs, the cells and devices that they really have.
        """
        command = Adopt(host, (), vms, trust_books=True, allocations=allocations)
        return (await self._execute(command)).vms

    async def request(self, vms: Iterable[VM]) -> list[str]:
        """Ask for VMs to be placed and started. Returns the new ones, once that is committed."""
        return await self._execute(Request(vms))

    async def release(self, vms: Iterable[str]) -> list[str]:
        """Terminate VMs, or withdraw those that were not sent yet. Returns those it released.

        An ID that is unknown, or is being released already, is passed over.
        """
        return await self._execute(Release(vms))

    async def withdraw(self, vms: Iterable[str]) -> list[str]:
        """Release only those of some VMs that have no host and were not sent. Returns them."""
        return await self._execute(Withdraw(vms))

    async def retry(self, vms: Iterable[str]) -> list[str]:
        """Forget the failures of VMs, and try them at once. Returns those that had any."""
        return await self._execute(ForgetFailures(vms))

    async def update(self, vms: Iterable[VM]) -> list[str]:
        """Describe known VMs anew. Returns those that changed. One that breaks a rule is moved."""
        return await self._execute(Update(vms))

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

    async def record_facts(self, facts: Mapping[str, Facts]) -> list[str]:
        """Store what the back end knows of known VMs, by their IDs. Returns those that changed."""
        return await self._execute(RecordFacts(facts))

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
        paused: Mapping[str, str] | None = None,
        readmit: bool = True,
        age: float | None = None,
    ) -> Synced:
        """Take in an inventory, gathered within the last `age` seconds. It undoes nothing newer.

        A host that is missing, unreachable or disabled takes no VMs until a later inventory says
        otherwise. `running`, `off` and `unmanaged` cover only the hosts that are their keys. An
        invalid host or VM is set aside. Without `readmit`, a decommissioned host stays out. Without
        `age`, the inventory counts as up to a minute old, but as newer than the ones before it.
        `paused` names those of the `running` VMs that are paused, and `crashed` those of the VMs
        that are off or paused which have crashed, each with the cause.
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
            paused=paused,
            readmit=readmit,
        )
        return await self._execute(Sync(report))

    async def occupy(self, host: str, resources: Mapping[str, float]) -> bool:
        """Say how much of a host is in use, in all, by others' load. False if that is no news."""
        return await self._execute(Occupy(host, resources))

    async def cordon(self, host: str) -> bool:
        """Place no new VMs on a host. False if it is cordoned, drained or fenced already."""
        return await self._execute(Cordon(host))

    async def drain(self, host: str | Iterable[str]) -> bool:
        """Cordon a host and begin to move its VMs away. False if it is drained or fenced already.

        The hosts of a list are planned together, and False then means that it holds for them all.
        `drain_status` and `wait_drained` follow each host's drain.
        """
        return await self._execute(Drain.of(host))

    async def wait_drained(self, host: str, *, or_blocked: bool = False) -> DrainStatus:
        """Wait until a host that is drained or fenced has no VMs.

        A blocked drain may come unblocked, so it ends the wait only with `or_blocked`. Raises
        `Conflict` if the drain is called off or never began, and `NotFound` if the host is gone.
        """
        host = values.name(host, "host")
        values.instance(or_blocked, bool, "or_blocked")
        clock = self._writer.clock
        return await self._engine.subscribers.until(
            EVERY_COMMIT, lambda state: drain_end(state, host, clock(), or_blocked=or_blocked)
        )

    async def undrain(self, host: str) -> bool:
        """Put a host back in service, and call off its unsent moves. False if it was in service."""
        return await self._execute(Undrain(host))

    async def fence(self, host: str) -> list[str]:
        """Confirm that a host runs nothing and cannot start to. Returns the VMs taken off it."""
        return await self._execute(Fence(host))

    async def decommission(self, host: str, *, fenced: bool = False) -> bool:
        """Forget a host; False if it is unknown. One that has VMs is refused, unless `fenced`."""
        return await self._execute(Decommission(host, fenced))

    async def rebalance(self, cluster: str = "default", *, dry_run: bool = False) -> Rebalanced:
        """Plan moves that repair broken rules and even out or pack a cluster, and submit them."""
        values.name(cluster, "cluster")
        values.instance(dry_run, bool, "dry_run")
        return await self._engine.rebalancer.rebalance(cluster, dry_run=dry_run)

    async def report_usage(self, usage: Mapping[str, Mapping[str, float]]) -> None:
        """Say what VMs really use, by their IDs. Only rebalancing uses it, and it is not stored."""
        self._engine.rebalancer.report_usage(usage)

    async def configure(
        self,
        *,
        limits: Limits | None = None,
        window: Window | None = None,
        policy: Policy | None = None,
        filters: Iterable[Filter] | None = None,
        tuning: Tuning | None = None,
        rebalancing: Rebalancing | None = None,
        queues: Iterable[Queue] | None = None,
        quotas: Iterable[Quota] | None = None,
        headroom: int | None = None,
        fence_after: float | Literal[False] | None = None,
    ) -> None:
        """Replace the given settings of `open`, all or none. What runs stays, past a lower limit.

        Queues and quotas are stored. The others last until the next `open`. A `fence_after` of
        False turns automatic fencing off.
        """
        command = Reconfigure(
            limits=limits,
            window=window,
            tuning=tuning,
            policy=policy,
            filters=filters,
            rebalancing=rebalancing,
            tenancy=_tenancy(queues, quotas),
            headroom=headroom,
            fence_after=fence_after,
        )
        await self._engine.reconfigurer.configure(command)

    async def add_application(self, application: Application) -> bool:
        """Admit an application, or start a finished one anew. False if it is admitted already."""
        return bool(await self._execute(AddApplications([application])))

    async def remove_application(self, application: str) -> list[str]:
        """Release an application's VMs, and forget it once they are gone. Returns the released."""
        return await self._execute(RemoveApplication(application))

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

    async def alert(self, source: str, text: str | None) -> bool:
        """Show a back end's trouble in the status, until None clears it. False if it is no news."""
        return await self._execute(Alert(source, text))

    def drain_status(self, host: str) -> DrainStatus:
        """How far a host's drain has come, and what blocks it."""
        writer = self._writer
        return drain_status(writer.state, values.name(host, "host"), writer.clock())

    def find(
        self,
        *,
        state: VMState | VMStateName | None = None,
        host: str | None = None,
        application: str | None = None,
    ) -> list[VMStatus]:
        """The known VMs that match all that is given, in the order of their IDs."""
        return find(self._writer.state, VMQuery(state=state, host=host, application=application))

    async def checkpoint(self) -> Checkpoint:
        """Every VM and host as committed, with the number to give `events(after=)` from there."""
        streams = self._engine.streams

        # `find` alone may be ahead of the disk. A wait's check runs between two commits.
        def take(state: State) -> Checkpoint:
            vms, hosts = self.find(), self.hosts()
            return Checkpoint(seq=streams.last, origin=streams.origin, vms=vms, hosts=hosts)

        return await self._engine.subscribers.until(EVERY_COMMIT, take)

    def vm_status(self, vm: str) -> VMStatus:
        """What `find` returns, for one VM."""
        return vm_status(self._writer.state, values.name(vm, "vm"))

    def vms(self) -> list[str]:
        """The IDs of all known VMs, with a host or without."""
        return sorted(self._writer.state.inventory.vms)

    def vm(self, vm: str) -> VM | None:
        """A known VM as it was described."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and values.private(record.vm)

    def facts(self, vm: str) -> Facts | None:
        """What the back end has recorded of a VM, if anything."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and values.private(record.facts)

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


def _tenancy(queues: Iterable[Queue] | None, quotas: Iterable[Quota] | None) -> Configure | None:
    return None if queues is None and quotas is None else Configure(queues, quotas)
