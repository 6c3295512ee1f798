"""What `Executor` and `Controller` share: a call that changes the state runs one command."""

from typing import overload

import anyio
import attrs

from vmplan import values
from vmplan.errors import Culprit, NotFound
from vmplan.plan.action import Outcome
from vmplan.plan.states import ActionRecord, ActionState, ActionStateName
from vmplan.plan.submission import Plan, Receipt, check_receipted
from vmplan.runtime.engine import Engine
from vmplan.runtime.reports import Report
from vmplan.runtime.streams import EventStream
from vmplan.state.commands.plans import (
    Abort,
    Approve,
    Cancel,
    CancelPlan,
    CancelReceipt,
    Pause,
    Resume,
    Submit,
)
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
        self._writer.check_open()
        self._writer.tick()
        if await self._writer.call(lambda state, now: state.places):
            with anyio.move_on_after(_CYCLE_WAIT):
                await self._engine.cycles.catch_up()

    async def approve(self, plan_id: int) -> bool:
        """Start an optimisation plan that awaits approval. False if it awaits none."""
        return await self._execute(Approve(plan_id))

    async def cancel(self, action_id: int | Receipt) -> list[int]:
        """Cancel an action, or those of a receipt, and their dependants. Returns the IDs cancelled.

        An action that was sent goes on; `abort` can stop it.
        """
        if isinstance(action_id, Receipt):
            return await self._execute(CancelReceipt(tuple(action_id.accepted)))
        return await self._execute(Cancel(action_id))

    async def abort(self, action_id: int) -> bool:
        """Ask the driver to stop an action, or cancel it if it is unsent. False if it has ended.

        This returns once the wish is committed. The action's result comes as any other does.
        """
        return await self._execute(Abort(action_id))

    async def cancel_plan(self, plan_id: int) -> list[int]:
        """Cancel a plan's unsent actions. Those in flight are followed to their end."""
        return await self._execute(CancelPlan(plan_id))

    async def pause(self, cluster: str | None = None) -> bool:
        """Send nothing more, in one cluster or in all, until `resume`. False if that is so already.

        A pause outlasts a restart.
        """
        return await self._execute(Pause(cluster))

    async def resume(self, cluster: str | None = None) -> bool:
        """End one cluster's pause, or every pause. False if there was none."""
        return await self._execute(Resume(cluster))

    @overload
    async def wait(self, receipt: Receipt) -> list[ActionRecord]: ...

    @overload
    async def wait(self, action_id: int, /) -> ActionRecord: ...

    async def wait(self, receipt: Receipt | int) -> list[ActionRecord] | ActionRecord:
        """Wait until each accepted action of a receipt has ended, or one action has. Returns how.

        They may be from an earlier run. An action that the history has dropped is `NotFound`.
        """
        if not isinstance(receipt, Receipt):
            action_id = values.integer(receipt, "a receipt or an action's ID")
            return (await self._ends([action_id]))[0]
        records = await self._ends([action.id for action in receipt.accepted], receipt)
        for action, record in zip(receipt.accepted, records, strict=True):
            check_receipted(action, record.action)
        return records

    async def _ends(self, ids: list[int], receipt: Receipt | None = None) -> list[ActionRecord]:
        ended = await self._engine.subscribers.ends(ids, receipt)
        if forgotten := [action_id for action_id in ids if action_id not in ended]:
            span = range(min(forgotten), max(forgotten) + 1)
            # An action that timed out has two entries, of which the newer counts.
            entries = await self._history(HistoryQuery(ids=span, limit=2 * len(span)))
            ended = {record.action.id: record for record in reversed(entries)} | ended
        if unknown := [f"#{action_id}" for action_id in forgotten if action_id not in ended]:
            raise NotFound(f"no open action, and none in the history, is {values.some(unknown)}")
        return [ended[action_id] for action_id in ids]

    async def wait_for(self, vm: str) -> Explanation:
        """Wait until nothing more is to happen to a VM, or its outcome is unknown after a timeout.

        The explanation says which.
        """
        vm = values.name(vm, "vm")
        return await self._engine.subscribers.until(
            vm, lambda state: at_rest(state, vm, self._writer.clock())
        )

    def events(
        self, buffer: int | None = None, *, after: int | None = None, origin: str | None = None
    ) -> EventStream:
        """The changes of state from now on, or else every one since the event numbered `after`.

        If those are not all stored, or the numbers are of another `origin`, this call raises
        `EventsLost`. With a `buffer` and no `after`, only the newest unread events are kept.
        """
        return self._engine.streams.stream(buffer, after, origin)

    def explain(self, vm: str) -> Explanation:
        """Where a VM stands, and why it waits."""
        return explain(self._writer.state, values.name(vm, "vm"), self._writer.clock())

    def status(self) -> Status:
        """A summary of the whole state. `StatusView` draws it.

        On a large cloud, long N+1 searches are left to a thread, and a later call has their
        results. `counts["hosts_unchecked"]` says how many hosts await one.
        """
        writer = self._writer
        owner = attrs.evolve(
            self._engine.owner, alive=not writer.closed, seen_at=writer.committed_at
        )
        status = status_of(writer.state, owner, writer.clock(), quick=True)
        self._engine.surveyor.note_unchecked(status.counts["hosts_unchecked"])
        return status

    async def history(
        self,
        *,
        vm: str | None = None,
        host: str | None = None,
        image: str | None = None,
        plan: int | None = None,
        state: ActionState | ActionStateName | None = None,
        limit: int = 100,
    ) -> list[ActionRecord]:
        """Actions that have ended, newest first. A timeout is listed again once it is settled."""
        query = HistoryQuery(vm=vm, host=host, image=image, plan=plan, state=state, limit=limit)
        return await self._history(query)

    async def _history(self, query: HistoryQuery) -> list[ActionRecord]:
        self._writer.check_open()
        return rows.history_records(await self._engine.store.history(query))
