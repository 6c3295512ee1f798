"""The driver's folder among oned's remotes: a small script for each thing that oned may ask."""

import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from vmplan.errors import InputError, VmplanError

_HEAD = "#!/bin/sh\n# Written by `vmplan opennebula`.\n"


def default_folder() -> Path:
    location = os.environ.get("ONE_LOCATION")
    return Path(f"{location}/var" if location else "/var/lib/one", "remotes", "scheduler", "vmplan")


def write_folder(folder: Path, scripts: Mapping[str, Sequence[str]]) -> None:
    """Write a script that runs each subcommand, with its options."""
    # oned's PATH is not the operator's, and -P keeps its directory off the import path.
    command = [sys.executable, "-P", "-m", "vmplan", "opennebula"]
    write_scripts(
        folder,
        {n: f'exec {shlex.join([*command, n, *options])} "$@"\n' for n, options in scripts.items()},
    )


def write_scripts(folder: Path, scripts: Mapping[str, str]) -> None:
    """Write shell scripts, by name. Another driver's is never replaced."""
    try:
        for name in scripts:
            if os.path.lexists(folder / name) and not _is_ours(folder / name):
                raise InputError(f"{folder / name} belongs to another driver; choose a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for name, body in scripts.items():
            _replace(folder / name, _HEAD + body)
    except OSError as error:
        raise VmplanError(f"{folder}: cannot be written: {error.strerror}") from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()


def _replace(path: Path, text: str) -> None:
    """All at once, since oned may run it at any moment."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(os.fsencode(text))
        draft.chmod(0o755)
        draft.replace(path)
