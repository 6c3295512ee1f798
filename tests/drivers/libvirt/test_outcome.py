import pytest

from tests.drivers.libvirt.samples import domain
from vmplan import VM, Action, ActionFailed
from vmplan.drivers.libvirt.observation import Domain, DomainJob, Phase
from vmplan.drivers.libvirt.outcome import migration_outcome, outcome


def seen(words):
    if words in ("-", "lost"):
        return None if words == "-" else ConnectionError()
    phase = Phase[words.split()[0].upper()]
    job = DomainJob(migration="busy" in words) if " " in words else None
    return Domain(name="a", uuid="u", phase=phase, job=job)


def verdict(judge, *arguments):
    try:
        return judge(*arguments)
    except ActionFailed:
        return "failed"
    except ConnectionError:
        return "unknown"


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("deploy", "absent absent running done done"),
        ("resume", "failed absent running done done"),
        ("poweroff", "failed done absent absent running"),
        ("terminate", "done absent absent absent running"),
    ],
)
def test_a_domains_state_says_what_became_of_an_action(operation, expected):
    states = "-", "off", "starting", "running", "stopping"
    action = Action(operation, "a", "h1")
    assert [verdict(outcome, action, seen(state)) for state in states] == expected.split()


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("running", "-", "absent"),
        ("running", "off", "absent"),
        ("running", "lost", "absent"),
        ("off", "-", "absent"),
        ("running busy", "-", "running"),
        ("running backup", "-", "absent"),
        ("running", "moving", "unknown"),
        ("moving busy", "running", "running"),
        ("lost", "moving", "running"),
        ("-", "running", "done"),
        ("-", "off", "done"),
        ("lost", "running", "done"),
        ("running", "running", "unknown"),
        ("moving", "lost", "unknown"),
        ("-", "lost", "unknown"),
        ("lost", "-", "unknown"),
        ("moving", "-", "failed"),
        ("-", "-", "failed"),
    ],
)
def test_both_hosts_say_what_became_of_a_migration(source, target, expected):
    action = Action.migrate("a", source="h1", host="h2")
    assert verdict(migration_outcome, action, seen(source), seen(target)) == expected


@pytest.mark.parametrize(
    ("total", "remaining", "passes", "text"),
    [
        (0, 0, 0, "preparing"),
        (8 * 2**30 + 2**19, 4.5 * 2**30, 1, "43% of 8 GiB copied"),
        (1536 * 2**20, 1, 7, "99% of 1.5 GiB copied, pass 7"),
        (128 * 2**20, 129 * 2**20, 1, "0% of 128 MiB copied"),
    ],
)
def test_a_migrations_progress_is_a_short_text(total, remaining, passes, text):
    assert (
        DomainJob(migration=True, total=total, remaining=int(remaining), passes=passes).progress
        == text
    )


@pytest.mark.parametrize(
    ("defined", "live", "extras", "expected"),
    [
        (2, None, (), "done"),
        (2, 2, (), "done"),
        (1, 2, (), "absent"),
        (2, 1, (), "absent"),
        (2, None, ("managed save",), "absent"),
    ],
)
def test_a_resize_is_done_once_the_guest_and_its_next_start_have_the_size(
    defined, live, extras, expected
):
    found = domain(body=f"<vcpu>{defined}</vcpu>", live_size=live and {"cpu": live}, extras=extras)
    action = Action("resize", "a", "h1", spec=VM("a", {"cpu": 2, "disk": 10}))
    assert outcome(action, found) == expected
