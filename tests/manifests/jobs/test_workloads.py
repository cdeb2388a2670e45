import pytest

from tests.support.builders.objects import owned_by, with_meta, workload
from tests.support.builders.teams import (
    asking,
    many,
    namespaced,
    node_with,
    queue,
    running,
)
from tests.support.planning import plan

TEMPLATE = {key: asking("")[key] for key in ("metadata", "spec")}


def replicas(count):
    return {"replicas": count, "template": TEMPLATE}


def pytorch(**spec):
    roles = {"Master": replicas(1), "Worker": replicas(3)}
    return namespaced("kubeflow.org/v1", "PyTorchJob", "w", pytorchReplicaSpecs=roles, **spec)


def job_set(**spec):
    jobs = [
        {"name": name, "replicas": n, "template": {"spec": {"parallelism": 2, "template": TEMPLATE}}}
        for name, n in (("a", 1), ("b", 2))
    ]
    return namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "w", replicatedJobs=jobs, **spec)


RAY = {
    "headGroupSpec": {"template": TEMPLATE},
    "workerGroupSpecs": [replicas(3) | {"groupName": "g", "minReplicas": 1, "numOfHosts": 2}],
}
BATCH = workload("Job", "w", TEMPLATE, parallelism=4)
LEADERS = {"size": 3, "workerTemplate": TEMPLATE}


@pytest.mark.parametrize(
    ("item", "minimum", "pods"),
    [
        (BATCH, 1, 4),
        (with_meta(BATCH, annotations={"kai.scheduler/batch-min-member": "3"}), 3, 4),
        (pytorch(), 4, 4),
        (pytorch(elasticPolicy={"minReplicas": 2}), 2, 4),
        (pytorch(runPolicy={"schedulingPolicy": {"minAvailable": 3}}), 3, 4),
        (namespaced("kubeflow.org/v1", "TFJob", "w", tfReplicaSpecs={"PS": replicas(1), "Worker": replicas(2)}), 3, 3),
        (
            namespaced(
                "kubeflow.org/v2beta1", "MPIJob", "w", mpiReplicaSpecs={"Launcher": replicas(1), "Worker": replicas(2)}
            ),
            3,
            3,
        ),
        (namespaced("ray.io/v1", "RayCluster", "w", **RAY), 3, 7),
        (namespaced("ray.io/v1", "RayJob", "w", rayClusterSpec=RAY), 3, 7),
        (job_set(), 6, 6),
        (job_set(startupPolicy={"startupPolicyOrder": "InOrder"}), 2, 6),
        (
            namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", replicas=2, leaderWorkerTemplate=LEADERS),
            3,
            6,
        ),
    ],
)
def test_workloads_stand_for_their_pods_and_form_gangs(item, minimum, pods):
    assert [len(plan(node_with(count), item).placed) for count in (minimum - 1, minimum, 8)] == [0, minimum, pods]


def test_what_a_ray_autoscaler_adds_is_elastic():
    workers = [replicas(3) | {"groupName": "g"}]
    ray = namespaced(
        "ray.io/v1", "RayCluster", "w", **RAY | {"workerGroupSpecs": workers}, enableInTreeAutoscaling=True
    )
    assert len(plan(node_with(2), ray).placed) == 2


def leader_first(leader=TEMPLATE):
    group = LEADERS | {"leaderTemplate": leader}
    return namespaced(
        "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "w", startupPolicy="LeaderReady", leaderWorkerTemplate=group
    )


def test_stages_start_in_order():
    assert [len(plan(node_with(count), leader_first()).placed) for count in (2, 3)] == [1, 3]
    assert not plan(node_with(4), leader_first({"spec": asking("", gpu=8)["spec"]})).placed


@pytest.mark.parametrize(("runtime", "evicted"), [("1m", 3), ("1h", 0)])
def test_a_job_needs_every_stage_that_has_started(runtime, evicted):
    def member(at):
        labels = {"leaderworkerset.sigs.k8s.io/name": "w", "leaderworkerset.sigs.k8s.io/worker-index": str(at)}
        return running(f"w-{at}", f"n-{at}", "q", labels=labels)

    cluster = [node_with(3), queue("q", minRuntime=runtime), leader_first(), *map(member, range(3))]
    assert len(plan(*cluster, asking("p", "q", priority=9)).evicted) == evicted


def test_a_master_is_in_the_minimum():
    assert "w-master-0" in plan(node_with(2), pytorch(elasticPolicy={"minReplicas": 2})).placed


def test_real_pods_find_their_gang_through_the_chain_of_owners():
    labels = {"jobset.sigs.k8s.io/replicatedjob-name": "a", "jobset.sigs.k8s.io/job-index": "0"}
    job = owned_by(workload("Job", "w-a-0", TEMPLATE), "JobSet", "w", "jobset.x-k8s.io/v1alpha2")
    pods = [owned_by(p, "Job", "w-a-0") for p in many(2, "p", labels=labels)]
    result = plan(node_with(8), job_set(), job, *pods)
    assert (result.placed, result.why("p-0")) == (
        {},
        "GangIncomplete: its gang, default/w (b/0), has 0 of the 2 pods that it needs",
    )
