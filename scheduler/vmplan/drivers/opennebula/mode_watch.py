"""The controller's hosts and VMs, kept in step with oned's.

oned is the record: a VM waits here only while it is pending there with a list of hosts. A whole
look reads each host and the VMs on it. Between two of those, a new request from oned costs only a
look at the VMs that it names. VMs are paged by ID, since offsets skip one whenever another ends.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import anyio

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.fields import read_id
from vmplan.drivers.opennebula.mode_describe import describe_host, describe_vm
from vmplan.drivers.opennebula.mode_driver import Sender
from vmplan.drivers.opennebula.mode_offers import Offer, Offers
from vmplan.drivers.opennebula.mode_outcome import Sighting, read_sighting
from vmplan.drivers.opennebula.pools import read_group
from vmplan.drivers.opennebula.records import PENDING, OneHost, read_host
from vmplan.drivers.opennebula.rpc import NoAnswer, NotServed, Refused
from vmplan.drivers.opennebula.translate import Membership, memberships
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

PAGE = 200

_GLANCE = 0.1
"""How often the spool is looked at."""
_RETRY = 2.0
_MOST_TOLD = 200
"""How many waiting VMs are told why. oned writes each to its database."""
_HOST_STATES = {0: "not monitored yet", 4: "disabled", 7: "disabled", 8: "offline"}


class Watch:
    def __init__(self, sender: Sender, controller: Controller, interval: float) -> None:
        self._sender, self._controller, self._interval = sender, controller, interval
        self._hosts: dict[int, OneHost] = {}
        self._members: dict[int, Membership] = {}
        self._unreadable: dict[int, str] = {}
        self._alerts: dict[str, str] = {}

    async def run(self) -> None:
        sender, due = self._sender, -math.inf
        offers, news, well = await sender.offers(), sender.news, False
        while True:
            began, latest = anyio.current_time(), await sender.offers()
            # A new host is in a request before it is in a whole look.
            strange = latest is not offers and not latest.request.hosts.keys() <= self._hosts.keys()
            whole = began >= due or (well and (strange or sender.news != news))
            if whole or (well and latest is not offers):
                offers, news = latest, sender.news
                well = await self._try_look(offers, whole=whole)
                if whole or not well:
                    due = anyio.current_time() + min(self._interval, math.inf if well else _RETRY)
            await self._alert("spool", sender.spool.fault)
            # However large the cloud, oned spends at most half of its time on our looks.
            await anyio.sleep(max(_GLANCE, (anyio.current_time() - began) * well))

    async def _try_look(self, offers: Offers, *, whole: bool) -> bool:
        try:
            await self._look(offers, whole=whole)
        except (NotServed, NoAnswer, Refused, InputError) as error:
            # With no host open nothing is sent, so an outage costs no VM one of its attempts.
            lost = dict.fromkeys(map(str, self._hosts), "oned cannot be asked")
            await self._controller.sync([], unreachable=lost)
            await self._alert("oned", str(error))
            return False
        await self._alert("oned", "")
        return True

    async def _look(self, offers: Offers, *, whole: bool) -> None:
        began = anyio.current_time()
        wanted = set(offers.request.candidates)
        if whole:
            await self._read_hosts()
            wanted = wanted.union(*(host.vms for host in self._hosts.values()))
        seen = await self._read_vms(wanted)
        members = self._members | offers.members
        waiting, residents, troubles = [], {}, {}
        for count, (vm, sighting) in enumerate(seen.items(), 1):
            if not count % PAGE:
                await anyio.sleep(0)
            offer = offers.of(sighting.vm) if sighting.vm.wants_host else None
            if offer is not None and offer.lack:
                troubles[vm] = offer.lack
            try:
                if sighting.vm.resident and sighting.vm.host in self._hosts:
                    home = self._hosts[sighting.vm.host]
                    residents[vm] = self._resident(sighting, home, members.get(vm), offer)
                elif sighting.vm.state == PENDING and offer is not None:
                    waiting.append(describe_vm(sighting.vm, members.get(vm), hosts=offer.hosts))
            except InputError as error:
                self._unreadable[vm] = str(error).removeprefix(f"VM {vm}: ")
        if whole:
            await self._sync(residents, seen, began)
        await self._hand_over(waiting, residents.values(), began)
        troubles |= offers.request.unreadable | self._unreadable
        await self._alert("VMs", _summary(troubles))
        if whole:
            listed = offers.request.candidates
            self._tell(waiting, {vm: why for vm, why in troubles.items() if vm in listed})

    async def _read_hosts(self) -> None:
        oned = self._sender.oned
        hosts = await oned.document("HOST_POOL", "hostpool.info")
        groups = await oned.document("VM_GROUP_POOL", "vmgrouppool.info", -2, -1, -1)
        found = await anyio.to_thread.run_sync(lambda: [read_host(host) for host in hosts])
        self._members = memberships(map(read_group, groups))
        self._hosts, self._unreadable = {host.id: host for host in found}, {}

    async def _read_vms(self, wanted: Collection[int]) -> dict[int, Sighting]:
        ids, seen = sorted(wanted), {}
        for start in range(0, len(ids), PAGE):
            page = ids[start : start + PAGE]
            listed = ",".join(map(str, page))
            faults = dict.fromkeys(page, "oned does not show it to this account")
            pool = await self._sender.oned.document("VM_POOL", "vmpool.infoset", listed, True)
            for element in pool:
                vm = read_id(element)
                try:
                    seen[vm] = read_sighting(element)
                    faults.pop(vm, None)
                except InputError as error:
                    faults[vm] = str(error).removeprefix(f"VM {vm}: ")
            self._unreadable |= faults
        return dict(sorted(seen.items()))

    def _resident(
        self, sighting: Sighting, home: OneHost, member: Membership | None, offer: Offer | None
    ) -> VM:
        vm, sender = sighting.vm, self._sender
        movable = sender.can_move(vm) and not (
            sighting.locked or (sighting.silent and not vm.resched)
        )
        if offer is not None and offer.hosts:  # `resched`: these leave out the host that it is on.
            return describe_vm(vm, member, hosts=offer.hosts, movable=movable)
        lesson = sender.lessons.get(vm.id)
        if lesson is not None and lesson.home == vm.host and lesson.until > anyio.current_time():
            return describe_vm(vm, member, hosts=(str(vm.host), *lesson.hosts), movable=movable)
        # Its datastore and networks are known to reach its own cluster.
        return describe_vm(vm, member, cluster=str(home.cluster_id), movable=movable)

    async def _sync(
        self, vms: Mapping[int, VM], seen: Mapping[int, Sighting], began: float
    ) -> None:
        running: dict[str, list[VM]] = {str(host): [] for host in self._hosts}
        off: dict[str, list[VM]] = defaultdict(list)
        for vm, described in vms.items():
            (off if seen[vm].off else running)[str(seen[vm].vm.host)].append(described)
        hosts: list[Host] = []
        busy = self._sender.busy_since(began)
        for host in self._hosts.values():
            # What we cannot account for stays occupied, such as the source of another's migration.
            there = (seen[vm].vm for vm in host.vms if vm in seen and vm not in self._unreadable)
            ours = [vm for vm in there if vm.host == host.id or vm.id in busy or self._acts(vm.id)]
            hosts.append(describe_host(host, ours))
        # None is unreachable: oned still knows its VMs, and can move them away.
        closed = {
            str(host.id): f"{_HOST_STATES.get(host.state, 'in error')} in OpenNebula"
            for host in self._hosts.values()
            if not host.usable
        }
        now = anyio.current_time()
        await self._controller.sync(
            hosts, running=running, off=off, disabled=closed, age=now - began
        )
        lessons = self._sender.lessons
        for vm in [vm for vm, lesson in lessons.items() if lesson.until < now]:
            del lessons[vm]

    def _acts(self, vm: int) -> bool:
        return bool(self._controller.vm(str(vm)) and self._controller.explain(str(vm)).actions)

    async def _hand_over(self, waiting: list[VM], residents: Iterable[VM], began: float) -> None:
        controller = self._controller
        busy = set(map(str, self._sender.busy_since(began)))
        described = {vm.id: vm for vm in (*waiting, *residents) if vm.id not in busy}
        if gone := [vm for vm in controller.vms() if vm not in described and vm not in busy]:
            await controller.withdraw(gone)
        if changed := [vm for vm in described.values() if controller.vm(vm.id) not in (None, vm)]:
            await controller.update(changed)
        if new := [vm for vm in waiting if vm.id in described and controller.vm(vm.id) is None]:
            await controller.request(new)

    def _tell(self, waiting: list[VM], troubles: Mapping[int, str]) -> None:
        """Give owners the reason where they look for it, in their VM's SCHED_MESSAGE."""
        reasons = {str(vm): why for vm, why in sorted(troubles.items())[:_MOST_TOLD]}
        for vm in waiting[: _MOST_TOLD - len(reasons)]:
            if vm.id not in reasons and self._controller.vm(vm.id) is not None:
                found = self._controller.explain(vm.id)
                if not found.actions and any(cause.kind != "turn" for cause in found.reasons):
                    reasons[vm.id] = found.summary
        # Placement does not depend on it, and a spool that is unfit shows when it is read.
        with contextlib.suppress(OSError):
            self._sender.spool.tell(
                {vm: f"Cannot dispatch VM: {why}" for vm, why in reasons.items()}
            )

    async def _alert(self, topic: str, text: str) -> None:
        if self._alerts.get(topic) != text:
            await self._controller.alert(f"OpenNebula {topic}", text or None)
            self._alerts[topic] = text


def _summary(troubles: Mapping[int, str]) -> str:
    if not troubles:
        return ""
    first, *others = sorted(troubles)
    also = f" (also held up: {values.some(map(str, others))})" * bool(others)
    return f"VM {first}: {troubles[first]}{also}"
