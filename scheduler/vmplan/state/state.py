"""The ledger and the inventory together, and the steps that change them.

A step that raises `InputError` has changed nothing. An executor alone leaves the inventory empty.
"""

import math
from collections.abc import Iterable, Sequence

import attrs

from vmplan.cluster.admission import Admission, locate
from vmplan.cluster.host import Host
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.lifecycle import Lifecycle
from vmplan.cluster.record import HOSTLESS, Errand, VMRecord, VMState
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.cluster.wakeups import Cadence
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation
from vmplan.plan.ledger import Ledger
from vmplan.plan.limits import Limits
from vmplan.plan.merge import merge
from vmplan.plan.plans import PlanRecord, PlanState
from vmplan.plan.states import APPLYING, READY, UNSENT, UNSETTLED, ActionRecord
from vmplan.plan.submission import Plan, Receipt, Refusal
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.state.persistence.shards import check_clusters
from vmplan.state.persistence.tables import Row
from vmplan.state.sync.watermarks import Watermarks
from vmplan.state.triggers import Triggers
from vmplan.tenants.admission import over_limit
from vmplan.tenants.books import Tenants
from vmplan.tenants.evictions import spare_victims
from vmplan.tenants.progress import Progress
from vmplan.tenants.round_robin import RoundRobin


@attrs.frozen
class Settings:
    limits: Limits = attrs.Factory(Limits)
    window: Window | None = None
    """A controller's; an executor alone has none."""
    tuning: Tuning = attrs.Factory(Tuning)
    policy: str = "spread"
    """"spread", "pack", or "custom" for a scorer."""
    filtered: bool = False
    """Whether the owner has filters, which no other process can run."""
    rebalancing: Rebalancing = attrs.Factory(Rebalancing)
    no_fence: str = ""
    """Why the driver cannot restart the VMs of a fenced host, if so."""


class State:
    def __init__(self, settings: Settings) -> None:
        window = settings.window or Window()
        self.settings = settings
        self.places = settings.window is not None
        self.inventory = Inventory()
        self.lifecycle = Lifecycle(self.inventory, window.retry, settings.tuning)
        self.tenants = Tenants(self.inventory)
        self.progress = Progress(self.tenants, self.inventory, self.lifecycle)
        self.lifecycle.round_robin = RoundRobin(self.tenants, self.inventory)
        self.cadence = Cadence(window)
        self.ledger = Ledger(settings.limits, self.lifecycle if self.places else None)
        self.triggers = Triggers(
            self.cadence,
            self.ledger,
            self.inventory,
            self.lifecycle,
            self.tenants,
            settings.tuning,
            settings.policy == "pack",
        )
        self.paused_clusters: set[str] = set()
        self.why_paused = ""
        """Why all dispatch is paused, if no operator asked for it."""
        self.abandoned: set[int] = set()
        """The actions whose `apply` an owner left running. ABSENT is not believed of them."""
        self.restored_below = 0
        """Actions with lower IDs come from a backup, so each is probed before it is sent."""
        self.alerts: dict[str, str] = {}
        """What back ends have to tell the operator, by their names."""
        self.watermarks = Watermarks()
        self.elsewhere: Sequence[Row] = ()
        """The clusters that other shards own."""
        self.answered: list[Row] = []
        """The operators' commands that were run since the last commit."""
        self.to_rebalance: set[str] = set()
        """The clusters that a console has asked the owner to rebalance."""

    def submit(self, plan: Plan, now: float, *, rebalancing: bool = False) -> Receipt:
        if not self.places:
            check_clusters(self.elsewhere, (action.cluster for action in plan.actions))
            return merge(self.ledger, plan, now)
        plan = locate(self.inventory, plan)
        admission = Admission(self.inventory, self.ledger, plan, rebalancing=rebalancing)

        def admit(action: Action, after: list[int]) -> Refusal | None:
            refusal = over_limit(self.tenants, self.inventory, self.ledger, action, after)
            return refusal or admission(action, after)

        manual = self.settings.rebalancing.mode == "recommend"
        judge = admit if self.tenants.applications else admission
        return merge(self.ledger, plan, now, judge, manual=manual)

    def hand_in(self, plan: Plan, now: float, *, rebalancing: bool = False) -> Receipt:
        """Submit a caller's plan. Our own planners' are not held to the backlog."""
        self._check_backlog(len(plan.actions), "actions")
        return self.submit(plan, now, rebalancing=rebalancing)

    def approve(self, plan_id: int, now: float) -> bool:
        """Start a proposed plan. False if it has started or ended already."""
        plan = self._plan(plan_id)
        self.ledger.expire_plans(now)
        if plan is None or plan.state is not PlanState.PROPOSED:
            return False
        self.ledger.approve(plan, now)
        return True

    def check_action(self, action_id: int) -> None:
        if not 0 < action_id < self.ledger.next_id:
            raise InputError(f"there is no action #{action_id}")

    def cancel(self, action_id: int, now: float) -> list[int]:
        self.check_action(action_id)
        with self.lifecycle.deliberately():
            return self.ledger.cancel(action_id, now, "cancelled on request")

    def cancel_plan(self, plan_id: int, now: float) -> list[int]:
        plan = self._plan(plan_id)
        with self.lifecycle.deliberately():
            return self.ledger.cancel_plan(plan, now, "its plan was cancelled") if plan else []

    def pause(self, cluster: str | None) -> None:
        if cluster is None:
            self.ledger.paused = True
        else:
            self.paused_clusters.add(cluster)
            self.ledger.dispatcher.pause(cluster, True)

    def resume(self, cluster: str | None) -> None:
        """End one cluster's pause, or with None every pause."""
        if cluster is None:
            self.ledger.paused, self.why_paused = False, ""
        for name in sorted(self.paused_clusters) if cluster is None else [cluster]:
            self.paused_clusters.discard(name)
            self.ledger.dispatcher.pause(name, False)

    def alert(self, source: str, text: str) -> None:
        self.alerts.pop(source, None)
        if text:
            self.alerts[source] = text

    def add_hosts(self, hosts: Sequence[Host], as_of: float = math.inf) -> None:
        check_clusters(self.elsewhere, (host.cluster for host in hosts))
        self.inventory.add_hosts(hosts, as_of)

    def request(self, vms: Sequence[VM], now: float) -> None:
        self._check_backlog(len({vm.id for vm in vms if vm.id not in self.inventory.vms}), "VMs")
        if self.inventory.request(vms, now):
            self.cadence.requested(len(self.inventory.unseen), now)

    def adopt(self, vms: Iterable[VM], host: str, now: float) -> None:
        """Record VMs that run on a host already, and call off their unsent deploys."""
        inventory = self.inventory
        inventory.book(host)
        new = [vm for vm, known in inventory.match(vms) if not known or self._adopts(known, host)]
        inventory.check_vms(new)
        for vm in new:
            for other in self.chain(vm.id)[:1]:
                self.ledger.cancel(other.action.id, now, f"its VM was adopted on {host}")
        inventory.adopt(new, host, now)

    def rebook(self, vm_id: str, state: VMState, host: str, why: str, now: float) -> None:
        """Book a known VM, with no action in flight, as it was found. Cancel its unsent actions."""
        record = self.inventory.vms[vm_id]
        for unsent in reversed(self.chain(vm_id)):
            self.ledger.cancel(unsent.action.id, now, why)
        # What was under way for it, or had failed, is over.
        record = self.inventory.vms.get(vm_id, record)
        record = record._replace(errand=Errand.NONE, failures=0, detail="", last_cluster=None)
        self.lifecycle.update(record._replace(state=state, host=host, seen_at=now))
        self.inventory.recheck(vm_id)

    def release(self, vm_ids: Iterable[str], now: float) -> None:
        for vm_id in vm_ids:
            record = self.inventory.vms.get(vm_id)
            if record is None or record.released:
                continue
            self.lifecycle.update(record._replace(released=True, failures=0, retry_at=0))
            for other in reversed(self.chain(vm_id)):
                # An approved terminate keeps its place in its plan; a release awaits no approval.
                proposed = self.ledger.plans.records[other.plan].state is PlanState.PROPOSED
                if proposed or other.action.operation is not Operation.TERMINATE:
                    self.ledger.cancel(other.action.id, now, "its VM was released")
            # A terminate that fell with the rest of its chain is no reason to wait.
            if record := self.inventory.vms.get(vm_id):
                self.lifecycle.update(record._replace(retry_at=0))

    def withdraw(self, vm_ids: Iterable[str], now: float) -> None:
        """Release those of some VMs that no driver has heard of, or that are parked."""
        known = (record for vm in vm_ids if (record := self.inventory.vms.get(vm)))
        unsent = [
            r.vm.id for r in known if not (r.home or any(a.sends for a in self.chain(r.vm.id)))
        ]
        self.release(unsent, now)

    def retry(self, vm_ids: Iterable[str]) -> None:
        for vm_id in vm_ids:
            if record := self.inventory.vms.get(vm_id):
                self.lifecycle.again(record)
                self.cadence.urgent = self.cadence.stirred = True

    def clear_fenced(self, now: float) -> None:
        """Queue again the VMs of fenced hosts. One that was off waits for an operator's word."""
        inventory = self.inventory
        for host in sorted(inventory.fenced):
            for vm_id in list(inventory.hosts[host].residents):
                for other in self.chain(vm_id)[:1]:
                    self.ledger.cancel(other.action.id, now, f"{host} was fenced")
                if vm_id not in self.ledger.chains:
                    record = inventory.vms[vm_id]
                    inventory.recheck(vm_id)
                    why = f"it was {record.state} on {host}, which was fenced"
                    self.lifecycle.requeue(record, why, now)

    def tick(self, now: float) -> None:
        self.ledger.expire(now)
        self.cadence.urgent |= self.cadence.due_at <= now

    def advance(self, now: float) -> list[Action]:
        """End a batch of steps: start what they made possible. Returns the actions to send."""
        if not self.places:
            return self.ledger.dispatch(now)
        self._drop_resends(now)
        self.lifecycle.health.wake(now)
        self.clear_fenced(now)
        if self.tenants.applications:
            spare_victims(self.inventory, self.ledger, now)
        self._terminate(now)
        sent = self.ledger.dispatch(now)
        while self._terminate(now):
            sent += self.ledger.dispatch(now)
        self.progress.settle(now)
        self.triggers.take_note(now)
        self.triggers.watch_slots(now)
        self.cadence.by(min(self.lifecycle.next_at(), self.progress.deadlines.first()))
        return sent

    @property
    def in_motion(self) -> bool:
        """Whether any action is READY or APPLYING."""
        return any(p.tally[READY] or p.tally[APPLYING] for p in self.ledger.plans.open.values())

    def clusters(self) -> set[str]:
        """The clusters that any host, action or setting names."""
        limits = self.settings.limits
        return {
            *(cap.name for cap in self.ledger.caps.clusters),
            *(self.ledger.records[action_id].action.cluster for action_id in self.ledger.unmet),
            *(record.action.cluster for record in self.ledger.recent.values()),
            *(book.host.cluster for book in self.inventory.hosts.values()),
            *limits.clusters,
            *limits.manual,
        }

    def chain(self, vm_id: str) -> list[ActionRecord]:
        return [self.ledger.records[action_id] for action_id in self.ledger.chains.get(vm_id, ())]

    def _check_backlog(self, count: int, what: str) -> None:
        waiting, limit = (
            len(self.ledger.records) + len(self.inventory.waiting),
            self.ledger.limits.backlog,
        )
        if count and waiting + count > limit:
            raise InputError(
                f"the backlog has {waiting:,} open actions and waiting VMs, and {count:,} more "
                f"{what} would pass its limit of {limit:,}; try later, or raise Limits.backlog"
            )

    def _adopts(self, record: VMRecord, host: str) -> bool:
        """Whether it is news that a known VM runs on a host. It is an error if it cannot."""
        first = next(iter(self.chain(record.vm.id)), None)
        unsent = first is not None and first.state in UNSENT
        if record.state in HOSTLESS or (record.state is VMState.STARTING and unsent):
            return True
        # An inventory can show a VM on its target before its action's result comes in.
        arriving = first is not None and first.state in UNSETTLED and first.action.host == host
        if record.host != host and not arriving:
            raise InputError(f"VM {record.vm.id} is {record.state} on {record.host}, not on {host}")
        return False

    def _drop_resends(self, now: float) -> None:
        """Cancel what a release had to leave in flight, once a probe has found it absent."""
        for action in [r.action for r in self.ledger.journal if r.state is READY and r.sends]:
            record = self.inventory.vms.get(action.vm)
            if record and record.released and action.operation is not Operation.TERMINATE:
                self.ledger.cancel(action.id, now, "its VM was released")

    def _terminate(self, now: float) -> bool:
        # A VM that has an action comes due again when that action is settled.
        started = False
        for vm_id in self.lifecycle.terminations.due(now):
            record = self.inventory.vms[vm_id]
            if record.host is not None and record.vm.id not in self.ledger.chains:
                action = Action.terminate(
                    record.vm.id, host=record.host, priority=self.tenants.priority(record.vm)
                )
                started |= bool(self.submit(Plan([action]), now).accepted)
        return started

    def _plan(self, plan_id: int) -> PlanRecord | None:
        if not 0 < plan_id < self.ledger.plans.next_id:
            raise InputError(f"there is no plan {plan_id}")
        return self.ledger.plans.records.get(plan_id)
