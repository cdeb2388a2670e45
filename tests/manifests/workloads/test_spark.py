import pytest

from tests.support.builders.objects import with_meta
from tests.support.builders.teams import namespaced, node_with, queue
from tests.support.builders.workloads import TEAM, pods_of
from tests.support.planning import plan

API = "sparkoperator.k8s.io/v1beta2"
GPU = {"gpu": {"name": "nvidia.com/gpu", "quantity": 1}}
CONF = {"spark.executor.resource.gpu.amount": "1", "spark.executor.resource.gpu.vendor": "nvidia.com"}


def application(**spec):
    return namespaced(API, "SparkApplication", "pi", **spec)


@pytest.mark.parametrize(
    "spec",
    [
        {"executor": GPU | {"instances": 3}},
        {"sparkConf": CONF | {"spark.executor.instances": "3"}},
        {"executor": GPU, "dynamicAllocation": {"enabled": True, "minExecutors": 1, "initialExecutors": 3}},
    ],
)
def test_the_executors_that_fit_start_beside_the_driver(spec):
    result = plan(node_with(2), application(**spec))
    assert (sorted(result.placed), list(result.pending)) == (["pi-driver-0", "pi-exec-1", "pi-exec-2"], ["pi-exec-3"])


@pytest.mark.parametrize(
    ("spec", "mib"),
    [
        ({}, 1024 + 384),
        ({"executor": {"memory": "10g"}}, 11264),
        (
            {"executor": {"memory": "10g"}, "type": "Python", "sparkConf": {"spark.executor.pyspark.memory": "100"}},
            14436,
        ),
        ({"executor": {"memory": "512m", "memoryOverhead": "1g"}}, 1536),
    ],
)
def test_a_pod_requests_its_heap_and_overhead(spec, mib):
    (main,) = pods_of(application(**spec))["pi-exec-1"].spec.containers
    assert main.resources.requests == {"cpu": 1, "memory": mib << 20}


def test_a_size_that_spark_would_refuse_is_named():
    assert "executor.memory must be a size such as" in plan(application(executor={"memory": "8Gi"})).warnings[0]


def test_a_scheduled_application_is_planned_for_one_run_in_its_queue():
    scheduled = with_meta(namespaced(API, "ScheduledSparkApplication", "pi", template={"executor": GPU}), labels=TEAM)
    assert "QueueLimit" in plan(node_with(1), queue("team", 0, limit=0), scheduled).why("pi-exec-1")
