"""Every example in the manual is run, and its tables are held against the code."""

import ast
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import attrs
import pytest

import vmplan
import vmplan.testing
from tests.console import cloud
from vmplan.cluster import record
from vmplan.formats.plan_file import read_plan
from vmplan.formats.structure import structure
from vmplan.plan.states import TRANSITIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTEST = ["-m", "pytest", "-o", "asyncio_default_fixture_loop_scope=class"]
TUTORIALS = ["tour.md", "first-controller.md"]
"""Pages whose blocks build on each other, and are run in order in one folder."""


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def blocks(text, language):
    """Each fenced block, with the output that is shown right after it, if any."""
    return re.findall(rf"```{language}\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S)


def section(text, title):
    return text.partition(f"## {title}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize(
    ("code", "output"),
    [
        pytest.param(*block, id=f"{path.name}-{number}")
        for path in PAGES
        if path.name not in TUTORIALS
        for number, block in enumerate(blocks(path.read_text(encoding="utf-8"), "python"), 1)
    ],
)
def test_a_python_example_runs_and_prints_what_is_shown(tmp_path, code, output):
    (tmp_path / "test_example.py").write_text(code, encoding="utf-8")
    runner = PYTEST if re.search("^(class Test|def test_)", code, re.M) else ["-W", "error"]
    done = subprocess.run(
        [sys.executable, *runner, "test_example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    if shown := output or "".join(re.findall(r"print\(.*\)  # (.*\n)", code)):
        assert done.stdout == shown


class Reader:
    """Follows a tutorial in one folder: saves its files, and types its commands."""

    # These install vmplan or need a terminal. scripts/check-install runs the installed demo.
    NOT_TYPED = ("python3 -m venv ", "source ", "pip install ", "scripts/demo")

    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes
        self.left_running = None

    def save(self, code):
        (self.folder / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code, encoding="utf-8")

    def type(self, line):
        """What the command prints, or None if it is left running."""
        if line.startswith(self.NOT_TYPED):
            return ""
        if line == 'cd "$(mktemp -d)"':
            self.folder = Path(tempfile.mkdtemp(dir=self.folder))
            return ""
        program, *arguments = shlex.split(line, comments=True)
        command = [sys.executable, *{"python": [], "vmplan": ["-m", "vmplan"]}[program], *arguments]
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=os.environ | {"PYTHONWARNINGS": "error", "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.enter_context(process)
        self.processes.callback(process.kill)
        if line.endswith("# leave it running"):
            self.left_running = process
            return None
        printed = process.stdout.read()
        assert process.wait() == 0, (line, printed)
        return printed

    def watch(self, shown):
        return "".join(self.left_running.stdout.readline() for _ in shown.splitlines())


def timeless(output):
    """The words of each line, with durations such as 3s and 4m59s made alike."""
    return [line.split() for line in re.sub(r"\b(\d+m)?\d+s\b", "TIME", output).splitlines()]


def follow(name, folder):
    steps = re.findall(r"```(\w+)\n(.*?)```\n(?:\n```text\n(.*?)```)?", page(name), re.S)
    assert any(shown for _, _, shown in steps)
    with contextlib.ExitStack() as processes:
        reader = Reader(folder, processes)
        for language, text, shown in steps:
            if language == "python":
                reader.save(text)
            elif language == "text":  # Output with no command above it is the running program's.
                assert reader.watch(text) == text
            else:
                printed = [reader.type(line) for line in text.splitlines()]
                output = reader.watch(shown) if None in printed else "".join(printed)
                assert timeless(output) == timeless(shown), output


def follow_the_readme(folder):
    ((code, _),) = blocks((ROOT / "README.md").read_text("utf-8"), "python")
    with contextlib.ExitStack() as processes:
        reader = Reader(folder, processes)
        reader.save(f"# example.py\n{code}")
        assert reader.type("python example.py") == re.search(r"print\(.*\)  # (.*\n)", code)[1]


def test_the_readme_and_the_tutorials_can_be_followed_twice_from_one_folder(tmp_path):
    for _ in range(2):
        follow_the_readme(tmp_path)
        for name in TUTORIALS:
            follow(name, tmp_path)


def test_the_api_reference_has_every_public_name_once():
    public = [
        f"{module.__name__}.{name}"
        for module in (vmplan, vmplan.testing)
        for name in module.__all__
    ]
    assert sorted(re.findall(r"^::: (\S+)$", page("api.md"), re.M)) == sorted(public)


def test_the_index_and_the_sites_navigation_have_every_page():
    pages = {path.name for path in (ROOT / "docs").glob("*.md")}
    navigation = (ROOT / "mkdocs.yml").read_text("utf-8").partition("\nnav:\n")[2]
    assert set(re.findall(r"[\w-]+\.md", navigation)) == pages
    assert set(re.findall(r"[\w-]+\.md", page("index.md"))) == pages - {"index.md"}


@pytest.mark.parametrize("language", ["toml", "json"])
def test_the_example_plan_files_can_be_read(tmp_path, language):
    ((text, _),) = blocks(section(page("files.md"), "Plan files"), language)
    (tmp_path / f"plan.{language}").write_text(text, encoding="utf-8")
    assert len(read_plan(tmp_path / f"plan.{language}").actions) == text.count("operation")


def test_the_example_limits_can_be_read():
    ((text, _),) = blocks(section(page("files.md"), "Limits"), "toml")
    limits = structure(tomllib.loads(text)["limits"], vmplan.Limits)
    assert limits == vmplan.Limits(operations={"prefetch": 2, "terminate": 4}, max_duration=7200)


@pytest.mark.real_time
async def test_the_consoles_examples_work_on_a_running_controller(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "plans", tmp_path / "plans")
    monkeypatch.chdir(tmp_path)
    lines = [line for text, _ in blocks(page("console.md"), "sh") for line in text.splitlines()]
    assert lines
    async with cloud.cloud("state.db") as (controller, _):
        await controller.adopt([vmplan.VM("app", {"cpu": 1})], host="h2")
        for line in lines:
            result = await cloud.ask(*shlex.split(line)[1:])
            assert result.exit_code == 0, (line, result.output)


def test_every_json_field_of_the_console_is_documented(tmp_path):
    cloud.stopped_cloud(tmp_path / "state.db")
    fields = set()
    for command in ["status"], ["explain", "next"], ["cancel", 3]:
        printed = cloud.vmplan(*command, "--db", tmp_path / "state.db", "--json").stdout
        json.loads(printed, object_hook=fields.update)
    documented = set(re.findall(r"`(\w+)`", section(page("console.md"), "JSON")))
    assert fields - documented - set(vmplan.ActionState) == set()


def test_every_promise_names_tests_that_exist():
    text = page("guarantees.md")
    rows = dict(re.findall(r"^\| (\d+) \| (.*) \|$", section(text, "The tests"), re.M))
    assert list(rows) == re.findall(r"^(\d+)\. ", text, re.M)
    code = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    defined = {*re.findall(r"def test_(\w+)", code), *re.findall(r"^(Test\w+) =", code, re.M)}
    assert set(re.findall(r"`(\w+)`", " ".join(rows.values()))) - defined == set()


def test_the_table_of_transitions_is_the_codes():
    table = section(page("internals.md"), "An action's states")
    rows = re.findall(r"^\| ([a-z]+) \| ([a-z]+) \| (.*) \|$", table, re.M)
    assert {(old, new): why for old, new, why in rows} == TRANSITIONS


def test_the_table_of_a_vms_transitions_is_the_codes():
    rows = re.findall(
        r"^\| `(\w+)` \| (.*) \|$", section(page("internals.md"), "A VM's states"), re.M
    )
    known = [state for state in vmplan.VMState if state != "gone"]
    found = {
        event: {
            state: new
            for old, new in re.findall(r"(\w+) → (\w+)", text)
            for state in (known if old == "any" else [old])
        }
        for event, text in rows
    }
    found["deploy"] |= {"waiting": "running", "parked": "running"}  # By way of `placed`.
    assert found == {event.name.lower(): row for event, row in record.TRANSITIONS.items()}


@pytest.mark.parametrize("name", ["architecture.md", "internals.md"])
def test_every_source_file_that_a_page_names_exists(name):
    source = Path(vmplan.__file__).parent
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page(name))
    tops = source, source.parents[1], source / "planners", source / "state", source / "cluster"
    assert len(paths) > 10
    assert [path for path in paths if not any((top / path).exists() for top in tops)] == []


@pytest.mark.parametrize(
    ("settings", "name"),
    [(vmplan.Limits, "files.md"), (vmplan.Window, "files.md"), (vmplan.Tuning, "rules.md")],
)
def test_every_setting_is_documented_with_its_default(settings, name):
    table = section(page(name), settings.__name__)
    documented = {
        name: ast.literal_eval(default)
        for names, default in re.findall(r"^\| (`.*?`) \| `(.*?)` \|", table, re.M)
        for name in re.findall(r"\w+", names)
    }
    assert documented == attrs.asdict(settings())


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")
    ):
        text = (path.parent / target if target else path).read_text("utf-8")
        titles = [re.sub(r"[^\w -]", "", t).lower() for t in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [title.replace(" ", "-") for title in titles]
