"""The warnings of `plan` and of the webhook about scheduling labels and annotations that are not applied."""

import json
import re
from pathlib import Path

import pytest

from aliquot import manifests
from aliquot.admission.review import Rules, answer
from aliquot.manifests.core.scheduling_keys import is_scheduling_key
from aliquot.manifests.dialects.native import OPT_OUT_LABELS
from aliquot.manifests.dialects.registry import DIALECTS
from aliquot.manifests.files.documents import Document
from aliquot.manifests.offline.snapshot import write_snapshot
from aliquot.manifests.readers.unapplied import APPLIED_SOMEWHERE
from tests.manifests.jobs.test_template_topology import (
    EXCLUSIVE_GROUPS,
    EXCLUSIVE_JOBS,
    IN_A_RACK,
    job_set,
    leader_worker_set,
)
from tests.support.builders.claims import dra_node, gpu_class
from tests.support.builders.objects import bare_node, hami_node, node, owned_by, pod, with_meta, workload
from tests.support.builders.teams import namespaced, queue
from tests.support.planning import NOW, plan

RULES = Rules(frozenset({"default-scheduler", "aliquot", "kai-scheduler"}), "aliquot:1")
UNAPPLIED = {
    "labels": "kueue.x-k8s.io/max-exec-time-seconds kueue.x-k8s.io/prebuilt-workload-name runai/queue "
    "kai.scheduler/node-pool kai.scheduler/subgroup-name kai.scheduler/of-next-year ray.io/scheduler-name",
    "annotations": "kueue.x-k8s.io/retriable-in-group kueue.x-k8s.io/podset-slice-size kueue.x-k8s.io/queue-name "
    "volcano.sh/preemptable scheduling.volcano.sh/group-min-member "
    "volcano.sh/vgpu-use-gpuuuid "
    "kai.scheduler/segment-size kai.scheduler/batch-min-member kai.scheduler/topology-required-placement "
    "hami.io/use-xpu-uuid hygon.com/use-dcutype alpha.jobset.sigs.k8s.io/exclusive-topology kai.scheduler/queue "
    "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology",
}
WRITTEN = (
    "kai.scheduler/top-owner-metadata hami.io/bind-time hami.io/vgpu-time hami.io/dcu-devices-allocated "
    "hami.io/node-handshake hami.io/mutex.lock volcano.sh/job-name volcano.sh/task-spec volcano.sh/template-uid "
    "kueue.x-k8s.io/managed kueue.x-k8s.io/role-hash kueue.x-k8s.io/workload kueue.x-k8s.io/podset ray.io/identifier "
    "ray.io/ft-enabled ray.io/cronjob-scheduled-timestamp jobset.sigs.k8s.io/job-key jobset.sigs.k8s.io/priority "
    "leaderworkerset.sigs.k8s.io/size leaderworkerset.sigs.k8s.io/group-key app.kubernetes.io/name project"
)


def webhook(built, rules=RULES):
    kind = {"group": built["apiVersion"].rpartition("/")[0], "kind": built["kind"]}
    body = json.dumps({"request": {"uid": "u", "kind": kind, "object": built}}).encode()
    response = json.loads(answer(body, rules))["response"]
    assert response["allowed"]
    assert built["kind"] == "Pod" or "patch" not in response
    return response.get("warnings", [])


@pytest.mark.parametrize(("place", "key"), [(place, key) for place, keys in UNAPPLIED.items() for key in keys.split()])
def test_plan_and_the_webhook_name_the_key(place, key):
    built = pod("p", gpu=1, spec={"schedulerName": "default-scheduler"}, **{place: {key: "2"}})
    [warning] = webhook(built)
    assert key in warning
    assert plan(node("a", 16000), built).warnings == [f"test: Pod p: {warning}"]


@pytest.mark.parametrize("place", UNAPPLIED)
def test_what_controllers_write_is_left_alone(place):
    keys = {place: dict.fromkeys(WRITTEN.split(), "1")}
    built = pod("p", gpu=1, **keys)
    assert webhook(built) == plan(built, with_meta(hami_node("a"), **keys)).warnings == []


def test_what_is_applied_is_left_alone():
    labels = {"kai.scheduler/queue": "q", "kai.scheduler/task-priority": "3", "kai.scheduler/subgroup-name": "a"}
    annotations = {
        "pod-group-name": "g",
        "kai.scheduler/preemption-delay": "5m",
        "hami.io/gpu-scheduler-policy": "spread",
    }
    built = pod("p", gpu=1, labels=labels, annotations=annotations)
    job = with_meta(workload("Job", "j", pod("", gpu=1)), annotations={"kai.scheduler/batch-min-member": "1"})
    assert webhook(built) == plan(built, job).warnings == []


def test_the_webhook_leaves_another_schedulers_pod_to_it():
    labels = {"kueue.x-k8s.io/max-exec-time-seconds": "q"}
    assert not webhook(pod("theirs", gpu=1, labels=labels, spec={"schedulerName": "volcano"}))
    assert not webhook(pod("plain", labels=labels, spec={"schedulerName": "default-scheduler"}))
    assert webhook(pod("launcher", labels=labels, spec={"schedulerName": "kai-scheduler"}))
    assert len(webhook(pod("many", gpu=1, labels={f"volcano.sh/x{at}": "" for at in range(99)}))) == 16


@pytest.mark.parametrize(
    ("key", "where"),
    [
        ("gpu-fraction", "a pod or its template"),
        ("nvidia.com/use-gputype", "a pod or its template"),
        ("kai.scheduler/batch-min-member", "a Job"),
    ],
)
def test_a_known_key_where_it_has_no_effect(key, where):
    deployment = with_meta(workload("Deployment", "web", pod("", gpu=1)), annotations={key: "1"})
    [warning] = plan(deployment).warnings
    assert warning.startswith(f"test: Deployment web: the annotation {key} is not applied on this Deployment")
    assert where in warning
    assert webhook(deployment) == [warning.removeprefix("test: Deployment web: ")]


@pytest.mark.parametrize(
    ("scheduler", "gpu", "count"),
    [("default-scheduler", 1, 2), ("default-scheduler", 0, 0), ("kai-scheduler", 0, 2), ("volcano", 1, 0)],
)
def test_the_webhook_warns_of_a_workload_whose_pods_aliquot_would_place(scheduler, gpu, count):
    template = pod("", gpu=gpu, annotations={"volcano.sh/preemptable": "true"}, spec={"schedulerName": scheduler})
    job = with_meta(workload("Job", "j", template), labels={"kueue.x-k8s.io/max-exec-time-seconds": "q"})
    assert len(webhook(job)) == count
    assert webhook(job | {"spec": {"template": 7}}) == []


def test_a_copy_of_an_applied_key_is_left_alone():
    asking = {"gpu-fraction": "0.5"}
    repeated = with_meta(workload("Deployment", "web", pod("", annotations=asking)), annotations=asking)
    made = with_meta(workload("ReplicaSet", "web-1", pod("")), annotations=asking)
    assert plan(repeated, owned_by(made, "Deployment", "web")).warnings == []


def test_a_template_is_judged_once_with_pods_or_without():
    for replicas, named in ((0, "Deployment web"), (2, "Pod web-0 and 1 more")):
        built = workload(
            "Deployment", "web", pod("", annotations={"volcano.sh/preemptable": "true"}), replicas=replicas
        )
        assert plan(built).warnings == [f"test: {named}: Aliquot does not apply the annotation volcano.sh/preemptable"]


def test_what_a_cron_jobs_job_applies_is_left_alone():
    template = pod("", gpu=1, annotations={"kai.scheduler/topology-required-placement": "rack"})
    job = with_meta(workload("Job", "", template), annotations={"kai.scheduler/batch-min-member": "1"})
    cron = workload("Job", "nightly", template) | {"kind": "CronJob", "spec": {"jobTemplate": job}}
    assert webhook(cron) == plan(cron).warnings == []


def test_a_key_on_any_other_object():
    time = {"kueue.x-k8s.io/max-exec-time-seconds": "q"}
    inner = {
        "metadata": {"annotations": {"volcano.sh/preemptable": "true"}},
        "spec": workload("Job", "", pod(""))["spec"],
    }
    job_set = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "s"}}
    for built, key in (
        (with_meta(workload("Job", "j", pod("", gpu=1)), labels=time), "kueue.x-k8s.io/max-exec-time-seconds"),
        (with_meta(workload("Rollout", "r", pod("", gpu=1)), labels=time), "kueue.x-k8s.io/max-exec-time-seconds"),
        (job_set | {"spec": {"replicatedJobs": [{"name": "w", "template": inner}]}}, "volcano.sh/preemptable"),
        (bare_node("a", labels={"kai.scheduler/node-pool": "x"}), "kai.scheduler/node-pool"),
        ({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "n", "labels": time}}, "max-exec"),
    ):
        assert any(key in warning and built["kind"] in warning for warning in plan(built).warnings), built["kind"]


@pytest.mark.parametrize(
    ("place", "name"), [("labels", "preemptibility"), ("labels", "task-priority"), ("annotations", "preemption-delay")]
)
def test_a_value_that_is_ignored(place, name):
    [warning] = webhook(pod("p", gpu=1, **{place: {f"kai.scheduler/{name}": "soon"}}))
    assert re.fullmatch(f"kai.scheduler/{name} must be .*, not 'soon', so it is not applied", warning)


def test_a_choice_of_model_does_not_reach_a_claim():
    claims = {"resourceClaims": [{"name": "card", "resourceClaimName": "c"}]}
    [warning] = webhook(pod("p", annotations={"nvidia.com/use-gputype": "A100"}, spec=claims))
    assert "nvidia.com/use-gputype is not applied to a claim" in warning


def test_another_vendors_card_in_a_queue():
    queue = {
        "apiVersion": "aliquot.io/v1alpha1",
        "kind": "Queue",
        "metadata": {"name": "q"},
        "spec": {"gpu": {"limit": 1}},
    }
    amd = bare_node("a", room={"hygon.com/dcu": 8, "rdma/hca": 8})
    pods = [pod(name, labels={"aliquot.io/queue": "q"}, **{"hygon.com/dcu": 1, "rdma/hca": 1}) for name in "pq"]
    [warning] = webhook(pods[0])
    assert "the queue q does not count hygon.com/dcu" in warning
    assert plan(amd, queue, pods).warnings == [f"test: Pod p and 1 more: {warning}"]
    assert plan(amd, pod("free", **{"hygon.com/dcu": 1})).warnings == []


def test_a_snapshot_keeps_what_draws_a_warning():
    built = pod("p", gpu=1, annotations={"kueue.x-k8s.io/podset-slice-size": "2"})
    items = json.loads(b"".join(write_snapshot([Document("test", "v1", "Pod", built)], NOW)))["items"]
    assert plan(items).warnings == plan(built).warnings != []


def test_each_scheduling_key_that_is_read_is_declared():
    modules = Path(manifests.__file__).parent.rglob("*.py")
    sources = (path for path in modules if path.parent.name not in ("metrics", "imports"))
    names = {name for path in sources for name in re.findall(r'"([\w.-]+/[\w.-]*\w)"', path.read_text())}
    declared = {key for _, key in APPLIED_SOMEWHERE} | {key for each in DIALECTS for key in each.labels}
    undeclared = set(filter(is_scheduling_key, names)) - declared - set(OPT_OUT_LABELS)
    # The pool names a queue, and chooses no node. The others are resources, or are removed from a new pod.
    assert undeclared == {"kai.scheduler/node-pool"}


def test_an_annotation_that_a_controller_copies_is_not_applied_on_the_template():
    for build, exclusive in ((job_set, EXCLUSIVE_JOBS), (leader_worker_set, EXCLUSIVE_GROUPS)):
        misplaced = job_set(1, on_pods=exclusive) if build is job_set else leader_worker_set(1, exclusive)
        [warning] = plan(misplaced).warnings
        assert "exclusive-topology is not applied on a pod template" in warning
        assert webhook(misplaced) == [warning.split(": ", 2)[2]]
        assert plan(with_meta(misplaced, annotations=exclusive)).warnings == []


def test_a_gpu_annotation_that_kserve_passes_on_is_applied():
    service = namespaced("serving.kserve.io/v1beta1", "InferenceService", "i", predictor={"containers": [{}]})
    result = plan(node("a", 16000), with_meta(service, annotations={"gpu-fraction": "0.5"}))
    assert (result.grants("i-predictor-0", "kserve-container")[0][1], result.warnings) == (8000, [])


def test_a_spec_scheduling_that_is_not_read_is_named():
    built = job_set(1)
    built["spec"]["scheduling"] = {"schedulingConstraints": {"topology": [{"key": "rack"}]}}
    assert plan(built).warnings == ["test: the spec.scheduling of this JobSet is not applied"]
    assert plan(built | {"status": {"restarts": 0}}).warnings == []


def test_a_device_classs_own_name_for_a_gpu_is_counted_by_the_queue():
    resource = "example.com/gpu"
    built = pod("p", labels={"aliquot.io/queue": "team"}, **{resource: 1})
    cluster = [dra_node("a", 1), gpu_class(extendedResourceName=resource), queue("team", 1), built]
    assert plan(*cluster).warnings == []
    assert "does not count example.com/gpu" in plan(*cluster, bare_node("b", room={resource: 1})).warnings[0]
    assert "does not count example.com/gpu" in webhook(built)[0]
    assert webhook(built, Rules(RULES.names, "", extended=frozenset({resource}))) == []


@pytest.mark.parametrize(
    ("owner", "annotations", "warns"),
    [(("PyTorchJob", "o", "kubeflow.org/v1"), {}, True), (("Job", "o"), IN_A_RACK, True), (("Job", "o"), {}, False)],
)
def test_a_waiting_pod_whose_gang_or_topology_is_with_a_missing_owner_is_named(owner, annotations, warns):
    expected = f"test: Pod p: its {owner[0]} is not in the input, so it is planned with no gang and no topology"
    assert plan(owned_by(pod("p", gpu=1, annotations=annotations), *owner)).warnings == [expected] * warns
