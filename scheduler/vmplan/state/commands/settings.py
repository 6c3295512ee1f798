"""The command that changes the owner's settings while it runs."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

import attrs

from vmplan import fields, values
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.wakeups import Wake
from vmplan.errors import Conflict
from vmplan.fields import NonNegativeInt
from vmplan.plan.limits import Limits
from vmplan.planners.planner import Planner
from vmplan.planners.policy import Filter, Policy
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.state.commands.base import Command
from vmplan.state.commands.hosts import reset_search
from vmplan.state.commands.tenants import Configure
from vmplan.state.state import Abilities, Settings, State

T = TypeVar("T")


def _seconds_or_off(value: object, what: str) -> float | Literal[False]:
    return False if value is False else values.number(value, what, positive=True)


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Reconfigure(Command[None]):
    """Replace all of the given settings, or none. None keeps a setting as it is."""

    limits: Limits | None = None
    window: Window | None = None
    tuning: Tuning | None = None
    policy: Annotated[Policy, lambda policy, _: policy] | None = None  # `Planner` checks it.
    filters: Annotated[Iterable[Filter], values.listed] | None = None
    rebalancing: Rebalancing | None = None
    tenancy: Configure | None = None
    headroom: NonNegativeInt | None = None
    fence_after: Annotated[float | Literal[False], _seconds_or_off] | None = None
    driver: Abilities | None = None

    def applied_to(self, settings: Settings, planner: Planner) -> tuple[Settings, Planner]:
        """The settings and the planner that result. Raises `InputError` if they are not valid."""
        planner = Planner(
            _given(self.policy, planner.policy),
            tuple(_given(self.filters, planner.filters)),
            _given(self.tuning, settings.tuning),
            _given(self.headroom, settings.headroom),
        )
        settings = attrs.evolve(
            settings,
            limits=_given(self.limits, settings.limits),
            window=_given(self.window, settings.window),
            tuning=planner.tuning,
            policy=planner.policy if isinstance(planner.policy, str) else "custom",
            filtered=bool(planner.filters),
            rebalancing=_given(self.rebalancing, settings.rebalancing),
            headroom=planner.headroom,
            fence_after=_given(self.fence_after, settings.fence_after) or None,
            driver=_given(self.driver, settings.driver),
        )
        return settings, planner

    def run(self, state: State, now: float) -> None:
        settings, planner = self.applied_to(state.settings, state.planner)
        if settings.driver != state.settings.driver:
            _check_open_actions(state, settings.driver)
        if self.tenancy is not None:
            self.tenancy.run(state, now)  # The last thing that can be refused.
        state.settings, state.planner = settings, planner
        state.ledger.operations = frozenset(settings.driver.operations)
        if settings.limits != state.ledger.limits:
            state.ledger.replace_limits(settings.limits, now)
        if settings.window is not None:
            state.wakeups.window = settings.window
            state.lifecycle.retune(settings.tuning)
            state.fences.review_soon()
            _retry_waiting(state)

    def size(self, state: State) -> int:
        actions = 0 if self.limits is None else len(state.ledger.records)
        return 1 + actions + (self.tenancy.size(state) if self.tenancy else 0)


def _given(new: T | None, old: T) -> T:
    return old if new is None else new


def _check_open_actions(state: State, new: Abilities) -> None:
    """Refuse a new driver that could not finish one of the open actions."""
    old, ledger = state.settings.driver, state.ledger
    for record in ledger.records.values():
        action, operation = record.action, record.action.operation
        fencing = action.is_fence and action.id in ledger.unsettled
        if operation in old.operations and operation not in new.operations:
            needed = f"the operation {operation}"
        elif fencing and old.can_fence(action.host) and not new.can_fence(action.host):
            needed = f"the fence agent of {action.host}"
        elif record.aborting and old.can_abort(operation) and not new.can_abort(operation):
            needed = "abort"
        else:
            continue
        raise Conflict(f"driver: {needed} cannot be removed before the end of {action}")


def _retry_waiting(state: State) -> None:
    """Have a cycle retry everything that waits. New requests still wait for their window."""
    inventory = state.inventory
    state.wakeups.wake(Wake.HOSTS_OR_QUEUES)
    for host in sorted(inventory.draining):
        reset_search(state, host)
    if inventory.unseen:
        oldest = min(inventory.vms[vm].requested_at for vm in inventory.unseen)
        state.wakeups.requested(len(inventory.unseen), oldest)
