"""The benchmarks still run on today's code, at a tiny size, and judge their figures rightly."""

import asyncio
import json
import sys
import time

import attrs
import pytest

from benchmarks import (
    backlog,
    crowded,
    dispatch,
    durable,
    event_scale,
    fleet_wide,
    manual,
    opennebula,
    placing,
    suites,
    waits,
    workload,
)
from benchmarks.report import Line
from benchmarks.trial import Bench, TrialFailed, python, trial
from vmplan import VM, Group, Host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_command_runs_a_row_in_processes_and_gives_no_verdict_on_a_quick_run(tmp_path):
    result = json.loads(python("-m", "benchmarks", "limit", "--quick", "--json", folder=tmp_path))
    (line,) = result["lines"]
    assert (line["row"], line["least"], line["met"], result["failed"]) == ("limit", 0.35, None, [])
    assert line["ratios"] == [line["figures"][0] / line["others"][0]]


def test_a_trial_that_fails_gives_its_error_and_no_figure():
    with pytest.raises(TrialFailed, match="not enough"):
        trial("trial.require", False, "not enough")


def test_trials_take_turns_in_alternating_directions():
    clock = iter(range(6))
    results = Bench(runs=3).interleave(*[lambda: {"at": next(clock)}] * 2)
    assert results == [{"at": [0, 3, 4]}, {"at": [1, 2, 5]}]


def test_a_target_is_judged_on_the_median_of_each_runs_ratio():
    line = Line("Work", "s", [1.0, 30.0, 8.0], "a peer", [10.0, 10.0, 4.0], least=2)
    assert line.cells(judged=True) == [
        "Work",
        "8.00 s (1.00 to 30.0)",
        "a peer: 10.0 s (4.00 to 10.0)",
        "2.00 (0.10 to 3.00)",
        "at least 2",
        "yes",
        "",
    ]
    assert (
        attrs.evolve(line, released=[5.0, 5.0, 5.0]).cells(judged=True)[-1] == "5.00 s, ratio 0.50"
    )
    assert not attrs.evolve(line, least=2.1).met
    assert [Line("Work", "s", [1, 3, 9], most=most).met for most in (2, 3)] == [False, True]


def test_a_line_without_a_target_has_no_verdict_and_shows_a_count_in_full():
    line = Line("Hosts", "", [1135], "the bound", [0])
    assert line.cells(judged=True) == ["Hosts", "1,135", "the bound: 0", "", "", "", ""]
    assert line.data(judged=True)["met"] is None


def test_a_row_that_needs_public_data_says_what_it_lacks(tmp_path):
    with pytest.raises(TrialFailed, match=r"needs --data DIR, a folder with PM_res\.csv, VM_data"):
        next(suites.wait(Bench(runs=1)))
    (tmp_path / "PM_res.csv").touch()
    with pytest.raises(TrialFailed, match=r"lacks VM_data_C1\.csv; docs/results"):
        next(suites.wait(Bench(runs=1, data=tmp_path)))


@pytest.mark.parametrize("case", waits.FARMS)
def test_each_case_of_the_farm_can_be_made_from_the_demos_scenario(case):
    run = waits.farm(case, "prefetch", 1, 100)
    assert run["p99"] >= run["p95"] >= 0
    assert run["downloads"] > 0


def test_figures_replace_their_own_block_of_a_page(tmp_path):
    other = "<!-- figures: b -->\nkept\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(f"<!-- figures: a -->\nold\n<!-- end -->\n{other}")
    lines = [Line(f"{step}: lost", "s", [1, 2, 9]) for step in ("one", "two")]
    manual.rewrite(page, "a", manual.pivoted(lines))
    assert page.read_text() == (
        "<!-- figures: a -->\n\n|  | lost |\n|---|---|\n"
        f"| one | 2 s (1 to 9) |\n| two | 2 s (1 to 9) |\n\n<!-- end -->\n{other}"
    )
    with pytest.raises(TrialFailed, match="must have <!-- figures: c --> once"):
        manual.rewrite(page, "c", "")


def test_every_vm_of_a_generated_opennebula_request_is_placed():
    assert opennebula.place(8, 40, mixed=True)["placed"] == 40


@pytest.mark.parametrize("obstacle", ["label", "room"])
def test_a_fresh_request_runs_while_its_backlog_waits(obstacle):
    assert backlog.fresh_request(20, obstacle).keys() == {"cost"}


def test_a_backlog_is_worked_off():
    assert backlog.work_off(210).keys() == {"seconds"}


@pytest.mark.parametrize("obstacle", crowded.HOPELESS)
def test_a_hopeless_drain_moves_nothing_and_reads_blocked(obstacle, monkeypatch):
    monkeypatch.setattr("vmplan.planners.snapshot.Work.may_search", False)
    assert crowded.hopeless(15, obstacle).keys() == {"first", "cycle", "verdict"}


def test_the_drains_checker_notices_a_drain_for_which_no_vm_makes_way(monkeypatch):
    monkeypatch.setattr("vmplan.planners.snapshot.Work.may_search", False)
    monkeypatch.setattr("vmplan.planners.moves.shallow.ShallowSearch._candidates", lambda *_: ())
    assert crowded.many("both", 3)["wrong"] > 0


def test_the_vms_are_of_the_mix_that_is_named():
    def sizes(mix):
        return {tuple(vm.resources.values()) for vm in workload.fleet(500, mix)[1]}

    assert (len(sizes("shapes")), len(sizes("distinct"))) == (20, 500)
    assert sum(bool(vm.groups) for vm in workload.fleet(500, "groups")[1]) == 100


@pytest.mark.parametrize(
    ("placed", "fault"),
    [({"a": "h0"}, "b has no host"), ({"a": "h1", "b": "h1"}, "overfull"), (None, "broken")],
)
def test_a_wrong_placement_gives_no_figure(placed, fault):
    hosts = [Host("h0", {"cpu": 2}), Host("h1", {"cpu": 1})]
    vms = [VM(name, {"cpu": 1}, groups=[Group.apart("g")]) for name in "ab"]
    with pytest.raises(TrialFailed, match=fault):
        placing.check(hosts, vms, placed or {"a": "h0", "b": "h0"})


def test_the_pure_trials_pass_their_own_checks():
    assert placing.planner(500, "groups").keys() == placing.bare(500, "distinct").keys() == {"rate"}
    assert dispatch.passes(200, 40, 5).keys() == {"cost"}


@pytest.mark.real_time
async def test_the_long_run_is_sampled_at_each_tenth():
    assert len(await durable.endurance(100)) == 40


@pytest.mark.real_time
@pytest.mark.parametrize("fill", [fleet_wide.to_running, fleet_wide.to_backlog])
async def test_a_restart_is_measured_only_on_a_database_that_holds_the_fleet(fill):
    with pytest.raises(TrialFailed, match="0 of 100 VMs"):
        await fleet_wide.restart(100, 0)
    await fill(100)
    assert (await fleet_wide.restart(100, 0)).keys() == {"seconds"}


@pytest.mark.real_time
async def test_the_trials_with_readers_and_streams_pass_their_own_checks(monkeypatch):
    monkeypatch.setenv("VMPLAN_DB", ":memory:")
    assert (await fleet_wide.with_readers(100)).keys() == {"request", "sync", "release"}
    assert (await fleet_wide.with_readers(300, rules=True)).keys() == {"request", "sync", "release"}
    assert (await event_scale.events(100)).keys() == {"seconds"}


@pytest.mark.real_time
async def test_the_lag_monitor_notices_a_stall_at_the_very_end():
    async with fleet_wide.LagMonitor() as lag:
        await asyncio.sleep(0)
        time.sleep(0.05)
    assert lag.longest > 0.04  # A slow machine only makes it longer.
