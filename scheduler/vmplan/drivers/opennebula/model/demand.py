"""What a VM that needs a host asks for, with its ranks checked and rank.conf's defaults applied."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vmplan import values
from vmplan.cluster.rules import expressions
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.records import OneVM
from vmplan.drivers.opennebula.model.request import Candidates, IDs
from vmplan.errors import InputError

_LEADING_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")

Warn = Callable[[str], None]


class NIC(NamedTuple):
    id: int
    networks: IDs
    rank: str


class OneDemand:
    def __init__(self, vm: OneVM, candidates: Candidates, conf: RankConf, warn: Warn) -> None:
        self.vm = vm
        self.migrates = vm.resident
        self.priority = priority_of(vm, warn)
        self.hosts = candidates.hosts
        self.rank = _rank(vm.rank, conf.host_rank, "SCHED_RANK", warn)
        self.datastores = candidates.datastores
        if self.migrates and vm.datastore is not None:
            self.datastores = (vm.datastore,)
        self.datastore_rank = _rank(vm.datastore_rank, conf.datastore_rank, "SCHED_DS_RANK", warn)
        self.system_disk = vm.system_disk + int(vm.memory * conf.memory_scale)
        self.image_disks: Mapping[int, int] = {}
        self.nics: list[NIC] = []
        # A VM that has run before already has its image clones and its leases.
        if not (self.migrates or vm.resumes):
            self.image_disks = vm.image_disks
            for nic, given in sorted(vm.auto_nics.items()):
                rank = _rank(given, conf.network_rank, f"SCHED_RANK of NIC {nic}", warn)
                self.nics.append(NIC(nic, candidates.networks.get(nic, ()), rank))


AffinityGroup = Sequence[OneDemand]
"""VMs that must go to one host together or not at all. A VM without affinity is a group of one."""


def _rank(text: str, default: str, what: str, warn: Warn) -> str:
    try:
        return expressions.rank(text).text or default
    except InputError as error:
        warn(f"{what} is ignored: {error}")
        return default


def priority_of(vm: OneVM, warn: Warn = lambda _: None) -> float:
    """The number that USER_PRIORITY begins with, or 0."""
    found = _LEADING_NUMBER.match(vm.priority or "0")
    if found and math.isfinite(priority := float(found[0])):
        return priority
    warn(f"USER_PRIORITY is ignored: {values.shown(vm.priority)} is not a number")
    return 0
