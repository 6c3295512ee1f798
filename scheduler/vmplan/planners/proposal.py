"""What planners decide. The state admits each choice whole or not at all."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vmplan.cluster.record import Errand, VMRecord


class Move(NamedTuple):
    record: VMRecord
    host: str | None
    """None: the VM is stopped, to wait for a host again."""
    after: tuple[str, ...] = ()
    """The VMs whose moves in the same choice must be done first."""


class Holding(NamedTuple):
    """Hosts for placeholders of a gang."""

    application: str
    order: int
    """Which application of that name, since a finished one can be added anew."""
    hosts: Mapping[int, str]


class Choice(NamedTuple):
    record: VMRecord
    """The VM as the planner saw it."""
    host: str | None = None
    """Where to deploy it, once `moves` are done."""
    moves: tuple[Move, ...] = ()
    errand: Errand = Errand.NONE
    """Why the moves are made."""
    note: Mapping[str, Any] | None = None
    """Fields of its record to change."""
    instead_of: int = 0
    """Its unsent deploy, which this one replaces."""
    placeholder: int | None = None
    """The placeholder of its gang that it is swapped in for."""
    holding: Holding | None = None
    """If so, `record` only stands for the placeholders."""
