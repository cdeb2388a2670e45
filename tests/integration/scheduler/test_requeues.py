"""Reclaimed workloads wait and do not fail, under the real Job controller. The tests do the kubelet's part."""

import asyncio
import json
from functools import partial
from unittest.mock import patch

import pytest
import yaml

from aliquot.engine.engine import Engine
from aliquot.engine.view import EngineView
from aliquot.kube.api import connect
from aliquot.kube.credentials import Target
from aliquot.manifests.jobs.queues import queue_definition
from aliquot.manifests.workloads.batch import TRACKING_FINALIZER
from aliquot.manifests.workloads.registry import SUSPENDABLE
from aliquot.model.decisions import Decisions, Eviction, EvictionPlan, EvictionReason, IdleSpell
from aliquot.model.policy import EngineOptions
from aliquot.model.queues import IdleAction, IdlePolicy
from aliquot.scheduler.cache.assume_cache import AssumeCache
from aliquot.scheduler.context import Context, WritesInDoubt
from aliquot.scheduler.eviction.evictor import Evictor
from aliquot.scheduler.eviction.job_tracking import JobTracking
from aliquot.scheduler.metrics.scheduler import Metrics
from aliquot.scheduler.status.pods import PodStatusWriter
from aliquot.scheduler.work_queue import WorkQueue
from tests.support.builders.kueue import API, QUEUE, cluster_queue, flavor, local_queue
from tests.support.builders.objects import owned_by, with_meta, workload
from tests.support.builders.teams import asking, budget, idle, many, namespaced, node_with, queue, running
from tests.support.cluster import PODS, eventually, path_of
from tests.support.planning import run
from tests.support.programs.peer import controllers

JOBS = "/apis/batch/v1/namespaces/default/jobs"
REQUEUED = {"aliquot.io/requeued": '{"version":1}'}
FAIL_ON_EVICTION = {"rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}]}


@pytest.fixture
def jobs(cluster):
    cluster.define(queue_definition())
    cluster.create(queue("borrower", 0, weight=0), queue("lender", 4))
    yield cluster
    cluster.request("DELETE", f"{JOBS}?propagationPolicy=Background")
    for name in cluster.pods():
        cluster.request("PATCH", f"{PODS}/{name}", {"metadata": {"finalizers": None}}, allow=[404])


def job(name, pods=1, **spec):
    template = asking("", "borrower", spec={"restartPolicy": "Never"})
    return with_meta(workload("Job", name, template, parallelism=pods, completions=pods, **spec), namespace="default")


def has_bound(cluster, count, stem="", phase="Running"):
    """Bring bound pods to `phase`, and end terminating ones as failed. Returns whether so many others are bound."""
    bound = 0
    for name, pod in cluster.bound().items():
        is_leaving = "deletionTimestamp" in pod["metadata"]
        if pod["status"]["phase"] in ("Pending", "Running"):
            status = {"phase": "Failed" if is_leaving else phase}
            cluster.request("PATCH", f"{PODS}/{name}/status", {"status": status}, allow=[404])
        elif is_leaving:
            cluster.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0", allow=[404])
        bound += name.startswith(stem) and not is_leaving
    return bound == count


def test_reclaimed_jobs_wait_and_then_complete(jobs, programs, tmp_path, start_scheduler):
    owners = {
        "once": job("once", backoffLimit=0),
        "strict": job("strict", 2, podFailurePolicy=FAIL_ON_EVICTION),
        "wide": job("wide", 2, backoffLimit=0),
    }
    status = lambda name: jobs.request("GET", f"{JOBS}/{name}")["status"]  # noqa: E731
    jobs.create(node_with(5), *owners.values())
    with controllers(programs, tmp_path, jobs.kubeconfig, "job-controller"):
        start_scheduler(jobs)
        eventually(partial(has_bound, jobs, 5))
        first = jobs.pods().keys()
        jobs.create(*many(1, "due", "lender"))  # it takes the only spare pod
        eventually(partial(has_bound, jobs, 1, "due"))
        assert [name.partition("-")[0] for name in first - jobs.pods().keys()] == ["wide"]

        jobs.create(*many(3, "due-more", "lender"))
        eventually(partial(has_bound, jobs, 4, "due"))
        eventually(lambda: has_bound(jobs, 5) and len(jobs.pods()) == 9)  # each victim has a replacement that waits
        assert "Requeued" in dict(jobs.events("strict"))

        for name in (name for name in jobs.pods() if name.startswith("due")):
            jobs.delete_pod(name)
        eventually(partial(has_bound, jobs, 5, phase="Succeeded"))
        eventually(lambda: has_bound(jobs, 5, phase="Succeeded") and all("completionTime" in status(n) for n in owners))
    assert [status(name).get("failed", 0) for name in owners] == [0, 0, 0]


def test_a_new_leader_finishes_a_requeue_and_resumes_nothing_else(jobs, start_scheduler):
    names = "ours", "theirs", "again", "paused"
    jobs.create(node_with(2), *(job(name) for name in names))

    def set_suspend(name, manager, value, annotations=None):
        change = {"metadata": {"annotations": annotations or {}}, "spec": {"suspend": value}}
        jobs.request("PATCH", f"{JOBS}/{name}?fieldManager={manager}", change)

    def state(name):
        found = jobs.request("GET", f"{JOBS}/{name}")
        return found["spec"]["suspend"], "aliquot.io/requeued" in found["metadata"].get("annotations", {})

    for name in names[:3]:
        set_suspend(name, "aliquot-scheduler", True, REQUEUED)
    set_suspend("theirs", "user", False)
    set_suspend("again", "user", False)
    set_suspend("again", "user", True)
    set_suspend("paused", "user", True)
    jobs.start(owned_by(running("leaving", "n-0"), "Job", "ours"))
    jobs.start(owned_by(running("spared", "n-1", annotations=REQUEUED), "Job", "paused"))
    jobs.request("DELETE", f"{PODS}/leaving?gracePeriodSeconds=600")

    start_scheduler(jobs)
    eventually(lambda: (state("theirs"), state("again")) == ((False, False), (True, False)))
    eventually(lambda: jobs.pod("spared")["metadata"].get("finalizers") == [TRACKING_FINALIZER])
    assert "aliquot.io/requeued" not in jobs.pod("spared")["metadata"]["annotations"]
    assert state("ours") == (True, True)
    jobs.delete_pod("leaving")
    eventually(lambda: state("ours") == (False, False))
    assert state("paused") == (True, False)


def test_a_cluster_that_leaves_kueue_starts_what_was_created_suspended_for_it(jobs, start_scheduler):
    def for_kueue(name, local="team"):
        return with_meta(job(name, suspend=True), labels={QUEUE: local})

    def is_suspended(name):
        return jobs.request("GET", f"{JOBS}/{name}")["spec"]["suspend"]

    scopes = {"ClusterQueue": "Cluster", "ResourceFlavor": "Cluster", "LocalQueue": "Namespaced"}
    definitions = [jobs.define_loosely(API, kind, scope) for kind, scope in scopes.items()]
    jobs.create(node_with(2), flavor(), cluster_queue("all", 1), local_queue("team", "all"))
    imported = run("import", "kueue", "--kubeconfig", jobs.kubeconfig)
    jobs.create(*yaml.safe_load_all(imported.stdout), *map(for_kueue, ("new", "edited")), for_kueue("lost", "typo"))
    jobs.create(job("paused", suspend=True))
    jobs.request("PATCH", f"{JOBS}/edited", {"spec": {"parallelism": 0}})
    start_scheduler(jobs)
    eventually(lambda: "LeftToKueue" in dict(jobs.events("new")))
    assert is_suspended("new") and not jobs.events("lost")

    jobs.create(*many(2, "in", labels={QUEUE: "team"}), asking("out", labels={QUEUE: "typo"}))
    for definition in definitions:
        jobs.request("DELETE", definition)
    eventually(lambda: "Started" in dict(jobs.events("new")) and jobs.events("lost"))
    eventually(lambda: "has changed since" in dict(jobs.events("edited")).get("NotStarted", ""))
    assert "no Queue stands for" in dict(jobs.events("lost"))["NotStarted"]
    assert [name for name in ("new", "edited", "lost", "paused") if not is_suspended(name)] == ["new"]
    eventually(lambda: "default/typo" in dict(jobs.events("out")).get("NotImported", ""))
    eventually(lambda: sorted(name.partition("-")[0] for name in jobs.bound()) == ["in", "out"])


def test_a_custom_kind_is_requeued_and_one_without_the_field_is_evicted(jobs, start_scheduler):
    torch = namespaced("kubeflow.org/v1", "PyTorchJob", "torch", pytorchReplicaSpecs={"Worker": {"replicas": 1}})
    spark = namespaced("sparkoperator.k8s.io/v1beta2", "SparkApplication", "spark")
    jobs.define_loosely(torch["apiVersion"], torch["kind"])
    prunes = {"openAPIV3Schema": {"type": "object", "properties": {"spec": {"type": "object"}}}}
    definition = jobs.define_loosely(spark["apiVersion"], spark["kind"], schema=prunes)
    jobs.create(node_with(2), torch, spark)
    for at, owner in enumerate((torch, spark)):
        name = owner["metadata"]["name"]
        jobs.start(owned_by(running(name, f"n-{at}", "borrower"), owner["kind"], name, owner["apiVersion"]))
    start_scheduler(jobs)
    jobs.create(*many(2, "due", "lender"))

    def is_suspended():
        return jobs.request("GET", f"{path_of(torch)}/torch")["spec"].get("runPolicy", {}).get("suspend")

    eventually(lambda: is_suspended() and "deletionTimestamp" in jobs.pod("spark")["metadata"])
    assert "annotations" not in jobs.request("GET", f"{path_of(spark)}/spark")["metadata"]
    jobs.delete_pod("torch")  # as its operator would
    eventually(lambda: is_suspended() is False)
    jobs.request("DELETE", definition)


def carry_out(cluster, owner, *, is_idle=False, **terms):
    """Have an evictor stop the pod `victim` of this owner, whose controller does not run. Returns both afterwards."""
    kind, name = owner["kind"], owner["metadata"]["name"]
    (created,) = cluster.create(owner)
    victim = with_meta(running("victim", "n-0", labels={"app": name}), finalizers=[TRACKING_FINALIZER])
    cluster.start(owned_by(idle(victim) if is_idle else victim, kind, name, owner["apiVersion"]))
    cache = AssumeCache(Engine(EngineOptions()), frozenset({"aliquot"}))
    cache.object_changed(SUSPENDABLE[kind], json.dumps(created).encode())
    cache.pod_changed(json.dumps(cluster.pod("victim")).encode())
    (pod,) = cache.engine.view.pods.values()
    if is_idle:
        terms["idle"] = spell = IdleSpell(pod.uid, pod.idle_since, IdlePolicy("lab", 60, IdleAction.WHEN_NEEDED))
    plan = EvictionPlan("", evictions=(Eviction(pod, EvictionReason.PREEMPT, pod, **terms),))

    async def execute():
        async with connect(Target(str(cluster.kubeconfig))) as api, asyncio.TaskGroup() as tasks:
            context = Context(api, None, cache, Metrics(), WorkQueue(), WritesInDoubt(), lambda: True)
            Evictor(context, PodStatusWriter(context), None).submit(Decisions(eviction_plans=[plan]), tasks)

    with (
        patch("aliquot.scheduler.eviction.evictor._CONTROLLER_SECONDS", 0),
        patch.object(EngineView, "idle_spell", lambda *_: spell),
    ):
        asyncio.run(execute())
    return cluster.request("GET", f"{path_of(owner)}/{name}"), cluster.pod("victim")["metadata"]


def test_a_pod_that_its_controller_leaves_is_evicted_and_counts_as_no_failure(jobs):
    with patch.object(PodStatusWriter, "evicted") as recorded:
        owner, victim = carry_out(jobs, job("slow", backoffLimit=0))
    assert recorded.call_count == 1
    assert (owner["spec"]["suspend"], owner["metadata"]["annotations"]) == (True, REQUEUED)
    assert "deletionTimestamp" in victim and "finalizers" not in victim


@pytest.mark.parametrize("wakes", [True, False])
def test_a_jobs_idle_pod_stays_if_it_wakes_once_it_is_untracked(jobs, wakes):
    untrack = JobTracking.untrack

    async def untrack_and_wake(self, uid):
        version = await untrack(self, uid)
        if wakes:
            jobs.request("PATCH", f"{PODS}/victim", {"metadata": {"annotations": {"aliquot.io/idle-since": None}}})
        return version

    with patch.object(JobTracking, "untrack", untrack_and_wake):
        _, victim = carry_out(jobs, job("dozing"), is_idle=True)
    assert ("deletionTimestamp" not in victim) == wakes


def test_a_workload_that_was_suspended_already_is_not_requeued(jobs):
    owner, _ = carry_out(jobs, job("paused", backoffLimit=0, suspend=True))
    assert owner["spec"]["suspend"] and "annotations" not in owner["metadata"]


def test_a_budget_keeps_a_workload_from_being_suspended(jobs):
    (made,) = jobs.create(guard := budget("guard", {"app": "kept"}, minAvailable=1))
    status = {"observedGeneration": made["metadata"]["generation"], "currentHealthy": 1, "desiredHealthy": 1}
    jobs.request("PATCH", f"{path_of(guard)}/guard/status", {"status": status})
    owner, victim = carry_out(jobs, job("kept", backoffLimit=0))
    assert not owner["spec"]["suspend"]
    assert "deletionTimestamp" not in victim and victim["finalizers"] == [TRACKING_FINALIZER]


def test_a_notebook_is_stopped_for_good(jobs):
    jobs.define_loosely("kubeflow.org/v1", "Notebook")
    owner, _ = carry_out(jobs, namespaced("kubeflow.org/v1", "Notebook", "lab"), suspends=True)
    assert owner["metadata"]["annotations"].keys() == {"kubeflow-resource-stopped"}
    assert "Notebook lab is suspended until someone resumes it" in dict(jobs.events("lab"))["Stopped"]
