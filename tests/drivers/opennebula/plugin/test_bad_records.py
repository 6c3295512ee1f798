"""One record of a request is corrupted at a time, and must hold up no VM that does not need it.

Each plan is checked against the request as it was before, so what is set aside must be set aside
safely. For more seeds, set `VMPLAN_TEST_SEEDS=6000` and give pytest `--timeout 0`.
"""

import base64
import copy
import io
import os
import random
import re
from collections import Counter

import pytest

from tests.drivers.opennebula.plugin.plan_check import faults
from tests.drivers.opennebula.sample_requests import (
    GPU,
    auto,
    datastore,
    devices,
    group,
    host,
    network,
    nodes,
    pinned,
    pools_of,
    render,
    role,
    scratch,
    vm,
)
from vmplan import InputError
from vmplan.drivers.opennebula.model.rank_conf import RankConf
from vmplan.drivers.opennebula.model.request import decoded, read_request
from vmplan.drivers.opennebula.plugin.optimize import optimize
from vmplan.drivers.opennebula.plugin.place import place
from vmplan.drivers.opennebula.plugin.plan_xml import plan_xml
from vmplan.formats import xml

SEEDS = range(int(os.environ.get("VMPLAN_TEST_SEEDS", "150")))
RECORD_LIMIT = 2**15
GROUPS = {0: [1, 2, 3], 1: [4, 5, 6], 2: [7, 8, 9]}
AFFINED = {4, 5, 6}
RUNNING = {1: 0, 4: 1, 7: 2, 20: 0, 21: 3}
"""By VM, its host. VM 20 fills its host's memory."""

WORDS = ["lots", "NaN", "inf", "node1", "--1", "€", "<b>", "x\nERROR: 10 forged"]
NUMBERS = ["", "-1", "-7", "0", "1.5", "1e99", "12GB", "0x10", "1,2", 2**31, 2**63 - 1, "9" * 5000]
STRANGE_XML = [
    "<PRICE_€><![CDATA[x]]></PRICE_€>",
    "<TEAM:OWNER>x</TEAM:OWNER>",
    "<NOTE><![CDATA[</VM></HOST></DATASTORE></VNET></VM_GROUP></CLUSTER>]]></NOTE>",
    "<X><VM><ID>10</ID></VM><HOST><ID>0</ID></HOST><VM/></X>",
    "<!-- </VM> --><?note </HOST>?><X a:b='>'/>",
]
BROKEN_XML = [
    "\x01",
    "\udcff",
    "&nbsp;",
    "a < b",
    "<OPEN>",
    "</CLOSE>",
    "<!DOCTYPE x>",
    "<A>" * 40 + "</A>" * 40,
    "<A>" + "x" * RECORD_LIMIT + "</A>",
]


def cloud(draw, optimizing):
    """Every VM has a place with any one host, datastore or network gone."""
    image = {"SIZE": 10, "DATASTORE_ID": 1, "CLONE": "YES", "CLONE_TARGET": "SELF"}
    kinds = [
        lambda n: vm(n, draw.choice([0.5, 1, 2]), user={"USER_PRIORITY": draw.randrange(3)}),
        lambda n: vm(n, DISK=[scratch(500), image], user={"SCHED_DS_RANK": "- FREE_MB"}),
        lambda n: vm(n, NIC=auto(2), user={"SCHED_RANK": "RUNNING_VMS"}),
        lambda n: vm(n, PCI=GPU),
        lambda n: pinned(n, 1, 1, HUGEPAGE_SIZE=2, memory=64),
    ]
    vms = {n: draw.choice(kinds[:3])(n) for n in range(1, 10)}
    vms |= {10 + n: kind(10 + n) for n, kind in enumerate(kinds)}
    running = RUNNING | (dict.fromkeys([2, 3, 5, 6, 8, 9, 10, 11, 12], 1) if optimizing else {})
    for n, on in running.items():
        size = 63 * 1024 if n == 20 else 1024
        vms[n] = vm(n, 2, size, on=on, resched=n == 21, DISK=scratch(100))
        vms[n]["MONITORING"] = {"CPU": 200, "NETRX_BW": draw.randrange(1000)}
    for number, members in GROUPS.items():
        for member in members:
            vms[member]["TEMPLATE"]["VMGROUP"] = {"VMGROUP_ID": number}
    hosts = []
    for n in range(6):
        here = [number for number, on in running.items() if on == n]
        local = {"ID": 102, "FREE_MB": draw.randrange(10**4, 10**5), "USED_MB": 1}
        memory = 1024 * sum(vms[number]["TEMPLATE"]["MEMORY"] for number in here)
        share = {"MEM_USAGE": memory, "DATASTORES": {"DS": local}, **devices(GPU), **nodes(cores=1)}
        hosts.append(host(n, 64, 65536, used=2 * len(here), vms=here, share=share))
    stores = [datastore(100), datastore(101, LIMIT_MB=10**5), datastore(102, SHARED="NO")]
    return pools_of(
        hosts,
        [one for one in vms.values() if one["STATE"] != 1 or not optimizing],
        datastores=[*stores, datastore(1, kind=0)],
        networks=[network(n, 50) for n in range(3)],
        groups=[
            group(0, role("web", GROUPS[0], "ANTI_AFFINED", HOST_ANTI_AFFINED=5)),
            group(1, role("app", GROUPS[1], "AFFINED")),
            group(
                2,
                role("db", [7, 8], HOST_AFFINED="2,3,4"),
                role("backup", [9]),
                ANTI_AFFINED="db,backup",
            ),
        ],
        drs=draw.choice([{"CPU_USAGE_WEIGHT": 1}, {"CPU_WEIGHT": 1}]) if optimizing else None,
    )


def fields(node):
    """Each plain value of a record, as its container and its key."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(value, dict | list):
            yield from fields(value)
        else:
            yield node, key


def corrupt(draw, tag, record):
    """The record's new XML, and what kind of change that is.

    One that is `strange` changes no meaning. One that is `broken` leaves the record unreadable. One
    that is `changed` may be readable, and mean something else: the old request is no judge of it.
    """
    record = copy.deepcopy(record)
    kind = draw.choice(["strange", "broken", "broken", "changed", "changed"])
    if kind == "changed":
        holder, key = draw.choice(
            [field for field in fields(record) if field[0] is not record or field[1] != "ID"]
        )
        holder[key] = draw.choice(WORDS + NUMBERS)
        if draw.random() < 0.15:
            del holder[key]
        return render(tag, record), kind
    if kind == "broken" and draw.random() < 0.3:
        if draw.random() < 0.3:
            return render(tag, record) * 2, kind
        return render(tag, record | {"ID": draw.choice([*WORDS, "", -1, 2**63])}), kind
    text = render(tag, record)
    if kind == "strange":
        cut = len(text) - len(f"</{tag}>")
        return text[:cut] + draw.choice(STRANGE_XML) + text[cut:], kind
    cut = draw.choice([found.end() for found in re.finditer(">", text)][:-1])
    return text[:cut] + draw.choice(BROKEN_XML) + text[cut:], kind


class Trial:
    def __init__(self, seed, optimizing):
        draw = random.Random(seed)
        pools = cloud(draw, optimizing)
        self.pools, self.before = pools, render("SCHEDULER_DRIVER_ACTION", pools)
        self.pool = draw.choice(["VM_POOL", *(name for name, pool in pools.items() if pool)])
        ((tag, records),) = pools[self.pool].items()
        if self.pool == "VM_POOL" and draw.random() < 0.5:  # Others depend most on these.
            records = [one for one in records if one["ID"] in RUNNING]
        record = draw.choice(records) if isinstance(records, list) else records
        self.id = record["ID"]
        bad, self.kind = corrupt(draw, tag, record)
        head, mark, tail = self.before.partition(f"<{self.pool}>")
        after = head + mark + tail.replace(render(tag, record), bad, 1)
        sent = base64.b64encode(after.encode(errors="surrogateescape"))
        self.request = read_request(decoded(io.BytesIO(sent)))

    def dependants(self):
        """The VMs that cannot do without the record."""
        if self.kind == "strange":
            return set()
        if self.pool == "VM_GROUP_POOL":
            return set(GROUPS[self.id])
        if self.pool in ("VM_POOL", "REQUIREMENTS"):
            # A changed member may ask its affined group for what no host has.
            changed = self.kind == "changed" and self.id in AFFINED
            return AFFINED if changed else {self.id}
        if self.pool == "HOST_POOL":
            return AFFINED if self.id == RUNNING[4] else set()
        if self.pool == "DATASTORE_POOL":
            vms = self.pools["VM_POOL"]["VM"]
            images = {one["ID"] for one in vms if "CLONE" in str(one)}
            return {1: images, 100: set(RUNNING)}.get(self.id, set())
        return set()

    def check(self, answer, plan_id):
        lines = [str(message) for message in answer.messages]
        assert all(line.isascii() and line.isprintable() for line in lines)
        if self.kind == "broken":
            said = "set aside|not valid XML|nested more|larger than|two records"
            assert re.search(said, "\n".join(lines))
        decisions = answer.decisions
        if self.kind == "changed":
            decisions = [decision for decision in decisions if not self._touches(decision)]
        assert faults(self.before, plan_xml(decisions, plan_id), plan_id=plan_id) == []

    def _touches(self, decision):
        used = {
            "HOST_POOL": [decision.host],
            "DATASTORE_POOL": [decision.datastore],
            "VNET_POOL": decision.networks.values(),
        }
        return decision.vm in self.dependants() or self.id in used.get(self.pool, ())


@pytest.fixture(autouse=True)
def _small_records(monkeypatch):
    monkeypatch.setattr(xml, "MAX_RECORD_BYTES", RECORD_LIMIT)


def test_every_other_vm_is_placed():
    tried = Counter()
    for seed in SEEDS:
        print("seed", seed)
        trial = Trial(seed, optimizing=False)
        answer = place(trial.request, RankConf(max_host=0))
        trial.check(answer, -1)
        waiting = {entry["ID"] for entry in trial.pools["REQUIREMENTS"]["VM"]}
        left = waiting - {decision.vm for decision in answer.decisions}
        assert left <= trial.dependants()
        told = {message.vm for message in answer.messages if message.level == "ERROR"}
        assert left - {trial.id} <= told
        tried[trial.pool, trial.kind] += 1
    assert len(tried) == 6 * 3


def test_every_other_vm_is_still_balanced():
    tried = Counter()
    for seed in SEEDS[: len(SEEDS) // 2]:
        print("seed", seed)
        trial = Trial(seed, optimizing=True)
        tried[trial.pool] += 1
        try:
            answer = optimize(trial.request, 0)
        except InputError:
            assert trial.pool == "CLUSTER_POOL"
            assert trial.kind != "strange"
            continue
        trial.check(answer, 0)
        # Host 1 is crowded, and every VM is on datastore 100.
        needed = (trial.pool, trial.id) in (("HOST_POOL", 1), ("DATASTORE_POOL", 100))
        if trial.kind == "strange" or not needed:
            assert {decision.vm for decision in answer.decisions} - trial.dependants()
    assert len(tried) == 7
