import asyncio
import contextlib
import json
import re
import time
from pathlib import Path

import pytest

from tests.console.cloud import ask
from tests.test_docs import blocks, page, section
from vmplan import VM, Application, Controller, Host, Queue, Quota
from vmplan.formats.tenants_file import read_tenancy
from vmplan.testing import FakeDriver

pytestmark = pytest.mark.real_time

EXAMPLE = Path(__file__).parents[2] / "plans/service/tenants.toml"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VMPLAN_DB", "state.db")


@contextlib.asynccontextmanager
async def farm():
    """Ann is at her limit, with one more VM waiting."""
    async with Controller.open("state.db", FakeDriver(), tick=0.02) as controller:
        await controller.add_hosts([Host("h1", {"cpu": 64, "memory": 262144})])
        assert (await tell("configure", EXAMPLE)).stdout == "queues: 3, quotas: 2\n"
        await controller.add_application(Application("job", user="[b]ann", queue="ci.a"))
        await controller.request([VM(f"vm{i}", {"cpu": 8}, application="job") for i in range(3)])
        await controller.idle()
        yield controller


def tell(*arguments):
    return ask(*arguments, "--wait", 100)


async def lines(*arguments):
    return (await ask(*arguments)).stdout.splitlines()


async def data(*arguments):
    return json.loads((await ask(*arguments, "--json")).stdout)


async def test_the_views_show_usage_against_limits():
    async with farm():
        pass
    assert await lines("queues") == [
        "queue      apps  resource  assumed  pending  guarantee  maximum",
        "root       1     cpu       16       8",
        "  ci       1     cpu       16       8                   32       █████░░░░░",
        "                 memory    0                            131,072  ░░░░░░░░░░",
        "    a      1     cpu       16       8        8          24       ██████░░░░",
        "    b      0/10  cpu       0                 8",
        "  default  0",
    ]
    assert await lines("usage") == [
        "who            in queue  apps  resource  assumed  pending  limit",
        "group interns  ci        0     cpu       0                 4.5    ░░░░░░░░░░",
        "user [b]ann              1/4   cpu       16       8        16     ██████████",
    ]
    assert re.fullmatch(
        r"job +\[b]ann +ci.a +running +\w+ +3 +has 16 cpu; awaits 8 cpu",
        (await lines("applications"))[1],
    )
    assert len(await data("applications", "--queue", "ci")) == 1
    for narrower in ["--queue", "ci.b"], ["--user", "bob"], ["--state", "failed"], ["other"]:
        assert await data("applications", *narrower) == []


async def test_a_list_that_a_file_leaves_out_stays_and_an_empty_one_is_emptied():
    async with farm():
        Path("q.json").write_text('{"Queues": [{"name": "ci.a", "maximum": {"cpu": 0.5}}]}')
        assert (await tell("configure", "q.json")).stdout == "queues: 1, quotas: 2\n"
        assert (await lines("queues"))[3].endswith("0.5      ██████████ over")
        Path("s.toml").write_text('database = "x.db"\nquotas = []\n[driver]\nname = "command"')
        assert (await tell("configure", "s.toml")).stdout == "queues: 1, quotas: 0\n"


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("# nothing", "it has neither queues nor quotas"),
        ('[[queue]]\nname = "a"', "unknown key 'queue'; did you mean 'queues'?"),
        ('[queues]\nname = "a"', "queues: must be a list"),
        (
            '[[queues]]\nname = "a"\nmaximum.cpu = "4G"',
            "queues[0]: maximum.cpu: cpu is a number of",
        ),
        ('[[queues]]\nname = "a"\nmaximum.cpu = 1\nguarantee.cpu = 2', "queue a: its guarantee"),
        ('[[quotas]]\nuser = "u"\nqueue = "b"', "the quota of user u: there is no queue b"),
        ("queues = []\nquotas = []", "application job is not finished"),
    ],
)
async def test_a_bad_file_is_named_and_changes_nothing(text, why):
    Path("bad.toml").write_text(text)
    async with farm():
        before = await data("queues")
        result = await tell("configure", "bad.toml")
        assert await data("queues") == before
    assert (result.exit_code, result.stderr[: 17 + len(why)]) == (2, f"Error: bad.toml: {why}")


async def test_an_application_is_added_filled_and_removed():
    async with farm() as controller:
        flags = "--user bob --group x --queue ci.a --gang 2 --member cpu=2 --timeout 600 --hard"
        added = await tell("add-application", "ci-7", *flags.split())
        assert added.stdout.startswith("added ci-7\n  ci-7 is under the limits of queue ci.a")
        await tell("request", "ci-7.0", "--cpu", 2, "--application", "ci-7")
        await controller.idle()
        assert (await lines("applications", "ci-7"))[1].endswith("unused places in its gang: 1")
        fields = set()
        printed = (await ask("applications", "ci-7", "--json")).stdout
        json.loads(printed, object_hook=fields.update)
        (found,) = json.loads(printed)
        assert found["application"]["groups"] == ["x"]
        assert [found["application"]["gang"][key] for key in ("timeout", "hard")] == [600, True]
        assert (await tell("remove-application", "ci-7")).exit_code == 0
        await controller.idle()
        assert controller.usage(user="bob") == {}
    assert fields - set(re.findall(r"`(\w+)`", section(page("console.md"), "JSON"))) == {"cpu"}


async def test_applications_with_task_groups_come_from_a_file_all_or_none():
    gang = {"task_groups": [{"name": "db", "count": 2, "resources": {"cpu": 1}, "per_host": 1}]}
    good = {"id": "env", "gang": gang}
    async with farm() as controller:
        Path("a.json").write_text(json.dumps({"applications": [good, {"id": "b", "queue": "zz"}]}))
        refused = await tell("add-application", "--file", "a.json")
        assert refused.stderr.startswith("Error: a.json: application b: ")
        assert await data("applications", "env") == []
        Path("a.json").write_text(json.dumps({"applications": [good]}))
        await tell("add-application", "--file", "a.json")
        await controller.idle()
    assert "gang lacks " in (await lines("applications", "env"))[1]


@pytest.mark.parametrize("flags", ["", "a --file f", "--file f --user u", "a --gang 2", "a --hard"])
async def test_flags_that_do_not_go_together_are_refused(flags):
    result = await ask("add-application", *flags.split())
    assert (result.exit_code, "Usage:" in result.stderr) == (2, True)


def test_the_manuals_file_reads_alike_when_windows_saves_it():
    ((text, _),) = blocks(page("console.md"), "toml")
    Path("t.toml").write_text(text, "utf-8-sig", newline="\r\n")
    sharing = read_tenancy(Path("t.toml"))
    maximum = {"cpu": 24, "memory": 98304}
    assert sharing.queues == [Queue("ci.a", guarantee={"cpu": 8}, maximum=maximum)]
    assert sharing.quotas == [Quota(user="*", resources={"cpu": 16}, applications=4)]


async def test_an_application_that_no_quota_matches_is_pointed_out():
    async with Controller.open(
        "state.db", FakeDriver(), tick=0.02, quotas=[Quota(group="build", applications=1)]
    ):
        assert (await tell("add-application", "a", "--group", "biuld")).stdout == (
            "added a\n  a is under no limit; it matches no quota for the group biuld\n"
        )


@pytest.mark.parametrize("command", ["request", "adopt --host h1"])
async def test_a_known_vm_is_told_that_it_cannot_change_its_application(command):
    async with farm() as controller:
        await controller.adopt([VM("free", {"cpu": 8})], host="h1")
        await controller.add_application(Application("other"))
        for vm, why in {"free": "cannot join one", "vm0": "job, which cannot change"}.items():
            error = (await tell(*command.split(), vm, "--cpu", 8, "--application", "other")).stderr
            assert (why in error, "vmplan set" in error) == (True, False), error


async def test_a_completed_application_is_refused_with_the_command_that_adds_it_again():
    loop = asyncio.get_running_loop()
    origin = time.time() - loop.time() - 90
    async with Controller.open(
        "state.db", FakeDriver(), tick=0.02, clock=lambda: origin + loop.time()
    ) as controller:
        await controller.add_application(Application("build", user="ann", groups=["ci"]))
        await controller.request([VM("a", {"cpu": 1}, application="build")])
        await controller.release(["a"])
        origin += 90
        await controller.tick()
        request = "request", "b", "--cpu", 1, "--application", "build"
        (advice,) = re.findall("`vmplan (.*)`", (await tell(*request)).stderr)
        assert advice == "add-application build --user ann --group ci"
        await tell(*advice.split())
        assert (await tell(*request)).exit_code == 0
