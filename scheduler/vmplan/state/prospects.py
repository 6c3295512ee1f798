"""Which VMs of a lost host some other host could take, by the search that judges N+1."""

import functools
import itertools
from collections.abc import Iterable

from vmplan.planners.losses.rehoming import Rehoming
from vmplan.planners.losses.roster import HostedVM, Kinds, restarts
from vmplan.planners.snapshot import Snapshot
from vmplan.state.state import State
from vmplan.values import some

_VMS_ASKED = 3


def while_unschedulable(snapshot: Snapshot, vms: Iterable[str], row: int) -> str:
    """A clause on the unschedulable hosts that might take a host's stranded VMs, if any."""
    if (hosts := snapshot.hosts).schedulable.all():
        return ""
    kinds, rehoming, unschedulable = Kinds(), Rehoming(snapshot), set[int]()
    for vm in itertools.islice(filter(snapshot.vms.__contains__, vms), _VMS_ASKED):
        rows = rehoming.large_enough(kinds.of(snapshot, snapshot.vms[vm], hosts.hosts[row].cluster))
        unschedulable.update(rows[~hosts.schedulable[rows] & (rows != row)].tolist())
    names = some(hosts.ids[each] for each in sorted(unschedulable))
    verb = "takes" if len(unschedulable) == 1 else "take"
    return f" while {names} {verb} no new VMs" if unschedulable else ""


class Prospects:
    """Answers for the state as it is at the first question. Room that is in use may come free."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._kinds = Kinds()

    def stranded(self, host: str) -> set[str]:
        """The VMs that the host's loss would restart, but that no other host could take."""
        guests = [
            self._guest(vm, host) for vm in sorted(self._state.inventory.hosts[host].residents)
        ]
        return set(self._rehoming.find(guests, self._snapshot.hosts.rows[host]).stranded)

    def while_unschedulable(self, vm: str, host: str) -> str:
        return while_unschedulable(self._snapshot, [vm], self._snapshot.hosts.rows[host])

    def any_restarts(self, host: str) -> bool:
        """Whether a fence of an unreachable host would start any of its VMs elsewhere."""
        inventory = self._state.inventory
        lost = [vm for vm in inventory.hosts[host].residents if restarts(inventory.vms[vm])]
        for vm in lost:  # One VM that is tied to no other usually spares the search.
            kind = self._guest(vm, host).kind
            if (
                kind
                and not (kind.load_dependent or vm in inventory.affinity.terms)
                and len(self._rehoming.able(kind))
            ):
                return True
        return bool(lost) and not self.stranded(host).issuperset(lost)

    def _guest(self, vm: str, host: str) -> HostedVM:
        snapshot, record = self._snapshot, self._snapshot.vms[vm]
        return HostedVM(record, self._kinds.on_host(snapshot, record, snapshot.hosts.rows[host]))

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return self._state.snapshot()

    @functools.cached_property
    def _rehoming(self) -> Rehoming:
        return Rehoming(self._snapshot)
