"""One seed, from an empty store to a verdict. The same seed gives the same trace."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import attrs

from tests.faults.injector import FaultInjector
from tests.faults.liveness import SETTLE_TIMEOUT, settle
from tests.faults.workload import Workload
from tests.faults.world import World
from vmplan.simulation.clock import run_virtual


@attrs.frozen
class Run:
    seed: int
    failure: str | None
    trace: list[tuple[float, str]] = attrs.field(repr=False)
    counts: Counter[str] = attrs.field(repr=False)

    def __str__(self) -> str:
        lines = [f"{time:9.3f}  {text}" for time, text in self.trace]
        verdict = f"FAILED: {self.failure}" if self.failure else "passed"
        replay = f"replay it with: .venv/bin/python scripts/fault-sim --seed {self.seed}"
        return "\n".join([*lines, f"seed {self.seed} {verdict}", replay])


def run_seed(seed: int) -> Run:
    return run_virtual(_run(seed))


@contextlib.contextmanager
def _capture_errors(injector: FaultInjector) -> Iterator[None]:
    """Silence the controller's log, but fail the run on any exception that it logs."""

    def capture(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            injector.raised(error)
        return False

    log = logging.getLogger("vmplan")
    level = log.level
    log.setLevel(logging.ERROR)
    log.addFilter(capture)
    try:
        yield
    finally:
        log.removeFilter(capture)
        log.setLevel(level)


async def _run(seed: int) -> Run:
    loop, injector = asyncio.get_running_loop(), FaultInjector(seed)
    world = World(injector)
    workload = Workload(world)
    loop.set_exception_handler(
        lambda _, context: injector.raised(
            context.get("exception") or Exception(context["message"])
        )
    )
    loop.call_later(3 * SETTLE_TIMEOUT, injector.fail, "it does not settle: a call never returns")

    async def scenario() -> None:
        await workload.run()
        await settle(world)
        if not injector.verdict.done():
            injector.verdict.set_result(None)

    with _capture_errors(injector):
        injector.spawn(world.supervisor.supervise())
        injector.spawn(scenario())
        run = Run(seed, await injector.verdict, injector.trace, injector.counts.copy())
        world.supervisor.kill()
        await injector.stop()
    return run
