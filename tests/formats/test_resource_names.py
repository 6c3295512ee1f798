"""A heading or a key that was meant as something else never silently becomes a new resource."""

import re

import pytest

from vmplan import Host, InputError
from vmplan.formats.inventory_file import read_hosts
from vmplan.formats.scenario_file import read_scenario


def host_under(folder, header):
    (folder / "h.csv").write_text(f"{header}\nh{',2' * header.count(',')}\n", encoding="utf-8")
    (host,) = read_hosts(folder / "h.csv")
    return host


MEANT = {
    "cpu": ["vCPUs", "Cores", "CPUs", "# CPU", "NumCpu", "maxcpu", "CPU cores", "flavor_vcpus"],
    "memory": ["RAM", "Memory (GB)", "mem_mb", "MemoryMiB", "RealMemory", "Host RAM", "memroy"],
    "gpu": ["GPU", "GPUs"],
    "cluster": ["clusters"],
    "'label.rack'": ["label_rack", "Label Rack", "lable.rack"],
}


@pytest.mark.parametrize(("meant", "title"), [(m, t) for m in MEANT for t in MEANT[m]])
def test_a_column_that_is_probably_something_else_is_refused(tmp_path, meant, title):
    with pytest.raises(
        InputError, match=re.escape(f"line 1: column {title!r} is probably {meant}")
    ):
        host_under(tmp_path, f"id,disk,{title}")


@pytest.mark.parametrize(
    "name",
    ["gpu", "gpu_memory", "cuda_cores", "vram", "cpu_mhz", "Disk", "data_disk", "example.com/fpga"],
)
def test_other_columns_are_resources_under_their_exact_names(tmp_path, name):
    assert host_under(tmp_path, f"id,cpu,{name}").resources == {"cpu": 2, name: 2}


def test_a_prefix_says_that_a_doubtful_name_is_meant(tmp_path):
    assert host_under(tmp_path, "ID,resources.RAM,label.Rack") == Host(
        "h", {"RAM": 2}, labels={"Rack": "2"}
    )


def test_vmplans_own_headings_may_be_in_any_letter_case(tmp_path):
    header = "id,cpu,memory,cluster,overcommit.cpu,occupied.memory"
    clean = host_under(tmp_path, header)
    assert host_under(tmp_path, header.upper()) == host_under(tmp_path, header.title()) == clean


@pytest.mark.parametrize(
    ("header", "why"),
    [
        ("id,cpu,LABEL.RACK", "call it 'label.rack', or 'label.RACK' to keep the capitals"),
        ("ID,CPU,DISK", "'DISK' would be a resource with capitals in its name; call it 'disk'"),
        ("id,cpu,resources.CPU", "'cpu' and 'resources.CPU' are the same"),
        ("id,cpu,CPU", "'cpu' and 'CPU' are the same"),
        ("id,cpu,vcpu", "column 'vcpu' is probably cpu"),
        ("ID,CPU,Rack", "column 'Rack' is probably a label; call it 'label.rack'"),
        ("id,cpu,rack", "column 'rack' is probably a label; call it 'label.rack'"),
        ("ID,CPU,Tier", "call it 'tier' if it is an amount, or 'label.tier' if it is a label"),
    ],
)
def test_a_heading_whose_name_is_in_doubt_is_refused(tmp_path, header, why):
    with pytest.raises(InputError, match=re.escape(why)):
        host_under(tmp_path, header)


def test_every_bad_heading_is_reported_at_once(tmp_path):
    with pytest.raises(InputError) as refusal:
        host_under(tmp_path, "ID,Cores,RAM,Rack")
    assert re.findall(r"column '(\w+)'", str(refusal.value)) == ["Cores", "RAM", "Rack"]


def scenario(folder, host, vm, more=""):
    text = f"[[hosts]]\nresources = {{ {host} }}\n[[vms]]\nresources = {{ {vm} }}\n{more}"
    (folder / "s.toml").write_text(text, encoding="utf-8")
    return read_scenario(folder / "s.toml")


@pytest.mark.parametrize(
    ("more", "why"),
    [
        (
            "[[vms]]\nresources.RAM = 1",
            "VM vm-2: no host has the resource 'RAM'; did you mean 'mem",
        ),
        ("[[vms]]\nresources.Disk = 1", "did you mean 'disk'?"),
        ('[[queues]]\nname = "a"\nmaximum.vcore = 1', "queue a: no host has the resource 'vc"),
        ('[[quotas]]\nuser = "a"\nresources.mem = 1', "quotas[0]: no host has the resource 'mem'"),
        ('[[applications]]\nid = "a"\ngang = { count = 1, resources.cpus = 1 }', "application a:"),
        ("[[hosts]]\nresources.RAM = 1", "host host-2: nothing uses the resource 'RAM'; did you"),
    ],
)
def test_a_scenario_with_two_names_for_one_resource_is_refused(tmp_path, more, why):
    with pytest.raises(InputError, match=re.escape(why)):
        scenario(tmp_path, "cpu = 8, memory = 8, disk = 8", "cpu = 1, memory = 1", more)


def test_a_scenario_may_use_any_names_throughout(tmp_path):
    (host,) = scenario(tmp_path, "cpu = 8, vcpu = 8, RAM = 8", "vcpu = 1, RAM = 1").hosts
    assert host.resources == {"cpu": 8, "vcpu": 8, "RAM": 8}
