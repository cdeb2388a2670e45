import pytest

from tests.support.builders.objects import owned_by, with_meta
from tests.support.builders.teams import asking, namespaced, node_with, queue
from tests.support.builders.workloads import TEAM, gpus, pods_of, replicated_job, template, train_job, training_runtime
from tests.support.planning import plan


@pytest.mark.parametrize("kind", ["ClusterTrainingRuntime", "TrainingRuntime"])
def test_it_is_a_gang_of_its_runtime_with_its_own_size_and_resources(kind):
    job = train_job(kind=kind, trainer={"numNodes": 3, "resourcesPerNode": gpus(2)})
    fits = plan(node_with(6), job, training_runtime(kind=kind))
    assert [len(fits.cards(name, "node")) for name in fits.placed] == [2, 2, 2]
    assert not fits.warnings
    short = plan(node_with(5), job, training_runtime(kind=kind))
    assert [each["reason"] for each in short.pending.values()] == ["GangDoesNotFit"] * 3


def test_the_runtime_gives_the_size_that_it_does_not():
    assert list(pods_of(train_job(), training_runtime(numNodes=2))) == ["t-node-0-0", "t-node-0-1"]


@pytest.mark.parametrize(("as_node", "expected"), [(True, [4, 4, 4]), (False, [4, 1, 1, 1])])
def test_an_mpi_launcher_may_be_one_of_the_nodes(as_node, expected):
    jobs = replicated_job("launcher", "trainer"), replicated_job("node")
    runtime = training_runtime(*jobs, mpi={"runLauncherAsNode": as_node})
    pods = pods_of(train_job(trainer={"numNodes": 3, "resourcesPerNode": gpus(4)}), runtime).values()
    assert [int(each.spec.containers[0].resources.limits["nvidia.com/gpu"]) for each in pods] == expected


SELECTOR = {"spec": {"nodeSelector": {"pool": "a"}}}
JOBS = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": SELECTOR}}}]}


@pytest.mark.parametrize(
    "spec",
    [
        {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": {"template": {"spec": JOBS}}}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], **SELECTOR}]},
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **SELECTOR["spec"]}]},
    ],
)
def test_a_patch_reaches_only_its_job(spec):
    runtime = training_runtime(replicated_job("data"), replicated_job("node", "trainer"))
    pods = pods_of(train_job(**spec), runtime)
    assert {name: each.spec.node_selector for name, each in pods.items()} == {
        "t-data-0-0": {},
        "t-node-0-0": {"pool": "a"},
    }
    assert pods["t-node-0-0"].spec.containers[0].resources.limits


def test_a_missing_runtime_is_named():
    guessed = plan(node_with(2), train_job(trainer={"numNodes": 2, "resourcesPerNode": gpus(1)}))
    assert len(guessed.placed) == 2
    assert "torch, is not in the input; it is planned from numNodes" in guessed.warnings[0]
    assert plan(train_job()).warnings == [
        "test: TrainJob t: its pods are not planned: its ClusterTrainingRuntime, torch, is not in the input"
    ]


def test_its_queue_label_holds_the_pods_of_its_job_set():
    jobs = [{"name": "node", "template": {"spec": {"parallelism": 4, "template": template()}}}]
    job_set = namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "t", replicatedJobs=jobs)
    job_set = owned_by(job_set, "TrainJob", "t", "trainer.kubeflow.org/v1alpha1")
    labels = {"jobset.sigs.k8s.io/jobset-name": "t", "jobset.sigs.k8s.io/replicatedjob-name": "node"}
    pods = [owned_by(asking(f"t-{at}", labels=labels), "Job", "t-node-0") for at in range(4)]
    job = with_meta(train_job(trainer={"numNodes": 4}), labels=TEAM)
    for others in ([training_runtime()], [job_set], [job_set, *pods]):
        result = plan(node_with(8), queue("team", 2, limit=2), job, others)
        assert [each["reason"] for each in result.pending.values()] == ["QueueLimit"] * 4
        assert not (result.placed or result.warnings)
