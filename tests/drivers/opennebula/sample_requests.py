"""Small requests as oned writes them, built from plain values."""

from xml.sax.saxutils import escape

GIB = 1024 * 1024
GPU = {"VENDOR": "10de", "DEVICE": "20b0", "CLASS": "0302"}


def render(tag, value):
    """A dict is children, and a list is the same element several times."""
    if isinstance(value, list):
        return "".join(render(tag, item) for item in value)
    if isinstance(value, dict):
        return f"<{tag}>{''.join(render(*pair) for pair in value.items())}</{tag}>"
    return f"<{tag}>{escape(str(value))}</{tag}>"


def host(id, cpu=8, memory=16384, *, used=0, vms=(), cluster=0, share=None, **template):
    return {
        "ID": id,
        "NAME": f"kvm{id}",
        "STATE": 2,
        "CLUSTER_ID": cluster,
        "HOST_SHARE": {
            "MAX_CPU": cpu * 100,
            "CPU_USAGE": round(used * 100),
            "MAX_MEM": memory * 1024,
            "MEM_USAGE": 0,
            "RUNNING_VMS": len(vms),
            "DATASTORES": {"FREE_DISK": 10_000},
            **(share or {}),
        },
        "VMS": {"ID": list(vms)},
        "TEMPLATE": template,
        "MONITORING": {"CAPACITY": {"FREE_CPU": cpu * 100}},
    }


def devices(*kinds):
    """For a host's share."""
    found = [
        {"ADDRESS": f"0000:{bus:02}:00:0", "SHORT_ADDRESS": f"{bus:02}:00.0", "VMID": -1, **kind}
        for bus, kind in enumerate(kinds)
    ]
    return {"PCI_DEVICES": {"PCI": found}}


def nodes(count=2, cores=4, memory=4 * GIB, pages=512, holders=("-1", "-1")):
    """For a host's share. Each core has a thread for each of `holders`, and pages are 2 MiB."""
    found = [
        {
            "NODE_ID": node,
            "CORE": [
                {"ID": c, "CPUS": ",".join(f"{c + 100 * t}:{vm}" for t, vm in enumerate(holders))}
                for c in range(node * cores, (node + 1) * cores)
            ],
            "HUGEPAGE": {"SIZE": 2048, "PAGES": pages, "USAGE": 0},
            "MEMORY": {
                "TOTAL": memory,
                "USAGE": 0,
                "DISTANCE": " ".join(str((node + hop) % count) for hop in range(count)),
            },
        }
        for node in range(count)
    ]
    return {"NUMA_NODES": {"NODE": found}}


def vm(id, cpu=1, memory=1024, *, on=None, resched=False, stopped=None, user=None, **template):
    """Pending, or running `on` a host, or pending after it was `stopped` on a datastore."""
    history = {}
    if on is not None:
        history = {"HISTORY": {"HID": on, "DS_ID": 100, "ACTION": 0}}
    if stopped is not None:
        history = {"HISTORY": {"HID": 0, "DS_ID": stopped, "ACTION": 9}}
    return {
        "ID": id,
        "STATE": 1 if on is None else 3,
        "LCM_STATE": 0 if on is None else 3,
        "RESCHED": int(resched),
        "TEMPLATE": {"CPU": cpu, "MEMORY": memory, **template},
        "USER_TEMPLATE": user or {},
        "HISTORY_RECORDS": history,
    }


def pinned(id, *cpus, policy="CORE", memory=1024, **topology):
    """A VM with a virtual node for each of `cpus`."""
    each = [{"TOTAL_CPUS": count, "MEMORY": memory * 1024 // len(cpus)} for count in cpus]
    return vm(id, 0.1, memory, TOPOLOGY={"PIN_POLICY": policy, **topology}, NUMA_NODE=each)


def scratch(size):
    return {"TYPE": "fs", "SIZE": size}


def auto(count=1, **more):
    return [{"NIC_ID": nic, "NETWORK_MODE": "auto", **more} for nic in range(count)]


def datastore(id, free=100_000, *, clusters=(0,), kind=1, **template):
    return {
        "ID": id,
        "TYPE": kind,
        "STATE": 0,
        "CLUSTERS": {"ID": list(clusters)},
        "TOTAL_MB": free + 500,
        "USED_MB": 500,
        "FREE_MB": free,
        "TEMPLATE": {"SHARED": "YES", **template},
    }


def network(id, free=10, *, used=0, clusters=(0,), **template):
    return {
        "ID": id,
        "CLUSTERS": {"ID": list(clusters)},
        "USED_LEASES": used,
        "TEMPLATE": template,
        "AR_POOL": {"AR": [{"SIZE": free}, {"SIZE": used}]},
    }


def role(name, vms, policy="", **more):
    return {"NAME": name, "POLICY": policy, "VMS": ",".join(map(str, vms)), **more}


def group(id, *roles, **rules):
    numbered = [{"ID": number, **role} for number, role in enumerate(roles)]
    return {"ID": id, "ROLES": {"ROLE": numbered}, "TEMPLATE": rules}


def request(hosts, vms, **more):
    return render("SCHEDULER_DRIVER_ACTION", pools_of(hosts, vms, **more))


def pools_of(
    hosts, vms, *, datastores=None, networks=(), groups=(), only=None, nics=None, drs=None
):
    """A VM may have anything but its own host, unless `only` gives its hosts or `nics` its nets.

    With `drs`, the settings of cluster 0, it is a request to optimize, which offers every VM.
    """
    datastores = [datastore(100)] if datastores is None else datastores
    entries = []
    for one in vms:
        own = one["HISTORY_RECORDS"]["HISTORY"]["HID"] if one["STATE"] != 1 else None
        if own is None or one["RESCHED"] or drs is not None:
            others = [h["ID"] for h in hosts if h["ID"] != own or not one["RESCHED"]]
            wishes = (nics or {}).get(one["ID"])
            wishes = wishes or [[n["ID"] for n in networks] for _ in one["TEMPLATE"].get("NIC", ())]
            entry = {
                "ID": one["ID"],
                "HOSTS": {"ID": (only or {}).get(one["ID"], others)},
                "DATASTORES": {"ID": [d["ID"] for d in datastores if d["TYPE"] == 1]},
                "NIC": [{"ID": nic, "VNETS": {"ID": ids}} for nic, ids in enumerate(wishes)],
            }
            entries.append(entry if own is None else {**entry, "NIC": []})
    return {
        "VM_POOL": {"VM": list(vms)},
        "HOST_POOL": {"HOST": list(hosts)},
        "DATASTORE_POOL": {"DATASTORE": list(datastores)},
        "VNET_POOL": {"VNET": list(networks)},
        "VM_GROUP_POOL": {"VM_GROUP": list(groups)},
        "CLUSTER_POOL": {} if drs is None else {"CLUSTER": {"ID": 0, "TEMPLATE": {"ONE_DRS": drs}}},
        "REQUIREMENTS": {"VM": entries},
    }
