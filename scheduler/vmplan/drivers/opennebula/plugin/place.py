"""oned's `place` action: vmplan's planner chooses hosts, filtered and scored by the tracker.

Every VM that oned offered ends up in the plan, or gets an ERROR message that says why not.
"""

import itertools

import numpy as np

from vmplan.cluster.columns import Floats, HostColumns, Mask
from vmplan.cluster.resources import describe, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.model.demand import AffinityGroup
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import SchedulerRequest
from vmplan.drivers.opennebula.model.tracker import Decision, ResourceTracker
from vmplan.drivers.opennebula.plugin.plan_xml import Answer, Message, round_robin
from vmplan.drivers.opennebula.plugin.problem import NOW, PlacementProblem
from vmplan.planners.diagnosis import no_host
from vmplan.planners.planner import Planner
from vmplan.planners.snapshot import Snapshot, Work

# Reserving capacity is pointless: this process ends after one plan.
_TUNING = Tuning(reserve_for=0)


def place(request: SchedulerRequest, conf: RankConf) -> Answer:
    problem = PlacementProblem(request, conf)
    chosen = _Round(problem, request, conf).run()
    levels = itertools.groupby(chosen, lambda d: problem.inventory.vms[str(d.vm)].vm.priority)
    decisions = [decision for _, level in levels for decision in round_robin(level)]
    warnings = [Message("WARN", None, text) for text in (*conf.warnings, *request.faults())]
    return Answer(decisions, warnings + problem.messages)


class _Round:
    """One planner run. The first VM of an affinity group chooses the host for all its members."""

    def __init__(
        self, problem: PlacementProblem, request: SchedulerRequest, conf: RankConf
    ) -> None:
        self._problem, self._limit = problem, conf.max_host
        work = Work(list(problem.inventory.waiting.values()))
        self._snapshot = Snapshot(problem.inventory, work=work)
        ids = self._snapshot.hosts.ids
        self._tracker = ResourceTracker(request, [request.hosts[int(host)] for host in ids], conf)
        self._sent = np.zeros(len(ids), dtype=np.int64)
        self._claims: dict[int, Decision] = {}
        self._leaders: dict[int, str] = {}
        """By each group's first VM, the member that chose the host or failed to find one."""

    def run(self) -> list[Decision]:
        problem, decisions = self._problem, []
        waiting = dict.fromkeys(problem.demands)
        planner = Planner(self._score, (self._filter,), _TUNING)
        for record, host in planner.placements(self._snapshot, NOW):
            vm, row = record.vm.id, self._snapshot.hosts.rows[host]
            del waiting[vm]
            if int(vm) not in self._claims:
                self._claims.update((d.vm, d) for d in self._tracker.claim(problem.groups[vm], row))
            if self._limit and self._sent[row] >= self._limit:
                why = f"it follows its affined group in the next round; {self._at_limit()}"
                problem.refuse(int(vm), why)
            else:
                self._sent[row] += 1
                decisions.append(self._claims[int(vm)])
        reasons: dict[int, str] = {}
        for vm in waiting:
            group = problem.groups[vm]
            if (key := group[0].vm.id) not in reasons:
                reasons[key] = self._why_unplaced(group)
            problem.refuse(int(vm), reasons[key])
        return decisions

    def _filter(self, vm: VM, _: HostColumns) -> Mask | bool:
        if (claim := self._claims.get(int(vm.id))) is not None:
            return self._snapshot.hosts.only([str(claim.host)])
        group = self._problem.groups[vm.id]
        if self._leaders.setdefault(group[0].vm.id, vm.id) != vm.id:
            return False
        mask = self._under_limit()
        if len(group) > 1:
            mask &= self._room(group)
        return mask & self._tracker.allows(group) if mask.any() else False

    def _score(self, vm: VM, _: HostColumns) -> Floats:
        return self._tracker.scores(self._problem.demands[vm.id])

    def _under_limit(self) -> Mask:
        return self._sent < (self._limit or np.inf)

    def _at_limit(self) -> str:
        return f"MAX_HOST allows a host {self._limit:,} in each round"

    def _room(self, group: AffinityGroup) -> Mask:
        """The hosts that the planner allows for every member, and that have room for them all."""
        records = [self._snapshot.vms[str(demand.vm.id)] for demand in group]
        mask = self._snapshot.hosts.fits(total(record.shape for record in records))
        for record in records:
            mask = allowed(self._snapshot.checks(record), mask)
        return mask

    def _why_unplaced(self, group: AffinityGroup) -> str:
        records = [self._snapshot.vms[str(demand.vm.id)] for demand in group]
        prefix = f"with its affined group of {len(group):,}, " if len(group) > 1 else ""
        if not (room := self._room(group)).any():
            if len(group) == 1:
                return no_host(self._snapshot, records[0], _TUNING, NOW)[0].message
            size = describe(total(record.shape for record in records))
            return f"{prefix}it needs {size} on one host that suits them all"
        reasons = self._tracker.refusals(group, room)
        if (full := room & self._tracker.allows(group) & ~self._under_limit()).any():
            reasons.insert(0, f"{self._at_limit()} {self._tracker.on_hosts(full)}")
        return prefix + ("; ".join(reasons) or "no host suited it when its turn came")
