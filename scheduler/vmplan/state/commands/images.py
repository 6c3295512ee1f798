"""The command that announces an image, so that hosts fetch it before any VM asks for it."""

import attrs

from vmplan import fields
from vmplan.cluster.vm import HostIds
from vmplan.errors import Conflict
from vmplan.plan.action import Action, Cause, Operation
from vmplan.plan.states import LIVE
from vmplan.plan.submission import Plan, Receipt
from vmplan.planners.proposal import Proposal
from vmplan.state.apply import apply
from vmplan.state.commands.base import Answer, ConsoleCommand, done, sentence
from vmplan.state.commands.receipts import held_up
from vmplan.state.downloads import under_way
from vmplan.state.state import State
from vmplan.values import some


@attrs.frozen(field_transformer=fields.checked())
class Prefetch(ConsoleCommand[Receipt]):
    """Have each of some hosts fetch an image, unless it has the image or is fetching it."""

    kind = "prefetch"
    image: str
    hosts: HostIds | None = None
    """None stands for all the hosts that take new VMs."""

    def run(self, state: State, now: float) -> Receipt:
        inventory, image = state.inventory, self.image
        state.settings.driver.require(Operation.PREFETCH, f"{image} cannot be fetched")
        hosts = self.hosts
        if hosts is None:
            hosts = sorted(h for h, b in inventory.hosts.items() if not b.status.unschedulable)
        for host in hosts:
            inventory.book(host)
            if host in inventory.fenced:
                raise Conflict(f"{host} is fenced, so it cannot fetch {image}")
        actions = [Action.prefetch(image, host=h) for h in hosts if not self._served(state, h)]
        state.check_backlog(len(actions), "actions")
        state.images.demand.announced(image, now)
        return apply(state, Proposal(Cause.ANNOUNCE, Plan(actions)), now)

    def _served(self, state: State, host: str) -> bool:
        """Whether a host has the image or will get it. An unsent automatic prefetch may not run."""
        return state.images.has(host, self.image) or any(
            r.state in LIVE and not r.aborting and (r.sends or r.action.cause is Cause.ANNOUNCE)
            for r in under_way(state, host, self.image)
        )

    def size(self, state: State) -> int:
        return len(state.inventory.hosts if self.hosts is None else self.hosts)

    def answer(self, state: State, receipt: Receipt) -> Answer:
        if not receipt.accepted:
            why = "each has it already, or is fetching it"
            if not any(self._served(state, host) for host in self.hosts or state.inventory.hosts):
                why = "none takes VMs"
            return done(f"no host is left to fetch {self.image}: {why}", accepted=[])
        hosts = some(action.host for action in receipt.accepted)
        ids = [action.id for action in receipt.accepted]
        return done(
            sentence(f"fetching {self.image} on {hosts}", held_up(state, receipt)), accepted=ids
        )
