"""A VM's membership of a group that stays together or apart."""

from __future__ import annotations

import attrs

from vmplan import values
from vmplan.errors import InputError, at


@attrs.frozen
class Group:
    """VMs that name the same group. Make one with `Group.together` or `Group.apart`."""

    name: str
    keep: str = "apart"
    """Either "together" or "apart"."""
    by: str | None = attrs.field(default=None, kw_only=True)
    """The host label whose values are the places, such as "rack". None: each host is a place."""
    limit: int = attrs.field(default=1, kw_only=True)
    """Apart: how many members may share a place."""
    domain: str | None = attrs.field(default=None, kw_only=True)
    """Apart: this member's fault domain. Only members of one domain may share a place."""
    hard: bool = attrs.field(default=True, kw_only=True)

    def __attrs_post_init__(self) -> None:
        values.name(self.name, "a group's name")
        with at(f"group {self.name}"):
            keep = values.name(self.keep, "keep").strip().lower()
            if keep not in ("together", "apart"):
                raise InputError(f"keep must be together or apart, not {values.shown(self.keep)}")
            for what, text in ("by", self.by), ("domain", self.domain):
                if text is not None:
                    values.name(text, what)
            limit = values.integer(self.limit, "limit", least=1)
            values.instance(self.hard, bool, "hard")
            if keep == "together" and (limit != 1 or self.domain is not None):
                raise InputError("only a group that keeps apart has a limit or domains")
            if limit != 1 and self.domain is not None:
                raise InputError("it has both a limit and domains; use a second group for one")
        object.__setattr__(self, "keep", keep)
        object.__setattr__(self, "limit", limit)

    def __str__(self) -> str:
        text = f"group {self.name} keeps {'its domains ' * bool(self.domain)}{self.keep}"
        text += f" by {self.by or 'host'}"
        return text + f", {self.limit} at most to each" * (self.limit > 1)

    @classmethod
    def together(cls, name: str, *, by: str | None = None, hard: bool = True) -> Group:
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
    ) -> Group:
        return cls(name, "apart", by=by, limit=limit, domain=domain, hard=hard)


def group_settings(group: Group) -> tuple[object, ...]:
    """What all members of one group must agree on."""
    return group.keep, group.by, group.limit, group.domain is None, group.hard
