"""The applications, VMs and settings of the stateful test. A VM's initial is its owner."""

from vmplan import VM, Application, Gang, Queue, Quota, TaskGroup

SIZES = [{"cpu": 0.1, "memory": 2}, {"cpu": 0.3, "memory": 1}, {"cpu": 0.7, "memory": 3}]
AMOUNTS = [{"memory": 1}, {"memory": 3}, {"memory": 4}, {"cpu": 0.9}, {"cpu": 0.1, "memory": 5}]
GROUPS = [TaskGroup("x", 2, SIZES[0], per_host=1), TaskGroup("y", 1, SIZES[2])]
APPLICATIONS = {
    application.id: application
    for application in [
        Application("a", user="ann", groups=["dev"], queue="p.a"),
        Application("b", user="bob", groups=["dev", "ops"], queue="p.b"),
        Application("c", user="ann", queue="c"),
        Application("g", user="bob", queue="c", gang=Gang(task_groups=GROUPS, timeout=20)),
        Application(
            "h",
            user="cy",
            groups=["ops"],
            queue="p.a",
            gang=Gang(count=2, resources={"cpu": 0.3, "memory": 2}, timeout=50, hard=True),
        ),
    ]
}
VMS = {
    f"{owner}{i}": VM(
        f"{owner}{i}",
        SIZES[(i + (owner == "b")) % 3 if owner != "h" or i == 3 else i % 2],
        application=owner if owner != "n" else None,
        task_group="xxyx"[i] if owner == "g" else None,
        priority=int(i == 3),
        pin="h1" if (owner, i) == ("c", 3) else None,
        hosts=["h0", "h2"] if (owner, i) == ("h", 1) else None,
        preemptible=i != 2,
        deadline=30 if (owner, i) in [("b", 3), ("g", 1)] else None,
        ttl=50 if (owner, i) in [("a", 1), ("h", 0)] else None,
        on_lost={0: "restart", 1: "forget"}.get(i) if owner in "bg" else None,
    )
    for owner in "abcghn"
    for i in range(4)
}


def tree(a, b, c, most, cap):
    return [
        Queue("root", preempt=True, preempt_after=2, applications=cap),
        Queue("p", maximum={"memory": most}),
        *(Queue(q, guarantee={"memory": n}) for q, n in {"p.a": a, "p.b": b, "c": c}.items()),
    ]


TREES = [tree(1, 6, 4, 30, 0), tree(2, 5, 1, 8, 0), tree(5, 1, 6, 9, 3), [*tree(0, 4, 0, 6, 0)[1:]]]
QUOTAS = [
    [],
    [Quota(user="ann", resources={"cpu": 1.2}), Quota(group="ops", applications=1)],
    [Quota(user="*", queue="p", resources={"memory": 6}), Quota(group="*", applications=3)],
    [Quota(group="dev", queue="p", resources={"cpu": 1.7, "memory": 9})],
]
HOSTS = ["h0", "h1", "h2"]
