import re
from pathlib import Path

import pytest

from aliquot import manifests
from aliquot.manifests.offline.lint import ANNOTATION, LABEL, NAMES, RESOURCE, advise
from tests.support.builders.objects import node, pod, workload
from tests.support.planning import plan

MISSPELT = {
    RESOURCE: {
        "nvidia.com/gpu": "nvidia.com/gpus nvidia.com/GPU nvidia.com/gup nvida.com/gpu nvidia/gpu nvidia.io/gpu gpu "
        "nvidia.com.gpu nivdia.com/gpu",
        "nvidia.com/gpumem": "nvidia.com/gpu-mem nvidia.com/gpumemory nvidia.com/gpu.memory nvidia.com/gpumen "
        "hami.io/gpumem gpumem gpu-memory nvidia.com/vgpu-memory",
        "nvidia.com/gpucores": "nvidia.com/gpucore nvidia.com/gpu_cores nvidia.com/gpucroes",
        "nvidia.com/gpumem-percentage": "nvidia.com/gpumem-percent nvidia.com/gpumem-precentage",
        "nvidia.com/mig-1g.10gb": "nvidia.com/mig-1g-10gb nvidia.com/mig-1g.10GB nvidia.com/mig1g.10g",
        "nvidia.com/remote-gpu": "nvidia.com/remotegpu",
        "aliquot.io/slot": "aliquot.io/slots aliqout.io/slot",
    },
    ANNOTATION: {
        "gpu-fraction": "gpu_fraction gpuFraction gpu-fractions gpu-fracton kai.scheduler/gpu-fraction",
        "gpu-memory": "gpu-mem gpu-memroy",
        "nvidia.com/use-gputype": "nvidia.com/use-gpu-type hami.io/use-gputype use-gputype nvidia.com/use-gputypes",
        "nvidia.com/nouse-gputype": "nvidia.com/no-use-gputype",
        "nvidia.com/use-gpuuuid": "nvidia.com/use-gpuuid",
        "hami.io/gpu-scheduler-policy": "hami.io/gpu-schedular-policy nvidia.com/gpu-scheduler-policy",
    },
    LABEL: {
        "kai.scheduler/queue": "kai.scheduler/queu kai-scheduler/queue kai.scheduler.io/queue",
        "aliquot.io/queue": "aliquot.io/qeue aliquot/queue",
        "nvidia.com/gpu.product": "nvidia.com/gpu.prodcut nvidia.com/gpu-product",
    },
}
REAL = {
    RESOURCE: "cpu memory ephemeral-storage hugepages-2Mi amd.com/gpu google.com/tpu aliyun.com/gpu-mem rdma/hca "
    "volcano.sh/vgpu-memory gpu.intel.com/i915 nvidia.com/gpu.shared nvidia.com/pgpu nvidia.com/hostdev "
    "nvidia.com/GA102GL_A10 nvidia.com/mig-1g.10gb nvidia.com/mig-1g.10gb.me nvidia.com/mig-1g.5gb.shared",
    ANNOTATION: "hami.io/vgpu-node hami.io/vgpu-time hami.io/vgpu-devices-to-allocate hami.io/dcu-devices-allocated "
    "hami.io/node-dcu-register hami.io/use-xpu-uuid hami.io/no-use-xpu-uuid hygon.com/use-gpuuuid topology cards "
    "kai.scheduler/segment-topology-required-placement kai.scheduler/last-start-timestamp aliquot.io/nomination",
    LABEL: "gpu gpu-memory gpu-count queue runai/queue kueue.x-k8s.io/queue-name nvidia.com/gpu nvidia.com/gpu.mode "
    "nvidia.com/gpu.present nvidia.com/gpu.family nvidia.com/gpu.machine nvidia.com/gpu.clique run.ai/gpu.memory "
    "nvidia.com/mig-1g.5gb.count nvidia.com/vgpu.present amd.com/gpu.product-name",
}


@pytest.mark.parametrize(("place", "meant"), [(place, meant) for place in MISSPELT for meant in MISSPELT[place]])
def test_the_right_spelling_is_given(place, meant):
    names = MISSPELT[place][meant].split()
    assert {name: (advise(place, name) or "").rpartition(" ")[2] for name in names} == dict.fromkeys(names, f"{meant}?")


@pytest.mark.parametrize("place", REAL)
def test_a_real_name_is_left_alone(place):
    assert [advice for name in (*REAL[place].split(), *NAMES[place]) if (advice := advise(place, name))] == []


def test_no_name_that_is_read_is_taken_for_a_typo():
    sources = "".join(path.read_text() for path in Path(manifests.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'"((?:nvidia\.com|hami\.io|kai\.scheduler|aliquot\.io)/[\w.-]*\w)"', sources))
    assert len(names) > 30
    assert [name for name in names if all(advise(place, name) for place in NAMES)] == []


def test_one_warning_for_a_name_and_the_plan_goes_on():
    result = plan(
        node("a", 16000), workload("Deployment", "web", pod("", gpu=1, annotations={"gpu_memory": "1"}), replicas=3)
    )
    assert result.warnings == [
        "test: Pod web-0 and 2 more: the annotation 'gpu_memory' is not known; did you mean gpu-memory?"
    ]
    assert list(result.placed) == ["web-0"]


def test_a_name_in_the_wrong_place():
    namespace = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": "n", "annotations": {"aliquot.io/queue": "q"}},
    }
    misplaced = pod("p", annotations={"aliquot.io/queue": "q"}, labels={"gpu-fraction": "0.5"})
    assert plan(namespace, misplaced).warnings == [
        "test: Pod p: aliquot.io/queue has no effect as an annotation; it is a label",
        "test: Pod p: gpu-fraction has no effect as a label; it is an annotation",
    ]


def test_a_resource_that_a_node_offers_is_real():
    asking = pod("p", **{"nvidia.com/gpus": 1})
    assert "did you mean nvidia.com/gpu?" in plan(node("a"), asking).warnings[0]
    assert plan(node("a", room={"nvidia.com/gpus": 1}), asking).warnings == []


def test_a_field_that_a_queue_does_not_have_is_named():
    def named(spec):
        built = {"apiVersion": "aliquot.io/v1alpha1", "kind": "Queue", "metadata": {"name": "q"}, "spec": spec}
        return re.findall("has no field '(.*?)'", " ".join(plan(built).warnings))

    right = {"priority": 1, "cpu": {"quota": 1, "weight": 2}, "models": {"H100": {"quota": 2}}, "minRuntime": "1m"}
    wrong = {"parentQueue": "top", "gpu": {"qouta": 2, "overQuotaWeight": 1}, "models": {"H100": {"share": 1}}}
    assert named(right) == named(None) == []
    assert named(wrong) == ["spec.parentQueue", "spec.gpu.qouta", "spec.gpu.overQuotaWeight", "spec.models.H100.share"]
