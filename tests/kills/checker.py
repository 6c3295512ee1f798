"""Judges the journal, entry by entry: nothing acknowledged is lost, and nothing runs twice.

A call that got no answer may or may not have taken effect, so it is allowed either way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tests.faults.cloud import data_of
from tests.kills.fleet import HOSTS, OWN_OPERATION, Fleet
from tests.kills.journal import Entry
from vmplan import Outcome
from vmplan.simulation.checker import capacity_violation

_CALL_OF = {
    "poweroff": "stop",
    "resume": "start",
    "reboot": "reboot",
    "resize": "resize",
    OWN_OPERATION: "perform",
}
"""The operations that only a user's call leads to."""
_STATE_OF = {Outcome.DONE: "done", Outcome.FAILED: "error", None: "cancelled"}


class Checker:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self.finished = False
        self._fleet = Fleet()
        self._calls: dict[str, Entry] = {}
        self._open_calls: set[str] = set()
        self._unused: Counter[tuple[str, str]] = Counter()
        """By kind and subject, the calls that have led to no job yet."""
        self._acknowledged: dict[str, set[str]] = defaultdict(set)
        """The subjects of the answered calls of each kind."""
        self._maybe_released: set[str] = set()
        self._accepted: dict[int, list[tuple[Entry, Entry]]] = defaultdict(list)
        """Each action of a receipt, with its call. One action may serve several like calls."""
        self._host_calls: dict[str, Entry] = {}
        """The last `drain` or `undrain` of each host."""
        self._terminated: set[str] = set()
        self._probed: set[int] = set()
        self._events: dict[int, Entry] = {}
        self._copy: dict[str, list[object]] = {}
        """Each VM's state, host and size, from the events alone."""
        self._books: list[Entry] = []
        """The checkpoints that the events have yet to reach."""
        self._last_books: Entry = {}

    def apply(self, entry: Entry) -> None:
        self.faults += self._judge(entry)
        self._fleet.apply(entry)

    def _judge(self, entry: Entry) -> Iterator[str]:
        match entry["what"]:
            case "call":
                self._note_call(entry)
            case "answer":
                self._note_answer(entry)
            case "call fails":
                self._open_calls.discard(entry["key"])
                self.counts[f"calls that raised {entry['error'].partition('(')[0]}"] += 1
            case "job":
                name = f"#{entry['id']} {entry['operation']} {entry['vm']}"
                yield from (f"{name}: {fault}" for fault in self._check_job(entry))
            case "probe" if entry["id"] not in self._probed:
                self._probed.add(entry["id"])
                self.counts[f"actions that a probe first found {entry['outcome']}"] += 1
            case "event":
                yield from self._check_event(entry["after"], entry["event"])
            case "books":
                yield from self._check_books(entry)
            case "history":
                yield from self._check_history({each["id"]: each for each in entry["actions"]})
                yield from self._check_rest()
                self.finished = True
            case "kill":
                self._count_kill(entry)
            case "log" if entry["exception"]:
                yield f"the controller logs an exception: {entry['exception']}"

    def _count_kill(self, kill: Entry) -> None:
        self.counts["kills"] += 1
        self.counts[f"kills {kill['moment']}"] += 1
        self.counts["kills with a call unanswered"] += bool(self._open_calls)
        self.counts["kills with a job running"] += bool(self._fleet.running())
        self._open_calls.clear()

    def _note_call(self, call: Entry) -> None:
        kind, subject = call["kind"], call["subject"]
        self._calls[call["key"]] = call
        self._open_calls.add(call["key"])
        self._unused[kind, call["data"]["token"] if kind == "perform" else subject] += 1
        if kind == "release":
            self._maybe_released.add(subject)
        elif kind in ("drain", "undrain"):
            self._host_calls[subject] = call

    def _note_answer(self, answer: Entry) -> None:
        call = self._calls[answer["key"]]
        call["answered"] = True
        self._open_calls.discard(answer["key"])
        self._acknowledged[call["kind"]].add(call["subject"])
        self.counts[f"answered calls of {call['kind']}"] += 1
        for action in answer["actions"]:
            self._accepted[action["id"]].append((action, call))

    def _check_job(self, job: Entry) -> Iterator[str]:
        fleet, vm, operation = self._fleet, job["vm"], job["operation"]
        self.counts[f"jobs of {operation}"] += 1
        if job["id"] in fleet.jobs:
            yield "it takes effect twice"
        if not vm:
            return
        if job["vm_data"] != data_of(vm):
            yield f"its VM's data is {job['vm_data']}"
        if any(other["vm"] == vm for other in fleet.running()):
            yield "its VM is busy with another job"
        guest = fleet.guests.get(vm)
        if operation == "deploy":
            if vm in self._terminated or guest:
                yield "its VM is started twice"
        elif guest is None or guest.host != (job["source"] or job["host"]):
            yield f"its VM is {guest}"
        if operation == "terminate":
            self._terminated.add(vm)
            if vm not in self._maybe_released:
                yield "nobody has released its VM"
        if kind := _CALL_OF.get(operation):
            asked = kind, job["data"]["token"] if kind == "perform" else vm
            self._unused[asked] -= 1
            if self._unused[asked] < 0:
                yield "it takes effect more often than it was asked for"
        if why := self._lack_of_room(job):
            yield f"{job['host']} is over capacity: {why}"

    def _lack_of_room(self, job: Entry) -> str | None:
        fleet, host = self._fleet, job["host"]
        sizes = {vm: guest.cpu for vm, guest in fleet.guests.items() if guest.host == host}
        for each in *fleet.running(), job:
            if each["host"] == host and each["vm"]:
                sizes[each["vm"]] = max(each["cpu"], sizes.get(each["vm"], 0))
        return capacity_violation(HOSTS[host], {"cpu": sum(sizes.values())}, [])

    def _check_event(self, after: int, event: Entry) -> Iterator[str]:
        if (seq := event["seq"]) != after + 1:
            yield f"event {seq} follows event {after}"
        if seq in self._events:
            if event != self._events[seq]:
                yield f"event {seq} was {self._events[seq]}, and is now {event}"
            return
        self._events[seq] = event
        self.counts["events"] += 1
        if event["kind"] == "vm" and event["state"] == "gone":
            self._copy.pop(event["vm"], None)
        elif event["kind"] == "vm":
            self._copy[event["vm"]] = [event["state"], event["host"], event["resources"]["cpu"]]
        yield from self._compare_copy(seq)

    def _compare_copy(self, seq: int) -> Iterator[str]:
        while self._books and self._books[0]["seq"] == seq:
            shown = {vm: each["shown"] for vm, each in self._books.pop(0)["vms"].items()}
            if shown != self._copy:
                yield f"after event {seq} the events give {self._copy}, and the database {shown}"

    def _check_books(self, books: Entry) -> Iterator[str]:
        """A new owner has all that the earlier ones acknowledged."""
        vms, heard = books["vms"], self._fleet.last_event
        for vm in sorted(self._acknowledged["request"] - self._maybe_released - vms.keys()):
            yield f"acknowledged but lost: the request of {vm}"
        for vm, stored in vms.items():
            if vm in self._acknowledged["release"] and not stored["released"]:
                yield f"acknowledged but lost: the release of {vm}"
            if stored["data"] != data_of(vm):
                yield f"acknowledged but lost: the data of {vm}"
        for host, call in self._host_calls.items():
            wanted = "draining" if call["kind"] == "drain" else "active"
            if call.get("answered") and books["hosts"][host] != wanted:
                yield f"acknowledged but lost: {call['kind']} {host}"
        if books["seq"] < heard:
            yield f"event {heard} was read, but the database ends at event {books['seq']}"
        self._books.append(books)
        self._last_books = books
        yield from self._compare_copy(heard)

    def _check_history(self, history: dict[int, Entry]) -> Iterator[str]:
        """Every action has ended as its job did, and has told so in one event."""
        fleet = self._fleet
        ends = Counter(
            (event["action"]["id"], event["state"])
            for event in self._events.values()
            if event["kind"] == "action" and event["state"] in _STATE_OF.values()
        )
        for key in sorted({*fleet.jobs, *self._accepted} - history.keys()):
            yield f"acknowledged but lost: #{key} is not in the history"
        for key, action in history.items():
            if action["state"] != _STATE_OF[outcome := fleet.outcomes.get(key)]:
                yield f"the history has {action}, but its job's outcome is {outcome}"
            if (count := ends[key, action["state"]]) != 1:
                yield f"{count} events tell of the end of {action}"
            for accepted, call in self._accepted.get(key, ()):
                yield from self._check_accepted(accepted, call, history)

    def _check_accepted(
        self, accepted: Entry, call: Entry, history: dict[int, Entry]
    ) -> Iterator[str]:
        action = history[accepted["id"]]
        job = self._fleet.jobs.get(action["id"])
        if not accepted.items() <= (job or action).items():
            yield f"the receipt had {accepted}, which became {job or action}"
        if job is None:
            if not self._may_be_cancelled(action, history):
                yield f"acknowledged but lost: {action}"
        elif _CALL_OF.get(job["operation"]) == call["kind"]:
            for part in call.keys() & {"cpu", "data"}:
                if job[part] != call[part]:
                    yield f"#{job['id']} was asked with {call[part]}, and got {job[part]}"

    def _may_be_cancelled(self, action: Entry, history: dict[int, Entry]) -> bool:
        """Whether its VM was released, an earlier action of it did not succeed, or it is a move.

        A drain of its target calls off a move. A deploy, which is in the receipt of a `start` of a
        VM that is starting anyway, may be replaced by one on another host.
        """
        vm = action["vm"]
        earlier = (each for key, each in history.items() if key < action["id"] and each["vm"] == vm)
        later = (each for key, each in history.items() if key > action["id"] and each["vm"] == vm)
        return (
            vm in self._maybe_released
            or (action["operation"] == "deploy" and any(e["operation"] == "deploy" for e in later))
            or (action["operation"] == "migrate" and bool(self._host_calls))
            or (bool(vm) and any(each["state"] != "done" for each in earlier))
        )

    def _check_rest(self) -> Iterator[str]:
        """In the end the database equals the fleet, and every event has been read."""
        fleet, books = self._fleet, self._last_books
        real = {vm: [guest.state, guest.host, guest.cpu] for vm, guest in fleet.guests.items()}
        if real != (shown := {vm: each["shown"] for vm, each in books["vms"].items()}):
            yield f"the fleet has {real}, but the database has {shown}"
        for vm in sorted(self._acknowledged["release"] & real.keys()):
            yield f"{vm} is released, but is still there"
        if self._books:
            yield f"the events end at {fleet.last_event}, before event {self._books[0]['seq']}"
