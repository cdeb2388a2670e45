"""The fields of `resource.k8s.io` objects that Aliquot uses."""

from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar

from msgspec import field, msgpack

from aliquot.manifests.api.corev1 import ApiStruct, Condition, NodeSelector, Object, Quantity, Taint, Toleration
from aliquot.manifests.api.unknown_fields import Checked


class Cel(ApiStruct):
    expression: str = ""


class DeviceSelector(ApiStruct):
    cel: Cel | None = None


class Config(ApiStruct):
    requests: list[str] = []
    opaque: Any = None


class CapacityRequests(ApiStruct):
    requests: dict[str, Quantity] = {}


class ExtendedResourceRequest(ApiStruct):
    capacity: CapacityRequests = field(default_factory=CapacityRequests)


class DeviceClassSpec(Checked):
    selectors: list[DeviceSelector] = []
    config: list[Config] = []
    extended_resource_name: str = ""
    extended_resource_request: ExtendedResourceRequest = field(default_factory=ExtendedResourceRequest)


class DeviceClass(Object):
    spec: DeviceClassSpec = field(default_factory=DeviceClassSpec)


class Attribute(ApiStruct, omit_defaults=True):
    string: str | None = None
    whole: int | None = field(default=None, name="int")
    truth: bool | None = field(default=None, name="bool")
    version: str | None = None
    strings: list[str] | None = None
    ints: list[int] | None = None
    bools: list[bool] | None = None
    versions: list[str] | None = None


class Amount(ApiStruct):
    value: Quantity = 0


class Range(ApiStruct):
    min: Quantity = 0
    max: Quantity | None = None
    step: Quantity = 0


class RequestPolicy(ApiStruct):
    default: Quantity | None = None
    valid_values: list[Quantity] = []
    valid_range: Range = field(default_factory=Range)


class Capacity(Amount):
    request_policy: RequestPolicy | None = None


class Counter(Amount):
    consumption_policy: RequestPolicy | None = None


class CounterSet(Checked):
    name: str = ""
    counters: dict[str, Counter] = {}


class ValueFrom(ApiStruct):
    capacity_name: str = ""


class CounterRequirement(ApiStruct, omit_defaults=True):
    value: Quantity | None = None
    value_from: ValueFrom | None = None


class Consumption(ApiStruct):
    counter_set: str = ""
    counters: dict[str, CounterRequirement] = {}
    compatibility_groups: list[str] = []


class ResourceMapping(ApiStruct):
    capacity_key: str = ""
    capacity_multiplier: Quantity | None = None
    device_multiplier: Quantity | None = None
    allocation_multiplier: Quantity = 1  # in Kubernetes 1.36 it stands for both


class Overhead(ApiStruct):
    per_pod: Quantity = 0
    per_container: Quantity = 0


class NodeAllocatableResource(ApiStruct):
    mapping: ResourceMapping | None = None
    overhead: Overhead = field(default_factory=Overhead)


class DeviceTaint(Taint):
    unread: ClassVar = ("timeAdded",)


class NodeSelection(Checked):
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False


class Device(NodeSelection):
    """A cluster may have half a million, so the rare fields have defaults that take no memory."""

    name: str = ""
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    consumes_counters: list[Consumption] = []
    taints: Sequence[DeviceTaint] = ()
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    binding_conditions: Sequence[str] = ()
    binding_failure_conditions: Sequence[str] = ()
    node_allocatable_resources: dict[str, NodeAllocatableResource] | None = None
    node_allocatable_resource_mappings: dict[str, ResourceMapping] | None = None  # Kubernetes 1.36

    def __post_init__(self) -> None:
        """Share its largest parts with the devices that have the same. A node may list a hundred partitions."""
        try:
            self.attributes = _shared_attributes(msgpack.encode(self.attributes))
            self.capacity = _shared_capacity(msgpack.encode(self.capacity))
            self.consumes_counters = _shared_counters(msgpack.encode(self.consumes_counters))
        except (OverflowError, UnicodeError):  # a number or text that cannot be encoded
            pass


_shared_attributes = lru_cache(maxsize=256)(msgpack.Decoder(dict[str, Attribute]).decode)
_shared_capacity = lru_cache(maxsize=256)(msgpack.Decoder(dict[str, Capacity]).decode)
_shared_counters = lru_cache(maxsize=1024)(msgpack.Decoder(list[Consumption]).decode)


class PoolRef(ApiStruct):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(NodeSelection):
    unread: ClassVar = ("partitionTypeAttribute",)
    driver: str = ""
    pool: PoolRef = field(default_factory=PoolRef)
    per_device_node_selection: bool = False
    shared_counters: list[CounterSet] = []
    devices: list[Device] = []
    skip_node_operations: list[str] = []


class ResourceSlice(Object):
    spec: SliceSpec = field(default_factory=SliceSpec)


class TaintSelector(ApiStruct):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None
    device_class_name: str | None = None
    selectors: list[DeviceSelector] = []


class TaintRuleSpec(ApiStruct):
    device_selector: TaintSelector | None = None
    taint: Taint = field(default_factory=Taint)


class DeviceTaintRule(Object):
    spec: TaintRuleSpec = field(default_factory=TaintRuleSpec)


class DeviceToleration(Toleration, omit_defaults=True):
    toleration_seconds: int | None = None


class DerivedAttribute(ApiStruct):
    name: str = ""
    expression: str = ""


class DeviceRequest(ApiStruct):
    """A request's `exactly`, or one entry of `firstAvailable`."""

    name: str = ""
    device_class_name: str = ""
    selectors: list[DeviceSelector] = []
    allocation_mode: str = ""
    count: int = 0
    admin_access: bool = False
    tolerations: list[DeviceToleration] = []
    capacity: CapacityRequests = field(default_factory=CapacityRequests)
    derived_attributes: list[DerivedAttribute] = []


class Request(ApiStruct):
    name: str = ""
    exactly: DeviceRequest | None = None
    first_available: list[DeviceRequest] = []


class Constraint(ApiStruct):
    requests: list[str] = []
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(ApiStruct):
    requests: list[Request] = []
    constraints: list[Constraint] = []
    config: list[Config] = []


class ClaimSpec(Checked):
    devices: DeviceClaim = field(default_factory=DeviceClaim)


class DeviceRef(ApiStruct):
    """Names one device, or one share of it, of an allocation."""

    driver: str = ""
    pool: str = ""
    device: str = ""
    share_id: str | None = field(default=None, name="shareID")


class ConsumedCounters(ApiStruct):
    counter_set: str = ""
    counters: dict[str, Quantity] = {}


class Result(DeviceRef):
    request: str = ""
    admin_access: bool = False
    consumed_capacity: dict[str, Quantity] = {}
    consumed_counters: list[ConsumedCounters] = []
    binding_conditions: list[str] = []
    binding_failure_conditions: list[str] = []


class Results(ApiStruct):
    results: list[Result] = []


class Allocation(ApiStruct):
    devices: Results = field(default_factory=Results)
    node_selector: NodeSelector | None = None
    allocation_timestamp: datetime | None = None


class Consumer(ApiStruct, omit_defaults=True):
    api_group: str = ""
    resource: str = ""
    name: str = ""
    uid: str = ""


class DeviceStatus(DeviceRef):
    conditions: list[Condition] = []


class ClaimStatus(ApiStruct):
    allocation: Allocation | None = None
    reserved_for: list[Consumer] = []
    devices: list[DeviceStatus] = []


class ResourceClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class ClaimTemplateSpec(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)


class ResourceClaimTemplate(Object):
    spec: ClaimTemplateSpec = field(default_factory=ClaimTemplateSpec)
