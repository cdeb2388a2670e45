"""How a workload that gives way is kept from failing, as `plan` says it."""

import pytest

from tests.support.builders.objects import owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, budget, filling, many, namespaced, node_with, queue
from tests.support.builders.workloads import dumped, template
from tests.support.planning import plan, plan_of_snapshot

SUSPENDED = "is suspended and resumed, so it waits and does not fail"
UNTRACKED = "its Job counts no failure"
ON_DISRUPTION = {"onPodConditions": [{"type": "DisruptionTarget"}]}
GANG = {"kai.scheduler/batch-min-member": "2"}


def job(pods=1, **spec):
    return dumped(workload("Job", "j", asking(""), parallelism=pods, **spec))


def under(owner, *built):
    return [owned_by(each, owner["kind"], owner["metadata"]["name"], owner["apiVersion"]) for each in built]


def reclaimed(owner, pods, *others, planner=plan, labels=None):
    """The last clause of each victim's message, when another queue takes one of the owner's cards."""
    victims = under(owner, *filling("n", range(pods), "v", "borrower", labels=labels or {}))
    queues = queue("borrower", 0, weight=0), queue("lender", 1)
    result = planner(node_with(pods), *queues, owner, victims, *others, asking("p", "lender"))
    return [each["message"].rpartition("; ")[2] for each in result.json["evictions"]]


@pytest.mark.parametrize(
    "owner",
    [
        job(backoffLimit=0),
        job(backoffLimit=2) | {"status": {"failed": 2}},
        job(completionMode="Indexed", completions=1, backoffLimitPerIndex=0),
        job(podFailurePolicy={"rules": [{"action": "FailJob"} | ON_DISRUPTION]}),
    ],
)
def test_a_job_that_an_eviction_would_fail_is_suspended(owner):
    assert reclaimed(owner, 1) == reclaimed(owner, 1, planner=plan_of_snapshot) == [f"Job j {SUSPENDED}"]


def test_a_job_with_tries_left_spends_none():
    assert reclaimed(job(), 1) == [UNTRACKED]


def test_a_job_that_ignores_evictions_is_only_evicted():
    rules = [{"action": "Ignore"} | ON_DISRUPTION, {"action": "FailJob"} | ON_DISRUPTION]
    (clause,) = reclaimed(job(2, backoffLimit=0, podFailurePolicy={"rules": rules}), 2)
    assert clause.startswith("borrower held")


def test_a_job_loses_only_the_spare_pod_and_a_gang_is_suspended_whole():
    assert reclaimed(job(2, backoffLimit=0), 2) == [UNTRACKED]
    assert reclaimed(with_meta(job(2, backoffLimit=0), annotations=GANG), 2) == [f"Job j {SUSPENDED}"] * 2


def test_a_job_that_can_only_be_suspended_costs_all_its_pods():
    strict = job(2, podFailurePolicy={"rules": [{"action": "FailJob"} | ON_DISRUPTION]})
    assert reclaimed(strict, 2) == [f"Job j {SUSPENDED}"] * 2
    assert reclaimed(strict, 2, budget("b", {"app": "j"}, minAvailable=1), labels={"app": "j"}) == []
    pods = [*under(strict, *filling("n", [0, 1], "v")), *filling("n", [2], "single")]
    assert plan(node_with(3), strict, pods, asking("p", priority=9)).evicted == {"single-2": "preempt"}


def test_a_job_with_kueues_label_is_suspended_unless_kueue_admitted_it():
    labelled = with_meta(job(backoffLimit=0), labels={"kueue.x-k8s.io/queue-name": "q"})
    assert reclaimed(labelled, 1, labels={"kueue.x-k8s.io/podset": "main"}) == [UNTRACKED]
    assert reclaimed(labelled, 1) == [f"Job j {SUSPENDED}"]


@pytest.mark.parametrize(
    ("api_version", "kind", "expected"),
    [("batch/v1", "CronJob", "Job j"), ("trainer.kubeflow.org/v1alpha1", "TrainJob", "TrainJob top")],
)
def test_the_topmost_owner_is_suspended_but_no_schedule(api_version, kind, expected):
    top = dumped(namespaced(api_version, kind, "top"))
    assert reclaimed(*under(top, job(backoffLimit=0)), 1, top) == [f"{expected} {SUSPENDED}"]


def test_a_training_job_is_suspended_unless_it_loses_only_a_spare_worker():
    def torch(**spec):
        roles = {"Worker": {"replicas": 2, "template": template()}}
        return dumped(namespaced("kubeflow.org/v1", "PyTorchJob", "t", pytorchReplicaSpecs=roles, **spec))

    assert reclaimed(torch(), 2) == [f"PyTorchJob t {SUSPENDED}"] * 2
    (clause,) = reclaimed(torch(elasticPolicy={"minReplicas": 1}), 2)
    assert clause.startswith("borrower held")


@pytest.mark.parametrize("shuts_down", [True, False])
def test_a_ray_job_is_suspended_with_its_submitter_if_kuberay_allows(shuts_down):
    spec = {"headGroupSpec": {"template": template()}}
    top = dumped(namespaced("ray.io/v1", "RayJob", "r", rayClusterSpec=spec, shutdownAfterJobFinishes=shuts_down))
    cluster, submitter = under(top, dumped(namespaced("ray.io/v1", "RayCluster", "c", **spec)), job())
    others = top, submitter, under(submitter, pod("submit", on="n", cpu=1))
    (clause,) = reclaimed(cluster, 1, *others, labels={"ray.io/node-type": "head"}, planner=plan_of_snapshot)
    assert (clause == f"RayJob r {SUSPENDED}") == shuts_down


def test_a_preempted_job_is_requeued_too():
    owner = job(backoffLimit=0)
    result = plan(node_with(1), owner, under(owner, *filling("n", [0], "v")), many(1, "p", priority=9))
    assert [each["message"].rpartition("; ")[2] for each in result.json["evictions"]] == [f"Job j {SUSPENDED}"]
