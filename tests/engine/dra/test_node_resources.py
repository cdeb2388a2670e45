"""What devices take of their node's own CPU and memory."""

import pytest

from tests.support.builders.claims import (
    GPU,
    allocated,
    claim,
    claiming,
    device,
    device_class,
    exactly,
    gpu,
    gpu_class,
    resource_slice,
    started,
)
from tests.support.builders.objects import bare_node, pod
from tests.support.builders.teams import queue
from tests.support.planning import plan


def taking(name, capacity=None, fields=None, **resources):
    return device(name, capacity, {"nodeAllocatableResources": resources} | (fields or {}))


def overhead(**amounts):
    return {"overhead": amounts}


def cluster(*devices):
    return [
        device_class(GPU),
        bare_node("d", room={"cpu": "16", "memory": "64Gi"}),
        resource_slice("d", *devices),
        queue("q"),
    ]


def user(name, *, of=None, containers=1, spec=None, terms=None, **requests):
    """A pod whose containers all use one claim. The first has the requests."""
    entry = {"claims": [{"name": of or name}]}
    built = [
        {"name": f"c{at}", "resources": entry | ({} if at else {"requests": requests})} for at in range(containers)
    ]
    return claiming(name, of or name, spec={"containers": built} | (spec or {}), **terms or {})


def plain(name, **requests):
    return pod(name, {"name": "main", "resources": {"requests": requests}})


def test_overhead_counts_with_the_pods_own_request():
    objects = [*cluster(taking("d0", memory=overhead(perPod="32Gi"))), claim("p")]
    assert list(plan(objects, user("p", memory="32Gi")).placed) == ["p"]
    why = plan(objects, user("p", memory="40Gi")).why("p")
    assert why == "Memory: needs 72 GiB of memory, 32 GiB of that for its devices; the most free is 64 GiB, on d"


def test_a_device_with_less_overhead_is_taken_where_another_does_not_fit():
    objects = cluster(taking("d0", memory=overhead(perPod="32Gi")), taking("d1", memory=overhead(perPod="8Gi")))
    assert plan(objects, claim("p"), user("p", memory="40Gi")).devices("p") == ["card:d1"]


@pytest.mark.parametrize(
    ("taken", "cpu"),
    [
        (taking("d0", cpu=overhead(perPod="1", perContainer="2500m")), 6),
        (taking("d0", cpu={"mapping": {"deviceMultiplier": "8"}} | overhead(perPod="1")), 9),
        (
            taking(
                "d0",
                {"cores": "8"},
                {"allowMultipleAllocations": True},
                cpu={"mapping": {"capacityKey": f"{GPU}/cores", "capacityMultiplier": "2"}},
            ),
            6,
        ),
        (device("d0", None, {"nodeAllocatableResourceMappings": {"cpu": {"allocationMultiplier": "4"}}}), 4),
        (device("d0", None, {"nodeAllocatableResourceMappings": {"cpu": {}}}), 1),
    ],
)
def test_what_a_device_takes_is_gone_for_later_pods(taken, cpu):
    request = exactly(capacity={"requests": {"cores": "3"}}) if taken["capacity"] else exactly()
    first = [claim("a", card=request), user("a", containers=2, terms={"priority": 5})]
    result = plan(cluster(taken), first, plain("b", cpu=f"{16 - cpu}001m"), plain("c", cpu=str(16 - cpu)))
    assert (list(result.placed), result.pending["b"]["reason"]) == (["a", "c"], "Cpu")


def test_each_pod_of_a_shared_claim_has_its_overhead():
    objects = [*cluster(taking("d0", memory=overhead(perPod="30Gi"))), claim("shared")]
    result = plan(objects, *(user(name, of="shared") for name in "abc"))
    assert (list(result.placed), result.pending["c"]["reason"]) == (["a", "b"], "Memory")


def test_a_claim_that_stands_for_cpu_is_not_shared():
    objects = [*cluster(taking("d0", cpu={"mapping": {"deviceMultiplier": "2"}})), claim("shared")]
    result = plan(objects, user("a", of="shared"), user("b", of="shared"))
    assert "stands for cpu of a node, so it cannot be shared" in result.why("b")


@pytest.mark.parametrize("is_allocated", [False, True])
def test_a_pod_level_request_must_include_it(is_allocated):
    own = allocated(claim("p"), "d", "d0") if is_allocated else claim("p")
    objects = [*cluster(taking("d0", memory=overhead(perPod="32Gi"))), own]

    def result(total):
        return plan(
            objects,
            user("p", memory="8Gi", spec={"resources": {"requests": {"memory": total}}}),
            plain("z", memory="24Gi"),
        )

    assert list(result("40Gi").placed) == ["p", "z"]
    assert "spec.resources" in result("39Gi").why("p")


RECORDS = [
    {
        "extraNodeAllocatableResources": [
            {"containerName": "", "requests": {"cpu": "13"}},
            {"containerName": "main", "requests": {"cpu": "1"}},
        ]
    },
    {"nodeAllocatableResourceClaimStatuses": [{"resourceClaimName": "x", "resources": {"cpu": "13"}}]},
    {
        "nodeAllocatableResourceClaimStatuses": [
            {
                "containers": ["main", "side"],
                "mapping": [{"name": "cpu", "quantity": "8"}],
                "overhead": [{"name": "cpu", "perPod": "1", "perContainer": "2"}],
            }
        ]
    },
]


@pytest.mark.parametrize("record", RECORDS)
def test_a_running_pod_holds_what_its_status_records(record):
    old = started(pod("old", {"name": "main", "resources": {"requests": {"cpu": "1"}}}, on="d"))
    old["status"] |= record
    result = plan(cluster(), old, plain("a", cpu="2001m"), plain("b", cpu="2"))
    assert (list(result.placed), result.pending["a"]["reason"]) == (["b"], "Cpu")


def test_what_the_kubelet_reports_is_not_counted_twice():
    old = started(pod("old", {"name": "main", "resources": {"requests": {"cpu": "1"}}}, on="d"))
    reported = [{"name": "main", "resources": {"requests": {"cpu": "2"}}}]
    old["status"] |= RECORDS[0] | {"containerStatuses": reported}
    assert list(plan(cluster(), old, plain("b", cpu="2")).placed) == ["b"]


def test_a_pod_is_preempted_for_the_memory_that_a_device_takes():
    objects = cluster(taking("d0"), taking("d1", memory=overhead(perPod="32Gi")))
    old = started(user("old", memory="1Gi", terms={"on": "d", "queue": "q", "priority": 1}))
    old["status"]["extraNodeAllocatableResources"] = [{"containerName": "", "requests": {"memory": "40Gi"}}]
    objects[2]["spec"]["devices"][1]["attributes"] = {"wanted": {"bool": True}}
    new = [
        claim("p", card=exactly(f"has(device.attributes['{GPU}'].wanted)")),
        user("p", terms={"queue": "q", "priority": 50}),
    ]
    result = plan(objects, allocated(claim("old"), "d", "d0", to=["old"]), old, new)
    assert (result.devices("p"), result.placed["p"]["after"]) == (["card:d1"], ["default/old"])


def test_it_counts_for_a_card_that_is_asked_for_by_its_extended_resource():
    cards = [gpu("d", at, fields={"nodeAllocatableResources": {"memory": overhead(perPod="40Gi")}}) for at in range(2)]
    result = plan(
        cluster(*cards)[1:], gpu_class(extendedResourceName="nvidia.com/gpu"), pod("a", gpu=1), pod("b", gpu=1)
    )
    assert (list(result.placed), result.pending["b"]["reason"]) == (["a"], "Memory")


def test_a_node_that_declares_other_features_cannot_take_it():
    objects = cluster(taking("d0", memory=overhead(perPod="1Gi")))
    objects[1]["status"]["declaredFeatures"] = ["Other"]
    assert "needs the feature DRANodeAllocatableResources" in plan(objects, claim("p"), user("p")).why("p")
