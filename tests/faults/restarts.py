"""Checks that no request or drain takes the room in which a lost host's VMs could restart.

A cycle that gives a VM a host has seen room for it there. So, however old its snapshot, it has also
seen room for lost VMs that together are no larger.
"""

from collections import Counter

import attrs

from tests.faults.cloud import Cloud
from tests.faults.injector import Fault, FaultInjector
from tests.faults.recent import RecentCommits
from tests.faults.store import Database, RowDict, parsed
from vmplan.state.persistence.tables import VMS

_FIRST_CLAIM = 300.0
_YIELDING = ("deploy", "request"), ("migrate", "drain")


@attrs.define(eq=False)
class RestartChecker:
    _cloud: Cloud
    _db: Database
    _recent: RecentCommits
    _injector: FaultInjector

    def committed(self) -> None:
        recent, injector = self._recent, self._injector
        for action in recent.planned:
            if (action["operation"], action["cause"]) == ("deploy", "restart"):
                if any(row["state"] == "waiting" for row in self._db.rows(VMS)):
                    injector.counts["restart while other VMs wait"] += 1
            elif (lost := self._lost_from(action["cluster"])) and self._takes_room_of(action, lost):
                injector.fail(
                    f"{action['vm']} goes to {action['host']} for a {action['cause']}, "
                    f"although {', '.join(lost)} could restart there"
                )

    def _lost_from(self, cluster: str) -> list[str]:
        """The VMs that wait to restart in a cluster. Empty unless all plainly go first."""
        commits = self._recent.commits
        if not any(row["last_cluster"] for row in commits[-1].vms):
            return []
        rows = (row for commit in commits for row in commit.vms if row["state"] == "waiting")
        lost = sorted({row["id"] for row in rows if row["last_cluster"] == cluster})
        return lost if all(map(self._goes_first, lost)) else []

    def _goes_first(self, name: str) -> bool:
        commits = self._recent.commits
        if self._cloud.vms[name].application or Fault.CLOCK_BACK in self._injector.counts:
            return False
        return self._recent.has_no_rules(name) and all(
            (row := commit.vm(name))
            and (row["state"], row["reason"]) == ("waiting", "lost")
            and row["retry_at"] <= commits[0].time
            and commits[-1].time < row["seen_at"] + _FIRST_CLAIM
            and not any(action["vm"] == name for action in commit.actions)
            for commit in commits
        )

    def _takes_room_of(self, action: RowDict, lost: list[str]) -> bool:
        cloud, recent = self._cloud, self._recent
        if (action["operation"], action["cause"]) not in _YIELDING or recent.may_hide_a_refusal():
            return False
        # An unknown guest may have a lost VM's name, which keeps that VM from starting.
        if any(parsed(row["standing"]).get("strays") for c in recent.commits for row in c.hosts):
            return False
        need = sum((Counter(cloud.vms[name].resources) for name in lost), Counter[str]())
        fits = need <= Counter(cloud.vms[action["vm"]].resources)
        return fits and self._was_free(action["host"])

    def _was_free(self, host: str) -> bool:
        """False if the cycle may itself have made room on a host, after its restarts."""
        for commit in self._recent.commits:
            if commit.gangs():
                return False
            for row in commit.actions:
                evicts = row["cause"] == "preempt" and row["host"] == host
                older = row not in self._recent.planned
                movable = row["operation"] == "deploy" and not row["sends"] and older
                if evicts or row["source"] == host or (movable and row["host"] == host):
                    return False
        return True
