"""The applications and their accounts, kept equal to the sum of the VMs and the placeholders.

It hears of every change of a VM from the inventory. A VM without an application costs one test.
"""

from collections.abc import Iterable
from typing import NamedTuple

from vmplan.cluster.inventory import Inventory
from vmplan.cluster.record import RESIDENT, VMRecord, VMState
from vmplan.cluster.resources import Shape, describe, total
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Wake
from vmplan.errors import InputError, at
from vmplan.tenants.accounts import Accounts, Charge, objection, post, repost
from vmplan.tenants.application import FINISHED, Application, ApplicationState
from vmplan.tenants.queues import Tree, ancestry, units
from vmplan.tenants.record import ApplicationRecord, Placeholder
from vmplan.values import some


class ApplicationChange(NamedTuple):
    application: str
    state: ApplicationState
    detail: str = ""


class Tenants:
    def __init__(self, inventory: Inventory) -> None:
        self.tree = Tree()
        self.accounts = Accounts(self.tree)
        self.applications: dict[str, ApplicationRecord] = {}
        self.touched: set[str] = set()
        """The applications to settle at the end of the batch."""
        self.changed: set[str] = set()
        """Those to write at the next commit."""
        self.journal: list[ApplicationChange] = []
        self.gangs: set[str] = set()
        """Those that have placeholders."""
        self._inventory = inventory
        self._last_order = 0
        inventory.watcher = self

    @property
    def unplaced_gangs(self) -> list[str]:
        """The applications with a placeholder that waits for a host."""
        return [name for name in self.gangs if self.applications[name].wanted]

    def get(self, application: str) -> ApplicationRecord:
        if application not in self.applications:
            raise InputError(f"unknown application {application!r}")
        return self.applications[application]

    def of(self, vm: VM) -> ApplicationRecord | None:
        return None if vm.application is None else self.applications[vm.application]

    def configure(self, tree: Tree) -> None:
        """Replace the queues and quotas. What runs stays, even past a lower limit."""
        for app in self.applications.values():
            if app.state not in FINISHED:
                with at(f"application {app.application.id} is not finished"):
                    _check_leaf(tree, app.application.queue)
        self.tree, self.accounts = tree, Accounts(tree)
        for app in self.applications.values():
            self._open_accounts(app)
            for vm in app.vms:
                post(app.accounts, _charge(self._inventory.vms[vm]), +1)
            for placeholder in app.placeholders.values():
                post(app.accounts, app.charge(placeholder)[0], +1)
        self._inventory.wakeups.wake(Wake.SETTINGS)

    def check(self, application: Application) -> ApplicationRecord | None:
        """Refuse an application that cannot be admitted. Returns the record of its ID, if any."""
        known = self.applications.get(application.id)
        with at(f"application {application.id}"):
            if known is not None and known.removed:
                raise InputError("it is being removed; wait until its VMs are gone")
            if known is not None and known.state not in FINISHED:
                if known.application != application:
                    raise InputError(f"it is known already, as {known.application}")
                return known
            if known is not None and known.placed:
                raise InputError(
                    f"it is {known.state}, but has VMs on hosts; "
                    "removing it first would terminate them"
                )
            _check_leaf(self.tree, application.queue)
            if application.gang is not None:
                self._check_gang(ApplicationRecord(application=application, order=0, added_at=0))
        return known

    def check_vms(self, vms: Iterable[VM]) -> None:
        for vm in (vm for vm in vms if vm.application is not None):
            with at(f"VM {vm.id}"):
                app = self.get(vm.application or "")
                if app.removed or app.state in FINISHED:
                    state = "being removed" if app.removed else app.state
                    raise InputError(f"application {vm.application} is {state}; add it anew")
                if vm.task_group is not None and vm.task_group not in app.task_groups:
                    known = some(app.task_groups, 10) or "none"
                    raise InputError(f"unknown task_group {vm.task_group!r}; its gang has {known}")

    def add(self, application: Application, now: float) -> ApplicationRecord:
        app = ApplicationRecord(application=application, order=self._last_order + 1, added_at=now)
        if application.gang is not None:
            app.whole, app.gang_until = False, now + application.gang.timeout
            names = [g.name for g in app.task_groups.values() for _ in range(g.count)]
            app.placeholders = dict(enumerate(map(Placeholder, names)))
        self.load(app)
        self.journal.append(ApplicationChange(application.id, app.state))
        return app

    def load(self, app: ApplicationRecord) -> None:
        """Take in a record, before its VMs."""
        self.applications[app.application.id] = app
        self._last_order = max(self._last_order, app.order)
        self._open_accounts(app)
        for index in app.placeholders:
            self._book(app, index, +1)
            self.gangs.add(app.application.id)
        self.touch(app, stored=True)

    def forget(self, app: ApplicationRecord) -> None:
        """Drop an application that has no VMs and no placeholders."""
        self.accounts.leave(app.accounts)
        del self.applications[name := app.application.id]
        for names in self.touched, self.gangs:
            names.discard(name)
        self.changed.add(name)

    def track(self, app: ApplicationRecord, tracked: bool) -> None:
        """Count an application as running, or cease to. It leaves only with empty books."""
        if tracked == app.tracked:
            return
        app.tracked = tracked
        self.changed.add(app.application.id)
        for account in app.accounts:
            account.running += 1 if tracked else -1
        if not tracked:
            self._usage_fell(app)
            self.accounts.leave(app.accounts)
            self._open_accounts(app)

    def touch(self, app: ApplicationRecord, *, stored: bool) -> None:
        self.touched.add(name := app.application.id)
        if stored:
            self.changed.add(name)

    def priority(self, vm: VM) -> int:
        """The priority of a VM's actions."""
        app = self.of(vm)
        return self.tree.priority(app.application.queue, vm.priority) if app else vm.priority

    def objection(self, app: ApplicationRecord, shape: Shape) -> str:
        """Why a limit keeps an application from taking more; empty if none does."""
        return objection(app.accounts, shape, not app.tracked)

    def set_placeholder(
        self, app: ApplicationRecord, index: int, placeholder: Placeholder | None
    ) -> None:
        """Change a placeholder, or with None end it."""
        old = app.placeholders[index]
        self._book(app, index, -1)
        if placeholder is None:
            del app.placeholders[index]
            if not app.placeholders:
                self.gangs.discard(app.application.id)
        else:
            app.placeholders[index] = placeholder
            self._book(app, index, +1)
        if placeholder is not None and placeholder.host is not None:
            self.track(app, True)
        # Room has come free, or a VM that waits may take the placeholder.
        if placeholder is None or placeholder.host != old.host:
            self._inventory.wakeups.wake(Wake.PROGRESS)
            if old.host is not None:
                self._inventory.wakeups.wake(Wake.ROOM, old.host)
                self._usage_fell(app)
        self.touch(app, stored=True)

    def take_placeholder(self, record: VMRecord, index: int, host: str) -> bool:
        """Hand a placeholder's room to a VM that is to start on a host. False if it is not idle."""
        app = self.of(record.vm)
        if app is None or index not in app.placeholders or not app.placeholders[index].idle:
            return False
        self._hand_over(app, index, record, host)
        return True

    def end_swap(self, app: ApplicationRecord, vm: str, confirmed: bool) -> None:
        """A VM that did not start gives its placeholder back, unless the gang's time is over."""
        if (index := app.takers.get(vm)) is None:
            return
        placeholder, ends = app.placeholders[index], confirmed or app.gang_until is None
        back = Placeholder(placeholder.task_group, placeholder.host)
        self.set_placeholder(app, index, None if ends else back)
        app.replaced += confirmed
        app.timed_out += ends and not confirmed

    def vm_changed(self, old: VMRecord | None, new: VMRecord | None) -> None:
        record = new or old
        assert record is not None
        app = self.applications[record.vm.application or ""]
        repost(app.accounts, _charge(old) if old else Charge(), _charge(new) if new else Charge())
        if old is not None:
            _count(app, old, -1)
            if old.host is not None and (new is None or new.host is None or new.shape != old.shape):
                self._usage_fell(app)
        if new is not None:
            _count(app, new, +1)
        confirmed = new is not None and new.state in RESIDENT
        self.touch(app, stored=confirmed and not app.started)
        app.started |= confirmed
        if new is not None and new.host is not None:
            self.track(app, True)
            if old is not None and old.host is None:
                self._begin_swap(app, new, new.host)
        if new is None or new.state is not VMState.STARTING:
            self.end_swap(app, record.vm.id, confirmed)
        elif old is not None and old.shape != new.shape:
            for index, placeholder in list(app.placeholders.items()):
                if placeholder.taker == new.vm.id:
                    self.set_placeholder(app, index, placeholder._replace(taken=new.shape))

    def host_closed(self, host: str) -> None:
        """Placeholders on a host that takes no VMs hold nothing of use, and are placed again."""
        for app in (self.applications[name] for name in sorted(self.gangs)):
            for index, placeholder in list(app.placeholders.items()) if app.held else ():
                if placeholder.host == host:
                    self.set_placeholder(app, index, placeholder._replace(host=None))

    def _usage_fell(self, app: ApplicationRecord) -> None:
        for account in app.accounts:
            self._inventory.wakeups.wake(Wake.LIMIT, account.key)

    def _begin_swap(self, app: ApplicationRecord, record: VMRecord, host: str) -> None:
        """However a member came by its host, it takes a placeholder, so none is left over."""
        index = app.placeholder_for(record, host)
        if index is not None and app.placeholders[index].taker is None:
            self._hand_over(app, index, record, host)

    def _hand_over(self, app: ApplicationRecord, index: int, record: VMRecord, host: str) -> None:
        free = app.placeholders[index]
        taken = free._replace(taker=record.vm.id, taken=record.shape, in_place=free.host == host)
        self.set_placeholder(app, index, taken)

    def _book(self, app: ApplicationRecord, index: int, sign: int) -> None:
        charge, room = app.charge(placeholder := app.placeholders[index])
        post(app.accounts, charge, sign)
        app.wanted += sign * placeholder.pending
        if placeholder.host is not None:
            app.held += sign
            self._inventory.hold(placeholder.host, room, sign)
        if placeholder.taker is not None and sign > 0:
            app.takers[placeholder.taker] = index
        elif placeholder.taker is not None:
            del app.takers[placeholder.taker]

    def _open_accounts(self, app: ApplicationRecord) -> None:
        application = app.application
        if not app.tracked:
            app.group = self.tree.group_of(application.groups, application.queue)
        app.accounts = self.accounts.join(application, app.group)
        for account in app.accounts:
            account.running += app.tracked

    def _check_gang(self, app: ApplicationRecord) -> None:
        leaf = self.tree.queue(app.application.queue)
        if leaf.order != "fifo":
            raise InputError(f"a gang needs a fifo queue, and queue {leaf.name} is {leaf.order}")
        groups = app.task_groups.values()
        size = total(app.size(group.name) for group in groups for _ in range(group.count))
        for queue in map(self.tree.queue, ancestry(leaf.name)):
            for name, need in size:
                if need > (most := units(queue.maximum).get(name, need)):
                    raise InputError(
                        f"its gang needs {describe([(name, need)])}, but the maximum of "
                        f"queue {queue.name} is {describe([(name, most)])}"
                    )


def _check_leaf(tree: Tree, queue: str) -> None:
    if queue not in tree.queues:
        leaves = some(sorted(name for name, below in tree.children.items() if not below), 10)
        raise InputError(f"there is no queue {queue}; applications can go in {leaves}")
    if below := tree.children[queue]:
        raise InputError(f"queue {queue} is not a leaf: it holds {some(below)}")


def _count(app: ApplicationRecord, record: VMRecord, sign: int) -> None:
    app.placed += sign * (record.host is not None)
    (app.vms.add if sign > 0 else app.vms.remove)(record.vm.id)
    if record.state is VMState.WAITING:
        (app.waiting.add if sign > 0 else app.waiting.remove)(record.vm.id)


def _charge(record: VMRecord) -> Charge:
    if record.host is None:
        return Charge(pending=record.shape * (record.state is VMState.WAITING))
    return Charge(
        assumed=record.shape,
        allocated=record.shape * (record.state in RESIDENT),
        leaving=record.shape * (record.released or record.evicting),
    )
