"""Calls to oned over XML-RPC. Each ends within the timeout, and a failure says what it left.

The credentials are read for every call, so they can be replaced while the service runs, and they
are kept nowhere else: no message or `repr` holds them.
"""

import asyncio
import os
import re
import ssl
import xmlrpc.client
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element

import anyio

from vmplan import values
from vmplan.drivers.opennebula.model.pool import RecordPool, read_pool, read_record
from vmplan.errors import InputError, VmplanError
from vmplan.formats import xml

R = TypeVar("R")

MAX_ANSWER = 128 * 2**20
MISSING = 1024
"""oned's code for an object that does not exist."""

FORBIDDEN = 512
"""Its code for a quota that is used up, a lock, and a missing right."""

_UNAUTHENTICATED = 256
_ACTION = 2048
"""The code of a wrong state, a lack of room and an unfit template: only the text tells which."""
_PASSING_TEXTS = re.compile(
    "does not fit in|Cannot get IP/MAC lease|VNC port|Host is offline|not available for state"
)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_WITHOUT_CONTROLS = bytes.maketrans(_CONTROLS, b"?" * len(_CONTROLS))
"""XML allows none of these, so one in a single record would spoil the whole answer."""
_MOST_CONNECTIONS = 8
"""oned serves 15 at once as shipped, and its users need some."""
_MAX_CREDENTIALS = 2**16
_SMALL = 2**16
"""An answer of this size is parsed sooner than a thread is found for it."""


class NotServed(VmplanError):
    """oned could not be reached, or did not let us in. The call had no effect."""


class NoAnswer(VmplanError):
    """The call went out, and nothing readable came back. It may yet take effect."""


class Unreadable(NoAnswer):
    """oned answered, but too much, or with something that cannot be read."""


class Refused(VmplanError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code

    @property
    def passing(self) -> bool:
        """Whether the same call may succeed later, with nothing changed in the VM's template.

        That goes for a quota, a lock, a right, an election and a disabled zone, which have codes
        other than that of a refused action. A negative code is an XML-RPC fault.
        """
        if self.code == _ACTION:
            return _PASSING_TEXTS.search(str(self)) is not None
        return self.code >= 0


class Oned:
    def __init__(self, endpoint: str, auth: Path, timeout: float) -> None:
        # The URL is not quoted in these messages, because a password may be in it.
        try:
            url = urlsplit(endpoint)
            port = url.port
        except ValueError:
            url, port = urlsplit(""), None
        plain = endpoint.isascii() and endpoint.isprintable() and " " not in endpoint
        if url.scheme not in ("http", "https") or not url.hostname or not plain:
            raise InputError("it must be a URL such as http://localhost:2633/RPC2")
        if "@" in url.netloc or url.query:
            raise InputError("it must hold no credentials and no query; use the file in `auth`")
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._address = url.hostname, port or (443 if self._tls else 80)
        # With HTTP/1.0 an answer is never chunked, and ends when the connection does.
        self._head = (
            f"POST {url.path or '/RPC2'} HTTP/1.0\r\nHost: {url.netloc}\r\n"
            "User-Agent: vmplan\r\nContent-Type: text/xml\r\n"
        )
        self._name = f"oned at {url.netloc}"
        self._auth = auth
        self._turns = asyncio.Semaphore(_MOST_CONNECTIONS)
        self.timeout = timeout

    async def call(self, method: str, *arguments: int | str) -> str:
        """The value that `one.METHOD` answers, as text."""
        session = self._session()
        body = xmlrpc.client.dumps((session, *arguments), f"one.{method}").encode()
        try:
            pieces = await self._post(method, body)
            if sum(map(len, pieces)) <= _SMALL:
                succeeded, text, code = _read_answer(pieces)
            else:
                succeeded, text, code = await anyio.to_thread.run_sync(_read_answer, pieces)
        except InputError as error:
            why = _blanked(str(error), session)
            raise self._unreadable(method, why) from None
        if succeeded:
            return text
        if code == _UNAUTHENTICATED:
            raise NotServed(f"{self._name} does not accept the credentials in {self._auth}")
        raise Refused(_blanked(text, session), code)

    async def document(self, root: str, method: str, *arguments: int | str) -> Element:
        """The one record that `one.METHOD` answers."""
        return await self._read(lambda text: read_record(text, root), method, *arguments)

    async def pool(
        self,
        root: str,
        kind: str,
        read: Callable[[Element], R],
        method: str,
        *arguments: int | str,
    ) -> RecordPool[R]:
        """The records that `one.METHOD` answers, each read or set aside by itself."""
        return await self._read(lambda text: read_pool(text, root, kind, read), method, *arguments)

    async def _read(self, read: Callable[[str], R], method: str, *arguments: int | str) -> R:
        text = await self.call(method, *arguments)
        try:
            return read(text) if len(text) <= _SMALL else await anyio.to_thread.run_sync(read, text)
        except InputError as error:
            raise self._unreadable(method, str(error)) from None

    def _unreadable(self, method: str, why: str) -> Unreadable:
        return Unreadable(f"{self._name}: the answer to {method} is unreadable: {why}")

    def _session(self) -> str:
        try:
            with self._auth.open("rb") as file:
                lines = file.read(_MAX_CREDENTIALS).decode("utf-8-sig").strip().splitlines()
        except OSError as error:
            raise NotServed(f"cannot read the credentials in {self._auth}: {_why(error)}") from None
        except UnicodeError:
            lines = []
        if not lines or ":" not in lines[0] or not lines[0].isprintable():
            raise NotServed(f"{self._auth} must hold one line of UTF-8, USER:PASSWORD")
        return lines[0].strip()

    async def _post(self, method: str, body: bytes) -> list[bytes]:
        writer = None
        try:
            async with asyncio.timeout(self.timeout), self._turns:
                reader, writer = await asyncio.open_connection(*self._address, ssl=self._tls)
                writer.write(f"{self._head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                return await _read_body(reader)
        except (OSError, EOFError, UnicodeError, asyncio.LimitOverrunError) as error:
            why = f"nothing in {self.timeout:g}s" if type(error) is TimeoutError else _why(error)
            if writer is None:
                raise NotServed(f"cannot reach {self._name}: {why}") from None
            raise NoAnswer(f"{self._name} did not answer {method}: {why}") from None
        finally:
            if writer is not None:
                writer.transport.abort()


async def _read_body(reader: asyncio.StreamReader) -> list[bytes]:
    status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode("latin-1")
    if status.split()[1:2] != ["200"]:
        raise ConnectionError(f"the reply begins {values.shown(status)}")
    pieces, size = [], 0
    while piece := await reader.read(xml.PIECE):
        pieces.append(piece)
        if (size := size + len(piece)) > MAX_ANSWER:
            raise InputError(f"it is larger than the limit of {MAX_ANSWER // 2**20} MiB")
    return pieces


def _read_answer(pieces: list[bytes]) -> tuple[bool, str, int]:
    """Whether the call succeeded; its value, or else why not; and oned's code or the fault's."""
    legal = (piece.translate(_WITHOUT_CONTROLS) for piece in pieces)
    answer = xml.document(legal, "methodResponse", limit=MAX_ANSWER)
    fault = {xml.text(m, "name"): m for m in answer.iterfind("fault/value/struct/member")}
    if fault.keys() >= {"faultCode", "faultString"}:
        code = xml.integer(fault["faultCode"], "value/*")
        return False, "".join(fault["faultString"].itertext()).replace("faultString", "", 1), code
    cells = answer.findall("params/param/value/array/data/value")
    if len(cells) < 3:
        raise InputError("it is not OpenNebula's list of a result, a value and a code")
    succeeded = xml.integer(cells[0], "boolean") == 1
    return succeeded, "".join(cells[1].itertext()), xml.integer(cells[2], "*")


def _blanked(text: str, session: str) -> str:
    """What a server says may repeat what it was sent."""
    return values.remark(text.replace(session.partition(":")[2] or session, "***"))


def _why(error: Exception) -> str:
    if type(error) is ConnectionError:
        return str(error)
    if isinstance(error, EOFError):
        return "it closed the connection"
    if (
        isinstance(error, OSError)
        and not isinstance(error, ssl.SSLError)
        and (error.errno or 0) > 0
    ):
        return os.strerror(error.errno or 0).lower()
    return values.fault(error)
