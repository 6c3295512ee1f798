"""Carries out actions as calls to oned, and finds out how they ended.

A deploy or a migration goes only to a host among the candidates that oned listed for the VM. oned
lists candidates only for a VM that is pending or flagged `resched`, so a migration first sets that
flag. Sending twice is safe: oned refuses a call that the VM's state no longer allows, and the
outcome is read from the VM either way.

A host is blamed only if the VM was seen to fail on it. An earlier failure blames nobody, unless
oned rejects the VM itself.
"""

import contextlib
import copy
import math
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple, assert_never

import anyio

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.controller import mobility, queries
from vmplan.drivers.opennebula.controller.affinity import affined_group, check_target, companions
from vmplan.drivers.opennebula.controller.candidate_cache import CandidateCache
from vmplan.drivers.opennebula.controller.disk_space import DiskCharges
from vmplan.drivers.opennebula.controller.mutations import Mutations, ReschedFlags
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Observation, Verdict, judge
from vmplan.drivers.opennebula.controller.rpc import CallRefused, NoAnswer, Oned, Unreadable
from vmplan.drivers.opennebula.controller.spool import RequestSpool
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import PENDING, OneHost, OneVM
from vmplan.drivers.opennebula.model.request import SchedulerRequest
from vmplan.errors import ActionFailed, InputError, VmplanError
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome

CANDIDATES_TIMEOUT = 90.0
"""Seconds that an action waits for candidates. By default, oned repeats a request every 60 s."""
START_TIMEOUT = 15.0
"""An accepted call has failed if the VM shows no trace of it after this many seconds."""

_QUICK_POLLS = (0.2, 0.4)
"""The pauses between the first polls of a VM after a call. After those, probes take over."""
_NO_REQUEST = SchedulerRequest()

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
        self.cache = CandidateCache()
        self.needs_poll = False
        """Set when an action's result makes a full poll of oned worthwhile before one is due."""
        self.down_hosts: set[str] = set()
        """The hosts that were in error or offline at the last full poll."""
        self._conf = conf
        self.charges = DiskCharges(spool.folder / "space")
        self._offers = Offers(_NO_REQUEST, conf, self.charges)
        self._group_locks = weakref.WeakValueDictionary[Group, anyio.Lock]()
        self._flagged_companions: set[int] = set()
        """The VMs that are flagged `resched` on behalf of an affined VM's migration."""
        self._sent: dict[int, _Sent] = {}
        self._busy_until: dict[int, float] = {}
        self._mutations = Mutations(oned)
        self.flags = ReschedFlags(self._mutations)

    async def offers(self) -> Offers:
        """Returns the same object until oned sends a new request, or the last one expires."""
        request = await self.spool.latest() or _NO_REQUEST
        if request is not self._offers.request:
            latest = Offers(request, self._conf, self.charges)
            latest.carry_over(self._offers)
            self._offers = latest
        return self._offers

    async def apply(self, action: Action, /) -> Outcome:
        vm = _oned_id(action.vm, "VM")
        self._busy_until[vm] = math.inf
        try:
            async with self._group_lock(action):
                return self._finish(action, await self._attempt(vm, action))
        except BaseException as error:
            if isinstance(error, ActionFailed):
                self.needs_poll = True
            if vm not in self._sent:
                self._offers.settle(vm, arrived=False)
                self.charges.settle(vm, written=False)
            raise
        finally:
            self._busy_until[vm] = anyio.current_time()

    async def probe(self, action: Action, /) -> Outcome:
        vm = _oned_id(action.vm, "VM")
        if self._busy_until.get(vm) == math.inf:
            # Its `apply` is open, and each step of that has a time limit. A verdict from here would
            # drop its claims, and take other people's flags for ours.
            return Outcome.RUNNING
        if self._mutations.in_flight(vm):
            return Outcome.UNKNOWN
        return self._finish(action, await self._verdict(action))

    def without_our_flag(self, observed: Observation) -> Observation:
        """The observation with its `resched` flag cleared, if vmplan itself set that flag."""
        if observed.vm.resched and observed.vm.id in self.flags.ours:
            observed = copy.deepcopy(observed)
            observed.vm.resched = False
        return observed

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
            raise _blameless(f"its record in oned cannot be read: {observed.fault}")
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
                await self._check_host(action.host)
                await self._deploy(action, observed)
            case Operation.MIGRATE:
                self._check_vm(action, observed)
                await self._check_host(action.host)
                followers = await companions(self.oned, action)
                async with self._flagged(self.without_our_flag(observed)):
                    offers = await self._follower_offers(followers, action)
                    await self._migrate(action, observed, offers)
            case Operation.TERMINATE | Operation.POWEROFF | Operation.RESUME:
                call = str(action.operation), observed.vm.id
                await self._call(action, observed, "vm.action", call)
            case Operation.RESIZE:
                size = _size_template(action, observed.vm)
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
        offers, offer, observed = await self._wait_for_offer(action, observed)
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

    async def _follower_offers(
        self, followers: Sequence[Observation], action: Action
    ) -> list[Offer]:
        """Get the candidates of the VMs that must follow, and leave their flags as they were."""
        flagged = {each.vm.id for each in followers if not self.without_our_flag(each).vm.resched}
        self._flagged_companions |= flagged
        try:
            for observed in followers:
                with _as_companion(observed, action.host) as move:
                    self._check_vm(move, observed)
            for observed in followers:
                if observed.vm.id in flagged:
                    with _as_companion(observed, action.host):
                        await self.flags.mark(observed.vm.id)
            group = []
            for observed in followers:
                with _as_companion(observed, action.host) as move:
                    group.append((await self._offer_to_move(move, observed))[1])
            return group
        finally:
            for vm in sorted(flagged):
                await self._clear_flag(vm)
                self._busy_until[vm] = max(self._busy_until.get(vm, 0), anyio.current_time())
            self._flagged_companions -= flagged

    async def _migrate(
        self, action: Action, observed: Observation, followers: Sequence[Offer]
    ) -> None:
        offers, offer, observed = await self._offer_to_move(action, observed)
        if followers:
            check_target(action.host, [offer, *followers], offers, self.cache)
        if action.host not in offer.hosts:
            self.cache.put(observed.vm, offer.hosts)
        decision = offers.claim(offer, action.host)
        live, cold_mode = mobility.migration_mode(observed, live=self.live)
        offers.reserve(followers, decision)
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
                self.cache.over_quota(offer.demand.vm, others, str(refusal))
            raise

    @contextlib.asynccontextmanager
    async def _flagged(self, observed: Observation) -> AsyncIterator[None]:
        """Set the VM's `resched` flag, and clear it on failure. A migration clears it by itself."""
        vm = observed.vm.id
        if observed.vm.resched:
            yield
            return
        try:
            await self.flags.mark(vm)
            yield
        except BaseException:
            await self._clear_flag(vm)
            raise

    async def _clear_flag(self, vm: int) -> None:
        """If clearing fails, the flag stays on record as ours, and a later poll clears it."""
        with anyio.CancelScope(shield=True), contextlib.suppress(VmplanError):
            await self.flags.clear(vm)

    async def _offer_to_move(
        self, action: Action, observed: Observation
    ) -> tuple[Offers, Offer, Observation]:
        """Like `_wait_for_offer`, but fails the action if no host can take the VM."""
        while True:
            offers, offer, observed = await self._wait_for_offer(action, observed)
            if why := await self._why_stranded(observed, offers) or offer.shortage:
                raise self._no_host(observed, why)
            if offers is self._offers:  # Claims must be made against the latest request.
                return offers, offer, observed

    async def _wait_for_offer(
        self, action: Action, first: Observation
    ) -> tuple[Offers, Offer, Observation]:
        """Wait for oned to list the VM's candidates. Also returns the latest observation."""
        observed, began = first, anyio.current_time()
        if action.operation is Operation.MIGRATE:  # The VM may have become UNKNOWN meanwhile.
            observed = await self._observe_again(first)
        while True:
            self._check_vm(action, observed)
            offers = await self.offers()
            if fault := offers.request.unreadable.get(observed.vm.id):
                raise self._no_host(observed, fault)
            if (offer := offers.of(observed.vm)) is not None:
                return offers, offer, observed
            if observed.message not in ("", first.message):
                raise self._no_host(observed, f"oned lists no host for it: {observed.message}")
            if (waited := anyio.current_time() - began) >= CANDIDATES_TIMEOUT:
                hint = self.spool.fault or f"does its `place` write into {self.spool.folder}?"
                why = f"oned listed no hosts for it in {CANDIDATES_TIMEOUT:g}s: {hint}"
                raise self._no_host(observed, why)
            await anyio.sleep(min(max(waited / 4, 0.05), 1))
            observed = await self._observe_again(observed)

    def _no_host(self, observed: Observation, why: str) -> ActionFailed:
        self.cache.put_none(observed.vm, why)
        return _blameless(why)

    async def _observe_again(self, before: Observation) -> Observation:
        try:
            now = await queries.read_vm(self.oned, before.vm.id)
        except Unreadable as error:
            raise _blameless(str(error)) from None
        if now is None or now.history_size != before.history_size:
            raise CallRefused(f"VM {before.vm.id} was moved by someone else", 0)
        return now

    def _check_vm(self, action: Action, observed: Observation) -> None:
        """Fail a deploy or a migration that the VM's state no longer allows."""
        observed = self.without_our_flag(observed)
        match action.operation:
            case Operation.MIGRATE:
                if why := mobility.why_immovable(observed, live=self.live):
                    raise _blameless(why)
                if _for_resched(action) and not observed.vm.resched:
                    raise _blameless("it is no longer flagged `resched` in oned")
            case Operation.DEPLOY:
                if observed.fault:
                    raise _blameless(f"its record in oned cannot be read: {observed.fault}")
                if observed.vm.state != PENDING:
                    raise _blameless(f"VM {action.vm} is not pending in oned")

    async def _why_stranded(self, observed: Observation, offers: Offers) -> str:
        why = mobility.why_stranded(observed, offers.request.datastores)
        if not why or observed.unreachable:
            return why
        # A powered-off VM does not become UNKNOWN when its host dies, so check the host.
        down = observed.off and (await self._host(str(observed.vm.host))).down
        return why if down else ""

    async def _check_host(self, host: str) -> None:
        """oned itself would accept a host that was disabled after being listed as a candidate."""
        if not (await self._host(host)).usable:
            raise _blameless(f"host {host} takes no VMs in oned")

    async def _host(self, host: str) -> OneHost:
        try:
            return await queries.read_host(self.oned, _oned_id(host, "host"))
        except (InputError, Unreadable) as error:
            raise _blameless(f"the record of host {host} cannot be read: {error}") from None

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
        if action.operation is Operation.MIGRATE and not _for_resched(action):
            self.flags.ours.add(int(action.vm))
            for follower in await companions(self.oned, action):
                if follower.vm.resched and not follower.unreachable:
                    self.flags.ours.add(follower.vm.id)

    def _finish(self, action: Action, verdict: Verdict) -> Outcome:
        vm, outcome = int(action.vm), verdict.outcome
        if outcome in (Outcome.RUNNING, Outcome.UNKNOWN):
            return outcome
        sent = self._sent.pop(vm, None)
        self._busy_until[vm] = anyio.current_time()
        # A VM that failed on its new host keeps its disks there.
        failed_there = sent is not None and outcome is Outcome.FAILED
        self.charges.settle(vm, written=outcome is Outcome.DONE or failed_there)
        self._offers.settle(vm, arrived=outcome is Outcome.DONE)
        if outcome is Outcome.DONE and action.operation is Operation.MIGRATE:
            self.flags.ours.discard(vm)
        if action.operation in (Operation.POWEROFF, Operation.RESUME, Operation.RESIZE):
            self.needs_poll = True  # These affect whether and where the VM can migrate.
        if outcome is Outcome.FAILED:
            self.needs_poll = True
            raise ActionFailed(verdict.why, blame=verdict.blame)
        return outcome


def _size_template(action: Action, vm: OneVM) -> str:
    """The argument of `vm.resize`. Fails for a size that oned would store as another one."""
    size = action.spec.resources if action.spec else {}
    cpu, memory = size.get("cpu", 0), size.get("memory", 0)
    pinned = vm.topology is not None and vm.topology.policy != "NONE"
    if size.keys() != {"cpu", "memory"}:
        why = "a VM's size in oned is its cpu and its memory, no more and no less"
    elif memory != int(memory):
        why = f"oned takes memory in whole MiB, not {memory:.15g}"
    elif cpu != round(cpu, 0 if pinned else 2):
        unit = "whole cores for a pinned VM" if pinned else "hundredths of a core"
        why = f"oned takes cpu in {unit}, not {cpu:.15g}"
    else:  # oned ignores a pinned VM's CPU, and sets it to its VCPU.
        return f'{"VCPU" if pinned else "CPU"}="{cpu:.15g}"\nMEMORY="{int(memory)}"'
    raise ActionFailed(why, blame="vm", retry=False)


def _for_resched(action: Action) -> bool:
    """Whether someone else's flag caused the move. Only then does `hosts` omit the source."""
    spec = action.spec
    return spec is not None and spec.hosts is not None and action.source not in spec.hosts


@contextlib.contextmanager
def _as_companion(observed: Observation, target: str) -> Iterator[Action]:
    """Yield a companion's move, and report its failure as why the first VM cannot move."""
    try:
        yield Action.migrate(str(observed.vm.id), source=str(observed.vm.host), host=target)
    except (ActionFailed, CallRefused) as error:
        why = f"its affined VM {observed.vm.id} must move with it, and cannot: {error}"
        raise _blameless(why) from None


def _blameless(why: str) -> ActionFailed:
    return ActionFailed(why, blame="nobody")


def _oned_id(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and str(int(text)) == text and int(text) < 2**31):
        why = f"{what} {values.shown(text)} is not one of oned's IDs, which are numbers"
        raise ActionFailed(why, blame="vm")
    return int(text)
