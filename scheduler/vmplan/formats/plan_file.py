"""Plan files, in JSON or TOML."""

from pathlib import Path

import attrs

from vmplan.errors import at
from vmplan.formats.document import read_document
from vmplan.formats.structure import structure
from vmplan.plan.action import DEFAULT_CLUSTER, Action, Operation
from vmplan.plan.submission import Plan


@attrs.frozen
class _ActionEntry:
    operation: Operation
    vm: str
    host: str
    source: str | None = None
    cluster: str = DEFAULT_CLUSTER
    priority: int = 0
    name: str | None = None
    after: list[str] = attrs.Factory(list)
    """Names and VMs alone. A number here is a VM's, as it is under `vm`."""


@attrs.frozen
class _PlanFile:
    actions: list[_ActionEntry]
    optimizes: str | None = None


def read_plan(path: Path) -> Plan:
    data = read_document(path)
    with at(path):
        file = structure(data, _PlanFile)
        actions = []
        for index, entry in enumerate(file.actions):
            with at(f"actions[{index}]"):
                actions.append(Action(**attrs.asdict(entry)))
        return Plan(actions, optimizes=file.optimizes)
