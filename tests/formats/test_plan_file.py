import json
from pathlib import Path

import pytest

from vmplan import VM, Action, ActionState, Controller, Executor, Host, InputError, Plan
from vmplan.formats.document import MAX_BYTES
from vmplan.formats.plan_file import read_plan
from vmplan.testing import FakeDriver

PLANS = Path(__file__).parents[2] / "plans"
EXAMPLES = sorted(path for path in PLANS.iterdir() if path.is_file())

TOML = '[[actions]]\noperation = "deploy"\nvm = "café"\nhost = "h1"\npriority = 2\n'
JSON = '{"actions": [\n{"operation": "deploy", "vm": "café", "host": "h1", "priority": 2}\n]}\n'
PLAN = Plan([Action.deploy("café", host="h1", priority=2)])


def read(tmp_path, content, name="plan.toml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_plan(path)


def one_action(**fields):
    return json.dumps({"actions": [{"operation": "deploy", "vm": "a", "host": "h1", **fields}]})


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
async def test_every_example_plan_runs_to_its_end(path):
    plan = read_plan(path)
    async with Executor.open(":memory:", FakeDriver(1)) as executor:
        ended = await executor.wait(await executor.submit(plan))
    assert [record.state for record in ended] == [ActionState.DONE] * len(plan.actions)


async def test_the_example_swap_fits_hosts_that_hold_one_vm_each():
    async with Controller.open(":memory:", FakeDriver(1)) as controller:
        await controller.add_hosts([Host(name, {"cpu": 4}) for name in ("h1", "h2", "h3")])
        await controller.adopt([VM("a", {"cpu": 4})], host="h1")
        await controller.adopt([VM("b", {"cpu": 4})], host="h2")
        await controller.wait(await controller.submit(read_plan(PLANS / "swap.toml")))
        assert (controller.explain("a").host, controller.explain("b").host) == ("h2", "h1")


@pytest.mark.parametrize(("text", "suffix"), [(TOML, "toml"), (JSON, "json")], ids=["toml", "json"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, suffix, newline, encoding):
    content = text.replace("\n", newline).encode(encoding)
    for name in f"plan.{suffix}", f"PLAN.{suffix.upper()}", "plan.txt":
        assert read(tmp_path, content, name) == PLAN


def test_letter_case_in_keys_and_stray_spaces_do_not_count(tmp_path):
    text = '[[Actions]]\nOPERATION = "Deploy"\nVM = "café"\nHost = "h1 "\nPriority = 2.0\n'
    assert read(tmp_path, text) == PLAN


@pytest.mark.parametrize("vm", [{}, {"vm": None}])
def test_a_prefetch_has_an_image_and_no_vm(tmp_path, vm):
    entry = {"operation": "Prefetch", "image": " debian ", "host": "h1", **vm}
    plan = read(tmp_path, json.dumps({"actions": [entry]}), "plan.json")
    assert plan == Plan([Action.prefetch("debian", host="h1")])


def test_a_number_in_after_is_a_vm_and_not_an_action(tmp_path):
    actions = [
        {"operation": "deploy", "vm": 1, "host": 7, "after": [2]},
        {"operation": "deploy", "vm": 2, "host": 7},
    ]
    plan = read(tmp_path, json.dumps({"actions": actions}), "plan.json")
    assert plan.actions[0] == Action.deploy("1", host="7", after=["2"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("[]", "it must hold an object with keys, not []"),
        ("{}", "the key 'actions' is missing"),
        ('{"actions": [,]}', "line 1, column 14: not valid JSON"),
        ('{"actions": [], "actions": []}', "the key 'actions' is given twice"),
        ('{"actions": [], "Actions": []}', "the key 'actions' is given twice"),
        ('{"actions": {}}', "actions: must be a list (in TOML, [[double brackets]]), not {}"),
        ('{"actions": [5]}', "actions[0]: must be a table of keys, not 5"),
        (b'{\n"actions": ["caf\xe9"]}', "line 2: not valid UTF-8"),
        (b"PK\x03\x04\x14\x00\xff\xfe", "it is not a text file"),
        (one_action(hots="h"), "actions[0]: unknown key 'hots'; did you mean 'host'?"),
        (one_action(operation="fly"), "actions[0].operation: it must be one of deploy, migrate"),
        (one_action(priority=float("nan")), "actions[0].priority: must be a whole number, not nan"),
        (one_action(priority=True), "actions[0].priority: must be a whole number, not True"),
        (one_action(priority=10**30), "actions[0]: deploy a: priority is too large"),
        (one_action(host=None), "actions[0].host: must be text, not None"),
        (one_action(host=" "), "actions[0]: deploy a: host must not be empty"),
        (one_action(vm="a\x1b[2J"), "actions[0]: vm has a character that cannot be printed"),
        (one_action(operation="migrate"), "actions[0]: migrate a: a migration needs a source"),
        (one_action(vm=None), "actions[0]: the key 'vm' is missing, which a deploy needs"),
        (one_action(operation="prefetch"), "the key 'image' is missing, which a prefetch needs"),
        (
            one_action(operation="prefetch", image="i"),
            "prefetch a: a prefetch has no VM",
        ),
        (one_action(image="i"), "actions[0]: deploy a: only a prefetch has an image"),
        (one_action(after="b"), "actions[0].after: must be a list, not 'b'"),
        (one_action(after=["b"]), "comes after 'b', which is neither a name nor a VM"),
        (one_action(after=["a"]), "the dependencies form a cycle: actions[0]"),
        ('{"actions": ' + "[" * 20 + "]" * 20 + "}", "nested more than 16 deep"),
        ("[" * 100_000, "nested more than 16 deep"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_json_plan_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, content, "plan.json")
    assert str(refusal.value).startswith(f"{tmp_path / 'plan.json'}: ")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[[actions]]\nvm = "a\n', r"not valid TOML: .*line 2"),
        ("[actions]\nvm = 'a'", "actions: must be a list"),
        (TOML.replace('"h1"', "2026-01-01"), r"actions\[0\].host: must be text"),
        ("a" + ".a" * 100_000 + " = 1", "nested more than 16 deep"),
        ("a = " + "[" * 100_000, "nested more than 16 deep"),
        (" " * MAX_BYTES + TOML, "larger than the limit of 16 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_toml_plan_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"plan.toml: .*{message}"):
        read(tmp_path, content)


def test_several_faults_are_told_at_once_up_to_a_few(tmp_path):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, json.dumps({"actions": list(range(9))}), "plan.json")
    assert str(refusal.value).splitlines()[-2:] == [
        "  actions[4]: must be a table of keys, not 4",
        "  and 4 more",
    ]


@pytest.mark.parametrize(("name", "cause"), [("none.toml", "No such file"), (".", "directory")])
def test_an_unreadable_file_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"cannot be read: .*{cause}"):
        read_plan(tmp_path / name)
