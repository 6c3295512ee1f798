"""One measurement in a fresh process, so that it inherits no heap, cache or thread from another.

A trial is a function of this package that takes JSON arguments and returns figures by name. It
runs in an empty folder, unless it is given another.
"""

import asyncio
import functools
import importlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

SCRIPTS = Path(__file__).resolve().parents[1]
Figures = dict[str, float]
Results = dict[str, list[float]]
"""Figures by name, run by run."""

# Variables that no trial inherits. The first would stop bytecode from being cached. The others
# could point a trial at someone's database, or DBOS at its maker's servers.
_UNWANTED = "PYTHONDONTWRITEBYTECODE", "VMPLAN_", "DBOS", "OTEL_"


class TrialFailed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise TrialFailed(otherwise)


def python(
    *arguments: str, folder: str | Path, under: Sequence[str | Path] = (), path: Sequence[Path] = ()
) -> str:
    """Run this interpreter to its end, and return what it printed. Imports try `path` first."""
    environment = {key: text for key, text in os.environ.items() if not key.startswith(_UNWANTED)}
    inherited = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [*path, SCRIPTS, *inherited]))
    command = [*under, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    require(done.returncode == 0, f"python {' '.join(arguments)} failed:\n{done.stderr}")
    return done.stdout


def trial(
    name: str,
    *arguments: object,
    folder: str | Path | None = None,
    postgres: bool = False,
    path: Sequence[Path] = (),
) -> Figures:
    """Run `module.function`; with `postgres`, beside a fresh server whose URL is in VMPLAN_DB."""
    under = [SCRIPTS / "test-postgres", "--exec"] if postgres else []
    with tempfile.TemporaryDirectory(prefix="vmplan-bench.") as empty:
        command = "-m", __name__, str(folder or empty), name, json.dumps(arguments)
        return json.loads(python(*command, folder=empty, under=under, path=path).splitlines()[-1])


def deferred(name: str, *arguments: object, **options: object) -> Callable[[], Figures]:
    """A trial for `Bench.interleave` to run."""
    return functools.partial(trial, name, *arguments, **options)


@attrs.frozen
class Bench:
    """What the command line tells a row."""

    runs: int
    shrink: int = 1
    """What every size is divided by."""
    data: Path | None = None
    output: Path | None = None
    release: Path | None = None
    """Where the last release is unpacked, if it is to be measured too."""

    def released(self, run: Callable[..., Figures], *, own: bool = False) -> Callable[[], Figures]:
        """A trial on the last release. One that uses more than the public names takes its `own`.

        It does nothing unless the release is to be measured.
        """
        if self.release is None:
            return dict
        folders = ["scheduler", "scripts"] if own else ["scheduler"]
        return functools.partial(run, path=[self.release / name for name in folders])

    def interleave(self, *trials: Callable[[], Figures]) -> list[Results]:
        """Each trial's figures, run by run. The trials take turns, in alternating directions."""
        results = [defaultdict(list) for _ in trials]
        order = list(zip(trials, results, strict=True))
        for _ in range(self.runs):
            for run, result in order:
                for name, figure in run().items():
                    result[name].append(figure)
            order.reverse()
        return results

    def by_seed(self, *calls: Sequence[object]) -> list[Results]:
        """Each simulation's figures, seed by seed. Nothing is timed, so they share the machine.

        A call is the name of a trial and its arguments, before the seed and `shrink`.
        """
        seeds = range(1, self.runs + 1)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = [[pool.submit(trial, *call, n, self.shrink) for n in seeds] for call in calls]
            results = [[future.result() for future in each] for each in futures]
        return [{key: [run[key] for run in runs] for key in runs[0]} for runs in results]

    def data_with(self, *files: str) -> str:
        """The folder of public data, which must hold these files."""
        source = "docs/results.md says where the data comes from"
        require(self.data, f"it needs --data DIR, a folder with {', '.join(files)}; {source}")
        missing = [name for name in files if not (self.data / name).is_file()]
        require(not missing, f"{self.data} lacks {', '.join(missing)}; {source}")
        return str(self.data)


def resident(*, peak: bool = False) -> float:
    """This process's memory in MiB. `getrusage` would include the parent's peak."""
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
