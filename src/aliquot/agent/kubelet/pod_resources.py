"""The kubelet's PodResources API, v1, and which of the node's cards each device that it lists is.

Field numbers are the wire format, and must stay as the kubelet has them.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from aliquot.agent.grant_check import Cards
from aliquot.agent.kubelet.plugin_api import Call, call_once
from aliquot.kube.protobuf import message_classes
from aliquot.manifests.api.resourcev1 import SliceSpec
from aliquot.manifests.dialects import mig, nvidia
from aliquot.manifests.dra.gpus import NVIDIA

_CLASSES = message_classes(
    {
        "ListRequest": {},
        "ListResponse": {"pods": (1, "[Pod]")},
        "Pod": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, "[Container]")},
        "Container": {"name": (1, "string"), "devices": (2, "[Devices]"), "claims": (5, "[Claim]")},
        "Devices": {"resource": (1, "string"), "ids": (2, "[string]")},
        "Claim": {"devices": (4, "[ClaimedDevice]")},
        "ClaimedDevice": {"driver": (2, "string"), "pool": (3, "string"), "name": (4, "string")},
    }
)
LIST = Call("PodResourcesLister", "List", _CLASSES["ListRequest"], _CLASSES["ListResponse"], package="v1")

_CALL_SECONDS = 10
_REPLICA = re.compile(r"(::|/vgpu)[0-9]+$")  # of a card that NVIDIA's or GKE's plugin shares
_UUID_KEYS = ("uuid", f"{NVIDIA}/uuid")

Devices = Mapping[str, list[str]]  # by container: a plugin's device IDs, and POOL/NAME for a claim's devices


async def list_devices(socket: Path) -> dict[str, Devices]:
    """Ask the kubelet for the GPU devices of each pod, by NAMESPACE/NAME. Raises CallFailed.

    It gives no UID. So a name is left out while it is listed twice, for a pod that is ending and its replacement.
    """
    pods = (await call_once(socket, LIST, LIST.request(), _CALL_SECONDS)).pods
    times = Counter(f"{pod.namespace}/{pod.name}" for pod in pods)
    found: dict[str, Devices] = {}
    for pod in pods:
        devices = {}
        for container in pod.containers:
            ids = [name for each in container.devices if _is_gpu(each.resource) for name in each.ids]
            claimed = (each for claim in container.claims for each in claim.devices if each.driver == NVIDIA)
            if names := sorted({*ids, *(f"{each.pool}/{each.name}" for each in claimed)}):
                devices[container.name] = names
        if devices and times[key := f"{pod.namespace}/{pod.name}"] == 1:
            found[key] = devices
    return found


def _is_gpu(resource: str) -> bool:
    return resource.startswith(mig.PREFIX) or resource.removesuffix(".shared") == nvidia.GPU


def plugin_names(cards: Cards, minors: Mapping[str, int]) -> dict[str, str]:
    """Map each name by which a device plugin may know a card or MIG instance to its UUID. GKE's uses device nodes."""
    names = {uuid: uuid for uuid in cards}
    for uuid, card in cards.items():
        if (minor := minors.get(card.parent or uuid)) is not None:
            names[f"nvidia{minor}/gi{card.site.gpu_instance}" if card.site else f"nvidia{minor}"] = uuid
    return names


def published_names(spec: SliceSpec) -> dict[str, str]:
    """Map POOL/NAME to the UUID, for each device of a ResourceSlice that has one."""
    return {
        f"{spec.pool.name}/{device.name}": uuid
        for device in spec.devices
        for key in _UUID_KEYS
        if key in device.attributes and (uuid := device.attributes[key].string)
    }


def uuid_of(device: str, names: Mapping[str, str]) -> str | None:
    return names.get(device) or names.get(_REPLICA.sub("", device))
