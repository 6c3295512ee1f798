"""One row of a CSV file, and how its cells are read as numbers and dates."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

import attrs

from vmplan import values
from vmplan.errors import InputError
from vmplan.formats import numerals

_DATE = re.compile(r"\d+([-/.])\d\d?\1\d+(?:[ T]|$)|\d.* [^\W\d]{3}|.*\d:\d\d")


@attrs.frozen
class CsvRow:
    line: int
    cells: Mapping[str, str]
    """The stripped cells, by the column names that the caller asked for."""
    delimiter: str
    decimal: str | None

    def readings(self, text: str) -> dict[str, float]:
        # Where commas separate the cells, a point is a decimal point.
        return numerals.readings(text, self.decimal, point=self.delimiter == ",")

    def read_number(self, text: str) -> float:
        """A number as this row's file writes them."""
        readings = self.readings(text)
        if not readings:
            hint = f" with decimal = {self.decimal!r}" if self.decimal else ""
            raise InputError(f"{values.shown(text)} is not a plain number{hint}")
        if len(set(readings.values())) > 1:
            raise InputError(
                f"{text!r} is ambiguous; write it plainly, or beside csv in a TOML entry, set "
                + " or ".join(f'decimal = "{mark}" for {n:g}' for mark, n in readings.items())
            )
        return readings.popitem()[1]

    def timestamp(self, column: str) -> float | None:
        """An ISO 8601 cell as a Unix timestamp, in UTC by default. None if it is not a date."""
        text = self.cells[column]
        if not _DATE.match(text[: numerals.LONGEST]):
            return None
        try:
            moment = datetime.fromisoformat(text.replace("/", "-").removesuffix("UTC").strip())
        except ValueError:
            why = f"write {values.shown(text)} with its year first, as 2025-01-31 09:30:00"
            raise InputError(why) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
