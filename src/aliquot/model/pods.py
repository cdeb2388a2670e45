"""The parts of a pod that matter to scheduling, and the decision to place one."""

import re
from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from itertools import chain

from msgspec import Struct, structs

from aliquot.model.cards import APP, MAX_CARDS_PER_NODE, WHOLE_CARD, CardUse, GpuRequest, Grant
from aliquot.model.claims import Allocation, ClaimSpec
from aliquot.model.jobs import CARDS, Job
from aliquot.model.nodes import CPU, Node
from aliquot.model.pod_constraints import NumaRequests, PodConstraints
from aliquot.model.policy import Preference
from aliquot.model.remote import RemoteRequest, Server
from aliquot.model.selectors import CardFilter, NodeFilter
from aliquot.model.unschedulable import Unschedulable


class Shape(Struct, frozen=True, cache_hash=True):
    """All that decides where a pod fits and which node is best. Pods of one shape share filter and score results."""

    resources: tuple[tuple[str, int], ...] = ()  # what the kubelet counts, sorted by name
    gpu_requests: tuple[GpuRequest, ...] = ()  # sorted, so that the order of app containers cannot matter
    nodes: NodeFilter = NodeFilter()
    cards: CardFilter = CardFilter()
    same_numa: bool = False  # each container's cards share a NUMA node
    unshared: bool = False  # each container wants cards that nothing else uses yet
    preference: Preference = Preference()
    claims: tuple[ClaimSpec, ...] = ()  # the last may be for a remote server
    claim_gpu_limits: tuple[tuple[str, int], ...] = ()  # by model, if quota limits its claims to so much GPU
    # For each resource that a pod with claims sets at pod level, what its containers leave of that for its devices.
    pod_level_room: tuple[tuple[str, int], ...] = ()
    ceiling_mib: int = 0  # what each GPU container may hold on a card by borrowing, up to the card's size; 0 for none
    # By resource, the whole cards that it takes beside those of `gpu_requests`. They are fitted as `resources`.
    other_cards: tuple[tuple[str, int], ...] = ()

    @property
    def cpu_milli(self) -> int:
        return next((amount for name, amount in self.resources if name == CPU), 0)

    @property
    def server(self) -> RemoteRequest | None:
        requests = self.claims[-1].requests if self.claims else ()
        return requests[0][0].devices.server if requests else None

    @property
    def most_cards(self) -> int:
        return self.gpu_requests[-1].count if self.gpu_requests else 0

    @property
    def asks_for_nvidia(self) -> bool:
        """Whether it needs NVIDIA's device plugin or the agent. Another vendor's cards depend on neither."""
        return bool(self.gpu_requests) and not self.cards.resource

    @property
    def other_uses(self) -> list[CardUse]:
        return [
            CardUse(None, WHOLE_CARD, resource=name)
            for name, count in self.other_cards
            for _ in range(min(count, MAX_CARDS_PER_NODE))
        ]


def added(*amounts: Iterable[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """Add up amounts of resources, into the form of `Shape.resources`."""
    totals: dict[str, int] = {}
    for name, amount in chain(*amounts):
        totals[name] = totals.get(name, 0) + amount
    return tuple(sorted(entry for entry in totals.items() if entry[1]))


class PodState(IntEnum):
    PENDING = 0
    RUNNING = 1
    TERMINATING = 2  # terminating, or evicted
    STUCK = 3  # terminating past its deadline: it holds its capacity for good, and is charged to nobody
    SUCCEEDED = 4  # it holds nothing, but still counts toward its gang
    NOMINATED = 5  # it waits, and capacity is reserved for it
    MOVED = 6  # a placeholder for the replacement of a moved pod, or for another scheduler's nomination
    RESERVED = 7  # a placeholder for capacity that is reserved for a waiting job as other pods end

    @property
    def is_reservation(self) -> bool:
        return self >= NOMINATED

    @property
    def is_leaving(self) -> bool:
        return self is TERMINATING or self is STUCK


# For code that runs for every pod. In Python 3.11, reading a member from its class costs as much as a call.
PENDING, RUNNING, TERMINATING, STUCK, SUCCEEDED, NOMINATED, MOVED, RESERVED = PodState


class Readiness(IntEnum):
    READY = 0
    UNREADY = 1  # it runs, and is not ready
    STARTING = 2  # it is unbound, or its phase is still Pending


LEADER_RANK = 1 << 40  # added to the rank of a master, launcher or head
Grants = dict[str, tuple[Grant, ...]]


class Move(Struct, frozen=True):
    """The place that is reserved for the replacement of a moved pod."""

    uid: str
    owner: str
    node: str
    grants: Grants
    resources: tuple[tuple[str, int], ...]


def moved_uid(uid: str) -> str:
    """Return the UID of the placeholder that reserves the place of a moved pod's replacement."""
    return f"{uid}/moved"


def unmoved_uid(uid: str) -> str:
    """Return the UID of the moved pod that this placeholder stands for."""
    return uid.removesuffix("/moved")


class Nomination(Struct, frozen=True):
    """The place that is reserved for a pod, as its annotation records it."""

    node: str
    grants: Grants
    expires: float
    moves: tuple[Move, ...] = ()


class Pod(Struct, frozen=True, gc=False):
    """A pod as the engine sees it: its requests, its job and, once it has a node, what it holds there."""

    uid: str
    namespace: str
    name: str
    shape: Shape
    gpu_containers: tuple[str, ...] = ()  # the container behind each of `shape.gpu_requests`
    remote_containers: tuple[str, ...] = ()  # likewise, behind each request of `shape.server`
    containers: tuple[str, ...] = ()  # all of them, init containers first
    labels: dict[str, str] = {}
    priority: int = 0
    created: float = 0.0
    state: PodState = PodState.PENDING
    node: str | None = None
    card_uses: tuple[CardUse, ...] = ()
    lacks_grant: bool = False  # bound with no annotation of its cards, and none of its GPU containers has started
    grants: Grants = {}  # set where the engine chose the place
    claims: tuple[str, ...] = ()  # the namespace/name behind each of `shape.claims`
    group_claims: tuple[str, ...] = ()  # those of them that are reserved for its PodGroup, and not for each pod
    allocations: dict[str, Allocation] = {}  # by claim; set where the engine chose the place
    device_resources: tuple[tuple[str, int], ...] = ()  # what its devices take of its node, beyond its own requests
    started: float = 0.0
    leaves_by: float | None = None  # when a terminating pod should be gone
    evicted_at: float | None = None  # when a terminating pod was evicted, if the API server shows that it was
    constraints: PodConstraints | None = None
    numa_requests: NumaRequests | None = None  # None is for one container, with the devices in `shape.resources`
    volumes: dict[str, str] = {}  # by claim, where the engine chose the place; empty for one that is to be made
    foreign_nominated_node: str = ""  # the node that another scheduler nominated it to
    blocked: Unschedulable | None = None  # why an unbound pod cannot even be tried
    stale_record: bool = False  # unbound, yet annotated with cards: the Binding must overwrite that
    nomination: Nomination | None = None  # for a pod that compaction has evicted, that of its replacement
    job: Job = Job()
    sub_group: str = ""
    rank: int = 0  # within its job; higher is placed first and evicted last
    owner: str = ""  # the controller that would replace it
    evictable: bool = True
    movable: bool = False  # its replacement would be ours to place, at the same size and under the same rules
    marks: tuple[str, ...] = ()  # the keys of the autoscalers' annotations that are Aliquot's to write on it
    is_foreign: bool = False  # another scheduler would place its replacement
    is_service: bool = False  # it never finishes
    readiness: Readiness = Readiness.READY
    service: str = ""  # the Deployment or StatefulSet whose last ready replica is not to be moved
    failures_left: int | None = None  # how many pods its Job may lose; None if an eviction does not count as a failure
    suspendable: str = ""  # the owner that can be suspended, as Kind/name; that stops all the pods under it
    will_be_recreated: bool = False  # it is being evicted, and its replacement is awaited
    placeholder: bool = False
    is_pinned: bool = False  # a DaemonSet's pod or a static one, which ends with its node
    keeps_node: bool = False  # with compaction: it has no controller, or its author's mark, so no autoscaler evicts it
    was_moved: bool = False  # it replaces a pod that compaction evicted
    stays: bool = False  # its author has told the autoscalers not to move it
    idle_since: float | None = None  # the time in its idle mark
    follows_idle_policy: bool = False  # its queue's idle policy may evict it, be it preemptible or not
    gives_way_idle: bool = False  # it is being evicted for another job because it is idle

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def resources(self) -> tuple[tuple[str, int], ...]:
        """What the kubelet counts for it: its own requests and, once it has a node, those of its devices."""
        return added(self.shape.resources, self.device_resources) if self.device_resources else self.shape.resources

    @property
    def job_key(self) -> str:
        return self.job.key or self.uid

    @property
    def gang(self) -> str:
        """The key of its job if that is a gang, and else empty."""
        return self.job.key if self.job.key and self.job.root.is_gang else ""

    @property
    def workload(self) -> str:
        """What it has in common with its replacement: its gang, else its controller, else its name."""
        return self.gang or self.owner or self.key

    @property
    def can_be_stopped(self) -> bool:
        """Whether it can be ended so that nothing replaces it, and its author has not asked for it to stay."""
        return not self.stays and bool(self.suspendable or not self.owner)

    @property
    def uses_gpu(self) -> bool:
        return bool(self.shape.gpu_requests or self.claims or self.card_uses or self.shape.other_cards)

    @property
    def asked(self) -> Counter[str]:
        """Its requests, in the terms of `MinResources.amounts`."""
        cards = sum(request.count for request in self.shape.gpu_requests)
        return Counter({**dict(self.shape.resources), CARDS: cards})

    @property
    def is_foreign_nomination(self) -> bool:
        """Whether it stands for a pod that another scheduler has nominated to a node."""
        return self.placeholder and bool(self.foreign_nominated_node)

    @property
    def resource_claims(self) -> tuple[str, ...]:
        """The keys of its ResourceClaims: `claims` without the one for a remote server."""
        return self.claims[:-1] if self.remote_containers else self.claims

    @property
    def unmade_claim(self) -> str | None:
        """The key of the claim that the scheduler is to make for its extended resources, where a node lacks them."""
        return next((key for key, spec in zip(self.claims, self.shape.claims, strict=False) if spec.mappings), None)

    @property
    def server(self) -> Server | None:
        allocation = self.allocations.get(self.claims[-1]) if self.remote_containers else None
        return allocation.results[0].server if allocation else None

    def waits_for_grant_on(self, node: Node | None) -> bool:
        """Whether the node's agent keeps it from starting, so that it holds no card. Another plugin would give one."""
        return self.lacks_grant and node is not None and node.has_agent

    def placed(
        self, node: str, grants: Grants, state: PodState, time: float, allocations: dict[str, Allocation] | None = None
    ) -> "Pod":
        """Return a copy that is placed on the node with these grants and allocations."""
        uses = []
        for container, granted in grants.items():
            phase = APP
            if container in self.gpu_containers:
                phase = self.shape.gpu_requests[self.gpu_containers.index(container)].phase
            uses += [
                CardUse(container, g.share, phase, g.uuid, g.index, None, g.ceiling_mib, g.resource) for g in granted
            ]
        if self.shape.other_cards:
            uses += self.shape.other_uses
        return structs.replace(
            self,
            state=state,
            node=node,
            card_uses=tuple(uses),
            lacks_grant=False,
            grants=grants,
            allocations=allocations or {},
            started=time,
        )

    def replacement(self, uid: str) -> "Pod":
        """Return the pending pod that its owner would make in its place, with claims of its own."""
        claims = tuple(f"{key}/{uid}" for key in self.claims)
        return structs.replace(self.unplaced(), uid=uid, claims=claims, will_be_recreated=False)

    def unplaced(self) -> "Pod":
        return structs.replace(
            self,
            state=PENDING,
            node=None,
            card_uses=(),
            grants={},
            allocations={},
            device_resources=(),
            volumes={},
            started=0.0,
            idle_since=None,
            gives_way_idle=False,
        )


class Placement(Struct, frozen=True, gc=False):
    """The decision to bind a pod to a node, with the cards of each of its containers."""

    pod: Pod
    node: str
    grants: Grants

    @property
    def claims(self) -> dict[str, Allocation]:
        """The devices of its ResourceClaims. It needs none for the extended resources that its node advertises."""
        return {
            key: each
            for key, each in self.pod.allocations.items()
            if (each.results or key != self.pod.unmade_claim) and not any(result.server for result in each.results)
        }

    @classmethod
    def of(cls, pod: Pod) -> "Placement":
        assert pod.node is not None
        return cls(pod, pod.node, pod.grants)


_DIGITS = re.compile(r"[0-9]+")


@lru_cache(maxsize=4096)
def natural_sort_key(name: str) -> tuple[str, str]:
    """Return a sort key that puts worker-2 before worker-10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name), name
