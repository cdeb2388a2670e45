"""A pod's containers, with when each runs and what it asks of the kubelet."""

from typing import NamedTuple

from aliquot.manifests.api import corev1
from aliquot.manifests.api.values import Malformed, amount
from aliquot.model.cards import APP, ContainerPhase
from aliquot.model.nodes import CPU, MEMORY

PIDS = "pids"
LIMIT_ONLY = frozenset({PIDS, "swap"})  # a limit on these is no request, and no node counts them
_RESIZE_PENDING = "PodResizePending"


class Container(NamedTuple):
    name: str
    phase: ContainerPhase
    limits: dict[str, int]
    requests: dict[str, int]  # filled in from the limits, as the API server does

    def wants(self, resource: str) -> int | None:
        """The amount of a device resource: its limit, or else its request."""
        return self.limits.get(resource, self.requests.get(resource))


def read_containers(spec: corev1.PodSpec, problems: list[str]) -> list[Container]:
    """Read the containers, init containers first. An unreadable amount is left out, and added to `problems`."""
    phases = [
        ContainerPhase(at, transient=init.restart_policy != "Always") for at, init in enumerate(spec.init_containers)
    ]
    phases += [APP] * len(spec.containers)
    containers = []
    for phase, container in zip(phases, spec.all_containers, strict=True):
        place = f"container {container.name}"
        limits = read_amounts(container.resources.limits, place, problems)
        requests = limits | read_amounts(container.resources.requests, place, problems)
        containers.append(Container(container.name, phase, limits, requests))
    names = [container.name for container in containers]
    if not spec.containers:
        problems.append("spec.containers is empty")
    elif len(set(names)) < len(names) or "" in names:
        problems.append("each container needs a name of its own")
    return containers


def apply_resize(containers: list[Container], status: corev1.PodStatus, problems: list[str]) -> None:
    """Give a container that is being resized the larger of its two sizes, unless the new one has been refused."""
    statuses = {each.name: each for each in status.all_containers}
    if not statuses:
        return
    is_refused = _is_resize_refused(status)
    for container in containers:
        actual = statuses.get(container.name)
        if actual is None or actual.resources is None or container.phase.transient:
            continue
        place = f"the status of container {container.name}"
        sizes = [
            read_amounts(each, place, problems) for each in (actual.resources.requests, actual.allocated_resources)
        ]
        for resource in (CPU, MEMORY):
            wanted = 0 if is_refused else container.requests.get(resource, 0)
            container.requests[resource] = max(wanted, *(size.get(resource, 0) for size in sizes))


def pod_level_requests(source: corev1.Pod, overhead: dict[str, int], problems: list[str]) -> dict[str, int]:
    """The requests in `spec.resources`, resized as by `apply_resize`. The sizes in the status include the overhead."""
    spec, status = source.spec, source.status
    requests = read_amounts(spec.resources.requests, "spec.resources", problems) if spec.resources else {}
    if not (requests and spec.node_name):
        return requests
    written = (status.resources.requests if status.resources else {}), status.allocated_resources
    sizes = [read_amounts(each, "the pod's status", problems) for each in written]
    for resource in requests.keys() & {CPU, MEMORY}:
        if held := [size[resource] - overhead.get(resource, 0) for size in sizes if resource in size]:
            requests[resource] = max(0 if _is_resize_refused(status) else requests[resource], *held)
    return requests


def sizes_in(status: corev1.PodStatus) -> corev1.PodStatus:
    """The parts of a pod's status that `apply_resize` and `pod_level_requests` read."""
    return corev1.PodStatus(
        container_statuses=[
            corev1.ContainerStatus(each.name, resources=each.resources, allocated_resources=each.allocated_resources)
            for each in status.all_containers
        ],
        resources=status.resources,
        allocated_resources=status.allocated_resources,
        conditions=[each for each in status.conditions if each.type == _RESIZE_PENDING],
    )


def _is_resize_refused(status: corev1.PodStatus) -> bool:
    return any(each.type == _RESIZE_PENDING and each.reason == "Infeasible" for each in status.conditions)


def read_amounts(written: dict[str, corev1.Quantity], place: str, problems: list[str]) -> dict[str, int]:
    amounts = {}
    for resource, value in written.items():
        try:
            amounts[resource] = amount(resource, value)
        except Malformed as error:
            problems.append(f"{place}: {error}")
    return amounts
