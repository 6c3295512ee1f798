"""The statistics of a run. The fields here are those of `vmplan simulate --json`.

A VM that never started counts as an endless wait, so no percentile improves by leaving one out.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import attrs
import numpy as np

from vmplan.plan.action import Operation
from vmplan.simulation.clock import RESOLUTION
from vmplan.simulation.operators import BrokenRule, DrainReport, RefusedEvent, SetAsidePeriod
from vmplan.simulation.run import Run
from vmplan.simulation.shares import QueueShares
from vmplan.simulation.users import Interruption, RequestResult
from vmplan.tenants.queues import Queue

TIME_BINS = 100

_MIN_VMS_FOR_TREND = 100


@attrs.frozen
class Percentiles:
    """By nearest rank. None if the VM at that rank never started, or if no VM was requested."""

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
    """How many actions held a slot at once. Operations with slots of their own do not count."""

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
    """For each resource, the mean use in each of `TIME_BINS` equal parts of the run."""
    share: list[float]


@attrs.frozen(kw_only=True)
class Figures:
    duration: float
    started: int
    never_started: int
    wait: Percentiles
    time_to_running: Percentiles
    time_lost: Percentiles
    mean_time_lost: float | None
    """None if some VM never started, or none was requested."""
    backlog_grows: bool
    downloads: int
    failed_downloads: int
    slots: SlotUse
    failures: int
    timeouts: int
    migrations: int
    drains: list[DrainReport]
    parked: list[str]
    set_aside: list[SetAsidePeriod]
    breaches: list[BrokenRule]
    interruptions: list[Interruption]
    refused: list[RefusedEvent]
    queues: list[QueueFigures]
    vms: list[RequestResult]


def figures_of(run: Run) -> Figures:
    started = sum(result.running_at is not None for result in run.results)
    by_request = sorted(run.results, key=lambda result: result.requested_at)
    lost = [math.inf if result.lost is None else result.lost for result in by_request]
    return Figures(
        duration=run.duration,
        started=started,
        never_started=len(run.results) - started,
        wait=Percentiles.of(_seconds_until(result, result.sent_at) for result in run.results),
        time_to_running=Percentiles.of(
            _seconds_until(result, result.running_at) for result in run.results
        ),
        time_lost=Percentiles.of(lost),
        mean_time_lost=round(statistics.fmean(lost), 3) if 0 < started == len(lost) else None,
        backlog_grows=_backlog_grows(by_request),
        downloads=len(run.downloads),
        failed_downloads=sum(download.failed for download in run.downloads),
        slots=_slot_use(run),
        failures=sum(job.failed for job in run.jobs),
        timeouts=sum(job.overdue(min(job.end, run.duration) - RESOLUTION) for job in run.jobs),
        migrations=sum(j.action.operation is Operation.MIGRATE and not j.failed for j in run.jobs),
        drains=run.findings.drains,
        parked=run.parked,
        set_aside=run.findings.set_aside,
        breaches=run.findings.breaches,
        interruptions=run.interruptions,
        refused=run.findings.refused,
        queues=list(_queues(run)),
        vms=run.results,
    )


def _queues(run: Run) -> Iterator[QueueFigures]:
    shares, edges = QueueShares(run), np.linspace(0, run.duration or 1, TIME_BINS + 1)
    described = {queue.name: queue for queue in run.scenario.queues}
    preempted = Counter(shares.queue_of[i.vm] for i in run.interruptions if i.cause == "preempted")
    for name in shares.queues:
        queue, results = described.get(name) or Queue(name), shares.results[name]
        started, usage = sum(r.running_at is not None for r in results), shares.usage(name, edges)
        yield QueueFigures(
            queue=name,
            guarantee=queue.guarantee,
            maximum=queue.maximum,
            started=started,
            never_started=len(results) - started,
            wait=Percentiles.of(_seconds_until(result, result.sent_at) for result in results),
            preempted=preempted[name],
            usage={resource: cells.round(3).tolist() for resource, cells in usage.items()},
            share=shares.over_time(usage, edges).round(4).tolist(),
        )


def _seconds_until(result: RequestResult, moment: float | None) -> float:
    return math.inf if moment is None or result.running_at is None else moment - result.requested_at


def _backlog_grows(by_request: list[RequestResult]) -> bool:
    """Whether the backlog rose after each quarter of the requests, and ended up large."""
    started = [(r.requested_at, r.running_at) for r in by_request if r.running_at is not None]
    if len(started) < _MIN_VMS_FOR_TREND:
        return False
    moments = [started[len(started) * quarter // 4 - 1][0] for quarter in (1, 2, 3, 4)]
    waiting = [sum(asked <= moment < ran for asked, ran in started) for moment in moments]
    rises = all(earlier < later for earlier, later in itertools.pairwise(waiting))
    return rises and waiting[-1] >= max(2 * waiting[0], len(started) / 10)


def _slot_use(run: Run) -> SlotUse:
    jobs = [job for job in run.jobs if job.action.operation not in run.scenario.limits.operations]
    held = [(round(job.start, 3), round(min(job.slot_end, run.duration), 3)) for job in jobs]
    # At one moment an end sorts before a start, as the slot passes from one to the other.
    steps = sorted([(start, +1) for start, _ in held] + [(end, -1) for _, end in held])
    peak = max(itertools.accumulate(step for _, step in steps), default=0)
    busy = sum(end - start for start, end in held)
    return SlotUse(round(busy / run.duration, 3) if run.duration else 0, peak)
