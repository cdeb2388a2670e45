"""Selects the best node for a shape by its score, and then its cards and devices."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from aliquot.engine.capacity.arrays import Cursor, Ints, Mask
from aliquot.engine.capacity.cache import Cache, row_limit
from aliquot.engine.capacity.search_limits import STEPS_PER_NODE, STEPS_PER_POD, OutOfSteps
from aliquot.engine.cards import fit
from aliquot.engine.cards.candidates import candidates
from aliquot.engine.cards.nvlink import best_linked
from aliquot.engine.dra.allocator import Solution
from aliquot.engine.dra.claims import ClaimTracker
from aliquot.engine.dra.node_allocator import NodeAllocator, closed_cards, steps_for_node
from aliquot.engine.filters.static import StaticFilters
from aliquot.engine.ledger.ledger import Ledger
from aliquot.engine.scoring.borrowing import BorrowingPreference
from aliquot.engine.scoring.scores import NO_FIT, Scorer, Scores
from aliquot.model.cards import Card, Grant, Share
from aliquot.model.claims import Allocation, ClaimSpec
from aliquot.model.nodes import Node, PluginCapability
from aliquot.model.pods import Grants, Pod, Shape
from aliquot.model.policy import CardKey, Policy

_MAX_ROWS = 1 << 23
_FEW_TRIES = 8


class NodeChoice(Struct, frozen=True, gc=False):
    """A node, with the cards and devices that a shape would get there."""

    node: Node
    positions: list[int]  # the cards of the first request, then of the second, and so on
    allocations: tuple[Allocation, ...] = ()  # one for each of the shape's claims

    def grants_for(self, pod: Pod, ceiling_mib: int) -> Grants:
        grants, start = {}, 0
        for container, request in zip(pod.gpu_containers, pod.shape.gpu_requests, strict=True):
            positions, start = self.positions[start : start + request.count], start + request.count
            share, cards = request.share, self.node.cards
            grants[container] = tuple([self._grant(cards[at], share, ceiling_mib) for at in positions])
        return grants

    def _grant(self, card: Card, share: Share, ceiling_mib: int) -> Grant:
        memory_mib, cores = (card.memory_mib, 0) if card.profile else (share.memory_on(card.memory_mib), share.cores)
        if card.resource or self.node.capability is PluginCapability.WHOLE_CARDS:
            return Grant(None, memory_mib, cores, profile=card.profile, resource=card.resource)
        if ceiling_mib and (ceiling_mib := min(ceiling_mib, card.memory_mib)) <= memory_mib:
            ceiling_mib = 0
        return Grant(card.uuid, memory_mib, cores, card.index if card.uuid is None else None, card.profile, ceiling_mib)


class NodeSelection:
    """Selects nodes in one view of the ledger, `now` or `soon`."""

    def __init__(
        self, ledger: Ledger, claims: ClaimTracker, filters: StaticFilters, policy: Policy, *, now: bool
    ) -> None:
        self._arrays = arrays = ledger.now if now else ledger.soon
        self.static_filters = filters
        self.claims = claims
        self._ledger = ledger
        self._is_now = now
        self._views = [claims.soon, claims.actual] if now else [claims.soon]
        self.scorer = Scorer(arrays, self.static_filters, policy)
        self._borrowing = BorrowingPreference(ledger, self.scorer) if now and policy is Policy.DEFAULT else None
        self._enough_devices = Cache[ClaimSpec, Mask](row_limit(arrays, _MAX_ROWS))
        self._cards_lacking = Cache[Shape, tuple[Cursor, Ints]](row_limit(arrays, _MAX_ROWS))
        self._free_mib: Ints = np.zeros(0, np.int64)  # by row
        self._free_mib_cursor = Cursor()

    def best(self, shape: Shape, allowed: Mask | None = None, preference: Ints | None = None) -> NodeChoice | None:
        """Return the best node that fits, if any.

        `allowed` narrows the rows by rules that depend on more than the shape. A higher `preference` outranks any cost.
        """
        if not self._arrays.height or shape.most_cards > self._arrays.width:
            return None
        if shape.server and not self.claims.free_servers(shape.claims[-1].requests[0][0].devices, self._views):
            return None
        if (few := self.scorer.shortlisted(shape, allowed, preference)) and (
            choice := self._best_of(shape, few, few.cost)
        ):
            return choice
        scores = self.scorer.scores(shape, self.claims.attached_version)
        cost = scores.cost if allowed is None else np.where(allowed, scores.cost, NO_FIT)
        if preference is None:
            return self._best_of(shape, scores, cost)
        left = cost != NO_FIT
        while left.any():
            tier = left & (preference == preference[left].max())
            if choice := self._best_of(shape, scores, np.where(tier, cost, NO_FIT)):
                return choice
            left &= ~tier
        return None

    def node_allocator(self, node: Node, *, counts_resources: bool = True) -> NodeAllocator:
        """Without `counts_resources`, it disregards what devices take of the node's CPU and memory."""
        requested = (
            self._arrays.usage_of(node.name)[0] if counts_resources and self.claims.devices.take_resources else None
        )
        slices = self._ledger.node_info(node.name).slices(now=self._is_now)
        views = self._views if self.claims.in_one_view else self._views[:1]
        return NodeAllocator(self.claims, node, views, closed_cards(node, slices), requested)

    def feasible_when_idle(self, shape: Shape, allowed: Mask | None) -> Mask:
        """Return the nodes that might take the shape if they were idle."""
        rows = np.arange(self._arrays.height)
        feasible: Mask = self.static_filters.node_failures(shape.nodes) == 0
        feasible &= self.static_filters.plugin_supports(shape, rows)
        eligible, size_mib = self.static_filters.card_failures(shape.cards) == 0, self._arrays.cards(rows).size_mib
        for request in shape.gpu_requests:
            feasible &= (eligible & (size_mib >= request.share.memory_mib)).sum(axis=1) >= request.count
        for spec in shape.claims:
            feasible &= self._with_enough_devices(spec)
        return feasible if allowed is None else feasible & allowed

    def cards_lacking(self, shape: Shape) -> Ints:
        """Return by row how many more cards would need room for the shape's widest request."""
        arrays = self._arrays
        if shape.most_cards <= 1:
            return np.zeros(arrays.height, np.int64)
        cursor, lacking = self._cards_lacking.get(shape, arrays.resizes) or self._cards_lacking.put(
            shape, (Cursor(), np.zeros(arrays.height, np.int64))
        )
        if len(rows := cursor.advance(arrays, arrays.changed_at)):
            request, eligible = max(shape.gpu_requests), self.static_filters.card_failures(shape.cards)[rows] == 0
            fits = fit.card_fit(request.share, shape.unshared, arrays.cards(rows), eligible).fits
            lacking[rows] = request.count - fits.sum(axis=1)
        return lacking

    def eligible_cards(self, shape: Shape, row: int) -> list[bool]:
        return [not failures for failures in self.static_filters.card_failures(shape.cards)[row].tolist()]

    def free_mib(self) -> int:
        """Return the free memory of all the cards in service."""
        arrays = self._arrays
        if len(self._free_mib) != arrays.height:
            self._free_mib, self._free_mib_cursor = np.zeros(arrays.height, np.int64), Cursor()
        if len(rows := self._free_mib_cursor.advance(arrays, arrays.changed_at)):
            cards = arrays.cards(rows)
            self._free_mib[rows] = (np.maximum(cards.free_mib, 0) * (cards.kind > 0)).sum(axis=1)
        return int(self._free_mib.sum())

    def _best_of(self, shape: Shape, scores: Scores, cost: Ints) -> NodeChoice | None:
        if shape.claims:
            return self._best_with_claims(shape, scores, cost)
        if (row := self._cheapest(scores, cost)) is None:
            return None
        positions = scores.choice[row].tolist()
        if shape.ceiling_mib and self._borrowing and not (shape.preference.node or shape.preference.cards):
            row, positions = self._borrowing.better(shape, cost, row, positions)
        node = self._arrays.node(row)
        if len(positions) > 1 and not shape.preference.cards and any(card.links for card in node.cards):
            positions = self._well_linked(shape, row, positions)
        return NodeChoice(node, positions)

    def _well_linked(self, shape: Shape, row: int, positions: list[int]) -> list[int]:
        """Move each container to the best linked cards, unless it shares a card with another of the pod."""
        rows, cards, end = np.array([row]), self._arrays.node(row).cards, 0
        eligible = self.static_filters.card_failures(shape.cards)[rows] == 0
        for request in shape.gpu_requests:
            start, end = end, end + request.count
            own, others = positions[start:end], {*positions[:start], *positions[end:]}
            if request.count > 1 and others.isdisjoint(own):
                fits = fit.card_fit(request.share, shape.unshared, self._arrays.cards(rows), eligible).fits[0]
                fitting = [at for at in fits.nonzero()[0].tolist() if at not in others]
                positions[start:end] = best_linked(cards, own, fitting, same_numa=shape.same_numa)
        return positions

    def _with_enough_devices(self, spec: ClaimSpec) -> Mask:
        """Return the nodes that have enough devices for each of the claim's requests, whether free or not."""
        if (mask := self._enough_devices.get(spec, self._ledger.nodes_version)) is None:
            has_enough = self.claims.devices.has_enough
            rows = [
                node is not None and all(any(has_enough(each, node) for each in request) for request in spec.requests)
                for node in self._arrays.nodes
            ]
            mask = self._enough_devices.put(spec, np.array(rows, np.bool_))
        return mask

    def _cheapest(self, scores: Scores, cost: Ints) -> int | None:
        row = int(cost.argmin())
        if (least := cost.item(row)) == NO_FIT:
            return None
        rows = (cost == least).nonzero()[0]
        if len(rows) == 1:
            return row
        ties = scores.free_gpu.take(rows) * len(cost) + self._arrays.name_rank().take(rows)
        return int(rows.item(ties.argmin()))

    def _best_first(self, scores: Scores, cost: Ints) -> Iterator[int]:
        """Yield the rows that fit, best first. A few are mostly enough, so the rest are sorted only on demand."""
        left, first = np.where(scores.rank == 0, cost, NO_FIT), list[int]()
        while len(first) < _FEW_TRIES and (row := self._cheapest(scores, left)) is not None:
            yield row
            first.append(row)
            left[row] = NO_FIT
        rows = (cost != NO_FIT).nonzero()[0]
        keys = (self._arrays.name_rank()[rows], scores.free_gpu[rows], cost[rows], scores.rank[rows])
        yield from (row for row in rows[np.lexsort(keys)].tolist() if row not in first)

    def _best_with_claims(self, shape: Shape, scores: Scores, cost: Ints) -> NodeChoice | None:
        """Allocate the claims on node after node, best first. An earlier alternative outranks a better score."""
        best: tuple[tuple[int, ...], NodeChoice] | None = None
        steps = STEPS_PER_POD
        for row in self._best_first(scores, cost):
            packing = (int(cost[row]), int(scores.free_gpu[row]), int(self._arrays.name_rank()[row]))
            if best is not None and best[0] <= (scores.rank[row], *packing):
                break
            allocator = self.node_allocator(self._arrays.node(row))
            try:
                solution, retry = allocator.solve(shape, steps_for_node(steps)), False
            except OutOfSteps:
                solution, retry = None, steps < STEPS_PER_NODE
            steps -= allocator.extra_steps
            choice = self._choice_for(shape, row, scores, solution) if solution else None
            if solution is None or choice is None:
                scores.rule_out(row, retry=retry)
            elif not solution.rank:
                return choice
            else:
                scores.set_rank(row, solution.rank)
                best = min(filter(None, [best, ((solution.rank, *packing), choice)]), key=lambda found: found[0])
        return best[1] if best else None

    def _choice_for(self, shape: Shape, row: int, scores: Scores, solution: Solution) -> NodeChoice | None:
        """Add the pod's own slices to a solution, keeping them off the cards of its claims."""
        node, positions = self._arrays.node(row), scores.choice[row].tolist()
        if any(node.cards[at].claim_key in solution.cards for at in positions):
            rows = np.array([row])
            eligible = self.static_filters.card_failures(shape.cards)[rows] == 0
            eligible[0, [at for at, card in enumerate(node.cards) if card.claim_key in solution.cards]] = False
            found = candidates(self._arrays, shape, rows, eligible, self.scorer.card_keys(shape) or [CardKey.BINPACK])
            if not len(found.rows):
                return None
            positions = found.choice[0].tolist()
        return NodeChoice(node, positions, solution.allocations)
