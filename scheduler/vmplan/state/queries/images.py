"""Which hosts have which images, and how far their prefetches have come."""

from collections import Counter, defaultdict
from typing import Literal

import attrs

from vmplan.cluster.host import cached_images
from vmplan.plan.states import APPLYING, DONE, TIMEOUT, ActionRecord
from vmplan.state.state import State

CopyState = Literal["cached", "downloading", "queued", "unknown", "absent"]


@attrs.frozen(kw_only=True)
class ImageStatus:
    """How many hosts have an image, and how many are getting it. No host counts twice."""

    image: str
    cached: int
    """The hosts that have it."""
    downloading: int
    """The hosts that are fetching it."""
    queued: int
    """The hosts whose prefetch is not sent yet."""
    unknown: int
    """The hosts whose prefetch has timed out."""


@attrs.frozen(kw_only=True)
class ImageCopy:
    """Where one host stands with an image."""

    image: str
    host: str
    state: CopyState
    prefetch: ActionRecord | None
    """The open prefetch. For an absent image, the last one, if it lately ended without success."""


def image_statuses(state: State, *, only_fetched: bool = False) -> list[ImageStatus]:
    """Each image that a host has or fetches, the busiest first; or only those that hosts fetch."""
    fetches: defaultdict[str, Counter[CopyState]] = defaultdict(Counter)
    for host in state.images.prefetches:
        for image, record in open_prefetches(state, host).items():
            if not state.images.has(host, image):
                fetches[image][_copy_state(record)] += 1
    if only_fetched and not fetches:
        return []
    cached: Counter[str] = Counter()
    for book in state.inventory.hosts.values():
        cached.update(cached_images(book.host, book.status))
    images = [*fetches] if only_fetched else [*fetches.keys() | cached.keys()]
    found = [
        ImageStatus(
            image=image,
            cached=cached[image],
            downloading=fetches[image]["downloading"],
            queued=fetches[image]["queued"],
            unknown=fetches[image]["unknown"],
        )
        for image in images
    ]
    return sorted(found, key=lambda each: (-each.downloading, -each.queued, each.image))


def image_copies(state: State, image: str) -> list[ImageCopy]:
    """An entry for each host."""
    ended = {
        r.action.host: r for r in state.ledger.recent.records.values() if r.action.image == image
    }

    def copy(host: str) -> ImageCopy:
        found: CopyState
        if state.images.has(host, image):
            found, record = "cached", None
        elif record := open_prefetches(state, host).get(image):
            found = _copy_state(record)
        else:
            last = ended.get(host)
            found, record = "absent", last if last and last.state is not DONE else None
        return ImageCopy(image=image, host=host, state=found, prefetch=record)

    return [copy(host) for host in state.inventory.hosts]


def open_prefetches(state: State, host: str) -> dict[str, ActionRecord]:
    """A host's open prefetches by image. Of several, the one that is applying, or the newest."""
    records = [state.ledger.records[i] for i in state.images.prefetches.get(host, ())]
    records.sort(key=lambda record: record.state is APPLYING)
    return {record.action.image or "": record for record in records}


def _copy_state(prefetch: ActionRecord) -> CopyState:
    if prefetch.state is APPLYING:
        return "downloading"
    return "unknown" if prefetch.state is TIMEOUT else "queued"
