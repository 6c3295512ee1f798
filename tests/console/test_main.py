import importlib
import subprocess
import sys

import click

from tests.console.cloud import vmplan
from vmplan.console import main


def test_the_help_gives_each_commands_summary_whole():
    commands = " ".join(vmplan("--help").output.partition("Commands:")[2].split())
    assert "undrain Put a host back in service, and call off its unsent moves." in commands
    assert "..." not in commands


def test_every_click_command_of_a_module_is_listed():
    for name, listed in main._MODULES.items():
        found = vars(importlib.import_module(f"vmplan.console.{name}")).values()
        commands = [each for each in found if isinstance(each, click.Command)]
        subcommands = [sub for each in commands for sub in getattr(each, "commands", {}).values()]
        assert {each.name for each in commands if each not in subcommands} == set(listed.split())


def test_the_status_loads_neither_the_file_readers_nor_the_runtime():
    slow = {"cattrs", "vmplan.formats", "vmplan.runtime"}
    code = f"import sys, vmplan.console.inspect; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
