"""Picks the few cards that are worth scoring for a slice of a size that few pods have.

Such a slice shares its scores with no other pod, and scoring it on every node would take time in proportion to pods
times nodes. So each card is first ranked as if it were alone on a node with CPU to spare, which is one look-up.
"""

import numpy as np
from numpy.typing import NDArray

from aliquot.engine.capacity.arrays import Cursor, Ints, Mask, NodeArrays
from aliquot.engine.scoring.slice_prices import STEPS
from aliquot.model.cards import WHOLE_PORTION, CardKind
from aliquot.model.pods import Shape

LENGTH = 8
_RANK_BITS = 27  # of a card's fragmentation, so that a rise is below half of _NO_ROOM
_NO_ROOM = 1 << 29
_TIE_BITS = 62 - _RANK_BITS - 1
_ROUNDING = 1e-3  # of a step, which float32 may lose


class Shortlist:
    """Ranks the cards for one set of weights and one size of the arrays. Its own arrays are [card, row]."""

    def __init__(self, arrays: NodeArrays, fragmentation: Ints) -> None:
        """`fragmentation` is that of a lone card, by its kind and its free steps."""
        self._arrays = arrays
        self._cursor = Cursor()
        dropped = max(int(np.abs(fragmentation).max()).bit_length() - _RANK_BITS, 0)
        # Each kind's part of the table begins with an entry for less than nothing free.
        self._table = np.pad(fragmentation >> dropped, ((0, 0), (1, 0)), constant_values=_NO_ROOM).astype(np.int32)
        size = arrays.width, arrays.height
        self._free = np.zeros((2, *size), np.float32)  # memory and compute
        self._steps_per_unit = np.zeros((2, *size), np.float32)
        self._has_compute_limits = False  # stays True once a card's compute has been partly allocated
        self._start = np.zeros(size, np.int32)  # of the card's kind in the table
        self._before = np.zeros(size, np.int32)
        self._free_gpu: Ints = np.zeros(arrays.height, np.int64)

    def cards(self, shape: Shape, feasible: Mask) -> tuple[Ints, Ints]:
        """Return the rows of the best of the feasible nodes that seem to have room, and the best card of each."""
        self._refresh()
        share = shape.gpu_requests[0].share
        steps = self._free[0] - share.memory_mib
        steps *= self._steps_per_unit[0]
        if share.portion:
            steps -= share.portion * STEPS / WHOLE_PORTION
        if self._has_compute_limits or share.cores:
            np.minimum(steps, (self._free[1] - share.cores) * self._steps_per_unit[1], out=steps)
        accepted = np.array([[_accepts(shape, kind)] for kind in self._arrays.kinds])
        rise = np.where(accepted, self._table, _NO_ROOM).take(self._start + _column(steps))
        rise -= self._before
        least = rise.min(axis=0)
        rows = (feasible & (least < _NO_ROOM // 2)).nonzero()[0]
        if len(rows) > LENGTH:
            ties = self._free_gpu[rows] * len(least) + self._arrays.name_rank()[rows]
            rows = rows[((least[rows].astype(np.int64) << _TIE_BITS) + ties).argpartition(LENGTH)[:LENGTH]]
        return rows, rise[:, rows].argmin(axis=0)

    def _refresh(self) -> None:
        if not len(rows := self._cursor.advance(self._arrays, self._arrays.changed_at)):
            return
        cards = self._arrays.cards(rows)
        free = np.array((cards.free_mib, cards.free_cores))
        steps_per_unit = STEPS / np.maximum((cards.size_mib, cards.size_cores), 1)
        steps = (free * steps_per_unit).min(axis=0)
        is_open = (cards.free_slots > 0) & (steps > 0)
        self._has_compute_limits |= bool((is_open & (cards.free_cores < cards.size_cores)).any())
        start = cards.kind * is_open * self._table.shape[1]  # no slice is accepted on kind 0
        self._free[..., rows], self._steps_per_unit[..., rows] = free.swapaxes(1, 2), steps_per_unit.swapaxes(1, 2)
        column = _column(steps)
        self._start[:, rows], self._before[:, rows] = start.T, self._table.take(start + np.maximum(column, 1)).T
        self._free_gpu[rows] = (column * is_open).sum(axis=1)


def _column(steps: NDArray[np.floating]) -> NDArray[np.int32]:
    """Return where each number of free steps is in a kind's part of the table."""
    return np.maximum(steps + (1 + _ROUNDING), 0).astype(np.int32)


def _accepts(shape: Shape, kind: CardKind | None) -> bool:
    """Whether the shape's slice may be on this kind of card. MIG instances come last, so they are left out."""
    wanted = shape.cards
    if kind is None or kind.profile or not kind.memory_mib or kind.resource != wanted.resource:
        return False
    return wanted.models.allows(kind.model) and (wanted.kinds is None or kind in wanted.kinds)
