"""Finds the best place for a shape. Fit and score are cached per node, and redone only where a node has changed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aliquot.engine.candidates import Candidates, candidates
from aliquot.engine.columns import Columns, Cursor, Ints, Mask
from aliquot.engine.eligibility import Eligibility
from aliquot.engine.fullness import node_fullness
from aliquot.engine.mix import Weights
from aliquot.engine.recent import Recent
from aliquot.engine.stranding import Stranding
from aliquot.model.cards import Card, Grant, Share
from aliquot.model.nodes import Node, Service
from aliquot.model.pods import Pod, Shape, State
from aliquot.model.policy import CardKey, Policy

_NO_FIT = np.iinfo(np.int64).max
_MOST_CELLS = 1 << 23


class Place(NamedTuple):
    node: Node
    positions: list[int]  # the cards of the first ask, then of the second, and so on

    def given_to(self, pod: Pod, state: State, time: float) -> Pod:
        positions = iter(self.positions)
        grants = {
            container: tuple(self._grant(self.node.cards[next(positions)], ask.share) for _ in range(ask.count))
            for container, ask in zip(pod.askers, pod.shape.asks, strict=True)
        }
        return pod.placed(self.node.name, grants, state, time)

    def _grant(self, card: Card, share: Share) -> Grant:
        memory_mib = share.memory_on(card.memory_mib)
        if self.node.service is Service.WHOLE_CARDS:
            return Grant(None, memory_mib, share.cores)
        return Grant(card.uuid, memory_mib, share.cores, card.index if card.uuid is None else None)


class _Scores:
    def __init__(self, height: int, shape: Shape) -> None:
        self.cursor = Cursor()
        self.unsure: tuple[int, ...] = ()  # rows whose search was cut short
        self.cost: Ints = np.full(height, _NO_FIT)
        self.choice = np.zeros((height, sum(ask.count for ask in shape.asks)), np.uint8)


class Placer:
    def __init__(self, columns: Columns, policy: Policy) -> None:
        self.eligibility = Eligibility(columns)
        self._columns = columns
        self._policy = policy
        self._stranding = Stranding(columns, {})
        self._scores: Recent[Shape, _Scores] = Recent(columns, lambda s: _Scores(columns.height, s), _MOST_CELLS)

    def set_weights(self, weights: Weights) -> None:
        if weights != self._stranding.weights:
            self._stranding = Stranding(self._columns, weights)
            self._scores.clear()

    def best(self, shape: Shape, allowed: Mask | None = None) -> Place | None:
        """`allowed` narrows the rows by rules that depend on more than the shape."""
        if not self._columns.height or shape.most_cards > self._columns.width:
            return None
        scores = self._refreshed(shape)
        cost = scores.cost if allowed is None else np.where(allowed, scores.cost, _NO_FIT)
        least = cost.min()
        if least == _NO_FIT:
            return None
        rows = (cost == least).nonzero()[0]
        if len(rows) > 1:
            free_gpu = self._stranding.free_gpu[rows]
            rows = rows[free_gpu == free_gpu.min()]
        row = int(rows[self._columns.name_rank()[rows].argmin()])
        return Place(self._columns.node(row), scores.choice[row].tolist())

    def ways(self, shape: Shape, rows: Ints) -> Candidates:
        """How the shape could use the cards of these nodes, leaving aside everything but cards."""
        eligible = self.eligibility.card_faults(shape.cards)[rows] == 0
        return candidates(self._columns, shape, rows, eligible, self._card_keys(shape))

    def ever_open(self, shape: Shape, allowed: Mask | None) -> Mask:
        """The nodes that might take the shape if they were idle."""
        rows = np.arange(self._columns.height)
        open_to_it: Mask = (self.eligibility.node_faults(shape.nodes) == 0) & self.eligibility.served(shape, rows)
        eligible, size_mib = self.eligibility.card_faults(shape.cards) == 0, self._columns.cards(rows).size_mib
        for ask in shape.asks:
            open_to_it &= (eligible & (size_mib >= ask.share.memory_mib)).sum(axis=1) >= ask.count
        return open_to_it if allowed is None else open_to_it & allowed

    def eligible_cards(self, shape: Shape, row: int) -> list[bool]:
        return [not fault for fault in self.eligibility.card_faults(shape.cards)[row].tolist()]

    def free_mib(self) -> int:
        """On all the cards in service."""
        cards = self._columns.cards(np.arange(self._columns.height))
        return int(np.maximum(cards.free_mib, 0)[cards.kind > 0].sum())

    def _card_keys(self, shape: Shape) -> Sequence[CardKey]:
        if shape.preference.cards or self._policy is Policy.DEFAULT:
            return shape.preference.cards
        return (CardKey(self._policy.value),)

    def _refreshed(self, shape: Shape) -> _Scores:
        columns = self._columns
        if not self._stranding.is_current:
            self._stranding = Stranding(columns, self._stranding.weights)
        self._stranding.refresh()
        scores = self._scores[shape]
        rows = scores.cursor.advance(columns, columns.changed_at)
        if scores.unsure:
            rows, scores.unsure = np.union1d(rows, scores.unsure), ()
        if not len(rows):
            return scores
        scores.cost[rows] = _NO_FIT
        open_to_it = (self.eligibility.node_faults(shape.nodes)[rows] == 0) & self.eligibility.served(shape, rows)
        for resource, amount in shape.resources:
            open_to_it &= columns.free(resource)[rows] >= amount
        rows = rows[open_to_it]
        if len(rows):
            ways = self.ways(shape, rows)
            scores.unsure = ways.cut_short
            if len(ways.rows):
                self._score(shape, ways, scores)
        return scores

    def _score(self, shape: Shape, ways: Candidates, scores: _Scores) -> None:
        rise, free_on_cards = self._stranding.rise(ways, shape.cpu_milli)
        order = np.lexsort((free_on_cards, rise, ways.rows))
        rows = ways.rows[order]
        first_of_row = np.ones(len(rows), np.bool_)
        first_of_row[1:] = rows[1:] != rows[:-1]
        best, rows = order[first_of_row], rows[first_of_row]
        scores.choice[rows] = ways.choice[best]
        policy = shape.preference.node or self._policy
        if policy is Policy.DEFAULT:
            scores.cost[rows] = rise[best]
        else:
            scores.cost[rows] = node_fullness(self._columns, shape, rows) * (1 if policy is Policy.SPREAD else -1)
