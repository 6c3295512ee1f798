"""Whether another host runs a domain. libvirt never asks, and two copies ruin a shared disk.

A host that answers is believed, unless a call that starts the domain is still open there. One that
does not is taken to run what it ran when it was last seen, and what it was told to start since,
until it is fenced. It holds up no other domain.
"""

import asyncio
import math
from collections.abc import Callable, Iterable

import anyio

from vmplan.drivers.libvirt import calls
from vmplan.drivers.libvirt.link import HostError, Link
from vmplan.errors import ActionFailed

_PATIENCE = 2.0
"""Seconds of silence after which a host's last look stands in for its answer."""


async def refuse_rivals(
    name: str, uuid: str, others: Iterable[Link], fenced: Callable[[str], bool]
) -> None:
    found = await asyncio.gather(*(_rival(link, name, uuid, fenced) for link in others))
    if why := next(filter(None, found), None):
        raise ActionFailed(why)


async def _rival(link: Link, name: str, uuid: str, fenced: Callable[[str], bool]) -> str | None:
    for other, (its, returned_at) in link.started.items():
        if returned_at == math.inf and (name == other or uuid == its) and not fenced(link.id):
            return f"{link.id} is still starting it"
    known = [(other, sent[0]) for other, sent in link.started.items()]
    known += [(d.name, d.uuid) for d in link.last.domains.values() if d.active] if link.last else []
    suspect = any(name == other or uuid == its for other, its in known) and not fenced(link.id)
    # Where the last look is against us, or there was none yet, an answer is worth the whole wait.
    untried = link.last is None and link.trouble is None
    patience = None if suspect or untried else _PATIENCE - link.silence()
    if patience is not None and (patience <= 0 or (link.trouble and link.silence())):
        return None
    try:
        with anyio.move_on_after(patience):
            domain = await link.ask(calls.find, name, uuid)
            if domain is not None and domain.active:
                alias = "" if domain.name == name else f", under the name {domain.name}"
                return f"it already runs on {link.id}{alias}"
    except HostError as error:
        if suspect:
            return f"it may still run on {link.id}; fence that host if it is off ({error})"
    return None
