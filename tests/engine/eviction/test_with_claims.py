"""Gangs, reclaim, preemption and consolidation, with claims."""

import pytest

from tests.support.builders.claims import (
    NIC,
    allocated,
    claim,
    claiming,
    device,
    device_class,
    dra_node,
    either,
    exactly,
    gpu_class,
    holding,
    resource_slice,
    started,
    template,
    wanting,
)
from tests.support.builders.objects import bare_node, node, owned_by
from tests.support.builders.teams import asking, filling, pod_group, queue, running
from tests.support.planning import plan

TEAMS = [gpu_class(), queue("a", 1), queue("b", 1)]
BOTH_WAYS = [*TEAMS, node("d", 16000, 16000), dra_node("d", 2)[1]]
A_HAS_BOTH = [*holding("a-0", "d", "gpu-0", queue="a"), *holding("a-1", "d", "gpu-1", queue="a")]


def test_a_claimed_card_is_reclaimed():
    result = plan(TEAMS, dra_node("d", 2), A_HAS_BOTH, wanting("p", "b"))
    assert result.evicted == {"a-1": "reclaim"}
    assert (result.devices("p"), result.placed["p"]["after"]) == (["card:gpu-1"], ["default/a-1"])
    assert [figures["allocated"] for figures in result.queues.values()] == [1, 1]


def test_a_slice_reclaims_from_a_claim():
    result = plan(BOTH_WAYS, A_HAS_BOTH, asking("p", "b", mem=4000))
    assert (result.evicted, result.cards("p"), result.placed["p"]["after"]) == (
        {"a-1": "reclaim"},
        ["d-1"],
        ["default/a-1"],
    )


def test_a_claim_reclaims_from_all_the_slices_of_one_card():
    slices = [running(f"a-{at}", "d-1", "a", mib=4000) for at in range(2)]
    result = plan(BOTH_WAYS, running("whole", "d-0", "a", priority=100), slices, wanting("p", "b"))
    assert (set(result.evicted), result.devices("p")) == ({"a-0", "a-1"}, ["card:gpu-1"])
    assert result.placed["p"]["after"] == ["default/a-0", "default/a-1"]


def test_a_plain_request_reclaims_a_card_of_a_dra_node():
    result = plan(
        TEAMS, gpu_class(extendedResourceName="nvidia.com/gpu"), dra_node("d", 2), A_HAS_BOTH, asking("p", "b")
    )
    assert (result.evicted, result.devices("p")) == ({"a-1": "reclaim"}, ["container-0-request-0:gpu-1"])


def sharers(*priorities):
    names = [f"s-{at}" for at in range(len(priorities))]
    pods = [
        started(claiming(name, "c", on="d", queue="a", priority=n)) for name, n in zip(names, priorities, strict=True)
    ]
    return [allocated(claim("c"), "d", "gpu-0", to=names), *pods]


@pytest.mark.parametrize(
    "rival", [wanting("p", "b"), wanting("p", "a", terms={"priority": 50})], ids=["reclaim", "preempt"]
)
def test_a_shared_claim_is_freed_only_when_all_its_pods_go(rival):
    cluster = [gpu_class(), queue("a", 0), queue("b", 1), *dra_node("d", 1)]
    result = plan(cluster, sharers(0, 0, 0), rival)
    assert (len(result.evicted), len(result.placed["p"]["after"])) == (3, 3)
    shielded = plan(cluster, sharers(0, 0, 100), rival)
    assert (shielded.evicted, list(shielded.pending)) == ({}, ["p"])


def test_a_lone_pod_is_evicted_before_three_that_share():
    cluster = [*TEAMS, *dra_node("d", 2), *sharers(0, 0, 0), *holding("lone", "d", "gpu-1", queue="a")]
    assert plan(cluster, wanting("p", "b")).evicted == {"lone": "reclaim"}


@pytest.mark.parametrize("terms", [{"finalizer": False, "to": ["old"]}, {"to": ["old", "not-in-the-input"]}])
def test_nobody_is_evicted_for_a_claim_that_would_stay_allocated(terms):
    old = [allocated(claim("old"), "d", "gpu-0", **terms), started(claiming("old", on="d"))]
    result = plan(gpu_class(), dra_node("d", 1), old, wanting("p", terms={"priority": 50}))
    assert (result.evicted, list(result.pending)) == ({}, ["p"])


def test_the_holder_of_a_network_attached_device_is_preempted_on_another_node():
    shelf = resource_slice(None, device("x"), pool="shelf", driver=NIC, allNodes=True)
    old = [
        allocated(claim("old", port=exactly(of=NIC)), None, "x", driver=NIC, pool="shelf", to=["old"]),
        started(claiming("old", on="a")),
    ]
    terms = {"priority": 50, "spec": {"nodeSelector": {"kubernetes.io/hostname": "b"}}}
    result = plan(
        device_class(NIC), bare_node("a"), bare_node("b"), shelf, old, wanting("p", port=exactly(of=NIC), terms=terms)
    )
    assert (result.evicted, result.node("p"), result.placed["p"]["after"]) == ({"old": "preempt"}, "b", ["default/old"])


def gang(size, **terms):
    return [
        pod_group("g", size),
        template("one"),
        *(claiming(f"g-{at}", templates=["one"], group="g", **terms) for at in range(size)),
    ]


def test_a_gang_of_claims_starts_whole_or_not_at_all():
    cluster = [gpu_class(), *dra_node("d", 2), *dra_node("e", 1)]
    assert len(plan(cluster, gang(3)).placed) == 3
    result = plan(cluster, gang(4), wanting("p", card=exactly(count=2)))
    assert list(result.placed) == ["p"]
    assert result.why("g-0").startswith("GangDoesNotFit: its gang, default/g, needs 4 pods placed together")


def test_a_gang_reclaims_across_both_ways_of_asking():
    cluster = [gpu_class(), queue("a", 0), queue("b", 4), *dra_node("d", 2), node("n", 16000, 16000)]
    members = [*gang(2, queue="b"), pod_group("g", 4), *(asking(f"w-{at}", "b", group="g") for at in range(2))]
    result = plan(cluster, A_HAS_BOTH, filling("n", range(2), "plain", "a"), members)
    assert (len(result.evicted), sorted(map(result.node, result.placed))) == (4, ["d", "d", "n", "n"])


def test_a_gang_may_share_one_claim():
    members = [pod_group("g", 3), claim("c"), *(claiming(f"g-{at}", "c", group="g", queue="a") for at in range(3))]
    result = plan(TEAMS, dra_node("d", 1), dra_node("e", 1), members)
    assert ({result.node(name) for name in result.placed}, len(result.placed), result.queues["a"]["allocated"]) == (
        {"d"},
        3,
        1,
    )


def test_a_claim_is_moved_to_make_room_for_a_larger_one():
    scattered = [holding(f"on-{name}", name, "gpu-0", queue="a") for name in "de"]
    scattered = [[held, owned_by(running_pod, "ReplicaSet", "web")] for held, running_pod in scattered]
    cluster = [gpu_class(), queue("a", 4), *dra_node("d", 2), *dra_node("e", 2)]
    result = plan(cluster, *scattered, wanting("p", "a", card=exactly(count=2)))
    assert (result.evicted, result.node("p")) == ({"on-d": "consolidate"}, "d")
    assert result.json["evictions"][0]["message"].endswith("a place is kept for its successor on e")


@pytest.mark.parametrize("small", [dra_node("d", 4, room={"cpu": 6}), dra_node("d", 2)], ids=["cpu", "cards"])
def test_a_gang_takes_its_shared_claim_to_a_node_where_all_of_it_fits(small):
    members = [claiming(f"g-{at}", "c", templates=["one"], group="g", cpu=4) for at in range(2)]
    result = plan(gpu_class(), small, dra_node("e", 4), pod_group("g", 2), claim("c"), template("one"), members)
    assert list(map(result.node, result.placed)) == ["e", "e"]


def test_nobody_is_evicted_for_a_pod_that_would_make_a_shared_claim_non_preemptible_beyond_quota():
    cluster = [gpu_class(), queue("a", 0), *dra_node("d", 1, room={"cpu": 4}), *holding("c", "d", "gpu-0", queue="a")]
    victim = started(asking("victim", "a", gpu=0, cpu=4, on="d"))
    result = plan(cluster, victim, claiming("p", "c", queue="a", priority=100, cpu=4))
    assert (result.evicted, result.pending["p"]["reason"]) == ({}, "QueueQuota")


def test_a_queue_reclaims_for_the_alternative_that_is_within_its_share():
    result = plan(
        TEAMS, dra_node("d", 2), A_HAS_BOTH, wanting("p", "b", card=either(two=exactly(count=2), one=exactly()))
    )
    assert (len(result.evicted), result.devices("p")) == (1, ["card/one:gpu-1"])


def test_a_sharer_that_pays_nothing_for_a_claim_does_not_shield_it():
    guest = started(claiming("guest", "c", on="d", queue="guests"))
    cluster = [gpu_class(), queue("a"), queue("b", 1), queue("guests"), *dra_node("d", 1), *sharers(0), guest]
    assert plan(cluster, wanting("p", "b")).evicted == {"s-0": "reclaim", "guest": "reclaim"}
