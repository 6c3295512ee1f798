"""`Controller`: the scheduler and the executor together."""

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
    """Places requested VMs on hosts, and executes the resulting actions through a driver.

    A call that changes something returns once the change is committed, and does not wait for the
    driver. It is harmless to repeat a call that asks for a state, such as `request`, `release`,
    `stop` or `drain`. The methods that are not async read from memory.

    Any call can raise `InputError` for a bad argument, and `StoreError` if the database fails. A
    call that needs the database raises `Closed` after the `async with` block.
    """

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
        """Open a controller for an `async with` block.

        `Executor.open` describes the arguments that the two share, and the errors. The others are:

        - `window`: when the scheduler runs.
        - `policy`: how a host is chosen among those that fit: "spread", "pack", or your own scorer.
        - `filters`: your own functions that rule hosts out. They and a scorer run on another
          thread.
        - `tuning`: retries, failing hosts and reservations.
        - `rebalancing`: when and how clusters are rebalanced.
        - `queues`, `quotas`: these replace the stored ones, before anything is sent and before any
          queued command runs. With None, the stored ones stay.
        - `headroom`: 1 admits only the VMs that leave each cluster able to restart the VMs of any
          one host.
        - `fence_after`: the seconds after which the driver powers off an unreachable host, so that
          its VMs can restart elsewhere. None is never.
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
        """Add hosts, or replace the descriptions of known ones. Returns the new or changed IDs.

        A known host keeps its VMs and claims. Raises `Conflict` if another shard owns a host's
        cluster.
        """
        return (await self._execute(AddHosts(hosts))).changed

    async def adopt(
        self, vms: Iterable[VM], *, host: str, allocations: Mapping[str, Allocation] | None = None
    ) -> list[str]:
        """Record VMs that already run on a host, even if they exceed its capacity.

        Returns the IDs that were not on that host before. An unsent deploy of such a VM is
        cancelled, and one that was sent continues. `allocations` gives the NUMA cells and devices
        that the VMs really have, by VM ID.

        Raises `NotFound` for an unknown host. Raises `Conflict` if the host is fenced, or a VM is
        known on another host or with another description.
        """
        command = Adopt(host, (), vms, trust_books=True, allocations=allocations)
        return (await self._execute(command)).vms

    async def request(self, vms: Iterable[VM]) -> list[str]:
        """Ask for VMs to be placed and started. Returns the IDs that were not known before.

        Use `wait_for` to wait until a VM runs. If this call raises, none of the VMs was requested.

        Raises `Conflict` if a VM is known with another description or is being released, or its
        application has finished. Raises `NotFound` for an unknown application or task group, and
        `InputError` if the backlog is full.
        """
        return await self._execute(Request(vms))

    async def release(self, vms: Iterable[str]) -> list[str]:
        """Terminate VMs and forget them. Returns the IDs that this call released.

        A VM whose deploy was not sent is simply forgotten. A deploy in flight is aborted, if the
        driver can do that. IDs that are unknown, or are being released already, are skipped. Raises
        `InputError` if a VM needs a terminate and the driver lacks that operation.
        """
        return await self._execute(Release(vms))

    async def withdraw(self, vms: Iterable[str]) -> list[str]:
        """Like `release`, but skip the VMs that have a host or whose deploy was sent.

        Returns the IDs that were released.
        """
        return await self._execute(Withdraw(vms))

    async def retry(self, vms: Iterable[str]) -> list[str]:
        """Clear the failures of VMs, and try the parked or backing-off ones again at once.

        Returns the IDs that were parked or had failed attempts. Unknown IDs are skipped. This does
        not repeat a failed call, such as a `move`.
        """
        return await self._execute(ForgetFailures(vms))

    async def update(self, vms: Iterable[VM]) -> list[str]:
        """Replace the descriptions of known VMs, all or none. Returns the IDs that changed.

        A VM that then breaks a hard rule is moved. Unknown and released VMs are skipped. A new size
        is only recorded; `resize` changes a real guest. Raises `Conflict` for:

        - a new `application` or `task_group`;
        - a size that exceeds the VM's host or a quota, or changes after a `resize` or during a
          resize, deploy or migration;
        - new `cells` for a VM on a host, or a new `image` there if the driver prefetches.
        """
        return await self._execute(Update(vms))

    async def stop(self, vms: Iterable[str]) -> Receipt:
        """Power VMs off, after their open actions. They keep their hosts and their resources.

        The receipt accepts or refuses each VM separately, and omits those that are off already.
        Raises `NotFound` if any VM is unknown.
        """
        return await self._execute(Stop(vms))

    async def start(self, vms: Iterable[str]) -> Receipt:
        """Start VMs that are off, or wake those that are paused, after their open actions.

        The receipt accepts or refuses each VM separately, and omits those that run already or wait
        for a host. Raises `NotFound` if any VM is unknown.
        """
        return await self._execute(Start(vms))

    async def reboot(self, vms: Iterable[str]) -> Receipt:
        """Reboot running VMs, after their open actions.

        The receipt accepts or refuses each VM separately. Raises `NotFound` if any VM is unknown.
        """
        return await self._execute(Reboot(vms))

    async def move(self, vm: str, to: str | None = None) -> Receipt:
        """Migrate a VM, together with the VMs that must stay with it, to the host `to`.

        Without `to`, the policy chooses the host. The receipt has all the migrations, or a refusal
        that says why the VM cannot move. It is empty if the VM is on `to` already. Raises
        `NotFound` for an unknown VM or host.
        """
        return await self._execute(Move(vm, to))

    async def resize(self, vm: str, resources: Mapping[str, float]) -> Receipt:
        """Change the named resources of a VM, and keep its others.

        If its host lacks the room, the VM is migrated first. The receipt has the actions, or a
        refusal, for example over a quota. It is empty if the VM has that size already, or its
        deploy was not sent yet and will use the new size. Raises `NotFound` for an unknown VM.
        """
        return await self._execute(Resize(vm, resources))

    async def perform(self, vm: str, operation: str, data: Any = None) -> Receipt:
        """Have the driver do one of its own operations on a VM, after the VM's open actions.

        The driver gets `data`, which is any JSON, as `action.data`. The receipt has a refusal if
        the driver does not declare `operation`. Raises `NotFound` for an unknown VM, and
        `InputError` for a built-in operation.
        """
        return await self._execute(Perform([values.name(vm, "vm")], operation, data))

    async def observe(
        self, vm: str, state: Seen, *, host: str | None = None, detail: str = ""
    ) -> bool:
        """Record one VM's real state, without a whole `sync`. Returns whether the state changed.

        With `host`, the observation is about that host alone, so "gone" from a host that the VM has
        left is ignored. `detail` gives the cause, such as that of a crash.

        Raises `NotFound` for an unknown host, or an unknown VM unless it is "gone". Raises
        `Conflict` if the VM is seen running where vmplan does not have it, or has an action in
        flight that does not explain the state.
        """
        return await self._execute(Observe(vm, state, host, detail))

    async def prefetch(self, image: str, hosts: Iterable[str] | None = None) -> Receipt:
        """Have hosts download an image before VMs ask for it: by default, all that take new VMs.

        The receipt has an action for each host that lacks the image and is not fetching it yet.
        Raises `NotFound` for an unknown host, `Conflict` for a fenced one, and `InputError` if the
        driver does not declare `prefetch`.
        """
        named = None if hosts is None else values.listed(hosts, "hosts")
        return await self._execute(Prefetch(image, named))

    async def record_facts(self, facts: Mapping[str, Facts]) -> list[str]:
        """Store what the back end knows about VMs, by VM ID. Returns the IDs whose facts changed.

        Each VM's facts replace its earlier ones. Unknown IDs are skipped.
        """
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
        """Correct vmplan's records from the back end's inventory, and return what changed.

        - `hosts`: every host. One that is left out takes no VMs until a later inventory has it.
        - `running`, `off`, `unmanaged`: the VMs by host ID. They cover only the hosts that are
          their keys, except that `unmanaged` also covers the keys of `running`.
        - `unreachable`, `disabled`: the reason for each such host. It takes no VMs until a later
          inventory says otherwise.
        - `facts`: as for `record_facts`.
        - `paused`: the cause for each of the `running` VMs that is paused.
        - `crashed`: the cause for each VM that is off or paused because it crashed.
        - `readmit`: False ignores decommissioned hosts, instead of adding them again.
        - `age`: the seconds since you began to gather the inventory. It undoes nothing that is
          newer. With None it counts as up to a minute old, but as newer than earlier inventories.

        A host or VM that cannot be accepted is skipped, and listed in the result with the reason.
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
        """Set the total resources that load outside vmplan uses on a host.

        Returns whether that changed. Raises `NotFound` for an unknown host, and `InputError` for a
        resource that the host lacks.
        """
        return await self._execute(Occupy(host, resources))

    async def cordon(self, host: str) -> bool:
        """Place no new VMs on a host, until `undrain`. The VMs that are there stay.

        Returns False if the host is cordoned, drained or fenced already. Raises `NotFound` for an
        unknown host.
        """
        return await self._execute(Cordon(host))

    async def drain(self, host: str | Iterable[str]) -> bool:
        """Cordon a host, or several, and begin to move their VMs away.

        Several hosts are planned together. Follow each with `drain_status` or `wait_drained`.
        Returns False if every host is drained or fenced already. Raises `NotFound` for an unknown
        host.
        """
        return await self._execute(Drain.of(host))

    async def wait_drained(self, host: str, *, or_blocked: bool = False) -> DrainStatus:
        """Wait until a drained or fenced host has no VMs, and return the drain's status.

        A blocked drain can continue once there is room, so it ends the wait only with `or_blocked`.
        Raises `Conflict` if the drain is cancelled or never began, and `NotFound` if the host is
        unknown or decommissioned.
        """
        host = values.name(host, "host")
        values.instance(or_blocked, bool, "or_blocked")
        clock = self._writer.clock
        return await self._engine.subscribers.until(
            EVERY_COMMIT, lambda state: drain_end(state, host, clock(), or_blocked=or_blocked)
        )

    async def undrain(self, host: str) -> bool:
        """Put a host back in service after a cordon, a drain, a fence or repeated failures.

        The drain's unsent moves are cancelled. Returns False if there was nothing to undo. Raises
        `NotFound` for an unknown host, and `Conflict` for a fenced host with a migration that has
        no result yet.
        """
        return await self._execute(Undrain(host))

    async def fence(self, host: str) -> list[str]:
        """Confirm that a host is powered off, so that its VMs can restart elsewhere.

        This does not power the host off. If it still runs its VMs, they will run twice.

        Returns the IDs of the VMs that lost their host. A migrating VM stays until its migration
        has a result. Raises `NotFound` for an unknown host, and `InputError` if the driver has
        `no_fence`.
        """
        return await self._execute(Fence(host))

    async def decommission(self, host: str, *, fenced: bool = False) -> bool:
        """Forget a host. Returns False if it is unknown.

        Raises `Conflict` if the host has VMs and is not fenced, or has a migration with no result
        yet. `fenced=True` fences it first, as `fence` does.
        """
        return await self._execute(Decommission(host, fenced))

    async def rebalance(self, cluster: str = "default", *, dry_run: bool = False) -> Rebalanced:
        """Plan migrations that repair broken rules and even out or pack a cluster, and submit them.

        Returns the preview and the receipt. With `dry_run`, nothing is submitted. Raises `NotFound`
        for an unknown cluster, and `Conflict` if resizes keep taking the room that `headroom`
        needs.
        """
        values.name(cluster, "cluster")
        values.instance(dry_run, bool, "dry_run")
        return await self._engine.rebalancer.rebalance(cluster, dry_run=dry_run)

    async def report_usage(self, usage: Mapping[str, Mapping[str, float]]) -> None:
        """Report the resources that VMs really use, by VM ID, in the units of their sizes.

        Only `Rebalancing(load="usage")` reads this, and it is not stored. Unknown IDs are skipped.
        """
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
        """Replace some settings of `open`, all or none. A setting that is None stays as it is.

        Running VMs and actions in flight continue, even above a lower limit. Queues and quotas are
        stored; the other settings last until the next `open`. `fence_after=False` turns automatic
        fencing off. Raises `Conflict` if the new queues have no place for an unfinished
        application.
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
        """Add an application, or restart a finished one. Returns False if it is added already.

        Raises `NotFound` for an unknown queue. Raises `Conflict` if the queue is not a leaf, or the
        ID is in use with another description, is being removed, or has finished with VMs on hosts.
        """
        return bool(await self._execute(AddApplications([application])))

    async def remove_application(self, application: str) -> list[str]:
        """Release an application's VMs, and forget it once they are gone.

        Returns the IDs of the released VMs, which are none for an unknown application.
        """
        return await self._execute(RemoveApplication(application))

    def application(self, application: str) -> ApplicationStatus:
        """Return an application's state, usage and VMs. Raises `NotFound` if it is unknown."""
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
        """Return the usage and limits of a queue, an application, or a user or group in a queue.

        `queue` is the root queue by default. Raises `NotFound` for an unknown queue or application,
        and `InputError` for any other combination of arguments.
        """
        return tenancy.usage_of(self._writer.state, key_of(user, group, queue, application))

    def usage(
        self,
        *,
        user: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        application: str | None = None,
    ) -> Mapping[str, float]:
        """Return the resources that count against an account's limits: `account(...).assumed`."""
        return self.account(user=user, group=group, queue=queue, application=application).assumed

    async def alert(self, source: str, text: str | None) -> bool:
        """Show an alert from `source` in the status, or clear it with None.

        Each source has one alert, which this replaces. Returns whether it changed.
        """
        return await self._execute(Alert(source, text))

    def drain_status(self, host: str) -> DrainStatus:
        """Return how far a host's drain has come, and what blocks it.

        Raises `NotFound` for an unknown host.
        """
        writer = self._writer
        return drain_status(writer.state, values.name(host, "host"), writer.clock())

    def find(
        self,
        *,
        state: VMState | VMStateName | None = None,
        host: str | None = None,
        application: str | None = None,
    ) -> list[VMStatus]:
        """Return the known VMs that match all the given filters, in the order of their IDs."""
        return find(self._writer.state, VMQuery(state=state, host=host, application=application))

    async def checkpoint(self) -> Checkpoint:
        """Return every VM and host as last committed, with the number of the last event.

        Pass its `seq` and `origin` to `events`, to follow the changes from there without a gap.
        """
        streams = self._engine.streams

        # `find` alone may be ahead of the disk. A wait's check runs between two commits.
        def take(state: State) -> Checkpoint:
            vms, hosts = self.find(), self.hosts()
            return Checkpoint(seq=streams.last, origin=streams.origin, vms=vms, hosts=hosts)

        return await self._engine.subscribers.until(EVERY_COMMIT, take)

    def vm_status(self, vm: str) -> VMStatus:
        """Return one VM's state, host and description. Raises `NotFound` if it is unknown."""
        return vm_status(self._writer.state, values.name(vm, "vm"))

    def vms(self) -> list[str]:
        """Return the sorted IDs of all known VMs, including those that have no host."""
        return sorted(self._writer.state.inventory.vms)

    def vm(self, vm: str) -> VM | None:
        """Return a copy of a VM's current description, or None if the VM is unknown."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and values.private(record.vm)

    def facts(self, vm: str) -> Facts | None:
        """Return a VM's recorded facts, or None if it has none or is unknown."""
        record = self._writer.state.inventory.vms.get(values.name(vm, "vm"))
        return record and values.private(record.facts)

    def host(self, host: str) -> HostUsage:
        """Return a host's state and capacity, and how much is allocated, claimed and free.

        Raises `NotFound` for an unknown host.
        """
        return self._writer.state.inventory.book(values.name(host, "host")).usage()

    def decommissioned(self) -> set[str]:
        """Return the IDs of the last 10,000 decommissioned hosts, unless they were added again.

        `sync(readmit=False)` ignores these hosts.
        """
        return set(self._writer.state.inventory.retired)

    def hosts(self) -> list[HostUsage]:
        """Return what `host` does for every host, in the order of their IDs."""
        return [book.usage() for _, book in sorted(self._writer.state.inventory.hosts.items())]

    async def idle(self) -> None:
        """Wait until no action is ready or in flight, and the scheduler finds nothing to start.

        It does not wait for VMs that fit nowhere or are in a backoff, for plans that await
        approval, or for actions on unreachable hosts.
        """
        subscribers, cycles = self._engine.subscribers, self._engine.cycles

        def force_cycle(state: State, now: float) -> int | None:
            state.wakeups.wake(Wake.NOW)
            return None if state.in_motion else state.ledger.next_id

        def quiet(state: State) -> tuple[int, bool] | None:
            if state.in_motion or state.wakeups.urgent or cycles.running:
                return None
            return state.ledger.next_id, bool(state.inventory.unseen)

        # Only a cycle that began with no action under way, and added none, proves that nothing is
        # left to start. Requests that came meanwhile do not wait for their window either.
        while True:
            before = await self._writer.call(force_cycle)
            after, unseen = await subscribers.until(EVERY_COMMIT, quiet)
            if before == after and not unseen:
                return


def _tenancy(queues: Iterable[Queue] | None, quotas: Iterable[Quota] | None) -> Configure | None:
    return None if queues is None and quotas is None else Configure(queues, quotas)
