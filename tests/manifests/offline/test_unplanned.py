"""The warnings about objects of which `plan` makes no pods."""

import json

import pytest

from tests.support.builders.objects import node, owned_by, pod, with_meta, workload
from tests.support.planning import plan

GPU = {"limits": {"nvidia.com/gpu": "1"}}


def custom(kind="Model", api_version="example.com/v1", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "m"}} | fields


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"replicas": 3, "resources": GPU}, "nvidia.com/gpu"),
        ({"a": [{"b": [[{"resources": {"requests": {"amd.com/gpu": 2}}}]]}]}, "amd.com/gpu"),
        ({"resources": {"limits": {"startup.example/chip": 1}}}, "startup.example/chip"),
        ({"worker": {"google.com/tpu": "4"}}, "google.com/tpu"),
        ({"worker": {"huawei.com/Ascend910": 8}}, "huawei.com/Ascend910"),
        ({"worker": {"nvidia.com/mig-1g.5gb": 1}}, "nvidia.com/mig-1g.5gb"),
        ({"worker": {"gpu": {"name": "habana.ai/gaudi", "quantity": 1}}}, "habana.ai/gaudi"),
        ({"devices": {"gpus": [{"deviceName": "nvidia.com/GA102GL_A10"}]}}, "gpus"),
        ({"resources": {"limits": {"gpu": "1"}}}, "gpu"),
        ({"numGpus": 2}, "numGpus"),
        ({"accelerators": "A100:8"}, "accelerators"),
        ({"conf": {"spark.executor.resource.gpu.amount": "1"}}, "gpu.amount"),
        ({"podAnnotations": {"gpu-fraction": "0.5"}}, "gpu-fraction"),
        ({"claims": [{"resourceClaimTemplateName": "card"}]}, "resourceClaimTemplateName"),
        ({"values": "resources:\n  limits:\n    nvidia.com/gpu: 2\n"}, "nvidia.com/gpu"),
        ({"patch": json.dumps(json.dumps({"resources": GPU}))}, "nvidia.com/gpu"),
        ({"patch": '{"limits": {"startup.example/chip": "{{inputs.count}}"}}'}, "startup.example/chip"),
        ({"args": ["--limits=nvidia.com/gpu=1"]}, "nvidia.com/gpu"),
    ],
)
def test_a_request_anywhere_in_an_object_is_named(spec, named):
    for status in ({}, {"state": "Ready"}):
        [warning] = plan(custom(spec=spec, status=status)).warnings
        assert warning.startswith("test: Model m: asks for ")
        assert named in warning


@pytest.mark.parametrize(
    "fields",
    [
        {"spec": {"resources": {"limits": {"cpu": 1, "hugepages-2Mi": "1Gi", "nvidia.com/gpu": "0"}}}},
        {"spec": {"tolerations": [{"key": "nvidia.com/gpu"}], "nodeSelector": {"nvidia.com/gpu.count": "4"}}},
        {"spec": {"selector": {"containers": "yes", "gpu": "1"}, "example.com/input": 1, "example.com/output": 1}},
        {"data": {"rules": "expr: DCGM_FI_DEV_GPU_UTIL > 90\nnvidia.com/gpu.memory: 16000\nprometheus.io/port: 80"}},
        {"data": {"any": "sharing:\n  timeSlicing:\n    resources:\n    - name: nvidia.com/gpu\n      replicas: 4"}},
        {"data": {"any": json.dumps({"sharing": {"mps": {"resources": [{"name": "nvidia.com/gpu"}]}}})}},
        {"spec": {"values": {"sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu"}]}}}}},
        {"status": {"allocated": GPU}},
        {"kind": "Event", "message": "exceeded quota, requested: nvidia.com/gpu=1"},
        {"data": {"long": "gpu/" * 100_000 + " " * 100_000}},
    ],
)
def test_a_mention_is_no_request(fields):
    assert plan(custom(**fields)).warnings == []


def test_an_object_whose_pods_are_in_the_plan_is_left_alone():
    model, revision = custom(spec={"resources": GPU}), owned_by(custom("Revision"), "Model", "m", "example.com/v1")
    deployment = owned_by(workload("Deployment", "d", pod("", gpu=1)), "Revision", "m", "example.com/v1")
    result = plan(node("a", 16000), model, revision, deployment)
    assert (list(result.placed), result.warnings) == (["d-0"], [])
    assert plan(model, owned_by(pod("p", gpu=1), "Model", "m", "example.com/v1")).warnings == []
    elsewhere = owned_by(pod("p", gpu=1, namespace="other"), "Model", "m", "example.com/v1")
    assert len(plan(model, elsewhere).warnings) == 1


def test_a_helper_pod_does_not_stand_for_those_with_the_accelerators():
    [warning] = plan(custom(spec=GPU), owned_by(pod("launcher"), "Model", "m", "example.com/v1")).warnings
    assert warning == "test: Model m: asks for nvidia.com/gpu, and none of its pods in the input does"


def test_a_namesake_of_another_project_hides_nothing():
    [warning] = plan(custom("Service", "serving.knative.dev/v1", spec=GPU), custom("Service", "v1")).warnings
    assert "Service m: asks for" in warning
    assert len(plan(custom("Job", spec=GPU), workload("Job", "m", pod("", gpu=1))).warnings) == 1


def test_an_owner_stands_for_what_it_has_made():
    record = owned_by(custom("ControllerRevision", data=GPU), "Model", "m", "example.com/v1")
    [warning] = plan(custom(spec=GPU), record).warnings
    assert "Model m" in warning


def test_owners_in_a_circle():
    one, other = custom("One", spec=GPU), custom("Other", spec=GPU)
    circle = owned_by(one, "Other", "m", "example.com/v1"), owned_by(other, "One", "m", "example.com/v1")
    assert plan(*circle, owned_by(pod("p", gpu=1), "One", "m", "example.com/v1")).warnings == []


def test_a_workload_that_asks_in_a_place_that_is_not_read():
    misindented = workload(
        "Deployment", "web", pod("", spec={"resources": GPU | {"limits": {"cpu": 1}}}), resources=GPU
    )
    [warning] = plan(misindented).warnings
    assert warning == "test: Deployment web: names nvidia.com/gpu in a place that is not read; no planned pod has it"


def test_a_manifest_with_no_replica_is_named():
    idle = workload("Deployment", "web", pod("", gpu=1), replicas=0)
    [warning] = plan(idle).warnings
    assert warning == "test: Deployment web: asks for nvidia.com/gpu, and is not planned, as it has no pods now"
    assert plan(idle | {"status": {"observedGeneration": 1}}).warnings == []


def test_pods_that_ask_for_no_accelerator_are_missed_only_in_a_manifest():
    agents = workload("DaemonSet", "agents", pod(""))
    assert plan(agents).warnings == ["test: DaemonSet agents: its pods are not planned"]
    assert plan(agents | {"status": {"numberReady": 1}}).warnings == []


def test_the_settings_of_other_schedulers():
    volcano = custom("HyperNode", "topology.volcano.sh/v1alpha1", spec={"tier": 1})
    kueue = custom("AdmissionCheck", "kueue.x-k8s.io/v1beta1", spec={"controllerName": "a.io/b"})
    assert plan(volcano, with_meta(volcano, name="n"), kueue).warnings == [
        "test: HyperNode m and 1 more: Aliquot does not apply the kind HyperNode of topology.volcano.sh",
        "test: AdmissionCheck m: Aliquot does not apply the kind AdmissionCheck of kueue.x-k8s.io",
    ]
