"""The scheduler and `plan --live` beside a NodeResourceTopology, which the test publishes itself."""

import json

from tests.support.builders.objects import labelled_node, pod
from tests.support.builders.rules import numa_zones
from tests.support.planning import run

REPORT = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/a"


def test_a_pod_waits_until_one_zone_has_room(cluster, start_scheduler):
    cluster.define_loosely("topology.node.k8s.io/v1alpha2", "NodeResourceTopology", "Cluster")
    cluster.create(labelled_node("a", 4), numa_zones("a", {"gpu": (2, 1)}, {"gpu": (2, 1)}))
    start_scheduler(cluster)
    cluster.create(pod("first", gpu=2), pod("second", gpu=2))
    for name in ("first", "second"):
        cluster.condition(name, "NumaAlignment")
    printed = json.loads(run("plan", "--live", "--kubeconfig", cluster.kubeconfig, "-o", "json").stdout)
    assert [each["reason"] for each in printed["pending"]] == ["NumaAlignment"] * 2
    cluster.request("PATCH", REPORT, numa_zones("a", {"gpu": (2, 1)}, {"gpu": 2}))
    assert cluster.grants("first")
    assert list(cluster.bound()) == ["first"]
