"""Why each VM of a replay never started, judged from the trace and from which VMs did start.

A VM with a lifetime gives its room back, so only VMs that never end can keep another out for good.
This module imports nothing from vmplan, and does not read the scheduler's own reasons.
"""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence, Set

import attrs


class Verdict(enum.StrEnum):
    COULD_NOT_HAVE = "could not have"
    """Running VMs that never end, and were requested no later, leave too little under a limit."""
    PASSED_OVER = "passed over"
    """Those leave enough, but later requests that never end took it."""
    UNEXPLAINED = "unexplained"
    """No limit keeps it out for good. It lacked a host, was overlooked, or the run ended early."""


@attrs.frozen
class Request:
    vm: str
    at: float
    needs: Mapping[str, float]
    """What it takes under each of its limits, by the limit's name."""
    endless: bool


@attrs.frozen
class Finding:
    """A verdict, and the limit that it rests on. An unexplained VM has no such limit."""

    vm: str
    requested_at: float
    verdict: Verdict
    limit: str | None = None
    needs: float | None = None
    left_by_earlier: float | None = None
    """The limit, less the running VMs that never end and were requested no later than this one."""
    taken_by_later: float | None = None
    """What running VMs that never end, and were requested after this one, hold under the limit."""


def findings(
    requests: Sequence[Request], limits: Mapping[str, float], started: Set[str]
) -> Iterator[Finding]:
    """One finding for each VM that never started. No VM may have been preempted or lost."""
    endless = [request for request in requests if request.endless and request.vm in started]
    holders = {limit: [each for each in endless if limit in each.needs] for limit in limits}
    for request in requests:
        if request.vm not in started:
            yield _judge(request, limits, holders)


def _judge(
    request: Request, limits: Mapping[str, float], holders: Mapping[str, list[Request]]
) -> Finding:
    finding = Finding(request.vm, request.at, Verdict.UNEXPLAINED)
    for limit, needs in request.needs.items():
        earlier = math.fsum(each.needs[limit] for each in holders[limit] if each.at <= request.at)
        later = math.fsum(each.needs[limit] for each in holders[limit] if each.at > request.at)
        left = limits[limit] - earlier
        evidence = limit, needs, left, later
        if needs > left:
            return Finding(request.vm, request.at, Verdict.COULD_NOT_HAVE, *evidence)
        if needs > left - later:
            finding = Finding(request.vm, request.at, Verdict.PASSED_OVER, *evidence)
    return finding
