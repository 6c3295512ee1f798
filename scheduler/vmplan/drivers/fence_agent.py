"""One host's fence agent: its settings, and the protocol that the standard agents speak.

An agent reads `name=value` lines on its standard input. No value is ever put in an argument or a
message. Agents echo them, in any encoding, so the output of one that may have been given a secret
is never shown. It is only searched for messages that are known beforehand.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from vmplan import values
from vmplan.drivers import process, supervisor
from vmplan.drivers.process import NoResult, Result
from vmplan.errors import InputError, at
from vmplan.formats import xml
from vmplan.formats.structure import unknown

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_RESERVED = frozenset({"action", "option", "help", "version"})
"""Options that would change what an agent does. `option` is the old name of `action`."""
_WAITS = frozenset({"delay", "power_wait"})
"""The options that make an agent sleep, for some seconds, in each power-off."""
_NOT_SECRET = _WAITS.union(
    ("ip", "ipaddr", "ipport", "plug", "port", "nodename", "status_file", "lanplus", "ssl", "ssh"),
    ("login_timeout", "power_timeout", "shell_timeout"),
)
"""The options that say which device is meant, and how to reach it. Any other may be a secret."""
_KNOWN_MESSAGES = (
    "cannot be started",
    "Unable to connect/login to fencing device",
    "Connection lost",
    "Connection timed out",
    "Timed out waiting to power OFF",
    "Unable to obtain correct plug status",
    "does not have the correct privileges",
    "Can not find VM UUID",
    "Unable to run",
    "You have to set login name",
    "You have to set login password",
    "You have to enter fence address",
    "You have to enter password",
    "You have to enter passphrase",
    "You have to enter plug number",
    "You have to enter a valid choice",
    "You have to use identity file together with ssh",
    "is not a valid time in seconds",
    "is not a valid integer",
)
"""Messages that are safe to show: the supervisor's, and those that the standard agents share."""
_OFF = re.compile(r"^\s*status:\s*off\s*$", re.IGNORECASE | re.MULTILINE)
_STATUS_OFF = 2
_SYSTEM_PATH = "/usr/sbin", "/sbin"


def _options(given: object) -> dict[str, str]:
    """Check an agent's options, and convert their values to text."""
    if not isinstance(given, Mapping):
        raise InputError("options must be a table of keys")
    options = {}
    for key, value in given.items():
        if not _NAME.fullmatch(key):
            raise InputError("options: a name may hold only letters, digits, - and _")
        if key.lower() in _RESERVED:
            raise InputError(f"options.{key} cannot be set; vmplan only ever powers a host off")
        if not isinstance(value, str | int):
            raise InputError(f"options.{key} must be text, a whole number, true or false")
        options[key] = value if isinstance(value, str) else str(int(value))
        if not options[key].isprintable():
            raise InputError(f"options.{key} has a line break, or another unprintable character")
    return options


@attrs.frozen(kw_only=True)
class AgentSettings:
    """One host's entry in a driver's `fence` table."""

    agent: str = attrs.field(repr=False)
    """The program, with no arguments: a name on the `PATH` or in `/usr/sbin` or `/sbin`, or a
    path from the folder of the settings file."""
    # Not typed, because cattrs's error for a wrong type would quote the value.
    options: Any = attrs.field(factory=dict, converter=_options, repr=False)
    """The agent's "STDIN parameters" by name, as text, whole numbers or booleans."""
    timeout: float = 60
    """Seconds for one run of the agent, after which it is killed."""

    def __attrs_post_init__(self) -> None:
        values.number(self.timeout, "timeout", positive=True)
        waits = {}
        for key, value in self.options.items():
            if _normalized(key) in _WAITS:
                with contextlib.suppress(ValueError):  # The agent checks its options' types.
                    waits[f"options.{key}"] = float(value)
        if sum(waits.values()) >= self.timeout:
            raise InputError(
                f"{' plus '.join(waits)} must be below the timeout of {self.timeout:g}s, "
                "at which the agent is killed"
            )


class Agent:
    def __init__(self, settings: AgentSettings, folder: Path) -> None:
        self.path = _find(settings.agent, folder)
        self.name = values.printable(Path(self.path).name)
        self.options: Mapping[str, str] = settings.options
        self.timeout, self._folder = settings.timeout, folder

    async def power_off(self) -> str:
        """Power the host off. Returns why that failed, or empty. Only `is_off` confirms it."""
        try:
            result = await self._run("off")
        except NoResult as error:
            return str(error)
        return self._describe("off", result) if result.status else ""

    async def is_off(self) -> bool:
        """Whether the agent reports the power as off. Raises `NoResult` if it cannot tell."""
        result = await self._run("status")
        # A shell, Python and some agents also exit with 2 for a mistake, so the words count too.
        if result.status == _STATUS_OFF and _OFF.search(result.stdout):
            return True
        if result.status != 0:
            raise NoResult(self._describe("status", result))
        return False

    async def check(self) -> None:
        """Have the agent validate its options, if it can. That contacts no device."""
        try:
            described = xml.document((await self._run("metadata")).stdout, "resource-agent")
        except (NoResult, InputError):
            return
        known = {_normalized(each.get("name", "")) for each in described.iterfind("*/parameter")}
        actions = {each.get("name") for each in described.iterfind("actions/action")}
        if actions and (missing := {"off", "status"} - actions):
            raise InputError(f"{self.name} has no action {min(missing)}, so it confirms nothing")
        for key in self.options:
            if known and _normalized(key) not in known and key != "nodename":
                with at(self.name):
                    raise unknown("option", key, sorted(known - _RESERVED))
        if "validate-all" in actions:
            try:
                result = await self._run("validate-all")
            except NoResult:
                return
            if result.status:
                raise InputError(self._describe("validate-all", result))

    async def _run(self, action: Literal["off", "status", "metadata", "validate-all"]) -> Result:
        # The action comes first, since an agent that misses it reboots the host.
        options = {"action": action, **({} if action == "metadata" else self.options)}
        lines = "".join(f"{key}={_quoted(value)}\n" for key, value in options.items())
        try:
            if action == "metadata":  # It touches no device, and prints more than a tail.
                return await process.run([self.path], lines, self._folder, self.timeout)
            command = supervisor.command([self.path], limit=self.timeout)
            ended = await process.run(command, lines, self._folder, self.timeout)
        except NoResult as error:
            raise NoResult(f"{self.name} {action} {error}") from None
        if (result := Result.parse(ended.stdout)).status is None:
            raise NoResult(f"{self.name} {action} did not finish in {self.timeout:g}s")
        return result

    def _describe(self, action: str, result: Result) -> str:
        output = f"{result.stdout}\n{result.stderr}"
        if _NOT_SECRET.issuperset(map(_normalized, self.options)) or not output.strip():
            return f"{self.name} {action} {result}"
        known = [message for message in _KNOWN_MESSAGES if message in output]
        known += [f"see options.{k}" for k in self.options if f"for {_flag(k)} " in output]
        said = "; ".join(known) or "its output is withheld, since it may hold a secret"
        return f"{self.name} {action} {Result(result.status)}: {said}"


def _find(program: str, folder: Path) -> str:
    """An agent's absolute path. A service's PATH often lacks `/usr/sbin`, so that is added."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *_SYSTEM_PATH])
    wanted = folder / program if os.sep in program else program
    if program.isprintable() and (found := shutil.which(wanted, path=path)):
        return os.path.abspath(found)
    first, *arguments = program.split() or [""]
    if arguments:  # They are not shown, since they may hold a password.
        raise InputError("agent must name a program alone; give its arguments as options")
    where = f"from {folder}" if os.sep in program else "on the PATH or in /usr/sbin"
    raise InputError(f"agent: {values.shown(first)} is not an executable file {where}")


def _normalized(option: str) -> str:
    return option.replace("-", "_")


def _quoted(value: str) -> str:
    """Quote a value that an agent would alter: it strips spaces, and one pair of quotes."""
    altered = value != value.strip() or (value.startswith('"') and value.endswith('"'))
    return f'"{value}"' if altered else value


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
