"""Checks that the controller obeys what it has been told when it sends, and tells its driver.

These checks run at the commit that marks an action as sent, since later news cannot recall it.
"""

import json
from collections import Counter
from collections.abc import Iterator

from tests.faults.cloud import OUTSIDE, Cloud, data_of
from tests.faults.driver import FAILED_DOWNLOAD, REFUSALS
from tests.faults.fleet import Fleet
from tests.faults.history import HistoryChecker
from tests.faults.injector import FaultInjector
from tests.faults.store import Database, RowDict
from vmplan.cluster.facts import Facts
from vmplan.plan.action import Action
from vmplan.simulation.checker import Resources, capacity_violation
from vmplan.state.persistence.tables import ACTIONS, HOSTS, PLANS, VM_DATA, VMS

_MOST_REPEATS = 40
"""How often one VM's deploy, or one download, may be planned. Faults call for far fewer."""


class DispatchChecker:
    def __init__(
        self,
        cloud: Cloud,
        db: Database,
        fleet: Fleet,
        history: HistoryChecker,
        injector: FaultInjector,
    ) -> None:
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._history = history
        self._injector = injector
        self._revisions: dict[str, int] = {}
        """The revision of each known VM's facts in the database. 0 is no facts."""
        self._exempt: set[str] = set()
        """The VMs whose facts kept rebalancing off them as of the last commit."""
        self._failures: dict[str, int] = {}
        self._sends: dict[int, int] = {}
        self._planned: Counter[tuple[str, ...]] = Counter()
        self._first_sent_with: dict[int, int] = {}

    def revision(self, vm: str) -> int | None:
        """The stored revision of a VM's facts. None if the VM is not known."""
        return self._revisions.get(vm)

    def committed(self) -> None:
        for fault in *self._follow_facts(), *self._wrong_blame():
            self._injector.fail(fault)
        for row in self._db.rows(ACTIONS):
            faults = [*self._stored_violations(row), *self._planning_violations(row)]
            if row["sends"] > self._sends.get(row["id"], 0):
                self._first_sent_with.setdefault(row["id"], self._revisions.get(row["vm"], 0))
                faults += self._sending_violations(row)
            self._sends[row["id"]] = row["sends"]
            for fault in faults:
                self._injector.fail(f"#{row['id']} {row['operation']} {row['vm']}: {fault}")
        self._exempt = {vm for vm in self._revisions if not self._facts(vm).rebalance}

    def called(self, method: str, action: Action) -> None:
        """Check what a driver's method gets. `progress` gets the copy that `probe` has had."""
        if method == "progress":
            return
        revision = action.facts.data["revision"] if action.facts else 0
        outside = (action.name or "").startswith(OUTSIDE)
        wrong = {
            "spec": action.spec != self._cloud.vms.get(action.vm),
            "data": action.data != (data_of(action.name) if outside else None),
            "facts": action.facts != self._cloud.facts[action.vm][revision]
            or revision < self._first_sent_with.get(action.id, 0),
        }
        for part, is_wrong in wrong.items():
            if is_wrong:
                self._injector.fail(f"{action}: the driver gets the wrong {part}")

    def _facts(self, vm: str) -> Facts:
        return self._cloud.facts[vm][self._revisions.get(vm, 0)] or Facts()

    def _follow_facts(self) -> Iterator[str]:
        before, self._revisions = self._revisions, {}
        for vm in self._db.keys(VMS):
            text = self._db.row(VM_DATA, vm).get("facts")
            self._revisions[vm] = revision = json.loads(text)["data"]["revision"] if text else 0
            if revision < before.get(vm, 0):
                yield f"newer facts of {vm} are undone"

    def _wrong_blame(self) -> Iterator[str]:
        for host in self._db.keys(HOSTS):
            if (error := self._db.host_status(host).get("error", "")) in REFUSALS.values():
                yield f"{host} is blamed for a refusal that was not its fault"
            elif error == FAILED_DOWNLOAD:
                yield f"{host} is blamed for a failed download"
            elif error.startswith("aborted"):
                yield f"{host} is blamed for an abort"
        for row in self._db.rows(VMS):
            counted = row["failures"] > self._failures.get(row["id"], 0)
            if counted and row["detail"].endswith(REFUSALS["nobody"]):
                yield f"a passing refusal counts against {row['id']}"
            if counted and "in error: aborted" in row["detail"]:
                yield f"an abort counts against {row['id']}"
            if counted and "in cancelled" in row["detail"]:
                yield f"an action that was called off counts against {row['id']}"
            self._failures[row["id"]] = row["failures"]

    def _stored_violations(self, row: RowDict) -> Iterator[str]:
        """Check the cause and the claim that are stored with an open action."""
        vm = self._db.row(VMS, row["vm"])
        if (row["name"] or "").startswith(OUTSIDE):
            causes = {"submit"}
        elif self._db.row(PLANS, row["plan"])["optimizes"]:
            causes = {"rebalance"}
        elif row["operation"] == "prefetch":
            causes = {"announce", "demand", "request", "restart", "replace", "preempt"}
        elif row["operation"] == "deploy":
            causes = {"restart" if vm["last_cluster"] else "request", "replace", "preempt"}
        elif row["operation"] == "migrate":
            causes = {"drain", "repair", "replace", "preempt"}
        else:
            causes = {"release", "preempt"} if vm["released"] else {"preempt"}
        if row["cause"] not in causes:
            yield f"its cause is stored as {row['cause']}"
        arrives = row["operation"] in ("deploy", "migrate")
        if arrives and row["state"] == "ready" and self._db.host_status(row["host"]).get("lost"):
            yield f"it waits for {row['host']}, which is known to be unreachable"
        size = self._cloud.size(row["vm"], self._facts(row["vm"])) if arrives else {}
        if json.loads(row["claim"] or "{}") != {name: n * 1000 for name, n in size.items() if n}:
            yield f"its claim is stored as {row['claim']}"
        true = f"#{row['id']} is at ", "an attempt to abort it has failed"
        if row["progress"] and not row["progress"].startswith(true):
            yield f"its progress is stored as {row['progress']}"

    def _planning_violations(self, row: RowDict) -> Iterator[str]:
        if row["id"] not in self._sends and row["operation"] in ("deploy", "prefetch"):
            what = (row["image"], row["host"]) if row["image"] else (row["vm"],)
            self._planned[what] += 1
            if self._planned[what] > _MOST_REPEATS:
                yield "it is planned again and again"
        if row["source"] and self._db.row(PLANS, row["plan"])["optimizes"]:
            if self._db.row(VMS, row["vm"])["state"] == "off":
                yield "a rebalancing moves a VM that is off"
            # Facts that come later leave an accepted move alone.
            exempt = row["vm"] in self._exempt and not self._facts(row["vm"]).rebalance
            if exempt and row["id"] not in self._sends:
                yield "a rebalancing moves a VM that its facts exempt"

    def _sending_violations(self, row: RowDict) -> Iterator[str]:
        vm, host, deploys = row["vm"], row["host"], row["operation"] == "deploy"
        if not (deploys or row["source"]):
            return
        cloud, fleet, history, facts = self._cloud, self._fleet, self._history, self._facts(vm)
        if facts.hosts is not None and host not in facts.hosts:
            yield f"its facts keep it off {host}"
        if facts.immovable and not deploys:
            yield "its facts say that it cannot be migrated"
        cluster = cloud.vms[vm].cluster or history.lost_in.get(vm)
        if deploys and cluster not in (None, row["cluster"]):
            yield f"it leaves cluster {cluster}, which it names or lost its host in"
        for at, power in fleet.hosts_of(vm).items():
            known = power == history.guests.get((vm, at)) == "running"
            if known and deploys:
                yield f"it is started twice, although it is known to run on {at}"
            elif known and (vm, at) in history.alerting:
                yield f"it is moved, although a second copy is known to run on {at}"
        # Only the VMs that are booked have facts. A stray is at least as large as described.
        sizes: list[Resources] = [self._db.occupied(host)]
        for other, at in fleet.presence():
            if at != host or other == vm:
                continue
            if history.booked.get(other) == host or other not in fleet.drifted:
                sizes.append(cloud.size(other, self._facts(other)))
            elif (other, host) in history.guests:
                sizes.append(cloud.size(other))
        if why := capacity_violation(cloud.hosts[host], cloud.size(vm, facts), sizes):
            yield f"{host} is over capacity: {why}, as the controller has been told"
