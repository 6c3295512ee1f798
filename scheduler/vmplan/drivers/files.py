"""Atomic file replacement, for files that another process or a later run may read."""

import os
import tempfile
from pathlib import Path


def replace_file(
    path: Path, content: bytes, *, mode: int | None = None, durable: bool = False
) -> None:
    """Write a file so that readers see all or none of it. By default, the umask sets the mode."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        if mode is not None:
            draft.chmod(mode)
        if durable:
            fsync(draft)
        draft.replace(path)


def fsync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
