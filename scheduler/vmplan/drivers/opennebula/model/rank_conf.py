"""Reads rank.conf, the settings of OpenNebula's rank scheduler, with that scheduler's rules."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from vmplan import values
from vmplan.cluster.rules import expressions
from vmplan.errors import InputError, at
from vmplan.formats.document import read_text

MAX_SETTINGS = 1_000

# The rank expression of each POLICY number. None means the setting's own RANK.
_POLICIES = {
    "DEFAULT_SCHED": ("RUNNING_VMS", "- RUNNING_VMS", "FREE_CPU", None, "PRIORITY"),
    "DEFAULT_DS_SCHED": ("- FREE_MB", "FREE_MB", None, "PRIORITY"),
    "DEFAULT_NIC_SCHED": ("USED_LEASES", "- USED_LEASES", None, "PRIORITY"),
}
_FIELDS = {
    "DEFAULT_SCHED": "host_rank",
    "DEFAULT_DS_SCHED": "datastore_rank",
    "DEFAULT_NIC_SCHED": "network_rank",
    "MAX_HOST": "max_host",
    "DIFFERENT_VNETS": "different_vnets",
    "MEMORY_SYSTEM_DS_SCALE": "memory_scale",
}
_GAP = re.compile(r"(?:\s++|#.*+)*+")
_COMMA = re.compile(",")
_NAME = re.compile(r"(\w++)[^\S\n]*+=[^\S\n]*+")
_VALUE = re.compile(r'"((?:[^"\\]++|\\.)*+)"|([^\s=#,\[\]"]*+)', re.DOTALL)

Value = str | dict[str, str]


@attrs.frozen(kw_only=True)
class RankConf:
    """The defaults are those of the file that OpenNebula ships."""

    max_host: int = 1
    """How many VMs one plan may send to a host. Zero means no limit."""
    host_rank: str = "- RUNNING_VMS"
    datastore_rank: str = "FREE_MB"
    network_rank: str = "- USED_LEASES"
    different_vnets: bool = True
    memory_scale: float = 0
    """The share of a VM's memory to reserve on its system datastore, for checkpoints."""
    warnings: tuple[str, ...] = ()


def find_conf(path: Path | None = None) -> RankConf:
    """Read `path`, or else OpenNebula's own rank.conf. Without either, return the defaults."""
    if path is None:
        location = os.environ.get("ONE_LOCATION")
        path = Path(f"{location}/etc" if location else "/etc/one", "schedulers", "rank.conf")
        try:
            path.lstat()
        except FileNotFoundError:
            return RankConf()
        except OSError:
            pass  # `read_conf` reports the error.
    return read_conf(path)


def read_conf(path: Path) -> RankConf:
    scanner = _Scanner(read_text(path))
    # The rank scheduler has no limit if the file leaves out MAX_HOST.
    conf, seen, warnings = RankConf(max_host=0), set(), []
    with at(path):
        for line, name, value in scanner.settings():
            if name in seen:
                warnings.append(f"In {path}, line {line}: {name} is set again; the first counts")
            elif name in _FIELDS:
                with at(f"line {line}"):
                    conf = attrs.evolve(conf, **{_FIELDS[name]: _setting(name, value)})  # type: ignore[arg-type]
                seen.add(name)
            elif name != "LOG":
                warnings.append(f"In {path}, line {line}: {values.shown(name)} is not a setting")
    return attrs.evolve(conf, warnings=tuple(warnings))


def _setting(name: str, value: Value) -> str | float:
    if name in _POLICIES:
        with at(name):
            return _rank(_POLICIES[name], value)
    if not isinstance(value, str):
        raise InputError(f"{name} takes one value, without brackets")
    if name == "MAX_HOST":
        return _whole_number(value, name)
    if name == "DIFFERENT_VNETS":
        if value.upper() not in ("YES", "NO"):
            raise InputError(f"{name} must be YES or NO, not {values.shown(value)}")
        return value.upper() == "YES"
    if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", value):
        raise InputError(f"{name} must be a number such as 0.5, not {values.shown(value)}")
    return values.number(float(value), name)


def _rank(policies: tuple[str | None, ...], value: Value) -> str:
    if not isinstance(value, dict) or "POLICY" not in value:
        raise InputError("it must have a POLICY in brackets, such as [ POLICY = 1 ]")
    if (policy := _whole_number(value["POLICY"], "POLICY")) >= len(policies):
        raise InputError(f"POLICY must be from 0 to {len(policies) - 1}, not {policy}")
    rank = policies[policy] or value.get("RANK")
    if rank is None:
        raise InputError(f"POLICY {policy} needs a RANK")
    return expressions.rank(rank).text


def _whole_number(value: str, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise InputError(f"{name} must be a whole number, zero or more, not {values.shown(value)}")
    return int(value)


class _Scanner:
    """OpenNebula's template syntax: `NAME = value` and `NAME = [ NAME = value, ... ]`."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("\r\n", "\n").replace("\r", "\n")
        self._pos = self._pairs = 0

    def settings(self) -> Iterator[tuple[int, str, Value]]:
        line, counted = 1, 0
        while self._peek():
            line, counted = line + self._text.count("\n", counted, self._pos), self._pos
            name = self._name()
            is_vector = self._text.startswith("[", self._pos)
            yield line, name, self._vector() if is_vector else self._value()

    def _vector(self) -> dict[str, str]:
        vector: dict[str, str] = {}
        self._pos += 1  # Past the bracket.
        while self._peek() != "]":
            name = self._name("NAME = value, or ]")
            vector.setdefault(name, self._value())
            if self._peek() != "]":
                self._consume(_COMMA, "a comma or ]")
        self._pos += 1  # Past the bracket.
        return vector

    def _name(self, wanted: str = "NAME = value") -> str:
        match = self._consume(_NAME, wanted)
        self._pairs += 1
        if self._pairs > MAX_SETTINGS:
            raise InputError(f"it has more than the limit of {MAX_SETTINGS:,} settings")
        return match[1].upper()

    def _value(self) -> str:
        match = self._consume(_VALUE)
        return match[2] if match[1] is None else match[1].replace('\\"', '"').strip()

    def _peek(self) -> str:
        """Skip spaces and comments, and return the next character without consuming it."""
        self._consume(_GAP)
        return self._text[self._pos : self._pos + 1]

    def _consume(self, pattern: re.Pattern[str], wanted: str = "a value") -> re.Match[str]:
        if match := pattern.match(self._text, self._pos):
            self._pos = match.end()
            return match
        line = self._text.count("\n", 0, self._pos) + 1
        rest = self._text[self._pos : self._pos + 80].partition("\n")[0]
        found = values.shown(rest) if rest else "the end"
        raise InputError(f"line {line}: expected {wanted}, not {found}")
