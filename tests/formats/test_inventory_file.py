import re

import pytest

from vmplan import VM, Group, Host, InputError
from vmplan.formats.inventory_file import read_hosts, read_running_vms, read_vms

HOSTS = [
    Host("h1", {"cpu": 32, "memory": 1024.5, "local_disk": 9}, labels={"rack": "r1"}),
    Host("007", {"cpu": 8, "memory": 512, "local_disk": 0}, cluster="west", overcommit={"cpu": 4}),
]
CSV = """id,cpu,memory,local_disk,label.rack,cluster,overcommit.cpu
h1,32,1024.5,9,r1,,
007,8,512,,,west,4
"""


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CSV, "utf-8"),
        (
            CSV.replace(",", ";").replace("4.5", "4,5").replace("\n", "\r\n") + ";;;\r\n",
            "utf-8-sig",
        ),
        (
            "Our hosts\n\n" + CSV.replace("id,cpu,memory", "ID,CPU, Memory").replace(",", "\t"),
            "utf-16",
        ),
    ],
)
def test_a_csv_file_is_read_by_its_header_however_it_was_saved(tmp_path, text, encoding):
    assert read_hosts(saved(tmp_path, "hosts.CSV", text, encoding)) == HOSTS


@pytest.mark.parametrize("title", ["max_images", "Max Images", "MAX-IMAGES"])
def test_a_column_gives_the_room_for_images_and_a_blank_gives_no_bound(tmp_path, title):
    hosts = read_hosts(saved(tmp_path, "hosts.csv", f"id,cpu,{title}\na,1,4\nb,1,\n"))
    assert hosts == [Host("a", {"cpu": 1}, max_images=4), Host("b", {"cpu": 1})]


@pytest.mark.parametrize("cell", ["0", "2.5", "many"])
def test_a_room_for_images_that_is_no_count_is_refused_with_its_line(tmp_path, cell):
    with pytest.raises(InputError, match=r"line 2: .*max_images"):
        read_hosts(saved(tmp_path, "hosts.csv", f"id,cpu,max_images\na,1,{cell}\n"))


def test_entries_take_counts_columns_and_every_field_of_a_vm(tmp_path):
    saved(tmp_path, "export.csv", "Name,RAM (GB),Host\ndb,2,h1\nlog,1,\n")
    text = """
    [[hosts]]
    id = "h1"
    resources = { cpu = 1 }
    images = ["debian"]
    [[vms]]
    csv = "export.csv"
    id = { column = "Name" }
    pin = { column = "Host" }
    resources = { memory = { column = "RAM (GB)", scale = 1024 } }
    [[vms]]
    id = "web"
    count = 2
    resources = { cpu = 1 }
    requires = { rack = ["r1", "r2"], zone = "a" }
    hosts = ["h1", 2]
    groups = [{ name = "g", by = "rack" }]
    """
    rules = {
        "requires": {"rack": ["r1", "r2"], "zone": "a"},
        "hosts": ["h1", "2"],
        "groups": [Group.apart("g", by="rack")],
    }
    assert read_hosts(path := saved(tmp_path, "all.toml", text)) == [
        Host("h1", {"cpu": 1}, images=["debian"])
    ]
    assert read_vms(path) == [
        VM("db", {"memory": 2048}, pin="h1"),
        VM("log", {"memory": 1024}),
        VM("web-1", {"cpu": 1}, **rules),
        VM("web-2", {"cpu": 1}, **rules),
    ]


def test_a_csv_file_can_hold_lists_flags_and_required_labels(tmp_path):
    text = 'id,cpu,beside,movable,requires.rack\na,1,"b, c",no,r1\nb,1,,,'
    assert read_vms(saved(tmp_path, "vms.csv", text)) == [
        VM("a", {"cpu": 1}, beside=["b", "c"], movable=False, requires={"rack": "r1"}),
        VM("b", {"cpu": 1}),
    ]


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("v.csv", "name,cpu\na,1", "line 1: the header has no column 'id'; it has name, cpu"),
        ("v.csv", "id,cpu\na,1\na,2", "line 3: the ID 'a' is taken already"),
        ("v.csv", "id,cpu\na,", "line 2: column 'cpu': the cell is blank"),
        ("v.csv", "id,cpu,owner\na,1,me", "line 2: column 'owner': 'me' is not a plain number"),
        ("v.csv", "id,cpu,groups\na,1,b", "line 1: 'groups' cannot be a column"),
        ("v.json", '{"hosts": []}', "it has no vms"),
        ("v.json", '{"vms": [{"resources": {"cpu": 1}}]}', "vms[0]: the key 'id' is missing"),
        ("v.json", '{"vms": [{"id": "a", "pinn": 1}]}', "vms[0]: unknown key 'pinn'; did you mean"),
        ("v.json", '{"vms": [{"id": "a", "resources": {}}]}', "vms[0]: VM a: it asks for no"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, text, why):
    with pytest.raises(InputError, match=re.escape(f"{name}: {why}")):
        read_vms(saved(tmp_path, name, text))


@pytest.mark.parametrize(("read", "prefix"), [(read_hosts, "label"), (read_vms, "requires")])
def test_words_in_an_unknown_column_bring_the_way_to_name_a_label(tmp_path, read, prefix):
    with pytest.raises(InputError, match=rf"(?s)line 2: column 'tier'.*call it {prefix}\.KEY"):
        read(saved(tmp_path, "a.csv", "id,cpu,tier\na,1,r1\n"))
    with pytest.raises(InputError, match=r"column 'cpu': 'many' is not a plain number$"):
        read(saved(tmp_path, "a.csv", "id,cpu,gpu\na,many,1\n"))


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.toml", "[[vms]]\nid = " + "9" * 5000, "it holds a number with thousands of digits"),
        ("a.json", '{"vms": ' + "9" * 5000 + "}", "it holds a number with thousands of digits"),
        ("a.toml", "[[vms]]\nresources = {}\nid = 0x" + "f" * 5000, "more than 255 digits"),
        ("a.toml", "[[vms]]\nresources = {}\nid = 2025-03-14", "not the date or time 2025-03-14"),
        ("a.csv", "id," + "x" * 5000 + "\na,b\n", "a name has 255 characters at most"),
    ],
    ids=["toml", "json", "hex", "date", "title"],
)
def test_an_odd_value_is_refused_briefly_and_in_the_users_words(tmp_path, name, text, fault):
    with pytest.raises(InputError) as caught:
        read_vms(saved(tmp_path, name, text))
    assert str(caught.value).endswith(fault)
    assert len(str(caught.value).replace(str(tmp_path), "")) < 150


def test_data_is_read_as_it_is_written_or_from_columns(tmp_path):
    csv = saved(tmp_path, "v.csv", "id,cpu,data,Data.template\na,1,50,t-13\nb,1,,\n")
    assert read_vms(csv) == [
        VM("a", {"cpu": 1, "data": 50}, data={"template": "t-13"}),
        VM("b", {"cpu": 1, "data": 0}, data={}),
    ]
    entry = '[[vms]]\nid = "a"\nresources = { cpu = 1 }\n'
    plain = saved(tmp_path, "v.toml", entry + 'data = { Key = [" x ", 1], column = true }')
    assert read_vms(plain)[0].data == {"Key": [" x ", 1], "column": True}
    mixed = entry + 'csv = "v.csv"\ndata = { n = 1, from = { column = "id" } }'
    assert read_vms(saved(tmp_path, "v.toml", mixed))[1].data == {"n": 1, "from": "b"}
    with pytest.raises(InputError, match=r"vms\[0\].*data\['on'\] must be JSON data, not a date"):
        read_vms(saved(tmp_path, "v.toml", entry + "data = { on = 2026-01-01 }"))


def test_time_limits_and_on_lost_can_be_columns(tmp_path):
    path = saved(tmp_path, "vms.csv", "id;cpu;TTL;Deadline;On Lost\na;1;60;;Restart\nb;1;;5,5;\n")
    assert read_vms(path) == [
        VM("a", {"cpu": 1}, ttl=60, on_lost="restart"),
        VM("b", {"cpu": 1}, deadline=5.5),
    ]


def test_a_running_vms_host_comes_from_its_key_its_column_or_the_default(tmp_path):
    csv = saved(tmp_path, "v.csv", "id,cpu,Host\na,1,h1\nb,1,\n")
    a, b = VM("a", {"cpu": 1}), VM("b", {"cpu": 1})
    assert read_running_vms(csv, "h9") == [(a, "h1"), (b, "h9")]
    toml = saved(tmp_path, "v.toml", '[[vms]]\nid = "a"\nresources.cpu = 1\nhost = "h2"')
    assert read_running_vms(toml, "h9") == [(a, "h2")]


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("v.csv", "id,cpu,Host\na,1,h1\nb,1,\n", "line 3: VM 'b' has no host; fill its cell in"),
        ("v.csv", "id,cpu\na,1\n", "line 2: VM 'a' has no host; name it in a key or a column"),
        ("v.toml", '[[vms]]\nid = "a"\nresources.cpu = 1', "vms[0]: VM 'a' has no host"),
    ],
)
def test_a_running_vm_without_a_host_is_refused_with_its_place(tmp_path, name, text, why):
    with pytest.raises(InputError, match=re.escape(f"{name}: {why}")):
        read_running_vms(saved(tmp_path, name, text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.csv", "id,cpu,Host\na,1,h1\n"),
        ("v.toml", '[[vms]]\nid = "a"\nresources.cpu = 1\nhost = "h1"'),
    ],
)
def test_a_host_in_a_request_points_to_adopt_and_pin(tmp_path, name, text):
    with pytest.raises(InputError, match=rf"{name}: .*`vmplan adopt --file`.*'pin'"):
        read_vms(saved(tmp_path, name, text))
