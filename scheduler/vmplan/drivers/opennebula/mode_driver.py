"""Actions as calls to oned. No deploy or migration is sent to a host that oned did not list.

oned lists hosts only for a VM that is pending or flagged `resched`, so a migration first raises
that flag to ask. Sending twice is safe: oned refuses what the VM's state no longer allows, and the
outcome is read from the VM either way.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

import anyio

from vmplan import values
from vmplan.drivers.opennebula.mode_offers import Offer, Offers
from vmplan.drivers.opennebula.mode_outcome import Sighting, Verdict, judge, read_sighting
from vmplan.drivers.opennebula.mode_spool import Spool
from vmplan.drivers.opennebula.rank_conf import RankConf
from vmplan.drivers.opennebula.records import PENDING, POWEROFF, OneVM, read_host
from vmplan.drivers.opennebula.request import Request
from vmplan.drivers.opennebula.rpc import MISSING, NoAnswer, Oned, Refused
from vmplan.errors import ActionFailed, InputError, VmplanError
from vmplan.plan.action import Action, Operation, Outcome

PATIENCE = 90.0
"""How long an action waits for its list. oned repeats a request every 60 s as shipped."""
SLOWEST_START = 15.0
"""An accepted call of which the VM shows no trace after this long has failed, and left none."""

_QUICK_LOOKS = (0.2, 0.4)
"""Pauses between the first looks at a VM that was sent. Then the probes take over."""
_LESSON_LASTS = 600.0
_NO_REQUEST = Request()
_UNFENCED = "it is UNKNOWN in oned: once its host is surely down, use `onevm resched`"

_Call = tuple[int | str, ...]


class _Sent(NamedTuple):
    action: int
    before: Sighting
    answered: bool
    at: float


class Lesson(NamedTuple):
    """The hosts that oned allowed a VM, when it would not allow the one that was planned."""

    home: int | None
    hosts: tuple[str, ...]
    until: float


class Sender:
    def __init__(self, oned: Oned, spool: Spool, conf: RankConf, *, live: bool) -> None:
        self.oned, self.spool, self.live = oned, spool, live
        self.lessons: dict[int, Lesson] = {}
        self.news = 0
        """Counts what calls for a look at oned before the next is due."""
        self._conf = conf
        self._offers = Offers(_NO_REQUEST, conf)
        self._sent: dict[int, _Sent] = {}
        self._busy_until: dict[int, float] = {}
        self._changes: dict[asyncio.Task[str], int] = {}

    async def offers(self) -> Offers:
        """The same object until oned sends another request, or this one grows too old."""
        request = await self.spool.latest() or _NO_REQUEST
        if request is not self._offers.request:
            self._offers = Offers(request, self._conf, self._offers)
        return self._offers

    async def apply(self, action: Action, /) -> Outcome:
        vm = _number(action.vm, "VM")
        self._busy_until[vm] = math.inf
        try:
            seen = await self._sight(vm)
            verdict = judge(action, seen)
            if seen is not None and verdict[0] is Outcome.ABSENT:
                verdict = await self._send(action, seen)
            return self._conclude(vm, verdict)
        except BaseException as error:
            self.news += isinstance(error, ActionFailed)
            if vm not in self._sent:
                self._offers.settle(vm, arrived=False)
            raise
        finally:
            self._busy_until[vm] = anyio.current_time()

    async def probe(self, action: Action, /) -> Outcome:
        vm = _number(action.vm, "VM")
        if vm in self._changes.values():
            return Outcome.UNKNOWN
        return self._conclude(vm, await self._verdict(action))

    def busy_since(self, moment: float) -> set[int]:
        """The VMs of which a look that began then may show our own work half done, or our flag."""
        self._busy_until = {vm: at for vm, at in self._busy_until.items() if at >= moment}
        return set(self._busy_until)

    async def aclose(self) -> None:
        """A call that has begun gets its answer, so that the next start sees what it did."""
        with anyio.CancelScope(shield=True):
            if self._changes:
                await asyncio.wait(list(self._changes))

    async def _send(self, action: Action, seen: Sighting) -> Verdict:
        vm = seen.vm.id
        try:
            if action.operation is Operation.DEPLOY:
                await self._start(action, seen, "vm.deploy", await self._deploy(action, seen))
            elif action.operation is Operation.MIGRATE:
                async with self._asking(seen):
                    await self._start(action, seen, "vm.migrate", await self._migrate(action, seen))
            else:
                await self._start(action, seen, "vm.action", (action.operation.value, vm))
        except Refused as refusal:
            # A wrong state and a lack of room differ only in the text, and the wrong state may be
            # the work of an earlier send.
            verdict = judge(action, await self._sight(vm))
            return (Outcome.FAILED, str(refusal)) if verdict[0] is Outcome.ABSENT else verdict
        with contextlib.suppress(VmplanError):  # It was accepted, and a probe will show the fault.
            for pause in _QUICK_LOOKS:
                await anyio.sleep(pause)
                if (verdict := await self._verdict(action))[0] is not Outcome.RUNNING:
                    return verdict
        return Outcome.RUNNING, ""

    async def _start(self, action: Action, seen: Sighting, method: str, call: _Call) -> None:
        vm = seen.vm.id
        self._sent[vm] = _Sent(action.id, seen, False, anyio.current_time())
        try:
            await self._change(vm, method, *call)
        except NoAnswer:
            self._sent[vm] = _Sent(action.id, seen, False, anyio.current_time())
            raise
        except VmplanError:
            self._sent.pop(vm, None)
            raise
        self._sent[vm] = _Sent(action.id, seen, True, anyio.current_time())

    async def _deploy(self, action: Action, seen: Sighting) -> _Call:
        await self._check_host(action.host)
        offers, offer = await self._offer(action, seen)
        decision = offers.take(offer, action.host)
        self.news += bool(seen.vm.devices or seen.vm.topology)  # Others may have counted on them.
        nics = "\n".join(
            f'NIC=[NIC_ID="{nic}", NETWORK_MODE="auto", NETWORK_ID="{network}"]'
            for nic, network in sorted(decision.networks.items())
        )
        return decision.vm, decision.host, True, decision.datastore, nics

    async def _migrate(self, action: Action, seen: Sighting) -> _Call:
        vm = seen.vm
        await self._check_host(action.host)
        try:
            offers, offer = await self._offer(action, seen)
        except ActionFailed:
            self.lessons[vm.id] = Lesson(vm.host, (), anyio.current_time() + PATIENCE)
            raise
        if action.host not in offer.hosts:
            self.lessons[vm.id] = Lesson(vm.host, offer.hosts, anyio.current_time() + _LESSON_LASTS)
        decision = offers.take(offer, action.host)
        live = self.live and vm.state != POWEROFF
        return decision.vm, decision.host, live, True, decision.datastore, 0

    @contextlib.asynccontextmanager
    async def _asking(self, seen: Sighting) -> AsyncIterator[None]:
        """Raise the VM's flag, and lower it again unless a migration began, which lowers it."""
        vm, ours = seen.vm.id, not seen.vm.resched
        if ours and seen.silent:
            raise ActionFailed(_UNFENCED)
        try:
            if ours or (await self.offers()).of(seen.vm) is None:
                await self._change(vm, "vm.action", "resched", vm)
            yield
        except BaseException:
            if ours:
                with anyio.CancelScope(shield=True), contextlib.suppress(VmplanError):
                    await self._change(vm, "vm.action", "unresched", vm)
            raise

    async def _offer(self, action: Action, first: Sighting) -> tuple[Offers, Offer]:
        """Wait for oned's list for the VM as it is now."""
        seen, began = first, anyio.current_time()
        while True:
            if action.operation is Operation.DEPLOY and seen.vm.state != PENDING:
                raise ActionFailed(f"VM {action.vm} is not pending in oned")
            if action.operation is Operation.MIGRATE and seen.silent and not first.vm.resched:
                raise ActionFailed(_UNFENCED)
            offers = await self.offers()
            if (offer := offers.of(seen.vm)) is not None:
                return offers, offer
            if seen.message not in ("", first.message):
                raise ActionFailed(f"oned lists no host for it: {seen.message}")
            if (waited := anyio.current_time() - began) >= PATIENCE:
                hint = self.spool.fault or f"does its `place` write into {self.spool.folder}?"
                raise ActionFailed(f"oned listed no hosts for it in {PATIENCE:g}s: {hint}")
            await anyio.sleep(min(max(waited / 4, 0.05), 1))
            now = await self._sight(seen.vm.id)
            if now is None or now.moves != first.moves:
                raise Refused(f"VM {action.vm} was moved by someone else", 0)
            seen = now

    async def _check_host(self, host: str) -> None:
        """oned would accept a host that was disabled since it was listed."""
        element = await self.oned.document("HOST", "host.info", _number(host, "host"), False)
        if not read_host(element).usable:
            raise ActionFailed(f"host {host} takes no VMs in oned")

    async def _change(self, vm: int, method: str, *arguments: int | str) -> None:
        """A call that is never broken off, or nobody could say whether it will take effect."""
        earlier = [task for task, other in self._changes.items() if other == vm]

        async def call() -> str:
            if earlier:  # A flag must not be lowered before it is raised.
                await asyncio.wait(earlier)
            return await self.oned.call(method, *arguments)

        task = asyncio.create_task(call(), name="vmplan oned call")
        self._changes[task] = vm
        task.add_done_callback(self._changed)
        await asyncio.wait([task])
        task.result()

    def _changed(self, task: asyncio.Task[str]) -> None:
        del self._changes[task]
        if not task.cancelled():
            task.exception()  # Whoever made the call may be gone.

    async def _sight(self, vm: int) -> Sighting | None:
        try:
            return read_sighting(await self.oned.document("VM", "vm.info", vm, False))
        except Refused as refusal:
            if refusal.code == MISSING:
                return None
            # Not being allowed to look is no verdict on an action.
            raise VmplanError(str(refusal)) from None
        except InputError as error:
            raise VmplanError(f"oned's record cannot be read: {error}") from None

    async def _verdict(self, action: Action) -> Verdict:
        vm = int(action.vm)
        sent, asked_at = self._sent.get(vm), anyio.current_time()
        now = await self._sight(vm)
        if sent is None or sent.action != action.id:
            return judge(action, now)
        verdict = judge(action, now, sent.before)
        if verdict[0] is not Outcome.ABSENT or now is None:
            return verdict
        if not sent.answered:  # A busy oned may still hold the call.
            return (Outcome.UNKNOWN, "") if asked_at - sent.at < self.oned.timeout else verdict
        if asked_at - sent.at < SLOWEST_START:
            return Outcome.RUNNING, ""
        cause = now.error if now.error != sent.before.error else "see the VM's log"
        return Outcome.FAILED, f"oned accepted it, but the VM is as it was: {cause}"

    def _conclude(self, vm: int, verdict: Verdict) -> Outcome:
        outcome, why = verdict
        if outcome in (Outcome.RUNNING, Outcome.UNKNOWN):
            return outcome
        self._sent.pop(vm, None)
        self._busy_until[vm] = anyio.current_time()
        self._offers.settle(vm, arrived=outcome is Outcome.DONE)
        if outcome is Outcome.FAILED:
            self.news += 1
            raise ActionFailed(why)
        return outcome

    def can_move(self, vm: OneVM) -> bool:
        """oned moves no running VM with PCI devices, and a pinned one only by saving it."""
        pinned = vm.topology is not None and vm.topology.policy != "NONE"
        return vm.movable and (vm.state == POWEROFF or not (vm.devices or (pinned and self.live)))


def _number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and str(int(text)) == text and int(text) < 2**31):
        raise ActionFailed(
            f"{what} {values.shown(text)} is not one of oned's IDs, which are numbers"
        )
    return int(text)
