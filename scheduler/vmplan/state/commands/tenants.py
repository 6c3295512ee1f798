"""Commands on queues, quotas and applications."""

from collections.abc import Iterable

import attrs

from vmplan import fields, values
from vmplan.cluster.wakeups import Wake
from vmplan.state import restores
from vmplan.state.commands.base import Answer, ConsoleCommand, done, lines
from vmplan.state.commands.vms import Release
from vmplan.state.state import State
from vmplan.tenants.application import FINISHED, Application, task_groups
from vmplan.tenants.queues import Queue, Quota, Tree
from vmplan.values import some


def _queues(queues: Iterable[Queue] | None) -> tuple[Queue, ...] | None:
    return None if queues is None else values.list_of(queues, Queue, "queues")


def _quotas(quotas: Iterable[Quota] | None) -> tuple[Quota, ...] | None:
    return None if quotas is None else values.list_of(quotas, Quota, "quotas")


def _applications(applications: Iterable[Application]) -> tuple[Application, ...]:
    return tuple(values.instance(each, Application, "application") for each in applications)


@attrs.frozen
class Configure(ConsoleCommand[None]):
    """Replace the queues, the quotas or both. None keeps the present ones."""

    kind = "configure"
    queues: tuple[Queue, ...] | None = attrs.field(converter=_queues)
    quotas: tuple[Quota, ...] | None = attrs.field(converter=_quotas)

    def run(self, state: State, now: float) -> None:
        tree = state.tenants.tree
        queues = tree.given if self.queues is None else self.queues
        quotas = tree.quotas if self.quotas is None else self.quotas
        state.tenants.configure(Tree(queues, quotas))

    def size(self, state: State) -> int:
        # Every application's usage is counted again under the new tree.
        recounted = sum(_application_size(state, name) for name in state.tenants.applications)
        return len(self.queues or ()) + len(self.quotas or ()) + recounted

    def answer(self, state: State, result: None) -> Answer:
        tree = state.tenants.tree
        return done(f"queues: {len(tree.given):,}, quotas: {len(tree.quotas):,}")


@attrs.frozen
class AddApplications(ConsoleCommand[list[str]]):
    """Admit all of the applications or none. Returns those that are new, or had finished."""

    kind = "add_applications"
    applications: tuple[Application, ...] = attrs.field(converter=_applications)

    def run(self, state: State, now: float) -> list[str]:
        applications = values.distinct(self.applications, "application")
        restored = bool(state.why_paused)
        records = [state.tenants.check(each, may_keep=restored) for each in applications]
        added = []
        for application, known in zip(applications, records, strict=True):
            if known is not None and known.state not in FINISHED:
                restores.undo_removal(state, application)
                state.progress.renew(known, now)
                continue
            if known is not None:
                state.progress.expire(known)
            state.tenants.add(application, now)
            added.append(application.id)
            if application.gang is not None:
                state.wakeups.wake(Wake.NOW)
        return added

    def size(self, state: State) -> int:
        gangs = (task_groups(application.gang) for application in self.applications)
        return len(self.applications) + sum(g.count for gang in gangs for g in gang.values())

    def answer(self, state: State, added: list[str]) -> Answer:
        ids = dict.fromkeys(each.id for each in self.applications)
        return done(f"added {some(ids)}\n" + lines([_limits(state, name) for name in ids], "  "))


@attrs.frozen(field_transformer=fields.checked())
class RemoveApplication(ConsoleCommand[list[str]]):
    """Release an application's VMs, and forget it once they are gone. Returns the VMs released.

    An unknown application is skipped.
    """

    kind = "remove_application"
    application: str

    def run(self, state: State, now: float) -> list[str]:
        if (app := state.tenants.applications.get(self.application)) is None:
            return []
        app.removed = True
        state.tenants.touch(app, stored=True)
        return Release(sorted(app.vms)).run(state, now)

    def size(self, state: State) -> int:
        return _application_size(state, self.application)

    def check_names(self, state: State) -> None:
        state.tenants.get(self.application)

    def harm(self, state: State) -> str:
        app = state.tenants.applications.get(self.application)
        return "" if app is None else Release(sorted(app.vms)).harm(state)

    def answer(self, state: State, released: list[str]) -> Answer:
        return done(f"{self.application} is removed; VMs released: {len(released):,}")


def _limits(state: State, application: str) -> str:
    """Say which limits apply to an application, so that a misspelt user or group shows."""
    app = state.tenants.get(application)
    limits = [str(each.key) for each in app.accounts if each.maximum or each.max_running]
    text = f"{application} is under " + (f"the limits of {some(limits)}" if limits else "no limit")
    if (groups := app.application.groups) and app.group not in groups:
        text += f"; it matches no quota for the group {some(groups)}"
    return text


def _application_size(state: State, application: str) -> int:
    app = state.tenants.applications.get(application)
    return 1 if app is None else 1 + len(app.vms) + len(app.placeholders)
