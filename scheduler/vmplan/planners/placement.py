"""A host for each waiting VM, by priority and then by age.

Every choice sees the ones before it. A VM that fits nowhere is skipped and holds up no other.
Ties go to the lowest host ID, so equal input gives an equal plan.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import attrs
import numpy as np
from numpy.typing import ArrayLike

from vmplan import values
from vmplan.cluster.columns import Columns, Floats, HostColumns, Mask
from vmplan.cluster.resources import Shape
from vmplan.cluster.vm import VM, VMRecord
from vmplan.errors import InputError

Scorer = Callable[[VM, HostColumns], ArrayLike]
"""One number for each host. The highest among those that fit wins."""
Filter = Callable[[VM, HostColumns], ArrayLike]
"""One truth value for each host: may the VM go there?"""
Policy = Literal["spread", "pack"] | Scorer

_SIGNS = {"spread": -1.0, "pack": 1.0}


class Choice(NamedTuple):
    record: VMRecord
    host: str | None
    veto: str = ""


class _Veto(Exception):
    """The embedder's code left a VM without a host."""


@attrs.frozen
class Placement:
    policy: Policy = "spread"
    filters: tuple[Filter, ...] = ()

    def __attrs_post_init__(self) -> None:
        if not callable(self.policy) and self.policy not in list(_SIGNS):
            shown = values.shown(self.policy)
            raise InputError(f"policy must be spread, pack or a function, not {shown}")
        for index, check in enumerate(self.filters):
            if not callable(check):
                raise InputError(f"filters[{index}] must be a function, not {values.shown(check)}")
            _refuse_async(check, f"filters[{index}]")
        _refuse_async(self.policy, "policy")

    def choices(self, hosts: Columns, waiting: Iterable[VMRecord], now: float) -> Iterator[Choice]:
        """Choose hosts, using up `hosts`. A VM without one appears only if it has or had a veto.

        So the caller gets a turn after each VM that the embedder's code has spent time on.
        """
        due = [record for record in waiting if record.retry_at <= now]
        due.sort(key=lambda record: (-record.vm.priority, record.order))
        clusters: dict[str, Mask] = {}
        # Free capacity only shrinks within a cycle, so a size that found no room never will.
        hopeless: set[tuple[Shape, str | None]] = set()
        for record in due:
            vm = record.vm
            row, veto = None, ""
            if (record.shape, vm.cluster) not in hopeless:
                mask = hosts.fits(record.shape)
                if vm.cluster is not None:
                    if vm.cluster not in clusters:
                        clusters[vm.cluster] = hosts.in_cluster(vm.cluster)
                    mask &= clusters[vm.cluster]
                if not mask.any():
                    hopeless.add((record.shape, vm.cluster))
                else:
                    try:
                        row = self._best(record, hosts, mask)
                    except _Veto as error:
                        veto = values.remark(error)
            if row is not None:
                hosts.take(row, record.shape)
                yield Choice(record, hosts.ids[row])
            elif veto or record.veto:
                yield Choice(record, None, veto)

    def _best(self, record: VMRecord, hosts: Columns, mask: Mask) -> int:
        vm = record.vm
        for check in self.filters:
            mask &= _ask("filter", check, vm, hosts, mask) != 0
            if not mask.any():
                raise _Veto(f"the filter {_name(check)} rejects every host that has room")
        if record.failed_on and (untried := hosts.without(mask, record.failed_on)).any():
            mask = untried
        if isinstance(self.policy, str):
            scores = hosts.load_for(record.shape) * _SIGNS[self.policy]
            return int(np.where(mask, scores, -np.inf).argmax())
        rows = np.flatnonzero(mask)
        return int(rows[_ask("scorer", self.policy, vm, hosts, mask)[rows].argmax()])


def _ask(role: str, function: Filter | Scorer, vm: VM, hosts: Columns, mask: Mask) -> Floats:
    try:
        answer = function(vm, HostColumns(hosts))
        cells = np.asarray(answer)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Not even `sys.exit()` in a plug-in stops the controller.
        raise _Veto(f"the {role} {_name(function)} failed: {values.fault(error)}") from error
    # Left to itself numpy reads None as NaN and "1" as 1, and stretches one cell over every host.
    if cells.dtype.kind not in "biuf" or cells.shape not in ((), mask.shape):
        wanted = f"a number or a truth value for each of the {len(mask)} hosts"
        raise _Veto(f"the {role} {_name(function)} gave {values.shown(answer)}, not {wanted}")
    column = np.broadcast_to(cells.astype(np.float64), mask.shape)
    if np.isnan(column[mask]).any():
        raise _Veto(f"the {role} {_name(function)} gave NaN for a host that has room")
    return column


def _refuse_async(function: object, what: str) -> None:
    if inspect.iscoroutinefunction(function):
        raise InputError(f"{what} must be a plain function, not an async one")


def _name(function: Filter | Scorer) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
