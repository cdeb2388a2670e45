"""What a ResourceClaim requests, and what is allocated to it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from msgspec import Struct

from aliquot.model.devices import Attribute, Consumed, ConsumedCounters, Device, DeviceId
from aliquot.model.remote import RemoteRequest, Server
from aliquot.model.selectors import NodeTerm, Toleration

MAX_DEVICES_PER_CLAIM = 32
MAX_CONSUMERS = 256


class SelectorError(Exception):
    """A selector could not be evaluated, which is not the same as a device that does not match."""


class DeviceExpression(Protocol):
    """A compiled CEL expression over a device. Expressions with the same text are equal."""

    def __hash__(self) -> int: ...


# Called first where an expression may take unusually many steps on a device: with what it reads there, and how many.
# It may raise SelectorError.
OnCostly = Callable[[DeviceExpression, Device, Hashable, int], None]


class DeviceSelector(DeviceExpression, Protocol):
    def matches(self, device: Device, on_costly: OnCostly | None = None) -> bool: ...


class DerivedAttribute(DeviceExpression, Protocol):
    def value(self, device: Device, on_costly: OnCostly | None = None) -> Attribute: ...


class DeviceFilter(Struct, frozen=True, cache_hash=True):
    """Which devices a request accepts, whoever holds them."""

    device_class: str
    class_selectors: tuple[DeviceSelector, ...] = ()
    selectors: tuple[DeviceSelector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    capacity: tuple[tuple[str, int], ...] = ()
    server: RemoteRequest | None = None  # set where it wants a remote server instead
    derived: tuple[tuple[str, DerivedAttribute], ...] = ()  # by name; constraints see these before a device's own


class SubRequest(Struct, frozen=True):
    """One way to meet a request."""

    name: str  # <request>, or <request>/<sub-request>
    devices: DeviceFilter
    count: int | None = 1  # None is all that match
    admin: bool = False
    containers: int = 1  # the most of its pod's containers that use its devices at once
    resource: str = ""  # the extended resource that it stands in for
    unless_advertised: str = ""  # that resource, if it needs no device on a node that advertises it


Request = tuple[SubRequest, ...]  # most wanted first


class Constraint(Struct, frozen=True):
    attribute: str
    covers: frozenset[str]  # names of sub-requests
    distinct: bool = False  # otherwise, equal


class RequestMapping(NamedTuple):
    """Gives a container the devices of one request, for an extended resource that it asks for."""

    container: str
    resource: str
    request: str


class ClaimSpec(Struct, frozen=True, cache_hash=True):
    requests: tuple[Request, ...]
    constraints: tuple[Constraint, ...] = ()
    mappings: tuple[RequestMapping, ...] = ()  # set where the scheduler is yet to make it, for extended resources

    def alternative(self, name: str) -> SubRequest | None:
        return next((each for request in self.requests for each in request if each.name == name), None)


class DeviceResult(Struct, frozen=True, gc=False):
    """One device given to one request."""

    request: str
    device: DeviceId
    assumed_cost: int = 0  # in millionths of a card, for as long as the device is not published
    admin: bool = False  # it neither occupies the device nor costs anything
    consumed: Consumed | None = None  # set for a share of a shareable device
    server: Server | None = None
    counters: ConsumedCounters = ()  # those whose amounts came from the request


class Allocation(Struct, frozen=True):
    results: tuple[DeviceResult, ...]
    node_selector: tuple[NodeTerm, ...] | None = None  # one term must match the node; None is any node


class Claim(Struct, frozen=True):
    """An allocated claim, as the API server has it."""

    allocation: Allocation
    consumers: frozenset[str] = frozenset()  # UIDs
    deallocates: bool = True  # its allocation is cleared once its pods are gone
    queue: str | None = None  # the queue that is charged while no pod uses it
    charged_to_pod: bool = False  # it stands for cards that its pod is charged for already
