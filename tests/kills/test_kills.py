"""A few real kills. `scripts/kill-test` makes many more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kills.journal import Journal

SCRIPT = Path(__file__).parents[2] / "scripts" / "kill-test"


@pytest.fixture
def script(tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, SCRIPT, *arguments],
            env={**os.environ, "TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize(
    "store", [(), pytest.param(("--postgres",), marks=pytest.mark.postgres)], ids=["sqlite", "pg"]
)
def test_killed_controllers_lose_nothing_and_run_nothing_twice(script, store):
    done = script("--count", "4", *store)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 kills on" in done.stdout


def test_an_action_that_a_new_owner_sends_again_is_caught(script, tmp_path):
    done = script("--plant", "send-again")
    assert done.returncode == 1
    assert "it takes effect twice" in done.stdout
    (journal,) = tmp_path.glob("*/journal.jsonl")
    assert str(journal) in done.stdout


def test_an_entry_whose_writer_was_killed_half_way_never_happened(tmp_path):
    path, entries = tmp_path / "journal", []
    path.write_text('{"what": "first"}\n{"what": "to')
    journal = Journal(path, entries.append)
    journal.record("second")
    journal.close()
    assert entries == [{"what": "first"}, {"what": "second"}]
    assert path.read_text() == '{"what": "first"}\n{"what": "second"}\n'
