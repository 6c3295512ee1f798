"""The connection to one host, and what was last seen over it.

No call blocks the event loop, and hosts share no thread or lock. A host with a question that is
overdue is asked no more until that returns, so a hung one holds a bounded number of threads.
"""

import asyncio
import contextlib
import functools
import math
import threading
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import attrs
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
_BAD_XML = libvirt.VIR_ERR_XML_ERROR, libvirt.VIR_ERR_XML_DETAIL
_PARSER = libvirt.VIR_FROM_DOMAIN
_EVENTS = (
    libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
    libvirt.VIR_DOMAIN_EVENT_ID_METADATA_CHANGE,
    libvirt.VIR_DOMAIN_EVENT_ID_TUNABLE,
    libvirt.VIR_DOMAIN_EVENT_ID_DISK_CHANGE,
    libvirt.VIR_DOMAIN_EVENT_ID_TRAY_CHANGE,
    libvirt.VIR_DOMAIN_EVENT_ID_BLOCK_JOB_2,
)
_LASTING = (
    libvirt.VIR_ERR_ARGUMENT_UNSUPPORTED,
    libvirt.VIR_ERR_CONFIG_UNSUPPORTED,
    libvirt.VIR_ERR_CPU_INCOMPATIBLE,
    libvirt.VIR_ERR_NO_NETWORK,
    libvirt.VIR_ERR_NO_STORAGE_POOL,
    libvirt.VIR_ERR_NO_SUPPORT,
    libvirt.VIR_ERR_OPERATION_UNSUPPORTED,
)
_REFRESH = 60.0
"""Seconds between two refreshes of a pool, unless a new location or an action calls for one."""


class HostError(VmplanError):
    """A call to a host did not succeed."""


class Unreachable(HostError):
    """No answer came. What was asked may yet be done."""


class Refused(HostError):
    """The daemon answered with an error."""


class Invalid(Refused):
    """The daemon found fault with a definition, as any other would."""


class Lasting(Refused):
    """The same call would be refused again."""


class Unsafe(Lasting):
    """The source would refuse this migration to any host."""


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
        self.wanted: Collection[str] = ()
        """The locations that each look asks about."""
        self.stirred = asyncio.Event()
        """Set when the host tells of a change to a domain. Not every change is told."""
        self._loop = asyncio.get_running_loop()
        self._callbacks: list[int] = []
        self._timeout = timeout
        self._questions: dict[asyncio.Future[Any], float] = {}
        self._connection: Any = None
        self._connection_id = ""
        self._refreshed_at = -math.inf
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
        recent = {at for at, volume in self.last.volumes.items() if volume} if self.last else set()
        if self._loop.time() - self._refreshed_at > _REFRESH:
            self._refreshed_at, recent = self._loop.time(), set()
        try:
            self.last = await self._look(None, self.wanted, recent)
        except HostError as error:
            self.trouble = str(error)
        else:
            self.trouble = None
            began = self.last.began
            self.started = {name: sent for name, sent in self.started.items() if sent[1] >= began}

    async def look_again(
        self, name: str, wanted: Collection[str] = (), *, at_all: bool = False
    ) -> Look:
        """The last look, brought up to date on some locations, and on one domain or on all."""
        last = None if at_all else self.last
        look = await self._look(name if last else None, wanted, ())
        others = {k: v for k, v in last.domains.items() if k != name} if last else {}
        return attrs.evolve(look, domains={**others, **look.domains})

    async def _look(
        self, only: str | None, wanted: Collection[str], recent: Collection[str]
    ) -> Look:
        look = await self.ask(calls.look, self._loop.time(), only, wanted, recent)
        return attrs.evolve(look, connection=self._connection_id)

    def close(self) -> None:
        """The connection ends with the last call that uses it."""
        detached(self._disconnect)

    def _call(self, call: Callable[..., T], arguments: tuple[object, ...]) -> T:
        connection = None
        try:
            connection = self._connect()
            return call(connection, *arguments)
        except libvirt.libvirtError as error:
            why = values.remark(f"{self.id}: {error}")
            refusal = _refusal(error.get_error_code(), error.get_error_domain())
        kind = refusal if connection is not None and connection.isAlive() else Unreachable
        # Raised out here and without the connection, so that its traceback holds nothing of
        # libvirt's for the event loop's thread to drop.
        del connection
        raise kind(why)

    def _connect(self) -> Any:
        with self._connecting:
            if self._connection is None or not self._connection.isAlive():
                self._disconnect()
                connection = libvirt.open(self.settings.uri)
                try:
                    connection.setKeepAlive(*_KEEPALIVE)
                except libvirt.libvirtError as error:
                    if error.get_error_code() != libvirt.VIR_ERR_NO_SUPPORT:
                        raise
                self._connection, self._connection_id = connection, uuid.uuid4().hex
                for event in _EVENTS:
                    with contextlib.suppress(libvirt.libvirtError):  # A look finds it anyway.
                        callback = connection.domainEventRegisterAny(None, event, self._stir, None)
                        self._callbacks.append(callback)
            return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:  # Each holds the connection open.
            with contextlib.suppress(libvirt.libvirtError):
                connection.domainEventDeregisterAny(callback)

    def _stir(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.stirred.set)


def _refusal(code: int, origin: int) -> type[Refused]:
    if code in _BAD_XML or origin == _PARSER:
        return Invalid
    if code == libvirt.VIR_ERR_MIGRATE_UNSAFE:
        return Unsafe
    return Lasting if code in _LASTING else Refused


def last_looks(links: Mapping[str, Link]) -> dict[str, Look]:
    return {host: link.last for host, link in links.items() if link.last}


@functools.cache
def prepare_library() -> None:
    """Once in a process: libvirt's own event loop, which sends pings and notices a hang-up."""

    def turn() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    libvirt.registerErrorHandler(lambda *_: None, None)  # It would print each error as well.
    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=turn, name="vmplan libvirt events", daemon=True).start()
