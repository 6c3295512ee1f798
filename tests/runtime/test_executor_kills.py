"""A real process is killed again and again, on both sides of its commits and its driver's work."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from vmplan import Executor
from vmplan.state.persistence.tables import ACTIONS
from vmplan.stores.location import client_at
from vmplan.testing import FakeDriver

VICTIM = Path(__file__).with_name("executor_victim.py")
PLACES = ["in-transaction", "during-commit", "after-commit", "before-effect", "after-effect"]


def live(folder, life, place, count):
    """Run the victim until it stops or ends. Returns what it acknowledged, and its exit status."""
    command = [sys.executable, VICTIM, folder, str(life), place, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        acknowledged = []
        try:
            for line in run.stdout:
                if line == "stopped\n":
                    break
                acknowledged.append(line.strip())
            else:
                run.wait()
        finally:
            run.kill()
    return acknowledged, run.returncode


@pytest.mark.real_time
@pytest.mark.rule(16)
@pytest.mark.rule(3)
async def test_no_acknowledged_action_is_lost_and_none_runs_twice(tmp_path):
    dice, places, acknowledged = random.Random(7), PLACES * 3, []
    dice.shuffle(places)
    (tmp_path / "effects").touch()
    for life, place in enumerate(places):
        heard, status = live(tmp_path, life, place, dice.randint(1, 5))
        acknowledged += heard
        assert status == -signal.SIGKILL
        assert (await client_at(tmp_path / "db").snapshot()).rows[ACTIONS], "killed mid-plan"
    heard, status = live(tmp_path, "last", "nowhere", 0)
    acknowledged += heard
    assert status == 0

    effects = (tmp_path / "effects").read_text().splitlines()
    assert set(acknowledged) <= set(effects)
    ids = sorted(int(effect.split()[0]) for effect in effects)
    assert ids == list(range(1, len(ids) + 1))
    by_vm = {}
    for _, operation, vm in map(str.split, effects):
        by_vm.setdefault(vm, []).append(operation)
    assert all(operations == ["deploy", "migrate"] for operations in by_vm.values())
    assert len(by_vm) % 4 == 0, "a plan that was not acknowledged ran whole or not at all"

    async with Executor.open(tmp_path / "db", FakeDriver()) as executor:
        history = await executor.history(limit=10_000)
    assert sorted((r.action.id, r.state) for r in history) == [(i, "done") for i in ids]
    assert any(record.sends > 1 for record in history), "some kills fell before an effect"
