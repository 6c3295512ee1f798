"""Where oned's latest request lets each VM go, and with which datastore and networks.

A list counts only for the VM that oned judged: one whose owner, requirements, size or host has
changed since has none. The controller counts CPU and memory; all else is in the books here.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import anyio
import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.controller.space import Charges
from vmplan.drivers.opennebula.model.demand import Demand, demand_of
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.drivers.opennebula.model.request import IDs, Request
from vmplan.drivers.opennebula.model.storage import DiskUse
from vmplan.drivers.opennebula.model.tracker import Decision, ResourceTracker
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, memberships
from vmplan.errors import ActionFailed

log = logging.getLogger("vmplan")

_KEPT_FOR = 3600.0
"""How long room is kept for an affined VM whose own migration never comes."""


class Offer(NamedTuple):
    demand: Demand
    hosts: tuple[str, ...]
    """Those that oned allows, and that have the disk space, leases and devices for it."""
    lack: str
    """Why there are none."""


class _Kept(NamedTuple):
    """Room that is kept for a VM on the host to which its affined `leader` has been sent."""

    leader: int
    host: int
    uses: list[DiskUse]
    until: float


class Offers:
    def __init__(
        self, request: Request, conf: RankConf, charges: Charges, last: "Offers | None" = None
    ) -> None:
        """oned may have written `request` before it heard of what was taken from `last`."""
        self.request = request
        self.members = memberships(request.groups.values())
        self._taken: dict[int, Decision] = {}
        self._landed: dict[int, Decision] = {}
        self._kept: dict[int, _Kept] = {}
        self._conf, self._charges = conf, charges
        self._warned: set[tuple[int, str]] = set()
        hosts = [host for _, host in sorted(request.hosts.items()) if host.usable]
        self._rows = {host.id: row for row, host in enumerate(hosts)}
        self._names = [str(host.id) for host in hosts]
        self._books = ResourceTracker(request, hosts, conf)
        # Most VMs have one of a few lists, and then share one tuple of names.
        self._listed = functools.lru_cache(1024)(self._mask)
        self._named = functools.lru_cache(1024)(self._name)
        if last is not None:
            self._carry_over(last)

    def of(self, vm: OneVM) -> Offer | None:
        """`vm` is as oned has it now. None if oned has not judged that."""
        judged, candidates = self.request.vms.get(vm.id), self.request.candidates.get(vm.id)
        if judged is None or candidates is None or not judged.wants_host:
            return None
        # Where a list is empty, oned has refused the VM and told its owner why.
        lists = candidates.hosts, candidates.datastores, *candidates.networks.values()
        if _facts(judged) != _facts(vm) or not all(lists):
            return None
        demand = demand_of(vm, candidates, self._conf, functools.partial(self._warn, vm.id))
        if (decision := self._taken.get(vm.id)) is not None:
            return Offer(demand, (str(decision.host),), "")
        among = self._among(demand)
        hosts = self._named((among & self._books.allows([demand])).tobytes())
        return Offer(demand, hosts, "" if hosts else self._lack(demand, among))

    def for_all(self, party: Sequence[Offer]) -> tuple[str, ...]:
        """The hosts that can take all these VMs at once."""
        demands = [offer.demand for offer in party]
        mask = self._books.allows(demands)
        for demand in demands:
            mask &= self._among(demand)
        return self._name(mask.tobytes())

    def take(self, offer: Offer, host: str) -> Decision:
        """Enter a VM in the books, once. Raises `ActionFailed` if the host is not on offer."""
        demand = offer.demand
        if host not in offer.hosts:
            among = self._among(demand) & np.array([name == host for name in self._names])
            if among.any():
                raise ActionFailed(self._lack(demand, among), blame="nobody")
            allowed = values.some(offer.hosts) or "none"
            why = f"oned does not allow it on host {host}; it allows {allowed}"
            raise ActionFailed(why, blame="nobody")
        vm, kept = demand.vm.id, self._kept.pop(demand.vm.id, None)
        if vm not in self._taken:
            self._charges.add(vm, self._enter(demand, int(host)), self._books.storage)
        elif kept is not None:
            self._charges.add(vm, kept.uses, self._books.storage)
        return self._taken[vm]

    def keep(self, followers: Sequence[Offer], leader: Decision) -> None:
        """Keep room for the VMs that `for_all` allowed, or others could take it before they go."""
        until = anyio.current_time() + _KEPT_FOR
        for demand in (offer.demand for offer in followers):
            if demand.vm.id not in self._taken:
                uses = self._enter(demand, leader.host)
                self._kept[demand.vm.id] = _Kept(leader.vm, leader.host, uses, until)

    def settle(self, vm: int, *, arrived: bool) -> None:
        """Its action has ended. What it took comes free with the next request, if it failed."""
        if (decision := self._taken.pop(vm, None)) is not None and arrived:
            self._landed[vm] = decision
        for other, kept in list(self._kept.items()):
            if other == vm or (kept.leader == vm and not arrived):
                del self._kept[other]
                self._taken.pop(other, None)

    def _carry_over(self, last: "Offers") -> None:
        """Enter what we have taken that this request may not show."""
        self._warned = {(vm, text) for vm, text in last._warned if vm in self.request.vms}
        self._charges.review(self._books.storage)
        counted: set[tuple[int, DiskUse]] = set()
        now = anyio.current_time()
        self._kept = {vm: kept for vm, kept in last._kept.items() if kept.until > now}
        hosts = {
            vm: d.host for vm, d in (last._landed | last._taken).items() if vm not in last._kept
        }
        hosts |= {vm: kept.host for vm, kept in self._kept.items()}
        for vm, host in hosts.items():
            offer = self.of(self.request.vms[vm]) if vm in self.request.vms else None
            if offer is not None and str(host) in offer.hosts:
                counted.update((vm, use) for use in self._enter(offer.demand, host))
                if vm not in last._taken and vm not in self._kept:
                    del self._taken[vm]
            elif vm in self._kept:
                for use in self._kept[vm].uses:
                    self._books.storage.spend(use)
        self._charges.spend(self._books.storage, counted)

    def _enter(self, demand: Demand, host: int) -> list[DiskUse]:
        (decision,) = self._books.claim([demand], self._rows[host])
        self._taken[demand.vm.id] = decision
        return self._books.storage.uses(demand, decision.datastore, host)

    def _warn(self, vm: int, text: str) -> None:
        if (vm, text) not in self._warned:
            self._warned.add((vm, text))
            log.warning("VM %s: %s", vm, values.remark(text))

    def _among(self, demand: Demand) -> Mask:
        return self._listed(self.members.get(demand.vm.id, NO_GROUP).allowed(demand.hosts))

    def _lack(self, demand: Demand, among: Mask) -> str:
        causes = "; ".join(self._books.refusals([demand], among))
        return causes or "its role's host affinity allows none of its hosts"

    def _mask(self, hosts: IDs) -> Mask:
        mask = np.zeros(len(self._names), dtype=np.bool_)
        mask[[self._rows[host] for host in hosts if host in self._rows]] = True
        return mask

    def _name(self, mask: bytes) -> tuple[str, ...]:
        return tuple(name for name, allowed in zip(self._names, mask, strict=True) if allowed)


def _facts(vm: OneVM) -> tuple[object, ...]:
    return vm.match_inputs, vm.resident, vm.host, vm.cpu, vm.memory
