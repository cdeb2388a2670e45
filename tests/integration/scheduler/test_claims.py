"""Claims on a real API server, with the real claim controller."""

import json
import time

import pytest

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.claims import (
    FINALIZER,
    GPU,
    NIC,
    allocated,
    claim,
    claiming,
    device,
    device_class,
    dra_node,
    exactly,
    gpu,
    gpu_class,
    label_in,
    resource_slice,
    template,
    wanting,
)
from tests.support.builders.objects import bare_node, container, node, pod
from tests.support.builders.teams import pod_group, priority_class, queue
from tests.support.cluster import CLAIMS, PODS, eventually
from tests.support.programs.peer import controllers


@pytest.fixture(scope="module", autouse=True)
def controller(programs, shared_plane, tmp_path_factory):
    with controllers(
        programs, tmp_path_factory.mktemp("controller"), shared_plane.kubeconfig, "resourceclaim-controller"
    ):
        yield


def node_of(cluster, name):
    return eventually(lambda: cluster.pod(name)["spec"].get("nodeName"))


def devices_of(claim):
    return [result["device"] for result in claim["status"].get("allocation", {}).get("devices", {}).get("results", [])]


def consumers(claim):
    return sorted(consumer["name"] for consumer in claim["status"].get("reservedFor", []))


def is_clean(claim):
    return not claim["status"] and not claim["metadata"].get("finalizers")


def allocate(cluster, name, on, device_name):
    """As another scheduler would."""
    built = allocated(claim(name), on, device_name)
    cluster.create(built)
    cluster.request("PATCH", f"{CLAIMS}/{name}/status", {"status": built["status"]})


def test_allocation_sharing_and_release_by_the_controller(cluster, proxy, start_scheduler):
    def opaque(who):
        return {"opaque": {"driver": GPU, "parameters": {"from": who}}}

    tolerant = exactly(tolerations=[{"key": "worn", "operator": "Exists"}])
    cluster.create(gpu_class(config=[opaque("class")]), *dra_node("d", 2), template("one"))
    cluster.create(
        claim("shared", config=[opaque("claim")], card=tolerant), *(claiming(f"s-{at}", "shared") for at in range(3))
    )
    start_scheduler(proxy)
    assert {node_of(cluster, f"s-{at}") for at in range(3)} == {"d"}
    shared = cluster.claims()["shared"]
    assert (shared["metadata"]["finalizers"], consumers(shared)) == ([FINALIZER], ["s-0", "s-1", "s-2"])
    result = {"request": "card", "driver": GPU, "pool": "d", "device": "gpu-0", "tolerations": tolerant["tolerations"]}
    config = [
        {"source": "FromClass", "requests": ["card"]} | opaque("class"),
        {"source": "FromClaim"} | opaque("claim"),
    ]
    on_d = allocated(claim("x"), "d")["status"]["allocation"]["nodeSelector"]
    assert shared["status"]["allocation"] == {"devices": {"results": [result], "config": config}, "nodeSelector": on_d}
    writes = [
        line.partition("?")[0].rpartition("/")[2]
        for line in proxy.requests
        if "resourceclaims/" in line or "binding" in line
    ]
    assert list(dict.fromkeys(writes)) == ["shared", "status", "binding"]

    cluster.create(claiming("own", templates=["one"]))
    assert node_of(cluster, "own") == "d"
    cluster.create(claiming("late", templates=["one"]))
    assert cluster.condition("late", "DeviceBusy")["reason"] == "Unschedulable"
    for name in ("s-0", "s-1"):
        cluster.delete_pod(name)
    eventually(lambda: consumers(cluster.claims()["shared"]) == ["s-2"])
    assert "late" not in cluster.bound()
    cluster.request("PATCH", f"{PODS}/s-2/status", {"status": {"phase": "Succeeded"}})
    assert node_of(cluster, "late") == "d"
    made = cluster.pod("late")["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    assert devices_of(cluster.claims()[made]) == ["gpu-0"]
    eventually(lambda: is_clean(cluster.claims()["shared"]))


def test_reclaim_waits_for_the_claim_to_be_cleared_and_survives_a_restart(cluster, start_scheduler):
    cluster.define(queue_definition())
    cluster.create(
        gpu_class(), *dra_node("d", 2), queue("a", 1), queue("b", 1), *wanting("a-0", "a"), *wanting("a-1", "a")
    )
    scheduler = start_scheduler(cluster)
    eventually(lambda: len(cluster.bound()) == 2)
    cluster.create(*wanting("b-0", "b"))
    (victim,) = eventually(lambda: [n for n, p in cluster.pods().items() if "deletionTimestamp" in p["metadata"]])
    freed = devices_of(cluster.claims()[victim])
    scheduler.child.stop()
    cluster.create(*wanting("a-2", "a"))
    start_scheduler(cluster)
    assert victim in cluster.condition("b-0", "WaitingForRoom")["message"]
    assert is_clean(cluster.claims()["b-0"])
    cluster.delete_pod(victim)
    assert node_of(cluster, "b-0") == "d"
    assert devices_of(cluster.claims()["b-0"]) == freed
    assert not [name for name, each in cluster.pods().items() if "deletionTimestamp" in each["metadata"]]


def test_a_failed_bind_leaves_nothing_behind(cluster, proxy, start_scheduler):
    cluster.create(gpu_class(), *dra_node("d", 1), *wanting("denied"))
    proxy.inject("pods/denied/binding", times=1000, status=403)
    start_scheduler(proxy)
    cluster.condition("denied", "BindFailed")
    cluster.create(*wanting("next"))
    assert node_of(cluster, "next") == "d"
    assert is_clean(cluster.claims()["denied"])


@pytest.mark.parametrize("leader_dies", [False, True])
def test_a_release_that_comes_late_takes_nothing_from_a_bound_pod(cluster, proxy, start_scheduler, leader_dies):
    opaque = {"opaque": {"driver": GPU, "parameters": {"b": 1, "a": 2}}}  # written through protobuf
    cluster.create(gpu_class(), *dra_node("d", 1), claim("p", config=[opaque]), claiming("p"))
    refusal = proxy.inject("pods/p/binding", hold=True, status=403)
    leader = start_scheduler(proxy)
    assert refusal.reached.wait(30)
    late = proxy.inject("resourceclaims/p/status", hold=True)
    refusal.release.set()
    assert late.reached.wait(30)
    if leader_dies:
        cluster.crash(leader)
        start_scheduler(cluster)
    assert node_of(cluster, "p") == "d"
    late.release.set()
    assert (eventually(lambda: late.replies), consumers(cluster.claims()["p"])) == ([409], ["p"])


def test_conflicts_and_lost_replies_are_ridden_out(cluster, proxy, start_scheduler):
    cluster.create(gpu_class(), *dra_node("d", 2), *wanting("edited"), *wanting("lost"))
    held = proxy.inject("resourceclaims/edited/status", hold=True)
    proxy.inject("resourceclaims/lost/status", status=504, forward=True)
    start_scheduler(proxy)
    assert held.reached.wait(60)
    cluster.request("PATCH", f"{CLAIMS}/edited", {"metadata": {"labels": {"edited": "yes"}}})
    held.release.set()
    assert (node_of(cluster, "edited"), node_of(cluster, "lost"), held.replies) == ("d", "d", [409])
    assert {name: (devices_of(each), consumers(each)) for name, each in cluster.claims().items()} == {
        "edited": (["gpu-0"], ["edited"]),
        "lost": (["gpu-1"], ["lost"]),
    }


def test_ours_is_withdrawn_when_another_scheduler_takes_the_same_device(cluster, proxy, start_scheduler):
    cluster.create(gpu_class(), *dra_node("d", 2), *wanting("p"))
    held = proxy.inject("resourceclaims/p/status", hold=True)
    start_scheduler(proxy)
    assert held.reached.wait(60)
    assert b"gpu-0" in held.bodies[0]
    allocate(cluster, "theirs", "d", "gpu-0")
    held.release.set()
    assert node_of(cluster, "p") == "d"
    assert held.replies == [200]
    assert {name: devices_of(each) for name, each in cluster.claims().items()} == {"p": ["gpu-1"], "theirs": ["gpu-0"]}


def test_after_a_crash_a_written_claim_is_used_or_else_cleared(cluster, proxy, start_scheduler):
    cluster.create(gpu_class(), *dra_node("d", 1), *dra_node("e", 1), *wanting("p"), *wanting("q"))
    held = proxy.inject("/binding", times=2, hold=True, status=500)
    scheduler = start_scheduler(proxy, "--lease-seconds", 2)
    eventually(lambda: len(held.bodies) == 2)
    scheduler.process.kill()
    before = cluster.claims()
    cluster.request("PATCH", "/api/v1/nodes/e", {"spec": {"unschedulable": True}})
    start_scheduler(cluster)
    assert node_of(cluster, "p") == "d"
    assert cluster.claims()["p"]["status"] == before["p"]["status"]
    assert consumers(before["q"]) == ["q"]
    eventually(lambda: is_clean(cluster.claims()["q"]))


def test_an_unused_allocation_that_strands_its_pod_is_made_afresh(cluster, start_scheduler):
    cluster.create(gpu_class(), *dra_node("closed", 2, unschedulable=True), *dra_node("open", 1))
    allocate(cluster, "p", "closed", "gpu-0")
    allocate(cluster, "idle", "closed", "gpu-1")
    cluster.create(claiming("p"), *wanting("bad", card=exactly(f"device.attributes['{GPU}'].absent")))
    start_scheduler(cluster)
    assert node_of(cluster, "p") == "open"
    assert devices_of(cluster.claims()["idle"]) == ["gpu-1"]
    assert cluster.condition("bad", 'Key not found in map : "absent"')["reason"] == "DeviceSelector"


def test_shares_of_an_attached_device_and_its_binding_conditions(cluster, start_scheduler):
    gated = {
        "bindingConditions": ["Attached"],
        "bindingFailureConditions": ["Broken"],
        "allowMultipleAllocations": True,
    }
    shelf = resource_slice(
        None, device("x", {"rate": "10"}, gated), driver=NIC, pool="shelf", nodeSelector=label_in("rack", "1")
    )
    share = exactly(of=NIC, capacity={"requests": {"rate": "2500m"}})
    cluster.create(device_class(NIC), bare_node("a", labels={"rack": "1"}), shelf, *wanting("p", port=share), pod("z"))
    start_scheduler(cluster)

    def report(condition):
        allocation = eventually(lambda: cluster.claims()["p"]["status"].get("allocation"))
        (result,) = allocation["devices"]["results"]
        status = {key: result[key] for key in ("driver", "pool", "device", "shareID")}
        said = {"type": condition, "status": "True", "reason": "Test", "lastTransitionTime": "2026-06-01T00:00:00Z"}
        assert "p" not in cluster.bound()
        cluster.request("PATCH", f"{CLAIMS}/p/status", {"status": {"devices": [status | {"conditions": [said]}]}})
        return allocation, result

    assert node_of(cluster, "z") == "a"
    eventually(lambda: ("BindingConditionsPending", "Waiting for Attached on x") in cluster.events("p"))
    assert cluster.pod("p")["status"]["nominatedNodeName"] == "a"
    _, first = report("Broken")
    eventually(lambda: first["shareID"] not in str(cluster.claims()["p"]))
    allocation, second = report("Attached")
    assert node_of(cluster, "p") == "a"
    assert (second["consumedCapacity"], allocation["nodeSelector"]) == ({"rate": "2500m"}, label_in("rack", "1"))


def test_a_plain_request_on_a_dra_node_gets_a_claim_or_the_reason(cluster, proxy, start_scheduler):
    cluster.define(queue_definition())
    wide = pod("p", container("proxy"), container("train", gpu=2), labels={"aliquot.io/queue": "q"})
    cluster.create(gpu_class(), *dra_node("d", 3), queue("q", limit=2), wide)
    scheduler = start_scheduler(proxy)
    cluster.condition("p", "no DeviceClass has extendedResourceName")
    declared = {"spec": {"extendedResourceName": "nvidia.com/gpu"}}
    cluster.request("PATCH", f"/apis/resource.k8s.io/v1/deviceclasses/{GPU}", declared)
    assert node_of(cluster, "p") == "d"
    ((name, made),) = cluster.claims().items()
    mapping = {"containerName": "train", "resourceName": "nvidia.com/gpu", "requestName": "container-1-request-0"}
    status = cluster.pod("p")["status"]["extendedResourceClaimStatus"]
    assert status == {"resourceClaimName": name, "requestMappings": [mapping]}
    assert (devices_of(made), consumers(made)) == (["gpu-0", "gpu-1"], ["p"])
    eventually(lambda: scheduler.metric('aliquot_queue_gpu_allocated_cards{queue="q"}') == 2)

    # One whose bind fails gives its claim up, and may then go to a node with a plugin.
    denial = proxy.inject("pods/second/binding", times=1000, status=403)
    cluster.create(pod("second", gpu=1))
    assert denial.reached.wait(60)
    cluster.request("PATCH", "/api/v1/nodes/d", {"spec": {"unschedulable": True}})
    cluster.create(node("n", 16000))
    eventually(lambda: list(cluster.claims()) == [name])
    denial.times = 0
    assert node_of(cluster, "second") == "n"
    assert "extendedResourceClaimStatus" not in cluster.pod("second")["status"]


def test_a_gang_member_whose_claim_is_deleted_under_its_write_waits(cluster, proxy, start_scheduler):
    cluster.define_loosely("scheduling.run.ai/v2alpha2", "PodGroup")
    members = [item for name in "pq" for item in wanting(name, terms={"group": "g"})]
    cluster.create(gpu_class(), *dra_node("d", 2), pod_group("g", 2), *members)
    held, slow = proxy.inject("resourceclaims/q", hold=True), proxy.inject("pods/q/status", hold=True)
    scheduler = start_scheduler(proxy)
    assert held.reached.wait(60)
    cluster.request("DELETE", f"{CLAIMS}/q")
    held.release.set()
    assert slow.reached.wait(60)
    time.sleep(1)  # past its back-off, with no newer version of the pod to prompt a second look
    slow.release.set()
    cluster.condition("q", "its claim q does not exist")
    assert scheduler.process.poll() is None


def test_a_nominee_whose_device_is_tainted_goes_elsewhere(cluster, start_scheduler):
    cluster.request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class("urgent", 50), allow=[409])
    cluster.create(gpu_class(), *dra_node("d", 1), *wanting("old"))
    start_scheduler(cluster)
    node_of(cluster, "old")
    cluster.create(*wanting("p", terms={"spec": {"priorityClassName": "urgent"}}))
    eventually(lambda: cluster.pod("p")["status"].get("nominatedNodeName"))
    worn = gpu("d", 0, fields={"taints": [{"key": "worn", "effect": "NoSchedule"}]})
    cluster.request("PATCH", f"/apis/resource.k8s.io/v1/resourceslices/d-{GPU}", {"spec": {"devices": [worn]}})
    cluster.create(*dra_node("e", 1))
    assert node_of(cluster, "p") == "e"


def test_any_extended_resource_gets_a_claim_once_a_class_declares_it(cluster, proxy, start_scheduler):
    name, implicit = "example.com/nic", f"deviceclass.resource.kubernetes.io/{GPU}"
    nics = [resource_slice(on, device("nic-0"), device("nic-1"), driver=NIC) for on in ("n", "d")]
    both = pod("p", container(gpu=1, **{name: 2}), init=[container("prepare", **{name: 1})])
    cluster.create(device_class(NIC), gpu_class(), node("n", 16000), *dra_node("d", 1), *nics, both)
    start_scheduler(proxy)
    cluster.condition("p", name)
    cluster.request("PATCH", f"/apis/resource.k8s.io/v1/deviceclasses/{NIC}", {"spec": {"extendedResourceName": name}})
    assert node_of(cluster, "p") == "n"
    status = cluster.pod("p")["status"]["extendedResourceClaimStatus"]
    made = cluster.claims()[status["resourceClaimName"]]
    assert (devices_of(made), consumers(made)) == (["nic-0", "nic-1"], ["p"])
    served = {(each["containerName"], each["resourceName"], each["requestName"]) for each in status["requestMappings"]}
    assert served == {(each, name, "container-1-request-1") for each in ("prepare", "main")}
    assert "GPU-n-0" in cluster.pod("p")["metadata"]["annotations"]["aliquot.io/grants"]

    cluster.create(pod("by-class", container(**{implicit: 1, name: 1})))
    assert node_of(cluster, "by-class") == "d"
    made = cluster.claims()[cluster.pod("by-class")["status"]["extendedResourceClaimStatus"]["resourceClaimName"]]
    assert devices_of(made) == ["gpu-0", "nic-0"]

    cluster.create(bare_node("plugin", room={name: 2}), pod("advertised", container(**{name: 2})))
    assert node_of(cluster, "advertised") == "plugin"
    assert len(cluster.claims()) == 2


def test_fields_of_later_releases_are_read_and_written(cluster, proxy, start_scheduler):
    """This API server has none of them, so the proxy adds them to what it sends, and the writes are read there."""
    newer = {
        "nodeAllocatableResources": {"memory": {"overhead": {"perPod": "2Gi", "perContainer": "1Gi"}}},
        "consumesCounters": [{"counterSet": "card", "counters": {"memory": {"valueFrom": {"capacityName": "memory"}}}}],
    }
    of_slice = {
        "skipNodeOperations": ["*"],
        "sharedCounters": [{"name": "card", "counters": {"memory": {"value": "8Gi"}}}],
    }
    kept = {}  # what the pod's status shows, once the API server is to keep it

    def rewrite(content):
        for marker, fields in (
            (b'"name":"gpu-0"', newer),
            (b'"name":"gpu-1"', {"powerBudget": 3}),
            (b'"nodeName":"d"' if b'"resourceSliceCount"' in content else b"\0", of_slice),
            (b'"daemonEndpoints":', {"declaredFeatures": ["DRAOptionalNodeOperations", "DRANodeAllocatableResources"]}),
            (b'"phase":"Pending"', kept),
        ):
            if fields:
                content = content.replace(marker, json.dumps(fields)[1:-1].encode() + b"," + marker)
        return content

    proxy.rewrite = rewrite
    writes = proxy.inject("PATCH /api/v1/namespaces/default/pods/p/status", times=1000)
    allocations = proxy.inject("resourceclaims/p/status", times=1000)
    main = {"name": "main", "image": "app", "resources": {"claims": [{"name": "p"}]}}
    asked = claim("p", card=exactly(capacity={"requests": {"memory": "6Gi"}}))
    cluster.create(gpu_class(), *dra_node("d", 2), asked, claiming("p", spec={"containers": [main]}))
    scheduler = start_scheduler(proxy)
    cluster.condition("p", "needs the feature gate DRANodeAllocatableResources")
    assert "the field powerBudget, which Aliquot does not know" in str(scheduler.logs())
    (result,) = json.loads(allocations.bodies[0])["status"]["allocation"]["devices"]["results"]
    assert (result["device"], result["skipNodeOperations"]) == ("gpu-0", ["*"])
    assert result["consumedCounters"] == [{"counterSet": "card", "counters": {"memory": "6Gi"}}]
    status = next(json.loads(body)["status"] for body in writes.bodies if b"extraNode" in body)
    extra = [
        {"containerName": "", "requests": {"memory": "3Gi"}, "limits": {"memory": "3Gi"}},
        {"containerName": "main", "requests": {"memory": "1Gi"}, "limits": {"memory": "3Gi"}},
    ]
    overhead = [{"name": "memory", "perPod": "2Gi", "perContainer": "1Gi"}]
    by_claim = [{"resourceClaimName": "p", "containers": ["main"], "mapping": [], "overhead": overhead}]
    assert status == {"extraNodeAllocatableResources": extra, "nodeAllocatableResourceClaimStatuses": by_claim}
    assert not cluster.bound()

    kept["extraNodeAllocatableResources"] = extra
    cluster.request("PATCH", f"{PODS}/p", {"metadata": {"labels": {"changed": "yes"}}})
    assert node_of(cluster, "p") == "d"


def test_a_pod_is_not_bound_if_its_status_cannot_name_its_claim(cluster, proxy, start_scheduler):
    proxy.rewrite = lambda content: content.replace(b'"extendedResourceClaimStatus"', b'"dropped"')
    cluster.create(gpu_class(), *dra_node("d", 1), pod("p", **{f"deviceclass.resource.kubernetes.io/{GPU}": 1}))
    start_scheduler(proxy)
    cluster.condition("p", "needs the feature gate DRAExtendedResource")
    assert not cluster.bound()
