"""Volumes and other schedulers on a real API server, and the differential test against kube-scheduler.

In that test many small clusters share one API server, each with labels of its own. Where `plan` picks a node,
kube-scheduler is given the pod with a resource that only that node has, and must bind it. Where `plan` refuses,
kube-scheduler is given the pod as it is, and must refuse too. ALIQUOT_CASES sets how many clusters, or
with FIRST:END, their seeds.
"""

import os
from collections import Counter

import pytest

from tests.support.builders.objects import bare_node, node, pod
from tests.support.builders.rules import local_class, mounting, storage_class, volume, volume_claim
from tests.support.builders.teams import asking, priority_class
from tests.support.cluster import PODS, eventually
from tests.support.planning import plan
from tests.support.programs.peer import controllers, kube_scheduler, verdicts
from tests.support.properties.random_clusters import OTHER, RandomCluster
from tests.support.storage import SELECTED_NODE, VOLUME_CLAIMS, VOLUMES, clear_storage, listed, provision

SEEDS = range(*map(int, os.environ.get("ALIQUOT_CASES", "36").split(":")))
AT_ONCE = 50
ROUNDS = 4


@pytest.fixture(scope="module", autouse=True)
def controller(programs, shared_plane, tmp_path_factory):
    names = ("persistentvolume-binder-controller", "ephemeral-volume-controller")
    with controllers(programs, tmp_path_factory.mktemp("controller"), shared_plane.kubeconfig, *names):
        yield


@pytest.fixture
def cluster(cluster):
    yield cluster
    cluster.request("DELETE", "/api/v1/namespaces/other/pods?gracePeriodSeconds=0")
    clear_storage(cluster)


def selected_node(cluster, name):
    claim = cluster.request("GET", f"{VOLUME_CLAIMS}/{name}", allow=[404])
    return claim["metadata"].get("annotations", {}).get(SELECTED_NODE)


def all_named_volumes_are_bound(cluster):
    return all(c["status"]["phase"] == "Bound" for c in listed(cluster, VOLUME_CLAIMS, "") if "volumeName" in c["spec"])


def test_a_pod_is_bound_once_its_volumes_are_and_delays_no_other(cluster, start_scheduler):
    scratch = {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": volume_claim("")["spec"]}}}
    volumes = {"volumes": [*mounting("local")["volumes"], scratch]}
    cluster.create(node("a", 16000), node("b", 16000), storage_class(), local_class("local"))
    cluster.create(volume("disk", on="b", of="local"), volume_claim("local", of="local"), asking("p", spec=volumes))
    start_scheduler(cluster)
    assert eventually(lambda: selected_node(cluster, "p-scratch")) == "b"
    cluster.create(asking("q"), asking("r"))
    assert cluster.grants("q")["main"][0]["uuid"] == "GPU-a-0"
    cluster.condition("r", "GpuMemory")
    assert list(cluster.bound()) == ["q"]
    assert cluster.pod("p")["status"]["nominatedNodeName"] == "b"
    eventually(lambda: provision(cluster) or "p" in cluster.bound())
    assert cluster.grants("p")["main"][0]["uuid"] == "GPU-b-0"
    assert cluster.request("GET", f"{VOLUME_CLAIMS}/local")["spec"]["volumeName"] == "disk"


def test_a_volume_that_is_refused_or_never_made_gives_the_room_back(cluster, start_scheduler):
    cluster.create(node("a", 16000), storage_class(), volume_claim("data"), asking("a-stuck", spec=mounting("data")))
    scheduler = start_scheduler(cluster, "--wait-seconds", 2)
    eventually(lambda: selected_node(cluster, "data"))
    cluster.request("PATCH", f"{VOLUME_CLAIMS}/data", {"metadata": {"annotations": {SELECTED_NODE: None}}})

    def errors():
        return [line["error"] for line in scheduler.logs() if line["message"] == "volumes not bound"]

    assert eventually(errors)[0] == "the volume of the claim default/data could not be made on a"
    eventually(lambda: selected_node(cluster, "data"))
    cluster.create(asking("b-next"))
    assert cluster.grants("b-next")
    assert errors()[1] == "the volume claim default/data was not bound within 2 seconds"
    eventually(lambda: "nominatedNodeName" not in cluster.pod("a-stuck")["status"])


def test_a_nomination_that_is_left_over_is_a_preference_and_is_cleared_if_the_pod_fits_nowhere(
    cluster, start_scheduler
):
    cluster.create(node("a", 16000), node("b", 16000), asking("fits"), asking("large", gpu=2), asking("lost", "absent"))
    cluster.create(pod("theirs", cpu=1, spec={"schedulerName": "another"}))
    for name in ("fits", "large", "lost", "theirs"):
        cluster.request("PATCH", f"{PODS}/{name}/status", {"status": {"nominatedNodeName": "b"}})
    start_scheduler(cluster)
    assert cluster.grants("fits")["main"][0]["uuid"] == "GPU-b-0"
    eventually(lambda: not any("nominatedNodeName" in cluster.pod(name)["status"] for name in ("large", "lost")))
    assert cluster.pod("theirs")["status"]["nominatedNodeName"] == "b"


def test_room_that_another_scheduler_keeps_goes_only_to_a_higher_priority(cluster, start_scheduler):
    cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    cluster.create(bare_node("a", room={"cpu": 4}), pod("theirs", cpu=3, spec={"schedulerName": "another"}))
    cluster.request("PATCH", f"{PODS}/theirs/status", {"status": {"nominatedNodeName": "a"}})
    cluster.create(pod("equal", cpu=2))
    start_scheduler(cluster)
    cluster.condition("equal", "Cpu: ")
    cluster.create(pod("higher", cpu=2, spec={"priorityClassName": "urgent"}))
    eventually(lambda: "higher" in cluster.bound())


def test_both_schedulers_agree_on_random_clusters(cluster, programs, tmp_path):
    cluster.request("POST", "/api/v1/namespaces", OTHER, allow=[409])
    outcomes, disagreements = Counter(), []
    for first in range(0, len(SEEDS), AT_ONCE):
        cases = [RandomCluster(seed) for seed in SEEDS[first : first + AT_ONCE]]
        cluster.create(*(item for case in cases for item in case.objects + case.volumes + case.running))
        for case in cases:
            for name, status in case.statuses.items():
                cluster.request("PATCH", f"{PODS}/{name}/status", {"status": status})
        with kube_scheduler(programs, tmp_path, cluster.kubeconfig) as scheduler:
            for number in range(ROUNDS):
                eventually(lambda: all(v["status"]["phase"] != "Pending" for v in listed(cluster, VOLUMES, "")))
                eventually(lambda: all_named_volumes_are_bound(cluster))
                state = listed(cluster, "/api/v1/pods", "Pod") + listed(cluster, VOLUMES, "PersistentVolume")
                state += listed(cluster, VOLUME_CLAIMS, "PersistentVolumeClaim")
                pods, ours, whys, their_whys = [], {}, {}, {}
                for case in cases:
                    own = [item for item in state if item["metadata"]["name"].startswith(f"{case.name}-")]
                    result = plan(OTHER, case.objects, own, newcomer := case.next_pod(number))
                    name = newcomer["metadata"]["name"]
                    ours[name] = result.node(name) if result.placed else None
                    whys[name] = result.pending.get(name)
                    outcomes[result.pending[name]["reason"] if result.pending else "placed"] += 1
                    pods.append(case.pinned(newcomer, ours[name]) if result.placed else newcomer)
                theirs = verdicts(cluster, scheduler, pods, meanwhile=lambda: provision(cluster), whys=their_whys)
                for name in (name for name in ours if ours[name] != theirs[name]):
                    disagreements.append(name)
                    print(f"{name}: we say {ours[name] or whys[name]}; they say {theirs[name] or their_whys[name]}")
        cluster.clear()
        cluster.request("DELETE", "/api/v1/namespaces/other/pods?gracePeriodSeconds=0")
        clear_storage(cluster)
    print(outcomes.most_common())
    assert disagreements == []
    assert outcomes.total() / 4 < outcomes["placed"] < 3 * outcomes.total() / 4
