import pytest

from tests.support.builders.objects import pod
from tests.support.builders.teams import asking, filling, namespaced, node_with, queue, running
from tests.support.planning import plan

GPU = "nvidia.com/gpu"


def group(name, resources, minimum=1):
    return namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", name, minMember=minimum, minResources=resources)


def of(name):
    return {"annotations": {"scheduling.k8s.io/group-name": name}}


def drivers(resources, in_queue=None, names="xyz", **rest):
    return [[group(name, resources), asking(name, in_queue, **of(name), **rest)] for name in names]


@pytest.mark.parametrize(("cards", "started"), [(2, ""), (3, "x"), (5, "x"), (6, "xy"), (9, "xyz")])
def test_a_group_starts_only_with_room_for_all_that_it_and_the_started_groups_need(cards, started):
    assert "".join(plan(node_with(cards), *drivers({GPU: 3})).placed) == started


def test_the_reason_has_the_figures():
    assert plan(node_with(4), *drivers({GPU: 3})).why("y") == (
        "MinResources: its PodGroup, default/y, needs 3 cards for its minResources; the cluster has room for 3, "
        "and groups that have started still need 2"
    )


def test_the_later_pods_of_a_started_group_are_not_held_whatever_their_priority():
    executors = [asking(f"e-{at}", priority=at + 1, **of("x")) for at in range(2)]
    cluster = [node_with(3), group("x", {GPU: 3}), running("x", "n-0", **of("x")), *drivers({GPU: 2}, names="y")]
    assert sorted(plan(*cluster, *executors).placed) == ["e-0", "e-1"]


def test_a_group_that_has_its_minimum_needs_no_more():
    cluster = [node_with(4), group("x", {GPU: 2}), *filling("n", range(2), "x", **of("x"))]
    assert list(plan(*cluster, *drivers({GPU: 2}, names="y")).placed) == ["y"]


def test_a_driver_with_no_card_and_the_other_projects_pod_group():
    objects = [
        [
            namespaced("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, minMember=1, minResources={GPU: 2}),
            pod(name, labels={"scheduling.x-k8s.io/pod-group": name}, spec={"schedulerName": "aliquot"}),
        ]
        for name in "xy"
    ]
    assert list(plan(node_with(3), *objects).placed) == ["x"]


@pytest.mark.parametrize(
    ("resources", "started"),
    [
        ({"cpu": "100000"}, 0),
        ({"requests.memory": "1Pi"}, 0),
        ({"example.com/nic": 1}, 0),
        ({"limits.cpu": "100000", "count/pods": 900, "pods": 900, GPU: 1}, 3),
        ({GPU: 4, "nvidia.com/gpumem": 16000}, 2),
        ({GPU: 4, "nvidia.com/gpumem-percentage": 100}, 2),
    ],
)
def test_each_kind_of_resource(resources, started):
    assert len(plan(node_with(2), *drivers(resources, mem=4000)).placed) == started


def test_a_queues_limit_must_have_room_too():
    result = plan(node_with(9), queue("q", limit=4), *drivers({GPU: 3}, "q"))
    assert list(result.placed) == ["x"]
    assert result.why("y").startswith(
        "QueueLimit: its PodGroup, default/y, needs 3 cards for its minResources; the limit"
    )


@pytest.mark.parametrize(
    ("in_queue", "priority", "starts"), [("q", 5, True), ("q", 0, False), ("owner", 0, True), ("other", 5, False)]
)
def test_what_it_could_evict_counts_as_room(in_queue, priority, starts):
    cluster = [node_with(3), queue("q"), queue("owner", 3), queue("other"), *filling("n", range(3), "low", "q")]
    result = plan(*cluster, *drivers({GPU: 3}, in_queue, "x", priority=priority))
    assert (len(result.placed), len(result.evicted)) == (starts, starts)


def test_a_bad_amount_is_named():
    assert "minResources: cpu must be a quantity" in plan(node_with(3), *drivers({"cpu": "lots"})).why("x")
