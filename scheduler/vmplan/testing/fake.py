"""An in-memory driver that behaves as real infrastructure does.

An operation keeps running when its caller is cancelled. So one `FakeDriver` can outlive an
executor, and answer the probes of the next.
"""

import asyncio
from collections.abc import Mapping

import anyio
import attrs

from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Outcome


@attrs.define
class _Operation:
    ended: anyio.Event = attrs.Factory(anyio.Event)
    error: str | None = None
    timer: asyncio.TimerHandle | None = None


class FakeDriver:
    """Each action takes `seconds`, or the time that `slow` gives for its VM.

    A time of None lasts until `finish` is called. The actions of the VMs in `failing` end in
    failure, with the message given there. All three can be changed at any time.
    """

    def __init__(
        self,
        seconds: float | None = 0,
        *,
        slow: Mapping[str, float | None] | None = None,
        failing: Mapping[str, str] | None = None,
    ) -> None:
        self.seconds = seconds
        self.slow = dict(slow or {})
        self.failing = dict(failing or {})
        self.sent: list[Action] = []
        """Every call of `apply`, in order."""
        self.running: dict[str, Action] = {}
        """The operations under way, by VM."""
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

    def finish(self, vm: str, *, error: str | None = None) -> None:
        """End the operation that is under way on a VM now; with `error`, in failure."""
        self._end(self.running[vm], error)

    def _start(self, action: Action) -> None:
        operation = self._operations[action] = _Operation()
        self.running[action.vm] = action
        seconds = self.slow.get(action.vm, self.seconds)
        if seconds == 0:
            self._end(action)
        elif seconds is not None:
            operation.timer = asyncio.get_running_loop().call_later(seconds, self._end, action)

    def _end(self, action: Action, error: str | None = None) -> None:
        operation = self._operations[action]
        if operation.timer is not None:
            operation.timer.cancel()
        if self.running.get(action.vm) == action:
            del self.running[action.vm]
        operation.error = self.failing.get(action.vm) if error is None else error
        operation.ended.set()
