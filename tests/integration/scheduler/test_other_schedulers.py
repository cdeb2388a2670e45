"""GPU pods that a real kube-scheduler binds to the agent's nodes, where it counts 32 cards for each."""

import json
import time
from itertools import pairwise

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import GRANTS, granted, labelled_node, node, owned_by, pod, workload
from tests.support.builders.teams import asking, namespaced, priority_class, queue
from tests.support.cluster import PODS, eventually
from tests.support.programs.peer import controllers, kube_scheduler

THEIRS = {"schedulerName": "default-scheduler", "terminationGracePeriodSeconds": 0}
EVENTS = "/api/v1/namespaces/default/events"
OWNERS = {"ReplicaSet": "/apis/apps/v1/namespaces/default/replicasets", "Job": "/apis/batch/v1/namespaces/default/jobs"}


@pytest.fixture
def beside(cluster, programs, tmp_path):
    with kube_scheduler(programs, tmp_path, cluster.kubeconfig):
        yield cluster


@pytest.fixture
def create_owner(beside, programs, tmp_path):
    def create(kind, name, restart, **spec):
        template = pod("", gpu=1, labels={"app": name}, spec=THEIRS | {"restartPolicy": restart})
        beside.request("POST", OWNERS[kind], workload(kind, name, template, **spec))

    with controllers(programs, tmp_path, beside.kubeconfig, "replicaset", "job"):
        yield create
    for path in OWNERS.values():
        beside.request("DELETE", f"{path}?propagationPolicy=Background")
    for name in beside.pods():
        beside.request("PATCH", f"{PODS}/{name}", {"metadata": {"finalizers": []}}, allow=[404])


def with_cards(cluster):
    return {name for name, each in cluster.pods().items() if GRANTS in each["metadata"].get("annotations", {})}


def told(cluster, reason):
    """The messages of these events, by pod."""
    events = cluster.request("GET", f"{EVENTS}?fieldSelector=reason%3D{reason}")["items"]
    return {each["involvedObject"]["name"]: each["message"] for each in events}


def theirs(name, **rest):
    return owned_by(pod(name, gpu=1, spec=THEIRS, **rest), "ReplicaSet", "unseen")


def test_a_pod_gets_a_free_card_and_one_too_many_is_sent_back(beside, start_scheduler):
    beside.create(node("a", 16000, 16000))
    beside.start(granted("ours", "a-0", 1000))
    scheduler = start_scheduler(beside)
    beside.create(pod("first", gpu=1, spec=THEIRS))
    eventually(lambda: "first" in with_cards(beside), seconds=20)
    assert beside.grants("first")["main"][0]["uuid"] == "GPU-a-1"

    beside.create(theirs("second"), pod("bare", gpu=1, spec=THEIRS))
    message = eventually(lambda: told(beside, "SentBack"))["second"]
    assert "no card of a has room" in message and "schedulerName: aliquot" in message
    assert scheduler.metric('aliquot_scheduler_evictions_total{reason="sent-back"}') == 1
    # Nobody would make this one again, so it is given longer.
    assert "in 30 seconds" in told(beside, "GpuNotGranted")["bare"]
    beside.delete_pod("first")
    eventually(lambda: "bare" in with_cards(beside))
    assert beside.pods().keys() == {"ours", "bare"}


def test_a_pod_is_held_to_the_default_queue_and_can_be_reclaimed_from(beside, start_scheduler):
    beside.define(queue_definition())
    beside.create(node("a", 16000, 16000), queue("default", 0, limit=1), queue("owed", 2))
    first = start_scheduler(beside)
    beside.create(pod("within", gpu=1, spec=THEIRS))
    eventually(lambda: "within" in with_cards(beside))
    assert json.loads(beside.pod("within")["metadata"]["annotations"][GRANTS])["queue"] == "default"
    first.child.stop()

    beside.create(theirs("beyond"), theirs("lost", labels={"aliquot.io/queue": "absent"}))
    start_scheduler(beside)
    sent_back = eventually(lambda: len(found := told(beside, "SentBack")) == 2 and found)
    assert "default holds 1 of its limit of 1 card" in sent_back["beyond"]
    assert "its queue, absent," in sent_back["lost"]
    beside.create(asking("both", "owed", gpu=2))
    assert len(beside.grants("both")["main"]) == 2
    assert list(eventually(lambda: told(beside, "Reclaim"))) == ["within"]


def test_a_pod_takes_no_card_that_is_kept_for_a_nominee_or_that_a_quota_forbids(beside, start_scheduler):
    beside.define(queue_definition())
    beside.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("vital", 200), allow=[409])
    vital = {"priorityClassName": "vital"}
    beside.create(node("a", 16000, 16000), node("b", 16000), queue("borrows", 0))
    beside.start(granted("victim", "a-0", 1000))
    beside.create(asking("nominee", gpu=2, spec=vital))
    start_scheduler(beside)
    eventually(lambda: "deletionTimestamp" in beside.pod("victim")["metadata"])  # no kubelet ends it

    def why_not(name, on, spec=None, **rest):
        spec = THEIRS | {"nodeSelector": {"kubernetes.io/hostname": on}} | (spec or {})
        beside.create(pod(name, gpu=1, spec=spec, **rest))
        return eventually(lambda: told(beside, "GpuNotGranted").get(name))

    assert "no card of a has room" in why_not("late", "a")
    assert "quota of 0 cards in work that" in why_not("firm", "b", vital, labels={"aliquot.io/queue": "borrows"})
    hard = {"limits.nvidia.com/gpumem": "2000"}
    beside.create(namespaced("v1", "ResourceQuota", "small", hard=hard))
    assert "ResourceQuota of 2000 MiB" in why_not("large", "b")
    assert with_cards(beside) == {"victim"}


def test_a_controller_is_slowed_down_and_a_job_is_not_made_to_fail(beside, create_owner, start_scheduler):
    beside.create(node("a", 16000))
    beside.start(granted("ours", "a-0", 1000))
    scheduler = start_scheduler(beside)
    beside.create(pod("bare", gpu=1, spec=THEIRS))
    create_owner("ReplicaSet", "web", "Always", selector={"matchLabels": {"app": "web"}})
    create_owner("Job", "train", "Never", backoffLimit=0)
    times = []
    for count in (1, 2, 3):
        eventually(lambda count=count: len(told(beside, "SentBack").keys() - {"bare"}) >= count)
        times.append(time.monotonic())
    assert all(later - earlier > least for (earlier, later), least in zip(pairwise(times), (3, 6), strict=True))
    eventually(lambda: "bare" not in beside.pods())
    assert not any("/train-" in line["pod"] for line in scheduler.logs() if line["message"] == "evicted")
    (waits,) = [text for name, text in told(beside, "GpuNotGranted").items() if name.startswith("train-")]
    assert "would fail its Job" in waits

    beside.delete_pod("ours")
    eventually(lambda: with_cards(beside))


def test_with_no_evictions_there_is_only_the_event(beside, start_scheduler):
    beside.create(node("a", 16000), labelled_node("plain", 1))
    beside.start(granted("ours", "a-0", 1000))
    start_scheduler(beside, "--no-evictions")
    for name in ("a", "plain"):
        built = theirs(f"on-{name}")
        built["spec"]["nodeSelector"] = {"kubernetes.io/hostname": name}
        beside.create(built)
    assert "--no-evictions" in eventually(lambda: told(beside, "GpuNotGranted"))["on-a"]
    beside.request("PATCH", f"{PODS}/on-a", {"metadata": {"labels": {"changed": "yes"}}})
    time.sleep(4)
    assert beside.bound().keys() == {"ours", "on-a", "on-plain"}
    assert [reason for reason, _ in beside.events("on-a")].count("GpuNotGranted") == 1
    assert list(told(beside, "GpuNotGranted")) == ["on-a"]


def test_a_pod_that_another_plugin_starts_or_has_started_is_not_sent_back(cluster, start_scheduler):
    """NVIDIA's plugin has the node back, with time-slicing, and the agent's annotation is still there."""
    cluster.create(node("a", 16000), node("sliced", 16000, room={"nvidia.com/gpu": 4, "aliquot.io/slot": 0}))
    cluster.start(*(theirs(f"{name}-{at}", on=name) for name in ("a", "sliced") for at in range(2)))
    cluster.create(theirs("pulling", on="sliced"), theirs("stuck", on="a"))
    start_scheduler(cluster)
    eventually(lambda: told(cluster, "SentBack"))
    assert "agent is away" in told(cluster, "GpuNotGranted")["pulling"]
    time.sleep(1)
    assert told(cluster, "SentBack").keys() == {"stuck"}
