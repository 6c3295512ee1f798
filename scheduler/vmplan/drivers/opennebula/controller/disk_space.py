"""Disk space that vmplan's deploys and migrations took, and that oned may not report yet.

oned monitors a datastore only every few minutes, and does not say when. So a charge counts while
its action runs, and afterwards until one of these happens: the reported free space falls by as
much, it changes at all between two later requests, or a whole monitoring period passes.

The charges are saved in a file, so that a restart does not hand out the same space twice.
"""

import contextlib
import json
import logging
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import attrs

from vmplan.drivers.files import replace_file
from vmplan.drivers.opennebula.model.storage import DiskUse, StorageTracker
from vmplan.errors import InputError
from vmplan.formats.structure import structure

log = logging.getLogger("vmplan")

SHARED_LAG, LOCAL_LAG = 360.0, 660.0
"""Seconds that a charge outlasts its action: a minute more than the default monitoring period.

Those periods are MONITORING_INTERVAL_DATASTORE and monitord's SYSTEM_HOST."""
_LONGEST_ACTION = 6 * 3600.0
"""Expires the charge of an action whose outcome never becomes known."""


@attrs.define
class _Charge:
    vm: int
    datastore: int
    host: int | None
    size: float
    left: float
    """The free space that was expected after this charge."""
    until: float
    ended: bool = False
    figure: float | None = None
    """The free space in the first request after the action ended."""

    @property
    def use(self) -> DiskUse:
        return DiskUse(self.datastore, self.host, self.size)

    def end(self) -> None:
        self.ended = True
        self.until = time.time() + (SHARED_LAG if self.host is None else LOCAL_LAG)

    def reflected_in(self, free: float) -> bool:
        return self.ended and (free <= self.left or self.figure not in (None, free))


class DiskCharges:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._charges: list[_Charge] = []
        self._loaded = self._unsaved = False

    def add(self, vm: int, uses: Iterable[DiskUse], storage: StorageTracker) -> None:
        """Record the space that a VM has just claimed from `storage`."""
        until = time.time() + _LONGEST_ACTION
        for use in uses:
            self._charges.append(_Charge(vm, *use, storage.free(use) or 0, until))
            self._unsaved = True

    def settle(self, vm: int, *, written: bool) -> None:
        """Note that a VM's action ended. `written` says whether its disks may have been created."""
        for charge in [c for c in self._charges if c.vm == vm and not c.ended]:
            if written:
                charge.end()
            else:
                self._charges.remove(charge)
            self._unsaved = True

    def review(self, storage: StorageTracker) -> None:
        """Drop the charges that a new request reflects. `storage` must have no claims yet."""
        if not self._loaded:
            self._load()
        now, kept = time.time(), []
        for charge in self._charges:
            free = storage.free(charge.use)
            if charge.until <= now or (free is not None and charge.reflected_in(free)):
                self._unsaved = True
                continue
            if charge.ended and free is not None:
                charge.figure = free
            kept.append(charge)
        self._charges = kept

    def spend(self, storage: StorageTracker, counted: Collection[tuple[int, DiskUse]]) -> None:
        """Subtract every charge from `storage`, except the (VM, use) pairs in `counted`."""
        for charge in self._charges:
            if (charge.vm, charge.use) not in counted:
                storage.spend(charge.use)

    def save(self) -> None:
        if not self._unsaved:
            return
        self._unsaved = False
        try:
            replace_file(self._path, json.dumps([attrs.asdict(c) for c in self._charges]).encode())
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)

    def _load(self) -> None:
        self._loaded = True
        try:
            with contextlib.suppress(FileNotFoundError):
                self._charges = structure(json.loads(self._path.read_bytes()), list[_Charge])
        except (OSError, ValueError, RecursionError, InputError) as error:
            log.warning("%s is ignored: %s", self._path, error)
        for charge in self._charges:
            if not charge.ended:  # Its action was in flight when the last process stopped.
                charge.end()
