"""A process for `test_executor_kills.py` to kill. Arguments: folder, life, place, count.

Its infrastructure is a file with a line for each time that an action took effect. It prints each
acknowledgement. Once it has made one, it stops at its `count`th passing of `place` and says so.
"""

import asyncio
import functools
import os
import sqlite3
import sys
from pathlib import Path

from vmplan import Action, Executor, Limits, Outcome, Plan
from vmplan.stores import sqlite_file


def say(line):
    """One write for a whole line: the store's thread speaks too, and `print` would interleave."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


class Trap:
    def __init__(self, place, count):
        self.place, self.count, self.armed = place, count, False

    def passing(self, place, meanwhile=lambda: None):
        if self.armed and place == self.place:
            self.count -= 1
            if self.count == 0:
                say("stopped")
                meanwhile()
                sys.stdin.read()
                os._exit(1)  # The parent went away.

    def set_around_commits(self):
        def trapped(connection, sql, *parameters):
            execute = functools.partial(sqlite3.Connection.execute, connection, sql, *parameters)
            if sql != "COMMIT":
                return execute()
            self.passing("in-transaction")
            self.passing("during-commit", execute)  # In a race with the kill.
            cursor = execute()
            self.passing("after-commit")
            return cursor

        sqlite_file._Connection.execute = trapped


class FileDriver:
    """Not idempotent: an action that is sent twice takes effect twice."""

    def __init__(self, path, trap):
        self.path, self.trap = path, trap

    async def apply(self, action):
        self.trap.passing("before-effect")
        with self.path.open("a") as file:
            print(action.id, action.operation, action.vm, file=file)
        self.trap.passing("after-effect")
        return Outcome.DONE

    async def probe(self, action):
        ids = [int(line.split()[0]) for line in self.path.read_text().splitlines()]
        return Outcome.DONE if action.id in ids else Outcome.ABSENT


def plan(name):
    actions = []
    for index in range(4):
        vm, source, host = f"{name}.{index}", f"h{index}", f"h{index + 1}"
        actions += [Action.deploy(vm, host=source), Action.migrate(vm, source=source, host=host)]
    return Plan(actions)


async def main(folder, life, place, count):
    trap = Trap(place, int(count))
    trap.set_around_commits()
    driver = FileDriver(Path(folder, "effects"), trap)
    async with Executor.open(Path(folder, "db"), driver, limits=Limits(per_host=2)) as executor:
        for number in range(3):
            for action in (await executor.submit(plan(f"vm{life}.{number}"))).accepted:
                say(f"{action.id} {action.operation} {action.vm}")
            trap.armed = True
        await executor.idle()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
