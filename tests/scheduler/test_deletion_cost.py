import random
from itertools import pairwise

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.eviction.deletion_cost import deletion_order, rising_costs
from tests.support.builders.objects import node
from tests.support.builders.teams import running
from tests.support.planning import NOW, inputs_of


def test_replicas_that_free_a_node_go_first_and_then_those_that_free_a_card():
    cards = {"r1": "a-0", "r2": "a-1", "r3": "b-0", "r4": "b-0", "r5": "b-1", "r6": "c-0", "r7": "c-0"}
    objects = [node(name, 16000, 16000) for name in "abc"] + [running("other", "a-0", mib=1000)]
    objects += [running(name, card, mib=1000) for name, card in cards.items()]
    view = load(Engine(EngineOptions()), inputs_of(objects), NOW, fair_over_time=False).engine.view
    replicas = [view.pods[f"default/{name}"] for name in cards]
    order = deletion_order(view, replicas, {pod.uid: 0 for pod in replicas})
    assert [pod.name for pod in order] == ["r6", "r7", "r5", "r3", "r4", "r2", "r1"]


def test_costs_rise_and_are_then_left_alone():
    rng = random.Random(0)
    for _ in range(2000):
        present = [rng.choice([0, rng.randint(-9, 3), rng.randint(-2_000_000, 0)]) for _ in range(rng.randint(1, 8))]
        costs = rising_costs(present)
        assert all(one < other for one, other in pairwise([-1_000_001, *costs, 1])), present
        assert rising_costs(costs) == costs


def test_a_new_replica_takes_one_write_and_a_deleted_one_none():
    costs = rising_costs([0] * 20)
    for at in range(20):
        assert rising_costs(fewer := costs[:at] + costs[at + 1 :]) == fewer
        more = [*costs[:at], 0, *costs[at:]]
        assert sum(map(int.__ne__, more, rising_costs(more))) == 1
