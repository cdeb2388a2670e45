"""Holds the capacity of every node and card, and what is free of it, in NumPy arrays with one row per node.

Every write stamps its row with a new generation, so that a table derived from the arrays can be updated for the changed
rows alone.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aliquot.engine.capacity.card_layouts import CardLayout
from aliquot.model.cards import MILLION, CardKind, Load
from aliquot.model.nodes import Node
from aliquot.model.pods import natural_sort_key

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
NodeUsage = tuple[Mapping[str, int], Sequence[Load]]  # of a node's resources, and of each card

_MAX_DEFICIT = 1 << 62


class CardArrays(NamedTuple):
    """The size and free capacity of some cards, as arrays of one shape. A position with no card is all zeros."""

    size_mib: Ints
    size_cores: Ints
    size_slots: Ints
    free_mib: Ints
    free_cores: Ints
    free_slots: Ints
    numa: Ints
    kind: Ints  # index into NodeArrays.kinds; 0 for a card that takes no pod
    profile: Ints  # `profile_code` of a MIG instance; 0 for any other card
    share: Ints  # of a physical card

    def free_share(self) -> Ints:
        """Return the free millionths of each card: the lesser of its free memory and its free compute."""
        used = np.maximum(used_share(self.size_mib, self.free_mib), used_share(self.size_cores, self.free_cores))
        share: Ints = np.maximum(MILLION - used, 0) * ((self.free_slots > 0) & (self.kind > 0))
        return share


def used_share(size: Ints, free: Ints) -> Ints:
    """Return the used part of each size, in millionths."""
    return (size - free) * MILLION // np.maximum(size, 1)


class NodeArrays:
    """One view of the ledger, as arrays."""

    def __init__(self, usage_of: Callable[[str], NodeUsage], kinds: Mapping[CardKind | None, int]) -> None:
        """`usage_of` returns what a node's pods use. It is called only when a touched row is next read."""
        self.usage_of = usage_of
        self._usages: dict[int, NodeUsage] = {}  # by row, until it is touched
        self._touched: set[int] = set()
        self._reset: set[int] = set()  # the rows whose capacity is still to be written
        self.generation = self.node_generation = 0
        self.last_changed = 0  # the row with the newest stamp
        self.resizes = 0  # a resize invalidates everything that is derived from the arrays
        self.has_instances = self.has_soft_taints = False  # stay True once any node has had one
        self.nodes: list[Node | None] = []
        self.card_layouts: list[CardLayout | None] = []
        self.kinds = kinds
        self.height, self.width = 0, 1
        self.changed_at: Ints = np.zeros(0, np.int64)
        self.node_changed_at: Ints = np.zeros(0, np.int64)  # when the Node changed, not the pods on it
        self.capability: Ints = np.zeros(0, np.int64)
        self._cards: Ints = np.zeros((len(CardArrays._fields), 0, 1), np.int64)
        self._free: dict[str, Ints] = {}
        self._free_rows: list[int] = []
        self._name_rank: Ints | None = None

    def node(self, row: int) -> Node:
        node = self.nodes[row]
        assert node is not None
        return node

    def usage(self, row: int) -> NodeUsage:
        if (usage := self._usages.get(row)) is None:
            usage = self._usages[row] = self.usage_of(self.node(row).name)
        return usage

    def rows(self) -> Ints:
        """Return the rows that hold a node, in order of name."""
        order = np.argsort(self.name_rank())
        return order[: self.height - len(self._free_rows)]

    def nodes_by_layout(self) -> Iterable[list[Node]]:
        """Return the nodes in groups whose cards differ only in name."""
        groups: dict[CardLayout | None, list[Node]] = {}
        for layout, node in zip(self.card_layouts, self.nodes, strict=True):
            if node is not None:
                groups.setdefault(layout, []).append(node)
        return groups.values()

    def cards(self, rows: Ints) -> CardArrays:
        self._refresh()
        return CardArrays._make(self._cards.take(rows, axis=1))

    def cards_at(self, rows: Ints, positions: Ints) -> CardArrays:
        self._refresh()
        return CardArrays(*self._cards[:, rows, positions])

    def free(self, resource: str) -> Ints:
        self._refresh()
        column = self._free.get(resource)
        return np.zeros(self.height, np.int64) if column is None else column

    def name_rank(self) -> Ints:
        """Return each row's rank by node name, for breaking ties. Row numbers depend on the order of arrival."""
        if self._name_rank is None:
            keys = [(0, natural_sort_key(node.name)) if node else (1, ("", "")) for node in self.nodes]
            self._name_rank = np.argsort(sorted(range(self.height), key=keys.__getitem__))
        return self._name_rank

    def allocate_row(self) -> int:
        if not self._free_rows:
            self._resize(self.height + max(16, self.height // 4 if self.height > 1024 else self.height), self.width)
        self._name_rank = None
        return self._free_rows.pop()

    def release_row(self, row: int) -> None:
        self._clear(row)
        self._free_rows.append(row)
        self._name_rank = None

    def set_node(self, row: int, node: Node, layout: CardLayout) -> None:
        """Write the node's capacity to a row. `touch` must follow."""
        if len(node.cards) > self.width:
            self._resize(self.height, len(node.cards))
        self._clear(row)
        self.nodes[row] = node
        self.capability[row] = node.capability
        self.has_soft_taints |= bool(node.soft_taints)
        self.card_layouts[row] = layout
        self.has_instances |= layout.has_instances
        for resource in node.allocatable.keys() - self._free.keys():
            self._free[resource] = np.zeros(self.height, np.int64)

    def touch(self, row: int) -> None:
        """Mark a row as changed because the pods on its node have."""
        self._touched.add(row)
        self._usages.pop(row, None)
        self.generation += 1
        self.changed_at[row], self.last_changed = self.generation, row

    def _refresh(self) -> None:
        while self._reset:
            row = self._reset.pop()
            self._cards[:, row] = 0
            for column in self._free.values():
                column[row] = 0
            if (layout := self.card_layouts[row]) and layout.idle.size:
                self._cards[:, row, : layout.idle.shape[1]] = layout.idle
        while self._touched:
            node = self.node(row := self._touched.pop())
            requested, loads = self.usage(row)
            for resource, amount in node.allocatable.items():
                self._free[resource][row] = max(amount - requested.get(resource, 0), -_MAX_DEFICIT)
            if count := len(loads):
                used = np.fromiter(chain.from_iterable(loads), np.int64, 3 * count).reshape(count, 3).T
                np.subtract(self._cards[0:3, row, :count], used, out=self._cards[3:6, row, :count])
        self._touched.clear()  # shrinks the set's hash table, which later pops would have to scan

    def _clear(self, row: int) -> None:
        self.nodes[row] = self.card_layouts[row] = None
        self._touched.discard(row)
        self._reset.add(row)
        self.generation += 1
        self.changed_at[row] = self.node_changed_at[row] = self.node_generation = self.generation
        self.last_changed = row

    def _resize(self, height: int, width: int) -> None:
        added = height - self.height
        cards, more = np.zeros((len(CardArrays._fields), height, width), np.int64), np.zeros(added, np.int64)
        cards[:, : self.height, : self.width] = self._cards
        self._cards = cards
        self._free = {resource: np.concatenate((column, more)) for resource, column in self._free.items()}
        self.changed_at = np.concatenate((self.changed_at, more))
        self.node_changed_at = np.concatenate((self.node_changed_at, more))
        self.capability = np.concatenate((self.capability, more))
        self._free_rows.extend(reversed(range(self.height, height)))
        self.nodes.extend([None] * added)
        self.card_layouts.extend([None] * added)
        self.height, self.width = height, width
        self.resizes += 1


class Cursor:
    """The generation of the arrays up to which one derived table is current."""

    def __init__(self) -> None:
        self._seen = 0

    def advance(self, arrays: NodeArrays, stamps: Ints) -> Ints:
        """Move to the current generation, and return the rows stamped since the previous one."""
        rows = (stamps > self._seen).nonzero()[0]
        self._seen = arrays.generation
        return rows

    def advance_if_single(self, arrays: NodeArrays) -> list[int] | None:
        """Advance without scanning the stamps if at most one change was made. Otherwise stay, and return None."""
        if (changes := arrays.generation - self._seen) > 1:
            return None
        self._seen = arrays.generation
        return [arrays.last_changed] * changes

    def advance_nodes(self, arrays: NodeArrays) -> list[int]:
        """Advance, and return the rows whose Node has changed, as opposed to the pods on it."""
        return [] if self._seen >= arrays.node_generation else self.advance(arrays, arrays.node_changed_at).tolist()
