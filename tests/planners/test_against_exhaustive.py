"""Gangs and tied VMs on small random clusters, against a search that tries every assignment.

The search and its checker read only the fields of hosts and VMs. `EXHAUSTIVE_SEEDS=5000` runs more.
"""

import asyncio
import os
import random
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations

import attrs
import pytest

from tests.tenants.farm import farm, named
from vmplan import VM, Application, Gang, Group, Host, TaskGroup
from vmplan.testing import FakeDriver

SEEDS = int(os.environ.get("EXHAUSTIVE_SEEDS", "40"))


@dataclass
class Case:
    hosts: list
    residents: list
    """Pairs of a VM that runs and its host."""
    vms: list
    policy: str
    application: Application | None = None
    placeholders_first: bool = False
    task_groups: dict = field(default_factory=dict)


def place(host, group):
    return host.id if group.by is None else host.labels.get(group.by)


def allows(host, owner):
    """Whether a host has the cluster and the labels that a VM or a task group asks for."""
    labels = (owner.requires or {}).items()
    return owner.cluster in (None, host.cluster) and all(
        host.labels.get(key) in values for key, values in labels
    )


def load(vms, resource, task_groups):
    """A member takes at least what its task group says."""
    owners = [(vm, task_groups.get(vm.task_group, vm)) for vm in vms]
    return sum(max(vm.resources[resource], task.resources[resource]) for vm, task in owners)


def fault(placed, vm, host, task_groups):
    """What a VM would break by joining those placed. Members also obey any task groups given."""
    here = [other for other, at in placed if at is host]
    if vm.pin not in (None, host.id) or host.id not in (vm.hosts or [host.id]):
        return "pin or hosts"
    if not allows(host, vm):
        return "cluster or requires"
    for resource, capacity in host.resources.items():
        if load([vm, *here], resource, task_groups) > capacity:
            return resource
    if task := task_groups.get(vm.task_group):
        alike = sum(other.task_group == task.name for other in here)
        if not allows(host, task) or alike == task.per_host:
            return "task group"
    for other, at in placed:
        for one, two in (vm, other), (other, vm):
            if at is not host and two.id in one.beside:
                return "beside"
            if at is host and any(fnmatchcase(two.id, pattern) for pattern in one.conflicts):
                return "conflicts"
    for group in vm.groups:
        mates = [(g, at) for other, at in placed for g in other.groups if g.name == group.name]
        near = [g for g, at in mates if place(at, group) == place(host, group)]
        if group.keep == "together":
            broken = len(near) < len(mates)
        elif group.domain is None:
            broken = len(near) >= group.limit
        else:
            broken = any(g.domain != group.domain for g in near)
        if broken or place(host, group) is None:
            return str(group)
    return None


def has_a_way(case):
    def extends(placed, vms):
        return not vms or any(
            fault(placed, vms[0], host, case.task_groups) is None
            and extends([*placed, (vms[0], host)], vms[1:])
            for host in case.hosts
        )

    # It saves time to learn first that some VM has no host even by itself.
    alone = all(extends(case.residents, [vm]) for vm in case.vms)
    return alone and extends(case.residents, case.vms)


def first_fit_works(case):
    placed = list(case.residents)
    for vm in case.vms:
        legal = [host for host in case.hosts if not fault(placed, vm, host, case.task_groups)]
        if not legal:
            return False
        placed.append((vm, legal[0]))
    return True


def random_hosts(rng):
    resources = ["cpu", "memory", "disk"][: rng.randint(2, 3)]
    hosts = []
    for n in range(rng.randint(2, 5)):
        labels = {"tier": rng.choice(["gold", "gold", "silver"])}
        if rng.random() < 0.97:
            labels["rack"] = f"r{rng.randrange(3)}"
        size = {resource: rng.randint(6, 16) for resource in resources}
        cluster = "lab" if rng.random() < 0.15 else "default"
        hosts.append(Host(f"h{n}", size, labels=labels, cluster=cluster))
    return hosts


def random_group(rng, name):
    """A function that gives a VM its membership."""
    by = rng.choice([None, "rack"])
    limit = rng.choice([1, 2, 2, 3])
    return rng.choice(
        [
            lambda: Group.apart(name, by=by, limit=limit),
            lambda: Group.apart(name, limit=limit),
            lambda: Group.apart(name, by=by, domain=rng.choice("ab")),
            lambda: Group.together(name, by=by),
            lambda: Group.together(name, by="rack"),
        ]
    )


def random_residents(rng, hosts, groups):
    placed = []
    for n in range(rng.randint(0, 4)):
        host = rng.choice(hosts)
        vm = VM(
            f"old.{n}",
            {resource: rng.randint(1, 3) for resource in host.resources},
            conflicts=[rng.choice(["new.0", "new.1", "new.*"])] if rng.random() < 0.15 else [],
            groups=[group() for group in groups if rng.random() < 0.15],
        )
        if fault(placed, vm, host, {}) is None:
            placed.append((vm, host))
    return placed


def random_size(rng, hosts, count):
    """A size of which `count` fill about half of the hosts."""
    size = {}
    for resource in hosts[0].resources:
        share = sum(host.resources[resource] for host in hosts) / count
        size[resource] = max(1, round(min(share, 9) * rng.uniform(0.2, 0.9)))
    return size


def random_rules(rng, hosts, residents, groups, names):
    """The rules of each VM, as keyword arguments."""
    ids = [host.id for host in hosts]
    density = rng.choice([0, 0.4, 0.7, 1])
    rules = {name: {"beside": [], "conflicts": [], "groups": []} for name in names}

    def chance(probability):
        return rng.random() < probability * density

    for name, own in rules.items():
        others = [other for other in names if other != name] + [vm.id for vm, _ in residents]
        if chance(0.08):
            own["pin"] = rng.choice(ids)
        elif chance(0.25):
            own["hosts"] = rng.sample(ids, rng.randint(2, len(ids)))
        if chance(0.1):
            own["requires"] = {"tier": rng.choice(["gold", "gold", "silver"])}
        if chance(0.15):
            own["beside"].append(rng.choice(others))
        elif chance(0.2):
            own["conflicts"].append(rng.choice([*others, "old.*"]))
        own["groups"] = [group() for group in groups if chance(0.5)]
    if chance(0.25):
        ring = rng.sample(names, min(len(names), rng.randint(2, 3)))
        for follower, leader in zip(ring, ring[1:] + ring[:1], strict=True):
            rules[follower].update(beside=[leader], conflicts=[])
    return rules


def tie(rng, rules):
    """Add hard rules until every VM is tied to every other, directly or not."""
    parts = {name: {name} for name in rules}

    def join(one, two):
        whole = parts[one] | parts[two]
        parts.update(dict.fromkeys(whole, whole))

    for one, two in combinations(rules, 2):
        shared = {g.name for g in rules[one]["groups"]} & {g.name for g in rules[two]["groups"]}
        if shared or one in rules[two]["beside"] or two in rules[one]["beside"]:
            join(one, two)
    pairs = list(combinations(rules, 2))
    for n, pair in enumerate(rng.sample(pairs, len(pairs))):
        one, two = rng.sample(pair, 2)
        if two in parts[one]:
            continue
        if rng.random() < 0.3 and two not in rules[one]["conflicts"]:
            rules[one]["beside"].append(two)
        else:
            group = random_group(rng, f"link{n}")
            for name in pair:
                rules[name]["groups"].append(group())
        join(one, two)


def random_case(seed, sort):
    """Every fourth case is one that has a way, which first fit misses."""
    rng = random.Random(f"{sort} {seed}")
    case = draw(rng, sort)
    while seed % 4 == 0 and (first_fit_works(case) or not has_a_way(case)):
        case = draw(rng, sort)
    return case


def draw(rng, sort):
    hosts = random_hosts(rng)
    groups = [random_group(rng, f"group{n}") for n in range(rng.randint(0, 2))]
    residents = random_residents(rng, hosts, groups)
    names = [f"new.{n}" for n in range(rng.choice([2, 3, 4, 5, 5, 6, 6, 7, 7]))]
    rules = random_rules(rng, hosts, residents, groups, names)
    case = Case(hosts, residents, [], rng.choice(["spread", "pack"]))
    (fill_tied_set if sort == "tied set" else fill_gang)(rng, case, rules, sort)
    if rng.random() < 0.85:
        tighten(rng, case)
    rng.shuffle(case.vms)
    return case


def tighten(rng, case):
    """Cut the hosts to the measure of a random assignment that the rules allow, or nearly so."""

    def resize(size):
        hosts = {
            host.id: attrs.evolve(host, resources={r: size(host, r) for r in host.resources})
            for host in case.hosts
        }
        case.hosts = list(hosts.values())
        case.residents = [(vm, hosts[host.id]) for vm, host in case.residents]

    def measure(host, resource):
        here = [vm for vm, at in placed if at is host]
        return max(1, load(here, resource, case.task_groups) + rng.choice(slack))

    slack = rng.choice([[0, 0, 1, 2], [-1, 0, 0, 1, 1, 2]])
    resize(lambda host, resource: 100)
    for _ in range(10):
        placed = list(case.residents)
        for vm in case.vms:
            legal = [host for host in case.hosts if not fault(placed, vm, host, case.task_groups)]
            placed += [(vm, rng.choice(legal))] if legal else []
        if len(placed) == len(case.residents) + len(case.vms):
            break
    resize(measure)


def fill_tied_set(rng, case, rules, sort):
    tie(rng, rules)
    case.application = rng.choice([None, Application("app", user="u")])
    priorities = rng.choice([[0], [0, 1, 2]])
    for name, own in rules.items():
        size = random_size(rng, case.hosts, len(rules) + 1)
        application = case.application and "app"
        priority = rng.choice(priorities)
        case.vms.append(VM(name, size, application=application, priority=priority, **own))


def fill_gang(rng, case, rules, sort):
    hard = sort == "hard gang"
    kinds = "abc"[: rng.randint(1, 3)]
    kind_of = {name: rng.choice(kinds) for name in rules}
    for kind, count in Counter(kind_of.values()).items():
        case.task_groups[kind] = TaskGroup(
            kind,
            count,
            random_size(rng, case.hosts, len(rules)),
            per_host=rng.choice([None, None, None, 1, 2]),
            requires={"tier": "gold"} if rng.random() < 0.15 else None,
            cluster="default" if rng.random() < 0.15 else None,
        )
    changes = rng.choice([[0], [0, -1, -2], [0, -1, 1] if hard else [0]])
    for name, own in rules.items():
        task = case.task_groups[kind_of[name]]
        change = rng.choice(changes)
        size = {r: max(1, n + rng.choice([0, change])) for r, n in task.resources.items()}
        case.vms.append(VM(name, size, application="app", task_group=task.name, **own))
    gang = Gang(task_groups=list(case.task_groups.values()), hard=hard, timeout=20)
    case.application = Application("app", user="u", gang=gang)
    case.placeholders_first = rng.random() < 0.5


def features(case):
    leaders = {vm.id: set(vm.beside) for vm in case.vms}
    for _ in case.vms:
        for found in leaders.values():
            found.update(*[leaders.get(name, ()) for name in found])
    groups = [group for vm in case.vms for group in vm.groups]
    present = {
        case.policy: True,
        "first fit fails": not first_fit_works(case),
        "beside": any(leaders.values()),
        "ring": any(name in found for name, found in leaders.items()),
        "conflicts": any(vm.conflicts for vm in case.vms),
        "apart": any(group.keep == "apart" for group in groups),
        "together": any(group.keep == "together" for group in groups),
        "domains": any(group.domain for group in groups),
        "residents with rules": any(vm.groups or vm.conflicts for vm, _ in case.residents),
        "priorities": len({vm.priority for vm in case.vms}) > 1,
        "application": case.application is not None,
        "placeholders first": case.placeholders_first,
        "task groups": len(case.task_groups) > 1,
        "per_host": any(task.per_host for task in case.task_groups.values()),
    }
    for vm in case.vms:
        if task := case.task_groups.get(vm.task_group):
            for resource, amount in vm.resources.items():
                if amount != task.resources[resource]:
                    present["larger" if amount > task.resources[resource] else "smaller"] = True
    return [name for name, there in present.items() if there]


async def outcome(case, *, past_timeout):
    """The host of each VM that runs, and the VMs whose deploys were sent."""
    driver = FakeDriver(1)
    async with farm(driver, policy=case.policy, tick=None) as c:
        await c.add_hosts(case.hosts)
        for vm, host in case.residents:
            await c.adopt([vm], host=host.id)
        if case.application:
            await c.add_application(case.application)
        if case.placeholders_first:
            await c.idle()
        await c.request(case.vms)
        await c.idle()
        if past_timeout:
            await asyncio.sleep(case.application.gang.timeout + 1)
            await c.idle()
        assert named(driver, "migrate") == []
        return {found.vm.id: found.host for found in c.find(state="running")}, named(
            driver, "deploy"
        )


async def check(case):
    """Returns whether the VMs had to start.

    A gang must start if there is a way that suits its task groups as well as its members. It may if
    there is one that suits only the members.
    """
    must = has_a_way(case)
    gang = case.application and case.application.gang
    homes, sent = await outcome(case, past_timeout=gang and not must)
    hosts = {host.id: host for host in case.hosts}
    placed = list(case.residents)
    for vm in case.vms:
        if vm.id in homes:
            assert fault(placed, vm, hosts[homes[vm.id]], {}) is None, vm.id
            assert set(vm.beside) <= set(homes), f"{vm.id} runs without its leader"
            placed.append((vm, hosts[homes[vm.id]]))
    if must or (sent and gang and gang.hard):
        assert [vm.id for vm in case.vms if vm.id not in homes] == [], f"must start: {must}"
    return must


COMMON = ["spread", "pack", "beside", "ring", "conflicts", "apart", "together", "domains"]
GANGS = ["placeholders first", "task groups", "per_host", "smaller"]


@pytest.mark.parametrize(
    ("sort", "special"),
    [
        ("hard gang", [*GANGS, "larger"]),
        ("soft gang", GANGS),
        ("tied set", ["priorities", "application"]),
    ],
)
async def test_all_start_if_there_is_a_way_and_a_hard_gang_never_starts_in_part(sort, special):
    met = Counter()
    for seed in range(SEEDS):
        case = random_case(seed, sort)
        try:
            fits = await check(case)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {case}")
            raise
        met.update(["fits", *features(case)] if fits else ["does not fit"])
    assert min(met["fits"], met["does not fit"]) >= SEEDS * 0.25, met
    assert met["first fit fails"] >= SEEDS * 0.25, met
    for feature in *COMMON, "residents with rules", *special:
        assert met[feature] >= SEEDS * 0.02, (feature, met)
