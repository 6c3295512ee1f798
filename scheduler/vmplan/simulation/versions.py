"""Draws the image version that each VM boots, and schedules each version's announcement."""

import attrs

from vmplan.formats.scenario import Scenario, ScenarioEvent, ScenarioVM, Verb
from vmplan.simulation.draws import Draws


def with_versions(scenario: Scenario) -> Scenario:
    """The scenario as it is played: each VM names one version, and announcements are events."""
    draws = Draws(scenario.seed)
    guests = tuple(_with_version(guest, draws) for guest in scenario.guests)
    announcements = []
    if scenario.announce is not None:
        first_uses: dict[str, float] = {}
        for guest in sorted((guest for guest in guests if guest.host is None), key=draws.arrival):
            if guest.vm.image is not None:
                first_uses.setdefault(guest.vm.image, draws.arrival(guest))
        announcements = [
            ScenarioEvent(at=max(0, at - scenario.announce), do=Verb.PREFETCH, images=(image,))
            for image, at in first_uses.items()
        ]
    events = sorted([*scenario.events, *announcements], key=lambda event: event.at)
    return attrs.evolve(scenario, guests=guests, events=tuple(events), announce=None)


def _with_version(guest: ScenarioVM, draws: Draws) -> ScenarioVM:
    if not guest.images:
        return guest
    version = draws.image(guest).version_at(draws.arrival(guest))
    return attrs.evolve(guest, vm=attrs.evolve(guest.vm, image=version))
