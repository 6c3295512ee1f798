"""What a drain would do, found by doing it: the real controller, a copy of the rows, virtual time.

Nothing here reaches a real driver or database. Every action is taken to succeed, in the time that
its operation has lately taken, and no new request comes.
"""

import asyncio
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import anyio
import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.plan.action import Action, Operation, Outcome
from vmplan.plan.states import APPLYING, DONE
from vmplan.planners.diagnosis import no_move
from vmplan.planners.planner import Planner
from vmplan.runtime.controller import Controller
from vmplan.runtime.engine import Engine, Setup, running
from vmplan.runtime.subscribers import EVERY_COMMIT
from vmplan.simulation import clock
from vmplan.state.cycle import snapshot_of
from vmplan.state.persistence.mirror import Mirror
from vmplan.state.persistence.tables import COMMANDS, HISTORY, LIVE_TABLES, Changes, Row, Rows
from vmplan.state.queries.drain import Blocker
from vmplan.state.queries.explain import explain
from vmplan.state.state import Settings, State
from vmplan.stores.client import DatabaseClient
from vmplan.stores.location import is_postgres
from vmplan.stores.memory import MemoryStore
from vmplan.stores.postgres_schema import DEFAULT_SHARD
from vmplan.stores.store import Store

GUESS = 60.0
"""The seconds allowed for an operation that has no history."""
_SAMPLES = 100
_TICK = 10.0
"""Results and cycles need no tick, so a slow one only saves the work of an idle hour."""


@attrs.frozen(kw_only=True)
class PreviewedMove:
    vm: str
    source: str
    host: str
    start: float
    """Seconds from now; below zero if it is under way."""
    end: float


@attrs.frozen(kw_only=True)
class DrainPreview:
    """A simulation's forecast of a drain."""

    host: str
    ok: bool
    """Whether the host ends up empty."""
    seconds: float
    """From now until the host is empty, or else until the last move has ended."""
    moves: list[PreviewedMove]
    """In the order in which they start, with those of the VMs that only make way."""
    blockers: list[Blocker]
    """Every VM that stays."""
    notes: list[str]
    """What the forecast rests on, and what it could not reproduce."""


async def preview_drain(
    controller: Controller, host: str, *, migration_time: float | None = None
) -> DrainPreview:
    """Foresee a drain on a copy of a running controller, with its own scorer and filters.

    It changes nothing, and works on a thread. Without `migration_time`, the history gives it.
    """
    engine = values.instance(controller, Controller, "controller")._engine
    setup, host = engine.setup, values.name(host, "host")
    if migration_time is not None:
        values.number(migration_time, "migration_time", positive=True)
    engine.writer.check_open()
    # A database's own connection is the writer's alone.
    if isinstance(setup.database, Store) or isinstance(engine.store, MemoryStore):
        stored, queued = await engine.store.load(), await engine.store.commands()
    else:
        shard = setup.shard or (DEFAULT_SHARD if is_postgres(setup.database) else None)
        snapshot = await DatabaseClient(setup.database, shard).snapshot()
        stored, queued = snapshot.rows, snapshot.commands
    now = engine.writer.clock()
    return await asyncio.to_thread(
        forecast, stored, queued, host, now, migration_time, setup.planner
    )


def forecast(
    stored: Rows,
    queued: Sequence[Row],
    host: str,
    now: float,
    seconds: float | None = None,
    planner: Planner | None = None,
) -> DrainPreview:
    """Drain a host in a copy of the rows, after the queued commands. It runs a loop of its own.

    `seconds` is the time of a migration. `placement` is the owner's, if it is at hand.
    """
    state = Mirror(stored, now).state
    # What the timer would rebalance hangs on reports of usage, which are not stored.
    by_hand = attrs.evolve(state.settings.rebalancing, mode="manual")
    settings = attrs.evolve(state.settings, rebalancing=by_hand)
    if not state.places:
        raise InputError("drain needs a Controller; an Executor knows no hosts or VMs")
    fleet = _Fleet(state, now, seconds)
    notes = [fleet.basis]
    if planner is None:
        notes += _out_of_reach(settings)
        planner = Planner("pack" if settings.policy == "pack" else "spread", (), settings.tuning)

    async def run() -> DrainPreview:
        store = MemoryStore()
        await store.acquire(now)
        copied = {table: list(stored[table]) for table in (*LIVE_TABLES, HISTORY)}
        await store.commit(Changes(put={**copied, COMMANDS: list(queued)}), now)
        await store.release()
        setup = Setup(
            database=store,
            driver=fleet,
            settings=settings,
            planner=planner,
            tick=_TICK,
            standby=False,
            clock=lambda: now + clock.now(),
        )
        async with running(setup) as engine:
            controller, state = Controller(engine), engine.writer.state
            await controller.drain(host)
            if is_paused(state, host):
                await controller.resume()
                notes.append("dispatch is paused, so the times count from `vmplan resume`")
            await _settle(engine, fleet, host)
            moves, blockers = fleet.moves_for(host), list(_blockers(state, host, now + clock.now()))
            empty = not blockers
            return DrainPreview(
                host=host,
                ok=empty,
                seconds=clock.now() if empty else max((move.end for move in moves), default=0),
                moves=moves,
                blockers=blockers,
                notes=notes,
            )

    return clock.run_virtual(run())


def is_paused(state: State, host: str) -> bool:
    return state.ledger.paused or state.inventory.book(host).host.cluster in state.paused_clusters


class _Fleet:
    """The driver of the copy. It keeps the start and the end of each action."""

    def __init__(self, state: State, now: float, seconds: float | None) -> None:
        samples: defaultdict[Operation, list[float]] = defaultdict(list)
        for record in state.ledger.recent.values():
            if record.state is DONE and record.sent_at is not None:
                samples[record.action.operation].append(record.changed_at - record.sent_at)
        self._takes = {op: statistics.median(times[-_SAMPLES:]) for op, times in samples.items()}
        if seconds is not None:
            self._takes[Operation.MIGRATE], source = seconds, "as given"
        elif count := len(samples[Operation.MIGRATE][-_SAMPLES:]):
            source = f"the median of the last {count}"
        else:
            source = "a guess, since the history has none"
        self.basis = (
            f"a migration takes {values.span(self._takes.get(Operation.MIGRATE, GUESS))}: {source}"
        )
        self.log: dict[int, tuple[Action, float, float]] = {}
        for record in state.ledger.records.values():
            if record.state is APPLYING:
                start = min(0, record.changed_at - now)
                takes = self._takes.get(record.action.operation, GUESS)
                # One that is overdue says nothing of its end, so it is given its whole time again.
                end = start + takes if start + takes > 0 else takes
                self.log[record.action.id] = record.action, start, end
        self.under_way = list(self.log)

    async def apply(self, action: Action) -> Outcome:
        takes = self._takes.get(action.operation, GUESS)
        self.log[action.id] = action, clock.now(), clock.now() + takes
        await asyncio.sleep(takes)
        return Outcome.DONE

    async def probe(self, action: Action) -> Outcome:
        return Outcome.RUNNING if action.id in self.log else Outcome.UNKNOWN

    async def finish(self, action_id: int, controller: Controller) -> None:
        await asyncio.sleep(self.log[action_id][2])
        await controller.report(action_id, Outcome.DONE)

    def next_end(self) -> float:
        """The seconds until the next result."""
        waits = (end - clock.now() for _, _, end in self.log.values())
        return min((wait for wait in waits if wait > clock.RESOLUTION), default=math.inf)

    def moves_for(self, host: str) -> list[PreviewedMove]:
        """The migrations off a host, and all that they follow."""
        wanted = {i for i, (action, _, _) in self.log.items() if action.source == host}
        for action_id in sorted(self.log, reverse=True):
            if action_id in wanted:
                wanted.update(map(int, self.log[action_id][0].after))
        moves = [
            PreviewedMove(vm=action.vm, source=action.source, host=action.host, start=a, end=b)
            for action, a, b in self.log.values()
            if action.id in wanted and action.source
        ]
        return sorted(moves, key=lambda move: move.start)


def _out_of_reach(settings: Settings) -> Iterator[str]:
    if settings.policy == "custom":
        yield "the controller's own scorer cannot run here, so the targets are those of `spread`"
    if settings.filtered:
        yield "the controller's own filters cannot run here, and may forbid some of these moves"


async def _settle(engine: Engine, fleet: _Fleet, host: str) -> None:
    """Run until the host is empty, or nothing more will happen by itself."""
    writer, controller = engine.writer, Controller(engine)

    async def to_rest() -> None:
        while True:
            await controller.idle()
            wait = min(_next_chance(writer.state, host, writer.clock()), fleet.next_end())
            if wait == math.inf:
                break
            await asyncio.sleep(max(wait, 1))
        race.cancel_scope.cancel()

    async with anyio.create_task_group() as race:
        for action_id in fleet.under_way:
            race.start_soon(fleet.finish, action_id, controller)
        race.start_soon(to_rest)
        await engine.subscribers.until(
            EVERY_COMMIT, lambda state: not state.inventory.hosts[host].vms or None
        )
        race.cancel_scope.cancel()


def _next_chance(state: State, host: str, now: float) -> float:
    """The seconds until a backoff or a host's rest ends. Reservations lapse and renew for ever."""
    inventory, lifecycle = state.inventory, state.lifecycle
    times = [inventory.vms[vm].retry_at for vm in inventory.hosts[host].residents]
    times += lifecycle.terminations.first(), lifecycle.health.rests.first()
    return min((time - now for time in times if time > now), default=math.inf)


def _blockers(state: State, host: str, now: float) -> Iterator[Blocker]:
    snapshot, tuning = snapshot_of(state, now), state.settings.tuning
    arriving = (r.action.vm for r in state.ledger.records.values() if r.action.host == host)
    for vm in sorted({*state.inventory.hosts[host].residents, *arriving}):
        if vm in state.ledger.chains:
            reason = explain(state, vm, now).summary
        elif causes := no_move(snapshot, state.inventory.vms[vm], tuning, now):
            reason = causes[0].message
        else:
            reason = "a host has room for it, but a filter or the scorer rejects that host"
        yield Blocker(vm=vm, reason=reason)
    for stray in state.inventory.hosts[host].status.strays:
        yield Blocker(vm=stray.vm, reason=stray.reason)
