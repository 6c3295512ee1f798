"""The connection to one libvirt host, and the result of its latest poll.

No call blocks the event loop, and hosts share no thread or lock. A host with an overdue query gets
no more queries until that one returns, so a hung host ties up a bounded number of threads.

A slow call gets a connection of its own. In libvirt 9.0, a call that shares a connection with an
open one is often not sent until the next keepalive, five seconds later.
"""

import asyncio
import contextlib
import functools
import math
import threading
import uuid
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple, TypeVar

import attrs
import libvirt

from vmplan import values
from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.error_codes import ignoring
from vmplan.drivers.libvirt.messages import cause_first
from vmplan.drivers.libvirt.observation import HostInfo, Identity
from vmplan.drivers.libvirt.settings import HostSettings
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import VmplanError

T = TypeVar("T")

_KEEPALIVE = 5, 6
"""Seconds between pings, and how many may go unanswered before the connection is dropped."""
_BAD_XML = libvirt.VIR_ERR_XML_ERROR, libvirt.VIR_ERR_XML_DETAIL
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
_PERMANENT = (
    libvirt.VIR_ERR_ARGUMENT_UNSUPPORTED,
    libvirt.VIR_ERR_CONFIG_UNSUPPORTED,
    libvirt.VIR_ERR_CPU_INCOMPATIBLE,
    libvirt.VIR_ERR_NO_NETWORK,
    libvirt.VIR_ERR_NO_STORAGE_POOL,
    libvirt.VIR_ERR_NO_SUPPORT,
    libvirt.VIR_ERR_OPERATION_UNSUPPORTED,
)
_POOL_REFRESH = 60.0
"""Seconds between refreshes of a pool, unless a new location or an action needs one sooner."""


class HostError(VmplanError):
    """A call to a host did not succeed."""


class Unreachable(HostError):
    """The host did not answer. The call may still take effect."""


class Refused(HostError):
    """The daemon answered with an error."""


class Invalid(Refused):
    """The daemon rejected a definition, as every other host would."""


class PermanentRefusal(Refused):
    """The same call would be refused again."""


class Unsafe(PermanentRefusal):
    """The source would refuse this migration to any host."""


class StartCall(NamedTuple):
    """A call that starts a domain on a host, or migrates one to it."""

    uuid: str
    returned_at: float = math.inf
    """Infinity while the call is open."""


class HostClient:
    def __init__(self, settings: HostSettings, timeout: float) -> None:
        prepare_library()
        self.id = settings.id
        self.settings = settings
        self.last: HostInfo | None = None
        self.poll_error: str | None = None
        """Why the latest poll failed, if it did."""
        self.identity: Identity | None = None
        """What `identify` last found."""
        self.check_alias: Callable[[HostClient], Awaitable[None]] | None = None
        """Raises `Unreachable` if the daemon that the connection reaches is another entry's."""
        self.started: dict[str, StartCall] = {}
        """By domain name, the starts that no later poll has covered yet."""
        self.wanted: Collection[str] = ()
        """The volume locations that each poll checks."""
        self.changed = asyncio.Event()
        """Set when libvirt sends an event for a domain. Not every change has an event."""
        self.rebooted: set[str] = set()
        """The domains whose reboot libvirt has announced. Only an event shows a reboot."""
        self._loop = asyncio.get_running_loop()
        self._callbacks: list[int] = []
        self.timeout = timeout
        self._queries: dict[asyncio.Future[Any], float] = {}
        self._connection: Any = None
        self.connection_id = ""
        """It changes with each new connection. Events between two connections are lost."""
        self._refreshed_at = -math.inf
        self._connecting = threading.Lock()

    def oldest_wait(self) -> float:
        """Seconds that the oldest open query has been waiting."""
        now = self._loop.time()
        return now - next(iter(self._queries.values()), now)

    async def query(self, call: Callable[..., T], *arguments: object) -> T:
        """Make a quick call, within the timeout. A late result is discarded."""
        if self.check_alias and self.identity:
            await self.check_alias(self)
        answer = await self._ask(call, *arguments)
        if self.check_alias:  # The call may have connected anew.
            await self.check_alias(self)
        return answer

    async def identify(self) -> Identity:
        self.identity = await self._ask(reading.identity)
        return self.identity

    async def reconnect(self) -> None:
        """Have the next call connect anew."""

        def drop(_: object) -> None:
            with self._connecting:
                self._disconnect()

        await self._ask(drop)

    async def _ask(self, call: Callable[..., T], *arguments: object) -> T:
        if self.oldest_wait() < self.timeout:
            answer = self.send(call, *arguments)
            self._queries[answer] = self._loop.time()
            answer.add_done_callback(self._queries.pop)
            await asyncio.wait([answer], timeout=self.timeout)
            if answer.done():
                return answer.result()
        raise Unreachable(f"{self.id}: no answer in {self.timeout:g}s")

    def send(self, call: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """StartCall a call that has no timeout."""
        return run_in_thread(self.call, call, *arguments)

    async def answers(self) -> bool:
        """Whether the daemon takes a new connection. The usual one may hang from an old fault."""

        def connect() -> bool:
            try:
                libvirt.open(self.settings.uri).close()
            except libvirt.libvirtError:
                return False
            return True

        answer = run_in_thread(connect)
        await asyncio.wait([answer], timeout=self.timeout)
        return answer.done() and answer.result()

    async def poll(self) -> None:
        recent = {at for at, volume in self.last.volumes.items() if volume} if self.last else set()
        if self._loop.time() - self._refreshed_at > _POOL_REFRESH:
            self._refreshed_at, recent = self._loop.time(), set()
        try:
            self.last = await self._fetch(None, self.wanted, recent)
        except HostError as error:
            self.poll_error = str(error)
        else:
            self.poll_error = None
            began = self.last.began
            self.rebooted.intersection_update({*self.last.domains, *self.started})
            self.started = {vm: s for vm, s in self.started.items() if s.returned_at >= began}

    async def refresh(
        self, name: str, wanted: Collection[str] = (), *, all_domains: bool = False
    ) -> HostInfo:
        """The last poll with fresh data for the `wanted` volumes, and for one domain or all."""
        last = None if all_domains else self.last
        info = await self._fetch(name if last else None, wanted, ())
        others = {k: v for k, v in last.domains.items() if k != name} if last else {}
        return attrs.evolve(info, domains={**others, **info.domains})

    async def _fetch(
        self, only: str | None, wanted: Collection[str], recent: Collection[str]
    ) -> HostInfo:
        began = self._loop.time()
        info = await self.query(reading.host_info, self.settings, began, only, wanted, recent)
        return attrs.evolve(info, connection=self.connection_id)

    def close(self) -> None:
        """Drop the connection. It closes once the last call that uses it has returned."""
        run_in_thread(self._disconnect)

    def call(self, call: Callable[..., T], *arguments: object) -> T:
        """Make a call, connecting first if need be. It blocks, so must run on a thread."""
        connection = None
        try:
            connection = self._connect()
            if call in calls.SLOW:
                connection = self._extra_connection(connection)
            return call(connection, *arguments)
        except libvirt.libvirtError as error:
            why = values.remark(f"{self.id}: {cause_first(str(error))}")
            refusal = _error_type(error.get_error_code(), error.get_error_domain())
        kind = refusal if connection is not None and connection.isAlive() else Unreachable
        # Raise outside the handler and without the connection, so that the traceback holds no
        # libvirt object. Freeing one would block the event loop.
        del connection
        raise kind(why)

    def _connect(self) -> Any:
        with self._connecting:
            if self._connection is None or not self._connection.isAlive():
                self._disconnect()
                connection = self._open()
                self._connection, self.connection_id = connection, uuid.uuid4().hex
                handlers = dict.fromkeys(_EVENTS, self._on_event)
                handlers[libvirt.VIR_DOMAIN_EVENT_ID_REBOOT] = self._on_reboot
                for event, handler in handlers.items():
                    with contextlib.suppress(libvirt.libvirtError):  # Polling is the fallback.
                        callback = connection.domainEventRegisterAny(None, event, handler, None)
                        self._callbacks.append(callback)
            return self._connection

    def _extra_connection(self, first: Any) -> Any:
        """A new connection to the same daemon, or else the first. It closes when it is dropped."""
        if first.getType() == "TEST":  # Each connection to libvirt's mock is another host.
            return first
        second = self._open()
        return second if reading.host_uuid(second) == reading.host_uuid(first) else first

    def _open(self) -> Any:
        connection = libvirt.open(self.settings.uri)
        with ignoring(libvirt.VIR_ERR_NO_SUPPORT):
            connection.setKeepAlive(*_KEEPALIVE)
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:  # Each holds the connection open.
            with contextlib.suppress(libvirt.libvirtError):
                connection.domainEventDeregisterAny(callback)

    def _on_event(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.changed.set)

    def _on_reboot(self, *arguments: Any) -> None:
        _, domain, _ = arguments
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.rebooted.add, domain.name())


def _error_type(code: int, origin: int) -> type[Refused]:
    if code in _BAD_XML or origin == libvirt.VIR_FROM_DOMAIN:  # That is the XML parser.
        return Invalid
    if code == libvirt.VIR_ERR_MIGRATE_UNSAFE:
        return Unsafe
    return PermanentRefusal if code in _PERMANENT else Refused


@functools.cache
def prepare_library() -> None:
    """StartCall libvirt's event loop, once per process. It sends pings and detects hang-ups."""

    def run_events() -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    libvirt.registerErrorHandler(lambda *_: None, None)  # The default prints every error.
    libvirt.virEventRegisterDefaultImpl()
    threading.Thread(target=run_events, name="vmplan libvirt events", daemon=True).start()
