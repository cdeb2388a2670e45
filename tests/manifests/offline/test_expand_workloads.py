import pytest

from aliquot.manifests.api import kinds
from aliquot.manifests.offline.expand_workloads import expand_workloads
from aliquot.model.errors import InputError
from tests.support.builders.objects import node, owned_by, pod, workload
from tests.support.builders.teams import asking, namespaced, running
from tests.support.builders.workloads import dumped, replicated_job, template
from tests.support.planning import inputs_of, plan

FLEET = node("a", 16000)
TEMPLATE = pod("", mem=1000, labels={"app": "web"})


@pytest.mark.parametrize(
    ("kind", "spec", "count"),
    [
        ("Deployment", {}, 1),
        ("Deployment", {"replicas": 3}, 3),
        ("Deployment", {"replicas": 0}, 0),
        ("StatefulSet", {"replicas": 2}, 2),
        ("Job", {}, 1),
        ("Job", {"parallelism": 4, "completions": 3}, 3),
        ("Job", {"parallelism": 2, "completions": 9}, 2),
        ("Job", {"suspend": True}, 1),
    ],
)
def test_a_workload_stands_for_its_pods(kind, spec, count):
    result = plan(FLEET, workload(kind, "web", TEMPLATE, **spec))
    assert list(result.placed) == [f"web-{n}" for n in range(count)]
    assert all(result.grants(name) == [("GPU-a-0", 1000, 0)] for name in result.placed)


def test_a_finished_job_has_no_pods():
    done = workload("Job", "web", TEMPLATE) | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    assert not plan(FLEET, done).placed


@pytest.mark.parametrize(
    "present",
    [
        [owned_by(pod("x"), "ReplicaSet", "web-5d8f")],
        [
            owned_by(pod("x"), "ReplicaSet", "odd"),
            owned_by(workload("ReplicaSet", "odd", TEMPLATE), "Deployment", "web"),
        ],
        [pod("web-5d8f-x", labels={"app": "web"})],
    ],
)
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_deployment_adds_only_the_replicas_that_it_lacks(present, replicas):
    assert len(plan(FLEET, workload("Deployment", "web", TEMPLATE, replicas=replicas), *present).placed) == replicas


def its_pod(name, kind="ReplicaSet", owner="web-5d8f"):
    return owned_by(running(name, "a-0") | {"spec": asking(name, on="a")["spec"]}, kind, owner)


def test_a_replica_that_is_added_beside_a_running_one_waits():
    result = plan(FLEET, workload("Deployment", "web", asking(""), replicas=2), its_pod("x"))
    assert (list(result.pending), result.warnings) == (["web-0"], [])


def test_a_stateful_set_gets_the_ordinals_that_it_lacks():
    stateful = workload("StatefulSet", "web", asking(""), replicas=3)
    assert list(plan(FLEET, stateful, its_pod("web-1", "StatefulSet", "web")).pending) == ["web-0", "web-2"]


def test_replicas_that_exist_outside_the_input_are_not_added():
    deployment = workload("Deployment", "web", asking(""), replicas=5) | {"status": {"replicas": 4}}
    assert len(plan(FLEET, deployment, its_pod("x")).pending) == 1


@pytest.mark.parametrize(
    ("edited", "present", "text"),
    [
        (workload("Deployment", "web", asking("", gpu=2)), its_pod("x"), "it asks for other GPUs than its pods"),
        (workload("Deployment", "web", asking("", annotations={"gpu-fraction": "0.5"})), its_pod("x"), "other GPUs"),
        (workload("Job", "web", asking(""), parallelism=3), its_pod("x", "Job", "web"), "it asks for 3 and has 1 pods"),
        (workload("Deployment", "web", asking(""), replicas=0), its_pod("x"), "it asks for 0 and has 1 pods"),
        (workload("Deployment", "web", asking(""), replicas=10**9), its_pod("x"), "the limit is 0 to 200000"),
    ],
)
def test_any_other_edit_beside_running_pods_is_named(edited, present, text):
    result = plan(FLEET, edited, present)
    assert [text in warning for warning in result.warnings] == [True]
    assert not result.pending


SUSPENDED = [
    workload("Job", "w", asking(""), suspend=True),
    namespaced("batch/v1", "CronJob", "w", suspend=True, jobTemplate={"spec": {"template": template()}}),
    namespaced("ray.io/v1", "RayCluster", "w", suspend=True, headGroupSpec={"template": template()}),
    namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "w", suspend=True, replicatedJobs=[replicated_job("a")]),
    namespaced(
        "kubeflow.org/v1",
        "TFJob",
        "w",
        runPolicy={"suspend": True},
        tfReplicaSpecs={"Worker": {"template": template()}},
    ),
]


@pytest.mark.parametrize("suspended", SUSPENDED, ids=lambda each: each["kind"])
def test_a_suspended_workload_is_planned_from_a_file_and_only_named_from_a_cluster(suspended):
    written, held = plan(FLEET, suspended), plan(FLEET, dumped(suspended))
    where = f"test: {suspended['kind']} w"
    assert (len(written.placed), written.warnings) == (
        1,
        [f"{where}: it is suspended, and is planned as if it were resumed"],
    )
    assert (len(held.placed), held.warnings) == (
        0,
        [f"{where}: its pods are not planned: it is suspended in the cluster"],
    )


def test_a_cron_job_stands_for_one_run_unless_it_is_in_a_cluster_or_has_a_job():
    job = {
        "metadata": {"annotations": {"kai.scheduler/batch-min-member": "2"}},
        "spec": {"parallelism": 2, "template": template()},
    }
    cron = namespaced("batch/v1", "CronJob", "w", jobTemplate=job)
    assert [each["reason"] for each in plan(FLEET, cron).pending.values()] == ["GangDoesNotFit"] * 2
    idle = plan(FLEET, dumped(cron))
    assert (idle.pending, idle.warnings) == (
        {},
        ["test: CronJob w: its pods are not planned: it is between two runs in the cluster"],
    )
    its_job = owned_by(workload("Job", "w-29", asking("")), "CronJob", "w", "batch/v1")
    assert list(plan(FLEET, cron, its_job).placed) == ["w-29-0"]
    assert len(plan(node("a", *[16000] * 3), cron, workload("Job", "w", asking(""))).placed) == 3


@pytest.mark.parametrize(
    ("workloads", "what"),
    [
        ([workload("Deployment", f"d{at}", TEMPLATE, replicas=200_000) for at in range(50)], "400000 pods"),
        (
            [workload("StatefulSet", "s", TEMPLATE, replicas=1000, volumeClaimTemplates=[{}] * 1000)],
            "1000000 volume claims",
        ),
    ],
)
def test_too_many_pods_in_all_are_refused_before_any_is_made(workloads, what):
    inputs = inputs_of(workloads)
    with pytest.raises(InputError, match=f"the workloads make {what}; the limit is 200000 in all"):
        expand_workloads(inputs)
    assert not inputs.found[kinds.POD]


def test_many_workloads_that_are_each_too_large_are_refused():
    spec = {"replicas": 10**9, "leaderWorkerTemplate": {"workerTemplate": template()}}
    with pytest.raises(InputError, match=r"LeaderWorkerSet w1: .* 600000 roles and groups"):
        plan([namespaced("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", f"w{at}", **spec) for at in range(9)])


def test_other_workloads_pods_do_not_count_as_its_own():
    others = [owned_by(pod("x", labels={"app": "web"}), "ReplicaSet", "web-canary-5d8f"), pod("web-0")]
    assert len(plan(FLEET, workload("Deployment", "web", TEMPLATE, replicas=3), *others).placed) == 5


def test_a_replica_set_is_not_counted_beside_its_deployment():
    replica_set = owned_by(workload("ReplicaSet", "web-5d8f", TEMPLATE, replicas=2), "Deployment", "web")
    assert len(plan(FLEET, workload("Deployment", "web", TEMPLATE, replicas=2), replica_set).placed) == 2


def test_volume_claim_templates_are_volumes():
    stateful = workload("StatefulSet", "web", TEMPLATE, volumeClaimTemplates=[{"metadata": {"name": "data"}}])
    assert "its volume claim data-web-0 is not bound" in plan(FLEET, stateful).why("web-0")


def test_an_absurd_number_of_replicas_is_refused_alone():
    result = plan(FLEET, workload("Deployment", "web", TEMPLATE, replicas=10**9), pod("good"))
    assert ("the limit is" in result.why("web-0"), list(result.placed)) == (True, ["good"])


def custom(api_version, kind, spec, **meta):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "w", **meta}, "spec": spec}


def test_a_notebook_stands_for_its_pod_unless_it_is_stopped_or_has_one():
    spec = {"template": {"spec": pod("any", gpu=1)["spec"]}}
    notebook = custom("kubeflow.org/v1", "Notebook", spec)
    its_set = owned_by(custom("apps/v1", "StatefulSet", spec), "Notebook", "w", "kubeflow.org/v1")
    its_pod = pod("w-0", gpu=1, labels={"notebook-name": "w"})
    for others in ([], [its_set], [its_pod]):
        assert list(plan(node("a", 16000, 16000), notebook, others).placed) == ["w-0"]
    stopped = custom("kubeflow.org/v1", "Notebook", spec, annotations={"kubeflow-resource-stopped": "now"})
    assert not plan(node("a", 16000), stopped).placed


def test_a_notebooks_pod_gets_the_notebooks_own_annotations():
    spec = {"template": {"spec": pod("any")["spec"]}}
    notebook = custom("kubeflow.org/v1", "Notebook", spec, annotations={"gpu-memory": "3000"})
    (placement,) = plan(node("a", 16000), notebook).json["placements"]
    assert [grant["memory_mib"] for grant in placement["containers"]["main"]] == [3000]
