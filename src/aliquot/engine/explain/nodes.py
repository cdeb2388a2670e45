"""The filters of nodes, in the order in which they are reported.

The filter that rejects the last nodes is the reason why a pod waits. Its figures are those of the closest node.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from msgspec import structs

from aliquot.engine.capacity.arrays import Ints, Mask
from aliquot.engine.cards import fit
from aliquot.engine.explain.chain import FilterChain
from aliquot.engine.explain.devices import RESOURCE_REASONS, DeviceFilters
from aliquot.engine.filters.pod_affinity import Filters
from aliquot.engine.filters.static import ABSENT, CARD_RULES, NODE_RULES, lacking
from aliquot.engine.state.session import Session
from aliquot.model.cards import Share, peak
from aliquot.model.nodes import Node
from aliquot.model.pods import Pod, Shape
from aliquot.model.unschedulable import (
    CardMismatch,
    CardShortfall,
    Conflict,
    ContainersShortfall,
    FilterFailure,
    PluginProblem,
    Reason,
    ResourceShortfall,
)

_LOWEST = np.iinfo(np.int64).min


class NodeFilters:
    """Filters the nodes for one pod. `shape` is what is left to place: it omits the claims that are allocated."""

    def __init__(
        self, session: Session, pod: Pod, shape: Shape, inter_pod: Iterable[tuple[Mask, FilterFailure]]
    ) -> None:
        self._arrays = session.ledger.now
        self._selection = session.select_now
        self._shape = shape
        self._inter_pod = inter_pod  # a list, if the filters are run more than once
        self._allocated_claims = [key.partition("/")[2] for key in pod.claims if session.claims.allocation(key)]
        self._rows = self._arrays.rows()
        self._cards = self._arrays.cards(self._rows)
        self._card_failures = self._selection.static_filters.card_failures(shape.cards)[self._rows]

    def failure(self, among: Ints | None = None) -> FilterFailure | None:
        """Say why the pod fits on none of the rows `among`, by default all. Return None if it fits on one."""
        return self._start(among).failure(self._filters())

    def rejected_rows(self) -> Iterator[tuple[Reason, Ints]]:
        """Yield the rows that each filter is the first to reject."""
        for rejected, failure in self._start(None).rejections(self._filters()):
            if rejected.any():
                yield failure.reason, self._rows[rejected]

    def _start(self, among: Ints | None) -> FilterChain:
        self._chain = FilterChain(np.ones(len(self._rows), np.bool_) if among is None else np.isin(self._rows, among))
        return self._chain

    def _filters(self) -> Filters:
        shape = self._shape
        if not len(self._rows):
            yield self._chain.remaining, FilterFailure(Reason.NO_NODES)
        if shape.gpu_requests:
            # Nodes that could never serve come first, so that the reason is not about a node with no card.
            yield self._card_count()
        devices = DeviceFilters(self._chain, self._selection, shape, self._nodes() if shape.claims else [])
        yield from devices.matching()
        yield from self._static_node_filters()
        if shape.gpu_requests:
            yield from self._static_card_filters()
            for index in range(len(shape.gpu_requests)):
                yield from self._card_capacity(index)
        if len(shape.gpu_requests) > 1:
            yield self._containers_together()
        if shape.claims:
            yield from devices.available()
        yield from self._resources()
        if shape.claims:
            yield from devices.node_resources()
        yield from ((passes[self._rows], failure) for passes, failure in self._inter_pod)
        if shape.asks_for_nvidia:  # last, so that it is said only of nodes where the pod fits
            _, node = self._closest(self._chain.remaining)
            accepting = np.array([each.accepting for each in self._nodes()])
            yield accepting, FilterFailure(Reason.AGENT_NOT_READY, node=node.name)

    def _nodes(self) -> list[Node]:
        return list(map(self._arrays.node, self._rows.tolist()))

    def _closest(self, score: Ints | Mask) -> tuple[int, Node]:
        at = self._chain.closest(score)
        return at, self._arrays.node(self._rows[at])

    def _card_count(self) -> tuple[Mask, FilterFailure]:
        nodes = self._nodes()
        found = (self._card_failures != ABSENT).sum(axis=1)
        if self._arrays.has_instances and self._shape.asks_for_nvidia:  # MIG instances count in place of their card
            found -= [
                len({card.parent for card in node.cards} & {card.uuid or "" for card in node.cards}) for node in nodes
            ]
        unreadable = np.array([not node.cards and bool(node.capability_note) for node in nodes])
        if found.max() > 0 or self._shape.cards.resource or not unreadable.any():
            return self._enough_cards(Reason.GPU_COUNT, found)
        _, node = self._closest(unreadable)
        return found > 0, PluginProblem(Reason.GPU_PLUGIN, node.capability_note, node=node.name)

    def _enough_cards(self, reason: Reason, found: Ints) -> tuple[Mask, FilterFailure]:
        # Where no node has any, one with another vendor's cards explains most.
        is_none = reason is Reason.GPU_COUNT and not found.any()
        at, node = self._closest(np.array([bool(each.cards) for each in self._nodes()]) if is_none else found)
        wanted = self._shape.most_cards
        index = next(index for index, request in enumerate(self._shape.gpu_requests) if request.count == wanted)
        models = tuple(card.model for card in node.cards if is_none or card.resource == self._shape.cards.resource)
        failure = CardMismatch(reason, index, int(found[at]), models, node.capability_note, node=node.name)
        return found >= wanted, failure

    def _static_node_filters(self) -> Filters:
        node_filter = self._shape.nodes
        failures = self._selection.static_filters.node_failures(node_filter)[self._rows]
        for bit, reason in enumerate(NODE_RULES):
            _, node = self._closest(self._chain.remaining)
            failure = FilterFailure(reason, node=node.name)
            if reason is Reason.TAINT:
                taint = next((str(taint) for taint in node.taints if not node_filter.tolerates(taint)), "")
                failure = Conflict(reason, taint, node=node.name)
            elif reason is Reason.CLAIM_NODE:
                failure = Conflict(reason, ", ".join(self._allocated_claims), node=node.name)
            elif reason is Reason.VOLUME_DRIVER:
                failure = Conflict(
                    reason, ", ".join(lacking(node_filter.csi_drivers, node.csi_drivers)), node=node.name
                )
            elif reason is Reason.NODE_FEATURE:
                failure = Conflict(reason, ", ".join(lacking(node_filter.features, node.features)), node=node.name)
            yield failures & (1 << bit) == 0, failure

    def _static_card_filters(self) -> Filters:
        passing = self._card_failures != ABSENT
        found = passing.sum(axis=1)
        for bit, reason in enumerate(CARD_RULES):
            if (failing := passing & (self._card_failures & (1 << bit) != 0)).any():
                passing &= ~failing
                found = passing.sum(axis=1)
            yield self._enough_cards(reason, found)
        _, node = self._closest(self._arrays.capability[self._rows])
        supported = self._selection.static_filters.plugin_supports(self._shape, self._rows)
        yield supported, PluginProblem(Reason.GPU_PLUGIN, node.capability_note, node=node.name)

    def _card_capacity(self, index: int) -> Filters:
        request, cards = self._shape.gpu_requests[index], self._cards
        eligible = passing = self._card_failures == 0
        _, memory_mib, alone = fit.card_fit(request.share, self._shape.unshared, cards, eligible)
        one = np.ones_like(memory_mib)
        amounts = {  # wanted, free and total, for each card
            Reason.GPU_PROFILE: (one, one * 0, one * 0),
            Reason.GPU_SIZE_UNKNOWN: (one, cards.size_mib, cards.size_mib),
            Reason.GPU_MEMORY: (memory_mib, cards.free_mib, cards.size_mib),
            Reason.GPU_CORES: (one * request.share.cores, cards.free_cores, cards.size_cores),
            Reason.GPU_SLOTS: (cards.size_slots, cards.free_slots, cards.size_slots),
            Reason.GPU_EXCLUSIVE: (cards.size_slots, cards.free_slots, cards.size_slots),
        }
        for reason, passes in fit.rules(request.share, cards, memory_mib, alone):
            (wanted, free, size), remaining = amounts[reason], self._chain.remaining
            # The closest node has the most cards that pass, and then the card that fails by the least.
            margin = np.where(passing & ~passes, free - wanted, _LOWEST + 1)
            passing = passing & passes
            found = passing.sum(axis=1)
            at, node = self._closest(np.where(found == found[remaining].max(), margin.max(axis=1), _LOWEST))
            card = at, margin[at].argmax()
            fits_idle = bool(((eligible & (size >= wanted)).sum(axis=1) >= request.count)[remaining].any())
            failure = CardShortfall(
                reason,
                index,
                int(found[at]),
                wanted=int(wanted[card]),
                available=max(int(free[card]), 0),
                largest=None if fits_idle else int((size * eligible)[remaining].max()),
                node=node.name,
                eviction_could_help=fits_idle,
            )
            yield found >= request.count, failure
        if self._shape.same_numa:
            found = fit.most_on_one_numa_node(passing, cards.numa)
            if_idle = fit.most_on_one_numa_node(eligible, cards.numa)[self._chain.remaining].max()
            at, node = self._closest(found)
            mismatch = CardMismatch(Reason.GPU_NUMA, index, int(found[at]), node=node.name)
            yield found >= request.count, structs.replace(mismatch, eviction_could_help=bool(if_idle >= request.count))

    def _containers_together(self) -> tuple[Mask, FilterFailure]:
        assignments = self._selection.scorer.candidates(self._shape, self._rows[self._chain.remaining])
        cards, eligible, requests = self._cards, self._card_failures == 0, self._shape.gpu_requests
        at, node = self._closest((np.maximum(cards.free_mib, 0) * eligible).sum(axis=1))
        size = int(cards.size_mib[at][eligible[at]].min())
        measures: list[tuple[str, Callable[[Share], int], Ints]] = [
            ("MiB", lambda share: share.memory_on(size), cards.free_mib),
            ("percent of compute", lambda share: share.cores, cards.free_cores),
            ("slots", lambda _: 1, cards.free_slots),
        ]
        failures = [
            ContainersShortfall(
                Reason.SEARCH_LIMIT if assignments.gave_up else Reason.GPU_TOGETHER,
                unit,
                wanted=peak((request.phase, request.count * amount(request.share)) for request in requests),
                available=int(np.maximum(free[at], 0) @ eligible[at]),
                cards=int(eligible[at].sum()),
                node=node.name,
                eviction_could_help=True,
            )
            for unit, amount, free in measures
        ]
        return np.isin(self._rows, assignments.rows), max(failures, key=lambda each: each.wanted > each.available)

    def _resources(self) -> Filters:
        for resource, wanted in self._shape.resources:
            free = self._arrays.free(resource)[self._rows]
            at, node = self._closest(free)
            largest = wanted
            if free[at] < wanted:
                rows = self._rows[self._chain.remaining]
                largest = max(self._arrays.node(row).allocatable.get(resource, 0) for row in rows)
            failure = ResourceShortfall(
                RESOURCE_REASONS.get(resource, Reason.RESOURCE),
                resource,
                wanted,
                available=max(int(free[at]), 0),
                largest=largest if largest < wanted else None,
                node=node.name,
                eviction_could_help=largest >= wanted,
            )
            yield free >= wanted, failure
