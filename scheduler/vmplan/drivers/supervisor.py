"""A supervisor process: runs one program, then prints its exit status and the tail of its output.

The supervisor outlives the service, so a restart neither breaks the program's output pipes nor
loses its result. It is run by its path, and imports nothing from vmplan.

Its arguments are the path of an abort file, a limit in seconds, and the program. Either of the
first two may be empty. Once the file exists, it ends the program as it does on SIGTERM.

A program with a limit must not act later. It is killed at the limit, even if the service is frozen,
and as soon as the service or the supervisor is gone.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import time

TAIL_BYTES = 4096
"""Bytes kept of each of the two output streams."""
_GRACE = 5
_PIPE = 2**20
_ABORT_POLL = 0.1

_children: list[int] = []


def command(
    program: list[str], *, abort_path: os.PathLike[str] | None = None, limit: float | None = None
) -> list[str]:
    """What to run, in a session of its own, to have a program supervised."""
    return [sys.executable, "-IS", __file__, str(abort_path or ""), str(limit or ""), *program]


def main(abort_path: str, limit: str, arguments: list[str]) -> dict[str, object]:
    began, service = time.monotonic(), os.getppid()
    # SIGTERM goes to the whole group. Whatever survives it is killed a little later.
    signal.signal(signal.SIGALRM, _kill)
    signal.signal(signal.SIGTERM, _terminate)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        child = _start(arguments, die_with_supervisor=bool(limit) and sys.platform == "linux")
    except OSError as error:
        return {"status": 127, "stdout": "", "stderr": f"cannot be started: {error.strerror}"}
    _children.append(child.pid)
    assert child.stdout is not None
    assert child.stderr is not None
    tails = {child.stdout.fileno(): b"", child.stderr.fileno(): b""}
    watched = [woken, *tails]
    status, aborted = None, False
    # Wait for the program to exit, not for EOF: a daemon that it started may keep the pipes open.
    while status is None:
        status = child.poll()
        if limit and (time.monotonic() - began >= float(limit) or os.getppid() != service):
            _kill()
        if status is None and not aborted and os.path.exists(abort_path):
            aborted = True
            os.killpg(0, signal.SIGTERM)
        for pipe in select.select(watched, [], [], _ABORT_POLL if status is None else 0)[0]:
            if not (data := os.read(pipe, _PIPE)):
                watched.remove(pipe)
            elif pipe in tails:
                tails[pipe] = (tails[pipe] + data)[-TAIL_BYTES - 1 :]
    if aborted:  # Even after a success, the signal may have hit what the program had started.
        status = -signal.SIGTERM
    stdout, stderr = map(_text, tails.values())
    return {"status": status, "stdout": stdout, "stderr": stderr}


def _start(arguments: list[str], *, die_with_supervisor: bool) -> subprocess.Popen[bytes]:
    """Start the program. With `die_with_supervisor`, the kernel kills its group when we exit."""
    if not die_with_supervisor:
        return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    # Nothing is written to this pipe, so its only event is that our end of it closes.
    read_end, _write_end = os.pipe()
    child = subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[read_end],
        process_group=0,
    )
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -child.pid)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
    return child


def _terminate(*_: object) -> None:
    signal.alarm(_GRACE)
    _forward(signal.SIGTERM)


def _kill(*_: object) -> None:
    _forward(signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)


def _forward(number: int) -> None:
    """Forward a signal to a program that has made its own process group, as timeout(1) does."""
    for pid in _children:
        with contextlib.suppress(OSError):
            os.killpg(pid, number)


def _text(tail: bytes) -> str:
    # Drop a truncated first line, which may have lost the keyword that marks a secret in it.
    if len(tail) > TAIL_BYTES:
        tail = tail.partition(b"\n")[2] or b"(a line too long to keep)"
    return tail.decode(errors="replace")


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], sys.argv[3:])), flush=True)
    if signal.alarm(0):
        _kill()
