"""`vmplan simulate` and `vmplan demo`. Neither touches a database, a driver or a real host."""

import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import attrs
import click
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from vmplan import values
from vmplan.console import output
from vmplan.console.simulation_view import TITLES, simulation_view
from vmplan.console.status_view import StatusView
from vmplan.errors import at
from vmplan.formats.scenario import Scenario
from vmplan.formats.scenario_file import read_scenario
from vmplan.simulation import run
from vmplan.simulation.baseline import check_modelled
from vmplan.simulation.figures import figures_of
from vmplan.state.queries.status import Status
from vmplan.values import span

DEMO = Path(run.__file__).with_name("demo.toml")

_DEMO_SECONDS = 14.0
_DEMO_FRAMES = 70


@click.command()
@click.argument("scenario_file", metavar="SCENARIO.toml", type=click.Path(path_type=Path))
@click.option("--compare", is_flag=True, help="Run it under OpenNebula 7's rules too.")
@click.option("--seed", type=int, metavar="N", help="Use this seed, not the scenario's.")
@output.json_option
def simulate(scenario_file: Path, compare: bool, seed: int | None, as_json: bool) -> None:
    """Run a scenario on a virtual clock and a simulated fleet."""
    scenario = read_scenario(scenario_file)
    if seed is not None:
        scenario = attrs.evolve(scenario, seed=seed)
    if compare:
        with at(f"{scenario_file}: --compare"):
            check_modelled(scenario)
    runs = _runs(scenario, run.SCHEDULERS if compare else ["vmplan"])
    if as_json:
        figures = {rules: figures_of(each) for rules, each in runs.items()}
        output.print_json({"simulated": True, "seed": scenario.seed, "runs": figures})
    else:
        name = values.remark(scenario_file.name)
        output.console().print(simulation_view(name, scenario, runs))


@click.command()
def demo() -> None:
    """Watch a built-in scenario, with no files and no set-up."""
    scenario, console = read_scenario(DEMO), output.console()
    runs = {name: run.simulate(scenario, rules) for name, rules in run.SCHEDULERS.items()}
    interval = runs["vmplan"].duration / _DEMO_FRAMES
    frames = run.record_statuses(scenario, interval)
    if console.is_terminal and not console.is_dumb_terminal:
        _play(console, frames)
    else:
        console.print(_screen(frames[len(frames) // 3], None), Text())
    console.print(simulation_view("the demo", scenario, runs, lanes=0))


def _runs(scenario: Scenario, names: Iterable[str]) -> dict[str, run.Run]:
    console = output.console(stderr=True)
    requested = sum(guest.host is None for guest in scenario.guests)
    columns = TextColumn("Simulating {task.description}"), BarColumn(), MofNCompleteColumn(), "VMs"
    console.quiet = not console.is_terminal or console.is_dumb_terminal
    with Progress(*columns, console=console, transient=True) as bars:
        runs = {}
        for name in names:
            task = bars.add_task(TITLES[name], total=requested)
            runs[name] = run.simulate(scenario, run.SCHEDULERS[name], partial(bars.advance, task))
        return runs


def _play(console: Console, frames: list[Status]) -> None:
    start = time.monotonic()
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for number, status in enumerate(frames, 1):
            live.update(_screen(status, console.height - 2), refresh=True)
            time.sleep(max(0, start + _DEMO_SECONDS * number / len(frames) - time.monotonic()))


def _screen(status: Status, height: int | None) -> Group:
    caption = f"Simulated, {span(status.time)} in: slow downloads hold up only their own hosts."
    return Group(Text(caption, "bold", no_wrap=True), Text(), StatusView(status, height=height))
