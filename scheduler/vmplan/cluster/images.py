"""The hosts' image caches: what they hold, what they are downloading, and what they evict.

A *download* is a prefetch, or a deploy to a host that lacks its VM's image.
"""

from typing import NamedTuple

from vmplan.backoff import backoff
from vmplan.cluster.demand import Demand
from vmplan.cluster.host import cached_images
from vmplan.cluster.host_status import Hold
from vmplan.cluster.inventory import Inventory
from vmplan.plan.action import Action, Cause
from vmplan.plan.states import (
    APPLYING,
    CANCELLED,
    DONE,
    FINAL,
    LIVE,
    READY,
    UNSETTLED,
    WAITING,
    ActionRecord,
)

MAX_FETCHED = 64
"""How many downloaded images are remembered of a host that has no `max_images`."""
_IN_A_ROW = 3
"""After this many failed prefetches in a row, their image or their host is backed off."""
_FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 3600.0
_MAX_FAILURES = 10_000


ImageOnHost = tuple[str | None, str | None]
"""An image and a host. None means every image, or every host."""


class _Failures(NamedTuple):
    in_a_row: int = 0
    retry_at: float = 0


class Images:
    def __init__(self, inventory: Inventory) -> None:
        self.demand = Demand()
        self.prefetches: dict[str, dict[int, str]] = {}
        """The image of each open prefetch, by its host and then by its ID."""
        self.downloads: dict[int, str] = {}
        """The image of each live download, by action ID.

        An announced prefetch counts only once it is sent, or a deploy waits for it.
        """
        self._inventory = inventory
        self._failures: dict[ImageOnHost, _Failures] = {}
        self._deleting: dict[int, set[str]] = {}
        """What each prefetch in flight was told to delete, if this owner has sent it."""

    def has(self, host: str, image: str) -> bool:
        book = self._inventory.hosts[host]
        if image in book.status.fetched:
            return True
        return image in book.host.images and image not in book.status.evicted

    def prefetches_of(self, host: str, image: str) -> list[int]:
        return [i for i, other in self.prefetches.get(host, {}).items() if other == image]

    def may_fetch(self, host: str, image: str, now: float) -> bool:
        """Whether a host has room for an image, and no prefetch of it has failed lately."""
        failures = (self._failures.get(key, _Failures()) for key in _failure_keys(image, host))
        return all(each.retry_at <= now for each in failures) and self.has_room(host, image)

    def failing(self, now: float) -> list[ImageOnHost]:
        """The images and hosts whose prefetches are paused after failures."""
        return [key for key, failures in self._failures.items() if failures.retry_at > now]

    def has_room(self, host: str, image: str) -> bool:
        """Whether a host could hold an image beside those that it cannot evict."""
        book = self._inventory.hosts[host]
        most = book.host.max_images
        return most is None or len(book.images_in_use.keys() - {image}) < most

    def to_delete(self, host: str) -> tuple[str, ...]:
        """The images that a prefetch on this host tells the driver to delete."""
        book = self._inventory.hosts.get(host)
        if book is None:
            return ()
        return tuple(image for image in book.status.evicted if image not in book.images_in_use)

    def stale(self, prefetch: Action) -> str | None:
        """Why a prefetch must not be sent now, or None if it may be."""
        book = self._inventory.hosts[host := prefetch.host]
        if book.host.cluster != prefetch.cluster:
            return f"{host} is now in cluster {book.host.cluster}"
        status = book.status
        # A caller may well want an image on a host that is out of service, ready for its return.
        asked_for = prefetch.cause in (Cause.ANNOUNCE, Cause.SUBMIT)
        if status.hold == Hold.FENCED or (status.unschedulable and not asked_for):
            return f"{host} is {status.unschedulable}"
        if not self.has_room(host, prefetch.image or ""):
            return f"{host} has no room for another image"
        return None

    def index(self, record: ActionRecord) -> None:
        """Keep `prefetches` and `downloads` in step with a prefetch."""
        action = record.action
        host, image = action.host, action.image or ""
        if record.state not in FINAL:
            self.prefetches.setdefault(host, {})[action.id] = image
        else:
            del self.prefetches[host][action.id]
            if not self.prefetches[host]:
                del self.prefetches[host]
        if record.state in UNSETTLED:
            self._inventory.hold_image(action, image)
        else:
            self._inventory.release_image(action)
        if record.state not in (READY, APPLYING):
            self.downloads.pop(action.id, None)
        elif record.state is APPLYING or action.cause is not Cause.ANNOUNCE:
            self.downloads[action.id] = image

    def index_deploy(self, record: ActionRecord, image: str) -> None:
        """Keep `downloads` in step with the deploy of a VM that has an image."""
        action = record.action
        if record.state in (READY, APPLYING) and not self.has(action.host, image):
            self.downloads[action.id] = image
        else:
            self.downloads.pop(action.id, None)
        if record.state is WAITING and action.cause is not Cause.SUBMIT:
            for prefetch in self.prefetches_of(action.host, image):
                if prefetch in action.after:
                    self.expect(prefetch, image)

    def expect(self, prefetch: int, image: str) -> None:
        """Count a READY or APPLYING prefetch in `downloads`, even if it was only announced."""
        self.downloads[prefetch] = image

    def observe(self, record: ActionRecord) -> None:
        """Follow one change of a prefetch's state."""
        self.index(record)
        host, image, now = record.action.host, record.action.image or "", record.changed_at
        deleted = self._deleting.pop(record.action.id, ())
        if record.state is APPLYING:
            self._make_room(host, image, now)
            self._deleting[record.action.id] = set(self.to_delete(host))
        elif record.state is DONE:
            for key in _failure_keys(image, host):
                self._failures.pop(key, None)
            book = self._inventory.hosts[host]
            kept = (i for i in book.status.evicted if i in book.host.images or i not in deleted)
            self._inventory.set_status(host, evicted=tuple(kept))
            self.arrived(host, image, now)
        elif record.state not in LIVE:
            if record.sends and record.state in FINAL:
                self.download_failed(host, image)
            by_us = record.state is CANCELLED and record.blame != "operator"
            if not by_us or not self.has_room(host, image):
                self._count_failure((image, host), 1, now)
            host_gone = self._inventory.hosts[host].status.unschedulable
            if record.state is not CANCELLED and not (record.aborting or host_gone):
                self._count_failure((image, None), _IN_A_ROW, now)
                self._count_failure((None, host), _IN_A_ROW, now)
        if record.state not in LIVE:
            self.demand.changed = True

    def arrived(self, host: str, image: str, now: float) -> None:
        """Record that a host has an image, since it has fetched it or runs a VM from it."""
        if self.has(host, image):
            return
        self._make_room(host, image, now)
        book = self._inventory.hosts[host]
        most = max(MAX_FETCHED, book.host.max_images or 0)
        evicted = tuple(other for other in book.status.evicted if other != image)
        fetched = *book.status.fetched, image
        self._inventory.set_status(host, fetched=fetched[-most:], evicted=evicted, fetched_at=now)

    def distrust(self, host: str) -> None:
        """Forget what a host has downloaded, since it may come back with an empty cache."""
        book = self._inventory.hosts[host]
        if book.host.max_images is None:
            self._inventory.set_status(host, fetched=())
        else:
            self._evict(host, [i for i in book.status.fetched if i not in book.host.images])

    def download_failed(self, host: str, image: str) -> None:
        """Have a failed download's image deleted, since it may be taking up a bounded cache."""
        if self._inventory.hosts[host].host.max_images is not None and not self.has(host, image):
            self._evict(host, [image])

    def _make_room(self, host: str, image: str, now: float) -> None:
        """Evict the least wanted of a host's unused images, until a new one fits."""
        book = self._inventory.hosts[host]
        if book.host.max_images is None:
            return
        cached = cached_images(book.host, book.status)
        kept = {image, *book.images_in_use}
        if (excess := len({*cached, *kept}) - book.host.max_images) > 0:
            demand, columns = self.demand.by_image(now), self._inventory.columns().images
            unused = [other for other in cached if other not in kept]
            unused.sort(key=lambda other: columns.worth(other, demand))
            self._evict(host, unused[:excess])

    def _evict(self, host: str, images: list[str]) -> None:
        book = self._inventory.hosts[host]
        # A prefetch in flight may have deleted an earlier copy, but this one still needs deleting.
        for action_id in self.prefetches.get(host, ()):
            self._deleting.get(action_id, set()).difference_update(images)
        evicted = dict.fromkeys([*book.status.evicted, *images])
        # Only a prefetch clears this list, and some drivers have none, so bound it.
        undescribed = [image for image in evicted if image not in book.host.images]
        forgotten = undescribed[: -max(MAX_FETCHED, len(images))]
        self._inventory.set_status(
            host,
            fetched=tuple(image for image in book.status.fetched if image not in images),
            evicted=tuple(image for image in evicted if image not in forgotten),
        )

    def _count_failure(self, key: ImageOnHost, enough: int, now: float) -> None:
        count = self._failures.pop(key, _Failures()).in_a_row + 1
        pause = 0.0
        if count >= enough:
            pause = backoff(count - enough, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
        self._failures[key] = _Failures(count, now + pause)
        if len(self._failures) > _MAX_FAILURES:
            del self._failures[next(iter(self._failures))]


def _failure_keys(image: str, host: str) -> list[ImageOnHost]:
    return [(image, host), (image, None), (None, host)]
