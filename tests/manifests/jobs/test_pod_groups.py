import pytest

from tests.support.builders.teams import (
    TOPOLOGY,
    asking,
    in_sub_groups,
    many,
    namespaced,
    node_with,
    pod_group,
)
from tests.support.planning import plan


@pytest.mark.parametrize(
    ("group", "member"),
    [
        (pod_group("g", 3), {"group": "g"}),
        (
            namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", "g", minMember=3, queue="default"),
            {"annotations": {"scheduling.k8s.io/group-name": "g"}},
        ),
        (
            namespaced("scheduling.x-k8s.io/v1alpha1", "PodGroup", "g", minMember=3),
            {"labels": {"scheduling.x-k8s.io/pod-group": "g"}},
        ),
    ],
)
def test_each_projects_pod_group(group, member):
    assert [len(plan(node_with(count), group, *many(5, "p", **member)).placed) for count in (2, 3, 4)] == [0, 3, 4]
    assert plan(node_with(4), group, *many(2, "p", **member)).why("p-0") == (
        "GangIncomplete: its gang, default/g, has 2 of the 3 pods that it needs"
    )
    assert "PodGroup, g" in plan(node_with(4), *many(3, "p", **member)).why("p-0")


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        ({"subGroups": [{"name": "other"}]}, "subgroup-name must be one of other"),
        ({"subGroups": [{"name": "x", "parent": "x"}]}, "part of a cycle"),
        ({"subGroups": [{"name": "x"}, {"name": "x"}]}, "a name of its own"),
        ({"minMember": -1}, "0 or more"),
        ({"minMember": 1, "minSubGroup": 1}, "together"),
        ({"topologyConstraint": {"topology": "moon", "requiredTopologyLevel": "rack"}}, "moon does not exist"),
        ({"topologyConstraint": {"topology": "dc", "requiredTopologyLevel": "shelf"}}, "no level shelf"),
    ],
)
def test_a_bad_pod_group_stops_only_its_pods(spec, why):
    result = plan(node_with(2), TOPOLOGY, pod_group("g", **spec), *in_sub_groups(x=1), asking("good"))
    assert (result.pending["x-0"]["reason"], list(result.placed)) == ("PodGroupInvalid", ["good"])
    assert why in result.why("x-0")
