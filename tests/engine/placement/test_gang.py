import pytest

from aliquot.model.policy import Policy
from tests.support.builders.objects import node
from tests.support.builders.teams import (
    TOPOLOGY,
    asking,
    filling,
    in_sub_groups,
    many,
    node_with,
    pod_group,
    queue,
    running,
)
from tests.support.planning import plan


def test_a_gang_is_all_or_nothing_and_one_that_can_never_fit_blocks_no_one():
    gangs = [pod_group("big", 5, queue="q"), *many(5, "big", group="big"), pod_group("fits", 3, queue="q")]
    result = plan(node_with(4), queue("q", 8), *gangs, *many(3, "fits", group="fits"))
    assert list(result.placed) == ["fits-0", "fits-1", "fits-2"]
    assert result.why("big-4").startswith("GangDoesNotFit: its gang, default/big, needs 5 pods placed together")


def test_a_gangs_limit_is_checked_on_the_whole():
    result = plan(node_with(4), queue("q", limit=2), pod_group("g", 3, queue="q"), *many(3, "p", group="g"))
    assert result.why("p-2") == "QueueLimit: q holds 0 of its limit of 2 cards; its gang of 3 pods needs 3"


def test_a_gang_that_a_first_greedy_try_would_miss():
    picky = asking("p-1", group="g", spec={"nodeSelector": {"kubernetes.io/hostname": "a"}})
    assert len(plan(node("a", 16000), node("b", 16000), pod_group("g", 2), asking("p-0", group="g"), picky).placed) == 2


@pytest.mark.parametrize("policy", Policy)
def test_a_gang_with_slices_of_two_cards_fills_a_node_of_three(policy):
    gang = [pod_group("g", 3), *many(3, "p", group="g", gpu=2, mem=8000)]
    assert len(plan(node_with(3), *gang, policy=policy).placed) == 3


def test_a_mixed_gang_is_packed_if_spreading_leaves_no_room():
    slices = [asking(f"p-{at}", group="g", mem=mib) for at, mib in enumerate([8000, 8000, 6000, 5000, 5000])]
    assert len(plan(node_with(2), pod_group("g", 5), *slices, policy=Policy.SPREAD).placed) == 5


def test_task_priority_decides_who_is_in_the_minimum():
    keen = asking("z", group="g", labels={"kai.scheduler/task-priority": "5"})
    assert sorted(plan(node_with(2), pod_group("g", 2), *many(2, "p", group="g"), keen).placed) == ["p-0", "z"]


@pytest.mark.parametrize(("count", "wanted", "placed"), [(4, None, 0), (5, None, 5), (4, 1, 3), (2, 1, 2), (1, 1, 0)])
def test_sub_groups(count, wanted, placed):
    subs = [{"name": "x", "minMember": 3}, {"name": "y", "minMember": 2}]
    group = pod_group("g", subGroups=subs, minSubGroup=wanted)
    assert len(plan(node_with(count), group, *in_sub_groups(x=3, y=2)).placed) == placed


def test_an_optional_sub_group_is_evicted_whole_and_alone():
    group = pod_group("g", minSubGroup=1, subGroups=[{"name": name, "minMember": 2} for name in "xy"])
    members = [
        running(f"{name}-{at}", f"n-{at}", group="g", labels={"kai.scheduler/subgroup-name": name})
        for at, name in enumerate("xxyy")
    ]
    assert sorted(plan(node_with(4), group, *members, asking("p", priority=9)).evicted) in (
        ["x-0", "x-1"],
        ["y-2", "y-3"],
    )


def racks():
    """Rack r1 occurs in both zones, and is two racks."""
    places = {"a": ("z1", "r1"), "b": ("z1", "r2"), "c": ("z1", "r2"), "d": ("z2", "r1"), "e": ("z1", "r3")}
    return [TOPOLOGY, *(node(n, 16000, labels={"zone": z, "example.com/rack": r}) for n, (z, r) in places.items())]


@pytest.mark.parametrize(
    ("size", "levels", "nodes"),
    [
        (2, {"requiredTopologyLevel": "rack"}, "bc"),
        (3, {"requiredTopologyLevel": "rack"}, ""),
        (2, {"preferredTopologyLevel": "example.com/rack"}, "bc"),
        (4, {"preferredTopologyLevel": "rack"}, "abce"),
        (5, {"preferredTopologyLevel": "rack"}, "abcde"),
        (5, {"preferredTopologyLevel": "rack", "requiredTopologyLevel": "zone"}, ""),
    ],
)
def test_topology(size, levels, nodes):
    result = plan(
        *racks(), pod_group("g", size, topologyConstraint={"topology": "dc"} | levels), *many(size, "p", group="g")
    )
    assert "".join(sorted(map(result.node, result.placed))) == nodes
    assert nodes or result.pending["p-0"]["reason"] == "Topology"


def test_elastic_pods_and_evictions_keep_to_the_required_domain():
    group = pod_group("g", 1, topologyConstraint={"topology": "dc", "requiredTopologyLevel": "rack"})
    result = plan(*racks(), group, running("first", "b-0", group="g"), *many(2, "p", group="g"))
    assert (result.node("p-0"), list(result.pending)) == ("c", ["p-1"])
    group["spec"]["minMember"] = 2
    residents = [running(f"on-{name}", f"{name}-0") for name in "abcd"]
    assert sorted(plan(*racks(), group, *residents, *many(2, "p", group="g", priority=9)).evicted) == ["on-b", "on-c"]


@pytest.mark.parametrize(
    ("size", "levels", "nodes"),
    [
        (2, {"requiredTopologyLevel": "row"}, "cd"),
        (3, {"requiredTopologyLevel": "row"}, ""),
        (2, {"preferredTopologyLevel": "row"}, "cd"),
        (2, {"preferredTopologyLevel": "row", "topology": "absent"}, "cd"),
        (2, {"preferredTopologyLevel": "row", "requiredTopologyLevel": "hall"}, "cd"),
        (4, {"preferredTopologyLevel": "row", "requiredTopologyLevel": "hall"}, "abcd"),
    ],
)
def test_with_no_topology_object_a_level_is_a_node_label(size, levels, nodes):
    rows = {"a": {}, "b": {"row": "1"}, "c": {"row": "2"}, "d": {"row": "2"}}
    cluster = [node(name, 16000, labels={"hall": "x"} | labels) for name, labels in rows.items()]
    result = plan(*cluster, pod_group("g", size, topologyConstraint=levels), *many(size, "p", group="g"))
    assert "".join(sorted(each["node"] for each in result.placed.values())) == nodes


def test_a_gang_that_is_tried_in_another_order_finds_its_victims_again():
    cluster = [node_with(4), node("m", 16000, 16000, 16000), pod_group("g", 3)]
    cluster += [*filling("n", range(4), "low"), *filling("m", range(3), "mid", priority=1)]
    gang = [asking(f"p-{at}", group="g", priority=5, gpu=cards) for at, cards in enumerate([3, 2, 2])]
    result = plan(*cluster, *gang)
    assert ([result.node(f"p-{at}") for at in range(3)], len(result.evicted)) == (["m", "n", "n"], 7)
