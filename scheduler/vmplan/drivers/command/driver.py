"""Runs the operator's programs for actions, and turns their results into outcomes."""

import contextlib
import logging
import tempfile
import weakref
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self, assert_never

import anyio

from vmplan import values
from vmplan.drivers.command.inventory import ALERT
from vmplan.drivers.command.program import ACCEPTED, INTERRUPTED, message_for
from vmplan.drivers.command.settings import CommandSettings, Programs, find_programs, find_spool
from vmplan.drivers.command.spool import ResultSpool, is_locked, try_lock
from vmplan.drivers.fencing import Fencing
from vmplan.drivers.process import Result
from vmplan.drivers.reloading import DriverChange, InUse, Polling, refuse_during
from vmplan.errors import ActionFailed, InputError, VmplanError
from vmplan.formats.structure import structure
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_NEVER_RAN = 126, 127
_LOCK_POLL = 0.05
_FATAL = "fatal"
"""A probe's word for a failure that is not worth another try."""


class UnknownOutcome(VmplanError):
    """A program did not say what became of an action, so its outcome is unknown."""


@contextlib.asynccontextmanager
async def open_driver(settings: Mapping[str, Any], folder: Path) -> AsyncIterator["CommandDriver"]:
    given = structure(settings, CommandSettings)
    programs, spool = find_programs(given, folder), ResultSpool(find_spool(given, folder))
    await (fencing := Fencing(given.fence, folder)).check()
    yield CommandDriver(programs, spool, fencing)


class CommandDriver:
    def __init__(self, programs: Programs, spool: ResultSpool, fencing: Fencing) -> None:
        self._spool, self._fencing = spool, fencing
        self._use(programs)
        self._polling = Polling()
        self._outcome_locks = weakref.WeakValueDictionary[int, anyio.Lock]()
        self._stopping = True
        """Whether the service is shutting down, so that a cancelled program should keep running.

        Any other cancellation must kill the program: its action was settled, or the lease expired.
        """

    def _use(self, programs: Programs) -> None:
        """Run these programs from now on, and declare what they and the fence agents can do."""
        self._programs = programs
        self.fenceable = self._fencing.hosts
        self.operations = frozenset([*programs.by_operation, *self._fencing.operations])
        self.can_probe = programs.probe is not None
        self.abortable = self.operations if programs.abort else self._fencing.operations
        if self.abortable:
            self.abort = self._abort

    @property
    def fixed_settings(self) -> Mapping[str, object]:
        return {"spool": self._spool.folder}

    @contextlib.asynccontextmanager
    async def reloading(self, fresh: Self) -> AsyncIterator[DriverChange]:
        """Take the new programs. One that is already running goes on to its end."""

        def check(in_use: InUse) -> None:
            if self._programs.probe and not fresh._programs.probe:
                refuse_during(in_use.sent(), "probe cannot be removed")

        def apply() -> None:
            self._fencing.take_agents(fresh._fencing)
            self._use(fresh._programs)

        async with self._polling.stopped():
            yield DriverChange(apply, check)

    async def watch(self, controller: Controller) -> None:
        had_poller = False

        async def keep_polling() -> None:
            nonlocal had_poller
            if self._programs.poller:
                had_poller = True
                await self._programs.poller.keep_syncing(controller)
            elif had_poller:  # The program that a reload has removed may have been failing.
                await controller.alert(ALERT, None)

        self._stopping = False
        try:
            await self._polling.run(keep_polling)
        finally:
            self._stopping = True

    async def apply(self, action: Action) -> Outcome:
        if action.is_fence:
            assert self._programs.poller is not None
            return await self._fencing.apply(action, self._programs.poller.why_leave_on)
        path, abort_path = self._spool.result_path(action), self._spool.abort_path(action)
        try:
            result_file = self._spool.create(path)
        except OSError as error:
            why = f"{self._spool.folder} cannot be written: {error.strerror}"
            raise ActionFailed(why) from None
        with result_file:
            if not try_lock(result_file):
                return Outcome.RUNNING
            result_file.truncate(0)
            abort_path.unlink(missing_ok=True)  # A restored database uses its IDs again.
            try:
                result = await self._programs.by_operation[action.operation].run(
                    message_for(action),
                    result_file,
                    keep_running=lambda: self._stopping,
                    abort_path=abort_path,
                )
            except BaseException as error:
                if isinstance(error, ActionFailed) or not self._stopping:
                    path.unlink(missing_ok=True)
                raise
        async with self._outcome_lock(action):
            if self._being_aborted(action):
                return Outcome.RUNNING  # A probe takes the result once the abort is complete.
            path.unlink(missing_ok=True)
            return await self._outcome(action, result)

    async def probe(self, action: Action) -> Outcome:
        if action.is_fence:
            return await self._fencing.probe(action)
        async with self._outcome_lock(action):
            if not self._being_aborted(action):
                return await self._find_outcome(action)
        if is_locked(self._spool.result_path(action)) or is_locked(self._spool.abort_path(action)):
            return Outcome.RUNNING
        raise UnknownOutcome("its abort has yet to undo what is half done")

    async def _abort(self, action: Action) -> None:
        """End the action's program. Unless it took effect, run the `abort` program to undo it.

        The action has no result until this has succeeded, so it is called again if it raises.
        """
        if action.is_fence:
            self._fencing.abort(action)
            return
        undo = self._programs.abort
        assert undo is not None
        path, abort_path = self._spool.result_path(action), self._spool.abort_path(action)
        async with self._outcome_lock(action):
            if not (path.exists() or abort_path.exists() or await self._in_background(action)):
                return
            abort_file = self._spool.create(abort_path)
        with abort_file:
            # The last service's `abort` program may still be running too.
            while not try_lock(abort_file) or is_locked(path):
                await anyio.sleep(_LOCK_POLL)
            if not await self._took_effect(action):
                abort_file.truncate(0)
                result = await undo.run(
                    message_for(action), abort_file, keep_running=lambda: self._stopping
                )
                if result.status != 0:
                    raise UnknownOutcome(f"{undo.name} {result}")
            abort_path.unlink(missing_ok=True)

    def _outcome_lock(self, action: Action) -> anyio.Lock:
        """The lock held to decide an outcome, so no abort undoes what is being reported."""
        return self._outcome_locks.setdefault(action.id, anyio.Lock(fast_acquire=True))

    def _being_aborted(self, action: Action) -> bool:
        return self._programs.abort is not None and self._spool.abort_path(action).exists()

    async def _in_background(self, action: Action) -> bool:
        """Whether an action goes on although its program has ended."""
        try:
            found = await self._run_probe(action)
        except ActionFailed:
            return False
        if found is Outcome.UNKNOWN:
            raise UnknownOutcome("the probe cannot tell whether it is still under way")
        return found is Outcome.RUNNING

    async def _took_effect(self, action: Action) -> bool:
        path = self._spool.result_path(action)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as result_file:
            if Result.read(result_file).status == 0:
                return True
        try:
            return await self._run_probe(action) is Outcome.DONE
        except ActionFailed:
            return False

    async def _find_outcome(self, action: Action) -> Outcome:
        path = self._spool.result_path(action)
        try:
            result_file = path.open("rb")
        except FileNotFoundError:
            return await self._run_probe(action)
        with result_file:
            if not try_lock(result_file):
                return Outcome.RUNNING
            result = Result.read(result_file)
        path.unlink(missing_ok=True)
        if result.status is None:
            return await self._run_probe(action)
        return await self._outcome(action, result)

    async def _outcome(self, action: Action, result: Result) -> Outcome:
        if result.status == 0:
            return Outcome.DONE
        if result.status == ACCEPTED:
            return Outcome.RUNNING
        name = self._programs.by_operation[action.operation].name
        for line in result.lines():
            log.warning("%s: %s: %s", action, name, line)
        why, retry = f"{name} {result}", result.status not in self._programs.no_retry
        # A script can fail after it has started the VM, which must not then be started elsewhere.
        try:
            found = await self._run_probe(action)
        except ActionFailed as failure:
            found, retry = Outcome.FAILED, retry and failure.retry
        except UnknownOutcome as error:
            log.warning("%s: %s", action, error)
            found = Outcome.UNKNOWN
        # The status is all there is if there is no probe, or nothing for a probe to find.
        status_decides = self._programs.probe is None or not _leaves_a_trace(action)
        failure_status = result.status in (*range(1, INTERRUPTED), *_NEVER_RAN)
        if found is Outcome.UNKNOWN and not (status_decides and failure_status):
            raise UnknownOutcome(why)
        if found in (Outcome.DONE, Outcome.RUNNING):
            return found
        raise ActionFailed(why, retry=retry)

    async def _run_probe(self, action: Action) -> Outcome:
        if (probe := self._programs.probe) is None:
            return Outcome.UNKNOWN
        with tempfile.TemporaryFile() as result_file:
            try:
                result = await probe.run(
                    message_for(action), result_file, keep_running=lambda: False
                )
            except ActionFailed as error:  # The probe failed to start. The action may be fine.
                raise UnknownOutcome(str(error)) from None
        word, _, why = result.stdout.strip().rpartition("\n")[2].partition(":")
        if result.status != 0:
            raise UnknownOutcome(f"{probe.name} {result}")
        if word.strip().lower() == _FATAL:
            raise ActionFailed(why.strip() or "its probe says so", retry=False)
        try:
            found = values.member(Outcome, word, f"the last line of {probe.name}")
        except InputError as error:
            raise UnknownOutcome(str(error)) from None
        if found is Outcome.FAILED and why.strip():
            raise ActionFailed(why.strip())
        return found


def _leaves_a_trace(action: Action) -> bool:
    """Whether a probe is sure to be able to tell the action's outcome from its VM or its host."""
    if not isinstance(action.operation, Operation):
        return False
    match action.operation:
        case Operation.DEPLOY | Operation.MIGRATE | Operation.TERMINATE | Operation.PREFETCH:
            return True
        case Operation.POWEROFF | Operation.RESUME | Operation.RESIZE:
            return True
        case Operation.REBOOT | Operation.FENCE:
            return False
        case _:
            assert_never(action.operation)
