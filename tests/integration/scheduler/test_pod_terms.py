"""Placeholders, unready pods and pods that Aliquot fails on, on a real API server."""

import sys

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support import faults
from tests.support.builders.objects import node, owned_by, pod
from tests.support.builders.teams import asking, budget, priority_class, queue, running
from tests.support.cluster import PODS, eventually

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
URGENT = {"priorityClassName": "urgent"}


@pytest.fixture
def teams(cluster):
    cluster.define(queue_definition())
    for each in (priority_class("urgent", 50), priority_class("placeholder", -10)):
        cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", each, allow=[409])
    return cluster


def leaving(cluster):
    return sorted(name for name, each in cluster.pods().items() if "deletionTimestamp" in each["metadata"])


def test_another_schedulers_placeholder_is_preempted_once_the_other_victims_are_gone(teams, start_scheduler):
    teams.create(node("n", 16000), queue("default", 1))
    spec = {"schedulerName": "hub-user-scheduler", "priorityClassName": "placeholder"}
    teams.start(
        owned_by(pod("placeholder", on="n", spec=spec, memory="500Gi"), "StatefulSet", "s"), running("old", "n-0")
    )
    start_scheduler(teams)
    teams.create(asking("notebook", memory="16Gi", spec=URGENT))
    eventually(lambda: teams.events("old"))
    teams.condition("notebook", "WaitingForRoom")
    assert leaving(teams) == ["old"]  # or its replacement would be bound back meanwhile
    teams.delete_pod("old")
    eventually(lambda: leaving(teams) == ["placeholder"])
    teams.delete_pod("placeholder")
    assert teams.grants("notebook")


@pytest.mark.parametrize(("policy", "healthy"), [("AlwaysAllow", 0), ("IfHealthyBudget", 1)])
def test_a_pod_under_a_spent_budget_is_evicted_once_it_is_unready(teams, start_scheduler, policy, healthy):
    teams.create(node("n", 16000), budget("db", {"app": "db"}, minAvailable=1, unhealthyPodEvictionPolicy=policy))
    status = {"observedGeneration": 1, "expectedPods": 1, "currentHealthy": healthy, "desiredHealthy": 1}
    teams.request("PATCH", f"{BUDGETS}/db/status", {"status": status | {"disruptionsAllowed": 0}})
    teams.start(running("db", "n-0", labels={"app": "db"}))
    scheduler = start_scheduler(teams)
    teams.create(asking("p", spec=URGENT))
    teams.condition("p", "Gpu")
    assert not leaving(teams)
    teams.request("PATCH", f"{PODS}/db/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}})
    eventually(lambda: leaving(teams) == ["db"])
    assert scheduler.metric("aliquot_scheduler_evictions_refused_total") == 0


def test_the_leader_outlives_pods_that_it_fails_on(cluster, start_scheduler):
    stages = {
        "reading": "aliquot.cluster.sync.state:read_pod",
        "placing": "aliquot.engine.state.session:Session.place_at",
        "binding": "aliquot.scheduler.binding.binder:binding_annotations",
        "explaining": "aliquot.engine.explain.pending:Explainer._alone",
    }
    wanted = ",".join(f"{target}={name}" for name, target in [*stages.items(), ("bound", stages["reading"])])
    cluster.create(node("n", 16000, 16000, 16000))
    cluster.start(running("bound", "n-0"))
    cluster.create(*(asking(name, gpu=4 if name == "explaining" else 1) for name in stages))
    scheduler = start_scheduler(cluster, command=lambda *rest: [sys.executable, "-P", faults.__file__, wanted, *rest])
    for name in stages:
        assert cluster.condition(name, f"failed while {name}")["reason"] == "SchedulerError"
        eventually(lambda name=name: scheduler.metric(f'aliquot_scheduler_pod_errors_total{{stage="{name}"}}'))
    for name in (*stages, "bound"):
        assert "ZeroDivisionError: injected" in eventually(
            lambda name=name: dict(cluster.events(name)).get("SchedulerError")
        )
    cluster.create(asking("good", gpu=2))
    assert sorted(grant["uuid"] for grant in cluster.grants("good")["main"]) == ["GPU-n-1", "GPU-n-2"]
    logged = [entry for entry in scheduler.logs() if "traceback" in entry]
    assert sorted(entry["pod"] for entry in logged) == sorted(f"default/{name}" for name in (*stages, "bound"))
