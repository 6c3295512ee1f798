"""Listing VMs, acting on them, the question before harm, and the shell's completion."""

import asyncio
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.shell_completion import BashComplete
from click.testing import CliRunner

from tests.console.cloud import able, ask, vmplan
from vmplan import VM, Application, Controller, Facts, Group, Host
from vmplan.console import completion, decorators, output
from vmplan.console.main import cli
from vmplan.stores.location import client_at

MANUAL = Path(__file__).parents[2] / "docs" / "everyday.md"
ODD = "[bold]x; y"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    async def fill():
        async with Controller.open(path, able()) as c:
            size = {"cpu": 8, "memory": 32768}
            await c.add_hosts(
                [Host("h1", size), Host("h2", size), Host("w1", size, cluster="west")]
            )
            await c.add_application(Application("ci"))
            web = VM("web-2", {"cpu": 1}, pin="h1", soft=["pin"], ttl=7200, data={"k": "s3cret"})
            await c.adopt([web, VM("web-10", {"cpu": 1}, groups=[Group.apart("g")])], host="h1")
            await c.adopt([VM("job", {"cpu": 1}, application="ci")], host="h2")
            await c.adopt([VM(ODD, {"cpu": 1})], host="w1")
            facts = Facts(data="s3cret", hosts=["h1"], reason="its disk is there")
            await c.record_facts({"web-2": facts})
            await c.request([VM("huge", {"cpu": 99})])
            await c.wait(await c.reboot(["web-2"]))

    path = tmp_path_factory.mktemp("everyday") / "db"
    asyncio.run(fill())
    return path


@pytest.fixture
def db(template, tmp_path, monkeypatch):
    """The database of a dead controller."""
    monkeypatch.setenv("VMPLAN_DB", str(shutil.copy(template, tmp_path / "db")))
    return tmp_path / "db"


def queued(db):
    return [row[1] for row in asyncio.run(client_at(db).commands())]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [ODD, "huge", "job", "web-2", "web-10"]),
        ("--state waiting", ["huge"]),
        ("--host h1 --state running", ["web-2", "web-10"]),
        ("--application ci", ["job"]),
        ("--host h9", []),
        ("jo", ["job"]),
    ],
)
def test_vms_lists_those_that_match(db, flags, expected):
    assert [v["vm"] for v in json.loads(vmplan("vms", "--json", *flags.split()).stdout)] == expected


def test_one_vm_is_shown_with_its_rules_limits_and_history_but_never_its_data(db):
    shown = vmplan("vms", "web-2").stdout
    for part in "pinned to h1 (soft)", "ttl: 2h00m", "only to h1: its disk is there", "reboot":
        assert part in shown
    assert "no host has room" in vmplan("vms", "huge").stdout
    assert vmplan("vms", ODD).stdout.startswith(f"{ODD} is running on w1")
    for line in "vms", "vms --json", "vms web-2", "vms web-2 --json", "events --json":
        assert "s3cret" not in vmplan(*line.split()).stdout


def test_a_long_table_is_laid_out_as_a_short_one(capsys, monkeypatch):
    rows = [["vm", "", "host"], ["日本", "", "h1"], [ODD, "", ""]]
    output.print_table(rows)
    short = capsys.readouterr().out
    monkeypatch.setattr(output, "_MAX_STYLED_ROWS", 0)
    output.print_table(rows)
    assert capsys.readouterr().out == short


@pytest.mark.real_time
async def test_the_commands_reach_a_running_controller(db):
    async with Controller.open(db, able(), tick=0.01) as controller:
        for line in [
            "stop job",
            "resize job --cpu 2 --memory 4G --resource disk=0",
            "start job",
            "set job --pin h1 --on-lost restart",
            "set job --unset pin --unset on-lost",
            "move job --to h2",
            "reboot job",
        ]:
            result = await ask(*line.split(), "--wait", 90)
            assert result.exit_code == 0, result.output
            await controller.idle()
        done = [r.action.operation for r in reversed(await controller.history(vm="job"))]
        assert done == ["poweroff", "resize", "resume", "migrate", "migrate", "reboot"]
        size = {"cpu": 2, "memory": 4096, "disk": 0}
        assert controller.vm("job") == VM("job", size, application="ci")


def test_a_command_that_acts_takes_no_shortened_name(db):
    for line in "stop jo", "move jo", "move job --to w", "set jo --pin h1", "resize jo --cpu 2":
        assert vmplan(*line.split()).exit_code == 2
    assert queued(db) == []


def test_a_dry_run_says_what_is_at_stake_and_queues_nothing(db):
    answer = json.loads(vmplan("release", "job", "--dry-run", "--json").stdout)
    assert (
        answer["harm"]
        == "job is terminated for good, and its disks stay only if the driver keeps them"
    )
    assert (answer["harm"] in answer["message"], queued(db)) == (True, [])


@pytest.mark.parametrize(
    ("line", "typed", "asked", "sent"),
    [
        ("stop job", "y", True, True),
        ("stop job", "", True, False),
        ("release job", "n", True, False),
        ("remove-application ci", "n", True, False),
        ("fence h1", "n", True, False),
        ("decommission h1 --fenced", "n", True, False),
        ("reboot job", "n", True, False),
        ("stop job --yes", "n", False, True),
        ("stop job --json", "n", False, True),
        ("release huge", "n", False, True),
        ("decommission h1", "y", False, False),
        ("move job", "n", False, True),
    ],
)
def test_on_a_terminal_only_harm_is_asked_about(db, monkeypatch, line, typed, asked, sent):
    monkeypatch.setattr(decorators, "_on_terminal", lambda: True)
    result = CliRunner().invoke(cli, line.split(), input=f"{typed}\n")
    assert ("Go ahead?" in result.output, bool(queued(db))) == (asked, sent)
    assert (result.exit_code == 0) == sent


def test_a_real_terminal_is_asked_and_a_pipe_is_not(db):
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    command = [sys.executable, "-m", "vmplan", "release", "job"]
    declined = subprocess.run(command, stdin=theirs, stdout=theirs)
    assert b"job is terminated for good" in os.read(ours, 4096)
    assert (declined.returncode, queued(db)) == (1, [])
    subprocess.run(command, stdin=theirs, stdout=subprocess.DEVNULL, check=True)
    assert queued(db) == ["release"]
    os.close(ours)
    os.close(theirs)


def test_the_console_and_the_status_say_when_a_queued_command_expires(db):
    assert "expires unless a controller takes it within 10m" in vmplan("stop", "job").stdout
    assert "expires" not in vmplan("pause").stdout
    assert "stop job (expires in " in vmplan("status").stdout


@pytest.mark.skipif(not os.path.exists("/proc/uptime"), reason="no clock is shared")
def test_a_console_whose_wall_clock_is_wrong_queues_by_the_owners(db, monkeypatch):
    real = time.time()
    monkeypatch.setattr(time, "time", lambda: real + 86400)
    answer = json.loads(vmplan("stop", "job", "--json").stdout)
    assert answer["expires_at"] == pytest.approx(real, abs=3600)


def completed(line):
    *words, start = line.split(" ")
    return [
        item.value for item in BashComplete(cli, {}, "vmplan", "").get_completions(words, start)
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("st", ["status", "start", "stop"]),
        ("stop ", ["huge", "job", "web-10", "web-2"]),
        ("stop web-2 we", ["web-10"]),
        ("stop %", []),
        ("move job --to h", ["h1", "h2"]),
        ("drain ", ["h1", "h2", "w1"]),
        ("pause ", ["default", "west"]),
        ("remove-application ", ["ci"]),
        ("set job --unset pi", ["pin"]),
        ("stop --db nowhere ", []),
        ("stop --db mysql://x ", []),
    ],
)
def test_the_shell_completes_the_names_that_it_can_take_unquoted(db, line, expected, capsys):
    assert completed(line) == expected
    assert capsys.readouterr() == ("", "")


def test_of_too_many_names_the_last_is_among_those_offered(db, monkeypatch):
    monkeypatch.setattr(completion, "_MAX_MATCHES", 2)
    assert completed("drain ") == ["h1", "w1"]


def test_the_manuals_line_makes_a_real_bash_complete_a_vm(db, tmp_path):
    (program := tmp_path / "vmplan").write_text(f'#!/bin/sh\nexec {sys.executable} -m vmplan "$@"')
    program.chmod(0o755)
    (line,) = re.findall(r"\| bash \| `(.*?)`", MANUAL.read_text("utf-8"))
    tab = "COMP_WORDS=(vmplan stop j) COMP_CWORD=2; _vmplan_completion vmplan; echo $COMPREPLY"
    script = f"PATH={tmp_path}:$PATH; {line}; {tab}"
    assert subprocess.check_output(["bash", "-c", script], text=True) == "job\n"


@pytest.mark.real_time
async def test_the_manuals_examples_work_and_print_what_is_shown(tmp_path, monkeypatch):
    text, printed = MANUAL.read_text("utf-8"), []
    monkeypatch.setenv("VMPLAN_DB", str(tmp_path / "db"))
    async with Controller.open(tmp_path / "db", able(), tick=0.01) as c:
        size = {"cpu": 8, "memory": 32768}
        await c.add_hosts(Host(name, size, labels={"rack": "r1"}) for name in ("h1", "h2"))
        await c.adopt([VM("web", {"cpu": 2}), VM("db", {"cpu": 2})], host="h1")
        for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines():
            result = await ask(*shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.output)
            printed.append(result.stdout)
            await c.idle()
    listing, forecast, question = re.findall(r"```text\n(.*?)```", text, re.S)
    assert re.sub(r"\d+s +", "", listing) == re.sub(r"\d+s +", "", printed[0])
    assert forecast in printed
    typed, shown = question.removeprefix("$ vmplan").split("\n", 1)
    monkeypatch.setattr(decorators, "_on_terminal", lambda: True)
    asked = await asyncio.to_thread(CliRunner().invoke, cli, typed.split(), input="n\n")
    assert asked.output.startswith(shown.rstrip())


@pytest.mark.parametrize(("size", "status"), [("8", 2), ("8G", 0), ("256", 0)])
def test_a_resize_whose_unit_was_forgotten_is_refused(db, size, status):
    assert vmplan("adopt", "big", "--host", "h2", "--memory", "4G").exit_code == 0
    result = vmplan("resize", "big", "--memory", size)
    assert (result.exit_code, "without a unit is in MiB" in result.output) == (status, bool(status))


def test_a_duration_with_a_unit_is_refused_in_plain_words(db):
    assert "'2h' is not a number of seconds" in vmplan("set", "job", "--ttl", "2h").output


def test_a_state_column_in_a_file_to_adopt_points_to_off(db, tmp_path):
    (file := tmp_path / "vms.csv").write_text("id,host,state\njob,h2,off\n")
    result = vmplan("adopt", "--file", file)
    assert (result.exit_code, "with --off" in result.output, queued(db)) == (2, True, [])
