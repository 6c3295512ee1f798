"""The rows of the last few commits, for the checks that judge a cycle's choices.

A cycle plans on a snapshot that may be some commits old. So those checks rely only on what holds
after every one of these commits.
"""

from collections import deque
from collections.abc import Container
from fnmatch import fnmatchcase
from typing import NamedTuple

import attrs

from tests.faults.cloud import Cloud
from tests.faults.headroom import STALENESS
from tests.faults.store import RESIDENT, Database, RowDict, parsed
from vmplan.cluster.vm import VM
from vmplan.state.persistence.tables import ACTIONS, APPLICATIONS, HOSTS, VMS

_NOT_PLAIN = "hold", "lost", "disabled", "resting_until", "fencing", "strays"
_OUTSIDE_CYCLES = "submit", "move", "resize", "rebalance"


class Commit(NamedTuple):
    time: float
    """By its controller's clock."""
    vms: list[RowDict]
    actions: list[RowDict]
    hosts: list[RowDict]
    applications: list[RowDict]

    def vm(self, name: str) -> RowDict:
        return next((row for row in self.vms if row["id"] == name), {})

    def plain_hosts(self) -> set[str]:
        """Those that take new VMs, and have no unknown guest."""
        return {
            row["id"] for row in self.hosts if not any(map(parsed(row["standing"]).get, _NOT_PLAIN))
        }

    def gangs(self) -> dict[str, str]:
        """The stored placeholders of each gang that has some."""
        cells = {row["id"]: row["placeholders"] for row in self.applications}
        return {name: cell for name, cell in cells.items() if parsed(cell)}

    def staying_on(self, host: str) -> set[str]:
        """The VMs on a host that have no open action, and are not about to get one."""
        here = (row for row in self.vms if row["host"] == host and row["state"] in RESIDENT)
        quiet = {row["id"] for row in here if not (row["released"] or row["errand"])}
        return quiet - {row["vm"] for row in self.actions}


def names(one: VM, other: VM) -> bool:
    """Whether a rule of one VM, hard or soft, names the other."""
    patterns = *one.conflicts, *one.replaces, *one.beside
    return any(fnmatchcase(other.id, pattern) for pattern in patterns)


@attrs.define(eq=False)
class RecentCommits:
    _cloud: Cloud
    _db: Database
    _drifted: Container[str]
    commits: deque[Commit] = attrs.Factory(lambda: deque(maxlen=STALENESS + 1))
    """Oldest first. The last is the present one."""
    planned: list[RowDict] = attrs.Factory(list)
    """The open actions that are new in the present commit."""
    _last_action: int = 0

    def committed(self) -> None:
        db = self._db
        tables = map(db.rows, (VMS, ACTIONS, HOSTS, APPLICATIONS))
        self.commits.append(Commit(db.committed_at, *tables))
        self.planned = [row for row in db.rows(ACTIONS) if row["id"] > self._last_action]
        if self.planned:
            self._last_action = max(row["id"] for row in self.planned)

    def is_first_try(self, action: RowDict) -> bool:
        """Whether an action deploys a request that had no host or reservation, and has no gang."""
        if (action["operation"], action["cause"]) != ("deploy", "request"):
            return False
        rows = [commit.vm(action["vm"]) for commit in self.commits][:-1]
        held = any(row.get(cell) for row in rows for cell in ("host", "reserved", "reserved_limit"))
        return not (held or self._cloud.gang_of(action["vm"]))

    def is_as_requested(self, name: str) -> bool:
        """Whether a VM has kept its size and its rules, and only vmplan has placed it."""
        cloud = self._cloud
        changed = name in cloud.resizes or name in cloud.earlier or name in self._drifted
        return not (changed or any(cloud.facts.get(name, ())))

    def has_no_rules(self, name: str) -> bool:
        """Whether a VM is as it was requested, and may take any host that has room."""
        vm, vms = self._cloud.vms[name], self._cloud.vms.values()
        of_hosts = vm.pin or vm.hosts or vm.requires or vm.cluster or vm.cells
        of_vms = vm.groups or vm.beside or vm.conflicts or vm.replaces
        if of_hosts or of_vms or "gpu" in vm.resources or not self.is_as_requested(name):
            return False
        return not any(names(other, vm) for other in vms)

    def vms_are_as_requested(self) -> bool:
        known = {row["id"] for commit in self.commits for row in commit.vms}
        return all(map(self.is_as_requested, known))

    def may_hide_a_refusal(self) -> bool:
        """Whether room may have gone since a snapshot, so that an earlier choice left no row."""
        first, *others = (
            (commit.plain_hosts(), [row["occupied"] for row in commit.hosts])
            for commit in self.commits
        )
        if any(each != first for each in others) or not self.vms_are_as_requested():
            return True
        return any(row["cause"] in _OUTSIDE_CYCLES for c in self.commits for row in c.actions)

    def plain_hosts(self) -> set[str]:
        return set.intersection(*(commit.plain_hosts() for commit in self.commits))

    def staying_on(self, host: str) -> list[VM]:
        """The VMs that every cycle must have seen on a host, in the size that they have now."""
        always = set.intersection(*(commit.staying_on(host) for commit in self.commits))
        return [self._cloud.vms[name] for name in sorted(always) if self.is_as_requested(name)]
