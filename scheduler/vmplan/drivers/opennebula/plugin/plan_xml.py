"""A scheduler driver's answer to oned: PLAN XML for stdout, and log lines for stderr."""

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from vmplan import values
from vmplan.drivers.opennebula.model.tracker import Decision
from vmplan.errors import InputError
from vmplan.plan.action import BASIC_OPERATIONS

PLACEMENT = -1
"""The ID of the placement plan. An optimisation plan has the ID of its cluster."""


class Message(NamedTuple):
    """A log line for oned, which also copies a VM's last ERROR into the VM's SCHED_MESSAGE."""

    level: Literal["ERROR", "WARN", "INFO"]
    vm: int | None
    text: str

    def __str__(self) -> str:
        # One line, or text from a VM's owner could pass for a message about another VM. ASCII,
        # because oned's Ruby driver decodes each line in its own locale, which may be C.
        text = values.remark(self.text).encode("ascii", "backslashreplace").decode()
        return f"{self.level}: {'' if self.vm is None else f'{self.vm} '}{text}"


class Answer(NamedTuple):
    decisions: list[Decision]
    messages: list[Message]


def round_robin(decisions: Iterable[Decision]) -> list[Decision]:
    """Order decisions round-robin by target host, because oned stops at the first busy host."""
    queues: dict[int, list[Decision]] = {}
    for decision in decisions:
        queues.setdefault(decision.host, []).append(decision)
    rounds = itertools.zip_longest(*queues.values())
    return [decision for round_ in rounds for decision in round_ if decision is not None]


def plan_xml(decisions: Iterable[Decision], plan_id: int = PLACEMENT) -> str:
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', "<PLAN>", f"  <ID>{plan_id:d}</ID>"]
    for decision in decisions:
        if decision.operation not in BASIC_OPERATIONS:
            raise InputError(f"PLAN XML has no {decision.operation}")
        lines += [
            "  <ACTION>",
            f"    <VM_ID>{decision.vm:d}</VM_ID>",
            f"    <OPERATION>{decision.operation}</OPERATION>",
            f"    <HOST_ID>{decision.host:d}</HOST_ID>",
            f"    <DS_ID>{decision.datastore:d}</DS_ID>",
        ]
        for nic, network in sorted(decision.networks.items()):
            lines += [
                "    <NIC>",
                f"      <NIC_ID>{nic:d}</NIC_ID>",
                f"      <NETWORK_ID>{network:d}</NETWORK_ID>",
                "    </NIC>",
            ]
        lines.append("  </ACTION>")
    return "\n".join([*lines, "</PLAN>", ""])
