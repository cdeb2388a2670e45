"""Indexes the published devices, and finds those that a request matches, whether they are free or not."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from aliquot.engine.capacity.cache import Cache
from aliquot.engine.dra.costly_selectors import CostlySelectors
from aliquot.engine.dra.counters import DeviceUse, use_of
from aliquot.model.cards import MILLION
from aliquot.model.claims import Allocation, ClaimSpec, DeviceFilter, DeviceSelector, SelectorError, SubRequest
from aliquot.model.devices import Device, DeviceId, Pool, PoolId, qualified
from aliquot.model.nodes import Node
from aliquot.model.remote import Server
from aliquot.model.selectors import NodeTerm, Taint, matches_node_terms, tolerated

_MAX_MATCHES = 1 << 18
_MAX_ATTACHED_MATCHES = 4096

_NodeSelector = tuple[NodeTerm, ...] | None


class Matches(NamedTuple):
    """The devices in one location that pass a filter's selectors."""

    usable: tuple[DeviceUse, ...] = ()  # most preferred first
    tainted: tuple[Taint, ...] = ()  # one for each device that a taint rules out
    withheld: tuple[str, ...] = ()  # for each device that cannot be used, or whose pool cannot, why
    error: str = ""

    @property
    def matching(self) -> int:
        return len(self.usable) + len(self.tainted) + len(self.withheld)


_NOTHING = Matches()


class DeviceIndex:
    """The devices of all pools by location, which is a node's name, or None for the network-attached ones."""

    def __init__(self) -> None:
        self.version = 0
        self.devices: dict[DeviceId, Device] = {}
        self.attached_gpu = Counter[str]()  # millionths of a card by model, which no node's own cards include
        self.take_resources = False  # stays True once a device has taken of its node's CPU, memory or the like
        self._needs_features = False  # likewise, once one has needed a feature of its node
        self._on_costly = CostlySelectors(self.devices).charge
        self._pools: dict[PoolId, Pool] = {}
        self._pool_locations: dict[PoolId, set[str | None]] = {}
        self._contenders: dict[PoolId, Counter[Hashable]] = {}  # how many devices need most of each counter
        self._locations: dict[str | None, dict[PoolId, list[Device]]] = {}
        self._matches: dict[str | None, Cache[DeviceFilter, Matches]] = {}
        self._node_selectors: list[_NodeSelector] = []  # of the attached devices, each once
        self._attached_matches = Cache[tuple[DeviceFilter, tuple[_NodeSelector, ...]], Matches](_MAX_ATTACHED_MATCHES)

    @property
    def locations(self) -> Iterable[str | None]:
        return self._locations.keys()

    def pool(self, pool_id: PoolId) -> Pool | None:
        return self._pools.get(pool_id)

    def locations_of(self, pool_id: PoolId) -> Iterable[str | None]:
        return self._pool_locations.get(pool_id, ())

    def problems(self) -> list[str]:
        """Say, once for each pool, which of its devices cannot be allocated, and why."""
        found = []
        for pool in self._pools.values():
            if pool.problem:
                found.append(f"{pool.problem}; none of its devices can be allocated")
            elif left_out := [device for device in pool.devices if device.problem]:
                more = f"; so are {len(left_out) - 1} more of its pool" if len(left_out) > 1 else ""
                found.append(_left_out(left_out[0]) + more)
        return sorted(found)

    def set_pool(self, pool_id: PoolId, pool: Pool | None) -> set[str | None]:
        """Add, replace or remove a pool. Returns the locations that changed."""
        before, by_location = self._pools.pop(pool_id, Pool(())), self._locations
        locations = self._pool_locations.pop(pool_id, set())
        self._contenders.pop(pool_id, None)
        for device in before.devices:
            self.devices.pop(device.id, None)
        for location in locations:
            del self._locations[location][pool_id]
            if not self._locations[location]:
                del self._locations[location]
        if pool is not None:
            self._pools[pool_id] = pool
            self._pool_locations[pool_id] = {device.node for device in pool.devices}
            locations |= self._pool_locations[pool_id]
            self._contenders[pool_id] = Counter(
                [counter for device in pool.devices for counter, amount, limit in device.counters if 2 * amount > limit]
            )
            for device in pool.devices:
                self.devices[device.id] = device
                self._locations.setdefault(device.node, {}).setdefault(pool_id, []).append(device)
                self.take_resources |= bool(device.node_resources)
                self._needs_features |= bool(device.node_resources or device.skipped_operations)
        for location in locations:
            self._matches.pop(location, None)
            if location in self._locations:
                self._matches[location] = Cache(lambda: _MAX_MATCHES // len(by_location))
        if None in locations:
            self._node_selectors = list(dict.fromkeys(device.node_selector for device in self.devices_in(None)))
            self._attached_matches.clear()
        self.attached_gpu = self.attached_gpu + _attached_gpu(pool or Pool(())) - _attached_gpu(before)
        self.version += 1
        return locations

    def matches(self, wanted: DeviceFilter, location: str | None) -> Matches:
        if (cache := self._matches.get(location)) is None:
            return _NOTHING
        return cache.get(wanted) or cache.put(wanted, self._match(wanted, self.devices_in(location)))

    def matches_on(self, wanted: DeviceFilter, node: Node) -> Matches:
        """Return the node's own matching devices, followed by those that it can attach."""
        matches = self._reachable(wanted, node)
        if not self._needs_features:
            return matches
        lacking = [(use, use.device and _lacking_feature(use.device, node)) for use in matches.usable]
        return matches._replace(
            usable=tuple(use for use, problem in lacking if not problem),
            withheld=(*matches.withheld, *(problem for _, problem in lacking if problem)),
        )

    def node_costs(self, spec: ClaimSpec, allocation: Allocation) -> Iterator[tuple[str, int]]:
        """Yield what the allocated devices of a claim add to the requests of a pod that has it with this spec."""
        for result in allocation.results if self.take_resources else ():
            if not result.admin and (device := self.devices.get(result.device)):
                request = spec.alternative(result.request)
                yield from device.node_costs(result.consumed, request.containers if request else 1)

    def _reachable(self, wanted: DeviceFilter, node: Node) -> Matches:
        own = self.matches(wanted, node.name)
        if None not in self._locations:
            return own
        matching = tuple(terms for terms in self._node_selectors if matches_node_terms(terms, node.name, node.labels))
        if (attached := self._attached_matches.get((wanted, matching))) is None:
            attached = self._attached_matches.put((wanted, matching), self._match(wanted, self._attachable(node)))
        return Matches(
            own.usable + attached.usable,
            own.tainted + attached.tainted,
            own.withheld + attached.withheld,
            own.error or attached.error,
        )

    def has_enough(self, alternative: SubRequest, node: Node) -> bool:
        if node.advertises(alternative.unless_advertised):
            return True
        usable = self.matches_on(alternative.devices, node).usable
        return len(usable) >= (alternative.count or 1) or any(use.consumed is not None for use in usable)

    def pool_problem_on(self, node: Node) -> str:
        """Return what is wrong with any pool that the node can use. Until it is fixed, "all devices" is undefined."""
        pools = self._locations.get(node.name, {}).keys() | {device.id[:2] for device in self._attachable(node)}
        return next(filter(None, (self._pools[pool_id].problem for pool_id in sorted(pools))), "")

    def devices_in(self, location: str | None) -> Iterator[Device]:
        for _, devices in sorted(self._locations.get(location, {}).items()):
            yield from devices

    def servers(self) -> list[Server]:
        return [device.server for device in self.devices_in(None) if device.server]

    def allocatable(self, location: str | None) -> Iterator[Device]:
        return (device for device in self.devices_in(location) if not self._problem(device))

    def _problem(self, device: Device) -> str:
        return self._pools[device.id[:2]].problem or (device.problem and _left_out(device))

    def _attachable(self, node: Node) -> Iterator[Device]:
        attached = self.devices_in(None)
        return (device for device in attached if matches_node_terms(device.node_selector, node.name, node.labels))

    def _match(self, wanted: DeviceFilter, devices: Iterable[Device]) -> Matches:
        usable, tainted, withheld = [], [], []
        selectors = wanted.class_selectors + wanted.selectors
        verdicts: dict[Hashable, bool] = {}  # by all that a selector can read
        for device in devices:
            if (wanted.server is None) != (device.server is None):
                continue
            try:
                alike = id(device.attributes), id(device.capacity), device.shareable, device.id.driver
                if (passes := verdicts.get(alike)) is None:
                    passes = verdicts[alike] = self._passes(selectors, device)
                if not passes:
                    continue
                if (use := _use_for(wanted, self._with_derived(wanted, device))) is None:
                    continue
            except SelectorError as error:
                if not device.problem:
                    return Matches(error=f"on the device {device.id}, {error}")
                withheld.append(self._problem(device))  # the error may come from what could not be read
                continue
            if problem := self._problem(device):
                withheld.append(problem)
            elif device.taints and (taints := [t for t in device.taints if not tolerated(t, wanted.tolerations)]):
                tainted.append(taints[0])
            else:
                usable.append(use)
        usable.sort(key=self._least_wasteful)
        return Matches(tuple(usable), tuple(tainted), tuple(withheld))

    def _passes(self, selectors: Iterable[DeviceSelector], device: Device) -> bool:
        for selector in selectors:  # noqa: SIM110 - `all` would take half as long again
            if not selector.matches(device, self._on_costly):
                return False
        return True

    def _with_derived(self, wanted: DeviceFilter, device: Device) -> Device:
        if not wanted.derived:
            return device
        derived = {name: each.value(device, self._on_costly) for name, each in wanted.derived}
        return structs.replace(device, attributes=device.attributes | derived)

    def _least_wasteful(self, use: DeviceUse) -> tuple[bool, int, int]:
        """Sort devices: no attaching first, then least GPU memory or smallest server, then fewest others blocked."""
        assert use.device is not None
        size, contenders = use.device.gpu.card_mib if use.device.gpu else 1, self._contenders[use.id[:2]]
        return bool(use.device.ready_conditions), use.cost * size, sum([contenders[c] for c, _, _ in use.counters])


def _left_out(device: Device) -> str:
    return f"the device {device.id} is left out: {device.problem}"


def _lacking_feature(device: Device, node: Node) -> str:
    """Say which feature the node's kubelet must declare to use the device, and does not."""
    needed = ["DRAOptionalNodeOperations"] if device.skipped_operations else []
    if device.node_resources and not device.maps_only and node.features is not None:
        needed.append("DRANodeAllocatableResources")
    lacking = next((feature for feature in needed if feature not in (node.features or ())), "")
    return lacking and f"the device {device.id} needs the feature {lacking}, which {node.name} does not declare"


def _use_for(wanted: DeviceFilter, device: Device) -> DeviceUse | None:
    """Return how the request would use the device, or None if the device is too small even when idle."""
    if wanted.server and device.server and not wanted.server.accepts(device.server):
        return None
    if not (wanted.capacity or device.shareable or device.requested_counters):
        return use_of(device, None)
    requested = {qualified(device.id.driver, name): amount for name, amount in wanted.capacity}
    own = {qualified(device.id.driver, name): each for name, each in device.capacity.items()} if requested else {}
    shared = {each.capacity for each in device.requested_counters}
    if any(amount > own[name].value if name in own else name not in shared for name, amount in requested.items()):
        return None
    counters, consumed = [], []
    for counter, name, policy in device.requested_counters:
        amount = policy.consumed_by(requested.get(name))
        if amount is None or amount > policy.value:
            return None
        counters.append((counter.counter_set, counter.name, amount))
    for name, capacity in sorted(device.capacity.items()) if device.shareable else ():
        amount = capacity.consumed_by(requested.get(qualified(device.id.driver, name)))
        if amount is None or amount > capacity.value:
            return None
        consumed.append((name, amount))
    return use_of(device, tuple(consumed) if device.shareable else None, tuple(sorted(counters)))


def _attached_gpu(pool: Pool) -> Counter[str]:
    models = {device.gpu.card: device.gpu.model for device in pool.devices if device.gpu and device.node is None}
    return Counter({model: MILLION * count for model, count in Counter(models.values()).items()})
