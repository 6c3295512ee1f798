import io
import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from vmplan.console import simulate
from vmplan.console.farm_view import FarmView
from vmplan.console.main import cli
from vmplan.formats.scenario_file import read_scenario
from vmplan.simulation import run
from vmplan.simulation.frames import Recorder
from vmplan.simulation.steps import Step

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "plans" / "scenarios"
MANUAL = (ROOT / "docs" / "simulation.md").read_text(encoding="utf-8")
SCREEN = {"COLUMNS": "80", "LINES": "24", "TERM": "xterm", "FORCE_COLOR": None, "NO_COLOR": None}
TROUBLE = """
tuning = { strikes = 1, rest = 500 }
hosts = [
  { id = "h", count = 3, resources.cpu = 9 },
  { id = "bad", resources.cpu = 9, failure_rate = 1 },
]
vms = [
  { id = "[b]fixed", host = "h-1", resources.cpu = 2, movable = false },
  { id = "lost", host = "h-2", resources.cpu = 1, application = "a" },
  { id = "picky", resources.cpu = 1, requires.disk = "ssd", soft = "requires" },
]
applications = [{ id = "a" }]
events = [
  { at = 100, do = "drain", hosts = "h-1" },
  { at = 100, do = "decommission", hosts = "h-1" },
  { at = 200, do = "fence", hosts = "h-2" },
]
"""


def vmplan(*arguments, charset="utf-8", **environment):
    runner = CliRunner(charset=charset, env=SCREEN | environment)
    return runner.invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def written(tmp_path, text):
    (path := tmp_path / "scenario.toml").write_text(text, encoding="utf-8")
    return path


@pytest.fixture
def small_farm(tmp_path, monkeypatch):
    """The demo's farm, cut down to six hosts and its first ten minutes."""
    text = simulate.DEMO.read_text("utf-8").replace("[0, 3600]", "[0, 600]")
    for old, new in (30, 6), (336, 30), (384, 15):
        text = text.replace(f"count = {old}", f"count = {new}")
    monkeypatch.setattr(simulate, "DEMO", written(tmp_path, text))
    return simulate.DEMO


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_an_example_runs_plainly_within_80_columns(path):
    compare = not re.search(r"^(\[\[events|\[\[queues|image)", path.read_text("utf-8"), re.M)
    result = vmplan("simulate", path, *["--compare"] * compare)
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith(f"Simulated: {path.name}")
    assert ("OpenNebula 7 rules" in result.stdout) == compare
    assert "\x1b" not in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize("text", re.findall(r"```toml\n(.*?)```", MANUAL, re.S), ids=len)
def test_a_scenario_in_the_manual_starts_all_its_vms(tmp_path, text):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    runs = json.loads(vmplan("simulate", written(tmp_path, text), "--json").stdout)["runs"]
    assert list(runs) == ["vmplan"]
    assert runs["vmplan"]["never_started"] == 0


def test_the_output_in_the_manual_is_the_commands():
    (shown,) = re.findall(r"```text\n(.*?)```", MANUAL, re.S)
    printed = vmplan("simulate", EXAMPLES / "slow-boot.toml", "--compare").stdout
    assert shown.split() == printed.split()


def test_every_json_field_is_in_the_manual(tmp_path):
    fields = set()
    printed = vmplan("simulate", written(tmp_path, TROUBLE), "--json").stdout
    json.loads(printed, object_hook=fields.update)
    documented = re.findall(r"`(\w+)`", MANUAL.split("## JSON")[1].split("\n## ")[0])
    assert fields ^ set(documented) == {"cpu", *Step}


def test_each_kind_of_trouble_is_told(tmp_path):
    printed = " ".join(vmplan("simulate", written(tmp_path, TROUBLE)).stdout.split())
    for line in [
        "0 of 1 drain done h-1, from 100s: 1 VM left [b]fixed: it is marked as not movable",
        "1 failing host got no new VMs bad: once from",
        "lost: lost with a host, and running again within 10s",
        "1 VM in breach at the end picky: it breaks a soft rule: it requires the label disk=ssd",
        "1 refusal decommission at 100s: h-1 still has [b]fixed",
    ]:
        assert line in printed


def test_each_queue_gets_a_picture_of_its_share_as_tall_as_it_is_large(tmp_path):
    text = """hosts = [{ resources.cpu = 8 }]
    queues = [{ name = "[b]a", guarantee.cpu = 2 }, { name = "b" }]
    applications = [{ id = "a", queue = "[b]a" }, { id = "b", queue = "b" }]
    vms = [
      { application = "a", host = "host-1", resources.cpu = 4 },
      { application = "b", at = 10, resources.cpu = 2 },
    ]"""
    printed = vmplan("simulate", written(tmp_path, text)).stdout
    assert re.search(r"\[b\]a +25% +- +50% +0 of 0", printed)
    picture = [line[12:] for line in printed.split("by queue\n")[1].splitlines()]
    assert picture[:4] == ["█" * 68] * 4
    assert picture[5:9] == [" " * 68] * 2 + [" " * 34 + "█" * 34, "·" * 34 + "█" * 34]
    assert "At full height, a share of 50%" in printed


def test_two_teams_that_contend_each_hold_their_guarantee():
    runs = json.loads(vmplan("simulate", EXAMPLES / "two-teams.toml", "--json").stdout)["runs"]
    a, b = (queue["usage"]["cpu"] for queue in runs["vmplan"]["queues"])
    assert runs["vmplan"]["never_started"] == 0
    assert (a[15], b[15]) == (max(a[-10:]), max(b[-10:])) == (96, 0)
    assert (a[35], b[35]) == (32, 64)


def test_a_comparison_that_the_model_cannot_play_is_refused():
    result = vmplan("simulate", EXAMPLES / "maintenance.toml", "--compare")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "maintenance.toml: --compare: the model of OpenNebula 7" in result.stderr


def test_the_seed_option_replaces_the_scenarios():
    own, other = (
        json.loads(vmplan("simulate", EXAMPLES / "inventory.toml", "--json", *seed).stdout)
        for seed in ([], ["--seed", 3])
    )
    assert (own["simulated"], own["seed"], other["seed"]) == (True, 0, 3)
    assert own["runs"] != other["runs"]


def test_vms_that_never_started_are_named_as_they_were_written(tmp_path):
    text = """hosts = [{ id = "[bold]h", resources = { cpu = 1 } }]
    vms = [{ id = "[/red]:smile:", resources = { cpu = 2 } }]"""
    printed = vmplan("simulate", written(tmp_path, text), "--compare").stdout
    assert "[/red]:smile:: no host has room; the nearest, [bold]h, lacks 1 cpu" in printed
    assert re.search(r"95th percentile +never +never", printed)
    assert "cannot be compared" in printed


def test_5000_hosts_make_ten_bands_and_the_busy_one_shows(tmp_path):
    text = """vms = [{ resources = { gpu = 1 } }]
    hosts = [{ count = 4999, resources = { cpu = 1 } }, { resources = { gpu = 1 } }]"""
    lines = vmplan("simulate", written(tmp_path, text)).stdout.splitlines()
    bands = [line for line in lines if line.startswith("host-")]
    assert [line.split()[:2] for line in bands] == [
        [f"host-{first}", "+499"] for first in range(1, 5000, 500)
    ]
    assert [set(line.split()[2]) for line in bands] == [{"·"}] * 9 + [{"█"}]
    assert max(map(len, lines)) == 80


def test_a_terminal_without_unicode_gets_ascii():
    result = vmplan("simulate", EXAMPLES / "slow-boot.toml", charset="latin-1")
    assert result.stdout.isascii()
    assert "@@@" in result.stdout


def test_progress_goes_to_a_terminals_stderr_and_leaves_the_json_whole():
    result = vmplan("simulate", EXAMPLES / "slow-boot.toml", "--json", FORCE_COLOR="1")
    assert "5/5" in result.stderr
    assert json.loads(result.stdout)["runs"]["vmplan"]["started"] == 5


def test_bad_input_is_a_message_and_status_2(tmp_path):
    result = vmplan("simulate", tmp_path / "none.toml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "none.toml: cannot be read" in result.stderr


def test_a_scenario_with_images_is_compared_in_four_steps(small_farm):
    runs = json.loads(vmplan("simulate", small_farm, "--compare", "--json").stdout)["runs"]
    assert list(runs) == ["vmplan", "opennebula", "no_prefetch", "prefetch", "announced"]
    assert runs.pop("vmplan") == runs["announced"]
    printed = vmplan("simulate", small_farm, "--compare").stdout
    charted = re.findall(r"mean +\S* +([\d,.]+) s +(\d+)", printed)
    assert [(float(lost.replace(",", "")), int(count)) for lost, count in charted] == [
        (pytest.approx(run["mean_time_lost"], abs=0.5), run["downloads"]) for run in runs.values()
    ]
    assert max(map(len, printed.splitlines())) <= 80
    assert "The hosts start warm." in " ".join(printed.split())


def test_a_cold_start_a_window_and_a_growing_backlog_are_remarked_on(tmp_path):
    text = """window = { count = 7, age = 10 }
    hosts = [{ resources.cpu = 100 }]
    vms = [{ count = 100, rate = 0.2, resources.cpu = 1, image = "os", download = 5 }]"""
    printed = vmplan("simulate", written(tmp_path, text), "--compare", charset="latin-1").stdout
    assert printed.isascii()
    for remark in "a cold start", "a window of 7 VMs or 10s", "7 rules: the backlog keeps growing":
        assert remark in " ".join(printed.split())


def test_the_demos_scenario_is_printed_for_users_to_change(tmp_path):
    farm = read_scenario(written(tmp_path, vmplan("demo", "--scenario").stdout))
    assert farm == read_scenario(simulate.DEMO)


def test_the_piped_demo_shows_the_farm_and_then_the_chart_at_once(monkeypatch, small_farm):
    monkeypatch.setattr(simulate.time, "sleep", pytest.fail)
    screen, chart = vmplan("demo").stdout.split("Simulated: the busy farm (")
    assert re.search(r"host-\d+ +[█░]+ ubuntu@2 +[█░]+ ", screen)
    assert len(re.findall(r"mean .* s +\d+", chart)) == 4
    assert len(chart.splitlines()) < 24
    assert max(map(len, (screen + chart).splitlines())) <= 80


def test_on_a_terminal_the_demo_plays_and_ends_on_the_chart(monkeypatch, small_farm):
    pauses = []
    monkeypatch.setattr(simulate.time, "sleep", pauses.append)
    monkeypatch.setattr(simulate.time, "monotonic", lambda: sum(pauses))
    live, _, chart = vmplan("demo", FORCE_COLOR="1").stdout.rpartition("\x1b[?1049l")
    assert pauses == [15]
    assert "Simulat" in live
    assert "images announced" in chart


@pytest.mark.parametrize(("width", "height"), [(80, 24), (140, 40), (30, 5)])
def test_the_live_view_fits_the_screen_and_shows_a_boot_beside_a_download(tmp_path, width, height):
    text = """prefetch = true
    images = [{ id = "cold", download = 100 }, { id = "warm", download = 100 }]
    hosts = [{ id = "h", resources.cpu = 4, images = "warm" }, { count = 29, resources.gpu = 1 }]
    vms = [{ resources.cpu = 1, image = "cold" }, { resources.cpu = 1, image = "warm", at = 45 }]"""
    recorder = Recorder(start=50, interval=1, count=1)
    run.simulate(read_scenario(written(tmp_path, text)), observer=recorder)
    console = Console(file=io.StringIO(), width=width, height=height, legacy_windows=False)
    console.print(FarmView(recorder.frames[0], height))
    printed = console.file.getvalue()
    assert len(printed.splitlines()) <= height
    assert max(map(len, printed.splitlines())) <= width
    assert re.search(r"\nh +█+░+ cold", printed)
    assert ("Cluster slots" in printed) == (height == 40)
    if width >= 80:
        assert "1 host downloading, 1 VM booting, 1 of them beside a download" in printed
        assert re.search(r"cold +(██░░|█████░░░░░) warm", printed)
