"""What `Executor` and `Controller` share: a call that changes the state runs one command."""

import anyio
import attrs

from vmplan import values
from vmplan.errors import Culprit
from vmplan.plan.action import Outcome
from vmplan.plan.states import ActionRecord, ActionState
from vmplan.plan.submission import Plan, Receipt
from vmplan.runtime.engine import Engine
from vmplan.runtime.reports import Report
from vmplan.runtime.streams import EventStream
from vmplan.state.commands.plans import Abort, Approve, Cancel, CancelPlan, Pause, Resume, Submit
from vmplan.state.persistence import rows
from vmplan.state.persistence.tables import HistoryQuery
from vmplan.state.queries.explain import Explanation, at_rest, explain
from vmplan.state.queries.status import Status, status_of

_CYCLE_WAIT = 0.5


class BaseClient:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._writer = engine.writer
        self._execute = engine.writer.execute

    async def submit(self, plan: Plan) -> Receipt:
        """Merge a plan into the running ones. Returns once that is committed."""
        return await self._execute(Submit(plan))

    async def report(
        self,
        action_id: int,
        outcome: Outcome,
        detail: str = "",
        *,
        blame: Culprit = "host",
        retry: bool = True,
    ) -> bool:
        """Report the result of an action. RUNNING restarts its deadline, and notes its progress.

        `blame` and `retry` are as for `ActionFailed`. Returns whether anything changed: a repeated
        or late report does no harm.
        """
        is_applying = self._engine.calls.applying
        return await self._execute(Report(action_id, outcome, detail, blame, retry, is_applying))

    async def tick(self) -> None:
        """Run one tick: operators' commands, deadlines, probes, a cycle if one is due, dispatch.

        It starts probes without waiting for them, and waits half a second at most for a cycle.
        """
        self._writer.tick()
        if await self._writer.call(lambda state, now: state.places):
            with anyio.move_on_after(_CYCLE_WAIT):
                await self._engine.cycles.catch_up()

    async def approve(self, plan_id: int) -> bool:
        """Start an optimisation plan that awaits approval. False if it awaits none."""
        return await self._execute(Approve(plan_id))

    async def cancel(self, action_id: int) -> list[int]:
        """Cancel an action, unless it was sent, and its dependants. Returns the IDs cancelled."""
        return await self._execute(Cancel(action_id))

    async def abort(self, action_id: int) -> bool:
        """Ask the driver to stop an action, or cancel it if it is unsent. False if it has ended.

        This returns once the wish is committed. The action's result comes as any other does.
        """
        return await self._execute(Abort(action_id))

    async def cancel_plan(self, plan_id: int) -> list[int]:
        """Cancel a plan's unsent actions. Those in flight are followed to their end."""
        return await self._execute(CancelPlan(plan_id))

    async def pause(self, cluster: str | None = None) -> None:
        """Send nothing more, in one cluster or in all, until `resume`. It outlasts a restart."""
        await self._execute(Pause(cluster))

    async def resume(self, cluster: str | None = None) -> None:
        """End one cluster's pause, or every pause."""
        await self._execute(Resume(cluster))

    async def wait(self, receipt: Receipt) -> list[ActionRecord]:
        """Wait until each accepted action of a submission has ended, and return how."""
        return await self._engine.subscribers.results(values.instance(receipt, Receipt, "receipt"))

    async def wait_for(self, vm: str) -> Explanation:
        """Wait until nothing more is to happen to a VM, or its outcome is unknown after a timeout.

        The explanation says which.
        """
        vm = values.name(vm, "vm")
        return await self._engine.subscribers.until(
            vm, lambda state: at_rest(state, vm, self._writer.clock())
        )

    def events(self, buffer: int = 10_000) -> EventStream:
        """The changes of state from now on. Past `buffer` unread events, the oldest are dropped."""
        return self._engine.streams.stream(values.integer(buffer, "buffer", least=1))

    def explain(self, vm: str) -> Explanation:
        """Where a VM stands, and why it waits."""
        return explain(self._writer.state, values.name(vm, "vm"), self._writer.clock())

    def status(self) -> Status:
        """A summary of the whole state. `StatusView` draws it."""
        writer = self._writer
        owner = attrs.evolve(
            self._engine.owner, alive=not writer.closed, seen_at=writer.committed_at
        )
        return status_of(writer.state, owner, writer.clock())

    async def history(
        self,
        *,
        vm: str | None = None,
        host: str | None = None,
        image: str | None = None,
        plan: int | None = None,
        state: ActionState | None = None,
        limit: int = 100,
    ) -> list[ActionRecord]:
        """Actions that have ended, newest first. A timeout is listed again once it is settled."""
        self._writer.check_open()
        query = HistoryQuery(vm=vm, host=host, image=image, plan=plan, state=state, limit=limit)
        return rows.history_records(await self._engine.store.history(query))
