"""`vmplan simulate` and `vmplan demo`. Neither touches a database, a driver or a real host."""

import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import attrs
import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from vmplan import values
from vmplan.console import output
from vmplan.console.farm_view import FarmView
from vmplan.console.simulation_view import simulation_view, summary_view
from vmplan.console.steps_view import TITLES
from vmplan.errors import at
from vmplan.formats.scenario import Scenario
from vmplan.formats.scenario_file import read_scenario
from vmplan.simulation import run
from vmplan.simulation.baseline import check_modelled
from vmplan.simulation.figures import figures_of
from vmplan.simulation.frames import Recorder
from vmplan.simulation.steps import Step, own_step, set_up, steps_of

DEMO = Path(run.__file__).with_name("busy-farm.toml")
DEMO_NAME = "the busy farm"

_DEMO_SECONDS = 15.0
_FRAMES_PER_SECOND = 6
_FRAME_INTERVAL = 4
"""The simulated seconds between two frames. A boot then shows in two or three."""
_LEAD_IN = 30
"""How long before the first new version the live view starts, in simulated seconds."""
_MAX_FRAMES = 300
"""More than `_DEMO_SECONDS` need, so that the view keeps moving on a slow machine."""
_PIPED_HEIGHT = 23


@click.command()
@click.argument("scenario_file", metavar="SCENARIO.toml", type=click.Path(path_type=Path))
@click.option(
    "--compare",
    is_flag=True,
    help="Also run it under OpenNebula 7's rules. If it downloads images, run it without "
    "prefetch, with prefetch, and with announced images.",
)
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
    runs = _runs(scenario, steps_of(scenario) if compare else [own_step(scenario)])
    if as_json:
        steps = {step.value: figures_of(each) for step, each in runs.items()}
        figures = {"vmplan": steps[own_step(scenario)]}
        if len(steps) < len(Step):  # Only a comparison of all steps lists this one twice.
            del steps[own_step(scenario)]
        output.print_json({"simulated": True, "seed": scenario.seed, "runs": figures | steps})
    else:
        name = values.remark(scenario_file.name)
        output.console().print(simulation_view(name, scenario, runs))


@click.command()
@click.option("--scenario", "show", is_flag=True, help="Print its scenario file, and run nothing.")
@click.option(
    "--top", "in_top", is_flag=True, help="Explore the farm in `vmplan top`, and act on it."
)
def demo(show: bool, in_top: bool) -> None:
    """Watch a simulated CI farm, with no files and no set-up."""
    if show:
        click.echo(DEMO.read_text(encoding="utf-8"), nl=False)
        return
    scenario, console = read_scenario(DEMO), output.console()
    if in_top:
        from vmplan.console.top.playground import explore

        explore(scenario)
        return
    first_rollout = min(image.new_at for image in scenario.images.values() if image.new_at)
    recorder = Recorder(start=first_rollout - _LEAD_IN, interval=_FRAME_INTERVAL, count=_MAX_FRAMES)
    if console.is_terminal and not console.is_dumb_terminal:
        runs = _play(console, scenario, recorder)
    else:
        recorder.count = int(_DEMO_SECONDS * _FRAMES_PER_SECOND)
        runs = _demo_runs(scenario, recorder)
        busiest = max(recorder.frames, key=lambda frame: frame.boots_beside_downloads)
        console.print(FarmView(busiest, _PIPED_HEIGHT), Text())
    console.print(summary_view(DEMO_NAME, scenario, runs))
    console.print(
        Text("To change it: vmplan demo --scenario > f.toml; vmplan simulate f.toml --compare"),
        Text("To explore it: vmplan demo --top"),
        sep="\n",
    )


def _runs(scenario: Scenario, steps: Iterable[Step]) -> dict[Step, run.Run]:
    console = output.console(stderr=True)
    requested = sum(guest.host is None for guest in scenario.guests)
    columns = TextColumn("Simulating {task.description}"), BarColumn(), MofNCompleteColumn(), "VMs"
    console.quiet = not console.is_terminal or console.is_dumb_terminal
    with Progress(*columns, console=console, transient=True) as bars:
        runs = {}
        for step in steps:
            task = bars.add_task(TITLES[step], total=requested)
            runs[step] = run.simulate(*set_up(scenario, step), partial(bars.advance, task))
        return runs


def _demo_runs(scenario: Scenario, recorder: Recorder) -> dict[Step, run.Run]:
    """The four steps. The one that the live view shows is played first."""
    shown = run.simulate(*set_up(scenario, Step.PREFETCH), observer=recorder)
    return {
        step: shown if step is Step.PREFETCH else run.simulate(*set_up(scenario, step))
        for step in Step
    }


def _play(console: Console, scenario: Scenario, recorder: Recorder) -> dict[Step, run.Run]:
    """Simulate in this thread, while rich's own thread shows the frames that are recorded."""
    start = time.monotonic()

    def screen() -> RenderableType:
        if not (frames := recorder.frames):
            return Text(f"Simulating {DEMO_NAME}...", "bold")
        due = int((time.monotonic() - start) * _FRAMES_PER_SECOND)
        return FarmView(frames[min(due, len(frames) - 1)], console.height)

    with Live(
        console=console, screen=True, get_renderable=screen, refresh_per_second=_FRAMES_PER_SECOND
    ):
        runs = _demo_runs(scenario, recorder)
        time.sleep(max(0, start + _DEMO_SECONDS - time.monotonic()))
    return runs
