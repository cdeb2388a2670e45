import json
from collections import Counter

from tests.support.builders.objects import GRANTS, node
from tests.support.builders.teams import budget
from tests.support.programs.cloud import NODES, ClusterAutoscaler, InstanceType, deployment

COST = "controller.kubernetes.io/pod-deletion-cost"
FLAGS = "--compact", "--compact-after=5s"


def evicted_by_compaction(cloud):
    events = cloud.request("GET", "/api/v1/namespaces/default/events")["items"]
    return [event["involvedObject"]["name"] for event in events if event["reason"] == "Compact"]


def hold_nodes(cloud, value):
    keys = "cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"
    for name in cloud.nodes():
        cloud.request("PATCH", f"{NODES}/{name}", {"metadata": {"annotations": dict.fromkeys(keys, value)}})


def costs(cloud):
    return {name: each["metadata"]["annotations"].get(COST) for name, each in cloud.pods().items()}


def test_a_half_empty_pool_shrinks(autoscaler, cloud):
    autoscaler.prepare(cloud, InstanceType("gpu-2", 2))
    if isinstance(autoscaler, ClusterAutoscaler):  # its provider's new nodes take pods before they have a hostname
        for at in range(4):
            autoscaler.add_node(cloud, f"gpu-2-{at}", "gpu-2")
        hold_nodes(cloud, "true")
        cloud.until(lambda: all("aliquot.io/slot" in each["status"]["allocatable"] for each in cloud.nodes().values()))
    autoscaler.start(cloud)
    scheduler = cloud.start_scheduler()
    # Each node gets two replicas of `web` on one card, and one of `batch` on the other.
    apart = {"labelSelector": {"matchLabels": {"app": "batch"}}, "topologyKey": "kubernetes.io/hostname"}
    spec = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}
    cloud.create(deployment("batch", 4, gpu=1, spec=spec))
    cloud.until(lambda: len(cloud.running()) == 4)
    hold_nodes(cloud, "true")
    cloud.create(deployment("web", 8, gpu=1, mem=40000))
    cloud.until(lambda: len(cloud.running()) == 12)
    cloud.scale("batch", 0)
    cloud.until(lambda: len(cloud.running()) == 8)
    before = cloud.running()
    assert sorted(Counter(before.values()).values()) == [2, 2, 2, 2]

    cloud.stop(scheduler.child)
    cloud.start_scheduler(*FLAGS)
    cloud.throughout(lambda: cloud.running() == before, 12)
    hold_nodes(cloud, None)
    cloud.until(lambda: len(cloud.nodes()) == 2 and len(cloud.running()) == 8, 300)
    cloud.throughout(lambda: len(cloud.nodes()) == 2, 20)
    evicted = evicted_by_compaction(cloud)
    assert len(evicted) == 4 and set(evicted) == before.keys() - cloud.running().keys()


def test_a_deployment_that_scales_down_frees_whole_nodes(cloud):
    """Left to itself, the ReplicaSet deletes from the node that has the most replicas."""
    cloud.create(node("large", 16000, 16000), node("small", 16000))
    cloud.start_scheduler(*FLAGS)
    cloud.create(deployment("web", 6, gpu=1, mem=8000))
    cloud.until(lambda: len(cloud.running()) == 6 and len(set(costs(cloud).values())) == 6)
    cloud.scale("web", 2)
    cloud.until(lambda: len(cloud.pods()) == 2)
    grants = [json.loads(each["metadata"]["annotations"][GRANTS]) for each in cloud.pods().values()]
    assert set(cloud.running().values()) == {"large"}
    assert len({each["containers"]["main"][0]["uuid"] for each in grants}) == 1

    own = next(name for name, cost in costs(cloud).items() if cost is None)
    cloud.request("PATCH", f"/api/v1/namespaces/default/pods/{own}", {"metadata": {"annotations": {COST: "-7"}}})
    cloud.until(lambda: set(costs(cloud).values()) == {"-7", None})
    assert not evicted_by_compaction(cloud)


def test_a_replacement_says_that_it_was_moved_and_a_budget_paces_the_moves(cloud):
    cloud.create(node("a", 16000, 16000))
    first = cloud.start_scheduler()
    cloud.create(deployment("web", 2, gpu=1))
    cloud.until(lambda: len(cloud.running()) == 2)
    cloud.create(node("b", *[16000] * 4), deployment("only", 1, gpu=1), budget("web", {"app": "web"}, minAvailable=1))
    cloud.until(lambda: len(cloud.running()) == 3)
    cloud.stop(first.child)
    cloud.start_scheduler(*FLAGS)
    cloud.until(lambda: list(cloud.running().values()) == ["b"] * 3 and len(evicted_by_compaction(cloud)) == 2)
    grants = {name: json.loads(cloud.pods()[name]["metadata"]["annotations"][GRANTS]) for name in cloud.running()}
    assert {(name.partition("-")[0], each.get("moved")) for name, each in grants.items()} == {
        ("web", True),
        ("only", None),
    }
