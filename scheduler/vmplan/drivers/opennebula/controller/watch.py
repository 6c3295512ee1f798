"""The controller's hosts and VMs, kept in step with oned's.

oned is the record: a VM waits here only while it is pending there with a list of hosts. A whole
look reads each host and the VMs on it. Between two of those, a new request from oned costs only a
look at the VMs that it names.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

import anyio
import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.controller import alerts, survey
from vmplan.drivers.opennebula.controller.describe import Cloud
from vmplan.drivers.opennebula.controller.inventory import Inventory, numbers, vms_listed
from vmplan.drivers.opennebula.controller.messages import MOST_TOLD, Messages, why_it_waits
from vmplan.drivers.opennebula.controller.offers import Offers
from vmplan.drivers.opennebula.controller.rpc import NoAnswer, NotServed, Refused
from vmplan.drivers.opennebula.controller.sender import Sender
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import PENDING, Datastore, read_host
from vmplan.drivers.opennebula.model.vm_groups import (
    NO_GROUP,
    Membership,
    blocked_by_groups,
    broken_roles,
    memberships,
    read_group,
)
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

_GLANCE = 0.1
"""How often the spool is looked at."""
_RETRY = 2.0
_NO_FACTS = Facts()


class Watch:
    def __init__(self, sender: Sender, controller: Controller, interval: float) -> None:
        self._sender, self._controller, self._interval = sender, controller, interval
        self._messages = Messages(sender.oned, sender.spool)
        self._hosts = RecordPool("host", read_host)
        self._groups = RecordPool("VM group", read_group)
        self._datastores: dict[int, Datastore] = {}
        """Read only while a host that has VMs is down."""
        self._members: dict[int, Membership] = {}
        self._troubles: dict[int, str] = {}
        self._alerts: dict[str, str] = {}

    async def run(self) -> None:
        sender, due = self._sender, -math.inf
        offers, news, well = await sender.offers(), sender.news, False
        while True:
            began, latest = anyio.current_time(), await sender.offers()
            strange = latest is not offers and self._outdated_by(latest)
            whole = began >= due or (well and (strange or sender.news != news))
            if whole or (well and latest is not offers):
                offers, news = latest, sender.news
                well = await self._try_look(offers, whole=whole)
                if whole or not well:
                    due = anyio.current_time() + min(self._interval, math.inf if well else _RETRY)
            await self._alert("spool", sender.spool.fault)
            sender.charges.save()
            # However large the cloud, oned spends at most half of its time on our looks.
            await anyio.sleep(max(_GLANCE, (anyio.current_time() - began) * well))

    def _outdated_by(self, offers: Offers) -> bool:
        """Whether a request calls for a whole look.

        It does if it has a host that is new, a pending VM that had a host, or an affined VM that
        someone else has flagged, whose companions may be missing from its lists.
        """
        request = offers.request
        pending = {vm.id for vm in request.vms.values() if vm.state == PENDING}
        recreated = any(not host.vms.isdisjoint(pending) for host in self._hosts.values())
        flagged = {vm.id for vm in request.vms.values() if vm.resched} - self._sender.flags.ours
        tied = any(offers.members.get(vm, NO_GROUP).together for vm in flagged)
        return recreated or tied or not request.hosts.keys() <= self._hosts.keys()

    async def _try_look(self, offers: Offers, *, whole: bool) -> bool:
        try:
            await self._look(offers, whole=whole)
        except (NotServed, NoAnswer, Refused, InputError) as error:
            # With no host open nothing is sent, so an outage costs no VM one of its attempts.
            hosts = (usage.host.id for usage in self._controller.hosts())
            await self._controller.sync(
                [], unreachable=dict.fromkeys(hosts, "oned cannot be asked")
            )
            await self._alert("oned", str(error))
            return False
        await self._alert("oned", "")
        return True

    async def _look(self, offers: Offers, *, whole: bool) -> None:
        began, sender, request = anyio.current_time(), self._sender, offers.request
        listed = request.candidates.keys() | request.candidates.unreadable.keys()
        wanted, misled = set(listed), set(sender.lessons.misled)
        if whole:
            self._hosts = await survey.read_hosts(sender.oned)
            self._groups = await survey.read_groups(sender.oned)
            self._members = memberships(self._groups.values())
            down = any(host.down and host.vms for host in self._hosts.values())
            self._datastores = await survey.read_datastores(sender.oned) if down else {}
            wanted.update(*vms_listed(self._hosts).values())
        present = set(wanted)
        if whole:  # These may be on a host whose list cannot be read, or has lost them.
            wanted.update(numbers(self._controller.vms()), self._members, sender.flags.ours)
        found = await survey.read_vms(sender.oned, wanted)
        cloud = await self._describe(found, offers, began)
        if whole:
            busy = sender.busy_since(began)
            inventory = Inventory(
                self._controller, self._hosts, cloud, lambda vm: vm in busy or self._acts(vm)
            )
            await inventory.sync(lambda: anyio.current_time() - began)
        refused = await self._hand_over(cloud, began)
        await self._record_facts(cloud, [*cloud.waiting, *(() if whole else cloud.residents)])
        if any(self._controller.vm(str(vm)) not in (None, v) for vm, v in cloud.waiting.items()):
            refused = await self._hand_over(cloud, began)  # See `_until_barred`.
        if whole and (misled := misled - cloud.held_back):
            sender.lessons.misled -= misled
            await self._controller.retry(map(str, misled))
        troubles = {vm: why for vm, why in cloud.unreadable.items() if vm in present}
        troubles |= cloud.troubles | refused
        await self._report(offers, troubles, whole=whole)
        if whole:
            await self._alert("UNKNOWN VMs", alerts.silent_vms(cloud.seen.values()))
            retired = numbers(self._controller.decommissioned())
            await self._alert("hosts", alerts.healthy_again(self._hosts, retired))
            self._tell(cloud, {vm: why for vm, why in troubles.items() if vm in listed})
            await self._tidy(found, began)

    async def _describe(self, found: survey.Sightings, offers: Offers, began: float) -> Cloud:
        sender = self._sender
        held = blocked_by_groups(self._groups, (seen.vm for seen in found.seen.values()))
        members = self._members | offers.members
        cloud = Cloud(offers, self._hosts, self._datastores, members, held, live=sender.live)
        cloud.unreadable |= found.faults
        for count, (vm, seen) in enumerate(found.seen.items(), 1):
            if not count % survey.PAGE:
                await anyio.sleep(0)
            cloud.add(sender.as_wished(seen), sender.lessons.of(seen.vm))
            # What our own action does to a VM, its flag included, is no news about that VM.
            unsettled = seen.vm.resched or not seen.vm.movable
            if seen.vm.resident and unsettled and self._in_flight(vm):
                cloud.hold_back(vm)
        # After a restart, until a probe has told, the same goes for the flags of its companions.
        asking = {members.get(vm, NO_GROUP).together for vm in cloud.held_back} - {None}
        for vm in cloud.residents if asking else ():
            if cloud.seen[vm].vm.resched and members.get(vm, NO_GROUP).together in asking:
                cloud.hold_back(vm)
        for vm in sender.busy_since(began):
            cloud.hold_back(vm)
        cloud.note_tied()
        return cloud

    def _circle(self, vm: int) -> list[int]:
        """A VM, and those that are affined to it."""
        if (group := self._members.get(vm, NO_GROUP).together) is None:
            return [vm]
        return [other for other, member in self._members.items() if member.together == group]

    def _acts(self, vm: int) -> bool:
        return bool(self._controller.vm(str(vm)) and self._controller.explain(str(vm)).actions)

    def _in_flight(self, vm: int) -> bool:
        known = self._controller.vm(str(vm)) is not None
        return known and any(record.sends for record in self._controller.explain(str(vm)).actions)

    async def _hand_over(self, cloud: Cloud, began: float) -> dict[int, str]:
        """Returns why the controller would not take some VMs."""
        controller = self._controller
        busy = set(map(str, cloud.held_back | self._sender.busy_since(began)))
        waiting = [self._until_barred(vm) for vm in cloud.waiting.values() if vm.id not in busy]
        described = {vm.id: vm for vm in (*waiting, *cloud.residents.values()) if vm.id not in busy}
        if gone := [vm for vm in controller.vms() if vm not in described and vm not in busy]:
            await controller.withdraw(gone)
        changed = [vm for vm in described.values() if controller.vm(vm.id) not in (None, vm)]
        refused = await _all_but_the_odd(controller.update, changed)
        new = [vm for vm in waiting if controller.vm(vm.id) is None]
        return refused | await _all_but_the_odd(controller.request, new)

    def _until_barred(self, vm: VM) -> VM:
        """Facts keep a VM off every host and say why, but only a known VM can have facts.

        Until the controller has them, an empty list in the description keeps it from being placed.
        """
        known = self._controller.facts(vm.id)
        if vm.hosts is None and (known is None or known.hosts != ()):
            return attrs.evolve(vm, hosts=())
        return vm

    async def _record_facts(self, cloud: Cloud, vms: Iterable[int]) -> None:
        """For those VMs whose facts no inventory has brought."""
        found = {vm: cloud.facts[vm] for vm in map(str, vms) if vm in cloud.facts}
        known = self._controller.facts
        if news := {vm: facts for vm, facts in found.items() if facts != (known(vm) or _NO_FACTS)}:
            await self._controller.record_facts(news)

    async def _report(self, offers: Offers, troubles: dict[int, str], *, whole: bool) -> None:
        if whole:
            listed = offers.request.candidates
            self._troubles = {vm: why for vm, why in troubles.items() if vm not in listed}
        await self._alert("VMs", alerts.held_up(self._troubles | troubles))
        faults = [*self._hosts.faults(), *self._groups.faults(), *offers.request.faults()]
        faults += [why for role, why in broken_roles(self._groups.values()) if role.vms]
        await self._alert("records", values.some(dict.fromkeys(faults)))

    def _tell(self, cloud: Cloud, troubles: Mapping[int, str]) -> None:
        """Give owners the reason where they look for it, in their VM's SCHED_MESSAGE."""
        reasons = dict(troubles)
        for vm in list(cloud.waiting)[:MOST_TOLD]:
            if self._controller.vm(str(vm)) is not None:
                found = self._controller.explain(str(vm))
                if not found.actions and (why := why_it_waits(found, troubles.get(vm, ""))):
                    reasons[vm] = why
        self._messages.tell(reasons)

    async def _tidy(self, found: survey.Sightings, began: float) -> None:
        """Take from oned what we have left there: flags that no action needs, and old messages."""
        flags = self._sender.flags
        for vm in sorted(flags.ours):
            if vm in self._sender.busy_since(began) or any(map(self._in_flight, self._circle(vm))):
                continue
            if vm in found.seen and not found.seen[vm].vm.resched:
                flags.ours.discard(vm)
            else:
                with contextlib.suppress(Refused):
                    await flags.lower(vm)
        await self._messages.clear_outdated(found.seen.values())

    async def _alert(self, topic: str, text: str) -> None:
        if self._alerts.get(topic) != text:
            await self._controller.alert(f"OpenNebula {topic}", text or None)
            self._alerts[topic] = text


async def _all_but_the_odd(
    take: Callable[[Sequence[VM]], Awaitable[None]], vms: Sequence[VM]
) -> dict[int, str]:
    """Hand over all at once, or failing that by halves. Returns why some were refused."""
    try:
        if vms:
            await take(vms)
    except InputError as error:
        if len(vms) == 1:
            return {int(vms[0].id): str(error)}
        half = len(vms) // 2
        return await _all_but_the_odd(take, vms[:half]) | await _all_but_the_odd(take, vms[half:])
    return {}
