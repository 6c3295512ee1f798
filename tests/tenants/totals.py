"""Every total, worked out from the VMs and the placeholders with arithmetic of the tests' own."""

from collections import Counter, defaultdict


def milli(resources):
    return Counter({name: round(amount * 1000) for name, amount in resources.items()})


def add(sums, size):
    for name, amount in size.items():
        sums[name] += amount


def pruned(sums):
    return {
        key: {name: amount for name, amount in amounts.items() if amount}
        for key, amounts in sums.items()
        if any(amounts.values())
    }


def path(queue):
    parts = queue.split(".")
    return [*(".".join(parts[:n]) for n in range(len(parts), 0, -1)), "root"]


def account_keys(app):
    """The keys of the accounts that an application is counted in."""
    application = app.application
    keys = [("application", application.id, "root")]
    for queue in path(application.queue):
        keys += [("queue", queue, "root"), ("user", application.user, queue)]
        if app.group is not None:
            keys.append(("group", app.group, queue))
    return keys


def size_of(app, placeholder):
    if placeholder.grown:
        return Counter(dict(placeholder.grown))
    gang = app.application.gang
    named = [group for group in gang.task_groups if group.name == placeholder.task_group]
    return milli((named[0] if named else gang).resources)


def totals(state, homes, new_sizes):
    """Amounts by (account or host, kind).

    `homes` says where VMs really are, and `new_sizes` what each resize asks for.
    """
    sums = defaultdict(lambda: defaultdict(int))
    vms, applications = state.inventory.vms, state.tenants.applications
    targets, growth = {}, {}
    for action in (record.action for record in state.ledger.records.values()):
        if action.operation in ("deploy", "migrate"):
            targets[action.vm] = action.host
            add(sums[action.host, "claimed"], milli(vms[action.vm].vm.resources))
        elif action.operation == "resize":
            growth[action.vm] = milli(new_sizes[action.id]) - milli(vms[action.vm].vm.resources)
            add(sums[action.host, "claimed"], growth[action.vm])
    for name, record in vms.items():
        size = milli(record.vm.resources)
        if name in homes:
            add(sums[homes[name], "allocated"], size)
            kinds = "allocated", "assumed"
        elif name in targets:
            kinds = ["assumed"]
        else:
            kinds = [] if record.state == "parked" else ["pending"]
        if record.vm.application:
            for key in account_keys(applications[record.vm.application]):
                for kind in kinds:
                    add(sums[key, kind], size)
                add(sums[key, "assumed"], growth.get(name, {}))
    for app in applications.values():
        for placeholder in app.placeholders.values():
            whole = rest = size_of(app, placeholder)
            if (taker := placeholder.taker) is not None:
                assert taker in targets.keys() - homes.keys()
                rest = whole - milli(vms[taker].vm.resources)
            if (host := placeholder.host) is not None:
                add(sums[host, "claimed"], rest if targets.get(taker) == host else whole)
            if host or not taker:
                for key in account_keys(app):
                    add(sums[key, "assumed" if host else "pending"], rest)
        if app.tracked:
            for key in account_keys(app):
                sums[key, "running"]["applications"] += 1
    return pruned(sums)


def kept(state):
    """The accounts, in the same form."""
    found = {}
    for host, book in state.inventory.hosts.items():
        found[host, "allocated"], found[host, "claimed"] = book.allocated, book.claimed
    for key, account in state.tenants.accounts.open.items():
        found |= {(key, k): getattr(account, k) for k in ("pending", "assumed", "allocated")}
        found[key, "running"] = {"applications": account.running}
    return pruned(found)


def limits(key, queues, quotas):
    """An account's limits: its maximum of resources, and how many applications may run."""
    kind, name, within = key
    found = [(q.maximum, q.applications) for q in queues if (kind, name) == ("queue", q.name)]
    for wanted in {"user": [name, "*"], "group": [name]}.get(kind, []):
        fitting = [q for q in quotas if q.queue == within and getattr(q, kind) == wanted]
        found += [(quota.resources, quota.applications) for quota in fitting]
    resources, applications = found[0] if found else ({}, 0)
    return milli(resources), applications
