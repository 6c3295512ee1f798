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
    """Merges your own plans, and sends their actions to a driver, durably and under caps.

    It knows nothing of hosts' capacity or VMs' states; `Controller` adds those. A call that changes
    something returns once the change is committed.

    Any call can raise `InputError` for a bad argument, and `StoreError` if the database fails. A
    call that needs the database raises `Closed` after the `async with` block.
    """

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
        """Open an executor for an `async with` block.

        It takes over the database, probes the actions that were in flight, and runs until the block
        ends.

        - `database`: a SQLite path, a postgresql:// URL, ":memory:", or a `MemoryStore`.
        - `driver`: the `Driver` that does the actions.
        - `limits`: the caps and timeouts.
        - `tick`: the timer's period in seconds. With None, call `tick()` yourself.
        - `standby`: wait for another owner to end, instead of raising `DatabaseInUse`.
        - `lease`: on PostgreSQL, the seconds of silence after which an owner counts as ended.
        - `shard`: on PostgreSQL, the name of the part of the database to own.
        - `clock`: a function that returns seconds since the epoch.
        - `metrics`: a Prometheus registry to report to.

        Raises `InputError` for a bad argument, or a database that is damaged, is not vmplan's or
        was written by a newer version. Raises `StoreError` if the database cannot be reached.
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
        """Replace the limits until the next `open`.

        Actions in flight continue, even above a lower cap.
        """
        await self._engine.reconfigurer.configure(Reconfigure(limits=limits))

    async def idle(self) -> None:
        """Wait until no action is waiting, ready or in flight. Timed-out actions do not count."""
        await self._engine.subscribers.until(
            EVERY_COMMIT, lambda state: not state.ledger.plans.open or None
        )
