"""Jobs whose later pods are created only once their first is bound, on a real API server."""

from tests.support.builders.objects import node, with_meta
from tests.support.builders.teams import asking, namespaced
from tests.support.cluster import PODS, eventually

LWS = "leaderworkerset.sigs.k8s.io"


def node_of(cluster, name):
    return eventually(lambda: cluster.pod(name)["spec"].get("nodeName"))


def test_an_exclusive_leader_is_bound_alone_once_a_domain_can_hold_its_workers(cluster, start_scheduler):
    def member(index):
        return asking(f"w-{index}", labels={f"{LWS}/name": "w", f"{LWS}/worker-index": str(index)})

    group = {"size": 3, "workerTemplate": {"spec": asking("")["spec"]}}
    owner = namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", leaderWorkerTemplate=group)
    cluster.define_loosely(owner["apiVersion"], owner["kind"])
    cluster.create(with_meta(owner, annotations={f"{LWS}/exclusive-topology": "pool"}))
    cluster.create(node("small", 16000, 16000, labels={"pool": "a"}), member(0))
    start_scheduler(cluster)
    assert "needs 3 whole cards in one pool" in cluster.condition("w-0")["message"]
    cluster.create(node("large", *[16000] * 3, labels={"pool": "b"}))
    assert node_of(cluster, "w-0") == "large"
    cluster.create(member(1), member(2))
    assert [node_of(cluster, name) for name in ("w-1", "w-2")] == ["large", "large"]


def test_a_group_waits_for_its_min_resources_until_the_one_before_it_has_gone(cluster, start_scheduler):
    def create_driver(name):
        group = namespaced("scheduling.volcano.sh/v1beta1", "PodGroup", name, minResources={"nvidia.com/gpu": "3"})
        cluster.create(group, asking(name, annotations={"scheduling.k8s.io/group-name": name}))

    cluster.define_loosely("scheduling.volcano.sh/v1beta1", "PodGroup")
    cluster.create(node("n", *[16000] * 4))
    create_driver("first")
    start_scheduler(cluster)
    node_of(cluster, "first")
    create_driver("second")
    eventually(lambda: "groups that have started still need 2" in cluster.condition("second")["message"])
    cluster.request("DELETE", f"{PODS}/first?gracePeriodSeconds=0")
    assert node_of(cluster, "second") == "n"
