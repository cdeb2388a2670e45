"""One scrape's worth of Prometheus samples, made afresh so that a series ends when its subject does.

A large cluster has a million. As the client library's objects they would take more memory than all else, and more time
than a scrape is given. So they are added in columns, which several series share, and become text only as they are sent.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, NewType

from prometheus_client.utils import floatToGoString

Column = NewType("Column", list[str])  # a label of several samples, escaped
Values = NewType("Values", list[str])  # the ends of their lines; empty for a sample that is left out
Columns = Mapping[str, Column | str]  # by label; a string is the same for every sample

_as_in_go: Callable[[float], str] = floatToGoString
_ESCAPED = {"\\": r"\\", "\n": r"\n", '"': r"\""}
_ESCAPES = str.maketrans(_ESCAPED)


def column(texts: Iterable[str]) -> Column:
    listed = list(texts)
    joined = "".join(listed)
    return Column([text.translate(_ESCAPES) for text in listed] if any(map(joined.__contains__, _ESCAPED)) else listed)


def transposed(rows: Sequence[Mapping[str, str]]) -> Columns:
    """The columns of one or more samples that have the same labels."""
    return {key: column([row[key] for row in rows]) for key in rows[0]}


def values(numbers: Iterable[float | None]) -> Values:
    return Values(list(map(_number, numbers)))


class _Family(NamedTuple):
    text: bytearray
    tables: list[tuple[Columns, Values]]


class Exposition:
    """A name that ends in `_total` is a counter, any other a gauge."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}

    def add(self, name: str, meaning: str, labels: Mapping[str, str], value: float | None) -> None:
        """Add a sample, unless its value is None."""
        if value is not None:
            self._family(name, meaning).text.extend(_lines(name, labels, values([value])))

    def add_all(self, name: str, meaning: str, labels: Columns, samples: Values) -> None:
        """Add a sample for each row of the columns."""
        if any(samples):
            self._family(name, meaning).tables.append((labels, samples))

    def parts(self) -> Iterator[bytes]:
        for name, family in self._families.items():
            yield bytes(family.text)
            for labels, samples in family.tables:
                yield _lines(name, labels, samples)

    def _family(self, name: str, meaning: str) -> _Family:
        if name not in self._families:
            kind = "counter" if name.endswith("_total") else "gauge"
            self._families[name] = _Family(bytearray(f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n".encode()), [])
        return self._families[name]


def _lines(name: str, labels: Columns, samples: Values) -> bytes:
    """Write the samples by joining the columns with the text between them, which takes no step of Python for a row."""
    between, columns = [name], list[list[str]]()
    for at, (key, label) in enumerate(sorted(labels.items())):
        between[-1] += f'{"," if at else "{"}{key}="'
        if isinstance(label, str):
            between[-1] += f'{label.translate(_ESCAPES)}"'
        else:
            columns.append(label)
            between.append('"')
    between[-1] += "} " if labels else " "
    columns.append(samples)
    if not all(samples):
        columns = [list(compress(each, samples)) for each in columns]
    row = [piece for text in between for piece in (text, "")]
    pieces = row * len(columns[-1])
    for at, each in enumerate(columns):
        pieces[2 * at + 1 :: len(row)] = each
    return "".join(pieces).encode(errors="replace")


@lru_cache(maxsize=1024)
def _number(value: float | None) -> str:
    return "" if value is None else f"{_as_in_go(value)}\n"
