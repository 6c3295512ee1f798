"""What the rows on disk say of each place, held against all that the place has ever held.

The books may lag behind the fleet, since news takes time. But what they say was true once, and they
never go back in time: not behind what they said before, nor behind what they were told.
"""

import math
from collections import defaultdict

from vmplan.simulation.clock import now
from vmplan.simulation.faults.cloud import Cloud
from vmplan.simulation.faults.disk import Cells, Disk
from vmplan.simulation.faults.fleet import Fleet, Place, Power
from vmplan.simulation.faults.weather import Weather
from vmplan.state.persistence.tables import ACTIONS, HOSTS, VMS

PLANNED = "planned"
"""With a VM's ID, a subject that is stirred by any of its actions, sent or not."""


class Beliefs:
    def __init__(self, cloud: Cloud, disk: Disk, fleet: Fleet, weather: Weather) -> None:
        self.guests: dict[Place, Power] = {}
        """The VMs that are booked on hosts, and the strays."""
        self.booked: dict[str, str] = {}
        self.alerting: set[Place] = set()
        """The strays that raise an alert."""
        self.unlisted: set[Place] = set()
        """The places where an inventory left open whether a guest is off or absent."""
        self.listed: dict[str, float] = defaultdict(lambda: -math.inf)
        """When the newest inventory began that was handed in with each host's VMs."""
        self.missable_at: dict[str, float] = {}
        """When the first inventory began that may have missed each VM that has strayed."""
        self.lost_in: dict[str, str] = {}
        """The cluster of each VM that has lost its host, until it is on another."""
        self.stirred: dict[str | Place, float] = defaultdict(lambda: -math.inf)
        """When each VM or place last changed in the books or had an action in flight, and when
        each host was last fenced or not there."""
        self._cloud = cloud
        self._disk = disk
        self._fleet = fleet
        self._weather = weather
        self._since: dict[Place, int] = defaultdict(int)
        """The earliest moment of each place's past that the books may show."""
        self._rows: dict[str, Cells] = {}
        self._clusters: dict[str, str] = {}
        self._closed: set[str] = set()
        self._acting: list[str | Place] = []
        self._owed: set[str] = set()
        """The VMs that have lost their host, and are yet to be booked where they really are."""

    def told(self, place: Place, moment: int) -> None:
        """Note that the controller has acknowledged what a place held at a moment of its past."""
        self._since[place] = max(self._since[place], moment)
        self._judge(place, "an inventory's news is not taken in")

    def quiet(self, subject: str | Place, since: float) -> bool:
        return self.stirred[subject] < since and subject not in self._acting

    def committed(self) -> None:
        rows = {row["id"]: row for row in self._disk.rows(VMS)}
        guests, booked, alerted = self.guests, self.booked, {vm for vm, _ in self.alerting}
        self._read(rows)
        for place in {**guests, **self.guests}:
            if guests.get(place) != self.guests.get(place):
                self.stirred[place] = now()
                # An inventory without stopped VMs shows only that one has ceased to run.
                hidden = guests.get(place) == "running" and place in self.unlisted
                self._judge(place, "the books undo something, or assume it", hidden=hidden)
        for vm, old in self._rows.items():
            self._follow(vm, old, rows.get(vm), booked.get(vm))
        self.stirred.update((vm, now()) for vm in rows if vm not in self._rows)
        self._rows = rows
        # A VM that stays on two hosts is no less odd for being seen on each in turn.
        alerting = {vm for vm, _ in self.alerting}
        for vm, host in booked.items():
            if vm not in alerting and (vm in alerted or self.booked.get(vm, host) != host):
                hosts = [{at for name, at in g if name == vm} for g in (guests, self.guests)]
                if hosts[0] == hosts[1] and len(hosts[0]) > 1:
                    self._weather.fail(f"{vm} is on two hosts, and no alert says so")

    def _read(self, rows: dict[str, Cells]) -> None:
        self.guests, self.booked, self.alerting = {}, {}, set()
        hosts = {row["id"]: row["cluster"] for row in self._disk.rows(HOSTS)}
        self._clusters |= hosts
        self._closed = self._clusters.keys() - hosts.keys()
        for host in hosts:
            standing = self._disk.standing(host)
            if standing.get("hold") == "fenced":
                self._closed.add(host)
            for vm, _, listed, _, alerts, _ in standing.get("strays", ()):
                self.guests[vm, host] = "off" if listed == "off" else "running"
                if alerts:
                    self.alerting.add((vm, host))
        for vm, row in rows.items():
            if row["state"] in ("running", "off"):
                self.guests[vm, row["host"]], self.booked[vm] = row["state"], row["host"]
        self.stirred.update(dict.fromkeys(self._acting, now()))
        self._acting = list(self._closed)
        for row in self._disk.rows(ACTIONS):
            self._acting.append(((vm := row["vm"]), PLANNED))
            if row["sends"]:
                self._acting += [vm, (vm, row["host"]), (vm, row["source"])]

    def _judge(self, place: Place, fault: str, *, hidden: bool = False) -> None:
        past, belief = self._fleet.past[place], self.guests.get(place)
        for moment in range(self._since[place], len(past)):
            if past[moment] == belief or (hidden and "running" not in (belief, past[moment])):
                self._since[place] = moment
                return
        truth = ", then ".join(power or "absent" for power in past[self._since[place] :])
        vm, host = place
        self._weather.fail(f"{fault}: {vm} is {belief or 'absent'} on {host}, but was {truth}")

    def _check_search(self, vm: str, cluster: str) -> None:
        """A VM with data is not given up while it is on a host that nobody has looked at."""
        if self._cloud.vms[vm].data is None:
            return
        since = self.missable_at.get(vm, math.inf)
        for host in sorted(self._fleet.hosts_of(vm).keys() - self._closed):
            if self._clusters[host] == cluster and self.listed[host] < since:
                self._weather.fail(f"{vm} is forgotten with its data, and is on the silent {host}")

    def _follow(self, vm: str, old: Cells, new: Cells | None, home: str | None) -> None:
        if new is None or (old["state"], old["host"]) != (new["state"], new["host"]):
            self.stirred[vm] = now()
        loses = home in self._closed and self.booked.get(vm) != home
        if home is not None and loses and old["errand"] != "preempt":
            self.lost_in.setdefault(vm, self._clusters[home])
            self._owed.add(vm)
        if new is None and vm not in self._cloud.released:
            if vm in self._owed or (home is None and old["missing_at"] is None):
                self._weather.fail(f"{vm} is forgotten while it waits for a host")
            self._check_search(vm, old["last_cluster"] if home is None else self._clusters[home])
        if new is None or new["released"] or (vm, self.booked.get(vm)) in self._fleet.guests:
            self._owed.discard(vm)
            self.lost_in.pop(vm, None)
