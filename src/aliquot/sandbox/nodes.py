"""The sandbox's GPU nodes, as they are before an agent has described their cards."""

from typing import Any, NamedTuple

from aliquot.manifests import nvidia


class Machine(NamedTuple):
    name: str
    model: str
    memory_mib: int  # of each card, less the driver's reserve
    cards: int


FLEET = (
    Machine("gpu-a100", "NVIDIA A100-SXM4-80GB", 81000, 8),
    Machine("gpu-l40s", "NVIDIA L40S", 45000, 2),
    Machine("gpu-t4", "Tesla T4", 15000, 2),
)


def node_object(name: str, model: str) -> dict[str, Any]:
    room = {"cpu": "64", "memory": "512Gi", "pods": "250"}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", nvidia.PRODUCT: model.replace(" ", "-")}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True", "reason": "StandIn"}],
        },
    }
