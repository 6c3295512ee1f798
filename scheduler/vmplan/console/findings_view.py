"""The report under a run's figures: VMs that never ran, drains, failing hosts and breaches.

Empty parts are left out, and each part has at most a few lines.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from vmplan.simulation.figures import Figures
from vmplan.simulation.operators import DrainReport, SetAsidePeriod
from vmplan.simulation.users import Interruption
from vmplan.values import counted, some, span

_MAX_LINES = 5


def findings(title: str, figures: Figures) -> Iterator[RenderableType]:
    def part(heading: str, lines: Sequence[str], style: str) -> Iterator[RenderableType]:
        if lines:
            yield Text(f"\n{title}: {heading}", style)
            yield from (Padding.indent(Text(line), 2) for line in lines[:_MAX_LINES])
        if len(lines) > _MAX_LINES:
            yield Text(f"  and {len(lines) - _MAX_LINES:,} more; --json lists them all")

    unstarted = _by_reason((each.vm, each.reason) for each in figures.vms)
    yield from part(f"{counted(figures.never_started, 'VM')} never started", unstarted, "bold red")

    drains = sorted(figures.drains, key=lambda drain: drain.done_at is not None)
    done = sum(drain.done_at is not None for drain in drains)
    heading = f"{done:,} of {counted(len(drains), 'drain')} done"
    yield from part(
        heading, list(map(_drain, drains)), "bold red" if done < len(drains) else "bold"
    )

    by_host: defaultdict[str, list[SetAsidePeriod]] = defaultdict(list)
    for period in figures.set_aside:
        by_host[period.host].append(period)
    lines = [_set_aside(host, periods, figures.duration) for host, periods in by_host.items()]
    yield from part(f"{counted(len(by_host), 'failing host')} got no new VMs", lines, "bold yellow")

    interruptions = figures.interruptions
    heading = counted(len(interruptions), "interruption")
    yield from part(heading, list(_interruptions(interruptions)), "bold yellow")

    heading = f"{counted(len({b.vm for b in figures.breaches}), 'VM')} in breach at the end"
    yield from part(heading, _by_reason((b.vm, b.reason) for b in figures.breaches), "bold yellow")

    lines = [f"{each.do} at {span(each.at)}: {each.reason}" for each in figures.refused]
    yield from part(counted(len(lines), "refusal"), lines, "bold red")


def _by_reason(reasons: Iterable[tuple[str, str | None]]) -> list[str]:
    """A line for each reason with its VMs, the commonest first."""
    vms: defaultdict[str, list[str]] = defaultdict(list)
    for vm, reason in reasons:
        if reason is not None:
            vms[reason].append(vm)
    return [f"{some(vms[r])}: {r}" for r in sorted(vms, key=lambda reason: -len(vms[reason]))]


def _drain(drain: DrainReport) -> str:
    start = f"{drain.host}, from {span(drain.at)}"
    if drain.done_at is not None:
        return f"{start}: empty after {span(drain.done_at - drain.at)}"
    blockers = _by_reason((blocker.vm, blocker.reason) for blocker in drain.blockers)
    return "\n  ".join([f"{start}: {counted(drain.left, 'VM')} left", *blockers[:_MAX_LINES]])


def _set_aside(host: str, periods: Sequence[SetAsidePeriod], end: float) -> str:
    total = sum(max(min(period.until or end, end) - period.at, 0) for period in periods)
    times = "once" if len(periods) == 1 else f"{len(periods):,} times"
    return f"{host}: {times} from {span(periods[0].at)} on, for {span(total)} in all"


def _interruptions(interruptions: Sequence[Interruption]) -> Iterator[str]:
    for cause, words in ("fenced", "lost with a host"), ("preempted", "preempted"):
        affected = [each for each in interruptions if each.cause == cause]
        if restarted := [(s.vm, s.running_at - s.at) for s in affected if s.running_at is not None]:
            longest = span(max(seconds for _, seconds in restarted))
            yield f"{some(vm for vm, _ in restarted)}: {words}, and running again within {longest}"
        yield from _by_reason((s.vm, s.reason and f"{words}; now {s.reason}") for s in affected)
