"""The tenants' part of a planner's snapshot: the applications that wait, and their accounts."""

from collections import Counter
from collections.abc import Iterable

import attrs

from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import Shape
from vmplan.tenants.accounts import NO_CHARGE, Account, Charge, Key, recharge
from vmplan.tenants.application import FINISHED
from vmplan.tenants.queues import ancestry
from vmplan.tenants.record import ApplicationRecord
from vmplan.tenants.registry import Tenants


class TenantSnapshot:
    def __init__(self, tenants: Tenants, waiting: Iterable[str]) -> None:
        """`waiting` names the applications that have something to place."""
        self.tree = tenants.tree
        self._accounts: dict[Key, Account] = {}
        self.applications: dict[str, ApplicationRecord] = {}
        """The sets of VMs in these records are the live ones, which a planner must not read."""
        self.known = tenants.applications.copy()
        """The live records. A planner reads only their descriptions and their accounts' keys."""
        for name in sorted(waiting):
            if (app := tenants.applications[name]).state not in FINISHED:
                accounts = tuple(self._copy_of(account) for account in app.accounts)
                self.applications[name] = attrs.evolve(
                    app, accounts=accounts, placeholders=app.placeholders.copy()
                )
        queues = tenants.accounts.queues if self.tree.preempts else {}
        self._usage = {name: ({**a.assumed}, {**a.leaving}) for name, a in queues.items()}
        """Preemption may read any queue's usage. This is far cheaper to copy than the accounts."""

    def of(self, record: VMRecord) -> ApplicationRecord | None:
        return self.applications.get(record.vm.application or "")

    def queue_of(self, record: VMRecord) -> str:
        return self.known[record.vm.application or ""].application.queue

    def is_stranded(self, record: VMRecord) -> bool:
        """Whether a VM is a member of a gang, and has lost its host or its placeholder's."""
        if (app := self.of(record)) is None or app.application.gang is None:
            return False
        runs_without_it = app.placed and (record.started_at is not None or app.wanted)
        return record.last_cluster is not None or bool(runs_without_it)

    def refund(self, app: ApplicationRecord, shape: Shape) -> None:
        """Move the resources of placeholders that are to be placed anew back to pending."""
        recharge(app.accounts, Charge(assumed=shape), Charge(pending=shape))

    def charge(self, app: ApplicationRecord, shape: Shape) -> None:
        """Move a VM's or a placeholder's resources from pending to assumed."""
        recharge(app.accounts, Charge(pending=shape), Charge(assumed=shape))
        if not app.tracked:
            app.tracked = True
            for account in app.accounts:
                account.running += 1

    def queue_account(self, queue: str) -> Account:
        """A queue's account. If none of its applications waits, it has only usage and no limits."""
        if (key := Key("queue", queue)) not in self._accounts:
            account = self._accounts[key] = Account(key, {}, 0)
            account.assumed, account.leaving = map(Counter, self._usage.get(queue, ({}, {})))
        return self._accounts[key]

    def queue_accounts(self, queues: Iterable[str]) -> list[Account]:
        return [self.queue_account(queue) for queue in queues]

    def had_usage(self, queue: str) -> bool:
        """For preemption: whether a queue used any resource when the snapshot was taken."""
        return queue in self._usage and any(self._usage[queue][0].values())

    def count_as_leaving(self, record: VMRecord) -> None:
        """Tell preemption that a VM's queues are about to get its resources back."""
        if record.vm.application is not None:
            queues = ancestry(self.queue_of(record))
            recharge(self.queue_accounts(queues), NO_CHARGE, Charge(leaving=record.shape))

    def count_as_preempted(self, record: VMRecord) -> None:
        """Count a victim as leaving, and keep its gang's waiting members from starting alone."""
        self.count_as_leaving(record)
        if (app := self.of(record)) and app.application.gang:
            app.whole = False

    def _copy_of(self, account: Account) -> Account:
        if account.key not in self._accounts:
            self._accounts[account.key] = account.copy()
        return self._accounts[account.key]
