"""How an observer ties the kubelet's devices to cards, and charges for them."""

import asyncio
import json

import pytest

from aliquot.agent.kubelet import pod_resources
from aliquot.agent.kubelet.pod_resources import LIST, list_devices, plugin_names, uuid_of
from aliquot.agent.observed_pods import ObservedPods
from aliquot.agent.pods import read_node_pod
from aliquot.manifests.dialects.mig import instance_of
from aliquot.model.cards import MigPlacement
from tests.support.agent import CARDS
from tests.support.builders.objects import HAMI_ALLOCATED, pod, with_meta

WITH_MIG = CARDS | {"MIG-a": instance_of(CARDS["GPU-2"], "MIG-a", "1g.4gb", 4000, MigPlacement(7, 0))}
NAMES = plugin_names(WITH_MIG, {"GPU-0": 1, "GPU-1": 0, "GPU-2": 2})


def node_pod(name, uid=None, created=True, **rest):
    built = with_meta(pod(name, on="a", **{"gpu": 1} | rest), uid=uid or name)
    statuses = [{"name": "main", "containerID": f"containerd://{name}", "state": {"running": {}}}]
    return read_node_pod(json.dumps(built | {"status": {"containerStatuses": statuses * created}}).encode())


def observing(*pods, **devices):
    found = ObservedPods()
    for each in pods:
        found.pod_changed(each)
    found.learn({f"default/{name}": {"main": ids} for name, ids in devices.items()}, NAMES)
    return found


def charged(found):
    return {account.queue: cards for account, cards in found.running_containers(WITH_MIG).granted.items()}


def in_queue(name, **rest):
    return node_pod(name, labels={"aliquot.io/queue": name}, **rest)


@pytest.mark.parametrize(
    ("device", "uuid"),
    [
        *(("GPU-1", "GPU-1"), ("GPU-1::12", "GPU-1"), ("MIG-a", "MIG-a"), ("MIG-a::0", "MIG-a")),
        *(("nvidia0", "GPU-1"), ("nvidia1/vgpu3", "GPU-0"), ("nvidia2/gi7", "MIG-a"), ("nvidia2/gi7/vgpu0", "MIG-a")),
        *(("nvidia2/gi8", None), ("share-1", None), ("", None)),
    ],
)
def test_a_device_id_names_its_card(device, uuid):
    assert uuid_of(device, NAMES) == uuid


def test_only_gpus_are_listed_and_no_name_that_two_pods_have(monkeypatch):
    def listed(name, resource):
        main = {"name": "main", "devices": [{"resource": resource, "ids": ["id"]}]}
        main["claims"] = [{"devices": [{"driver": "nic.example.com", "pool": "a", "name": "nic"}]}]
        return {"name": name, "namespace": "ml", "containers": [main]}

    resources = {"shared": "nvidia.com/gpu.shared", "mig": "nvidia.com/mig-1g.5gb", "nic": "nvidia.com/rdma"}
    pods = [*(listed(*each) for each in resources.items()), *[listed("twice", "nvidia.com/gpu")] * 2]

    async def answer(*_):
        return LIST.reply(pods=pods)

    monkeypatch.setattr(pod_resources, "call_once", answer)
    assert asyncio.run(list_devices(None)) == {"ml/shared": {"main": ["id"]}, "ml/mig": {"main": ["id"]}}


def test_a_card_is_charged_once_however_many_pods_have_it():
    devices = {"x": ["GPU-0::0", "GPU-0::1"], "y": ["GPU-0::2"], "z": ["GPU-1", "MIG-a"]}
    assert charged(observing(*map(in_queue, devices), **devices)) == {"x": 0.5, "y": 0.5, "z": 1.25}


def test_hamis_record_counts_and_its_device_ids_do_not():
    found = observing(in_queue("x", mem=4000, annotations={HAMI_ALLOCATED: "GPU-1,NVIDIA,4000,0:;"}), x=["GPU-0-3"])
    assert (charged(found), found.problems) == ({"x": 0.25}, [])
    assert [each.name for each in found.pods_on("GPU-1", CARDS)] == ["x"]


def test_a_pod_does_not_get_the_cards_of_the_one_that_had_its_name():
    found = observing(node_pod("x", uid="old"), x=["GPU-0"])
    found.pod_gone("old")
    found.pod_changed(node_pod("x", uid="new", created=False))
    found.learn({"default/x": {"main": ["GPU-0"]}}, NAMES)
    assert found.known == {}


def test_a_pod_keeps_its_cards_while_the_kubelet_does_not_list_it():
    found = observing(node_pod("x"), node_pod("y"), x=["GPU-0"], y=["GPU-9"])
    assert found.problems == ["default/y has the device GPU-9, which is no card that the driver shows"]
    found.learn({}, NAMES)
    assert found.known == {"x": {"main": ("GPU-0",)}}
