"""Disk images: what a storage pool reports about one, and its chain of backing files.

An image is identified by its location: a path, or `POOL/VOLUME`. A domain's XML shows the whole
backing chain only while the domain runs. Otherwise only a storage pool can report the chain.
"""

import posixpath
from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

import attrs

from vmplan.drivers.libvirt.storage import StoragePool, attribute
from vmplan.formats import xml

_FLAT = {"", "raw", "iso", "dir", "fat"}
"""The formats that cannot have a backing file."""
_NETWORK = "network:"


@attrs.frozen(kw_only=True)
class Volume:
    """What a host's storage pool has at a location."""

    exists: bool = True
    blank: bool = False
    """The volume is a file with no blocks allocated."""
    written: str = ""
    """The modification time, or empty if unknown."""
    backing: Mapping[str, str] = attrs.Factory(dict)
    """As much of the backing chain as the pool shows, in the form of `backing_links`."""


def read_volume(text: str, location: str) -> Volume:
    volume = xml.document(text, "volume")
    is_file = volume.get("type") == "file"
    backing = {}
    # A pool of block devices does not read their headers, so it shows no format.
    if attribute(volume, "target/format", "type") not in _FLAT:
        below = xml.text(volume, "backingStore/path")
        backing[location] = below if posixpath.isabs(below) else ""
        if backing[location] and attribute(volume, "backingStore/format", "type") == "raw":
            backing[below] = ""
    return Volume(
        blank=is_file and xml.text(volume, "allocation") == "0",
        written=xml.text(volume, "target/timestamps/mtime") if is_file else "",
        backing=backing,
    )


def pool_of(location: str, pools: Iterable[StoragePool]) -> StoragePool | None:
    """The pool in which a volume at this location would be listed."""
    folder = posixpath.dirname(posixpath.normpath(location))
    if posixpath.isabs(location):
        return next((pool for pool in pools if posixpath.normpath(pool.path) == folder), None)
    return next((pool for pool in pools if pool.name == folder), None)


def backing_links(domain: Element) -> dict[str, str]:
    """Map each image of a running domain to its backing file, or to "" if it has none."""
    found = {}
    for disk in domain.iterfind("devices/disk"):
        below = ""
        for layer in reversed([disk, *disk.iter("backingStore"), *disk.iter("dataStore")]):
            if image := location(layer):
                found[image] = below
                if not image.startswith(_NETWORK):
                    below = image
    return found


def open_ends(domain: Element) -> tuple[str, ...]:
    """The images that may have a backing file which the XML does not list."""
    ends = []
    for disk in domain.iterfind("devices/disk"):
        last = [disk, *disk.iter("backingStore")][-1]
        form = attribute(last, "driver" if last is disk else "format", "type")
        if form not in _FLAT and (image := location(last)):
            ends.append(image)
    return tuple(ends)


def follow(ends: Iterable[str], backing: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Follow backing chains from `ends`. Returns the links, and the images with unknown backing."""
    known: dict[str, str] = {}
    lost = []
    for image in ends:
        while image in backing and image not in known:
            known[image] = backing[image]
            image = backing[image]
        if image and image not in known and not image.startswith(_NETWORK):
            lost.append(image)
    return known, lost


def location(layer: Element) -> str:
    """The location of a <disk> or a <backingStore>, or empty if it has no source."""
    source = layer.find("source")
    if source is None:
        return ""
    if layer.get("type") == "network":
        server = attribute(source, "host", "name") or attribute(source, "host", "socket")
        return f"{_NETWORK}{server}/{source.get('name', '')}"
    if layer.get("type") == "volume":
        return posixpath.join(source.get("pool", ""), source.get("volume", ""))
    return source.get("file") or source.get("dev") or ""
