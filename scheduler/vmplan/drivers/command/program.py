"""One of the operator's programs: its argument template, how it is run, and its result.

No shell is involved. A value replaces its placeholder within one argument, and is not parsed again.
If the operator's own command passes an argument to a shell, only values without shell
metacharacters may go into that argument.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import attrs

from vmplan import values
from vmplan.drivers import process
from vmplan.drivers.process import NoResult, Result, tail
from vmplan.drivers.supervisor import command as supervised
from vmplan.drivers.threads import run_in_thread
from vmplan.errors import ActionFailed, InputError
from vmplan.formats.structure import unknown
from vmplan.plan.action import Action, Operation

ACCEPTED = 75
"""The exit status by which a program says that the action goes on in the background."""
INTERRUPTED = 124
"""Statuses from here up come from timeout(1), ssh, or a shell whose child was killed."""

_FIELDS = "id", "operation", "cause", "vm", "host", "source", "cluster", "epoch", "image"
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w.-]*)\}")
_RESOURCE, _ALLOCATION = "resources.", "allocation."
_EVICT = "{evict}"
"""An argument that stands for any number of arguments: one for each image to evict."""
_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh", "su", "runuser"})
_COMMAND_OPTION = re.compile(r"-[a-z]*c[a-z]*|--command")
_PLAIN = re.compile(r"[\w@%+=:,./-]*")
"""Characters that have no meaning to a shell, under any quoting."""


class Program:
    def __init__(self, arguments: list[str], folder: Path, *, for_action: bool = True) -> None:
        if not arguments or not arguments[0]:
            raise InputError("it must name a program")
        for argument in arguments:
            if "\0" in argument:
                raise InputError("an argument holds a NUL character")
            for name in filter(None, _PLACEHOLDER.findall(argument)):
                if not for_action:
                    raise InputError(f"it is run for no action, so there is no {{{name}}}")
                if name == "evict":
                    if argument != _EVICT:
                        raise InputError(f"{_EVICT} is a list, so it must be a whole argument")
                elif name not in _FIELDS and not name.startswith((_RESOURCE, _ALLOCATION)):
                    others = "evict", f"{_RESOURCE}memory", f"{_ALLOCATION}cells"
                    raise unknown("placeholder", name, [*_FIELDS, *others])
        program = arguments[0]
        found = shutil.which(folder / program if os.sep in program else program)
        if found is None:
            where = f"from {folder}" if os.sep in program else "on the PATH"
            raise InputError(f"{values.remark(program)!r} is not an executable file {where}")
        self.name = Path(program).name
        self._path = os.path.abspath(found)
        self._arguments = arguments[1:]
        self._shell_indexes = {index - 1 for index in _shell_arguments(arguments)}
        self._folder = folder

    async def run(
        self,
        message: Mapping[str, Any],
        result_file: IO[bytes],
        *,
        keep_running: Callable[[], bool],
        abort_path: Path | None = None,
    ) -> Result:
        """Run the program to its end, with the supervisor writing to `result_file`.

        `ActionFailed` means that the program never started. On cancellation, the program and its
        process group are killed and awaited, unless `keep_running()` is true. The supervisor
        kills them too, once a file exists at `abort_path`.
        """
        command = supervised([self._path, *self._filled(message)], abort_path=abort_path)
        try:
            with tempfile.TemporaryFile() as stdin:
                stdin.write(json.dumps(message).encode() + b"\n")
                stdin.seek(0)
                supervisor = subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=result_file,
                    stderr=subprocess.DEVNULL,
                    cwd=self._folder,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            raise ActionFailed(f"{self.name} cannot be started: {error}") from None
        ended = run_in_thread(_wait_and_reap, supervisor)
        try:
            await asyncio.wait([ended])
        finally:
            if supervisor.returncode is None and not keep_running():
                _signal_group(supervisor, signal.SIGTERM)
                # The program can still take effect, so wait, or a probe could report ABSENT.
                await asyncio.wait([ended])
        return Result.read(result_file)

    async def output(self, timeout: float) -> str:
        """Run a program without placeholders, and return its stdout. `NoResult` if it fails."""
        try:
            done = await process.run([self._path, *self._filled({})], "", self._folder, timeout)
        except NoResult as error:
            raise NoResult(f"{self.name} {error}") from None
        if done.status != 0:
            raise NoResult(f"{self.name} {Result(done.status, stderr=tail(done.stderr))}")
        return done.stdout

    def _filled(self, message: Mapping[str, Any]) -> list[str]:
        def fill(match: re.Match[str]) -> str:
            if (name := match[1]) is None:
                return match[0][0]
            if name in _FIELDS:
                return "" if message[name] is None else str(message[name])
            if name.startswith(_ALLOCATION):
                return ",".join(map(str, message["allocation"].get(name.partition(".")[2], ())))
            return f"{message['resources'].get(name.removeprefix(_RESOURCE), 0):.15g}"

        filled: list[str] = []
        for index, pattern in enumerate(self._arguments):
            if pattern == _EVICT:
                arguments = message.get("evict", [])
                inserted = [(pattern, image) for image in arguments]
            else:
                arguments = [_PLACEHOLDER.sub(fill, pattern)]
                inserted = [(m[0], fill(m)) for m in _PLACEHOLDER.finditer(pattern) if m[1]]
            if index in self._shell_indexes:
                for placeholder, value in inserted:
                    _check_shell_safe(placeholder, value)
            for argument in arguments:
                made_option = argument.startswith("-") and not pattern.startswith("-")
                if made_option and "--" not in self._arguments[:index]:
                    raise ActionFailed(
                        f"{self.name} would take {argument!r} for an option; "
                        f'put "--" before {pattern} in its arguments'
                    )
            filled += arguments
        return filled


def message_for(action: Action) -> dict[str, Any]:
    """The JSON that a program gets on stdin, which also fills its placeholders."""
    vm = action.spec
    message = {
        "id": action.id,
        "operation": action.operation,
        "cause": action.cause,
        "vm": action.vm,
        "host": action.host,
        "source": action.source,
        "cluster": action.cluster,
        "epoch": action.epoch,
        "image": vm.image if vm else action.image,
        "resources": dict(vm.resources) if vm else {},
        "allocation": dict(action.allocation),
        "data": action.data,
        "spec": attrs.asdict(vm) if vm else None,
    }
    if action.operation is Operation.PREFETCH:
        message["evict"] = list(action.evict)
    return message


def _check_shell_safe(placeholder: str, value: str) -> None:
    if not _PLAIN.fullmatch(value):
        raise ActionFailed(
            f"a shell would read {value!r} as code in the place of {placeholder}; "
            "pass it as an argument after the script, or pass the JSON on",
            blame="host" if placeholder in ("{host}", "{cluster}") else "vm",
        )


def _shell_arguments(arguments: list[str]) -> Iterator[int]:
    """The positions of the arguments that a shell reads: the script after -c, and all of ssh's."""
    in_shell = False
    for index, argument in enumerate(arguments):
        name = argument.rpartition("/")[2]
        if name == "ssh":
            yield from range(index + 1, len(arguments))
        elif in_shell and _COMMAND_OPTION.fullmatch(argument):
            for later in range(index + 1, len(arguments)):
                if not arguments[later].startswith("-"):
                    yield later
                    break
        if name in _SHELLS:
            in_shell = True


def _wait_and_reap(supervisor: subprocess.Popen[bytes]) -> None:
    # If the supervisor was killed, the program would keep running while its action counts as ended.
    if supervisor.wait() < 0:
        _signal_group(supervisor, signal.SIGKILL)


def _signal_group(supervisor: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(supervisor.pid, number)
