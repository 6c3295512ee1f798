"""Checks what the database says of each VM on each host against the fleet's true timeline.

The database may lag behind the fleet, since news takes time. But what it says must have been true
once, and it must never go back in time: neither behind what it said before, nor behind an inventory
that the controller acknowledged.
"""

import math
from collections import defaultdict

from tests.faults.cloud import Cloud
from tests.faults.fleet import Fleet, Placement, Power
from tests.faults.injector import FaultInjector
from tests.faults.store import RESIDENT, Database, RowDict
from vmplan.state.persistence.tables import ACTIONS, HISTORY, HOSTS, VMS

PLANNED = "planned"
"""`(vm, PLANNED)` is a key of `changed_at` that any action of the VM touches, sent or not."""


class HistoryChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self.guests: dict[Placement, Power] = {}
        """The guests that the database has on hosts, strays included."""
        self.booked: dict[str, str] = {}
        """The host on which the database has each VM that is running, paused or off."""
        self.alerting: set[Placement] = set()
        """The strays that raise an alert."""
        self.unlisted: set[Placement] = set()
        """The placements for which an inventory left open whether a guest is off or absent."""
        self.listed: dict[str, float] = defaultdict(lambda: -math.inf)
        """For each host, when the newest delivered inventory that lists its VMs began."""
        self.missable_at: dict[str, float] = {}
        """For each drifted VM, when the first inventory that may have missed it began."""
        self.lost_in: dict[str, str] = {}
        """The cluster of each VM that has lost its host, until it is on another."""
        self.changed_at: dict[str | Placement, float] = defaultdict(lambda: -math.inf)
        """When each VM or placement last changed in the database or had an action in flight, and
        when each host was last fenced or absent."""
        self.observed_at: dict[str, float] = defaultdict(lambda: -math.inf)
        """When `observe` last returned for each VM. It is infinite during the call."""
        self.fencing_until: dict[str, float] = defaultdict(lambda: -math.inf)
        """When each host last had a fence that could take effect. It is infinite meanwhile."""
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector
        self._since: dict[Placement, int] = defaultdict(int)
        """For each placement, the earliest index of its timeline that the database may show."""
        self._rows: dict[str, RowDict] = {}
        self._clusters: dict[str, str] = {}
        self._unavailable: set[str] = set()
        """The hosts that are fenced or decommissioned."""
        self._last_entry = 0
        self._in_flight: list[str | Placement] = []
        self._awaiting_restart: set[str] = set()
        """The VMs that have lost their host, and are yet to be booked where they really are."""

    def is_lost(self, host: str) -> bool:
        return bool(self._db.host_status(host).get("lost"))

    def acknowledge(self, place: Placement, moment: int, source: str) -> None:
        """Record that the controller acknowledged news that shows this point of a timeline."""
        self._since[place] = max(self._since[place], moment)
        self._check_placement(place, f"{source}'s news is not taken in")

    def unchanged(self, subject: str | Placement, since: float) -> bool:
        """Whether a VM, host or placement has had no change and no action since some time."""
        return self.changed_at[subject] < since and subject not in self._in_flight

    def committed(self) -> None:
        """Check each change that the latest commit made."""
        rows = {row["id"]: row for row in self._db.rows(VMS)}
        guests, booked, alerted = self.guests, self.booked, {vm for vm, _ in self.alerting}
        self._read(rows)
        for host, until in self.fencing_until.items():
            self.fencing_until[host] = min(until, self._injector.now())
        for row in self._db.rows(ACTIONS):
            if row["operation"] == "fence" and row["state"] != "ready":
                self.fencing_until[row["host"]] = math.inf
        for place in {**guests, **self.guests}:
            if guests.get(place) != self.guests.get(place):
                self.changed_at[place] = self._injector.now()
                # An inventory without stopped VMs shows only that a VM has ceased to run.
                hidden = guests.get(place) == "running" and place in self.unlisted
                self._check_placement(
                    place, "the books undo something, or assume it", hidden=hidden
                )
        for vm, old in self._rows.items():
            self._check_vm(vm, old, rows.get(vm), booked.get(vm))
        self.changed_at.update((vm, self._injector.now()) for vm in rows if vm not in self._rows)
        self._rows = rows
        # A VM that stays on two hosts needs its alert even if it is seen on each in turn.
        alerting = {vm for vm, _ in self.alerting}
        for vm, host in booked.items():
            if vm not in alerting and (vm in alerted or self.booked.get(vm, host) != host):
                hosts = [{at for name, at in g if name == vm} for g in (guests, self.guests)]
                if hosts[0] == hosts[1] and len(hosts[0]) > 1 and not self._came_anew(vm, host):
                    self._injector.fail(f"{vm} is on two hosts, and no alert says so")

    def _came_anew(self, vm: str, old_host: str) -> bool:
        """Whether one commit may hold two inventories: one in which a second copy had gone, and
        one in which the VM seems to have moved there, off a host that does not answer.
        """
        place = vm, self.booked.get(vm, old_host)
        later = self._fleet.timeline[place][self._since[place] : -1]
        return place[1] != old_host and self.is_lost(old_host) and None in later

    def _read(self, rows: dict[str, RowDict]) -> None:
        self.guests, self.booked, self.alerting = {}, {}, set()
        hosts = {row["id"]: row["cluster"] for row in self._db.rows(HOSTS)}
        self._clusters |= hosts
        self._unavailable = self._clusters.keys() - hosts.keys()
        for host in hosts:
            status = self._db.host_status(host)
            if status.get("hold") == "fenced":
                self._unavailable.add(host)
            for vm, _, listed, _, alerts, *_ in status.get("strays", ()):
                self.guests[vm, host] = "off" if listed == "off" else "running"
                if alerts:
                    self.alerting.add((vm, host))
        for vm, row in rows.items():
            if row["state"] in RESIDENT:
                self.guests[vm, row["host"]] = "off" if row["state"] == "off" else "running"
                self.booked[vm] = row["host"]
        self.changed_at.update(dict.fromkeys(self._in_flight, self._injector.now()))
        self._in_flight = list(self._unavailable)
        for row in self._db.rows(HISTORY):  # An action may come and go within one commit.
            if row["entry"] > self._last_entry:
                self._last_entry, self.changed_at[row["vm"], PLANNED] = (
                    row["entry"],
                    self._injector.now(),
                )
        for row in self._db.rows(ACTIONS):
            if not row["vm"]:
                continue
            self._in_flight.append(((vm := row["vm"]), PLANNED))
            if row["sends"]:
                self._in_flight += [vm, (vm, row["host"]), (vm, row["source"])]

    def _check_placement(self, place: Placement, fault: str, *, hidden: bool = False) -> None:
        """Advance a placement to the first point of its timeline that matches the database.

        Fails if there is none. With `hidden`, off and absent match each other.
        """
        timeline, stored = self._fleet.timeline[place], self.guests.get(place)
        for moment in range(self._since[place], len(timeline)):
            if timeline[moment] == stored or (
                hidden and "running" not in (stored, timeline[moment])
            ):
                self._since[place] = moment
                return
        truth = ", then ".join(power or "absent" for power in timeline[self._since[place] :])
        vm, host = place
        self._injector.fail(f"{fault}: {vm} is {stored or 'absent'} on {host}, but was {truth}")

    def _check_forgotten(self, vm: str, cluster: str) -> None:
        """A VM with data must not be forgotten while it is on a host that no inventory listed."""
        # A guest may turn up elsewhere while the news that it is gone is on its way.
        if self._cloud.vms[vm].data is None or self.observed_at[vm] == math.inf:
            return
        since = self.missable_at.get(vm, math.inf)
        for host in sorted(self._fleet.hosts_of(vm).keys() - self._unavailable):
            if self._clusters[host] == cluster and self.listed[host] < since:
                self._injector.fail(f"{vm} is forgotten with its data, and is on the silent {host}")

    def _check_vm(self, vm: str, old: RowDict, new: RowDict | None, home: str | None) -> None:
        """Check that a VM is forgotten only with reason. `home` is its host before the commit."""
        if new is None or (old["state"], old["host"]) != (new["state"], new["host"]):
            self.changed_at[vm] = self._injector.now()
        loses = home in self._unavailable and self.booked.get(vm) != home
        if home is not None and loses and old["errand"] != "preempt":
            self.lost_in.setdefault(vm, self._clusters[home])
            self._awaiting_restart.add(vm)
        if new is None and vm not in self._cloud.unwanted:
            waits = vm in self._awaiting_restart or (home is None and old["missing_at"] is None)
            # One commit may hold both an inventory that finds a guest and the news that it is gone.
            came_and_went = vm in self._fleet.drifted and self.observed_at[vm] == math.inf
            if waits and not (came_and_went and not self._fleet.hosts_of(vm)):
                self._injector.fail(f"{vm} is forgotten while it waits for a host")
            self._check_forgotten(vm, old["last_cluster"] if home is None else self._clusters[home])
        if new is not None and (old["state"], new["state"]) == ("starting", "running"):
            self._awaiting_restart.discard(vm)  # It has restarted, even if it has vanished since.
        if new is not None and new["reason"] == "found" and vm in self._fleet.drifted:
            self._awaiting_restart.discard(vm)  # The same if it has turned up by itself.
        if new is None or new["released"] or (vm, self.booked.get(vm)) in self._fleet.guests:
            self._awaiting_restart.discard(vm)
            self.lost_in.pop(vm, None)
