"""Finds the settings of oned that work against controller mode.

oned's configuration holds its database's password, so none of it is kept or shown but the faults.
"""

import contextlib
import re

from vmplan import values
from vmplan.drivers.opennebula.controller.rpc import CallRefused, Oned, Unreadable
from vmplan.drivers.opennebula.controller.spool import MAX_AGE
from vmplan.formats import xml

_OWN_PLACER = re.compile(r"(?:^|\s)(?:-p|--placer)[\s=]*(rank|one_drs)(?:\s|$)")


async def faults(oned: Oned) -> list[str]:
    """What is wrong, and how to correct it. What this account may not read goes unchecked."""
    found = []
    for check, method in (_configuration, "system.config"), (_clusters, "clusterpool.info"):
        with contextlib.suppress(CallRefused, Unreadable):
            found += await oned.read(check, method)
    return found


def _configuration(text: str) -> list[str]:
    configuration, found = xml.document(text, "OPENNEBULA_CONFIGURATION"), []
    if placer := _OWN_PLACER.search(xml.text(configuration, "SCHED_MAD/ARGUMENTS")):
        found.append(
            f"oned places VMs with {placer[1]}, and sends vmplan none: "
            "name the relay after -p in oned.conf's SCHED_MAD"
        )
    if (retry := xml.number(configuration, "SCHED_RETRY_TIME", 0)) >= MAX_AGE:
        found.append(
            f"oned lists a waiting VM's hosts every {retry:g}s, but a list lasts {MAX_AGE:g}s: "
            "lower SCHED_RETRY_TIME in oned.conf"
        )
    return found


def _clusters(text: str) -> list[str]:
    """With `partial` automation, oned only proposes a plan."""
    automatic = [
        xml.text(record.element, "ID")
        for record in xml.records(text, "CLUSTER_POOL")
        if xml.text(record.element, "TEMPLATE/ONE_DRS/AUTOMATION").lower() == "full"
    ]
    if not automatic:
        return []
    return [
        "oned migrates VMs by itself, outside vmplan's limits: set ONE_DRS's AUTOMATION to manual "
        f"or partial in cluster {values.some(automatic)}"
    ]
