import asyncio
import contextlib
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import attrs
import pytest

from tests.drivers.agents import ALL_LOST, agent
from tests.service.process import until
from vmplan import (
    VM,
    Action,
    ActionFailed,
    Cause,
    Controller,
    Host,
    InputError,
    Outcome,
    VmplanError,
)
from vmplan.drivers.command import open_driver
from vmplan.formats.settings_file import read_settings
from vmplan.testing import DriverConformance

pytestmark = pytest.mark.real_time

EXAMPLES = Path(__file__).parents[3] / "plans/service"
DEPLOY = attrs.evolve(Action.deploy("web", host="h1"), id=7)
PREFETCH = attrs.evolve(Action.prefetch("debian", host="h1"), id=8)
HELD = "echo $$ >pid.new; mv pid.new pid; until [ -e go ] || [ ! -e pid ]; do sleep 0.02; done"


@pytest.fixture
def driver(tmp_path):
    def opened(apply, probe=None, arguments=(), **more):
        scripts = {"apply": apply, "probe": probe, **more}
        settings = {k: ["sh", "-c", text, "sh", *arguments] for k, text in scripts.items() if text}
        return open_driver(settings, tmp_path)

    yield opened
    (tmp_path / "go").touch()


async def verdict(call):
    try:
        return await call
    except ActionFailed as error:
        return f"failed: {error}"
    except VmplanError as error:
        return f"unknown: {error}"


async def appears(path):
    await asyncio.to_thread(until, path.exists)
    return path.read_text()


class TestToyCloud(DriverConformance):
    slow_vm = "slow"
    fence_host, broken_fence_host = "h3", "h4"

    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path, request):
        if "abort" in request.node.name:  # The driver aborts every operation in the same way.
            self.operations = {"deploy", "terminate"}
        shutil.copy(EXAMPLES / "toy-cloud", tmp_path)
        settings = read_settings(EXAMPLES / "command.toml").driver.settings
        settings["fence"] = {
            "h3": agent(tmp_path, "h3"),
            "h4": agent(tmp_path, "h4", mode="broken"),
        }
        self.open_driver = lambda: open_driver(settings, tmp_path)
        settings["inventory"] = ALL_LOST
        self.folder = tmp_path

    async def power_on(self, host):
        (self.folder / host).write_text("on")


@pytest.mark.parametrize(
    ("apply", "probe", "expected"),
    [
        ("exit 0", None, "done"),
        ("exit 75", None, "running"),
        ("echo out; echo no disk >&2; exit 1", None, "failed: sh exited with 1: out | no disk"),
        ("exit 255", None, "unknown: sh exited with 255"),
        ("kill -9 $$", None, "unknown: sh got signal 9"),
        ("exit 255", "echo absent", "failed: sh exited with 255"),
        ("exit 1", "echo done", "done"),
        ("exit 1", "exit 1", "unknown: sh exited with 1"),
    ],
)
async def test_the_exit_status_and_then_the_probe_decide(driver, tmp_path, apply, probe, expected):
    async with driver(apply, probe) as opened:
        assert await verdict(opened.apply(DEPLOY)) == expected
    assert list((tmp_path / "spool").iterdir()) == []


@pytest.mark.parametrize(
    ("probe", "expected"),
    [
        (r"printf 'looking\r\nRunning\r\n\n'", "running"),
        ("echo failed: no disk", "failed: no disk"),
        ("echo absent; exit 1", "unknown: sh exited with 1: absent"),
        ("echo not done", "unknown: the last line of sh must be one of"),
        (None, "unknown"),
    ],
)
async def test_only_a_plain_word_from_a_probe_is_believed(driver, probe, expected):
    async with driver("true", probe) as opened:
        assert (await verdict(opened.probe(DEPLOY))).startswith(expected)


async def test_values_reach_the_program_as_they_are(driver, tmp_path):
    vm = "a b; $(touch oops) '{host}' é"
    arguments = ["{vm}", "{source}", "--n={id}", "{{vm}}", "{resources.gpu}", '{"a": 1}']
    async with driver("cat >stdin; printf '%s\\n' \"$@\" >argv", arguments=arguments) as opened:
        await opened.apply(attrs.evolve(DEPLOY, vm=vm))
    argv = (tmp_path / "argv").read_text("utf-8").splitlines()
    assert argv == [vm, "", "--n=7", "{vm}", "0", '{"a": 1}']
    assert json.loads((tmp_path / "stdin").read_text())["vm"] == vm
    assert not (tmp_path / "oops").exists()


@pytest.mark.parametrize(("arguments", "expected"), [([], "failed: sh would"), (["--"], "done")])
async def test_an_id_does_not_become_an_option(driver, arguments, expected):
    async with driver("true", arguments=[*arguments, "{vm}"]) as opened:
        assert (await verdict(opened.apply(attrs.evolve(DEPLOY, vm="--all")))).startswith(expected)


async def test_a_flood_of_output_is_cut_to_its_end_and_keeps_no_secret(driver, caplog):
    flood = "printf token=; head -c 9000000 /dev/zero | tr '\\0' z; echo; seq 200"
    async with driver(f"{flood}; echo password=hunter2 last words >&2; exit 3") as opened:
        told = await verdict(opened.apply(DEPLOY))
    assert told.endswith("199 | 200 | password=*** last words")
    assert len(told) < 450
    assert "sh: 1\n" in caplog.text
    assert not re.search("hunter2|zzz", caplog.text)


async def test_a_daemon_that_the_program_leaves_behind_is_not_waited_for(driver):
    async with driver(f"({HELD}) &") as opened:
        assert await opened.apply(DEPLOY) is Outcome.DONE


async def test_a_program_outlives_its_driver_and_the_next_takes_its_result(driver, tmp_path):
    program = f"echo x >>runs; {HELD}; echo too late; exit 4"
    async with driver(program) as opened:
        call = asyncio.create_task(opened.apply(DEPLOY))
        await appears(tmp_path / "pid")
        call.cancel()
        await asyncio.wait([call])
    async with driver(program, "echo absent") as opened:
        assert await opened.probe(DEPLOY) is await opened.apply(DEPLOY) is Outcome.RUNNING
        (tmp_path / "go").touch()
        while (found := await verdict(opened.probe(DEPLOY))) == "running":
            await asyncio.sleep(0.02)
    assert found == "failed: sh exited with 4: too late"
    assert (tmp_path / "runs").read_text() == "x\n"


async def test_without_a_probe_a_standby_elsewhere_sends_no_action_again(tmp_path):
    def machine(spool):
        return open_driver(
            {"apply": ["sh", "-c", f"echo >>runs; {HELD}"], "spool": spool}, tmp_path
        )

    try:
        async with machine("one") as opened, Controller.open(tmp_path / "db", opened) as owner:
            await owner.add_hosts([Host(name, {"cpu": 1}) for name in ("h1", "h2")])
            await owner.request([VM("web", {"cpu": 1})])
            await appears(tmp_path / "pid")
        later = {"tick": 0.02, "clock": lambda: time.time() + 7200}
        async with (
            machine("two") as opened,
            Controller.open(tmp_path / "db", opened, **later) as new,
        ):
            async with asyncio.timeout(90):
                while new.explain("web").actions[0].state != "timeout":
                    await asyncio.sleep(0.02)
            assert [record.sends for record in new.explain("web").actions] == [1]
    finally:
        (tmp_path / "go").touch()
    assert (tmp_path / "runs").read_text() == "\n"


async def test_a_program_is_told_the_size_and_is_ended_when_its_action_is_failed(driver, tmp_path):
    program = f"trap 'touch ended; exit' TERM; echo $1 >size; {HELD}"
    async with (
        driver(program, arguments=["{resources.memory}"]) as opened,
        Controller.open(":memory:", opened) as controller,
        asyncio.TaskGroup() as tasks,
    ):
        watch = tasks.create_task(opened.watch(controller))
        await controller.add_hosts([Host("h1", {"memory": 10**8})])
        await controller.request([VM("web", {"memory": 12_345_678})])
        await appears(tmp_path / "pid")
        await controller.pause()
        await controller.report(1, Outcome.FAILED)
        await appears(tmp_path / "ended")
        watch.cancel()
    assert (tmp_path / "size").read_text() == "12345678\n"


@contextlib.asynccontextmanager
async def watching(opened, controller=None):
    watch = asyncio.create_task(opened.watch(controller))
    await asyncio.sleep(0)
    try:
        yield
    finally:
        watch.cancel()


def alive(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", pid.strip()], capture_output=True)
    return found.stdout.strip()[:1] not in (b"", b"Z")


async def test_a_program_that_is_being_ended_is_never_found_absent(driver, tmp_path):
    program = f"trap 'touch asked' TERM; {HELD}"
    async with driver(program, "echo absent") as opened, watching(opened):
        call = asyncio.create_task(opened.apply(DEPLOY))
        pid = await appears(tmp_path / "pid")
        call.cancel()
        await asyncio.to_thread(until, lambda: (tmp_path / "asked").exists() or call.done())
        # On a slow machine its five seconds of grace may be over.
        assert await opened.probe(DEPLOY) is Outcome.RUNNING or not alive(pid)
        (tmp_path / "go").touch()
        await asyncio.wait([call])
        assert await opened.probe(DEPLOY) is Outcome.ABSENT


@pytest.mark.skipif(not shutil.which("timeout"), reason="it needs timeout(1)")
async def test_a_program_under_timeout_is_ended_too(tmp_path):
    settings = {"apply": ["timeout", "200", "sh", "-c", HELD]}
    async with open_driver(settings, tmp_path) as opened, watching(opened):
        call = asyncio.create_task(opened.apply(DEPLOY))
        pid = await appears(tmp_path / "pid")
        call.cancel()
        await asyncio.wait([call])
    until(lambda: not alive(pid))


async def test_a_program_does_not_outlive_a_supervisor_that_was_killed(driver, tmp_path):
    async with driver("echo $$ >pid; kill -9 $PPID; sleep 200", "echo absent") as opened:
        assert await verdict(opened.apply(DEPLOY)) == "failed: sh was killed"
    until(lambda: not alive((tmp_path / "pid").read_text()))


async def test_both_programs_get_the_description_and_the_data_with_no_controller(driver, tmp_path):
    spec = VM("web", {"cpu": 2}, image="debian", data={"template": "t-13"})
    action = attrs.evolve(DEPLOY, spec=spec, data=[1, "é"], cause=Cause.RESTART)
    async with driver("cat >applied", "cat >probed; echo done") as opened:
        assert await opened.apply(action) is await opened.probe(action) is Outcome.DONE
    for name in "applied", "probed":
        told = json.loads((tmp_path / name).read_text())
        assert (told["data"], told["image"], told["resources"]) == ([1, "é"], "debian", {"cpu": 2})
        assert (VM(**told["spec"]), told["cause"]) == (spec, "restart")


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "touch {vm}"],
        ["timeout", "9", "/bin/sh", "-ec", "--", 'touch "{vm}"'],
        ["./ssh", "{host}", "touch", "{vm}"],
    ],
)
async def test_a_name_does_not_become_code_where_a_shell_reads_it(tmp_path, command):
    (tmp_path / "ssh").write_text('#!/bin/sh\nshift; exec sh -c "$*"')
    (tmp_path / "ssh").chmod(0o700)
    async with open_driver({"apply": command}, tmp_path) as opened:
        told = await verdict(opened.apply(attrs.evolve(DEPLOY, vm="$(touch oops)")))
        assert await opened.apply(attrs.evolve(DEPLOY, vm="web-1.example")) is Outcome.DONE
    assert told.startswith("failed: a shell would read '$(touch oops)' as code")
    assert {path.name for path in tmp_path.iterdir()} == {"ssh", "spool", "web-1.example"}


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"apply": "sh -c true"}, "apply: must be a list"),
        ({"apply": []}, "apply: it must name a program"),
        ({"apply": ["./nothing"]}, "apply: './nothing' is not an executable file"),
        ({"apply": ["sh"], "probe": ["sh", "{hots}"]}, "probe: unknown placeholder 'hots'; did"),
        ({"apply": ["sh"], "prefetch": ["sh", "-e={evict}"]}, "prefetch: {evict} is a list"),
        ({"apply": ["sh"], "operations": {"Deploy": ["sh"]}}, "its program is `apply`"),
        ({"apply": ["sh"], "operations": {"resize": ["sh"]}}, "its program is `resize`"),
        ({"apply": ["sh"], "operations": {"snap": []}}, "operations.snap: it must name a program"),
        ({"apply": ["sh"], "no_retry": [75]}, "no_retry: a status must be from 1 to 123"),
        ({"apply": ["sh"], "abort": ["sh"]}, "abort: it needs a probe"),
        ({"apply": ["sh"], "spool": "/dev/null/spool"}, "spool: /dev/null is not a folder"),
    ],
)
async def test_bad_settings_are_refused_with_their_key(tmp_path, settings, why):
    with pytest.raises(InputError, match=re.escape(why)):
        await contextlib.AsyncExitStack().enter_async_context(open_driver(settings, tmp_path))


async def test_it_can_probe_only_with_a_probe_program(driver):
    async with driver("true") as blind, driver("true", "echo done") as seeing:
        assert (blind.can_probe, seeing.can_probe) == (False, True)


async def test_it_prefetches_and_aborts_only_with_programs_for_that(driver):
    more = {"prefetch": "true", "abort": "true"}
    async with driver("true", "true") as plain, driver("true", "true", **more) as full:
        assert (full.operations - plain.operations, len(plain.operations)) == ({"prefetch"}, 5)
        assert (hasattr(plain, "abort"), hasattr(full, "abort")) == (False, True)


@pytest.mark.parametrize("evict", [[], ["a b", "$(touch oops)"]])
async def test_a_prefetch_gets_an_argument_for_each_image_to_evict(driver, tmp_path, evict):
    program, arguments = "cat >stdin; printf '%s\\n' \"$@\" >argv", ["{host}", "{image}", "{evict}"]
    async with driver("false", arguments=arguments, prefetch=program) as opened:
        assert await opened.apply(attrs.evolve(PREFETCH, evict=tuple(evict))) is Outcome.DONE
    assert (tmp_path / "argv").read_text().splitlines() == ["h1", "debian", *evict]
    told = json.loads((tmp_path / "stdin").read_text())
    assert (told["vm"], told["image"], told["evict"]) == ("", "debian", evict)


@pytest.mark.parametrize(
    ("command", "image", "why"),
    [
        (["true", "{evict}"], "-rf", "true would take '-rf' for an option"),
        (["./ssh", "{host}", "rm", "{evict}"], "*", "a shell would read '*' as code"),
    ],
)
async def test_an_image_to_evict_becomes_neither_an_option_nor_code(tmp_path, command, image, why):
    (tmp_path / "ssh").write_text("#!/bin/sh\n")
    (tmp_path / "ssh").chmod(0o700)
    async with open_driver({"apply": ["true"], "prefetch": command}, tmp_path) as opened:
        told = await verdict(opened.apply(attrs.evolve(PREFETCH, evict=("old", image))))
    assert told.startswith(f"failed: {why}")
    assert list((tmp_path / "spool").iterdir()) == []


async def test_an_aborted_action_has_no_result_until_what_is_half_made_is_undone(driver, tmp_path):
    programs = {"apply": f"touch half; {HELD}", "probe": "echo absent"}
    undo = "[ -e mended ] || { echo no route; exit 3; }; rm half"
    async with driver(**programs, abort=undo) as opened:
        call = asyncio.create_task(opened.apply(DEPLOY))
        pid = await appears(tmp_path / "pid")
        assert await verdict(opened.abort(DEPLOY)) == "unknown: sh exited with 3: no route"
        assert (await call, alive(pid)) == (Outcome.RUNNING, False)
    async with driver(**programs, abort=undo) as opened:
        assert (await verdict(opened.probe(DEPLOY))).startswith("unknown: its abort has yet")
        (tmp_path / "mended").touch()
        await opened.abort(DEPLOY)
        assert await verdict(opened.probe(DEPLOY)) == "failed: sh got signal 15"
    assert not (tmp_path / "half").exists()
    assert list((tmp_path / "spool").iterdir()) == []


@pytest.mark.parametrize(("made", "expected"), [("done", "done"), ("absent", "failed: sh got")])
async def test_the_probe_decides_whether_an_abort_came_too_late(driver, tmp_path, made, expected):
    apply = f"trap 'exit 0' TERM; {HELD}"
    async with driver(apply, f"echo {made}", abort="touch undone") as opened:
        call = asyncio.create_task(opened.apply(DEPLOY))
        await appears(tmp_path / "pid")
        await opened.abort(DEPLOY)
        await call
        assert (await verdict(opened.probe(DEPLOY))).startswith(expected)
    assert (tmp_path / "undone").exists() == (made == "absent")


async def test_an_action_in_the_background_is_stopped_by_the_abort_program(driver, tmp_path):
    undo = f"{HELD}; echo absent >state"
    async with driver("echo running >state; exit 75", "cat state", abort=undo) as opened:
        assert await opened.apply(DEPLOY) is Outcome.RUNNING
        aborting = asyncio.create_task(opened.abort(DEPLOY))
        await appears(tmp_path / "pid")
        (tmp_path / "state").write_text("done")  # It is about to be undone.
        assert await opened.probe(DEPLOY) is Outcome.RUNNING
        (tmp_path / "go").touch()
        await aborting
        assert await opened.probe(DEPLOY) is Outcome.ABSENT


async def test_an_abort_spares_the_programs_of_other_actions(driver, tmp_path):
    apply = 'touch "$1"; until [ -e go ]; do sleep 0.02; done'
    async with driver(apply, "echo absent", ["{vm}"], abort="true") as opened:
        actions = DEPLOY, attrs.evolve(DEPLOY, vm="db", id=9)
        calls = [asyncio.create_task(opened.apply(action)) for action in actions]
        await appears(tmp_path / "db")
        await opened.abort(DEPLOY)
        (tmp_path / "go").touch()
        assert await asyncio.gather(*calls) == [Outcome.RUNNING, Outcome.DONE]


async def test_a_controller_resizes_reboots_and_performs_through_programs(tmp_path):
    def noting(words):
        return ["sh", "-c", f"echo {words} >>log; cat >{{operation}}.json"]

    settings = {
        "apply": ["true"],
        "reboot": noting("reboot {vm}"),
        "resize": noting("resize {resources.cpu} {resources.memory}"),
        "operations": {"snapshot": noting("snapshot {host}")},
    }
    async with (
        open_driver(settings, tmp_path) as opened,
        Controller.open(":memory:", opened) as controller,
    ):
        await controller.add_hosts([Host("h1", {"cpu": 8, "memory": 64})])
        await controller.adopt([VM("web", {"cpu": 1, "memory": 32})], host="h1")
        await controller.resize("web", {"cpu": 4})
        await controller.reboot(["web"])
        await controller.perform("web", "snapshot", data={"name": "monday"})
        await controller.idle()
    assert (tmp_path / "log").read_text() == "resize 4 32\nreboot web\nsnapshot h1\n"
    assert json.loads((tmp_path / "snapshot.json").read_text())["data"] == {"name": "monday"}


@pytest.mark.parametrize(
    ("status", "probe", "retry"),
    [(1, "absent", True), (78, None, False), (78, "absent", False), (1, "fatal: no image", False)],
)
async def test_a_status_or_the_probe_says_that_no_retry_can_help(tmp_path, status, probe, retry):
    settings = {"apply": ["sh", "-c", f"exit {status}"], "no_retry": [78]}
    async with open_driver(settings | {"probe": probe and ["echo", probe]}, tmp_path) as opened:
        with pytest.raises(ActionFailed) as raised:
            await opened.apply(DEPLOY)
    assert raised.value.retry is retry


@pytest.mark.parametrize(
    ("operation", "status", "expected"),
    [("reboot", 1, "failed"), ("reboot", 255, "unknown"), ("resize", 1, "unknown")],
)
async def test_the_status_decides_where_a_probe_has_nothing_to_find(
    driver, operation, status, expected
):
    async with driver("true", "echo unknown", **{operation: f"exit {status}"}) as opened:
        found = await verdict(opened.apply(Action(operation, "web", "h1", id=9)))
    assert found == f"{expected}: sh exited with {status}"
