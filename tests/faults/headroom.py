"""Checks of N+1 and of `headroom=1`, from the committed rows.

They weigh sizes, cells, devices and the rules about hosts. Where a rule between VMs, a gang's
placeholders or an unknown guest bears on a loss, they give the controller the benefit of the doubt.
"""

from collections import Counter, deque
from collections.abc import Collection, Container, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import attrs

from tests.faults.cloud import Cloud
from tests.faults.injector import FaultInjector
from tests.faults.losses import Guest, Layout
from tests.faults.store import RESIDENT, Database, RowDict, parsed
from vmplan.simulation.checker import Checker, Resources
from vmplan.state.persistence.tables import ACTIONS, APPLICATIONS, HOSTS, SETTINGS, VMS

STALENESS = 5
"""So many commits may pass between a cycle's snapshot and its deploys."""


class _Picture(NamedTuple):
    """The hosts after one commit, as the least and the most that a cycle can have counted."""

    guests: frozenset[Guest]
    """The least: VMs that stay where they are. Only those that are simple restart."""
    claims: frozenset[Guest]
    """The most: all that take room or may come to. Even those that are off restart."""
    occupied: dict[str, Resources]
    in_service: frozenset[str]
    in_doubt: frozenset[str]
    """The hosts with a VM that is not simple."""


@attrs.define(eq=False)
class HeadroomChecker:
    _cloud: Cloud
    _db: Database
    _drifted: Container[str]
    _injector: FaultInjector
    _pictures: deque[_Picture] = attrs.Factory(lambda: deque(maxlen=STALENESS + 1))
    _last_action: int = 0

    def committed(self) -> None:
        """No request's deploy, first or moved, and no growth costs a host its protection."""
        if not self._cloud.settings["headroom"]:
            return
        new = [row for row in self._db.rows(ACTIONS) if row["id"] > self._last_action]
        self._last_action = max((row["id"] for row in new), default=self._last_action)
        self._pictures.append(self._picture())
        if len(self._pictures) > 1 and (admitted := self._admitted(new)):
            self._injector.counts["request or resize admitted under headroom"] += len(admitted)
            for fault in self._violations(admitted, self._pictures):
                self._injector.fail(fault)

    def _admitted(self, new: list[RowDict]) -> list[Guest]:
        db, (*_, before, now) = self._db, self._pictures
        was = {guest.vm.id: guest for guest in before.guests}
        causes = {row["vm"]: (row["operation"], row["cause"]) for row in new}
        found = []
        for guest in sorted(now.guests - before.guests, key=lambda guest: guest.vm.id):
            old = was.get(vm := guest.vm.id)
            if causes.get(vm) == ("deploy", "request"):
                first = not (self._cloud.gang_of(vm) or db.row(VMS, vm)["last_cluster"])
                if first and (old is None or old.host != guest.host):
                    found.append(guest)
            # Only the resize may have changed it. Its facts could have done so too.
            elif causes.get(vm) == ("resize", "resize") and old and not db.facts(vm):
                same = old.vm.resources == db.size(vm)
                if same and old._replace(vm=guest.vm, parts=guest.parts) == guest:
                    found.append(guest)
        return found

    def _violations(self, admitted: list[Guest], pictures: Sequence[_Picture]) -> Iterator[str]:
        """A loss that is sure to have been absorbed before the cycle must still be after it."""
        hosts, now = self._cloud.hosts, pictures[-1]
        always = now.in_service.intersection(*(each.in_service for each in pictures))
        ever = now.in_service.union(*(each.in_service for each in pictures))
        lasting = now.guests.intersection(*(each.guests for each in pictures))
        new = {
            guest._replace(restarts=restarts) for guest in admitted for restarts in (True, False)
        }
        claims = now.claims.union(*(each.claims for each in pictures)) - new
        loads = {h: [each.occupied.get(h, {}) for each in pictures] for h in hosts}
        most = {h: {"cpu": max(load.get("cpu", 0) for load in loads[h])} for h in hosts}
        least = {h: {"cpu": min(load.get("cpu", 0) for load in loads[h])} for h in hosts}
        before, after = Layout(hosts, claims, most), Layout(hosts, lasting.union(admitted), least)
        names = ", ".join(guest.vm.id for guest in admitted)
        for lost in hosts:
            in_doubt = any(lost in each.in_doubt for each in pictures)
            if in_doubt or after.absorbs(lost, ever, able=always):
                continue
            if before.absorbs(lost, always, able=ever):
                yield f"{names} is admitted, although {lost} cannot be lost"
        for guest in admitted:
            has_choice = len(guest.allowed & always) > 1
            is_new = self._db.row(VMS, guest.vm.id)["state"] == "starting"
            if is_new and guest.restarts and has_choice and after.is_stranded(guest, ever):
                yield f"{guest.vm.id} is admitted, although no other host could ever take it"

    def may_hold_back(self, vm: str, host: str) -> bool:
        """False if a waiting VM is sure to leave headroom on a host, in a fleet that is at rest."""
        db, row = self._db, self._db.row(VMS, vm)
        if not self._cloud.settings["headroom"] or row["last_cluster"] or row["host"]:
            return False
        hosts, now = self._cluster_of(host), self._picture()
        if host not in now.in_service:  # It rests, and is judged once it is back.
            return False
        holders = {
            each["id"] for each in db.rows(VMS) if each["reserved"] or each["reserved_limit"]
        }
        if now.in_doubt & {*hosts} or holders - {vm} or self._cloud.gang_of(vm):
            return True
        layout = Layout(self._cloud.hosts, now.guests, now.occupied)
        guest = self._guest(vm, host, {}, self._cloud.vms[vm].on_lost != "forget")
        if not self._is_simple(vm, host) or (
            guest.restarts and layout.is_stranded(guest, now.in_service)
        ):
            return True
        # The controller tries only one allocation on a host.
        layouts = (
            Layout(self._cloud.hosts, [*now.guests, each], now.occupied)
            for each in layout.placements(guest)
        )
        return not all(
            each.absorbs(lost, now.in_service, able=now.in_service)
            for each in layouts
            for lost in hosts
        )

    def misjudged(self, unprotected: Collection[str]) -> Iterator[str]:
        """Compare the hosts that the status names with the truth, in a fleet that is at rest."""
        now = self._picture()
        layout = Layout(self._cloud.hosts, now.guests, now.occupied)
        for host in self._db.keys(HOSTS):
            if not (protected := layout.protects(host, now.in_service)):
                self._injector.counts["seed that ends with an unprotected host"] = 1
                if host not in unprotected:
                    yield f"{host} cannot be lost, and the status does not say so"
            if protected and host in unprotected and not now.in_doubt:
                yield f"{host} can be lost, but the status has it as unprotected"

    def _picture(self) -> _Picture:
        db, cloud, actions = self._db, self._cloud, self._db.rows(ACTIONS)
        parts: dict[tuple[str, str], Counter[str]] = {
            (row["id"], row["host"]): Counter(
                db.parts(row["id"]) if row["state"] in RESIDENT else {}
            )
            for row in db.rows(VMS)
            if row["host"]
        }
        for row in actions:
            if row["operation"] in ("deploy", "migrate", "resize") and db.row(VMS, row["vm"]):
                claim = {name: n / 1000 for name, n in parsed(row["claim"]).items() if "\t" in name}
                parts.setdefault((row["vm"], row["host"]), Counter()).update(claim)
        # A VM that makes way for another is counted on neither host.
        leaving = {row["vm"] for row in actions if row["source"] or row["operation"] == "terminate"}
        guests, claims, in_doubt = set[Guest](), set[Guest](), set[str]()
        for (vm, host), load in parts.items():
            claims.add(guest := self._guest(vm, host, load, cloud.vms[vm].on_lost != "forget"))
            if not (simple := self._is_simple(vm, host)):
                in_doubt.add(host)
            if vm not in leaving:
                row = db.row(VMS, vm)
                stays_down = row["released"] or row["errand"] == "preempt" or row["state"] == "off"
                guests.add(guest._replace(restarts=guest.restarts and simple and not stays_down))
        hosts = db.keys(HOSTS)
        has_strays = any(db.host_status(host).get("strays") for host in hosts)
        if has_strays or any(map(db.placeholders, db.keys(APPLICATIONS))):
            in_doubt.update(hosts)
        return _Picture(
            frozenset(guests),
            frozenset(claims),
            {host: db.occupied(host) for host in hosts},
            frozenset(filter(db.is_in_service, hosts)),
            frozenset(in_doubt),
        )

    def _guest(self, name: str, host: str, parts: Resources, restarts: bool) -> Guest:
        cloud, db = self._cloud, self._db
        vm, listed = cloud.sized(name, db.peak(name)), db.facts(name).get("hosts")
        empty = Checker(cloud.hosts.values())
        allowed = (
            each
            for each in self._cluster_of(host)
            if (listed is None or each in listed) and not empty.rule_violation(vm, each)
        )
        return Guest(vm, host, frozenset(parts.items()), frozenset(allowed), restarts)

    def _is_simple(self, name: str, host: str) -> bool:
        """Whether no other VM bears on where it may restart, and it is in its own cluster."""
        vm, vms = self._cloud.vms[name], self._cloud.vms.values()
        named = any(
            fnmatchcase(name, pattern)
            for other in vms
            for pattern in (*other.conflicts, *other.replaces, *other.beside)
        )
        ruled = named or vm.groups or vm.beside or vm.conflicts or vm.replaces
        abroad = vm.cluster not in (None, self._cloud.hosts[host].cluster)
        astray = name in parsed(self._db.row(SETTINGS, "astray").get("value"))
        return not (ruled or abroad or astray or name in self._drifted)

    def _cluster_of(self, host: str) -> list[str]:
        hosts = self._cloud.hosts
        return [each for each in hosts if hosts[each].cluster == hosts[host].cluster]
