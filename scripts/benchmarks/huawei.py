"""The Huawei sequences through a controller, with each host's two NUMA nodes summed."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.trial import Figures, require
from benchmarks.workload import read_csv
from vmplan import VM, Action, Controller, Group, Host, Limits, Outcome

SEQUENCES = "C1", "C2", "C3", "C4", "C5"
Row = dict[str, str]


class Recorder:
    """A driver that records each VM's host, and succeeds at once."""

    def __init__(self) -> None:
        self.homes: dict[int, str] = {}

    async def apply(self, action: Action) -> Outcome:
        self.homes[int(action.vm)] = action.host
        return Outcome.DONE


def read_hosts(data: Path) -> dict[str, Row]:
    pairs = zip(
        read_csv(data / "PM_res.csv"), read_csv(data / "topology_provider.csv"), strict=False
    )
    return {place["host_id"]: size | place for size, place in pairs}


def _capacity(row: Row) -> dict[str, int]:
    cpu, memory = (int(row[f"{name}1"]) + int(row[f"{name}2"]) for name in ("CPU", "RAM"))
    return {"cpu": cpu, "memory": memory * 1024}


def _size(row: Row) -> dict[str, int]:
    return {"cpu": int(row["flavor_vcpus"]), "memory": int(row["flavor_ram"]) * 1024}


def host_of(row: Row) -> Host:
    return Host(row["host_id"], _capacity(row), labels={"rack": row["rack_id"]})


def vm_of(number: int, row: Row) -> VM:
    name, groups = f"{row['strategy']}-{row['group']}", []
    if row["strategy"] == "affinity":
        groups = [Group.together(name, by="rack")]
    elif row["strategy"] == "anti-affinity":
        groups = [Group.apart(name)]
    elif row["strategy"] == "fault_domain":
        groups = [Group.apart(name, by="rack", domain=row["domain"])]
    return VM(str(number), _size(row), groups=groups)


async def place(hosts: dict[str, Row], vms: list[Row], policy: str) -> dict[int, str]:
    """Request a whole sequence at once. Returns where the driver was told to put each VM."""
    driver, limits = Recorder(), Limits(per_cluster=len(hosts))
    async with Controller.open(":memory:", driver, policy=policy, limits=limits) as controller:
        await controller.add_hosts(map(host_of, hosts.values()))
        await controller.request(vm_of(*pair) for pair in enumerate(vms))
        await controller.idle()
    return driver.homes


def breaches(hosts: dict[str, Row], vms: list[Row], homes: dict[int, str]) -> Iterator[str]:
    """Check a placement against the files' own rows, with no code of vmplan's."""
    for asked, offered in ("flavor_vcpus", "CPU"), ("flavor_ram", "RAM"):
        used: Counter[str] = Counter()
        for number, host in homes.items():
            used[host] += int(vms[number][asked])
        for host, amount in used.items():
            if amount > int(hosts[host][f"{offered}1"]) + int(hosts[host][f"{offered}2"]):
                yield f"{host} has too little {offered}"
    groups = defaultdict(list)
    for number, host in homes.items():
        row = vms[number]
        groups[row["strategy"], row["group"]].append((host, hosts[host]["rack_id"], row["domain"]))
    for (strategy, group), members in groups.items():
        racks = {rack for _, rack, _ in members}
        broken = {
            "affinity": len(racks) > 1,
            "anti-affinity": len({host for host, _, _ in members}) < len(members),
            "fault_domain": len({(rack, domain) for _, rack, domain in members}) > len(racks),
        }
        if broken.get(strategy):
            yield f"{strategy} group {group} is broken"


async def with_rules(data: str, sequence: str, policy: str, shrink: int) -> Figures:
    hosts, vms = read_hosts(Path(data)), read_csv(Path(data, f"VM_data_{sequence}.csv"), shrink)
    began = time.process_time()
    homes = await place(hosts, vms, policy)
    seconds = time.process_time() - began
    found = list(breaches(hosts, vms, homes))
    require(not found, "; ".join(found[:5]))
    used = len(set(homes.values()))
    return {"vms": len(vms), "placed": len(homes), "hosts": used, "seconds": seconds}


async def packed(data: str, sequence: str, batch: int | None, shrink: int) -> Figures:
    """Request a sequence without its groups under `pack`, `batch` VMs at a time."""
    rows = read_csv(Path(data, "PM_res.csv"))
    hosts = [Host(f"h{i:04}", _capacity(row)) for i, row in enumerate(rows)]
    rows = read_csv(Path(data, f"VM_data_{sequence}.csv"), shrink)
    vms = [VM(str(i), _size(row)) for i, row in enumerate(rows)]
    driver, limits = Recorder(), Limits(per_host=None, per_cluster=None)
    batch, began = batch or len(vms), time.process_time()
    async with Controller.open(":memory:", driver, limits=limits, policy="pack") as controller:
        await controller.add_hosts(hosts)
        for start in range(0, len(vms), batch):
            await controller.request(vms[start : start + batch])
            await controller.idle()
    seconds = time.process_time() - began
    require(len(driver.homes) == len(vms), f"{len(driver.homes)} of {len(vms)} VMs were placed")
    return {"hosts": len(set(driver.homes.values())), "seconds": seconds}
