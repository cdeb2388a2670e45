"""Where pods with a ceiling go, what they are charged, and the queues that allow them none."""

import random

import pytest
from msgspec import structs

from aliquot.cluster.plan.load import load
from aliquot.engine.engine import Engine
from aliquot.model.policy import EngineOptions, Policy
from aliquot.model.queues import Queue
from tests.support.builders.ceilings import ceilings, elastic, granted_ceiling
from tests.support.builders.objects import container, granted, node, pod
from tests.support.builders.teams import asking, kai_queue, namespaced, queue, running
from tests.support.planning import NOW, inputs_of, plan


def lender(name, card, mib):
    return granted_ceiling(granted(name, card, mib), 16000)


def test_the_ledger_the_queue_and_the_namespace_count_the_grant_alone():
    quota = namespaced("v1", "ResourceQuota", "gpu", hard={"limits.nvidia.com/gpumem": "16000"})
    pods = [elastic(asking(f"p{at}", "ml", mem=4000)) for at in range(5)]
    result = plan(node("a", 16000), queue("ml", limit=1), quota, pods)
    assert ([ceilings(result, name) for name in result.placed], len(result.pending)) == ([[16000]] * 4, 1)
    assert result.queues["ml"]["allocated"] == 1


def test_a_new_pod_is_granted_what_a_running_one_may_borrow():
    assert plan(node("a", 16000), lender("old", "a-0", 4000), pod("p", mem=12000)).cards("p") == ["a-0"]


@pytest.mark.parametrize("nodes", [[node("a", 16000, 16000)], [node("a", 16000), node("b", 16000)]])
def test_of_two_equally_full_cards_it_takes_the_one_whose_pods_lend(nodes):
    second = "a-1" if len(nodes) == 1 else "b-0"
    cluster = *nodes, granted("fixed", "a-0", 8000), lender("lender", second, 8000)
    assert plan(*cluster, elastic(pod("p", mem=4000))).cards("p") == [second]
    assert plan(*cluster, pod("p", mem=4000)).cards("p") == ["a-0"]


ROOMY = node("a", 80000, 80000, 80000), granted("x", "a-0", 20000), granted("y", "a-1", 10000)


@pytest.mark.parametrize(("ceiling", "card"), [(60000, "a-0"), (61000, "a-1"), ("card", "a-1")])
def test_it_leaves_the_fullest_card_only_if_its_ceiling_does_not_fit_and_opens_no_other(ceiling, card):
    assert plan(*ROOMY, elastic(pod("p", mem=5000), ceiling)).cards("p") == [card]


def test_room_to_borrow_is_not_worth_any_fragmentation():
    cluster = node("a", 16000, 16000), granted("x", "a-0", 12000), granted("y", "a-1", 4000)
    result = plan(*cluster, elastic(pod("p", mem=4000)), pod("q", mem=12000))
    assert (result.cards("p"), result.cards("q")) == (["a-0"], ["a-1"])


def test_a_named_policy_a_filter_and_a_ban_come_first():
    def card(*others, policy=Policy.DEFAULT, **rest):
        return plan(*ROOMY, *others, elastic(asking("p", mem=5000, **rest)), policy=policy).cards("p")

    assert card() == ["a-1"]
    assert card(policy=Policy.BINPACK) == ["a-0"]
    assert card(annotations={"hami.io/gpu-scheduler-policy": "binpack"}) == ["a-0"]
    assert card(annotations={"nvidia.com/nouse-gpuuuid": "GPU-a-1"}) == ["a-0"]
    assert card(queue("strict", allowCeilings=False), in_queue="strict") == ["a-0"]


@pytest.mark.parametrize("containers", [[container(gpu=2, mem=2000)], [container(mem=6000), container("b", mem=6000)]])
def test_a_pod_with_several_slices_is_judged_by_its_worst_card(containers):
    fixed = [granted(f"fixed-{card}", card, 8000) for card in ("a-0", "a-1", "b-0")]
    lenders = [lender(f"lender-{card}", card, 8000) for card in ("b-1", "c-0", "c-1")]
    nodes = [node(name, 16000, 16000) for name in "abc"]
    assert plan(nodes, fixed, lenders, elastic(pod("p", *containers))).node("p") == "c"


@pytest.mark.parametrize("seed", range(12))
def test_a_ceiling_never_opens_a_card_or_overfills_one_and_moves_no_pod_without_one(seed):
    rng = random.Random(seed)
    nodes = [node(name, *[rng.choice([16000, 40000])] * 3) for name in "abcd"]
    cards = rng.sample([f"{name}-{at}" for name in "abcd" for at in range(3)], 7)
    used = {card: rng.choice([2000, 4000, 6000]) for card in cards}
    fixed = [granted(card, card, mib) for card, mib in used.items()]
    mixed = [granted_ceiling(each, 16000) if rng.random() < 0.5 else each for each in fixed]
    new = pod("p", gpu=rng.choice([1, 1, 2]), mem=rng.choice([1000, 2000, 9000]))
    plain = plan(nodes, fixed, new).cards("p")
    assert plan(nodes, mixed, new).cards("p") == plain
    chosen = plan(nodes, mixed, elastic(new)).cards("p")
    assert chosen == plain or set(chosen) <= used.keys()
    assert plan(nodes[::-1], mixed[::-1], elastic(new)).cards("p") == chosen


def test_a_lender_counts_only_while_it_runs_on_a_cluster_that_grows():
    engine = Engine(EngineOptions())
    cluster = [node("a", 16000, 16000, 16000), granted("fixed", "a-0", 8000), granted("other", "a-1", 8000)]
    load(
        engine, inputs_of([*cluster, lender("x", "a-2", 8000), elastic(pod("p", mem=4000))]), NOW, fair_over_time=False
    )
    waiting, x = engine.view.pods["default/p"], engine.view.pods["default/x"]

    def card():
        engine.set_pod(waiting)
        return engine.decide(0).placements[0].grants["main"][0].uuid

    assert card() == "GPU-a-2"
    for at in range(20):
        engine.set_node(structs.replace(engine.view.node("a"), name=f"cpu-{at}", cards=()))
    assert card() == "GPU-a-2"
    engine.set_pod(structs.replace(x, card_uses=(structs.replace(x.card_uses[0], ceiling_mib=0),)))
    assert card() == "GPU-a-0"


@pytest.mark.parametrize(("name", "forbidding"), [("child", "top"), ("kai", "top"), ("exempt", None), ("free", None)])
def test_a_ban_is_inherited_from_the_nearest_queue_that_has_the_setting(name, forbidding):
    queues = [queue("top", allowCeilings=False), queue("mid", parent="top"), queue("child", parent="mid")]
    queues += [kai_queue("kai", parentQueue="mid"), queue("exempt", parent="mid", allowCeilings=True), queue("free")]
    result = plan(node("a", 16000), queues, elastic(asking("p", name, mem=4000)))
    assert ceilings(result, "p") == [None if forbidding else 16000]
    causes = [text.rpartition(": ")[2] for text in result.warnings]
    assert causes == ([f"the queue {forbidding} does not allow ceilings"] if forbidding else [])


def test_a_running_pod_keeps_its_ceiling_under_a_later_ban():
    old = granted_ceiling(running("old", "a-0", "ml", mib=4000), 9000)
    result = plan(node("a", 16000), queue("ml", allowCeilings=False), old)
    assert not result.evicted
    assert ["keeps the one that it was placed with" in text for text in result.warnings] == [True]


@pytest.mark.parametrize(("allowed", "ceiling_mib"), [(True, 16000), (False, 0)])
def test_a_nominated_pod_gets_the_ceiling_that_its_queue_allows_when_it_starts(allowed, ceiling_mib):
    engine = Engine(EngineOptions(watching=True))
    objects = [node("a", 16000), queue("ml"), running("low", "a-0", "ml", owned=True)]
    load(engine, inputs_of([*objects, elastic(asking("p", "ml", priority=5, mem=4000))]), NOW, fair_over_time=False)
    (nominee,) = engine.decide(NOW.timestamp()).eviction_plans[0].nominees
    assert nominee.grants["main"][0].ceiling_mib == 16000
    engine.set_queues({"ml": Queue("ml", allows_ceilings=allowed)})
    engine.remove_pod("default/low")
    (placement,) = engine.decide(NOW.timestamp() + 1).placements
    assert placement.grants["main"][0].ceiling_mib == ceiling_mib
