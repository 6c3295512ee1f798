"""A small oned on the loopback interface, which answers as a recorded one did.

It has no timers. A VM passes through one state each time it is looked at, unless a test holds it.
"""

import asyncio
import base64
import collections
import contextlib
import itertools
import re
import subprocess
import xmlrpc.client
from pathlib import Path

import pytest

from tests.drivers.opennebula.controller.loopback_vm import (
    FILESYSTEM,
    GPU,
    PINNED,
    Machine,
    ids,
    tag,
)
from vmplan.drivers.opennebula.controller.spool import place_script

RECORDED = Path(__file__).parents[5] / "shared" / "opennebula" / "rpc"
recorded = pytest.mark.skipif(not RECORDED.is_dir(), reason="the recordings are not here")

SESSION = "oneadmin:open-sesame"

MONITORED, ERROR, DISABLED, OFFLINE = 2, 3, 4, 8


class Refusal(Exception):
    def __init__(self, text, code=2048, about=-1):
        self.text, self.code, self.about = text, code, about


class LoopbackOned:
    def __init__(self, folder, hosts=3, cpu=8):
        self.spool, self.auth, self.place = folder / "spool", folder / "one_auth", folder / "place"
        self.spool.mkdir()
        self.auth.write_text(SESSION + "\n")
        self.place.write_text(place_script(self.spool))
        self.hosts = dict.fromkeys(range(hosts), MONITORED)
        self.cpu = cpu
        self.clusters = collections.defaultdict(int)
        """By host."""
        self.automation = {}
        """By cluster."""
        self.placer, self.retry_time = "vmplan", 60
        self.datastores = {100: 10**6}
        self.shared = True
        self.leases = {}
        self.policies = {}
        """The roles of the one VM group."""
        self.vms = {}
        self.hidden = set()
        """VMs that the account may not see."""
        self.calls = []
        self.faults = collections.defaultdict(list)
        """By method, what happens to its next calls: "drop", "lose", "hang", or a raw answer."""
        self.refusals = {}
        """By method, the `Refusal` that every call gets."""
        self.spoiled = {}
        """By a record's kind and ID, what becomes of its XML wherever it is served."""
        self.down = False
        self.stderr = ""
        self._ids = itertools.count()

    @contextlib.asynccontextmanager
    async def serving(self):
        """Yields the driver's settings."""
        tasks = []

        def accept(reader, writer):
            tasks.append(asyncio.create_task(self._serve(reader, writer)))
            tasks[-1].add_done_callback(lambda _: writer.close())

        server = await asyncio.start_server(accept, "127.0.0.1", 0)
        endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/RPC2"
        try:
            yield {
                "endpoint": endpoint,
                "auth": str(self.auth),
                "spool": str(self.spool),
                "timeout": 600,
            }
        finally:
            # A connection that is half accepted when the server closes would be left open.
            asyncio.get_running_loop().remove_reader(server.sockets[0])
            for _ in range(5):
                await asyncio.sleep(0)
            server.close()
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
            await server.wait_closed()
            assert not [end for end in ends if isinstance(end, Exception)], ends

    def create(self, on=None, **facts):
        vm = Machine(next(self._ids), **facts)
        self.vms[vm.id] = vm
        if on is not None:
            vm.state = facts.get("state", "RUNNING")
            vm.arrive(on, 100)
        return vm

    def kill(self, host):
        """As oned does when a host falls silent. Returns the VMs that ran there."""
        self.hosts[host] = ERROR
        lost = [vm for vm in self.vms.values() if vm.host == host and vm.state == "RUNNING"]
        for vm in lost:
            vm.state, vm.resched = "UNKNOWN", False
        return lost

    def sent(self, method):
        return [arguments for name, arguments in self.calls if name == method]

    def schedule(self):
        """One pass of oned's scheduler: match the VMs that want a host, and run `place`."""
        matched = {}
        for vm in self.vms.values():
            if (vm.state == "PENDING" or vm.resched) and not vm.locked:
                hosts = [h for h, state in self.hosts.items() if state == MONITORED]
                hosts = [h for h in hosts if h != vm.host and h in (vm.allowed or hosts)]
                if hosts:
                    matched[vm.id] = hosts
                else:
                    vm.user["SCHED_MESSAGE"] = (
                        f"{len(self.calls)}: Cannot dispatch VM: No host meets SCHED_REQUIREMENTS"
                    )
        if not matched:
            return
        involved = [vm for vm in self.vms.values() if vm.id in matched or vm.role]
        request = tag(
            "SCHEDULER_DRIVER_ACTION",
            tag("VM_POOL", *(self._served("VM", vm.id, vm.xml()) for vm in involved)),
            tag("HOST_POOL", *map(self._host, sorted(set().union(*matched.values())))),
            self._datastorepool_info(),
            tag("VNET_POOL", *map(self._network, self.leases)),
            self._vmgrouppool_info(-2, -1, -1),
            tag("REQUIREMENTS", *(self._candidates(self.vms[v], h) for v, h in matched.items())),
        )
        stdin = base64.b64encode(request.encode()).decode()
        done = subprocess.run(["sh", self.place], input=stdin, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "<PLAN><ID>-1</ID></PLAN>\n")
        self.stderr += done.stderr
        for vm, text in re.findall(r"^ERROR: (\d+) (.*)", done.stderr, re.M):
            self.vms[int(vm)].user["SCHED_MESSAGE"] = f"{len(self.calls)}: {text}"

    def answer(self, method, session, *arguments):
        """The result list, as oned gives it."""
        name = method.removeprefix("one.")
        handler = getattr(self, "_" + name.replace(".", "_"), None)
        if handler is None:
            raise xmlrpc.client.Fault(-506, f"Method '{method}' not defined")
        if name.startswith("vm.") and name != "vm.action" and not isinstance(arguments[0], int):
            raise xmlrpc.client.Fault(-501, "Parameter that is supposed to be integer is not")
        try:
            if session != SESSION:
                raise Refusal("User couldn't be authenticated, aborting call.", 256)
            self.calls.append((name, arguments))
            if name in self.refusals:
                raise self.refusals[name]
            return [True, handler(*arguments), 0]
        except Refusal as refusal:
            return [False, f"[{method}] {refusal.text}", refusal.code, refusal.about, -1]

    async def _serve(self, reader, writer):
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        arguments, method = xmlrpc.client.loads(body)
        faults = self.faults[method.removeprefix("one.")]
        fault = "drop" if self.down else faults.pop(0) if faults else None
        if fault == "hang":
            await asyncio.Event().wait()
        elif isinstance(fault, bytes):
            writer.write(fault)
        elif fault != "drop":
            try:
                result = (self.answer(method, *arguments),)
            except xmlrpc.client.Fault as error:
                result = error
            if fault != "lose":
                writer.write(http(xmlrpc.client.dumps(result, methodresponse=True).encode()))

    def _vm(self, vm_id):
        if vm_id not in self.vms:
            raise Refusal(f"Error getting virtual machine [{vm_id}].", 1024, vm_id)
        return self.vms[vm_id]

    def _unlocked(self, vm_id):
        if self._vm(vm_id).locked:
            raise Refusal(f"User [0] : VM is locked. [{vm_id}].", 512)
        return self.vms[vm_id]

    def _served(self, kind, number, text):
        return self.spoiled.get((kind, number), str)(text)

    def _seen(self, vm, whole):
        text = self._served("VM", vm.id, vm.xml(whole))
        if vm.steps and not vm.held:
            step = vm.steps.pop(0)
            vm.state = step if isinstance(step, str) else step()
        return text

    def _tenants(self, host):
        """A migrating VM counts on both hosts."""
        return [
            vm
            for vm in self.vms.values()
            if vm.host is not None and host in [r["HID"] for r in vm.history if not r["ETIME"]]
        ]

    def _usage(self, host):
        return round(100 * sum(vm.cpu for vm in self._tenants(host)))

    def _check_host(self, host):
        if host not in self.hosts:
            raise Refusal(f"Error getting host [{host}].", 1024, host)
        if self.hosts[host] == OFFLINE:
            raise Refusal("Host is offline, cannot use it to deploy VM")

    def _check_room(self, vm, host):
        if (asked := round(vm.cpu * 100)) > (free := self.cpu * 100 - self._usage(host)):
            raise Refusal(
                f"virtual machine [{vm.id}] does not fit in host [{host}]. "
                f"Not enough CPU: {asked}/{free}"
            )

    def _host(self, host):
        tenants = self._tenants(host)
        cores = (tag("CORE", ID=n, CPUS=f"{n}:-1", DEDICATED="NO") for n in range(2))
        memory = tag("MEMORY", TOTAL=2**28, USAGE=0, DISTANCE=0)
        gpu = tag("PCI", VENDOR="10de", DEVICE="1", CLASS="0302", SHORT_ADDRESS="01:00.0", VMID=-1)
        share = tag(
            "HOST_SHARE",
            tag("NUMA_NODES", tag("NODE", *cores, memory, NODE_ID=0)),
            tag("PCI_DEVICES", gpu),
            tag("DATASTORES", FREE_DISK=10**6),
            MAX_CPU=self.cpu * 100,
            CPU_USAGE=self._usage(host),
            MAX_MEM=2**28,
            MEM_USAGE=1024 * sum(vm.memory for vm in tenants),
            RUNNING_VMS=len(tenants),
        )
        facts = {"ID": host, "NAME": f"node{host}", "STATE": self.hosts[host]}
        vms = ids("VMS", [vm.id for vm in tenants])
        text = tag("HOST", share, vms, **facts, CLUSTER_ID=self.clusters[host])
        return self._served("HOST", host, text)

    def _datastore(self, datastore):
        sizes = {"TOTAL_MB": 10**7, "FREE_MB": self.datastores[datastore]}
        parts = ids("CLUSTERS", [0, 1]), tag("TEMPLATE", SHARED="YES" if self.shared else "NO")
        text = tag("DATASTORE", *parts, ID=datastore, TYPE=1, STATE=0, **sizes)
        return self._served("DATASTORE", datastore, text)

    def _network(self, network):
        used = sum(list(vm.networks.values()).count(network) for vm in self.vms.values())
        size = tag("AR_POOL", tag("AR", SIZE=self.leases[network]))
        text = tag("VNET", ids("CLUSTERS", [0]), size, ID=network, USED_LEASES=used)
        return self._served("VNET", network, text)

    def _candidates(self, vm, hosts):
        nics = [tag("NIC", ids("VNETS", self.leases), ID=n) for n in range(vm.nics)]
        stores = [vm.history[-1]["DS_ID"]] if vm.resched else vm.datastores or self.datastores
        lists = ids("HOSTS", hosts), ids("DATASTORES", stores), *nics * (not vm.resched)
        return tag("VM", *lists, ID=vm.id)

    def _hostpool_info(self):
        return tag("HOST_POOL", *map(self._host, reversed(self.hosts)))

    def _system_config(self):
        driver = tag("SCHED_MAD", ARGUMENTS=f"<![CDATA[-t 15 -p {self.placer} -o one_drs]]>")
        return tag("OPENNEBULA_CONFIGURATION", driver, SCHED_RETRY_TIME=self.retry_time)

    def _clusterpool_info(self):
        clusters = [
            tag("CLUSTER", tag("TEMPLATE", tag("ONE_DRS", AUTOMATION=mode)), ID=cluster)
            for cluster, mode in self.automation.items()
        ]
        return tag("CLUSTER_POOL", *clusters)

    def _datastorepool_info(self):
        return tag("DATASTORE_POOL", *map(self._datastore, self.datastores))

    def _host_info(self, host, decrypt):
        if host not in self.hosts:
            raise Refusal(f"Error getting host [{host}].", 1024, host)
        return self._host(host)

    def _vmgrouppool_info(self, whose, start, end):
        def role(name):
            members = [v.id for v in self.vms.values() if v.role == name and v.state != "DONE"]
            vms = ",".join(map(str, members))
            return tag("ROLE", NAME=name, POLICY=self.policies[name], VMS=vms)

        group = tag("VM_GROUP", tag("ROLES", *map(role, self.policies)), ID=0)
        return tag("VM_GROUP_POOL", self._served("VM_GROUP", 0, group) if self.policies else "")

    def _vmpool_infoset(self, listed, extended):
        assert extended
        found = sorted(set(map(int, listed.split(","))) & self.vms.keys() - self.hidden)
        return tag("VM_POOL", *(self._seen(self.vms[vm], False) for vm in reversed(found)))

    def _vm_info(self, vm_id, decrypt):
        return self._seen(self._vm(vm_id), True)

    def _vm_deploy(self, vm_id, host, enforce, datastore, extra):
        self._check_host(host)
        vm = self._unlocked(vm_id)
        if vm.state not in ("PENDING", "HOLD", "UNDEPLOYED"):
            raise Refusal(f"Deploy action is not available for state {vm.state}")
        if enforce:
            self._check_room(vm, host)
        chosen = re.findall(r'NIC_ID="(\d+)", NETWORK_MODE="auto", NETWORK_ID="(\d+)"', extra)
        vm.networks = {int(nic): int(network) for nic, network in chosen}
        vm.arrive(host, datastore)
        vm.close_history()

        def boot():
            if vm.broken:
                vm.user["ERROR"] = "DEPLOY: no such image"
            return "BOOT_FAILURE" if vm.broken else "RUNNING"

        vm.state, vm.steps = "PROLOG", ["BOOT", boot]
        return vm_id

    def _vm_migrate(self, vm_id, host, live, enforce, datastore, kind):
        self._check_host(host)
        vm = self._unlocked(vm_id)
        source, state, store = vm.host, vm.state, vm.history[-1]["DS_ID"]
        if state not in ("RUNNING", "POWEROFF", "UNKNOWN"):
            raise Refusal(f"Migrate action is not available for state {state}")
        if live and (PINNED in vm.template or FILESYSTEM in vm.template):
            raise Refusal("This VM cannot be live-migrated")
        if GPU in vm.template and not kind and state != "POWEROFF":
            raise Refusal(f"Cannot migrate VM [{vm_id}], use poweroff or poweroff-hard")
        if host == source:
            raise Refusal(f"VM is already running on host [{host}] and datastore [{store}]")
        if enforce:
            self._check_room(vm, host)

        def end():
            if vm.broken:
                vm.arrive(source, store)
            vm.close_history()
            return "POWEROFF" if state == "POWEROFF" else "RUNNING"

        # oned answers before its life-cycle thread has changed the state.
        vm.arrive(host, store)
        vm.resched = False
        vm.steps = ["MIGRATE" if state == "RUNNING" else f"PROLOG_MIGRATE_{state}", end]
        return vm_id

    def _vm_resize(self, vm_id, template, enforce):
        """No recording has this call. It follows oned's source."""
        vm, given = self._unlocked(vm_id), dict(re.findall(r'(\w+)="(.*?)"', template))
        old, pinned = (vm.cpu, vm.memory), PINNED in vm.template
        cpu = float(given.get("VCPU" if pinned else "CPU", vm.cpu))
        if vm.state not in ("RUNNING", "POWEROFF"):
            raise Refusal(f"Cannot resize a VM in state {vm.state}")
        if pinned and vm.state == "RUNNING":
            raise Refusal("Cannot resize a pinned VM")
        if enforce and self._usage(vm.host) + (cpu - vm.cpu) * 100 > self.cpu * 100:
            raise Refusal("Not enough CPU")

        def end():
            if vm.broken:
                vm.cpu, vm.memory = old
                vm.user["ERROR"] = "RESIZE: cannot set memory higher than max memory"
            return "RUNNING"

        vm.cpu, vm.memory = cpu, int(given.get("MEMORY", vm.memory))
        vm.arrive(vm.host, vm.history[-1]["DS_ID"])
        vm.close_history()
        if vm.state == "RUNNING":
            vm.state, vm.steps = "HOTPLUG_RESIZE", [end]
        return vm_id

    def _vm_update(self, vm_id, template, merge):
        vm, given = self._unlocked(vm_id), dict(re.findall(r'(\w+)="(.*?)"', template))
        vm.user = vm.user | given if merge else given
        return vm_id

    def _vm_action(self, verb, vm_id):
        vm = self._unlocked(vm_id)
        ways = {
            "poweroff": (["RUNNING"], ["SHUTDOWN_POWEROFF", "POWEROFF"]),
            "resume": (["POWEROFF", "SUSPENDED"], ["BOOT_POWEROFF", "RUNNING"]),
            "terminate": (["RUNNING", "POWEROFF", "BOOT_FAILURE"], ["SHUTDOWN", "EPILOG", "DONE"]),
            "resched": (["RUNNING", "POWEROFF", "UNKNOWN"], []),
            "unresched": (["RUNNING", "POWEROFF", "UNKNOWN"], []),
        }
        if verb not in ways:
            raise Refusal(f'Action "{verb}" is not supported')
        if vm.state not in ways[verb][0]:
            raise Refusal(
                f'Error performing action "{verb}": '
                f"This action is not available for state {vm.state}"
            )
        vm.steps, vm.resched = ways[verb][1] or vm.steps, verb == "resched"
        if vm.resched:
            self.schedule()
        return vm_id


def http(body, status="200 OK"):
    return f"HTTP/1.1 {status}\r\nContent-length: {len(body)}\r\n\r\n".encode() + body


def answer(*cells):
    return http(xmlrpc.client.dumps((list(cells),), methodresponse=True).encode())
