"""Builders for Kubernetes objects. Each starts valid, so that a case names only what it is about."""

import copy
import json

A100 = "NVIDIA A100-SXM4-80GB"
CEILING = "aliquot.io/gpumem-ceiling"
GRANTS = "aliquot.io/grants"
HAMI_ALLOCATED = "hami.io/vgpu-devices-allocated"
HAMI_REGISTER = "hami.io/node-nvidia-register"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
MARKS = "aliquot.io/marks"
# As Aliquot marks a pod for the autoscalers.
MARKED = {
    SAFE_TO_EVICT: "false",
    DO_NOT_DISRUPT: "true",
    MARKS: f'{{"version":1,"keys":["{SAFE_TO_EVICT}","{DO_NOT_DISRUPT}"]}}',
}
_RESOURCES = {
    "gpu": "nvidia.com/gpu",
    "mem": "nvidia.com/gpumem",
    "percent": "nvidia.com/gpumem-percentage",
    "cores": "nvidia.com/gpucores",
    "slot": "aliquot.io/slot",
}


def bare_node(name, *, labels=None, annotations=None, room=None, ready=True, **spec):
    room = {"cpu": "64", "memory": "512Gi", "pods": "110"} | {key: str(value) for key, value in (room or {}).items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name} | (labels or {}),
            "annotations": annotations or {},
        },
        "spec": spec,
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


def node(name, *cards, model=A100, annotations=None, room=None, **rest):
    """Run by the agent. A card is its MiB, or the fields in which it differs from one of 16000 MiB."""
    described = [
        {"uuid": f"GPU-{name}-{index}", "index": index, "model": model, "memory_mib": 16000}
        | (card if isinstance(card, dict) else {"memory_mib": card})
        for index, card in enumerate(cards)
    ]
    slots = sum(card.get("slots", 32) for card in described)
    return bare_node(
        name,
        annotations={"aliquot.io/cards": json.dumps({"version": 1, "cards": described})} | (annotations or {}),
        room={"nvidia.com/gpu": slots, "aliquot.io/slot": slots} | (room or {}),
        **rest,
    )


def agent_says(built, *, advertised=True, **status):
    """The node, with these fields beside its cards. Unless `advertised`, the kubelet has lost the agent's devices."""
    built = copy.deepcopy(built)
    annotations = built["metadata"]["annotations"]
    annotations["aliquot.io/cards"] = json.dumps(json.loads(annotations["aliquot.io/cards"]) | status)
    if not advertised:
        built["status"]["allocatable"] = built["status"]["allocatable"] | {
            "nvidia.com/gpu": "0",
            "aliquot.io/slot": "0",
        }
    return built


def labelled_node(name, count, *, mib=16000, model="Tesla-T4", devices=None):
    """Run by NVIDIA's plugin."""
    labels = {"nvidia.com/gpu.count": str(count), "nvidia.com/gpu.product": model}
    if mib:
        labels["nvidia.com/gpu.memory"] = str(mib)
    return bare_node(name, labels=labels, room={"nvidia.com/gpu": count if devices is None else devices})


def observed(built, *cards, pods=None, **rest):
    """The node with an observer's record. A card is as for `node`, and `pods` has card indexes by UID and container."""
    name = built["metadata"]["name"]
    record = json.loads(node(name, *cards)["metadata"]["annotations"]["aliquot.io/cards"]) | rest
    record["pods"] = {
        uid: {container: [f"GPU-{name}-{at}" for at in cards] for container, cards in containers.items()}
        for uid, containers in (pods or {}).items()
    }
    return with_meta(built, annotations=built["metadata"]["annotations"] | {"aliquot.io/observed": json.dumps(record)})


def hami_node(name, *, devices=10, annotations=None, **card):
    """Run by HAMi's plugin, with one card."""
    card = {
        "id": f"GPU-{name}",
        "count": 10,
        "devmem": 15360,
        "devcore": 100,
        "type": "NVIDIA-T4",
        "health": True,
    } | card
    register = json.dumps([{key: value for key, value in card.items() if value}])
    return bare_node(
        name, annotations={HAMI_REGISTER: register} | (annotations or {}), room={"nvidia.com/gpu": devices}
    )


def container(name="main", *, sidecar=False, **limits):
    built = {
        "name": name,
        "image": "app",
        "resources": {"limits": {_RESOURCES.get(key, key): str(value) for key, value in limits.items()}},
    }
    return built | ({"restartPolicy": "Always"} if sidecar else {})


def pod(name, *containers, init=(), annotations=None, labels=None, on=None, namespace="default", spec=None, **limits):
    """With no containers given, it has one, with `limits`."""
    built = {"schedulerName": "aliquot", "containers": list(containers) or [container(**limits)]}
    if init:
        built["initContainers"] = list(init)
    if on:
        built["nodeName"] = on
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations or {}, "labels": labels or {}},
        "spec": built | (spec or {}),
    }


def granted(name, card, mib, cores=0, **rest):
    """Running on a card such as `a-0`, with Aliquot's record."""
    record = {"version": 1, "containers": {"main": [{"uuid": f"GPU-{card}", "memory_mib": mib, "cores": cores}]}}
    annotations = {GRANTS: json.dumps(record)} | rest.pop("annotations", {})
    return pod(name, on=card.rpartition("-")[0], annotations=annotations, mem=mib, cores=cores, **rest)


def workload(kind, name, template, **spec):
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": {"metadata": template["metadata"], "spec": template["spec"]}} | spec,
    }


def with_meta(built, **fields):
    return built | {"metadata": built["metadata"] | fields}


def owned_by(built, kind, name, api_version=None):
    api_version = api_version or ("batch/v1" if kind == "Job" else "apps/v1")
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
    return with_meta(built, ownerReferences=[owner])
