"""Calling the embedder's scorer and filters. If one fails, only the VM at hand goes unplaced."""

import inspect
from collections.abc import Callable
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from vmplan import values
from vmplan.cluster.columns import Columns, Floats, HostColumns, Mask
from vmplan.cluster.vm import VM
from vmplan.errors import InputError

Scorer = Callable[[VM, HostColumns], ArrayLike]
"""One number for each host. The highest among those that fit wins."""
Filter = Callable[[VM, HostColumns], ArrayLike]
"""One truth value for each host: may the VM go there?"""
BuiltIn = Literal["spread", "pack"]
Policy = BuiltIn | Scorer


class Veto(Exception):
    """The embedder's code left a VM without a host."""


def built_in(policy: object) -> BuiltIn:
    """The policy to use where the embedder's scorer cannot run: `spread` stands in for it."""
    return "pack" if policy == "pack" else "spread"


def check(policy: Policy, filters: tuple[Filter, ...]) -> None:
    """Raise `InputError` unless the policy and the filters can be used."""
    if not callable(policy) and policy not in get_args(BuiltIn):
        raise InputError(f"policy must be spread, pack or a function, not {values.shown(policy)}")
    for index, function in enumerate(filters):
        if not callable(function):
            raise InputError(f"filters[{index}] must be a function, not {values.shown(function)}")
        if inspect.iscoroutinefunction(function):
            raise InputError(f"filters[{index}] must be a plain function, not an async one")
    if inspect.iscoroutinefunction(policy):
        raise InputError("policy must be a plain function, not an async one")


def filtered(filters: tuple[Filter, ...], vm: VM, hosts: Columns, mask: Mask) -> Mask:
    """The hosts of `mask` that every filter accepts. Raises `Veto` if there are none."""
    for function in filters:
        mask = mask & (ask("filter", function, vm, hosts, mask) != 0)
        if not mask.any():
            raise Veto(f"the filter {_name(function)} rejects every host that has room")
    return mask


def ask(role: str, function: Filter | Scorer, vm: VM, hosts: Columns, mask: Mask) -> Floats:
    """Call a filter or a scorer, and check its answer. Raises `Veto` for any fault."""
    try:
        answer = function(vm, HostColumns(hosts))
        array = np.asarray(answer)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Not even `sys.exit()` in a plug-in stops the controller.
        raise Veto(f"the {role} {_name(function)} failed: {values.fault(error)}") from error
    # Unchecked, numpy would read None as NaN and "1" as 1, and stretch one entry over every host.
    if array.dtype.kind not in "biuf" or array.shape not in ((), mask.shape):
        wanted = f"a number or a truth value for each of the {len(mask)} hosts"
        raise Veto(f"the {role} {_name(function)} gave {values.shown(answer)}, not {wanted}")
    column = np.broadcast_to(array.astype(np.float64), mask.shape)
    if np.isnan(column[mask]).any():
        raise Veto(f"the {role} {_name(function)} gave NaN for a host that has room")
    return column


def _name(function: Filter | Scorer) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
