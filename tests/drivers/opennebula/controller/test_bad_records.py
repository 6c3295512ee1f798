"""One bad record holds up no other VM, and no VM is forgotten for it.

For more seeds of the property test, set `VMPLAN_SEEDS` to their number.
"""

import os
import random
import re

import pytest

from tests.drivers.opennebula.controller.controlled import (
    alerts,
    controlling,
    polls,
    quick_oned,
    runs,
    until,
)
from vmplan import Conflict
from vmplan.drivers.opennebula.controller import rpc

pytestmark = pytest.mark.real_time

KINDS = ["VM", "HOST", "DATASTORE", "VNET", "VM_GROUP", "VM", "HOST", "VM"]
SEEDS = range(int(os.environ.get("VMPLAN_SEEDS", len(KINDS))))
NONSENSE = ["many", "-1.5e400", "9" * 40, "nan", "0x10", "\u0663", "<A>1</A>", "&", "<", "\x01"]
INTRUDERS = ["<TEAM:OWNER/>", "<PRICE_\u20ac>1</PRICE_\u20ac>", "<A>" * 40 + "</A>" * 40, "<OPEN>"]


@pytest.fixture
def oned(tmp_path, monkeypatch):
    return quick_oned(tmp_path, monkeypatch)


def replacing(old, new):
    return lambda text: re.sub(old, new, text, count=1)


def corruption(rng):
    """A change to one place of a record's XML, which is the same each time that it is served."""
    where, how = rng.random(), rng.random()
    nonsense, intruder = rng.choice(NONSENSE), rng.choice(INTRUDERS)
    names = []

    def corrupt(text):
        leaves = re.findall(r"<(\w+)>[^<]*</\1>", text)
        names[:] = names or [leaves[int(where * len(leaves))]]
        leaf = rf"<{names[0]}>[^<]*</{names[0]}>"
        if how < 0.7:
            return re.sub(leaf, lambda _: f"<{names[0]}>{nonsense}</{names[0]}>", text, count=1)
        return re.sub(leaf, lambda found: intruder + found[0], text, count=1)

    return corrupt


@pytest.mark.parametrize("seed", SEEDS)
async def test_one_corrupt_record_holds_up_no_other_vm_and_forgets_none(oned, seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    oned.hosts = dict.fromkeys(range(4), 2)
    oned.datastores, oned.leases = {100: 10**6, 101: 10**6}, {4: 50, 5: 50}
    oned.policies = {"db": "ANTI_AFFINED"}
    old = [oned.create(on=n % 4, role="db" * (n == 0), disk=10) for n in range(5)]
    old.append(oned.create(on=1, state="POWEROFF"))

    def arrive():
        new = [oned.create(role="db"), oned.create(nics=1, disk=10), oned.create()]
        ids = {"VM": oned.vms, "HOST": oned.hosts, "DATASTORE": oned.datastores}
        ids |= {"VNET": oned.leases, "VM_GROUP": [0]}
        number = rng.choice(list(ids[kind]))
        oned.spoiled[kind, number] = corruption(rng)
        oned.schedule()
        spoilt = [oned.vms[number]] if kind == "VM" else new[:1] if kind == "VM_GROUP" else []
        return new, [vm for vm in new if vm not in spoilt]

    # The record is bad from the first look on, or goes bad once the controller knows the cloud.
    if not (known := rng.random() < 0.5):
        new, others = arrive()
    async with controlling(oned) as controller:
        if known:
            await until(lambda: len(controller.vms()) == len(old))
            new, others = arrive()
        await until(lambda: runs(controller, *others))
        await polls(oned)
        books = {int(usage.host.id): usage for usage in controller.hosts()}
        # A host that has never shown its ID is unknown, and so takes no VMs.
        for vm in (vm for vm in old if known or vm.role or vm.host in books):
            host = books[vm.host]
            blocks = not known and {str(vm.id), "unlisted"} & host.unmanaged.keys()
            assert str(vm.id) in host.vms or blocks, vm.id
        assert new[0].host != 0
        assert oned.sent("vm.migrate") == []
        oned.spoiled.clear()
        new.append(oned.create())
        oned.schedule()
        await until(lambda: runs(controller, *new, *old[:-1]) and not controller.status().alerts)
        await controller.idle()
        used = [100 * (8 - usage.free["cpu"]) for usage in controller.hosts()]
        assert used == [oned._usage(host) for host in oned.hosts]


async def test_a_vm_that_cannot_be_seen_or_read_keeps_its_room_and_blocks_a_drain(oned):
    oned.hidden = {oned.create(on=0, cpu=3).id}
    oned.spoiled["VM", oned.create(on=0, cpu=2).id] = replacing("<CPU>2", "<CPU>two")
    new = oned.create(user={"SCHED_RANK": "((", "USER_PRIORITY": "nan"})
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, new))
        assert controller.host("0").free["cpu"] == 3
        await until(lambda: "does not show it to this account" in alerts(controller))
        await controller.drain("0")
        status = controller.drain_status("0")
        assert (status.progress, [blocker.vm for blocker in status.blockers]) == (
            "blocked",
            ["0", "1"],
        )
        assert "CPU must be a number" in status.blockers[1].reason


async def test_a_known_vm_that_turns_unreadable_is_counted_once_and_is_not_moved(oned):
    vm = oned.create(on=0, cpu=3)
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, vm))
        oned.spoiled["VM", 0] = replacing("<STATE>3", "<STATE>on")
        await until(lambda: "VM 0: STATE must be" in alerts(controller))
        assert (controller.host("0").vms, controller.host("0").free["cpu"]) == (["0"], 5)
        await controller.drain("0")
        assert "STATE must be" in controller.drain_status("0").blockers[0].reason
        vm.state = "DONE"
        await until(lambda: controller.vms() == [] and not controller.status().alerts)


async def test_a_vm_that_makes_its_page_too_large_spoils_no_other(oned, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_ANSWER", 2**16)
    vms = [oned.create(on=0) for _ in range(5)]
    vms.pop(3).user["NOTES"] = "x" * 2**16
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, *vms) and "larger than" in alerts(controller))
        assert controller.host("0").free["cpu"] == 3


async def test_a_description_that_the_controller_refuses_holds_up_no_other(oned):
    resized = oned.create(on=0)
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, resized))

        async def refuse(vms):
            raise Conflict(f"VM {vms[0].id} cannot change its size")

        controller.update = refuse
        resized.cpu = 2
        oned.create()
        oned.schedule()
        await until(lambda: controller.vm("1") and "cannot change its size" in alerts(controller))


async def test_an_unreadable_host_takes_no_vms_and_its_own_can_leave(oned):
    oned.spoiled["HOST", 0] = replacing("<MAX_CPU>", "<MAX_CPU>about ")
    resident, new = oned.create(on=0), oned.create(allowed=[0, 1])
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, resident, new))
        await until(lambda: "host 0 is set aside: MAX_CPU must be" in alerts(controller))
        await controller.drain("0")
        await until(lambda: controller.drain_status("0").progress == "done")
    assert (new.host, resident.host != 0) == (1, True)


async def test_a_host_whose_list_of_vms_cannot_be_read_is_not_called_drained(oned):
    oned.spoiled["HOST", 0] = replacing("<VMS><ID>0", "<VMS><ID>first")
    oned.create(on=0)
    async with controlling(oned) as controller:
        await until(controller.hosts)
        await controller.drain("0")
        assert controller.drain_status("0").progress == "blocked"
        oned.spoiled.clear()
        await until(lambda: controller.drain_status("0").progress == "done")
    assert oned.vms[0].host != 0


async def test_a_group_with_an_unreadable_rule_holds_its_own_vms_and_tells_their_owner(oned):
    oned.policies = {"db": "ANTI-AFFINED"}
    member, other = oned.create(role="db"), oned.create()
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: runs(controller, other) and (oned.spool / "messages").exists())
        oned.schedule()
        assert "POLICY must be" in member.user["SCHED_MESSAGE"]
        assert "POLICY must be" in controller.explain("0").summary
        oned.policies = {"db": "ANTI_AFFINED"}
        oned.schedule()
        await until(lambda: runs(controller, member))


async def test_a_broken_role_raises_an_alert_and_moves_nothing_though_all_its_vms_run(oned):
    oned.policies = {"db": "ANTI_AFFINED"}
    oned.create(on=0, role="db")
    oned.spoiled["VM_GROUP", 0] = replacing("<VMS>", "<HOST_AFFINED>1 0</HOST_AFFINED><VMS>")
    async with controlling(oned) as controller:
        await until(lambda: "in role 'db' of VM group 0, HOST_AFFINED must" in alerts(controller))
        assert "HOST_AFFINED" in controller.facts("0").immovable
        oned.spoiled.clear()
        await until(lambda: not controller.status().alerts)


async def test_a_pending_vm_that_cannot_be_read_is_explained_and_never_sent(oned):
    vm = oned.create(cpu="1,5")
    oned.schedule()
    async with controlling(oned) as controller:
        await until(lambda: controller.vm("0"))
        await until(lambda: "CPU must be a number" in controller.explain("0").summary)
        vm.cpu = 2
        oned.schedule()
        await until(lambda: runs(controller, vm))
        assert controller.host(str(vm.host)).free["cpu"] == 6
        assert await controller.history(state="error") == []
