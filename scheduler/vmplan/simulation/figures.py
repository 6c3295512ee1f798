"""A run in figures. The fields here are those of `vmplan simulate --json`.

A VM that never started counts as an endless wait, so no percentile improves by leaving one out.
"""

import itertools
import math
from collections.abc import Iterable

import attrs

from vmplan.plan.action import Operation
from vmplan.simulation.clock import RESOLUTION
from vmplan.simulation.operators import BrokenRule, Drain, Refusal, Rest
from vmplan.simulation.run import Run
from vmplan.simulation.users import Fate, Interruption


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
        vms=run.fates,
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
