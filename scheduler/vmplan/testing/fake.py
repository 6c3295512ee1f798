"""An in-memory driver that behaves as real infrastructure does."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import anyio
import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed, NotFound
from vmplan.plan.action import BASIC_OPERATIONS, Action, Operation, Outcome
from vmplan.testing.flaky import Flaky, RandomFaults
from vmplan.testing.guests import Guest, SyncArguments, inventory_of, take_effect

T = TypeVar("T")

Subject = str | tuple[str, str]
"""A VM, or the host of a fence. For prefetches, `(image, host)`, or an image on every host."""
Failure = str | ActionFailed
"""A message, or the error itself, which can carry `blame` and `retry`."""


@attrs.define
class _Operation:
    ended: anyio.Event = attrs.Factory(anyio.Event)
    error: Failure | None = None
    timer: asyncio.TimerHandle | None = None


class FakeDriver:
    """A hypervisor in memory, to pass to a `Controller` or an `Executor` in a test.

    An operation keeps running when its caller is cancelled, so one driver can outlive a controller
    and answer the probes of the next.

    `slow`, `failing` and `finish` take a VM's ID. They also take `(image, host)` for one prefetch,
    an image for all its prefetches, and a host for its fence. A fence stops the host's guests, and
    the host is lost until `restore_host`.

    The arguments are:

    - `seconds`: how long each action takes. None lasts until `finish` is called.
    - `slow`: the same for single VMs, in place of `seconds`.
    - `failing`: the VMs whose actions fail, each with a message or an `ActionFailed`.
    - `flaky`: random faults, as a `Flaky`.
    - `operations`: the operations that it declares, which may include your own. By default, all of
      vmplan's except prefetch and fence.
    - `can_abort`: whether it has an `abort`, which fails the operation at once.

    The first four are also attributes, which may be changed at any time.
    """

    operations: Collection[str] = (*BASIC_OPERATIONS, "reboot", "resize")
    """The operations that the driver declares."""

    def __init__(
        self,
        seconds: float | None = 0,
        *,
        slow: Mapping[Any, float | None] | None = None,
        failing: Mapping[Any, Failure] | None = None,
        flaky: Flaky | None = None,
        operations: Collection[str] | None = None,
        can_abort: bool = False,
    ) -> None:
        self.seconds = seconds
        """How long each action takes. None lasts until `finish` is called."""
        self.slow: dict[Subject, float | None] = dict(slow or {})
        """By VM, how long its actions take."""
        self.failing: dict[Subject, Failure] = dict(failing or {})
        """By VM, the failure in which its actions end."""
        self.flaky = None if flaky is None else values.instance(flaky, Flaky, "flaky")
        """The random faults, if any."""
        if operations is not None:
            self.operations = operations
        if can_abort:
            self.abort = self._abort
        self.sent: list[Action] = []
        """The action of every call of `apply`, in order."""
        self.aborted: list[Action] = []
        """The action of every call of `abort`, in order."""
        self.running: dict[Subject, Action] = {}
        """The operations under way: by VM, fences by host, and prefetches by `(image, host)`."""
        self.images: defaultdict[str, set[str]] = defaultdict(set)
        """The images that prefetches and deploys have left on each host."""
        self.guests: dict[str, Guest] = {}
        """The VMs that exist, by their IDs."""
        self.lost_hosts: set[str] = set()
        """The hosts that `lose_host` or a fence has cut off."""
        self._vanished: set[str] = set()
        self._operations: dict[Action, _Operation] = {}
        self._faults = RandomFaults()

    async def apply(self, action: Action) -> Outcome:
        """Do an action, and wait for its end. An action that is sent twice is done once."""
        self.sent.append(action)
        if self._faults.occurs(self.flaky, "lost_request", action):
            raise ConnectionError("the request was lost")
        if action not in self._operations:
            if host := self._lost_host_of(action):
                raise ActionFailed(f"{host} does not answer")
            self._start(action)
        await self._operations[action].ended.wait()
        if self._lost_host_of(action) or self._faults.occurs(self.flaky, "lost_reply", action):
            raise ConnectionError("the reply was lost")
        return self._outcome(action)

    async def probe(self, action: Action) -> Outcome:
        """Return an action's outcome, or raise its `ActionFailed`. UNKNOWN on a lost host."""
        if self._lost_host_of(action) or self._faults.occurs(self.flaky, "unknown", action):
            return Outcome.UNKNOWN
        return self._outcome(action)

    def finish(self, vm: Subject, *, error: Failure | None = None) -> None:
        """End the operation that is under way on a VM. With `error`, it fails.

        Raises `KeyError` if there is no such operation.
        """
        if vm in self.running:
            self._end(self.running[vm], error)
        elif prefetches := [each for each in self.running.values() if vm in _subjects(each)]:
            for action in prefetches:
                self._end(action, error)
        else:
            raise KeyError(vm)

    def add_guest(self, vm: VM, *, host: str) -> None:
        """Add a running guest that vmplan did not deploy."""
        self._vanished.discard(vm.id)
        self.guests[vm.id] = Guest(host, vm)

    def crash(self, vm: str, why: str = "its kernel panicked") -> None:
        """Crash a guest. It stays on its host, and can be resumed. `NotFound` if it is unknown."""
        guest = self._guest(vm)
        guest.state, guest.why_crashed = "crashed", why

    def pause(self, vm: str, why: str = "its disk is full") -> None:
        """Pause a guest. A resume wakes it. `NotFound` if it is unknown."""
        guest = self._guest(vm)
        guest.state, guest.why_paused = "paused", why

    def vanish(self, vm: str) -> None:
        """Delete a guest without telling vmplan. `NotFound` if it is unknown.

        Every action on it then fails, except a deploy or a terminate.
        """
        self._guest(vm)
        del self.guests[vm]
        self._vanished.add(vm)

    def lose_host(self, host: str) -> None:
        """Cut a host off. It keeps its guests, except those that are then deployed elsewhere.

        New actions there fail. Those under way fail too, but their outcome is unknown until
        `restore_host`.
        """
        self.lost_hosts.add(values.name(host, "host"))
        for action, operation in list(self._operations.items()):
            if self._lost_host_of(action) and not operation.ended.is_set():
                self._end(action, f"{host} was lost")

    def restore_host(self, host: str) -> None:
        """Make a lost host reachable again, with the guests that were not deployed elsewhere."""
        self.lost_hosts.discard(host)

    def inventory(self, hosts: Iterable[Host]) -> SyncArguments:
        """Report the guests on these hosts, and which of the hosts are lost.

        Use it as `await controller.sync(**driver.inventory(hosts))`.
        """
        return inventory_of(self.guests, hosts, self.lost_hosts)

    def _guest(self, vm: str) -> Guest:
        if vm not in self.guests:
            raise NotFound(f"the fake driver has no guest {vm}; deploy it, or call add_guest")
        return self.guests[vm]

    def _lost_host_of(self, action: Action) -> str | None:
        if action.is_fence:  # It goes to the host's power switch.
            return None
        if action.source in self.lost_hosts:
            return action.source
        return action.host if action.host in self.lost_hosts else None

    def _outcome(self, action: Action) -> Outcome:
        operation = self._operations.get(action)
        if operation is None:
            return Outcome.ABSENT
        if isinstance(operation.error, ActionFailed):
            raise operation.error.with_traceback(None)
        if operation.error is not None:
            raise ActionFailed(operation.error)
        return Outcome.DONE if operation.ended.is_set() else Outcome.RUNNING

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

    def _end(self, action: Action, error: Failure | None = None) -> None:
        operation, subject = self._operations[action], _subjects(action)[0]
        if operation.timer is not None:
            operation.timer.cancel()
        if self.running.get(subject) == action:
            del self.running[subject]
        operation.error = self._failure(action) if error is None else error
        if operation.error is None:
            take_effect(self.guests, action)
            if action.is_fence:
                self.lose_host(action.host)
            self._vanished.discard(action.vm)
            image = action.spec.image if action.spec else action.image
            if image and action.operation in (Operation.DEPLOY, Operation.PREFETCH):
                self.images[action.host].add(image)
        operation.ended.set()

    def _failure(self, action: Action) -> Failure | None:
        """Why an operation that ends now fails, if it does."""
        if (failure := _setting(self.failing, action, None)) is not None:
            return failure
        needs_guest = action.operation not in (Operation.DEPLOY, Operation.TERMINATE)
        if needs_guest and action.vm in self._vanished:
            return ActionFailed(f"{action.vm} does not exist", blame="vm")
        guest = self.guests.get(action.vm)
        if action.operation is Operation.REBOOT and guest and guest.state == "crashed":
            return ActionFailed(f"{action.vm} has crashed", blame="vm")
        if self._faults.occurs(self.flaky, "failure", action):
            return "the fake driver is flaky"
        return None


def _subjects(action: Action) -> tuple[Subject, ...]:
    """The keys under which `slow` or `failing` may list an action, the most specific first."""
    if action.image is None:
        return (action.vm or action.host,)
    return (action.image, action.host), action.image


def _setting(table: Mapping[Subject, T], action: Action, default: T) -> T:
    return next((table[subject] for subject in _subjects(action) if subject in table), default)
