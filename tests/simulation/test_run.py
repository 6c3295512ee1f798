import asyncio
import contextlib

import attrs
import pytest

from vmplan import Controller, Limits
from vmplan.formats.scenario import HORIZON
from vmplan.simulation.baseline import baseline
from vmplan.simulation.controlled import controlled
from vmplan.simulation.figures import Percentiles, figures_of
from vmplan.simulation.fleet import SafetyViolation
from vmplan.simulation.run import simulate

ONE_HOST = "hosts = [{ resources = { cpu = 2 } }]\n"
BUSY = """
limits = { per_cluster = 6, timeout = 40, max_duration = 55 }
window = { count = 3, age = 2.5 }
hosts = [{ count = 8, resources = { cpu = 6 } }]
[[vms]]
count = 80
resources = { cpu = 2 }
at = [0, 800]
boot = [2, 20]
download = [30, 60]
download_share = 0.25
failure_rate = 0.2
lifetime = [50, 400]
shutdown = [1, 4]
"""

SCHEDULERS = {"vmplan": controlled, "opennebula": baseline}
either = pytest.mark.parametrize("rules", SCHEDULERS.values(), ids=SCHEDULERS)


def work(run):
    return {
        (job.action.vm, round(job.end - job.start, 4), job.failed)
        for job in run.jobs
        if job.action.operation == "deploy"
    }


@either
def test_a_seed_fixes_the_run(scenario, rules):
    busy = scenario(BUSY)
    results = simulate(busy, rules).results
    assert results == simulate(busy, rules).results
    assert results != simulate(attrs.evolve(busy, seed=1), rules).results


def test_both_sides_of_a_comparison_face_the_same_workload(scenario):
    ours, theirs = (simulate(scenario(BUSY), rules) for rules in SCHEDULERS.values())
    assert [f.sent_at for f in ours.results] != [f.sent_at for f in theirs.results]
    assert [f.requested_at for f in ours.results] == [f.requested_at for f in theirs.results]
    assert work(ours) == work(theirs)


def test_a_vms_draws_do_not_depend_on_the_other_vms(scenario):
    more = BUSY.replace("[[vms]]", '[[vms]]\nid = "x"\nresources = { cpu = 1 }\n[[vms]]')
    assert work(simulate(scenario(BUSY))) < work(simulate(scenario(more)))


def test_shares_and_ranges_are_drawn_as_stated(scenario):
    run = simulate(
        scenario("""
        hosts = [{ count = 30, resources = { cpu = 100 } }]
        [[vms]]
        count = 1000
        resources = { cpu = 1 }
        boot = [1, 3]
        download = 5
        download_share = 0.2
        failure_rate = 0.1
        """)
    )
    plain = [job.end - job.start for job in run.jobs if job.end - job.start <= 3]
    assert len(plain) / len(run.jobs) == pytest.approx(0.8, abs=0.04)
    assert sum(plain) / len(plain) == pytest.approx(2, abs=0.1)
    assert sum(job.failed for job in run.jobs) / len(run.jobs) == pytest.approx(0.1, abs=0.03)


def test_leaving_out_idle_ticks_changes_nothing(scenario):
    @contextlib.asynccontextmanager
    async def always_ticking(scenario, fleet):
        settings = {"limits": scenario.limits, "window": scenario.window, "tick": scenario.tick}
        clock = asyncio.get_running_loop().time
        async with Controller.open(":memory:", fleet, clock=clock, **settings) as controller:
            await controller.add_hosts(scenario.hosts)
            yield controller

    busy = scenario(BUSY.replace("800", "3000"))
    run = simulate(busy)
    assert figures_of(run).failures
    assert figures_of(run).timeouts
    assert run.results == simulate(busy, always_ticking).results


def test_a_scheduler_that_exceeds_a_cap_is_an_error(scenario):
    def careless(scenario, fleet):
        return controlled(attrs.evolve(scenario, limits=Limits(per_host=2)), fleet)

    two = scenario(ONE_HOST + "vms = [{ count = 2, resources = { cpu = 1 } }]")
    with pytest.raises(
        SafetyViolation, match=r"deploy vm-2 on host-1 was sent, but host host-1 is at its"
    ):
        simulate(two, careless)


@either
def test_a_released_vm_makes_room(scenario, rules):
    text = """vms = [
        { id = "old", host = "host-1", resources = { cpu = 2 }, lifetime = 100, shutdown = 20 },
        { id = "new", resources = { cpu = 2 }, at = 1 },
    ]"""
    (result,) = simulate(scenario(ONE_HOST + text), rules).results
    assert 120 <= result.sent_at <= (120 if rules is controlled else 120 + 60)
    assert (result.vm, result.host, result.running_at) == ("new", "host-1", result.sent_at + 10)


@either
@pytest.mark.parametrize(
    ("vm", "reason"),
    [
        ("resources = { cpu = 3 }", "no host has room; the nearest, host-1, lacks 2 cpu"),
        ("resources = { cpu = 2 }", "no host has room; the nearest, host-1, lacks 1 cpu"),
        ("resources = { cpu = 1 }, failure_rate = 1", "parked after 8 failures"),
        ("resources = { cpu = 1 }, failure_rate = 1, boot = 301", "parked after 8 failures"),
    ],
)
def test_a_run_ends_and_says_why_a_vm_never_started(scenario, rules, vm, reason):
    text = f"vms = [{{ resources = {{ cpu = 1 }} }}, {{ at = 30, {vm} }}]"
    figures = figures_of(simulate(scenario(ONE_HOST + text), rules))
    assert figures.vms[0].reason is None
    assert figures.vms[1].reason.startswith(reason)
    assert (figures.started, figures.never_started) == (1, 1)
    assert figures.failures == 8 * ("parked" in reason)
    assert figures.parked == (["vm-2"] if "parked" in reason else [])
    assert figures.wait == Percentiles(0, None, None, None)
    assert figures.time_to_running == Percentiles(10, None, None, None)


@either
def test_a_deploy_that_times_out_frees_its_slot_and_still_starts(scenario, rules):
    text = """limits = { timeout = 44, max_duration = 44 }
    vms = [{ resources = { cpu = 1 }, boot = 200 }, { resources = { cpu = 1 }, at = 1 }]"""
    figures = figures_of(simulate(scenario(ONE_HOST + text), rules))
    slow, second = figures.vms
    assert (slow.running_at, figures.timeouts, figures.slots.peak) == (200, 1, 1)
    assert second.sent_at == (44 if rules is controlled else 65)
    assert figures.slots.mean == (44 + 10) / 200


@pytest.mark.parametrize(("max_duration", "sent_at", "timeouts"), [(3600, 200, 0), (120, 120, 1)])
def test_a_deploy_that_probes_find_running_keeps_its_slot_until_max_duration(
    scenario, max_duration, sent_at, timeouts
):
    text = f"""limits = {{ timeout = 44, max_duration = {max_duration} }}
    vms = [{{ resources.cpu = 1, boot = 200 }}, {{ resources.cpu = 1, at = 1 }}]"""
    figures = figures_of(simulate(scenario(ONE_HOST + text)))
    assert (figures.vms[1].sent_at, figures.timeouts) == (sent_at, timeouts)


def test_a_burst_shares_one_random_time(scenario):
    text = "vms = [{ count = 5, burst = 2, at = [0, 999], resources.cpu = 0.1 }]"
    a, b, c, d, e = (result.requested_at for result in simulate(scenario(ONE_HOST + text)).results)
    assert a == b != c == d != e


@pytest.mark.parametrize(
    ("arrivals", "grows"), [("rate = 0.2", True), ("rate = 0.1", False), ("", False)]
)
def test_a_backlog_grows_only_if_vms_keep_coming_faster_than_they_start(scenario, arrivals, grows):
    text = f"[[vms]]\ncount = 100\nresources.cpu = 0.01\n{arrivals}"
    assert figures_of(simulate(scenario(ONE_HOST + text))).backlog_grows == grows


@either
def test_a_run_does_not_outlast_the_horizon(scenario, rules):
    text = f"""tick = 3600
    vms = [{{ resources = {{ cpu = 1 }}, at = {HORIZON - 5} }}]"""
    run = simulate(scenario(ONE_HOST + text), rules)
    assert run.duration == HORIZON
    assert run.results[0].reason.endswith("(a run lasts 100 days at most)")


@either
def test_a_run_does_not_wait_for_lifetimes_that_can_change_nothing(scenario, rules):
    text = "vms = [{ resources = { cpu = 1 }, lifetime = 8e6 }, { resources = { gpu = 1 } }]"
    assert simulate(scenario(ONE_HOST + text), rules).duration == 10


def test_percentiles_are_by_nearest_rank():
    assert Percentiles.of(range(200, 0, -1)) == Percentiles(100, 190, 198, 200)
