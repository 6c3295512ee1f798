"""A VM controller with an HTTP API and no storage of its own. docs/example.md shows how to run it.

Every handler is `async def`: FastAPI runs a plain `def` on a thread, and vmplan needs the loop.
"""

import asyncio
import itertools
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any
from weakref import WeakSet

import httpx
import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import vmplan
from vmplan import VM, Action, Controller, EventStream, Host, Outcome, Receipt, VMStatus

HOSTS = [Host(name, {"cpu": 8, "memory": 16384}) for name in ("h1", "h2")]
STATUSES = {vmplan.NotFound: 404, vmplan.Conflict: 409, vmplan.EventsLost: 410}
log = logging.getLogger("controller")
streams: WeakSet[EventStream] = WeakSet()


class HypervisorDriver:
    """Any exception but `ActionFailed` means that the outcome is unknown, and vmplan probes."""

    operations = frozenset({"deploy", "migrate", "terminate", "poweroff", "resume", "resize"})

    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self._calls = itertools.count()

    async def apply(self, action: Action) -> Outcome:
        order = {"operation": action.operation, "vm": action.vm, "host": action.host}
        size = dict(action.spec.resources) if action.spec else {}
        return await self._call(action, "run", order=order | {"resources": size})

    async def probe(self, action: Action) -> Outcome:
        return await self._call(action, "probe")

    async def _call(self, action: Action, verb: str, **body: object) -> Outcome:
        # The token rises with each call, across restarts too. The hypervisor refuses an order
        # that a probe has overtaken, so an action that it has called absent stays absent.
        body["token"] = action.epoch, next(self._calls)
        response = await self._http.post(f"/operations/{action.id}/{verb}", json=body)
        answer = response.raise_for_status().json()
        if answer["outcome"] == "failed":
            raise vmplan.ActionFailed(answer["error"], blame="vm")
        return Outcome(answer["outcome"])


async def run_timer(controller: Controller) -> None:
    while True:
        try:
            await controller.tick()
        except vmplan.StoreError as error:
            log.warning("a tick has failed: %s", error)
        await asyncio.sleep(0.25)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Controller]]:
    transport = httpx.AsyncHTTPTransport(uds="hypervisor.sock")
    async with (
        # An operation takes as long as it takes. vmplan's own timeouts watch over it.
        httpx.AsyncClient(transport=transport, base_url="http://localhost", timeout=None) as http,
        Controller.open("state.db", HypervisorDriver(http), tick=None) as controller,
        asyncio.TaskGroup() as tasks,
    ):
        await controller.add_hosts(HOSTS)
        timer = tasks.create_task(run_timer(controller))
        yield {"controller": controller}
        timer.cancel()


async def get_controller(request: Request) -> Controller:
    controller: Controller = request.state.controller
    return controller


Cloud = Annotated[Controller, Depends(get_controller)]
Resources = Annotated[dict[str, float], Body()]
app = FastAPI(title="Example controller", lifespan=lifespan)


@app.exception_handler(vmplan.VmplanError)
async def answer_error(request: Request, error: vmplan.VmplanError) -> JSONResponse:
    is_input = isinstance(error, vmplan.InputError)
    status = STATUSES.get(type(error), 422) if is_input else 503  # A StoreError, or Closed.
    return JSONResponse({"detail": str(error)}, status)


def show(vm: VMStatus) -> dict[str, Any]:
    return {"id": vm.vm.id, "state": vm.state, "host": vm.host, "resources": dict(vm.resources)}


def accepted(receipt: Receipt) -> dict[str, list[int]]:
    if receipt.refused:
        refusal = receipt.refused[0]
        raise HTTPException(409, {"reason": refusal.reason, "message": refusal.message})
    return {"actions": [action.id for action in receipt.accepted]}


@app.get("/vms")
async def list_vms(cloud: Cloud, state: vmplan.VMState | None = None) -> list[dict[str, Any]]:
    return [show(vm) for vm in cloud.find(state=state)]


@app.put("/vms/{vm}", status_code=202)
async def create(cloud: Cloud, vm: str, resources: Resources) -> dict[str, bool]:
    return {"new": bool(await cloud.request([VM(vm, resources)]))}


@app.post("/vms/{vm}/stop", status_code=202)
async def stop(cloud: Cloud, vm: str) -> dict[str, list[int]]:
    return accepted(await cloud.stop([vm]))


@app.post("/vms/{vm}/start", status_code=202)
async def start(cloud: Cloud, vm: str) -> dict[str, list[int]]:
    return accepted(await cloud.start([vm]))


@app.patch("/vms/{vm}", status_code=202)
async def resize(cloud: Cloud, vm: str, resources: Resources) -> dict[str, list[int]]:
    return accepted(await cloud.resize(vm, resources))


@app.delete("/vms/{vm}", status_code=202)
async def delete(cloud: Cloud, vm: str) -> dict[str, bool]:
    cloud.vm_status(vm)  # Raises NotFound, where `release` would pass over an unknown VM.
    return {"new": bool(await cloud.release([vm]))}


@app.get("/checkpoint")
async def checkpoint(cloud: Cloud) -> dict[str, Any]:
    state = await cloud.checkpoint()
    return {"seq": state.seq, "origin": state.origin, "vms": [show(vm) for vm in state.vms]}


async def open_stream(
    cloud: Cloud,
    after: int = 0,
    origin: str | None = None,
    last_event_id: Annotated[int | None, Header()] = None,
) -> EventStream:
    """A dependency runs before the response begins, so `EventsLost` can still become a status."""
    stream = cloud.events(after=after if last_event_id is None else last_event_id, origin=origin)
    streams.add(stream)
    return stream


@app.get("/events", response_class=EventSourceResponse)
async def events(
    stream: Annotated[EventStream, Depends(open_stream)],
) -> AsyncIterator[ServerSentEvent]:
    with suppress(vmplan.VmplanError):  # The client reconnects, and resumes or is told why not.
        async for event in stream:
            yield ServerSentEvent(id=str(event.seq), data=event.as_dict())


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn waits for open responses before it ends the lifespan, so end the endless ones."""
        for stream in streams:
            stream.close()
        await super().shutdown(sockets)


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("vmplan").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt):
        Server(uvicorn.Config(app, uds="api.sock", timeout_graceful_shutdown=3)).run()
