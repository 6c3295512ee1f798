"""A controller's settings: when it plans, and how it treats failures and slow hosts."""

import attrs

from vmplan import fields
from vmplan.errors import InputError
from vmplan.fields import PositiveFloat, PositiveInt


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Window:
    """When the scheduler runs a cycle for new requests. By default it does so at once.

    A cycle starts once `count` new requests wait, or the oldest of them is `age` seconds old.
    """

    count: PositiveInt = 100
    """The number of new requests that starts a cycle."""
    age: float = 0
    """The seconds for which a new request may wait for others to join it."""
    retry: PositiveFloat = 60
    """The most seconds between two cycles while anything waits, and the longest backoff of a VM."""


def _at_most_one(_: object, field: "attrs.Attribute[float]", share: float) -> None:
    if share > 1:
        raise InputError(f"{field.name} is a share, from 0 to 1, not {share:g}")


@attrs.frozen(kw_only=True, field_transformer=fields.checked())
class Tuning:
    """Settings for retries, failing hosts, reservations and slow hosts."""

    attempts: PositiveInt = 8
    """After this many failed deploys a VM is parked, and after as many migrations it stays put."""
    strikes: PositiveInt = 3
    """A host counts as broken once this many VMs in a row fail on it and then start elsewhere.

    It then gets no new VMs for `rest` seconds.
    """
    rest: PositiveFloat = 60
    """Seconds for which a broken host first gets no new VMs.

    This doubles each time, up to 64-fold.
    """
    reserve_after: float = 2
    """Seconds that a VM waits for room before it reserves some against smaller VMs."""
    reserve_for: float = 300
    """Seconds that a reservation lasts while no room comes or is expected. Zero turns them off."""
    reserve_share: float = attrs.field(default=0.1, validator=_at_most_one)
    """The share of a cluster, from 0 to 1, that reservations may keep idle.

    One host is always allowed.
    """
    tolerance: float = 0.1
    """The difference in hosts' load within which the shorter queue of actions decides.

    It applies under "pack", and to migrations. 0.1 is ten percentage points.
    """
    stuck_after: PositiveFloat = 10
    """Seconds for which an action can hold a host's last slot before that host counts as stuck.

    Under "pack" it is six times as long.
    """
    warm_queue: PositiveInt = 12
    """The assumed length of an image download, in boots, until vmplan has timed one."""
