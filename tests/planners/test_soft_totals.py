"""Rebalancing of random clusters with soft rules, judged by a count of the test's own."""

import itertools
import random
from collections import Counter
from fnmatch import fnmatch

import attrs

from vmplan import VM, Group, Host, Rebalancing
from vmplan.cluster.inventory import Inventory
from vmplan.planners.rebalance.planner import rebalance
from vmplan.planners.snapshot import Snapshot

RACKS = {"h0": "r0", "h1": "r1", "h2": "r0", "h3": "r1", "h4": None}


def random_vm(draw, number):
    options = {"soft": ["conflicts", "beside", "pin"]}
    groups = [
        Group.apart("hosts", hard=False),
        Group.apart("twos", limit=2, hard=False),
        Group.apart("racks", by="rack", limit=2, hard=False),
        Group.apart("domains", by="rack", domain=draw.choice("xy"), hard=False),
        Group.together("host", hard=False),
        Group.together("rack", by="rack", hard=False),
    ]
    rules = {
        "groups": draw.sample(groups, draw.randint(1, 2)),
        "conflicts": [f"*{draw.randrange(3)}"],
        "beside": [f"v{draw.randrange(number)}"] if number else [],
        "pin": draw.choice(list(RACKS)),
        "prefers": draw.sample(list(RACKS), 2),
    }
    if rules["beside"] and fnmatch(rules["beside"][0], rules["conflicts"][0]):
        del rules["conflicts"]
    options |= {k: v for k, v in rules.items() if draw.random() < (0.8 if k == "groups" else 0.2)}
    return VM(f"v{number}", {"cpu": draw.randint(1, 3)}, movable=draw.random() < 0.9, **options)


def total(vms, homes):
    """How badly soft rules are broken, and then how far the VMs are from their first choices."""

    def place(vm, group):
        return RACKS[homes[vm.id]] if group.by else homes[vm.id]

    broken = sum(vm.pin not in (None, homes[vm.id]) for vm in vms)
    for one, two in itertools.permutations(vms, 2):
        if homes[one.id] == homes[two.id]:
            broken += sum(fnmatch(two.id, pattern) for pattern in one.conflicts)
        else:
            broken += two.id in one.beside
    for name in {group.name for vm in vms for group in vm.groups}:
        members = [(place(vm, g), g) for vm in vms for g in vm.groups if g.name == name]
        group, places = members[0][1], Counter(at for at, _ in members)
        pairs = list(itertools.combinations(members, 2))
        broken += places[None] * len(members)
        if group.keep == "together":
            broken += sum(a != b for (a, _), (b, _) in pairs)
        elif group.domain:
            broken += sum(a == b and g.domain != h.domain for (a, g), (b, h) in pairs)
        else:
            broken += sum(sum(range(count - group.limit + 1)) for count in places.values())
    return broken, sum([*vm.prefers, homes[vm.id]].index(homes[vm.id]) for vm in vms)


def rebalanced(vms, homes, settings):
    inventory = Inventory()
    inventory.add_hosts(
        Host(host, {"cpu": 12}, labels={"rack": rack} if rack else {})
        for host, rack in RACKS.items()
    )
    for vm in vms:
        inventory.adopt([vm], homes[vm.id], 0)
    preview = rebalance(Snapshot(inventory), "default", settings)
    return homes | {move.vm: move.host for move in preview.moves}, preview.note


def random_case(seed):
    draw = random.Random(seed)
    vms = [random_vm(draw, number) for number in range(draw.randint(4, 12))]
    homes = {vm.id: min(draw.choices(list(RACKS), k=2)) for vm in vms}
    goal, budget = draw.choice(["spread", "pack"]), draw.choice([None, None, 1, 3])
    return vms, homes, Rebalancing(goal=goal, tolerance=0, budget=budget)


def test_no_rebalancing_raises_the_total_and_a_second_one_moves_nothing():
    for seed in range(25):
        vms, homes, settings = random_case(seed)
        # The random start is so bad that any plan improves it. The other goal must not undo that.
        for goal in settings.goal, "pack" if settings.goal == "spread" else "spread":
            settings, before = attrs.evolve(settings, goal=goal), total(vms, homes)
            homes, note = rebalanced(vms, homes, settings)
            assert total(vms, homes) <= before, seed
        assert note or settings.budget or rebalanced(vms, homes, settings)[0] == homes, seed


def test_vms_that_move_together_count_together_against_a_limit():
    twos = [Group.apart("twos", limit=2, hard=False)]
    vms = [
        VM("a", {"cpu": 1}, groups=twos),
        VM("b", {"cpu": 1}, groups=twos, beside=["a"], soft=["beside"]),
        VM("c", {"cpu": 4}, groups=twos, movable=False),
    ]
    homes = {"a": "h0", "b": "h0", "c": "h1"}
    assert rebalanced(vms, homes, Rebalancing(goal="pack"))[0] == homes


def test_a_plan_that_cannot_be_admitted_whole_does_not_raise_the_total():
    """Claims lower `FREE_CPU`, so admission refuses some of the steps that the search finds."""
    cut_short = 0
    for seed in range(20, 30):
        draw, vms, homes = random.Random(seed), [], {}
        for name in range(draw.randint(1, 3)):
            for host in draw.sample(list(RACKS), draw.randint(2, 4)):
                size, groups = {"cpu": draw.randint(1, 4)}, [Group.apart(f"g{name}", hard=False)]
                needs = draw.choice([None, f"FREE_CPU > {draw.choice([400, 600, 800])}"])
                vms.append(VM(f"v{len(vms)}", size, groups=groups, requirement=needs))
                homes[vms[-1].id] = host
        after, note = rebalanced(vms, homes, Rebalancing(tolerance=0))
        assert total(vms, after) == (0, 0), seed
        cut_short += bool(note) and after != homes
    assert cut_short
