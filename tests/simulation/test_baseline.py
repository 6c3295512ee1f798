"""The model of OpenNebula 7: each of its rules, and what was recorded on the real one."""

import functools
from pathlib import Path

import pytest

from benchmarks.waits import scenario as huawei_scenario
from vmplan.simulation.baseline import baseline
from vmplan.simulation.figures import figures_of
from vmplan.simulation.run import simulate

ROOT = Path(__file__).parents[2]
HUAWEI = ROOT.parent / "shared" / "data" / "huawei"
SLOW_BOOT = (ROOT / "plans" / "scenarios" / "slow-boot.toml").read_text(encoding="utf-8")


def sent(run):
    return [result.sent_at for result in run.results]


def waits(run):
    return [result.sent_at - result.requested_at for result in run.results if result.vm != "slow"]


def test_four_vms_behind_a_slow_boot_wait_as_recorded_and_under_our_rules_do_not(scenario):
    case = scenario(SLOW_BOOT)
    theirs = simulate(case, baseline)
    slow, *quick = theirs.results
    assert [result.requested_at - slow.sent_at for result in quick] == [5] * 4
    assert slow.running_at - slow.sent_at == 90
    assert waits(theirs) == pytest.approx([85] * 4, rel=0.1)
    assert max(waits(simulate(case))) <= case.window.age


@pytest.mark.parametrize(("at", "wait"), [(15, 10), (15.5, 14.5), (18, 12)])
def test_without_the_slow_boot_they_wait_for_the_window_and_then_its_timer(scenario, at, wait):
    text = SLOW_BOOT.replace("boot = 90", "boot = 1").replace("at = 15", f"at = {at}")
    assert waits(simulate(scenario(text), baseline)) == [wait] * 4


def test_200_instant_boots_at_8_a_second_take_as_long_as_recorded(scenario):
    case = scenario("""
        window = { count = 7, age = 10 }
        hosts = [{ count = 20, resources = { cpu = 100 } }]
        vms = [{ count = 200, rate = 8, boot = 0, resources = { cpu = 1 } }]
    """)
    assert simulate(case, baseline).duration == pytest.approx(33.9, rel=0.1)


def test_a_finished_action_is_replaced_only_on_the_timer(scenario):
    case = scenario("""
        limits.per_cluster = 1
        hosts = [{ count = 3, resources = { cpu = 1 } }]
        vms = [{ count = 3, boot = 2, resources = { cpu = 1 } }]
    """)
    assert sent(simulate(case, baseline)) == [0, 15, 30]
    assert sent(simulate(case)) == [0, 2, 4]


@pytest.mark.parametrize(("max_host", "times"), [('"unlimited"', [0, 15, 15]), (1, [0, 0, 2])])
def test_a_pass_stops_at_the_first_saturated_host_if_a_plan_has_one(scenario, max_host, times):
    case = scenario(f"""
        policy = "pack"
        baseline.max_host = {max_host}
        hosts = [{{ count = 2, resources = {{ cpu = 2 }} }}]
        vms = [{{ count = 3, boot = 2, resources = {{ cpu = 1 }} }}]
    """)
    assert sent(simulate(case, baseline)) == times
    assert sent(simulate(case)) == [0, 2, 0]


def test_merging_alone_sends_a_new_plan_until_one_action_finds_its_host_saturated(scenario):
    case = scenario("""
        hosts = [{ count = 2, resources = { cpu = 9 } }]
        vms = [
          { pin = "host-1", resources = { cpu = 1 }, boot = 100 },
          { pin = "host-2", resources = { cpu = 1 }, at = 1, boot = 1 },
          { pin = "host-1", resources = { cpu = 1 }, at = 5 },
          { pin = "host-2", resources = { cpu = 1 }, at = 6 },
        ]
    """)
    assert sent(simulate(case, baseline))[:2] == [0, 100]
    assert sent(simulate(case, functools.partial(baseline, merges=True))) == [0, 1, 105, 105]
    assert sent(simulate(case)) == [0, 1, 100, 6]


def test_it_keeps_placement_rules_and_tells_of_a_soft_one_that_gave_way(scenario):
    case = scenario("""
        hosts = [{ count = 2, resources = { cpu = 9 } }]
        vms = [
          { count = 3, resources = { cpu = 1 }, groups = [{ name = "g" }] },
          { id = "picky", resources = { cpu = 1 }, requires.a = "b", soft = "requires" },
        ]
    """)
    figures = figures_of(simulate(case, baseline))
    assert [result.host for result in figures.vms[:3]] == ["host-1", "host-2", None]
    assert [violation.vm for violation in figures.breaches] == ["picky"]


def test_a_terminate_waits_for_no_slot(scenario):
    case = scenario("""
        hosts = [{ resources = { cpu = 2 } }]
        vms = [
          { resources = { cpu = 1 }, host = "host-1", lifetime = 5, shutdown = 1 },
          { resources = { cpu = 1 }, boot = 50 },
        ]
    """)
    assert [job.start for job in simulate(case, baseline).jobs] == [0, 5]


@pytest.mark.skipif(not HUAWEI.is_dir(), reason=f"the Huawei data is not in {HUAWEI}")
def test_on_the_huawei_workload_the_95th_percentile_wait_is_50_times_lower(scenario):
    case = scenario(huawei_scenario(HUAWEI))
    ours, theirs = figures_of(simulate(case)), figures_of(simulate(case, baseline))
    assert (len(case.hosts), ours.started, theirs.started) == (1710, 4998, 4998)
    assert ours.wait.p95 * 50 <= theirs.wait.p95
