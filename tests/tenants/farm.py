"""A small cloud with applications. A VM named "ci.3" belongs to the application "ci"."""

import contextlib

from tests.runtime.small_cloud import cloud, vm
from vmplan import Application, Gang
from vmplan.state.queries.recount import mismatches


def memory(size):
    return {"memory": size}


def member(name, size=1, **options):
    return vm(name, size, application=name.partition(".")[0], **options)


def members(application, count, size=1, **options):
    return [member(f"{application}.{i}", size, **options) for i in range(count)]


def gang(name, count, size, *, timeout=60, hard=False, user="u", **options):
    made = Gang(count=count, resources=memory(size), timeout=timeout, hard=hard)
    return Application(name, user=user, gang=made, **options)


@contextlib.asynccontextmanager
async def farm(driver, hosts=None, applications=(), *, running=None, **settings):
    """As `cloud`. An application given by name goes in the queue of that name, if there is one."""
    queues = {queue.name.rpartition(".")[2]: queue.name for queue in settings.get("queues", ())}
    async with cloud(driver, hosts, **settings) as controller:
        for given in applications:
            if isinstance(given, str):
                given = Application(given, user=given, queue=queues.get(given, "default"))
            await controller.add_application(given)
        for host, vms in (running or {}).items():
            await controller.adopt(vms, host=host)
        yield controller
        assert mismatches(controller._writer.state) == []


def used(controller, **whose):
    return controller.usage(**whose)["memory"]


def placeholders(controller, name):
    """The counters that are not zero."""
    return {key: n for key, n in controller.application(name).placeholders.items() if n}


def app_state(controller, name):
    """An application's state, and whether it counts as running against the limits."""
    status = controller.application(name)
    return status.state, status.tracked


def named(driver, operation):
    return [action.vm for action in driver.sent if action.operation == operation]


async def states_of(stream, application, last):
    """An application's states, up to one that it must reach."""
    states = []
    async for event in stream:
        if event.kind == "application" and event.application == application:
            states.append(event.state)
            if event.state == last:
                break
    return states
