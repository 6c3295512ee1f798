"""A scheduler driver's answer to oned: PLAN XML for stdout, and log lines for stderr."""

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import attrs

from vmplan import values
from vmplan.drivers.opennebula.model.books import Decision

PLACEMENT = -1
"""The ID of the placement plan. An optimisation plan has its cluster's."""


@attrs.frozen
class Message:
    """oned logs it, and makes a VM's last ERROR that VM's SCHED_MESSAGE."""

    level: Literal["ERROR", "WARN", "INFO"]
    vm: int | None
    text: str

    def __str__(self) -> str:
        # On one line whatever a VM's owner typed, or it could pass for another VM's message. And in
        # ASCII, because oned's Ruby driver decodes each line in its own locale, which may be C.
        text = values.remark(self.text).encode("ascii", "backslashreplace").decode()
        return f"{self.level}: {'' if self.vm is None else f'{self.vm} '}{text}"


class Answer(NamedTuple):
    decisions: list[Decision]
    messages: list[Message]


def in_turns(decisions: Iterable[Decision]) -> list[Decision]:
    """Each host's first arrival, then each one's second: oned stops at the first busy host."""
    queues: dict[int, list[Decision]] = {}
    for decision in decisions:
        queues.setdefault(decision.host, []).append(decision)
    turns = itertools.zip_longest(*queues.values())
    return [decision for turn in turns for decision in turn if decision is not None]


def plan_xml(decisions: Iterable[Decision], plan_id: int = PLACEMENT) -> str:
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', "<PLAN>", f"  <ID>{plan_id:d}</ID>"]
    for decision in decisions:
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
