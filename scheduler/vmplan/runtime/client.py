"""The calls that `Executor` and `Controller` share. Each change of state is one command."""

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
        """Merge a plan into the running ones, and return a receipt once that is committed.

        Each action is accepted or refused separately; see `Receipt.refused`. Raises `NotFound` if
        `after` has an ID that no action has had. A `Controller` also raises `NotFound` for an
        unknown host, and `Conflict` for a host outside the cluster that the plan optimizes.
        """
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
        """Report the result of a sent action, usually one whose `apply` returned `RUNNING`.

        `DONE` and `FAILED` end the action, and `ABSENT` counts as a failure. `RUNNING` restarts its
        timeout, and shows `detail` as its progress. `blame` and `retry` are as for `ActionFailed`.

        Returns whether anything changed. A repeated or late report, or one for an unknown ID, is
        ignored.
        """
        is_applying = self._engine.calls.applying
        return await self._execute(Report(action_id, outcome, detail, blame, retry, is_applying))

    async def tick(self) -> None:
        """Run one tick now. You need this only if you opened with `tick=None`.

        A tick runs the console's commands, enforces deadlines, starts probes, runs a scheduling
        cycle if one is due, and sends the actions that have slots. It does not wait for the probes,
        and waits at most half a second for the cycle.
        """
        self._writer.check_open()
        self._writer.tick()
        if await self._writer.call(lambda state, now: state.places):
            with anyio.move_on_after(_CYCLE_WAIT):
                await self._engine.cycles.catch_up()

    async def approve(self, plan_id: int) -> bool:
        """Start an optimisation plan that awaits approval.

        Returns False if the plan has started, ended or expired already. Raises `NotFound` if no
        plan has had that ID.
        """
        return await self._execute(Approve(plan_id))

    async def cancel(self, action_id: int | Receipt) -> list[int]:
        """Cancel an unsent action, or all those of a receipt, and the actions that depend on them.

        Returns the IDs of the cancelled actions. An action that was sent continues; use `abort` to
        stop it. Raises `NotFound` if no action has had that ID.
        """
        if isinstance(action_id, Receipt):
            return await self._execute(CancelReceipt(tuple(action_id.accepted)))
        return await self._execute(Cancel(action_id))

    async def abort(self, action_id: int) -> bool:
        """Ask the driver to stop an action, or cancel the action if it is unsent.

        This returns once the request is committed, and returns False if the action had ended. The
        result of a sent action still comes from `apply`, a probe or `report`.

        Raises `NotFound` if no action has had that ID, and `InputError` if the action was sent and
        the driver cannot abort it.
        """
        return await self._execute(Abort(action_id))

    async def cancel_plan(self, plan_id: int) -> list[int]:
        """Cancel a plan's unsent actions, and return their IDs. Actions in flight continue.

        Raises `NotFound` if no plan has had that ID.
        """
        return await self._execute(CancelPlan(plan_id))

    async def pause(self, cluster: str | None = None) -> bool:
        """Stop sending actions, in one cluster or in all, until `resume`.

        Actions in flight continue, and the pause survives a restart. Returns False if that pause
        was in effect already.
        """
        return await self._execute(Pause(cluster))

    async def resume(self, cluster: str | None = None, *, force: bool = False) -> bool:
        """End one cluster's pause, or with None every pause. Returns False if there was none.

        After a restore it raises `Conflict` if VMs would be ended or stopped only because the
        backup says so. The message names them, and what to do. `force` skips that check.
        """
        return await self._execute(Resume(cluster, force))

    @overload
    async def wait(self, receipt: Receipt) -> list[ActionRecord]: ...

    @overload
    async def wait(self, action_id: int, /) -> ActionRecord: ...

    async def wait(self, receipt: Receipt | int) -> list[ActionRecord] | ActionRecord:
        """Wait until all accepted actions of a receipt have ended, or the action with an ID has.

        Returns their records in the receipt's order, or the one record. A failure does not raise,
        so check `state`; `TIMEOUT` also ends the wait. The actions may be from before a restart.
        Raises `NotFound` for an action that is neither open nor in the history.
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
        """Wait until nothing more will happen to a VM unless someone acts, and return its state.

        The wait ends once the VM is running, paused, off, parked or gone and has no open action, or
        once its action has timed out. It continues for as long as the VM waits for a host. An
        unknown ID returns at once.
        """
        vm = values.name(vm, "vm")
        return await self._engine.subscribers.until(
            vm, lambda state: at_rest(state, vm, self._writer.clock())
        )

    def events(
        self, buffer: int | None = None, *, after: int | None = None, origin: str | None = None
    ) -> EventStream:
        """Return a stream of the changes of state, from now on or after the event numbered `after`.

        To resume, pass the `seq` of the last event that you handled and the `origin` of its stream.
        This call raises `EventsLost` if the following events are no longer stored, or `origin` is
        another database's.

        A slow reader catches up from the database. With a `buffer` and no `after`, the stream
        instead keeps only that many unread events, and counts the rest in `missed`.
        """
        return self._engine.streams.stream(buffer, after, origin)

    def explain(self, vm: str) -> Explanation:
        """Return a VM's state, and why it waits.

        Raises `NotFound` if the VM is unknown and has none of the last 10,000 actions.
        """
        return explain(self._writer.state, values.name(vm, "vm"), self._writer.clock())

    def status(self) -> Status:
        """Return a summary of the whole state. `StatusView` draws it as `vmplan status` does.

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
        """Return up to `limit` ended actions that match all the given filters, newest first.

        `host` also matches the source of a migration, and `image` matches prefetches. An action
        that timed out is listed a second time once its result is known.
        """
        query = HistoryQuery(vm=vm, host=host, image=image, plan=plan, state=state, limit=limit)
        return await self._history(query)

    async def _history(self, query: HistoryQuery) -> list[ActionRecord]:
        self._writer.check_open()
        return rows.history_records(await self._engine.store.history(query))
