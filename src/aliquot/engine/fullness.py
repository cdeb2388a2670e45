"""How full cards and nodes are: the measure behind `binpack` and `spread`."""

from collections.abc import Sequence

import numpy as np

from aliquot.engine.columns import Cards, Columns, Ints, Mask, used_share
from aliquot.model.nodes import CPU, PODS
from aliquot.model.pods import Shape
from aliquot.model.policy import CardKey, FullnessWeights


def _fullness(cards: Cards, weights: FullnessWeights) -> Ints:
    return (
        weights.slots * used_share(cards.size_slots, cards.free_slots)
        + weights.cores * used_share(cards.size_cores, cards.free_cores)
        + weights.memory * used_share(cards.size_mib, cards.free_mib)
    )


def node_fullness(columns: Columns, shape: Shape, rows: Ints) -> Ints:
    """By the totals of the node's cards; for a pod with no card, by its CPU and its count of pods."""
    if shape.asks or shape.claims:
        return _fullness(Cards(*(figure.sum(axis=1) for figure in columns.cards(rows))), FullnessWeights())
    total = np.zeros(len(rows), np.int64)
    for resource in (CPU, PODS):
        size = np.array([columns.node(row).allocatable.get(resource, 0) for row in rows.tolist()], np.int64)
        total += used_share(size, columns.free(resource)[rows])
    return total


def card_order(cards: Cards, fits: Mask, keys: Sequence[CardKey], weights: FullnessWeights) -> Ints:
    """For each row, card positions: those that fit first, then by `keys`, then the one with least free."""
    ranks: list[Ints | Mask] = [~fits]
    if cards.profile.any():  # a MIG instance is given whole, so the smallest that fits comes first
        ranks.append((cards.profile > 0) * (cards.size_mib + 1))
    for key in keys:
        if key is CardKey.NUMA:
            ranks.append(cards.numa)
        else:
            ranks.append(_fullness(cards, weights) * (1 if key is CardKey.SPREAD else -1))
    ranks += [cards.free_share(), cards.free_mib]
    order: Ints = np.lexsort(ranks[::-1], axis=1)
    return order
