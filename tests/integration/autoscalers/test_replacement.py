from tests.support.programs.cloud import NODE_CLAIMS, NODE_POOL, InstanceType, deployment


def test_drifted_nodes_are_replaced_in_turn_and_each_new_node_comes_first(karpenter, cloud):
    def set_budget(nodes):
        cloud.request("PATCH", NODE_POOL, {"spec": {"disruption": {"budgets": [{"nodes": nodes}]}}})

    def is_replaced():
        conditions = [each for pod in cloud.pods().values() for each in pod["status"].get("conditions", [])]
        assert [each for each in conditions if (each["type"], each["status"]) == ("PodScheduled", "False")] == []
        running = cloud.running()
        assert len(running) >= 2
        return len(running) == 4 and old.isdisjoint(cloud.nodes())

    karpenter.prepare(cloud, InstanceType("gpu-1", 1))
    karpenter.start(cloud)
    cloud.start_scheduler()
    cloud.create(deployment("whole", 1, gpu=1), deployment("slice", 2, gpu=1, mem=40000))
    cloud.create(deployment("fraction", 1, annotations={"gpu-fraction": "0.6"}))
    before = cloud.until(lambda: len(running := cloud.running()) == 4 and running)
    old = set(before.values())
    assert len(old) == 3

    set_budget("0")
    karpenter.drift(cloud)
    cloud.until(lambda: str(cloud.request("GET", NODE_CLAIMS)).count("'type': 'Drifted'") >= 3)
    cloud.throughout(lambda: cloud.running() == before, 15)
    set_budget("10%")
    cloud.until(is_replaced, seconds=400)
    assert len(set(cloud.running().values())) == 3


def test_a_deleted_node_is_drained_but_for_its_authors_mark(karpenter, cloud):
    karpenter.prepare(cloud, InstanceType("gpu-1", 1))
    karpenter.start(cloud)
    cloud.start_scheduler()
    mark = {"karpenter.sh/do-not-disrupt": "true"}
    cloud.create(deployment("slice", 1, gpu=1, mem=4000), deployment("kept", 1, gpu=1, mem=4000, annotations=mark))
    before = cloud.until(lambda: len(running := cloud.running()) == 2 and running)
    [old] = set(before.values())

    cloud.request("DELETE", NODE_CLAIMS)  # as Karpenter does at expiry
    after = cloud.until(lambda: len(running := cloud.running()) == 2 and running != before and running)
    assert {name.split("-")[0]: node == old for name, node in after.items()} == {"kept": True, "slice": False}
    cloud.scale("kept", 0)
    cloud.until(lambda: old not in cloud.nodes())
