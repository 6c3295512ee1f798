"""Where the commands write: a terminal, a pipe, or JSON."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import click
from rich.console import Console
from rich.text import Text

from vmplan import values
from vmplan.console.layout import Row, fitted, unstyled, width_of, without_columns
from vmplan.errors import InputError
from vmplan.state.persistence.rows import shown_fields

S = TypeVar("S")
T = TypeVar("T")

UNCUT = 10_000
"""A width for pipes at which no line is cut, so that `grep` finds everything."""
_WIDE = 100
_MAX_STYLED_ROWS = 2_000
"""A longer table is printed without styles, which is many times quicker."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def seconds(text: str) -> float:
    """The click type of a duration."""
    try:
        return values.number(float(text), "it", positive=True)
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    except ValueError:
        raise click.BadParameter(f"{values.shown(text)} is not a number of seconds") from None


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


def note(text: str) -> None:
    """Print one line on stderr, so that it never mixes with output that a program reads."""
    click.echo(values.printable(text), err=True)


def print_json(value: object) -> None:
    """One line of JSON, from attrs objects and plain data."""
    click.echo(json.dumps(value, default=shown_fields, allow_nan=False))


def print_table(rows: Sequence[Row], optional: str | None = None) -> None:
    """Print a table. The column with the head `optional` is dropped on a narrow screen."""
    if len(rows) > _MAX_STYLED_ROWS:
        click.echo("\n".join(unstyled(rows)))
        return
    out = console(pipe_width=UNCUT)
    if optional is not None and out.width < min(_WIDE, width_of(rows)):
        rows = without_columns(rows, optional)
    lines = fitted(rows, out.width, out.options.ascii_only)
    if lines:
        out.print(Text("\n").join(lines), soft_wrap=True)


def print_listing(
    shards: Mapping[str | None, S],
    find: Callable[[S], Sequence[T]],
    table: Callable[[Sequence[T], S], Sequence[Row]],
    nothing: str,
    as_json: bool,
) -> None:
    """Print what `find` returns for each shard: as one table a shard, or as one JSON list."""
    found = {shard: find(source) for shard, source in shards.items()}
    if as_json:
        print_json([in_shard(shard, item) for shard, items in found.items() for item in items])
    else:
        for shard, items in found.items():
            if not items:
                continue
            if len(found) > 1:
                console().print(heading(shard))
            print_table(table(items, shards[shard]))
    if not any(found.values()):
        note(nothing)


def heading(shard: str | None) -> Text:
    return Text(f"shard {shard}", "bold reverse")


def in_shard(shard: str | None, value: Any) -> Any:
    """Add the key `shard` to a JSON object, if the database has shards."""
    if shard is None:
        return value
    return {"shard": shard, **(value if isinstance(value, dict) else shown_fields(value))}
