"""Measure vmplan beside its peers. docs/performance.md gives the method."""

import argparse
import json
import sys

from benchmarks import report
from benchmarks.rows import ROWS, Bench, million
from benchmarks.trial import TrialFailed

_RUNS = 3
_QUICK = 25


def _arguments() -> argparse.Namespace:
    rows = "".join(f"  {name:10}{row.__doc__}\n" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"rows:\n{rows}\nSimulated waits are measured by scripts/bench-wait.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="what to measure (default: all)")
    add("--runs", type=int, metavar="N", help=f"default: {_RUNS}; 1 for million, or with --quick")
    add("--quick", action="store_true", help=f"1/{_QUICK} of each size, and no verdicts")
    add("--json", action="store_true", help="print every run's figures as JSON")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if sys.platform != "linux":
        parser.error("it needs Linux, to read memory and hardware from /proc")
    return arguments


def main() -> int:
    """A missed target is a result. Only a trial that fails makes the exit status 1."""
    arguments = _arguments()
    machine, judged, lines, failed = report.machine(), not arguments.quick, [], []
    if not arguments.json:
        print(f"{machine}\n\n{report.HEAD}", flush=True)
    for name in dict.fromkeys(arguments.rows or ROWS):
        runs = arguments.runs or (1 if arguments.quick or ROWS[name] is million else _RUNS)
        try:
            for line in ROWS[name](Bench(runs, _QUICK if arguments.quick else 1)):
                lines.append({"row": name, **line.data(judged=judged)})
                if not arguments.json:
                    print(report.table_row(line.cells(judged=judged)), flush=True)
        except TrialFailed as error:
            failed.append(name)
            print(f"{name}: {error}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"machine": machine, "lines": lines, "failed": failed}, indent=2))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
