"""Whether a PLAN is valid for a request, worked out from the two texts with none of vmplan's code.

It adds up what the plan asks of each thing. For NUMA that is a bound over each whole host, which
the tests of single nodes complete.
"""

import itertools
from collections import Counter, defaultdict
from decimal import Decimal
from xml.etree import ElementTree


def whole(element, path, default=0):
    return int(element.findtext(path) or default)


def ids(element, path):
    return {int(found.text) for found in element.findall(f"{path}/ID")}


def by_id(root, path):
    return {whole(element, "ID"): element for element in root.findall(path)}


def faults(request, plan, *, max_host=0, different_vnets=True, plan_id=-1):
    check = _Check(ElementTree.fromstring(request), ElementTree.fromstring(plan))
    return [
        *check.actions(plan_id),
        *check.capacity(max_host),
        *check.storage(),
        *check.leases(different_vnets),
        *check.devices(),
        *check.pinning(),
        *check.groups(),
    ]


def cpu_after(request, plan):
    """The cores that are allocated on each host once a plan of migrations is done."""
    check = _Check(ElementTree.fromstring(request), ElementTree.fromstring(plan))
    cores = {id: whole(host, "HOST_SHARE/CPU_USAGE") / 100 for id, host in check.hosts.items()}
    for vm, host in check.target.items():
        size = float(check.vms[vm].findtext("TEMPLATE/CPU"))
        cores[host] += size
        cores[check.home(vm)] -= size
    return list(cores.values())


class _Check:
    def __init__(self, request, plan):
        self.request, self.plan = request, plan
        self.vms = by_id(request, "VM_POOL/VM")
        self.hosts = by_id(request, "HOST_POOL/HOST")
        self.offers = by_id(request, "REQUIREMENTS/VM")
        self.steps = {whole(action, "VM_ID"): action for action in plan.findall("ACTION")}
        self.target = {vm: whole(action, "HOST_ID") for vm, action in self.steps.items()}
        self.arrivals = defaultdict(list)
        for vm, host in self.target.items():
            self.arrivals[host].append(self.vms[vm].find("TEMPLATE"))

    def home(self, vm):
        if vm in self.vms and whole(self.vms[vm], "STATE") in (3, 5, 8):
            return whole(self.vms[vm], "HISTORY_RECORDS/HISTORY/HID")
        return None

    def has_run(self, vm):
        return self.vms[vm].find("HISTORY_RECORDS/HISTORY") is not None

    def cluster(self, vm):
        return whole(self.hosts[self.target[vm]], "CLUSTER_ID")

    def actions(self, plan_id):
        if whole(self.plan, "ID") != plan_id or len(self.steps) < len(self.plan.findall("ACTION")):
            yield f"not plan {plan_id} with one action for each VM"
        for vm, action in self.steps.items():
            if action.findtext("OPERATION") != ("deploy" if self.home(vm) is None else "migrate"):
                yield f"VM {vm}: wrong operation"
            if self.target[vm] not in ids(self.offers[vm], "HOSTS") - {self.home(vm)}:
                yield f"VM {vm}: host not offered"

    def capacity(self, max_host):
        for host, arrivals in self.arrivals.items():
            share = self.hosts[host].find("HOST_SHARE")
            cpu = sum(int(Decimal(vm.findtext("CPU")) * 100) for vm in arrivals)
            memory = sum(whole(vm, "MEMORY") * 1024 for vm in arrivals)
            for kind, asked in ("CPU", cpu), ("MEM", memory):
                if whole(share, f"{kind}_USAGE") + asked > whole(share, f"MAX_{kind}"):
                    yield f"host {host}: out of {kind}"
            if 0 < max_host < len(arrivals):
                yield f"host {host}: over MAX_HOST"

    def storage(self):
        stores, asked = by_id(self.request, "DATASTORE_POOL/DATASTORE"), Counter()
        for vm, action in self.steps.items():
            chosen = whole(action, "DS_ID")
            own = whole(self.vms[vm], "HISTORY_RECORDS/HISTORY/DS_ID", -1)
            if chosen not in ids(self.offers[vm], "DATASTORES"):
                yield f"VM {vm}: datastore not offered"
            if self.home(vm) is not None and chosen != own:
                yield f"VM {vm}: a migration changes its datastore"
            if self.cluster(vm) not in ids(stores[chosen], "CLUSTERS"):
                yield f"VM {vm}: datastore in another cluster"
            local = stores[chosen].findtext("TEMPLATE/SHARED") == "NO"
            for disk in self.vms[vm].findall("TEMPLATE/DISK"):
                size = whole(disk, "SIZE") + whole(disk, "DISK_SNAPSHOT_TOTAL_SIZE")
                how = "CLONE_TARGET" if disk.findtext("CLONE") == "YES" else "LN_TARGET"
                goes = disk.findtext(how, "SYSTEM")
                if goes == "SELF" and not self.has_run(vm):
                    asked[whole(disk, "DATASTORE_ID"), None] += size
                elif goes == "SYSTEM" and (local or chosen != own):
                    asked[chosen, self.target[vm] if local else None] += size
        for (store, host), size in asked.items():
            free = whole(stores[store], "FREE_MB")
            if limit := whole(stores[store], "TEMPLATE/LIMIT_MB"):
                free = limit - whole(stores[store], "USED_MB")
            if host is not None:
                disks = self.hosts[host].find("HOST_SHARE/DATASTORES")
                free = whole(disks, f"DS[ID='{store}']/FREE_MB", whole(disks, "FREE_DISK"))
            if size > free:
                yield f"datastore {store}: out of space"

    def leases(self, different):
        networks, asked = by_id(self.request, "VNET_POOL/VNET"), Counter()
        for vm, action in self.steps.items():
            given = {whole(n, "NIC_ID"): whole(n, "NETWORK_ID") for n in action.findall("NIC")}
            offered = {} if self.has_run(vm) else by_id(self.offers[vm], "NIC")
            if given.keys() != offered.keys():
                yield f"VM {vm}: wrong NICs"
                continue
            if different and len(set(given.values())) < len(given):
                yield f"VM {vm}: two NICs in one network"
            for nic, network in given.items():
                asked[network] += 1
                if network not in ids(offered[nic], "VNETS"):
                    yield f"VM {vm}: network not offered"
                if self.cluster(vm) not in ids(networks[network], "CLUSTERS"):
                    yield f"VM {vm}: network in another cluster"
        for network, count in asked.items():
            size = sum(whole(ar, "SIZE") for ar in networks[network].findall("AR_POOL/AR"))
            if whole(networks[network], "USED_LEASES") + count > size:
                yield f"network {network}: out of leases"

    def devices(self):
        def suits(device, wish):
            keys = [key for key in ("VENDOR", "DEVICE", "CLASS") if wish.findtext(key)]
            return all(device.findtext(k) == wish.findtext(k) for k in keys or ["SHORT_ADDRESS"])

        for host, arrivals in self.arrivals.items():
            wishes = [wish for vm in arrivals for wish in vm.findall("PCI")]
            free = self.hosts[host].findall("HOST_SHARE/PCI_DEVICES/PCI[VMID='-1']")
            ways = itertools.permutations(free, len(wishes))
            if not any(all(map(suits, way, wishes)) for way in ways):
                yield f"host {host}: out of PCI devices"

    def pinning(self):
        for host, arrivals in self.arrivals.items():
            nodes = self.hosts[host].findall("HOST_SHARE/NUMA_NODES/NODE")
            cores = [core.findtext("CPUS") for node in nodes for core in node.findall("CORE")]
            idle = [core.count(":-1") for core in cores if core.count(":-1") == core.count(":")]
            threads, asked = sum(core.count(":-1") for core in cores), Counter()
            for vm in arrivals:
                for node in vm.findall("NUMA_NODE"):
                    asked[vm.findtext("TOPOLOGY/PIN_POLICY")] += whole(node, "TOTAL_CPUS")
                    asked["memory"] += whole(node, "MEMORY")
                    asked[whole(vm, "TOPOLOGY/HUGEPAGE_SIZE") * 1024] += whole(node, "MEMORY")
            left = threads - sum(sorted(idle)[: asked["CORE"]])
            left *= whole(self.hosts[host], "HOST_SHARE/VMS_THREAD", 1)
            if asked["CORE"] > len(idle) or asked["THREAD"] + asked["SHARED"] > left:
                yield f"host {host}: out of cores"
            memory = sum(whole(n, "MEMORY/TOTAL") - whole(n, "MEMORY/USAGE") for n in nodes)
            if asked["memory"] > memory:
                yield f"host {host}: out of NUMA memory"
            for size in (key for key in asked if isinstance(key, int) and key):
                pools = [p for node in nodes for p in node.findall(f"HUGEPAGE[SIZE='{size}']")]
                if asked[size] > size * sum(whole(p, "PAGES") - whole(p, "USAGE") for p in pools):
                    yield f"host {host}: out of huge pages"

    def groups(self):
        def listed(element, path):
            return {int(item) for item in (element.findtext(path) or "").split(",") if item}

        for group in self.request.findall("VM_GROUP_POOL/VM_GROUP"):
            members = {r.findtext("NAME"): listed(r, "VMS") for r in group.findall("ROLES/ROLE")}
            for role in group.findall("ROLES/ROLE"):
                vms, only = listed(role, "VMS"), listed(role, "HOST_AFFINED")
                for host in (self.target[vm] for vm in vms & self.target.keys()):
                    if (only and host not in only) or host in listed(role, "HOST_ANTI_AFFINED"):
                        yield f"host {host}: barred to the role"
                if role.findtext("POLICY") == "ANTI_AFFINED":
                    yield from self.apart(vms, vms)
                if role.findtext("POLICY") == "AFFINED":
                    yield from self.together(vms)
            for rule in group.findall("TEMPLATE/ANTI_AFFINED"):
                for one, other in itertools.permutations(rule.text.split(","), 2):
                    yield from self.apart(members[one], members[other])
            for rule in group.findall("TEMPLATE/AFFINED"):
                yield from self.together(set().union(*map(members.get, rule.text.split(","))))

    def apart(self, some, others):
        for vm in some & self.target.keys():
            for other in others - {vm}:
                if self.target[vm] in (self.target.get(other), self.home(other)):
                    yield f"VM {vm}: beside its rival {other}"

    def together(self, vms):
        targets = {self.target[vm] for vm in vms & self.target.keys()}
        homes = {self.home(vm) for vm in vms} - {None}
        # A group moves one by one under MAX_HOST, so those that are due to move do not hold it.
        held = any(self.home(vm) is not None and vm not in self.offers for vm in vms)
        if not targets <= homes and (held or len(targets) > 1):
            yield f"VMs {sorted(vms)}: not together"
