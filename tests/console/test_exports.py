"""What `add-hosts`, `request` and `adopt` say and do when an inventory is loaded."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.console.cloud import able, ask, vmplan
from tests.test_docs import ROOT, blocks, page
from vmplan import VM, Controller, Host
from vmplan.console import decorators
from vmplan.console.main import cli
from vmplan.stores.location import client_at

SIZE = {"cpu": 32, "memory": 262144}
AS_IT_IS = "add-hosts esx01 --cpu 32 --memory 256G --cluster Prod"


@pytest.fixture(autouse=True)
def stopped_farm(tmp_path, monkeypatch):
    async def fill():
        async with Controller.open("db", able()) as c:
            await c.add_hosts(Host(name, SIZE, cluster="Prod") for name in ("esx01", "esx02"))
            await c.add_hosts([Host("lab", SIZE, cluster="Test", labels={"rack": "r1"})])
            await c.adopt([VM(vm, {"cpu": 2, "memory": 12288}) for vm in "ab"], host="esx01")
            await c.adopt([VM("c", {"cpu": 1}, requires={"rack": "r1"})], host="lab")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VMPLAN_DB", "db")
    asyncio.run(fill())


def dry_run(line, csv=""):
    Path("f.csv").write_text(csv)
    return json.loads(vmplan(*line.split(), "--dry-run", "--json").stdout)


def test_a_host_that_is_described_anew_is_answered_as_the_manual_shows():
    shown = next(text for text, _ in blocks(page("service.md"), "text") if "add-hosts" in text)
    line, _, answer = shown.partition("\n")
    assert vmplan(*line.split()[2:]).output == answer


def test_added_changed_and_unchanged_hosts_are_told_apart():
    csv = "id,cpu,memory,cluster,images\nesx01,32,256G,Prod\nesx02,32,262100,Prod,deb\nnew,8,1G,"
    assert dry_run("add-hosts --file f.csv", csv)["message"].splitlines() == [
        "dry run: 1 added: new; 1 changed: esx02; 1 unchanged: esx01",
        "  esx02: memory 256 GiB -> 262100 MiB; images +deb",
        "in all: 3 hosts, 72 cpu, 512.96 GiB memory",
    ]


def test_the_changes_to_thousands_of_hosts_take_a_screen():
    hosts = "id,cpu\n" + "".join(f"h{n},{n + 100}\n" for n in range(2000))
    Path("old.csv").write_text(hosts)
    Path("vms.csv").write_text("id,cpu,host\n" + "".join(f"v{n},2,h{n}\n" for n in range(2000)))
    vmplan("add-hosts", "--file", "old.csv")
    vmplan("adopt", "--file", "vms.csv")
    answer = dry_run("add-hosts --file f.csv", hosts.replace("cpu", "disk"))
    assert "and 1,980 more" in answer["message"]
    assert "1,995 more hosts" in answer["harm"]
    assert len(answer["message"]) < 2000


@pytest.mark.parametrize(
    ("line", "harm"),
    [
        (AS_IT_IS.replace("Prod", "Test"), "esx01, with 2 VMs, moves from cluster Prod to Test"),
        (AS_IT_IS.replace(" --memory 256G", ""), "loses its memory (24 GiB in use)"),
        (AS_IT_IS.replace("256G", "256"), "keeps only 256 MiB memory (24 GiB in use)"),
        ("add-hosts lab --cpu 32 --cluster Test", "loses the label rack=r1 (required by c)"),
        (AS_IT_IS.replace("256G", "24G"), None),
        ("add-hosts lab --cpu 32 --cluster Test --label rack=r1", None),
        ("add-hosts esx02 --cpu 1", None),
        ("add-hosts esx01 --cpu 1 --yes", None),
    ],
)
def test_a_terminal_is_asked_before_a_host_takes_from_its_vms(monkeypatch, line, harm):
    monkeypatch.setattr(decorators, "_on_terminal", lambda: True)
    output = CliRunner().invoke(cli, line.split(), input="n\n").output
    assert (f"{harm}.\nGo ahead?" in output) == bool(harm)
    assert len(asyncio.run(client_at("db").commands())) == (0 if harm else 1)


def test_a_script_is_not_asked_and_its_hosts_do_not_expire():
    answer = json.loads(vmplan("add-hosts", "esx01", "--cpu", 1, "--json").stdout)
    assert (answer["ok"], answer["queued"], answer["expires_at"]) == (True, True, None)


def test_a_changed_host_names_the_vms_that_may_no_longer_stay():
    message = dry_run("add-hosts lab --cpu 32 --cluster Test")["message"]
    assert "c will be moved off lab once there is a host that it may go to" in message


@pytest.mark.parametrize("command", ["request", "adopt --host esx02"])
def test_the_answer_gives_the_totals_of_what_was_read(command):
    csv = "id,cpu,memory,disk\nweb 01,16,40G,2048\ntiny,0.5,512,\n"
    message = dry_run(f"{command} --file f.csv", csv)["message"]
    assert message.endswith("\nin all: 2 VMs, 16.5 cpu, 40.5 GiB memory, 2048 disk")


@pytest.mark.real_time
async def test_the_manuals_export_is_adopted_on_the_hosts_that_it_names():
    shutil.copy(ROOT / "plans/scenarios/rvtools-vInfo.csv", ".")
    Path("vms.toml").write_text(blocks(page("service.md"), "toml")[2][0])
    async with Controller.open("db", driver := able(), tick=0.02) as c:
        await c.add_hosts(Host(name, SIZE) for name in ("esx-a", "esx-b"))
        result = await ask("adopt", "--file", "vms.toml", "--wait", 90)
        assert result.stdout.startswith("adopted on esx-a: erp, wiki")
        assert "where leaves out" in result.stderr
        assert (c.host("esx-a").vms, c.vm("erp").hosts, driver.sent) == (["erp", "wiki"], None, [])


@pytest.mark.real_time
async def test_one_command_adopts_new_and_known_vms_on_several_hosts():
    Path("f.csv").write_text("id,cpu,memory,host\nx,1,1,lab\ny,1,1,\na,2,12G,esx02\n")
    async with Controller.open("db", able(), tick=0.02) as c:
        await ask("adopt", "--file", "f.csv", "--host", "esx01", "--wait", 90)
        assert [c.explain(vm).host for vm in "xya"] == ["lab", "esx01", "esx02"]


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("row", "why"),
    [
        ("y,1,esx09", "unknown host 'esx09' (of VM y)"),
        ("y,1,lab", "lab is fenced"),
        ("a,1,esx01", "VM a is known already"),
    ],
)
async def test_one_bad_row_leaves_every_vm_unadopted(row, why):
    Path("f.csv").write_text(f"id,cpu,host\nx,1,esx02\n{row}\n")
    async with Controller.open("db", able(), tick=0.02) as c:
        await c.fence("lab")
        result = await ask("adopt", "--file", "f.csv", "--wait", 90)
        assert (result.exit_code, why in result.stderr, c.vm("x")) == (2, True, None)


@pytest.mark.parametrize(
    ("column", "cell", "outcome"),
    [
        ("cluster", "Test", "web will be moved off esx01 as soon as there is room: it belongs in"),
        ("cluster", "prod", "web will be moved off esx01 once there is a host that it may go to"),
        ("pin,movable", "lab,no", "web stays on esx01, since it cannot be migrated"),
        ("conflicts", "a", "web or another VM will be moved"),
        ("cluster", "Prod", None),
        ("pin,soft", "lab,pin", None),
    ],
)
def test_adopting_a_vm_against_a_hard_rule_says_that_it_will_be_moved(column, cell, outcome):
    message = dry_run("adopt --file f.csv", f"id,cpu,host,{column}\nweb,1,esx01,{cell}")["message"]
    assert (f"1 VM in breach of a hard rule:\n  {outcome or ''}" in message) == bool(outcome)


@pytest.mark.real_time
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.csv", "id,host\nc,esx02\n"),
        ("f.csv", "id,host,cpu\nc,esx02,1\n"),
        ("f.toml", '[[vms]]\nid = "c"\nhost = "esx02"'),
    ],
)
async def test_a_known_vm_is_adopted_by_its_id_or_its_size_and_keeps_its_rules(name, text):
    Path(name).write_text(text)
    async with Controller.open("db", able(), tick=0.02) as c:
        await c.pause()
        before = c.vm("c")
        result = await ask("adopt", "--file", name, "--wait", 90)
        assert (result.exit_code, c.explain("c").host, c.vm("c")) == (0, "esx02", before)


@pytest.mark.parametrize(
    ("csv", "why"),
    [
        ("id,host\nx,lab\n", "unknown VM 'x'; describe a new VM"),
        ("id,host,priority\nc,lab,3\n", "it asks for no resources"),
    ],
)
def test_a_row_without_a_size_neither_adds_nor_changes_a_vm(csv, why):
    Path("f.csv").write_text(csv)
    result = vmplan("adopt", "--file", "f.csv")
    assert (result.exit_code, why in result.stderr) == (2, True), result.stderr


@pytest.mark.real_time
async def test_new_and_known_vms_are_adopted_as_off_and_can_then_be_started():
    async with Controller.open("db", driver := able(), tick=0.02) as c:
        for line in "a --host esx02", "x --cpu 1 --host esx02":
            await ask("adopt", *line.split(), "--off", "--wait", 90)
        assert [found.vm.id for found in c.find(state="off", host="esx02")] == ["a", "x"]
        assert (c.host("esx02").allocated["cpu"], driver.sent) == (3, [])
        assert (await ask("check")).exit_code == 0
        await c.start(["a", "x"])
        await c.idle()
        assert [action.operation for action in driver.sent] == ["resume"] * 2
