"""Calls to the driver. Whatever a driver does, the writer gets only an outcome.

Calls start only between commits, so a driver never sees an action that is not durable. `apply` is
called only while the lease is held. Each call is a plain asyncio task that is cancelled at most
once, so a driver can await its own clean-up.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import math
from collections import Counter
from collections.abc import Iterable

import anyio

from vmplan import values
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Outcome, unsupported
from vmplan.plan.ledger import Ledger
from vmplan.plan.states import APPLYING, DONE, FINAL, TIMEOUT, ActionRecord
from vmplan.runtime.aborts import Aborts
from vmplan.runtime.driver import Driver, can_probe
from vmplan.runtime.invocation import Call, Reply, call_driver, for_driver, start_task
from vmplan.runtime.reports import record_outcome
from vmplan.runtime.writer import Step, Writer
from vmplan.state.state import State

log = logging.getLogger("vmplan")

_PROBE_DELAYS = (0, 0.5, 2, 8, 0)
"""Seconds until the probe after the first, second, ... send whose `apply` raised. The action keeps
its slots meanwhile, so a short outage does not use up the sends of every queued action."""
MAX_SENDS = len(_PROBE_DELAYS)
"""How many times one owner sends an action whose probe keeps answering ABSENT."""
_MAX_TIMEOUT_PROBES = 30
_MAX_PROBE_INTERVAL = 60.0
_PROGRESS_INTERVAL = 5.0
_ABANDONED = "its apply ignored a cancellation, and may take effect until that process has ended"


class DriverCalls:
    """The open `apply` and `probe` calls, by action ID, and when each action is next probed."""

    def __init__(self, driver: Driver, writer: Writer, epoch: int) -> None:
        self._driver = driver
        self._writer = writer
        self._epoch = epoch
        self._applying: dict[int, tuple[Action, asyncio.Task[None]]] = {}
        self._probing: dict[int, asyncio.Task[None]] = {}
        self._pausing: dict[int, anyio.CancelScope] = {}
        """The probes that are sleeping for one of the `_PROBE_DELAYS`."""
        self._aborts = Aborts(driver, writer, epoch)
        self._cancelled: set[int] = set()
        """The actions whose `apply` we have cancelled."""
        self._results_queued: set[int] = set()
        """The actions whose result waits for its batch, so that a probe has nothing to add."""
        self._next_probe: dict[int, float] = {}
        self._next_progress: dict[int, float] = {}
        self._sends: Counter[int] = Counter()
        self._to_probe: list[int] = []
        """The actions whose `apply` gave no result, to be probed after the next commit."""
        # The caps bound the actions in flight, but nothing bounds those that have timed out.
        self._timeout_probes = asyncio.Semaphore(_MAX_TIMEOUT_PROBES)

    def applying(self, action_id: int) -> bool:
        """Whether `apply` has yet to return. Until then, the action may still take effect."""
        return action_id in self._applying

    @property
    def any_applying(self) -> bool:
        return bool(self._applying)

    def settled(self, ledger: Ledger) -> list[ActionRecord]:
        """The sent actions that a commit settled, where it reported failure but was written."""
        recent = ledger.recent.records
        return [recent[action_id] for action_id in self._sends if action_id in recent]

    def follow(self, state: State, sent: list[Action], journal: Iterable[ActionRecord]) -> None:
        """After a commit, send the actions that it marked as sent, and probe the unknown ones."""
        ledger = state.ledger
        for record in journal:
            if record.state in FINAL:
                action_id = record.action.id
                self._next_probe.pop(action_id, None)
                self._next_progress.pop(action_id, None)
                self._sends.pop(action_id, None)
                if action_id in self._applying:
                    # Cancel a failed action's call at once, so that it cannot go on to succeed.
                    # Give a done one time to clean up, unless a fence ended it.
                    ended = record.state is DONE and not state.is_fenced(record.action.host)
                    grace = ledger.limits.probe_timeout if ended else 0
                    asyncio.get_running_loop().call_later(grace, self._cancel_apply, action_id)
        for action in sent:
            if (
                action.id < state.restored_below
                and can_probe(self._driver)
                and action.id not in self._sends
            ):
                # The action may have run since the backup. If it is absent, it is dispatched again.
                self._sends[action.id] = 0
                self._start_probe(state, ledger.records[action.id])
            else:
                self._sends[action.id] += 1
                call = start_task(self._apply(for_driver(state, action, self._epoch)))
                self._applying[action.id] = action, call
        to_probe, self._to_probe = self._to_probe, []
        for action_id in to_probe:
            if action_id in ledger.unsettled:
                pause = _PROBE_DELAYS[min(self._sends[action_id], MAX_SENDS) - 1]
                self._start_probe(state, ledger.records[action_id], pause)
        self._aborts.follow(state)

    def probe(self, state: State, now: float) -> None:
        """Probe the unsettled actions that are due."""
        ledger = state.ledger
        # Without a probe the answer is always UNKNOWN, so asking once is enough.
        interval = ledger.limits.probe_interval if hasattr(self._driver, "probe") else math.inf
        for action_id in ledger.watchdog.final_probes & self._pausing.keys():
            self._pausing[action_id].cancel()  # Probe now, or it could time out unprobed.
        for action_id in ledger.unsettled:
            record = ledger.records[action_id]
            if self._probe_is_due(ledger, record, now) and self._start_probe(state, record):
                # Timed-out actions can pile up, so the older ones are probed less often.
                stretched = (now - record.changed_at) / 10 if record.state is TIMEOUT else 0
                pause = max(interval, min(stretched, _MAX_PROBE_INTERVAL))
                self._next_probe[action_id] = now + pause

    def cancel_applies(self) -> None:
        """Cancel the open `apply` calls, before another owner can find their actions absent."""
        for action, task in self._applying.values():
            # A task that has not started yet checks the lease when it starts.
            started = inspect.getcoroutinestate(task.get_coro()) != inspect.CORO_CREATED  # type: ignore[arg-type]
            if started and action.id not in self._cancelled:
                log.warning("%s: its apply is cancelled, because the lease has ended", action)
                self._cancel_apply(action.id)

    async def aclose(self, patience: float) -> None:
        """Cancel the calls that are open, and abandon any that outlasts `patience` seconds."""
        await asyncio.sleep(0)  # Let the last commit's sends reach the driver.
        for action_id in self._applying:
            self._cancel_apply(action_id)
        others = [*self._probing.values(), *self._aborts.tasks.values()]
        for task in others:
            task.cancel()
        if tasks := [*(task for _, task in self._applying.values()), *others]:
            await asyncio.wait(tasks, timeout=patience)
        for action_id in self._applying:
            log.error("apply of #%d has ignored its cancellation, and is left running", action_id)
            self._writer.post(functools.partial(_abandon, action_id))

    def _cancel_apply(self, action_id: int) -> None:
        if action_id in self._applying and action_id not in self._cancelled:
            self._cancelled.add(action_id)
            _, task = self._applying[action_id]
            task.cancel()

    def _probe_is_due(self, ledger: Ledger, record: ActionRecord, now: float) -> bool:
        action = record.action
        if action.id in ledger.watchdog.final_probes:
            return True
        if self._next_probe.get(action.id, now) > now:
            return False
        if record.state is TIMEOUT or action.id not in self._applying:
            return True
        # An open `apply` returns its own result, so probe only for a sign of life or for progress.
        half = ledger.limits.timeout_of(action.operation) / 2
        return now >= ledger.watchdog.deadline(record) - half or self._progress_is_due(record, now)

    def _progress_is_due(self, record: ActionRecord, now: float) -> bool:
        due_at = self._next_progress.get(record.action.id, record.changed_at + _PROGRESS_INTERVAL)
        return now >= due_at and callable(getattr(self._driver, "progress", None))

    def _start_probe(self, state: State, record: ActionRecord, pause: float = 0) -> bool:
        action_id = record.action.id
        applying = action_id in self._applying
        if action_id in self._probing or action_id in self._results_queued:
            return False
        # Decide now what ABSENT will mean: by the time of the reply, a later send may be running.
        absent = Reply(Outcome.ABSENT)
        if applying:
            absent = Reply(Outcome.UNKNOWN)
        elif action_id in state.abandoned:
            absent = Reply(Outcome.UNKNOWN, _ABANDONED)
        elif self._sends[action_id] >= MAX_SENDS:
            absent = Reply(Outcome.FAILED, f"it took no effect in {MAX_SENDS} sends")
        action, timeout = (
            for_driver(state, record.action, self._epoch),
            state.ledger.limits.probe_timeout,
        )
        declared = action.operation in state.ledger.operations
        probe = getattr(self._driver, "probe", None) if declared else _undeclared
        if probe is not None and applying and record.state is APPLYING:
            probe = functools.partial(_sign_of_life, probe)
        call = self._probe(probe, action, record, absent, pause, timeout)
        self._probing[action_id] = start_task(call)
        return True

    async def _apply(self, action: Action) -> None:
        apply = self._driver.apply if self._writer.lease.held else self._apply_once_leased
        outcome, detail, blame = await call_driver(apply, action, "apply")
        del self._applying[action.id]
        cancelled = action.id in self._cancelled
        self._cancelled.discard(action.id)
        if outcome in (Outcome.DONE, Outcome.FAILED):
            self._post_result(
                action.id,
                lambda state, now: record_outcome(state, action.id, outcome, now, detail, blame),
            )
        elif outcome is not Outcome.RUNNING and not cancelled:
            why = detail or f"apply returned {outcome}"
            self._writer.post(functools.partial(self._mark_unknown, action, why))

    def _post_result(self, action_id: int, settle: Step[object]) -> None:
        """Queue a step that settles an action, which is not probed meanwhile."""

        def step(state: State, now: float) -> None:
            # If this commit fails, the step runs again in the next batch, and so before any probe.
            self._results_queued.discard(action_id)
            settle(state, now)

        self._results_queued.add(action_id)
        self._writer.post(step)

    async def _apply_once_leased(self, action: Action) -> Outcome:
        await self._writer.lease.regained()
        return await self._driver.apply(action)

    def _mark_unknown(self, action: Action, why: str, state: State, now: float) -> None:
        # A loop that shuts down cancels every call, which is not worth a warning.
        if not self._writer.closed:
            log.warning("the outcome of %s is unknown: %s", action, why)
            self._to_probe.append(action.id)
            state.ledger.report(action.id, Outcome.UNKNOWN, now, why)

    async def _probe(
        self,
        probe: Call | None,
        action: Action,
        record: ActionRecord,
        absent: Reply,
        pause: float,
        timeout: float,
    ) -> None:
        outcome, detail, blame = Reply(Outcome.UNKNOWN)
        if probe is not None:
            with anyio.CancelScope() as self._pausing[action.id]:
                await asyncio.sleep(pause)
            del self._pausing[action.id]
            slot = self._timeout_probes if record.state is TIMEOUT else contextlib.nullcontext()
            async with slot, asyncio.timeout(timeout) as limit:
                outcome, detail, blame = await call_driver(probe, action, "probe")
                if outcome is Outcome.RUNNING and record.state is APPLYING:
                    detail = await self._progress(action, record)
            if limit.expired() and outcome is Outcome.UNKNOWN:
                detail = f"probe gave no answer in {timeout:g}s"
        del self._probing[action.id]
        is_new_detail = record.state is APPLYING and detail not in record.detail
        if outcome is Outcome.UNKNOWN and is_new_detail and not self._writer.closed:
            log.warning("the outcome of %s is unknown: %s", action, detail)
        if outcome is Outcome.ABSENT:
            outcome, detail, blame = absent

        def step(state: State, now: float) -> None:
            state.ledger.probed(record, outcome, now, detail, blame)

        if outcome in (Outcome.DONE, Outcome.FAILED):
            self._post_result(action.id, step)
        elif outcome is not Outcome.UNKNOWN or not self._writer.closed:
            self._writer.post(step)

    async def _progress(self, action: Action, record: ActionRecord) -> str:
        """Ask the driver for an action's progress, if that is due. Errors are ignored."""
        if not self._progress_is_due(record, now := self._writer.clock()):
            return ""
        self._next_progress[action.id] = now + _PROGRESS_INTERVAL
        # Post the probe's answer first, or the action could time out while `progress` hangs.
        self._writer.post(lambda state, at: state.ledger.probed(record, Outcome.RUNNING, at))
        with contextlib.suppress(Exception, asyncio.CancelledError):
            text = await self._driver.progress(action)
            return values.remark(text) if isinstance(text, str) else ""
        return ""


async def _undeclared(action: Action) -> Outcome:
    """Replaces the probe of an operation that only an earlier driver declared.

    The outcome stays unknown, except that a prefetch can safely count as failed.
    """
    if action.is_prefetch:
        raise ActionFailed(unsupported(action.operation))
    return Outcome.UNKNOWN


async def _sign_of_life(probe: Call, action: Action) -> Outcome:
    """Probe an action whose `apply` is open, and trust only RUNNING: it may be half done."""
    with contextlib.suppress(Exception):
        if await probe(action) is Outcome.RUNNING:
            return Outcome.RUNNING
    return Outcome.UNKNOWN


def _abandon(action_id: int, state: State, now: float) -> None:
    state.abandoned.add(action_id)
    state.ledger.report(action_id, Outcome.UNKNOWN, now, _ABANDONED)
