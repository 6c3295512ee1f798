"""A cluster's ONE_DRS settings, with the defaults of the one_drs.conf that OpenNebula ships."""

import re
from collections.abc import Mapping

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


class DRS:
    def __init__(self, template: Mapping[str, str]) -> None:
        given = {name.upper(): text.strip() for name, text in template.items() if text.strip()}
        if (policy := given.get("POLICY", "balance")).lower() not in _GOALS:
            raise InputError(f"POLICY must be balance or pack, not {values.shown(policy)}")
        self.goal = _GOALS[policy.lower()]
        parts = {resource: _number(given, name) for name, resource in _WEIGHTS.items()}
        total = sum(parts.values())
        weights = {name: part / total for name, part in parts.items() if part} or {"cpu_usage": 1}
        self.weights = weights if self.goal == "spread" else {"cpu": 0.5, "memory": 0.5}
        """By resource. All are positive, and they add up to one."""
        limited = [name for name in _THRESHOLDS if given.get(name, "-1") != "-1"]
        self.budget = min((int(_number(given, name)) for name in limited), default=None)
        self.predictive = min(_number(given, "PREDICTIVE"), 1)
        """The weight of the forecast in a VM's usage, from 0 to 1."""
        self.warnings = [f"{values.shown(n)} is not a setting" for n in given if n not in _KNOWN]
        if given.get(_STORAGE, "0") != "0":
            self.warnings.append(f"{_STORAGE} is ignored, since every VM keeps its datastore")


def _number(given: Mapping[str, str], name: str) -> float:
    if not _NUMBER.fullmatch(text := given.get(name, "0")):
        wanted = "-1, or a number" if name in _THRESHOLDS else "a number"
        raise InputError(f"{name} must be {wanted} that is zero or more, not {values.shown(text)}")
    return float(text)
