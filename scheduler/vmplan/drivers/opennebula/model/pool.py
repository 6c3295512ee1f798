"""One of oned's pools, read record by record. A bad record is set aside, and spoils no other."""

from collections.abc import Callable, Iterator
from typing import TypeVar
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.model.fields import read_id
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_RECORDS = 200_000

R = TypeVar("R")


class Pool(dict[int, R]):
    """The records that could be read, by ID."""

    def __init__(self, kind: str, read: Callable[[Element], R]) -> None:
        """`kind` is what a message calls a record. `read` raises `InputError` for a bad one."""
        self.kind, self._read = kind, read
        self.unreadable: dict[int, str] = {}
        """Why each record was set aside."""
        self.remains: dict[int, Element] = {}
        """As much of each of those as could be parsed."""
        self.nameless: list[str] = []
        """A message for each record that was set aside without even an ID."""
        self._count = 0

    def add(self, record: xml.Record) -> None:
        self._count += 1
        if self._count > MAX_RECORDS:
            raise InputError(f"it has more than the limit of {MAX_RECORDS:,} {self.kind} records")
        try:
            record_id = read_id(record.element)
        except InputError as error:
            place = f"{self.kind} record {self._count:,} of its pool"
            self.nameless.append(f"{place} is set aside: {record.fault or error}")
            return
        fault = record.fault
        if record_id in self or record_id in self.unreadable:
            fault = "two records have its ID"
        if not fault:
            try:
                self[record_id] = self._read(record.element)
                return
            except InputError as error:
                fault = str(error)
        self.pop(record_id, None)
        self.unreadable[record_id], self.remains[record_id] = fault, record.element

    def fault(self, record_id: int) -> str:
        """Names a record that was set aside, and the cause."""
        return f"{self.kind} {record_id} is set aside: {self.unreadable[record_id]}"

    def faults(self) -> Iterator[str]:
        """A message for every record that was set aside."""
        yield from map(self.fault, self.unreadable)
        yield from self.nameless


def read_pool(source: xml.Source, root: str, kind: str, read: Callable[[Element], R]) -> Pool[R]:
    """A document that is one pool. Raises `InputError` only for a fault outside its records."""
    pool = Pool(kind, read)
    for record in xml.records(source, root):
        pool.add(record)
    return pool


def read_record(source: xml.Source, root: str) -> Element:
    """A document that is one record. Raises `InputError` if it cannot be parsed."""
    (record,) = xml.records(source, root, depth=0)
    if record.fault:
        raise InputError(record.fault)
    return record.element
