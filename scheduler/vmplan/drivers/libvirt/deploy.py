"""Defines and starts a domain: a new one from its XML, or a known one as it was last defined."""

from pathlib import Path

import attrs

from vmplan.cluster.facts import Facts
from vmplan.drivers.libvirt import calls, definitions, gpus, reading
from vmplan.drivers.libvirt.binding import Binding
from vmplan.drivers.libvirt.client import Refused
from vmplan.drivers.libvirt.context import DriverContext, before_any_change, without_retry
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.mobility import obstacle
from vmplan.drivers.libvirt.observation import Domain, HostInfo
from vmplan.drivers.libvirt.start import start_domain
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action


class DomainDeploy:
    """The steps of one deploy action."""

    def __init__(self, context: DriverContext, action: Action, domains: Path) -> None:
        """`domains` is the folder of XML files for new VMs."""
        self._context, self._action, self._domains = context, action, domains

    async def run(self, info: HostInfo) -> None:
        context, action = self._context, self._action
        stored, existing = StoredDomain.of(action.facts), info.domains.get(action.vm)
        with before_any_change():
            if stored is None:
                definition = await self._first_definition(existing)
            else:
                definition = await self._last_definition(stored, info)
            with without_retry():
                definition = Binding.of(action, info.cells).apply(definition)
            running = definition.with_devices(stored.plugged if stored else ())
            await self._record_size(definition)
            if existing and existing.definition and existing.definition.xml != definition.xml:
                # The deploy replaces this leftover definition.
                await context.archive_definition(action, existing.definition.xml)
        async with context.exclusive_start(action, definition.uuid):
            arguments = action.vm, definition.xml, running.xml
            try:
                await start_domain(context, action, calls.create, *arguments)
            except Refused as refusal:
                raise type(refusal)(running.blanked(str(refusal))) from None
        await context.finalize(action, stored)

    async def _first_definition(self, existing: Domain | None) -> Definition:
        """The definition of a VM that has never run. Fails if it does not match its request."""
        action = self._action
        with without_retry():
            definition, origin = await run_in_thread(definitions.find, self._domains, action)
            size = definition.matching_size(action.spec.resources if action.spec else {})
            for name, asked in size.items():
                if (has := definition.resources.get(name, 0)) > asked:
                    raise InputError(
                        f"{origin} has {name} {has}, but the request {asked:.15g}; "
                        "correct the XML, or the request with `vmplan resize`"
                    )
        await self._check_gpus(definition)
        if existing is not None and existing.extras:
            extra = existing.extras[0]
            raise ActionFailed(f"{action.host} has an old copy of it, with its {extra}")
        if controller := self._context.controller:
            for vm in controller.vms():
                uuid = StoredDomain.uuid_in(controller.facts(vm))
                if vm != action.vm and uuid == definition.uuid:
                    raise InputError(f"{origin} has the UUID of the VM {vm}; leave <uuid> out")
        await self._refuse_old_copies(definition)
        return definition

    async def _check_gpus(self, definition: Definition) -> None:
        action, client = self._action, self._context.client(self._action.host)
        if not gpus.shortfall(action, 0):
            return
        if why := gpus.shortfall(action, len(definition.gpus)):
            advice = "add a <hostdev>, or give the host `devices = []` if `gpu` is only a count"
            raise ActionFailed(f"{why}; {advice}", blame="vm", retry=False)
        # An address means another device on each host, so this is worth another try.
        addressed = filter(None, definition.gpus)
        others = [name for name in addressed if await client.query(reading.is_no_gpu, name)]
        if why := gpus.shortfall(action, len(definition.gpus) - len(others)):
            advice = "correct the address, or pin the VM to the host that has the GPU"
            raise ActionFailed(f"{why}: {others[0]} is no GPU on {action.host}; {advice}")

    async def _refuse_old_copies(self, definition: Definition) -> None:
        context, action = self._context, self._action
        await context.old_copies.load()
        known = context.old_copies.known
        for part in definition.parts:
            if old := known.get((action.host, part.location)):
                info = await context.client(action.host).refresh(action.vm, [part.location])
                if not old.replaced(info.volumes[part.location]):
                    raise InputError(
                        f"its {part} on {action.host} is an old copy that a move left there;"
                        " pin it to the host that has the disk, or start this copy by hand"
                    )

    async def _last_definition(self, stored: StoredDomain, info: HostInfo) -> Definition:
        """The VM's definition from before it lost its host. Fails if state would be missing."""
        context, action = self._context, self._action
        mobility = context.mobility({action.host: info})
        if why := obstacle(mobility.restart_constraints(action.vm, stored), action.host):
            await context.record(action, mobility.restart_facts(action.vm, stored))
            raise ActionFailed(why, blame="nobody")
        existing = info.domains.get(action.vm)
        if existing is None or stored.host != action.host:
            return definitions.parse(stored.xml)
        if existing.definition is None:
            raise InputError(f"its definition on {action.host} cannot be read: {existing.fault}")
        return existing.definition

    async def _record_size(self, definition: Definition) -> None:
        """Record the domain's real size, which may exceed the size that its host was chosen for."""
        context, action = self._context, self._action
        if context.controller is None or action.spec is None:
            return
        facts, size = action.facts or Facts(), definition.resources
        recorded = {**action.spec.resources, **facts.resources}
        if grown := [name for name in size if size[name] > recorded.get(name, 0)]:
            await context.record(action, attrs.evolve(facts, resources=size))
            free = context.controller.host(action.host).free
            if short := next((name for name in grown if free.get(name, 0) < 0), None):
                why = f"it has {short} {size[short]:.15g}, more than {action.host} has free"
                raise ActionFailed(why, blame="nobody")
