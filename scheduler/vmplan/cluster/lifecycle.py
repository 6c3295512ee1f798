"""What actions do to VMs and to the hosts' accounts. This is the ledger's `Guard`.

A deploy or a migration claims its target, and a resize its growth, from the moment it is accepted
until it is settled, even past a timeout. The source, or the old size, stays allocated until the
action is confirmed. So capacity is never promised twice, and is freed only on confirmation.
"""

from typing import Protocol

from vmplan.backoff import backoff
from vmplan.cluster import admission
from vmplan.cluster.claims import parts_after
from vmplan.cluster.durations import Durations
from vmplan.cluster.fences import Fences
from vmplan.cluster.health import Health
from vmplan.cluster.host_accounts import has_claim
from vmplan.cluster.host_registry import mark
from vmplan.cluster.images import Images
from vmplan.cluster.inventory import Inventory
from vmplan.cluster.parts import parts_of
from vmplan.cluster.record import (
    ARRIVALS,
    VMEvent,
    VMRecord,
    VMState,
    effect_of,
)
from vmplan.cluster.resources import shape_of
from vmplan.cluster.rules.affinity_index import GROUP
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.unsent import UnsentDeploys
from vmplan.cluster.wakeups import Timer, Wake
from vmplan.plan.action import Action, Cause, Operation, without_host
from vmplan.plan.states import CANCELLED, DONE, FINAL, READY, UNSETTLED, ActionRecord, ActionState

_MAX_FAILED_ON = 16
_LEFT_OFF = "; a VM that is off is not restarted"
_LEFT_STOPPING = "; it was being stopped, so it is not restarted"
_BINDING = frozenset({*ARRIVALS, Operation.RESUME, Operation.RESIZE})
"""The operations after which a VM has the allocation that the driver was given."""


class DispatchOrder(Protocol):
    """Orders the READY actions of one priority."""

    def take(self, action: Action, vm: str) -> float: ...

    def leave(self, action: Action, sent: bool) -> None: ...


class Lifecycle:
    def __init__(self, inventory: Inventory, order: DispatchOrder, tuning: Tuning) -> None:
        self._inventory = inventory
        self._wakeups = inventory.wakeups
        self._order = order
        self._tuning = tuning
        self.health = Health(inventory, tuning)
        self.images = Images(inventory)
        self.fences = Fences(inventory)
        self.durations = Durations()
        self.unsent = UnsentDeploys()
        self._powering_off: set[str] = set()
        """The VMs that a preemption has an open poweroff for."""

    @property
    def _retry(self) -> float:
        return self._wakeups.window.retry

    def retune(self, tuning: Tuning) -> None:
        self._tuning, self.health = tuning, Health(self._inventory, tuning)

    def stale(self, record: ActionRecord) -> str | None:
        if record.action.is_prefetch:
            return self.images.stale(record.action)
        if record.action.is_fence:  # `failover.review` has already cancelled a stale fence.
            return None
        return admission.stale(self._inventory, record)

    def rank(self, action: Action, vm: str) -> float:
        return self._order.take(action, vm)

    def book(self, record: ActionRecord) -> None:
        action = record.action
        if has_claim(record):
            self._inventory.claim(record)
        elif action.operation is Operation.POWEROFF and action.cause is Cause.PREEMPT:
            mark(self._powering_off, action.vm, record.state not in FINAL)

    def load(self, record: ActionRecord) -> None:
        self.book(record)
        if record.action.is_prefetch:
            self.images.index(record)
        elif record.action.is_fence:
            self.fences.index(record)
        elif record.action.operation is Operation.DEPLOY:
            self._index_deploy(record, self._inventory.vms[record.action.vm])

    def observe(self, old: ActionState | None, record: ActionRecord) -> None:
        action, inventory = record.action, self._inventory
        if old is READY:
            self._order.leave(action, record.state in UNSETTLED)
        if action.is_prefetch:
            needless = self.images.has(action.host, action.image or "")
            self.durations.observe(record, None if needless else "download", action.image)
            self.images.observe(record)
            return
        vm = inventory.vms.get(action.vm)
        if vm is None:  # A fence, or a terminate of a released VM that never started.
            if action.is_fence:
                self.fences.observe(old, record)
            return
        self.book(record)
        if action.operation is Operation.DEPLOY:
            self._index_deploy(record, vm)
        if old is None:
            self._accepted(vm, record)
        elif record.state is READY and record.sends and vm.expires_at is not None:
            # It never took effect, so it has not met the VM's deadline after all.
            self._wakeups.set_timer(Timer.EXPIRE, action.vm, vm.expires_at)
        elif record.state in FINAL:
            done = record.state is DONE
            self._inventory.put(self._succeeded(vm, record) if done else self._failed(vm, record))
            if self._may_be_awaited(record):
                self._wakeups.wake(Wake.PROGRESS)
            # Cycles and timers skip a VM that has an action, so set its timers and recheck it now.
            if (vm := inventory.vms.get(action.vm)) is not None:
                for timer, time in vm.timers().items():
                    self._wakeups.set_timer(timer, action.vm, time)
                inventory.recheck(action.vm, with_tied=not done or action.source is not None)

    def retry(self, vm: VMRecord, now: float) -> None:
        """Forget a VM's failures, and try it at once."""
        if vm.state is VMState.PARKED:
            vm = vm.after(VMEvent.RETRIED, now)
        self._inventory.put(vm._replace(failures=0, retry_at=0, refused_at=None))
        self._wakeups.wake(Wake.RETRY)
        self._wakeups.wake(Wake.NOW)

    def host_lost(self, vm: VMRecord, why: str, now: float, *, to_run: bool) -> None:
        """Remove a VM from a host that is confirmed down. Unless it is `to_run`, it is parked."""
        assert vm.host is not None
        if vm.vm.on_lost == "forget" and not (vm.released or vm.stopped_for_eviction):
            self._inventory.put(vm.after(VMEvent.FORGOTTEN, now, detail=why))
            return
        cluster = self._inventory.hosts[vm.host].host.cluster
        if not (to_run or vm.stopped_for_eviction or vm.released):
            why += _LEFT_OFF if vm.state is VMState.OFF else _LEFT_STOPPING
        lost = VMEvent.HOST_LOST if to_run else VMEvent.HOST_LOST_AT_REST
        vm = vm.after(VMEvent.EVICTED if vm.stopped_for_eviction else lost, now)
        vm = vm._replace(host=None, last_cluster=cluster, seen_at=now, evicting=False)
        self._inventory.put(vm._replace(retry_at=0, detail=why, breach=""))

    def vanished(self, vm: VMRecord, why: str, now: float, *, to_run: bool, restarts: bool) -> bool:
        """Forget or restart a VM that is on no host. Returns whether it is forgotten."""
        if vm.released or not restarts:
            reason = vm.release_reason if vm.released else ""
            self._inventory.put(vm.after(VMEvent.FORGOTTEN, now, reason, detail=why))
            return True
        if vm.state is VMState.PARKED:
            self._inventory.put(vm.after(VMEvent.RETRIED, now, "lost", detail=why, retry_at=0))
        else:
            self._inventory.recheck(vm.vm.id)
            self.host_lost(vm._replace(failures=0), why, now, to_run=to_run)
        self._wakeups.wake(Wake.RETRY)
        return False

    def _index_deploy(self, record: ActionRecord, vm: VMRecord) -> None:
        self.unsent.observe(record, vm)
        if vm.vm.image is not None:
            self.images.index_deploy(record, vm.vm.image)
        elif self.images.downloads:  # An update may have removed the VM's image.
            self.images.downloads.pop(record.action.id, None)

    def _learn(self, record: ActionRecord, image: str | None) -> None:
        """Record how long a successful action took, and the image that it brought to its host."""
        action = record.action
        if action.operation is not Operation.DEPLOY:
            self.durations.observe(record)
        elif image is None or self.images.has(action.host, image):
            self.durations.observe(record, "boot", image)
        else:
            self.durations.observe(record, "cold boot", image)
        if image is not None and action.operation in ARRIVALS:
            self.images.arrived(action.host, image, record.changed_at)

    def _accepted(self, vm: VMRecord, record: ActionRecord) -> None:
        action, now = record.action, record.changed_at
        preempts = action.cause is Cause.PREEMPT
        if action.operation is Operation.DEPLOY:
            preempted = vm.preempted or preempts
            placed = vm.after(
                VMEvent.PLACED, now, _reason(action), host=action.host, veto="", preempted=preempted
            )
            if vm.parts or len(record.claim) > len(vm.shape):
                placed = placed._replace(parts=parts_of(record.claim))
            self._inventory.put(placed)
            return
        evicting = action.source is None and (preempts or vm.stopped_for_eviction)
        if evicting != vm.evicting:
            self._inventory.put(vm._replace(evicting=evicting, restarting=False))

    def _may_be_awaited(self, record: ActionRecord) -> bool:
        """Whether a drain, a repair or a tied VM may have waited for an action to end."""
        inventory, action = self._inventory, record.action
        if inventory.draining:
            return True
        if not (terms := inventory.affinity.terms.get(action.vm)):
            return False
        # Starting a VM that has only anti-affinity groups helps no other VM.
        started = action.operation is Operation.DEPLOY and record.state is DONE
        only_groups = all(term[0] == GROUP for term in terms)
        apart = all(group.keep == "apart" for group in inventory.vms[action.vm].vm.groups)
        return bool(inventory.in_breach) or not (started and only_groups and apart)

    def _succeeded(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        """The VM's record after an action's success, with its earlier failures forgotten."""
        action, now = record.action, record.changed_at
        self._learn(record, vm.vm.image)
        if action.operation in ARRIVALS:
            for host in self.health.succeeded(vm, action.host, now):
                self._retry_victims_of(host, now)
        evicting = vm.evicting and not vm.released
        if evicting and action.operation is Operation.TERMINATE:
            why = f"it was preempted from {action.host}"
            fresh = VMRecord(vm.vm, vm.shape, vm.state, None, now, vm.order, detail=why)
            fresh = fresh._replace(facts=vm.facts, facts_at=vm.facts_at, started_at=vm.started_at)
            return fresh.after(VMEvent.EVICTED, now, resized=vm.resized)
        parts = vm.parts
        if parts or record.claim != vm.shape:
            book = self._inventory.hosts[action.host]
            parts = parts_after(vm, action.operation, book, record.claim)
        if action.operation is Operation.RESIZE and vm.resizing is not None:
            vm = vm.with_size(vm.resizing, now)._replace(shape=shape_of(vm.resizing))
        state, reason = effect_of(action.operation)[vm.state], _reason(action)
        if state is VMState.GONE and vm.released:
            reason = vm.release_reason
        elif state is vm.state and not (action.source or action.operation is Operation.RESIZE):
            reason = vm.reason
        # A paused guest keeps the cells and devices that it has.
        wakes = vm.state is VMState.PAUSED and action.operation is Operation.RESUME
        binds = action.operation in _BINDING and not wakes
        return VMRecord(
            vm.vm,
            vm.shape,
            state,
            action.host,
            vm.requested_at,
            vm.order,
            vm.released,
            evicting,
            moved_at=now if action.source else vm.moved_at,
            breach=vm.breach,
            seen_at=vm.seen_at,
            facts=vm.facts,
            facts_at=vm.facts_at,
            changed_at=vm.changed_at if state is vm.state else now,
            reason=reason,
            started_at=now if vm.started_at is None else vm.started_at,
            release_reason=vm.release_reason,
            resizing=vm.resizing,
            resized=vm.resized,
            restarting=vm.restarting and state is vm.state,
            parts=parts,
            guessed=() if binds else vm.guessed,
            why_paused=vm.why_paused if state is vm.state else "",
            dismissed=vm.dismissed,
        )

    def _retry_victims_of(self, host: str, now: float) -> None:
        """Give another attempt to the VMs that were parked after failing on a broken host."""
        if self._inventory.counts[VMState.PARKED]:
            for vm in list(self._inventory.vms.values()):
                if vm.state is VMState.PARKED and host in vm.failed_on:
                    others = tuple(other for other in vm.failed_on if other != host)
                    self._inventory.put(vm.after(VMEvent.RETRIED, now, failed_on=others))

    def _failed(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        """The VM's record after an action failed or was cancelled."""
        action, now = record.action, record.changed_at
        cancelled = record.state is CANCELLED or record.aborting
        by_operator = record.blame == "operator"
        terminate = action.operation is Operation.TERMINATE
        victim = vm.evicting and not vm.released
        if action.operation is Operation.RESIZE:
            return vm._replace(resizing=None)
        # An eviction continues if its victim is off, or may be off because the poweroff timed out.
        goes_on = vm.stopped_for_eviction or (victim and action.vm in self._powering_off)
        if by_operator or not goes_on:
            vm = vm._replace(evicting=False)
        spared = action.operation is Operation.POWEROFF or (terminate and not goes_on)
        if victim and not cancelled and spared:
            return vm._replace(retry_at=now + self._retry)  # So it is not picked again at once.
        must_end = terminate and (vm.released or vm.stopped_for_eviction)
        must_start = vm.restarting and action.operation is Operation.RESUME
        if must_start and cancelled and by_operator:
            return vm._replace(restarting=False)
        if not (action.operation in ARRIVALS or must_end or must_start):
            return vm
        if action.operation is Operation.DEPLOY:
            if record.sends and vm.vm.image is not None:
                self.images.download_failed(action.host, vm.vm.image)
            # A VM whose deploy was never sent may preempt again.
            reason = "cancelled" if cancelled else "failed"
            preempted = vm.preempted and not cancelled
            vm = vm.after(VMEvent.UNPLACED, now, reason, host=None, preempted=preempted)
        detail = f"{action} ended in {record.state}: {without_host(action, record.detail)}"
        if not cancelled:
            return self._back_off(vm._replace(detail=detail), record)
        # Do not replan at once what an operator has cancelled.
        retry_at = now + self._retry if by_operator else now
        if vm.retry_at > retry_at:  # An earlier action failed, so keep its backoff.
            return vm
        return vm._replace(retry_at=retry_at, detail=detail)

    def _back_off(self, vm: VMRecord, record: ActionRecord) -> VMRecord:
        action, now = record.action, record.changed_at
        arrival = action.operation in ARRIVALS
        if arrival:
            vm = vm._replace(failed_on=(*vm.failed_on, action.host)[-_MAX_FAILED_ON:])
        if action.operation is Operation.DEPLOY:
            vm = vm._replace(refused_at=now if record.blame == "nobody" else None)
        if record.blame == "hopeless" and arrival:
            if action.source:
                return vm._replace(failures=max(vm.failures + 1, self._tuning.attempts))
            # Clear `failed_on`, so that the VM is not retried if a host later proves to be broken.
            return vm.after(VMEvent.GIVEN_UP, now, failures=vm.failures + 1, failed_on=())
        gives_up = record.blame == "hopeless" or (
            record.blame != "nobody" and vm.failures + 1 >= self._tuning.attempts
        )
        if gives_up and action.operation is Operation.RESUME:
            return vm._replace(restarting=False, failures=0)
        if record.blame == "nobody":
            # No attempt is counted, so the pause grows with the hosts that have refused the VM.
            delay = backoff(len(vm.failed_on) - 1, longest=self._retry) if arrival else self._retry
            return vm._replace(retry_at=now + delay)
        delay = backoff(vm.failures, longest=self._retry)
        vm = vm._replace(failures=vm.failures + 1, retry_at=now + delay)
        if arrival and record.blame == "host":
            self.health.failed(action.host, record.detail, now)
        if gives_up and vm.state is VMState.WAITING:
            return vm.after(VMEvent.GIVEN_UP, now)
        return vm


def _reason(action: Action) -> str:
    return str(action.cause)
