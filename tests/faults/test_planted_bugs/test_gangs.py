"""Bugs in gangs, rings and reservations."""

import pytest

from tests.faults.cloud import Cloud
from vmplan import Application, Gang, Host, Queue
from vmplan.planners import proposal
from vmplan.planners.placement import placer
from vmplan.planners.tenancy import gangs
from vmplan.planners.tenancy.limits import LimitReservations
from vmplan.planners.tenancy.scheduler import TenantScheduler
from vmplan.planners.tenancy.victims import VictimSelector


@pytest.fixture
def rival_gangs(after, monkeypatch, focus, able):
    """Two hard gangs fill the hosts, and later ones preempt them for a while."""

    def application(cloud):
        name, late = f"app{len(cloud.applications)}", len(cloud.applications) > 1
        gang = Gang(count=2, resources=size, timeout=20, hard=True)
        cloud.applications[name] = Application(name, queue="prod" if late else "batch", gang=gang)
        fields = {"priority": 5, "ttl": 2} if late else {}
        vms = [cloud.vm(resources=size, application=name, **fields) for _ in range(2)]
        return cloud.applications[name], vms

    def furnish(cloud, *_):
        cloud.hosts = {name: Host(name, {"cpu": 4, "memory": 8192}) for name in ("h0", "h1")}
        cloud.queues = [
            Queue("batch"),
            Queue("prod", guarantee={"cpu": 8}, preempt=True, preempt_after=1),
        ]
        cloud._rule_chance = cloud._ending_chance = cloud._image_chance = 0

    size = {"cpu": 2, "memory": 1024}
    after(Cloud, "__init__", furnish)
    monkeypatch.setattr(Cloud, "application", application)
    monkeypatch.setattr("tests.faults.workload._STEP_COUNTS", [2])
    focus(poll_every=0)


def test_a_hard_gang_that_starts_one_member_at_a_time_is_caught(caught, monkeypatch, rival_gangs):
    monkeypatch.setattr(gangs, "deploy_gang", lambda members: proposal.deploy_gang(members[:1]))
    assert caught("gang .* starts .* without")


def test_a_ring_that_starts_in_part_is_caught(caught, monkeypatch, rival_gangs):
    def application(cloud):
        name = f"app{len(cloud.applications)}"
        cloud.applications[name] = Application(name, queue="batch")
        return cloud.applications[name], cloud._ring({"application": name})

    def first_only(members):
        return proposal.deploy_together([next(members)])

    monkeypatch.setattr(Cloud, "application", application)
    monkeypatch.setattr(placer, "deploy_together", first_only)
    monkeypatch.setattr("vmplan.state.apply._with_whole_rings", lambda state, actions, _: actions)
    assert caught("starts without the rest of its ring")


def test_preempting_a_part_of_a_gang_is_caught(caught, monkeypatch, rival_gangs):
    monkeypatch.setattr(VictimSelector, "unit", lambda _, victim: [victim])
    assert caught("to a preemption that spares")


def test_a_regrouped_gang_that_never_starts_is_caught(caught, monkeypatch, rival_gangs):
    def unless_regrouped(self, app, waiting):
        return () if app.regrouped else place(self, app, waiting)

    place = gangs.GangPlacer.place
    monkeypatch.setattr(gangs.GangPlacer, "place", unless_regrouped)
    assert caught("could go to .* starts again as a whole")


def test_a_reservation_under_a_limit_that_keeps_its_holder_out_is_caught(
    caught, after, monkeypatch, focus, able
):
    def limit(cloud, *_):
        cloud.queues = [Queue(name, maximum={"cpu": 4}) for name in ("prod", "batch")]

    def with_its_own(scheduler, app, record):
        return over_limit(scheduler, app, record) or bool(record.reserved_limit)

    over_limit = TenantScheduler._over_limit
    after(Cloud, "__init__", limit)
    monkeypatch.setattr(TenantScheduler, "_over_limit", with_its_own)
    monkeypatch.setattr(LimitReservations, "_keep", lambda _, own, full: (own.limit, own.expiry))
    focus(work="request release release", poll_every=0)
    assert caught("could go to h")
