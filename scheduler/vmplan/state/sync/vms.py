"""The VMs' part of a `sync`: which copy of each is booked, which are strays, and which are gone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from vmplan.cluster.facts import booked_size
from vmplan.cluster.group import group_settings
from vmplan.cluster.host_status import Hold, Stray
from vmplan.cluster.record import Errand, VMRecord, VMState
from vmplan.cluster.resources import shape_of
from vmplan.cluster.vm import VM
from vmplan.state.commands.vms import record_facts
from vmplan.state.state import State
from vmplan.state.sync.report import MISSING, InventoryReport, Synced, accept_valid
from vmplan.state.sync.watermarks import Watermarks
from vmplan.values import some


class _Observation(NamedTuple):
    vm: VM
    state: VMState
    host: str


class VMSync:
    """The VMs of one inventory, once its hosts are taken in."""

    def __init__(
        self,
        state: State,
        report: InventoryReport,
        watermarks: Watermarks,
        now: float,
        result: Synced,
    ) -> None:
        """`recency` counts this inventory too, which the state's does not yet."""
        self._watermarks = watermarks
        self._state, self._report, self._now, self._result = state, report, now, result
        self._inventory = state.inventory
        self._strays: defaultdict[str, dict[str, Stray]] = defaultdict(dict)
        self._visited: dict[str, set[str | None]] | None = None
        self._unlisted: dict[tuple[str | None, float], list[str]] = {}
        self._named: set[str] = set()
        """The VMs that it shows anywhere, which are therefore not gone."""
        self.homeless: list[str] = []
        """The VMs that it shows on a host that is not known."""
        self.astray: dict[str, str] = {}
        """Those of them that run, each with that host."""

    def run(self) -> None:
        inventory, report, result = self._inventory, self._report, self._result
        new: dict[str, list[_Observation]] = {}
        for vm_id, observations in self._observations().items():
            record = inventory.vms.get(vm_id)
            if not self._speaks_of(vm_id):
                self._note_copies(record, observations)
            elif record is None:
                new[vm_id] = sorted(observations, key=_rank)
            else:
                self._follow(record, observations)
        self._enter(new)
        self._take_unmanaged()
        self._follow_missing()
        self._replace_strays()
        moved = set(result.changed)
        facts = {vm: found for vm, found in report.facts.items() if self._takes_facts(vm)}
        result.changed.extend(
            vm for vm in record_facts(self._state, facts, report.began_at) if vm not in moved
        )

    def _observations(self) -> dict[str, list[_Observation]]:
        """Each VM's copies, one for each host, on the hosts where a VM can be booked."""
        found: dict[str, list[_Observation]] = {}
        for state, by_host in (
            (VMState.RUNNING, self._report.running),
            (VMState.OFF, self._report.off),
        ):
            for host, vms in by_host.items():
                book = self._inventory.hosts.get(host)
                if book is None:
                    self._on_unknown_host(host, [vm.id for vm in vms], state)
                elif self._outdated(host):
                    self._named.update(vm.id for vm in vms)
                elif book.status.hold == Hold.FENCED:
                    # One that is off there is a leftover, and what is unreachable is hearsay.
                    if state is VMState.RUNNING and not book.status.lost:
                        for vm in vms:
                            self._stray(
                                _Observation(vm, state, host),
                                "it was found running after the fence",
                            )
                else:
                    for vm in vms:
                        copies = found.setdefault(vm.id, [])
                        if not any(copy.host == host for copy in copies):
                            copies.append(_Observation(vm, state, host))
        self._named.update(found)
        return found

    def _on_unknown_host(self, host: str, vms: Sequence[str], state: VMState | None) -> None:
        retired_at, report = self._inventory.retired.get(host), self._report
        why = "is not among the hosts" if retired_at is None else "was decommissioned"
        for vm in vms:
            self._result.set_aside[vm] = f"it is on {host}, which {why}"
            runs = state is VMState.RUNNING
            if retired_at is not None:
                # Such a host is none of our business, unless it still runs one of our VMs.
                news = report.began_at > retired_at and host not in report.unreachable
                if not (runs and news and vm in self._inventory.vms):
                    continue
            self._named.add(vm)
            self.homeless.append(vm)
            if runs:
                self.astray[vm] = host

    def _outdated(self, host: str) -> bool:
        """Whether a host was fenced, or its VMs were listed anew, after the inventory began."""
        report, fenced_at = self._report, self._inventory.hosts[host].status.fenced_at
        if fenced_at is not None and report.began_at <= fenced_at:
            return True
        return report.dated and self._state.watermarks.supersedes(report.began_at, self._now, host)

    def _lists_all(self, listed: str, host: str) -> bool:
        """Whether a VM that it does not show on a host is certainly not there."""
        lost = self._inventory.hosts[host].status.lost
        return self._report.lists_all(listed, host) and not lost and not self._outdated(host)

    def _speaks_of(self, vm: str) -> bool:
        """Whether nothing has happened to a VM since the inventory began, or is happening."""
        if (record := self._inventory.vms.get(vm)) is not None:
            # One that is adopted was seen then. One that is requested may have run before.
            changed_at = max(record.seen_at, record.requested_at) if record.home else record.seen_at
            if changed_at > self._report.began_at:
                return False
        return self._untouched(vm)

    def _untouched(self, vm: str) -> bool:
        """Whether no driver has had a hand on a VM since the inventory began."""
        ledger = self._state.ledger
        if vm in ledger.chains and self._state.chain(vm)[0].sends:
            return False
        last = ledger.last_sent.get(vm)
        return (last.changed_at if last else ledger.forgotten_at) < self._report.began_at

    def _takes_facts(self, vm: str) -> bool:
        record, began_at = self._inventory.vms.get(vm), self._report.began_at
        if record is None or (record.facts and record.facts_at > began_at):
            return False
        # Facts from before its request are those of an earlier VM that had the same ID.
        if record.requested_at > began_at and not record.seen_at:
            return False
        return self._untouched(vm) and not (record.home and self._outdated(record.home))

    def _follow(self, record: VMRecord, observations: list[_Observation]) -> None:
        """Book a known VM where its best copy is: one that runs, or else the one in the books."""
        state, vm_id = self._state, record.vm.id
        everywhere = [*observations, *self._unseen_at_home(record, observations)]
        best, *copies = sorted(everywhere, key=lambda seen: _rank(seen, record.home))
        self._further_copies(copies)
        if (record.state, record.host) != (best.state, best.host):
            why = f"its VM was found {best.state} on {best.host}"
            state.rebook(vm_id, best.state, best.host, why, self._now)
            self._result.changed.append(vm_id)

    def _unseen_at_home(
        self, record: VMRecord, observations: list[_Observation]
    ) -> list[_Observation]:
        """The copy in the books of a VM that is seen only elsewhere, if that is no sign of a move.

        One that has moved, as far as can be told, keeps its room until it is shown to be gone.
        """
        home = record.home
        if home is None or any(seen.host == home for seen in observations):
            return []
        if self._lists_all(record.state, home):
            return []
        booked = _Observation(record.vm, record.state, home)
        only_off = all(seen.state is VMState.OFF for seen in observations)
        if (
            self._outdated(home)
            or any(self._known_stray(seen) for seen in observations)
            or (record.state is VMState.RUNNING and only_off)
        ):
            return [booked]
        # A back end that answers for a host while it is down will show no more of it.
        if not self._report.lists_all(record.state, home):
            found = min(observations, key=_rank).host
            why = f"it was found on {found}, and no inventory has shown it gone here"
            self._stray(booked, why, alerts=False)
        return []

    def _known_stray(self, seen: _Observation) -> Stray | None:
        return self._inventory.strays.get(seen.vm.id, {}).get(seen.host)

    def _enter(self, new: dict[str, list[_Observation]]) -> None:
        inventory, report, now = self._inventory, self._report, self._now

        def enter(vms: Sequence[VM]) -> None:
            inventory.check_vms(vms)
            for vm in vms:
                best, *copies = new[vm.id]
                facts, at = report.facts.get(vm.id), report.began_at
                inventory.enter(
                    vm, best.state, best.host, now, facts=facts, facts_at=at, seen_at=now
                )
                self._further_copies(copies)
                self._result.added.append(vm.id)

        vms = [seen[0].vm for seen in new.values()]
        refused = accept_valid(
            vms, enter, lambda vm: [(g.name, group_settings(g)) for g in vm.groups]
        )
        for vm_id, why in refused.items():
            for seen in new[vm_id]:
                self._stray(seen, why)

    def _note_copies(self, record: VMRecord | None, observations: list[_Observation]) -> None:
        """Of a VM that the books know better, note the copies that no action accounts for."""
        for seen in observations:
            if record is not None and seen.host == record.host:
                continue
            if known := self._known_stray(seen):
                self._strays[seen.host][known.vm] = known
            elif record is not None and seen.host not in self._visits(record.vm.id):
                # Alone, it may be where the VM was before a newer inventory found it.
                outdated = len(observations) == 1 and record.seen_at > self._report.began_at
                if not (outdated and record.home):
                    self._further_copies([seen])

    def _visits(self, vm: str) -> set[str | None]:
        """The hosts that actions have taken a VM to or from since the inventory began."""
        if self._visited is None:
            self._visited = {}
            for record in reversed(self._state.ledger.recent.values()):
                if record.changed_at < self._report.began_at:
                    break
                if record.sends:
                    action = record.action
                    self._visited.setdefault(action.vm, set()).update((action.host, action.source))
        sent = [record.action for record in self._state.chain(vm) if record.sends]
        return self._visited.get(vm, set()).union(*((a.host, a.source) for a in sent))

    def _further_copies(self, copies: list[_Observation]) -> None:
        for seen in copies:
            self._stray(seen, f"a second copy, {seen.state} on {seen.host}")

    def _stray(self, seen: _Observation, why: str, *, alerts: bool = True) -> None:
        vm = seen.vm
        size = booked_size(vm, self._report.facts.get(vm.id))
        listed: Literal["running", "off"] = "running" if seen.state is VMState.RUNNING else "off"
        self._strays[seen.host][vm.id] = Stray(vm.id, size, listed, why, alerts, self._now)
        if alerts:
            self._result.set_aside[vm.id] = why

    def _take_unmanaged(self) -> None:
        inventory = self._inventory
        for host, found in (self._report.unmanaged or {}).items():
            self._named.update(vm.id for vm in found)
            if host not in inventory.hosts:
                self._on_unknown_host(host, [vm.id for vm in found if not vm.excluded], None)
            elif not self._outdated(host):
                for vm in found:
                    why, size = vm.reason or "its back end says so", shape_of(vm.resources)
                    stray = Stray(vm.id, size, "unmanaged", why, not vm.excluded, self._now)
                    self._strays[host][vm.id] = stray
                    if vm.excluded and vm.id in inventory.hosts[host].residents:
                        self._let_go(vm.id)

    def _let_go(self, vm: str) -> None:
        """Drop from the books a VM that its back end now excludes, and leave it as it is."""
        if self._speaks_of(vm):
            for unsent in reversed(self._state.chain(vm)):
                self._state.ledger.cancel(unsent.action.id, self._now, "its VM is now excluded")
            self._forget(self._inventory.vms[vm], "it is no longer managed")

    def _follow_missing(self) -> None:
        inventory = self._inventory
        parked = inventory.vms.values() if inventory.counts[VMState.PARKED] else ()
        for record in [record for record in parked if record.missing_at is not None]:
            if record.vm.id not in self._named and not self._possible_hosts(record):
                self._forget(record, f"it is {MISSING}")
        for host in self._report.running:
            if host not in inventory.hosts or host in inventory.fenced:
                continue
            for vm in [vm for vm in inventory.hosts[host].residents if vm not in self._named]:
                record = inventory.vms[vm]
                gone = self._lists_all(record.state, host) and self._speaks_of(vm)
                if gone and vm not in self._state.ledger.chains:
                    self._miss(record, host)

    def _miss(self, record: VMRecord, host: str) -> None:
        """A VM is not as the books have it on its host, and is not seen on another."""
        irreplaceable = record.vm.data is not None or record.facts is not None
        changed = record._replace(errand=Errand.NONE, failures=0, seen_at=self._now)
        cluster = self._inventory.hosts[host].host.cluster
        missing = changed._replace(last_cluster=cluster, missing_at=self._report.began_at)
        if record.released or not (irreplaceable or record.twin):
            self._forget(record, f"it is {MISSING}")
        elif irreplaceable and host not in self._report.off:
            why = "it does not run, and the inventory does not say which VMs are off"
            self._change(changed._replace(state=VMState.OFF, detail=why))
        elif possible := self._possible_hosts(missing):
            why = f"it is missing from {host}, and may be on {some(possible)}"
            missing = missing._replace(host=None, breach="", failed_on=(), detail=why)
            self._change(missing._replace(state=VMState.PARKED))
        else:
            self._forget(record, f"it is {MISSING}")

    def _possible_hosts(self, record: VMRecord) -> list[str]:
        """The hosts that a missing VM may have gone to: those of its cluster that are unlisted."""
        inventory, since = self._inventory, record.missing_at
        assert since is not None
        key = record.last_cluster, since
        if key not in self._unlisted:
            self._unlisted[key] = sorted(
                host
                for host, book in inventory.hosts.items()
                if book.host.cluster == record.last_cluster
                and not self._watermarks.has_listed(host, since)
                and host not in inventory.fenced
            )
        return self._unlisted[key]

    def _change(self, record: VMRecord) -> None:
        self._state.lifecycle.update(record)
        self._inventory.recheck(record.vm.id)
        self._result.changed.append(record.vm.id)

    def _forget(self, record: VMRecord, why: str) -> None:
        self._state.lifecycle.update(record._replace(state=VMState.GONE, detail=why))
        self._result.forgotten.append(record.vm.id)

    def _replace_strays(self) -> None:
        inventory, report = self._inventory, self._report
        for host in sorted({*self._strays, *inventory.with_strays}):
            book, strays = inventory.hosts[host], self._strays[host]
            for old in book.status.strays:
                if old.vm in strays:
                    strays[old.vm] = strays[old.vm]._replace(seen_at=old.seen_at)
                elif old.seen_at > report.began_at or not self._lists_all(old.listed, host):
                    strays[old.vm] = old
            # One that is booked there has its room already.
            kept = (strays[vm] for vm in sorted(strays) if vm not in book.residents)
            inventory.set_status(host, strays=tuple(kept))


def _rank(seen: _Observation, home: str | None = None) -> tuple[bool, bool, str]:
    return seen.state is not VMState.RUNNING, seen.host != home, seen.host
