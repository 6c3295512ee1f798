"""Checks that the controller obeys what it has been told when it sends, and tells its driver.

These checks run at the commit that marks an action as sent, since later news cannot recall it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import attrs

from tests.faults.cloud import OUTSIDE, OWN_OPERATION, Cloud, data_of
from tests.faults.driver import FAILED_DOWNLOAD, FINAL_REFUSAL, REFUSALS
from tests.faults.fleet import Fleet
from tests.faults.history import HistoryChecker
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import Database, RowDict, parsed
from vmplan.cluster.facts import Facts
from vmplan.plan.action import Action
from vmplan.simulation.checker import Resources, capacity_violation
from vmplan.state.persistence.tables import ACTIONS, HOSTS, PLANS, VMS

_MOST_REPEATS = 40
"""How often one VM's deploy, or one download, may be planned. Faults call for far fewer."""
_NO_FACTS = Facts()
_CAUSES = {
    "prefetch": {"announce", "demand", "request", "restart", "replace", "preempt", "repair"},
    "migrate": {"drain", "repair", "replace", "preempt", "move", "resize"},
    "poweroff": {"preempt", "stop"},
    "resume": {"start", "restart"},
    "fence": {"failover"},
    "reboot": {"reboot"},
    "resize": {"resize"},
    OWN_OPERATION: {"perform"},
}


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
        self._checked_facts: dict[str, RowDict] = {}
        self._exempt: set[str] = set()
        """The VMs whose facts kept rebalancing off them as of the last commit."""
        self._restarts: set[int] = set()
        """The deploys that were open while another VM of their gang or ring had lost its host."""
        self._failures: dict[str, int] = {}
        self._sends: dict[int, int] = {}
        self._planned: Counter[tuple[str, ...]] = Counter()
        self._first_sent_with: dict[int, int] = {}
        self._sizes: dict[int, list[Resources]] = defaultdict(list)
        """For each action, the sizes that the database has had for its `spec` while it was sent."""

    def revision(self, vm: str) -> int | None:
        """The stored revision of a VM's facts. None if the VM is not known."""
        return self._revisions.get(vm)

    def committed(self) -> None:
        for fault in *self._follow_facts(), *self._wrong_blame():
            self._injector.fail(fault)
        gang_of = self._cloud.gang_of
        lost = {gang_of(row["id"]) for row in self._db.rows(VMS) if row["last_cluster"]} - {None}
        for row in self._db.rows(ACTIONS):
            mate = self._db.row(VMS, self._cloud.rings.get(row["vm"], ""))
            mate_lost = mate.get("last_cluster")
            if row["operation"] == "deploy" and (mate_lost or gang_of(row["vm"]) in lost):
                self._restarts.add(row["id"])
        for row in self._db.rows(ACTIONS):
            faults = [*self._stored_violations(row), *self._planning_violations(row)]
            if row["sends"] > self._sends.get(row["id"], 0):
                self._first_sent_with.setdefault(row["id"], self._revisions.get(row["vm"], 0))
                faults += self._sending_violations(row)
            self._sends[row["id"]] = row["sends"]
            if row["sends"] and (vm := self._db.row(VMS, row["vm"])):
                size = vm["resizing"] if row["operation"] == "resize" else vm["resources"]
                if (size := parsed(size)) not in self._sizes[row["id"]]:
                    self._sizes[row["id"]].append(size)
            for fault in faults:
                self._injector.fail(f"#{row['id']} {row['operation']} {row['vm']}: {fault}")
        self._exempt = {vm for vm in self._revisions if not self._facts(vm).rebalance}

    def called(self, method: str, action: Action) -> None:
        """Check what a driver's method gets. `progress` gets the copy that `probe` has had."""
        if method == "progress":
            return
        revision = action.facts.data["revision"] if action.facts else 0
        outside = (action.name or "").startswith(OUTSIDE)
        data = data_of(action.name) if outside else None
        if action.operation == OWN_OPERATION:
            data = {"of": action.vm, "call": (action.data or {}).get("call")}
        sizes = self._sizes[action.id]
        specs: list[object] = [None]
        if action.vm:
            specs = [self._cloud.sized(action.vm, size) for size in sizes]
        for earlier in self._cloud.earlier.get(action.vm, ()):
            specs += [attrs.evolve(earlier, resources=size) for size in sizes]
        wrong = {
            "spec": action.spec not in specs,
            "data": action.data != data,
            "facts": action.facts not in self._forms_of_facts(action.vm, revision)
            or revision < self._first_sent_with.get(action.id, 0),
        }
        for part, is_wrong in wrong.items():
            if is_wrong:
                self._injector.fail(f"{action}: the driver gets the wrong {part}")

    def _forms_of_facts(self, vm: str, revision: int) -> Iterator[Facts | None]:
        """Facts as they were given, or without the size that a resize has replaced."""
        yield (facts := self._cloud.facts[vm][revision])
        if facts and vm in self._cloud.resizes:
            yield attrs.evolve(facts, resources={})

    def _facts(self, vm: str) -> Facts:
        return self._cloud.facts[vm][self._revisions.get(vm, 0)] or _NO_FACTS

    def _follow_facts(self) -> Iterator[str]:
        before, self._revisions = self._revisions, {}
        for vm in self._db.keys(VMS):
            facts = self._db.facts(vm)
            self._revisions[vm] = revision = facts["data"]["revision"] if facts else 0
            if facts and facts != self._checked_facts.get(vm):
                self._checked_facts[vm] = facts
                if Facts(**facts) not in self._forms_of_facts(vm, revision):
                    yield f"the facts of {vm} are stored as {facts}"
            if revision < before.get(vm, 0):
                yield f"newer facts of {vm} are undone"

    def _wrong_blame(self) -> Iterator[str]:
        for host in self._db.keys(HOSTS):
            error = self._db.host_status(host).get("error", "")
            if error in (*REFUSALS.values(), FINAL_REFUSAL):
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
            if counted and row["detail"].endswith(FINAL_REFUSAL) and self._is_tried_again(row):
                yield f"{row['id']} is to be tried again, although its driver said not to"
            if counted and "in cancelled" in row["detail"]:
                yield f"an action that was called off counts against {row['id']}"
            self._failures[row["id"]] = row["failures"]

    def _is_tried_again(self, vm: RowDict) -> bool:
        if " migrate " in vm["detail"]:
            return bool(vm["failures"] < self._cloud.settings["tuning"].attempts)
        return " deploy " in vm["detail"] and vm["state"] != "parked"

    def _claim_of(self, row: RowDict) -> Resources:
        """A whole VM for an arrival, and what a resize adds to it."""
        if row["operation"] == "resize":
            size, peak = self._db.size(row["vm"]), self._db.peak(row["vm"])
            return {name: peak[name] - n for name, n in size.items() if peak[name] > n}
        return self._db.size(row["vm"]) if row["operation"] in ("deploy", "migrate") else {}

    def _stored_violations(self, row: RowDict) -> Iterator[str]:
        """Check the cause and the claim that are stored with an open action."""
        vm = self._db.row(VMS, row["vm"])
        if (row["name"] or "").startswith(OUTSIDE):
            causes = {"submit"}
        elif self._db.row(PLANS, row["plan"])["optimizes"]:
            causes = {"rebalance"}
        elif row["operation"] == "deploy":
            causes = {"restart" if vm["last_cluster"] else "request", "replace", "preempt"}
            causes.add("repair")
            if row["id"] in self._restarts:
                causes.add("restart")
        elif row["operation"] == "terminate":
            causes = {"release", "preempt"} if vm["released"] else {"preempt"}
        else:
            causes = _CAUSES[row["operation"]]
        if row["cause"] not in causes:
            yield f"its cause is stored as {row['cause']}"
        arrives = row["operation"] in ("deploy", "migrate")
        if arrives and row["state"] == "ready" and self._db.host_status(row["host"]).get("lost"):
            yield f"it waits for {row['host']}, which is known to be unreachable"
        size = self._claim_of(row)
        sums = {name: n for name, n in parsed(row["claim"]).items() if "\t" not in name}
        if sums != {name: n * 1000 for name, n in size.items() if n}:
            yield f"its claim is stored as {row['claim']}"
        true = f"#{row['id']} is at ", "an attempt to abort it has failed"
        if row["progress"] and not row["progress"].startswith(true):
            yield f"its progress is stored as {row['progress']}"

    def _planning_violations(self, row: RowDict) -> Iterator[str]:
        if row["id"] not in self._sends and row["operation"] in ("deploy", "prefetch"):
            what = (row["image"], row["host"]) if row["image"] else (row["vm"],)
            # Until the clock is past a fence again, inventories of that host count as older, so
            # the deploys of a guest that went there by itself fail as often as they are retried.
            if not (row["vm"] in self._fleet.drifted and self._injector.counts[Fault.CLOCK_BACK]):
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
        if claim := self._claim_of(row):
            yield from self._over_capacity(vm, host, claim)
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

    def _over_capacity(self, vm: str, host: str, claim: Resources) -> Iterator[str]:
        cloud, db, fleet, history = self._cloud, self._db, self._fleet, self._history
        in_flight = [row for row in db.rows(ACTIONS) if row["state"] in ("applying", "timeout")]
        growing = {row["vm"] for row in in_flight if row["operation"] == "resize"}
        # Only the VMs that are booked have facts. A stray is at least as large as described.
        sizes: list[Resources] = [db.occupied(host)]
        for other, at in fleet.presence():
            if at != host or other == vm:
                continue
            booked = history.booked.get(other) == host or other not in fleet.drifted
            if booked and db.row(VMS, other):
                sizes.append(db.peak(other) if other in growing else db.size(other))
            elif booked or (other, host) in history.guests:
                sizes.append(cloud.smallest.get(other, cloud.size(other)))
        if history.booked.get(vm) == host:
            sizes.append(db.size(vm))
        if why := capacity_violation(cloud.hosts[host], claim, sizes):
            yield f"{host} is over capacity: {why}, as the controller has been told"
