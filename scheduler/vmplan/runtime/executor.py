"""The executor alone, for embedders who make their own plans."""

from typing import TYPE_CHECKING, Self

from vmplan import values
from vmplan.plan.limits import Limits
from vmplan.runtime.client import BaseClient
from vmplan.runtime.driver import AnyDriver, abilities_of
from vmplan.runtime.engine import Clock, Database, Setup
from vmplan.runtime.opening import Opening
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.state import Settings
from vmplan.stores.location import DEFAULT_LEASE

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class Executor(BaseClient):
    """Merges plans and sends their actions to a driver, durably and under caps."""

    @classmethod
    def open(
        cls,
        database: Database,
        driver: AnyDriver,
        *,
        limits: Limits | None = None,
        tick: float | None = 1.0,
        standby: bool = False,
        lease: float = DEFAULT_LEASE,
        shard: str | None = None,
        clock: Clock | None = None,
        metrics: "CollectorRegistry | None" = None,
    ) -> Opening[Self, AnyDriver]:
        """Own a database, follow its last owner's actions in flight, and run until the block ends.

        `database` is a SQLite path, a postgresql:// URL, or ":memory:". `tick` is the timer's
        period in seconds; with None, call `tick()` yourself. With `standby`, wait for another owner
        to end instead of raising `DatabaseInUse`. On PostgreSQL, an owner has ended once it has
        been silent for `lease` seconds, and `shard` names the part of the database that it owns.
        `clock` gives seconds since the epoch. `metrics` is a Prometheus registry to report to.
        """
        limits = Limits() if limits is None else values.instance(limits, Limits, "limits")
        setup = Setup(
            database=database,
            driver=driver,
            settings=Settings(limits, driver=abilities_of(driver)),
            tick=tick,
            standby=standby,
            lease=lease,
            shard=shard,
            clock=clock,
            metrics=metrics,
        )
        return Opening(cls, setup)

    async def configure(self, *, limits: Limits | None = None) -> None:
        """Replace the limits until the next `open`. What is in flight goes on, past a lower cap."""
        await self._engine.reconfigurer.configure(Reconfigure(limits=limits))

    async def idle(self) -> None:
        """Wait until no action is WAITING, READY or APPLYING."""
        await self._engine.subscribers.until(
            EVERY_COMMIT, lambda state: not state.ledger.plans.open or None
        )
