"""The last release, taken from this repository's history, so that a run can measure it too."""

import io
import subprocess
import tarfile
from pathlib import Path

from benchmarks.trial import SCRIPTS, require

VERSION, COMMIT = "0.1.0", "89e64dc"


def unpack(folder: Path) -> Path:
    """Put its source and its own benchmarks into a folder, and return that."""
    command = ["git", "-C", SCRIPTS.parent, "archive", COMMIT, "scheduler", "scripts/benchmarks"]
    done = subprocess.run(command, capture_output=True)
    require(done.returncode == 0, f"this checkout lacks {VERSION}: {done.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder
