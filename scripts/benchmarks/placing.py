"""One cycle's choices for a whole fleet, in CPU time, and a bare loop over the same columns."""

import time

import numpy as np

from benchmarks.feature_scale import check
from benchmarks.trial import Figures
from benchmarks.workload import fleet
from vmplan import Window
from vmplan.planners.planner import Planner
from vmplan.state.commands.hosts import AddHosts
from vmplan.state.commands.vms import Request
from vmplan.state.cycle import begin_cycle
from vmplan.state.state import Settings, State


def planner(count: int, mix: str) -> Figures:
    """From taking the snapshot to the last proposal. Admitting and committing them is not in it."""
    hosts, vms = fleet(count, mix)
    state = State(Settings(window=Window()))
    AddHosts(hosts).run(state, 0)
    Request(vms).run(state, 0)
    began = time.process_time()
    placements = Planner().placements(begin_cycle(state, 0), 0)
    placed = {record.vm.id: host for record, host in placements}
    seconds = time.process_time() - began
    check(hosts, vms, placed)
    return {"rate": count / seconds}


def bare(count: int, mix: str) -> Figures:
    """For each VM: mask the hosts that have room, and take the emptiest. It knows no rules."""
    hosts, vms = fleet(count, mix)
    began = time.process_time()
    cores, memory = (np.array([h.resources[r] for h in hosts], float) for r in ("cpu", "memory"))
    free_cores, free_memory, placed = cores.copy(), memory.copy(), {}
    for vm in vms:
        needs_cores, needs_memory = vm.resources["cpu"], vm.resources["memory"]
        fits = (free_cores >= needs_cores) & (free_memory >= needs_memory)
        row = np.where(fits, free_cores / cores + free_memory / memory, -1).argmax()
        if fits[row]:
            free_cores[row] -= needs_cores
            free_memory[row] -= needs_memory
            placed[vm.id] = hosts[row].id
    seconds = time.process_time() - began
    check(hosts, vms, placed)
    return {"rate": count / seconds}
