"""The executor's rules said as plainly as can be, to check the real one against.

It keeps every action for ever, and works everything out afresh by scanning them all.
"""

from collections import Counter
from dataclasses import dataclass, field

LIVE = ("waiting", "ready", "applying")
UNSENT = ("waiting", "ready")
SETTLES = {"done": "done", "failed": "error", "absent": "error"}


@dataclass(eq=False)
class NaivePlan:
    id: int
    optimizes: str | None
    expires_at: float | None
    entries: list = field(default_factory=list, repr=False)

    @property
    def state(self):
        states = {entry.state for entry in self.entries}
        if states & set(LIVE):
            return "applying" if self.expires_at is None else "proposed"
        return next((s for s in ("error", "timeout", "done") if s in states), "cancelled")


@dataclass(eq=False)
class Entry:
    id: int
    action: object
    plan: NaivePlan
    after: list = field(repr=False)
    state: str = "waiting"
    sends: int = 0
    deadline: float | None = None
    ready_at: float | None = None
    keeps: bool = False

    @property
    def hosts(self):
        return {self.action.host, self.action.source} - {None}


class NaiveExecutor:
    def __init__(self, limits):
        self.limits = limits
        self.now = 0.0
        self.entries = {}
        self.plans = {}
        self.paused = set()
        """Clusters, and None for the whole."""
        self.offered = set()
        """The READY actions on whose hosts a slot has come free since the last pass."""

    def having(self, *states):
        return [entry for entry in self.entries.values() if entry.state in states]

    def submit(self, actions, follows, optimizes):
        """The ID of each action, or None if it is refused. `follows` holds earlier positions."""
        open_plans = (p for p in self.plans.values() if p.state in ("applying", "proposed"))
        plan = next((p for p in open_plans if p.optimizes == optimizes), None)
        if plan and optimizes:
            if plan.state == "applying":
                return [None] * len(actions)
            self.cancel(*plan.entries)
            plan = None
        busy = {entry.action.vm for entry in self.having(*LIVE, "timeout")}
        taken = []
        for action, positions in zip(actions, follows, strict=True):
            after = [taken[i] for i in range(len(taken)) if actions[i].vm == action.vm]
            after += [taken[i] for i in positions]
            after += [self.entries[i] for i in action.after if isinstance(i, int)]
            if action.vm in busy or not all(e and e.state in (*LIVE, "done") for e in after):
                taken.append(None)
                continue
            plan = plan or self._begin(optimizes)
            entry = Entry(len(self.entries) + 1, action, plan, after)
            self.entries[entry.id] = entry
            plan.entries.append(entry)
            taken.append(entry)
        self._propagate()
        return [entry and entry.id for entry in taken]

    def report(self, entry, outcome):
        if not entry.sends or entry.state not in ("ready", "applying", "timeout"):
            return
        if outcome in SETTLES:
            self._move(entry, SETTLES[outcome])
        elif outcome == "running" and entry.state == "applying":
            entry.deadline = self._deadline(entry)
        self._propagate()

    def probed(self, entry, sends, outcome):
        absent = outcome == "absent" and sends == entry.sends
        if outcome in ("done", "failed") or (absent and entry.state == "timeout"):
            self.report(entry, outcome)
        elif absent and entry.state == "applying":
            self._move(entry, "ready")

    def cancel(self, *entries):
        for entry in entries:
            if entry.state in UNSENT:
                self._move(entry, "cancelled")
        self._propagate()

    def approve(self, plan):
        self._expire_plans()
        if plan.state == "proposed":
            plan.expires_at = None
        self._propagate()

    def pause(self, cluster):
        self.paused.add(cluster)
        for entry in self.entries.values():
            entry.keeps &= entry.action.cluster != cluster

    def resume(self, cluster):
        self.paused -= {cluster} if cluster else set(self.paused)

    def tick(self):
        for entry in self.having("applying"):
            if entry.deadline <= self.now:
                self._move(entry, "timeout")
        self._propagate()
        self._expire_plans()

    def dispatch(self):
        """Send the best action that has slots, until none has. Keepers go first."""
        sent = []
        while True:
            ready = self.having("ready")
            ready.sort(key=lambda e: (not e.keeps, 0 if e.keeps else -e.action.priority, e.id))
            entry = next(filter(self.sendable, ready), None)
            if entry is None:
                return sent
            self._move(entry, "applying")
            entry.sends += 1
            entry.deadline = self._deadline(entry)
            sent.append(entry.id)

    def sendable(self, entry):
        return not self.paused & {None, entry.action.cluster} and self._has_room(
            entry, self.slots(entry)
        )

    def may_keep(self, entry):
        """Rule 10: a blocked migration, past its patience, with none older on either host."""
        return (
            entry.action.source is not None
            and not self.paused & {None, entry.action.cluster}
            and self.now - entry.ready_at >= self.limits.patience
            and not self._has_room(entry, self._host_slots(entry))
            and not any(o.keeps or o.ready_at < entry.ready_at for o in self._rivals(entry))
        )

    def must_keep(self, entry):
        """It may, a slot of its hosts has come free, and no rival is of the same age."""
        tied = any(other.ready_at == entry.ready_at for other in self._rivals(entry))
        return self.may_keep(entry) and entry in self.offered and not tied

    def slots(self, entry):
        """What an action counts against, each with its cap."""
        cluster = entry.action.cluster
        cap = self.limits.clusters.get(cluster, self.limits.per_cluster)
        return {("cluster", cluster): cap, **self._host_slots(entry)}

    def _host_slots(self, entry):
        limits, action = self.limits, entry.action
        slots = {("host", host): limits.hosts.get(host, limits.per_host) for host in entry.hosts}
        if action.source is not None:
            slots["in", action.host] = limits.migrations_in
            slots["out", action.source] = limits.migrations_out
        return slots

    def _has_room(self, entry, slots):
        used = Counter()
        for other in self.entries.values():
            if other.state == "applying":
                used.update(list(self.slots(other)))
            elif other.keeps and other is not entry:
                used.update(list(self._host_slots(other)))
        return all(cap is None or used[slot] < cap for slot, cap in slots.items())

    def _rivals(self, entry):
        migrations = (other for other in self.having("ready") if other.action.source)
        return [other for other in migrations if other is not entry and other.hosts & entry.hosts]

    def _begin(self, optimizes):
        manual = optimizes in self.limits.manual
        expires_at = self.now + self.limits.approval_timeout if manual else None
        plan = NaivePlan(len(self.plans) + 1, optimizes, expires_at)
        self.plans[plan.id] = plan
        return plan

    def _deadline(self, entry):
        return self.now + self.limits.timeouts.get(entry.action.operation, self.limits.timeout)

    def _expire_plans(self):
        for plan in self.plans.values():
            if plan.state == "proposed" and plan.expires_at <= self.now:
                self.cancel(*plan.entries)

    def _move(self, entry, state):
        if entry.state == "applying":
            self.offered |= {other for other in self.having("ready") if other.hosts & entry.hosts}
        entry.state, entry.keeps, entry.ready_at = state, False, self.now

    def _propagate(self):
        # An action follows only earlier ones, so one pass in the order of IDs is enough.
        for entry in self.having("waiting"):
            states = {earlier.state for earlier in entry.after}
            if states - {*LIVE, "done"}:
                self._move(entry, "cancelled")
            elif states <= {"done"} and entry.plan.expires_at is None:
                self._move(entry, "ready")
