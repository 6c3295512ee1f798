"""One of oned's pools, parsed record by record so that a bad record affects no other."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from xml.etree.ElementTree import Element

from vmplan.drivers.opennebula.model.fields import read_id
from vmplan.errors import InputError
from vmplan.formats import xml

MAX_RECORDS = 200_000

R = TypeVar("R")


class RecordPool(dict[int, R]):
    """The records that could be read, by ID."""

    def __init__(
        self, kind: str, read: Callable[[Element], R], records: Iterable[xml.Record] = ()
    ) -> None:
        """`kind` names a record in messages. `read` raises `InputError` for a bad record."""
        self.kind, self._read = kind, read
        self.unreadable: dict[int, str] = {}
        """By ID, why each bad record was set aside."""
        self.partial_xml: dict[int, Element] = {}
        """By ID, as much of each bad record's XML as could be parsed."""
        self.unidentified: list[str] = []
        """A message for each bad record whose ID could not be read either."""
        self._count = 0
        for record in records:
            self.add(record)

    def add(self, record: xml.Record) -> None:
        self._count += 1
        if self._count > MAX_RECORDS:
            raise InputError(f"it has more than the limit of {MAX_RECORDS:,} {self.kind} records")
        try:
            record_id = read_id(record.element)
        except InputError as error:
            place = f"{self.kind} record {self._count:,} of its pool"
            self.unidentified.append(f"{place} is set aside: {record.fault or error}")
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
        self.unreadable[record_id], self.partial_xml[record_id] = fault, record.element

    def fault(self, record_id: int) -> str:
        """A message that names a bad record and the cause."""
        return f"{self.kind} {record_id} is set aside: {self.unreadable[record_id]}"

    def faults(self) -> Iterator[str]:
        """A message for every record that was set aside."""
        yield from map(self.fault, self.unreadable)
        yield from self.unidentified
