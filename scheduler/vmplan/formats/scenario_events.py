"""A scenario's timed events, as they are written and as they are played."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from vmplan.cluster.host import Host
from vmplan.errors import InputError, at
from vmplan.formats.cells import Words
from vmplan.formats.entries import matching
from vmplan.formats.scenario import HORIZON, ScenarioEvent, ScenarioVM, Verb, within
from vmplan.formats.scenario_images import Catalogue

MAX_EVENTS = 1_000

_TARGETS = {
    Verb.RETRY: "vms",
    Verb.POWEROFF: "vms",
    Verb.RESUME: "vms",
    Verb.ABORT: "vms",
    Verb.REBALANCE: "clusters",
    Verb.PREFETCH: "images",
}
"""What each verb acts on, unless it is hosts."""
_MERGED = "resources", "labels", "overcommit", "occupied"
"""The fields of a host into which `change` merges its values."""


@attrs.frozen(kw_only=True)
class EventEntry:
    at: float
    do: Verb
    hosts: Words | None = None
    vms: Words | None = None
    clusters: Words | None = None
    images: Words | None = None
    resources: dict[str, float] | None = None
    labels: dict[str, str] | None = None
    overcommit: dict[str, float] | None = None
    occupied: dict[str, float] | None = None
    failure_rate: float | None = None

    def __attrs_post_init__(self) -> None:
        within(self.at, "at", 0, HORIZON - 1)
        keys = attrs.asdict(self).items()
        given = [key for key, value in keys if value is not None and key not in ("at", "do")]
        target = _TARGETS.get(self.do, "hosts")
        changes: Sequence[str] = ()
        if self.do is Verb.CHANGE:
            target = "hosts" if self.vms is None or self.hosts is not None else "vms"
            changes = ["failure_rate", *_MERGED] if target == "hosts" else ["failure_rate"]
        if not getattr(self, target):
            raise InputError(f"{self.do} needs {target}")
        optional = ["hosts"] if self.do is Verb.PREFETCH else changes
        if extra := [key for key in given if key not in (target, *optional)]:
            raise InputError(f"{self.do} of {target} takes no {extra[0]}")
        if changes and given == [target]:
            raise InputError(f"change needs one of {', '.join(changes)}")
        if self.failure_rate is not None:
            within(self.failure_rate, "failure_rate", 0, 1)


def events_of(
    entries: Sequence[EventEntry],
    hosts: Mapping[str, Host],
    guests: Sequence[ScenarioVM],
    catalogue: Catalogue,
) -> Iterator[ScenarioEvent]:
    """The events, sorted by time. Those at the same time keep the file's order."""
    if len(entries) > MAX_EVENTS:
        raise InputError(f"events: that is more than the limit of {MAX_EVENTS:,}")
    current, clusters = dict(hosts), dict.fromkeys(host.cluster for host in hosts.values())
    vms = dict.fromkeys(guest.vm.id for guest in guests)
    plain_images = dict.fromkeys(guest.vm.image for guest in guests if guest.vm.image)
    for index, entry in sorted(enumerate(entries), key=lambda pair: pair[1].at):
        with at(f"events[{index}]"):
            named = matching("host", entry.hosts or (), hosts)
            if catalogue.images:
                images = catalogue.versions(entry.images or (), entry.at)
            else:
                images = matching("image", entry.images or (), plain_images)
            changed = []
            if changes := {key: new for key in _MERGED if (new := getattr(entry, key))}:
                changed = [_changed(current[host], changes) for host in named]
                current.update((host.id, host) for host in changed)
            yield ScenarioEvent(
                at=entry.at,
                do=entry.do,
                hosts=named,
                vms=matching("VM", entry.vms or (), vms),
                clusters=matching("cluster", entry.clusters or (), clusters),
                images=images,
                described=tuple(changed),
                failure_rate=entry.failure_rate,
            )


def _changed(host: Host, changes: Mapping[str, Any]) -> Host:
    merged: dict[str, Any] = {key: getattr(host, key) | new for key, new in changes.items()}
    return attrs.evolve(host, **merged)
