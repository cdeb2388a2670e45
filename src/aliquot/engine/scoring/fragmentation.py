"""Scores fragmentation for the default policy: how much free GPU the typical pods could not use.

For one typical pod, all of a node's free GPU is fragmented if the pod does not fit there. Otherwise it is what is free
on cards too full for the pod, plus part of the GPU for which the node has too little free CPU. A node's score is the
sum over the typical pods, each with its weight in the workload mix over the square of its share of a card. Small shares
count for more because only they can fill the last part of a card. To that is added each card's waste, by
`slice_prices`. Every score is a whole number below 2**53, so it is exact even where it is held as a float for speed,
and equal nodes tie exactly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aliquot.engine.capacity.arrays import CardArrays, Cursor, Ints, Mask, NodeArrays
from aliquot.engine.cards.candidates import Candidates
from aliquot.engine.scoring.slice_prices import STEPS, Floats, steps_in, waste_by_free_steps
from aliquot.engine.scoring.workload_mix import WeighedMix, Weights
from aliquot.model.cards import ALL_CORES, MILLION, CardKind
from aliquot.model.nodes import CPU

_NO_CPU_TENTHS = 4  # how much of the GPU that lacks CPU counts as fragmented
_NEVER = (1 << 31) - 1  # more memory than any card has
_MAX_CPU = 10**9
_TOTAL_WEIGHT = 1 << 16
_WASTE_WEIGHT = 4 * 10 * _TOTAL_WEIGHT  # four times that of all typical pods, whose sum is in tenths
_MIN_SHARE = MILLION // 4  # or a few tiny pods would outweigh all others
_FEW_CANDIDATES = 16


class Effect(NamedTuple):
    """The effect of each candidate assignment."""

    rise: Ints  # of the node's fragmentation
    free_on_cards: Ints  # before it, on the cards that it uses
    free_gpu: Ints  # before it, on its node


class FragmentationScore:
    """The fragmentation of every node for one set of weights. It is valid while `is_current`."""

    def __init__(self, arrays: NodeArrays, mix: WeighedMix) -> None:
        self._arrays = arrays
        self._version = (arrays.resizes, len(arrays.kinds))
        self._cursor = Cursor()
        pods = list(mix.weights)
        self._cpu = np.array([min(pod.cpu_milli, _MAX_CPU) for pod in pods], np.float64)
        self._count = np.array([pod.count for pod in pods], np.int16)
        self._cores = np.array([pod.share.cores for pod in pods], np.int64)
        self._any_cores = bool(self._cores.any())
        figures = [_on_kind(kind, mix.weights) for kind in arrays.kinds]
        by_kind = np.array(figures, np.int64).reshape(len(figures), -1, 3)
        self._memory = np.ascontiguousarray(by_kind[..., 0], np.int32)
        self._gpu_per_cpu, self._weight = np.ascontiguousarray(by_kind[..., 1:].transpose(2, 0, 1), np.float64)
        self._total_weight = self._weight.sum(axis=1)
        waste = np.array([waste_by_free_steps(kind, mix.slices) for kind in arrays.kinds])
        self._waste = waste * _WASTE_WEIGHT if waste.any() else None
        self._free_gpu: Ints = np.zeros(arrays.height, np.int64)
        self._card_free: Ints = np.zeros((arrays.height, arrays.width), np.int64)
        self._card_fits: Mask = np.zeros((arrays.height, arrays.width, len(pods)), np.bool_)
        self._node_kind: Ints = np.zeros(arrays.height, np.int64)
        self._usable: Floats = np.zeros((arrays.height, len(pods)))
        self._usable_cards = np.zeros((arrays.height, len(pods)), np.int16)
        self._fragmentation: Ints = np.zeros(arrays.height, np.int64)

    @property
    def is_current(self) -> bool:
        return self._version == (self._arrays.resizes, len(self._arrays.kinds))

    def effect(self, found: Candidates, cpu_milli: int) -> Effect:
        """Measure what each assignment would do to its node's fragmentation.

        Both methods give the same result. Measuring whole nodes before and after takes fewer NumPy calls, and so is
        faster for a few assignments. For many it is faster to keep each node's totals, and measure only the changed
        cards.
        """
        if not len(self._cpu):  # no typical pods, as where all cards are given by claims
            free = self._arrays.cards(found.rows).free_share()
            on_cards = _on_cards(free[np.arange(len(free))[:, None], found.cards], found)
            return Effect(np.zeros(len(free), np.int64), on_cards, free.sum(axis=1))
        return (self._by_nodes if len(found.rows) <= _FEW_CANDIDATES else self._by_cards)(found, cpu_milli)

    def of_lone_cards(self) -> Ints:
        """Return the fragmentation of a card by its kind and its free steps, if only its own room counted."""
        free = np.arange(STEPS + 1) * MILLION // STEPS
        size_mib = np.array([[kind.memory_mib if kind else 0] for kind in self._arrays.kinds])
        too_large = (np.arange(STEPS + 1) * size_mib // STEPS)[..., None] < self._memory[:, None]
        too_large |= (free * ALL_CORES // MILLION)[:, None] < self._cores
        fragmentation: Ints = 10 * free * np.vecdot(too_large, self._weight[:, None]).astype(np.int64)
        return fragmentation if self._waste is None else fragmentation + self._waste

    def _by_nodes(self, found: Candidates, cpu_milli: int) -> Effect:
        count, rows = len(found.rows), np.concatenate((found.rows, found.rows))
        cards, free_cpu = self._arrays.cards(rows), self._arrays.free(CPU)[rows]
        at = np.arange(count)[:, None], found.cards
        np.subtract.at(cards.free_mib[count:], at, found.memory_mib)
        np.subtract.at(cards.free_cores[count:], at, found.cores)
        np.subtract.at(cards.free_slots[count:], at, found.slots)
        free_cpu[count:] -= cpu_milli
        free = cards.free_share()
        fits, free_gpu = self._fits(cards, free), free.sum(axis=1)
        fragmentation = self._measure(_node_kind(cards), free_gpu, _usable(fits, free), _count_cards(fits), free_cpu)
        if self._waste is not None:
            fragmentation += self._waste[cards.kind, steps_in(free)].sum(axis=1)
        return Effect(fragmentation[count:] - fragmentation[:count], _on_cards(free[at], found), free_gpu[:count])

    def _by_cards(self, found: Candidates, cpu_milli: int) -> Effect:
        self._refresh()
        rows = found.rows
        at = rows[:, None], found.cards
        before = self._arrays.cards_at(*at)
        after = before._replace(
            free_mib=before.free_mib - found.memory_mib,
            free_cores=before.free_cores - found.cores,
            free_slots=before.free_slots - found.slots,
        )
        free_gpu, free_before, free_after = self._free_gpu[rows], self._card_free[at], after.free_share()
        fits_before, fits_after = self._card_fits[at], self._fits(after, free_after)
        lost = _usable(fits_before, free_before) - _usable(fits_after, free_after)
        fragmentation = self._measure(
            self._node_kind[rows],
            free_gpu - (free_before - free_after).sum(axis=1),
            self._usable[rows] - lost,
            self._usable_cards[rows] - _count_cards(fits_before ^ fits_after),
            self._arrays.free(CPU)[rows] - cpu_milli,
        )
        if (waste := self._waste) is not None:
            kind = before.kind
            fragmentation += (waste[kind, steps_in(free_after)] - waste[kind, steps_in(free_before)]).sum(axis=1)
        return Effect(fragmentation - self._fragmentation[rows], _on_cards(free_before, found), free_gpu)

    def _refresh(self) -> None:
        rows = self._cursor.advance(self._arrays, self._arrays.changed_at)
        if not len(rows):
            return
        cards = self._arrays.cards(rows)
        self._card_free[rows] = free = cards.free_share()
        self._card_fits[rows] = fits = self._fits(cards, free)
        self._node_kind[rows] = kind = _node_kind(cards)
        self._free_gpu[rows] = free_gpu = free.sum(axis=1)
        self._usable[rows] = usable = _usable(fits, free)
        self._usable_cards[rows] = usable_cards = _count_cards(fits)
        self._fragmentation[rows] = self._measure(kind, free_gpu, usable, usable_cards, self._arrays.free(CPU)[rows])

    def _fits(self, cards: CardArrays, free: Ints) -> Mask:
        """Tell whether each card has room for each typical pod, as [row, card, pod]."""
        free_mib = np.where(free > 0, cards.free_mib, -1).astype(np.int32)
        fits: Mask = free_mib[..., None] >= self._memory.take(cards.kind, axis=0)
        if self._any_cores:
            fits &= cards.free_cores[..., None] >= self._cores
        return fits

    def _measure(
        self, kind: Ints, free_gpu: Ints, usable: Floats, usable_cards: NDArray[np.int16], free_cpu: Ints
    ) -> Ints:
        cpu = np.minimum(np.maximum(free_cpu, 0), _MAX_CPU)[:, None].astype(np.float64)
        usable = np.where((usable_cards >= self._count) & (cpu >= self._cpu), usable, 0.0)
        with_cpu = np.minimum(self._gpu_per_cpu.take(kind, axis=0) * np.maximum(cpu, 1), usable)
        weight = self._weight.take(kind, axis=0)
        # Ten times (free - usable) plus the tenths of (usable - with_cpu), each summed over the pods first.
        fragmentation: Floats = (
            10 * free_gpu * self._total_weight[kind]
            - (10 - _NO_CPU_TENTHS) * np.vecdot(usable, weight)
            - _NO_CPU_TENTHS * np.vecdot(with_cpu, weight)
        )
        return fragmentation.astype(np.int64)


def _node_kind(cards: CardArrays) -> Ints:
    """Return the kind of each node's first card in service."""
    kind: Ints = cards.kind[np.arange(len(cards.kind)), (cards.kind > 0).argmax(axis=1)]
    return kind


def _on_cards(free: Ints, found: Candidates) -> Ints:
    total: Ints = (free * (found.slots > 0)).sum(axis=1)
    return total


def _usable(fits: Mask, free: Ints) -> Floats:
    """Sum what is free on the cards that have room for each typical pod, as [row, pod]."""
    if free.shape[1] == 1:
        return np.multiply(fits[:, 0], free, dtype=np.float64)
    usable: Floats = (free[:, None, :].astype(np.float64) @ fits.astype(np.float64))[:, 0]
    return usable


def _count_cards(fits: Mask) -> NDArray[np.int16]:
    """Count the cards that have room for each typical pod, as [row, pod]."""
    count: NDArray[np.int16] = fits[:, 0].astype(np.int16) if fits.shape[1] == 1 else fits.sum(axis=1, dtype=np.int16)
    return count


def _on_kind(kind: CardKind | None, weights: Weights) -> list[tuple[int, int, int]]:
    """Return each typical pod's memory, GPU per millicore of CPU, and weight, on one kind of card."""
    figures = []
    for pod, weight in weights.items():
        share = pod.share_of(kind) if kind else MILLION
        memory = min(pod.share.memory_on(kind.memory_mib), _NEVER) if kind and pod.fits(kind) else _NEVER
        gpu_per_cpu = pod.count * share // max(pod.cpu_milli, 1)
        figures.append((memory, gpu_per_cpu, weight * MILLION**2 // max(share, _MIN_SHARE) ** 2))
    total = sum(weight for _, _, weight in figures)
    return [(memory, gpu_per_cpu, max(weight * _TOTAL_WEIGHT // total, 1)) for memory, gpu_per_cpu, weight in figures]
