"""Under `pack`, the host and the cell or device where a VM strands the least room for later ones.

Later VMs are taken to be like the *mix*: those that have cells or devices now, or wait for them.
A host's *worth* is how much of a bank's free room the mix could use. It is the mean of three views:

- the slots that one more VM could use. This is the measure of fragmentation gradient descent
  (Weng and others, USENIX ATC 2023);
- what VMs of one kind would fill, which sees the remainders that they leave;
- what VMs of the mean size would fill, which sees devices that run out of cpu or memory.

The first two are averaged over the kinds. A VM goes where the worth falls least.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from vmplan.cluster.columns import Columns, Floats, Ints, Mask, preferring
from vmplan.cluster.hardware import CELLS
from vmplan.cluster.parts import Need
from vmplan.cluster.record import VMRecord
from vmplan.cluster.resources import SCALE, Shape
from vmplan.planners.banks import asks_of, copies_in, hosts_with, parts_in, room_of, sizes_of
from vmplan.planners.snapshot import Snapshot

_MAX_KINDS = 64
_MAX_CACHED_KINDS = 256
_AMOUNTS_AT_ONCE = 2048
"""States are weighed in chunks of about so many amounts, which bounds the memory."""

_Mix = Sequence[tuple[Need, int]]
"""The commonest kinds, each with a weight."""


class Fragmentation:
    def __init__(self, snapshot: Snapshot) -> None:
        self._hosts = hosts = snapshot.hosts
        counts = _demand(snapshot)
        self.mixes: dict[str, _Mix] = {}
        """By the key of each bank that some VM asks for."""
        for key in *hosts.parts.devices, CELLS:
            asking = [(need, count) for need, count in counts.items() if _asks_for(key, need)]
            # As powers of two, the weights seldom change, and so the cached losses stay valid.
            mix = [(need, 1 << count.bit_length()) for need, count in asking]
            if mix and hosts_with(hosts, key).any():
                self.mixes[key] = sorted(mix, key=lambda each: -each[1])[:_MAX_KINDS]
        self.devices = [key for key in self.mixes if key != CELLS]

    def sparing_devices(self, record: VMRecord, mask: Mask) -> Mask:
        """The hosts of `mask` where a VM strands the least of the devices, empty ones included."""
        return self._least(self.devices, record, mask)

    def least(self, record: VMRecord, mask: Mask) -> Mask:
        """The hosts of `mask` where a VM strands the least. No host is opened to spare cells."""
        mask = preferring(self.sparing_devices(record, mask), self._hosts.vms > 0)
        return self._least([CELLS], record, mask) if CELLS in self.mixes else mask

    def parts(self, record: VMRecord, row: int) -> Shape:
        """The cells and devices to give a VM on a host."""
        slots, only = {}, np.arange(len(self._hosts.ids)) == row
        for key in self.mixes:
            if _asks_for(key, record.need):
                with self._model(key) as model:
                    if (slot := model.losses(self._hosts, record.need, only).slots.item(row)) >= 0:
                        slots[key] = (slot,)
        return parts_in(self._hosts, row, record, slots)

    def worth_of_cells(self) -> Floats:
        """The worth of each host's cells, in thousandths of a cell."""
        with self._model(CELLS) as model:
            return model.worth(self._hosts)

    def _least(self, keys: Sequence[str], record: VMRecord, mask: Mask) -> Mask:
        loss = np.zeros(len(mask))
        for key in keys:
            with self._model(key) as model:
                loss += model.losses(self._hosts, record.need, mask).amounts
        return np.asarray(mask & (loss == loss[mask].min()))

    @contextlib.contextmanager
    def _model(self, key: str) -> Iterator["_BankModel"]:
        """A bank's model, cached across cycles. It is taken out while in use, for thread safety."""
        cache: dict[str, _BankModel] = self._hosts.memo("bank models", dict)
        model = cache.pop(key, None)
        if model is None or model.mix != self.mixes[key]:
            model = _BankModel(self._hosts, key, self.mixes[key])
        yield model
        cache[key] = model


def _demand(snapshot: Snapshot) -> Counter[Need]:
    """The kinds that hold cells or devices, and those that wait for some and could get them."""
    hosts, counts = snapshot.hosts, Counter(snapshot.allocated_needs)
    waiting = [record for record in snapshot.work.waiting if not record.parts]
    examples = {record.need: record for record in waiting if hosts.binds(record)}
    asking = Counter(record.need for record in waiting if record.need in examples)
    for need, count in asking.most_common(_MAX_KINDS):
        if need in counts or hosts.takes(examples[need], hosts.usable).any():
            counts[need] += count
    return counts


def _asks_for(key: str, need: Need) -> bool:
    return bool(need[1]) if key == CELLS else key in dict(need[0])


class _Losses:
    """What one more VM of a kind costs on each host."""

    def __init__(self, hosts: int) -> None:
        self.amounts = np.zeros(hosts)
        self.slots = np.full(hosts, -1, dtype=np.int8)
        """The best slot on each host, for a VM that takes only one. Otherwise -1."""
        self.versions = np.full(hosts, -1)
        """The version of each host's state from which its entries were computed."""


class _BankModel:
    """The worth of hosts' room in one bank, to one mix.

    A host's *state* is a column of its free sums, followed by its slots' room. Sizes and weights
    are whole numbers, so that no result depends on what else was worked out with it.
    """

    def __init__(self, hosts: Columns, key: str, mix: _Mix) -> None:
        self.mix, self._key, needs = mix, key, [need for need, _ in mix]
        self._has_bank = hosts_with(hosts, key)
        asked = {name for shape, _ in needs for name, _ in shape}
        self._names = sorted(asked & hosts.free.keys())
        self._in_slots = [key]
        if key == CELLS:
            self._in_slots = [name for name in hosts.parts.in_cells if name in hosts.free]
        self._sizes = sizes_of(self._names, needs)
        spans, pieces = asks_of(key, self._in_slots, needs)
        self._spans = spans[:, None]
        self._pieces, positions = np.unique(pieces, axis=0, return_inverse=True)
        self._piece_of = positions.reshape(-1)
        slot = self._mean_slot(hosts)
        self._piece_worth = np.ceil((self._pieces / slot).mean(axis=1) * SCALE)
        self._kind_worth = self._piece_worth[self._piece_of, None] * self._spans
        self._weights = np.array([weight for _, weight in mix], dtype=np.float64)
        if key == CELLS:  # Small VMs fit nearly any cell. It is the large that go without.
            self._weights *= self._kind_worth[:, 0]
        self._mean_size = np.average(self._sizes, axis=0, weights=self._weights)[None]
        self._mean_worth = np.average(self._kind_worth[:, 0], weights=self._weights)
        self._states = self._read(hosts)
        self._versions = np.zeros(len(hosts.ids), dtype=np.int64)
        self._losses: dict[Need, _Losses] = {}

    def worth(self, hosts: Columns) -> Floats:
        states, positions = _distinct(self._read(hosts))
        worth = np.concatenate([self._worth(some) for some in _in_chunks(states)])
        return np.asarray(worth[positions] * self._has_bank)

    def losses(self, hosts: Columns, need: Need, mask: Mask) -> _Losses:
        """A kind's losses, up to date for the hosts of `mask`."""
        states = self._read(hosts)
        self._versions += (states != self._states).any(axis=0)
        self._states = states
        if (losses := self._losses.get(need)) is None:
            if len(self._losses) == _MAX_CACHED_KINDS:
                del self._losses[next(iter(self._losses))]
            losses = self._losses[need] = _Losses(len(mask))
        stale = np.flatnonzero(mask & self._has_bank & (losses.versions != self._versions))
        if stale.size:
            distinct, positions = _distinct(states[:, stale])
            amounts, slots = np.hstack([self._loss(some, need) for some in _in_chunks(distinct)])
            losses.amounts[stale], losses.slots[stale] = amounts[positions], slots[positions]
            losses.versions[stale] = self._versions[stale]
        return losses

    def _mean_slot(self, hosts: Columns) -> Floats:
        if self._key != CELLS:
            return np.full(1, float(SCALE))
        totals = [hosts.capacity[name][self._has_bank].sum() for name in self._in_slots]
        return np.asarray(np.maximum(totals, 1) / hosts.parts.cells.sum())

    def _read(self, hosts: Columns) -> Floats:
        sums = np.maximum([hosts.free[name] for name in self._names], 0)
        room = room_of(hosts, self._key, self._in_slots)
        return np.vstack((sums, room.reshape(-1, len(hosts.ids))))

    def _split(self, states: Floats) -> tuple[Floats, Floats]:
        count = len(self._names)
        return states[:count], states[count:].reshape(len(self._in_slots), -1, states.shape[1])

    def _loss(self, states: Floats, need: Need) -> Floats:
        """For each state, the least loss and the slot that gives it."""
        (span,), pieces = asks_of(self._key, self._in_slots, [need])
        room, count = self._split(states)[1], states.shape[1]
        copies = copies_in(room, pieces)[0]
        # By slot and state, whether to try it. A VM that takes several slots gets the emptiest.
        tried = np.zeros(copies.shape, dtype=np.bool_)
        if span == 1:
            same = (room[:, :, None] == room[:, None]).all(axis=0)
            tried = (copies >= 1) & (same.argmax(axis=1) == np.arange(len(copies))[:, None])
        tried[copies.argmax(axis=0), np.arange(count)] |= ~tried.any(axis=0)
        slots, columns = np.nonzero(tried)
        if span == 1:
            taken = np.arange(len(copies))[:, None] == slots
        else:
            taken = (-copies[:, columns]).argsort(axis=0, kind="stable").argsort(axis=0) < span
        after = states[:, columns]
        after[: len(self._names)] -= sizes_of(self._names, [need]).T
        after[len(self._names) :] -= (pieces.T[:, :, None] * taken).reshape(-1, len(columns))
        worth = self._worth(np.hstack((states, np.maximum(after, 0))))
        losses = np.full(copies.shape, np.inf)
        losses[slots, columns] = worth[columns] - worth[count:]
        least = losses.min(axis=0)
        fullest = np.where(losses == least, copies, np.inf).argmin(axis=0)
        return np.array([least.round(), fullest if span == 1 else np.full(count, -1)])

    def _worth(self, states: Floats) -> Floats:
        sums, room = self._split(states)
        in_slot = np.floor(copies_in(room, self._pieces))  # By piece, slot and state.
        roomy = in_slot > 0
        # No view counts more than the kind that fits best would use. Otherwise the VM that fills
        # a slot or a host would seem to cause the remainder, and would be sent to an empty one.
        usable = (in_slot * self._piece_worth[:, None, None]).max(axis=0)
        in_sums = np.floor(copies_in(sums, self._sizes))  # By kind and state.
        most = (in_sums * self._kind_worth).max(axis=0)
        pieces, spans = self._piece_of, self._spans
        total = in_slot.sum(axis=1)[pieces]
        copies = np.minimum(in_sums, np.floor(total / spans))
        np.minimum(copies, total - in_slot.max(axis=1)[pieces] * (spans > 1), out=copies)
        copies *= roomy.sum(axis=1)[pieces] >= spans
        by_one = np.minimum((roomy * usable).sum(axis=1)[pieces], most) * (copies > 0)
        by_kinds = np.einsum("k,ks->s", self._weights, by_one + copies * self._kind_worth)
        by_mean = copies_in(sums, self._mean_size)[0] * self._mean_worth
        by_mean = np.minimum(by_mean, np.minimum(usable.sum(axis=0), most))
        return np.asarray((by_kinds / self._weights.sum() + by_mean) / 3)


def _distinct(states: Floats) -> tuple[Floats, Ints]:
    """The different columns, and the position of each column among them."""
    whole = np.dtype((np.void, states.itemsize * len(states)))
    keys = np.ascontiguousarray(states.T).view(whole).reshape(-1)
    _, first, positions = np.unique(keys, return_index=True, return_inverse=True)
    return states[:, first], positions


def _in_chunks(states: Floats) -> Iterator[Floats]:
    count = max(_AMOUNTS_AT_ONCE // len(states), 1)
    for start in range(0, states.shape[1], count):
        yield states[:, start : start + count]
