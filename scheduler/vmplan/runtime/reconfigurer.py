"""Runs `configure` so that a call which fails has changed nothing.

After a failed commit, the writer reloads the state under the last committed settings. But queues
and quotas come from the database, where the commit may have been written, so they are put back.
"""

import asyncio
import functools
from collections.abc import Callable

from vmplan.errors import StoreError
from vmplan.runtime.writer import Step, Writer
from vmplan.state.commands.settings import Reconfigure
from vmplan.state.persistence.rows import tree_data
from vmplan.state.state import State
from vmplan.tenants.queues import Tree


class Reconfigurer:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._one_at_a_time = asyncio.Lock()
        self._switch: Callable[[], None] | None = None
        """The function to call once the commit in progress has succeeded."""

    async def configure(
        self,
        command: Reconfigure,
        step: Step[None] | None = None,
        switch: Callable[[], None] | None = None,
    ) -> None:
        """Run and commit a `Reconfigure`.

        `step` replaces the command's `run`, to do more in the same transaction. `switch` is called
        after the commit, and before the driver gets any action that the commit marked as sent.
        """
        trees: list[Tree] = []

        def run(state: State, now: float) -> None:
            before, self._switch = state.tenants.tree, None
            (step or command.run)(state, now)
            trees[:], self._switch = (before, state.tenants.tree), switch

        async with self._one_at_a_time:
            try:
                await self._writer.call(run, command.size)
            except StoreError:
                if trees and command.tenancy is not None:
                    self._writer.post(functools.partial(_put_back, trees[0], trees[1]))
                raise
            finally:
                self._switch = None

    def committed(self) -> None:
        if self._switch is not None:
            switch, self._switch = self._switch, None
            switch()


def _put_back(before: Tree, after: Tree, state: State, now: float) -> None:
    if tree_data(state.tenants.tree) == tree_data(after):
        state.tenants.configure(before)
