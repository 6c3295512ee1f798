"""A controller's settings: when it plans, and how it treats failures and slow hosts."""

import attrs

from vmplan import values


@attrs.frozen(kw_only=True)
class Window:
    """A cycle starts once `count` new requests wait, or the oldest of them is `age` seconds old."""

    count: int = 100
    age: float = 0
    retry: float = 60
    """The longest that a waiting VM goes without another try."""

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "count", values.integer(self.count, "count", least=1))
        object.__setattr__(self, "age", values.number(self.age, "age"))
        object.__setattr__(self, "retry", values.number(self.retry, "retry", positive=True))


@attrs.frozen(kw_only=True)
class Tuning:
    attempts: int = 8
    """Failed deploys after which a VM is parked, and failed migrations after which it stays."""
    strikes: int = 3
    """How many VMs a host must fail in a row, that then succeed elsewhere, to be set aside."""
    rest: float = 60
    """How long a host is first set aside. It doubles each time."""
    reserve_after: float = 2
    """How long a VM waits for room before it reserves a host."""
    reserve_for: float = 300
    """How long its first reservation lasts. Each next one lasts twice as long. Zero: none."""
    tolerance: float = 0.1
    """The difference in load within which a free slot decides between two hosts."""
    stuck_after: float = 10
    """How long an action holds a host's last slot before the deploys behind it go elsewhere."""
    warm_queue: int = 12
    """How many rounds of actions a VM would sooner wait for than download its image."""

    def __attrs_post_init__(self) -> None:
        for key in "attempts", "strikes", "warm_queue":
            object.__setattr__(self, key, values.integer(getattr(self, key), key, least=1))
        for key in "rest", "reserve_after", "reserve_for", "tolerance", "stuck_after":
            positive = key in ("rest", "stuck_after")
            object.__setattr__(self, key, values.number(getattr(self, key), key, positive=positive))
