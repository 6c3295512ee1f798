"""Tracks the stale disk copies that migrations with `copy_disks` leave on hosts.

libvirt cannot rename such a copy, and vmplan never deletes a disk. So the copies are listed in the
archive, which outlives their VM. No VM is deployed on a listed copy, and only the copy's own domain
may overwrite it.
"""

import asyncio
import json
from collections.abc import Mapping

import attrs

from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.images import Volume
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import InputError

_FILE = "old-copies.json"

Place = tuple[str, str]
"""A host, and a location on it."""


@attrs.frozen
class OldCopy:
    uuid: str
    """The UUID of the domain that the disk belongs to."""
    written: str = ""
    """The file's modification time when it was left behind, or empty if unknown."""
    lent: bool = False
    """Whether another domain has used the file since."""

    def untouched(self, volume: Volume) -> bool:
        return bool(self.written) and self.written == volume.written and not self.lent

    def replaced(self, volume: Volume | None) -> bool:
        """Whether the file has certainly been rewritten, such as by restoring a backup."""
        return bool(volume and self.written and volume.written not in ("", self.written))


class OldCopies:
    def __init__(self, archive: Archive) -> None:
        self.known: Mapping[Place, OldCopy] = {}
        """The list as last read from the archive."""
        self._archive = archive
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        await self.change({})

    async def change(self, changes: Mapping[Place, OldCopy | None]) -> None:
        """Update the list in the archive. A value of None removes an entry."""
        async with self._lock:
            self.known = await run_in_thread(self._change, changes)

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
