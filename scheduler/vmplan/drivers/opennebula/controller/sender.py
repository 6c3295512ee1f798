"""Carries out actions as calls to oned, and finds out how they ended.

A deploy or a migration goes only to a host among the candidates that oned listed for the VM. oned
lists candidates only for a VM that is pending or flagged `resched`, so a migration first sets that
flag. Sending twice is safe: oned refuses a call that the VM's state no longer allows, and the
outcome is read from the VM either way.

A host is blamed only if the VM was seen to fail on it. An earlier failure blames nobody, unless
oned rejects the VM itself.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, assert_never

import anyio

from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.controller import mobility, queries
from vmplan.drivers.opennebula.controller.affinity import (
    affined_group,
    check_target,
    find_companions,
)
from vmplan.drivers.opennebula.controller.disk_space import DiskCharges
from vmplan.drivers.opennebula.controller.mutations import Mutations
from vmplan.drivers.opennebula.controller.offer_source import OfferSource
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import (
    Observation,
    Verdict,
    judge,
    unreadable_record,
)
from vmplan.drivers.opennebula.controller.preconditions import (
    blameless,
    check_host,
    check_vm,
    checked_id,
    is_for_resched,
    size_template,
)
from vmplan.drivers.opennebula.controller.resched import ReschedFlags
from vmplan.drivers.opennebula.controller.rpc import CallRefused, NoAnswer, Oned, Unreadable
from vmplan.drivers.opennebula.controller.spool import RequestSpool
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.errors import ActionFailed, VmplanError
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome

START_TIMEOUT = 15.0
"""An accepted call has failed if the VM shows no trace of it after this many seconds."""

_QUICK_POLLS = (0.2, 0.4)
"""The pauses between the first polls of a VM after a call. After those, probes take over."""

_Call = tuple[int | str, ...]


class _Sent(NamedTuple):
    action: int
    before: Observation
    answered: bool
    at: float


class Sender:
    operations = (*BASIC_OPERATIONS, "resize")
    """A reboot leaves no trace in oned, so neither a probe nor `apply` could tell its outcome."""

    def __init__(self, oned: Oned, spool: RequestSpool, conf: RankConf, *, live: bool) -> None:
        self.oned, self.spool, self.live = oned, spool, live
        self.needs_poll = False
        """Set when an action's result makes a full poll of oned worthwhile before one is due."""
        self.down_hosts: set[str] = set()
        """The hosts that were in error or offline at the last full poll."""
        self.charges = DiskCharges(spool.folder / "space")
        self.offers = OfferSource(oned, spool, conf, self.charges, self._check_vm)
        self._group_locks = weakref.WeakValueDictionary[Group, anyio.Lock]()
        self._flagged_companions: set[int] = set()
        """The VMs that are flagged `resched` on behalf of an affined VM's migration."""
        self._sent: dict[int, _Sent] = {}
        self._busy_until: dict[int, float] = {}
        self._mutations = Mutations(oned)
        self.flags = ReschedFlags(self._mutations)

    async def apply(self, action: Action, /) -> Outcome:
        vm = checked_id(action.vm, "VM")
        self._busy_until[vm] = math.inf
        try:
            async with self._group_lock(action):
                return self._finish(action, await self._attempt(vm, action))
        except BaseException as error:
            if isinstance(error, ActionFailed):
                self.needs_poll = True
            if vm not in self._sent:
                self.offers.current.settle(vm, arrived=False)
                self.charges.settle(vm, written=False)
            raise
        finally:
            self._busy_until[vm] = anyio.current_time()

    async def probe(self, action: Action, /) -> Outcome:
        vm = checked_id(action.vm, "VM")
        if self._busy_until.get(vm) == math.inf:
            # Its `apply` is open, and each step of that has a time limit. A verdict from here would
            # drop its claims, and mistake an operator's flag for ours.
            return Outcome.RUNNING
        if self._mutations.in_flight(vm):
            return Outcome.UNKNOWN
        return self._finish(action, await self._verdict(action))

    def busy_since(self, moment: float) -> set[int]:
        """The VMs that a poll begun at `moment` may have caught mid-action, or flagged by us."""
        self._busy_until = {vm: at for vm, at in self._busy_until.items() if at >= moment}
        return self._busy_until.keys() | self._flagged_companions

    async def aclose(self) -> None:
        await self._mutations.aclose()
        self.charges.save()

    def _group_lock(self, action: Action) -> contextlib.AbstractAsyncContextManager[None]:
        """Affined VMs set each other's flags, so their migrations are sent one at a time."""
        if (group := affined_group(action)) is None:
            return contextlib.nullcontext()
        return self._group_locks.setdefault(group, anyio.Lock())

    async def _attempt(self, vm: int, action: Action) -> Verdict:
        try:
            observed = await queries.read_vm(self.oned, vm)
        except (CallRefused, Unreadable) as error:
            return Verdict(Outcome.FAILED, str(error), "nobody")
        if action.operation is Operation.RESIZE and observed is not None and observed.fault:
            raise blameless(unreadable_record(observed.fault))
        verdict = judge(action, observed)
        if observed is None or verdict.outcome is not Outcome.ABSENT:
            return verdict
        try:
            await self._send(action, observed)
        except CallRefused as refusal:
            # The refusal may only mean that an earlier send of this action already changed the
            # VM's state. The error code does not tell, so check the VM.
            with contextlib.suppress(CallRefused, Unreadable):
                verdict = judge(action, await queries.read_vm(self.oned, vm))
            if verdict.outcome is not Outcome.ABSENT:
                return verdict
            return Verdict(Outcome.FAILED, str(refusal), "nobody" if refusal.transient else "vm")
        # oned accepted the call, so leave any error from here on to a later probe.
        with contextlib.suppress(VmplanError):
            for pause in _QUICK_POLLS:
                await anyio.sleep(pause)
                if (verdict := await self._verdict(action)).outcome is not Outcome.RUNNING:
                    return verdict
        return Verdict(Outcome.RUNNING)

    async def _send(self, action: Action, observed: Observation) -> None:
        match operation := Operation(action.operation):
            case Operation.DEPLOY:
                await check_host(self.oned, action.host)
                await self._deploy(action, observed)
            case Operation.MIGRATE:
                self._check_vm(action, observed)
                await check_host(self.oned, action.host)
                companions = await find_companions(self.oned, action)
                async with self.flags.flagged(observed):
                    offers = await self._companion_offers(companions, action)
                    await self._migrate(action, observed, offers)
            case Operation.TERMINATE | Operation.POWEROFF | Operation.RESUME:
                call = str(action.operation), observed.vm.id
                await self._call(action, observed, "vm.action", call)
            case Operation.RESIZE:
                size = size_template(action, observed.vm)
                await self._call(action, observed, "vm.resize", (observed.vm.id, size, True))
            case Operation.PREFETCH | Operation.REBOOT | Operation.FENCE:
                raise AssertionError(f"the driver does not declare {operation}")
            case _:
                assert_never(operation)

    async def _call(self, action: Action, observed: Observation, method: str, call: _Call) -> None:
        vm = observed.vm.id
        sent = self._sent[vm] = _Sent(action.id, observed, False, anyio.current_time())
        try:
            await self._mutations.call(vm, method, *call)
        except NoAnswer:  # Restart the clock: oned may still run the call.
            self._sent[vm] = sent._replace(at=anyio.current_time())
            raise
        except VmplanError:
            self._sent.pop(vm, None)
            raise
        self._sent[vm] = sent._replace(answered=True, at=anyio.current_time())

    async def _deploy(self, action: Action, observed: Observation) -> None:
        offers, offer, observed = await self.offers.wait(action, observed)
        decision = offers.claim(offer, action.host)
        if observed.vm.devices or observed.vm.topology:
            self.needs_poll = True  # Other pending VMs may have counted on the same hardware.
        nics = "\n".join(
            f'NIC=[NIC_ID="{nic}", NETWORK_MODE="auto", NETWORK_ID="{network}"]'
            for nic, network in sorted(decision.networks.items())
        )
        call = decision.vm, decision.host, True, decision.datastore, nics
        with self._avoiding_quota(offers, offer, decision.host):
            await self._call(action, observed, "vm.deploy", call)

    async def _companion_offers(
        self, companions: Sequence[Observation], action: Action
    ) -> list[Offer]:
        """Get the candidates of the VMs that must follow, and leave their flags as they were."""
        flagged = {
            each.vm.id for each in companions if not self.flags.without_ours(each).vm.resched
        }
        self._flagged_companions |= flagged
        try:
            for observed in companions:
                with _as_companion(observed, action.host) as move:
                    self._check_vm(move, observed)
            for observed in companions:
                if observed.vm.id in flagged:
                    with _as_companion(observed, action.host):
                        await self.flags.mark(observed.vm.id)
            group = []
            for observed in companions:
                with _as_companion(observed, action.host) as move:
                    group.append((await self.offers.wait_to_move(move, observed))[1])
            return group
        finally:
            for vm in sorted(flagged):
                await self.flags.try_clear(vm)
                self._busy_until[vm] = max(self._busy_until.get(vm, 0), anyio.current_time())
            self._flagged_companions -= flagged

    async def _migrate(
        self, action: Action, observed: Observation, companions: Sequence[Offer]
    ) -> None:
        offers, offer, observed = await self.offers.wait_to_move(action, observed)
        if companions:
            check_target(action.host, [offer, *companions], offers, self.offers.cache)
        if action.host not in offer.hosts:
            self.offers.cache.put(observed.vm, offer.hosts)
        decision = offers.claim(offer, action.host)
        live, cold_mode = mobility.migration_mode(observed, live=self.live)
        offers.reserve(companions, decision)
        call = decision.vm, decision.host, live, True, decision.datastore, cold_mode
        with self._avoiding_quota(offers, offer, decision.host):
            await self._call(action, observed, "vm.migrate", call)

    @contextlib.contextmanager
    def _avoiding_quota(self, offers: Offers, offer: Offer, target: int) -> Iterator[None]:
        """A quota applies to a whole cluster, so steer the next plan to another cluster."""
        try:
            yield
        except CallRefused as refusal:
            if refusal.forbidden:
                hosts = offers.request.hosts
                cluster = hosts[target].cluster_id
                others = [host for host in offer.hosts if hosts[int(host)].cluster_id != cluster]
                self.offers.cache.over_quota(offer.demand.vm, others, str(refusal))
            raise

    def _check_vm(self, action: Action, observed: Observation) -> None:
        check_vm(action, self.flags.without_ours(observed), live=self.live)

    async def _verdict(self, action: Action) -> Verdict:
        vm = int(action.vm)
        sent, checked_at = self._sent.get(vm), anyio.current_time()
        now = await queries.read_vm(self.oned, vm)
        if now is not None and self._stalled(action, now):
            return Verdict(Outcome.UNKNOWN)
        if sent is None or sent.action != action.id:
            verdict = judge(action, now)
            if verdict.outcome is Outcome.ABSENT and now is not None and now.vm.resched:
                await self._adopt_flags(action)
            return verdict
        verdict = judge(action, now, sent.before)
        if verdict.outcome is not Outcome.ABSENT or now is None:
            return verdict
        if not sent.answered:  # A busy oned may still have the call queued.
            return Verdict(Outcome.UNKNOWN) if checked_at - sent.at < self.oned.timeout else verdict
        if checked_at - sent.at < START_TIMEOUT:
            return Verdict(Outcome.RUNNING)
        cause = now.error if now.error != sent.before.error else "see the VM's log"
        return Verdict(Outcome.FAILED, f"oned accepted it, but the VM is as it was: {cause}")

    def _stalled(self, action: Action, now: Observation) -> bool:
        """Whether oned shows an action as under way on a host that is down. It may do so for ever.

        A recovery from a dead host needs nothing of that host.
        """
        hosts = {action.host, action.source} if now.sending_memory else {action.host}
        under_way = judge(action, now).outcome is Outcome.RUNNING
        return under_way and not self.down_hosts.isdisjoint(hosts)

    async def _adopt_flags(self, action: Action) -> None:
        """Take over the flags of an earlier process that died while waiting for candidates."""
        if action.operation is Operation.MIGRATE and not is_for_resched(action):
            self.flags.ours.add(int(action.vm))
            for companion in await find_companions(self.oned, action):
                if companion.vm.resched and not companion.unreachable:
                    self.flags.ours.add(companion.vm.id)

    def _finish(self, action: Action, verdict: Verdict) -> Outcome:
        vm, outcome = int(action.vm), verdict.outcome
        if outcome in (Outcome.RUNNING, Outcome.UNKNOWN):
            return outcome
        sent = self._sent.pop(vm, None)
        self._busy_until[vm] = anyio.current_time()
        # A VM that failed on its new host keeps its disks there.
        failed_there = sent is not None and outcome is Outcome.FAILED
        self.charges.settle(vm, written=outcome is Outcome.DONE or failed_there)
        self.offers.current.settle(vm, arrived=outcome is Outcome.DONE)
        if outcome is Outcome.DONE and action.operation is Operation.MIGRATE:
            self.flags.ours.discard(vm)
        if action.operation in (Operation.POWEROFF, Operation.RESUME, Operation.RESIZE):
            self.needs_poll = True  # These affect whether and where the VM can migrate.
        if outcome is Outcome.FAILED:
            self.needs_poll = True
            raise ActionFailed(verdict.why, blame=verdict.blame)
        return outcome


@contextlib.contextmanager
def _as_companion(observed: Observation, target: str) -> Iterator[Action]:
    """Yield a companion's move, and report its failure as why the first VM cannot move."""
    try:
        yield Action.migrate(str(observed.vm.id), source=str(observed.vm.host), host=target)
    except (ActionFailed, CallRefused) as error:
        why = f"its affined VM {observed.vm.id} must move with it, and cannot: {error}"
        raise blameless(why) from None
