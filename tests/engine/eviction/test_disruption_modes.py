"""Seeded clusters of Kubernetes' own groups, planned again and again while their victims come back as waiting pods."""

import random
from collections import Counter

import pytest

from tests.support.builders.groups import ALL, group, joined
from tests.support.builders.teams import asking, many, node_with, queue, running
from tests.support.planning import plan


def evictions_until_settled(seed):
    rng = random.Random(seed)
    cards = rng.randint(3, 8)
    fixed = [node_with(cards), *(queue(name, rng.randint(0, cards // 2)) for name in "ab")]
    groups, cards_of, evictions = {}, {}, Counter()

    for arrival in range(5):
        size = rng.randint(1, 4)
        terms = {"in_queue": rng.choice("ab"), "priority": rng.choice([0, 10, 50])}
        groups[f"g{arrival}"] = size, rng.randint(1, size), rng.random() < 0.5, terms
        for _ in range(8):
            objects = []
            for name, (size, minimum, goes_whole, terms) in groups.items():
                names = [f"{name}-{at}" for at in range(size)]
                pods = [
                    running(n, cards_of[n], owned=True, **terms) if n in cards_of else asking(n, **terms) for n in names
                ]
                objects += [group(name, minimum, **ALL if goes_whole else {}), *joined(name, *pods)]
            result = plan(fixed, objects)
            cards_of = {name: card for name, card in cards_of.items() if name not in result.evicted}
            staying = Counter(name.partition("-")[0] for name in cards_of)
            cards_of |= {name: result.cards(name)[0] for name in result.placed}
            after = Counter(name.partition("-")[0] for name in cards_of)
            for name in {name.partition("-")[0] for name in result.evicted}:
                goes_whole = groups[name][2]
                assert not (goes_whole and staying[name]), f"seed {seed}: {name} was evicted in part"
                evictions["whole" if goes_whole else "in part" if staying[name] else "each pod"] += 1
            for name in {name.partition("-")[0] for name in result.placed}:
                assert after[name] >= groups[name][1], f"seed {seed}: {name} was placed below its minimum"
            if not (result.evicted or result.placed):
                break
        else:
            raise AssertionError(f"seed {seed}: the evictions do not end")
    return evictions


def test_groups_are_evicted_as_their_mode_says_and_evictions_end():
    evictions = sum(map(evictions_until_settled, [*range(30), 321, 426]), Counter())
    assert min(evictions["whole"], evictions["in part"]) > 5


@pytest.mark.parametrize("minimum", [2, 3])
def test_a_gang_that_has_just_been_placed_does_not_start_in_part(minimum):
    """The owner of the card comes second, since its queue has the lower priority."""
    first, second = queue("a", 0, priority=200), queue("b", 1)
    waiting = joined("g", *many(minimum - 1, "g", "a"))
    started = joined("g", running("started", "n-0", "a"))
    result = plan(node_with(minimum), first, second, group("g", minimum), started, waiting, asking("owner", "b"))
    assert (list(result.placed), result.evicted) == (["owner"], {})
