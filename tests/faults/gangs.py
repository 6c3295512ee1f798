"""Checks that gangs and rings are dealt with as a whole, and counts what reservations do.

Each check compares the rows of two consecutive commits.
"""

import json
from collections import defaultdict
from collections.abc import Iterator

from tests.faults.cloud import Cloud
from tests.faults.injector import FaultInjector
from tests.faults.store import RESIDENT, Database, RowDict
from vmplan.simulation.checker import capacity_violation
from vmplan.state.persistence.tables import ACTIONS, APPLICATIONS, HISTORY, VMS


class GangChecker:
    def __init__(self, cloud: Cloud, db: Database, injector: FaultInjector) -> None:
        self._cloud = cloud
        self._db = db
        self._injector = injector
        self._before: dict[str, RowDict] = {}
        self._new_before: set[str] = set()
        """The VMs that the last commit added. A cycle's snapshot may be older than that."""
        self._committed_at = 0.0
        self._forming: set[str] = set()
        """The gangs that had placeholders before this commit."""
        self._last_action = 0
        self._ran: set[str] = set()
        """The VMs that have been booked as on a host."""
        self._evicted: set[str] = set()
        """The gangs of which several members were preempted, until they start again."""

    def committed(self) -> None:
        db = self._db
        rows = {row["id"]: row for row in db.rows(VMS)}
        # An action may be planned and cancelled in one commit.
        new = [
            row for row in (*db.rows(ACTIONS), *db.rows(HISTORY)) if row["id"] > self._last_action
        ]
        self._last_action = max((row["id"] for row in new), default=self._last_action)
        by_gang: dict[str, list[RowDict]] = defaultdict(list)
        for action in new:
            if action["vm"] and (gang := self._cloud.gang_of(action["vm"])):
                by_gang[gang].append(action)
        for gang, actions in by_gang.items():
            members = [row for vm, row in rows.items() if self._cloud.gang_of(vm) == gang]
            for fault in (
                *self._split_start(gang, members, actions),
                *self._split_stop(gang, members, actions),
            ):
                self._injector.fail(f"gang {gang} {fault}")
        self._check_rings(rows, new)
        self._count(rows, new)
        self._ran.update(vm for vm, row in rows.items() if row["state"] in RESIDENT)
        self._new_before = rows.keys() - self._before.keys()
        self._before, self._committed_at = rows, db.committed_at
        self._forming = {name for name in db.keys(APPLICATIONS) if db.placeholders(name)}

    def _split_start(
        self, gang: str, members: list[RowDict], actions: list[RowDict]
    ) -> Iterator[str]:
        """A hard gang with no member on a host starts all that wait: at first, and after a loss."""
        deploys = [a for a in actions if a["operation"] == "deploy" and a["cause"] != "submit"]
        started = {action["vm"] for action in deploys}
        earlier = [row for vm, row in self._before.items() if self._cloud.gang_of(vm) == gang]
        hosted = [*earlier, *(row for row in members if row["id"] not in started)]
        if not started or any(row["host"] for row in hosted):
            return
        if gang in self._evicted and len(started & self._ran) > 1:
            self._evicted.remove(gang)
            self._injector.counts["gang that is evicted, regroups and starts again"] += 1
        left = {row["id"] for row in members if self._is_due(row)} - started
        if not started <= self._new_before:
            left -= self._new_before
        if any(self._cloud.gang_of(vm) == gang for vm in self._ran):
            started, left = started & self._ran, left & self._ran
        elif gang not in self._forming:  # It had its room, and its timeout passed with no start.
            return
        if (described := self._cloud.gang(gang)).hard:
            if left and 0 < len(started) < described.count:
                yield f"starts {sorted(started)} without {sorted(left)}"
            elif len(started) > 1:
                self._injector.counts["hard gang that starts as a whole"] += 1

    def _check_rings(self, rows: dict[str, RowDict], new: list[RowDict]) -> None:
        started = {a["vm"] for a in new if a["operation"] == "deploy" and a["cause"] != "submit"}
        for vm in started & self._cloud.rings.keys():
            other, host = self._cloud.rings[vm], self._before.get(vm, {}).get("host")
            if host and host == rows.get(vm, {}).get("host"):
                continue  # Its deploy is only renewed, since it needs no download any more.
            if other in started:
                self._injector.counts["VM that starts with its ring"] += 1
            elif not any(seen.get(other, {}).get("host") for seen in (self._before, rows)):
                self._injector.fail(f"{vm} starts without the rest of its ring")

    def _is_due(self, row: RowDict) -> bool:
        """Whether a VM waited before this commit too, and is in no pause after a failed deploy."""
        waits = row["state"] == self._before.get(row["id"], {}).get("state") == "waiting"
        return waits and row["retry_at"] <= self._committed_at

    def _split_stop(
        self, gang: str, members: list[RowDict], actions: list[RowDict]
    ) -> Iterator[str]:
        ends = [action for action in actions if action["operation"] == "terminate"]
        stopped = {action["vm"] for action in ends if action["cause"] == "preempt"}
        # A victim whose terminate has failed gets another, which is no new preemption.
        if all(self._before.get(vm, {}).get("errand") == "preempt" for vm in stopped):
            return
        staying = {row["id"] for row in members if row["host"] and not row["released"]}
        if spared := staying - stopped:
            yield f"loses {sorted(stopped)} to a preemption that spares {sorted(spared)}"
        elif len(stopped) > 1:
            self._evicted.add(gang)
            self._injector.counts["gang that is evicted"] += 1

    def _count(self, rows: dict[str, RowDict], new: list[RowDict]) -> None:
        """Count each kind of event once a seed at most, where it lasts over several commits."""
        db, counts = self._db, self._injector.counts
        apps = db.keys(APPLICATIONS)
        if any(row["reserved_limit"] for row in rows.values()):
            counts["seed in which a VM reserves under a limit"] = 1
        if any(rows[vm]["reserved"] for vm in self._cloud.rings.keys() & rows.keys()):
            counts["seed in which a ring reserves a host"] = 1
        if any(db.progress(app)["reserved_limit"] for app in apps):
            counts["seed in which a gang reserves under a limit"] = 1
        if any(p.reserved for app in apps for p in db.placeholders(app)):
            counts["seed in which a gang reserves a host"] = 1
        # A single VM's deploy is in the commit that evicts for it, and a gang's deploys come later.
        leaving = {vm for vm, row in self._before.items() if row["errand"] == "preempt"}
        steps = {a["operation"] for a in new if a["cause"] == "preempt" and a["vm"] not in leaving}
        if steps & {"terminate", "migrate"} and "deploy" not in steps:
            counts["gang that preempts"] += 1
        for action in new:
            if action["operation"] == "deploy" and self._uses_a_gap(action, rows):
                counts["VM that uses a gap"] += 1
            if (action["operation"], action["cause"]) == ("deploy", "repair"):
                counts["VM whose mates move so that it can start"] += 1

    def _uses_a_gap(self, deploy: RowDict, rows: dict[str, RowDict]) -> bool:
        """Whether a VM with a `ttl` takes room that is reserved for one which goes before it."""
        vm, host = self._cloud.vms[deploy["vm"]], deploy["host"]
        if vm.ttl is None or vm.pin or deploy["cause"] != "request":
            return False
        for name, row in rows.items():
            other = self._cloud.vms[name]
            goes_first = other.application == vm.application and other.priority >= vm.priority
            if goes_first and row["reserved"] == self._before.get(name, {}).get("reserved") == host:
                sizes = [json.loads(r["resources"]) for r in rows.values() if r["host"] == host]
                return bool(capacity_violation(self._cloud.hosts[host], other.resources, sizes))
        return False
