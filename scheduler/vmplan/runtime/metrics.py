"""An owner's Prometheus metrics. This module is loaded only if a registry is given.

Counts and times come from commits. Gauges are read from the state when they are scraped, and always
on the event loop's thread, so they cost nothing in between and never see half a step.
"""

import asyncio
import collections
import contextlib
import heapq
import math
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from vmplan import values
from vmplan.cluster.record import VMState
from vmplan.errors import InputError, StoreError
from vmplan.plan.slots import SHARED, Scope
from vmplan.plan.states import APPLYING, DONE, ERROR, FINAL, LIVE, READY, ActionState
from vmplan.planners.losses.survey import Verdicts
from vmplan.runtime.surveyor import Surveyor
from vmplan.runtime.writer import Commit, Writer
from vmplan.state.queries import tenancy
from vmplan.state.queries.protection import protection
from vmplan.state.queries.status import alerts_of, overdue_actions
from vmplan.state.queries.troubles import troubled_hosts
from vmplan.state.state import State
from vmplan.tenants.accounts import Key
from vmplan.tenants.queues import ROOT, ancestry

T = TypeVar("T")
_Sample = tuple[str, Mapping[str, str], float]

MOST_NAMES = 200
"""The most clusters, and the most queues, that get a series. VMs and users get none."""
MOST_HOSTS = 20
"""The most hosts that are named for each kind of trouble."""
MOST_RESOURCES = 8
PATIENCE = 5.0
"""Seconds that another thread waits for the event loop, and for a large batch to end."""

_SLOW_BUCKETS = (0.01, 0.1, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)
_QUICK_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_DECOMMISSIONED = "hosts_decommissioned"
_ABORTED = "aborted"
"""The outcome of an action that failed because it was told to stop. That is no error."""
_GAUGES = {
    "lease_held": "1 while this owner may send actions",
    "last_commit_timestamp_seconds": "When it last committed; a tick does every 5 s",
    "paused": "1 while all dispatch is paused",
    "open_actions": "Actions that are not settled",
    "overdue_actions": "Actions that are still applying after their timeout",
    "held_actions": "Ready actions that wait for an unreachable host",
    "cluster_slots_used": "Actions in flight on the shared slots",
    "cluster_slots": "The cap on the shared slots, and on each operation's own",
    "hosts_saturated": "Hosts with no free shared slot",
    "pool_slots_used": "Actions in flight of an operation that has slots of its own",
    "pool_ready_actions": "Actions that queue for those slots",
    "pool_hosts_saturated": "Hosts with none of those slots free",
    "hosts_active": "Known hosts, the draining ones included",
    "hosts_draining": "Hosts that take no new VMs",
    "hosts_unreachable": "Hosts that the last inventory had as unreachable or missing",
    "hosts_unprotected": "Hosts whose VMs could not all restart elsewhere",
    "hosts_unchecked": "Hosts whose N+1 verdict is missing or may be out of date",
    "hosts_troubled": "Hosts that have a kind of trouble, named or not",
    "host_trouble": f"1 for each of the first {MOST_HOSTS} hosts that have a kind of trouble",
    _DECOMMISSIONED: "Hosts that were decommissioned",
    "vms": "Known VMs",
    "longest_wait_seconds": "The age of the oldest request that has no host",
    "alerts": "Back ends and hosts that are in trouble",
    "queue_assumed": "What a queue has or was promised",
    "queue_pending": "What a queue waits for",
    "queue_guarantee": "A queue's guarantee",
    "queue_maximum": "A queue's maximum",
    "queue_applications": "A queue's running applications",
}


def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[None, None, T]) -> T | None:
    """From another thread, run a coroutine on a loop. None on a timeout or a closed loop."""
    try:
        answer = asyncio.run_coroutine_threadsafe(work, loop)
    except RuntimeError:
        work.close()
        return None
    try:
        return answer.result(PATIENCE)
    except TimeoutError:
        answer.cancel()
        return None


class Metrics:
    def __init__(self, writer: Writer, surveyor: Surveyor) -> None:
        self._writer = writer
        self._surveyor = surveyor
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._load_waits(writer.state)
        self._ended = Counter(
            "vmplan_actions", "Actions that ended", ["operation", "outcome"], registry=None
        )
        self._waits = _histogram("action_wait", "From ready to sent", "operation")
        self._times = _histogram("action_duration", "From sent to done or failed", "operation")
        self._requests = _histogram("request_wait", "From a VM's request to its running")
        self._cycles = _histogram("cycle_duration", "One cycle", buckets=_QUICK_BUCKETS)
        self._collectors = [self._ended, self._waits, self._times]
        if writer.state.places:
            self._collectors += [self._requests, self._cycles]
        self._count: dict[tuple[str, str], Callable[[], None]] = {}
        self._waited: dict[str, Callable[[float], None]] = {}
        self._took: dict[str, Callable[[float], None]] = {}
        self._add_series(writer.state)
        self.cycled = self._cycles.observe

    def _add_series(self, state: State) -> None:
        """Make each series early, so that `rate` sees its first increase, and no commit has to."""
        self._declared = state.ledger.operations
        operations = sorted(state.known_operations())
        self._count |= {
            (operation, outcome): self._ended.labels(operation, outcome).inc
            for operation in operations
            for outcome in (*ActionState, _ABORTED)
            if outcome not in LIVE
        }
        self._waited |= {name: self._waits.labels(name).observe for name in operations}
        self._took |= {name: self._times.labels(name).observe for name in operations}

    @contextlib.contextmanager
    def registered(self, registry: CollectorRegistry) -> Iterator[None]:
        try:
            registry.register(self)
        except ValueError:
            raise InputError("metrics: the registry is in use by another open controller") from None
        try:
            yield
        finally:
            registry.unregister(self)

    def committed(self, state: State, commit: Commit) -> None:
        if state.ledger.operations is not self._declared:
            self._add_series(state)
        ready_at = self._ready_at
        for record in commit.journal.actions:
            action, now = record.action, record.changed_at
            if record.state is READY:
                ready_at[action.id] = now
                continue
            since = ready_at.pop(action.id, None)
            if record.state is APPLYING and since is not None:
                self._waited[action.operation](max(0, now - since))
            elif record.state is ERROR and record.aborting:
                self._count[action.operation, _ABORTED]()
            elif record.state not in LIVE:
                self._count[action.operation, record.state]()
                if record.state in (DONE, ERROR) and record.sent_at is not None:
                    self._took[action.operation](max(0, now - record.sent_at))
        for vm in commit.journal.vms:
            if vm.state is VMState.WAITING and vm.requested_at == commit.journal.time:
                self._unstarted[vm.vm.id] = vm.requested_at
            elif vm.state in (VMState.RUNNING, VMState.GONE):
                since = self._unstarted.pop(vm.vm.id, None)
                if since is not None and vm.state is VMState.RUNNING:
                    self._requests.observe(max(0, commit.journal.time - since))
        if commit.reloaded:
            self._load_waits(state)

    def _load_waits(self, state: State) -> None:
        """Find the start of each wait in a state that was just loaded."""
        records, vms = state.ledger.records, state.inventory.vms
        self._ready_at = {i: r.changed_at for i, r in records.items() if r.state is READY}
        # Only a first start counts: a VM that is placed again keeps the time of its old request.
        first = (vm for vm in vms.values() if vm.home is None and not vm.seen_at)
        self._unstarted = {vm.vm.id: vm.requested_at for vm in first}

    def describe(self) -> Iterator[Metric]:
        for collector in self._collectors:
            yield from collector.describe()
        yield from map(_family, _GAUGES)

    def collect(self) -> Iterator[Metric]:
        if threading.get_ident() != self._thread:
            samples = on_loop(self._loop, self._read_on_loop()) or []
        else:
            samples = self._read()
        samples.append(("lease_held", {}, self._writer.lease.held))
        samples.append(("last_commit_timestamp_seconds", {}, self._writer.committed_at))
        families: dict[str, Metric] = {}
        for name, labels, value in samples:
            family = families[name] = families.get(name) or _family(name)
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, dict(labels), float(value))
        yield from families.values()
        for collector in self._collectors:
            yield from collector.collect()

    async def _read_on_loop(self) -> list[_Sample]:
        return self._read()

    def _read(self) -> list[_Sample]:
        try:
            state = self._writer.state
        except StoreError:
            return []
        now = self._writer.clock()
        if not state.places:
            return list(_dispatch(state, now))
        verdicts = protection(state, state.snapshot(), quick=True)
        self._surveyor.note_unchecked(len(verdicts.unchecked))
        return [*_dispatch(state, now), *_cluster(state, now, verdicts), *_queues(state)]


def check_registry(registry: object) -> None:
    if not isinstance(registry, CollectorRegistry):
        wanted = "a prometheus_client.CollectorRegistry"
        raise InputError(f"metrics must be {wanted}, not {values.shown(registry)}")


def _histogram(
    name: str, text: str, *labels: str, buckets: Iterable[float] = _SLOW_BUCKETS
) -> Histogram:
    return Histogram(f"vmplan_{name}_seconds", text, labels, registry=None, buckets=[*buckets])


def _family(name: str) -> Metric:
    kind = "counter" if name == _DECOMMISSIONED else "gauge"
    return Metric(f"vmplan_{name}", _GAUGES[name], kind)


def _dispatch(state: State, now: float) -> Iterator[_Sample]:
    ledger = state.ledger
    yield "paused", {}, ledger.paused
    counts = {s: sum(plan.tally[s] for plan in ledger.plans.open.values()) for s in LIVE}
    for each in ActionState:
        if each not in FINAL:
            count = counts.get(each, len(ledger.unsettled) - counts[APPLYING])
            yield "open_actions", {"state": str(each)}, count
    yield "overdue_actions", {}, len(overdue_actions(ledger, now))
    pools = [str(pool) for pool in ledger.limits.operations if pool in ledger.operations]
    for cluster in heapq.nsmallest(MOST_NAMES, state.clusters()):
        cap = ledger.caps.get(Scope.CLUSTER, cluster)
        yield "cluster_slots_used", {"cluster": cap.name}, len(cap.holders)
        if cap.limit < math.inf:
            yield "cluster_slots", {"cluster": cap.name}, cap.limit
        for pool in pools:
            own = ledger.caps.get(Scope.CLUSTER, cluster, pool)
            yield "pool_slots_used", {"cluster": cluster, "operation": pool}, len(own.holders)
            yield "pool_ready_actions", {"cluster": cluster, "operation": pool}, own.wanted

    def saturated(pool: str) -> int:
        return sum(cap.full for cap in ledger.caps.in_use(Scope.HOST, pool))

    yield "hosts_saturated", {}, saturated(SHARED)
    for pool in pools:
        yield "pool_hosts_saturated", {"operation": pool}, saturated(pool)


def _cluster(state: State, now: float, verdicts: Verdicts) -> Iterator[_Sample]:
    inventory = state.inventory
    yield "hosts_active", {}, len(inventory.hosts)
    yield "hosts_draining", {}, sum(bool(b.status.unschedulable) for b in inventory.hosts.values())
    yield "hosts_unreachable", {}, len(state.ledger.unreachable)
    yield "hosts_unprotected", {}, len(verdicts.unprotected)
    yield "hosts_unchecked", {}, len(verdicts.unchecked)
    yield from _troubles(state, now, verdicts.unprotected)
    yield "held_actions", {}, len(state.ledger.held)
    yield _DECOMMISSIONED, {}, inventory.decommissioned
    for each in VMState:
        if each is not VMState.GONE:
            yield "vms", {"state": str(each)}, inventory.counts[each]
    oldest = min((vm.waiting_since for vm in inventory.waiting.values()), default=now)
    yield "longest_wait_seconds", {}, max(0, now - oldest)
    yield "alerts", {}, len(alerts_of(state))


def _troubles(state: State, now: float, unprotected: Iterable[str]) -> Iterator[_Sample]:
    """Hosts are chosen by name, so that their series are the same from one scrape to the next."""
    books = state.inventory.hosts
    # As in the status, a cluster's only host is left out: nothing can be done about it.
    sizes = collections.Counter(book.host.cluster for book in books.values())
    at_risk = (host for host in unprotected if sizes[books[host].host.cluster] > 1)
    for trouble, hosts in troubled_hosts(state, now, at_risk).items():
        yield "hosts_troubled", {"trouble": str(trouble)}, len(hosts)
        for host in heapq.nsmallest(MOST_HOSTS, hosts):
            labels = {"trouble": str(trouble), "host": host, "cluster": books[host].host.cluster}
            yield "host_trouble", labels, 1


def _queues(state: State) -> Iterator[_Sample]:
    tenants = state.tenants
    if not (tenants.tree.given or tenants.applications):
        return
    # A queue counts its children, so leaving out the deepest loses no usage.
    names = heapq.nsmallest(MOST_NAMES, tenants.tree.queues, key=lambda n: (len(ancestry(n)), n))
    usages = {u.name: u for u in tenancy.usages_of(state, [Key("queue", name) for name in names])}
    known = {*usages[ROOT].assumed, *usages[ROOT].pending}
    known.update(*({*usage.guarantee, *usage.maximum} for usage in usages.values()))
    resources = sorted(known, key=lambda name: (name not in ("cpu", "memory"), name))
    for queue, usage in usages.items():
        yield "queue_applications", {"queue": queue}, usage.applications
        for resource in resources[:MOST_RESOURCES]:
            labels = {"queue": queue, "resource": resource}
            yield "queue_assumed", labels, usage.assumed[resource]
            yield "queue_pending", labels, usage.pending[resource]
            if resource in usage.guarantee:
                yield "queue_guarantee", labels, usage.guarantee[resource]
            if resource in usage.maximum:
                yield "queue_maximum", labels, usage.maximum[resource]
