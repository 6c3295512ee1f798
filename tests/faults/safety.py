"""Safety: what must hold at every step, judged from the fleet and from the committed rows.

Nothing here calls the scheduler's rules or reads its memory. Only the start of a job takes up room,
so room is checked then. What depends on inventories is checked in `history` and `dispatch`.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tests.faults.cloud import TIMEOUT, Cloud
from tests.faults.fleet import Fleet
from tests.faults.injector import Fault, FaultInjector
from tests.faults.store import Database, RowDict
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.limits import Limits
from vmplan.simulation.checker import Resources, capacity_violation, caps_of
from vmplan.state.persistence.tables import ACTIONS, HISTORY, HOSTS, VMS

_ENDS_OF_AN_ANNOUNCEMENT = "aborted|cancelled|fenced|decommissioned|no room"
"""The reasons for which an announced prefetch may go unsent."""


class _Sending(NamedTuple):
    """The commit that last marked an action as sent."""

    order: int
    unreachable: frozenset[str]
    limits: list[Limits]


class SafetyChecker:
    def __init__(self, cloud: Cloud, db: Database, fleet: Fleet, injector: FaultInjector) -> None:
        self.promises: dict[str, tuple[str, Callable[[], object]]] = {}
        """By subject: the last acknowledged call, and a test that the database still shows it."""
        self._cloud = cloud
        self._db = db
        self._fleet = fleet
        self._injector = injector
        self._identities: dict[int, tuple[object, ...]] = {}
        self._open: dict[int, RowDict] = {}
        self._sendings: dict[int, _Sending] = {}
        self._send_order = itertools.count()
        db.after_commit.append(self._committed)
        fleet.misfires = self._misfires
        fleet.on_call.append(self._called)
        fleet.on_start.append(lambda action: self._fail_on(action, self._violations(action)))

    def promise(self, subject: str, what: str, kept: Callable[[], object]) -> None:
        """Require `kept()` after every commit, until the subject gets another promise."""
        self.promises[subject] = what, kept
        if not kept():
            self._injector.fail(f"acknowledged but lost: {what}")

    def _fail_on(self, action: Action, violations: Iterator[str]) -> None:
        for violation in violations:
            self._injector.fail(f"{action}: {violation}")

    def _called(self, method: str, action: Action) -> None:
        if action.operation not in self._cloud.operations:
            self._injector.fail(f"{action}: {method} gets an operation that is not declared")
        if method == "apply":
            self._fail_on(action, self._not_committed(action))

    def _committed(self) -> None:
        for what, kept in self.promises.values():
            if not kept():
                self._injector.fail(f"acknowledged but lost: {what}")
        before, self._open = self._open, {row["id"]: row for row in self._db.rows(ACTIONS)}
        for key, row in self._open.items():
            identity = row["operation"], row["vm"], row["host"], row["source"], row["image"]
            if self._identities.setdefault(row["id"], identity) != identity:
                self._injector.fail(f"the ID #{row['id']} is used again for something else")
            old = before.get(key, {"sends": 0, "state": None})
            if row["sends"] > old["sends"]:
                self._note_sending(row)
            if row["state"] == "timeout" != old["state"] and not self._may_time_out(row):
                self._injector.fail(f"#{key} times out, although it is neither silent nor too old")
        if gone := before.keys() - self._open.keys():
            ends = {row["id"]: row for row in self._db.rows(HISTORY)}
            for key in sorted(gone):
                self._check_end(key, ends.get(key))

    def _note_sending(self, row: RowDict) -> None:
        lost = frozenset(h for h in self._db.keys(HOSTS) if self._db.host_status(h).get("lost"))
        limits = list(self._db.holder.limits) if self._db.holder else []
        self._sendings[row["id"]] = _Sending(next(self._send_order), lost, limits)
        needed = set() if row["operation"] == Operation.FENCE else {row["host"], row["source"]}
        for host in sorted(lost & needed):
            self._injector.fail(f"#{row['id']} is sent, although {host} is known to be unreachable")

    def _may_time_out(self, row: RowDict) -> bool:
        """Whether an action is past its `max_duration`, or is silent although it was probed."""
        if Fault.CLOCK_BACK in self._injector.counts:
            return True
        if row["changed_at"] >= row["sent_at"] + max(TIMEOUT, self._cloud.limits.max_duration):
            return True
        probes, counts = self._fleet.probes[row["id"]], self._injector.counts
        silent_since = row["changed_at"] - TIMEOUT
        # An answer may be lost with its process or its commit, or be held up by `progress`.
        if self._db.loads == 1 and not (counts[Fault.COMMIT_SLOW] or counts[Fault.CUT_OFF]):
            taken_in = row["changed_at"] - self._cloud.limits.probe_timeout - 1
            if any(p.said_running and silent_since < p.ended < taken_in for p in probes):
                return False
        # The clock may jump while an answer waits for a slow commit, which makes that the last one.
        jumped = counts[Fault.CLOCK_FORWARD] and counts[Fault.COMMIT_SLOW]
        since = row["sent_at"] + (0 if jumped else TIMEOUT / 2)
        asked = any(p.ended >= since and not p.said_running for p in probes)
        return asked and row["sent_at"] <= silent_since + 1e-6

    def _check_end(self, key: int, end: RowDict | None) -> None:
        """An open action leaves for the history: as done only if it was, and never for nothing."""
        done = key in self._fleet.jobs and self._fleet.jobs[key].outcome is Outcome.DONE
        if end is None:
            self._injector.fail(f"#{key} is lost: it is neither open nor in the history")
        # A fence settles a terminate, whatever became of it.
        elif end["state"] == "done" and end["operation"] != Operation.TERMINATE and not done:
            self._injector.fail(f"#{key} is stored as done, although it is not")
        elif (end["cause"], end["state"]) == ("announce", "cancelled") and not re.search(
            _ENDS_OF_AN_ANNOUNCEMENT, end["detail"]
        ):
            self._injector.fail(f"#{key} was announced, and is dropped: {end['detail']}")

    def _not_committed(self, action: Action) -> Iterator[str]:
        identity = action.operation, action.vm, action.host, action.source, action.image or ""
        if self._db.row(ACTIONS, action.id).get("state") not in ("applying", "timeout"):
            yield "it is not on disk as sent"
        elif self._identities[action.id] != identity:
            yield "its ID is used again for something else"

    def _misfires(self, action: Action) -> bool:
        """Whether the action must fail because its guest has drifted to another host or state."""
        if not action.vm:
            return False
        hosts = self._fleet.hosts_of(action.vm)
        origin, booked = action.source or action.host, self._db.row(VMS, action.vm).get("state")
        if booked == "paused":  # To the fleet, a paused guest runs.
            booked = "running"
        if action.vm not in self._fleet.drifted:
            return hosts.get(origin, booked) != booked
        if action.operation is Operation.DEPLOY:
            return bool(hosts)
        return hosts.get(origin) != booked or (action.source is not None and action.host in hosts)

    def _violations(self, action: Action) -> Iterator[str]:
        yield from self._not_committed(action)
        if action.id in self._fleet.jobs:
            yield "it is sent again, although it took effect"
        if action.vm:
            yield from self._vm_violations(action)
        yield from self._over_caps(action)

    def _vm_violations(self, action: Action) -> Iterator[str]:
        fleet, cloud, vm = self._fleet, self._cloud, self._cloud.vms[action.vm]
        for other in fleet.busy.values():
            if other.vm == vm.id:
                yield f"its VM is still busy with {other}"
        deploys = action.operation is Operation.DEPLOY
        home, expected = fleet.homes.get(vm.id), None if deploys else action.source or action.host
        if home != expected and vm.id not in fleet.drifted:
            yield f"its VM is on {home or 'no host'}"
        if action.operation is Operation.TERMINATE and vm.id not in cloud.unwanted:
            self._injector.counts["preemption"] += 1
            if vm.application is None:
                yield "its VM is wanted, and no queue can preempt it"
        if not (added := self._added_by(action)):
            return
        places = [place for place in fleet.presence() if place[0] not in fleet.drifted]
        checker = cloud.checker(places, fleet.size)
        there = [other.resources for other in checker.present[action.host].values()]
        if why := capacity_violation(cloud.hosts[action.host], added, there):
            yield f"{action.host} is over capacity: {why}"
        ruled = (deploys or action.source) and action.id not in cloud.sent_under_earlier_rules
        # A guest that is forgotten and found again has the rules that some inventory gave it.
        found_anew = vm.id in fleet.drifted and vm.id in cloud.earlier
        if ruled and not found_anew and (why := checker.rule_violation(vm, action.host)):
            yield f"a hard rule is broken: {why}"
        # An application may be running because an inventory found its VM, which no limit refuses.
        found = {cloud.vms[name].application for name in fleet.drifted}
        if not action.source and (why := checker.quota_violation(cloud.sized(vm.id, added), found)):
            yield f"a tenant is over its quota: {why}"

    def _added_by(self, action: Action) -> Resources:
        """What an action adds to the load of its host, from its start."""
        vm, cloud = action.vm, self._cloud
        drifted = vm in self._fleet.drifted
        if action.operation is Operation.DEPLOY or action.source:
            # Only its facts could tell the controller the size of a guest that it has found.
            if not drifted:
                return cloud.size(vm)
            told = action.spec.resources if action.spec else {}
            smallest = cloud.smallest.get(vm, cloud.size(vm))
            return {name: min(n, told.get(name, n)) for name, n in smallest.items()}
        if action.operation is not Operation.RESIZE or action.spec is None or drifted:
            return {}
        size, grown = cloud.size(vm), cloud.size(vm, cloud.facts[vm][-1])
        return {r: n - size[r] for r, n in action.spec.resources.items() if n > grown[r]}

    def _over_caps(self, action: Action) -> Iterator[str]:
        # An action that timed out in a hung driver holds no slot when at last it starts.
        if self._holds_no_slot(action):
            return
        holders = [action, *(a for a in self._fleet.busy.values() if not self._holds_no_slot(a))]
        holders.sort(key=lambda holder: self._sendings[holder.id].order)
        # Each was sent while all those before it held their slots, under the limits of its time.
        for count in range(holders.index(action) + 1, len(holders) + 1):
            sending = self._sendings[holders[count - 1].id]
            excesses = [self._excess(holders[:count], sending, each) for each in sending.limits]
            if all(excesses):
                yield excesses[0]

    def _excess(self, holders: list[Action], sending: _Sending, limits: Limits) -> str:
        """A cap that the last of some actions has passed. Empty if there is none."""
        caps = [caps_of(a, self._cloud.hosts[a.host].cluster, limits) for a in holders]
        # A holder had no slot of its cluster if its host was out of reach when the last was sent.
        for holder, scopes in zip(holders, caps, strict=True):
            if sending.unreachable & {holder.host, holder.source}:
                for scope in [scope for scope in scopes if "cluster" in scope]:
                    del scopes[scope]
        for scope, cap in caps[-1].items():
            used = sum(scope in scopes for scopes in caps)
            if cap is not None and used > cap:
                return f"{used} actions run at once, over the cap of {cap} on {scope}"
        return ""

    def _holds_no_slot(self, action: Action) -> bool:
        """Whether an action has timed out, or has no VM and has been given up."""
        let_go = action.image is not None and not self._db.row(HOSTS, action.host)
        let_go |= action.is_fence and not self._db.row(ACTIONS, action.id)
        return let_go or self._db.row(ACTIONS, action.id).get("state") == "timeout"
