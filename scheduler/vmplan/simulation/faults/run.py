"""One seed, from an empty store to a verdict. The same seed gives the same trace."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import attrs

from vmplan.simulation.clock import run_virtual
from vmplan.simulation.faults.settling import PATIENCE, settle
from vmplan.simulation.faults.weather import Weather
from vmplan.simulation.faults.workload import Workload


@attrs.frozen
class Run:
    seed: int
    failure: str | None
    trace: list[tuple[float, str]] = attrs.field(repr=False)
    tally: Counter[str] = attrs.field(repr=False)

    def __str__(self) -> str:
        lines = [f"{time:9.3f}  {text}" for time, text in self.trace]
        verdict = f"FAILED: {self.failure}" if self.failure else "passed"
        replay = f"replay it with: scripts/fault-sim --seed {self.seed}"
        return "\n".join([*lines, f"seed {self.seed} {verdict}", replay])


def run_seed(seed: int) -> Run:
    return run_virtual(_run(seed))


@contextlib.contextmanager
def _listening(weather: Weather) -> Iterator[None]:
    """Drop the controller's complaints of our faults, but fail on any that it logs of its own."""

    def hear(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            weather.raised(error)
        return False

    log = logging.getLogger("vmplan")
    level = log.level
    log.setLevel(logging.ERROR)
    log.addFilter(hear)
    try:
        yield
    finally:
        log.removeFilter(hear)
        log.setLevel(level)


async def _run(seed: int) -> Run:
    loop, weather = asyncio.get_running_loop(), Weather(seed)
    world = Workload(weather)
    loop.set_exception_handler(
        lambda _, context: weather.raised(context.get("exception") or Exception(context["message"]))
    )
    loop.call_later(3 * PATIENCE, weather.fail, "it does not settle: a call never returns")

    async def story() -> None:
        await world.run()
        await settle(world)
        if not weather.verdict.done():
            weather.verdict.set_result(None)

    with _listening(weather):
        weather.spawn(world.owners.supervise())
        weather.spawn(story())
        run = Run(seed, await weather.verdict, weather.trace, weather.tally.copy())
        world.owners.kill()
        await weather.stop()
    return run
