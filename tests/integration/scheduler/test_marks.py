"""What the scheduler writes on pods for the autoscalers."""

import time

from tests.support.builders.objects import (
    DO_NOT_DISRUPT,
    MARKED,
    MARKS,
    SAFE_TO_EVICT,
    granted,
    labelled_node,
    node,
    owned_by,
    pod,
)
from tests.support.cluster import PODS, eventually

FOREIGN = {"schedulerName": "default-scheduler"}


def marks_of(cluster, name):
    annotations = cluster.pod(name)["metadata"].get("annotations", {})
    return {key: text for key, text in annotations.items() if key in MARKED}


def taint(cluster, name, key=None, value=""):
    taints = [{"key": key, "value": value, "effect": "NoSchedule"}] if key else []
    cluster.request("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": taints}})


def test_every_pod_that_holds_a_card_is_marked_however_it_was_bound(cluster, proxy, start_scheduler):
    cluster.create(node("a", *[16000] * 4), labelled_node("plain", 1))
    cluster.start(
        pod("on-plugin", on="plain", gpu=1, spec=FOREIGN),
        pod("cpu", on="a"),
        pod("copied", on="a", annotations=MARKED),
        owned_by(granted("daemon", "a-0", 1000), "DaemonSet", "probe"),
        granted("own", "a-0", 1000, annotations={DO_NOT_DISRUPT: "false", SAFE_TO_EVICT: "true"}),
        granted("old", "a-0", 1000),
        pod("foreign", on="a", gpu=1, spec=FOREIGN),
    )
    started = {"name": "main", "image": "app", "imageID": "", "ready": True, "restartCount": 0}
    status = {"containerStatuses": [started | {"state": {"running": {}}}]}
    cluster.request("PATCH", f"{PODS}/foreign/status", {"status": status})
    lost = proxy.inject(f"PATCH {PODS}/old", status=500)
    start_scheduler(proxy)
    eventually(lambda: [marks_of(cluster, name) for name in ("old", "foreign", "copied")] == [MARKED, MARKED, {}])
    assert lost.reached.is_set()
    assert [marks_of(cluster, name) for name in ("on-plugin", "cpu", "daemon")] == [{}] * 3
    assert marks_of(cluster, "own") == {DO_NOT_DISRUPT: "false", SAFE_TO_EVICT: "true"}

    proxy.inject(f"PATCH {PODS}/new", status=500)
    cluster.create(pod("new", gpu=1, mem=1000))
    cluster.grants("new")
    assert marks_of(cluster, "new") == MARKED


def test_the_marks_are_lifted_while_an_autoscaler_drains_the_node(cluster, start_scheduler):
    cluster.create(node("a", 16000), node("b", 16000), node("c", 16000))
    cluster.start(granted("authors", "a-0", 1000, annotations={DO_NOT_DISRUPT: "true"}))
    cluster.start(*(granted(name, f"{name}-0", 1000) for name in "abc"))
    start_scheduler(cluster)
    eventually(lambda: all(marks_of(cluster, name) == MARKED for name in "abc"))
    eventually(lambda: MARKS in marks_of(cluster, "authors"))

    taint(cluster, "c", "ToBeDeletedByClusterAutoscaler", str(int(time.time())))
    taint(cluster, "a", "karpenter.sh/disrupted")
    eventually(lambda: (marks_of(cluster, "a"), marks_of(cluster, "authors")) == ({}, {DO_NOT_DISRUPT: "true"}))
    assert (marks_of(cluster, "b"), marks_of(cluster, "c")) == (MARKED, MARKED)
    taint(cluster, "a")
    eventually(lambda: (marks_of(cluster, "a"), marks_of(cluster, "c")) == (MARKED, {}))

    cluster.delete_pod("c")
    cluster.request("DELETE", "/api/v1/nodes/c")
    cluster.request("PATCH", f"{PODS}/b", {"metadata": {"annotations": {DO_NOT_DISRUPT: None}}})
    eventually(lambda: marks_of(cluster, "b") == MARKED)
