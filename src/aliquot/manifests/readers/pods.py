"""Reads a Pod into the model. It never raises: what is wrong with a pod stays with that pod."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import structs

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import Malformed
from aliquot.manifests.core.containers import Container
from aliquot.manifests.core.pod_affinity import read_pod_constraints
from aliquot.manifests.dialects import native
from aliquot.manifests.dialects.dialect import Requests
from aliquot.manifests.dialects.idle_mark import read_idle_since
from aliquot.manifests.dialects.nvidia import GPU
from aliquot.manifests.dialects.registry import DIALECTS
from aliquot.manifests.readers import allocations
from aliquot.manifests.readers.container_starts import has_started
from aliquot.manifests.readers.pod_requests import read_pod_requests
from aliquot.manifests.vendors import registry as vendors
from aliquot.manifests.vendors.pod_cards import slice_problem, vendor_uses, with_vendor_requests
from aliquot.model.pods import Pod, PodState, Readiness
from aliquot.model.times import seconds
from aliquot.model.unschedulable import Gated, PodProblem, Reason, Unschedulable

_AMENDERS = [dialect.amend_pod for dialect in DIALECTS if dialect.amend_pod]


def read_pod(
    source: corev1.Pod, problems: list[str], *, as_if_installed: bool, accelerators: tuple[str, ...] = ()
) -> Pod:
    """Read a pod by itself, without its job, claims or volumes. `as_if_installed` supposes that the webhook has run.

    `problems` holds what is already known to be wrong with the object, and gains what is found here.
    Without `accelerators`, other vendors' cards are resources like any other.
    """
    meta, spec = source.metadata, source.spec
    read = read_pod_requests(source, as_if_installed=as_if_installed)
    shape, containers, requests, slotless = read.shape, read.containers, read.gpu, read.slotless
    problems += read.problems
    constraints = None
    try:
        constraints = read_pod_constraints(source)
    except Malformed as error:
        problems.append(str(error))
    pod = Pod(
        meta.uid,
        meta.namespace,
        meta.name,
        shape,
        gpu_containers=read.gpu_containers,
        containers=read.names,
        labels=meta.labels,
        constraints=constraints,
        numa_requests=read.numa,
        priority=spec.priority or 0,
        created=seconds(meta.creation_timestamp) if meta.creation_timestamp else 0.0,
    )
    for amend in _AMENDERS:
        pod = amend(pod, source, containers, problems)
    of_vendor: Requests = {}
    if asked := vendors.asked(shape.resources, accelerators):
        pod, of_vendor = with_vendor_requests(pod, asked, containers, meta.annotations)
    sliced = slice_problem(pod.shape, asked) if asked else None
    if source.status.phase == "Succeeded":
        return structs.replace(pod, state=PodState.SUCCEEDED)
    if not spec.node_name:
        return structs.replace(
            pod,
            blocked=_blocked(source, [] if sliced else slotless, problems) or sliced,
            stale_record=allocations.has_allocation(meta.annotations),
            nomination=(nomination := allocations.read_nomination(source, requests or of_vendor)),
            foreign_nominated_node="" if nomination else source.status.nominated_node_name,
            movable=True,
            readiness=Readiness.STARTING,
        )
    started = source.status.start_time or _scheduled_at(source.status)
    uses = () if of_vendor else allocations.read_card_uses(meta, containers, requests, problems)
    is_recorded = allocations.has_allocation(meta.annotations) or any(use.group for use in uses)
    is_unclear = problems or slotless or sliced or read.has_unreadable_constraints
    return structs.replace(
        pod,
        state=PodState.TERMINATING if meta.deletion_timestamp else PodState.RUNNING,
        node=spec.node_name,
        card_uses=uses + vendor_uses(pod.shape, of_vendor) if asked else uses,
        lacks_grant=bool(requests) and not (is_recorded or has_started(source.status, requests)),
        started=seconds(started) if started else pod.created,
        leaves_by=seconds(meta.deletion_timestamp) if meta.deletion_timestamp else None,
        evicted_at=_evicted_at(source) if meta.deletion_timestamp else None,
        nomination=allocations.read_own_move(meta) if meta.deletion_timestamp else None,
        was_moved=native.was_moved(meta.annotations),
        movable=not (is_unclear or native.was_resized(meta.annotations)),
        readiness=_readiness(source.status),
        idle_since=read_idle_since(meta.annotations),
    )


def read_foreign_nomination(source: corev1.Pod, accelerators: tuple[str, ...]) -> Pod:
    """Make a placeholder for the capacity to which another scheduler has nominated its pod."""
    node = source.status.nominated_node_name
    meta = structs.replace(source.metadata, annotations=allocations.without_allocation(source.metadata.annotations))
    bound = corev1.Pod(meta, structs.replace(source.spec, node_name=node))
    pod = read_pod(bound, [], as_if_installed=False, accelerators=accelerators)
    shape = structs.replace(pod.shape, claims=())
    return structs.replace(
        pod,
        shape=shape,
        claims=(),
        allocations={},
        remote_containers=(),
        lacks_grant=False,
        state=PodState.MOVED,
        foreign_nominated_node=node,
        placeholder=True,
    )


def slotless_containers(source: corev1.Pod) -> set[str]:
    """The containers that ask for a GPU, but for no resource that a device plugin serves."""
    return {each.name for each in read_pod_requests(source, as_if_installed=False).slotless}


def _scheduled_at(status: corev1.PodStatus) -> datetime | None:
    for each in status.conditions:
        if each.type == "PodScheduled":
            return each.last_transition_time
    return None


def _evicted_at(source: corev1.Pod) -> float | None:
    """When the Eviction API marked the pod. It does not record who called it."""
    for each in source.status.conditions:
        if (each.type, each.status, each.reason) == ("DisruptionTarget", "True", "EvictionByEvictionAPI"):
            time = each.last_transition_time or source.metadata.deletion_timestamp
            return seconds(time) if time else None
    return None


def _readiness(status: corev1.PodStatus) -> Readiness:
    """A pod that was written by hand, with no phase or no Ready condition, is taken to be ready."""
    if status.phase == "Pending":
        return Readiness.STARTING
    is_unready = any(each.type == "Ready" and each.status.lower() != "true" for each in status.conditions)
    return Readiness.UNREADY if is_unready else Readiness.READY


def _blocked(source: corev1.Pod, slotless: Sequence[Container], problems: list[str]) -> Unschedulable | None:
    if source.metadata.deletion_timestamp:
        return Unschedulable(Reason.TERMINATING)
    if gates := source.spec.scheduling_gates:
        return Gated(Reason.GATED, tuple(gate.name for gate in gates))
    if problems:
        return PodProblem(Reason.INVALID, problems[0])
    if slotless:
        cause = f"container {slotless[0].name} asks for part of a card with neither {GPU} nor {native.SLOT}"
        return PodProblem(Reason.NO_SLOT, f"{cause}; add `{native.SLOT}: 1` to its limits")
    return None
