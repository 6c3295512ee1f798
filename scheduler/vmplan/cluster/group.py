"""A VM's membership of a group that stays together or apart."""

from typing import Annotated, Self

import attrs

from vmplan import fields
from vmplan.errors import InputError
from vmplan.fields import Label, PositiveInt, either


@attrs.frozen(field_transformer=fields.checked("group {self.name}"))
class Group:
    """An affinity or anti-affinity rule, shared by the VMs that list a group of the same name.

    Make one with `Group.together` or `Group.apart`, and put it in `VM.groups`. All members must
    agree on its settings, except for the value of `domain`.
    """

    name: Annotated[str, Label("a group's name")]
    """The name that identifies the group."""
    keep: Annotated[str, either("together", "apart")] = "apart"
    """"together" or "apart"."""
    by: str | None = attrs.field(default=None, kw_only=True)
    """The topology key: a host label such as "rack".

    Hosts with the same value count as one place. With None, each host is a place.
    """
    limit: PositiveInt = attrs.field(default=1, kw_only=True)
    """For "apart": how many members may share a place."""
    domain: str | None = attrs.field(default=None, kw_only=True)
    """For "apart": this member's fault domain. Only members of one domain may share a place."""
    hard: bool = attrs.field(default=True, kw_only=True)
    """False makes the rule a preference."""

    def __attrs_post_init__(self) -> None:
        if self.keep == "together" and (self.limit != 1 or self.domain is not None):
            raise InputError(
                f"group {self.name}: only a group that keeps apart has a limit or domains"
            )
        if self.limit != 1 and self.domain is not None:
            raise InputError(
                f"group {self.name}: it has both a limit and domains; use a second group for one"
            )

    def __str__(self) -> str:
        keep = f"its domains {self.keep}" if self.domain else self.keep
        text = f"group {self.name} keeps {keep} by {self.by or 'host'}"
        return f"{text}, {self.limit} at most to each" if self.limit > 1 else text

    @classmethod
    def together(cls, name: str, *, by: str | None = None, hard: bool = True) -> Self:
        """Return a group whose members share a host, or with `by` the value of that label."""
        return cls(name, "together", by=by, hard=hard)

    @classmethod
    def apart(
        cls,
        name: str,
        *,
        by: str | None = None,
        limit: int = 1,
        domain: str | None = None,
        hard: bool = True,
    ) -> Self:
        """Return a group whose members have different hosts, or with `by` different labels."""
        return cls(name, "apart", by=by, limit=limit, domain=domain, hard=hard)


def group_settings(group: Group) -> tuple[object, ...]:
    """What all members of one group must agree on."""
    return group.keep, group.by, group.limit, group.domain is None, group.hard
