"""One of the operator's programs: its argument list, how it is started, and what it left.

No shell is involved. A value fills its place in one argument, and is never read again. Where the
operator's own command hands an argument to a shell, only plain values may fill it.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import attrs

from vmplan import credentials, values
from vmplan.drivers.threads import detached
from vmplan.errors import ActionFailed, InputError
from vmplan.formats.structure import unknown

_KEEPER = str(Path(__file__).with_name("keeper.py"))
_FIELDS = "id", "operation", "vm", "host", "source", "cluster", "epoch", "image"
_PLACE = re.compile(r"\{\{|\}\}|\{(\w[\w.-]*)\}")
_RESOURCE = "resources."
_SHOWN = 350
_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh", "su", "runuser"})
_RUN_TEXT = re.compile(r"-[a-z]*c[a-z]*|--command")
_PLAIN = re.compile(r"[\w@%+=:,./-]*")
"""What means nothing to a shell, however it is quoted."""


@attrs.frozen
class Result:
    status: int | None
    """Below zero for a signal, and None if the keeper itself was killed."""
    stdout: str = ""
    stderr: str = ""

    @classmethod
    def read(cls, record: IO[bytes]) -> "Result":
        record.seek(0)
        try:
            return cls(**json.load(record))
        except (ValueError, TypeError):
            return cls(None)

    def lines(self) -> list[str]:
        """The output, with credentials blanked."""
        # Before it is split, since a key has many lines.
        output = "\n".join(map(credentials.blanked, (self.stdout, self.stderr)))
        return list(filter(None, map(values.remark, output.split("\n"))))

    def __str__(self) -> str:
        if self.status is None:
            return "was killed"
        how = f"exited with {self.status}" if self.status >= 0 else f"got signal {-self.status}"
        output = " | ".join(self.lines())
        if len(output) > _SHOWN:
            output = f"...{output[-_SHOWN:]}"
        return f"{how}: {output}" if output else how


class Program:
    def __init__(self, arguments: list[str], folder: Path) -> None:
        if not arguments or not arguments[0]:
            raise InputError("it must name a program")
        for argument in arguments:
            if "\0" in argument:
                raise InputError("an argument holds a NUL character")
            for name in filter(None, _PLACE.findall(argument)):
                if name not in _FIELDS and not name.startswith(_RESOURCE):
                    raise unknown("placeholder", name, [*_FIELDS, f"{_RESOURCE}memory"])
        program = arguments[0]
        found = shutil.which(folder / program if os.sep in program else program)
        if found is None:
            where = f"from {folder}" if os.sep in program else "on the PATH"
            raise InputError(f"{values.remark(program)!r} is not an executable file {where}")
        self.name = Path(program).name
        self._path = os.path.abspath(found)
        self._arguments = arguments[1:]
        self._for_a_shell = {index - 1 for index in _shell_text(arguments)}
        self._folder = folder

    async def run(
        self, message: Mapping[str, Any], record: IO[bytes], *, spare: Callable[[], bool]
    ) -> Result:
        """Run to the end, which is written to `record`. `ActionFailed` means that it never began.

        A cancellation ends the program and its process group, and waits for that, unless `spare`
        says otherwise.
        """
        command = [sys.executable, "-IS", _KEEPER, self._path, *self._filled(message)]
        try:
            with tempfile.TemporaryFile() as stdin:
                stdin.write(json.dumps(message).encode() + b"\n")
                stdin.seek(0)
                keeper = subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=record,
                    stderr=subprocess.DEVNULL,
                    cwd=self._folder,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise ActionFailed(f"{self.name} cannot be started: {error}") from None
        ended = detached(lambda: _outlast(keeper))
        try:
            await asyncio.wait([ended])
        finally:
            if keeper.returncode is None and not spare():
                _signal_group(keeper, signal.SIGTERM)
                # Until it is gone it can take effect, so its action must not be found absent.
                await asyncio.wait([ended])
        return Result.read(record)

    def _filled(self, message: Mapping[str, Any]) -> list[str]:
        def fill(place: re.Match[str]) -> str:
            if (name := place[1]) is None:
                return place[0][0]
            if name in _FIELDS:
                return "" if message[name] is None else str(message[name])
            return f"{message['resources'].get(name.removeprefix(_RESOURCE), 0):.15g}"

        filled: list[str] = []
        for index, pattern in enumerate(self._arguments):
            for place in _PLACE.finditer(pattern) if index in self._for_a_shell else ():
                if place[1] and not _PLAIN.fullmatch(value := fill(place)):
                    raise ActionFailed(
                        f"a shell would read {value!r} as code in the place of {place[0]}; "
                        "pass it as an argument after the script, or pass the JSON on",
                        blame="host" if place[1] in ("host", "cluster") else "vm",
                    )
            filled.append(argument := _PLACE.sub(fill, pattern))
            made_option = argument.startswith("-") and not pattern.startswith("-")
            if made_option and "--" not in self._arguments[:index]:
                raise ActionFailed(
                    f"{self.name} would take {argument!r} for an option; "
                    f'put "--" before {pattern} in its arguments'
                )
        return filled


def _shell_text(arguments: list[str]) -> Iterator[int]:
    """The positions of the arguments that a shell reads: the script after -c, and all of ssh's."""
    in_shell = False
    for index, argument in enumerate(arguments):
        name = argument.rpartition("/")[2]
        if name == "ssh":
            yield from range(index + 1, len(arguments))
        elif in_shell and _RUN_TEXT.fullmatch(argument):
            rest = range(index + 1, len(arguments))
            yield from [later for later in rest if not arguments[later].startswith("-")][:1]
        in_shell |= name in _SHELLS


def _outlast(keeper: subprocess.Popen[bytes]) -> None:
    # With its keeper killed, a program would go on while its action counts as ended.
    if keeper.wait() < 0:
        _signal_group(keeper, signal.SIGKILL)


def _signal_group(keeper: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper.pid, number)
