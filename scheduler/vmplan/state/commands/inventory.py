"""Commands by which a back end reports what it sees."""

from collections.abc import Mapping
from typing import Annotated, get_args

import attrs

from vmplan import fields
from vmplan.cluster.resources import checked
from vmplan.fields import Label
from vmplan.state.commands.base import Command
from vmplan.state.observations import Seen, observe
from vmplan.state.state import State
from vmplan.state.sync.hosts import sync
from vmplan.state.sync.report import InventoryReport, Synced


@attrs.frozen
class Sync(Command[Synced]):
    """Apply a back end's inventory."""

    report: InventoryReport

    def run(self, state: State, now: float) -> Synced:
        return sync(state, self.report, now)

    def size(self, state: State) -> int:
        # What a report leaves out counts too: such a host is lost, and such a VM may be gone.
        return max(self.report.size, len(state.inventory.hosts) + len(state.inventory.vms))


@attrs.frozen(field_transformer=fields.checked())
class Observe(Command[bool]):
    """Record one observation of one VM. Returns whether its state changed."""

    vm: str
    seen: Annotated[Seen, fields.one_of(*get_args(Seen))]
    host: str | None
    detail: fields.Remark

    def run(self, state: State, now: float) -> bool:
        return observe(state, self.vm, self.seen, self.host, self.detail, now)


@attrs.frozen(field_transformer=fields.checked("host {self.host}"))
class Occupy(Command[bool]):
    """Record how much of a host is used by load from elsewhere. Returns whether that changed."""

    host: Annotated[str, Label("host")]
    occupied: Annotated[Mapping[str, float], checked]

    def run(self, state: State, now: float) -> bool:
        changed = state.inventory.book(self.host).host.occupied != self.occupied
        state.inventory.occupy(self.host, self.occupied, now)
        return changed
