"""The out-of-date copies of disks that `copy_disks` has left on hosts.

libvirt cannot rename one, and vmplan deletes none. So they are listed in the archive, which
outlasts their VM: nothing is deployed on one, and only its own domain may overwrite it.
"""

import asyncio
import json
from collections.abc import Mapping

import attrs

from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.images import Volume
from vmplan.drivers.threads import detached
from vmplan.errors import InputError

_FILE = "old-copies.json"

Place = tuple[str, str]
"""A host, and a location on it."""


@attrs.frozen
class OldCopy:
    uuid: str
    """That of its domain."""
    written: str = ""
    """When it was last written, as of the time that it was left; empty if that is not known."""
    lent: bool = False
    """Another domain has used it since."""

    def untouched(self, volume: Volume) -> bool:
        return bool(self.written) and self.written == volume.written and not self.lent

    def replaced(self, volume: Volume | None) -> bool:
        """Whether something else is certainly in its place, such as a restored backup."""
        return bool(volume and self.written and volume.written not in ("", self.written))


class OldCopies:
    def __init__(self, archive: Archive) -> None:
        self.known: Mapping[Place, OldCopy] = {}
        """As they were last read."""
        self._archive = archive
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        await self.change({})

    async def change(self, changes: Mapping[Place, OldCopy | None]) -> None:
        """None takes a place off the list."""
        async with self._lock:
            self.known = await detached(lambda: self._change(changes))

    def _change(self, changes: Mapping[Place, OldCopy | None]) -> dict[Place, OldCopy]:
        try:
            rows = json.loads(self._archive.read(_FILE) or "[]")
            before = {(row.pop("host"), row.pop("location")): OldCopy(**row) for row in rows}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{self._archive.folder / _FILE} is damaged") from None
        after = {place: copy for place, copy in {**before, **changes}.items() if copy}
        if after != before:
            rows = [{"host": h, "location": at, **attrs.asdict(c)} for (h, at), c in after.items()]
            self._archive.write(_FILE, json.dumps(rows, indent=1))
        return after
