"""What a VM that needs a host asks for, with its ranks checked and rank.conf's defaults applied."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import attrs

from vmplan import values
from vmplan.cluster.rules import expressions
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.drivers.opennebula.model.request import Candidates, IDs
from vmplan.errors import InputError

_LEADING_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class NIC(NamedTuple):
    id: int
    networks: IDs
    rank: str


@attrs.frozen(kw_only=True, eq=False)
class Demand:
    vm: OneVM
    migrates: bool
    priority: float
    hosts: IDs
    rank: str
    datastores: IDs
    datastore_rank: str
    system_disk: float
    image_disks: Mapping[int, int]
    nics: tuple[NIC, ...]


AffinityGroup = Sequence[Demand]
"""VMs that must go to one host together or not at all. A VM without affinity is a group of one."""


def demand_of(
    vm: OneVM, candidates: Candidates, conf: RankConf, warn: Callable[[str], None]
) -> Demand:
    def checked(rank: str, default: str, what: str) -> str:
        try:
            return expressions.rank(rank).text or default
        except InputError as error:
            warn(f"{what} is ignored: {error}")
            return default

    migrates = vm.resident
    # A VM that has run before already has its image clones and its leases.
    is_new = not (migrates or vm.resumes)
    datastores = candidates.datastores
    if migrates and vm.datastore is not None:
        datastores = (vm.datastore,)

    def nic(nic_id: int) -> NIC:
        rank = checked(vm.auto_nics[nic_id], conf.network_rank, f"SCHED_RANK of NIC {nic_id}")
        return NIC(nic_id, candidates.networks.get(nic_id, ()), rank)

    return Demand(
        vm=vm,
        migrates=migrates,
        priority=_priority(vm.priority, warn),
        hosts=candidates.hosts,
        rank=checked(vm.rank, conf.host_rank, "SCHED_RANK"),
        datastores=datastores,
        datastore_rank=checked(vm.datastore_rank, conf.datastore_rank, "SCHED_DS_RANK"),
        system_disk=vm.system_disk + int(vm.memory * conf.memory_scale),
        image_disks=vm.image_disks if is_new else {},
        nics=tuple(map(nic, sorted(vm.auto_nics))) if is_new else (),
    )


def _priority(text: str, warn: Callable[[str], None]) -> float:
    found = _LEADING_NUMBER.match(text or "0")
    if found and math.isfinite(priority := float(found[0])):
        return priority
    warn(f"USER_PRIORITY is ignored: {values.shown(text)} is not a number")
    return 0
