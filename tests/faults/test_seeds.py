"""The quick set. `scripts/fault-sim` runs many more seeds."""

import os
import subprocess
import sys
from pathlib import Path

from tests.faults import known_seeds
from tests.faults.injector import Fault
from tests.faults.run import run_seed
from vmplan import Operation

SCRIPT = Path(__file__).parents[2] / "scripts" / "fault-sim"
QUICK = 30


def script(*arguments, hash_seed=0):
    return subprocess.run(
        [sys.executable, SCRIPT, *map(str, arguments)],
        env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
    )


def test_the_quick_set_passes_and_meets_every_kind_of_fault_and_of_work():
    work = "request release drain undrain cordon fence sync rebalance plan application"
    work += " decommission occupy facts announcement abort eviction progress"
    work += " snapshot observe configure wait checkpoint"
    kinds = {*Fault, *Operation, *work.split(), "console command", "owner deposed", "aborted job"}
    kinds |= {"migration for a move", "end by deadline", "end by ttl", "end by on_lost"}
    kinds |= {"migration for a resize", "action cancelled by its receipt", "resumed stream"}
    kinds |= {
        f"call of {call}" for call in ("stop", "start", "reboot", "move", "resize", "perform")
    }
    kinds |= {"drain of two hosts", "set", "expired command"}
    kinds |= {f"wait for a drain that is {end}" for end in ("done", "blocked", "called off")}
    kinds |= {"guest crashes, and is seen to", "failover", "outage"}
    kinds |= {"commit with a line of waiting VMs", "arrival on cells", "arrival on gpu"}
    kinds |= {"request or resize admitted under headroom"}
    useful = []
    for tried, seed in enumerate(known_seeds.to_try("quick set", 20 * QUICK), 1):
        run = run_seed(seed)
        assert run.failure is None, str(run)
        if met := kinds & (+run.counts).keys():
            kinds -= met
            useful.append(seed)
        if tried >= QUICK and not kinds:
            break
    assert not kinds, "these never happened"
    known_seeds.record("quick set", useful)


def test_a_seed_replays_exactly_in_another_process_and_under_another_hash_seed():
    run = max(map(run_seed, range(4)), key=lambda run: len(run.trace))
    replayed = script("--seed", run.seed, hash_seed=4711)
    assert replayed.stdout.splitlines() == str(run).splitlines()
    assert replayed.returncode == 0
    assert "fleet starts #" in replayed.stdout


def test_the_script_runs_a_range_of_seeds_on_a_pool():
    done = script("--first", 7, "--count", 3, "--jobs", 1)
    assert done.returncode == 0, done.stdout
    deploys = sum(run_seed(seed).counts["deploy"] for seed in (7, 8, 9))
    assert f" {deploys}  deploy\n" in done.stdout
    assert "3 of 3 seeds passed" in done.stdout
