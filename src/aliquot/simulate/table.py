"""Reads a CSV file by column name, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from aliquot.manifests.text import label, read_text
from aliquot.manifests.values import decimal
from aliquot.model.errors import InputError

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 20
_SEPARATORS = (",", ";", "\t", "|")
# 64000.0 and 6.4E+04 are whole numbers. 64.000 and 64,000 are refused: what they mean depends on the locale.
_GROUPED_OR_NOT = re.compile(r"[0-9]{1,3}[.,][0-9]{3}")


@dataclass(frozen=True, slots=True)
class Row:
    place: str
    cells: dict[str, str]

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def name(self, column: str) -> str:
        if not self.text(column):
            raise self.error(f"{column} is empty")
        return self.text(column)

    def number(self, column: str, most: int = 10**12) -> int:
        text = self.text(column)
        number = _number(text)
        if number is None:
            raise self.error(f"{column} must be a whole number in plain digits, not {text[:40]!r}")
        if number > most:
            raise self.error(f"{column} is {text}, above the limit of {most}")
        return number

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


@lru_cache(maxsize=4096)
def _number(text: str) -> int | None:
    number = None if _GROUPED_OR_NOT.fullmatch(text) else decimal(text.replace(",", "."))
    return int(number) if number is not None and number >= 0 and number.denominator == 1 else None


def read_rows(path: str, needed: Sequence[str]) -> Iterator[Row]:
    source = label(path)
    lines = io.StringIO(read_text(path), newline=None).readlines()
    if len(lines) > MAX_ROWS:
        raise InputError(f"{source}: more than the limit of {MAX_ROWS} rows")
    start, separator, header = _find_header(source, lines, needed)
    reader = csv.reader(islice(lines, start + 1, None), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if not any(cells) or cells[0].startswith("#"):
                continue
            row = Row(f"{source}: line {start + 1 + reader.line_num}", dict(zip(header, cells, strict=False)))
            if any(cells[len(header) :]) or not row.cells.keys() >= set(needed):
                raise row.error(f"{len(cells)} values under a header of {len(header)} columns")
            if re.fullmatch(r"(grand )?(total|sum)s?:?", row.text(needed[0]), re.IGNORECASE):
                raise row.error("this looks like a row of totals; remove it")
            yield row
    except csv.Error as error:
        raise InputError(f"{source}: line {start + 1 + reader.line_num}: {error}") from None


def _find_header(source: str, lines: list[str], needed: Sequence[str]) -> tuple[int, str, list[str]]:
    """The early line, and the separator, that give the most of the needed columns."""
    if not any(line.strip() for line in lines[:_HEADER_WITHIN]):
        raise InputError(f"{source}: no header row; it needs the columns {', '.join(needed)}")
    readings = [
        (
            at,
            separator,
            [re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower()) for cell in line.split(separator)],
        )
        for at, line in enumerate(lines[:_HEADER_WITHIN])
        for separator in _SEPARATORS
    ]
    start, separator, header = max(readings, key=lambda reading: len(set(needed) & set(reading[2])))
    if missing := [column for column in needed if column not in header]:
        raise InputError(f"{source}: line {start + 1}: no column {', '.join(missing)}; it needs {', '.join(needed)}")
    if twice := [column for column in needed if header.count(column) > 1]:
        raise InputError(f"{source}: line {start + 1}: the column {twice[0]} appears twice")
    return start, separator, header
