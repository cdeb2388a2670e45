"""The pods that workloads would create, where none of their pods is in the input."""

from collections.abc import Iterator

from msgspec import structs

from aliquot.manifests import objects
from aliquot.manifests.inputs import Found, Inputs

MAX_REPLICAS = 200_000

_Ref = tuple[str, str, str]  # kind, namespace, name


def expand_workloads(inputs: Inputs) -> None:
    """Add their pods to `inputs.pods`."""
    workloads = {
        (kind, found.object.metadata.namespace, found.object.metadata.name): found
        for kind, shelf in inputs.workloads.items()
        for found in shelf.values()
    }
    present = {ref for found in inputs.pods.values() for ref in _makers(found.object, workloads)}
    for ref, found in sorted(workloads.items()):
        managed = any(owner in workloads for owner in _owners(found.object.metadata))
        if ref not in present and not managed:
            _add_pods(inputs, ref[0], found)


def _owners(meta: objects.Meta) -> list[_Ref]:
    return [(owner.kind, meta.namespace, owner.name) for owner in meta.owner_references]


def _makers(pod: objects.Pod, workloads: dict[_Ref, Found[objects.Workload]]) -> Iterator[_Ref]:
    """The workloads that the pod belongs to."""
    meta = pod.metadata
    for owner in _owners(meta):
        yield owner
        if owner in workloads:
            yield from _owners(workloads[owner].object.metadata)
        elif owner[0] == "ReplicaSet":  # a dump often leaves these out; one is named <deployment>-<hash>
            yield "Deployment", meta.namespace, owner[2].rpartition("-")[0]
    if meta.owner_references:
        return
    # Written by hand: it belongs to a workload whose name begins its own, and whose labels it has.
    for stem in (meta.name.rsplit("-", cuts)[0] for cuts in (1, 2)):
        for kind in ("Deployment", "ReplicaSet", "StatefulSet", "Job"):
            found = workloads.get((kind, meta.namespace, stem))
            labels = found.object.spec.template.metadata.labels if found else {}
            if labels and stem != meta.name and labels.items() <= meta.labels.items():
                yield kind, meta.namespace, stem


def _add_pods(inputs: Inputs, kind: str, found: Found[objects.Workload]) -> None:
    workload, problem = found.object, found.problem
    meta, template = workload.metadata, workload.spec.template
    count = _job_pods(workload) if kind == "Job" else workload.spec.replicas
    if not 0 <= count <= MAX_REPLICAS:
        problem = f"its {kind} asks for {count} pods; the limit is 0 to {MAX_REPLICAS}"
        count = 1
    claims = [
        objects.Volume(claim.metadata.name, persistent_volume_claim=objects.Wire())
        for claim in workload.spec.volume_claim_templates
    ]
    owner = objects.Owner(kind, meta.name, meta.uid, controller=True)
    for number in range(count):
        name = f"{meta.name}-{number}"
        while f"{meta.namespace}/{name}" in inputs.pods:
            name += f"-{kind.lower()}"
        pod = objects.Pod(
            objects.Meta(
                name,
                namespace=meta.namespace,
                labels=template.metadata.labels,
                annotations=template.metadata.annotations,
                owner_references=[owner],
                creation_timestamp=meta.creation_timestamp,
            ),
            structs.replace(template.spec, volumes=template.spec.volumes + claims),
        )
        inputs.pods[f"{meta.namespace}/{name}"] = Found(pod, found.source, problem)


def _job_pods(job: objects.Workload) -> int:
    ended = any(c.type in ("Complete", "Failed") and c.status.lower() == "true" for c in job.status.conditions)
    if ended or job.spec.suspend:
        return 0
    if job.spec.completions is None:
        return 0 if job.status.succeeded else job.spec.parallelism
    return min(job.spec.parallelism, max(job.spec.completions - job.status.succeeded, 0))
