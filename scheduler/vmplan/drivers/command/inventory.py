"""Runs the operator's `inventory` program, and keeps the controller in step with what it prints.

An entry that is invalid holds up no other, and its host or VM is not taken to be gone.
"""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

import anyio
import attrs

from vmplan import values
from vmplan.cluster.facts import Facts, Unmanaged
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.drivers.alerts import AlertCache
from vmplan.drivers.command.program import Program
from vmplan.drivers.process import NoResult
from vmplan.errors import InputError, VmplanError, at
from vmplan.formats.sizes import cells_with_sizes, with_sizes
from vmplan.formats.structure import unknown
from vmplan.runtime.controller import Controller

log = logging.getLogger("vmplan")

ALERT = "inventory program"

_Entry = dict[str, Any]


class Listing:
    """One output of the program, as the arguments of `Controller.sync`."""

    def __init__(self, text: str, known: Mapping[str, Host]) -> None:
        self.hosts: list[Host] = []
        self.vms: dict[Literal["running", "off"], dict[str, list[VM]]] = {"running": {}, "off": {}}
        self.unmanaged: dict[str, list[Unmanaged]] = {}
        self.unreachable: dict[str, str] = {}
        self.paused: dict[str, str] = {}
        self.facts: dict[str, Facts] = {}
        """Each VM's facts. For a VM that is listed twice, those of the copy that runs."""
        self.faults: list[str] = []
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON: {error}") from None
        if not isinstance(document, dict) or document.keys() != {"hosts"}:
            raise InputError('it must be an object with the one key "hosts"')
        for host, entry in _entries(document["hosts"], "hosts"):
            with at(f"host {host}"):
                self._add_host(host, entry, known.get(host))

    def _add_host(self, host: str, entry: _Entry, known: Host | None) -> None:
        vms, why = entry.pop("vms", None), entry.pop("unreachable", None)
        if why is not None:
            # `false` must never be taken for a reason, since that could get the host fenced.
            self.unreachable[host] = values.remark(values.instance(why, str, "unreachable"))
        described = known
        if entry or (known is None and why is None):
            try:
                described = Host(host, **_fields(Host, entry, f"host {host}"))
            except InputError as error:
                self.faults.append(str(error))
        if described is not None:
            self.hosts.append(described)
        if described is not None and vms is not None and why is None:
            self.unmanaged.setdefault(host, [])
            for listed in self.vms.values():
                listed.setdefault(host, [])
            for vm, fields in _entries(vms, "vms"):
                try:
                    self._add_vm(host, vm, fields)
                except InputError as error:
                    self.unmanaged[host].append(Unmanaged(vm, {}, reason=values.remark(error)))

    def _add_vm(self, host: str, name: str, entry: _Entry) -> None:
        state = entry.pop("state", "running")
        if state not in ("running", "paused", "off"):
            shown = values.shown(state)
            raise InputError(f'state must be "running", "paused" or "off", not {shown}')
        why = values.remark(values.instance(entry.pop("reason", ""), str, "reason"))
        facts = Facts(allocation=entry.pop("allocation", {}))
        vm = VM(name, **_fields(VM, entry, f"VM {name}"))
        self.vms["off" if state == "off" else "running"][host].append(vm)
        if state == "paused":
            self.paused[name] = why
        if state != "off" or name not in self.facts:
            self.facts[name] = facts


class Poller:
    """Runs the program at each interval, and before each fence. Only one runs at a time."""

    def __init__(self, program: Program, interval: float, timeout: float) -> None:
        self._program, self._interval, self._timeout = program, interval, timeout
        self._controller: Controller | None = None
        self._lock = anyio.Lock()
        self._began = -math.inf
        self._last: Listing | str = ""
        """What the run that began at `_began` has listed, or why it failed."""
        self._alerts: AlertCache | None = None

    async def keep_syncing(self, controller: Controller) -> None:
        self._controller, self._alerts = controller, AlertCache(controller)
        try:
            while True:
                await self._fresh_listing()
                await anyio.sleep(self._interval)
        finally:
            self._controller = self._alerts = None

    async def why_leave_on(self, host: str) -> str:
        """Why a host must not be fenced, by a new inventory that is also synced. Or empty."""
        try:
            listing = await self._fresh_listing()
        except VmplanError as error:
            listing = str(error)
        if isinstance(listing, str):
            return f"no fresh inventory shows it unreachable: {listing}"
        if host in listing.unreachable:
            return ""
        listed = any(each.id == host for each in listing.hosts)
        return "it answers again" if listed else "a fresh inventory does not have it"

    async def _fresh_listing(self) -> Listing | str:
        """The result of a run that began after this call. Concurrent callers share one run."""
        asked = anyio.current_time()
        async with self._lock:
            if self._began <= asked:
                began = anyio.current_time()
                self._last, self._began = await self._poll(began), began
            return self._last

    async def _poll(self, began: float) -> Listing | str:
        controller = self._controller
        try:
            text = await self._program.output(self._timeout)
            with at(f"the output of {self._program.name}"):
                known = controller.hosts() if controller else []
                listing = Listing(text, {usage.host.id: usage.host for usage in known})
                if controller:
                    await _sync(controller, listing, began)
        except (NoResult, InputError) as error:
            await self._show_faults([str(error)])
            return str(error)
        await self._show_faults(listing.faults)
        return listing

    async def _show_faults(self, faults: list[str]) -> None:
        """Show the program's faults in the status, and log each change in them."""
        if self._alerts is None:
            return
        text, last = values.remark(values.some(faults)), self._alerts.last(ALERT)
        if text and text != last:
            log.error("%s: %s", ALERT, text)
        elif last and not text:
            log.info("%s: it works again", ALERT)
        await self._alerts.show(ALERT, text)


async def _sync(controller: Controller, listing: Listing, began: float) -> None:
    # Empty facts are given only to replace others: a VM that has any is forgotten less readily.
    facts = {vm: f for vm, f in listing.facts.items() if f.allocation or controller.facts(vm)}
    await controller.sync(
        listing.hosts,
        running=listing.vms["running"],
        off=listing.vms["off"],
        paused=listing.paused,
        unmanaged=listing.unmanaged,
        unreachable=listing.unreachable,
        facts=facts,
        readmit=False,
        age=anyio.current_time() - began,
    )


def _entries(given: object, what: str) -> list[tuple[str, _Entry]]:
    """Each object's ID, and its other keys."""
    if not isinstance(given, list) or not all(isinstance(entry, dict) for entry in given):
        raise InputError(f"{what} must be a list of objects")
    return [
        (values.name(entry.pop("id", None), f"{what}[{n}].id"), entry)
        for n, entry in enumerate(given)
    ]


def _fields(kind: type[Host | VM], entry: _Entry, place: str) -> _Entry:
    with at(place):
        known = attrs.fields_dict(kind).keys() - {"groups"}
        if unknown_keys := entry.keys() - known:
            raise unknown("key", min(unknown_keys), sorted(known))
        if "resources" not in entry:
            raise InputError("the key 'resources' is missing")
        if isinstance(entry.get("cells"), list):
            entry = entry | {"cells": cells_with_sizes(entry["cells"])}
        return with_sizes(entry)
