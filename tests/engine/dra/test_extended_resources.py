"""Extended resources that a DeviceClass serves, under any name."""

import pytest

from tests.support.builders.claims import (
    GPU,
    NIC,
    allocated,
    claim,
    device,
    device_class,
    dra_node,
    gpu,
    gpu_class,
    mig,
    resource_slice,
    started,
)
from tests.support.builders.objects import bare_node, container, node, pod
from tests.support.builders.teams import queue
from tests.support.planning import plan

NAME = "example.com/nic"
IMPLICIT = f"deviceclass.resource.kubernetes.io/{GPU}"
NICS = device_class(NIC, extendedResourceName=NAME)
IN_QUEUE = {"aliquot.io/queue": "q"}


def asks(name, amounts, **fields):
    return {"name": name, "resources": {"limits": amounts}} | fields


def needing(name, amounts, **rest):
    return pod(name, asks("main", amounts), **rest)


def nics(on, count, **spec):
    return resource_slice(on, *(device(f"nic-{at}") for at in range(count)), driver=NIC, **spec)


def test_a_card_comes_from_the_node_and_a_nic_through_a_claim():
    both = {"nvidia.com/gpu": 1, NAME: 1}
    result = plan(NICS, node("n", 16000, 16000), nics("n", 1), needing("a", both), needing("b", both))
    assert (result.cards("a"), result.devices("a")) == (["n-0"], ["container-0-request-1:nic-0"])
    assert result.why("b").startswith(f"DeviceBusy: its {NAME} needs 1 device of the class {NIC}")
    assert result.warnings == []


def test_a_node_that_advertises_the_resource_needs_no_claim_and_is_counted():
    cluster = [NICS, bare_node("plugin", room={NAME: 2}), nics("plugin", 5), bare_node("dra"), nics("dra", 1)]
    result = plan(
        cluster, started(needing("old", {NAME: 1}, on="plugin")), *(needing(name, {NAME: 1}) for name in "abc")
    )
    assert {result.node(name): len(result.placed[name]["claims"]) for name in result.placed} == {"plugin": 0, "dra": 1}
    assert (list(result.pending), result.warnings) == (["c"], [])


def test_a_large_count_is_for_a_plugin_alone():
    cluster = [NICS, bare_node("plugin", room={NAME: 1000}), bare_node("dra"), nics("dra", 40)]
    assert plan(cluster, needing("p", {NAME: 500})).node("p") == "plugin"


def test_devices_on_the_network_serve_it_too():
    result = plan(NICS, bare_node("n"), nics(None, 1, pool="fabric", allNodes=True), needing("p", {NAME: 1}))
    assert result.devices("p") == ["container-0-request-1:nic-0"]


def test_cards_and_other_resources_share_the_one_claim():
    cluster = [NICS, gpu_class(extendedResourceName="nvidia.com/gpu"), *dra_node("d", 2), nics("d", 1), queue("q")]
    result = plan(cluster, needing("p", {"nvidia.com/gpu": 1, NAME: 1}, labels=IN_QUEUE))
    assert result.devices("p") == ["container-0-request-0:gpu-0", "container-0-request-1:nic-0"]
    assert (len(result.placed["p"]["claims"]), result.queues["q"]["allocated"]) == (1, 1)


def test_the_implicit_name_is_served_and_held_to_the_queues_limit():
    pods = [needing(name, {IMPLICIT: 1}, labels=IN_QUEUE) for name in "ab"]
    result = plan(gpu_class(), dra_node("d", 2), queue("q", limit=1), pods)
    assert (result.devices("a"), result.queues["q"]["allocated"]) == (["container-0-request-1:gpu-0"], 1)
    assert (result.pending["b"]["reason"], result.warnings) == ("QueueLimit", [])


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_running_pod_holds_its_device_once_and_can_be_preempted(is_recorded):
    old = started(needing("old", {IMPLICIT: 1}, on="d", labels=IN_QUEUE, spec={"priority": 1}))
    made = allocated(claim("made"), "d", "gpu-0", to=["old"])
    made["metadata"]["annotations"] = {"resource.kubernetes.io/extended-resource-claim": "true"}
    if is_recorded:
        mappings = [{"containerName": "main", "resourceName": IMPLICIT, "requestName": "card"}]
        old["status"]["extendedResourceClaimStatus"] = {"resourceClaimName": "made", "requestMappings": mappings}
    cluster = [gpu_class(), *dra_node("d", 1), queue("q"), old, *[made] * is_recorded]
    assert plan(cluster).queues["q"]["allocated"] == 1
    result = plan(cluster, needing("p", {IMPLICIT: 1}, labels=IN_QUEUE, spec={"priority": 50}))
    assert result.placed["p"]["after"] == ["default/old"]


@pytest.mark.parametrize(("first", "devices"), [(2, 3), (3, 4), (1, 3)])
def test_an_init_container_reuses_the_devices_of_later_ones(first, devices):
    init = [asks("side", {NAME: 1}, restartPolicy="Always"), asks("prepare", {NAME: first})]
    result = plan(NICS, bare_node("n"), nics("n", 4), pod("p", asks("main", {NAME: 2}), init=init))
    assert len(result.devices("p")) == devices


def test_the_newest_class_serves_a_name():
    def declaring(name, device_name, created):
        built = device_class(name, f"device.attributes['{NIC}'].id == '{device_name}'", extendedResourceName=NAME)
        built["metadata"]["creationTimestamp"] = created
        return built

    devices = resource_slice("n", device("x", id="x"), device("y", id="y"), driver=NIC)
    classes = [declaring("a", "x", "2026-01-01T00:00:00Z"), declaring("b", "y", "2026-02-01T00:00:00Z")]
    assert plan(classes, bare_node("n"), devices, needing("p", {NAME: 1})).devices("p") == ["container-0-request-1:y"]


@pytest.mark.parametrize("name", ["nvidia.com/gpu", "example.com/gpu-share"])
def test_the_capacity_of_the_class_is_asked_of_each_device(name):
    sized = gpu_class(extendedResourceName=name, extendedResourceRequest={"capacity": {"requests": {"memory": "6Gi"}}})
    cluster = [sized, bare_node("d"), resource_slice("d", gpu("d", 0, fields={"allowMultipleAllocations": True}))]
    result = plan(cluster, queue("q"), *(needing(each, {name: 1}, labels=IN_QUEUE) for each in "abc"))
    taken = [results[0]["consumed_capacity"] for each in result.placed.values() for results in each["claims"].values()]
    assert (taken, result.queues["q"]["allocated"]) == ([{"memory": "6Gi"}] * 2, 0.75)


def test_beside_a_plugin_such_a_class_is_out_of_reach_of_cards_and_says_so():
    request = {"capacity": {"requests": {"memory": "6Gi"}}}
    sized = gpu_class(extendedResourceName="nvidia.com/gpu", extendedResourceRequest=request)
    pinned = pod("b", gpu=1, spec={"nodeSelector": {"kubernetes.io/hostname": "d"}})
    result = plan(sized, dra_node("d", 1), node("n", 16000), pod("a", gpu=1), pinned)
    assert result.cards("a") == ["n-0"]
    assert "nvidia.com/gpu reaches none of its cards" in result.why("b")


def test_a_mig_profile_can_be_served_by_a_class():
    name = "nvidia.com/mig-1g.10gb"
    cluster = [
        gpu_class("mig", extendedResourceName=name),
        bare_node("d"),
        resource_slice("d", mig("d", 0, "1g", "10Gi")),
    ]
    result = plan(cluster, pod("p", container("proxy"), asks("main", {name: 1})))
    assert result.devices("p") == ["container-1-request-1:gpu-0-mig-1g"]


def test_a_class_with_an_unknown_field_holds_only_the_pods_that_need_it():
    odd = device_class(NIC, extendedResourceName=NAME, newer=1)
    result = plan(odd, bare_node("n"), nics("n", 1), needing("p", {NAME: 1}))
    assert all("the field newer" in text for text in (result.why("p"), result.warnings[0]))
    assert plan(odd, bare_node("plugin", room={NAME: 1}), needing("p", {NAME: 1})).node("p") == "plugin"
