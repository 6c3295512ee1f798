"""Resizes a domain: the running guest if there is one, and then the definition.

The definition comes last, so it has the new size only once the guest has.
"""

import contextlib
from collections.abc import Mapping, Sequence

import anyio

from vmplan.drivers.libvirt import calls, definitions, gpus, reading, sizing
from vmplan.drivers.libvirt.binding import Binding
from vmplan.drivers.libvirt.client import Refused
from vmplan.drivers.libvirt.context import DriverContext, before_any_change, without_retry
from vmplan.drivers.libvirt.definitions import Definition
from vmplan.drivers.libvirt.observation import Domain, Extra, HostInfo, Phase
from vmplan.drivers.libvirt.stored import StoredDomain
from vmplan.errors import ActionFailed, InputError
from vmplan.plan.action import Action

_POLL = 0.5


class _Ignored(Exception):
    """The guest did not give up what a step was to take from it."""


class DomainResize:
    """The steps of one resize action."""

    def __init__(self, context: DriverContext, action: Action) -> None:
        self._context, self._action = context, action
        self._client = context.client(action.host)

    async def run(self, info: HostInfo) -> None:
        context, action = self._context, self._action
        domain, binding = info.domains[action.vm], Binding.of(action, info.cells)
        with without_retry():
            definition, size = self._check(domain)
            resized = definitions.parse(sizing.resized(binding.clear(definition), size))
            xml = binding.apply(resized).xml
        with before_any_change():
            live = await self._client.query(reading.live_definition, action.vm)
        steps = self._plan(domain, live, size, binding) if live else []
        context.check_aborted(action)
        taken: list[sizing.Step] = []
        try:
            for step in steps:
                await self._take(step)
                taken.append(step)
            await context.change(action, self._client, calls.define_at_size, xml, size)
        except (Refused, _Ignored) as error:
            why = definition.blanked(str(error))
            if len(taken) < len(steps):
                why += "; stop it first"
                if isinstance(step := steps[len(taken)], sizing.SetCpus):
                    taken.append(step)  # It may have got some of the way.
            raise await self._failure(why, taken) from None
        await context.finalize(action, StoredDomain.of(action.facts))

    def _check(self, domain: Domain) -> tuple[Definition, dict[str, int]]:
        if self._action.spec is None:
            raise InputError("the action has no description of its VM, and so no new size")
        if domain.definition is None:
            raise InputError(f"its definition cannot be read: {domain.fault}")
        if domain.crash and domain.active:
            raise InputError(f"{domain.crash}; start it, or end it with `virsh destroy`")
        if Extra.SAVE in domain.extras:
            raise InputError("its managed save would bring back the old size; start and stop it")
        present = len(domain.definition.with_devices(domain.plugged).gpus)
        if why := gpus.shortfall(self._action, present):
            raise InputError(f"{why}; attach them first, since a resize attaches none")
        asked = domain.definition.matching_size(self._action.spec.resources)
        return domain.definition, sizing.whole_size(asked, domain.definition.resources)

    def _plan(
        self, domain: Domain, live: Definition, size: Mapping[str, int], binding: Binding
    ) -> list[sizing.Step]:
        try:
            if binding.numbers and domain.cells and binding.numbers != domain.cells:
                raise InputError("it is given other cells, and its memory cannot move to them")
            steps = sizing.live_steps(live, size)
            if steps and domain.phase is not Phase.RUNNING:
                raise InputError("it is paused")
        except InputError as error:
            why = f"it cannot be resized while it runs: {error}; stop it first"
            raise ActionFailed(why, blame="vm", retry=False) from None
        return steps

    async def _take(self, step: sizing.Step) -> None:
        """Make one change. An unplug only asks the guest, so wait until it has taken effect."""
        context, action, client = self._context, self._action, self._client
        timeout = context.settings.guest_timeout
        give_up_at = anyio.current_time() + timeout
        size_when_asked = None
        while (live := await client.query(reading.live_definition, action.vm)) is not None:
            if sizing.has_taken(live, step):
                return
            # libvirt stops at a vCPU that the guest is slow to give up. Then ask for the rest.
            if size_when_asked != live.resources:
                size_when_asked = live.resources
                await context.change(action, client, calls.take_step, action.vm, step)
                continue
            if anyio.current_time() >= give_up_at:
                what = "vCPUs" if isinstance(step, sizing.SetCpus) else "memory"
                raise _Ignored(f"the guest did not give up its {what} in {timeout:g}s")
            await anyio.sleep(_POLL)

    async def _failure(self, why: str, taken: Sequence[sizing.Step]) -> ActionFailed:
        """Take back the steps that were taken, and record the size that the domain is left with."""
        with contextlib.suppress(Refused, _Ignored):
            for step in reversed(taken):
                await self._take(step.reverse())
        left = await self._context.finalize(self._action, StoredDomain.of(self._action.facts))
        live = left.live_size if left else None
        if live and left and left.definition and live != left.definition.resources:
            size = f"{live['cpu']} vCPUs and {live['memory']} MiB"
            why += f"; it runs with {size} until its next start"
        return ActionFailed(why, blame="vm", retry=False)
