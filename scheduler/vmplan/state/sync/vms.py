"""`sync`'s reconciliation of VMs: which copy of each is recorded, and which are strays or gone."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from vmplan.cluster.facts import booked_size
from vmplan.cluster.group import group_settings
from vmplan.cluster.host_status import Hold
from vmplan.cluster.record import POWERED, VMEvent, VMRecord, VMState
from vmplan.cluster.vm import VM
from vmplan.state.commands.vms import record_facts
from vmplan.state.observations import crashed, found_as, why_paused
from vmplan.state.state import State
from vmplan.state.sync.report import MISSING, InventoryReport, Synced, accept_valid
from vmplan.state.sync.strays import Strays
from vmplan.state.sync.watermarks import Watermarks
from vmplan.values import some


class _Observation(NamedTuple):
    vm: VM
    state: VMState
    """RUNNING or OFF, by the inventory's list that it is in. A paused VM is RUNNING here."""
    host: str


class VMSync:
    """Reconciles the VMs of one inventory, after its hosts have been accepted."""

    def __init__(
        self,
        state: State,
        report: InventoryReport,
        watermarks: Watermarks,
        now: float,
        result: Synced,
    ) -> None:
        """`watermarks` already include this inventory, unlike `state.watermarks`."""
        self._watermarks = watermarks
        self._state, self._report, self._now, self._result = state, report, now, result
        self._inventory = state.inventory
        self._strays = Strays(state.inventory, now)
        self._action_hosts: dict[str, set[str | None]] | None = None
        self._unlisted: dict[tuple[str | None, float], list[str]] = {}
        self._present: set[str] = set()
        """The VMs that the inventory shows anywhere, which are therefore not gone."""
        self.on_unknown_hosts: list[str] = []
        """The VMs that the inventory shows on an unknown host."""
        self.astray: dict[str, str] = {}
        """The running VMs among those, each with its unknown host."""

    def run(self) -> None:
        inventory, report, result = self._inventory, self._report, self._result
        new: dict[str, list[_Observation]] = {}
        found = self._observations()
        for vm_id, observations in found.items():
            record = inventory.vms.get(vm_id)
            if not self._is_current(vm_id):
                self._record_unexplained_copies(record, observations)
            elif record is None:
                new[vm_id] = sorted(observations, key=_preference)
            else:
                self._update_known(record, observations)
        self._adopt_new(new)
        self._record_unmanaged()
        self._handle_missing()
        self._note_survivors(found)
        self._strays.store(report.began_at, self._lists_all)
        moved = set(result.changed)
        facts = {vm: each for vm, each in report.facts.items() if self._accepts_facts(vm)}
        result.changed.extend(
            vm for vm in record_facts(self._state, facts, report.began_at) if vm not in moved
        )

    def _observations(self) -> dict[str, list[_Observation]]:
        """Each VM's copies, at most one a host. Unknown, outdated and fenced hosts are left out."""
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
                    self._present.update(vm.id for vm in vms)
                elif book.status.hold == Hold.FENCED:
                    # Only a running VM matters here, and an unreachable host's list may be old.
                    if state is VMState.RUNNING and not book.status.lost:
                        for vm in vms:
                            self._add_stray(
                                _Observation(vm, state, host),
                                "it was found running after the fence",
                            )
                else:
                    for vm in vms:
                        copies = found.setdefault(vm.id, [])
                        if not any(copy.host == host for copy in copies):
                            copies.append(_Observation(vm, state, host))
        self._present.update(found)
        return found

    def _on_unknown_host(self, host: str, vms: Sequence[str], state: VMState | None) -> None:
        retired_at, report = self._inventory.retired.get(host), self._report
        why = "is not among the hosts" if retired_at is None else "was decommissioned"
        for vm in vms:
            self._result.set_aside[vm] = f"it is on {host}, which {why}"
            runs = state is VMState.RUNNING
            if retired_at is not None:
                # A decommissioned host is ignored, unless it still runs one of our VMs.
                is_recent = report.began_at > retired_at and host not in report.unreachable
                if not (runs and is_recent and vm in self._inventory.vms):
                    continue
            self._present.add(vm)
            self.on_unknown_hosts.append(vm)
            if runs:
                self.astray[vm] = host

    def _outdated(self, host: str) -> bool:
        """Whether a host was fenced, or its VMs were listed again, after the inventory began."""
        report, fenced_at = self._report, self._inventory.hosts[host].status.fenced_at
        if fenced_at is not None and report.began_at <= fenced_at:
            return True
        return report.dated and self._state.watermarks.supersedes(report.began_at, self._now, host)

    def _lists_all(self, listed: str, host: str) -> bool:
        """Whether a VM that the inventory omits from a host is certainly not there."""
        lost = self._inventory.hosts[host].status.lost
        return self._report.lists_all(listed, host) and not lost and not self._outdated(host)

    def _is_current(self, vm: str) -> bool:
        """Whether the inventory is up to date about a VM: the VM has not changed meanwhile."""
        if (record := self._inventory.vms.get(vm)) is not None:
            # An adopted VM was seen at `requested_at`. An unplaced one may have run before then.
            changed_at = max(record.seen_at, record.requested_at) if record.home else record.seen_at
            if changed_at > self._report.began_at:
                return False
        hostless = record is None or record.home is None
        if hostless and self._watermarks.may_be_gone(vm, self._report.began_at, self._now):
            return False
        return self._untouched(vm)

    def _untouched(self, vm: str) -> bool:
        """Whether no action on a VM has been in flight since the inventory began."""
        ledger = self._state.ledger
        if vm in ledger.chains and self._state.chain(vm)[0].sends:
            return False
        last = ledger.recent.last_sent.get(vm)
        return (last.changed_at if last else ledger.recent.forgotten_at) < self._report.began_at

    def _accepts_facts(self, vm: str) -> bool:
        record, began_at = self._inventory.vms.get(vm), self._report.began_at
        if record is None or (record.facts and record.facts_at > began_at):
            return False
        # Facts from before its request are those of an earlier VM that had the same ID.
        if record.requested_at > began_at and not record.seen_at:
            return False
        return self._untouched(vm) and not (record.home and self._outdated(record.home))

    def _update_known(self, record: VMRecord, observations: list[_Observation]) -> None:
        """Record a known VM at its best copy: a running one, or else the one already recorded."""
        state, vm_id = self._state, record.vm.id
        if self._are_leftovers(record, observations):
            self._add_extra_copies(observations)
            return
        everywhere = [*observations, *self._recorded_copy(record, observations)]
        best, *copies = sorted(everywhere, key=lambda seen: _preference(seen, record.home))
        self._add_extra_copies(copies)
        if best not in observations:
            return
        found, why = self._state_of(best)
        crash = self._report.crashed.get(vm_id)
        if (record.state, record.host) == (found, best.host):
            if why != record.why_paused:
                self._change(record._replace(why_paused=why))
            return
        stopped = record.state in POWERED and found is VMState.OFF
        if stopped and self._inventory.hosts[record.host or ""].status.fencing:
            if best.host != record.host:
                self._add_extra_copies([best])
            return
        preserved = (record.state, found) == (VMState.RUNNING, VMState.PAUSED)
        if crash is not None and (stopped or preserved):
            crashed(state, vm_id, best.host, crash, self._now, found)
        elif stopped and state.fails_over(record):
            crashed(state, vm_id, best.host, f"{record.host} came back with it off", self._now)
        else:
            found_as(state, vm_id, found, best.host, why, self._now)
        self._result.changed.append(vm_id)

    def _are_leftovers(self, record: VMRecord, observations: list[_Observation]) -> bool:
        """Whether the inventory shows only old, stopped copies of a VM that has left its host.

        If the VM were recorded at one of those, it would stay off. After a preemption, the VM
        itself is known to have been terminated, so any stopped copy is a leftover.
        """
        if record.home or record.started_at is None or record.missing_at is not None:
            return False
        terminated = record.was_preempted and record.last_cluster is None
        return all(
            seen.state is VMState.OFF and (terminated or self._strays.known(seen.vm.id, seen.host))
            for seen in observations
        )

    def _state_of(self, seen: _Observation) -> tuple[VMState, str]:
        """The state of the copy that counts as a VM, and why it is paused, if it is."""
        if seen.state is VMState.RUNNING and seen.vm.id in self._report.paused:
            return VMState.PAUSED, why_paused(VMState.PAUSED, self._report.paused[seen.vm.id])
        return seen.state, ""

    def _recorded_copy(
        self, record: VMRecord, observations: list[_Observation]
    ) -> list[_Observation]:
        """For a VM that is seen only on other hosts: its recorded copy, unless it has moved.

        A VM that seems to have moved keeps its old room, as a stray, until it is shown to be gone.
        """
        home = record.home
        if home is None or any(seen.host == home for seen in observations):
            return []
        if self._lists_all(record.state, home):
            return []
        listed = VMState.RUNNING if record.state in POWERED else record.state
        booked = _Observation(record.vm, listed, home)
        only_off = all(seen.state is VMState.OFF for seen in observations)
        if (
            self._outdated(home)
            or any(self._strays.known(seen.vm.id, seen.host) for seen in observations)
            or (record.state in POWERED and only_off)
        ):
            return [booked]
        # No stray if the back end listed the host while it was down: no later list will differ.
        if not self._report.lists_all(record.state, home):
            found = min(observations, key=_preference).host
            why = f"it was found on {found}, and no inventory has shown it gone here"
            self._add_stray(booked, why, alerts=False)
        return []

    def _adopt_new(self, new: dict[str, list[_Observation]]) -> None:
        inventory, report, now = self._inventory, self._report, self._now

        def enter(vms: Sequence[VM]) -> None:
            inventory.check_vms(vms)
            for vm in vms:
                best, *copies = new[vm.id]
                facts, at = report.facts.get(vm.id), report.began_at
                found, why = self._state_of(best)
                inventory.enter(
                    vm, found, best.host, now, "found",
                    facts=facts, facts_at=at, seen_at=now, why_paused=why,
                )  # fmt: skip
                self._add_extra_copies(copies)
                self._result.added.append(vm.id)

        vms = [seen[0].vm for seen in new.values()]
        refused = accept_valid(
            vms, enter, lambda vm: [(g.name, group_settings(g)) for g in vm.groups]
        )
        for vm_id, why in refused.items():
            for seen in new[vm_id]:
                self._add_stray(seen, why)

    def _record_unexplained_copies(
        self, record: VMRecord | None, observations: list[_Observation]
    ) -> None:
        """For a VM that changed during the inventory, record the copies that no action explains."""
        for seen in observations:
            booked = record is not None and seen.host == record.host
            if known := self._strays.known(seen.vm.id, seen.host):
                self._strays.keep(seen.host, known)
            elif booked or self._watermarks.has_left(seen.vm.id, seen.host, self._report.began_at):
                continue
            elif record is not None and seen.host not in self._hosts_of_actions(record.vm.id):
                # A single copy may just be where the VM was before a newer inventory found it.
                outdated = len(observations) == 1 and record.seen_at > self._report.began_at
                if not (outdated and record.home):
                    self._add_extra_copies([seen])

    def _hosts_of_actions(self, vm: str) -> set[str | None]:
        """The hosts that actions have taken a VM to or from since the inventory began."""
        if self._action_hosts is None:
            self._action_hosts = {}
            for record in reversed(self._state.ledger.recent.records.values()):
                if record.changed_at < self._report.began_at:
                    break
                if record.sends:
                    action = record.action
                    self._action_hosts.setdefault(action.vm, set()).update(
                        (action.host, action.source)
                    )
        sent = [record.action for record in self._state.chain(vm) if record.sends]
        return self._action_hosts.get(vm, set()).union(*((a.host, a.source) for a in sent))

    def _add_extra_copies(self, copies: list[_Observation]) -> None:
        for seen in copies:
            self._add_stray(seen, f"a second copy, {seen.state} on {seen.host}")

    def _add_stray(self, seen: _Observation, why: str, *, alerts: bool = True) -> None:
        vm = seen.vm
        size = booked_size(vm, self._report.facts.get(vm.id))
        listed: Literal["running", "off"] = "running" if seen.state is VMState.RUNNING else "off"
        self._strays.add(vm.id, seen.host, size, listed, why, alerts=alerts)
        if alerts:
            self._result.set_aside[vm.id] = why

    def _record_unmanaged(self) -> None:
        inventory = self._inventory
        for host, found in (self._report.unmanaged or {}).items():
            self._present.update(vm.id for vm in found)
            if host not in inventory.hosts:
                self._on_unknown_host(host, [vm.id for vm in found if not vm.excluded], None)
            elif not self._outdated(host):
                for vm in found:
                    self._strays.add_unmanaged(vm, host)
                    if vm.excluded and vm.id in inventory.hosts[host].residents:
                        self._stop_managing(vm.id)

    def _stop_managing(self, vm: str) -> None:
        """Forget a VM that its back end now excludes. The VM itself is left untouched."""
        if self._is_current(vm):
            self._state.cancel_chain(vm, self._now, "its VM is now excluded")
            record, why = self._inventory.vms[vm], "it is no longer managed"
            self._inventory.put(record.after(VMEvent.FORGOTTEN, self._now, "excluded", detail=why))
            self._result.forgotten.append(vm)

    def _handle_missing(self) -> None:
        inventory = self._inventory
        if inventory.counts[VMState.PARKED]:  # Only a parked VM can be missing already.
            for record in [r for r in inventory.vms.values() if r.missing_at is not None]:
                if record.vm.id not in self._present and not self._possible_hosts(record):
                    self._vanished(record)
        for host in self._report.running:
            book = inventory.hosts.get(host)
            if book is None or host in inventory.fenced or book.status.fencing:
                continue
            for vm in [vm for vm in book.residents if vm not in self._present]:
                record = inventory.vms[vm]
                gone = self._lists_all(record.state, host) and self._is_current(vm)
                if gone and vm not in self._state.ledger.chains:
                    self._mark_missing(record, host)

    def _note_survivors(self, found: dict[str, list[_Observation]]) -> None:
        """Drop from each host's `unseen` the VMs whose state this inventory has settled."""
        inventory = self._inventory

        def in_doubt(vm: str, host: str) -> bool:
            record = inventory.vms.get(vm)
            if record is None or record.state not in POWERED or record.host != host:
                return False
            runs = any((s.state, s.host) == (VMState.RUNNING, host) for s in found.get(vm, ()))
            return not (runs and self._is_current(vm))

        for host in self._report.running:
            book = inventory.hosts.get(host)
            if book and book.status.unseen and not book.status.out_of_reach:
                unseen = tuple(vm for vm in book.status.unseen if in_doubt(vm, host))
                inventory.set_status(host, unseen=unseen)

    def _mark_missing(self, record: VMRecord, host: str) -> None:
        """Handle a VM that is missing from its recorded host, and is seen on no other."""
        on_lost = record.vm.on_lost
        has_data = record.vm.data is not None or record.facts is not None
        irreplaceable = has_data and on_lost != "forget"
        changed = record._replace(evicting=False, failures=0, seen_at=self._now)
        cluster = self._inventory.hosts[host].host.cluster
        missing = changed._replace(last_cluster=cluster, missing_at=self._report.began_at)
        # A VM that is restarted on a guess may run twice. One that was off is only parked.
        restarts = self._state.restarts_if_lost(record)
        to_run = self._state.meant_to_run(record.vm.id)
        in_doubt = to_run if restarts else irreplaceable or record.twin
        if record.released or not in_doubt:
            self._vanished(record)
        elif irreplaceable and host not in self._report.off:
            why = "it does not run, and the inventory does not say which VMs are off"
            self._change(changed.after(VMEvent.FOUND_OFF, self._now, detail=why))
        elif possible := self._possible_hosts(missing):
            why = f"it is missing from {host}, and may be on {some(possible)}"
            missing = missing._replace(host=None, breach="", failed_on=(), detail=why)
            parked = missing.after(VMEvent.MISSING, self._now)
            self._change(parked._replace(restarting=to_run and self._state.fails_over(record)))
        else:
            self._vanished(record)

    def _possible_hosts(self, record: VMRecord) -> list[str]:
        """Where a missing VM may be: its cluster's hosts that no inventory has listed since."""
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
        self._inventory.put_observed(record)
        self._result.changed.append(record.vm.id)

    def _vanished(self, record: VMRecord) -> None:
        why, to_run = f"it is {MISSING}", self._state.meant_to_run(record.vm.id)
        restarts = self._state.restarts_if_lost(record)
        forgotten = self._state.lifecycle.vanished(
            record, why, self._now, to_run=to_run, restarts=restarts
        )
        (self._result.forgotten if forgotten else self._result.changed).append(record.vm.id)


def _preference(seen: _Observation, home: str | None = None) -> tuple[bool, bool, str]:
    """Sorts a VM's copies: running ones first, and then the one on its recorded host."""
    return seen.state is not VMState.RUNNING, seen.host != home, seen.host
