"""A run in figures. The fields here are those of `vmplan simulate --json`.

A VM that never started counts as an endless wait, so no percentile improves by leaving one out.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import attrs
import numpy as np

from vmplan.plan.action import Operation
from vmplan.simulation.clock import RESOLUTION
from vmplan.simulation.operators import BrokenRule, Drain, Refusal, Rest
from vmplan.simulation.run import Run
from vmplan.simulation.shares import Shares
from vmplan.simulation.users import Fate, Interruption
from vmplan.tenants.queues import Queue

STEPS = 100


@attrs.frozen
class Percentiles:
    """By nearest rank. None where that rank is a VM that never started, or none was asked for."""

    p50: float | None
    p95: float | None
    p99: float | None
    max: float | None

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Percentiles":
        ordered = sorted(seconds) or [math.inf]
        ranked = (ordered[math.ceil(len(ordered) * p / 100) - 1] for p in (50, 95, 99, 100))
        return cls(*(None if value == math.inf else round(value, 3) for value in ranked))


@attrs.frozen
class SlotUse:
    """How many actions held a slot at once."""

    mean: float
    peak: int


@attrs.frozen(kw_only=True)
class QueueFigures:
    queue: str
    guarantee: Mapping[str, float]
    maximum: Mapping[str, float]
    started: int
    never_started: int
    wait: Percentiles
    preempted: int
    usage: Mapping[str, list[float]]
    """Of each resource, the mean in each of `STEPS` equal parts of the run."""
    share: list[float]


@attrs.frozen(kw_only=True)
class Figures:
    duration: float
    started: int
    never_started: int
    wait: Percentiles
    time_to_running: Percentiles
    slots: SlotUse
    failures: int
    timeouts: int
    migrations: int
    drains: list[Drain]
    parked: list[str]
    set_aside: list[Rest]
    breaches: list[BrokenRule]
    interruptions: list[Interruption]
    refused: list[Refusal]
    queues: list[QueueFigures]
    vms: list[Fate]


def figures_of(run: Run) -> Figures:
    started = sum(fate.running_at is not None for fate in run.fates)
    return Figures(
        duration=run.duration,
        started=started,
        never_started=len(run.fates) - started,
        wait=Percentiles.of(_until(fate, fate.sent_at) for fate in run.fates),
        time_to_running=Percentiles.of(_until(fate, fate.running_at) for fate in run.fates),
        slots=_slot_use(run),
        failures=sum(job.failed for job in run.jobs),
        timeouts=sum(job.overdue(min(job.end, run.duration) - RESOLUTION) for job in run.jobs),
        migrations=sum(j.action.operation is Operation.MIGRATE and not j.failed for j in run.jobs),
        drains=run.logbook.drains,
        parked=run.parked,
        set_aside=run.logbook.set_aside,
        breaches=run.logbook.breaches,
        interruptions=run.interruptions,
        refused=run.logbook.refused,
        queues=list(_queues(run)),
        vms=run.fates,
    )


def _queues(run: Run) -> Iterator[QueueFigures]:
    shares, edges = Shares(run), np.linspace(0, run.duration or 1, STEPS + 1)
    described = {queue.name: queue for queue in run.scenario.queues}
    preempted = Counter(shares.queue_of[i.vm] for i in run.interruptions if i.cause == "preempted")
    for name in shares.queues:
        queue, fates = described.get(name) or Queue(name), shares.fates[name]
        started, usage = sum(f.running_at is not None for f in fates), shares.usage(name, edges)
        yield QueueFigures(
            queue=name,
            guarantee=queue.guarantee,
            maximum=queue.maximum,
            started=started,
            never_started=len(fates) - started,
            wait=Percentiles.of(_until(fate, fate.sent_at) for fate in fates),
            preempted=preempted[name],
            usage={resource: cells.round(3).tolist() for resource, cells in usage.items()},
            share=shares.over_time(usage, edges).round(4).tolist(),
        )


def _until(fate: Fate, moment: float | None) -> float:
    return math.inf if moment is None or fate.running_at is None else moment - fate.requested_at


def _slot_use(run: Run) -> SlotUse:
    held = [(round(job.start, 3), round(min(job.slot_end, run.duration), 3)) for job in run.jobs]
    # At one moment an end sorts before a start, as the slot passes from one to the other.
    steps = sorted([(start, +1) for start, _ in held] + [(end, -1) for _, end in held])
    peak = max(itertools.accumulate(step for _, step in steps), default=0)
    busy = sum(end - start for start, end in held)
    return SlotUse(round(busy / run.duration, 3) if run.duration else 0, peak)
