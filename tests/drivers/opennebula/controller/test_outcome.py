import xmlrpc.client

import pytest

from tests.drivers.opennebula.controller.loopback_oned import RECORDED, recorded
from tests.drivers.opennebula.controller.loopback_vm import Machine
from vmplan import Action
from vmplan.drivers.opennebula.controller.outcome import Observation, judge
from vmplan.formats import xml

DEPLOY = Action.deploy("0", host="1")
MIGRATE = Action.migrate("0", source="0", host="1")
BACK = Action.migrate("0", source="1", host="0")
POWEROFF, RESUME = Action.poweroff("0", host="1"), Action.resume("0", host="1")
TERMINATE = Action.terminate("0", host="1")


def observed(state, *hosts, leaving=False, error=""):
    vm = Machine(0, state, user={"ERROR": error})
    for host in hosts:
        vm.arrive(host, 100)
    if not leaving:
        vm.close_history()
    return Observation(xml.document(vm.xml(whole=True), "VM"))


@pytest.mark.parametrize(
    ("action", "now", "outcome"),
    [
        (DEPLOY, observed("PENDING"), "absent"),
        (DEPLOY, observed("PENDING", 1), "absent"),
        (DEPLOY, observed("BOOT", 1), "running"),
        (DEPLOY, observed("RUNNING", 1), "done"),
        (DEPLOY, observed("POWEROFF", 1), "done"),
        (DEPLOY, observed("BOOT", 2), "failed"),
        (DEPLOY, observed("BOOT_FAILURE", 1), "failed"),
        (DEPLOY, observed("DONE", 1), "failed"),
        (DEPLOY, None, "failed"),
        (MIGRATE, observed("RUNNING", 0), "absent"),
        (MIGRATE, observed("RUNNING", 0, 1, leaving=True), "running"),
        (MIGRATE, observed("POWEROFF", 0, 1, leaving=True), "running"),
        (MIGRATE, observed("MIGRATE", 0, 1), "running"),
        (MIGRATE, observed("RUNNING", 0, 1), "done"),
        (MIGRATE, observed("RUNNING", 0, 2), "failed"),
        (MIGRATE, observed("UNDEPLOYED", 0), "failed"),
        (POWEROFF, observed("RUNNING", 1), "absent"),
        (POWEROFF, observed("SHUTDOWN_POWEROFF", 1), "running"),
        (POWEROFF, observed("POWEROFF", 1), "done"),
        (POWEROFF, observed("RUNNING", 2), "failed"),
        (RESUME, observed("POWEROFF", 1), "absent"),
        (RESUME, observed("BOOT_POWEROFF", 1), "running"),
        (RESUME, observed("RUNNING", 1), "done"),
        (TERMINATE, observed("BOOT_FAILURE", 1), "absent"),
        (TERMINATE, observed("EPILOG", 1), "running"),
        (TERMINATE, observed("DONE", 1), "done"),
        (TERMINATE, None, "done"),
    ],
)
def test_state_and_history_decide(action, now, outcome):
    assert judge(action, now)[0] == outcome


def test_an_earlier_failure_is_not_taken_for_this_migrations():
    before = observed("RUNNING", 0, 1, 0, error="old")
    assert judge(MIGRATE, before, before)[0] == "absent"
    assert judge(MIGRATE, observed("RUNNING", 0, 1, 0, 1, 0, error="old"), before) == (
        "failed",
        "it is back on host 0: oned gives no error; see the VM's log",
        "host",
    )


@pytest.mark.parametrize(
    ("now", "blame"),
    [
        (observed("BOOT_FAILURE", 1), "host"),
        (observed("BOOT_FAILURE", 2), "vm"),
        (observed("RUNNING", 2), "vm"),
        (None, "vm"),
    ],
)
def test_a_host_is_blamed_only_for_a_vm_that_failed_on_it(now, blame):
    assert judge(DEPLOY, now).blame == blame


@recorded
@pytest.mark.parametrize(
    ("action", "before", "now", "outcome", "why"),
    [
        (Action.deploy("0", host="0"), 2, 2, "absent", ""),
        (Action.deploy("0", host="0"), 2, 4, "running", ""),
        (Action.deploy("0", host="0"), 2, 5, "running", ""),
        (Action.deploy("0", host="0"), 2, 6, "done", ""),
        (DEPLOY, 2, 7, "failed", "BOOT_FAILURE on host 1, for `onevm recover`: Fri"),
        (DEPLOY, 2, 8, "failed", "PROLOG_FAILURE"),
        (MIGRATE, 6, 36, "running", ""),
        (MIGRATE, 6, 38, "done", ""),
        (BACK, 38, 41, "failed", "it is back on host 1"),
        (BACK, 41, 44, "done", ""),
        (Action.poweroff("0", host="0"), 44, 46, "done", ""),
        (TERMINATE, 2, 52, "done", ""),
    ],
)
def test_the_recorded_vms_are_judged_rightly(action, before, now, outcome, why):
    def read(number):
        (path,) = RECORDED.glob(f"{number:02}-*.response.xml")
        return Observation(xml.document(xmlrpc.client.loads(path.read_bytes())[0][0][1], "VM"))

    found = judge(action, read(now), read(before))
    assert found[0] == outcome
    assert found[1].startswith(why)
