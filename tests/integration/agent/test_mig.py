"""MIG instances on a node that the real agent runs, from `kubectl create` to a scrape."""

import json
import time

from aliquot.model.cards import MigPlacement
from aliquot.sandbox.driver import StandInInstance, instance_uuid
from aliquot.sandbox.toolkit import cdi_spec
from tests.support.builders.objects import A100, HAMI_ALLOCATED, container, pod
from tests.support.cluster import PODS, eventually
from tests.support.rig import LIMIT, MIB, NODE, REFUSALS, USED, working

INSTANCES = (("3g.40gb", 40000), ("2g.20gb", 20000), ("1g.10gb", 10000), ("1g.10gb+me", 10000))
HEALTHY = "aliquot_gpu_healthy"


def of_profile(profile, name="main", **rest):
    return working(name, **{f"nvidia.com/mig-{profile}": 1}, **rest)


def served(rig):
    room = rig.node()["status"]["allocatable"]
    return {name.partition("/")[2]: int(count) for name, count in room.items() if "/" in name}


def offered(rig):
    return [each["uuid"] for each in rig.cards()[-1]["instances"] if each.get("healthy", True)]


def test_each_way_of_asking_gets_its_instance_and_is_shown_under_its_container(make_rig, start_scheduler):
    rig = make_rig(cards=1, memory_mib=80000, instances=INSTANCES)
    scheduler = start_scheduler(rig.cluster, role=None)
    rig.start_agent()
    rig.start_kubelet()
    (parent,), (large, middle, small, media) = rig.uuids, rig.instances
    assert served(rig) == {
        "gpu": 4,
        "slot": 4,
        "mig-3g.40gb": 1,
        "mig-2g.20gb": 1,
        "mig-1g.10gb": 1,
        "mig-1g.10gb.me": 1,
    }

    proxy = container("proxy")
    sidecar = of_profile("1g.10gb.me", "decoder", takes=500, sidecar=True)
    rig.kubectl_create(
        pod("by-profile", proxy, of_profile("1g.10gb", "reader", takes=10001), init=[container("setup"), sidecar]),
        pod("by-memory", proxy, working("llama", takes=15000, busy=50, gpu=1, mem=12000, cores=30), container("mesh")),
        pod("by-slot", proxy, init=[working("warm", takes=3000, seconds=600, slot=1, mem=30000)]),
    )
    expected = {"reader": (small, 2, 10000), "decoder": (media, 500, 10000)}
    expected |= {"llama": (middle, 15000, 20000), "warm": (large, 3000, 40000)}
    used = {name: mib * MIB for name, (_, mib, _) in expected.items()}
    eventually(lambda: rig.status("by-profile", "reader")["state"].get("running"))
    eventually(lambda: "CUDA_ERROR_OUT_OF_MEMORY" in rig.log("by-profile", "reader"))  # from the driver
    page = rig.scrape_until(lambda page: page.by("container", USED) == used)
    assert page.one(REFUSALS, container="reader") == 0
    for name, (uuid, mib, limit) in expected.items():
        assert (page.one(LIMIT, container=name, uuid=uuid), rig.driver.used_bytes(uuid)) == (limit * MIB, mib * MIB)
    assert page.by("ctrname", "vGPU_device_memory_usage_in_bytes", deviceuuid=parent) == used
    assert {s.labels["ctrname"]: s.labels["instanceid"] for s in page.find("MigInfo", deviceuuid=parent)} == {
        "warm": "1",
        "llama": "2",
        "reader": "3",
        "decoder": "4",
    }
    identity = {"device_uuid": parent, "mig_uuid": middle, "profile": "2g.20gb", "zone": "vGPU"}
    identity |= {"gpu_instance_id": "2", "compute_instance_id": "0"}
    assert [s.labels for s in page.find("hami_mig_device_info", pod="by-memory")] == [
        identity | {"namespace": "default", "pod": "by-memory", "container": "llama", "vdevice_index": "0"}
    ]
    eventually(lambda: rig.driver.busy_seconds(middle))
    assert not [name for name in rig.scrape().names if "utilization" in name.lower() or "compute_limit" in name]
    assert page.by("deviceuuid", "HostGPUMemoryUsage") == {parent: sum(used.values())}
    assert page.by("uuid", "aliquot_gpu_memory_used_bytes") == {uuid: mib * MIB for uuid, mib, _ in expected.values()}
    assert page.one("aliquot_gpu_mig_instance_info", uuid=media, parent=parent, profile="1g.10gb.me") == 1

    uid = rig.cluster.pod("by-memory")["metadata"]["uid"]
    spec = json.loads((rig.host.runtime.cdi_folder / f"aliquot_{uid}_llama.json").read_text())
    nodes = [node["path"].removeprefix("/dev/") for node in spec["containerEdits"]["deviceNodes"]]
    assert nodes == ["nvidiactl", "nvidia-uvm", "nvidia0", "nvidia-caps/nvidia-cap21", "nvidia-caps/nvidia-cap22"]

    books = scheduler.scrape()
    sizes = {uuid: limit * MIB for uuid, _, limit in expected.values()}
    assert books.by("uuid", "aliquot_gpu_memory_offered_bytes") == sizes
    assert books.by("deviceuuid", "GPUDeviceMemoryLimit") == {parent: 80000 * MIB}
    assert [books.one(name) for name in ("GPUDeviceMemoryAllocated", "GPUDeviceSharedNum")] == [80000 * MIB, 4]
    assert books.one("vGPUMemoryAllocated", podname="by-profile", deviceuuid=parent) == 20000 * MIB
    assert books.one("vGPUCoreAllocated", podname="by-slot") == 50
    assert [s.labels for s in books.find("hami_node_gpu_mig_instance_info", mig_uuid=middle)] == [
        identity | {"node": NODE, "device_index": "0", "placement_start": "3", "placement_size": "2"}
    ]
    rig.delete("by-profile", "by-slot")
    eventually(lambda: scheduler.scrape().by("migname", "nodeGPUMigInstance") == {"2g.20gb-2": 1})


def test_an_instance_is_checked_last_costs_its_share_and_falls_with_its_parent(make_rig):
    rig = make_rig(memory_mib=80000, instances=INSTANCES[1:3])
    rig.start_agent("--recovery-seconds=1")
    rig.start_kubelet()
    (whole, parent), (middle, small) = rig.uuids, rig.instances
    rig.cluster.create(rig.granting(pod("first", working(takes=100, gpu=1)), main=[(2, 100, 0)]))
    rig.wait_for_use(first=100)
    rig.cluster.create(
        rig.granting(pod("second", gpu=1), main=[(2, 100, 0)]),
        rig.granting(pod("on-parent", gpu=1), main=[(1, 100, 0)]),
    )
    assert rig.why_waiting("second").startswith(f"Overfill: the grant takes 1 slots of {middle}")
    assert rig.why_waiting("on-parent").startswith("UnknownCard")

    def charged():
        """Card-seconds, and the least and most that the clock can have shown when they were read."""
        before, page, after = time.monotonic(), rig.scrape(), time.monotonic()
        return page.one("aliquot_gpu_granted_seconds_total", model=A100), before, after

    start, earliest, latest = charged()
    rig.driver.raise_xid(parent, 79)
    rig.driver.set_lost(parent, True)
    eventually(lambda: served(rig) == {"gpu": 32, "slot": 32, "mig-2g.20gb": 0, "mig-1g.10gb": 0} and not offered(rig))
    page = rig.scrape()
    assert page.by("uuid", HEALTHY) == {whole: 1, parent: 0, middle: 0, small: 0}
    assert page.by("uuid", "aliquot_gpu_xid_errors_total") == {parent: 1}
    end, before, after = charged()
    assert (before - latest) / 4 - 0.002 <= end - start <= (after - earliest) / 4 + 0.002

    rig.kill_agent()
    rig.agent = rig.host.start_agent(rig.cluster.kubeconfig, "--recovery-seconds=1")
    rig.scrape_until(lambda page: page.by("uuid", HEALTHY) == {whole: 1, parent: 0, middle: 0, small: 0})
    rig.driver.set_recovery_action(parent, 0)
    rig.driver.set_lost(parent, False)
    rig.driver.set_recovery_action(parent, 0)
    eventually(lambda: offered(rig) == [small, middle] and served(rig)["mig-1g.10gb"] == 1)
    rig.cluster.create(rig.granting(pod("later", of_profile("1g.10gb", takes=200)), main=[(3, 10000, 0)]))
    rig.wait_for_use(first=100, later=200)


def test_instances_come_and_go_and_none_is_offered_that_may_be_in_use(make_rig):
    rig = make_rig(cards=1, memory_mib=80000, instances=INSTANCES[1:3])
    rig.start_agent()
    (card,), (middle, small) = rig.host.cards, rig.instances
    new = StandInInstance(instance_uuid(card.uuid, 9), "3g.40gb", 40000, MigPlacement(9, 0, 4, 4))
    rig.driver.destroy_instance(small)
    rig.driver.make_instance(card, new)
    eventually(lambda: served(rig) == {"gpu": 1, "slot": 1, "mig-2g.20gb": 1, "mig-1g.10gb": 0, "mig-3g.40gb": 0})
    eventually(lambda: offered(rig) == [middle])  # until NVIDIA's spec has the new one
    (rig.host.runtime.cdi_folder / "nvidia.yaml").write_text(
        cdi_spec([card._replace(instances=(card.instances[0], new))], rig.host.driver_library)
    )
    eventually(lambda: offered(rig) == [middle, new.uuid] and served(rig)["mig-3g.40gb"] == 1)

    rig.cluster.create(pod("hamis", gpu=1, on=NODE, annotations={HAMI_ALLOCATED: f"{card.uuid}[1-0],NVIDIA,20000,0:;"}))
    status = {"name": "main", "image": "x", "imageID": "", "ready": True, "restartCount": 0, "containerID": "cri://1"}
    rig.cluster.request("PATCH", f"{PODS}/hamis/status", {"status": {"containerStatuses": [status]}})
    eventually(lambda: not offered(rig))
    rig.cluster.delete_pod("hamis")
    eventually(lambda: offered(rig) == [middle, new.uuid])
