"""Measure vmplan beside its peers. docs/performance.md gives the method."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks import manual, release, report
from benchmarks.rows import ROWS
from benchmarks.suites import SUITES
from benchmarks.trial import Bench, TrialFailed

_ALL = ROWS | SUITES
_RUNS = 3
_OTHER_RUNS = {"failover": 10, "gpus": 5, "drains": 1} | dict.fromkeys(
    ["million", "tenfold", "rules", "packing", "cells", "alibaba", "balance", "hbal", "headroom"], 1
)
_QUICK = 25


def _listing(rows: Mapping[str, Callable[..., object]]) -> str:
    return "".join(f"  {name:12}{row.__doc__}\n" for name, row in rows.items())


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"default rows:\n{_listing(ROWS)}\nonly when named:\n{_listing(SUITES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="what to measure (default: the default rows)")
    add("--runs", type=int, metavar="N", help=f"default: {_RUNS} for most rows; 1 with --quick")
    add("--quick", action="store_true", help=f"1/{_QUICK} of each size, and no verdicts")
    add(
        "--release", action="store_true", help=f"measure {release.VERSION} too, in the default rows"
    )
    add("--json", action="store_true", help="print every run's figures as JSON")
    add("--data", type=_folder, metavar="DIR", help="the folder with the public data's files")
    add("--output", type=_folder, metavar="DIR", help="for alibaba's scenario and verdicts")
    add("--manual", action="store_true", help="write the figures into docs/results.md")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in _ALL]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(_ALL)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.manual and (arguments.quick or not {*arguments.rows} <= manual.BLOCKS.keys()):
        parser.error(f"--manual takes full runs of {', '.join(manual.BLOCKS)}")
    if arguments.manual:
        arguments.rows = arguments.rows or list(manual.BLOCKS)
    if sys.platform != "linux":
        parser.error("it needs Linux, to read memory and hardware from /proc")
    return arguments


def main() -> int:
    """A missed target is a result. Only a trial that fails makes the exit status 1."""
    arguments = _arguments()
    with tempfile.TemporaryDirectory(prefix="vmplan-release.") as folder:
        try:
            old = release.unpack(Path(folder)) if arguments.release else None
        except TrialFailed as error:
            sys.exit(str(error))
        return _measure(arguments, old)


def _measure(arguments: argparse.Namespace, old: Path | None) -> int:
    machine, judged, lines, failed = report.machine(), not arguments.quick, [], []
    if not arguments.json:
        print(f"{machine}\n\n{report.HEAD}", flush=True)
    for name in dict.fromkeys(arguments.rows or ROWS):
        runs = arguments.runs or (1 if arguments.quick else _OTHER_RUNS.get(name, _RUNS))
        bench = Bench(runs, _QUICK if arguments.quick else 1, arguments.data, arguments.output, old)
        try:
            found = []
            for line in _ALL[name](bench):
                found.append(line)
                lines.append({"row": name, **line.data(judged=judged)})
                if not arguments.json:
                    print(report.table_row(line.cells(judged=judged)), flush=True)
            if arguments.manual:
                manual.renew(name, found)
        except TrialFailed as error:
            failed.append(name)
            print(f"{name}: {error}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"machine": machine, "lines": lines, "failed": failed}, indent=2))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
