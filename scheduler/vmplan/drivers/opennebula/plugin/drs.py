"""A cluster's ONE_DRS settings, with the defaults of the one_drs.conf that OpenNebula ships."""

import re
from collections.abc import Mapping

import attrs

from vmplan import values
from vmplan.errors import InputError

_GOALS = {"balance": "spread", "pack": "pack"}
_WEIGHTS = {
    "CPU_WEIGHT": "cpu",
    "MEMORY_WEIGHT": "memory",
    "CPU_USAGE_WEIGHT": "cpu_usage",
    "DISK_WEIGHT": "disk",
    "NET_WEIGHT": "net",
}
_THRESHOLDS = ("MIGRATION_THRESHOLD", "HOST_MIGRATION_THRESHOLD")
_STORAGE = "DS_MIGRATION_THRESHOLD"
_KNOWN = {"AUTOMATION", "POLICY", "PREDICTIVE", _STORAGE, *_THRESHOLDS, *_WEIGHTS}
_NUMBER = re.compile(r"[0-9]{1,12}(\.[0-9]+)?")


@attrs.frozen(kw_only=True, eq=False)
class DRS:
    goal: str
    weights: Mapping[str, float]
    """By resource. All are positive, and they add up to one."""
    budget: int | None
    predictive: float
    """The weight of the forecast in a VM's usage, from 0 to 1."""
    warnings: list[str]


def read_drs(template: Mapping[str, str]) -> DRS:
    given = {name.upper(): text.strip() for name, text in template.items() if text.strip()}
    if (goal := _GOALS.get(given.get("POLICY", "balance").lower())) is None:
        raise InputError(f"POLICY must be balance or pack, not {values.shown(given['POLICY'])}")
    weights = {resource: _number(given, name) for name, resource in _WEIGHTS.items()}
    total = sum(weights.values())
    weights = {name: part / total for name, part in weights.items() if part} or {"cpu_usage": 1}
    limits = [int(_number(given, name)) for name in _THRESHOLDS if given.get(name, "-1") != "-1"]
    warnings = [f"{values.shown(name)} is not a setting" for name in given if name not in _KNOWN]
    if given.get(_STORAGE, "0") != "0":
        warnings.append(f"{_STORAGE} is ignored, since every VM keeps its datastore")
    return DRS(
        goal=goal,
        weights=weights if goal == "spread" else {"cpu": 0.5, "memory": 0.5},
        budget=min(limits, default=None),
        predictive=min(_number(given, "PREDICTIVE"), 1),
        warnings=warnings,
    )


def _number(given: Mapping[str, str], name: str) -> float:
    if not _NUMBER.fullmatch(text := given.get(name, "0")):
        wanted = "-1, or a number" if name in _THRESHOLDS else "a number"
        raise InputError(f"{name} must be {wanted} that is zero or more, not {values.shown(text)}")
    return float(text)
