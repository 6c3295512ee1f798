"""The folder through which oned hands over its candidate lists.

`vm.deploy` and `vm.migrate` check neither a user's ACLs nor a VM's requirements; only oned's call
to its scheduler driver does. Our `place` stores that call and answers with an empty plan. It is
plain shell and waits for nobody, because oned can deadlock while it writes to a slow driver.

Each request lists every VM that wants a host, so only the latest is kept.
"""

import os
import shlex
import time
from collections.abc import Mapping
from pathlib import Path

import anyio

from vmplan import values
from vmplan.drivers.opennebula.model.request import Request, decoded, read_request
from vmplan.errors import InputError

MAX_AGE = 180.0
"""For how long a request is believed. oned repeats it every 60 s as shipped, but falls silent when
no VM matches any more, so only age can show that a permission was taken away."""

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


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.fault = ""
        """Why the latest request cannot be had."""
        self._request = Request()
        self._stamp: tuple[int, int] | None = None
        self._written = 0.0
        self._reading = anyio.Lock()

    async def latest(self) -> Request | None:
        """The same object until oned sends another. None if there is none to believe."""
        async with self._reading:
            try:
                with (self.folder / "request").open("rb") as file:
                    facts = os.fstat(file.fileno())
                    if (stamp := (facts.st_ino, facts.st_mtime_ns)) != self._stamp:
                        self._written = 0
                        try:
                            self._request = await anyio.to_thread.run_sync(
                                lambda: read_request(decoded(file))
                            )
                            self._written, self.fault = facts.st_mtime, ""
                        except InputError as error:
                            self.fault = f"oned's request in {self.folder}: {error}"
                        self._stamp = stamp
            except OSError as error:
                self._stamp, self._written = None, 0
                unused = isinstance(error, FileNotFoundError) and os.path.isdir(self.folder)
                self.fault = "" if unused else f"cannot read {self.folder}: {error.strerror}"
        return self._request if abs(time.time() - self._written) <= MAX_AGE else None

    def tell(self, messages: Mapping[str, str]) -> None:
        """Leave what the next `place` makes each VM's SCHED_MESSAGE. Raises `OSError`."""
        target, draft = self.folder / "messages", self.folder / "messages.new"
        if not messages:
            target.unlink(missing_ok=True)
            return
        lines = (f"ERROR: {vm} {values.remark(text)}\n" for vm, text in messages.items())
        draft.write_text("".join(lines), encoding="ascii", errors="replace")
        draft.replace(target)
