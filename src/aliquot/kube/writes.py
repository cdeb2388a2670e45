"""Writes to pods, and events about pods, their owners and nodes."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from aliquot.kube.api import Api, ApiError, pod_path
from aliquot.kube.watch import version_of
from aliquot.model.times import timestamp

# The API server abandons a Binding this long after it arrives. The network may hold it for longer.
BIND_SECONDS = 5
FENCE = "aliquot.io/fence"
_MAX_MESSAGE_CHARS = 1000


class PodVersion(NamedTuple):
    """One version of one pod. A write that names it fails if the pod has since changed or been replaced."""

    namespace: str
    name: str
    uid: str
    version: str = ""  # empty for a write that any version of the pod may take

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def path(self) -> str:
        return pod_path(self.namespace, self.name)

    @property
    def preconditions(self) -> dict[str, str]:
        return {"uid": self.uid, "resourceVersion": self.version} if self.version else {"uid": self.uid}


def now() -> str:
    return timestamp(time.time())


async def bind(api: Api, pod: PodVersion, node: str, annotations: dict[str, str]) -> None:
    """Bind the pod. The node and the annotations land in one write."""
    binding = {
        "metadata": {"name": pod.name, "annotations": annotations, **pod.preconditions},
        "target": {"kind": "Node", "name": node},
    }
    await api.request("POST", f"{pod.path}/binding", binding, lands_within=BIND_SECONDS, seconds=BIND_SECONDS + 1)


async def fence(api: Api, pod: PodVersion) -> None:
    """Move the pod past this version, so that a Binding still on its way can no longer land."""
    await annotate(api, pod, {FENCE: pod.version})


async def annotate(api: Api, pod: PodVersion, annotations: Mapping[str, str | None]) -> None:
    patch = {"metadata": {"annotations": annotations, **pod.preconditions}}
    await api.request("PATCH", pod.path, patch, lands_within=BIND_SECONDS, seconds=BIND_SECONDS + 1)


async def set_finalizer(
    api: Api, pod: PodVersion, finalizer: str, annotations: Mapping[str, str | None], *, present: bool
) -> str:
    """Add or remove one finalizer. The annotations land in the same write. Returns the pod's new resourceVersion."""
    key = "finalizers" if present else "$deleteFromPrimitiveList/finalizers"
    patch = {"metadata": {key: [finalizer], "annotations": annotations, **pod.preconditions}}
    return version_of(await api.request("PATCH", pod.path, patch, lands_within=BIND_SECONDS, seconds=BIND_SECONDS + 1))


async def label(api: Api, pod: PodVersion, labels: Mapping[str, str]) -> None:
    await api.request("PATCH", pod.path, {"metadata": {"labels": labels, **pod.preconditions}})


async def mark_unscheduled(api: Api, pod: PodVersion, reason: str, message: str, *, first: bool) -> str:
    """Set the PodScheduled condition to False. Returns the pod's new resourceVersion."""
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    if first:
        condition["lastTransitionTime"] = now()
    patch = {"metadata": pod.preconditions, "status": {"conditions": [condition]}}
    return version_of(await api.request("PATCH", f"{pod.path}/status", patch))


async def nominate(api: Api, pod: PodVersion, node: str | None, annotations: Mapping[str, str | None]) -> str:
    """Set nominatedNodeName, or clear it with None. Returns the pod's new resourceVersion."""
    patch = {"metadata": {**pod.preconditions, "annotations": annotations}, "status": {"nominatedNodeName": node}}
    return version_of(await api.request("PATCH", f"{pod.path}/status", patch))


async def record_claims(api: Api, pod: PodVersion, status: Mapping[str, object], *, fence: bool) -> bytes:
    """Set fields of the pod's status that tell the kubelet of its claims, and return the pod.

    With `fence` it moves past this version, even if the fields were so already.
    """
    metadata = {"annotations": {FENCE: pod.version} if fence else {}, **pod.preconditions}
    return await api.request("PATCH", f"{pod.path}/status", {"metadata": metadata, "status": status})


async def evict(api: Api, pod: PodVersion, *, dry_run: bool) -> None:
    """Evict through the Eviction API, which honours disruption budgets. A pod that is gone already is no error."""
    options = {
        "preconditions": pod.preconditions,
        "dryRun": ["All"] if dry_run else [],
    }
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options}
    try:
        await api.request("POST", f"{pod.path}/eviction", eviction, params={"dryRun": "All"} if dry_run else None)
    except ApiError as error:
        replaced = error.status == 409 and "UID" in str(error)
        if error.status != 404 and not replaced:
            raise


async def record_event(api: Api, pod: PodVersion, reason: str, message: str, *, warning: bool) -> None:
    subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    await _record(api, subject, reason, message, warning=warning)


async def record_node_event(api: Api, node: str, reason: str, message: str, *, warning: bool) -> None:
    """Record an event. As in the kubelet's, the node's name is its UID, so `kubectl describe node` lists it."""
    await _record(api, {"kind": "Node", "name": node, "uid": node}, reason, message, warning=warning)


async def record_owner_event(
    api: Api, owner: Mapping[str, Any], reason: str, message: str, *, warning: bool = True
) -> None:
    """Record an event about an object, which is given as the API server returned it."""
    subject = {key: owner["metadata"][key] for key in ("namespace", "name", "uid")}
    await _record(api, subject | {key: owner[key] for key in ("apiVersion", "kind")}, reason, message, warning=warning)


async def _record(api: Api, subject: dict[str, str], reason: str, message: str, *, warning: bool) -> None:
    moment = now()
    event = {
        "metadata": {"generateName": f"{subject['name'][:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": "v1", **subject},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_MESSAGE_CHARS],
        "source": {"component": "aliquot"},
        "count": 1,
        "firstTimestamp": moment,
        "lastTimestamp": moment,
    }
    await api.request("POST", f"/api/v1/namespaces/{subject.get('namespace', 'default')}/events", event)
