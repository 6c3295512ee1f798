"""The applications and their accounts, kept equal to the sum of the VMs and the placeholders.

The inventory calls `vm_changed` for each change of a VM that belongs to an application.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vmplan.cluster.host_registry import mark
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import RESIDENT, Expiry, VMRecord, VMState
from vmplan.cluster.resources import Shape, describe, total
from vmplan.cluster.rules.rule import Moment
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wake
from vmplan.errors import Conflict, NotFound, at
from vmplan.tenants.accounts import NO_CHARGE, Accounts, Charge, recharge
from vmplan.tenants.application import FINISHED, Application, ApplicationState
from vmplan.tenants.queues import Tree, ancestry, units
from vmplan.tenants.record import ApplicationRecord, Placeholder
from vmplan.values import some


class ApplicationChange(NamedTuple):
    application: str
    state: ApplicationState
    reason: str
    detail: str = ""


class Tenants:
    """The known applications, and the accounts that they are charged to."""

    def __init__(self, inventory: Inventory) -> None:
        self.tree = Tree()
        self.accounts = Accounts(self.tree)
        self.applications: dict[str, ApplicationRecord] = {}
        self.touched: set[str] = set()
        """The applications to settle at the end of the batch."""
        self.changed: set[str] = set()
        """The applications to write at the next commit."""
        self.journal: list[ApplicationChange] = []
        self.gangs: set[str] = set()
        """The applications that have placeholders."""
        self._inventory = inventory
        self._last_order = 0
        inventory.watcher = self

    @property
    def unplaced_gangs(self) -> list[str]:
        """The applications with a placeholder that waits for a host."""
        return [name for name in self.gangs if self.applications[name].wanted]

    def get(self, application: str) -> ApplicationRecord:
        if application not in self.applications:
            raise NotFound(f"unknown application {application!r}")
        return self.applications[application]

    def of(self, vm: VM) -> ApplicationRecord | None:
        return None if vm.application is None else self.applications[vm.application]

    def configure(self, tree: Tree) -> None:
        """Replace the queues and quotas. Running VMs stay, even if they exceed a new limit."""
        for app in self.applications.values():
            if app.state not in FINISHED:
                try:
                    _check_leaf(tree, app.application.queue)
                except (NotFound, Conflict) as error:
                    name = app.application.id
                    raise Conflict(f"application {name} is not finished: {error}") from None
        self.tree, self.accounts = tree, Accounts(tree)
        for app in self.applications.values():
            self._open_accounts(app)
            for vm in app.vms:
                recharge(app.accounts, NO_CHARGE, _charge(self._inventory.vms[vm]))
            for placeholder in app.placeholders.values():
                recharge(app.accounts, NO_CHARGE, app.charge(placeholder)[0])
        self._inventory.wakeups.wake(Wake.HOSTS_OR_QUEUES)

    def check(
        self, application: Application, *, may_keep: bool = False
    ) -> ApplicationRecord | None:
        """Refuse an application that cannot be added. Returns the record with its ID, if any.

        With `may_keep`, one that is being removed is no obstacle, unless it has finished.
        """
        known = self.applications.get(application.id)
        with at(f"application {application.id}"):
            if known is not None and known.removed and (known.state in FINISHED or not may_keep):
                raise Conflict("it is being removed; wait until its VMs are gone")
            if known is not None and known.state not in FINISHED:
                if known.application != application:
                    raise Conflict(f"it is known already, as {known.application}")
                return known
            if known is not None and known.placed:
                raise Conflict(
                    f"it is {known.state}, but has VMs on hosts; "
                    "removing it first would terminate them"
                )
            _check_leaf(self.tree, application.queue)
            if application.gang is not None:
                self._check_gang(ApplicationRecord(application=application, order=0, added_at=0))
        return known

    def check_vms(self, vms: Iterable[VM]) -> None:
        for vm in vms:
            if vm.application is None:
                continue
            with at(f"VM {vm.id}"):
                app = self.get(vm.application)
                if app.removed or app.state in FINISHED:
                    state = "being removed" if app.removed else app.state
                    raise Conflict(f"application {vm.application} is {state}; add it again")
                if vm.task_group is not None and vm.task_group not in app.task_groups:
                    known = some(app.task_groups, 10) or "none"
                    raise NotFound(f"unknown task_group {vm.task_group!r}; its gang has {known}")

    def add(self, application: Application, now: float) -> ApplicationRecord:
        app = ApplicationRecord(application=application, order=self._last_order + 1, added_at=now)
        self.load(app)
        if application.gang is not None:
            self.form_gang(app, app.counts, now)
        self.journal.append(ApplicationChange(application.id, app.state, "added"))
        return app

    def form_gang(self, app: ApplicationRecord, counts: Mapping[str, int], now: float) -> None:
        """Replace a gang's placeholders with `counts` in each task group, and start its timeout."""
        assert app.application.gang is not None
        for index in list(app.placeholders):
            self.set_placeholder(app, index, None)
        app.whole, app.gang_until = False, now + app.application.gang.timeout
        app.placeholders = dict(enumerate(map(Placeholder, Counter(counts).elements())))
        self._book_all(app)

    def load(self, app: ApplicationRecord) -> None:
        """Register a new or a stored application. Its VMs must be loaded afterwards."""
        self.applications[app.application.id] = app
        self._last_order = max(self._last_order, app.order)
        self._open_accounts(app)
        self._book_all(app)

    def unload(self, application: str) -> set[str]:
        """Undo `load`, and the charges of the application's VMs. Returns those VMs."""
        app = self.applications[application]
        for vm in app.vms:
            recharge(app.accounts, _charge(self._inventory.vms[vm]), NO_CHARGE)
        for index in app.placeholders:
            self._book(app, index, -1)
        for account in app.accounts:
            account.running -= app.tracked
        self.forget(app)
        return app.vms

    def forget(self, app: ApplicationRecord) -> None:
        """Drop an application that has no VMs and no placeholders."""
        self.accounts.leave(app.accounts)
        name = app.application.id
        del self.applications[name]
        self.touched.discard(name)
        self.gangs.discard(name)
        self.changed.add(name)

    def track(self, app: ApplicationRecord, tracked: bool) -> None:
        """Start or stop counting an application as running. To stop, it must use nothing."""
        if tracked == app.tracked:
            return
        app.tracked = tracked
        self.changed.add(app.application.id)
        for account in app.accounts:
            account.running += 1 if tracked else -1
        if tracked:  # A limit on the number of applications no longer holds its VMs back.
            self._inventory.backlog.activate_application(app.waiting)
        else:
            self._usage_fell(app)
            self.accounts.leave(app.accounts)
            self._open_accounts(app)  # Its group is chosen anew.

    def touch(self, app: ApplicationRecord, *, stored: bool) -> None:
        """Have an application settled after this batch and, with `stored`, written too."""
        self.touched.add(app.application.id)
        if stored:
            self.changed.add(app.application.id)

    def priority(self, vm: VM) -> int:
        """The priority of a VM's actions."""
        app = self.of(vm)
        return self.tree.priority(app.application.queue, vm.priority) if app else vm.priority

    def gang_room(self, app: ApplicationRecord) -> int:
        """How many of a gang's placeholders have a host, or fit on the one that they reserve."""
        hosts, taken, count = self._inventory.hosts, dict[str, Shape](), app.held
        for placeholder in app.placeholders.values():
            if (host := placeholder.reserved) is not None:
                size = total([taken.get(host, ()), app.room_of(placeholder)])
                if hosts[host].holds(size):
                    taken[host], count = size, count + 1
        return count

    def rest_limit(self, app: ApplicationRecord, limit: str, until: float) -> None:
        """Pause trial reservations under a limit after one has lapsed, so that others get room."""
        for account in app.accounts:
            if str(account.key) == limit:
                account.unreserved_until = until

    def gang_priority(self, app: ApplicationRecord) -> int:
        """The priority of a gang's most urgent waiting VM, before its queues add theirs."""
        return max((record.vm.priority for record in self.waiting_vms(app)), default=0)

    def set_placeholder(
        self, app: ApplicationRecord, index: int, placeholder: Placeholder | None
    ) -> None:
        """Replace a placeholder, or with None remove it."""
        old = app.placeholders[index]
        self._book(app, index, -1)
        if placeholder is None:
            del app.placeholders[index]
            if not app.placeholders:
                self.gangs.discard(app.application.id)
        else:
            app.placeholders[index] = placeholder
            self._book(app, index, +1)
            if placeholder.host is not None:
                self.track(app, True)
        # Room has come free, or a VM that waits may take the placeholder.
        if placeholder is None or placeholder.room != old.room:
            self._inventory.wakeups.wake(Wake.PROGRESS)
            if host := old.host or old.reserved:
                self._inventory.wakeups.wake(Wake.ROOM, host)
                self._usage_fell(app)
        self.touch(app, stored=True)

    def set_reservation(self, app: ApplicationRecord, limit: str, expiry: Expiry) -> None:
        """Record the limit under which a gang reserves room, and when its reservation expires."""
        if app.reserved_limit and limit != app.reserved_limit:
            self._usage_fell(app)
        app.reserved_limit = limit
        app.reserved_until, app.reserved_lack, app.lapses = expiry
        self.touch(app, stored=True)

    def waiting_vms(self, app: ApplicationRecord) -> list[VMRecord]:
        return [self._inventory.vms[vm] for vm in sorted(app.waiting)]

    def take_placeholder(self, record: VMRecord, index: int, host: str) -> bool:
        """Hand a placeholder's room to a VM that is to start on a host. False if it is not idle."""
        app = self.of(record.vm)
        if app is None or index not in app.placeholders or not app.placeholders[index].idle:
            return False
        self._begin_swap(app, index, record, host)
        return True

    def end_swap(self, app: ApplicationRecord, vm: str, confirmed: bool) -> None:
        """End a VM's swap. If the VM did not start, the gang gets its placeholder back."""
        if (index := app.takers.get(vm)) is None:
            return
        if confirmed:
            self.set_placeholder(app, index, None)
            app.replaced += 1
        elif app.gang_until is None:  # The gang has timed out meanwhile.
            self.set_placeholder(app, index, None)
            app.timed_out += 1
        else:
            taken = app.placeholders[index]
            self.set_placeholder(app, index, taken._replace(taker=None, taken=(), in_place=False))

    def vm_changed(self, old: VMRecord | None, new: VMRecord | None) -> None:
        record = new or old
        assert record is not None
        vm, app = record.vm.id, self.applications[record.vm.application or ""]
        recharge(app.accounts, _charge(old), _charge(new))
        mark(app.vms, vm, new is not None)
        mark(app.waiting, vm, new is not None and new.state is VMState.WAITING)
        app.evicting += bool(new and new.evicting) - bool(old and old.evicting)
        if old and old.reserves and not (new and new.reserves and _same_limit(old, new)):
            self._usage_fell(app)
        if old is not None and old.host is not None:
            app.placed -= 1
            if new is None or new.host is None or new.peak != old.peak:
                self._usage_fell(app)
        confirmed = new is not None and new.state in RESIDENT
        self.touch(app, stored=confirmed and not app.started)
        app.started = app.started or confirmed
        if new is not None and new.host is not None:
            app.placed += 1
            self.track(app, True)
            if old is not None and old.host is None:
                # A member takes a placeholder however it got its host, so that none is left over.
                index = app.placeholder_for(new, new.host)
                if index is not None and app.placeholders[index].taker is None:
                    self._begin_swap(app, index, new, new.host)
                    # Its planner has counted both, on the host and against the limits.
                    self._inventory.wakeups.wake(Wake.ROOM, new.host)
                    self._usage_fell(app)
        if new is None or new.state is not VMState.STARTING:
            self.end_swap(app, vm, confirmed)
        elif vm in app.takers and (held := app.placeholders[app.takers[vm]]).taken != new.footprint:
            self.set_placeholder(app, app.takers[vm], held._replace(taken=new.footprint))

    def host_changed(self, host: str, *, unschedulable: bool) -> None:
        """Take the placeholders off a host that they may no longer use, to be placed again."""
        for app in (self.applications[name] for name in sorted(self.gangs)):
            if not (app.held or app.reserving):
                continue
            for index, old in list(app.placeholders.items()):
                is_here = host in (old.host, old.reserved)
                if is_here and (unschedulable or self._breaks(app, old, host)):
                    self.set_placeholder(
                        app, index, old._replace(host=None, reserved=None, parts=())
                    )

    def _breaks(self, app: ApplicationRecord, placeholder: Placeholder, host: str) -> bool:
        stand_in = app.stand_in(placeholder.task_group)
        capacity = self._inventory.hosts[host].layout.capacity
        if any(units > capacity.get(part, 0) for part, units in placeholder.parts):
            return True
        return self._inventory.rules().forbids(stand_in, host, Moment.STAY) is not None

    def _usage_fell(self, app: ApplicationRecord) -> None:
        for account in app.accounts:
            self._inventory.wakeups.wake(Wake.LIMIT, account.key)

    def _begin_swap(self, app: ApplicationRecord, index: int, record: VMRecord, host: str) -> None:
        free = app.placeholders[index]
        taken = free._replace(
            taker=record.vm.id, taken=record.footprint, in_place=free.host == host
        )
        self.set_placeholder(app, index, taken._replace(reserved=None))

    def _book_all(self, app: ApplicationRecord) -> None:
        for index in app.placeholders:
            self._book(app, index, +1)
            self.gangs.add(app.application.id)
        self.touch(app, stored=True)

    def _book(self, app: ApplicationRecord, index: int, sign: int) -> None:
        """Add a placeholder to the accounts (`sign` is +1), or take it out of them (-1)."""
        placeholder = app.placeholders[index]
        charge, room = app.charge(placeholder)
        if sign > 0:
            recharge(app.accounts, NO_CHARGE, charge)
            if placeholder.taker is not None:
                app.takers[placeholder.taker] = index
        else:
            recharge(app.accounts, charge, NO_CHARGE)
            if placeholder.taker is not None:
                del app.takers[placeholder.taker]
        if placeholder.pending:
            app.wanted += sign
            if placeholder.reserved is not None:
                app.reserving += sign
                book = self._inventory.hosts[placeholder.reserved]
                book.gangs += Counter({app.application.id: sign})
        elif placeholder.host is not None:
            app.held += sign
            self._inventory.claim_for_placeholder(placeholder.host, room, sign)

    def _open_accounts(self, app: ApplicationRecord) -> None:
        application = app.application
        if not app.tracked:
            app.group = self.tree.group_of(application.groups, application.queue)
        app.accounts = self.accounts.join(application, app.group)
        if app.tracked:
            for account in app.accounts:
                account.running += 1

    def _check_gang(self, app: ApplicationRecord) -> None:
        leaf = self.tree.queue(app.application.queue)
        if leaf.order != "fifo":
            raise Conflict(f"a gang needs a fifo queue, and queue {leaf.name} is {leaf.order}")
        groups = app.task_groups.values()
        size = total(app.size(group.name) for group in groups for _ in range(group.count))
        for queue in map(self.tree.queue, ancestry(leaf.name)):
            for name, need in size:
                most = units(queue.maximum).get(name)
                if most is not None and need > most:
                    raise Conflict(
                        f"its gang needs {describe([(name, need)])}, but the maximum of "
                        f"queue {queue.name} is {describe([(name, most)])}"
                    )


def _check_leaf(tree: Tree, queue: str) -> None:
    if queue not in tree.queues:
        leaves = some(sorted(name for name, below in tree.children.items() if not below), 10)
        raise NotFound(f"there is no queue {queue}; applications can go in {leaves}")
    if below := tree.children[queue]:
        raise Conflict(f"queue {queue} is not a leaf: it holds {some(below)}")


def _same_limit(old: VMRecord, new: VMRecord) -> bool:
    return old.reserved_limit == new.reserved_limit


def _charge(record: VMRecord | None) -> Charge:
    if record is None:
        return NO_CHARGE
    if record.host is None:
        return Charge(pending=record.shape) if record.state is VMState.WAITING else NO_CHARGE
    return Charge(
        assumed=record.peak,
        allocated=record.shape if record.state in RESIDENT else (),
        leaving=record.shape if record.released or record.evicting else (),
    )
