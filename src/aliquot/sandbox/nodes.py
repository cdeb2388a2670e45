"""The stand-in GPU nodes, described as Aliquot's agent would describe them."""

from typing import Any

from aliquot.manifests import native, nvidia
from aliquot.model.cards import Card

# Name, model, MiB of each card, number of cards.
FLEET = (
    ("gpu-a100", "NVIDIA A100-SXM4-80GB", 81000, 4),
    ("gpu-l40s", "NVIDIA L40S", 45000, 2),
    ("gpu-t4", "Tesla T4", 15000, 2),
)


def gpu_node(name: str, model: str, memory_mib: int, count: int) -> dict[str, Any]:
    cards = [Card(f"GPU-{name.removeprefix('gpu-')}-{index}", index, model, memory_mib) for index in range(count)]
    slots = str(sum(card.slots for card in cards))
    room = {"cpu": "64", "memory": "512Gi", "pods": "250", nvidia.GPU: slots, native.SLOT: slots}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", nvidia.PRODUCT: model.replace(" ", "-")}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": {native.CARDS: native.write_cards(cards)}},
        "status": {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True", "reason": "StandIn"}],
        },
    }
