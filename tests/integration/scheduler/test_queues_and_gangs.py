"""Queues, gangs and evictions on a real API server. With no kubelet, a victim stays until the test lets it go."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from aliquot.manifests.dialects.native import SANDBOX_AGENT_PORT
from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import granted, node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import (
    asking,
    budget,
    idle,
    kai_queue,
    many,
    namespaced,
    pod_group,
    priority_class,
    queue,
    running,
)
from tests.support.cluster import PODS, eventually

QUEUES = "/apis/aliquot.io/v1alpha1/queues"
NOMINATION = "aliquot.io/nomination"
URGENT = {"priorityClassName": "urgent"}


@pytest.fixture
def teams(cluster):
    cluster.define(queue_definition())
    cluster.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
    cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    return cluster


def leaving(cluster):
    return sorted(name for name, pod in cluster.pods().items() if "deletionTimestamp" in pod["metadata"])


def borrowed(cluster):
    """Queue a has borrowed both of b's cards."""
    cluster.create(node("n", 16000, 16000), queue("a"), queue("b", 2))
    cluster.start(running("a-0", "n-0", "a"), running("a-1", "n-1", "a"))


@pytest.mark.parametrize("killed", [False, True])
def test_reclaim_from_eviction_to_bind_keeps_the_freed_room(teams, start_scheduler, killed):
    borrowed(teams)
    scheduler = start_scheduler(teams, "--lease-seconds", 3)
    teams.create(asking("wide", "b", gpu=2))
    eventually(lambda: leaving(teams) == ["a-0", "a-1"])
    wide = teams.pod("wide")
    assert wide["status"]["nominatedNodeName"] == "n"
    assert len(json.loads(wide["metadata"]["annotations"][NOMINATION])["containers"]["main"]) == 2
    for victim in ("a-0", "a-1"):
        reason, message = eventually(lambda victim=victim: teams.events(victim))[0]
        assert (reason, "for default/wide" in message, "a held 2 cards" in message) == ("Reclaim", True, True)
    assert scheduler.metric('aliquot_scheduler_evictions_total{reason="reclaim"}') == 2

    if killed:
        scheduler.process.kill()
    teams.delete_pod("a-0")
    # One card is free now, and this pod has the higher priority.
    teams.create(asking("small", "a", gpu=1, mem=1000, spec=URGENT))
    if killed:
        start_scheduler(teams, "--lease-seconds", 3)
    teams.condition("small")
    assert list(teams.bound()) == ["a-1"]
    teams.delete_pod("a-1")
    assert len(teams.grants("wide")["main"]) == 2


def test_a_nomination_whose_evictions_never_came_is_decided_again(teams, proxy, start_scheduler):
    borrowed(teams)
    teams.create(asking("p", "b"))
    eviction = proxy.inject("/eviction", hold=True, status=500)
    first = start_scheduler(proxy, "--lease-seconds", 2)
    assert eviction.reached.wait(30)
    first.process.kill()
    assert (teams.pod("p")["status"]["nominatedNodeName"], leaving(teams)) == ("n", [])
    start_scheduler(teams, "--lease-seconds", 2)
    (victim,) = eventually(lambda: leaving(teams))
    teams.delete_pod(victim)
    teams.grants("p")
    assert leaving(teams) == []


def test_a_gang_whose_third_bind_fails_keeps_its_room(teams, proxy, start_scheduler):
    refusal = proxy.inject("/g-2/binding", status=403, times=1000)
    teams.create(node("n", *[16000] * 4), pod_group("g", 4), *many(4, "g", group="g"))
    start_scheduler(proxy)
    teams.condition("g-2", "BindFailed")
    teams.create(asking("rival", gpu=1, mem=1000))
    teams.condition("rival", "GpuMemory")
    assert sorted(teams.bound()) == ["g-0", "g-1", "g-3"]
    refusal.times = 0
    teams.grants("g-2")
    assert list(teams.promised_mib().values()) == [16000] * 4


@pytest.mark.parametrize("status", [403, 500])
def test_a_gang_that_stays_partly_bound_is_evicted(teams, proxy, start_scheduler, status):
    proxy.inject("/g-2/binding", status=status, times=1000)
    teams.create(node("n", *[16000] * 3), pod_group("g", 3, stalenessGracePeriod="2s"), *many(3, "g", group="g"))
    start_scheduler(proxy)
    eventually(lambda: leaving(teams) == ["g-0", "g-1"])
    assert eventually(lambda: [text for reason, text in teams.events("g-0") if reason == "BrokenGang"]) == [
        "Evicted because its gang, default/g, stayed at 2 of the 3 pods it needs"
    ]


def test_an_eviction_refused_by_a_budget_evicts_nobody(teams, proxy, start_scheduler):
    teams.create(node("n", 16000, 16000))
    teams.start(running("free", "n-0"), running("guarded", "n-1", labels={"app": "db"}))
    # The scheduler is kept from learning of the budget, so that it is the API server that refuses.
    blind = proxy.inject("poddisruptionbudgets?watch", hold=True)
    scheduler = start_scheduler(proxy)
    (created,) = teams.create(budget("db", {"app": "db"}, minAvailable=1))

    def allow(count):
        status = {"observedGeneration": created["metadata"]["generation"], "disruptionsAllowed": count}
        teams.request("PATCH", "/apis/policy/v1/namespaces/default/poddisruptionbudgets/db/status", {"status": status})

    allow(0)
    teams.create(asking("wide", gpu=2, spec=URGENT))
    assert "disruption budget" in eventually(lambda: dict(teams.events("wide")).get("EvictionRefused"))
    eventually(lambda: "nominatedNodeName" not in teams.pod("wide")["status"])
    assert (leaving(teams), scheduler.metric("aliquot_scheduler_evictions_refused_total")) == ([], 1)
    assert all("dryRun" in line for line in proxy.requests if "/eviction" in line)
    blind.release.set()
    allow(1)
    eventually(lambda: leaving(teams) == ["free", "guarded"])


def test_a_pod_that_the_agent_refuses_is_evicted_but_not_a_copy_of_it(cluster, start_scheduler):
    scheduler = start_scheduler(cluster)
    _, refused = cluster.create(node("a", 16000), granted("refused", "a-0", 9000))
    mark = json.dumps({"version": 1, "uid": refused["metadata"]["uid"], "reason": "Overfill", "message": "no room"})
    cluster.create(
        granted("copy", "a-0", 100, annotations={"aliquot.io/refused": mark}),
        granted("garbled", "a-0", 100, annotations={"aliquot.io/refused": "{"}),
    )
    cluster.request("PATCH", f"{PODS}/refused", {"metadata": {"annotations": {"aliquot.io/refused": mark}}})
    assert eventually(lambda: cluster.events("refused")) == [
        ("AgentRefused", "Evicted, since the node will not start it. Overfill: no room")
    ]
    assert leaving(cluster) == ["refused"]
    page = scheduler.scrape()
    assert page.one("aliquot_scheduler_evictions_total", reason="agent-refused") == 1
    assert page.one("aliquot_gpu_granted_containers") == 3


def test_no_evictions(teams, start_scheduler):
    borrowed(teams)
    mark = {"version": 1, "uid": teams.pod("a-0")["metadata"]["uid"], "reason": "Overfill", "message": "no room"}
    teams.request("PATCH", f"{PODS}/a-0", {"metadata": {"annotations": {"aliquot.io/refused": json.dumps(mark)}}})
    start_scheduler(teams, "--no-evictions")
    teams.create(asking("p", "b"))
    assert (teams.condition("p")["reason"], leaving(teams)) == ("Unschedulable", [])


def test_a_moved_pods_successor_gets_the_place_kept_for_it(teams, start_scheduler):
    teams.create(node("a", 16000), node("b", 16000), queue("q", 2))
    teams.start(*(running(f"half-{at}", f"{at}-0", "q", mib=8000, owned=True, gpu=1) for at in "ab"))
    start_scheduler(teams)
    teams.create(asking("whole", "q"))
    (moved,) = eventually(lambda: leaving(teams))
    teams.create(asking("intruder", "q", gpu=1, mem=8000))
    teams.condition("intruder")
    teams.delete_pod(moved)
    teams.create(owned_by(asking("successor", "q", gpu=1, mem=8000), "ReplicaSet", f"{moved}-owner", "apps/v1"))
    teams.grants("whole"), teams.grants("successor")
    assert (list(teams.promised_mib().values()), leaving(teams)) == ([16000, 16000], [])


def test_a_stream_of_small_pods_does_not_starve_a_gang(teams, start_scheduler):
    teams.create(node("n", *[16000] * 4), queue("q", 4), *many(4, "small", "q"))
    start_scheduler(teams, "--reserve-after", "0s")
    eventually(lambda: len(teams.bound()) == 4)
    teams.create(pod_group("g", 4, queue="q"), *many(4, "g", group="g"))
    teams.condition("g-3", "GangDoesNotFit")
    for at in range(4):
        teams.create(asking(f"next-{at}", "q"))
        teams.delete_pod(f"small-{at}")
        teams.condition(f"next-{at}")
    eventually(lambda: sorted(teams.bound()) == ["g-0", "g-1", "g-2", "g-3"])


def test_a_preemptor_starts_though_a_gang_has_reserved_its_room(teams, start_scheduler):
    teams.create(node("n", 16000, 16000), queue("q", 2), pod_group("g", 2, queue="q"), *many(2, "g", group="g"))
    teams.start(running("old-0", "n-0", "q"), running("old-1", "n-1", "q"))
    start_scheduler(teams, "--reserve-after", "0s")
    teams.condition("g-0", "GangDoesNotFit")
    teams.create(asking("p", "q", spec=URGENT))
    (victim,) = eventually(lambda: leaving(teams))
    teams.delete_pod(victim)
    teams.grants("p")
    assert leaving(teams) == []


def test_queue_status_reasons_and_usage(teams, start_scheduler):
    teams.create(
        node("n", 16000, 16000), queue("q", 0.5, limit=1.5), queue("orphan", parent="gone"), *many(2, "p", "q")
    )
    flags = ("--fair-over-time", "--usage-half-life", "5s")
    scheduler = start_scheduler(teams, *flags)
    condition = teams.condition("p-1")
    assert condition["reason"] == "QueueLimit"
    assert condition["message"] == "QueueLimit: q holds 1 of its limit of 1.5 cards; this pod needs 1"

    def status(name):
        return teams.request("GET", f"{QUEUES}/{name}").get("status", {})

    eventually(lambda: status("q").get("gpu") == {"fairShare": 1.5, "allocated": 1, "requested": 2})
    assert "gone" in eventually(lambda: status("orphan").get("problem"))
    assert eventually(lambda: 0.1 < status("q")["usage"]["gpu"] <= 0.5)

    scheduler.child.stop()
    stored = status("q")["usage"]["gpu"]
    scheduler = start_scheduler(teams, "--fair-over-time")
    teams.request("PATCH", f"{QUEUES}/q", {"spec": {"gpu": {"limit": 2}, "models": {"A100": {"quota": 1}}}})
    eventually(lambda: status("q")["gpu"]["allocated"] == 2)
    assert status("q")["models"] == [{"name": "A100", "fairShare": 2, "allocated": 2, "requested": 2}]
    assert scheduler.metric('aliquot_queue_model_quota_cards{model="A100",queue="q"}') == 1
    assert status("q")["usage"]["gpu"] == pytest.approx(stored, abs=0.001)


@pytest.mark.parametrize(
    "spec",
    [
        {"gpu": {"quota": -1}},
        {"cpu": {"limit": "lots"}},
        {"cpu": {"limit": -1}},
        {"minRuntime": "soon"},
        {"parent": "q"},
    ],
)
def test_the_schema_refuses_a_bad_queue(teams, spec):
    assert teams.request("POST", QUEUES, queue("q", **spec), allow=[422])["code"] == 422


def test_custom_resources_that_come_and_go_are_picked_up(cluster, start_scheduler):
    cluster.create(node("n", *[16000] * 4), asking("early", "team"))
    start_scheduler(cluster)
    assert cluster.condition("early")["reason"] == "QueueUnknown"
    definition = cluster.define_loosely("scheduling.run.ai/v2", "Queue", scope="Cluster")
    cluster.create(kai_queue("team"))
    cluster.grants("early")
    cluster.request("DELETE", definition)
    eventually(lambda: cluster.request("GET", definition, allow=[404]).get("code"))
    cluster.create(asking("late", "team"))
    assert cluster.condition("late")["reason"] == "QueueUnknown"


def test_a_gang_from_an_owner_and_a_quota_from_a_namespace(cluster, start_scheduler):
    cluster.define_loosely("kubeflow.org/v1", "PyTorchJob")
    cluster.create(
        node("n", *[16000] * 4), namespaced("v1", "ResourceQuota", "gpu", hard={"limits.nvidia.com/gpumem": "32k"})
    )
    start_scheduler(cluster)
    cluster.create(
        namespaced("kubeflow.org/v1", "PyTorchJob", "train", pytorchReplicaSpecs={"Worker": {"replicas": 2}})
    )
    first, second = (owned_by(p, "PyTorchJob", "train", "kubeflow.org/v1") for p in many(2, "worker"))
    cluster.create(first)
    assert cluster.condition("worker-0")["reason"] == "GangIncomplete"
    cluster.create(second)
    cluster.grants("worker-0"), cluster.grants("worker-1")
    cluster.create(asking("extra"))
    assert cluster.condition("extra")["reason"] == "NamespaceQuota"
    cluster.request("PATCH", f"{PODS}/worker-0/status", {"status": {"phase": "Succeeded"}})
    cluster.grants("extra")
    assert leaving(cluster) == []


def test_an_idle_pod_is_warned_stays_if_it_wakes_and_else_gives_way_and_its_replacement_is_held(
    teams, proxy, start_scheduler
):
    def mark(since):
        teams.request("PATCH", f"{PODS}/nb-0", {"metadata": {"annotations": {"aliquot.io/idle-since": since}}})

    def reasons():
        return sorted(reason for reason, _ in teams.events("nb-0"))

    teams.create(node("n", 16000), queue("lab", 1, idle={"after": "45m"}), queue("other"))
    teams.start(owned_by(idle(running("nb-0", "n-0", "lab"), "2020-01-01T00:00:00Z"), "StatefulSet", "nb"))
    teams.create(asking("p", "other"))
    warning = proxy.inject("/events", hold=True, times=2)  # the waiting pod's event is the other
    proxy.inject("dryRun")
    eviction = proxy.inject("/eviction", hold=True)
    scheduler = start_scheduler(proxy, "--idle-warning", "1s", "--lease-seconds", 2)
    teams.condition("p", "idle, and holding what it needs: default/nb-0")
    eventually(lambda: len(warning.bodies) == 2)
    assert not eviction.reached.is_set()
    warning.release.set()

    # It wakes while its eviction is on the way.
    assert eviction.reached.wait(30)
    mark(None)
    eviction.release.set()
    assert (eventually(lambda: eviction.replies), leaving(teams), reasons()) == ([409], [], ["IdleWarning"])

    mark("2020-01-02T00:00:00Z")
    eventually(lambda: reasons() == ["Idle", "IdleWarning", "IdleWarning"])
    assert scheduler.metric('aliquot_scheduler_evictions_total{reason="idle"}') == 1
    assert scheduler.metric("aliquot_scheduler_idle_warnings_total") == 2
    teams.delete_pod("nb-0")
    teams.grants("p")

    eventually(lambda: "idle" in teams.request("GET", f"{QUEUES}/lab")["status"])
    scheduler.process.terminate()
    teams.create(owned_by(asking("nb-0", "lab"), "StatefulSet", "nb"))
    start_scheduler(teams)
    teams.condition("nb-0", "since its workload lost a pod that was idle")
    assert leaving(teams) == []


@pytest.fixture
def broken_agent():
    """The port of a server that answers every request with an error."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield str(server.server_port)
        server.shutdown()


def test_always_suspends_an_idle_job_and_a_pod_stays_if_its_agent_does_not_answer(teams, start_scheduler, broken_agent):
    job = workload("Job", "train", pod("train", spec={"restartPolicy": "Never"}))
    teams.create(node("a", 8000), node("b", 16000, labels={SANDBOX_AGENT_PORT: broken_agent}))
    teams.create(queue("lab", 2, idle={"after": "45m", "action": "Always"}), with_meta(job, namespace="default"))
    train = owned_by(running("train-0", "a-0", "lab", mib=8000), "Job", "train")
    teams.start(*(idle(each, "2020-01-01T00:00:00Z") for each in (train, running("nb", "b-0", "lab", owned=True))))
    teams.create(asking("p", gpu=1, mem=12000))
    start_scheduler(teams, "--idle-warning", "0")
    eventually(lambda: teams.request("GET", "/apis/batch/v1/namespaces/default/jobs/train")["spec"]["suspend"])
    assert "Job train may be suspended" in dict(teams.events("train-0"))["IdleWarning"]
    assert "cannot confirm that it is idle" in eventually(lambda: dict(teams.events("p")).get("EvictionRefused"))
    assert "nb" not in leaving(teams)
    teams.request("DELETE", "/apis/batch/v1/namespaces/default/jobs/train?propagationPolicy=Background")


@pytest.mark.parametrize("policy", [{}, {"after": "0s"}, {"after": "1d"}, {"after": "9999h"}, {"action": "Sometimes"}])
def test_the_api_server_refuses_a_bad_idle_policy(teams, policy):
    assert "spec.idle" in teams.request("POST", QUEUES, queue("lab", idle=policy), allow=[422])["message"]
