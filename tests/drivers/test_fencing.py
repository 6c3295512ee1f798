"""Fence agents, through the command driver. The libvirt driver shares all of this."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import attrs
import pytest

from tests.console.cloud import vmplan
from tests.drivers.agents import ALL_LOST, agent
from tests.service.process import until
from tests.test_docs import blocks, page, section
from vmplan import Action, ActionFailed, InputError, Outcome
from vmplan.drivers import fencing, process
from vmplan.drivers.command import open_driver
from vmplan.drivers.fence_agent import AgentSettings
from vmplan.formats.structure import structure

pytestmark = pytest.mark.real_time

FENCE = attrs.evolve(Action.fence("h1"), id=7)
PROGRAMS = {"apply": ["true"], "inventory": ALL_LOST}
PASSWORD = "hunter2 'and\" \\é/more"


def opened(folder, **agents):
    return open_driver({**PROGRAMS, "fence": agents}, folder)


def has_ended(folder):
    stat = Path(f"/proc/{(folder / 'pid').read_text().strip()}/stat")
    try:
        return ") Z " in stat.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


async def test_an_agent_is_told_off_and_then_asked_all_on_its_standard_input(tmp_path):
    async with opened(tmp_path, h1=agent(tmp_path, "p", password="s3", lanplus=True)) as driver:
        assert "fence" in driver.operations
        assert await driver.apply(FENCE) is Outcome.DONE
    options = ["plug=p", "password=s3", "lanplus=1"]
    lines = ["action=metadata", "action=off", *options, "action=status", *options]
    assert (tmp_path / "input").read_text().splitlines() == lines
    assert (tmp_path / "arguments").read_text() == "0 arguments\n" * 3


async def test_without_agents_no_fence_is_declared_and_without_its_own_a_host_fails(tmp_path):
    async with opened(tmp_path) as driver:
        assert "fence" not in driver.operations
    async with opened(tmp_path, h2=agent(tmp_path, "p")) as driver:
        assert driver.fenceable == {"h2"}
        for call in driver.apply, driver.probe:
            with pytest.raises(ActionFailed, match="give h1 no fence agent"):
                await call(FENCE)
    assert not (tmp_path / "p").exists()


@pytest.mark.parametrize(
    ("mode", "why"),
    [
        ("broken", "agent off exited with 1: no route to the BMC"),
        ("lying", "agent succeeded, but says that the power is on"),
        ("blind", "not confirmed: agent status exited with 1"),
        ("misused", "agent off exited with 2: bad arguments"),
    ],
)
async def test_a_fence_fails_unless_the_power_is_confirmed_to_be_off(tmp_path, mode, why):
    async with opened(tmp_path, h1=agent(tmp_path, "p", mode=mode)) as driver:
        with pytest.raises(ActionFailed, match=why):
            await driver.apply(FENCE)
        if mode != "lying":
            with pytest.raises(ActionFailed, match="not confirmed"):
                await driver.probe(FENCE)


async def test_an_agent_that_fails_after_cutting_the_power_has_fenced(tmp_path):
    async with opened(tmp_path, h1=agent(tmp_path, "p", mode="clumsy")) as driver:
        assert await driver.apply(FENCE) is Outcome.DONE


async def test_an_agent_that_hangs_is_killed_with_its_children(tmp_path):
    async with opened(tmp_path, h1=agent(tmp_path, "p", timeout=1, mode="hung")) as driver:
        with pytest.raises(ActionFailed, match="agent off did not finish in 1s"):
            await driver.apply(FENCE)
    until(lambda: has_ended(tmp_path))


async def test_an_open_fence_is_running_and_a_cancelled_one_ends_its_agent(tmp_path):
    async with opened(tmp_path, h1=agent(tmp_path, "p", mode="hung")) as driver:
        call = asyncio.create_task(driver.apply(FENCE))
        await asyncio.to_thread(until, (tmp_path / "pid").exists)
        assert await driver.probe(FENCE) is Outcome.RUNNING
        call.cancel()
        await asyncio.wait([call])
        until(lambda: has_ended(tmp_path))
        assert await driver.probe(FENCE) is Outcome.ABSENT


SERVICE = """
import asyncio, json, pathlib, sys
from vmplan import Action
from vmplan.drivers.command import open_driver
async def main():
    async with open_driver(json.loads(sys.argv[1]), pathlib.Path()) as driver:
        await driver.apply(Action.fence("h1"))
asyncio.run(main())
"""


@pytest.mark.parametrize("fault", ["killed", "frozen", "killed with the supervisor"])
def test_no_agent_outlives_its_service_or_its_timeout(tmp_path, fault):
    hung = agent(tmp_path, "p", timeout=1 if fault == "frozen" else 600, mode="hung")
    settings = json.dumps({**PROGRAMS, "fence": {"h1": hung}})
    service = subprocess.Popen([sys.executable, "-c", SERVICE, settings], cwd=tmp_path)
    try:
        until((tmp_path / "pid").exists, 20)
        service.send_signal(signal.SIGSTOP)
        if "supervisor" in fault:  # It leads the session of the agent and of the agent's child.
            os.kill(os.getsid(int((tmp_path / "pid").read_text())), signal.SIGKILL)
        if fault != "frozen":
            service.kill()
        until(lambda: has_ended(tmp_path), 20)
    finally:
        service.kill()
        service.wait()


@pytest.mark.parametrize("mode", [None, "blind"])
async def test_a_new_owner_settles_nothing_while_the_last_agent_may_act(
    tmp_path, monkeypatch, mode
):
    time = [0]
    monkeypatch.setattr(fencing.anyio, "current_time", lambda: time[0])
    async with opened(tmp_path, h1=agent(tmp_path, "p", mode=mode)) as driver:
        for time[0] in 0, 60:
            assert await driver.probe(FENCE) is Outcome.UNKNOWN
        time[0] = 63
        if mode:
            with pytest.raises(ActionFailed, match="not confirmed"):
                await driver.probe(FENCE)
        else:
            assert await driver.probe(FENCE) is Outcome.ABSENT


@pytest.mark.parametrize("too_late", [False, True])
async def test_an_abort_kills_the_agent_and_the_power_then_decides(tmp_path, too_late):
    async with opened(tmp_path, h1=agent(tmp_path, "p", mode="hung")) as driver:
        call = asyncio.create_task(driver.apply(FENCE))
        await asyncio.to_thread(until, (tmp_path / "pid").exists)
        (tmp_path / "p").write_text("off" if too_late else "on")
        await driver.abort(FENCE)
        if too_late:
            assert await call is Outcome.DONE
        else:
            with pytest.raises(ActionFailed, match="agent was stopped"):
                await call
        until(lambda: has_ended(tmp_path))


@pytest.mark.parametrize("key", ["password", "pasword", "password_script"])
@pytest.mark.parametrize(
    ("more", "shown"),
    [
        ("", "its output is withheld, since it may hold a secret"),
        ("echo ERROR: Connection timed out, $$ >&2", "Connection timed out"),
    ],
)
async def test_of_an_agent_with_a_secret_only_known_messages_are_shown(tmp_path, key, more, shown):
    settings = agent(tmp_path, "p", **{key: PASSWORD})
    (tmp_path / "agent").write_text(f"#!/bin/sh\nbase64\n{more}\nexit 1")
    async with opened(tmp_path, h1=settings) as driver:
        with pytest.raises(ActionFailed) as raised:
            await driver.apply(FENCE)
    assert str(raised.value) == f"agent off exited with 1: {shown}"


@pytest.mark.parametrize(
    "setting",
    [
        ("fence_after", "0"),
        ("fence_after", "-5"),
        ("fence_after", "nan"),
        ("headroom", "-1"),
        ("lease", "0.01"),
    ],
)
def test_the_check_refuses_what_a_start_would(tmp_path, setting):
    (config := tmp_path / "c.toml").write_text(
        " = ".join(setting) + '\ndatabase = "db"\n[driver]\nname = "command"\napply = ["true"]\n'
        'inventory = ["true"]\nfence.h1.agent = "true"'
    )
    result = vmplan("run", "--config", config, "--check")
    assert (result.exit_code, (tmp_path / "db").exists()) == (2, False)
    assert f"{setting[0]} must be" in " ".join(result.output.split())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"agent": "fence_nothing"}, "fence.h1: agent: 'fence_nothing' is not an executable file"),
        ({"agent": "./agent --secret hunter2"}, "give its arguments as options"),
        ({"options": {"password": "hunter2\naction=reboot"}}, "options.password has a line break"),
        ({"options": {"password": "hunter2\raction=reboot"}}, "options.password has a line break"),
        ({"options": {"hunter2\naction": "reboot"}}, "a name may hold only"),
        ({"options": {"Action": "reboot"}}, "options.Action cannot be set"),
        ({"options": {"version": True}}, "options.version cannot be set"),
        ({"options": {"password": ["hunter2"]}}, "options.password must be text"),
        ({"options": "hunter2"}, "options must be a table"),
        ({"options": {"plug": "p2"}}, "fence.h2: it is the same as fence.h1"),
        ({"password": "hunter2"}, "unknown key 'password'"),
        ({"timeout": 0}, "timeout must be"),
        ({"options": {"delay": 60}}, "options.delay must be below the timeout of 60s"),
        ({"options": {"delay": "30", "power-wait": 30}}, "plus options.power-wait must be below"),
    ],
)
def test_the_check_finds_bad_settings_and_shows_no_secret(tmp_path, change, why):
    agents = {"h1": agent(tmp_path, "p1") | change, "h2": agent(tmp_path, "p2")}
    driver = {"name": "command", **PROGRAMS, "fence": agents}
    (config := tmp_path / "c.json").write_text(json.dumps({"database": "db", "driver": driver}))
    result = vmplan("run", "--config", config, "--check")
    assert result.exit_code != 0
    assert why in " ".join(result.output.split())
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("actions", "options", "why"),
    [
        ("off status", {"plgu": "p"}, "unknown option 'plgu'; did you mean 'plug'"),
        ("off reboot", {"plug": "p"}, "has no action status"),
        ("off status validate-all", {"plug": "p"}, "validate-all exited with 1: no address"),
    ],
)
async def test_an_agent_that_describes_itself_judges_its_options(tmp_path, actions, options, why):
    settings = agent(tmp_path, "p") | {"options": options}
    listed = "".join(f"<action name='{name}'/>" for name in actions.split())
    (tmp_path / "described").write_text(
        "<resource-agent><parameters><parameter name='plug'/></parameters>"
        f"<actions>{listed}</actions></resource-agent>"
    )
    script = "#!/bin/sh\ngrep -q =metadata && exec cat described\necho no address; exit 1"
    (tmp_path / "agent").write_text(script)
    with pytest.raises(InputError, match=f"fence.h1: .*{why}"):
        async with opened(tmp_path, h1=settings):
            pass


async def test_a_program_may_leave_a_daemon_but_may_not_print_without_end(tmp_path, monkeypatch):
    daemon = "(until [ -e go ]; do sleep 0.05; done) & echo over"
    try:
        assert (await process.run(["sh", "-c", daemon], "", tmp_path, 60)).stdout == "over\n"
    finally:
        (tmp_path / "go").touch()
    monkeypatch.setattr(process, "MAX_OUTPUT", 10)
    with pytest.raises(process.NoResult, match="printed more than the limit"):
        await process.run(["sh", "-c", "seq 100; sleep 600"], "", tmp_path, 60)


def test_the_manuals_example_can_be_read_and_it_names_every_key():
    [(text, _)] = blocks(manual := page("fence-agents.md"), "toml")
    agents = structure(tomllib.loads(text)["driver"]["fence"], dict[str, AgentSettings])
    assert (agents["h1"].options["lanplus"], agents["h2"].timeout) == ("1", 90)
    for key in attrs.fields_dict(AgentSettings):
        assert f"| `{key}` |" in section(manual, "Settings")
