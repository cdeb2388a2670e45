"""Reads a CSV file by column name, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from aliquot.manifests.text import label, read_text
from aliquot.model.errors import InputError

MAX_ROWS = 2_000_000
_HEADER_WITHIN = 20
_SEPARATORS = (",", ";", "\t", "|")
# 64000.0 is a whole number. 64.000 and 64,000 are refused: which side of 100 they fall depends on the locale.
_WHOLE = re.compile(r"\+?([0-9]{1,15})(?:[.,](?:0{1,2}|0{4,}))?")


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
        match = _WHOLE.fullmatch(self.text(column))
        if match is None:
            raise self.error(f"{column} must be a whole number in plain digits, not {self.text(column)[:40]!r}")
        if int(match[1]) > most:
            raise self.error(f"{column} is {match[1]}, above the limit of {most}")
        return int(match[1])

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")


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
            if any(cells[len(header) :]):
                raise row.error(f"{len(cells)} values under a header of {len(header)} columns")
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
