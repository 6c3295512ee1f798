"""A controller's settings: when it plans, and how it treats failures and slow hosts."""

import attrs

from vmplan import fields
from vmplan.errors import InputError
from vmplan.fields import PositiveFloat, PositiveInt


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Window:
    """A cycle starts once `count` new requests wait, or the oldest of them is `age` seconds old."""

    count: PositiveInt = 100
    age: float = 0
    retry: PositiveFloat = 60
    """The longest time between two cycles while anything waits."""


def _at_most_one(_: object, field: "attrs.Attribute[float]", share: float) -> None:
    if share > 1:
        raise InputError(f"{field.name} is a share, from 0 to 1, not {share:g}")


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Tuning:
    attempts: PositiveInt = 8
    """Failed deploys after which a VM is parked, and failed migrations after which it stays."""
    strikes: PositiveInt = 3
    """A host is set aside after failing this many VMs in a row that then succeed elsewhere."""
    rest: PositiveFloat = 60
    """How long a host is first set aside. It doubles each time."""
    reserve_after: float = 2
    """How long a VM waits for room before it reserves some."""
    reserve_for: float = 300
    """How long a reservation lasts while no room comes or is expected. Zero turns them off."""
    reserve_share: float = attrs.field(default=0.1, validator=_at_most_one)
    """The share of a cluster that reservations may hold idle, unless one host is more."""
    tolerance: float = 0.1
    """A difference in load that a shorter queue outweighs, where start times do not decide."""
    stuck_after: PositiveFloat = 10
    """How long an action holds a host's last slot before that host counts as stuck."""
    warm_queue: PositiveInt = 12
    """How many boots a download is taken to last, until vmplan has timed one."""
