"""The cost of a dispatch pass, on the pure state, while actions wait on saturated hosts."""

import statistics
import time
from collections import defaultdict, deque

from benchmarks.durable import IN_FLIGHT
from benchmarks.trial import Figures, require
from benchmarks.workload import deploys
from vmplan import Limits, Outcome, Plan
from vmplan.state.batch import advance
from vmplan.state.commands.plans import Submit
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.state import Settings


def passes(waiting: int, hosts: int, count: int) -> Figures:
    """Each pass follows 30 completions, which are timed too, since they wake the pass's lanes."""
    # With a cap on the cluster, a pass could stop there and never meet a saturated host.
    mirror = Mirror(defaultdict(list), 0, Settings(Limits(per_host=1, per_cluster=None)))
    state, made, costs = mirror.state, hosts + waiting, []
    Submit(Plan(deploys(range(made), hosts))).run(state, 0)
    flying = deque(advance(state, 0))
    require(len(flying) == hosts, "not every host is saturated")
    for _ in range(count):
        mirror.flush()
        ended = [flying.popleft() for _ in range(IN_FLIGHT)]
        began = time.process_time()
        for action in ended:
            state.ledger.report(action.id, Outcome.DONE, 0)
        sent = advance(state, 0)
        costs.append(time.process_time() - began)
        require(len(sent) == IN_FLIGHT, f"a pass sent {len(sent)} actions")
        flying += sent
        Submit(Plan(deploys(range(made, made := made + IN_FLIGHT), hosts))).run(state, 0)
    return {"cost": statistics.median(costs) * 1e6}
