"""The operation `fence`, for any driver: powers a host off through its fence agent.

A host's VMs restart elsewhere once this says DONE, and two copies of a VM ruin a shared disk. So
an agent's success is not enough: it is asked for the host's power afterwards, and must say off.

A healthy host must stay on. So the driver checks the host once more just before the agent runs,
and a fence has no result while an agent that an earlier owner started may still cut the power.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import anyio

from vmplan import values
from vmplan.drivers.fence_agent import Agent, AgentSettings
from vmplan.drivers.process import NoResult
from vmplan.errors import ActionFailed, InputError, at
from vmplan.plan.action import Action, Operation, Outcome

log = logging.getLogger("vmplan")

HostCheck = Callable[[str], Awaitable[str]]
"""Checks a host afresh. Returns why it must stay on, or empty if it is unreachable."""

_MARGIN = 2.0
"""Seconds for a supervisor to start, and to kill its agent."""


class Fencing:
    def __init__(self, settings: Mapping[str, AgentSettings], folder: Path) -> None:
        """`settings` is the driver's `fence` table, by host."""
        self.operations = (Operation.FENCE.value,) if settings else ()
        """The operations that the driver declares for fencing."""
        self.hosts = frozenset(settings)
        self._agents: dict[str, Agent] = {}
        self._abort_scopes: dict[int, anyio.CancelScope] = {}
        """By action ID, for each fence that is being applied, the scope that an abort cancels."""
        self._orphan_deadlines: dict[int, float] = {}
        """By action ID, the time after which no agent of an earlier owner can still be running."""
        first: dict[object, str] = {}
        for host, given in settings.items():
            with at(f"fence.{values.name(host, 'fence: a host')}"):
                agent = self._agents[host] = Agent(given, folder.absolute())
                device = agent.path, frozenset(agent.options.items())
                if (other := first.setdefault(device, host)) != host:
                    raise InputError(f"it is the same as fence.{other}, so one is the wrong host's")

    async def check(self) -> None:
        """Raise if an agent refuses its options. Each set of option names is checked once."""
        checked = set()
        for host, agent in self._agents.items():
            if (kind := (agent.path, frozenset(agent.options))) not in checked:
                checked.add(kind)
                with at(f"fence.{host}"):
                    await agent.check()

    def take_agents(self, fresh: "Fencing") -> None:
        """Use the agents of `fresh` from now on. A fence under way keeps the one it began with."""
        self.operations, self.hosts, self._agents = fresh.operations, fresh.hosts, fresh._agents

    async def apply(self, action: Action, why_leave_on: HostCheck) -> Outcome:
        agent, fault = self._agent(action), ""
        if action.id in self._abort_scopes:
            return Outcome.RUNNING
        # A fence is sent only if it is new or was found absent, so no earlier agent is running.
        self._orphan_deadlines[action.id] = -math.inf
        self._abort_scopes[action.id] = abortable = anyio.CancelScope()
        try:
            with abortable:
                if why := await why_leave_on(action.host):
                    raise ActionFailed(f"{action.host} is left on: {why}")
                fault = await agent.power_off()
            if abortable.cancelled_caught:
                fault = f"{agent.name} was stopped"
            # An agent may cut the power and fail all the same, so the status is asked either way.
            if await agent.is_off():
                return Outcome.DONE
            raise ActionFailed(fault or f"{agent.name} succeeded, but says that the power is on")
        except NoResult as error:
            raise ActionFailed(fault or f"the power-off is not confirmed: {error}") from None
        finally:
            del self._abort_scopes[action.id]

    def abort(self, action: Action) -> None:
        """Kill the agent. If it has cut the power already, the fence is done all the same."""
        if abortable := self._abort_scopes.get(action.id):
            abortable.cancel()

    async def probe(self, action: Action) -> Outcome:
        """Ask the agent. If it cannot tell, the fence fails, which restarts no VM."""
        if action.id in self._abort_scopes:
            return Outcome.RUNNING
        agent, now = self._agent(action), anyio.current_time()
        # The last owner may be frozen on another machine. Only time shows that its agent is dead.
        if action.id not in self._orphan_deadlines:
            self._orphan_deadlines[action.id] = now + agent.timeout + _MARGIN
            log.info("%s: the last owner's agent may act for up to %gs", action, agent.timeout)
        no_orphan = now >= self._orphan_deadlines[action.id]
        try:
            if await agent.is_off():
                return Outcome.DONE
        except NoResult as error:
            if no_orphan:
                raise ActionFailed(f"the power-off is not confirmed: {error}") from None
        return Outcome.ABSENT if no_orphan else Outcome.UNKNOWN

    def _agent(self, action: Action) -> Agent:
        if action.host not in self._agents:
            why = f"the driver's settings give {action.host} no fence agent"
            raise ActionFailed(f"{why}; once it is off, `vmplan fence` it", retry=False)
        return self._agents[action.host]
