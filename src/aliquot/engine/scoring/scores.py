"""Keeps each shape's fit and cost on every node, and recomputes them only where a node has changed.

Many changed nodes are scored at once, with NumPy. After a placement or an eviction only a few have changed, and mostly
into a state that some node has been in before, so their scores are looked up. That saves NumPy's cost per call, which
is most of the time that a pod would otherwise take.
"""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Cursor, Ints, Mask, NodeArrays
from aliquot.engine.capacity.cache import Cache, row_limit
from aliquot.engine.cards.candidates import Candidates, candidates
from aliquot.engine.filters.static import StaticFilters, capability_needed
from aliquot.engine.scoring.binpack import node_fullness
from aliquot.engine.scoring.fragmentation import Effect, FragmentationScore
from aliquot.engine.scoring.shortlist import Shortlist
from aliquot.engine.scoring.workload_mix import WeighedMix
from aliquot.model.cards import ALL_CORES
from aliquot.model.nodes import CPU, Node
from aliquot.model.pods import Shape
from aliquot.model.policy import CardKey, Policy

NO_FIT = np.iinfo(np.int64).max
_MAX_ROWS = 1 << 22
_MAX_STATES = 1 << 14
_FEW = 8  # changed nodes, above which NumPy is faster than looking each one up


class Scores:
    """One shape's cost and best cards on each node, by row. A lower cost is better."""

    def __init__(self, height: int, shape: Shape) -> None:
        self.cursor = Cursor()
        self.retry_rows: tuple[int, ...] = ()  # rows whose search was cut short
        self.cost: Ints = np.full(height, NO_FIT)
        self.free_gpu: Ints = np.zeros(height, np.int64)  # breaks ties; only where it fits
        self.choice = np.zeros((height, sum(request.count for request in shape.gpu_requests)), np.uint8)
        # Claims are solved only on nodes that could win. Until then a node is assumed to meet their first alternatives.
        self.rank: Ints = np.zeros(height if shape.claims else 0, np.int64)
        self.attached_version = 0
        self.capability = capability_needed(shape)
        # Shapes that differ only in what they claim score alike.
        self.key = (structs.replace(shape, claims=(), claim_gpu_limits=()), "claims") if shape.claims else shape

    def rule_out(self, row: int, *, retry: bool) -> None:
        """Record that the shape's claims found no devices on a node. With `retry`, the next use tries it again."""
        self.cost[row] = NO_FIT
        if retry:
            self.retry_rows += (row,)

    def set_rank(self, row: int, rank: int) -> None:
        self.rank[row] = rank


class Scorer:
    """Scores shapes on the nodes of one view of the ledger."""

    def __init__(self, arrays: NodeArrays, filters: StaticFilters, policy: Policy) -> None:
        self._arrays = arrays
        self._filters = filters
        self._policy = policy
        self._mix = WeighedMix({}, {})
        self._fragmentation: FragmentationScore | None = None
        self._shortlist: Shortlist | None = None
        self._scores = Cache[Shape, Scores](row_limit(arrays, _MAX_ROWS))
        self._by_state = Cache[Hashable, tuple[int, int, list[int]]](_MAX_STATES)

    def set_weights(self, mix: WeighedMix) -> None:
        if mix != self._mix:
            self._mix, self._fragmentation = mix, None
            self._scores.clear()
            self._by_state.clear()

    def candidates(self, shape: Shape, rows: Ints, among: Mask | None = None) -> Candidates:
        """Find the shape's assignments to the cards of these nodes, or some of them, ignoring everything but cards."""
        eligible = self._filters.card_failures(shape.cards)[rows] == 0
        if among is not None:
            eligible &= among
        return candidates(self._arrays, shape, rows, eligible, self.card_keys(shape))

    def effect(self, found: Candidates, shape: Shape) -> Effect:
        """Measure what each of the shape's assignments would do to its node's fragmentation."""
        return self._current().effect(found, shape.cpu_milli)

    def shortlisted(self, shape: Shape, allowed: Mask | None, preference: Ints | None) -> Scores | None:
        """Score a rare size of slice on a few of the most preferred nodes. None means that all must be scored."""
        if not (self._mix.is_rare(shape) and self._is_plain_slice(shape)):
            return None
        feasible = self._feasible(shape, slice(None))
        if allowed is not None:
            feasible &= allowed
        if preference is not None and feasible.any():
            feasible &= preference == preference[feasible].max()
        fragmentation = self._current()
        self._shortlist = self._shortlist or Shortlist(self._arrays, fragmentation.of_lone_cards())
        rows, positions = self._shortlist.cards(shape, feasible)
        scores = Scores(self._arrays.height, shape)
        self._compute(shape, scores, rows, positions[:, None] == np.arange(self._arrays.width))
        return scores

    def _is_plain_slice(self, shape: Shape) -> bool:
        """Whether the shape's one request is for part of a card, which the default policy is free to choose."""
        if shape.claims or shape.unshared or shape.cards.names_cards:
            return False
        request = shape.gpu_requests[0]
        is_default = (shape.preference.node or self._policy) is Policy.DEFAULT and not self.card_keys(shape)
        return is_default and request.count == 1 and not request.share.profile and request.share.cores < ALL_CORES

    def _current(self) -> FragmentationScore:
        if self._fragmentation is None or not self._fragmentation.is_current:
            self._fragmentation, self._shortlist = FragmentationScore(self._arrays, self._mix), None
        return self._fragmentation

    def _feasible(self, shape: Shape, rows: Ints | slice) -> Mask:
        """Tell which of the rows pass every filter but those on cards."""
        feasible: Mask = self._filters.node_failures(shape.nodes)[rows] == 0
        feasible &= self._arrays.capability[rows] >= capability_needed(shape)
        for resource, amount in shape.resources:
            feasible &= self._arrays.free(resource)[rows] >= amount
        return feasible

    def card_keys(self, shape: Shape) -> Sequence[CardKey]:
        if shape.preference.cards or self._policy is Policy.DEFAULT:
            return shape.preference.cards
        return (CardKey(self._policy.value),)

    def scores(self, shape: Shape, attached_version: int) -> Scores:
        """Return the shape's current scores. `attached_version` changes with the network-attached devices."""
        arrays = self._arrays
        scores = self._scores.get(shape, arrays.resizes) or self._scores.put(shape, Scores(arrays.height, shape))
        if not (shape.claims or scores.retry_rows) and (changed := scores.cursor.advance_if_single(arrays)) is not None:
            self._look_up(shape, scores, changed)
            return scores
        rows = scores.cursor.advance(arrays, arrays.changed_at)
        if shape.claims and scores.attached_version != attached_version:
            scores.attached_version = attached_version
            rows = np.union1d(rows, ((scores.cost == NO_FIT) | (scores.rank > 0)).nonzero()[0])
        if scores.retry_rows:
            rows, scores.retry_rows = np.union1d(rows, scores.retry_rows), ()
        elif len(rows) <= _FEW:
            self._look_up(shape, scores, rows.tolist())
            return scores
        scores.cost[rows] = NO_FIT
        if shape.claims:
            scores.rank[rows] = 0
        self._compute(shape, scores, rows[self._feasible(shape, rows)])
        return scores

    def _look_up(self, shape: Shape, scores: Scores, rows: list[int]) -> None:
        new: dict[int, Hashable] = {}
        for row in rows:
            scores.cost[row] = NO_FIT
            if shape.claims:
                scores.rank[row] = 0
            node = self._arrays.nodes[row]
            if node is None or (state := self._state(shape, scores, row, node)) is None:
                continue
            if known := self._by_state.get(state):
                scores.cost[row], scores.free_gpu[row], scores.choice[row] = known
            else:
                new[row] = state
        if new:
            self._compute(shape, scores, np.array(list(new)))
            for row in new.keys() - scores.retry_rows:
                known = scores.cost.item(row), scores.free_gpu.item(row), scores.choice[row].tolist()
                self._by_state.put(new[row], known)

    def _state(self, shape: Shape, scores: Scores, row: int, node: Node) -> Hashable | None:
        """Return all that the node's score depends on, or None if the node fails a filter other than on cards."""
        allocatable, (requested, loads) = node.allocatable, self._arrays.usage(row)
        if node.capability < scores.capability or self._filters.node_failures(shape.nodes)[row]:
            return None
        for resource, amount in shape.resources:
            if (allocatable[resource] - requested.get(resource, 0) if resource in allocatable else 0) < amount:
                return None
        eligible = self._filters.card_failures(shape.cards)[row].tobytes()
        free: object = allocatable.get(CPU, 0) - requested.get(CPU, 0) if self._mix.weights else None
        if not shape.gpu_requests and (shape.preference.node or self._policy) is not Policy.DEFAULT:
            free = *allocatable.items(), *requested.items()
        return scores.key, self._arrays.card_layouts[row], eligible, free, *loads

    def _compute(self, shape: Shape, scores: Scores, rows: Ints, among: Mask | None = None) -> None:
        if not len(rows):
            return
        found = self.candidates(shape, rows, among)
        scores.retry_rows = found.cut_short
        if not len(found.rows):
            return
        rise, free_on_cards, free_gpu = self.effect(found, shape)
        waste = self._instance_sizes(found) if self._arrays.has_instances else np.zeros_like(rise)
        order = np.lexsort((free_on_cards, rise + waste, found.rows))
        rows = found.rows[order]
        first_of_row = np.ones(len(rows), np.bool_)
        first_of_row[1:] = rows[1:] != rows[:-1]
        best, rows = order[first_of_row], rows[first_of_row]
        scores.choice[rows] = found.choice[best]
        scores.free_gpu[rows] = free_gpu[best]
        policy = shape.preference.node or self._policy
        if policy is Policy.DEFAULT:
            cost = rise[best]
        else:
            cost = node_fullness(self._arrays, shape, rows) * (1 if policy is Policy.SPREAD else -1)
        scores.cost[rows] = cost + waste[best]

    def _instance_sizes(self, found: Candidates) -> Ints:
        """Return a cost above all others. A MIG instance is given whole, so a slice wins, then the smallest one."""
        cards = self._arrays.cards_at(found.rows[:, None], found.cards)
        steps = ((cards.size_mib >> 6) + 1) * ((cards.profile > 0) & (found.slots > 0))
        sizes: Ints = np.minimum(steps.sum(axis=1), 1 << 13) << 49
        return sizes
