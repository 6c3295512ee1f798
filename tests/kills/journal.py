"""A file of JSON lines that outlives every owner: all that they were asked, answered and did.

The fleet and the checker are both rebuilt from it, and it is the trace of a failed run.
"""

import contextlib
import fcntl
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Entry = dict[str, Any]


class Journal:
    def __init__(self, path: Path, apply: Callable[[Entry], None]) -> None:
        """`apply` gets each entry once and in order, whichever process wrote it."""
        self._file = path.open("a+b", buffering=0)
        self._apply = apply
        self._offset = 0

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Catch up with the other processes, and keep them from writing meanwhile."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            self._file.seek(self._offset)
            *lines, torn = self._file.readall().split(b"\n")
            self._offset = self._file.tell() - len(torn)
            if torn:  # Its writer was killed, so the entry never happened.
                self._file.truncate(self._offset)
            for line in lines:
                self._apply(json.loads(line))
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def append(self, what: str, **fields: Any) -> None:
        """Call this inside `locked`."""
        line = json.dumps({"what": what, **fields}).encode() + b"\n"
        self._offset += self._file.write(line)
        self._apply(json.loads(line))

    def record(self, what: str, **fields: Any) -> None:
        with self.locked():
            self.append(what, **fields)
