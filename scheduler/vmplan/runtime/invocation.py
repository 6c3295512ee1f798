"""One call to a driver: the action that it gets, its task, and its reply."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import NamedTuple, TypeVar

import attrs

from vmplan import values
from vmplan.cluster.claims import parts_after
from vmplan.cluster.facts import Facts
from vmplan.cluster.parts import NO_LAYOUT, allocation_of
from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed
from vmplan.plan.action import Action, Operation, Outcome, carrying
from vmplan.plan.states import Blamed
from vmplan.state.state import State

T = TypeVar("T", VM, Facts)
Call = Callable[[Action], Awaitable[object]]

CALL_TASK = "vmplan driver call"
"""The name of each call's task."""


class Reply(NamedTuple):
    outcome: Outcome
    detail: str = ""
    blame: Blamed = "host"


_PLAIN_REPLIES = {outcome: Reply(outcome) for outcome in Outcome}


def for_driver(state: State, action: Action, epoch: int) -> Action:
    """The action as a driver gets it, with copies of all data, which the driver may change."""
    data = None if action.data is None else values.private(action.data)
    if action.is_prefetch:
        return carrying(action, data, epoch, evict=state.images.to_delete(action.host))
    if (record := state.inventory.vms.get(action.vm)) is None:
        return carrying(action, data, epoch)
    facts = record.facts and _with_own_data(record.facts)
    spec = record.vm
    if record.resizing is not None and action.operation is Operation.RESIZE:
        spec = attrs.evolve(spec, resources=record.resizing)
    allocation = None
    book = state.inventory.hosts.get(action.host)
    if book is not None and (book.layout is not NO_LAYOUT or record.parts):
        entry = state.ledger.find(action.id)
        claim = () if entry is None else entry.claim
        allocation = allocation_of(parts_after(record, action.operation, book, claim))
    return carrying(action, data, epoch, _with_own_data(spec), facts, allocation=allocation)


def _with_own_data(holder: T) -> T:
    return holder if holder.data is None else values.private(holder)


def start_task(call: Coroutine[None, None, None]) -> asyncio.Task[None]:
    # Not create_task: an eager task factory would run the call before it is registered.
    return asyncio.Task(call, loop=asyncio.get_running_loop(), name=CALL_TASK)


async def call_driver(call: Call, action: Action, what: str) -> Reply:
    try:
        answer = await call(action)
    except ActionFailed as failure:
        why = values.fault(failure).partition(": ")[2]
        return Reply(Outcome.FAILED, why, failure.blame if failure.retry else "hopeless")
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # Cancellations too: the task is about to end anyway.
        return Reply(Outcome.UNKNOWN, values.remark(f"{what} raised {values.fault(error)}"))
    if isinstance(answer, Outcome):
        return _PLAIN_REPLIES[answer]
    return Reply(Outcome.UNKNOWN, f"{what} returned {type(answer).__name__}, not an Outcome")
