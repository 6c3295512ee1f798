"""Shell completion of names. It reads only the matching names, and prints no errors."""

import asyncio
import functools
import re

import click

from vmplan.state.persistence.tables import APPLICATIONS, HOSTS, VMS, Table
from vmplan.stores.client import DatabaseClient

_MAX_MATCHES = 500
"""If more names match, the last is offered too, so that the shell finds the true common prefix."""
_TIMEOUT = 2.0
_SHELL_WORD = re.compile(r"[\w@%+=:,./-]+")
"""Only names that need no quoting are offered, since bash inserts a match unquoted."""


def _complete(
    table: Table, column: str, context: click.Context, parameter: click.Parameter, start: str
) -> list[str]:
    try:
        names = asyncio.run(_names(context.params["client"], table, column, start))
    except Exception:  # Any message would land in the middle of the user's command line.
        return []
    typed = context.params.get(parameter.name or "")
    taken = typed if isinstance(typed, tuple) else ()
    return [name for name in names if _SHELL_WORD.fullmatch(name) and name not in taken]


async def _names(client: DatabaseClient, table: Table, column: str, start: str) -> list[str]:
    async with asyncio.timeout(_TIMEOUT):
        found = [
            await each.names(table, column, start, _MAX_MATCHES) for each in await client.shards()
        ]
    return sorted({name for names in found for name in names})


vms = functools.partial(_complete, VMS, "id")
hosts = functools.partial(_complete, HOSTS, "id")
clusters = functools.partial(_complete, HOSTS, "cluster")
applications = functools.partial(_complete, APPLICATIONS, "id")
