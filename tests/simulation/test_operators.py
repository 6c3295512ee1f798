"""Timed events, played on the real controller, and what a run tells of them."""

import pytest

from vmplan.simulation.figures import figures_of
from vmplan.simulation.operators import DrainReport, SetAsidePeriod
from vmplan.simulation.run import simulate
from vmplan.simulation.users import Interruption

TWO_HOSTS = 'hosts = [{ id = "h", count = 2, resources = { cpu = 4, memory = 16384 } }]\n'


@pytest.fixture
def play(scenario):
    def run(vms, *events, top=TWO_HOSTS):
        tables = ", ".join(f"{{ {event} }}" for event in events)
        return simulate(scenario(f"{top}\nvms = [{vms}]\nevents = [{tables}]"))

    return run


def story(run):
    return [(j.action.operation, j.action.vm, j.action.host, j.start, j.end) for j in run.jobs]


def test_a_drain_migrates_for_as_long_as_the_memory_takes_to_copy(play):
    vms = """{ id = "a", host = "h-1", resources.memory = 8192 },
             { id = "b", host = "h-1", resources.memory = 1, migration = 30 }"""
    figures = figures_of(play(vms, 'at = 5, do = "drain", hosts = "h-1"'))
    assert figures.drains == [DrainReport(host="h-1", at=5, done_at=5 + (2 + 8) + 30)]
    assert (figures.migrations, figures.duration, figures.wait.max) == (2, 45, None)


def test_a_blocked_drain_ends_with_the_lifetime_that_blocks_it_or_names_its_blocker(play):
    vms = """{ id = "a", host = "h-1", resources.cpu = 4, lifetime = 9000 },
             { id = "b", host = "h-2", resources.cpu = 4 }"""
    first, second = play(vms, 'at = 0, do = "drain", hosts = "h-*"').findings.drains
    assert first.done_at == 9000
    assert (second.done_at, second.left, [b.vm for b in second.blockers]) == (None, 1, ["b"])


def test_a_cordon_comes_before_the_arrivals_of_its_instant_and_lasts_until_undrain(play):
    run = play(
        "{ resources.cpu = 1 }",
        'at = 0, do = "cordon", hosts = "*"',
        'at = 50000, do = "undrain", hosts = "h-2"',
    )
    assert story(run) == [("deploy", "vm-1", "h-2", 50000, 50010)]


def test_a_fence_cuts_a_boot_short_and_the_hosts_vms_start_elsewhere(play):
    vms = """{ id = "old", host = "h-1", resources.cpu = 1 },
             { id = "new", resources.cpu = 1, boot = 50, rank = "RUNNING_VMS" }"""
    run = play(vms, 'at = 20, do = "fence", hosts = "h-1"')
    assert story(run) == [
        ("deploy", "new", "h-1", 0, 20),
        ("deploy", "old", "h-2", 20, 30),
        ("deploy", "new", "h-2", 30, 80),
    ]
    assert run.interruptions == [Interruption(vm="old", cause="fenced", at=20, running_at=30)]


@pytest.mark.parametrize(("lost", "home", "stopped"), [("h-1", "h-2", True), ("h-2", "h-1", False)])
def test_a_migration_fails_with_either_of_its_hosts(play, lost, home, stopped):
    run = play(
        '{ host = "h-1", resources.cpu = 1, migration = 50 }',
        'at = 0, do = "drain", hosts = "h-1"',
        f'at = 20, do = "fence", hosts = "{lost}"',
    )
    assert (run.jobs[0].end, run.jobs[0].error) == (20, f"{lost} went down")
    assert [job.action.host for job in run.jobs[1:]] == ([home] if stopped else [])
    assert len(run.interruptions) == stopped


def test_a_relabelled_host_loses_the_vm_that_required_the_label(play):
    run = play(
        '{ resources.cpu = 1, requires.disk = "ssd" }',
        'at = 0, do = "change", hosts = "*", labels.disk = "ssd"',
        'at = 60, do = "change", hosts = "h-1", labels.disk = "hdd"',
    )
    assert [step[:3] for step in story(run)] == [
        ("deploy", "vm-1", "h-1"),
        ("migrate", "vm-1", "h-2"),
    ]
    assert run.findings.breaches == []


def test_a_vm_waits_for_a_host_to_grow(play):
    run = play("{ resources.cpu = 8 }", 'at = 70, do = "change", hosts = "h-2", resources.cpu = 8')
    assert story(run) == [("deploy", "vm-1", "h-2", 70, 80)]


def test_a_parked_vm_starts_once_it_is_mended_and_retried(play):
    events = (
        'at = 500, do = "change", vms = "*", failure_rate = 0',
        'at = 600, do = "retry", vms = "*"',
    )
    top = "tuning.attempts = 2\n" + TWO_HOSTS
    assert play("{ resources.cpu = 1, failure_rate = 1 }", events[0], top=top).parked == ["vm-1"]
    run = play("{ resources.cpu = 1, failure_rate = 1 }", *events, top=top)
    assert (run.parked, run.results[0].running_at, len(run.jobs)) == ([], 610, 3)


def test_a_broken_host_is_set_aside_and_a_vm_that_needs_it_outwaits_its_rest(play):
    run = play(
        '{ resources.cpu = 1 }, { resources.cpu = 1, pin = "h-1", at = 100 }',
        'at = 0, do = "change", hosts = "h-1", failure_rate = 1',
        'at = 50, do = "change", hosts = "h-1", failure_rate = 0',
        top="tuning = { strikes = 1, rest = 5000 }\n" + TWO_HOSTS,
    )
    assert run.findings.set_aside == [SetAsidePeriod(host="h-1", at=21, until=5021)]
    assert [result.running_at for result in run.results] == [21, 5031]


def test_a_vm_is_powered_off_and_resumed_and_what_cannot_be_done_is_told(play):
    run = play(
        '{ id = "a", host = "h-1", resources.cpu = 1, shutdown = 3 }',
        'at = 1, do = "resume", vms = "a"',
        'at = 10, do = "poweroff", vms = "a"',
        'at = 20, do = "resume", vms = "a"',
        'at = 40, do = "decommission", hosts = "*"',
        'at = 50, do = "undrain", hosts = "h-2"',
    )
    assert story(run) == [("poweroff", "a", "h-1", 10, 13), ("resume", "a", "h-1", 20, 30)]
    early, occupied, gone = run.findings.refused
    assert (early.at, early.do) == (1, "resume")
    assert occupied.reason.startswith("h-1 still has a")
    assert gone.reason == "h-2 was decommissioned"


def test_a_replaced_vm_has_left_before_its_replacer_starts(play):
    vms = """{ id = "old", host = "h-1", resources.cpu = 1, migration = 7 },
             { id = "new", resources.cpu = 1, pin = "h-1", replaces = "old" }"""
    assert story(play(vms)) == [("migrate", "old", "h-2", 0, 7), ("deploy", "new", "h-1", 7, 17)]


@pytest.mark.parametrize(
    ("settings", "events", "start"),
    [
        ("", ['at = 7, do = "rebalance", clusters = "default"'], 7),
        ('limits.manual = ["default"]', ['at = 7, do = "rebalance", clusters = "*"'], 7),
        ('rebalancing = { mode = "automatic", interval = 5000 }', [], 5000),
    ],
)
def test_a_cluster_is_rebalanced_on_request_or_on_its_timer(play, settings, events, start):
    vms = '{ count = 2, host = "h-1", resources.cpu = 2 }'
    ((operation, _, host, *times),) = story(play(vms, *events, top=TWO_HOSTS + settings))
    assert (operation, host, times) == ("migrate", "h-2", [start, start + 2])


def test_a_cached_image_draws_a_vm_and_spares_it_the_download(play):
    top = 'hosts = [{ resources.cpu = 1 }, { resources.cpu = 1, images = ["os"] }]'
    run = play('{ resources.cpu = 1, image = "os", download = 99 }', top=top)
    assert story(run) == [("deploy", "vm-1", "host-2", 0, 10)]


def test_an_aborted_deploy_ends_at_once_and_an_abort_of_nothing_is_refused(scenario):
    text = """hosts = [{ resources.cpu = 1 }]
    vms = [{ id = "slow", resources.cpu = 1, boot = 100 }]
    events = [{ at = 30, do = "abort", vms = "slow" }, { at = 900, do = "abort", vms = "slow" }]"""
    run = simulate(scenario(text))
    assert (run.jobs[0].end, run.jobs[0].failed) == (30, True)
    assert [event.reason for event in run.findings.refused] == ["no action on slow is under way"]
