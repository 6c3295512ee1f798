"""A VM placement scheduler and plan executor in which a slow VM holds up only its own host.

The names here and in `vmplan.testing` are the public interface. Nothing else is.
"""

import importlib
from typing import TYPE_CHECKING

from vmplan.cluster.columns import HostColumns
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.group import Group
from vmplan.cluster.host import Host
from vmplan.cluster.host_status import HostState
from vmplan.cluster.record import VMState
from vmplan.cluster.tuning import Tuning, Window
from vmplan.cluster.vm import VM
from vmplan.errors import ActionFailed, Closed, DatabaseInUse, InputError, StoreError, VmplanError
from vmplan.plan.action import Action, Cause, Operation, Outcome
from vmplan.plan.limits import Limits
from vmplan.plan.plans import PlanState
from vmplan.plan.states import ActionRecord, ActionState
from vmplan.plan.submission import Plan, Reason, Receipt, Refusal
from vmplan.planners.rebalance.settings import Rebalancing
from vmplan.tenants.application import Application, ApplicationState, Gang, TaskGroup
from vmplan.tenants.queues import Queue, Quota

if TYPE_CHECKING:
    from vmplan.console.status_view import StatusView
    from vmplan.runtime.controller import Controller
    from vmplan.runtime.driver import Driver
    from vmplan.runtime.executor import Executor
    from vmplan.simulation.preview import preview_drain
    from vmplan.state.queries.events import Event
    from vmplan.state.queries.explain import Explanation
    from vmplan.state.queries.status import Status
    from vmplan.state.sync.report import Synced
else:
    # Loaded on first use: no embedder pays for rich, and no console command for the runtime.
    _LAZY = {
        "StatusView": "console.status_view",
        "Controller": "runtime.controller",
        "Driver": "runtime.driver",
        "Executor": "runtime.executor",
        "preview_drain": "simulation.preview",
        "Event": "state.queries.events",
        "Explanation": "state.queries.explain",
        "Status": "state.queries.status",
        "Synced": "state.sync.report",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'vmplan' has no attribute {name!r}")
        return getattr(importlib.import_module(f"vmplan.{_LAZY[name]}"), name)

    def __dir__():
        return [*globals(), *_LAZY]


__all__ = [
    "VM",
    "Action",
    "ActionFailed",
    "ActionRecord",
    "ActionState",
    "Application",
    "ApplicationState",
    "Cause",
    "Closed",
    "Controller",
    "DatabaseInUse",
    "Driver",
    "Event",
    "Executor",
    "Explanation",
    "Facts",
    "Gang",
    "Group",
    "Host",
    "HostColumns",
    "HostState",
    "InputError",
    "Limits",
    "Operation",
    "Outcome",
    "Plan",
    "PlanState",
    "Queue",
    "Quota",
    "Reason",
    "Rebalancing",
    "Receipt",
    "Refusal",
    "Status",
    "StatusView",
    "StoreError",
    "Synced",
    "TaskGroup",
    "Tuning",
    "Unmanaged",
    "VMState",
    "VmplanError",
    "Window",
    "preview_drain",
]
