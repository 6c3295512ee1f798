import pytest

from tests.drivers.opennebula.controller.controlled import (
    controlling,
    polls,
    quick_oned,
    runs,
    until,
)
from tests.drivers.opennebula.controller.loopback_vm import PINNED
from tests.drivers.opennebula.controller.test_driver import driving, finish
from vmplan import VM, Action, ActionFailed, Outcome, Reason

pytestmark = pytest.mark.real_time


@pytest.fixture
def oned(tmp_path, monkeypatch):
    return quick_oned(tmp_path, monkeypatch)


def resize(**size):
    return Action("resize", "0", "0", id=1, spec=VM("0", {"cpu": 2, "memory": 2048} | size))


async def test_a_resize_is_not_done_while_oned_may_take_it_back(oned):
    vm = oned.create(on=0, held=True, broken=True)
    async with driving(oned) as first, driving(oned) as restarted:
        assert await first.apply(resize()) is Outcome.RUNNING
        assert (vm.cpu, await restarted.probe(resize())) == (2, Outcome.RUNNING)
        vm.held = False
        await first.probe(resize())
        with pytest.raises(ActionFailed, match="took the new size back: RESIZE: cannot set"):
            await first.probe(resize())
        assert await restarted.probe(resize()) is Outcome.ABSENT


@pytest.mark.parametrize(
    ("facts", "size", "why"),
    [
        ({}, {"cpu": 0.125}, "hundredths of a core, not 0.125"),
        ({}, {"memory": 1.5}, "whole MiB, not 1.5"),
        ({}, {"gpu": 1}, "its cpu and its memory"),
        ({}, {"cpu": 9}, "Not enough CPU"),
        ({"template": PINNED}, {"cpu": 1.5}, "whole cores for a pinned VM"),
        ({"template": PINNED}, {}, "Cannot resize a pinned VM"),
    ],
)
async def test_a_size_that_oned_cannot_give_changes_nothing(oned, facts, size, why):
    vm = oned.create(on=0, **facts)
    async with driving(oned) as driver:
        with pytest.raises(ActionFailed, match=why):
            await driver.apply(resize(**size))
    assert (vm.cpu, vm.memory) == (1, 1024)


async def test_a_pinned_vm_that_is_off_gets_its_cpu_as_vcpus(oned):
    vm = oned.create(on=0, state="POWEROFF", template=PINNED)
    async with driving(oned) as driver:
        assert await finish(driver, resize()) is Outcome.DONE
    assert (vm.cpu, vm.memory) == (2, 2048)


async def test_a_controller_moves_a_vm_to_resize_it_and_refuses_what_oned_cannot_do(oned):
    vm, other = oned.create(on=0), oned.create(on=0, cpu=6)
    pending = oned.create(cpu=99)
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm, other) and controller.vm(str(pending.id)))
        for receipt in await controller.reboot(["0"]), await controller.resize("2", {"cpu": 1}):
            assert [refusal.reason for refusal in receipt.refused] == [Reason.UNSUPPORTED]
        ended = await controller.wait(await controller.resize("0", {"cpu": 4.29}))
        assert [each.state for each in ended] == ["done", "done"]
        await polls(oned)
        assert (vm.cpu, vm.host != 0) == (4.29, True)
        assert controller.host(str(vm.host)).allocated == {"cpu": 4.29, "memory": 1024}
        assert not controller.status().alerts
