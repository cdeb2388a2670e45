"""Devices that DRA drivers publish."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from aliquot.model.nodes import CPU
from aliquot.model.remote import Server
from aliquot.model.selectors import NodeTerm, Taint

BILLION = 10**9  # capacities and counters are held in billionths, the finest that a quantity can be

PoolId = tuple[str, str]  # driver and pool
Scalar = str | int | bool
Attribute = tuple[str, Scalar | tuple[Scalar, ...]]  # the type of its value or values, so that 1, "1" and true differ
Consumed = tuple[tuple[str, int], ...]  # by capacity
ConsumedCounters = tuple[tuple[str, str, int], ...]  # by counter set and counter


def values_of(attribute: Attribute) -> frozenset[tuple[str, Scalar]]:
    """An attribute as a set, in which a scalar is a list of one."""
    kind, value = attribute
    return frozenset((kind, each) for each in (value if isinstance(value, tuple) else (value,)))


@lru_cache(maxsize=4096)  # so that thousands of devices share one string
def qualified(driver: str, name: str) -> str:
    """Add the driver's domain to the name of an attribute or a capacity that has none."""
    return name if "/" in name else f"{driver}/{name}"


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


class CounterId(Struct, frozen=True, gc=False, cache_hash=True):
    pool: PoolId
    slice: str  # before Kubernetes 1.35 two slices may each have a set of one name
    counter_set: str
    name: str


class CounterUse(NamedTuple):
    """An amount taken from a counter whose total is `limit`."""

    counter: Hashable
    amount: int
    limit: int


class Capacity(Struct, frozen=True, gc=False):
    value: int
    default: int | None = None
    choices: tuple[int, ...] = ()  # ascending
    minimum: int = 0
    step: int = 0
    maximum: int | None = None

    def consumed_by(self, request: int | None) -> int | None:
        """Round the request up as the driver's request policy says. Return None if the policy rejects it."""
        if request is None:
            return self.value if self.default is None else self.default
        if self.choices:
            return next((choice for choice in self.choices if choice >= request), None)
        amount = max(request, self.minimum)
        if self.step:
            amount += -(amount - self.minimum) % self.step
        return amount if self.maximum is None or amount <= self.maximum else None


class RequestedCounter(NamedTuple):
    """A counter from which each allocation of a device takes as much as its request asks of a capacity."""

    counter: CounterId
    capacity: str  # with its domain
    policy: Capacity  # its value is the counter's total


class Compatibility(NamedTuple):
    """A device's groups on a counter set. The devices in use on the set must all share one."""

    counter_set: Hashable
    groups: tuple[str, ...]  # a device with none has the group ""


class NodeResource(NamedTuple):
    """What a device takes of one resource of its pod's node, such as memory, in the model's unit for that."""

    name: str
    multiplier: int = 0  # in billionths: for each unit consumed of `capacity`, or else for the device
    capacity: str = ""  # by name as published
    per_pod: int = 0
    per_container: int = 0


class GpuPart(Struct, frozen=True, gc=False):
    """Which card a device is, or is a partition of."""

    card: str  # the card's UUID, or else a name that no other card has
    uuid: str | None
    model: str
    card_mib: int
    share: int  # in millionths


class Device(Struct, frozen=True, gc=False):
    """One device. Those that are alike share their `attributes` and `capacity`, which must not be changed."""

    id: DeviceId
    attributes: dict[str, Attribute] = {}  # by name with its domain
    capacity: dict[str, Capacity] = {}  # by name as published, which is how requests and results name it
    node: str | None = None  # set for a device inside one node
    node_selector: tuple[NodeTerm, ...] | None = None  # for any other, the nodes that can use it; None is all
    shareable: bool = False
    counters: tuple[CounterUse, ...] = ()
    requested_counters: tuple[RequestedCounter, ...] = ()
    compatibility: tuple[Compatibility, ...] = ()  # only in a pool where some device has a group
    node_resources: tuple[NodeResource, ...] = ()
    maps_only: bool = False  # it publishes those as Kubernetes 1.36 does, which knows no overhead
    skipped_operations: tuple[str, ...] = ()  # the calls that the kubelet is not to make to its driver
    problem: str = ""  # why it cannot be allocated, although the rest of its pool can
    taints: tuple[Taint, ...] = ()
    binds_to_node: bool = False
    ready_conditions: tuple[str, ...] = ()  # all must be true before its pod is bound
    failure_conditions: tuple[str, ...] = ()
    gpu: GpuPart | None = None
    server: Server | None = None  # set where it stands for a remote server, which no DRA claim can have

    @property
    def has_counters(self) -> bool:
        """Whether allocating it can keep another device of its pool from being allocated."""
        return bool(self.counters or self.requested_counters or self.compatibility)

    def mapped(self, resource: NodeResource, consumed: Consumed | None) -> int:
        """How much of a resource of the node an allocation of this device stands for, without overhead."""
        base = BILLION
        if resource.capacity:
            whole = self.capacity[resource.capacity].value
            base = whole if consumed is None else dict(consumed).get(resource.capacity, 0)
        return -(-base * resource.multiplier * (1000 if resource.name == CPU else 1) // BILLION**2)

    def node_costs(self, consumed: Consumed | None, containers: int) -> list[tuple[str, int]]:
        """What an allocation adds to the requests of a pod, so many of whose containers use it at once."""
        return [
            (each.name, self.mapped(each, consumed) + each.per_pod + containers * each.per_container)
            for each in self.node_resources
        ]


class Pool(Struct, frozen=True):
    devices: tuple[Device, ...]
    problem: str = ""  # why none of them can be allocated now
