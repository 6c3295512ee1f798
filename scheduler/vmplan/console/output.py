"""Where the commands write: a terminal, a pipe, or JSON."""

import json
import os

import attrs
import click
from rich.console import Console

from vmplan import values

UNCUT = 10_000
"""A width for pipes at which no line is cut, so that `grep` finds everything."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def seconds(text: str) -> float:
    """The type of an option that is a duration."""
    try:
        return values.number(float(text), "it", positive=True)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def console(*, stderr: bool = False, pipe_width: int = 120) -> Console:
    """A console on which strings are never markup. Piped or under NO_COLOR, it has no styles."""
    found = Console(stderr=stderr)
    piped = not found.is_terminal and "COLUMNS" not in os.environ
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None if found.no_color else "auto",
        width=pipe_width if piped else None,
    )


def print_json(value: object) -> None:
    """One line of JSON, from attrs objects and plain data."""
    click.echo(json.dumps(value, default=attrs.asdict, allow_nan=False))
