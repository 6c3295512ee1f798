"""Actions as calls to oned. No deploy or migration is sent to a host that oned did not list.

oned lists hosts only for a VM that is pending or flagged `resched`, so a migration first raises
that flag to ask. Sending twice is safe: oned refuses what the VM's state no longer allows, and the
outcome is read from the VM either way.

A host is blamed only for a VM that was seen to fail on it. What stops an action before that is
nobody's fault, unless oned finds the VM itself unfit.
"""

import contextlib
import math
import weakref
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

import anyio
import attrs

from vmplan import values
from vmplan.cluster.group import Group
from vmplan.drivers.opennebula.controller.affinity import affined_group, check_target, companions
from vmplan.drivers.opennebula.controller.calls import Changes, Flags
from vmplan.drivers.opennebula.controller.lessons import Lessons
from vmplan.drivers.opennebula.controller.mobility import way_to_move, why_immovable, why_stranded
from vmplan.drivers.opennebula.controller.offers import Offer, Offers
from vmplan.drivers.opennebula.controller.outcome import Sighting, Verdict, judge, read_sighting
from vmplan.drivers.opennebula.controller.rpc import (
    FORBIDDEN,
    MISSING,
    NoAnswer,
    Oned,
    Refused,
    Unreadable,
)
from vmplan.drivers.opennebula.controller.space import Charges
from vmplan.drivers.opennebula.controller.spool import Spool
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import PENDING, OneHost, read_host
from vmplan.drivers.opennebula.model.request import Request
from vmplan.errors import ActionFailed, InputError, VmplanError
from vmplan.plan.action import Action, Operation, Outcome

PATIENCE = 90.0
"""How long an action waits for its list. oned repeats a request every 60 s as shipped."""
SLOWEST_START = 15.0
"""An accepted call of which the VM shows no trace after this long has failed, and left none."""

_QUICK_LOOKS = (0.2, 0.4)
"""Pauses between the first looks at a VM that was sent. Then the probes take over."""
_NO_REQUEST = Request()

_Call = tuple[int | str, ...]


class _Sent(NamedTuple):
    action: int
    before: Sighting
    answered: bool
    at: float


class Sender:
    def __init__(self, oned: Oned, spool: Spool, conf: RankConf, *, live: bool) -> None:
        self.oned, self.spool, self.live = oned, spool, live
        self.lessons = Lessons()
        self.news = 0
        """Counts what calls for a look at oned before the next is due."""
        self._conf = conf
        self.charges = Charges(spool.folder / "space")
        self._offers = Offers(_NO_REQUEST, conf, self.charges)
        self._turns = weakref.WeakValueDictionary[Group, anyio.Lock]()
        self._asked_along: set[int] = set()
        """The VMs that are flagged for another VM's action."""
        self._sent: dict[int, _Sent] = {}
        self._busy_until: dict[int, float] = {}
        self._changes = Changes(oned)
        self.flags = Flags(self._changes)

    async def offers(self) -> Offers:
        """The same object until oned sends another request, or this one grows too old."""
        request = await self.spool.latest() or _NO_REQUEST
        if request is not self._offers.request:
            self._offers = Offers(request, self._conf, self.charges, self._offers)
        return self._offers

    async def apply(self, action: Action, /) -> Outcome:
        vm = _number(action.vm, "VM")
        self._busy_until[vm] = math.inf
        try:
            async with self._turn(action):
                return self._conclude(action, await self._attempt(vm, action))
        except BaseException as error:
            self.news += isinstance(error, ActionFailed)
            if vm not in self._sent:
                self._offers.settle(vm, arrived=False)
                self.charges.settle(vm, written=False)
            raise
        finally:
            self._busy_until[vm] = anyio.current_time()

    async def probe(self, action: Action, /) -> Outcome:
        vm = _number(action.vm, "VM")
        if self._changes.under_way(vm):
            return Outcome.UNKNOWN
        return self._conclude(action, await self._verdict(action))

    def as_wished(self, seen: Sighting) -> Sighting:
        """The VM with its `resched` flag only if someone else has raised that."""
        if seen.vm.resched and seen.vm.id in self.flags.ours:
            return attrs.evolve(seen, vm=attrs.evolve(seen.vm, resched=False))
        return seen

    def busy_since(self, moment: float) -> set[int]:
        """The VMs of which a look that began then may show our own work half done, or our flag."""
        self._busy_until = {vm: at for vm, at in self._busy_until.items() if at >= moment}
        return self._busy_until.keys() | self._asked_along

    async def aclose(self) -> None:
        await self._changes.aclose()
        self.charges.save()

    def _turn(self, action: Action) -> contextlib.AbstractAsyncContextManager[None]:
        """Affined VMs raise each other's flags, so their migrations are sent one at a time."""
        if (group := affined_group(action)) is None:
            return contextlib.nullcontext()
        return self._turns.setdefault(group, anyio.Lock())

    async def _attempt(self, vm: int, action: Action) -> Verdict:
        try:
            seen = await self._sight(vm)
        except (Refused, Unreadable) as error:
            return Verdict(Outcome.FAILED, str(error), "nobody")
        verdict = judge(action, seen)
        if seen is None or verdict.outcome is not Outcome.ABSENT:
            return verdict
        try:
            await self._send(action, seen)
        except Refused as refusal:
            # A wrong state and a lack of room differ only in the text, and the wrong state may be
            # the work of an earlier send.
            with contextlib.suppress(Refused, Unreadable):
                verdict = judge(action, await self._sight(vm))
            if verdict.outcome is not Outcome.ABSENT:
                return verdict
            return Verdict(Outcome.FAILED, str(refusal), "nobody" if refusal.passing else "vm")
        with contextlib.suppress(VmplanError):  # It was accepted, and a probe will show the fault.
            for pause in _QUICK_LOOKS:
                await anyio.sleep(pause)
                if (verdict := await self._verdict(action)).outcome is not Outcome.RUNNING:
                    return verdict
        return Verdict(Outcome.RUNNING)

    async def _send(self, action: Action, seen: Sighting) -> None:
        if action.operation is Operation.DEPLOY:
            await self._check_host(action.host)
            await self._deploy(action, seen)
        elif action.operation is Operation.MIGRATE:
            self._check_vm(action, seen)
            await self._check_host(action.host)
            along = await companions(self.oned, action)
            async with self._asking(self.as_wished(seen)):
                await self._migrate(action, seen, await self._lists_of(along, action))
        else:
            await self._start(action, seen, "vm.action", (action.operation.value, seen.vm.id))

    async def _start(self, action: Action, seen: Sighting, method: str, call: _Call) -> None:
        vm = seen.vm.id
        self._sent[vm] = _Sent(action.id, seen, False, anyio.current_time())
        try:
            await self._changes.make(vm, method, *call)
        except NoAnswer:
            self._sent[vm] = _Sent(action.id, seen, False, anyio.current_time())
            raise
        except VmplanError:
            self._sent.pop(vm, None)
            raise
        self._sent[vm] = _Sent(action.id, seen, True, anyio.current_time())

    async def _deploy(self, action: Action, seen: Sighting) -> None:
        offers, offer, seen = await self._offer(action, seen)
        decision = offers.take(offer, action.host)
        self.news += bool(seen.vm.devices or seen.vm.topology)  # Others may have counted on them.
        nics = "\n".join(
            f'NIC=[NIC_ID="{nic}", NETWORK_MODE="auto", NETWORK_ID="{network}"]'
            for nic, network in sorted(decision.networks.items())
        )
        call = decision.vm, decision.host, True, decision.datastore, nics
        with self._noting_quota(offers, offer, decision.host):
            await self._start(action, seen, "vm.deploy", call)

    async def _lists_of(self, along: Sequence[Sighting], action: Action) -> list[Offer]:
        """Ask oned about the VMs that must follow, and leave their flags as they were."""
        moves = [
            Action.migrate(str(s.vm.id), source=str(s.vm.host), host=action.host) for s in along
        ]
        asked = {seen.vm.id for seen in along if not self.as_wished(seen).vm.resched}
        self._asked_along |= asked
        try:
            for move, seen in zip(moves, along, strict=True):
                with _naming(move):
                    self._check_vm(move, seen)
            for move in moves:
                if int(move.vm) in asked:
                    with _naming(move):
                        await self.flags.hoist(int(move.vm))
            party = []
            for move, seen in zip(moves, along, strict=True):
                with _naming(move):
                    party.append((await self._offer_to_move(move, seen))[1])
            return party
        finally:
            for vm in sorted(asked):
                await self._lower(vm)
                self._busy_until[vm] = max(self._busy_until.get(vm, 0), anyio.current_time())
            self._asked_along -= asked

    async def _migrate(self, action: Action, seen: Sighting, along: Sequence[Offer]) -> None:
        offers, offer, seen = await self._offer_to_move(action, seen)
        if along:
            check_target(action.host, [offer, *along], offers, self.lessons)
        if action.host not in offer.hosts:
            self.lessons.listed(seen.vm, offer.hosts)
        decision, way = offers.take(offer, action.host), way_to_move(seen, live=self.live)
        offers.keep(along, decision)
        call = decision.vm, decision.host, way.live, True, decision.datastore, way.cold_mode
        with self._noting_quota(offers, offer, decision.host):
            await self._start(action, seen, "vm.migrate", call)

    @contextlib.contextmanager
    def _noting_quota(self, offers: Offers, offer: Offer, target: int) -> Iterator[None]:
        """A quota holds for a whole cluster, so have the next plan try another."""
        try:
            yield
        except Refused as refusal:
            if refusal.code == FORBIDDEN:
                hosts = offers.request.hosts
                cluster = hosts[target].cluster_id
                others = [host for host in offer.hosts if hosts[int(host)].cluster_id != cluster]
                self.lessons.over_quota(offer.demand.vm, others, str(refusal))
            raise

    @contextlib.asynccontextmanager
    async def _asking(self, seen: Sighting) -> AsyncIterator[None]:
        """Raise the VM's flag, and lower it again unless a migration began, which lowers it."""
        vm = seen.vm.id
        if seen.vm.resched:
            yield
            return
        try:
            await self.flags.hoist(vm)
            yield
        except BaseException:
            await self._lower(vm)
            raise

    async def _lower(self, vm: int) -> None:
        """If this fails, the flag stays ours, and a later look lowers it."""
        with anyio.CancelScope(shield=True), contextlib.suppress(VmplanError):
            await self.flags.lower(vm)

    async def _offer_to_move(
        self, action: Action, seen: Sighting
    ) -> tuple[Offers, Offer, Sighting]:
        """The same as `_offer`, but a VM that no host can take is refused."""
        while True:
            offers, offer, seen = await self._offer(action, seen)
            if why := await self._why_stranded(seen, offers) or offer.lack:
                self.lessons.unlisted(seen.vm, why)
                raise _not_now(why)
            if offers is self._offers:  # Room must be taken from the latest books.
                return offers, offer, seen

    async def _offer(self, action: Action, first: Sighting) -> tuple[Offers, Offer, Sighting]:
        """Wait for oned's list for the VM as it is now, and return that VM too."""
        seen, began = first, anyio.current_time()
        if action.operation is Operation.MIGRATE:  # Its host may have fallen silent meanwhile.
            seen = await self._sight_again(first)
        while True:
            self._check_vm(action, seen)
            offers = await self.offers()
            if fault := offers.request.unreadable.get(seen.vm.id):
                self.lessons.unlisted(seen.vm, fault)
                raise _not_now(fault)
            if (offer := offers.of(seen.vm)) is not None:
                return offers, offer, seen
            why, waited = "", anyio.current_time() - began
            if seen.message not in ("", first.message):
                why = f"oned lists no host for it: {seen.message}"
            elif waited >= PATIENCE:
                hint = self.spool.fault or f"does its `place` write into {self.spool.folder}?"
                why = f"oned listed no hosts for it in {PATIENCE:g}s: {hint}"
            if why:
                self.lessons.unlisted(seen.vm, why)
                raise _not_now(why)
            await anyio.sleep(min(max(waited / 4, 0.05), 1))
            seen = await self._sight_again(seen)

    async def _sight_again(self, before: Sighting) -> Sighting:
        try:
            now = await self._sight(before.vm.id)
        except Unreadable as error:
            raise _not_now(str(error)) from None
        if now is None or now.moves != before.moves:
            raise Refused(f"VM {before.vm.id} was moved by someone else", 0)
        return now

    def _check_vm(self, action: Action, seen: Sighting) -> None:
        """Refuse a deploy or a migration that no longer suits the VM."""
        seen = self.as_wished(seen)
        if action.operation is Operation.MIGRATE:
            if why := why_immovable(seen, live=self.live):
                raise _not_now(why)
            if _for_resched(action) and not seen.vm.resched:
                raise _not_now("it is no longer flagged `resched` in oned")
        elif seen.fault:
            raise _not_now(f"its record in oned cannot be read: {seen.fault}")
        elif seen.vm.state != PENDING:
            raise _not_now(f"VM {action.vm} is not pending in oned")

    async def _why_stranded(self, seen: Sighting, offers: Offers) -> str:
        why = why_stranded(seen, offers.request.datastores)
        if not why or seen.silent:
            return why
        # A VM that is off stays so when its host dies, and only the host's record tells.
        down = seen.off and (await self._host(str(seen.vm.host))).down
        return why if down else ""

    async def _check_host(self, host: str) -> None:
        """oned would accept a host that was disabled since it was listed."""
        if not (await self._host(host)).usable:
            raise _not_now(f"host {host} takes no VMs in oned")

    async def _host(self, host: str) -> OneHost:
        number = _number(host, "host")
        try:
            return read_host(await self.oned.document("HOST", "host.info", number, False))
        except (InputError, Unreadable) as error:
            raise _not_now(f"the record of host {host} cannot be read: {error}") from None

    async def _sight(self, vm: int) -> Sighting | None:
        """None if oned has no such VM. Any other refusal is raised: it says nothing of the VM."""
        try:
            return read_sighting(await self.oned.document("VM", "vm.info", vm, False))
        except Refused as refusal:
            if refusal.code == MISSING:
                return None
            raise
        except InputError as error:
            raise Unreadable(f"oned's record cannot be read: {error}") from None

    async def _verdict(self, action: Action) -> Verdict:
        vm = int(action.vm)
        sent, asked_at = self._sent.get(vm), anyio.current_time()
        now = await self._sight(vm)
        if sent is None or sent.action != action.id:
            verdict = judge(action, now)
            # An earlier run was ended while it waited for the list, and left its flags up.
            asked = action.operation is Operation.MIGRATE and not _for_resched(action)
            if asked and verdict.outcome is Outcome.ABSENT and now is not None and now.vm.resched:
                self.flags.ours.add(vm)
                along = await companions(self.oned, action)
                self.flags.ours.update(s.vm.id for s in along if s.vm.resched and not s.silent)
            return verdict
        verdict = judge(action, now, sent.before)
        if verdict.outcome is not Outcome.ABSENT or now is None:
            return verdict
        if not sent.answered:  # A busy oned may still hold the call.
            return Verdict(Outcome.UNKNOWN) if asked_at - sent.at < self.oned.timeout else verdict
        if asked_at - sent.at < SLOWEST_START:
            return Verdict(Outcome.RUNNING)
        cause = now.error if now.error != sent.before.error else "see the VM's log"
        return Verdict(Outcome.FAILED, f"oned accepted it, but the VM is as it was: {cause}")

    def _conclude(self, action: Action, verdict: Verdict) -> Outcome:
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
        if action.operation in (Operation.POWEROFF, Operation.RESUME):
            self.news += 1  # That may change whether it can be migrated.
        if outcome is Outcome.FAILED:
            self.news += 1
            raise ActionFailed(verdict.why, blame=verdict.blame)
        return outcome


def _for_resched(action: Action) -> bool:
    """Whether it was planned for someone else's flag: only then do `hosts` omit the VM's own."""
    spec = action.spec
    return spec is not None and spec.hosts is not None and action.source not in spec.hosts


@contextlib.contextmanager
def _naming(move: Action) -> Iterator[None]:
    """Turn what stops a companion into the reason why the first VM stays."""
    try:
        yield
    except (ActionFailed, Refused) as error:
        raise _not_now(f"its affined VM {move.vm} must move with it, and cannot: {error}") from None


def _not_now(why: str) -> ActionFailed:
    return ActionFailed(why, blame="nobody")


def _number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and str(int(text)) == text and int(text) < 2**31):
        why = f"{what} {values.shown(text)} is not one of oned's IDs, which are numbers"
        raise ActionFailed(why, blame="vm")
    return int(text)
