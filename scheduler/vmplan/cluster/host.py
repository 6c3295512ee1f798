"""A host as users describe it, and the accounting of its resources.

Free capacity is capacity less occupied, allocated and claimed. It may be negative: an adopted VM
or a smaller capacity is a fact to record, not a request to refuse.
"""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated

import attrs

from vmplan import fields, values
from vmplan.cluster.hardware import CELLS, MAX_DEVICES, Cells
from vmplan.cluster.host_status import Hold, HostState, HostStatus
from vmplan.cluster.parts import NO_LAYOUT, Layout, Room, in_cell, on_device
from vmplan.cluster.resources import PART_MARK, Resources, Shape, amounts_of, plain, shape_of, total
from vmplan.collector import untrack, untrack_all
from vmplan.errors import InputError
from vmplan.fields import Label, PositiveFloat, PositiveInt
from vmplan.plan.action import DEFAULT_CLUSTER, Action

MAX_IMAGES = 10_000
_NO_STATUS = HostStatus()


def _label(value: object, what: str) -> str:
    return "" if value == "" else values.name(value, what)


_Labels = Mapping[str, Annotated[str, _label]]
_Images = Annotated[Collection[str], partial(values.names, most=MAX_IMAGES)]


@attrs.frozen(field_transformer=fields.checked("host {self.id}"))
class Host:
    """A machine that runs VMs: its ID, its capacity, its labels and its cluster.

    Only `id` and `resources` are required, and the other fields are keyword-only. An invalid field
    raises `InputError`.
    """

    id: Annotated[str, Label("a host's id")]
    """Its name, which is unique across all clusters."""
    resources: Resources = attrs.field(hash=False)
    """Its capacity, by resource name, in the VMs' units. A resource that it lacks is zero."""
    labels: _Labels = attrs.field(factory=dict, kw_only=True, hash=False)
    """Names and values that rules can match, such as `{"rack": "r1"}`."""
    cluster: str = attrs.field(default=DEFAULT_CLUSTER, kw_only=True)
    """The cluster that it belongs to."""
    overcommit: Mapping[str, PositiveFloat] = attrs.field(factory=dict, kw_only=True, hash=False)
    """A factor for each resource's capacity: `{"cpu": 4}` lets 32 cores hold VMs with 128."""
    occupied: Resources = attrs.field(factory=dict, kw_only=True, hash=False)
    """The resources that are in use by load which vmplan does not manage."""
    images: _Images = attrs.field(default=(), kw_only=True)
    """The images in its cache."""
    max_images: PositiveInt | None = attrs.field(default=None, kw_only=True)
    """How many images its cache holds. With None, vmplan never evicts one."""
    cells: Cells = attrs.field(default=(), kw_only=True, hash=False)
    """The resources of each of its NUMA cells. Only VMs with `cells` are bound to them."""
    devices: Collection[str] | None = attrs.field(default=None, kw_only=True)
    """The resources that come as separate devices. None means `gpu`, if it has at most 64."""

    @property
    def device_counts(self) -> dict[str, float]:
        """The number of devices, for each resource that comes in devices."""
        names = ("gpu",) if self.devices is None else self.devices
        return {n: count for n in names if 0 < (count := self.resources.get(n, 0)) <= MAX_DEVICES}

    def __attrs_post_init__(self) -> None:
        try:
            if self.occupied and (unknown := self.occupied.keys() - self.resources.keys()):
                raise InputError(f"occupied.{min(unknown)} is not one of its resources")
            for name, ratio in self.overcommit.items():
                if name not in self.resources:
                    raise InputError(f"overcommit.{name} is not one of its resources")
                promised = self.resources[name] * ratio
                values.number(promised, f"resources.{name} times its overcommit")
            if self.cells or self.devices:
                self._check_hardware()
        except InputError as error:  # Faster than `errors.at`.
            raise InputError(f"host {self.id}: {error}") from None

    def _check_hardware(self) -> None:
        for name in self.devices or ():
            if name not in self.resources:
                raise InputError(f"devices names {name}, which is not one of its resources")
            if name == CELLS:
                raise InputError(f"a device cannot be called {CELLS}")
            if (count := self.resources[name]) > MAX_DEVICES:
                raise InputError(f"it has {count:g} {name}; the limit is {MAX_DEVICES} devices")
        for index, cell in enumerate(self.cells):
            if unknown := cell.keys() - self.resources.keys():
                raise InputError(f"cells[{index}].{min(unknown)} is not one of its resources")
            if devices := cell.keys() & self.device_counts.keys():
                raise InputError(f"cells[{index}].{min(devices)} is a device, and so in no cell")


def cached_images(host: Host, status: HostStatus) -> list[str]:
    """The images that a host has, as far as vmplan knows. Those that it has fetched come last."""
    others = {*status.fetched, *status.evicted}
    return [*(image for image in host.images if image not in others), *status.fetched]


def gang_name(application: str) -> str:
    """The name of a gang in a list of the VMs that have reservations."""
    return f"gang {application}"


@attrs.frozen(kw_only=True)
class HostUsage:
    """A host's state and resources at one moment. The amounts are by resource name."""

    host: Host
    """Its description."""
    state: HostState
    """Whether it takes new VMs."""
    reason: str
    """Why it takes no new VMs, such as "cordoned". Empty if it is active."""
    fenced: bool
    """Whether it is confirmed to be powered off."""
    capacity: Mapping[str, float]
    """What it can hold, including overcommit."""
    occupied: Mapping[str, float]
    """In use by load that vmplan does not manage."""
    allocated: Mapping[str, float]
    """In use by the VMs that are confirmed to be on it, running or not."""
    claimed: Mapping[str, float]
    """Held for deploys, migrations and resizes that have not finished, and for gangs."""
    free: Mapping[str, float]
    """The capacity less the three amounts above.

    It is negative if the host is overfull, or an arriving VM waits for another to leave.
    """
    vms: list[str]
    """The IDs of the VMs that are confirmed to be on it."""
    reserved_for: list[str]
    """The waiting VMs and gangs for which room that comes free here is kept."""
    unmanaged: dict[str, str]
    """Its other VMs in the last inventory, by ID, each with a reason. They count as occupied."""
    images: list[str]
    """The images that it has: those of its description, and those that it has fetched since."""
    free_cells: list[dict[str, float]]
    """The free resources of each NUMA cell. Only VMs that are bound to a cell count against it."""
    free_devices: dict[str, list[float]]
    """The free share of each device, by resource. An unused device has 1."""


_Items = tuple[tuple[str, float], ...]


@functools.lru_cache(maxsize=1024)
def _room(resources: _Items, overcommit: _Items, occupied: _Items) -> tuple[Counter[str], ...]:
    """Capacity, occupied and usable amounts. Identical hosts share them, so never change them."""
    ratios = dict(overcommit)
    promised = {name: amount * ratios.get(name, 1) for name, amount in resources}
    capacity = Counter({name: units for name, units in shape_of(promised) if units})
    taken, usable = Counter(dict(shape_of(dict(occupied)))), capacity.copy()
    usable.subtract(taken)
    return capacity, taken, usable


@functools.lru_cache(maxsize=4096)
def _layout(cells: tuple[_Items, ...], devices: _Items, overcommit: _Items) -> Layout:
    return Layout(list(map(dict, cells)), dict(devices), dict(overcommit))


def layout_of(host: Host) -> Layout:
    if not ((devices := host.device_counts) or host.cells):
        return NO_LAYOUT
    cells = tuple(tuple(cell.items()) for cell in host.cells)
    return _layout(cells, tuple(devices.items()), tuple(host.overcommit.items()))


class HostBook:
    """A host's resource accounts, in thousandths.

    VMs on the host are `allocated`, and planned ones are `claimed`. Every account except `capacity`
    and `occupied` also has the host's parts.
    """

    __slots__ = (
        "allocated", "arriving", "capacity", "claimed", "dependent", "gangs", "host",
        "images_in_use", "layout", "occupied", "reservations", "residents", "status", "usable",
        "vms",
    )  # fmt: skip

    def __init__(self, host: Host) -> None:
        self.allocated: Counter[str] = Counter()
        self.claimed: Counter[str] = Counter()
        self.arriving: Counter[str] = Counter()
        """The part of `claimed` whose action was sent, and so may be in use already."""
        self.images_in_use: Counter[str] = Counter()
        """The images of the VMs that are here or have a claim, and of the prefetches in flight."""
        self.dependent: dict[int, Action] = {}
        """The actions with claims here that wait for other actions, which may free their room."""
        self.vms = 0
        """The number of residents plus the number of arrivals."""
        self.residents: dict[str, None] = {}
        self.reservations: dict[str, None] = {}
        self.gangs: Counter[str] = Counter()
        """By application, how many of its gang's placeholders have reserved the host."""
        self.status = _NO_STATUS
        self.describe(host)
        for each in (
            self,
            self.allocated,
            self.claimed,
            self.arriving,
            self.images_in_use,
            self.gangs,
        ):
            untrack(each)

    def describe(self, host: Host) -> None:
        self.host = host
        untrack_all(host)
        parts = (tuple(part.items()) for part in (host.resources, host.overcommit, host.occupied))
        self.capacity, self.occupied, self.usable = _room(*parts)
        if strays := self.status.strays:
            sizes = total(stray.shape for stray in strays)
            taken = Counter({name: units for name, units in sizes if name in host.resources})
            self.occupied, self.usable = self.occupied + taken, self.usable.copy()
            self.usable.subtract(taken)
        self.layout = layout_of(host)
        if self.layout is not NO_LAYOUT:
            known, ours = total(stray.parts for stray in strays), self.allocated + self.claimed
            usable = self.layout.usable(self.occupied, known, ours.__getitem__)
            self.usable = Counter({**self.usable, **usable})

    @property
    def is_empty(self) -> bool:
        """Whether no VM is on it or on its way to it, and no stray either."""
        return not (self.vms or self.status.strays)

    def free(self, name: str) -> int:
        return self.usable[name] - self.allocated[name] - self.claimed[name]

    def room_with(self, own: Shape) -> Room:
        """The free room for a VM that already holds the parts `own`."""
        more = dict(own)
        return lambda name: self.free(name) + more.get(name, 0)

    def holds(self, shape: Shape) -> bool:
        return all(units <= self.free(name) for name, units in shape)

    def short_to_claim(self, shape: Shape) -> Counter[str]:
        """The shortfall for a new claim, if no VM leaves."""
        return +Counter({name: units - self.free(name) for name, units in shape})

    def short_to_send(self, shape: Shape) -> Shape:
        """The shortfall for sending a claim now, counting only VMs that are here or in flight."""
        return tuple(
            (name, lack)
            for name, units in shape
            if (lack := units + self.allocated[name] + self.arriving[name] - self.usable[name]) > 0
        )

    def usage(self) -> HostUsage:
        in_use = (name for name in (*+self.allocated, *+self.claimed) if PART_MARK not in name)
        names, layout = sorted({*self.capacity, *in_use}), self.layout
        return HostUsage(
            host=values.private(self.host),
            state=self.status.state,
            reason=self.status.unschedulable,
            fenced=self.status.hold == Hold.FENCED,
            capacity=amounts_of((name, self.capacity[name]) for name in names),
            occupied=amounts_of((name, self.occupied[name]) for name in names),
            allocated=amounts_of((name, self.allocated[name]) for name in names),
            claimed=amounts_of((name, self.claimed[name]) for name in names),
            free=amounts_of((name, self.free(name)) for name in names),
            vms=sorted(self.residents),
            reserved_for=[*sorted(self.reservations), *map(gang_name, sorted(self.gangs))],
            unmanaged={stray.vm: stray.reason for stray in self.status.strays},
            images=sorted(cached_images(self.host, self.status)),
            free_cells=[
                {name: plain(self.free(in_cell(name, cell))) for name in layout.in_cells}
                for cell in range(layout.cells)
            ],
            free_devices={
                name: [plain(self.free(on_device(name, device))) for device in range(count)]
                for name, count in layout.devices.items()
            },
        )


def condition(book: HostBook) -> str:
    """A host's state for display: "active", or the main reason why it takes no VMs."""
    status = book.status
    if not status.unschedulable:
        return "active"
    if status.hold == Hold.FENCED:
        return "fenced"
    if status.out_of_reach:
        return "fencing" if status.fencing else "unreachable" if status.unreachable else "missing"
    if status.hold == Hold.DRAINED:
        return "drained" if book.is_empty else "draining"
    return str(status.hold) or ("disabled" if status.disabled else "set aside")
