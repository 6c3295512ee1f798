"""A VM placement scheduler and plan executor in which a slow VM holds up only its own host.

The names here and in `vmplan.testing` are the public interface. Nothing else is.
"""

import importlib
from typing import TYPE_CHECKING

from vmplan.cluster.columns import HostColumns as HostColumns
from vmplan.cluster.facts import Facts as Facts
from vmplan.cluster.facts import Unmanaged as Unmanaged
from vmplan.cluster.group import Group as Group
from vmplan.cluster.host import Host as Host
from vmplan.cluster.host import HostUsage as HostUsage
from vmplan.cluster.host_status import HostState as HostState
from vmplan.cluster.record import VMState as VMState
from vmplan.cluster.record import VMStateName as VMStateName
from vmplan.cluster.tuning import Tuning as Tuning
from vmplan.cluster.tuning import Window as Window
from vmplan.cluster.vm import VM as VM
from vmplan.errors import ActionFailed as ActionFailed
from vmplan.errors import Closed as Closed
from vmplan.errors import Conflict as Conflict
from vmplan.errors import DatabaseInUse as DatabaseInUse
from vmplan.errors import EventsLost as EventsLost
from vmplan.errors import InputError as InputError
from vmplan.errors import NotFound as NotFound
from vmplan.errors import StoreError as StoreError
from vmplan.errors import VmplanError as VmplanError
from vmplan.plan.action import Action as Action
from vmplan.plan.action import Cause as Cause
from vmplan.plan.action import Operation as Operation
from vmplan.plan.action import Outcome as Outcome
from vmplan.plan.limits import Limits as Limits
from vmplan.plan.plans import PlanState as PlanState
from vmplan.plan.states import ActionRecord as ActionRecord
from vmplan.plan.states import ActionState as ActionState
from vmplan.plan.states import ActionStateName as ActionStateName
from vmplan.plan.submission import Plan as Plan
from vmplan.plan.submission import Reason as Reason
from vmplan.plan.submission import Receipt as Receipt
from vmplan.plan.submission import Refusal as Refusal
from vmplan.planners.rebalance.settings import Rebalancing as Rebalancing
from vmplan.tenants.application import Application as Application
from vmplan.tenants.application import ApplicationState as ApplicationState
from vmplan.tenants.application import Gang as Gang
from vmplan.tenants.application import TaskGroup as TaskGroup
from vmplan.tenants.queues import Queue as Queue
from vmplan.tenants.queues import Quota as Quota

if TYPE_CHECKING:
    from vmplan.console.status_view import StatusView as StatusView
    from vmplan.planners.diagnosis import WaitKind as WaitKind
    from vmplan.planners.diagnosis import WaitReason as WaitReason
    from vmplan.planners.rebalance.preview import HostLoad as HostLoad
    from vmplan.planners.rebalance.preview import Move as Move
    from vmplan.planners.rebalance.preview import Preview as Preview
    from vmplan.runtime.controller import Controller as Controller
    from vmplan.runtime.driver import Driver as Driver
    from vmplan.runtime.executor import Executor as Executor
    from vmplan.runtime.opening import Opening as Opening
    from vmplan.runtime.rebalancer import Rebalanced as Rebalanced
    from vmplan.runtime.streams import EventStream as EventStream
    from vmplan.simulation.preview import DrainPreview as DrainPreview
    from vmplan.simulation.preview import PreviewedMove as PreviewedMove
    from vmplan.simulation.preview import preview_drain as preview_drain
    from vmplan.state.persistence.tables import Owner as Owner
    from vmplan.state.queries.drain import Blocker as Blocker
    from vmplan.state.queries.drain import DrainFailure as DrainFailure
    from vmplan.state.queries.drain import DrainProgress as DrainProgress
    from vmplan.state.queries.drain import DrainStatus as DrainStatus
    from vmplan.state.queries.events import Checkpoint as Checkpoint
    from vmplan.state.queries.events import Event as Event
    from vmplan.state.queries.events import EventKind as EventKind
    from vmplan.state.queries.events import EventState as EventState
    from vmplan.state.queries.explain import Explanation as Explanation
    from vmplan.state.queries.images import ImageStatus as ImageStatus
    from vmplan.state.queries.longest_waits import Wait as Wait
    from vmplan.state.queries.protection import Unprotected as Unprotected
    from vmplan.state.queries.status import ClusterStatus as ClusterStatus
    from vmplan.state.queries.status import Held as Held
    from vmplan.state.queries.status import PlanStatus as PlanStatus
    from vmplan.state.queries.status import PoolStatus as PoolStatus
    from vmplan.state.queries.status import Reservation as Reservation
    from vmplan.state.queries.status import SaturatedHost as SaturatedHost
    from vmplan.state.queries.status import Status as Status
    from vmplan.state.queries.status import Trouble as Trouble
    from vmplan.state.queries.tenancy import ApplicationStatus as ApplicationStatus
    from vmplan.state.queries.tenancy import Usage as Usage
    from vmplan.state.queries.vms import VMStatus as VMStatus
    from vmplan.state.sync.report import Synced as Synced
else:
    # Loaded on first use: no embedder pays for rich, and no console command for the runtime.
    _LAZY = {
        "StatusView": "console.status_view",
        "WaitKind": "planners.diagnosis",
        "WaitReason": "planners.diagnosis",
        "HostLoad": "planners.rebalance.preview",
        "Move": "planners.rebalance.preview",
        "Preview": "planners.rebalance.preview",
        "Controller": "runtime.controller",
        "Driver": "runtime.driver",
        "Executor": "runtime.executor",
        "Opening": "runtime.opening",
        "Rebalanced": "runtime.rebalancer",
        "EventStream": "runtime.streams",
        "DrainPreview": "simulation.preview",
        "PreviewedMove": "simulation.preview",
        "preview_drain": "simulation.preview",
        "Owner": "state.persistence.tables",
        "Blocker": "state.queries.drain",
        "DrainProgress": "state.queries.drain",
        "DrainFailure": "state.queries.drain",
        "DrainStatus": "state.queries.drain",
        "Checkpoint": "state.queries.events",
        "Event": "state.queries.events",
        "EventKind": "state.queries.events",
        "EventState": "state.queries.events",
        "Explanation": "state.queries.explain",
        "ImageStatus": "state.queries.images",
        "ClusterStatus": "state.queries.status",
        "Held": "state.queries.status",
        "PlanStatus": "state.queries.status",
        "PoolStatus": "state.queries.status",
        "Reservation": "state.queries.status",
        "SaturatedHost": "state.queries.status",
        "Status": "state.queries.status",
        "Trouble": "state.queries.status",
        "Unprotected": "state.queries.protection",
        "Wait": "state.queries.longest_waits",
        "ApplicationStatus": "state.queries.tenancy",
        "Usage": "state.queries.tenancy",
        "VMStatus": "state.queries.vms",
        "Synced": "state.sync.report",
    }
    __all__ = [name for name, value in globals().items() if callable(value)] + list(_LAZY)

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'vmplan' has no attribute {name!r}")
        return getattr(importlib.import_module(f"vmplan.{_LAZY[name]}"), name)

    def __dir__():
        return [*globals(), *_LAZY]
