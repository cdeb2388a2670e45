"""Reads what a pod asks for. That is the same for a workload's replicas, and for every version of one pod."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from msgspec import msgpack, structs

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import MAX_AMOUNT, Malformed
from aliquot.manifests.core import node_affinity
from aliquot.manifests.core.containers import (
    LIMIT_ONLY,
    Container,
    apply_resize,
    pod_level_requests,
    read_amounts,
    read_containers,
    sizes_in,
)
from aliquot.manifests.dialects import native
from aliquot.manifests.dialects.dialect import Dialect, Requests
from aliquot.manifests.dialects.registry import DIALECTS, PLACEMENT_ANNOTATIONS, UNCOUNTED, find_resource
from aliquot.manifests.readers.numa import read_numa_requests
from aliquot.model.cards import peak
from aliquot.model.nodes import PODS
from aliquot.model.pod_constraints import NumaRequests
from aliquot.model.pods import Shape

MAX_GPU_CONTAINERS = 64

_NOT_REQUESTED = UNCOUNTED | LIMIT_ONLY
_CONSTRAINERS = [(frozenset(dialect.annotations), dialect.constrain) for dialect in DIALECTS if dialect.constrain]
_LONGEST_KEY = 8192


class PodRequests(NamedTuple):
    """Pods share these, so no part may be changed."""

    shape: Shape
    containers: Sequence[Container]
    names: tuple[str, ...]  # of the containers
    gpu: Requests
    gpu_containers: tuple[str, ...]  # in the order of the shape's requests
    slotless: Sequence[Container]  # they ask for a GPU, but for no resource that a device plugin serves
    numa: NumaRequests | None
    problems: Sequence[str]
    has_unreadable_constraints: bool


@dataclass(unsafe_hash=True, slots=True)
class _Keyed:
    key: bytes
    source: corev1.Pod = field(compare=False)


def read_pod_requests(source: corev1.Pod, *, as_if_installed: bool) -> PodRequests:
    """`as_if_installed` supposes that the webhook has run."""
    source = _anonymous(source)
    try:
        key = msgpack.encode((source.metadata.annotations, source.spec, source.status))
    except (OverflowError, UnicodeError):  # a file may hold any number or text
        return _read(source, as_if_installed)
    return _recall(_Keyed(key, source), as_if_installed) if len(key) <= _LONGEST_KEY else _read(source, as_if_installed)


def _anonymous(source: corev1.Pod) -> corev1.Pod:
    """The pod without what sets it apart from its replicas. Nothing else is read, so equal ones ask for the same."""
    spec, written = source.spec, source.metadata.annotations
    annotations = {key: written[key] for key in written.keys() & PLACEMENT_ANNOTATIONS}
    volumes = [corev1.Volume(projected=volume.projected) for volume in spec.volumes if volume.projected]
    return corev1.Pod(
        corev1.Meta(annotations=annotations),
        structs.replace(spec, node_name=spec.node_name and "any", volumes=volumes, resource_claims=[]),
        sizes_in(source.status),
    )


@lru_cache(maxsize=1024)
def _recall(keyed: _Keyed, as_if_installed: bool) -> PodRequests:
    return _read(keyed.source, as_if_installed)


def _read(source: corev1.Pod, as_if_installed: bool) -> PodRequests:
    spec = source.spec
    problems: list[str] = []
    containers = read_containers(spec, problems)
    if spec.node_name:
        apply_resize(containers, source.status, problems)
    requests = _read_requests(source.metadata.annotations, containers, problems)
    slotless = _slotless(containers, requests)
    if as_if_installed:
        # The kubelet calls a device plugin only for a resource that it serves, so the webhook adds one.
        for container in slotless:
            container.requests[native.SLOT] = 1
        slotless = []
    gpu_containers = tuple(sorted(requests, key=lambda name: (requests[name], name)))
    shape = Shape(_effective_requests(source, containers, problems), tuple(requests[name] for name in gpu_containers))
    is_unreadable = False
    try:
        shape = _constrained(shape, source)
    except Malformed as error:
        problems += [] if spec.node_name else [str(error)]  # they matter to a bound pod only if it is moved
        is_unreadable = True
    names, numa = tuple(container.name for container in containers), read_numa_requests(spec, containers)
    return PodRequests(
        _interned(shape), containers, names, requests, gpu_containers, slotless, numa, problems, is_unreadable
    )


def _slotless(containers: Sequence[Container], requests: Requests) -> list[Container]:
    return [container for container in containers if container.name in requests and not _reaches_a_plugin(container)]


def _reaches_a_plugin(container: Container) -> bool:
    for name, amount in container.requests.items():
        if amount and (resource := find_resource(name)) and resource.advertised:
            return True
    return False


def _constrained(shape: Shape, source: corev1.Pod) -> Shape:
    """Add the pod's node affinity and the dialects' constraints. Raises Malformed."""
    shape = structs.replace(shape, nodes=node_affinity.node_filter(source.spec))
    for keys, constrain in _CONSTRAINERS:
        if not keys.isdisjoint(source.metadata.annotations):
            shape = constrain(shape, source.metadata.annotations)
    return shape


def _read_requests(annotations: dict[str, str], containers: Sequence[Container], problems: list[str]) -> Requests:
    """Read each container's request in whichever dialect it is written. Asking in two is a problem."""
    requests: Requests = {}
    for dialect in DIALECTS:
        if dialect.read_requests and (more := dialect.read_requests(containers, annotations, problems)):
            requests = _merged(requests, more, dialect, containers, problems) if requests else more
    if len(requests) > MAX_GPU_CONTAINERS:
        problems.append(f"{len(requests)} containers ask for a GPU, above the limit of {MAX_GPU_CONTAINERS}")
    return requests


def _merged(
    earlier: Requests, later: Requests, dialect: Dialect, containers: Sequence[Container], problems: list[str]
) -> Requests:
    others = "other resources" if dialect.resources else "resources"
    for name in filter(earlier.__contains__, later):
        problems.append(f"container {name} asks for a GPU both by {dialect.asks_by} and by {others}")
    both = later | earlier
    return {container.name: both[container.name] for container in containers if container.name in both}


def _effective_requests(
    source: corev1.Pod, containers: Sequence[Container], problems: list[str]
) -> tuple[tuple[str, int], ...]:
    """The pod's effective requests, as the kubelet computes them."""
    spec = source.spec
    totals: dict[str, int] = {}
    for container in containers:
        for resource, amount in container.requests.items():
            if resource not in _NOT_REQUESTED:
                totals[resource] = totals.get(resource, 0) + amount
    if spec.init_containers:  # they do not all run at once
        totals = {resource: peak((c.phase, c.requests.get(resource, 0)) for c in containers) for resource in totals}
    overhead = read_amounts(spec.overhead, "spec.overhead", problems)
    if spec.resources:
        limits = {name: value for name, value in spec.resources.limits.items() if name not in LIMIT_ONLY}
        totals = read_amounts(limits, "spec.resources", problems) | totals
        totals |= pod_level_requests(source, overhead, problems)
    for resource, amount in overhead.items():
        totals[resource] = totals.get(resource, 0) + amount
    totals[PODS] = 1
    return tuple(sorted([(resource, min(amount, MAX_AMOUNT)) for resource, amount in totals.items() if amount]))


@lru_cache(maxsize=4096)
def _interned(shape: Shape) -> Shape:
    return shape
