"""Runs the operator's programs for actions, and turns their results into outcomes.

Each action whose program was started has a file in the spool until its result is reported. The file
is locked while the program runs, so that even a restarted service never finds the action absent.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO, Any

import anyio
import attrs

from vmplan import values
from vmplan.drivers.command.program import Program, Result
from vmplan.errors import ActionFailed, InputError, VmplanError, at
from vmplan.formats.structure import structure
from vmplan.plan.action import Action, Outcome
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

_ACCEPTED = 75
"""The exit status by which a program says that the action goes on in the background."""
_INTERRUPTED = 124
"""Statuses from here up come from timeout(1), ssh, or a shell whose child was killed."""
_NEVER_RAN = 126, 127


class Unclear(VmplanError):
    """A program did not say what became of an action, so its outcome is unknown."""


@attrs.frozen(kw_only=True)
class _CommandSettings:
    apply: list[str]
    probe: list[str] | None = None
    spool: str = "spool"


@contextlib.asynccontextmanager
async def open_driver(settings: Mapping[str, Any], folder: Path) -> AsyncIterator["CommandDriver"]:
    given = structure(settings, _CommandSettings)
    with at("apply"):
        apply = Program(given.apply, folder)
    with at("probe"):
        probe = None if given.probe is None else Program(given.probe, folder)
    spool = folder.absolute() / values.name(given.spool, "spool")
    nearest = next(path for path in (spool, *spool.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"spool: {nearest} is not a folder that can be written")
    yield CommandDriver(apply, probe, spool)


class CommandDriver:
    def __init__(self, apply: Program, probe: Program | None, spool: Path) -> None:
        self._apply = apply
        self._probe = probe
        self.can_probe = probe is not None
        self._spool = spool
        self._stopping = True
        """Whether the service is shutting down, so that a cancelled program should keep running.

        Any other cancellation must kill the program: its action was settled, or the lease expired.
        """

    async def watch(self, controller: Controller) -> None:
        self._stopping = False
        try:
            await anyio.sleep_forever()
        finally:
            self._stopping = True

    async def apply(self, action: Action) -> Outcome:
        path = self._path(action)
        try:
            self._spool.mkdir(mode=0o700, parents=True, exist_ok=True)
            result_file = open(path, "a+b", opener=_private)  # noqa: SIM115
        except OSError as error:
            raise ActionFailed(f"{self._spool} cannot be written: {error.strerror}") from None
        with result_file:
            if not _try_lock(result_file):
                return Outcome.RUNNING
            result_file.truncate(0)
            try:
                result = await self._apply.run(
                    _message(action), result_file, keep_running=lambda: self._stopping
                )
            finally:
                if not self._stopping:
                    path.unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        return await self._outcome(action, result)

    async def probe(self, action: Action) -> Outcome:
        path = self._path(action)
        try:
            result_file = path.open("rb")
        except FileNotFoundError:
            return await self._run_probe(action)
        with result_file:
            if not _try_lock(result_file):
                return Outcome.RUNNING
            result = Result.read(result_file)
        path.unlink(missing_ok=True)
        if result.status is None:
            return await self._run_probe(action)
        return await self._outcome(action, result)

    async def _outcome(self, action: Action, result: Result) -> Outcome:
        if result.status == 0:
            return Outcome.DONE
        if result.status == _ACCEPTED:
            return Outcome.RUNNING
        for line in result.lines():
            log.warning("%s: %s: %s", action, self._apply.name, line)
        why = f"{self._apply.name} {result}"
        if self._probe is None:
            if result.status in (*range(1, _INTERRUPTED), *_NEVER_RAN):
                raise ActionFailed(why)
            raise Unclear(why)
        # A script can fail after it has started the VM, which must not then be started elsewhere.
        try:
            found = await self._run_probe(action)
        except ActionFailed:
            found = Outcome.FAILED
        except Unclear as error:
            log.warning("%s: %s", action, error)
            found = Outcome.UNKNOWN
        if found in (Outcome.ABSENT, Outcome.FAILED):
            raise ActionFailed(why)
        if found is Outcome.UNKNOWN:
            raise Unclear(why)
        return found

    async def _run_probe(self, action: Action) -> Outcome:
        if self._probe is None:
            return Outcome.UNKNOWN
        with tempfile.TemporaryFile() as result_file:
            try:
                result = await self._probe.run(
                    _message(action), result_file, keep_running=lambda: False
                )
            except ActionFailed as error:  # The probe failed to start. The action may be fine.
                raise Unclear(str(error)) from None
        word, _, why = result.stdout.strip().rpartition("\n")[2].partition(":")
        if result.status != 0:
            raise Unclear(f"{self._probe.name} {result}")
        try:
            found = values.member(Outcome, word, f"the last line of {self._probe.name}")
        except InputError as error:
            raise Unclear(str(error)) from None
        if found is Outcome.FAILED and why.strip():
            raise ActionFailed(why.strip())
        return found

    def _path(self, action: Action) -> Path:
        # Add a hash, as IDs are unique only within a database. VM names may be unsafe in a path.
        return self._spool / f"{action.id}-{hashlib.sha256(str(action).encode()).hexdigest()[:16]}"


def _message(action: Action) -> dict[str, Any]:
    """The JSON that a program gets on stdin, which also fills its placeholders."""
    vm = action.spec
    return {
        "id": action.id,
        "operation": action.operation,
        "cause": action.cause,
        "vm": action.vm,
        "host": action.host,
        "source": action.source,
        "cluster": action.cluster,
        "epoch": action.epoch,
        "image": vm.image if vm else None,
        "resources": dict(vm.resources) if vm else {},
        "data": action.data,
        "spec": attrs.asdict(vm) if vm else None,
    }


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _try_lock(result_file: IO[bytes]) -> bool:
    try:
        fcntl.flock(result_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
