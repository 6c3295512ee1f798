"""Tenants in a scenario, and the independent check of their limits."""

import attrs
import pytest

from vmplan.simulation.controlled import controlled
from vmplan.simulation.figures import figures_of
from vmplan.simulation.fleet import SafetyViolation
from vmplan.simulation.run import simulate

HOST = 'limits.per_host = "unlimited"\nhosts = [{ resources = { cpu = 8, memory = 80 } }]\n'
TWO = """
applications = [{ id = "app", count = 2, user = "u", groups = ["f", "g"], queue = "ci.a" }]
vms = [
  { application = "app-1", resources.cpu = 2, lifetime = 90 },
  { application = "app-2", resources.cpu = 2, at = 1 },
]
"""
GANG = """
applications = [
  {{ id = "g", gang = {{ count = 2, resources.cpu = 4, timeout = 5000, hard = {} }} }},
]
vms = [
  {{ id = "old", host = "host-1", resources.cpu = 1, lifetime = {} }},
  {{ count = 2, application = "g", resources.cpu = 4, rate = {} }},
]
"""


def started(run):
    return [result.running_at for result in run.results]


@pytest.mark.parametrize(
    ("queue", "quota", "why"),
    [
        ('name = "ci", maximum.cpu = 3', "", "queue ci would pass its limit of cpu"),
        ('name = "root", maximum.cpu = 3', "", "queue root would pass"),
        ('name = "ci"', '{ user = "u", resources.cpu = 3 }', "user 'u' in root would pass"),
        ('name = "ci"', '{ user = "*", queue = "ci", applications = 1 }', "limit of applications"),
        ('name = "ci"', '{ group = "g", queue = "ci.a", resources.cpu = 3 }', "group 'g' in ci.a"),
        ('name = "ci"', '{ group = "*", resources.cpu = 3 }', "group '*' in root"),
    ],
)
def test_the_controller_keeps_a_limit_and_one_that_does_not_is_caught(scenario, queue, quota, why):
    case = scenario(f'{HOST}queues = [{{ name = "ci.a" }}, {{ {queue} }}]\nquotas = [{quota}]{TWO}')
    assert started(simulate(case)) == [10, 110]

    def careless(case, fleet):
        return controlled(attrs.evolve(case, queues=case.queues[:1], quotas=()), fleet)

    with pytest.raises(SafetyViolation) as error:
        simulate(case, careless)
    assert why in str(error.value)


def test_a_named_quota_replaces_the_one_for_everyone(scenario):
    quotas = """quotas = [
      { user = "*", resources.cpu = 1 }, { user = "u", resources.cpu = 4 },
      { group = "*", resources.cpu = 1 }, { group = "g", resources.cpu = 4 },
    ]"""
    run = simulate(scenario(f'{HOST}queues = [{{ name = "ci.a" }}]\n{quotas}{TWO}'))
    assert started(run) == [10, 11]


def test_an_application_that_has_finished_is_added_again_for_its_next_vm(scenario):
    text = """applications = [{ id = "a" }]
    vms = [{ application = "a", count = 3, rate = 0.02, resources.cpu = 1, lifetime = 10 },
           { application = "a", at = 900000, resources.cpu = 1 }]"""
    assert started(simulate(scenario(HOST + text))) == [10, 60, 110, 900010]


def test_a_gang_starts_whole_once_it_has_room(scenario):
    assert started(simulate(scenario(HOST + GANG.format("true", 700, 1)))) == [710, 710]


def test_a_soft_gang_starts_as_it_can_after_its_timeout(scenario):
    assert started(simulate(scenario(HOST + GANG.format("false", 1e9, 1)))) == [5010, None]


@pytest.mark.parametrize("rate", [1e-4, 2e-6], ids=["remembered", "forgotten"])
def test_the_vms_of_a_hard_gang_that_timed_out_say_so(scenario, rate):
    early, late = simulate(scenario(HOST + GANG.format("true", 1e9, rate))).results
    assert "application g is failed: its gang held room for" in early.reason
    assert late.reason == "application g had failed"


def test_a_preempted_vm_is_told_and_each_queues_share_follows(scenario):
    text = """
    queues = [{ name = "a" }, { name = "b", guarantee.cpu = 4, preempt = true }]
    applications = [{ id = "a", queue = "a" }, { id = "b", queue = "b" }]
    vms = [
      { application = "a", count = 2, host = "host-1", resources = { cpu = 4, memory = 10 } },
      { application = "b", at = 20, resources = { cpu = 1, memory = 60 }, lifetime = 30 },
    ]"""
    figures = figures_of(simulate(scenario(HOST + text)))
    ((_, *interruption),) = map(attrs.astuple, figures.interruptions)
    assert (interruption, figures.duration) == (["preempted", 50, 100, None], 100)
    a, b = figures.queues
    assert (a.preempted, b.preempted, b.wait.max) == (1, 0, 30)
    assert a.usage["cpu"] == [8] * 50 + [4] * 40 + [8] * 10
    assert a.share == [1] * 50 + [0.5] * 40 + [1] * 10
    assert b.share == [0] * 50 + [0.75] * 40 + [0] * 10


def test_a_run_outlasts_a_reservation_that_is_renewed_for_hours(scenario):
    case = scenario(
        """
        hosts = [{ resources = { cpu = 2000 } }]
        queues = [{ name = "q", maximum.cpu = 1000 }]
        applications = [{ id = "a", queue = "q" }]
        vms = [
          { application = "a", resources.cpu = 995 },
          { application = "a", resources.cpu = 50, at = 60 },
          { application = "a", resources.cpu = 1, at = 120 },
        ]
        """
    )
    assert started(simulate(case))[1:] == [None, pytest.approx(86_400, abs=600)]
