import pytest

from tests.support.builders.objects import owned_by, with_meta
from tests.support.builders.teams import asking, namespaced, node_with, queue
from tests.support.builders.workloads import TEAM, gpus, pods_of, template
from tests.support.planning import plan

FORMAT = {"modelFormat": {"name": "huggingface"}}


def service(**predictor):
    return namespaced("serving.kserve.io/v1beta1", "InferenceService", "chat", predictor=predictor)


def runtime(name, count, priority=1, kind="ClusterServingRuntime", auto=True, **spec):
    formats = [{"name": "huggingface", "autoSelect": auto, "priority": priority}]
    pod = template(count, "kserve-container")["spec"]
    return namespaced("serving.kserve.io/v1alpha1", kind, name, supportedModelFormats=formats, **pod, **spec)


def cards(*objects):
    pods = sorted(pods_of(*objects).items())
    return [sum(int(c.resources.limits.get("nvidia.com/gpu", 0)) for c in pod.spec.containers) for _, pod in pods]


@pytest.mark.parametrize(
    "form",
    [
        {"model": FORMAT | {"resources": gpus(1)}},
        {"huggingface": {"resources": gpus(1)}},
        {"containers": [{"resources": gpus(1)}]},
    ],
)
def test_each_replica_is_placed_on_its_own(form):
    result = plan(node_with(2), service(minReplicas=3, **form), runtime("hf", 4))
    assert (list(result.placed), list(result.pending)) == (
        ["chat-predictor-0", "chat-predictor-1"],
        ["chat-predictor-2"],
    )


def test_the_runtime_is_the_named_one_or_the_best():
    runtimes = [
        runtime("low", 1),
        runtime("high", 2, 5),
        runtime("manual", 3, 9, auto=False),
        runtime("off", 4, 9, disabled=True),
    ]
    assert cards(service(model=FORMAT), runtimes) == [2]
    assert cards(service(model=FORMAT | {"runtime": "manual"}), runtimes) == [3]
    assert cards(service(model=FORMAT), runtimes, runtime("own", 5, kind="ServingRuntime")) == [5]
    assert "its serving runtime, gone, is not in the input" in plan(service(model={"runtime": "gone"})).warnings[0]


@pytest.mark.parametrize(
    ("head", "worker", "annotations", "expected"),
    [
        (0, 0, {}, [1] * 8),
        (0, 3, {}, [2, 3, 3]),
        (8, 2, {}, [8]),
        (6, 0, {}, [6, 1, 1]),
        (1, 1, {"multinode/executor-backend": "mp"}, [4, 4]),
    ],
)
def test_a_multi_node_predictor_spreads_its_gpus(head, worker, annotations, expected):
    several = runtime("multi", head, workerSpec=template(worker, "worker-container")["spec"], annotations=annotations)
    sizes = {"pipelineParallelSize": 2, "tensorParallelSize": 4}
    assert cards(service(model=FORMAT, workerSpec=sizes), several, runtime("single", 1, 9)) == expected


def test_its_queue_label_reaches_its_pods_across_knative():
    labelled = with_meta(service(model=FORMAT), labels=TEAM)
    pod = owned_by(asking("p", labels={"serving.kserve.io/inferenceservice": "chat"}), "ReplicaSet", "chat-00001-5d8f")
    result = plan(node_with(1), queue("team", 0, limit=0), labelled, pod)
    assert {name: each["reason"] for name, each in result.pending.items()} == {"p": "QueueLimit"}


def test_an_llm_service_has_gangs_where_it_has_workers():
    api, pod = "serving.kserve.io/v1alpha1", template()["spec"]
    config = namespaced(api, "LLMInferenceServiceConfig", "wide", worker=pod, parallelism={"data": 6, "dataLocal": 2})
    spec = {"baseRefs": [{"name": "wide"}], "replicas": 2, "template": pod, "prefill": {"template": pod}}
    result = plan(
        node_with(5), namespaced(api, "LLMInferenceService", "llm", **spec), with_meta(config, namespace="kserve")
    )
    assert len(result.placed) == 4
    assert "llm-kserve-prefill-0" in result.placed
    assert [each["reason"] for each in result.pending.values()] == ["GangDoesNotFit"] * 3
