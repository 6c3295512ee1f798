"""The hosts, datastore and networks that oned's latest request allows each VM.

Candidates are valid only for the VM as oned evaluated it. A VM whose owner, requirements, size or
host has changed since then has no offer. The controller counts CPU and memory, and the
`ResourceTracker` here counts everything else.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import anyio
import numpy as np

from vmplan import values
from vmplan.cluster.columns import Mask
from vmplan.drivers.opennebula.controller.disk_space import DiskCharges
from vmplan.drivers.opennebula.model.demand import OneDemand
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.drivers.opennebula.model.request import IDs, SchedulerRequest
from vmplan.drivers.opennebula.model.storage import DiskUse
from vmplan.drivers.opennebula.model.tracker import Decision, ResourceTracker
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, memberships
from vmplan.errors import ActionFailed

log = logging.getLogger("vmplan")

_RESERVATION_TTL = 3600.0
"""Seconds that resources stay reserved for an affined VM whose own migration never comes."""


class Offer(NamedTuple):
    demand: OneDemand
    hosts: tuple[str, ...]
    """The hosts that oned allows, and that have the disk space, leases and devices for the VM."""
    shortage: str
    """Why `hosts` is empty."""


class _Reserved(NamedTuple):
    """Resources reserved for a VM on the host to which its affined `leader` has been sent."""

    leader: int
    host: int
    uses: list[DiskUse]
    until: float


class Offers:
    def __init__(self, request: SchedulerRequest, conf: RankConf, charges: DiskCharges) -> None:
        self.request = request
        self.members = memberships(request.groups.values())
        self._claims: dict[int, Decision] = {}
        self._arrived: dict[int, Decision] = {}
        self._reserved: dict[int, _Reserved] = {}
        self._conf, self._charges = conf, charges
        self._warned: set[tuple[int, str]] = set()
        hosts = [host for _, host in sorted(request.hosts.items()) if host.usable]
        self._rows = {host.id: row for row, host in enumerate(hosts)}
        self._names = [str(host.id) for host in hosts]
        self._tracker = ResourceTracker(request, hosts, conf)
        # Most VMs have one of a few candidate lists, and so can share one mask and one tuple.
        self._listed = functools.lru_cache(1024)(self._mask)
        self._named = functools.lru_cache(1024)(self._name)

    def of(self, vm: OneVM) -> Offer | None:
        """The offer for a freshly read VM. None if the request has no candidates valid for it."""
        evaluated, candidates = self.request.vms.get(vm.id), self.request.candidates.get(vm.id)
        if evaluated is None or candidates is None or not evaluated.wants_host:
            return None
        if _match_key(evaluated) != _match_key(vm) or not candidates.complete:
            return None
        demand = OneDemand(vm, candidates, self._conf, functools.partial(self._warn, vm.id))
        if (decision := self._claims.get(vm.id)) is not None:
            return Offer(demand, (str(decision.host),), "")
        among = self._candidate_mask(demand)
        hosts = self._named((among & self._tracker.allows([demand])).tobytes())
        return Offer(demand, hosts, "" if hosts else self._shortage(demand, among))

    def for_all(self, group: Sequence[Offer]) -> tuple[str, ...]:
        """The hosts that can take all these VMs at once."""
        demands = [offer.demand for offer in group]
        mask = self._tracker.allows(demands)
        for demand in demands:
            mask &= self._candidate_mask(demand)
        return self._name(mask.tobytes())

    def claim(self, offer: Offer, host: str) -> Decision:
        """Claim a VM's resources, once. Raises `ActionFailed` if the host is not on offer."""
        demand = offer.demand
        if host not in offer.hosts:
            among = self._candidate_mask(demand) & np.array([name == host for name in self._names])
            if among.any():
                raise ActionFailed(self._shortage(demand, among), blame="nobody")
            allowed = values.some(offer.hosts) or "none"
            why = f"oned does not allow it on host {host}; it allows {allowed}"
            raise ActionFailed(why, blame="nobody")
        vm, reserved = demand.vm.id, self._reserved.pop(demand.vm.id, None)
        if vm not in self._claims:
            self._charges.add(vm, self._add_claim(demand, int(host)), self._tracker.storage)
        elif reserved is not None:
            self._charges.add(vm, reserved.uses, self._tracker.storage)
        return self._claims[vm]

    def reserve(self, companions: Sequence[Offer], leader: Decision) -> None:
        """Reserve resources for the VMs that follow `leader`, so that no other VM takes them."""
        until = anyio.current_time() + _RESERVATION_TTL
        for demand in (offer.demand for offer in companions):
            if demand.vm.id not in self._claims:
                uses = self._add_claim(demand, leader.host)
                self._reserved[demand.vm.id] = _Reserved(leader.vm, leader.host, uses, until)

    def settle(self, vm: int, *, arrived: bool) -> None:
        """Note that a VM's action ended. A failed claim is released with the next request."""
        if (decision := self._claims.pop(vm, None)) is not None and arrived:
            self._arrived[vm] = decision
        for other, reserved in list(self._reserved.items()):
            if other == vm or (reserved.leader == vm and not arrived):
                del self._reserved[other]
                self._claims.pop(other, None)

    def carry_over(self, last: "Offers") -> None:
        """Repeat the claims and reservations in `last`, which this request may not reflect yet."""
        self._warned = {(vm, text) for vm, text in last._warned if vm in self.request.vms}
        self._charges.review(self._tracker.storage)
        counted: set[tuple[int, DiskUse]] = set()
        now = anyio.current_time()
        self._reserved = {vm: each for vm, each in last._reserved.items() if each.until > now}
        decisions = last._arrived | last._claims
        hosts = {vm: each.host for vm, each in decisions.items() if vm not in last._reserved}
        hosts |= {vm: reserved.host for vm, reserved in self._reserved.items()}
        for vm, host in hosts.items():
            offer = self.of(self.request.vms[vm]) if vm in self.request.vms else None
            if offer is not None and str(host) in offer.hosts:
                counted.update((vm, use) for use in self._add_claim(offer.demand, host))
                if vm not in last._claims and vm not in self._reserved:
                    del self._claims[vm]
            elif vm in self._reserved:
                for use in self._reserved[vm].uses:
                    self._tracker.storage.spend(use)
        self._charges.spend(self._tracker.storage, counted)

    def _add_claim(self, demand: OneDemand, host: int) -> list[DiskUse]:
        (decision,) = self._tracker.claim([demand], self._rows[host])
        self._claims[demand.vm.id] = decision
        return self._tracker.storage.uses(demand, decision.datastore, host)

    def _warn(self, vm: int, text: str) -> None:
        if (vm, text) not in self._warned:
            self._warned.add((vm, text))
            log.warning("VM %s: %s", vm, values.remark(text))

    def _candidate_mask(self, demand: OneDemand) -> Mask:
        return self._listed(self.members.get(demand.vm.id, NO_GROUP).allowed(demand.hosts))

    def _shortage(self, demand: OneDemand, among: Mask) -> str:
        reasons = "; ".join(self._tracker.refusals([demand], among))
        return reasons or "its role's host affinity allows none of its hosts"

    def _mask(self, hosts: IDs) -> Mask:
        mask = np.zeros(len(self._names), dtype=np.bool_)
        mask[[self._rows[host] for host in hosts if host in self._rows]] = True
        return mask

    def _name(self, mask: bytes) -> tuple[str, ...]:
        return tuple(name for name, allowed in zip(self._names, mask, strict=True) if allowed)


def _match_key(vm: OneVM) -> tuple[object, ...]:
    return vm.match_inputs, vm.resident, vm.host, vm.cpu, vm.memory
