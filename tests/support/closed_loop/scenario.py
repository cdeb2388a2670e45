"""What a run is made of: Kubernetes objects, and how the cluster around the scheduler behaves."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

from tests.support.builders.objects import owned_by

GRACE_SECONDS = 30  # Kubernetes' default termination grace period
NEVER = math.inf


class Returns(StrEnum):
    """When a pod's owner makes it again."""

    AT_ONCE = "at once"  # a second after it starts to terminate, as a ReplicaSet does
    LATE = "late"  # a second after it is gone, as a StatefulSet does
    BACKING_OFF = "backing off"  # ten seconds after it is gone, as a Job does that waits for its pod to fail
    NEVER = "never"


class Restarts(StrEnum):
    """When the engine is thrown away, and made afresh from the objects."""

    NEVER = "never"
    SOMETIMES = "sometimes"  # after one step in five
    ALWAYS = "always"  # after every step


@dataclass(frozen=True)
class Workload:
    """Copies of one pod. Times are seconds from the start of the run."""

    pod: dict
    replicas: int = 1
    claim: dict | None = None  # each pod gets a copy of this ResourceClaim
    group: dict | None = None  # the PodGroup that the pod names
    arrives: float = 0
    runs_for: float = NEVER  # a gang ends as a whole, this long after it last reached its minimum
    repeats_until: float = 0  # until then, each pod that ends is followed by a new job
    deleted_after: float = NEVER
    returns: Returns = Returns.AT_ONCE
    exits_in: float = GRACE_SECONDS  # once it terminates; a pod that takes longer than its grace period hangs
    busy_for: float = NEVER  # each pod is idle from this long after it starts or wakes
    idle_for: float = NEVER  # and wakes again after this long

    @property
    def name(self):
        return self.pod["metadata"]["name"]

    @property
    def min_member(self):
        return self.group["spec"]["minMember"] if self.group else 1


def replica(pod, **behaviour):
    """The only pod of a ReplicaSet of the same name."""
    return Workload(owned_by(pod, "ReplicaSet", pod["metadata"]["name"]), **behaviour)


@dataclass(frozen=True)
class NodeDeath:
    """The node is not ready from `at`. Five minutes later its pods are deleted, and hang until it is removed."""

    node: str
    at: float
    removed_after: float = NEVER


@dataclass(frozen=True)
class Scenario:
    objects: tuple[dict, ...]  # all but the workloads
    workloads: tuple[Workload, ...]  # in order of arrival; any iterable will do for one run
    deaths: tuple[NodeDeath, ...] = ()
    restarts: Restarts = Restarts.NEVER
    patience: int = 1  # multiplies the checker's bounds on starving and on late evictions, and the length of the run
    grace: int = GRACE_SECONDS  # every pod's termination grace period

    def drawn_out(self, times):
        """The same with more patience, and streams of jobs that last longer by as much."""
        workloads = tuple(replace(each, repeats_until=each.repeats_until * times) for each in self.workloads)
        return replace(self, workloads=workloads, patience=times)

    def with_grace(self, seconds):
        """The same with another grace period. Pods that took all of theirs still do, and the rest hang for as long."""
        more = seconds - self.grace
        workloads = (
            replace(each, exits_in=each.exits_in + more * (each.exits_in >= self.grace)) for each in self.workloads
        )
        return replace(self, workloads=tuple(workloads), grace=seconds)

    @classmethod
    def of(cls, objects, restarts=Restarts.NEVER, **behaviour):
        """A cluster as it stands. Its pods may be bound, and behave as `Workload`'s fields say."""
        groups = {each["metadata"]["name"]: each for each in objects if each["kind"] == "PodGroup"}
        workloads = []
        for pod in (each for each in objects if each["kind"] == "Pod"):
            group = groups.get(pod["metadata"].get("annotations", {}).get("pod-group-name"))
            no_owner = {} if pod["metadata"].get("ownerReferences") else {"returns": Returns.NEVER}
            workloads.append(Workload(pod, group=group, **behaviour | no_owner))
        others = tuple(each for each in objects if each["kind"] not in ("Pod", "PodGroup"))
        return cls(others, tuple(workloads), restarts=restarts)
