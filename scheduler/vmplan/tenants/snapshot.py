"""A planner's private copy of the applications that wait, and of their accounts."""

import math
from collections.abc import Set

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.cluster.snapshot import Snapshot
from vmplan.tenants.accounts import Account, Charge, Key, objection, post
from vmplan.tenants.application import FINISHED
from vmplan.tenants.books import Tenants
from vmplan.tenants.queues import Tree
from vmplan.tenants.record import ApplicationRecord


class TenantSnapshot(Snapshot):
    tree: Tree
    tenants: dict[str, ApplicationRecord]
    """Those that have something waiting. Their VMs and takers are not copied: do not read them."""
    accounts: dict[Key, Account]
    leaves: dict[str, str]
    """Each application's queue, if there is preemption."""
    preempt_at = -math.inf
    """No victims are sought before this time."""
    preempted_in_vain = False
    wake_at = math.inf
    """When a request that may preempt next has its chance."""

    def fill(self, books: Tenants, barred: Set[str]) -> None:
        """The applications that are `barred` get no turn."""
        self.tree, self.tenants, self.accounts, self.leaves = books.tree, {}, {}, {}
        for name in sorted(books.hungry - barred):
            if (app := books.applications[name]).state not in FINISHED:
                accounts = tuple(self._own(account) for account in app.accounts)
                placeholders = app.placeholders.copy()
                self.tenants[name] = attrs.evolve(app, accounts=accounts, placeholders=placeholders)
        if self.tenants and self.tree.preempts:
            self.leaves = {name: t.application.queue for name, t in books.applications.items()}
            for queue in self.tree.queues:
                self._own(books.accounts.get(Key("queue", queue)))

    def app(self, record: VMRecord) -> ApplicationRecord | None:
        return self.tenants.get(record.vm.application or "")

    def objection(self, app: ApplicationRecord, shape: Shape) -> str:
        return objection(app.accounts, shape, not app.tracked)

    def charge(self, app: ApplicationRecord, shape: Shape) -> None:
        """Count as assumed what was pending."""
        post(app.accounts, Charge(pending=shape), -1)
        post(app.accounts, Charge(assumed=shape), +1)
        for account in () if app.tracked else app.accounts:
            account.running += 1
        app.tracked = True

    def _own(self, account: Account) -> Account:
        if account.key not in self.accounts:
            self.accounts[account.key] = account.copy()
        return self.accounts[account.key]
