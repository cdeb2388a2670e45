"""Waiting pods bring the nodes that they need, and no more."""

from collections import Counter

from tests.support.builders.objects import node, pod, with_meta, workload
from tests.support.builders.teams import asking, pod_group, queue
from tests.support.placeholders import placeholders, reason_of
from tests.support.programs.cloud import INSTANCE_TYPE, InstanceType, deployment

EIGHT = InstanceType("a100-8", 8)
T4 = InstanceType("t4-1", 1, "Tesla-T4", 15000)
QUARTER = {"annotations": {"gpu-fraction": "0.25"}}


class Growth:
    """Remembers every node, so that one which comes in vain and is removed still counts."""

    def __init__(self, cloud):
        self.cloud = cloud
        self.types = {}

    def came(self):
        self.types |= {name: each["metadata"]["labels"][INSTANCE_TYPE] for name, each in self.cloud.nodes().items()}
        return dict(Counter(self.types.values()))

    def expect(self, running, nodes):
        """Wait for so many pods to run, and see that exactly these nodes have come by then, and none after."""
        self.cloud.until(lambda: self.came() is not None and len(self.cloud.running()) == running)
        assert self.came() == nodes
        self.cloud.until(lambda: not placeholders(self.cloud), 20)
        self.cloud.throughout(lambda: self.came() == nodes and not placeholders(self.cloud), 6)
        self.cloud.age_nodes()


def started(autoscaler, cloud, *types, flags=()):
    autoscaler.prepare(cloud, *types)
    autoscaler.start(cloud)
    cloud.start_scheduler(*flags)
    return Growth(cloud)


def gang(name, size, **rest):
    template = pod("", spec={"restartPolicy": "Never"}, annotations={"pod-group-name": name}, **rest)
    del template["metadata"]["name"]
    job = with_meta(workload("Job", name, template, parallelism=size), namespace="default")
    return pod_group(name, size), job


def test_each_way_of_asking_brings_its_nodes_from_zero_and_beside_full_ones(autoscaler, cloud):
    cloud.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
    growth = started(autoscaler, cloud, EIGHT)
    cloud.create(deployment("fractions", 20, cpu=2, **QUARTER))
    growth.expect(20, {"a100-8": 1})
    cloud.create(deployment("whole", 13, gpu=1, cpu=2))  # 3 fit
    growth.expect(33, {"a100-8": 3})
    cloud.create(deployment("slices", 20, mem=40000, gpu=1, cpu=3))  # 12 fit
    growth.expect(53, {"a100-8": 4})
    cloud.create(*gang("train", 3, gpu=8, cpu=40))
    growth.expect(56, {"a100-8": 7})


def test_a_large_slice_brings_a_large_card_from_zero_and_beside_small_ones(autoscaler, cloud):
    growth = started(autoscaler, cloud, T4, EIGHT)
    cloud.create(deployment("large", 8, gpu=1, mem=80000))
    growth.expect(8, {"a100-8": 1})
    cloud.create(deployment("small", 1, gpu=1, spec={"nodeSelector": {INSTANCE_TYPE: "t4-1"}}))
    growth.expect(9, {"a100-8": 1, "t4-1": 1})
    cloud.scale("large", 10)
    growth.expect(11, {"a100-8": 2, "t4-1": 1})


def test_a_gang_brings_all_its_nodes_from_zero_and_pods_over_their_limit_bring_none(autoscaler, cloud):
    cloud.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
    cloud.create(queue("team", 0, limit=8), queue("closed", 0, limit=1))
    growth = started(autoscaler, cloud, EIGHT)
    cloud.create(*(asking(f"over-{at}", "closed", gpu=2) for at in range(3)), *gang("train", 2, gpu=8))
    growth.expect(2, {"a100-8": 2})
    cloud.create(deployment("half", 40, gpu=1, mem=40500, labels={"aliquot.io/queue": "team"}))
    growth.expect(18, {"a100-8": 3})
    waiting = [each for name, each in cloud.pods().items() if name not in cloud.running()]
    cloud.until(lambda: {reason_of(cloud.pod(each["metadata"]["name"])) for each in waiting} == {"QueueLimit"}, 20)


def test_a_full_node_of_a_type_that_cannot_be_added_does_not_stop_another_pool(autoscaler, cloud):
    growth = started(autoscaler, cloud, T4)
    cloud.create(node("own", 16000, 16000, labels={INSTANCE_TYPE: "own"}), deployment("web", 4, gpu=1))
    growth.expect(4, {"own": 1, "t4-1": 2})
