"""The options that describe hosts and VMs, which several commands share."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import click

from vmplan import values
from vmplan.console import completion
from vmplan.console.output import seconds
from vmplan.errors import InputError
from vmplan.formats.sizes import read_size

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def amount(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise click.BadParameter(f"{values.shown(text)} is not a plain number") from None
    return int(number) if number.is_integer() else number


def size(resource: str, text: str) -> float:
    try:
        return read_size(resource, text)
    except InputError as error:
        raise click.BadParameter(str(error)) from None


def as_text(key: str, text: str) -> str:
    return text


def _json(context: click.Context, option: object, text: str | None) -> Any:
    """Parse `--data`. The errors never quote the text, as click's would: it may hold secrets."""
    try:
        return None if text is None else json.loads(text)
    except json.JSONDecodeError as error:
        raise click.BadParameter(
            f"not valid JSON at character {error.pos + 1}: {error.msg}"
        ) from None
    except (ValueError, RecursionError):
        raise click.BadParameter("it is nested too deep, or a number is too long") from None


def pairs(flag: str, name: str, read: Callable[[str, str], object], **more: Any) -> Decorator:
    """A repeatable KEY=VALUE option. The command gets one mapping, of `read(key, value)`."""

    def collect(context: click.Context, option: object, given: Sequence[str]) -> dict[str, object]:
        found = {}
        for pair in given:
            key, equals, value = (part.strip() for part in pair.partition("="))
            if not equals or not key:
                raise click.BadParameter(f"{values.shown(pair)} must be {more['metavar']}")
            if key in found:
                raise click.BadParameter(f"{values.shown(key)} is given twice")
            found[key] = read(key, value)
        return found

    return click.option(flag, name, multiple=True, callback=collect, **more)


def options(*options: Decorator) -> Decorator:
    """Combine several option decorators into one."""

    def add(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return add


size_options = options(
    click.option(
        "--cpu",
        type=lambda text: size("cpu", text),
        metavar="CORES",
        help="Such as 4, 0.5 or 500m.",
    ),
    click.option(
        "--memory",
        type=lambda text: size("memory", text),
        metavar="SIZE",
        help="Such as 16G; with no unit, MiB.",
    ),
    pairs(
        "--resource",
        "resources",
        size,
        metavar="NAME=AMOUNT",
        help="Any other resource, such as gpu=1.",
    ),
)
cluster_option = click.option(
    "--cluster",
    metavar="CLUSTER",
    shell_complete=completion.clusters,
    help="The cluster that it belongs to.",
)

rule_options = options(
    click.option("--priority", type=int, help="VMs with a higher priority are placed first."),
    click.option(
        "--pin",
        metavar="HOST",
        shell_complete=completion.hosts,
        help="The only host that the VM may run on.",
    ),
    click.option(
        "--prefers",
        multiple=True,
        metavar="HOST",
        shell_complete=completion.hosts,
        help="A preferred host. Repeat it for several, best first.",
    ),
    pairs(
        "--requires",
        "requires",
        as_text,
        metavar="KEY=VALUE",
        help="A label that the VM's host must have.",
    ),
    click.option(
        "--beside",
        multiple=True,
        metavar="VM",
        shell_complete=completion.vms,
        help="Another VM whose host this VM must share.",
    ),
    click.option(
        "--conflicts",
        multiple=True,
        metavar="GLOB",
        help="VMs that must not share a host with this VM.",
    ),
    click.option("--cells", type=int, metavar="N", help="Bind the VM to N NUMA cells."),
    click.option("--image", metavar="IMAGE", help="The image that the VM boots."),
    click.option(
        "--deadline",
        type=seconds,
        metavar="SECONDS",
        help="Drop the request if its deploy is not sent within this time.",
    ),
    click.option(
        "--ttl", type=seconds, metavar="SECONDS", help="Release the VM after it has run this long."
    ),
    click.option(
        "--on-lost",
        metavar="forget|restart",
        help="What to do if the VM vanishes or crashes, or its host is fenced.",
    ),
    click.option(
        "--data", metavar="JSON", callback=_json, help="Data that is passed to the driver."
    ),
)


def used(flags: dict[str, Any]) -> dict[str, Any]:
    """The options that were given. An empty object counts as given only for `data`."""
    return {
        key: value
        for key, value in flags.items()
        if value is not None and (key == "data" or value not in ((), {}))
    }


def vm_ids(given: Sequence[str]) -> list[str]:
    return [values.name(vm, "a VM's id") for vm in given]


def take_size(given: dict[str, Any]) -> dict[str, float]:
    """Remove the `size_options` from `given`, and return them as resources."""
    resources: dict[str, float] = given.pop("resources", {})
    for name in ("cpu", "memory"):
        if name in given and name in resources:
            raise click.UsageError(f"{name} is given twice")
        if name in given:
            resources[name] = given.pop(name)
    return resources


vms_argument = click.argument(
    "vms", nargs=-1, required=True, metavar="VM...", shell_complete=completion.vms
)
