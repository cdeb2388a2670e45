"""Reads the ResourceSlices of one pool into its devices. It never raises: a bad pool gives no device, and says why."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import structs

from aliquot.manifests.api import corev1, resourcev1
from aliquot.manifests.api.unknown_fields import Checked, describe_unknown
from aliquot.manifests.api.values import Malformed, amount, quantity
from aliquot.manifests.core.node_affinity import node_terms
from aliquot.model.devices import (
    BILLION,
    Attribute,
    Capacity,
    Compatibility,
    CounterId,
    CounterUse,
    Device,
    DeviceId,
    NodeResource,
    Pool,
    PoolId,
    RequestedCounter,
    qualified,
)
from aliquot.model.selectors import Taint

MAX_DEVICES_PER_POOL = 65_536
_BLOCKING_EFFECTS = ("NoSchedule", "NoExecute")
_ATTRIBUTE_TYPES = ("string", "int", "bool", "version") * 2  # of the fields of an attribute: scalars, then lists


class Slice(NamedTuple):
    name: str
    spec: resourcev1.SliceSpec
    problem: str | None


class _NoCounter(Malformed):
    pass


def read_pool(pool_id: PoolId, slices: Iterable[Slice]) -> Pool:
    """Read the slices of the pool's newest generation."""
    slices = sorted(slices, key=lambda each: each.name)
    generation = max(each.spec.pool.generation for each in slices)
    current = [each for each in slices if each.spec.pool.generation == generation]
    devices: list[Device] = []
    problems = [f"its slice {each.name}: {each.problem}" for each in current if each.problem]
    expected, label = current[0].spec.pool.resource_slice_count, "the pool " + "/".join(pool_id)
    is_complete = len(current) == expected
    reader = _DeviceReader(pool_id, current)
    for each in current:
        for source in each.spec.devices[: max(MAX_DEVICES_PER_POOL + 1 - len(devices), 0)]:
            try:
                devices.append(reader.device(source, each))
                for consumption in source.consumes_counters:
                    devices[-1] = reader.with_counters(devices[-1], consumption, each)
            except _NoCounter as error:  # it may be in a slice that is yet to come
                if is_complete:
                    problems.append(f"its device {source.name}: {error}")
            except Malformed as error:
                problems.append(f"its device {source.name}: {error}")
    by_name = {device.id.name: device for device in devices}
    if len(by_name) < len(devices):
        names = Counter(device.id.name for device in devices)
        problems += [f"it lists the device {name} {times} times" for name, times in names.items() if times > 1]
    if len(devices) > MAX_DEVICES_PER_POOL:
        problems.append(f"it has more than the limit of {MAX_DEVICES_PER_POOL} devices")
    problem = f"{label} is invalid: {problems[0]}" if problems else ""
    if not problem and not is_complete:
        problem = f"{label} has {len(current)} of the {expected} slices of its generation"
    return Pool(tuple(by_name.values()), problem)


def unknown_parts(spec: resourcev1.SliceSpec) -> list[str]:
    """Say which unknown fields of a slice cause devices to be left out."""
    parts: list[Checked] = [spec, *spec.shared_counters, *spec.devices]
    fields = sorted({name for part in parts for name in part.unknown_fields})[:8]
    return [f"devices are left out for {describe_unknown(fields)}"] if fields else []


@lru_cache(maxsize=4096)
def billionths(name: str, value: corev1.Quantity) -> int:
    return math.ceil(quantity(name, value) * BILLION)


def blocking(taints: Iterable[corev1.Taint]) -> tuple[Taint, ...]:
    return tuple(Taint(taint.key, taint.value, taint.effect) for taint in taints if taint.effect in _BLOCKING_EFFECTS)


class _DeviceReader:
    """Reads the devices of one pool. What several of them have in common is read once."""

    def __init__(self, pool_id: PoolId, slices: Sequence[Slice]) -> None:
        self._pool_id = pool_id
        self._slices = slices
        consumptions = (c for each in slices for device in each.spec.devices for c in device.consumes_counters)
        self._has_groups = any(consumption.compatibility_groups for consumption in consumptions)
        self._counter_sets: dict[tuple[str, str], _CounterSet] = {}  # by the device's slice, and the set's name
        # By the identity of their source, of which `resourcev1.Device` keeps one copy.
        self._attributes: dict[int, dict[str, Attribute]] = {}
        self._capacities: dict[int, dict[str, Capacity]] = {}

    def device(self, source: resourcev1.Device, in_slice: Slice) -> Device:
        """Read a device without its counters."""
        driver, spec = self._pool_id[0], in_slice.spec
        nodes: resourcev1.NodeSelection = source if spec.per_device_node_selection else spec
        problem = ""
        if source.unknown_fields:
            problem = f"it has {describe_unknown(source.unknown_fields)}"
        elif spec.unknown_fields:
            problem = f"its slice {in_slice.name} has {describe_unknown(spec.unknown_fields)}"
        if bool(nodes.node_name) + bool(nodes.node_selector) + nodes.all_nodes != 1 and not problem:
            raise Malformed("exactly one of nodeName, nodeSelector and allNodes must say where it is")
        if (attributes := self._attributes.get(id(source.attributes))) is None:
            attributes = self._attributes[id(source.attributes)] = _attributes(driver, source)
        if not problem and len(attributes) < len(source.attributes):
            _check_attributes(driver, source, attributes)
        if (capacity := self._capacities.get(id(source.capacity))) is None:
            capacity = {
                name: _capacity(name, each.value, each.request_policy) for name, each in source.capacity.items()
            }
            self._capacities[id(source.capacity)] = capacity
        takes_resources = source.node_allocatable_resources or source.node_allocatable_resource_mappings
        return Device(
            DeviceId(*self._pool_id, source.name),
            attributes,
            capacity,
            node_resources=tuple(_node_resources(driver, source)) if takes_resources else (),
            maps_only=bool(source.node_allocatable_resource_mappings),
            skipped_operations=tuple(spec.skip_node_operations),
            problem=problem,
            node=nodes.node_name or None,
            node_selector=node_terms(nodes.node_selector),
            shareable=source.allow_multiple_allocations,
            taints=blocking(source.taints) if source.taints else (),
            binds_to_node=source.binds_to_node,
            ready_conditions=tuple(source.binding_conditions),
            failure_conditions=tuple(source.binding_failure_conditions),
        )

    def with_counters(self, device: Device, consumption: resourcev1.Consumption, in_slice: Slice) -> Device:
        """Add what the device takes of one counter set."""
        key = in_slice.name, consumption.counter_set
        if (counter_set := self._counter_sets.get(key)) is None:
            counter_set = self._counter_sets[key] = _CounterSet(self._pool_id, key[1], [in_slice, *self._slices])
        device = counter_set.consumed_by(device, consumption)
        if not self._has_groups:
            return device
        groups = Compatibility(counter_set.key, tuple(consumption.compatibility_groups) or ("",))
        return structs.replace(device, compatibility=(*device.compatibility, groups))


class _CounterSet:
    """The counter set of a name, from the first of some slices that has one. It is empty if none has."""

    def __init__(self, pool_id: PoolId, name: str, slices: Sequence[Slice]) -> None:
        found = ((each.name, s) for each in slices for s in each.spec.shared_counters if s.name == name)
        slice_name, self._source = next(found, ("", resourcev1.CounterSet()))
        self.key, self._name = (pool_id, slice_name, name), name
        unknown = self._source.unknown_fields
        self._problem = f"its counter set {name} has {describe_unknown(unknown)}" if unknown else ""
        self._uses: dict[tuple[str, corev1.Quantity | None], CounterUse] = {}  # the valid ones, by counter and amount

    def consumed_by(self, device: Device, consumption: resourcev1.Consumption) -> Device:
        problem, fixed, requested = device.problem or self._problem, device.counters, device.requested_counters
        for name, wanted in consumption.counters.items():
            if not wanted.value_from and (use := self._uses.get((name, wanted.value))):
                fixed += (use,)
                continue
            if (source := self._source.counters.get(name)) is None:
                if problem:
                    continue
                raise _NoCounter(
                    f"it consumes the counter {name} of the set {self._name}, which the pool does not have"
                )
            counter, policy = CounterId(*self.key, name), _capacity(name, source.value, source.consumption_policy)
            if wanted.value_from:
                capacity = qualified(device.id.driver, wanted.value_from.capacity_name)
                requested += (RequestedCounter(counter, capacity, policy),)
                continue
            # An amount that is written in an unknown way may be all of it.
            written = billionths(name, wanted.value) if wanted.value is not None else policy.value if problem else 0
            rounded = policy.consumed_by(written)
            fixed += (CounterUse(counter, rounded or written, policy.value),)
            if rounded is None:
                excess = f"it consumes more of the counter {name} than the policy of the set {self._name} allows"
                problem = problem or excess
            elif wanted.value is not None:
                self._uses[name, wanted.value] = fixed[-1]
        return structs.replace(device, counters=fixed, requested_counters=requested, problem=problem)


def _attributes(driver: str, source: resourcev1.Device) -> dict[str, Attribute]:
    """Read the attributes that have exactly one value."""
    return {qualified(driver, name): found for name, value in source.attributes.items() if (found := _attribute(value))}


def _check_attributes(driver: str, source: resourcev1.Device, read: dict[str, Attribute]) -> None:
    if odd := [name for name in source.attributes if qualified(driver, name) not in read]:
        raise Malformed(f"the attribute {odd[0]} needs exactly one of string, int, bool and version, or of their lists")


def _attribute(source: resourcev1.Attribute) -> Attribute | None:
    fields = structs.astuple(source)
    if fields.count(None) == len(fields) - 1:
        for at, value in enumerate(fields):
            if value is not None:
                return _ATTRIBUTE_TYPES[at], tuple(value) if isinstance(value, list) else value
    return None


def _node_resources(driver: str, source: resourcev1.Device) -> Iterator[NodeResource]:
    mapped = {
        name: resourcev1.NodeAllocatableResource(each)
        for name, each in (source.node_allocatable_resource_mappings or {}).items()
    }
    for name, each in sorted((mapped | (source.node_allocatable_resources or {})).items()):
        multiplier, capacity = 0, ""
        if mapping := each.mapping:
            key = mapping.capacity_key and qualified(driver, mapping.capacity_key)
            capacity = next((own for own in source.capacity if qualified(driver, own) == key), "")
            written = mapping.capacity_multiplier if key else mapping.device_multiplier
            if capacity or not key:  # as in Kubernetes, a capacity that the device lacks maps to nothing
                multiplier = billionths(name, mapping.allocation_multiplier if written is None else written)
        overhead = amount(name, each.overhead.per_pod), amount(name, each.overhead.per_container)
        yield NodeResource(name, multiplier, capacity, *overhead)


def _capacity(name: str, total: corev1.Quantity, policy: resourcev1.RequestPolicy | None) -> Capacity:
    value = billionths(name, total)
    if policy is None:
        return Capacity(value)
    valid_range = policy.valid_range
    return Capacity(
        value,
        default=None if policy.default is None else billionths(name, policy.default),
        choices=tuple(sorted(billionths(name, choice) for choice in policy.valid_values)),
        minimum=billionths(name, valid_range.min),
        step=billionths(name, valid_range.step),
        maximum=None if valid_range.max is None else billionths(name, valid_range.max),
    )
