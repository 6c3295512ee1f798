"""oned's `place`: our planner chooses each host, with the books as its filter and its scorer.

Every VM that oned offered is in the plan or has an ERROR that says why not.
"""

import itertools

import numpy as np

from vmplan.cluster.columns import Floats, HostColumns, Mask
from vmplan.cluster.resources import describe, total
from vmplan.cluster.rules.ruleset import allowed
from vmplan.cluster.tuning import Tuning
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.model.books import Books, Decision
from vmplan.drivers.opennebula.model.demand import Party
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import Request
from vmplan.drivers.opennebula.plugin.plan_xml import Answer, Message, in_turns
from vmplan.drivers.opennebula.plugin.problem import NOW, Problem
from vmplan.planners.diagnosis import no_host
from vmplan.planners.planner import Planner

# A reservation would not outlive this process.
_TUNING = Tuning(reserve_for=0)


def place(request: Request, conf: RankConf) -> Answer:
    problem = Problem(request, conf)
    chosen = _Round(problem, request, conf).run()
    levels = itertools.groupby(chosen, lambda d: problem.inventory.vms[str(d.vm)].vm.priority)
    decisions = [decision for _, level in levels for decision in in_turns(level)]
    warnings = [Message("WARN", None, text) for text in (*conf.warnings, *request.faults())]
    return Answer(decisions, warnings + problem.messages)


class _Round:
    """The first VM of a party that the planner takes up chooses, and takes, for all of it."""

    def __init__(self, problem: Problem, request: Request, conf: RankConf) -> None:
        self._problem, self._limit = problem, conf.max_host
        self._snapshot = problem.inventory.snapshot()
        ids = self._snapshot.hosts.ids
        self._books = Books(request, [request.hosts[int(host)] for host in ids], conf)
        self._sent = np.zeros(len(ids), dtype=np.int64)
        self._seats: dict[int, Decision] = {}
        self._choosers: dict[int, str] = {}
        """Which VM chose, or failed to, for each party."""

    def run(self) -> list[Decision]:
        problem, decisions = self._problem, []
        waiting = dict.fromkeys(problem.demands)
        planner = Planner(self._score, (self._filter,), _TUNING)
        for choice in planner.choices(self._snapshot, NOW):
            if choice.host is None:
                continue
            vm, row = choice.record.vm.id, self._snapshot.hosts.rows[choice.host]
            del waiting[vm]
            if int(vm) not in self._seats:
                self._seats.update((d.vm, d) for d in self._books.take(problem.parties[vm], row))
            if self._limit and self._sent[row] >= self._limit:
                why = f"it follows its affined group in the next round; {self._at_limit()}"
                problem.refuse(int(vm), why)
            else:
                self._sent[row] += 1
                decisions.append(self._seats[int(vm)])
        reasons: dict[int, str] = {}
        for vm in waiting:
            party = problem.parties[vm]
            if (key := party[0].vm.id) not in reasons:
                reasons[key] = self._why(party)
            problem.refuse(int(vm), reasons[key])
        return decisions

    def _filter(self, vm: VM, _: HostColumns) -> Mask | bool:
        if (seat := self._seats.get(int(vm.id))) is not None:
            return self._snapshot.hosts.only([str(seat.host)])
        party = self._problem.parties[vm.id]
        if self._choosers.setdefault(party[0].vm.id, vm.id) != vm.id:
            return False
        mask = self._under_limit()
        if len(party) > 1:
            mask &= self._room(party)
        return mask & self._books.allows(party) if mask.any() else False

    def _score(self, vm: VM, _: HostColumns) -> Floats:
        return self._books.scores(self._problem.demands[vm.id])

    def _under_limit(self) -> Mask:
        return self._sent < (self._limit or np.inf)

    def _at_limit(self) -> str:
        return f"MAX_HOST allows a host {self._limit:,} in each round"

    def _room(self, party: Party) -> Mask:
        """The hosts that the planner allows every member, with room for them all."""
        records = [self._snapshot.vms[str(demand.vm.id)] for demand in party]
        mask = self._snapshot.hosts.fits(total(record.shape for record in records))
        for record in records:
            mask = allowed(self._snapshot.checks(record), mask)
        return mask

    def _why(self, party: Party) -> str:
        records = [self._snapshot.vms[str(demand.vm.id)] for demand in party]
        lead = f"with its affined group of {len(party):,}, " * (len(party) > 1)
        if not (room := self._room(party)).any():
            if len(party) == 1:
                return no_host(self._snapshot, records[0], _TUNING, NOW)[0].message
            size = describe(total(record.shape for record in records))
            return f"{lead}it needs {size} on one host that suits them all"
        causes = self._books.refusals(party, room)
        if (full := room & self._books.allows(party) & ~self._under_limit()).any():
            causes.insert(0, f"{self._at_limit()} {self._books.on_hosts(full)}")
        return lead + ("; ".join(causes) or "no host suited it when its turn came")
