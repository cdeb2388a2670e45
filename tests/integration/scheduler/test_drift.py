"""The scheduler beside Karpenter's objects, with no Karpenter."""

from tests.support.builders.karpenter import node_claim, node_pool
from tests.support.builders.objects import MARKS, granted, labelled_node, node, pod
from tests.support.cluster import eventually


def drifted_node(cluster):
    for kind in ("NodePool", "NodeClaim"):
        cluster.define_loosely("karpenter.sh/v1", kind, "Cluster")
    cluster.create(node("old", 16000), node("new", 16000), node_pool({"nodes": "0"}), node_claim("old"))
    cluster.start(granted("chat", "old-0", 1000))
    return lambda: cluster.request("PATCH", "/apis/karpenter.sh/v1/nodepools/gpu", node_pool({"nodes": "1"}))


def test_a_drifted_nodes_pods_are_evicted_once_its_pools_budget_allows(cluster, start_scheduler):
    allow = drifted_node(cluster)
    scheduler = start_scheduler(cluster)
    eventually(lambda: MARKS in cluster.pod("chat")["metadata"]["annotations"])
    cluster.create(pod("next", gpu=1, mem=1000))
    assert cluster.grants("next")["main"][0]["uuid"] == "GPU-new-0"
    assert "deletionTimestamp" not in cluster.pod("chat")["metadata"]
    allow()
    assert "replace its node old" in eventually(lambda: dict(cluster.events("chat")).get("Drift"))
    assert "deletionTimestamp" in cluster.pod("chat")["metadata"]
    assert scheduler.metric('aliquot_scheduler_evictions_total{reason="drift"}') == 1
    eventually(lambda: "DriftEmptying" in dict(cluster.events("old")))


def test_under_no_evictions_they_only_lose_their_marks(cluster, start_scheduler):
    allow = drifted_node(cluster)
    start_scheduler(cluster, "--no-evictions")
    eventually(lambda: MARKS in cluster.pod("chat")["metadata"]["annotations"])
    allow()
    eventually(lambda: MARKS not in cluster.pod("chat")["metadata"]["annotations"])
    assert "marks are lifted" in eventually(lambda: dict(cluster.events("old")).get("DriftEmptying"))
    assert "deletionTimestamp" not in cluster.pod("chat")["metadata"]


def test_a_node_that_an_autoscaler_has_only_just_created_takes_no_pod(cluster, start_scheduler):
    created = labelled_node("new", 2)
    created["metadata"]["labels"]["aliquot.io/agent"] = "true"
    del created["status"]["conditions"]
    cluster.create(created, pod("p", gpu=1))
    start_scheduler(cluster)
    cluster.condition("p", "NodeNotReady")
