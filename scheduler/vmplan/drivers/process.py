"""A program's result, and the running of a short program within a time limit.

Unlike the command driver's actions, such a program is safe to repeat, and so it is ended with the
call that started it.
"""

import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import anyio
import attrs
from anyio.abc import Process

from vmplan import credentials, values
from vmplan.drivers.supervisor import TAIL_BYTES
from vmplan.errors import VmplanError

MAX_OUTPUT = 64 * 2**20
"""The most bytes that a program may print on each of its two streams."""
_POLL = 0.2
_MAX_SHOWN = 350


class NoResult(VmplanError):
    """A program did not run to its end. The message reads on from the program's name."""


@attrs.frozen
class Result:
    status: int | None
    """Negative for a signal, and None if its supervisor was killed."""
    stdout: str = ""
    stderr: str = ""

    @classmethod
    def read(cls, result_file: IO[bytes]) -> "Result":
        result_file.seek(0)
        return cls.parse(result_file.read())

    @classmethod
    def parse(cls, printed: str | bytes) -> "Result":
        """Parse what a supervisor has printed. Anything unreadable counts as killed."""
        try:
            return cls(**json.loads(printed))
        except (ValueError, TypeError):
            return cls(None)

    def lines(self) -> list[str]:
        """The output, with credentials blanked."""
        # Blank before splitting, since a private key spans many lines.
        output = "\n".join(map(credentials.blanked, (self.stdout, self.stderr)))
        return list(filter(None, map(values.remark, output.split("\n"))))

    def __str__(self) -> str:
        if self.status is None:
            return "was killed"
        how = f"exited with {self.status}" if self.status >= 0 else f"got signal {-self.status}"
        output = " | ".join(self.lines())
        if len(output) > _MAX_SHOWN:
            output = f"...{output[-_MAX_SHOWN:]}"
        return f"{how}: {output}" if output else how


def tail(output: str) -> str:
    """The last whole lines of an output. Half a line may hold half a secret."""
    return output if len(output) <= TAIL_BYTES else output[-TAIL_BYTES:].partition("\n")[2]


async def run(command: Sequence[str], stdin: str, folder: Path, timeout: float) -> Result:
    """Run a program. On a timeout or a cancellation, kill its process group and wait for it."""
    with contextlib.ExitStack() as stack:
        try:
            # Files and not pipes, which a daemon that the program starts would keep open.
            stdout = stack.enter_context(tempfile.TemporaryFile())
            stderr = stack.enter_context(tempfile.TemporaryFile())
            process = await anyio.open_process(
                command, stdout=stdout, stderr=stderr, cwd=folder, start_new_session=True
            )
        except OSError as error:
            raise NoResult(f"cannot be started: {error.strerror}") from None
        try:
            with anyio.fail_after(timeout):
                status = await _wait(process, stdin, [stdout, stderr])
        except TimeoutError:
            raise NoResult(f"did not finish in {timeout:g}s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            with anyio.CancelScope(shield=True):
                await process.aclose()
        return Result(status, _text(stdout), _text(stderr))


async def _wait(process: Process, stdin: str, outputs: Sequence[IO[bytes]]) -> int:
    assert process.stdin is not None
    with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
        await process.stdin.send(stdin.encode())
        await process.stdin.aclose()
    status = None
    while status is None:
        with anyio.move_on_after(_POLL):
            status = await process.wait()
        if any(os.fstat(output.fileno()).st_size > MAX_OUTPUT for output in outputs):
            raise NoResult(f"printed more than the limit of {MAX_OUTPUT // 2**20} MiB")
    return status


def _text(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read(MAX_OUTPUT).decode(errors="replace")
