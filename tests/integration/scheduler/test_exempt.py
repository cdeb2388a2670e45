"""GPU pods that are bound by others. In the exempt namespaces they wait for a grant, however long."""

import json

import pytest

from tests.support.builders.objects import GRANTS, granted, labelled_node, node, pod
from tests.support.cluster import PODS, eventually
from tests.support.planning import run


def test_a_bound_pod_is_given_a_free_card_of_its_node(cluster, proxy, start_scheduler):
    def has_grant(name):
        return GRANTS in cluster.pod(name)["metadata"].get("annotations", {})

    cluster.create(node("a", 16000, 16000, unschedulable=True), node("b", 16000), labelled_node("plain", 1))
    cluster.start(granted("slice", "a-0", 1000), pod("started", on="b", gpu=1))
    lost = proxy.inject(f"PATCH {PODS}/validator", status=500)
    cluster.create(pod("validator", on="a", gpu=1), pod("on-plain", on="plain", gpu=1))
    start_scheduler(proxy, "--exempt-namespace=default")
    eventually(lambda: has_grant("validator"))
    assert lost.reached.is_set()
    assert cluster.grants("validator") == {"main": [{"uuid": "GPU-a-1", "memory_mib": 16000, "cores": 100}]}

    cluster.create(pod("waits", on="a", gpu=1), pod("zz-small", on="a", gpu=1, mem=500))
    eventually(lambda: has_grant("zz-small"))
    assert [has_grant(name) for name in ("started", "on-plain", "waits")] == [False] * 3
    cluster.delete_pod("validator")
    eventually(lambda: has_grant("waits"))
    assert cluster.grants("waits")["main"][0]["uuid"] == "GPU-a-1"


@pytest.mark.parametrize("flags", [["--exempt-namespace=default"], []], ids=["exempt", "opted out"])
def test_a_pod_that_waits_for_a_grant_holds_no_card_and_is_named(cluster, start_scheduler, flags):
    def output(*arguments):
        return run(*arguments, "--kubeconfig", cluster.kubeconfig).stdout

    cluster.create(node("a", 16000, 16000))
    cluster.start(granted("x", "a-0", 3000), granted("y", "a-1", 3000))
    cluster.create(pod("stray", on="a", gpu=1, spec={"schedulerName": "default-scheduler"}))
    start_scheduler(cluster, *flags)
    cluster.create(pod("p", gpu=1, mem=13000), pod("q", gpu=1, mem=13000))
    assert {cluster.grants(name)["main"][0]["uuid"] for name in "pq"} == {"GPU-a-0", "GPU-a-1"}

    top = json.loads(output("top", "-o", "json"))
    assert [(card["granted_mib"], card["flags"]) for card in top["cards"]] == [(16000, [])] * 2
    assert [(each["pod"], each["node"], each["reason"]) for each in top["not_started"]] == [
        ("default/stray", "a", "NoGrant")
    ]
    for command in (["top"], ["why", "stray"]):
        assert "bound without a grant" in " ".join(output(*command).split())
