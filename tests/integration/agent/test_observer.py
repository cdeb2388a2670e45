"""The real observer and scheduler, on a node whose cards another plugin or a DRA driver gives out."""

import json

import pytest

from aliquot.agent.kubelet import plugin_api, pod_resources
from aliquot.manifests.dialects import native
from aliquot.manifests.readers.observed import read_observation
from tests.support.builders.claims import GPU, device, resource_slice
from tests.support.builders.objects import pod
from tests.support.cluster import eventually
from tests.support.in_process import run
from tests.support.rig import BUSY, LIMIT, MIB, NODE, USED, call

IDLE = "aliquot_container_gpu_idle_seconds"


@pytest.fixture
def observed(make_rig):
    """Three cards. `rig.listed` is what the kubelet's PodResources API answers."""
    rig = make_rig(cards=3)
    rig.listed = []

    async def answer(_):
        return pod_resources.LIST.reply(pods=rig.listed)

    folder = rig.host.plugin_folder / "pod-resources"
    folder.mkdir()
    rig.server = call(plugin_api.serve(folder / "kubelet.sock", {pod_resources.LIST: answer}))
    rig.flags = "--observe", "--idle-seconds=1", f"--pod-resources-dir={folder}"
    rig.agent = rig.host.start_agent(rig.cluster.kubeconfig, *rig.flags)
    rig.start_kubelet()
    yield rig
    call(rig.server.stop(None))


def give(rig, name, **given):
    rig.listed.append({"name": name, "namespace": "default", "containers": [{"name": "main", **given}]})


def recorded(rig):
    text = rig.node()["metadata"].get("annotations", {}).get(native.OBSERVED)
    return text and read_observation(text)


def test_it_measures_and_records_whole_cards_and_leaves_the_node_alone(observed, start_scheduler):
    rig, cluster, uuids = observed, observed.cluster, observed.uuids
    scheduler = start_scheduler(cluster, role=None)
    eventually(lambda: rig.get("/readyz"))
    assert call(_capacity(rig)) == {}
    room = {"nvidia.com/gpu": "3"}
    cluster.request("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": {"capacity": room, "allocatable": room}})
    give(rig, "train", devices=[{"resource": "nvidia.com/gpu", "ids": [uuids[2]]}])
    give(rig, "claimer", claims=[{"devices": [{"driver": GPU, "pool": NODE, "name": "gpu-1"}]}])
    cluster.create(pod("train", gpu=1, labels={"aliquot.io/queue": "ml"}, on=NODE), pod("claimer", on=NODE))
    eventually(lambda: f"{NODE}/gpu-1" in "".join(recorded(rig).problems))
    cluster.create(resource_slice(NODE, device("gpu-1", uuid=uuids[1], type="gpu")))
    uids = {name: cluster.pod(name)["metadata"]["uid"] for name in ("train", "claimer")}
    record = {uids["train"]: {"main": (uuids[2],)}, uids["claimer"]: {"main": (uuids[1],)}}
    eventually(lambda: recorded(rig)[1:] == (record, ()))

    with rig.unshimmed(2, 3000, busy=40, cgroup=rig.cgroup("train")):
        page = rig.scrape_until(lambda page: page.one(USED, pod="train") == 3000 * MIB and page.one(BUSY, pod="train"))
        assert page.one(LIMIT, pod="train", uuid=uuids[2]) == 16000 * MIB
        assert page.one("aliquot_gpu_memory_outside_bytes", uuid=uuids[2]) == 0
        assert page.one("aliquot_gpu_granted_seconds_total", queue="ml") > 0
        rig.scrape_until(lambda page: page.one(IDLE, pod="claimer") and page.one(IDLE, pod="train") == 0)
        rig.driver.raise_xid(uuids[2], 63)
        eventually(lambda: not recorded(rig).cards[2].healthy)
        top = json.loads(run("top", "-o", "json", f"--kubeconfig={cluster.kubeconfig}").stdout)
    card = top["cards"][2]
    assert (card["uuid"], card["flags"], card["cause"]) == (uuids[2], ["faulty"], "Xid 63")
    assert [(each["pod"], each["used_mib"]) for each in top["containers"] if each["uuid"] == uuids[2]] == [
        ("default/train", 3000)
    ]
    assert eventually(lambda: dict(cluster.events("train"))) == {"GpuFault": f"{uuids[2]} has a fault: Xid 63"}

    scheduler.wait_until("leading")
    granted = "aliquot_gpu_granted_containers"
    eventually(lambda: scheduler.scrape().by("uuid", granted) == dict(zip(uuids, (0, 0, 1), strict=True)))
    cluster.create(pod("next", gpu=2))
    assert [
        grant["uuid"] for grant in eventually(lambda: cluster.bound().get("next") and cluster.grants("next"))["main"]
    ] == [None, None]
    assert all(native.IDLE_SINCE not in cluster.pod(name)["metadata"].get("annotations", {}) for name in uids)
    assert not rig.state.exists()
    assert [path.name for path in rig.host.runtime.cdi_folder.iterdir()] == ["nvidia.yaml"]

    # The record outlasts an observer that restarts while the kubelet is down.
    call(rig.server.stop(None))
    rig.agent.stop(patience=0)
    rig.agent = rig.host.start_agent(cluster.kubeconfig, *rig.flags)
    eventually(lambda: "does not answer" in "".join(recorded(rig).problems))
    assert recorded(rig).pods == record
    assert not rig.get("/readyz")
    rig.delete("train")
    eventually(lambda: recorded(rig).pods.keys() == {uids["claimer"]})


async def _capacity(rig):
    return rig.devices.capacity()
