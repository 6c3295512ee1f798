"""Writes the driver's folder among oned's remotes: one shell script for each scheduler action."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from vmplan.drivers.files import replace_file
from vmplan.errors import InputError, VmplanError

_HEAD = "#!/bin/sh\n# Written by `vmplan opennebula`.\n"


def default_folder() -> Path:
    location = os.environ.get("ONE_LOCATION")
    return Path(f"{location}/var" if location else "/var/lib/one", "remotes", "scheduler", "vmplan")


def write_folder(folder: Path, scripts: Mapping[str, Sequence[str]]) -> None:
    """Write one script for each subcommand in `scripts`, which maps a name to its options."""
    # oned has its own PATH, hence the full path. -P keeps oned's directory off the import path.
    command = [sys.executable, "-P", "-m", "vmplan", "opennebula"]
    lines = {name: shlex.join([*command, name, *options]) for name, options in scripts.items()}
    write_scripts(folder, {name: f'exec {line} "$@"\n' for name, line in lines.items()})


def write_scripts(folder: Path, scripts: Mapping[str, str]) -> None:
    """Write shell scripts by name. Refuses to replace a script that vmplan did not write."""
    try:
        for name in scripts:
            if os.path.lexists(folder / name) and not _is_ours(folder / name):
                raise InputError(f"{folder / name} belongs to another driver; choose a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for name, body in scripts.items():
            replace_file(folder / name, os.fsencode(_HEAD + body), mode=0o755)
    except OSError as error:
        raise VmplanError(f"{folder}: cannot be written: {error.strerror}") from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()
