import json
import time

from tests.support.builders.objects import HAMI_ALLOCATED, container, granted, hami_node, labelled_node, node, pod
from tests.support.cluster import PODS, eventually
from tests.support.planning import run


def test_a_pod_is_bound_with_its_grant_in_one_write(cluster, proxy, start_scheduler):
    scheduler = start_scheduler(proxy, "--scheduler-name", "hami-scheduler")
    llama = container("llamacpp", gpu=1, mem=8000, cores=30)
    cluster.create(
        node("a", 24000),
        pod("theirs", gpu=1, spec={"schedulerName": "default-scheduler"}),
        pod("chat", container("linkerd-proxy"), llama, container("mesh-agent")),
        pod("taken-over", slot=1, annotations={"gpu-fraction": "0.5"}, spec={"schedulerName": "hami-scheduler"}),
    )
    assert cluster.grants("chat") == {"llamacpp": [{"uuid": "GPU-a-0", "memory_mib": 8000, "cores": 30}]}
    assert cluster.pod("chat")["metadata"]["annotations"][HAMI_ALLOCATED] == ";GPU-a-0,NVIDIA,8000,30:;;"
    assert cluster.grants("taken-over")["main"][0]["memory_mib"] == 12000
    assert eventually(lambda: cluster.events("chat")) == [
        ("Scheduled", "Assigned default/chat to a; llamacpp gets 8000 MiB and 30% of GPU-a-0")
    ]
    assert [line for line in proxy.requests if "/pods/chat" in line] == [f"POST {PODS}/chat/binding?timeout=5s"]
    assert not [line for line in proxy.requests if "theirs" in line]
    assert eventually(lambda: scheduler.metric('aliquot_scheduler_binds_total{outcome="bound"}') == 2)
    assert scheduler.get("/healthz") == "ok\n"
    assert {"message": "bound", "pod": "default/chat", "node": "a"} in [
        {key: entry.get(key) for key in ("message", "pod", "node")} for entry in scheduler.logs()
    ]


def test_a_waiting_pod_is_told_why_once_and_runs_when_room_is_freed(cluster, start_scheduler):
    cluster.create(node("a", 16000), pod("first", gpu=1, mem=10000))
    scheduler = start_scheduler(cluster)
    cluster.grants("first")
    cluster.create(pod("second", gpu=1, mem=8000))
    condition = cluster.condition("second")
    assert condition["reason"] == "Unschedulable"
    assert condition["message"] == "GpuMemory: needs 8000 MiB on one card; the most free is 6000 MiB, on a"
    assert eventually(lambda: cluster.events("second")) == [("FailedScheduling", condition["message"])]
    assert scheduler.metric('aliquot_scheduler_pending_pods{reason="GpuMemory"}') == 1

    # Neither other numbers nor a new scheduler make it write the same reason again.
    version = cluster.pod("second")["metadata"]["resourceVersion"]
    cluster.create(pod("small", gpu=1, mem=1000))
    cluster.grants("small")
    scheduler.child.stop()
    scheduler = start_scheduler(cluster)
    cluster.create(pod("marker", gpu=9))
    cluster.condition("marker")
    assert cluster.pod("second")["metadata"]["resourceVersion"] == version

    cluster.request("PATCH", "/api/v1/nodes/a", {"spec": {"unschedulable": True}})
    cluster.condition("second", "NodeCordoned")
    cluster.request("PATCH", "/api/v1/nodes/a", {"spec": {"unschedulable": False}})
    cluster.request("DELETE", f"{PODS}/first")  # with no kubelet it stays terminating
    cluster.condition("second", "terminating pod: default/first")
    cluster.request("PATCH", f"{PODS}/first/status", {"status": {"phase": "Succeeded"}})
    assert cluster.grants("second")["main"][0]["memory_mib"] == 8000


def test_pods_at_fault_are_not_unschedulable_and_run_once_mended(cluster, start_scheduler):
    start_scheduler(cluster)
    cluster.create(
        node("a", 16000),
        pod("typo", slot=1, annotations={"gpu-fraction": "half"}),
        pod("slotless", mem=100),
        pod("gated", gpu=1, mem=100, spec={"schedulingGates": [{"name": "later"}]}),
    )
    assert cluster.condition("typo", "gpu-fraction")["reason"] == "InvalidRequest"
    assert cluster.condition("slotless", "aliquot.io/slot")["reason"] == "SlotMissing"
    assert cluster.condition("gated")["reason"] == "SchedulingGated"
    cluster.request("PATCH", f"{PODS}/typo", {"metadata": {"annotations": {"gpu-fraction": "0.5"}}})
    cluster.request("PATCH", f"{PODS}/gated", {"spec": {"schedulingGates": None}})
    assert [cluster.grants(name)["main"][0]["memory_mib"] for name in ("typo", "gated")] == [8000, 100]


def test_a_node_gets_only_what_its_plugin_can_honour(cluster, start_scheduler):
    def on(name):
        return {"nodeSelector": {"kubernetes.io/hostname": name}}

    start_scheduler(cluster)
    cluster.create(
        labelled_node("plain", 2),
        hami_node("hami"),
        hami_node("was-hami", devices=1),
        node("was-ours", 16000, room={"aliquot.io/slot": 0, "nvidia.com/gpu": 1}),
        pod("by-kube-scheduler", gpu=1, on="plain"),
    )
    for name in ("plain", "hami", "was-hami", "was-ours"):
        cluster.create(pod(f"slice-{name}", gpu=1, mem=100, spec=on(name)), pod(f"whole-{name}", gpu=1, spec=on(name)))
    for name, mib in (("plain", 16000), ("was-hami", 15360), ("was-ours", 16000)):
        assert cluster.grants(f"whole-{name}") == {"main": [{"uuid": None, "memory_mib": mib, "cores": 100}]}
        cluster.condition(f"slice-{name}", "only whole cards")
    cluster.condition("whole-hami", "HAMi's device plugin")
    cluster.create(pod("one-too-many", gpu=1, spec=on("plain")))
    cluster.condition("one-too-many", "needs a whole card")

    cluster.request("PATCH", "/api/v1/nodes/hami/status", {"status": {"allocatable": {"aliquot.io/slot": "10"}}})
    assert eventually(lambda: {"slice-hami", "whole-hami"} & cluster.bound().keys())


def test_plan_adds_files_to_the_live_cluster_and_changes_nothing(cluster):
    cluster.create(node("a", 16000), granted("old", "a-0", 10000), pod("waiting", gpu=1, mem=7000))
    new = json.dumps(pod("new", mem=6000))
    done = run("plan", "--live", "-", "-o", "json", "--kubeconfig", cluster.kubeconfig, input=new)
    printed = json.loads(done.stdout)
    assert [[entry["pod"] for entry in printed[key]] for key in ("placements", "pending")] == [
        ["default/new"],
        ["default/waiting"],
    ]
    assert (list(cluster.pods()), list(cluster.bound())) == (["old", "waiting"], ["old"])


def test_an_idle_scheduler_writes_nothing_but_its_lease(cluster, proxy, start_scheduler):
    cluster.create(node("a", 16000), pod("huge", gpu=2))
    start_scheduler(proxy)
    eventually(lambda: cluster.events("huge"))
    proxy.requests.clear()
    time.sleep(3)
    eventually(lambda: any(line.startswith("PUT") for line in proxy.requests))
    assert all("/leases/" in line or line.startswith("GET /apis") for line in proxy.requests)
    assert not [line for line in proxy.requests if "limit=" in line]
