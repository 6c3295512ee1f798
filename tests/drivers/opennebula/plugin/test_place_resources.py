import pytest

from tests.drivers.opennebula.plugin.placing import Placed
from tests.drivers.opennebula.sample_requests import (
    GIB,
    GPU,
    auto,
    datastore,
    devices,
    host,
    network,
    nodes,
    pinned,
    scratch,
    vm,
)


def with_disks(count, size=400, **more):
    return [vm(n, DISK=scratch(size), **more) for n in range(count)]


@pytest.mark.parametrize(
    ("rank", "expected"), [("FREE_MB", [101, 100, 101, 100]), ("- FREE_MB", [100, 100, 101, 101])]
)
def test_datastores_are_ranked_by_what_the_plan_has_left(rank, expected):
    stores = [datastore(100, 1000), datastore(101, 1100)]
    placed = Placed([host(0)], with_disks(5), {"datastore_rank": rank}, datastores=stores)
    assert list(placed.datastores.values()) == expected
    assert "no system datastore (100, 101) is in the cluster and has 400 MB" in placed.errors[4]


def test_a_vms_own_datastore_rank_wins():
    stores = [datastore(100, 1000, TIER=2), datastore(101, 9000, TIER=1)]
    vms = with_disks(1, user={"SCHED_DS_RANK": "TIER"})
    assert Placed([host(0)], vms, datastores=stores).datastores == {0: 100}


def test_a_host_needs_a_datastore_of_its_cluster_that_is_enabled_and_monitored():
    unmonitored = datastore(101, clusters=[1]) | {"TOTAL_MB": 0, "USED_MB": 0, "FREE_MB": 0}
    stores = [datastore(100, 1), unmonitored, datastore(102, clusters=[1]) | {"STATE": 1}]
    placed = Placed([host(0, vms=[9]), host(1, cluster=1)], [vm(1)], datastores=stores)
    assert (placed.hosts, placed.datastores) == ({1: 0}, {1: 100})


def test_a_local_datastore_has_each_hosts_own_space():
    own = {"DATASTORES": {"FREE_DISK": 9000, "DS": {"ID": 100, "FREE_MB": 500}}}
    hosts = [host(0, share=own), host(1, share={"DATASTORES": {"FREE_DISK": 900}})]
    placed = Placed(hosts, with_disks(4), datastores=[datastore(100, 0, SHARED="NO")])
    assert placed.hosts == {0: 1, 1: 0, 2: 1}


@pytest.mark.parametrize(("scale", "count"), [(0, 3), (0.5, 1)])
def test_room_for_a_checkpoint_counts_by_the_scale(scale, count):
    conf, stores = {"memory_scale": scale}, [datastore(100, 1500)]
    assert len(Placed([host(0)], with_disks(3), conf, datastores=stores).hosts) == count


def test_copies_use_up_their_image_datastore():
    copy = {"SIZE": 400, "CLONE": "YES", "CLONE_TARGET": "SELF", "DATASTORE_ID": 1}
    stores = [datastore(1, 1000, kind=0), datastore(100, 1)]
    placed = Placed([host(0)], [vm(n, DISK=copy) for n in range(3)], datastores=stores)
    assert list(placed.hosts) == [0, 1]
    assert "image datastore 1 has too little space" in placed.errors[2]


def test_nics_stripe_over_networks_until_the_leases_run_out():
    networks = [network(0, 2), network(1, 1, used=1)]
    placed = Placed([host(0)], [vm(n, NIC=auto()) for n in range(4)], networks=networks)
    assert placed.networks == {0: {0: 0}, 1: {0: 1}, 2: {0: 0}}
    assert "its networks (0, 1) cannot give a lease" in placed.errors[3]


def test_a_nics_own_rank_wins_among_the_networks_of_its_hosts_cluster():
    networks = [network(0, SPEED=2), network(1, SPEED=1), network(2, SPEED=3, clusters=[1])]
    hosts, stores = [host(0), host(1, cluster=2)], [datastore(100, clusters=[0, 2])]
    vms = [vm(1, NIC=auto(SCHED_RANK="SPEED"))]
    placed = Placed(hosts, vms, networks=networks, datastores=stores)
    assert (placed.hosts, placed.networks) == ({1: 0}, {1: {0: 0}})


@pytest.mark.parametrize(
    ("different", "expected"), [(True, {2: {0: 0}}), (False, {1: {0: 0, 1: 0}})]
)
def test_different_vnets_keeps_nics_apart_and_a_refused_vm_takes_no_lease(different, expected):
    vms, conf = [vm(1, NIC=auto(2)), vm(2, NIC=auto())], {"different_vnets": different}
    assert Placed([host(0)], vms, conf, networks=[network(0, 2)]).networks == expected


@pytest.mark.parametrize("different", [True, False])
def test_a_nic_gives_way_to_one_that_has_no_other_network(different):
    placed = Placed(
        [host(0)],
        [vm(1, NIC=auto(3))],
        {"different_vnets": different},
        networks=[network(n, 1) for n in range(3)],
        nics={1: [[0, 1], [1, 2], [2]]},
    )
    assert placed.networks == {1: {0: 0, 1: 1, 2: 2}}


def test_each_free_pci_device_is_given_once():
    share = devices(GPU, GPU | {"VMID": 9}, GPU | {"VENDOR": "1002"})
    wishes = [{"VENDOR": "10de"}, {"VENDOR": "10de"}, {"CLASS": "0302"}, {"CLASS": "0302"}]
    placed = Placed([host(0, share=share), host(1)], [vm(n, PCI=w) for n, w in enumerate(wishes)])
    assert placed.hosts == {0: 0, 2: 0}
    assert placed.errors[1].endswith("too few PCI devices are free (hosts 0, 1)")


def test_a_wish_for_an_address_is_served_first_unless_a_past_host_filled_it_in():
    vms = [
        vm(1, PCI=[{"CLASS": "0302"}, {"SHORT_ADDRESS": "00:00.0"}]),
        vm(2, PCI={"SHORT_ADDRESS": "01:00.0"}),
        vm(3, PCI=GPU | {"SHORT_ADDRESS": "77:00.0"}),
    ]
    assert list(Placed([host(0, share=devices(GPU, GPU, GPU))], vms).hosts) == [1, 3]


def thread(id, *cpus, **more):
    return pinned(id, *cpus, policy="THREAD", **more)


def paged(id, memory, **more):
    return pinned(id, 1, policy="NONE", memory=memory, HUGEPAGE_SIZE=2, **more)


@pytest.mark.parametrize(
    ("share", "vms", "expected"),
    [
        pytest.param(nodes(), [pinned(0, 5), pinned(1, 4)], [1], id="a node is not split"),
        pytest.param(nodes(), [pinned(n, 3) for n in range(3)], [0, 1], id="cores run out"),
        pytest.param(nodes(), [pinned(0, 3, 3, 2), pinned(1, 4, 4)], [1], id="nodes add up"),
        pytest.param(nodes(), [thread(n, 4) for n in range(5)], [0, 1, 2, 3], id="threads"),
        pytest.param(
            nodes(1), [thread(0, 1), pinned(1, 4), pinned(2, 3), thread(3, 2), thread(4, 1)],
            [0, 2, 4], id="a dedicated core is idle, and is then not shared",
        ),
        pytest.param(
            nodes(1, holders=["7", "-1"]),
            [pinned(0, 1), thread(1, 2, THREADS=2), thread(2, 2, THREADS=4), thread(3, 4)],
            [3], id="sibling threads",
        ),
        pytest.param(
            nodes(1, holders=["-2", "-1"]), [thread(0, 5), thread(1, 4)], [1], id="reserved"
        ),
        pytest.param(
            nodes(memory=GIB), [pinned(0, 1, memory=1025), *(pinned(n, 1) for n in (1, 2, 3))],
            [1, 2], id="memory of a node",
        ),
        pytest.param(
            nodes(pages=600), [paged(0, 1024), paged(1, 1024), paged(2, 178), paged(3, 176)],
            [0, 1, 3], id="huge pages",
        ),
        pytest.param(
            nodes(), [thread(n, 2, HUGEPAGE_SIZE=2) for n in range(3)], [0, 1], id="pinned pages"
        ),
        pytest.param(
            nodes(), [paged(n, 1024, NODE_AFFINITY=node) for n, node in enumerate([1, 1, 2, 0])],
            [0, 3], id="node affinity",
        ),
        pytest.param({}, [pinned(0, 1), thread(1, 1), paged(2, 2), vm(3)], [3], id="no nodes"),
    ],
)  # fmt: skip
def test_numa_nodes_take_what_fits(share, vms, expected):
    placed = Placed([host(0, share=share)], vms)
    assert list(placed.hosts) == expected
    assert all("too few NUMA cores, memory or huge pages" in e for e in placed.errors.values())


def test_a_pinned_vm_takes_the_node_of_its_device():
    near = pinned(0, 1)
    near["TEMPLATE"]["PCI"] = GPU
    share = nodes(memory=GIB) | devices(GPU | {"NUMA_NODE": 0})
    vms = [near, paged(1, 1024, NODE_AFFINITY=0), paged(2, 1024, NODE_AFFINITY=1)]
    assert list(Placed([host(0, share=share)], vms).hosts) == [0, 2]


def test_vms_thread_lets_a_thread_take_several_cpus():
    share = nodes(1, cores=1) | {"VMS_THREAD": 2}
    vms = [pinned(n, 2, policy="SHARED") for n in range(3)]
    assert list(Placed([host(0, share=share)], vms).hosts) == [0, 1]


def own_space(**free):
    sizes = [{"ID": name[2:], "FREE_MB": size} for name, size in free.items()]
    return {"DATASTORES": {"DS": sizes}}


@pytest.mark.parametrize(("rank", "chosen"), [("FREE_MB", [101, 102]), ("- FREE_MB", [102, 101])])
def test_each_host_ranks_local_datastores_by_its_own_figures(rank, chosen):
    shares = own_space(ds101=9000, ds102=2000), own_space(ds101=2000, ds102=9000)
    hosts = [host(n, share=share) for n, share in enumerate(shares)]
    stores = [datastore(101, 0, SHARED="NO"), datastore(102, 0, SHARED="NO"), datastore(103, 5000)]
    vms = [vm(n, DISK=scratch(100)) for n in range(2)]
    placed = Placed(hosts, vms, {"datastore_rank": rank}, datastores=stores, only={0: [0], 1: [1]})
    assert [placed.datastores[n] for n in range(2)] == chosen


def test_the_rank_of_a_local_datastore_counts_the_disks_placed_so_far():
    hosts = [host(0, share=own_space(ds101=9000, ds102=8500))]
    stores = [datastore(n, 0, SHARED="NO") for n in (101, 102)]
    placed = Placed(hosts, [vm(n, DISK=scratch(1000)) for n in range(4)], datastores=stores)
    assert list(placed.datastores.values()) == [101, 102, 101, 102]


@pytest.mark.parametrize("rank", ["- USED_CPU", "FREE_CPU", "- USED_MEMORY", "FREE_MEMORY"])
def test_a_host_with_no_monitoring_figures_is_ranked_by_what_its_vms_ask_for(rank):
    idle = {"USED_CPU": 0, "FREE_CPU": 800, "USED_MEMORY": 0, "FREE_MEMORY": 2**24}
    hosts = [host(0) | {"MONITORING": {"CAPACITY": idle}}, host(1) | {"MONITORING": {}}]
    vms = [vm(n, user={"SCHED_RANK": rank}) for n in range(4)]
    assert Placed(hosts, vms).hosts == {0: 1, 1: 0, 2: 1, 3: 0}


@pytest.mark.parametrize(("free", "named"), [(9000, True), (3000, False)])
def test_limit_mb_is_named_only_if_it_is_what_stops_a_vm(free, named):
    stores = [datastore(100, free, LIMIT_MB=1500)]
    error = Placed([host(0)], [vm(1, DISK=scratch(4000))], datastores=stores).errors[1]
    assert ("the LIMIT_MB of 100 leaves 1,000 MB" in error) == named
