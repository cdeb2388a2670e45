"""What the scheduler shows of its ledger."""

import json

from aliquot.manifests.jobs.queues import queue_definition
from tests.support.builders.objects import A100, GRANTS, container, granted, labelled_node, node, pod
from tests.support.builders.teams import kai_queue, namespaced, queue
from tests.support.cluster import eventually

MIB = 1 << 20


def test_the_ledger_is_shown_in_our_series_and_in_hamis_and_kais(cluster, start_scheduler):
    cluster.define(queue_definition())
    kai_queues = cluster.define_loosely("scheduling.run.ai/v2", "Queue", scope="Cluster")
    odd = 'Vision "A"\\\n'
    cluster.create(
        node("a", 16000),
        labelled_node("plain", 2),
        queue("ml", 1, limit=2),
        kai_queue("vision", 0.5, displayName=odd),
        namespaced("v1", "ResourceQuota", "gpu", hard={"limits.nvidia.com/gpumem": "12k"}),
        pod(
            "chat",
            container("proxy"),
            container("one", gpu=1, mem=3000, cores=20),
            container("two", gpu=1, mem=1000, cores=10),
            labels={"aliquot.io/queue": "ml"},
        ),
    )
    scheduler = start_scheduler(cluster, "--fair-over-time")
    cluster.grants("chat")
    assert json.loads(cluster.pod("chat")["metadata"]["annotations"][GRANTS])["queue"] == "ml"
    page = scheduler.scrape()
    cluster.request("DELETE", kai_queues)

    card = {"node": "a", "device_index": "0", "device_uuid": "GPU-a-0", "device_type": A100}
    old_card = {"nodeid": "a", "deviceidx": "0", "deviceuuid": "GPU-a-0", "devicetype": A100}
    chat = {"namespace": "default", "node": "a", "pod": "chat", "container_index": "0", "device_uuid": "GPU-a-0"}
    old_chat = {"podnamespace": "default", "nodename": "a", "podname": "chat", "containeridx": "0"}
    old_chat["deviceuuid"] = "GPU-a-0"
    quota = {"namespace": "default", "quota_name": "nvidia.com/gpumem"}
    expected = {
        "hami_gpu_memory_limit_bytes": (card, 16000 * MIB),
        "GPUDeviceMemoryLimit": (old_card, 16000 * MIB),
        "hami_gpu_core_limit_ratio": (card, 100),
        "GPUDeviceCoreLimit": (old_card, 100),
        "hami_gpu_memory_allocated_bytes": (card | {"device_cores": "100"}, 4000 * MIB),
        "GPUDeviceMemoryAllocated": (old_card | {"devicecores": "100"}, 4000 * MIB),
        "hami_gpu_core_allocated_ratio": (card, 30),
        "GPUDeviceCoreAllocated": (old_card, 30),
        "hami_gpu_shared_count": (card, 2),
        "GPUDeviceSharedNum": (old_card, 2),
        "hami_node_gpu_overview": (card | {"device_cores": "100", "device_memory_limit": "16000"}, 4000 * MIB),
        "nodeGPUOverview": (old_card | {"devicecores": "100", "devicememorylimit": "16000"}, 4000 * MIB),
        "hami_node_gpu_memory_allocated_ratio": (card, 0.25),
        "nodeGPUMemoryPercentage": ({"nodeid": "a", "deviceidx": "0", "deviceuuid": "GPU-a-0"}, 0.25),
        "hami_vgpu_memory_allocated_bytes": (chat, 4000 * MIB),
        "vGPUMemoryAllocated": (old_chat, 4000 * MIB),
        "hami_vgpu_core_allocated_ratio": (chat, 30),
        "vGPUCoreAllocated": (old_chat, 30),
        "vGPUPodsDeviceAllocated": (old_chat | {"deviceusedcore": "30"}, 4000 * MIB),
        "vGPUMemoryPercentage": (old_chat, 0.25),
        "vGPUCorePercentage": (old_chat, 30),
        "hami_resource_quota_used": (quota | {"limit": "12000"}, 4000),
        "QuotaUsed": ({"quotanamespace": "default", "quotaName": "nvidia.com/gpumem", "limit": "12000"}, 4000),
        "hami_resource_quota_limit": (quota, 12000),
    }
    assert {s.name: (s.labels, s.value) for s in page.samples if "zone" in s.labels} == {
        name: (labels | {"zone": "vGPU"}, value) for name, (labels, value) in expected.items()
    }

    assert page.one("aliquot_gpu_memory_granted_bytes", uuid="GPU-a-0") == 4000 * MIB
    assert page.one("aliquot_gpu_compute_granted_ratio", uuid="GPU-a-0") == 0.3
    assert page.by("index", "aliquot_gpu_memory_offered_bytes", node="plain") == {"0": 16000 * MIB, "1": 16000 * MIB}
    assert page.by("queue", "aliquot_queue_gpu_allocated_cards") == {"ml": 0.3, "vision": 0}
    assert page.by("queue", "aliquot_queue_gpu_limit_cards") == {"ml": 2}
    assert page.by("queue_name", "kai_queue_deserved_gpus") == {"ml": 1, "vision": 0.5}
    assert page.by("queue_name", "kai_queue_quota_cpu_cores") == {"ml": -1, "vision": -1}
    assert page.by("queue_name", "kai_queue_fair_share_gpu") == {"ml": 0.3, odd: 0}
    assert page.one("kai_queue_allocated_gpus", queue_metadata_name="ml") == 0.3

    standby = start_scheduler(cluster, role="standby").scrape()
    assert not [name for name in standby.names if "gpu" in name.lower()]
    cluster.delete_pod("chat")
    eventually(lambda: "vGPUMemoryAllocated" not in scheduler.scrape().names)
    eventually(lambda: scheduler.scrape().one("kai_queue_gpu_usage", queue_name="ml") is not None)


def test_hamis_series_can_be_left_out(cluster, start_scheduler):
    cluster.create(node("a", 16000), granted("chat", "a-0", 9000))
    page = start_scheduler(cluster, "--no-hami-metrics").scrape()
    assert page.one("aliquot_gpu_granted_containers") == 1
    assert not [sample for sample in page.samples if "zone" in sample.labels or "hami" in sample.name]
