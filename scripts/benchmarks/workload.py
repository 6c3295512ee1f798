"""The trials' actions, hosts and VMs. Those that are made up are the same on every run."""

import csv
import random
from pathlib import Path

from vmplan import VM, Action, Group, Host, Outcome

VMS_PER_HOST = 10
_HOSTS_PER_RACK = 20
_GROUP_SIZE = 5
_SHAPES = [(cpu, cpu * gib * 1024) for cpu in (1, 2, 4, 8, 16) for gib in (1, 2, 4, 8)]


class Instant:
    """A driver whose actions take no time."""

    def __init__(self) -> None:
        self.applied = 0

    async def apply(self, action: Action) -> Outcome:
        self.applied += 1
        return Outcome.DONE


def read_csv(path: Path, shrink: int = 1) -> list[dict[str, str]]:
    """The rows of a file of public data, or with `shrink` the first part of them."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return rows[: len(rows) // shrink]


def deploys(numbers: range, hosts: int = 100) -> list[Action]:
    return [Action.deploy(f"vm{i:07}", host=f"h{i % hosts}") for i in numbers]


def fleet(count: int, mix: str = "shapes") -> tuple[list[Host], list[VM]]:
    """Empty hosts of three sizes, and `count` VMs that fill about two thirds of them.

    `mix` is "shapes" for 20 sizes, "distinct" for no two alike, or "groups" for the 20 sizes with
    a fifth of the VMs in groups.
    """
    rng = random.Random(0)
    cores = rng.choices((64, 96, 128), k=count // VMS_PER_HOST)
    racks = max(len(cores) // _HOSTS_PER_RACK, _GROUP_SIZE)
    hosts = [
        Host(f"h{i}", {"cpu": cpu, "memory": cpu * 4096}, labels={"rack": f"r{i % racks}"})
        for i, cpu in enumerate(cores)
    ]
    if mix == "distinct":
        sizes = [(1 + n % 12, 512 + n // 12) for n in rng.sample(range(12 * 48_000), count)]
    else:
        sizes = rng.choices(_SHAPES, k=count)
    groups = {}
    if mix == "groups":
        groups = {i: [_group(n // _GROUP_SIZE)] for n, i in enumerate(range(0, count, 5))}
    return hosts, [
        VM(f"vm{i}", {"cpu": cpu, "memory": memory}, groups=groups.get(i, ()))
        for i, (cpu, memory) in enumerate(sizes)
    ]


def _group(number: int) -> Group:
    keep, by = [("apart", None), ("apart", "rack"), ("together", "rack")][number % 3]
    return Group(f"g{number}", keep, by=by)
