"""Running `configure` so that a call which fails has changed nothing.

After a failed commit the writer loads the state again, under the last committed settings. Queues
and quotas come from the database, though, where the commit may have landed. They are then put back.
"""

import asyncio
import functools

from vmplan.errors import StoreError
from vmplan.runtime.writer import Writer
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.persistence.rows import tree_data
from vmplan.state.state import State
from vmplan.tenants.queues import Tree


class Reconfigurer:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._one_at_a_time = asyncio.Lock()

    async def configure(self, command: Reconfigure) -> None:
        trees: list[Tree] = []

        def run(state: State, now: float) -> None:
            before = state.tenants.tree
            command.run(state, now)
            trees[:] = before, state.tenants.tree

        async with self._one_at_a_time:
            try:
                await self._writer.call(run, command.size)
            except StoreError:
                if trees and command.tenancy is not None:
                    self._writer.post(functools.partial(_put_back, trees[0], trees[1]))
                raise


def _put_back(before: Tree, after: Tree, state: State, now: float) -> None:
    if tree_data(state.tenants.tree) == tree_data(after):
        state.tenants.configure(before)
