"""The hosts as numpy columns, in the order of their IDs: what planners filter and score.

Cells hold the books' whole thousandths. A float64 is exact over that range, so a planner and the
books always agree on what fits.
"""

import copy
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.host import HostBook
from vmplan.cluster.resources import SCALE, Shape

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_LOAD_RESOURCES = ("cpu", "memory")


class Columns:
    def __init__(self, books: Iterable[HostBook]) -> None:
        ordered = sorted(books, key=lambda book: book.host.id)
        self.hosts = [book.host for book in ordered]
        self.ids = tuple(host.id for host in self.hosts)
        self.capacity = {
            name: np.array([book.capacity[name] for book in ordered], dtype=np.float64)
            for name in {name for book in ordered for name in book.capacity}
        }
        self.free = {name: column.copy() for name, column in self.capacity.items()}
        self.load = np.zeros(len(ordered))
        self.vms = np.zeros(len(ordered), dtype=np.int64)
        self._rows = {host: row for row, host in enumerate(self.ids)}
        self._loaded = [
            [(name, book.capacity[name]) for name in _LOAD_RESOURCES if name in book.capacity]
            or list(book.capacity.items())
            for book in ordered
        ]
        self._texts: dict[str | None, NDArray[np.str_]] = {}
        for book in ordered:
            if book.vms:
                self.refresh(book)

    def refresh(self, book: HostBook) -> None:
        row = self._rows[book.host.id]
        for name, column in self.free.items():
            column[row] = book.free(name)
        self.vms[row] = book.vms
        self._weigh(row)

    def copy(self) -> "Columns":
        """Columns that a planner may change, on any thread."""
        twin = copy.copy(self)
        twin.free = {name: column.copy() for name, column in self.free.items()}
        twin.load = self.load.copy()
        twin.vms = self.vms.copy()
        return twin

    def take(self, row: int, shape: Shape) -> None:
        for name, units in shape:
            self.free[name][row] -= units
        self.vms[row] += 1
        self._weigh(row)

    def fits(self, shape: Shape) -> Mask:
        mask = np.ones(len(self.ids), dtype=np.bool_)
        for name, units in shape:
            mask &= self.free[name] >= units if name in self.free else False
        return mask

    def without(self, mask: Mask, hosts: Iterable[str]) -> Mask:
        rest = mask.copy()
        rest[[self._rows[host] for host in hosts]] = False
        return rest

    def load_for(self, shape: Shape) -> Floats:
        """The load to weigh a VM by: one that placing it changes, whatever it asks for."""
        if any(name in _LOAD_RESOURCES for name, _ in shape):
            return self.load
        idle = [self.free[name] / np.maximum(self.capacity[name], 1) for name, _ in shape]
        return np.asarray(1 - np.mean(idle, axis=0))

    def in_cluster(self, cluster: str | None) -> Mask:
        if cluster is None:
            return np.ones(len(self.ids), dtype=np.bool_)
        return np.asarray(self.text(None) == cluster)

    def text(self, label: str | None) -> NDArray[np.str_]:
        """One label of every host, or with None its cluster."""
        if label not in self._texts:
            cells = [h.cluster if label is None else h.labels.get(label, "") for h in self.hosts]
            column = np.array(cells, dtype=np.str_)
            column.flags.writeable = False
            self._texts[label] = column
        return self._texts[label]

    def _weigh(self, row: int) -> None:
        if resources := self._loaded[row]:
            idle = sum(self.free[name].item(row) / units for name, units in resources)
            self.load[row] = 1 - idle / len(resources)


class HostColumns:
    """What a scorer or a filter sees: one cell for each host, counting every earlier choice."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    @property
    def ids(self) -> tuple[str, ...]:
        return self._columns.ids

    @property
    def load(self) -> Floats:
        """The mean used share of `cpu` and `memory`; of all its resources if a host has neither."""
        return self._columns.load.copy()

    @property
    def vms(self) -> NDArray[np.int64]:
        """How many VMs each host holds or has promised room to."""
        return self._columns.vms.copy()

    def capacity(self, resource: str) -> Floats:
        return self._amounts(self._columns.capacity.get(resource))

    def free(self, resource: str) -> Floats:
        return self._amounts(self._columns.free.get(resource))

    def label(self, name: str) -> NDArray[np.str_]:
        """Empty where a host lacks the label."""
        return self._columns.text(name)

    def _amounts(self, column: Floats | None) -> Floats:
        return np.zeros(len(self.ids)) if column is None else column / SCALE
