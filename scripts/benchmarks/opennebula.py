"""The time and memory that `vmplan opennebula place --max-host 0` takes as a whole process.

Requests are generated in oned's form, and sent in base64 as oned sends them. In a plain one every
VM may go to every host. In a mixed one each VM has a list of its own, a disk and an automatic NIC,
and a quarter are in VM groups, pinned or given a GPU.
"""

import base64
import os
import random
import resource
import subprocess
import sys
import tempfile
import time

from benchmarks.trial import Figures, require

OWNER = (
    "<UID>0</UID><GID>0</GID><UNAME>oneadmin</UNAME><GNAME>oneadmin</GNAME><PERMISSIONS>"
    + "".join(
        f"<{who}_{right}>0</{who}_{right}>"
        for who in ("OWNER", "GROUP", "OTHER")
        for right in "UMA"
    )
    + "</PERMISSIONS>"
)


def element(tag, *children, **fields):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inner}{''.join(children)}</{tag}>"


def template(tag, *children, **fields):
    return element(tag, *children, **{k: f"<![CDATA[{value}]]>" for k, value in fields.items()})


def ids(tag, numbers):
    return element(tag, *(f"<ID>{number}</ID>" for number in numbers))


def vm(number, rng, mixed):
    cpu, memory = rng.choice([1, 2, 4]), rng.choice([1024, 2048, 4096, 8192])
    parts, user = [template("OS", UUID=f"{number:036}")], {}
    if mixed:
        parts += [template("DISK", TYPE="fs", SIZE=rng.randrange(1000, 20_000))]
        parts += [template("NIC", NIC_ID=0, NETWORK_MODE="auto")]
        user = {"USER_PRIORITY": rng.randrange(5), "SCHED_RANK": rng.choice(["", "FREE_CPU"])}
    if mixed and number % 40 in (6, 7):
        parts += [template("TOPOLOGY", PIN_POLICY="CORE", HUGEPAGE_SIZE=2)]
        parts += [template("NUMA_NODE", TOTAL_CPUS=cpu, MEMORY=memory * 1024)]
    if mixed and number % 40 in (8, 9):
        parts += [template("PCI", VENDOR="10de", CLASS="0302")]
    return element(
        "VM",
        OWNER,
        template("TEMPLATE", *parts, CPU=cpu, MEMORY=memory, VMID=number),
        template("USER_TEMPLATE", **user),
        "<MONITORING/><SCHED_ACTIONS/><HISTORY_RECORDS/>",
        "<BACKUPS><BACKUP_CONFIG/><BACKUP_IDS/></BACKUPS>",
        ID=number,
        NAME=f"vm-{number}",
        STATE=1,
        LCM_STATE=0,
        RESCHED=0,
        **dict.fromkeys(["LAST_POLL", "PREV_STATE", "PREV_LCM_STATE", "ETIME"], 0),
        STIME=1_700_000_000,
    )


def numa_node(node):
    cores = (
        template("CORE", ID=core, CPUS=f"{core}:-1,{core + 32}:-1", DEDICATED="NO", FREE=2)
        for core in range(16 * node, 16 * node + 16)
    )
    pages = template("HUGEPAGE", SIZE=2048, PAGES=16_384, USAGE=0)
    memory = template("MEMORY", TOTAL=2**27, USAGE=0, DISTANCE=f"{node} {1 - node}")
    return element("NODE", *cores, pages, memory, NODE_ID=node)


def host(number, rng, mixed):
    running, cpu, memory = rng.randrange(8), 6400, 2**28
    special = mixed and number % 4 == 0
    gpus = (template("PCI", ADDRESS=a, VENDOR="10de", CLASS="0302", VMID=-1) for a in "1234")
    share = element(
        "HOST_SHARE",
        template("DATASTORES", DISK_USAGE=0, FREE_DISK=10**6, MAX_DISK=10**6, USED_DISK=0),
        element("PCI_DEVICES", *(gpus if special else ())),
        element("NUMA_NODES", *map(numa_node, range(2 if special else 0))),
        CPU_USAGE=200 * running,
        MEM_USAGE=2**22 * running,
        RUNNING_VMS=running,
        MAX_CPU=cpu,
        MAX_MEM=memory,
        TOTAL_CPU=cpu,
        TOTAL_MEM=memory,
    )
    capacity = template("CAPACITY", FREE_CPU=cpu - 150 * running, FREE_MEMORY=memory, USED_CPU=0)
    return element(
        "HOST",
        share,
        ids("VMS", range(10**6 + 8 * number, 10**6 + 8 * number + running)),
        template("TEMPLATE", ARCH="x86_64", HYPERVISOR="kvm", HOSTNAME=f"kvm-{number}"),
        element("MONITORING", capacity),
        ID=number,
        NAME=f"kvm-{number}",
        STATE=2,
        CLUSTER_ID=0,
    )


def group(first):
    roles = (
        element("ROLE", NAME=name, POLICY=policy, VMS=f"{vm},{vm + 1},{vm + 2}")
        for name, policy, vm in [("web", "ANTI_AFFINED", first), ("db", "AFFINED", first + 3)]
    )
    rules = template("TEMPLATE", ANTI_AFFINED="web,db")
    return element("VM_GROUP", element("ROLES", *roles), rules, ID=first)


def request(hosts, vms, mixed):
    rng, cluster = random.Random(1), ids("CLUSTERS", [0])
    stores, networks = range(100, 103 if mixed else 101), range(4 if mixed else 0)
    yield "<SCHEDULER_DRIVER_ACTION><VM_POOL>"
    yield from (vm(number, rng, mixed) for number in range(vms))
    yield "</VM_POOL><HOST_POOL>"
    yield from (host(number, rng, mixed) for number in range(hosts))
    yield "</HOST_POOL><DATASTORE_POOL>"
    for store in stores:
        yield element("DATASTORE", cluster, ID=store, TYPE=1, TOTAL_MB=10**9, FREE_MB=10**9)
    yield "</DATASTORE_POOL><VNET_POOL>"
    for network in networks:
        ranges = element("AR_POOL", element("AR", SIZE=vms))
        yield element("VNET", cluster, ranges, ID=network, USED_LEASES=0)
    yield "</VNET_POOL><VM_GROUP_POOL>"
    if mixed:
        yield from map(group, range(0, vms - 6, 40))
    yield "</VM_GROUP_POOL><REQUIREMENTS>"
    every, nic = ids("HOSTS", range(hosts)), element("NIC", ids("VNETS", networks), ID=0)
    for number in range(vms):
        offered = ids("HOSTS", (h for h in range(hosts) if rng.random() < 0.9)) if mixed else every
        yield element("VM", offered, ids("DATASTORES", stores), nic if mixed else "", ID=number)
    yield "</REQUIREMENTS></SCHEDULER_DRIVER_ACTION>"


def write(file, pieces):
    """Write XML in base64, and return the XML's length.

    It goes a piece at a time, because a child's peak memory starts from its parent's.
    """
    rest = b""
    for piece in pieces:
        rest += piece.encode()
        whole = len(rest) - len(rest) % 3
        file.write(base64.b64encode(rest[:whole]))
        rest = rest[whole:]
    file.write(base64.b64encode(rest))
    return file.tell() * 3 / 4


def place(hosts: int, vms: int, mixed: bool) -> Figures:
    command = [sys.executable, "-m", "vmplan", "opennebula", "place", "--max-host", "0"]
    command += ["--config", os.devnull]
    with tempfile.TemporaryFile() as file:
        length = write(file, request(hosts, vms, mixed))
        file.seek(0)
        began = time.perf_counter()
        done = subprocess.run(command, stdin=file, stdout=subprocess.PIPE)
        seconds = time.perf_counter() - began
    require(done.returncode == 0, "place failed")
    return {
        "MB": length / 1e6,
        "placed": done.stdout.count(b"<ACTION>"),
        "seconds": seconds,
        "memory": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024,
    }
