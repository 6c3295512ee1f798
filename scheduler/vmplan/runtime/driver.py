"""Calls to the driver. Whatever a driver does, the writer gets an outcome and nothing else.

Calls start only between commits, so a driver never hears of an intent that is not durable, and
`apply` only under the lease. Each is a plain asyncio task and is cancelled once at most, so a
driver can await its own clean-up.
"""

import asyncio
import contextlib
import copy
import functools
import inspect
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import NamedTuple, Protocol, TypeVar

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed, Culprit, InputError
from vmplan.plan.action import Action, Outcome, carrying
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import DONE, FINAL, TIMEOUT, ActionRecord
from vmplan.runtime.reports import record_outcome
from vmplan.runtime.writer import Writer
from vmplan.state.state import State
from vmplan.stores.lease import Lease

log = logging.getLogger("vmplan")

T = TypeVar("T", VM, Facts)

_PAUSES = (0, 0.5, 2, 8, 0)
"""Seconds until the probe, after each send whose `apply` raised. The action keeps its slots
meanwhile, so a short outage does not use up the sends of the whole queue."""
MAX_SENDS = len(_PAUSES)
"""How often one run sends an action that keeps turning out absent."""
_MOST_LATE_PROBES = 30
_SLOWEST_PROBE = 60.0
_ABANDONED = "its apply ignored a cancellation, and may take effect until that process has ended"
CALL_TASK = "vmplan driver call"
"""The name of each call's task."""


class _Answer(NamedTuple):
    outcome: Outcome
    detail: str = ""
    blame: Culprit = "host"


_PLAIN_ANSWERS = {outcome: _Answer(outcome) for outcome in Outcome}


class Driver(Protocol):
    """Does actions on real infrastructure.

    It may also have `async def probe(self, action) -> Outcome`, which says what became of an
    action: DONE, FAILED, RUNNING, ABSENT or UNKNOWN. Without it, every probe is UNKNOWN.
    One whose probe knows only of its own calls, and cannot ask a host, sets `can_probe = False`.
    One that cannot restart the VMs of a fenced host says why in the attribute `no_fence`.
    """

    async def apply(self, action: Action, /) -> Outcome:
        """Return DONE, or RUNNING if the result comes later; raise `ActionFailed` on failure."""


def check_driver(driver: object) -> None:
    if isinstance(driver, type) or not callable(getattr(driver, "apply", None)):
        raise InputError(
            f"driver must be an object with an async apply(action), not {values.shown(driver)}"
        )


def why_no_fence(driver: Driver) -> str:
    """Only text or True counts, since a test's mock has every attribute."""
    why = getattr(driver, "no_fence", "")
    if why is True:
        return "its driver does not allow that"
    return values.remark(why) if isinstance(why, str) else ""


def can_probe(driver: Driver) -> bool:
    return getattr(driver, "can_probe", hasattr(driver, "probe"))


class DriverCalls:
    def __init__(self, driver: Driver, writer: Writer, epoch: int, lease: Lease) -> None:
        self._driver = driver
        self._writer = writer
        self._epoch = epoch
        self._lease = lease
        self._can_probe = can_probe(driver)
        self._applying: dict[int, tuple[Action, asyncio.Task[None]]] = {}
        self._probing: dict[int, asyncio.Task[None]] = {}
        self._dismissed: set[int] = set()
        """The actions whose `apply` we have cancelled."""
        self._next_probe: dict[int, float] = {}
        self._sends: Counter[int] = Counter()
        self._doubts: list[int] = []
        # The caps bound the actions in flight, but nothing bounds those that have timed out.
        self._late_probes = asyncio.Semaphore(_MOST_LATE_PROBES)

    def applying(self, action_id: int) -> bool:
        """Whether `apply` is yet to return. Until it has, the action may still take effect."""
        return action_id in self._applying

    @property
    def any_applying(self) -> bool:
        return bool(self._applying)

    def settled(self, ledger: Ledger) -> list[ActionRecord]:
        """What we have sent and not heard the end of, because that commit seemed to fail."""
        return [ledger.recent[action_id] for action_id in self._sends if action_id in ledger.recent]

    def follow(self, state: State, sent: list[Action], journal: Iterable[ActionRecord]) -> None:
        """Act on a commit: send what it marked as sent, and probe what it put in doubt."""
        ledger = state.ledger
        for record in journal:
            if record.state in FINAL:
                action_id = record.action.id
                self._next_probe.pop(action_id, None)
                self._sends.pop(action_id, None)
                if action_id in self._applying:
                    # After a failure the call must not go on to succeed; after success it may tidy.
                    grace = ledger.limits.probe_timeout if record.state is DONE else 0
                    asyncio.get_running_loop().call_later(grace, self._dismiss, action_id)
        for action in sent:
            if (
                action.id < state.restored_below
                and self._can_probe
                and action.id not in self._sends
            ):
                # It may have been done since the backup. If it is absent, it comes here again.
                self._sends[action.id] = 0
                self._start_probe(state, ledger.records[action.id])
            else:
                self._sends[action.id] += 1
                call = _start(self._apply(self._hand_over(state, action)))
                self._applying[action.id] = action, call
        doubts, self._doubts = self._doubts, []
        for action_id in doubts:
            if action_id in ledger.unsettled:
                pause = _PAUSES[min(self._sends[action_id], MAX_SENDS) - 1]
                self._start_probe(state, ledger.records[action_id], pause)

    def probe(self, state: State, now: float) -> None:
        """Probe the unsettled actions that are due."""
        ledger = state.ledger
        # One UNKNOWN from a driver without a probe is all that there is to hear.
        least = ledger.limits.probe_interval if hasattr(self._driver, "probe") else math.inf
        for action_id in ledger.unsettled:
            if self._next_probe.get(action_id, now) <= now:
                record = ledger.records[action_id]
                # Unknown outcomes can pile up, so the older one is, the less often we ask.
                slack = (now - record.changed_at) / 10 if record.state is TIMEOUT else 0
                if self._start_probe(state, record):
                    self._next_probe[action_id] = now + max(least, min(slack, _SLOWEST_PROBE))

    def withdraw(self) -> None:
        """Cancel the open `apply` calls, before another owner can find their actions absent."""
        for action, task in self._applying.values():
            # One that has yet to start looks at the lease when it does.
            started = inspect.getcoroutinestate(task.get_coro()) != inspect.CORO_CREATED  # type: ignore[arg-type]
            if started and action.id not in self._dismissed:
                log.warning("%s: its apply is cancelled, because the lease has ended", action)
                self._dismiss(action.id)

    async def aclose(self, patience: float) -> None:
        """Cancel the calls that are open, and abandon any that outlasts `patience` seconds."""
        await asyncio.sleep(0)  # What the last commit marked as sent does reach the driver.
        for action_id in self._applying:
            self._dismiss(action_id)
        for task in self._probing.values():
            task.cancel()
        if tasks := [*(task for _, task in self._applying.values()), *self._probing.values()]:
            await asyncio.wait(tasks, timeout=patience)
        for action_id in self._applying:
            log.error("apply of #%d has ignored its cancellation, and is left running", action_id)
            self._writer.post(functools.partial(_abandon, action_id))

    def _dismiss(self, action_id: int) -> None:
        if action_id in self._applying and action_id not in self._dismissed:
            self._dismissed.add(action_id)
            _, task = self._applying[action_id]
            task.cancel()

    def _hand_over(self, state: State, action: Action) -> Action:
        """The action as a driver gets it. What the driver does to its data stays with it."""
        data = None if action.data is None else copy.deepcopy(action.data)
        if (record := state.inventory.vms.get(action.vm)) is None:
            return carrying(action, data, self._epoch)
        facts = record.facts and _with_own_data(record.facts)
        return carrying(action, data, self._epoch, _with_own_data(record.vm), facts)

    def _start_probe(self, state: State, record: ActionRecord, pause: float = 0) -> bool:
        action_id = record.action.id
        applying = action_id in self._applying
        if action_id in self._probing or (applying and record.state is not TIMEOUT):
            return False
        # What ABSENT means is fixed now: by the time of the answer, a later send may be running.
        absent = _Answer(Outcome.ABSENT)
        if applying:
            absent = _Answer(Outcome.UNKNOWN)
        elif action_id in state.abandoned:
            absent = _Answer(Outcome.UNKNOWN, _ABANDONED)
        elif self._sends[action_id] >= MAX_SENDS:
            absent = _Answer(Outcome.FAILED, f"it took no effect in {MAX_SENDS} sends")
        action, timeout = self._hand_over(state, record.action), state.ledger.limits.probe_timeout
        self._probing[action_id] = _start(self._probe(action, record, absent, pause, timeout))
        return True

    async def _apply(self, action: Action) -> None:
        apply = self._driver.apply if self._lease.held else self._apply_later
        outcome, detail, blame = await _ask(apply, action, "apply")
        del self._applying[action.id]
        dismissed = action.id in self._dismissed
        self._dismissed.discard(action.id)
        if outcome in (Outcome.DONE, Outcome.FAILED):
            self._writer.post(
                lambda state, now: record_outcome(state, action.id, outcome, now, detail, blame)
            )
        elif outcome is not Outcome.RUNNING and not dismissed:
            doubt = detail or f"apply returned {outcome}"
            self._writer.post(functools.partial(self._doubt, action, doubt))

    async def _apply_later(self, action: Action) -> Outcome:
        await self._lease.regained()
        return await self._driver.apply(action)

    def _doubt(self, action: Action, why: str, state: State, now: float) -> None:
        # When the whole loop shuts down it cancels every call, which is no news.
        if not self._writer.closed:
            log.warning("the outcome of %s is unknown: %s", action, why)
            self._doubts.append(action.id)
            state.ledger.report(action.id, Outcome.UNKNOWN, now, why)

    async def _probe(
        self, action: Action, record: ActionRecord, absent: _Answer, pause: float, timeout: float
    ) -> None:
        outcome, detail, blame = _Answer(Outcome.UNKNOWN)
        if (probe := getattr(self._driver, "probe", None)) is not None:
            await asyncio.sleep(pause)
            turn = self._late_probes if record.state is TIMEOUT else contextlib.nullcontext()
            async with turn, asyncio.timeout(timeout) as limit:
                outcome, detail, blame = await _ask(probe, action, "probe")
            if limit.expired() and outcome is Outcome.UNKNOWN:
                detail = f"probe gave no answer in {timeout:g}s"
        del self._probing[action.id]
        if outcome is Outcome.ABSENT:
            outcome, detail, blame = absent
        if outcome is not Outcome.UNKNOWN or not self._writer.closed:
            self._writer.post(
                lambda state, now: state.ledger.probed(record, outcome, now, detail, blame)
            )


def _with_own_data(holder: T) -> T:
    if holder.data is None:
        return holder
    twin = copy.copy(holder)
    object.__setattr__(twin, "data", copy.deepcopy(holder.data))
    return twin


def _abandon(action_id: int, state: State, now: float) -> None:
    state.abandoned.add(action_id)
    state.ledger.report(action_id, Outcome.UNKNOWN, now, _ABANDONED)


def _start(call: Coroutine[None, None, None]) -> asyncio.Task[None]:
    # Not create_task: an eager task factory would run the call before it is on the books.
    return asyncio.Task(call, loop=asyncio.get_running_loop(), name=CALL_TASK)


async def _ask(call: Callable[[Action], Awaitable[object]], action: Action, what: str) -> _Answer:
    try:
        answer = await call(action)
    except ActionFailed as failure:
        return _Answer(Outcome.FAILED, values.fault(failure).partition(": ")[2], failure.blame)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # A cancellation too, whoever's it is: the task ends here.
        return _Answer(Outcome.UNKNOWN, values.remark(f"{what} raised {values.fault(error)}"))
    if isinstance(answer, Outcome):
        return _PLAIN_ANSWERS[answer]
    return _Answer(Outcome.UNKNOWN, f"{what} returned {type(answer).__name__}, not an Outcome")
