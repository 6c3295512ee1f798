"""Each test plants a bug in the production code, and some seed must fail for the fitting reason."""

import re

import attrs
import pytest

from tests.faults import known_seeds, liveness
from tests.faults.cloud import OWN_OPERATION, Cloud
from tests.faults.run import run_seed
from tests.faults.workload import Workload
from vmplan import Operation


@pytest.fixture
def caught(request):
    """Search for a run whose failure matches a pattern."""

    def search(reason):
        for run in map(run_seed, known_seeds.to_try(request.node.name, 500)):
            if re.search(reason, run.failure or ""):
                known_seeds.record(request.node.name, [run.seed])
                return run
        return None

    return search


@pytest.fixture
def caught_only_with(caught, monkeypatch):
    """As `caught`, where a test sets a scene of its own: the seed must pass without the bug."""

    def search(bug, reason):
        with monkeypatch.context() as planted:
            planted.setattr(*bug)
            run = caught(reason)
        if run:
            mended = run_seed(run.seed)
            assert mended.failure is None, str(mended)
        return run

    return search


@pytest.fixture(autouse=True)
def uncrowded(monkeypatch):
    """A crowded seed takes several times as long, and few bugs need one, or cells and devices."""
    monkeypatch.setattr("tests.faults.cloud._CROWDED_CHANCE", 0)
    monkeypatch.setattr("tests.faults.cloud._HARDWARE_CHANCE", 0)


@pytest.fixture
def after(monkeypatch):
    """Have `extra(self, result, *arguments)` run after each call of a method."""

    def plant(kind, name, extra):
        method = getattr(kind, name)

        def planted(self, *arguments, **options):
            extra(self, result := method(self, *arguments, **options), *arguments)
            return result

        monkeypatch.setattr(kind, name, planted)

    return plant


@pytest.fixture
def focus(after, monkeypatch):
    """Inject only some faults, and often, and have users do only what the bug needs to show."""

    def choose(*faults, work="request", poll_every=2, calls=""):
        def steer(workload, _, world):
            actors = workload.users, workload.hosts, workload.plans, world, world.observer
            workload.activities = [
                next(getattr(actor, name) for actor in actors if hasattr(actor, name))
                for name in work.split()
            ]
            workload.warms_up, workload.poll_every = bool(calls), poll_every
            world.injector.chances = dict.fromkeys(faults, 0.5)
            world.calls.kinds = [getattr(world.calls, kind) for kind in calls.split()]

        after(Workload, "__init__", steer)
        # Sitting out a bug that never settles is most of what these tests cost.
        monkeypatch.setattr(liveness, "SETTLE_TIMEOUT", 200)

    return choose


@pytest.fixture
def able(after):
    """A driver that can prefetch and abort, and hosts with room for two images."""

    def equip(cloud, *_):
        cloud.operations, cloud.can_abort = {*Operation, OWN_OPERATION}, True
        cloud.hosts = {name: attrs.evolve(h, max_images=2) for name, h in cloud.hosts.items()}

    after(Cloud, "__init__", equip)


@pytest.fixture
def plain_vms(after, monkeypatch):
    """VMs with no rule, no end and no application, in one cluster."""

    def simplify(cloud, *_):
        cloud._rule_chance = cloud._ending_chance = 0
        cloud.hosts = {n: attrs.evolve(h, cluster="default") for n, h in cloud.hosts.items()}

    after(Cloud, "__init__", simplify)
    monkeypatch.setattr(Cloud, "_draw_tenants", lambda cloud: None)
