"""Works out which card each device of a GPU driver is, or is a part of, and how large a part."""

import re
from collections.abc import Sequence

from msgspec import structs

from aliquot.manifests.dialects.mig import size_in_name
from aliquot.model.cards import MAX_CARD_MIB, MILLION
from aliquot.model.devices import BILLION, CounterId, CounterUse, Device, GpuPart, qualified

NVIDIA = "gpu.nvidia.com"

_MODELS = ("productName", "model", "family")
_ADDRESSES = ("parentPciAddr", "pciAddr", "pciAddress", "resource.kubernetes.io/pciBusID", "pciBusID")
_MEMORIES = ("memory", "addressableMemory")
_MIG_MEMORY_SLICES = 8
_MIB = BILLION << 20


def with_cards(devices: Sequence[Device]) -> tuple[Device, ...]:
    """Set `gpu` on each device of one pool."""
    keys = list(map(_card_key, devices))
    uuids = {key: uuid for key, device in zip(keys, devices, strict=True) if (uuid := _card_uuid(device))}
    cards: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        cards.setdefault(uuids.get(key, key), []).append(at)
    known, result = set(uuids.values()), list(devices)
    for key, positions in cards.items():
        siblings = [devices[at] for at in positions]
        model = next(filter(None, (_text(device, *_MODELS) for device in siblings)), "")
        size = _card_size(siblings, model)
        card = key, key if key in known else None, model, min(size // _MIB, MAX_CARD_MIB)
        shares = [_share(device, size, len(siblings)) for device in siblings]
        parts = {share: GpuPart(*card, share) for share in set(shares)}
        for at, share in zip(positions, shares, strict=True):
            result[at] = structs.replace(devices[at], gpu=parts[share])
    return tuple(result)


def assumed_cost(device_name: str) -> int:
    """Guess a device's share of a card by its name. It errs low for MIG, so that a driver's restart evicts no pod."""
    named = re.search(r"-mig-([1-7])g", device_name)
    return int(named[1]) * MILLION // _MIG_MEMORY_SLICES if named else MILLION


def _text(device: Device, *names: str) -> str:
    for name in names:
        if attribute := device.attributes.get(qualified(device.id.driver, name)):
            return str(attribute[1])
    return ""


def _is_partition(device: Device) -> bool:
    return bool(_text(device, "parentUUID", "parentPciAddr")) or _text(device, "type") in ("mig", "amdgpu-partition")


def _card_uuid(device: Device) -> str:
    return _text(device, "parentUUID" if _is_partition(device) else "uuid")


def _counter_set(use: CounterUse | None) -> str:
    return f"{use.counter.slice}/{use.counter.counter_set}" if use and isinstance(use.counter, CounterId) else ""


def _counters(device: Device) -> Sequence[CounterUse]:
    """The most that the device can take of each counter."""
    if not device.requested_counters:
        return device.counters
    requested = (CounterUse(each.counter, each.policy.value, each.policy.value) for each in device.requested_counters)
    return [*device.counters, *requested]


def _memory_use(device: Device) -> CounterUse | None:
    for use in _counters(device):
        if isinstance(use.counter, CounterId) and use.counter.name == "memory":
            return use
    return None


def _card_key(device: Device) -> str:
    """A key that the devices of one card share, from the most reliable attribute that each has."""
    identity = (
        _counter_set(_memory_use(device))
        or _card_uuid(device)
        or _text(device, *_ADDRESSES)
        or _counter_set(next(iter(_counters(device)), None))
        or device.id.name
    )
    return f"{device.id.driver}/{device.id.pool}/{identity}"


def _memory(device: Device) -> int:
    if (use := _memory_use(device)) and use.amount:
        return use.amount
    return next((each.value for name, each in device.capacity.items() if name.rpartition("/")[2] in _MEMORIES), 0)


def _card_size(siblings: Sequence[Device], model: str) -> int:
    """The card's memory in billionths of a byte. It is inferred where only its MIG instances are listed."""
    if use := next(filter(None, map(_memory_use, siblings)), None):
        return use.limit
    if whole := max((_memory(device) for device in siblings if not _is_partition(device)), default=0):
        return whole
    if not any(map(_is_partition, siblings)):
        return 0
    listed = sum(map(_memory, siblings))
    if named := size_in_name(model):
        return max(named * _MIB, listed)
    slices = sum(name.startswith("memorySlice") for device in siblings for name in device.capacity)
    return max(listed * _MIG_MEMORY_SLICES // slices, listed) if slices else listed


def _share(device: Device, card_size: int, siblings: int) -> int:
    if not (_counters(device) or _is_partition(device)):
        return MILLION
    if card_size and (memory := _memory(device)):
        return min(memory * MILLION // card_size, MILLION)
    parts = (use.amount * MILLION // use.limit for use in _counters(device) if use.limit)
    return min(max(parts, default=MILLION // siblings), MILLION)
