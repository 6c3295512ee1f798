"""The hosts as numpy columns, in the order of their IDs: what planners filter and score.

A host's position in every column is called its *row*. Amounts are whole thousandths, as in the
hosts' accounts. A float64 is exact over that range, so a planner and the state agree on what fits.
"""

import functools
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableSequence,
    Sequence,
    Set,
)
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.host import HostBook
from vmplan.cluster.image_columns import ImageColumns
from vmplan.cluster.part_columns import PartColumns
from vmplan.cluster.parts import Room
from vmplan.cluster.resources import PART_MARK, SCALE, Shape

if TYPE_CHECKING:
    from vmplan.cluster.record import VMRecord

T = TypeVar("T")
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Scalars = MutableSequence[float]
"""A memoryview of a column. It reads or writes one number several times faster than numpy does."""

_LOAD_RESOURCES = ("cpu", "memory")
_MAX_MEMOS = 2_000


def scalars_of(column: Floats | Ints) -> Scalars:
    return cast(Scalars, column.data)


class Columns:
    """All hosts' amounts, in tables indexed by `[resource, host]`.

    `capacity`, `usable` and `free` are views of those tables, by the resource's name. Usable is
    the capacity less what is occupied by others than the known VMs. Those three also have a
    column for each part of a cell or a device, which is in none of the tables.
    """

    def __init__(self, books: Iterable[HostBook]) -> None:
        ordered = sorted(books, key=lambda book: book.host.id)
        self.hosts = [book.host for book in ordered]
        self.statuses = [book.status for book in ordered]
        self.ids = tuple(host.id for host in self.hosts)
        self.rows = {host: row for row, host in enumerate(self.ids)}
        self.resources = sorted({name for host in self.hosts for name in host.resources})
        self.capacity_table = self.tabulate([book.capacity for book in ordered])
        self.capacity = dict(zip(self.resources, self.capacity_table, strict=True))
        self._named = list(self.resources)
        names = set[str]().union(*(b.allocated for b in ordered), *(b.claimed for b in ordered))
        booked = (name for name in names if PART_MARK in name)
        self.parts = parts = PartColumns([book.layout for book in ordered], booked)
        amounts = [
            [layout.capacity.get(name, 0) for layout in parts.layouts] for name in parts.names
        ]
        sizes = np.array(amounts, dtype=np.float64).reshape(len(parts.names), len(ordered))
        self.capacity.update(zip(parts.names, sizes, strict=True))
        self._usable_parts, self._free_parts = sizes.copy(), sizes.copy()
        self._set_tables(self.capacity_table.copy(), self.capacity_table.copy())
        self._set_usage(np.zeros(len(ordered)), np.zeros(len(ordered), dtype=np.int64))
        self.residents: list[tuple[str, ...]] = [()] * len(ordered)
        """The VMs that are confirmed on each host."""
        self.releases = 0
        """How often room has been given back. While this stands still, room only shrinks."""
        self.schedulable = np.ones(len(ordered), dtype=np.bool_)
        """The hosts that take new VMs."""
        load_resources = functools.cache(_load_resources)  # Hosts of one size share the result.
        self._load_resources = [load_resources(*book.capacity.items()) for book in ordered]
        self._memos: dict[Hashable, Any] = {}
        self.images = ImageColumns(len(ordered))
        for row, book in enumerate(ordered):
            if book.host.images or book.status.fetched or book.host.max_images:
                self.images.refresh(row, book)
        for book in ordered:
            if book.vms or book.claimed or book.occupied or book.status.unschedulable:
                self.refresh(book)

    def refresh(self, book: HostBook) -> None:
        """Update a host's row. A new capacity, label or cluster needs new columns instead."""
        row, parts = self.rows[book.host.id], book.layout.capacity.keys()
        for name in (
            book.host.resources.keys() | book.allocated.keys() | book.claimed.keys() | parts
        ):
            if name in self.free:
                self.usable[name][row] = book.usable[name]
                self.free[name][row] = book.free(name)
        redescribed = self.statuses[row] is not book.status or self.hosts[row] is not book.host
        if redescribed or book.host.max_images:
            self.images.refresh(row, book)
        self.hosts[row], self.statuses[row] = book.host, book.status
        self.schedulable[row] = not book.status.unschedulable
        self.vms[row], self.residents[row] = book.vms, tuple(book.residents)
        self.hold(row, ())  # This brings its load up to date.

    def copy(self) -> "Columns":
        """Columns that a planner may change, on any thread."""
        other = object.__new__(Columns)  # Faster than `copy.copy`, and every cycle pays for it.
        vars(other).update(vars(self))
        if self.parts.names:
            other._usable_parts = self._usable_parts.copy()
            other._free_parts = self._free_parts.copy()
        other._set_tables(self.usable_table.copy(), self.free_table.copy())
        other._set_usage(self.load.copy(), self.vms.copy())
        other.schedulable = self.schedulable.copy()
        other.hosts, other.statuses = self.hosts.copy(), self.statuses.copy()
        other.residents, other.images = self.residents.copy(), self.images.copy()
        return other

    def tabulate(self, amounts: Sequence[Mapping[str, float]]) -> Floats:
        """Sizes as a table indexed by `[resource, position in amounts]`."""
        table = [[each.get(name, 0) for each in amounts] for name in self.resources]
        return np.array(table, dtype=np.float64).reshape(len(self.resources), len(amounts))

    def include(self, resources: Set[str]) -> None:
        """Extend the tables, but not the views, with zeros for resources that no host has."""
        missing = sorted(resources - set(self.resources))
        self.resources = self.resources + missing
        zeros = np.zeros((len(missing), len(self.ids)))
        self.capacity_table = np.vstack([self.capacity_table, zeros])
        self._set_tables(np.vstack([self.usable_table, zeros]), np.vstack([self.free_table, zeros]))

    def take(self, row: int, shape: Shape, sign: int = 1) -> None:
        """Put a VM's footprint on a host, or with a sign of -1 take it off."""
        self._vm_scalars[row] += sign
        self.hold(row, shape, sign)

    def hold(self, row: int, shape: Shape, sign: int = 1) -> None:
        """Count room on a host as used, without counting a VM. A sign of -1 gives it back."""
        if sign < 0:
            self.releases += 1
            shape = tuple([(name, -units) for name, units in shape])
        free = self.free_scalars
        for name, units in shape:
            if name in free:
                free[name][row] -= units
        idle, resources = 0.0, self._load_resources[row]
        for name, capacity in resources:
            idle += free[name][row] / capacity
        if resources:
            self.load_scalars[row] = 1.0 - idle / len(resources)

    def tally(self, sums: dict[str, Floats], row: int, shape: Shape) -> None:
        """Add what `hold` takes to `sums`, whose columns are like those of `free`."""
        for name, units in shape:
            if name in self.free:
                if name not in sums:
                    sums[name] = np.zeros(len(self.ids))
                sums[name][row] += units

    def fits(self, shape: Shape, room: Mapping[str, Floats] | None = None) -> Mask:
        """The hosts on which some amounts fit into `room`, which by default is `free`."""
        room, mask = room or self.free, None
        for name, units in shape:
            enough = room[name] >= units if name in room else self.only(())
            mask = enough if mask is None else np.logical_and(mask, enough, out=mask)
        return ~self.only(()) if mask is None else mask

    def fits_on(self, row: int, shape: Shape, room: Mapping[str, Floats] | None = None) -> bool:
        """As `fits`, for one host."""
        room = room or self.free
        for name, units in shape:  # noqa: SIM110 - `all` takes twice as long
            if name not in room or room[name].item(row) < units:
                return False
        return True

    def takes(self, record: "VMRecord", room: Mapping[str, Floats] | None = None) -> Mask:
        """The hosts on which a VM fits, with its cells and devices. `room` has its `names_for`."""
        mask = self.fits(record.shape, room)
        if (self.parts.devices or record.vm.cells) and self.binds(record) and mask.any():
            mask &= self.parts.fit(record.need, room or self.free)
        return mask

    def takes_on(
        self, row: int, record: "VMRecord", room: Mapping[str, Floats] | None = None
    ) -> bool:
        """As `takes`, for one host."""
        fits = self.fits_on(row, record.shape, room)
        return fits and next(self.ways(row, record, room or self.free), None) is not None

    def binds(self, record: "VMRecord") -> bool:
        """Whether a VM needs cells or devices, and not only a share of the hosts' sums."""
        return bool(record.vm.cells or (self.parts.devices and self.parts.binds(record.need)))

    def names_for(self, record: "VMRecord") -> list[str]:
        """The resources that a VM asks for, and the parts that it could take of them."""
        names, parts = [name for name, _ in record.shape], self.parts.of_resource
        return names + [part for name in names for part in parts.get(name, ())]

    def ways(
        self, row: int, record: "VMRecord", *rooms: Mapping[str, Floats], like: Shape = ()
    ) -> Iterator[Shape]:
        """A VM's allocations on a host that fit the first room, as in `Layout.ways`.

        The default room is `free`. A VM that needs no allocation has one way, the empty one.
        """
        if not self.binds(record):
            return iter([()])
        layout = self.parts.layouts[row]
        if layout.why_unsuited(record.need):
            return iter([])
        return layout.ways(record.need, *self._rooms_of(row, rooms), like=like)

    def choose(
        self, row: int, record: "VMRecord", *rooms: Mapping[str, Floats], like: Shape = ()
    ) -> Shape:
        """The first of a VM's `ways`, or else the parts that are nearest to having room."""
        if not self.binds(record):
            return ()
        if like and (parts := next(self.ways(row, record, *rooms, like=like), None)) is not None:
            return parts
        return self.parts.layouts[row].choose(record.need, *self._rooms_of(row, rooms))

    def in_use(self) -> dict[str, Floats]:
        """The room that known VMs take, or that is held for them."""
        return {name: self.usable[name] - free for name, free in self.free.items()}

    def shortfall(self, shape: Shape) -> Floats:
        """How far each host is from having room, as a sum of shares of what is asked."""
        short = np.zeros(len(self.ids))
        for name, units in shape:
            short += np.maximum(units - self.free.get(name, 0.0), 0) / units
        return short

    def only(self, hosts: Iterable[str]) -> Mask:
        """A mask of the given hosts. Unknown IDs are ignored."""
        mask, rows = np.zeros(len(self.ids), dtype=np.bool_), self.rows
        mask[[rows[host] for host in hosts if host in rows]] = True
        return mask

    def listed(self, hosts: tuple[str, ...]) -> Mask:
        """As `only`, for a long list that many VMs share. The mask is read-only."""
        return self.memo(("listed", hosts), lambda: self.only(hosts))

    def ids_of(self, mask: Mask) -> list[str]:
        return [self.ids[row] for row in np.flatnonzero(mask).tolist()]

    def in_cluster(self, cluster: str) -> Mask:
        return self.having(None, (cluster,))

    def clusters(self) -> tuple[list[str], Ints]:
        """The clusters' names, and for each host the position of its cluster among them."""

        def find() -> tuple[list[str], Ints]:
            names, positions = np.unique(self.text(None), return_inverse=True)
            return names.tolist(), positions

        return self.memo("clusters", find)

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Cache a value that depends only on the hosts' IDs, capacities, labels and clusters."""
        try:
            found: T = self._memos[key]
        except KeyError:
            if len(self._memos) > _MAX_MEMOS:
                self._memos.clear()
            found = self._memos[key] = make()
        return found

    def load_for(self, shape: Shape) -> Floats:
        """`load`, or for a VM without cpu and memory, the used share of what it asks for."""
        if adds_load(shape):
            return self.load
        idle = [self.free[name] / np.maximum(self.capacity[name], 1) for name, _ in shape]
        return np.asarray(1 - np.mean(idle, axis=0))

    def text(self, label: str | None) -> NDArray[np.str_]:
        """One label of every host, or with None its cluster."""

        def column() -> NDArray[np.str_]:
            texts = [h.cluster if label is None else h.labels.get(label, "") for h in self.hosts]
            made = np.array(texts, dtype=np.str_)
            made.flags.writeable = False
            return made

        return self.memo(("text", label), column)

    def having(self, label: str | None, wanted: tuple[str, ...]) -> Mask:
        """The hosts whose label, or with None whose cluster, is one of some values."""
        return self.memo(("having", label, wanted), lambda: np.isin(self.text(label), wanted))

    def places(self, by: str | None) -> Ints:
        """A number for each host, which hosts share if they have the same value of a label."""
        if by is None:
            return self.memo("rows", lambda: np.arange(len(self.ids)))
        return self.memo(("places", by), lambda: np.unique(self.text(by), return_inverse=True)[1])

    def labelled(self, by: str | None) -> Mask:
        """The hosts that have a label. With None, all hosts."""
        return self.memo(
            ("labelled", by), lambda: ~self.only(()) if by is None else self.text(by) != ""
        )

    def _set_tables(self, usable: Floats, free: Floats) -> None:
        self.usable_table, self.free_table = usable, free
        self.usable: dict[str, Floats] = {name: usable[i] for i, name in enumerate(self._named)}
        self.free: dict[str, Floats] = {name: free[i] for i, name in enumerate(self._named)}
        if self.parts.names:
            self.usable.update(zip(self.parts.names, self._usable_parts, strict=True))
            self.free.update(zip(self.parts.names, self._free_parts, strict=True))
        self.free_scalars = {name: scalars_of(column) for name, column in self.free.items()}

    def _set_usage(self, load: Floats, vms: Ints) -> None:
        self.load, self.load_scalars = load, scalars_of(load)
        self.vms, self._vm_scalars = vms, scalars_of(vms)

    def _rooms_of(self, row: int, rooms: Sequence[Mapping[str, Floats]]) -> list[Room]:
        return [functools.partial(_amount, room, row) for room in rooms or [self.free]]


def adds_load(shape: Shape) -> bool:
    """Whether a size has cpu or memory, by which a host's `load` is measured."""
    for name, _ in shape:  # noqa: SIM110 - `any` takes twice as long
        if name in _LOAD_RESOURCES:
            return True
    return False


def _load_resources(*capacity: tuple[str, int]) -> list[tuple[str, float]]:
    """The part of a host's capacity that its load is a share of."""
    amounts = {name: float(units) for name, units in capacity}
    counted = [name for name in _LOAD_RESOURCES if name in amounts] or amounts
    return [(name, amounts[name]) for name in counted]


def _amount(room: Mapping[str, Floats], row: int, name: str) -> float:
    return room[name].item(row)


class HostColumns:
    """The hosts as a custom scorer or filter sees them.

    Each array has one entry for each host, in the order of `ids`. Hosts that are full or take no
    VMs are included. The figures count the VMs that were placed earlier in the same cycle, but not
    the VM that is being placed. Amounts are in the units in which the hosts were described.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    @property
    def ids(self) -> tuple[str, ...]:
        """The hosts' IDs, sorted."""
        return self._columns.ids

    @property
    def load(self) -> Floats:
        """The mean used share of `cpu` and `memory`: 0 for an empty host, and 1 for a full one.

        For a host that has neither resource, it is the mean over all that it has.
        """
        return self._columns.load.copy()

    @property
    def vms(self) -> NDArray[np.int64]:
        """How many VMs each host holds, including those that are on their way to it."""
        return self._columns.vms.copy()

    def capacity(self, resource: str) -> Floats:
        """Each host's total of a resource, with overcommit applied. Zero if it has none."""
        return self._amounts(self._columns.capacity.get(resource))

    def free(self, resource: str) -> Floats:
        """How much of a resource each host has left. It is negative on an overbooked host."""
        return self._amounts(self._columns.free.get(resource))

    def label(self, name: str) -> NDArray[np.str_]:
        """Each host's value of a label, or an empty string if it lacks the label. Read-only."""
        return self._columns.text(name)

    def _amounts(self, column: Floats | None) -> Floats:
        return np.zeros(len(self.ids)) if column is None else column / SCALE


def preferring(mask: Mask, liked: Mask) -> Mask:
    """The hosts of `mask` that are `liked`, or all of `mask` if none is."""
    both = mask & liked
    return both if both.any() else mask
