"""Write `format_1.sql`: a database with some of everything. Run `python -m tests.stores.format_1`.

Once format 1 is released the text never changes, since it stands for the users' databases.
"""

import asyncio
import contextlib
import sqlite3
import tempfile
from pathlib import Path

from tests.console.cloud import ask, cloud, vmplan
from vmplan.stores import schema

TEXT = Path(__file__).with_suffix(".sql")


def populated(path):
    """Hosts, VMs, plans, open and ended actions, and commands both answered and queued."""

    async def run():
        async with cloud(path):
            assert (await ask("pause", "west", "--db", path, "--wait", 100)).exit_code == 0

    asyncio.run(run())
    assert vmplan("cancel", 3, "--db", path).exit_code == 0
    return path


def main():
    assert len(schema.MIGRATIONS) == 1, "this version cannot write format 1"
    with tempfile.TemporaryDirectory() as folder:
        path = populated(Path(folder, "state.db"))
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("UPDATE owner SET process = 'pid 100 on controller'")
            marks = [
                f"PRAGMA application_id = {schema.APPLICATION_ID};",
                "PRAGMA user_version = 1;",
            ]
            TEXT.write_text("\n".join([*marks, *db.iterdump(), ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
