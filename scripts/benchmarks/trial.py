"""One measurement in a fresh process, so that it inherits no heap, cache or thread from another.

A trial is a function of this package that takes JSON arguments and returns figures by name. It
runs in a folder that is empty, unless it is given one.
"""

import asyncio
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1]
Figures = dict[str, float]

# An installed package has its bytecode. The others would point a trial at someone's database, or
# DBOS at its maker's servers.
_UNWANTED = "PYTHONDONTWRITEBYTECODE", "VMPLAN_", "DBOS", "OTEL_"


class TrialFailed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise TrialFailed(otherwise)


def python(*arguments: str, folder: str | Path, under: Sequence[str | Path] = ()) -> str:
    """Run this interpreter to its end, and return what it printed."""
    environment = {key: text for key, text in os.environ.items() if not key.startswith(_UNWANTED)}
    inherited = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    environment["PYTHONPATH"] = os.pathsep.join([str(SCRIPTS), *map(os.path.abspath, inherited)])
    command = [*under, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    require(done.returncode == 0, f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def trial(
    name: str, *arguments: object, folder: str | Path | None = None, postgres: bool = False
) -> Figures:
    """Run `module.function`; with `postgres`, beside a fresh server whose URL is in VMPLAN_DB."""
    under = [SCRIPTS / "test-postgres", "--exec"] if postgres else []
    with tempfile.TemporaryDirectory(prefix="vmplan-bench.") as empty:
        command = "-m", __name__, str(folder or empty), name, json.dumps(arguments)
        return json.loads(python(*command, folder=empty, under=under).splitlines()[-1])


def resident(*, peak: bool = False) -> float:
    """This process's memory in MiB. `getrusage` would count that of the process that began it."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024


def _main(folder: str, name: str, arguments: str) -> None:
    os.chdir(folder)
    module, function = name.split(".")
    run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    figures = run(*json.loads(arguments))
    print(json.dumps(asyncio.run(figures) if inspect.iscoroutine(figures) else figures))


if __name__ == "__main__":
    _main(*sys.argv[1:])
