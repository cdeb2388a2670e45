"""Weighs the cluster's GPU requests for the fragmentation score, by how common they are and how few cards suit them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from aliquot.engine.capacity.arrays import NodeArrays
from aliquot.model.cards import ALL_CORES, MAX_CARDS_PER_NODE, MILLION, CardKind, Share
from aliquot.model.nodes import CPU, Node
from aliquot.model.pods import Shape
from aliquot.model.selectors import ModelFilter, NodeTerm, Selector, matches_node_terms, selects

MAX_TYPICAL_PODS = 128
_MAX_FIXED_SIZES = 256  # pairs of CPU and share. With more, requests are free-form
_COMMON_ONE_IN = 64
_MAX_CONSTRAINTS = 32  # each is matched against the labels of most nodes
_MAX_SCARCITY = Fraction(32)  # or the pods of one rare card would leave no weight to tell the others apart
_WIDE_MARGIN = 4  # times their share of requests, since narrower pods go on taking nodes until the next weighing


class TypicalPod(Struct, frozen=True, order=True, cache_hash=True):
    """One GPU request with its pod's CPU, for which the fragmentation score keeps room."""

    cpu_milli: int
    count: int
    share: Share
    models: ModelFilter
    resource: str = ""

    def fits(self, kind: CardKind) -> bool:
        is_large_enough = self.share.memory_on(kind.memory_mib) <= kind.memory_mib
        return is_large_enough and kind.resource == self.resource and self.models.allows(kind.model)

    def share_of(self, kind: CardKind) -> int:
        """Return the millionths of each card that it takes: the larger of its memory and its compute."""
        memory = self.share.memory_on(kind.memory_mib) * MILLION // kind.memory_mib if kind.memory_mib else MILLION
        return min(max(memory, self.share.cores * MILLION // ALL_CORES), MILLION)


Weights = dict[TypicalPod, int]


class WeighedMix(NamedTuple):
    """What the fragmentation score knows of the cluster's pods."""

    weights: Weights  # of the commonest pods
    slices: Weights  # how many cards all pods ask for, by what they ask of each
    common: frozenset[tuple[int, Share]] | None = None  # set where requests are free-form: the CPU and share of many

    def is_rare(self, shape: Shape) -> bool:
        """Whether requests are free-form, and the shape has one, for which few pods ask."""
        if self.common is None or len(shape.gpu_requests) != 1:
            return False
        return (shape.cpu_milli, shape.gpu_requests[0].share) not in self.common


class NodeConstraint(NamedTuple):
    """A pod's node selector and required node affinity."""

    selector: Selector = ()
    affinity: tuple[NodeTerm, ...] | None = None

    def matches(self, node: Node) -> bool:
        return selects(self.selector, node.labels) and matches_node_terms(self.affinity, node.name, node.labels)


class CardSupply:
    """The cards in service, as the weights need them."""

    def __init__(self, by_layout: Iterable[list[Node]]) -> None:
        """Each list holds nodes whose cards differ only in name."""
        self.cards: Counter[tuple[CardKind, int]] = Counter()  # by their kind, and by how many their node has
        self._by_model: dict[str, list[Node]] = {}
        for nodes in by_layout:
            kinds = Counter(filter(None, (card.kind for card in nodes[0].cards)))
            for kind, count in kinds.items():
                self.cards[kind, kinds.total()] += count * len(nodes)
            for model in {kind.model for kind in kinds}:
                self._by_model.setdefault(model, []).extend(nodes)

    def models_at(self, constraint: NodeConstraint) -> list[str] | None:
        """Return the models on the nodes that match, or None if that rules out no model."""
        if len(self._by_model) < 2:
            return None
        models = sorted(model for model, nodes in self._by_model.items() if any(map(constraint.matches, nodes)))
        return models if len(models) < len(self._by_model) else None


class FreeSupply:
    """The GPU that is free now, in millionths of a physical card."""

    def __init__(self, arrays: NodeArrays) -> None:
        self._cards = cards = arrays.cards(np.arange(arrays.height))
        self._kinds, self._cpu = list(arrays.kinds), arrays.free(CPU)
        self._free = cards.free_share() * cards.share // MILLION
        self.total = int(self._free.sum())
        self.is_filling = 3 * self.total < 2 * int(cards.share[cards.kind > 0].sum())

    def usable_by(self, pod: TypicalPod) -> int:
        """Return what is free on the cards that have room for the pod, on the nodes where it fits."""
        cards = self._cards
        memory = np.array(
            [pod.share.memory_on(kind.memory_mib) if kind and pod.fits(kind) else np.inf for kind in self._kinds]
        )
        fits = (self._free > 0) & (cards.free_mib >= memory[cards.kind]) & (cards.free_cores >= pod.share.cores)
        return int((self._free * fits)[(fits.sum(axis=1) >= pod.count) & (self._cpu >= pod.cpu_milli)].sum())


class WorkloadMix:
    """Counts the cluster's pods by typical pod."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[TypicalPod, NodeConstraint]] = Counter()
        self._weighed = 0
        self._changes = 0
        self._growth = 0
        self._wide_room_shrinks = False

    def count(self, shape: Shape, times: int) -> None:
        for key in _typical_pods(shape):
            if count := self._counts.get(key, 0) + times:
                self._counts[key] = count
            else:
                del self._counts[key]
            self._changes += 1
            self._growth += times

    @property
    def drifted(self) -> bool:
        """Whether pods have come or gone for half the number last weighed. New weights invalidate every score.

        Growth by a fifth is enough while the nodes that suit pods of several cards could run out.
        """
        return 2 * self._changes > self._weighed or (self._wide_room_shrinks and 5 * self._growth > self._weighed)

    def weigh(self, arrays: NodeArrays) -> WeighedMix:
        """Weigh the commonest pods. Free-form requests make thousands, so near ones count as their commonest."""
        self._weighed = self._counts.total()
        self._changes = self._growth = 0
        supply = CardSupply(arrays.nodes_by_layout())
        weights: Weights = {}
        representatives: dict[object, TypicalPod] = {}
        for pod, count in _commonest_first(_by_model(self._counts, supply)):
            representative = representatives.setdefault(_bucket(pod), pod)
            weights[representative] = weights.get(representative, 0) + count
        pods = dict(_commonest_first(weights)[:MAX_TYPICAL_PODS])
        free = FreeSupply(arrays) if any(pod.count > 1 for pod in pods) else None
        self._wide_room_shrinks = free is not None and free.is_filling
        scarcity = _scarcity(pods, supply.cards, free)
        slices: Counter[TypicalPod] = Counter()
        for pod, count in weights.items():
            slices[structs.replace(pod, cpu_milli=0, count=1)] += count * pod.count
        # A pod of several cards is harder to place, and costs more when it is not.
        weights = {each: int(n * math.isqrt(each.count * MILLION) * scarcity[each]) for each, n in pods.items()}
        return WeighedMix(weights, slices, self._common())

    def _common(self) -> frozenset[tuple[int, Share]] | None:
        sizes: Counter[tuple[int, Share]] = Counter()
        for (pod, _), count in self._counts.items():
            sizes[pod.cpu_milli, pod.share] += count
        if len(sizes) <= _MAX_FIXED_SIZES:
            return None
        return frozenset(size for size, count in sizes.items() if count * _COMMON_ONE_IN >= self._weighed)


def _by_model(counts: Mapping[tuple[TypicalPod, NodeConstraint], int], supply: CardSupply) -> Weights:
    """Count the typical pods. One whose node constraint leaves only some models counts as if it had named those."""
    pods: Counter[NodeConstraint] = Counter()
    for (_, constraint), count in counts.items():
        pods[constraint] += count
    commonest = sorted(pods.keys() - {NodeConstraint()}, key=lambda each: (-pods[each], repr(each)))
    models_at = {constraint: supply.models_at(constraint) for constraint in commonest[:_MAX_CONSTRAINTS]}
    typical: Counter[TypicalPod] = Counter()
    for (pod, constraint), count in counts.items():
        models = tuple(filter(pod.models.allows, models_at.get(constraint) or ()))
        typical[structs.replace(pod, models=ModelFilter(models, exact=True)) if models else pod] += count
    return typical


def _scarcity(
    pods: Weights, supply: Mapping[tuple[CardKind, int], int], free: FreeSupply | None
) -> dict[TypicalPod, Fraction]:
    """Return how many times more each pod counts, because its model, memory or width confines it to some cards.

    Pods confined to a tenth of the GPU count ten times, if they also request a tenth of all that is requested. If they
    request less they count in proportion: cards that few pods need are better spent on packing well.

    Narrower pods can leave much GPU free and yet no node for a pod of several cards. So such a pod is also measured by
    the part of the free GPU that it can still use.
    """
    gpu = {(kind, width): cards * kind.share for (kind, width), cards in supply.items()}
    kinds = {kind for kind, _ in supply}
    eligible: dict[TypicalPod, frozenset[tuple[CardKind, int]]] = {}
    requested: Counter[frozenset[tuple[CardKind, int]]] = Counter()
    for pod, count in pods.items():
        sizes = {kind: pod.share_of(kind) * kind.share // MILLION for kind in kinds if pod.fits(kind)}
        eligible[pod] = group = frozenset(key for key in supply if key[0] in sizes and key[1] >= pod.count)
        requested[group] += count * pod.count * min((sizes[kind] for kind, _ in group), default=0)
    confined, by_group = {}, {}
    for group in requested:
        within = sum(requested[other] for other in requested if other <= group)
        confined[group] = Fraction(within, requested.total() or 1)
        by_group[group] = _factor(sum(gpu[key] for key in group), sum(gpu.values()), confined[group])
    scarcity = {pod: by_group[group] for pod, group in eligible.items()}
    for pod, group in eligible.items():
        if free and pod.count > 1:
            scarcity[pod] = max(scarcity[pod], _factor(free.usable_by(pod), free.total, _WIDE_MARGIN * confined[group]))
    return scarcity


def _factor(usable_gpu: int, all_gpu: int, share_of_requests: Fraction) -> Fraction:
    narrowness = min(Fraction(all_gpu, usable_gpu or 1), _MAX_SCARCITY)
    return max(narrowness * min(share_of_requests * narrowness, Fraction(1)), Fraction(1))


@lru_cache(maxsize=4096)
def _typical_pods(shape: Shape) -> tuple[tuple[TypicalPod, NodeConstraint], ...]:
    requests = (each for each in shape.gpu_requests if each.count <= MAX_CARDS_PER_NODE and not each.share.profile)
    constraint = NodeConstraint(shape.nodes.selector, shape.nodes.affinity)
    pods = (
        TypicalPod(shape.cpu_milli, each.count, each.share, shape.cards.models, shape.cards.resource)
        for each in requests
    )
    return tuple((pod, constraint) for pod in pods)


def _commonest_first(counts: Weights) -> list[tuple[TypicalPod, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _bucket(pod: TypicalPod) -> object:
    share = pod.share
    memory = (_leading_bits(share.memory_mib, 6), _leading_bits(share.portion, 6))
    return _leading_bits(pod.cpu_milli, 3), pod.count, memory, share.cores, pod.models, pod.resource


def _leading_bits(amount: int, bits: int) -> int:
    dropped = max(amount.bit_length() - bits, 0)
    return amount >> dropped << dropped
