"""The seeds that each test tries first, since they served it when they were last recorded.

Any change to the scheduler may deal the faults anew. A test then searches, and only takes longer.
With VMPLAN_RECORD_SEEDS=1, and in one process, the tests store what they have found.
"""

import json
import os
from pathlib import Path

_FILE = Path(__file__).with_suffix(".json")


def to_try(test: str, most: int) -> list[int]:
    """The known seeds of a test, and then the others below `most`."""
    return list(dict.fromkeys([*json.loads(_FILE.read_text()).get(test, ()), *range(most)]))


def record(test: str, seeds: list[int]) -> None:
    if os.environ.get("VMPLAN_RECORD_SEEDS"):
        known = json.loads(_FILE.read_text()) | {test: seeds}
        lines = (f'  "{name}": {known[name]}' for name in sorted(known) if known[name] != [0])
        _FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
