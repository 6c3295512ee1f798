"""Disk space that our own deploys and migrations took, and that oned's figures may not show yet.

oned monitors a datastore only every few minutes, and does not say when it did. So a charge counts
while its action runs, and then until the free figure has fallen by as much, or has changed at all
between two later requests, or a whole monitoring period has passed.

The charges are kept in a file, so that a restart does not promise the same space again.
"""

import contextlib
import json
import logging
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import attrs

from vmplan.drivers.opennebula.model.storage import DiskUse, StorageTracker
from vmplan.errors import InputError
from vmplan.formats.structure import structure

log = logging.getLogger("vmplan")

SHARED_LAG, LOCAL_LAG = 360.0, 660.0
"""A minute more than oned's MONITORING_INTERVAL_DATASTORE and monitord's SYSTEM_HOST as shipped."""
_LONGEST_ACTION = 6 * 3600.0
"""Ends the charge of an action whose outcome we never learn."""


@attrs.define
class _Charge:
    vm: int
    datastore: int
    host: int | None
    size: float
    left: float
    """What we expected to be free after it."""
    until: float
    ended: bool = False
    figure: float | None = None
    """What was free by the first request after its action ended."""

    @property
    def use(self) -> DiskUse:
        return DiskUse(self.datastore, self.host, self.size)

    def end(self) -> None:
        self.ended = True
        self.until = time.time() + (SHARED_LAG if self.host is None else LOCAL_LAG)

    def shows_in(self, free: float) -> bool:
        return self.ended and (free <= self.left or self.figure not in (None, free))


class Charges:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._charges: list[_Charge] = []
        self._loaded = self._unsaved = False

    def add(self, vm: int, uses: Iterable[DiskUse], storage: StorageTracker) -> None:
        """Note what a VM has just taken from `storage`."""
        until = time.time() + _LONGEST_ACTION
        for use in uses:
            self._charges.append(_Charge(vm, *use, storage.free(use) or 0, until))
            self._unsaved = True

    def settle(self, vm: int, *, written: bool) -> None:
        """Its action has ended. `written` says whether its disks may have been made."""
        for charge in [c for c in self._charges if c.vm == vm and not c.ended]:
            if written:
                charge.end()
            else:
                self._charges.remove(charge)
            self._unsaved = True

    def review(self, storage: StorageTracker) -> None:
        """Drop the charges that a new request's figures cover. Nothing is taken from it yet."""
        if not self._loaded:
            self._load()
        now, kept = time.time(), []
        for charge in self._charges:
            free = storage.free(charge.use)
            if charge.until <= now or (free is not None and charge.shows_in(free)):
                self._unsaved = True
                continue
            if charge.ended and free is not None:
                charge.figure = free
            kept.append(charge)
        self._charges = kept

    def spend(self, storage: StorageTracker, counted: Collection[tuple[int, DiskUse]]) -> None:
        """Take every charge from `storage`, but for those that it has `counted`, by VM."""
        for charge in self._charges:
            if (charge.vm, charge.use) not in counted:
                storage.spend(charge.use)

    def save(self) -> None:
        if not self._unsaved:
            return
        self._unsaved, draft = False, self._path.with_suffix(".new")
        try:
            draft.write_text(json.dumps([attrs.asdict(c) for c in self._charges]), "ascii")
            draft.replace(self._path)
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
            if not charge.ended:  # It was in flight when the last run stopped.
                charge.end()
