"""Tests whether cards have room for one share, beside what other pods hold there. Each rule is written only here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from aliquot.engine.capacity.arrays import CardArrays, Ints, Mask
from aliquot.engine.capacity.card_layouts import profile_code
from aliquot.model.cards import ALL_CORES, MILLION, WHOLE_PORTION, Load, Share, least_instance_share
from aliquot.model.unschedulable import Reason


class CardFit(NamedTuple):
    """The result of testing one share against some cards."""

    fits: Mask
    memory_mib: Ints  # the share's memory on each card
    exclusive: Mask  # where it must be the card's only user


def memory_on(share: Share, size_mib: Ints) -> Ints:
    """Return the share's memory on each card: `Share.memory_on` for arrays."""
    if not share.portion:
        return np.full_like(size_mib, share.memory_mib)
    if share.takes_all_memory:
        return size_mib
    return np.maximum(size_mib * share.portion // WHOLE_PORTION, np.minimum(size_mib, 1))


def exclusive(share: Share, unshared: bool, cards: CardArrays) -> Mask:
    """Tell where the share must be alone. All of a card's compute means all of it, unless compute is oversubscribed."""
    if share.cores == ALL_CORES and not unshared:
        result: Mask = cards.size_cores == ALL_CORES
        return result
    return np.full(cards.size_cores.shape, unshared)


def rules(share: Share, cards: CardArrays, memory_mib: Ints, alone: Mask) -> Iterator[tuple[Reason, Mask]]:
    """Yield each rule with the cards that pass it, in the order in which they are reported."""
    if share.profile:
        yield Reason.GPU_PROFILE, cards.profile == profile_code(share.profile)
    elif share.portion and np.count_nonzero(cards.profile):
        yield Reason.GPU_PROFILE, (cards.profile == 0) | (cards.share >= least_instance_share(share))
    if not share.takes_all_memory:
        yield Reason.GPU_SIZE_UNKNOWN, cards.size_mib > 0
    yield Reason.GPU_MEMORY, cards.free_mib >= memory_mib
    if share.cores:
        yield Reason.GPU_CORES, cards.free_cores >= share.cores
    else:
        # A share with no compute limit still needs a card whose compute is not all allocated.
        yield Reason.GPU_CORES, (cards.free_cores > 0) | (cards.size_cores == 0)
    yield Reason.GPU_SLOTS, cards.free_slots > 0
    yield Reason.GPU_EXCLUSIVE, ~alone | (cards.free_slots == cards.size_slots)


def card_fit(share: Share, unshared: bool, cards: CardArrays, eligible: Mask) -> CardFit:
    """Test the share against each eligible card."""
    memory_mib = memory_on(share, cards.size_mib)
    alone = exclusive(share, unshared, cards)
    fits = eligible.copy()
    for _, passes in rules(share, cards, memory_mib, alone):
        fits &= passes
    return CardFit(fits, memory_mib, alone)


def single_card_fit(
    share: Share, unshared: bool, size: Load, free: Load, profile: str = "", part: int = MILLION
) -> CardFit:
    """Test the share against one card. Each field of the result is an array of no dimension."""
    return card_fit(share, unshared, _single_card(size, free, profile, part), np.array(True))


def single_card_failures(share: Share, size: Load, free: Load) -> list[Reason]:
    """List the rules that the share breaks on one physical card."""
    cards = _single_card(size, free, "", MILLION)
    tested = rules(share, cards, memory_on(share, cards.size_mib), exclusive(share, False, cards))
    return [reason for reason, passes in tested if not passes]


def _single_card(size: Load, free: Load, profile: str, part: int) -> CardArrays:
    return CardArrays._make(map(np.array, (*size, *free, 0, 0, profile_code(profile), part)))


def most_on_one_numa_node(fits: Mask, numa: Ints) -> Ints:
    """Return for each row the largest number of fitting cards that share a NUMA node."""
    most = np.zeros(len(fits), np.int64)
    for zone in np.unique(numa[fits]):
        most = np.maximum(most, (fits & (numa == zone)).sum(axis=1))
    return most
