"""Who may use a queue, as the webhook decides it."""

import json

import pytest

from aliquot.admission.queue_check import QueueCheck
from aliquot.admission.review import Rules, read_request
from aliquot.manifests.api import kinds
from aliquot.manifests.api.decode import convert
from aliquot.manifests.readers.listers import Listers
from tests.support.builders.objects import owned_by, pod, with_meta, workload
from tests.support.builders.teams import asking, namespaced, queue
from tests.support.builders.vendors import on_amd
from tests.support.programs.release import namespace

PLAIN = {"schedulerName": "default-scheduler"}
VISION, SPEECH = {"aliquot.io/queue": "vision"}, {"aliquot.io/queue": "speech"}
QUEUES = [queue("vision", namespaceSelector={"matchLabels": {"team": "vision"}}), queue("speech")]
NAMESPACES = [namespace("default"), namespace("eyes", {"team": "vision"}), namespace("claiming", VISION)]
GPU = asking("", spec=PLAIN)


def verdict(built, where="default", *, old=None, requires_queue=False):
    """The code of the refusal, if any."""
    listers = Listers()
    for kind, objects in ((kinds.QUEUE, QUEUES), (kinds.NAMESPACE, NAMESPACES)):
        for each in objects:
            listers.put(kind, convert(each, kind.api_type)[0], None)
    kind = {"group": built["apiVersion"].rpartition("/")[0], "kind": built["kind"]}
    request = {"uid": "u", "kind": kind, "namespace": where, "object": built, "oldObject": old}
    check = QueueCheck(Rules(frozenset({"default-scheduler", "aliquot"}), ""), listers, requires_queue=requires_queue)
    refusal = check.refusal(read_request(json.dumps({"request": request}).encode()))
    return refusal and refusal.partition(":")[0]


def cron_job(labels):
    job = {"metadata": {"labels": labels}, "spec": workload("Job", "", GPU)["spec"]}
    return namespaced("batch/v1", "CronJob", "c", schedule="@daily", jobTemplate=job)


def job_set(template, replicas=1):
    job = {"name": "workers", "replicas": replicas, "template": {"spec": workload("Job", "", template)["spec"]}}
    return namespaced("jobset.x-k8s.io/v1alpha2", "JobSet", "s", replicatedJobs=[job])


def pytorch_job(name):
    workers = {"Worker": workload("Job", "", GPU)["spec"]}
    policy = {"schedulingPolicy": {"queue": name}}
    return namespaced("kubeflow.org/v1", "PyTorchJob", "t", pytorchReplicaSpecs=workers, runPolicy=policy)


@pytest.mark.parametrize(
    "built",
    [
        asking("p", "vision", spec=PLAIN),
        pod("charged-for-cpu", cpu=1, labels=VISION, spec=PLAIN),
        workload("Job", "j", asking("", "vision")),
        with_meta(workload("Deployment", "d", asking("", "speech")), labels=VISION),
        workload("Deployment", "scaled-to-zero", asking("", "vision"), replicas=0),
        cron_job(VISION),
        job_set(asking("", "vision"), replicas=100_000),
        pytorch_job("vision"),
        with_meta(
            namespaced("trainer.kubeflow.org/v1alpha1", "TrainJob", "t", runtimeRef={"name": "r"}), labels=VISION
        ),
    ],
    ids=lambda built: f"{built['kind']}-{built['metadata']['name']}",
)
def test_what_names_a_queue_is_admitted_only_from_its_namespaces(built):
    assert (verdict(built), verdict(built, "eyes")) == ("QueueForbidden", None)


def test_a_namespace_cannot_make_anothers_queue_its_default():
    assert verdict(GPU, "claiming") == verdict(workload("Job", "j", GPU), "claiming") == "QueueForbidden"
    assert verdict(pod("cpu", cpu=1, spec=PLAIN), "claiming") is verdict(asking("p", "speech"), "claiming") is None


def test_what_depends_on_an_object_out_of_sight_is_left_to_the_scheduler():
    overridden = with_meta(workload("Job", "j", asking("", "vision")), labels=SPEECH)
    for built in (overridden, owned_by(asking("p", "vision"), "Job", "j"), asking("p", group="g")):
        assert verdict(built, requires_queue=True) is None
    assert verdict(asking("p", "vision"), "just-made") is verdict(GPU, "just-made", requires_queue=True) is None


def test_an_edit_is_refused_only_for_what_it_adds():
    allowed, refused = (workload("Deployment", "d", asking("", name)) for name in ("speech", "vision"))
    assert verdict(refused, old=allowed) == "QueueForbidden"
    assert verdict(workload("Deployment", "d", asking("", "vision"), replicas=0), old=refused) is None
    before, after = (owned_by(asking("p", name, on="n"), "Job", "j") for name in ("speech", "vision"))
    assert (verdict(after, old=before), verdict(before, old=after)) == ("QueueForbidden", None)


def test_a_required_queue_binds_only_the_gpu_pods_that_aliquot_would_place():
    for built in (GPU, pod("p", annotations={"gpu-fraction": "0.5"}), on_amd("p"), cron_job({}), job_set(GPU)):
        assert (verdict(built), verdict(built, requires_queue=True)) == (None, "QueueRequired")
    others = pod("cpu", cpu=1), asking("p", spec={"schedulerName": "volcano"})
    for built in (*others, asking("p", "speech"), cron_job(SPEECH), pytorch_job("speech")):
        assert verdict(built, requires_queue=True) is None
