import attrs
import pytest

from tests.drivers.opennebula.controller.controlled import quick_oned
from tests.drivers.opennebula.controller.loopback_oned import Refusal
from tests.drivers.opennebula.controller.test_driver import DEPLOY, MIGRATE, driving, finish
from vmplan import VM, ActionFailed, Group, Outcome
from vmplan.drivers.opennebula.controller import disk_space

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    oned = quick_oned(tmp_path, monkeypatch)
    oned.datastores = {100: 10_000}
    return oned


async def deploys(oned, driver, disk=4000):
    """Whether a new VM, which comes in a new request, finds the space."""
    vm = oned.create(disk=disk)
    oned.schedule()
    try:
        return await finish(driver, attrs.evolve(DEPLOY, vm=str(vm.id))) is Outcome.DONE
    except ActionFailed:
        vm.state = "DONE"
        return False


async def test_deploys_count_across_requests_and_restarts_while_the_figure_lags(oned):
    async with driving(oned) as driver:
        assert [await deploys(oned, driver) for _ in range(3)] == [True, True, False]
    async with driving(oned) as driver:
        assert [await deploys(oned, driver, disk) for disk in (4000, 1000)] == [False, True]


async def test_a_deploy_that_the_figure_shows_is_not_counted_twice(oned):
    async with driving(oned) as driver:
        assert await deploys(oned, driver)
        oned.datastores[100] = 6000
        assert [await deploys(oned, driver) for _ in range(2)] == [True, False]


async def test_a_figure_that_was_monitored_anew_is_believed(oned):
    async with driving(oned) as driver:
        assert [await deploys(oned, driver, 6000) for _ in range(2)] == [True, False]
        oned.datastores[100] = 9900  # The disk is thin.
        assert await deploys(oned, driver, 6000)


async def test_a_figure_that_never_changes_is_believed_after_a_while(oned, monkeypatch):
    monkeypatch.setattr(disk_space, "SHARED_LAG", -1)
    async with driving(oned) as driver:
        assert [await deploys(oned, driver, 6000) for _ in range(2)] == [True, True]


async def test_a_refused_deploy_takes_no_space(oned):
    oned.refusals["vm.deploy"] = Refusal("election mode", 8192)
    async with driving(oned) as driver:
        assert not await deploys(oned, driver, 6000)
        oned.refusals.clear()
        assert await deploys(oned, driver, 6000)


async def test_a_damaged_file_of_charges_stops_nothing(oned, caplog):
    (oned.spool / "space").write_text('[{"vm": "x"}]')
    async with driving(oned) as driver:
        assert await deploys(oned, driver)
    assert "space is ignored" in caplog.text


async def test_migrations_count_against_their_targets_local_space(oned):
    oned.shared = False
    oned.create(on=0, disk=600_000)
    oned.create(on=0, disk=600_000)
    async with driving(oned) as driver:
        assert await finish(driver, MIGRATE) is Outcome.DONE
        with pytest.raises(ActionFailed, match=r"600,000 MB to spare \(host 1\)"):
            await driver.apply(attrs.evolve(MIGRATE, vm="1"))
        assert await finish(driver, attrs.evolve(MIGRATE, vm="1", host="2")) is Outcome.DONE


async def test_space_is_kept_for_an_affined_vm_that_has_yet_to_follow(oned):
    oned.shared, oned.policies = False, {"x": "AFFINED"}
    for role in "x", "x", "":
        oned.create(on=0, disk=400_000, role=role)
    group = Group.together("0 (affined to x)")
    first, follower = (
        attrs.evolve(MIGRATE, vm=vm, spec=VM(vm, {"cpu": 1}, groups=[group])) for vm in "01"
    )
    async with driving(oned) as driver:
        assert await finish(driver, first) is Outcome.DONE
        with pytest.raises(ActionFailed, match="400,000 MB to spare"):
            await driver.apply(attrs.evolve(MIGRATE, vm="2"))
        assert await finish(driver, follower) is Outcome.DONE
        with pytest.raises(ActionFailed, match="400,000 MB to spare"):
            await driver.apply(attrs.evolve(MIGRATE, vm="2"))
