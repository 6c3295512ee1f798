"""Nobody starves. For more seeds, run `scripts/test -k liveness --hypothesis-profile thorough`."""

import pytest
from hypothesis import settings

from tests.tenants.streams import BOUNDS, Streams
from vmplan import Tuning

SEEDS, REQUESTS = (range(1), 1) if settings().derandomize else (range(40), 3)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("bound", BOUNDS)
async def test_large_requests_start_in_time_among_endless_small_ones(bound, seed):
    streams = Streams(bound, seed)
    assert await streams.run(REQUESTS) == []
    assert max(streams.waits.values()) <= streams.longest_wait
    if seed == 0:  # A few others draw so much room that nobody has to wait.
        assert max(streams.waits.values()) > 20


async def test_a_request_that_lacks_a_host_and_its_limit_in_turn_starts_in_time():
    assert await Streams("ring in a queue", 27).run(requests=1) == []


@pytest.mark.parametrize("bound", ["host", "queue"])
async def test_without_reservations_they_starve(bound):
    streams = Streams(bound, 0, tuning=Tuning(reserve_for=0))
    assert "large" in (await streams.run(requests=1))[0]
