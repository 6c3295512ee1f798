"""The operator's pages, followed on the toy cloud: each command prints what the page shows."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.console.cloud import vmplan
from tests.service.process import Service, until
from tests.test_docs import ROOT, blocks, page, section
from vmplan.formats.settings_file import read_settings

EXAMPLES = ROOT / "plans/service"
TOY_CLOUD = tomllib.loads((EXAMPLES / "command.toml").read_text())["driver"]
INSTALLATION = "python3 -m venv ", "source ", "pip install "


def timeless(output):
    """The words of each line, without dates and without ages such as 3s. A forecast's +3s stays."""
    output = re.sub(r"^\d{4}-\S+ ", "", output, flags=re.M)
    output = re.sub(r"running +(\d+m)?\d+s", "running", output)
    return [line.split() for line in output.splitlines()]


def without_progress(output):
    """Which steps of a drain `--follow` catches depends on the machine's speed."""
    step = r"^\d+ of \d+ VMs have left \w+; (moving|waiting).*\n(  .*\n)*"
    return re.sub(step, "", output, flags=re.M)


class Operator:
    """Types a page's commands. Like a person, it looks again if a VM is still on its way."""

    def __init__(self, monkeypatch, service):
        self.monkeypatch, self.service = monkeypatch, service

    def follow(self, text):
        steps = blocks(text, "sh")
        assert steps
        for commands, shown in steps:
            self.check(commands.splitlines(), shown)

    def check(self, lines, shown):
        *first, last = lines
        before = "".join(self.type(line) for line in first)
        only_looks = last.startswith(("vmplan explain", "vmplan vms", "vmplan hosts"))
        expected = timeless(without_progress(shown))

        def matches():
            output = before + self.type(last)
            print(output)
            same = not shown or timeless(without_progress(output)) == expected
            assert same or only_looks, last
            return same

        until(matches, seconds=30)

    def type(self, line):
        if line.startswith(INSTALLATION):
            return ""
        match shlex.split(line, comments=True):
            case ["cd", folder]:
                self.monkeypatch.chdir(os.path.expanduser(folder))
            case ["export", assignment]:
                self.monkeypatch.setenv(*assignment.split("="))
            case ["vmplan", "run", "--config", name]:
                self.service.config = Path(name)
                Path(name).write_text("tick = 0.05\n" + Path(name).read_text())
                return self.service.start().log()
            case ["vmplan", *arguments]:
                looks = arguments[0] in ("explain", "vms", "hosts")
                result = vmplan(*arguments, *([] if looks else ["--wait", 90]))
                assert result.exit_code == int(line.endswith("# exits with 1")), result.output
                return result.output
            case _:
                return subprocess.check_output(line, shell=True, text=True)
        return ""


def test_the_tutorial_can_be_followed_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    running, stopped = page("first-service.md").split("Press Ctrl-C")
    operator = Operator(monkeypatch, service := Service(tmp_path, {}))
    try:
        operator.follow(running)
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(90) == 0
        operator.follow(stopped)
    finally:
        if service.process:
            service.kill()


@pytest.fixture
def toy_cloud(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VMPLAN_DB", "state.db")
    return tmp_path


def test_host_maintenance_can_be_followed_on_the_tutorials_fleet(toy_cloud, monkeypatch):
    with Service(toy_cloud, TOY_CLOUD) as service:
        operator = Operator(monkeypatch, service)
        for title in "Add hosts", "Request VMs", "See what runs where":
            operator.follow(section(page("first-service.md"), title))
        operator.follow(page("maintenance.md"))


def test_two_teams_get_their_quotas_as_shown(toy_cloud, monkeypatch):
    recipe = section(page("tenants.md"), "Give two teams a quota each")
    Path("teams.toml").write_text(blocks(recipe, "toml")[0][0])
    with Service(toy_cloud, TOY_CLOUD) as service:
        service.tell("add-hosts", "h1", "--cpu", 32, "--memory", "64G")
        Operator(monkeypatch, service).follow(recipe)


def test_headroom_can_be_turned_on_as_shown(toy_cloud, monkeypatch):
    ((settings, _),) = blocks(page("headroom.md"), "toml")
    with Service(toy_cloud, TOY_CLOUD, **tomllib.loads(settings)) as service:
        Operator(monkeypatch, service).follow(page("headroom.md"))


@pytest.mark.parametrize(
    ("name", "key"),
    [("rebalancing.md", "rebalancing"), ("failover.md", "fence_after"), ("metrics.md", "metrics")],
)
def test_a_pages_settings_take_effect_in_the_services_file(tmp_path, name, key):
    ((text, _),) = blocks(page(name), "toml")
    (path := tmp_path / "s.toml").write_text(f'database = "s.db"\n{text}[driver]\nname = "command"')
    default = read_settings(EXAMPLES / "command.toml")
    assert getattr(read_settings(path), key) != getattr(default, key)


def test_the_reference_has_every_command_and_option():
    reference = page("console.md")
    commands = re.findall(r"^  ([a-z][\w-]+)  ", vmplan("--help").output, re.M)
    assert len(commands) > 40
    assert [name for name in commands if not re.search(rf"\| \[?`{name}[ `]", reference)] == []
    helps = "".join(vmplan(name, "--help").output for name in commands)
    options = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", helps, re.M))
    assert options - set(re.findall(r"--[\w-]+", reference)) == set()
