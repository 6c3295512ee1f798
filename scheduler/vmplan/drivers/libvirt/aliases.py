"""Finds the entries of the settings that reach one daemon, and sets all but one of them aside.

Seen twice, every guest would pass for its own duplicate. A URI does not tell which daemon it
reaches, and its name may resolve differently tomorrow. So no answer from a new connection is used
until that connection has been compared with the other entries.

Different host UUIDs prove two daemons. Equal ones prove nothing, since cloned machines and
libvirt's mock hosts share theirs. Then different domains prove two. If those are alike too, an
empty domain is defined through one entry, and looked for through the other.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import anyio

from vmplan.cluster.host import HostUsage
from vmplan.cluster.record import POWERED
from vmplan.drivers.libvirt import calls, reading
from vmplan.drivers.libvirt.client import HostClient, HostError, Refused, Unreachable
from vmplan.drivers.libvirt.observation import Identity
from vmplan.errors import InputError
from vmplan.runtime.controller import Controller

_RECONNECT = 60.0
"""Seconds after which an entry that is set aside connects anew, and so resolves its name anew."""


class Alias(NamedTuple):
    """Why an entry is set aside."""

    of: str
    proven: bool
    """False if the other entry does not answer, so that the two could not be compared."""
    owns_nothing: bool
    """Every VM that the controller has on this entry is on the other entry's daemon."""

    @property
    def why(self) -> str:
        if self.proven:
            return f"it reaches the same libvirt daemon as {self.of}"
        return f"it runs the VMs of {self.of}, which does not answer, so may be the same daemon"


class _Comparison(Enum):
    SAME = auto()
    OTHER = auto()
    NO_ANSWER = auto()
    NO_PROOF = auto()
    """Neither has a domain, and none may be defined."""


class _Verdict(NamedTuple):
    connections: frozenset[str]
    same: bool


async def _same_daemon(one: HostClient, other: HostClient) -> bool:
    """Raises `Refused` if the two look alike, and the daemon does not allow the proof."""
    first, second = await one.identify(), await other.identify()
    if first.host_uuid != second.host_uuid:
        return False
    # One daemon's domains may change between two queries, but hardly back and forth each time.
    if first != second and (first, second) == (await one.identify(), await other.identify()):
        return False
    proof = one.send(calls.shows_marker, functools.partial(other.call, reading.find))
    await asyncio.wait([proof], timeout=one.timeout)
    if not proof.done():
        raise Unreachable(f"{one.id} or {other.id}: no answer in {one.timeout:g}s")
    return proof.result()


async def find_alias(client: HostClient, peers: Iterable[HostClient]) -> HostClient | None:
    """The first peer that is proven to reach the client's daemon. None if a host cannot tell.

    Unlike `Aliases`, this sets nothing aside, so a reload can ask before it takes any effect.
    """
    try:
        seen = await client.identify()
    except HostError:
        return None
    for peer in peers:
        with contextlib.suppress(HostError):
            if peer is not client and _same_uuid(peer, seen) and await _same_daemon(client, peer):
                return peer
    return None


class Aliases:
    """Checks each new connection before its answers are used, and keeps the entries set aside."""

    def __init__(self, controller: Callable[[], Controller | None]) -> None:
        self.aside: dict[str, Alias] = {}
        self._controller = controller
        self._clients: Mapping[str, HostClient] = {}
        self._checked: dict[str, str] = {}
        """The entries in use, each with the connection that was compared."""
        self._verdicts: dict[frozenset[str], _Verdict] = {}
        self._reconnect_at: dict[str, float] = {}

    def guard(self, clients: Mapping[str, HostClient]) -> None:
        """Check these clients from now on, in place of any earlier ones."""
        kept = {host for host, client in clients.items() if self._clients.get(host) is client}
        self.aside = {host: alias for host, alias in self.aside.items() if host in kept}
        self._verdicts = {pair: found for pair, found in self._verdicts.items() if pair <= kept}
        self._reconnect_at = dict.fromkeys(self.aside, 0)
        self._clients = clients
        for client in clients.values():
            client.check_alias = self._check

    async def _check(self, client: HostClient) -> None:
        host = client.id
        if self._checked.get(host) == client.connection_id:
            return
        if host in self.aside and anyio.current_time() >= self._reconnect_at[host]:
            self._reconnect_at[host] = anyio.current_time() + _RECONNECT
            await client.reconnect()
        while True:
            seen = await client.identify()
            before = self._fingerprint()
            found = {
                peer: await self._compare(client, peer)
                for peer in self._possible_aliases(client, seen)
            }
            if before == self._fingerprint():
                break
        self._decide(client, seen, found)
        if alias := self.aside.get(host):
            raise Unreachable(f"{host}: {alias.why}")

    def _fingerprint(self) -> object:
        """The state of all connections. A comparison is repeated if it changed meanwhile."""
        return [
            (c.connection_id, not c.identity, c.id in self.aside) for c in self._clients.values()
        ]

    def _possible_aliases(self, client: HostClient, seen: Identity) -> list[HostClient]:
        """The entries that may reach this daemon. Those set aside make their own comparisons."""
        return [
            peer
            for peer in self._clients.values()
            if peer is not client
            and peer.id not in self.aside
            and (_same_uuid(peer, seen) or self._has_vms_of(client.id, peer.id, seen))
        ]

    async def _compare(self, client: HostClient, peer: HostClient) -> _Comparison:
        pair = frozenset((client.id, peer.id))
        connections = frozenset((client.connection_id, peer.connection_id))
        verdict = self._verdicts.get(pair)
        if verdict is None or verdict.connections != connections:
            try:
                verdict = self._verdicts[pair] = _Verdict(
                    connections, await _same_daemon(client, peer)
                )
            except Refused:  # With no proof, it is safer to take identical domains for the same.
                alike = peer.identity and peer.identity.domains and peer.identity == client.identity
                return _Comparison.SAME if alike else _Comparison.NO_PROOF
            except HostError:
                was_same = verdict and verdict.same and _same_uuid(peer, client.identity)
                return _Comparison.SAME if was_same else _Comparison.NO_ANSWER
        return _Comparison.SAME if verdict.same else _Comparison.OTHER

    def _decide(
        self, client: HostClient, seen: Identity, found: Mapping[HostClient, _Comparison]
    ) -> None:
        """Keep one of the entries that reach the client's daemon, and set the others aside."""
        same = [
            c for c in self._clients.values() if c is client or found.get(c) is _Comparison.SAME
        ]
        kept = max(same, key=lambda each: self._preference(each.id, seen), default=client)
        for each in same:
            if each is not kept:
                self._set_aside(
                    each, Alias(kept.id, proven=True, owns_nothing=self._has_all_vms(each.id, seen))
                )
        if kept is not client:
            return
        # Each undecided peer repeats the comparison before its next answer is used.
        undecided = [
            peer for peer in found if found[peer] in (_Comparison.NO_ANSWER, _Comparison.NO_PROOF)
        ]
        for peer in undecided:
            self._checked.pop(peer.id, None)
        for peer in undecided:
            may_be = peer.identity is None or _same_uuid(peer, seen)
            if (
                found[peer] is _Comparison.NO_ANSWER
                and may_be
                and self._has_vms_of(client.id, peer.id, seen)
            ):
                self._set_aside(client, Alias(peer.id, proven=False, owns_nothing=False))
                return
        self.aside.pop(client.id, None)
        if _Comparison.NO_PROOF not in found.values():
            self._checked[client.id] = client.connection_id

    def _set_aside(self, client: HostClient, alias: Alias) -> None:
        if client.id not in self.aside:
            self._reconnect_at[client.id] = anyio.current_time() + _RECONNECT
            client.changed.set()
        self.aside[client.id] = alias
        self._checked.pop(client.id, None)
        client.poll_error = f"{client.id}: {alias.why}"
        if alias.owns_nothing:  # Otherwise it may still run what it ran, like any lost host.
            client.last, client.started = None, {}

    def _preference(self, host: str, seen: Identity) -> tuple[int, bool, bool, bool]:
        """The sort key of the entries that reach one daemon. The first of the highest is kept."""
        if (usage := self._usage(host)) is None:
            return 0, False, False, False
        return (
            len(self._vms_on_daemon(host, seen)),
            True,
            self._has_all_vms(host, seen),
            not usage.fenced,
        )

    def _usage(self, host: str) -> HostUsage | None:
        controller = self._controller()
        with contextlib.suppress(InputError):  # Never reached, or decommissioned.
            return controller.host(host) if controller else None
        return None

    def _known_vms(self, host: str) -> list[str]:
        return usage.vms if (usage := self._usage(host)) else []

    def _vms_on_daemon(self, host: str, seen: Identity) -> list[str]:
        """An entry's VMs that a daemon has. A stopped copy does not count for a VM that runs."""
        if (controller := self._controller()) is None:
            return []
        there = [vm for vm in self._known_vms(host) if vm in seen.domains]
        return [vm for vm in there if seen.runs(vm) or controller.explain(vm).state not in POWERED]

    def _has_all_vms(self, host: str, seen: Identity) -> bool:
        return self._vms_on_daemon(host, seen) == self._known_vms(host)

    def _has_vms_of(self, host: str, other: str, seen: Identity) -> bool:
        """Whether the daemon of `host` has all the VMs of `other`, and none of its own."""
        if not (seen.domains and any(map(seen.runs, self._known_vms(other)))):
            return False
        return self._has_all_vms(other, seen) and not self._vms_on_daemon(host, seen)


def _same_uuid(client: HostClient, seen: Identity | None) -> bool:
    return bool(client.identity and seen and client.identity.host_uuid == seen.host_uuid)
