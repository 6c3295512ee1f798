"""The connection to one host, and what was last seen over it.

No call blocks the event loop, and hosts share no thread or lock. A host with a question that is
overdue is asked no more until that returns, so a hung one holds a bounded number of threads.
"""

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import libvirt

from vmplan import values
from vmplan.drivers.libvirt import calls
from vmplan.drivers.libvirt.settings import HostSettings
from vmplan.drivers.libvirt.sightings import Look
from vmplan.drivers.threads import detached
from vmplan.errors import VmplanError

T = TypeVar("T")

_KEEPALIVE = 5, 6
"""Seconds between pings, and how many may go unanswered before the connection is dropped."""


class HostError(VmplanError):
    """A call to a host did not succeed."""


class Unreachable(HostError):
    """No answer came. What was asked may yet be done."""


class Refused(HostError):
    """The daemon answered with an error."""


class Link:
    def __init__(self, settings: HostSettings, timeout: float) -> None:
        self.id = settings.id
        self.settings = settings
        self.last: Look | None = None
        self.trouble: str | None = None
        """Why the latest look failed, if it did."""
        self.started: dict[str, tuple[str, float]] = {}
        """By name, each domain sent here that no look has accounted for: its UUID, and when the
        call returned. That is infinity while the call is open."""
        self._timeout = timeout
        self._questions: dict[asyncio.Future[Any], float] = {}
        self._connection: Any = None
        self._connecting = threading.Lock()

    def silence(self) -> float:
        """For how long the oldest open question has waited."""
        now = asyncio.get_running_loop().time()
        return now - next(iter(self._questions.values()), now)

    async def ask(self, call: Callable[..., T], *arguments: object) -> T:
        """A quick call, within the timeout. Nobody learns what became of one that is late."""
        if self.silence() < self._timeout:
            answer = self.send(call, *arguments)
            self._questions[answer] = asyncio.get_running_loop().time()
            answer.add_done_callback(self._questions.pop)
            await asyncio.wait([answer], timeout=self._timeout)
            if answer.done():
                return answer.result()
        raise Unreachable(f"{self.id}: no answer in {self._timeout:g}s")

    def send(self, call: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """A call that takes as long as it takes."""
        return detached(functools.partial(self._call, call, arguments))

    async def look(self) -> None:
        try:
            self.last = await self.ask(calls.look, asyncio.get_running_loop().time())
        except HostError as error:
            self.trouble = str(error)
        else:
            self.trouble = None
            began = self.last.began
            self.started = {name: sent for name, sent in self.started.items() if sent[1] >= began}

    def close(self) -> None:
        """The connection ends with the last call that uses it."""
        detached(functools.partial(setattr, self, "_connection", None))

    def _call(self, call: Callable[..., T], arguments: tuple[object, ...]) -> T:
        connection = None
        try:
            connection = self._connect()
            return call(connection, *arguments)
        except libvirt.libvirtError as error:
            why = values.remark(f"{self.id}: {error}")
        kind = Refused if connection is not None and connection.isAlive() else Unreachable
        # Raised out here and without the connection, so that its traceback holds nothing of
        # libvirt's for the event loop's thread to drop.
        del connection
        raise kind(why)

    def _connect(self) -> Any:
        with self._connecting:
            if self._connection is None or not self._connection.isAlive():
                self._connection = None
                connection = libvirt.open(self.settings.uri)
                try:
                    connection.setKeepAlive(*_KEEPALIVE)
                except libvirt.libvirtError as error:
                    if error.get_error_code() != libvirt.VIR_ERR_NO_SUPPORT:
                        raise
                self._connection = connection
            return self._connection


@functools.cache
def prepare_library() -> None:
    """Once in a process: libvirt's own event loop, which sends pings and notices a hang-up."""

    def turn() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    libvirt.registerErrorHandler(lambda *_: None, None)  # It would print each error as well.
    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=turn, name="vmplan libvirt events", daemon=True).start()
