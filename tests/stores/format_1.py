"""The dumps of format 1, and the descriptions that they hold. Version 0.1.0 wrote them."""

from tests.stores.format_dumps import DUMPS
from vmplan import VM, Application, Gang, Group, Host, Queue, TaskGroup

TEXT, RULED_TEXT = DUMPS["format_1"], DUMPS["format_1_ruled"]

HOSTS = [
    Host(
        name,
        {"cpu": 4},
        labels={"rack": name},
        overcommit={"cpu": 2},
        occupied={"cpu": 0.5},
        images=["os"],
    )
    for name in ("h1", "h2", "h3")
]
PINNED = VM(
    "pinned",
    {"cpu": 4},
    pin="h1",
    hosts=["h1", "h2"],
    requires={"rack": ["h9"]},
    requirement="MAX_CPU > 1",
    rank="- RUNNING_VMS",
    conflicts=["x.*"],
    replaces=["y.*"],
    groups=[Group.apart("g", by="rack", domain="a"), Group.together("t", hard=False)],
    soft=["requires"],
    image="os",
    movable=False,
    preemptible=False,
)
APPLICATION = Application(
    "ci",
    user="u1",
    groups=["dev"],
    queue="teams.a",
    gang=Gang(task_groups=[TaskGroup("w", 2, {"cpu": 2}, per_host=1)], timeout=600, hard=True),
)
QUEUES = [Queue("teams.a", guarantee={"cpu": 2}, maximum={"cpu": 6}, preempt=True)]
