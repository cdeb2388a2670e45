"""Which drifted nodes are emptied, and when, on a clock of the test's own."""

import json

import pytest

from aliquot.engine.engine import Engine
from aliquot.manifests.readers import known_kinds
from aliquot.model.policy import EngineOptions
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.disruption.turns import STALL_SECONDS, Turns
from tests.support.builders.karpenter import node_claim, node_pool
from tests.support.builders.objects import (
    DO_NOT_DISRUPT,
    MARKED,
    SAFE_TO_EVICT,
    granted,
    node,
    owned_by,
    pod,
    with_meta,
)
from tests.support.planning import NOW


class World:
    def __init__(self, *objects, evictions=True, asks_for_nodes=True):
        self.cache = AssumeCache(Engine(EngineOptions(evictions=evictions)), frozenset({"aliquot"}))
        self.turns = Turns(self.cache, asks_for_nodes=asks_for_nodes)
        self.now = NOW.timestamp()
        self.set(*objects)

    def set(self, *objects):
        for each in objects:
            raw = json.dumps(with_meta(each, uid=each["metadata"]["name"], creationTimestamp=NOW.isoformat())).encode()
            if each["kind"] == "Pod":
                self.cache.pod_changed(raw)
            else:
                self.cache.object_changed(known_kinds.find(each["apiVersion"], each["kind"]), raw)

    def step(self, after=0):
        self.now += after
        self.cache.catch_up()
        return self.turns.step(self.now)

    def evict(self, step):
        for each in step.evict:
            self.turns.evicted(each, self.now)
            self.cache.pod_gone(each.uid)
        return [each.name for each in step.evict]


def replica(name, card, mib=9000, annotations=MARKED, **rest):
    return owned_by(granted(name, card, mib, annotations=annotations, **rest), "ReplicaSet", "web")


def drifted(*names):
    """Nodes of one card, each with a pod beside which no other fits."""
    return [each for n in names for each in (node(n, 16000), node_claim(n), replica(f"on-{n}", f"{n}-0"))]


def budget(allowed):
    spec = {"selector": {}, "maxUnavailable": 1}
    built = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "spec": spec}
    return built | {"metadata": {"name": "pdb", "namespace": "default"}, "status": {"disruptionsAllowed": allowed}}


def test_a_new_node_is_asked_for_before_a_pod_is_evicted_and_nodes_go_in_turn():
    world = World(node_pool(), *drifted("a", "b"))
    step = world.step()
    assert (step.evict, list(step.displaced), step.released) == ([], ["on-a"], set())
    world.set(node("new", 16000, 16000), node_claim("new", drifted=False))
    assert world.evict(world.step()) == ["on-a"]
    assert world.step(after=30).evict == []

    world.set(node("a", 16000, taints=[{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]))
    assert world.step(after=5).evict == []
    world.cache.object_gone("a")
    world.cache.object_gone("claim-a")
    assert world.evict(world.step()) == ["on-b"]


@pytest.mark.parametrize(("nodes", "count"), [("0", 0), ("10%", 1), ("2", 2), ("100%", 3)])
def test_as_many_go_at_once_as_the_budget_allows_but_never_the_whole_pool(nodes, count):
    world = World(node_pool({"nodes": nodes}), *drifted(*"abcdef"), node("other", *[16000] * 8))
    assert len(world.step().evict) == count


def test_a_node_that_is_not_ready_uses_the_budget():
    down = node("down", 16000, ready=False), node_claim("down", drifted=False)
    assert World(node_pool(), *drifted("a"), *down, node("other", 16000)).step().evict == []


def test_room_is_not_counted_twice():
    world = World(node_pool({"nodes": "2"}), *drifted(*"abcd"), node("other", 16000))
    step = world.step()
    assert (world.evict(step), list(step.displaced)) == (["on-a"], ["on-b"])
    assert world.step(after=1).evict == []  # the replacement has yet to take its place


def test_no_pod_of_a_node_is_evicted_until_all_have_a_place():
    world = World(node_pool(), *drifted("a"), replica("second", "a-0", 7000), node("other", 10000))
    step = world.step()
    assert (step.evict, list(step.displaced)) == ([], ["second"])


@pytest.mark.parametrize(
    ("annotations", "waits"),
    [
        ({DO_NOT_DISRUPT: "true"}, True),
        ({DO_NOT_DISRUPT: "2h"}, True),
        ({DO_NOT_DISRUPT: "30m"}, False),
        ({DO_NOT_DISRUPT: "false"}, False),
        ({SAFE_TO_EVICT: "false"}, False),
    ],
)
def test_an_authors_mark_on_any_pod_counts_as_in_karpenter(annotations, waits):
    beside = pod("beside", on="a", annotations=annotations, spec={"schedulerName": "default-scheduler"})
    step = World(node_pool(), *drifted("a", "b"), beside, node("other", 16000)).step(after=3600)
    assert [each.name for each in step.evict] == ["on-b" if waits else "on-a"]
    assert ("default/beside" in step.blocked.get("a", "")) == waits


def test_a_node_that_is_annotated_stays():
    kept = node("a", 16000, annotations={DO_NOT_DISRUPT: "true"})
    step = World(node_pool(), *drifted("a"), kept, node("other", 16000)).step()
    assert (step.evict, list(step.blocked)) == ([], ["a"])


def test_pods_go_as_their_disruption_budget_allows():
    world = World(node_pool(), *drifted("a"), replica("second", "a-0", 1000), node("other", 16000), budget(0))
    assert "PodDisruptionBudget" in world.step().blocked["a"]
    world.set(budget(1))
    assert world.evict(world.step()) == ["on-a"]
    world.set(budget(0))
    step = world.step(after=10)
    assert (step.evict, step.emptying) == ([], {"a"})


def test_under_no_evictions_only_the_marks_of_the_node_whose_turn_it_is_are_lifted():
    step = World(node_pool(), *drifted("a", "b"), node("other", 16000), evictions=False).step()
    assert (step.evict, step.displaced, step.released) == ([], {}, {"a"})


def test_where_no_node_can_be_asked_for_the_node_is_left_to_karpenter():
    step = World(node_pool(), *drifted("a", "b"), asks_for_nodes=False).step()
    assert (step.evict, step.displaced, step.released) == ([], {}, {"a"})


def test_another_schedulers_pod_is_left_to_karpenter_once_it_has_room():
    world = World(node_pool(), *drifted("a"), replica("on-a", "a-0", spec={"schedulerName": "default-scheduler"}))
    assert world.step().released == set()
    world.set(node("other", 16000))
    assert ((step := world.step()).evict, step.released) == ([], {"a"})


def test_a_pool_that_gets_no_new_node_opens_again_and_makes_do_with_its_own_room():
    world = World(node_pool(), *drifted("a", "b"), node("b", 16000, 16000), node("a", 16000, 16000))
    assert ((step := world.step()).evict, step.reopened) == ([], set())
    step = world.step(after=STALL_SECONDS)
    assert step.reopened == step.stalled == {"a", "b"}
    world.cache.state.drift.reopen(frozenset(step.reopened))
    step = world.step(after=2)
    assert (world.evict(step), step.reopened) == (["on-b"], {"a"})
    assert world.step(after=2).reopened == {"a"}  # for its replacement


def test_an_empty_node_that_karpenter_does_not_remove_opens_again():
    world = World(node_pool(), *drifted("a"), node("empty", 16000), node_claim("empty"))
    assert ((step := world.step()).reopened, step.displaced) == (set(), {})
    assert world.step(after=60).reopened == {"empty"}
