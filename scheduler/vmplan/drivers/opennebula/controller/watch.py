"""Keeps the controller's hosts and VMs in sync with oned.

oned is the source of truth: a VM is pending in the controller only while it is pending in oned and
has candidates. A full poll reads every host and the VMs on it. Between full polls, a new request
from oned triggers a partial poll of only the VMs in that request.
"""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence

import anyio
import attrs

from vmplan import values
from vmplan.cluster.facts import Facts
from vmplan.cluster.vm import VM
from vmplan.drivers.alerts import AlertCache
from vmplan.drivers.backend import has_action_in_flight
from vmplan.drivers.opennebula.controller import alerts, queries, setup_check
from vmplan.drivers.opennebula.controller.describe import CloudView
from vmplan.drivers.opennebula.controller.inventory import InventorySync, oned_ids, vms_listed
from vmplan.drivers.opennebula.controller.messages import MAX_MESSAGES, Messages, why_it_waits
from vmplan.drivers.opennebula.controller.offers import Offers
from vmplan.drivers.opennebula.controller.outcome import Observation
from vmplan.drivers.opennebula.controller.rpc import CallRefused, NoAnswer, NotServed
from vmplan.drivers.opennebula.controller.sender import Sender
from vmplan.drivers.opennebula.model import vm_groups
from vmplan.drivers.opennebula.model.pool import RecordPool
from vmplan.drivers.opennebula.model.records import PENDING, Datastore, OneHost
from vmplan.drivers.opennebula.model.vm_groups import NO_GROUP, Membership, VMGroup
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

_SPOOL_INTERVAL = 0.1
"""Seconds between checks of the spool for a new request."""
_RETRY = 2.0
_SETUP_INTERVAL = 60.0
"""The fewest seconds between two checks of oned's own settings."""
_NO_FACTS = Facts()


class OnedWatcher:
    def __init__(self, sender: Sender, controller: Controller, interval: float) -> None:
        self._sender, self._controller, self._interval = sender, controller, interval
        self._messages = Messages(sender.oned, sender.spool)
        self._hosts = RecordPool("host", OneHost)
        self._groups = RecordPool("VM group", VMGroup)
        self._datastores: dict[int, Datastore] = {}
        """Read only while a host that has VMs is down."""
        self._members: dict[int, Membership] = {}
        self._problems: dict[int, str] = {}
        self._alerts = AlertCache(controller)
        self._next_setup_check = -math.inf

    async def run(self) -> None:
        sender = self._sender
        offers, next_full_poll, healthy = await sender.offers.latest(), -math.inf, False
        while True:
            began, latest = anyio.current_time(), await sender.offers.latest()
            new_request = latest is not offers
            stale = sender.needs_poll or (new_request and self._needs_full_poll(latest))
            full = began >= next_full_poll or (healthy and stale)
            if full or (healthy and new_request):
                offers, sender.needs_poll = latest, False
                healthy = await self._try_poll(offers, full=full)
                if not healthy:
                    next_full_poll = anyio.current_time() + min(self._interval, _RETRY)
                elif full:
                    next_full_poll = anyio.current_time() + self._interval
            await self._alert("spool", sender.spool.fault)
            sender.charges.save()
            # Rest as long as the poll took, so that oned spends at most half its time on polls.
            rest = anyio.current_time() - began if healthy else 0
            await anyio.sleep(max(_SPOOL_INTERVAL, rest))

    def _needs_full_poll(self, offers: Offers) -> bool:
        """Whether a request shows something that a partial poll would miss.

        That is a new host, a pending VM that a host still lists, or an affined VM that someone else
        has flagged, whose companions may be missing from the request.
        """
        request = offers.request
        pending = {vm.id for vm in request.vms.values() if vm.state == PENDING}
        recreated = any(not host.vms.isdisjoint(pending) for host in self._hosts.values())
        flagged = {vm.id for vm in request.vms.values() if vm.resched} - self._sender.flags.ours
        affined = any(offers.members.get(vm, NO_GROUP).together for vm in flagged)
        return recreated or affined or not request.hosts.keys() <= self._hosts.keys()

    async def _try_poll(self, offers: Offers, *, full: bool) -> bool:
        try:
            await self._poll(offers, full=full)
        except (NotServed, NoAnswer, CallRefused, InputError) as error:
            # Mark all hosts unreachable, so that nothing is sent and no VM uses up its attempts.
            hosts = (usage.host.id for usage in self._controller.hosts())
            unreachable = dict.fromkeys(hosts, "oned cannot be asked")
            await self._controller.sync([], unreachable=unreachable)
            await self._alert("oned", str(error))
            return False
        await self._alert("oned", "")
        return True

    async def _poll(self, offers: Offers, *, full: bool) -> None:
        began, sender, request = anyio.current_time(), self._sender, offers.request
        listed = request.offered()
        wanted, retry_now = set(listed), set(sender.offers.cache.retry_now)
        if full:
            await self._read_pools()
            wanted.update(*vms_listed(self._hosts).values())
        present = set(wanted)
        if full:  # Known VMs may be missing from their host's list, or the list may be unreadable.
            wanted.update(oned_ids(self._controller.vms()), self._members, sender.flags.ours)
        found = await queries.read_vms(sender.oned, wanted)
        cloud = await self._describe(found, offers, began)
        resized = self._note_new_sizes(cloud)
        if full:
            busy = sender.busy_since(began)
            await InventorySync(self._controller, self._hosts, cloud, busy).sync(began)
        await self._record_facts(cloud, resized)
        refused = await self._sync_vms(cloud, began)
        # In a full poll, the sync has already recorded the facts of resident VMs.
        vms = [*cloud.waiting] if full else [*cloud.waiting, *cloud.residents]
        await self._record_facts(cloud, vms)
        if any(self._controller.vm(str(vm)) not in (None, v) for vm, v in cloud.waiting.items()):
            refused = await self._sync_vms(cloud, began)  # Undo `_without_hosts`.
        if full and (retry_now := retry_now - cloud.skipped):
            sender.offers.cache.retry_now -= retry_now
            await self._controller.retry(map(str, retry_now))
        problems = {vm: why for vm, why in cloud.unreadable.items() if vm in present}
        problems |= cloud.problems | refused
        await self._report(offers, problems, full=full)
        if full:
            await self._alert("UNKNOWN VMs", alerts.unknown_vms(cloud.observed.values()))
            retired = oned_ids(self._controller.decommissioned())
            await self._alert("hosts", alerts.healthy_again(self._hosts, retired))
            self._publish_reasons(cloud, {vm: why for vm, why in problems.items() if vm in listed})
            await self._clean_up(found, began)
            if began >= self._next_setup_check:
                await self._alert("setup", "; ".join(await setup_check.faults(sender.oned)))
                self._next_setup_check = began + _SETUP_INTERVAL

    async def _read_pools(self) -> None:
        oned = self._sender.oned
        self._hosts = await queries.read_hosts(oned)
        self._sender.down_hosts = {str(host.id) for host in self._hosts.values() if host.down}
        self._groups = await queries.read_groups(oned)
        self._members = vm_groups.memberships(self._groups.values())
        down = any(host.down and host.vms for host in self._hosts.values())
        self._datastores = await queries.read_datastores(oned) if down else {}

    async def _describe(
        self, found: RecordPool[Observation], offers: Offers, began: float
    ) -> CloudView:
        sender = self._sender
        blocked = vm_groups.blocked_by_groups(self._groups, (each.vm for each in found.values()))
        members = self._members | offers.members
        cloud = CloudView(offers, self._hosts, self._datastores, members, blocked, live=sender.live)
        cloud.unreadable |= found.unreadable
        for count, (vm, observed) in enumerate(found.items(), 1):
            if not count % queries.PAGE:
                await anyio.sleep(0)
            cloud.add(sender.flags.without_ours(observed), sender.offers.cache.get(observed.vm))
            # Ignore the transient state and the flag that vmplan's own action gives a VM.
            unsettled = observed.vm.resident and (observed.vm.resched or not observed.vm.movable)
            if unsettled and has_action_in_flight(self._controller, str(vm)):
                cloud.skip(vm)
        # Likewise for its companions' flags, which after a restart are not yet known to be ours.
        if moving := {members.get(vm, NO_GROUP).together for vm in cloud.skipped} - {None}:
            for vm in cloud.residents:
                if cloud.observed[vm].vm.resched and members.get(vm, NO_GROUP).together in moving:
                    cloud.skip(vm)
        for vm in sender.busy_since(began):
            cloud.skip(vm)
        cloud.note_stuck_groups()
        return cloud

    def _note_new_sizes(self, cloud: CloudView) -> list[int]:
        """Put the size of each VM that oned has resized among its facts, and return those VMs.

        `update` refuses growth past a host or a quota, but a fact is always accepted. Once the
        description has followed, the next poll leaves the size out again.
        """
        resized = []
        for number, vm in cloud.residents.items():
            known, facts = self._controller.vm(vm.id), cloud.facts.get(vm.id)
            if known is not None and facts is not None and known.resources != vm.resources:
                cloud.facts[vm.id] = attrs.evolve(facts, resources=vm.resources)
                resized.append(number)
        return resized

    def _group_in_flight(self, vm: int) -> bool:
        """Whether the VM, or a VM that is affined to it, has an action in flight."""
        vms = [vm]
        if (group := self._members.get(vm, NO_GROUP).together) is not None:
            vms = [other for other, member in self._members.items() if member.together == group]
        return any(has_action_in_flight(self._controller, str(each)) for each in vms)

    async def _sync_vms(self, cloud: CloudView, began: float) -> dict[int, str]:
        """Withdraw, update and request VMs to match the poll. Returns why any were rejected."""
        controller = self._controller
        busy = set(map(str, cloud.skipped | self._sender.busy_since(began)))
        waiting = [self._without_hosts(vm) for vm in cloud.waiting.values() if vm.id not in busy]
        described = {vm.id: vm for vm in (*waiting, *cloud.residents.values()) if vm.id not in busy}
        if gone := [vm for vm in controller.vms() if vm not in described and vm not in busy]:
            await controller.withdraw(gone)
        changed = [vm for vm in described.values() if controller.vm(vm.id) not in (None, vm)]
        refused = await _submit_bisecting(controller.update, changed)
        new = [vm for vm in waiting if controller.vm(vm.id) is None]
        return refused | await _submit_bisecting(controller.request, new)

    def _without_hosts(self, vm: VM) -> VM:
        """Give an unplaceable VM an empty host list, until the controller has its facts.

        Facts are what keeps such a VM off every host and says why, but they can be recorded only
        after the VM is requested.
        """
        known = self._controller.facts(vm.id)
        if vm.hosts is None and (known is None or known.hosts != ()):
            return attrs.evolve(vm, hosts=())
        return vm

    async def _record_facts(self, cloud: CloudView, vms: Iterable[int]) -> None:
        """Record the facts of these VMs, where they differ from what the controller has."""
        found = {vm: cloud.facts[vm] for vm in map(str, vms) if vm in cloud.facts}
        known = self._controller.facts
        changed = {vm: facts for vm, facts in found.items() if facts != (known(vm) or _NO_FACTS)}
        if changed:
            await self._controller.record_facts(changed)

    async def _report(self, offers: Offers, problems: dict[int, str], *, full: bool) -> None:
        if full:
            listed = offers.request.candidates
            self._problems = {vm: why for vm, why in problems.items() if vm not in listed}
        await self._alert("VMs", alerts.held_up(self._problems | problems))
        faults = [*self._hosts.faults(), *self._groups.faults(), *offers.request.faults()]
        faults += [why for role, why in vm_groups.broken_roles(self._groups.values()) if role.vms]
        await self._alert("records", values.some(dict.fromkeys(faults)))

    def _publish_reasons(self, cloud: CloudView, problems: Mapping[int, str]) -> None:
        """Put the reason why each VM waits into its SCHED_MESSAGE, where its owner can see it."""
        reasons = dict(problems)
        for vm in list(cloud.waiting)[:MAX_MESSAGES]:
            if self._controller.vm(str(vm)) is not None:
                found = self._controller.explain(str(vm))
                if not found.actions and (why := why_it_waits(found, problems.get(vm, ""))):
                    reasons[vm] = why
        self._messages.publish(reasons)

    async def _clean_up(self, found: Mapping[int, Observation], began: float) -> None:
        """Clean up in oned: clear the flags that no action needs, and outdated messages."""
        flags = self._sender.flags
        for vm in sorted(flags.ours):
            if vm in self._sender.busy_since(began) or self._group_in_flight(vm):
                continue
            if vm in found and not found[vm].vm.resched:
                flags.ours.discard(vm)
            else:
                with contextlib.suppress(CallRefused):
                    await flags.clear(vm)
        await self._messages.clear_outdated(found.values())

    async def _alert(self, topic: str, text: str) -> None:
        await self._alerts.show(f"OpenNebula {topic}", text)


async def _submit_bisecting(
    submit: Callable[[Sequence[VM]], Awaitable[object]], vms: Sequence[VM]
) -> dict[int, str]:
    """Submit the VMs in one batch, bisecting on errors. Returns why any were rejected."""
    try:
        if vms:
            await submit(vms)
    except InputError as error:
        if len(vms) == 1:
            return {int(vms[0].id): str(error)}
        half = len(vms) // 2
        rejected = await _submit_bisecting(submit, vms[:half])
        return rejected | await _submit_bisecting(submit, vms[half:])
    return {}
