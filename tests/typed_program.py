"""An embedder's program, which `scripts/lint` type-checks and nothing runs.

Each `type: ignore` marks a mistake that must be caught: mypy reports one that is not needed.
"""

from contextlib import AsyncExitStack
from typing import Any, assert_type
from unittest.mock import AsyncMock

from vmplan import (
    Action,
    ActionRecord,
    Controller,
    Driver,
    Executor,
    Outcome,
    Receipt,
    VMState,
    VMStatus,
)
from vmplan.testing import FakeDriver


class OnlyApplies:
    async def apply(self, action: Action) -> Outcome:
        return Outcome.DONE


class Probes(OnlyApplies):
    async def probe(self, sent: Action) -> Outcome:
        return Outcome.DONE


class ProbeReturnsBool(OnlyApplies):
    async def probe(self, action: Action) -> bool:
        return True


class ProbeIsNotAsync(OnlyApplies):
    def probe(self, action: Action) -> Outcome:
        return Outcome.DONE


class ProbeTakesAnId(OnlyApplies):
    async def probe(self, action_id: int) -> Outcome:
        return Outcome.DONE


class RightSubclass(Driver):
    async def apply(self, action: Action) -> Outcome:
        return Outcome.DONE

    async def abort(self, action: Action) -> None:
        pass


class WrongSubclass(RightSubclass):
    async def probe(self, action: Action) -> str:  # type: ignore[override]
        return "done"

    async def progress(self, action: Action) -> int:  # type: ignore[override]
        return 43

    def abort(self, action: Action) -> None:  # type: ignore[override]
        pass


async def right_drivers(untyped: Any, stack: AsyncExitStack) -> None:
    declared: Driver = OnlyApplies()
    async with (
        Controller.open(":memory:", OnlyApplies()) as controller,
        Controller.open(":memory:", Probes()),
        Controller.open(":memory:", RightSubclass()),
        Controller.open(":memory:", FakeDriver()),
        Controller.open(":memory:", AsyncMock()),
        Controller.open(":memory:", declared),
        Executor.open(":memory:", untyped) as executor,
    ):
        assert_type(controller, Controller)
        assert_type(executor, Executor)
    assert_type(await stack.enter_async_context(Executor.open("db", OnlyApplies())), Executor)
    assert_type(await stack.enter_async_context(Controller.open("db", Probes())), Controller)


async def wrong_drivers() -> None:
    async with Controller.open(":memory:", ProbeReturnsBool()):  # type: ignore[misc]
        pass
    async with Controller.open(":memory:", ProbeIsNotAsync()):  # type: ignore[misc]
        pass
    async with Executor.open(":memory:", ProbeTakesAnId()):  # type: ignore[misc]
        pass
    Controller.open(":memory:", object())  # type: ignore[type-var]


async def right_words(controller: Controller, receipt: Receipt) -> object:
    assert_type(await controller.wait(receipt), list[ActionRecord])
    assert_type(await controller.wait(7), ActionRecord)
    assert_type(controller.find(state=VMState.OFF), list[VMStatus])
    return [
        controller.find(state="running")[0].state == "running",
        controller.vm_status("web").state == VMState.RUNNING,
        controller.explain("web").state is VMState.RUNNING,
        controller.find(state=controller.vm_status("web").state),
        await controller.history(state="error"),
        controller.explain("web").reasons[0].kind == "room",
        controller.drain_status("h1").progress == "blocked",
        controller.account(user="ann").kind == "user",
        controller.status().counts["vms_running"],
    ]


async def misspelt_words(controller: Controller) -> object:
    return [
        controller.find(state="runing"),  # type: ignore[arg-type]
        controller.explain("web").state is VMState.RUNING,  # type: ignore[attr-defined]
        controller.vm_status("web").state == "runing",  # type: ignore[comparison-overlap]
        await controller.history(state="eror"),  # type: ignore[arg-type]
        controller.explain("web").reasons[0].kind == "rom",  # type: ignore[comparison-overlap]
        controller.drain_status("h1").progress == "blokced",  # type: ignore[comparison-overlap]
        controller.account(user="ann").kind == "usr",  # type: ignore[comparison-overlap]
        controller.status().counts["vms_runing"],  # type: ignore[index]
    ]
