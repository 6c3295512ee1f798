"""The files through which a restarted service finds the programs that the last one began.

Each action whose program was started has a result file until its result is reported. The file is
locked while the program runs, so that even a restarted service never finds the action absent.

An action that is being aborted has an abort file too, until what it left half done is undone. The
program's supervisor watches for that file, so the service never signals a stored process ID, which
may have passed to another process.
"""

import fcntl
import hashlib
import os
from pathlib import Path
from typing import IO

from vmplan.plan.action import Action


class ResultSpool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def result_path(self, action: Action) -> Path:
        # Add a hash, as IDs are unique only within a database. VM names may be unsafe in a path.
        return self.folder / f"{action.id}-{hashlib.sha256(str(action).encode()).hexdigest()[:16]}"

    def abort_path(self, action: Action) -> Path:
        return self.result_path(action).with_suffix(".abort")

    def create(self, path: Path) -> IO[bytes]:
        """Open a file that only this user can read, making it and the folder if need be."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))


def try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not try_lock(file)
    except FileNotFoundError:
        return False
