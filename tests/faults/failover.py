"""Checks that a host is powered off only when it should be, and fenced only when it is off.

That no VM runs twice is checked where jobs start, as for any other cause.
"""

from collections.abc import Iterator

import attrs

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import Database, RowDict
from vmplan.state.persistence.tables import ACTIONS, HOSTS

_TOGETHER = 600.0


@attrs.define(eq=False)
class FailoverChecker:
    _cloud: Cloud
    _db: Database
    _fleet: Fleet
    _injector: FaultInjector
    by_hand: set[str] = attrs.Factory(set)
    """The hosts that an operator is fencing."""
    unannounced: set[str] = attrs.Factory(set)
    """The hosts that were switched on again, which no inventory has told the controller yet."""
    _lost: dict[str, tuple[str, float]] = attrs.Factory(dict)
    """How each lost host is lost, and since when."""
    _fenced: set[str] = attrs.Factory(set)
    _sends: dict[int, int] = attrs.Factory(dict)

    def committed(self) -> None:
        db = self._db
        statuses = {host: db.host_status(host) for host in db.keys(HOSTS)}
        fenced = {host for host, status in statuses.items() if status.get("hold") == "fenced"}
        for host in sorted(fenced - self._fenced - self.by_hand):
            self._injector.counts["failover"] += 1
            if host not in self._fleet.down | self.unannounced:
                self._injector.fail(f"{host} is fenced, although it is on")
        self._fenced = fenced
        before, self._lost = self._lost, {}
        for host, status in statuses.items():
            if how := status.get("lost", "").partition(":")[0]:
                same = host in before and before[host][0] == how
                self._lost[host] = before[host] if same else (how, db.committed_at)
            elif host in before:
                self.unannounced.discard(host)
            if status.get("failover") == "outage":
                self._injector.counts["outage"] += 1
        rows = db.rows(ACTIONS)
        for row in rows:
            if row["sends"] > self._sends.get(row["id"], 0):
                self._sends[row["id"]] = row["sends"]
                faults = self._of_fence(row) if _is_fence(row) else self._of_other(row, rows)
                for fault in faults:
                    self._injector.fail(f"#{row['id']} is sent, although {fault}")

    def _of_other(self, row: RowDict, rows: list[RowDict]) -> Iterator[str]:
        for fence in filter(_is_fence, rows):
            if fence["state"] != "ready" and fence["host"] in (row["host"], row["source"]):
                yield f"{fence['host']} may go off at any moment"

    def _of_fence(self, row: RowDict) -> Iterator[str]:
        host, wait = row["host"], self._cloud.settings["fence_after"]
        how, since = self._lost.get(host, ("", 0))
        if host not in (self._cloud.fenceable or [host]):
            yield f"the driver cannot power {host} off"
        elif wait is None or how != "unreachable" or host in self._fenced:
            yield f"{host} is not to be powered off"
        elif Fault.CLOCK_BACK not in self._injector.counts:
            if self._db.committed_at - since < wait - 1e-6:
                yield f"{host} has not been unreachable for long enough"
            # Of five hosts or fewer, two are too many.
            for other, (_, time) in self._lost.items():
                near = self._cloud.hosts[other].cluster == self._cloud.hosts[host].cluster
                held = self._db.host_status(other).get("hold") in ("cordoned", "being drained")
                if other != host and near and not held and time > since - _TOGETHER:
                    yield f"{other} has vanished together with {host}"


def _is_fence(row: RowDict) -> bool:
    return bool(row["operation"] == "fence")
