"""A scenario's images as they are written, and how hosts, VMs and events name them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.formats import cells
from vmplan.formats.cells import Number, Seconds
from vmplan.formats.csv_row import CsvRow
from vmplan.formats.entries import Entry, EntryExpander, matching
from vmplan.formats.scenario import DAY, HORIZON, VERSION_MARK, Image, within

MAX_IMAGES = 1_000


@attrs.frozen(kw_only=True)
class ImageEntry(Entry):
    download: Seconds
    popularity: Number | None = None
    new_at: Number | None = None
    new_every: Number | None = None
    failure_rate: Number | None = None

    def build(self, row: CsvRow, image: str) -> Image:
        def number(key: str, least: float, most: float) -> float | None:
            read = cells.duration if key in ("new_at", "new_every") else cells.number
            found = read(getattr(self, key), row)
            return None if found is None else within(found, key, least, most)

        if VERSION_MARK in values.name(image, "id"):
            raise InputError(f"id must not have a {VERSION_MARK}, which marks a version")
        if (download := cells.seconds(self.download, row)) is None:
            raise InputError("download: the cell is blank; fill it, or give the column a default")
        new_every = number("new_every", 1, HORIZON)
        built = Image(
            id=image,
            download=download.within("download", DAY),
            popularity=number("popularity", 1e-6, 10**9) or 1,
            new_at=number("new_at", 1, HORIZON) or new_every,
            new_every=new_every,
            failure_rate=number("failure_rate", 0, 1) or 0,
        )
        values.name(built.version_at(HORIZON), "id, with its last version,")
        return built


class Catalogue:
    """The described images. If there are none, any name is an image, and none is a pattern."""

    def __init__(self, entries: Iterable[ImageEntry], folder: Path) -> None:
        self.images = {image.id: image for image in _images(entries, folder)}
        self._matches: dict[str, tuple[Image, ...]] = {}

    def matching(self, pattern: str | None) -> tuple[Image, ...]:
        if pattern is None or not self.images:
            return ()
        if pattern not in self._matches:
            names = matching("image", [pattern], self.images)
            self._matches[pattern] = tuple(self.images[name] for name in names)
        return self._matches[pattern]

    def versions(self, patterns: Iterable[str], moment: float) -> tuple[str, ...]:
        """The versions that names stand for at a moment. `debian@2` is that version at any time."""
        if not self.images:
            return tuple(patterns)
        found: list[str] = []
        for pattern in patterns:
            name, marked, number = pattern.partition(VERSION_MARK)
            for image in self.matching(name):
                found.append(_numbered(image, number) if marked else image.version_at(moment))
        return tuple(dict.fromkeys(found))


def _images(entries: Iterable[ImageEntry], folder: Path) -> Iterator[Image]:
    expander = EntryExpander("image", MAX_IMAGES, folder)
    for index, entry in enumerate(entries):
        yield from expander.expand(entry, f"images[{index}]", ImageEntry.build)


def _numbered(image: Image, number: str) -> str:
    last = image.versions_by(HORIZON)
    if not (number.isdecimal() and len(number) < 10 and 1 <= int(number) <= last):
        raise InputError(f"{image.id} has no version {values.shown(number)}; its last is {last:,}")
    return image.version(int(number))
