import random

import pytest

from aliquot.engine.quota.charges import FIGURES, Charge
from aliquot.engine.quota.fair_share import QueueDemand, fair_shares
from aliquot.engine.quota.quotas import Quotas
from aliquot.model.cards import MILLION
from aliquot.model.pods import PodState
from aliquot.model.queues import Queue
from tests.support.builders.teams import kai_queue, many, node_with, queue, running
from tests.support.planning import plan


def shares(result):
    return {name: gpu["fair_share"] for name, gpu in result.queues.items()}


def quarters(name, count):
    return many(count, name, name, mem=4000)


@pytest.mark.parametrize("cards", [1, 3])
def test_equal_queues_that_hold_half_each_keep_it(cards):
    held = [running(f"old-{at}", f"n-{at // 4}", "ab"[at % 2], mib=4000, owned=True) for at in range(4 * cards)]
    result = plan(node_with(cards), queue("a"), queue("b"), *held, *quarters("a", 2), *quarters("b", 2))
    assert (result.evicted, shares(result)) == ({}, {"a": cards / 2, "b": cards / 2})


@pytest.mark.parametrize(("kind", "expected"), [(queue, {"a": 1.5, "b": 1.5}), (kai_queue, {"a": 1.75, "b": 1.25})])
def test_a_share_stays_within_the_limit(kind, expected):
    result = plan(node_with(3), kind("a", limit=1.75), kind("b"), *quarters("a", 7), *quarters("b", 12))
    assert shares(result) == expected


def test_rounding_moves_a_share_only_between_kais_queues():
    pods = [pod for name in "abcd" for pod in quarters(name, 12)]
    result = plan(node_with(6), queue("a"), queue("b"), kai_queue("c"), kai_queue("d"), *pods)
    assert shares(result) == {"a": 1.5, "b": 1.5, "c": 2, "d": 1}


def test_the_surplus_is_divided_by_weight_in_parts_of_a_card():
    queues = [queue("a", 4), queue("b", 4, weight=3), queue("c", 6)]
    pods = [*many(20, "a", "a"), *many(20, "b", "b"), *many(2, "c", "c")]
    assert shares(plan(node_with(20), *queues, *pods)) == {"a": 6.5, "b": 11.5, "c": 2}


def test_a_lower_priority_gets_nothing_by_rounding():
    queues = [*[QueueDemand(0, 1, MILLION, priority=200)] * 3, QueueDemand(0, 1, MILLION)]
    assert fair_shares(MILLION, queues, MILLION) == [333334, 333333, 333333, 0]


@pytest.mark.parametrize("rounds", [False, True])
def test_exact_shares_are_kept_beside_rounded_ones(rounds):
    quotas = Quotas()
    quotas.set_queues({name: Queue(name, rounds_share=rounds) for name in "ab"})
    for name in "ab":
        quotas.charge(name, Charge(name, "", PodState.PENDING, (3 * MILLION,) + (0,) * (FIGURES - 1), (), False))
    quotas.update_fair_shares((3 * MILLION, 0, 0))
    assert [amounts[0] / MILLION for amounts in quotas.exact_shares.values()] == [1.5, 1.5]
    assert [amounts[0] / MILLION for amounts in quotas.shares.values()] == ([2, 1] if rounds else [1.5, 1.5])
    assert (quotas.exact_shares is quotas.shares) != rounds


def test_any_siblings_get_their_quotas_and_no_more_than_their_limits_or_the_whole():
    chance = random.Random(1)
    for _ in range(2000):
        queues = []
        for _ in range(chance.randint(1, 5)):
            limit = chance.choice([None, chance.randrange(60)])
            demand = min(chance.randrange(80), 80 if limit is None else limit)
            quota, weight, priority = chance.randrange(20), chance.randint(1, 3), chance.choice([100, 100, 200])
            queues.append(QueueDemand(quota, weight, demand, priority, None, limit, chance.random() < 0.5))
        amount = chance.randrange(120)
        given = fair_shares(amount, queues, 10)
        exact = fair_shares(amount, [q._replace(is_rounded=False) for q in queues], 10)
        guaranteed = sum(min(q.quota, q.demand) for q in queues)
        assert sum(given) <= sum(exact) == max(guaranteed, min(amount, sum(q.demand for q in queues)))
        for q, share, exact_share in zip(queues, given, exact, strict=True):
            assert min(q.quota, q.demand) <= share <= (amount + guaranteed if q.limit is None else q.limit)
            assert q.is_rounded or share == exact_share <= q.demand
