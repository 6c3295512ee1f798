"""An in-memory driver that behaves as real infrastructure does.

An operation keeps running when its caller is cancelled. So one `FakeDriver` can outlive an
executor, and answer the probes of the next.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import anyio
import attrs

from vmplan.errors import ActionFailed
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome

T = TypeVar("T")

Subject = str | tuple[str, str]
"""A VM. For prefetches, `(image, host)`, or an image alone, which means it on every host."""


@attrs.define
class _Operation:
    ended: anyio.Event = attrs.Factory(anyio.Event)
    error: str | None = None
    timer: asyncio.TimerHandle | None = None


class FakeDriver:
    """Each action takes `seconds`, or the time that `slow` gives for its VM.

    A time of None lasts until `finish` is called. The actions of the VMs in `failing` end in
    failure, with the message given there. All three can be changed at any time.

    It prefetches if `operations` says so. Wherever a VM is named, `(image, host)` then names one
    prefetch, and an image names all its prefetches. With `can_abort`, it has an `abort`, which
    fails an operation at once.
    """

    operations: Collection[str] = BASIC_OPERATIONS

    def __init__(
        self,
        seconds: float | None = 0,
        *,
        slow: Mapping[Any, float | None] | None = None,
        failing: Mapping[Any, str] | None = None,
        operations: Collection[str] | None = None,
        can_abort: bool = False,
    ) -> None:
        self.seconds = seconds
        self.slow: dict[Subject, float | None] = dict(slow or {})
        self.failing: dict[Subject, str] = dict(failing or {})
        if operations is not None:
            self.operations = operations
        if can_abort:
            self.abort = self._abort
        self.sent: list[Action] = []
        """Every call of `apply`, in order."""
        self.aborted: list[Action] = []
        """Every call of `abort`, in order."""
        self.running: dict[Subject, Action] = {}
        """The operations under way: by VM, and the prefetches by `(image, host)`."""
        self.images: defaultdict[str, set[str]] = defaultdict(set)
        """The images that prefetches and deploys have left on each host."""
        self._operations: dict[Action, _Operation] = {}

    async def apply(self, action: Action) -> Outcome:
        self.sent.append(action)
        if action not in self._operations:
            self._start(action)
        await self._operations[action].ended.wait()
        return await self.probe(action)

    async def probe(self, action: Action) -> Outcome:
        operation = self._operations.get(action)
        if operation is None:
            return Outcome.ABSENT
        if operation.error is not None:
            raise ActionFailed(operation.error)
        return Outcome.DONE if operation.ended.is_set() else Outcome.RUNNING

    def finish(self, vm: Subject, *, error: str | None = None) -> None:
        """End the operation that is under way on a VM or an image now; with `error`, in failure."""
        if vm in self.running:
            self._end(self.running[vm], error)
        elif prefetches := [each for each in self.running.values() if vm in _subjects(each)]:
            for action in prefetches:
                self._end(action, error)
        else:
            raise KeyError(vm)

    async def _abort(self, action: Action) -> None:
        self.aborted.append(action)
        operation = self._operations.get(action)
        if operation is not None and not operation.ended.is_set():
            self._end(action, "it was stopped")

    def _start(self, action: Action) -> None:
        operation = self._operations[action] = _Operation()
        self.running[_subjects(action)[0]] = action
        seconds = _setting(self.slow, action, self.seconds)
        if action.operation is Operation.PREFETCH:
            self.images[action.host].difference_update(action.evict)
            if action.image in self.images[action.host]:
                seconds = 0
        if seconds == 0:
            self._end(action)
        elif seconds is not None:
            operation.timer = asyncio.get_running_loop().call_later(seconds, self._end, action)

    def _end(self, action: Action, error: str | None = None) -> None:
        operation, subject = self._operations[action], _subjects(action)[0]
        if operation.timer is not None:
            operation.timer.cancel()
        if self.running.get(subject) == action:
            del self.running[subject]
        operation.error = _setting(self.failing, action, None) if error is None else error
        image = action.spec.image if action.spec else action.image
        fetches = action.operation in (Operation.DEPLOY, Operation.PREFETCH)
        if image and fetches and operation.error is None:
            self.images[action.host].add(image)
        operation.ended.set()


def _subjects(action: Action) -> tuple[Subject, ...]:
    """The names of an action, the most exact first."""
    if action.image is None:
        return (action.vm,)
    return (action.image, action.host), action.image


def _setting(table: Mapping[Subject, T], action: Action, default: T) -> T:
    return next((table[subject] for subject in _subjects(action) if subject in table), default)
