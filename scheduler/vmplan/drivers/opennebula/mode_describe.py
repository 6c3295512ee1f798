"""oned's hosts and VMs as the controller keeps them.

A label is a host's name or a number, so nothing secret in a host's template reaches the database.
"""

import contextlib
import re
from collections.abc import Collection, Iterable

import attrs

from vmplan import values
from vmplan.cluster.host import Host
from vmplan.cluster.vm import VM
from vmplan.drivers.opennebula.records import OneHost, OneVM
from vmplan.drivers.opennebula.translate import Membership, host_of, resources_of
from vmplan.errors import InputError

_FIGURE = re.compile(r"-?[0-9]{1,12}(\.[0-9]{1,12})?")
_NO_LABEL = re.compile(
    r"(FREE|USED|MAX|RUNNING)_.*|.*(_USAGE|STATE|PASS.*|SECRET.*|TOKEN.*|KEY.*)|TIMESTAMP|ID|.{256,}"
)
"""The controller has its own, fresher figures of use, which a label would hide."""


def describe_host(host: OneHost, known: Iterable[OneVM]) -> Host:
    """With what a SCHED_RANK can name as labels."""
    labels = {
        name: text
        for name, text in host.attributes.items()
        if _FIGURE.fullmatch(text) and not _NO_LABEL.fullmatch(name)
    }
    labels["NAME"] = values.remark(host.name)[: values.MAX_NAME]
    return attrs.evolve(host_of(host, known), labels=labels)


def describe_vm(
    vm: OneVM,
    member: Membership | None,
    *,
    hosts: Collection[str] | None = None,
    cluster: str | None = None,
    movable: bool = True,
) -> VM:
    member = member or Membership()
    described = VM(
        str(vm.id),
        resources_of(vm),
        priority=_priority(vm.priority),
        cluster=cluster,
        hosts=hosts,
        groups=[*member.apart, *filter(None, [member.together])],
        movable=movable,
    )
    # As in oned's own scheduler, a rank that cannot be read is passed over.
    with contextlib.suppress(InputError):
        return attrs.evolve(described, rank=vm.rank) if vm.rank else described
    return described


def _priority(text: str) -> int:
    try:
        return max(-values.MAX_NUMBER, min(round(float(text)), values.MAX_NUMBER))
    except (ValueError, OverflowError):
        return 0
