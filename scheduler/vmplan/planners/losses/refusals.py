"""The hosts that `headroom` has refused to requests, so that they are not searched again.

A host that is refused to a VM is refused to any that needs no less. That holds for the rest of a
cycle, in which room only shrinks, and in later cycles for as long as nothing has changed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vmplan.cluster.columns import Mask
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import excess
from vmplan.planners.losses.rehoming import RestartPlacement
from vmplan.planners.losses.roster import restarts
from vmplan.planners.survival import Seen

_MAX_KEPT = 10_000


class Objection(NamedTuple):
    """Why some VMs may not arrive."""

    target: int
    """The row that one of the VMs was to go to. Negative if a similar VM was refused before."""
    row: int
    """The row of the host whose loss is at stake."""
    placement: RestartPlacement
    reserved: bool = False
    """Whether it is an earlier request's reservation that leaves that loss unabsorbed."""
    stranded: Sequence[str] = ()
    """The VMs that no other host could then take. More room would not help."""
    short: bool = False
    """Whether that host was unprotected even without the arriving VMs."""
    scarce: str = ""
    """The resource that is lacking, if it is clear which."""

    @property
    def lacks_room(self) -> bool:
        return not (self.reserved or self.stranded)


class RefusedHosts(NamedTuple):
    record: VMRecord
    hosts: Mask
    objection: Objection


class Refusals:
    def __init__(self) -> None:
        self._seen: Seen | None = None
        self._own: dict[str, RefusedHosts] = {}
        self._plain: dict[str, RefusedHosts] = {}
        """The refusals of VMs without rules, which hold for larger VMs too."""

    def as_of(self, seen: Seen) -> "Refusals":
        """A copy for one cycle to add to. If anything has changed, all is forgotten first."""
        if self._seen is None or len(self._own) > _MAX_KEPT or not seen.is_like(self._seen):
            self._own, self._plain = {}, {}
        self._seen, other = seen, Refusals()
        other._own, other._plain = self._own.copy(), self._plain.copy()
        return other

    def add(self, refusal: RefusedHosts, *, plain: bool) -> None:
        self._own[vm := refusal.record.vm.id] = refusal
        if plain:
            self._plain[vm] = refusal

    def against(self, record: VMRecord, *, movable: bool) -> Iterator[RefusedHosts]:
        """The refusals that apply to a VM, its own first.

        A VM that is not `movable` needs no room for a restart, so fewer apply to it.
        """
        if (own := self._own.get(record.vm.id)) and _asked(own.record) == _asked(record):
            yield own
        for earlier, hosts, objection in self._plain.values():
            if (
                earlier.vm.cells in (None, record.vm.cells)
                and (not restarts(earlier) or (movable and restarts(record)))
                and not excess(earlier.shape, record.shape)
            ):
                # The earlier one has had its chance to reserve, and one reservation is enough.
                yield RefusedHosts(earlier, hosts, objection._replace(target=-1))


def _asked(record: VMRecord) -> object:
    return record.vm, record.shape, record.facts, record.copies
