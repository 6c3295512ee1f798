"""The folder through which oned hands its candidate lists to vmplan.

`vm.deploy` and `vm.migrate` check neither a user's ACLs nor a VM's requirements. oned applies those
only when it builds a request for its scheduler driver. So a relay script, installed as `place`,
saves that request here and answers with an empty plan. The relay is plain shell and never waits,
because oned can deadlock while writing to a slow driver.

Each request lists every VM that needs a host, so only the latest is kept.
"""

import os
import shlex
import time
from pathlib import Path
from typing import IO

import anyio

from vmplan.drivers.opennebula.model.request import SchedulerRequest, decoded, read_request
from vmplan.errors import InputError

MAX_AGE = 180.0
"""Seconds for which a request is valid.

By default oned repeats its request every 60 s, but sends nothing once no VM has candidates. So only
a request's age can reveal that a permission was revoked.
"""

_PLACE = """\
# Hands oned's request to `vmplan run`, and plans nothing.
spool={spool}
if ! {{ new=$(mktemp "$spool/new.XXXXXX") && cat >"$new" && chmod 640 "$new" &&
    mv -f "$new" "$spool/request"; }}; then
    cat >/dev/null
    rm -f "$new"
    echo "ERROR: vmplan cannot write its request into $spool" >&2
    exit 1
fi
if mv -f "$spool/messages" "$spool/told" 2>/dev/null; then
    cat "$spool/told" >&2
fi
echo '<PLAN><ID>-1</ID></PLAN>'
"""


def place_script(spool: Path) -> str:
    return _PLACE.format(spool=shlex.quote(str(spool)))


class RequestSpool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.fault = ""
        """Why the latest request cannot be read."""
        self._request = SchedulerRequest()
        self._stamp: tuple[int, int] | None = None
        self._written = 0.0
        self._reading = anyio.Lock()

    async def latest(self) -> SchedulerRequest | None:
        """The latest request, unless missing or expired. The same object until oned sends more."""
        async with self._reading:
            try:
                with (self.folder / "request").open("rb") as file:
                    stat = os.fstat(file.fileno())
                    if (stamp := (stat.st_ino, stat.st_mtime_ns)) != self._stamp:
                        await self._read(file, stat.st_mtime)
                        self._stamp = stamp
            except OSError as error:
                self._stamp, self._written = None, 0
                unused = isinstance(error, FileNotFoundError) and os.path.isdir(self.folder)
                self.fault = "" if unused else f"cannot read {self.folder}: {error.strerror}"
        return self._request if abs(time.time() - self._written) <= MAX_AGE else None

    async def _read(self, file: IO[bytes], written: float) -> None:
        self._written = 0
        try:
            self._request = await anyio.to_thread.run_sync(lambda: read_request(decoded(file)))
            self._written, self.fault = written, ""
        except InputError as error:
            self.fault = f"oned's request in {self.folder}: {error}"
