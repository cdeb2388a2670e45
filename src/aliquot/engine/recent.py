"""A bounded cache of tables derived from the columns."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from aliquot.engine.columns import Columns

Key = TypeVar("Key", bound=Hashable)
Table = TypeVar("Table")


class Recent(Generic[Key, Table]):
    """Keeps the most recently used tables, and drops them all when the columns are resized."""

    def __init__(self, columns: Columns, make: Callable[[Key], Table], most: int) -> None:
        self._columns = columns
        self._layout = columns.layout
        self._make = make
        self._most = most
        self._tables: dict[Key, Table] = {}

    def __getitem__(self, key: Key) -> Table:
        if self._layout != self._columns.layout:
            self._layout = self._columns.layout
            self.clear()
        table = self._tables.pop(key, None)
        if table is None:
            table = self._make(key)
            if len(self._tables) >= self._most:
                del self._tables[next(iter(self._tables))]
        self._tables[key] = table
        return table

    def clear(self) -> None:
        self._tables.clear()
