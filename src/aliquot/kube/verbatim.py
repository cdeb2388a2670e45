"""Edits a ResourceClaim's finalizers, annotations or consumers, and leaves every other byte as it is.

A claim's opaque parameters are stored as the text that its author sent, and may not change. Any write in JSON spaces
and sorts that text anew, and is then refused. Only protobuf carries it through.
"""

from collections.abc import Mapping
from typing import Any

from aliquot.kube.api import PROTOBUF, Api, Params
from aliquot.kube.protobuf import message_classes

_MAGIC = b"k8s\0"
_CLASSES = message_classes(
    {
        "Envelope": {"claim": (2, "Claim")},
        "Claim": {"metadata": (1, "Meta"), "status": (3, "Status")},
        "Meta": {
            "uid": (5, "string"),
            "resourceVersion": (6, "string"),
            "annotations": (12, "[Entry]"),
            "finalizers": (14, "[string]"),
        },
        "Entry": {"key": (1, "string"), "value": (2, "string")},
        "Status": {"reservedFor": (2, "[Consumer]")},
        "Consumer": {"apiGroup": (1, "string"), "resource": (3, "string"), "name": (4, "string"), "uid": (5, "string")},
    }
)


async def patch_claim(api: Api, path: str, patch: Mapping[str, Any], params: Params, seconds: float) -> None:
    """Apply a merge patch to a claim through protobuf. It may set only the fields in `_CLASSES`."""
    stored = await api.request("GET", path, media_type=PROTOBUF, seconds=seconds)
    envelope = _CLASSES["Envelope"].FromString(stored.removeprefix(_MAGIC))
    meta = dict(patch["metadata"])
    for key, value in meta.pop("annotations", {}).items():
        envelope.claim.metadata.annotations.add(key=key, value=value)  # the last entry of a key counts
    patch = {**patch, "metadata": meta}
    for section, fields in patch.items():
        for field in fields:
            getattr(envelope.claim, section).ClearField(field)
    envelope.claim.MergeFrom(_CLASSES["Claim"](**patch))
    body = _MAGIC + envelope.SerializeToString()
    await api.request("PUT", path, body, params=params, media_type=PROTOBUF, seconds=seconds)
