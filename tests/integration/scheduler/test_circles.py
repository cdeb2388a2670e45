"""Clusters in which evictions could go round for ever, with the real controllers making the victims again."""

import re
import time

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import node, with_meta, workload
from tests.support.builders.teams import asking, priority_class, queue, running
from tests.support.cluster import PODS, eventually
from tests.support.programs.peer import controllers

CARD = 80000
APPS = "/apis/apps/v1/namespaces/default"
QUIET_SECONDS = 8  # the scheduler acts on a change of the shares within one
LONGEST_SECONDS = 90
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


@pytest.fixture
def controlled(cluster, programs, tmp_path):
    cluster.define(queue_definition())
    cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    with controllers(programs, tmp_path, cluster.kubeconfig, "deployment-controller", "replicaset-controller"):
        yield cluster
    for kind in ("deployments", "replicasets"):
        cluster.request("DELETE", f"{APPS}/{kind}")


def owner(kind, name, in_queue, count, **request):
    template = asking(name, in_queue, labels={"app": name}, **{"gpu": 1} | request)
    built = workload(kind, name, template, replicas=count, selector={"matchLabels": {"app": name}})
    return with_meta(built, namespace="default")


def come_to_rest(cluster, count):
    """Do the kubelets' part until so many pods have not changed for a while. Returns them, and the evicted ones."""
    began = changed_at = time.monotonic()
    seen, evicted = None, {}
    while time.monotonic() < changed_at + QUIET_SECONDS:
        assert time.monotonic() < began + LONGEST_SECONDS, f"no rest after evicting {list(evicted)}"
        pods = cluster.pods()
        for name, pod in pods.items():
            if "deletionTimestamp" in pod["metadata"]:
                evicted[name] = pod
                cluster.delete_pod(name)
            elif pod["spec"].get("nodeName") and pod["status"]["phase"] != "Running":
                cluster.request("PATCH", f"{PODS}/{name}/status", {"status": READY})
        places = {name: (pod["spec"].get("nodeName"), name in evicted) for name, pod in pods.items()}
        have_had_a_turn = all(pod["status"].get("conditions") for pod in pods.values())
        if places != seen or len(pods) != count or not have_had_a_turn:
            seen, changed_at = places, time.monotonic()
        time.sleep(0.3)
    return pods, evicted


def assert_each_eviction_served(cluster, pods, evicted):
    assert len(evicted) < len(pods)
    for victim in evicted:
        (beneficiary,) = re.findall(r"for default/([\w-]+)", " ".join(text for _, text in cluster.events(victim)))
        assert pods[beneficiary]["spec"].get("nodeName")
    assert not any(pod["status"].get("nominatedNodeName") for pod in pods.values() if not pod["spec"].get("nodeName"))
    assert 0 < max(cluster.promised_mib().values()) <= CARD


def test_a_preemption_that_a_reclaim_would_undo(controlled, start_scheduler):
    controlled.create(node("n", CARD, CARD), queue("a", 1), queue("b", 0.5))
    controlled.create(
        owner("Deployment", "batch", "b", 2, mem=40000),
        owner("Deployment", "serve", "a", 3, mem=48000),
        owner("Deployment", "urgent", "b", 1, mem=48000, spec={"priorityClassName": "urgent"}),
    )
    eventually(lambda: len(controlled.pods()) == 6)
    start_scheduler(controlled)
    assert_each_eviction_served(controlled, *come_to_rest(controlled, 6))


def test_a_reclaim_by_share_that_one_by_quota_would_undo(controlled, start_scheduler):
    controlled.create(*(node(name, CARD, CARD, room={"cpu": 128}) for name in ("n0", "n1")))
    controlled.create(queue("d0", 1), queue("d1", 2))
    controlled.create(queue("q0", 1, parent="d1"), queue("q1", 1, parent="d1"), queue("q2", 1, parent="d0"))
    controlled.start(  # the ReplicaSets adopt them
        running("w0-0", "n0-0", "q0", mib=48000, labels={"app": "w0"}),
        running("w0-1", "n1-0", "q0", mib=48000, labels={"app": "w0"}),
        running("w3-0", "n0-0", "q0", mib=20000, labels={"app": "w3"}, cpu=70),
        running("w4-0", "n1-1", "q2", mib=CARD, labels={"app": "w4"}, cpu=70),
    )
    controlled.create(
        owner("ReplicaSet", "w0", "q0", 2, mem=48000),
        owner("ReplicaSet", "w1", "q0", 1, gpu=2),
        owner("ReplicaSet", "w3", "q0", 1, mem=20000, cpu=70),
        owner("ReplicaSet", "w4", "q2", 2, cpu=70),
        owner("ReplicaSet", "w2", "q0", 4, mem=20000),
    )
    eventually(lambda: sum("ownerReferences" in pod["metadata"] for pod in controlled.pods().values()) == 10)
    start_scheduler(controlled)
    assert_each_eviction_served(controlled, *come_to_rest(controlled, 10))
