"""What runs where in a `FakeDriver`'s infrastructure, and what each operation does to that."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, TypedDict, assert_never

import attrs

from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.plan.action import Action, Operation


@attrs.define
class Guest:
    """A VM that exists in a `FakeDriver`, as found in its `guests`."""

    host: str
    """The ID of the host that it is on."""
    spec: VM | None
    """Its description when it was deployed or last resized. None under an `Executor`."""
    state: Literal["running", "paused", "off", "crashed"] = "running"
    """Its power state."""
    why_crashed: str = ""
    """The reason that an inventory gives while it is `crashed`."""
    why_paused: str = ""
    """The reason that an inventory gives while it is `paused`."""

    @property
    def resources(self) -> Mapping[str, float]:
        """Its size, from `spec`. Empty if that is None."""
        return self.spec.resources if self.spec else {}


class SyncArguments(TypedDict):
    """The keyword arguments of `Controller.sync` that `FakeDriver.inventory` returns."""

    hosts: list[Host]
    running: dict[str, list[VM]]
    off: dict[str, list[VM]]
    crashed: dict[str, str]
    paused: dict[str, str]
    unreachable: dict[str, str]
    age: float


def take_effect(guests: dict[str, Guest], action: Action) -> None:
    """Do an action. A VM that is not among the guests is taken to be where the action says."""
    if action.is_fence:
        for guest in guests.values():
            if guest.host == action.host:
                guest.state = "off"
    if not action.vm:
        return
    guest = guests.setdefault(action.vm, Guest(action.source or action.host, action.spec))
    if not isinstance(action.operation, Operation):
        return
    match action.operation:
        case Operation.DEPLOY:
            guests[action.vm] = Guest(action.host, action.spec)
        case Operation.TERMINATE:
            if guest.host == action.host:
                del guests[action.vm]
        case Operation.MIGRATE:
            guest.host = action.host
        case Operation.POWEROFF:
            guest.state = "off"
        case Operation.RESUME | Operation.REBOOT:
            guest.state = "running"
        case Operation.RESIZE:
            guest.spec = action.spec
        case Operation.PREFETCH | Operation.FENCE:
            pass
        case _:
            assert_never(action.operation)


def inventory_of(
    guests: Mapping[str, Guest], hosts: Iterable[Host], lost: Collection[str]
) -> SyncArguments:
    hosts = list(hosts)
    reachable = [host.id for host in hosts if host.id not in lost]
    found = SyncArguments(
        hosts=hosts,
        running={host: [] for host in reachable},
        off={host: [] for host in reachable},
        crashed={},
        paused={},
        unreachable={host.id: "it does not answer" for host in hosts if host.id in lost},
        age=0,
    )
    for vm, guest in guests.items():
        if guest.spec is not None and guest.host in found["running"]:
            listed = found["running"] if guest.state in ("running", "paused") else found["off"]
            listed[guest.host].append(guest.spec)
            if guest.state == "crashed":
                found["crashed"][vm] = guest.why_crashed
            elif guest.state == "paused":
                found["paused"][vm] = guest.why_paused
    return found
