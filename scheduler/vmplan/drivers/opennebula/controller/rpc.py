"""An XML-RPC client for oned. Every call has a timeout, and errors say if it may have had effect.

The credentials are read anew for each call, so they can be replaced while the service runs. They
are stored nowhere else, and appear in no message or `repr`.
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

import anyio

from vmplan import values
from vmplan.errors import InputError, VmplanError
from vmplan.formats import xml

R = TypeVar("R")

MAX_ANSWER = 128 * 2**20

_UNAUTHENTICATED = 256
_ACTION = 2048
"""oned's one code for a wrong state, too little capacity and a bad template. The text differs."""
_TRANSIENT_TEXTS = re.compile(
    "does not fit in|Cannot get IP/MAC lease|VNC port|Host is offline|not available for state"
)
_CONTROLS = bytes(set(range(32)) - set(b"\t\n\r"))
_WITHOUT_CONTROLS = bytes.maketrans(_CONTROLS, b"?" * len(_CONTROLS))
"""XML forbids control characters, so one in any record would invalidate the whole answer."""
_MAX_CONNECTIONS = 8
"""By default oned serves 15 connections at once, and its users need some of them."""
_MAX_CREDENTIALS = 2**16
_SMALL = 2**16
"""Answers up to this size are parsed inline, which is faster than handing them to a thread."""


class NotServed(VmplanError):
    """oned could not be reached, or rejected the credentials. The call had no effect."""


class NoAnswer(VmplanError):
    """The call was sent, but no readable answer came back. The call may still take effect."""


class Unreadable(NoAnswer):
    """oned's answer was too large, or could not be parsed."""


class CallRefused(VmplanError):
    """oned answered with an error."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code
        self.forbidden = code == 512
        """A quota is exhausted, the object is locked, or a permission is missing."""
        self.missing = code == 1024
        """The object does not exist."""

    @property
    def transient(self) -> bool:
        """Whether the same call may succeed later without a change to the VM's template.

        Quotas, locks, permissions, leader elections and disabled zones are all transient, and have
        codes other than `_ACTION`. A negative code is an XML-RPC fault, which is permanent.
        """
        if self.code == _ACTION:
            return _TRANSIENT_TEXTS.search(str(self)) is not None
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
        self.endpoint = endpoint
        self._auth = auth
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self.timeout = timeout

    def take_settings(self, fresh: "Oned") -> None:
        """Use the settings of `fresh`. Calls in flight go on, and still count against the limit."""
        vars(self).update(vars(fresh), _slots=self._slots)

    async def call(self, method: str, *arguments: int | str) -> str:
        """Call `one.METHOD`, and return its value as text."""
        session = self._session()
        body = xmlrpc.client.dumps((session, *arguments), f"one.{method}").encode()
        try:
            pieces = await self._post(method, body)
            if sum(map(len, pieces)) <= _SMALL:
                succeeded, text, code = _read_answer(pieces)
            else:
                succeeded, text, code = await anyio.to_thread.run_sync(_read_answer, pieces)
        except InputError as error:
            raise self._unreadable(method, _blanked(str(error), session)) from None
        if succeeded:
            return text
        if code == _UNAUTHENTICATED:
            raise NotServed(f"{self._name} does not accept the credentials in {self._auth}")
        raise CallRefused(_blanked(text, session), code)

    async def read(self, read: Callable[[str], R], method: str, *arguments: int | str) -> R:
        """Call `one.METHOD`, and parse its value with `read`, which may raise `InputError`."""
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
            async with asyncio.timeout(self.timeout), self._slots:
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
    """Whether the call succeeded, its value or error text, and the error code."""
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
    """Remove the password from a server's message, which may quote the request."""
    return values.remark(text.replace(session.partition(":")[2] or session, "***"))


def _why(error: Exception) -> str:
    if type(error) is ConnectionError:
        return str(error)
    if isinstance(error, EOFError):
        return "it closed the connection"
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
        code = error.errno or 0
        if code > 0:
            return os.strerror(code).lower()
    return values.fault(error)
