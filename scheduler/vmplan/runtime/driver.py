"""Calls to the driver. Whatever a driver does, the writer gets an outcome and nothing else.

Calls start only between commits, so a driver never hears of an intent that is not durable.
"""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from vmplan import values
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action, Outcome
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import FINAL, TIMEOUT, ActionRecord
from vmplan.runtime.writer import Writer

log = logging.getLogger("vmplan")

MAX_SENDS = 3
"""How often one run sends an action that keeps turning out absent."""
_SLOWEST_PROBE = 60.0

_Answer = tuple[Outcome, str]


class Driver(Protocol):
    """Does actions on real infrastructure.

    It may also have `async def probe(self, action) -> Outcome`, which says what became of an
    action: DONE, FAILED, RUNNING, ABSENT or UNKNOWN. Without it, every probe is UNKNOWN.
    """

    async def apply(self, action: Action, /) -> Outcome:
        """Return DONE, or RUNNING if the result comes later; raise `ActionFailed` on failure."""


def check_driver(driver: object) -> None:
    if isinstance(driver, type) or not callable(getattr(driver, "apply", None)):
        raise InputError(
            f"driver must be an object with an async apply(action), not {values.shown(driver)}"
        )


class DriverCalls:
    def __init__(self, driver: Driver, writer: Writer, tasks: TaskGroup) -> None:
        self._driver = driver
        self._writer = writer
        self._tasks = tasks
        self._applying: set[int] = set()
        self._probing: set[int] = set()
        self._next_probe: dict[int, float] = {}
        self._sends: Counter[int] = Counter()
        self._doubts: list[int] = []

    def applying(self, action_id: int) -> bool:
        """Whether `apply` is yet to return. Until it has, the action may still take effect."""
        return action_id in self._applying

    def follow(self, ledger: Ledger, sent: list[Action], journal: Iterable[ActionRecord]) -> None:
        """Act on a commit: send what it marked as sent, and probe what it put in doubt."""
        for record in journal:
            if record.state in FINAL:
                self._next_probe.pop(record.action.id, None)
                self._sends.pop(record.action.id, None)
        for action in sent:
            self._applying.add(action.id)
            self._sends[action.id] += 1
            self._tasks.start_soon(self._apply, action, name="vmplan apply")
        doubts, self._doubts = self._doubts, []
        for action_id in doubts:
            if action_id in ledger.unsettled:
                self._start_probe(ledger, ledger.records[action_id])

    def probe(self, ledger: Ledger, now: float) -> None:
        """Probe the unsettled actions that are due."""
        for action_id in ledger.unsettled:
            if self._next_probe.get(action_id, now) <= now:
                record = ledger.records[action_id]
                # Unknown outcomes can pile up, so the older one is, the less often we ask.
                slack = (now - record.changed_at) / 10 if record.state is TIMEOUT else 0
                pause = max(ledger.limits.probe_interval, min(slack, _SLOWEST_PROBE))
                if self._start_probe(ledger, record):
                    self._next_probe[action_id] = now + pause

    def _start_probe(self, ledger: Ledger, record: ActionRecord) -> bool:
        action_id = record.action.id
        applying = action_id in self._applying
        if action_id in self._probing or (applying and record.state is not TIMEOUT):
            return False
        self._probing.add(action_id)
        # What ABSENT means is fixed now: by the time of the answer, a later send may be running.
        absent = Outcome.ABSENT, ""
        if applying:
            absent = Outcome.UNKNOWN, ""
        elif self._sends[action_id] >= MAX_SENDS:
            absent = Outcome.FAILED, f"it took no effect in {MAX_SENDS} sends"
        timeout = ledger.limits.probe_timeout
        self._tasks.start_soon(self._probe, record, absent, timeout, name="vmplan probe")
        return True

    async def _apply(self, action: Action) -> None:
        outcome, detail = await _ask(self._driver.apply, action, "apply")
        self._applying.discard(action.id)
        if outcome in (Outcome.DONE, Outcome.FAILED):
            self._writer.post(
                lambda state, now: state.ledger.report(action.id, outcome, now, detail)
            )
        elif outcome is not Outcome.RUNNING:
            doubt = detail or f"apply returned {outcome}"
            log.warning("the outcome of %s is unknown: %s", action, doubt)
            self._doubts.append(action.id)
            self._writer.post(
                lambda state, now: state.ledger.report(action.id, Outcome.UNKNOWN, now, doubt)
            )

    async def _probe(self, record: ActionRecord, absent: _Answer, timeout: float) -> None:
        action = record.action
        outcome, detail = Outcome.UNKNOWN, ""
        if (probe := getattr(self._driver, "probe", None)) is not None:
            detail = f"probe gave no answer in {timeout:g}s"
            with anyio.move_on_after(timeout):
                outcome, detail = await _ask(probe, action, "probe")
        self._probing.discard(action.id)
        if outcome is Outcome.ABSENT:
            outcome, detail = absent
        self._writer.post(lambda state, now: state.ledger.probed(record, outcome, now, detail))


async def _ask(call: Callable[[Action], Awaitable[object]], action: Action, what: str) -> _Answer:
    try:
        answer = await call(action)
    except ActionFailed as failure:
        return Outcome.FAILED, values.fault(failure).partition(": ")[2]
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        # A cancellation that is not ours is the driver's fault: passed on, it would end every task.
        ours = anyio.current_effective_deadline() == -math.inf
        if ours and isinstance(error, anyio.get_cancelled_exc_class()):
            raise
        return Outcome.UNKNOWN, values.remark(f"{what} raised {values.fault(error)}")
    if isinstance(answer, Outcome):
        return answer, ""
    return Outcome.UNKNOWN, f"{what} returned {type(answer).__name__}, not an Outcome"
