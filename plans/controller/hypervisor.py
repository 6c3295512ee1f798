"""A fake hypervisor for app.py. Its guests are entries in a dictionary, and it knows no vmplan.

It does what a driver's `probe` needs of a real one. An operation goes on when its caller dies, and
is remembered by its action's ID. An order that arrives after a probe has missed it is refused.
"""

import argparse
import asyncio
from typing import Annotated, Literal, assert_never

import uvicorn
from fastapi import Body, FastAPI, HTTPException
from pydantic import BaseModel

Token = Annotated[tuple[int, int], Body(embed=True)]
"""The caller's epoch, and the number of the call within it. A later call has a greater token."""


class Order(BaseModel):
    operation: Literal["deploy", "migrate", "terminate", "poweroff", "resume", "resize"]
    vm: str
    host: str
    resources: dict[str, float]


class Operation(BaseModel):
    order: Order
    outcome: Literal["running", "done", "failed"] = "running"
    error: str = ""
    orders: int = 0
    """How many times it was ordered."""
    probes: int = 0


class Guest(BaseModel):
    state: Literal["running", "off"]
    host: str
    resources: dict[str, float]


def carry_out(order: Order, guests: dict[str, Guest]) -> str:
    """Change the guests, or return why that cannot be done."""
    if order.operation == "deploy" and order.vm in guests:
        return f"the guest {order.vm} exists already"
    if order.operation not in ("deploy", "terminate") and order.vm not in guests:
        return f"there is no guest {order.vm}"
    if order.operation in ("deploy", "resize") and not order.resources.get("memory"):
        return "a guest needs memory"
    match order.operation:
        case "deploy":
            guests[order.vm] = Guest(state="running", host=order.host, resources=order.resources)
        case "migrate":
            guests[order.vm].host = order.host
        case "terminate":
            guests.pop(order.vm, None)
        case "poweroff":
            guests[order.vm].state = "off"
        case "resume":
            guests[order.vm].state = "running"
        case "resize":
            guests[order.vm].resources = order.resources
        case _:
            assert_never(order.operation)
    return ""


def hypervisor(seconds: float) -> FastAPI:
    """A hypervisor with no guests, on which each operation takes `seconds`."""
    app = FastAPI(title="Fake hypervisor")
    guests: dict[str, Guest] = {}
    operations: dict[int, Operation] = {}
    tasks: dict[int, asyncio.Task[None]] = {}
    fences: dict[int, tuple[int, int]] = {}
    unpaused = asyncio.Event()
    unpaused.set()

    async def work(operation: Operation) -> None:
        await asyncio.sleep(seconds)
        await unpaused.wait()
        operation.error = carry_out(operation.order, guests)
        operation.outcome = "failed" if operation.error else "done"

    @app.post("/operations/{action}/run")
    async def run(action: int, order: Order, token: Token) -> Operation:
        """Start an operation, unless it is known already, and answer once it has ended."""
        if token < fences.get(action, token):
            raise HTTPException(409, f"a later probe has found #{action} absent")
        if action not in operations:
            operations[action] = Operation(order=order)
            tasks[action] = asyncio.create_task(work(operations[action]))
        operations[action].orders += 1
        await asyncio.shield(tasks[action])
        return operations[action]

    @app.post("/operations/{action}/probe")
    async def probe(action: int, token: Token) -> Operation | dict[str, str]:
        if action not in operations:
            fences[action] = max(token, fences.get(action, token))
            return {"outcome": "absent"}
        operations[action].probes += 1
        return operations[action]

    @app.get("/operations")
    async def list_operations() -> dict[int, Operation]:
        return operations

    @app.get("/guests")
    async def list_guests() -> dict[str, Guest]:
        return guests

    @app.post("/pause", status_code=204)
    async def pause() -> None:
        """Let no operation end until `/unpause`, to catch a controller in mid-work."""
        unpaused.clear()

    @app.post("/unpause", status_code=204)
    async def unpause() -> None:
        unpaused.set()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A fake hypervisor on ./hypervisor.sock")
    parser.add_argument("--seconds", type=float, default=2, help="how long an operation takes")
    app = hypervisor(parser.parse_args().seconds)
    uvicorn.run(app, uds="hypervisor.sock", timeout_graceful_shutdown=1)
