"""One record of a seeded inventory is corrupted. It is set aside, and holds up no other."""

import asyncio
from collections import Counter
from random import Random

import attrs
import pytest

from tests.runtime.small_cloud import cloud
from vmplan import VM, Application, Group, Host
from vmplan.cluster.host_registry import MAX_RESOURCE_NAMES
from vmplan.testing import FakeDriver

SEEDS = 6
WEB = Group.apart("web", limit=4)


class Inventory:
    """A true one, of hosts and VMs that the controller knows already and of some that are new."""

    def __init__(self, dice):
        self.dice = dice
        names = [f"h{n}" for n in range(dice.randint(3, 6))]
        self.hosts = [Host(name, {"memory": dice.choice((64, 96))}) for name in names]
        self.known_hosts = self.hosts[: dice.randint(2, len(names) - 1)]
        self.running, self.off = ({name: [] for name in names} for _ in range(2))
        self.known = {host.id: [] for host in self.known_hosts}
        # Wherever a third member of the group comes, these two are the majority against it.
        vms = [VM("web0", {"memory": 1}, groups=[WEB]), VM("web1", {"memory": 1}, groups=[WEB])]
        vms += [VM("successor", {"memory": 1}, replaces=["odd"])]
        vms += [self.vm(f"vm{n}") for n in range(dice.randint(2, 8))]
        self.homes = {vm.id: dice.choice(names) for vm in vms} | {"successor": "h0"}
        for vm in vms:
            home = self.homes[vm.id]
            dice.choice((self.running, self.running, self.off))[home].append(vm)
            if vm.id == "successor" or (home in self.known and dice.random() < 0.4):
                self.known[home].append(vm)
        self.odd_vms, self.odd_hosts = set(), set()
        self.strays = {}
        """The host on which what is set aside still takes room, with how much."""

    def vm(self, name, **options):
        options.setdefault("application", self.dice.choice((None, "live")))
        return VM(name, {"memory": self.dice.randint(1, 4)}, **options)

    def insert(self, items, item):
        items.insert(self.dice.randint(0, len(items)), item)

    def add_odd_vm(self, **options):
        host, odd = self.dice.choice(self.hosts).id, self.vm("odd", **options)
        self.insert(self.dice.choice((self.running, self.off))[host], odd)
        self.odd_vms, self.strays = {"odd"}, {host: odd.resources["memory"]}

    def take_out(self, name):
        lists = *self.running.values(), *self.off.values()
        ((vms, vm),) = ((vms, vm) for vms in lists for vm in vms if vm.id == name)
        vms.remove(vm)
        return vm

    def is_known(self, name):
        return any(vm.id == name for vms in self.known.values() for vm in vms)


def unknown_application(inventory):
    inventory.add_odd_vm(application="nobody")


def finished_application(inventory):
    inventory.add_odd_vm(application="finished")


def unknown_task_group(inventory):
    inventory.add_odd_vm(application="live", task_group="typo")


def group_with_another_limit(inventory):
    inventory.add_odd_vm(groups=[Group.apart("web", limit=1)])


def group_of_the_opposite_kind(inventory):
    inventory.add_odd_vm(groups=[Group.together("web")])


def cycle_of_replacements(inventory):
    inventory.add_odd_vm(replaces=["successor"])


def vm_on_an_unknown_host(inventory):
    name = inventory.dice.choice([vm for vm in inventory.homes if vm.startswith("vm")])
    inventory.running["typo"] = [inventory.take_out(name)]
    inventory.odd_vms = {name}
    if not inventory.is_known(name):
        del inventory.homes[name]


def vm_on_two_hosts(inventory):
    name, home = inventory.dice.choice(list(inventory.homes.items()))
    inventory.insert(inventory.running[home], vm := inventory.take_out(name))
    other = inventory.dice.choice([host.id for host in inventory.hosts if host.id != home])
    inventory.insert(inventory.off[other], vm)
    inventory.odd_vms, inventory.strays = {name}, {other: vm.resources["memory"]}


def known_host_given_twice(inventory):
    name = inventory.dice.choice(inventory.known_hosts).id
    inventory.insert(inventory.hosts, Host(name, {"memory": 1000}))
    inventory.odd_hosts = {name}


def new_host_given_twice(inventory):
    for size in 8, 16:
        inventory.insert(inventory.hosts, Host("odd", {"memory": size}))
    inventory.odd_hosts = {"odd"}


def host_with_too_many_resources(inventory):
    """Taken first, it would use up the limit on names, and leave none for another host's GPU."""
    last = inventory.hosts[-1]
    inventory.hosts[-1] = attrs.evolve(last, resources={**last.resources, "gpu": 1})
    names = [f"r{n}" for n in range(MAX_RESOURCE_NAMES - 1)]
    wide = [Host(f"wide{n}", dict.fromkeys(names[n::5], 1)) for n in range(5)]
    inventory.known_hosts += wide[1:]
    inventory.hosts += wide[1:]
    inventory.insert(inventory.hosts, wide[0])
    inventory.odd_hosts = {"wide0"}


@pytest.mark.parametrize(
    "corrupt",
    [
        unknown_application,
        finished_application,
        unknown_task_group,
        group_with_another_limit,
        group_of_the_opposite_kind,
        cycle_of_replacements,
        vm_on_an_unknown_host,
        vm_on_two_hosts,
        known_host_given_twice,
        new_host_given_twice,
        host_with_too_many_resources,
    ],
)
async def test_one_bad_record_is_set_aside_and_every_other_vm_is_still_placed(corrupt):
    for seed in range(SEEDS):
        inventory = Inventory(Random(f"{corrupt.__name__} {seed}"))
        corrupt(inventory)
        try:
            await check(inventory)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise


async def check(inventory):
    # Without a timer, the minutes that pass cost nothing.
    async with cloud(driver := FakeDriver(), tick=None) as c:
        await prepare(c, inventory)
        waiting = [inventory.vm(f"new{n}") for n in range(inventory.dice.randint(1, 5))]
        # They can go only to a host that this inventory brings.
        new_hosts = sorted({h.id for h in inventory.hosts} - {h.id for h in inventory.known_hosts})
        await c.request(attrs.evolve(vm, hosts=new_hosts) for vm in waiting)
        shown = {"running": inventory.running, "off": inventory.off, "age": 0}
        synced = await c.sync(inventory.hosts, **shown)

        assert synced.set_aside.keys() == inventory.odd_vms
        assert synced.hosts_set_aside.keys() == inventory.odd_hosts
        (why,) = *synced.set_aside.values(), *synced.hosts_set_aside.values()
        (alert,) = c.status().alerts.values()
        assert why in alert
        assert sorted(synced.hosts_added) == [h for h in new_hosts if h not in inventory.odd_hosts]
        assert {*synced.added} == {vm for vm in inventory.homes if not inventory.is_known(vm)}
        assert synced.forgotten == []

        await c.idle()
        assert sorted(action.vm for action in driver.sent) == [vm.id for vm in waiting]
        homes = inventory.homes | {action.vm: action.host for action in driver.sent}
        assert {vm: c.explain(vm).host for vm in c.vms()} == homes
        stopped = {
            vm.id for at, vms in inventory.off.items() for vm in vms if homes.get(vm.id) == at
        }
        assert {vm for vm in homes if c.explain(vm).state != "running"} == stopped
        taken = Counter(inventory.strays)
        for vm, home in homes.items():
            taken[home] += c.vm(vm).resources["memory"]
        for host in inventory.hosts:
            if host.id in inventory.running and host.resources["memory"] < 1000:
                assert c.host(host.id).free["memory"] == host.resources["memory"] - taken[host.id]


async def prepare(c, inventory):
    await c.add_hosts(inventory.known_hosts)
    await c.add_application(Application("finished", user="ann"))
    await c.request([VM("last", {"memory": 1000}, application="finished")])
    await c.release(["last"])
    await asyncio.sleep(60)
    await c.tick()
    await c.add_application(Application("live", user="ann"))
    for host, vms in inventory.known.items():
        await c.adopt(vms, host=host)
    await asyncio.sleep(1)
