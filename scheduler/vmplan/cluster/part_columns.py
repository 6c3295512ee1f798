"""Which hosts have cells and devices with room for a VM: `Layout.ways`, for all hosts at once."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from vmplan.cluster.parts import Layout, Need, cell_share, in_cell, on_device, resource_of
from vmplan.cluster.resources import SCALE

_Mask = NDArray[np.bool_]
_Room = Mapping[str, NDArray[np.float64]]


class PartColumns:
    """What is fixed about the hosts' cells and devices. Their room is in `Columns.free`."""

    def __init__(self, layouts: Sequence[Layout], allocated: Iterable[str] = ()) -> None:
        """`allocated` is the parts that VMs hold, which their hosts may no longer have."""
        self.layouts = layouts
        """Each host's layout, by its row."""
        kinds = set(layouts)
        self.names = sorted({part for layout in kinds for part in layout.capacity}.union(allocated))
        """Every part that some host has. A host that lacks one has none of it free."""
        self.of_resource: dict[str, list[str]] = {}
        for part in self.names:
            self.of_resource.setdefault(resource_of(part), []).append(part)
        self.cells = np.array([layout.cells for layout in layouts], dtype=np.int64)
        self.in_cells = {
            name: np.array([name in layout.in_cells for layout in layouts])
            for name in sorted({name for layout in kinds for name in layout.in_cells})
        }
        """By resource, the hosts whose cells divide it."""
        self.devices = {
            name: np.array([layout.devices.get(name, 0) for layout in layouts], dtype=np.int64)
            for name in sorted({name for layout in kinds for name in layout.devices})
        }
        """By resource, each host's number of devices. Where that is 0, only the total counts."""
        self._most_cells = max((layout.cells for layout in kinds), default=0)
        self._most_devices = {name: int(counts.max()) for name, counts in self.devices.items()}

    def binds(self, need: Need) -> bool:
        """Whether a VM needs cells or devices, so that the hosts' totals do not decide its fit."""
        shape, cells = need
        return bool(cells) or any(name in self.devices for name, _ in shape)

    def fit(self, need: Need, room: _Room) -> _Mask:
        """The hosts on which a VM has an allocation within `room`."""
        shape, cells = need
        mask = self._cells_fit(need, room) if cells else np.ones(len(self.cells), dtype=np.bool_)
        for name, units in shape:
            if name in self.devices:
                mask &= self._devices_fit(name, units, room)
        return mask

    def times(self, need: Need, room: _Room) -> NDArray[np.float64]:
        """An upper bound on how many such VMs each host's cells and devices can hold."""
        (shape, cells), most = need, np.full(len(self.cells), np.inf)
        inside = [(name, units) for name, units in shape if name in self.in_cells]
        if cells and inside:
            pieces = np.zeros(len(most))
            for cell in range(self._most_cells):
                each = [
                    np.where(
                        self.in_cells[name],
                        room.get(in_cell(name, cell), 0.0) // cell_share(units, cells),
                        np.inf,
                    )
                    for name, units in inside
                ]
                pieces += np.min(each, axis=0).clip(0)
            most = np.floor(pieces / cells)
        for name, units in shape:
            if name in self.devices:
                share, free = units % SCALE or SCALE, self._of_devices(name, room)
                times = (free.clip(0) // share).sum(axis=0) // -(-units // SCALE)
                most = np.minimum(most, np.where(self.devices[name], times, np.inf))
        return most

    def _of_devices(self, name: str, room: _Room) -> NDArray[np.float64]:
        return np.array([room[on_device(name, each)] for each in range(self._most_devices[name])])

    def _cells_fit(self, need: Need, room: _Room) -> _Mask:
        shape, cells = need[0], need[1] or 1
        shares = [
            (name, cell_share(units, cells)) for name, units in shape if name in self.in_cells
        ]
        roomy = np.zeros(len(self.cells), dtype=np.int64)
        for cell in range(self._most_cells):
            enough = self.cells > cell
            for name, share in shares:
                enough &= (room.get(in_cell(name, cell), 0.0) >= share) | ~self.in_cells[name]
            roomy += enough
        divided = np.any([self.in_cells[name] for name, _ in shares], axis=0)
        return np.asarray((roomy >= cells) & divided)

    def _devices_fit(self, name: str, units: int, room: _Room) -> _Mask:
        free, (whole, share) = self._of_devices(name, room), divmod(units, SCALE)
        enough = (free >= SCALE).sum(axis=0) >= whole
        if share:
            enough &= (free >= share).sum(axis=0) > whole
        return np.asarray(enough | (self.devices[name] == 0))
