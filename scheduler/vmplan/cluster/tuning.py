"""A controller's settings: when it plans, and how it treats failures and slow hosts."""

import attrs

from vmplan import fields
from vmplan.fields import PositiveFloat, PositiveInt


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Window:
    """A cycle starts once `count` new requests wait, or the oldest of them is `age` seconds old."""

    count: PositiveInt = 100
    age: float = 0
    retry: PositiveFloat = 60
    """The longest time between two cycles while anything waits."""


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Tuning:
    attempts: PositiveInt = 8
    """Failed deploys after which a VM is parked, and failed migrations after which it stays."""
    strikes: PositiveInt = 3
    """A host is set aside after failing this many VMs in a row that then succeed elsewhere."""
    rest: PositiveFloat = 60
    """How long a host is first set aside. It doubles each time."""
    reserve_after: float = 2
    """How long a VM waits for room before it reserves a host."""
    reserve_for: float = 300
    """How long a VM's first reservation lasts. Each renewal doubles it. Zero turns them off."""
    tolerance: float = 0.1
    """A difference in load that a shorter queue outweighs, where start times do not decide."""
    stuck_after: PositiveFloat = 10
    """How long an action holds a host's last slot before that host counts as stuck."""
    warm_queue: PositiveInt = 12
    """How many boots a download is taken to last, until vmplan has timed one."""
