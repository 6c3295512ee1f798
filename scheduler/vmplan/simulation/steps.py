"""The steps of a comparison, from OpenNebula 7's rules to vmplan with announced images.

Every step plays the same VMs on the same hosts, with the same draws, window and caps.
"""

from enum import StrEnum
from typing import assert_never

import attrs

from vmplan.formats.scenario import Scenario, Verb
from vmplan.simulation.baseline import baseline
from vmplan.simulation.controlled import controlled
from vmplan.simulation.run import SchedulerFactory

DEFAULT_NOTICE = 1800
"""How far ahead the last step announces images, if the scenario itself announces none."""


class Step(StrEnum):
    OPENNEBULA = "opennebula"
    NO_PREFETCH = "no_prefetch"
    PREFETCH = "prefetch"
    ANNOUNCED = "announced"


def own_step(scenario: Scenario) -> Step:
    """The step that plays a scenario as it is written."""
    if not scenario.prefetch:
        return Step.NO_PREFETCH
    return Step.ANNOUNCED if scenario.announces else Step.PREFETCH


def steps_of(scenario: Scenario) -> list[Step]:
    """All four steps, or only two if no named image takes time to download."""
    if any(guest.images or (guest.vm.image and guest.download.high) for guest in scenario.guests):
        return list(Step)
    return [own_step(scenario), Step.OPENNEBULA]


def set_up(scenario: Scenario, step: Step) -> tuple[Scenario, SchedulerFactory]:
    """The arguments of `simulate` for one step."""
    events = tuple(event for event in scenario.events if event.do is not Verb.PREFETCH)
    plain = attrs.evolve(scenario, prefetch=False, announce=None, events=events)
    match step:
        case Step.OPENNEBULA:
            return plain, baseline
        case Step.NO_PREFETCH:
            return plain, controlled
        case Step.PREFETCH:
            return attrs.evolve(plain, prefetch=True), controlled
        case Step.ANNOUNCED:
            if scenario.announces:
                return scenario, controlled
            return attrs.evolve(plain, prefetch=True, announce=DEFAULT_NOTICE), controlled
        case _:
            assert_never(step)
