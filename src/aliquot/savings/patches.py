"""Writes the suggested sizes as a shell script that patches the owning workloads.

It uses `kubectl patch`, since `kubectl apply` of a partial manifest, even on the server's side, removes the fields that
an earlier `apply` has set. Each request stays in the dialect in which it was written.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import yaml

from aliquot.cluster.messages.units import plural
from aliquot.manifests.dialects import hami, kai, native, nvidia
from aliquot.model.cards import MAX_CARD_MIB
from aliquot.savings.estimate import Estimate
from aliquot.savings.objects import Json, Objects, Owner, containers_in, field
from aliquot.savings.sizing import Sizing, duration, gives_up_compute

_TEMPLATE = ("spec", "template")
# Where Kubernetes' own kinds have their pod template. They take a strategic merge patch.
_BUILT_IN = {
    **{("apps/v1", kind): _TEMPLATE for kind in ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet")},
    ("v1", "ReplicationController"): _TEMPLATE,
    ("batch/v1", "CronJob"): ("spec", "jobTemplate", *_TEMPLATE),
    ("batch/v1", "Job"): _TEMPLATE,
    ("v1", "Pod"): (),
}
# The other kinds whose template may change while they run. They take a JSON patch.
_CUSTOM = ("LeaderWorkerSet", "RayCluster", "RayService", "InferenceService", "Rollout")
_KSERVE_CONTAINER = "kserve-container"
_FIXED = "its resources cannot change while it runs; put this in its manifest for the next run"
_BY_HAND = {
    "Pod": _FIXED,
    "Job": _FIXED,
    "Notebook": "this restarts it, and not every version of its controller passes the ceiling on to the pod",
}
_GPU_RESOURCES = (nvidia.GPU, hami.MEMORY, hami.PERCENTAGE, hami.CORES)
_MAX_DEPTH = 12  # at which a custom resource's templates are looked for

Sizings = Mapping[str, Sizing]  # by container


class _Patch(NamedTuple):
    owner: Owner
    sizings: Sizings
    body: Json | list[Json]  # a partial manifest, or the operations of a JSON patch
    by_hand: str = ""  # why it is not applied


def as_patches(estimate: Estimate, objects: Objects, kubectl_flags: Sequence[str]) -> Iterator[str]:
    """Yield the script's lines. What cannot be applied to a running workload is written as a comment."""
    by_owner: dict[Owner, dict[str, Sizing]] = defaultdict(dict)
    for sizing, _ in estimate.wastes():
        by_owner[sizing.owner][sizing.container] = sizing
    patches = [_patch(owner, sizings, objects.body_of(owner) or {}) for owner, sizings in by_owner.items()]
    by_hand = sum(bool(patch.by_hand) for patch in patches)
    yield "#!/bin/sh"
    yield f"# {plural(len(patches) - by_hand, 'workload')} to patch, and {by_hand} to change by hand."
    if patches:
        yield "# Install Aliquot first: without it these pods would not start."
    if len(patches) > by_hand:
        yield "# Most workloads restart their pods when they are patched. To try it: sh FILE --dry-run=server"
    for owner, sizings, body, cause in sorted(patches, key=lambda patch: bool(patch.by_hand)):
        yield ""
        if cause:
            yield f"# Change {owner} by hand: {cause}."
        for name, sizing in sizings.items():
            granted, past = max(each.granted_mib for each in sizing.members), sizing.past
            yield f"# {name} has {granted} MiB, and used at most {past.peak_mib} in {duration(past.seconds)}."
        lines = yaml.safe_dump(body, sort_keys=False).splitlines()
        if cause:
            yield from (f"#   {line}" for line in lines)
            continue
        target = f"{owner.kind.lower()}.{owner.api_version.rpartition('/')[0]}".rstrip(".") + f"/{owner.name}"
        flags = [f"--namespace={owner.namespace}", *kubectl_flags, *(["--type=json"] if isinstance(body, list) else [])]
        yield f"kubectl patch {shlex.join([target, *flags])} \"$@\" --patch-file=/dev/stdin <<'EOF'"
        yield from (*lines, "EOF")


def _patch(owner: Owner, sizings: Sizings, body: Json) -> _Patch:
    of_pod: Json = {}
    for sizing in sizings.values():
        of_pod = _template_change(msgspec.to_builtins(sizing.members[0].source), sizings) or of_pod
    if (path := _BUILT_IN.get((owner.api_version, owner.kind))) is not None:
        template = field(body, *path)
        if change := _template_change(template, sizings) if template else of_pod:
            for key in reversed(path):
                change = {key: change}
            return _Patch(owner, sizings, _manifest(owner, change), _BY_HAND.get(owner.kind, ""))
    elif owner.kind == "Notebook":  # its template has no metadata
        change = of_pod | {"spec": {"template": {"spec": field(of_pod, "spec")}}}
        return _Patch(owner, sizings, _manifest(owner, change), _BY_HAND[owner.kind])
    elif owner.kind in _CUSTOM and (operations := list(_custom_operations(body.get("spec"), "/spec", sizings))):
        return _Patch(owner, sizings, operations)
    return _Patch(owner, sizings, of_pod, "give its pods these fields, from its next run if it is a job")


def _manifest(owner: Owner, change: Json) -> Json:
    metadata = {"name": owner.name, "namespace": owner.namespace} | field(change, "metadata")
    return {"apiVersion": owner.api_version, "kind": owner.kind, "metadata": {}} | change | {"metadata": metadata}


def _asks_for_gpu(container: Json) -> bool:
    return any(
        name in field(container, "resources", side) for side in ("limits", "requests") for name in _GPU_RESOURCES
    )


def _template_change(template: Json, sizings: Sizings) -> Json:
    """The fields to set in a pod template. It is empty if the template has none of these containers."""
    written, annotations, spec = field(template, "metadata", "annotations"), {}, defaultdict(list)
    for key in ("containers", "initContainers"):
        for container in containers_in(field(template, "spec"), [key]):
            if (sizing := sizings.get(str(container.get("name")))) is None:
                continue
            if _asks_for_gpu(container):
                spec[key].append({"name": sizing.container, "resources": _resources(container, sizing)})
            elif kai.FRACTION in written:
                annotations[kai.FRACTION] = f"{sizing.percent / 100:g}"
            elif kai.MEMORY in written:
                annotations[kai.MEMORY] = str(sizing.memory_mib)
            else:
                continue
            annotations[native.CEILING] = "card" if sizing.ceiling_mib == MAX_CARD_MIB else str(sizing.ceiling_mib)
    return {"metadata": {"annotations": annotations}} | ({"spec": dict(spec)} if spec else {}) if annotations else {}


def _resources(container: Json, sizing: Sizing) -> Json:
    limits, requests = (field(container, "resources", side) for side in ("limits", "requests"))
    amounts = {hami.MEMORY: str(sizing.memory_mib)}
    if any(map(gives_up_compute, sizing.members)) and (limits | requests).keys() & {hami.CORES, hami.PERCENTAGE}:
        amounts[hami.CORES] = "0"
    # An extended resource's request must equal its limit.
    repeated = {name: amount for name, amount in amounts.items() if name in requests}
    return {"limits": amounts} | ({"requests": repeated} if repeated else {})


def _custom_operations(value: Any, path: str, sizings: Sizings) -> Iterator[Json]:
    """Find the pod templates in a part of a custom resource, and yield the operations that change them."""
    if path.count("/") > _MAX_DEPTH or not isinstance(value, dict | list):
        return
    if isinstance(value, dict) and containers_in(field(value, "spec")):
        yield from _operations(value, path, _template_change(value, sizings))
    elif isinstance(value, dict) and (containers_in(value) or field(value, "model")):
        yield from _operations(value, path, _component_change(value, sizings))
    else:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _custom_operations(inner, _pointer(path, key), sizings)


def _component_change(component: Json, sizings: Sizings) -> Json:
    """`_template_change` for one of KServe's components, which has its pod's fields inline, or a model's."""
    model = field(component, "model")
    spec = {"containers": [model | {"name": _KSERVE_CONTAINER}]} if model else component
    change = _template_change({"metadata": component, "spec": spec}, sizings)
    if model and "spec" in change:
        return field(change, "metadata") | {"model": {"resources": change["spec"]["containers"][0]["resources"]}}
    return field(change, "metadata") | field(change, "spec")


def _operations(present: Json, path: str, change: Json) -> Iterator[Json]:
    """Yield what lays the change over the present fields. It fails if a container is no longer where it was."""
    for key, value in change.items():
        inner = _pointer(path, key)
        if isinstance(value, list):
            by_name = {each["name"]: each for each in value}
            for at, container in enumerate(present[key]):
                if isinstance(container, dict) and (changed := by_name.get(str(container.get("name")))):
                    yield {"op": "test", "path": f"{inner}/{at}/name", "value": changed["name"]}
                    yield from _operations(container, f"{inner}/{at}", {"resources": changed["resources"]})
        elif isinstance(value, dict) and isinstance(present.get(key), dict):
            yield from _operations(present[key], inner, value)
        else:
            yield {"op": "add", "path": inner, "value": value}


def _pointer(path: str, key: object) -> str:
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
