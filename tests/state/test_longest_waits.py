"""The status finds the longest waits without looking at each, and misses none."""

import random

from vmplan import VM, Action, Host, Plan, Window
from vmplan.state.commands.hosts import AddHosts
from vmplan.state.commands.plans import Submit
from vmplan.state.commands.vms import Adopt, Request
from vmplan.state.queries.longest_waits import longest_waits
from vmplan.state.state import Settings, State


def test_they_are_the_oldest_in_whatever_order_their_actions_came():
    for seed in range(20):
        rng, state, began = random.Random(seed), State(Settings(window=Window())), {}
        AddHosts([Host("h", {"cpu": 100})]).run(state, 0)
        names = [f"v{i}" for i in range(40)]
        for name, time in zip(names, rng.sample(range(100), 40), strict=True):
            Request([VM(name, {"cpu": 1})]).run(state, time)
            began[name] = time
        for time, name in enumerate(rng.sample(names, 30), 100):
            Submit(Plan([Action.deploy(name, host="h")])).run(state, time)
        for name, time in ("early", 0.5), ("late", 200):
            Adopt("h", (), [VM(name, {"cpu": 1})]).run(state, 0)
            Submit(Plan([Action.poweroff(name, host="h")])).run(state, time)
            began[name] = time
        found = longest_waits(state, 300, state.snapshot(), 5)
        assert [(wait.since, wait.vm) for wait in found] == sorted(
            (time, name) for name, time in began.items()
        )[:5]
