"""A node's cards and the kubelet's checkpoint, for tests of the agent's modules."""

import base64
import json

from aliquot.agent.kubelet.checkpoint import FILE_NAME
from aliquot.model.cards import Card

CARDS = {f"GPU-{index}": Card(f"GPU-{index}", index, "T4", 16000) for index in range(3)}
TOKEN = f"t{'0' * 32}"


def write_checkpoint(folder, **fields):
    name = f"aliquot.io/share={TOKEN}".encode()
    reply = bytes([5 << 3 | 2, len(name) + 2, 1 << 3 | 2, len(name)]) + name  # field 5, and within it field 1
    entry = {"PodUID": "u", "ContainerName": "c", "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ["a", "b"]}}
    entry |= {"AllocResp": base64.b64encode(reply).decode()} | fields
    (folder / FILE_NAME).write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}, "Checksum": 1}))
