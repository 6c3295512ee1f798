"""What happens to guests behind the controller's back, so that inventories have news."""

from collections.abc import Callable

from vmplan.simulation.faults.cloud import Cloud
from vmplan.simulation.faults.disk import Disk
from vmplan.simulation.faults.fleet import Fleet, Place
from vmplan.simulation.faults.weather import Fault, Weather
from vmplan.state.persistence.tables import APPLICATIONS, HOSTS


class Guests:
    def __init__(self, cloud: Cloud, disk: Disk, fleet: Fleet, weather: Weather) -> None:
        self.changed = False
        """Whether anything has happened, or been said, that only a true inventory can put right."""
        self.switched: set[str] = set()
        """The VMs that their owner has stopped or started."""
        self._cloud = cloud
        self._disk = disk
        self._fleet = fleet
        self._weather = weather
        self._dice = weather.random

    def stir(self) -> None:
        of_a_guest: dict[Fault, Callable[[str, str], object]] = {
            Fault.GUEST_SWITCHED: self._switch,
            Fault.GUEST_VANISHES: self.remove,
            Fault.GUEST_MOVES: self._move,
            Fault.GUEST_COPIED: self._copy,
            Fault.GUEST_REDEFINED: lambda vm, host: self._cloud.redefine(vm),
        }
        for fault, change in of_a_guest.items():
            if (idle := self.idle()) and self._strikes(fault, place := self._dice.choice(idle)):
                change(*place)
        newcomers: dict[Fault, Callable[[], str]] = {
            Fault.GUEST_APPEARS: self._started_by_hand,
            Fault.ORPHAN: self._orphan,
            Fault.UNMANAGED: self._cloud.unmanaged_vm,
        }
        for fault, draw in newcomers.items():
            if (host := self.other_host(None)) and self._strikes(fault, host):
                self._weather.note(f"it is {(vm := draw())}")
                self.add(vm, host)

    def idle(self) -> list[Place]:
        busy = {action.vm for action in self._fleet.busy.values()}
        return [place for place in self._fleet.guests if place[0] not in busy]

    def other_host(self, vm: str | None) -> str | None:
        """A host in service that a VM is not on."""
        hosts = [
            host
            for host in self._disk.keys(HOSTS)
            if host not in self._fleet.down
            and host not in self._cloud.retired
            and (vm, host) not in self._fleet.guests
            and self._disk.standing(host).get("hold") != "fenced"
        ]
        return self._dice.choice(hosts) if hosts else None

    def add(self, vm: str, host: str) -> None:
        self.changed = True
        self._fleet.strayed.add(vm)
        self._fleet.put(vm, host, "running")

    def remove(self, vm: str, host: str) -> None:
        self._fleet.strayed.add(vm)
        self._fleet.put(vm, host, None)

    def _strikes(self, fault: Fault, where: object) -> bool:
        strikes = self._weather.strikes(fault, where)
        self.changed |= strikes
        return strikes

    def _switch(self, vm: str, host: str) -> None:
        if vm not in self._cloud.unmanaged:
            self.switched.add(vm)
            self._fleet.put(vm, host, "running" if self._fleet.guests[vm, host] == "off" else "off")

    def _move(self, vm: str, host: str) -> None:
        if self._copy(vm, host):
            self.remove(vm, host)

    def _copy(self, vm: str, host: str) -> bool:
        if target := self.other_host(vm):
            self._weather.note(f"it is to {target}")
            self.add(vm, target)
        return bool(target)

    def _started_by_hand(self) -> str:
        """A VM that nobody has asked for, or one that is on no host."""
        present = {vm for vm, _ in self._fleet.presence()}
        absent = [vm for vm in self._cloud.vms if vm not in present]
        return self._dice.choice(absent) if absent and self._weather.maybe(0.5) else self._new()

    def _new(self, **fields: str) -> str:
        return self._cloud.vm(**fields).id

    def _orphan(self) -> str:
        rows = self._disk.rows(APPLICATIONS)
        finished = [row["id"] for row in rows if row["state"] in ("completed", "failed")]
        return self._new(application=self._dice.choice(finished or ["long-forgotten"]))
