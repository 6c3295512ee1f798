"""The example in plans/controller, run as docs/example.md says, and killed in mid-work."""

import asyncio
import contextlib
import json
import shutil
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE

import attrs
import httpx
import pytest

from plans.controller import app as example
from plans.controller.hypervisor import hypervisor
from tests.test_docs import ROOT, blocks, page
from vmplan import VM, Action, Controller, Outcome, StoreError
from vmplan.testing import DriverConformance, FakeDriver

SMALL = {"cpu": 1, "memory": 1024}


def client_of(transport):
    return httpx.AsyncClient(transport=transport, base_url="http://localhost", timeout=None)


class Program:
    """One of the example's two processes, and a client of its socket."""

    def __init__(self, socket, script, *arguments):
        self.command = sys.executable, ROOT / "plans/controller" / script, *arguments
        self.http = client_of(
            httpx.AsyncHTTPTransport(uds=socket, limits=httpx.Limits(max_keepalive_connections=0))
        )
        self.process = None

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *self.command, stdout=DEVNULL, stderr=PIPE, limit=2**24
        )
        try:
            await self.process.stderr.readuntil(b"Uvicorn running")
        except asyncio.IncompleteReadError as error:
            pytest.fail(error.partial.decode())

    async def end(self, by):
        """Returns the rest of its log."""
        self.process.send_signal(by)
        return (await self.process.communicate())[1].decode()

    async def aclose(self):
        await self.http.aclose()
        if self.process and self.process.returncode is None:
            await self.end(signal.SIGKILL)

    async def ask(self, method, path, body=None):
        response = (await self.http.request(method, path, json=body)).raise_for_status()
        return response.json() if response.content else None

    async def until(self, path, holds):
        while not holds(answer := await self.ask("GET", path)):
            pass
        return answer


@pytest.fixture
async def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's whole path could be too long.
    async with (
        contextlib.aclosing(Program("api.sock", "app.py")) as api,
        contextlib.aclosing(Program("hypervisor.sock", "hypervisor.py", "--seconds=0.01")) as back,
    ):
        await asyncio.gather(api.start(), back.start())
        yield api, back


class Follower:
    """A client that knows nothing but the events that it has read."""

    def __init__(self):
        self.seq = 0
        self.books = {}
        self.actions = {}

    async def read(self, lines, until):
        while not until():
            fields = {}
            while line := await anext(lines):
                name, _, fields[name] = line.partition(": ")
            if "data" in fields:
                self.take(int(fields["id"]), json.loads(fields["data"]))

    def take(self, number, event):
        assert number == event["seq"] == self.seq + 1
        self.seq = number
        if event["kind"] == "action":
            self.actions[event["action"]["id"]] = event["state"]
        elif event["kind"] == "vm" and event["state"] == "gone":
            del self.books[event["vm"]]
        elif event["kind"] == "vm":
            self.books[event["vm"]] = {key: event[key] for key in ("state", "host", "resources")}

    def count(self, *states):
        return sum(state in states for state in self.actions.values())


@contextlib.asynccontextmanager
async def event_lines(api, **request):
    async with (
        api.http.stream("GET", "/events", **request) as response,
        contextlib.aclosing(response.raise_for_status().aiter_lines()) as lines,
    ):
        yield lines


def running(operations):
    return [each for each in operations.values() if each["outcome"] == "running"]


def by_id(vms):
    return {vm.pop("id"): vm for vm in vms}


@pytest.mark.real_time
async def test_a_client_that_resumes_after_each_kill_ends_with_the_controllers_state(programs):
    api, back = programs
    client = Follower()

    # Each host has one deploy in flight, and two queued. Those in flight end with no controller.
    await back.ask("POST", "/pause")
    async with event_lines(api) as lines:
        for vm in "abcdef":
            await api.ask("PUT", f"/vms/{vm}", SMALL)
        await client.read(lines, until=lambda: len(client.actions) == 6)
        await back.until("/operations", lambda found: len(running(found)) == 2)
        await api.end(signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            await client.read(lines, until=lambda: False)
    assert (client.count("applying"), client.count("waiting", "ready")) == (2, 4)
    await back.ask("POST", "/unpause")
    await back.until("/guests", lambda guests: len(guests) == 2)

    # This time the client is behind, and the operations in flight outlast the restart.
    await api.start()
    async with event_lines(api, headers={"Last-Event-ID": str(client.seq)}) as lines:
        await client.read(lines, until=lambda: client.count("done") == 6)
    await back.ask("POST", "/pause")
    await api.ask("POST", "/vms/a/stop")
    await api.ask("PATCH", "/vms/a", {"cpu": 2})
    await api.ask("PATCH", "/vms/b", {"memory": 512})
    await api.ask("DELETE", "/vms/c")
    await api.ask("DELETE", "/vms/d")
    await api.ask("POST", "/vms/e/stop")
    await api.ask("POST", "/vms/e/start")
    await api.ask("PUT", "/vms/huge", {"cpu": 64})
    assert len(await back.until("/operations", lambda found: len(running(found)) == 2)) == 8
    await api.end(signal.SIGKILL)
    await api.start()
    # An action is probed again only if the controller took it for still running.
    held = await back.until(
        "/operations",
        lambda found: len(found) > 8 or all(each["probes"] > 1 for each in running(found)),
    )
    assert len(held) == 8
    await back.ask("POST", "/unpause")

    async with event_lines(api, params={"after": client.seq}) as lines:
        await client.read(lines, until=lambda: client.count("done", "error", "cancelled") == 13)
        checkpoint = await api.ask("GET", "/checkpoint")
        await client.read(lines, until=lambda: client.seq >= checkpoint["seq"])
        assert client.books == by_id(checkpoint["vms"]) == by_id(await api.ask("GET", "/vms"))

        # Ctrl-C ends the response in good order, rather than after a timeout by cutting it off.
        log = await api.end(signal.SIGINT)
        with pytest.raises(StopAsyncIteration):
            await client.read(lines, until=lambda: False)
        assert (api.process.returncode, "ERROR" in log) == (0, False), log

    assert {vm: (each["state"], each["resources"]) for vm, each in client.books.items()} == {
        "a": ("off", SMALL | {"cpu": 2}),
        "b": ("running", SMALL | {"memory": 512}),
        "e": ("running", SMALL),
        "f": ("running", SMALL),
        "huge": ("waiting", {"cpu": 64}),
    }
    del client.books["huge"]
    assert client.books == await back.ask("GET", "/guests")
    operations = await back.ask("GET", "/operations")
    assert {
        int(id): (each["outcome"], each["orders"]) for id, each in operations.items()
    } == dict.fromkeys(client.actions, ("done", 1))


@pytest.mark.real_time
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_the_manuals_commands_work(programs):
    api, _ = programs
    (launch, _), (create, _), (change, _), (look, shown) = blocks(page("example.md"), "sh")
    assert {ROOT / line.split()[1] for line in launch.splitlines()} == {
        program.command[1] for program in programs
    }

    async def shell(commands):
        function = create.splitlines()[0]
        bash = await asyncio.create_subprocess_exec(
            "bash", "-ec", f"{function}\n{commands}", stdout=PIPE
        )
        printed = (await bash.communicate())[0].decode()
        assert (bash.returncode, "detail" in printed) == (0, False), printed
        return printed

    client = Follower()
    async with event_lines(api) as lines:
        await shell(create)
        await client.read(lines, until=lambda: client.count("done") == 2)
        await shell(change)
        await client.read(lines, until=lambda: client.count("done") == 5)
    assert await shell(look) == shown


@pytest.fixture
async def controller():
    async with Controller.open(":memory:", FakeDriver()) as controller:
        await controller.add_hosts(example.HOSTS)
        await controller.adopt([VM("web", SMALL)], host="h1")
        yield controller


@pytest.fixture
async def http(controller, monkeypatch):
    """A client of the API in this process."""
    monkeypatch.setitem(
        example.app.dependency_overrides, example.get_controller, lambda: controller
    )
    async with client_of(httpx.ASGITransport(example.app)) as http:
        yield http


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/vms/nobody/stop", None, 404, "nobody"),
        ("DELETE", "/vms/nobody", None, 404, "nobody"),
        ("PUT", "/vms/web", SMALL, 202, '"new":false'),
        ("PUT", "/vms/web", {"cpu": 2}, 409, "web"),
        ("PATCH", "/vms/web", {"cpu": 64}, 409, "no_room"),
        ("PUT", "/vms/new", {"cpu": -1}, 422, "cpu"),
        ("GET", "/vms?state=runing", None, 422, "running"),
        ("GET", "/events?after=-1", None, 422, "after"),
        ("GET", "/events?after=999", None, 410, "no event 999"),
        ("GET", "/events?origin=another", None, 410, "another"),
    ],
)
async def test_each_error_has_its_status(http, method, path, body, status, words):
    response = await http.request(method, path, json=body)
    assert (response.status_code, words in response.text) == (status, True), response.text


@pytest.mark.real_time
async def test_a_failing_database_gives_503_and_the_timer_goes_on(controller, http, monkeypatch):
    failures = asyncio.Queue()

    async def fail(*_):
        failures.put_nowait(None)
        raise StoreError("the disk is full")

    monkeypatch.setattr(controller, "tick", fail)
    monkeypatch.setattr(controller, "stop", fail)
    async with asyncio.TaskGroup() as tasks:
        timer = tasks.create_task(example.run_timer(controller))
        await failures.get()
        await failures.get()
        timer.cancel()
    assert (await http.post("/vms/web/stop")).status_code == 503


@pytest.mark.real_time
@pytest.mark.parametrize("restarted", [False, True])
async def test_an_order_that_a_probe_has_overtaken_takes_no_effect(restarted):
    on_its_way, arrive = asyncio.Event(), asyncio.Event()

    async def delay_the_first(request):
        if not on_its_way.is_set():
            on_its_way.set()
            await arrive.wait()

    async with client_of(httpx.ASGITransport(hypervisor(seconds=0))) as http:
        http.event_hooks = {"request": [delay_the_first]}
        driver = example.HypervisorDriver(http)
        action = attrs.evolve(Action.deploy("web", host="h1"), id=1, epoch=1, spec=VM("web", SMALL))
        late = asyncio.create_task(driver.apply(action))
        await on_its_way.wait()
        if restarted:
            driver, action = example.HypervisorDriver(http), attrs.evolve(action, epoch=2)
        assert await driver.probe(action) is Outcome.ABSENT
        arrive.set()
        with pytest.raises(httpx.HTTPStatusError, match="409"):
            await late
        assert (await http.get("/guests")).json() == {}
        assert await driver.apply(action) is Outcome.DONE


@pytest.mark.real_time
class TestTheExamplesDriver(DriverConformance):
    hosts = ("h1", "h2")
    vm = "tiny"
    broken_vm = "broken"
    poll = 0.005

    def describe(self, vm):
        return VM(vm, {"cpu": 1} if vm == self.broken_vm else SMALL)

    @pytest.fixture(autouse=True)
    def _hypervisor(self):
        self.hypervisor = hypervisor(seconds=0.005)

    @contextlib.asynccontextmanager
    async def open_driver(self):
        async with client_of(httpx.ASGITransport(self.hypervisor)) as http:
            yield example.HypervisorDriver(http)
